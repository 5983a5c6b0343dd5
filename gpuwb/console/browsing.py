"""The pages that only read: health, and Events."""

from collections import Counter
from collections.abc import Sequence

from gpuwb.console import parts
from gpuwb.console.archive import PERIODS
from gpuwb.console.pasting import Pasting
from gpuwb.console.picker import Picker
from gpuwb.console.state import ConsoleState, Latest
from gpuwb.errors import UsageError
from gpuwb.files.reading import Stream
from gpuwb.health.rules.findings import State, health_rows
from gpuwb.health.saved import read_saved
from gpuwb.model.results.events import TEST_REASONS
from gpuwb.model.results.rows import Row
from gpuwb.views.html.blocks import Block, Html
from gpuwb.views.html.rendering import count, some_of
from gpuwb.views.html.tables import CARD, Table
from gpuwb.workbench.options.frames import rows_of

_HEALTH = {"state": "State", CARD: "Node and GPU", "finding": "Findings", "note": "Held by", "next_step": "Next step"}


class Health:
    def __init__(self, state: ConsoleState, picker: Picker) -> None:
        self._state, self._picker, self._latest, self._panel = state, picker, Latest(state), parts.Panel(state)
        buttons = parts.line(state.button("Refresh", self.load), state.button("Triage", self._triage))
        self.widget = parts.column(buttons, Pasting(state, self._diagnose).widget, self._panel.widget)

    def load(self) -> None:
        names, scope = self._picker.names, _scope(self._state, self._picker)
        self._panel.show()
        self._latest.ask("Reading health", lambda: self._read(names, scope), lambda blocks: self._panel.show(*blocks))

    def _read(self, names: Sequence[str], scope: Html) -> list[Block]:
        return _health_blocks(rows_of(self._state.workbench.health(nodes=names or None)), scope)

    def _diagnose(self, files: list[Stream]) -> None:
        scope = Html(parts.paragraph(f"From {some_of(map(str, files))}, and not from {self._state.where}."))
        self._panel.show()
        self._latest.ask(
            "Reading",
            lambda: _health_blocks(health_rows(read_saved(files)), scope),
            lambda blocks: self._panel.show(*blocks),
        )

    def _triage(self) -> None:
        names = self._picker.names
        if self._state.connection.remote and len(names) != 1:
            raise UsageError("triage looks at one node: pick exactly one under Fleet")
        self.triage(*names)

    def triage(self, *names: str) -> None:
        self._panel.show()
        self._latest.ask(
            "Looking at the node",
            lambda: Html(self._state.workbench.triage(*names)._repr_html_()),
            self._panel.show,
        )


class Events:
    def __init__(self, state: ConsoleState, picker: Picker) -> None:
        self._state, self._picker, self._latest, self._panel = state, picker, Latest(state), parts.Panel(state)
        self._period = parts.choice("Period", PERIODS, value=7)
        self._reason = parts.choice("Reason", [("any", ""), *((name, name) for name in sorted(TEST_REASONS))])
        filters = parts.line(self._period, self._reason, state.button("Refresh", self.load))
        self.widget = parts.column(filters, self._panel.widget)
        state.watch(self.load, self._period, self._reason)

    def load(self) -> None:
        days, reason, names = self._period.value, self._reason.value or None, self._picker.names
        scope = _scope(self._state, self._picker)
        self._panel.show()
        self._latest.ask(
            "Reading Events",
            lambda: self._state.workbench.timeline(days=days, nodes=names or None, reason=reason).show().blocks,
            lambda blocks: self._panel.show(scope, *blocks),
        )


def _health_blocks(found: Sequence[Row], scope: Html) -> list[Block]:
    rows = [
        row
        | {
            "finding": "; ".join(row["findings"] or ()),
            "note": ", ".join(row["workload"] or ()),
            "uuid": row["uuid"] or row["pci"],
        }
        for row in sorted(found, key=lambda row: State(row["state"]).rank)
    ]
    gpus = [row for row in rows if row["gpu"] is not None or row["uuid"]]
    tally = ", ".join(f"{number:,} {state}" for state, number in Counter(row["state"] for row in gpus).items())
    sentence = f"Of {count(len(gpus), 'GPU')}: {tally}." if gpus else "No GPU is named."
    if others := sum(State(row["state"]).is_fault for row in rows if row["gpu"] is None and not row["uuid"]):
        sentence += f" {count(others, 'node')} with a fault that names no GPU."
    table = Table("health", rows, (), _HEALTH, when_empty="", stacks=True)
    return [Html(parts.paragraph(sentence, "question")), scope, table]


def _scope(state: ConsoleState, picker: Picker) -> Html:
    everything = "Every GPU node. Pick some under Fleet to narrow this." if state.connection.remote else "This machine."
    return Html(parts.paragraph(picker.sentence or everything))
