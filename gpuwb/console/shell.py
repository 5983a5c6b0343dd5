"""The console's frame: which cluster it acts on, its notices, and its pages."""

from typing import Any

import ipywidgets as widgets

from gpuwb.automation.parameters import Parameters
from gpuwb.console import parts
from gpuwb.console.archive import Archive
from gpuwb.console.browsing import Events, Health
from gpuwb.console.following import Following
from gpuwb.console.marking import Marking
from gpuwb.console.picker import Picker
from gpuwb.console.planning import Planning
from gpuwb.console.state import Action, ConsoleState
from gpuwb.console.unfinished import Unfinished
from gpuwb.errors import GpuwbError
from gpuwb.views.html.blocks import Html
from gpuwb.views.html.rendering import render
from gpuwb.workbench.facade import Workbench
from gpuwb.workbench.handles.campaigns import Campaign, Plan
from gpuwb.workbench.handles.results import Result


class Console:
    """Displays itself in JupyterLab. Nothing in the cluster changes without a confirmation."""

    def __init__(self, workbench: Workbench) -> None:
        self.workbench = workbench
        self._state = state = ConsoleState(workbench)
        self._picker = picker = Picker(state, self._identify, self._triage)
        self._archive, self._following = Archive(state), Following(state, self._open, self._refresh)
        self._health, events = Health(state, picker), Events(state, picker)
        self._unfinished = Unfinished(state, self._following)
        self._next = state.button("Set up a test", lambda: self._go("Test"), "primary")
        self._next.disabled = True
        picker.on_change(lambda: setattr(self._next, "disabled", not picker.names))
        self._pages = {
            "Fleet": parts.column(picker.widget, parts.line(self._next), Marking(state, picker, self._start).widget),
            "Test": Planning(state, picker, self._start).widget,
            "Progress": parts.column(self._following.widget, self._unfinished.widget),
            "Results": self._archive.widget,
            "Health": self._health.widget,
            "Events": events.widget,
        }
        self._loaders: dict[str, Action] = {"Fleet": self._refresh, "Results": self._archive.load}
        self._loaders |= {"Health": self._health.load, "Events": events.load, "Progress": self._unfinished.load}
        names = [name for name in self._pages if state.connection.remote or name not in ("Fleet", "Events")]
        self._header, self._tabs = widgets.HTML(), widgets.ToggleButtons(options=names).add_class("tabs")
        # Only the open page is in the browser: a figure drawn while hidden would have no width.
        self._body = widgets.VBox().add_class("page")
        top = widgets.VBox([self._header, widgets.HBox([self._tabs, state.activity]).add_class("bar"), state.notices])
        style = widgets.HTML(f"<style>{render('console.css')}</style>", layout={"display": "none"})
        self.widget = widgets.VBox([style, top.add_class("top"), self._body]).add_class("gpuwb-console")
        self._draw_header(False)
        state.watch(self._turn, self._tabs)
        self._turn()
        self._unfinished.load(announce=True)

    @property
    def busy(self) -> bool:
        """Whether it is reading or changing something. Following a campaign does not count."""
        return self._state.busy

    @property
    def picked(self) -> list[str]:
        return self._picker.names

    @property
    def campaigns(self) -> list[Campaign]:
        """Those started or followed here, oldest first."""
        return list(self._following.campaigns)

    @property
    def result(self) -> Result | None:
        """The one that is open under Results."""
        return self._archive.result

    def close(self) -> None:
        """Remove the console. Its campaigns go on."""
        self._state.closed.set()
        for widget in (self.widget, *self._pages.values()):
            parts.discard(widget)

    def __repr__(self) -> str:
        return f"gpuwb's console on {self._state.where}. Run this cell in JupyterLab to use it."

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {**self.widget._repr_mimebundle_(**options), "text/plain": repr(self)}

    def _draw_header(self, is_simulated: bool) -> None:
        self._header.value = render(
            "console_header.html", cluster=self._state.connection.remote, simulated=is_simulated
        )

    def _identify(self) -> None:
        self._draw_header(self._state.connection.cluster.is_sandbox)

    def _refresh(self) -> None:
        if self._state.connection.remote:
            self._picker.load()

    def _go(self, page: str) -> None:
        self._tabs.value = page

    def _turn(self) -> None:
        self._body.children = [self._pages[self._tabs.value]]
        if load := self._loaders.get(self._tabs.value):
            load()

    def _start(self, plan: Plan) -> None:
        def start() -> None:
            self._following.add(plan.start())
            self._go("Progress")

        self._state.run("Starting", start)

    def _triage(self, node: str) -> None:
        self._go("Health")
        self._health.triage(node)

    def _open(self, result: Result) -> None:
        self._archive.show(result)
        self._go("Results")


class Unconnected(Html):
    """Stands in for a console that has no cluster, and says how to get one."""

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return "The console has no cluster: `gpuwb lab --sandbox` starts a simulated one."


def open_console(parameters: Parameters) -> Console | Unconnected:
    """The console for a notebook's parameters."""
    try:
        return Console(parameters.connect())
    except GpuwbError as error:
        # The rest of the message is advice for the command line.
        return Unconnected(render("console_unconnected.html", cause=str(error).partition(" Set KUBECONFIG")[0]))
