"""Carrying out a plan in the background: what a local run and a cluster's campaign have in common."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from gpuwb.campaign.planning.plan import PlanData, Step
from gpuwb.cluster.client.objects import Node
from gpuwb.history.store import History
from gpuwb.model.results.progress import Progress
from gpuwb.model.results.records import Record
from gpuwb.model.results.rows import diagnosis_of
from gpuwb.model.results.verdicts import Verdict, worst

UNFINISHED = "the test has not finished"
_OUTAGE_S = 180.0


class Stage(StrEnum):
    WAITING = "waiting"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    DONE = "done"


class Update(Struct, frozen=True):
    node: str
    stage: Stage
    detail: str = ""
    verdict: Verdict | None = None


class Listener(NamedTuple):
    """Reacts to a run's result. It may be called again for the same one, and is retried while the cluster is away."""

    # Completes "cannot ... NODE", in a warning.
    verb: str
    wants: Callable[[Record], bool]
    react: Callable[[Record], None]


class Listeners(NamedTuple):
    """`before` and `after` are retried, and repeated by a client that attaches, as each listener is."""

    # It asks for the plan's nodes when it needs them, since they may change while it prunes.
    before: Callable[[Callable[[], Sequence[Node]]], None] = lambda _: None
    each: Sequence[Listener] = ()
    after: Callable[[Sequence[Record]], None] = lambda _: None
    # Once, however the campaign has ended.
    close: Callable[[], None] = lambda: None


class Execution(ABC):
    def __init__(self, plan: PlanData, history: History, listeners: Listeners | None = None) -> None:
        self.plan, self._listeners = plan, listeners or Listeners()
        self.history = history
        # Every change of a node's stage, in order. Only ever appended to, so other threads may read it.
        self.updates: list[Update] = []
        self.latest = {step.node: Update(step.node, Stage.WAITING) for step in plan.steps}
        # By node, what each of its GPUs last said of itself.
        self.live: dict[str, Sequence[Progress]] = {}
        self.error: Exception | None = None
        # Why the API server cannot be reached just now, and for how long that is borne.
        self.outage: str | None = None
        self.patience_s = _OUTAGE_S
        self._records: dict[str, Record] = {}
        self._cancelled = threading.Event()
        self._over = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._guarded, name=f"campaign {self.plan.campaign}", daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()

    def abandon(self) -> None:
        """Stop following, and leave running whatever can go on without this process."""
        self.cancel()

    def join(self, timeout_s: float | None = None) -> bool:
        return self._over.wait(timeout_s)

    def records(self) -> list[Record]:
        reason = f"the campaign stopped unexpectedly: {self.error}" if self.error else UNFINISHED
        return complete_records(self.plan, list(self._records.values()), reason, broke=self.error is not None)

    @abstractmethod
    def _execute(self) -> None: ...

    def _guarded(self) -> None:
        try:
            self._execute()
        except Exception as error:  # Raised again to whoever waits.
            self.error = error
        finally:
            self._listeners.close()
            self._over.set()

    def _take(self, record: Record) -> None:
        known = self._records.get(record.run)
        if known is None or not known.tells_more_than(record):
            self._records[record.run] = record

    def _update(self, node: str, stage: Stage, detail: str = "", verdict: Verdict | None = None) -> None:
        update = Update(node, stage, detail, verdict)
        if update != self.latest[node]:
            self.latest[node] = update
            self.updates.append(update)

    def _finish(self, step: Step) -> Verdict:
        rows = [row for run in self.plan.runs(step) for row in self._records[run].gpus]
        verdict = worst(row.verdict for row in rows)
        first = next((row for row in rows if row.verdict is verdict), None)
        where = "" if first is None or first.gpu.index is None or not first.actions else f"GPU {first.gpu.index}: "
        detail = "" if verdict is Verdict.PASS or first is None else where + diagnosis_of(first.reason)
        self._update(step.node, Stage.DONE, detail, verdict)
        return verdict


class Replay(Execution):
    """A finished campaign. There is nothing to do: its result is read from the history."""

    def _execute(self) -> None:
        pass


def complete_records(plan: PlanData, found: Iterable[Record], reason: str, *, broke: bool) -> list[Record]:
    """A record for every run of the plan, by node. A run that has none gets a placeholder, which is not stored."""
    by_run = {record.run: record for record in found}
    verdict = Verdict.ERROR if broke else Verdict.INTERRUPTED
    step = f"Resume it with `gpuwb attach {plan.campaign}`." if plan.context else "Run the test again."
    specs = (spec for planned in sorted(plan.steps, key=lambda planned: planned.node) for spec in plan.specs(planned))
    return [by_run.get(spec.run) or spec.untested(verdict, reason, step) for spec in specs]
