"""The page that opens campaigns' results. Opening one never starts or resumes anything."""

import contextlib
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta

import ipywidgets as widgets

from gpuwb.campaign.execution.controller import CANCELLATION
from gpuwb.console import parts
from gpuwb.console.state import ConsoleState, Latest
from gpuwb.errors import GpuwbError, UsageError
from gpuwb.history.outlines import records_to_show
from gpuwb.model.results.rows import Row
from gpuwb.model.results.verdicts import Verdict
from gpuwb.views.html.blocks import Block, Html
from gpuwb.views.html.rendering import count, minute
from gpuwb.views.html.report_files import report_path
from gpuwb.views.html.style import LOOKS
from gpuwb.views.html.tables import CARD, Table
from gpuwb.workbench.handles.launch import known_plan
from gpuwb.workbench.handles.results import Result
from gpuwb.workbench.options.frames import rows_of

PERIODS = (("Last day", 1), ("Last week", 7), ("Last 30 days", 30), ("Last year", 365))
_MOST_CAMPAIGNS = 500
_SHOWN = {
    "verdict": "Verdict",
    CARD: "Node and GPU",
    "recipe": "Recipe",
    "device": "Device",
    "reason": "What was found",
}


class Archive:
    def __init__(self, state: ConsoleState) -> None:
        self._state, self._listing, self._opening = state, Latest(state), Latest(state)
        self.result: Result | None = None
        # The campaign to choose once the list has it.
        self._wanted: str | None = None
        self._is_listing = False
        self._period, self._campaign = parts.choice("Period", PERIODS, value=7), parts.choice("Campaign", ())
        self._save, self._said, self._panel = (
            state.button("Save as HTML", self._write),
            widgets.HTML(),
            parts.Panel(state),
        )
        choosing = parts.line(
            self._period, self._campaign.add_class("wide"), state.button("Open", self._open), self._save
        )
        self.widget = parts.column(choosing, self._said, self._panel.widget)
        state.watch(self.load, self._period)
        state.watch(self._chosen, self._campaign)

    def load(self) -> None:
        since = datetime.now(UTC) - timedelta(days=self._period.value)
        self._listing.ask(
            "Reading the history",
            lambda: _campaigns(self._state.connection.synced_history().results(since=since)),
            self._list,
        )

    def show(self, result: Result) -> None:
        self._wanted = result.campaign
        self._opening.ask("Drawing the result", lambda: (result, result.show().blocks), self._draw)

    def _list(self, campaigns: list[tuple[str, str]]) -> None:
        wanted, self._wanted = self._wanted or self._campaign.value, None
        listed = campaigns[:_MOST_CAMPAIGNS]
        names = [name for _, name in listed]
        self._is_listing = True
        try:
            self._campaign.options = listed
            self._campaign.value = wanted if wanted in names else next(iter(names), None)
        finally:
            self._is_listing = False
        self._save.disabled = not names
        if wanted not in names:
            self._chosen()
        cut = f"The latest {len(listed)} of {len(campaigns):,} campaigns are listed." if campaigns != listed else ""
        self._said.value = parts.paragraph(cut) if listed else parts.paragraph("No campaign in this period.", "empty")

    def _chosen(self) -> None:
        """What is on show is never another campaign than the one that is chosen."""
        if not self._is_listing:
            self._opening.forget()
            self._draw((None, ()))

    def _open(self) -> None:
        if (name := self._campaign.value) is None:
            raise UsageError("there is no campaign to open")
        self._opening.ask("Drawing the result", lambda: self._read(name), self._draw)

    def _read(self, name: str) -> tuple[Result | None, tuple[Block, ...]]:
        connection = self._state.connection
        history = connection.synced_history()
        plan = None
        with contextlib.suppress(GpuwbError):
            plan = known_plan(connection.remote, history, name)
        if plan is None:
            why = "The plan of this campaign is not available"
        else:
            records, outlined = records_to_show(history, [spec for step in plan.steps for spec in plan.specs(step)])
            if len(records) == len(plan.all_runs()):
                by_node = sorted(records, key=lambda record: record.node)
                result = Result(plan, by_node, history.events(name), history=history, outlined=outlined)
                return result, result.show().blocks
            why = f"Only {len(records):,} of this campaign's {len(plan.all_runs()):,} runs have reported"
        rows = sorted(
            rows_of(self._state.workbench.history(campaign=name)), key=lambda row: Verdict(row["verdict"]).rank
        )
        notice = Html(parts.paragraph(f"{why}, so it has no verdict as a whole. These are its results.", "caution"))
        return None, (notice, Table("results", rows, (), _SHOWN, stacks=True))

    def _draw(self, opened: tuple[Result | None, tuple[Block, ...]]) -> None:
        self.result, blocks = opened
        self._panel.show(*blocks)

    def _write(self) -> None:
        name, opened = self._campaign.value, self.result

        def write() -> None:
            result = opened if opened and opened.campaign == name else self._read(name)[0]
            if result is None:
                raise UsageError(f"campaign {name} has no verdict as a whole, and so no report: open it to see why")
            self._said.value = parts.paragraph(f"Saved {result.report(report_path(None, name))}")

        self._state.run("Writing the report", write)


def _campaigns(results: list[Row]) -> list[tuple[str, str]]:
    """Each one's line and name, the latest first. The rows may be a part only, so no line claims a pass."""
    grouped: dict[str, list[Row]] = defaultdict(list)
    for row in reversed(results):
        if row["campaign"]:
            grouped[row["campaign"]].append(row)
    campaigns = []
    for name, rows in grouped.items():
        words = Counter(map(_word, sorted(rows, key=lambda row: Verdict(row["verdict"]).rank)))
        tally = ", ".join(
            [count(len(rows), "result"), *(f"{number:,} {word}" for word, number in words.items() if word)]
        )
        campaigns.append((f"{name} · {rows[0]['recipe']} · {tally} · {minute(rows[0]['time'])} UTC", name))
    return campaigns


def _word(row: Row) -> str | None:
    verdict = Verdict(row["verdict"])
    if row["reason"] == CANCELLATION.reason:
        return "cancelled"
    return {Verdict.PASS: None, Verdict.WARN: "warned"}.get(verdict, LOOKS[verdict].tally)
