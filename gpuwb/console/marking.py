"""Labelling, quarantining, retesting and releasing the picked nodes. Each is a dry run first."""

import functools
from collections.abc import Callable

import pandas as pd

from gpuwb.console import parts
from gpuwb.console.picker import Picker
from gpuwb.console.planning import ask_to_start
from gpuwb.console.state import ConsoleState
from gpuwb.errors import UsageError
from gpuwb.model.results.rows import Row
from gpuwb.views.html.rendering import count
from gpuwb.views.html.tables import Table
from gpuwb.workbench.handles.campaigns import Plan
from gpuwb.workbench.options.frames import rows_of
from gpuwb.workbench.options.labels import parse_labels

_SHOWN = {"node": "Node", "result": "Result", "changes": "Changes", "was": "Was", "error": "Error", "why": "Reason"}
_SHOWN |= {"cannot_return": "DaemonSets that do not tolerate the taint", "cleared": "Closes the failures of"}
_SHOWN |= {"status": "Status afterwards"}


class Marking:
    def __init__(self, state: ConsoleState, picker: Picker, start: Callable[[Plan], None]) -> None:
        self._state, self._picker, self._start = state, picker, start
        self._labels = parts.field("Labels", "burn-in=done  old-label-")
        self._reason = parts.field("Reason", "kept in the node's history")
        self._confirmation, self._outcome = parts.Confirmation(state), parts.Panel(state)
        self._controls = parts.line(
            parts.line(self._labels, state.button("Label…", self._label)),
            parts.line(
                self._reason,
                state.button("Quarantine…", self._quarantine),
                state.button("Retest and release…", self._retest),
                state.button("Release…", self._free),
            ),
        ).add_class("marking")
        self.widget = parts.column(self._controls, self._confirmation.widget, self._outcome.widget)
        state.watch(self._confirmation.withdraw, self._labels, self._reason)
        picker.on_change(self._repick)
        self._repick()

    def _repick(self) -> None:
        self._confirmation.withdraw()
        self._outcome.show()
        parts.reveal(self._controls, self._picker.names)

    def _label(self) -> None:
        labels = parse_labels(self._labels.value.replace(",", " ").split())
        self._propose("Label", "", functools.partial(self._state.workbench.label, labels=labels))

    def _quarantine(self) -> None:
        change = functools.partial(self._state.workbench.quarantine, reason=self._reason.value.strip())
        self._propose("Quarantine", "New pods stay off, and none is evicted.", change)

    def _free(self) -> None:
        change = functools.partial(self._state.workbench.release, reason=self._reason.value.strip())
        self._propose("Release", "With no test, a GPU that failed then reads “released, not retested”.", change)

    def _retest(self) -> None:
        names, notice = self._picker.names, "A node is released only if every GPU passes or warns."
        self._outcome.show()
        self._confirmation.prepare(
            "Planning",
            lambda: self._state.workbench.plan(nodes=names, retest=True, release=True),
            lambda plan: ask_to_start(self._state, self._confirmation, plan, [notice], self._start),
        )

    def _propose(self, verb: str, consequence: str, change: Callable[..., pd.DataFrame]) -> None:
        names = self._picker.names
        if not names:
            raise UsageError("pick a node first")

        def ask(rows: list[Row]) -> None:
            affected = [row["node"] for row in rows if row["result"].startswith("would ")]
            answer = f"{verb} {count(len(affected), 'node')}"
            question = f"{answer} on {self._state.where}? {consequence}" if affected else "Nothing would change."
            action = functools.partial(self._state.run, "Changing nodes", lambda: self._apply(change, affected))
            self._confirmation.ask(question, [_table(rows)], answer, action if affected else None, "danger")

        self._outcome.show()
        self._confirmation.prepare("Looking at the nodes", lambda: rows_of(change(names, dry_run=True)), ask)

    def _apply(self, change: Callable[..., pd.DataFrame], names: list[str]) -> None:
        try:
            self._outcome.show(_table(rows_of(change(names))))
        finally:
            self._picker.load()


def _table(rows: list[Row]) -> Table:
    rows = [{name: value or None for name, value in row.items()} for row in rows]
    return Table(
        "changes", sorted(rows, key=lambda row: row["result"] != "failed"), (), _SHOWN, ["result"], stacks=True
    )
