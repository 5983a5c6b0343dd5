"""A watch: polling a watcher for one pass, for a while or for ever, and saying what it does."""

import contextlib
import re
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import TextIO

import msgspec

from gpuwb.archive.destination import check_destination
from gpuwb.campaign.execution.base import Execution
from gpuwb.config.options import WatchOptions
from gpuwb.errors import UsageError
from gpuwb.files.text import printable
from gpuwb.files.writing import replace_file
from gpuwb.health.rules.findings import State
from gpuwb.health.status.gpu import gpu_name
from gpuwb.health.status.next_steps import with_way_back
from gpuwb.model.results.records import Record
from gpuwb.model.results.rows import Row, result_rows
from gpuwb.views.html.report_files import report_path
from gpuwb.views.pages.watch import dashboard
from gpuwb.watcher.loop import Poll, explain
from gpuwb.watcher.memory import give_back_memory, pin_trim_threshold
from gpuwb.watcher.status import Status, serve
from gpuwb.workbench.handles.campaigns import is_asked_to_stop
from gpuwb.workbench.handles.documents import Analysis
from gpuwb.workbench.handles.launch import after_retest
from gpuwb.workbench.handles.published import publish_reports, publish_results
from gpuwb.workbench.handles.results import Result
from gpuwb.workbench.options.connection import Connection
from gpuwb.workbench.options.notifying import notebook_page, notifier_for, receivers_for
from gpuwb.workbench.options.watch import watcher_for

# What a watch with no end keeps of its latest tests, in memory and in its folder. The history has them all.
_MOST_RECORDS = 20
MOST_REPORTS = 100
_REPORT_NAME = re.compile(r"(auto-\d{6}-[0-9a-f]{10}|(new|retest|sweep)-[0-9a-f]{10}-\d)\.html")
_MOST_LINES = 20


class WatchSummary(msgspec.Struct):
    """What the `summary` option writes."""

    verdict: str
    exit_status: int
    sentence: str
    rows: list[Row]


