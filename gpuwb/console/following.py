"""The page that follows campaigns."""

import math
from collections import Counter
from collections.abc import Callable

import ipywidgets as widgets

from gpuwb.console import parts
from gpuwb.console.state import Action, ConsoleState
from gpuwb.model.results.rows import Row
from gpuwb.model.results.verdicts import Verdict
from gpuwb.views.html.rendering import render
from gpuwb.views.html.tables import Table
from gpuwb.workbench.handles.campaigns import Campaign, execution_of
from gpuwb.workbench.handles.results import Result
from gpuwb.workbench.options.frames import rows_of

_REDRAW_S = 0.5
_GPU_ROWS = 16
_NODES = {"node": "Node", "state": "Stage", "detail": "Detail"}
_GPUS = {"node": "Node", "gpu": "GPU", "iteration": "Iteration", "action": "Action"}
_GPUS |= {"temperature_c": "Temperature", "power_w": "Power", "clock_mhz": "Clock", "slowdown": "Slowed by"}
_UNITS = {"temperature_c": "°C", "power_w": "W", "clock_mhz": "MHz"}


class Following:
    def __init__(self, state: ConsoleState, open_result: Callable[[Result], object], finished: Action) -> None:
        self._state, self._open_result, self._finished = state, open_result, finished
        self._runs: list[_Run] = []
        self.campaigns: list[Campaign] = []
        self.widget = parts.column(widgets.HTML(parts.paragraph("This console follows no test yet.", "empty")))

    def add(self, campaign: Campaign) -> None:
        """Finished ones make way: they are under Results."""
        # Someone is looking, so it waits for the API server however long that takes.
        execution_of(campaign).patience_s = math.inf
        run = _Run(self._state, campaign, self._open_result)
        self.campaigns.append(campaign)
        self._runs = [run, *(earlier for earlier in self._runs if not earlier.is_over)]
        old, self.widget.children = self.widget.children, [item.widget for item in self._runs]
        for widget in set(old) - set(self.widget.children):
            parts.discard(widget)
        self._state.run(None, lambda: run.follow(self._finished))


class _Run:
    def __init__(self, state: ConsoleState, campaign: Campaign, open_result: Callable[[Result], object]) -> None:
        self._state, self._campaign, self.is_over = state, campaign, False
        self._top, self._outcome = widgets.HTML(), parts.Panel(state)
        self._nodes, self._gpus = parts.Listing(state, _node_table([])), parts.Listing(state, _gpu_table([]), _GPU_ROWS)
        self._confirmation = parts.Confirmation(state)
        self._cancel = state.button("Cancel the test…", self._ask_to_cancel)
        self._result: Result | None = None
        self._open = state.button("Open the result", lambda: self._result and open_result(self._result), "primary")
        parts.reveal(self._open, False)
        self._live = parts.column(self._top, self._nodes.widget, self._gpus.widget)
        buttons = parts.line(self._cancel, self._open)
        self.widget = parts.column(self._live, self._outcome.widget, buttons, self._confirmation.widget)
        self.widget.add_class("run")
        self._draw()

    def follow(self, finished: Action) -> None:
        while not self._campaign.done:
            if self._state.closed.wait(_REDRAW_S):
                return
            self._draw()
        self._confirmation.withdraw()
        parts.reveal(self._cancel, False)
        parts.reveal(self._live, False)
        try:
            self._result = self._campaign.wait()
            self._outcome.show(*self._result.show_verdict().blocks)
            parts.reveal(self._open, True)
        except Exception as error:
            self._top.value = parts.paragraph(f"Campaign {self._campaign.id} stopped unexpectedly: {error}", "problem")
            self._live.children = [self._top]
            parts.reveal(self._live, True)
            raise
        finally:
            self.is_over = True
            finished()

    def _draw(self) -> None:
        nodes = rows_of(self._campaign.progress())
        stages = Counter(row["stage"] for row in nodes)
        said = {"outage": execution_of(self._campaign).outage, "is_cancelling": self._cancel.disabled}
        self._top.value = render(
            "console_run.html", campaign=self._campaign.id, stages=stages, total=len(nodes), **said
        )
        self._nodes.show(_node_table(nodes))
        self._gpus.show(_gpu_table(rows_of(self._campaign.telemetry())))

    def _ask_to_cancel(self) -> None:
        question = f"Cancel campaign {self._campaign.id} on {self._state.where}? What it has found is kept."
        self._confirmation.ask(question, [], "Stop it", self._stop, "danger")

    def _stop(self) -> None:
        self._cancel.disabled = True
        self._state.run("Cancelling, and cleaning up", self._campaign.cancel)


def _node_table(nodes: list[Row]) -> Table:
    rows = [row | {"state": row["verdict"] or row["stage"]} for row in sorted(nodes, key=_urgency)]
    return Table("progress", rows, (), _NODES, when_empty="")


def _urgency(row: Row) -> tuple[int, int]:
    """Failures, then what is running, then the rest."""
    if row["verdict"] is None:
        return 1, row["stage"] == "waiting"
    verdict = Verdict(row["verdict"])
    return 0 if verdict.is_failure else 2, verdict.rank


def _gpu_table(gpus: list[Row]) -> Table:
    rows = [
        row
        | {name: "no reading" if row[name] is None else f"{row[name]:,.0f} {unit}" for name, unit in _UNITS.items()}
        | {"gpu": row["uuid"] if row["gpu"] is None else str(row["gpu"]), "slowdown": ", ".join(row["slowdown"] or ())}
        for row in sorted(gpus, key=lambda row: (row["node"], row["gpu"] or 0))
    ]
    return Table(
        "telemetry", rows, (), _GPUS, ["slowdown"], when_empty="Each GPU under test reports here every few seconds."
    )
