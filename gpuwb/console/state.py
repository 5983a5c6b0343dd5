"""What the pages share: the workbench, work in the background, and the one place where errors are shown."""

import contextlib
import logging
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ipywidgets as widgets

from gpuwb.campaign.execution.request_queue import OUTAGE
from gpuwb.errors import GpuwbError
from gpuwb.views.html.rendering import render
from gpuwb.workbench.facade import Workbench, connection_of

Action = Callable[[], object]

_MOST_NOTICES = 5
_THREAD = "gpuwb console"


class _Notice(NamedTuple):
    is_error: bool
    text: str
    details: str = ""


class _Warnings(logging.Handler):
    """The library's warnings. From a thread, they would land under whichever cell ran last."""

    def __init__(self, show: Callable[[_Notice], None]) -> None:
        super().__init__(logging.WARNING)
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, OUTAGE):
            # Progress shows it for just as long as it lasts.
            return
        if record.thread != threading.main_thread().ident:
            self._show(_Notice(False, record.getMessage()))
        elif logging.lastResort and not logging.getLogger().handlers:
            # A cell's own, which Python prints only while there is no handler at all.
            logging.lastResort.handle(record)


class ConsoleState:
    def __init__(self, workbench: Workbench) -> None:
        self.workbench, self.connection = workbench, connection_of(workbench)
        self.where = f"context {self.connection.remote.context}" if self.connection.remote else "this machine"
        self.closed = threading.Event()
        self._lock = threading.RLock()
        self._notices: list[_Notice] = []
        self._tasks: list[str | None] = []
        self._warnings = _Warnings(self._show)
        self._board = widgets.HTML().add_class("grow")
        self.activity = widgets.HTML().add_class("activity")
        self.notices = widgets.HBox([self._board, self.button("Dismiss", self._dismiss)]).add_class("notices")
        self._draw()

    @property
    def busy(self) -> bool:
        return any(self._tasks)

    def button(self, text: str, action: Action, style: str = "") -> Any:
        button = widgets.Button(description=text, button_style=style)
        button.on_click(lambda _: self._on_input(action))
        return button

    def watch(self, action: Action, *inputs: Any) -> None:
        for widget in inputs:
            widget.observe(lambda _: self._on_input(action), "value")

    def warn(self, text: str) -> None:
        self._show(_Notice(False, text))

    def withdraw(self, text: str) -> None:
        with self._changing():
            self._notices = [notice for notice in self._notices if notice.text != text]

    def _on_input(self, action: Action) -> None:
        """An error was about the last thing that the user did. A thread of ours may set a widget too."""
        if threading.current_thread().name != _THREAD and action != self._dismiss:
            with self._changing():
                self._notices = [notice for notice in self._notices if not notice.is_error]
        self.attempt(action)

    def attempt(self, action: Action) -> None:
        """ipywidgets would send a callback's exception to a log that nobody has open."""
        try:
            action()
        except GpuwbError as error:
            self._show(_Notice(True, str(error)))
        except Exception as error:
            self._show(_Notice(True, f"{type(error).__name__}: {error}", traceback.format_exc()))

    def run(self, doing: str | None, work: Action) -> None:
        """In a thread, so that the kernel stays free. With no `doing`, the console does not count as busy."""

        def task() -> None:
            try:
                self.attempt(work)
            finally:
                with self._changing():
                    self._tasks.remove(doing)

        with self._changing():
            self._tasks.append(doing)
        threading.Thread(target=task, name=_THREAD, daemon=True).start()

    def _show(self, notice: _Notice) -> None:
        with self._changing():
            if notice not in self._notices:
                self._notices.insert(0, notice)

    def _dismiss(self) -> None:
        """Only those on show, so that none goes unread."""
        with self._changing():
            del self._notices[:_MOST_NOTICES]

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            library = logging.getLogger("gpuwb")
            (library.addHandler if self._tasks else library.removeHandler)(self._warnings)
            self._notices.sort(key=lambda notice: not notice.is_error)
            self._draw()

    def _draw(self) -> None:
        shown, rest = self._notices[:_MOST_NOTICES], self._notices[_MOST_NOTICES:]
        self._board.value = render("console_notices.html", notices=shown, more=len(rest))
        self.notices.layout.display = None if shown else "none"
        self.activity.value = next((f"{doing}…" for doing in reversed(self._tasks) if doing), "")


class Latest:
    """Of several answers under way, lets only the last one asked for be shown."""

    def __init__(self, state: ConsoleState) -> None:
        self._state, self._lock, self._wanted = state, threading.RLock(), object()

    def ask(self, doing: str, find: Callable[[], Any], show: Callable[[Any], object]) -> None:
        self._wanted = ticket = object()

        def work() -> None:
            answer = find()
            with self._lock:
                if self._wanted is ticket:
                    show(answer)

        self._state.run(doing, work)

    def forget(self) -> None:
        with self._lock:
            self._wanted = object()