class Watch:
    def __init__(self, connection: Connection, options: WatchOptions, out: TextIO | None = None) -> None:
        self.connection, self._options, self._out = connection, options, out or sys.stdout
        self.stop = threading.Event()
        # A watch that ends has a verdict, which takes every record.
        self._records: deque[Record] = deque(maxlen=_MOST_RECORDS if options.duration is None else None)
        self._said: set[str] = set()
        self._campaigns: deque[str] = deque(maxlen=MOST_REPORTS)
        self._poll = Poll()
        check_destination(connection.settings.publish)
        receivers_for(connection, options.notify)
        self._watcher = watcher_for(options, connection)
        self._watcher.notifier = notifier_for(connection, options.notify, self._watcher.device, self._page_of)

    def close(self) -> None:
        self._watcher.close()

    def run(self) -> Analysis:
        """To the end of the duration, and of the tests begun by then. When stopped early, those go on by themselves."""
        with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
            stack.callback(self.close)
            status = Status(self._watcher, self._options.interval)
            if self._options.listen:
                server = stack.enter_context(serve(status, self._options.listen))
                stack.callback(server.shutdown)
            self._loop(status)
        return self._analysis()

    def _loop(self, status: Status) -> None:
        options, watcher = self._options, self._watcher
        due = time.monotonic()
        end = float("inf") if options.duration is None else due + options.duration
        if options.duration is None:
            pin_trim_threshold()
        while not (self.stop.is_set() or is_asked_to_stop()):
            has_queue = self._poll.has_queue and watcher.has_room
            if (due <= end and time.monotonic() >= due) or has_queue:
                due = max(due, time.monotonic()) if has_queue else max(due + options.interval, time.monotonic())
                self._poll = watcher.poll()
                status.update(self._poll)
                self._narrate()
            if self._finish_ended() and options.duration is None:
                give_back_memory()
            if due > end and not watcher.running and not self._poll.has_queue:
                return
            self.stop.wait(0.1)

    def _narrate(self) -> None:
        """Each state is said once, when it begins."""
        poll = self._poll
        gpus = [gpu for node in poll.health for gpu in node.gpus]
        silent = [f"{node.node}: health is unknown: {problem}" for node in poll.health for problem in node.problems]
        lines = [
            *([f"Watching {len(gpus)} GPUs on {len(poll.health)} nodes."] if poll.has_health else []),
            *self._problems(poll.problems),
            *(
                f"{gpu.node}: {gpu_name(gpu.gpu)} is unhealthy: {gpu.findings[0].text}"
                for gpu in gpus
                if gpu.state is State.UNHEALTHY
            ),
            *(f"{node}: waiting: {reason}" for node, reason in poll.waiting.items()),
            *(f"{node}: testing, in campaign {item.plan.campaign}" for node, item in self._watcher.running.items()),
            *(f"{node}: {note}" for node, item in self._watcher.running.items() for note in item.plan.warnings),
            *silent[:_MOST_LINES],
            *([f"And {len(silent[_MOST_LINES:])} more health sources did not answer."] if silent[_MOST_LINES:] else []),
        ]
        for line in (line for line in lines if line not in self._said):
            self._say(line)
        self._said = set(lines)

    def _problems(self, by_node: dict[str, str]) -> list[str]:
        lines = [f"{node}: {text}" if node else text for node, text in by_node.items()]
        return [*lines, *filter(None, [self._watcher.storage_problem])]

    def _finish_ended(self) -> bool:
        self._campaigns += (one.plan.campaign for one in self._watcher.running.values() if one.join(0))
        ended = self._watcher.collect()
        for execution in ended:
            self._finish(execution)
        if ended and self._watcher.notifier and not self.connection.remote and self._poll.has_health:
            self._watcher.update_statuses(self._poll)
        return bool(ended)

    def _finish(self, execution: Execution) -> None:
        records, campaign = execution.records(), execution.plan.campaign
        failed_before, in_cluster = execution.history.has_failed_before, bool(execution.plan.context)
        shown = [with_way_back(record, failed_before, in_cluster=in_cluster) for record in records]
        self._records += shown
        for row in (row for record in shown for row in result_rows(record)):
            self._say(_sentence(row))
        for line in after_retest(self.connection, execution.plan)[0] if execution.plan.release_as_of else ():
            self._say(line)
        try:
            publish_results(records, execution.history, self.connection.remote)
        except UsageError as error:
            self._say(f"The records of campaign {campaign} are not published: {error}")
        if self._options.reports is not None:
            try:
                self._report(execution)
            except Exception as error:
                remedy = f"Its result is kept, and `gpuwb history --campaign {campaign}` lists it."
                self._say(f"Campaign {campaign} has no report: {explain(error).rstrip('.')}. {remedy}")

    def _report(self, execution: Execution) -> None:
        campaign = execution.plan.campaign
        path = self._report_path(campaign)
        if self._options.duration is None:
            _keep_latest_reports(path.parent, MOST_REPORTS - 1)
        history = execution.history
        page = Result(execution.plan, execution.records(), history.events(campaign), history=history).report(path)
        self._say(f"Report: {page}")
        publish_reports(self.connection.remote, page)

    def _report_path(self, campaign: str) -> Path:
        return report_path(f"{self._options.reports}/" if self._options.reports else None, campaign)

    def _page_of(self, campaign: str) -> Path | None:
        """Only of a test that this watch has seen to."""
        if campaign not in (*self._campaigns, *(one.plan.campaign for one in list(self._watcher.running.values()))):
            return None
        return notebook_page() if self._options.reports is None else self._report_path(campaign)

    def _say(self, line: str) -> None:
        # The log may lie on the disk that has filled up.
        with contextlib.suppress(OSError):
            print(printable(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {line}"), file=self._out, flush=True)

    def _analysis(self) -> Analysis:
        poll, watcher, cluster = self._poll, self._watcher, self.connection.remote
        if self._records and poll.has_health:
            watcher.update_statuses(poll)
        if watcher.notifier:
            watcher.notifier.finish()
        unfinished = dict.fromkeys(watcher.running, "its test had not ended when the watch stopped")
        page = dashboard(
            list(self._records),
            poll.statuses,
            poll.waiting | unfinished,
            [*self._problems(poll.problems | watcher.lost), *filter(None, [watcher.config_error])],
            notices=watcher.notifier.problems if watcher.notifier else (),
            device=watcher.device,
            facts=(f"context {cluster.context}" if cluster else "this machine",),
        )
        if self._options.summary:
            rows = [row for record in self._records for row in result_rows(record)]
            summary = WatchSummary(page.verdict.value, page.verdict.exit_status, page.sentence, rows)
            try:
                replace_file(Path(self._options.summary), msgspec.json.encode(summary))
            except OSError as error:
                raise UsageError(f"cannot write {self._options.summary}: {error.strerror}") from error
        return Analysis(page, "tests")


def _sentence(row: Row) -> str:
    # Never the node's name alone, since one GPU's pass is not the node's.
    gpu = (row["uuid"] or "an unidentified GPU") if row["gpu"] is None else f"GPU {row['gpu']}"
    parts = (
        f"{row['node']}: {gpu} {row['verdict']} ({row['recipe']}).",
        row["reason"] and f"{row['reason']}.",
        row["next_step"],
    )
    return " ".join(filter(None, parts))


def _keep_latest_reports(folder: Path, count: int) -> None:
    """Only of those that a watcher wrote. A twin may be deleting them too."""
    with contextlib.suppress(OSError):
        ours = [path for path in folder.iterdir() if _REPORT_NAME.fullmatch(path.name)]
        for path in sorted(ours, key=lambda path: path.stat().st_mtime, reverse=True)[count:]:
            path.unlink()
