"""The widgets that several pages use."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from html import escape
from typing import Any, TypeVar

import ipywidgets as widgets

from gpuwb.console.state import Action, ConsoleState, Latest
from gpuwb.views.html.blocks import Block, Chart
from gpuwb.views.html.tables import Table

PAGE_ROWS = 10
_Row = TypeVar("_Row")


def line(*children: Any) -> Any:
    """Side by side, wrapping on a narrow screen."""
    return widgets.HBox(children).add_class("line")


def column(*children: Any) -> Any:
    return widgets.VBox(children).add_class("column")


def field(label: str, hint: str = "", **more: Any) -> Any:
    return widgets.Text(description=label, placeholder=hint, **more).add_class("field")


def choice(label: str, options: Iterable[Any], **more: Any) -> Any:
    return widgets.Dropdown(description=label, options=options, **more).add_class("field")


def tick(label: str, value: bool = False) -> Any:
    return widgets.Checkbox(value=value, description=label, indent=False)


def paragraph(text: str, kind: str = "muted") -> str:
    return f'<p class="{kind}">{escape(text)}</p>' if text else ""


def reveal(widget: Any, is_shown: object) -> None:
    widget.layout.display = None if is_shown else "none"


def matches(search: str, text: str) -> bool:
    return all(word in text for word in search.casefold().split())


class Pager:
    """The browser gets one page of rows, however many there are."""

    def __init__(self, state: ConsoleState, draw: Action, size: int = PAGE_ROWS) -> None:
        self._draw, self._size, self._page = draw, size, 0
        self._place = widgets.HTML()
        self._back = state.button("Previous", lambda: self._turn(-1))
        self._on = state.button("Next", lambda: self._turn(1))
        self.widget = line(self._place, self._back, self._on).add_class("pager")

    def cut(self, rows: Sequence[_Row]) -> Sequence[_Row]:
        last = max(0, math.ceil(len(rows) / self._size) - 1)
        self._page = max(0, min(self._page, last))
        start = self._page * self._size
        shown = rows[start : start + self._size]
        self._place.value = paragraph(f"{start + 1:,} to {start + len(shown):,} of {len(rows):,}")
        self._back.disabled, self._on.disabled = self._page == 0, self._page == last
        reveal(self.widget, last)
        return shown

    def rewind(self) -> None:
        self._turn(-self._page)

    def _turn(self, step: int) -> None:
        self._page += step
        self._draw()


class Listing:
    """A report's table, searched and paged in the kernel."""

    def __init__(self, state: ConsoleState, table: Table, size: int = PAGE_ROWS) -> None:
        self._size, self._lock = size, threading.RLock()
        self._search, self._rows = widgets.Text(placeholder="Search these rows").add_class("search"), widgets.HTML()
        self._pager = Pager(state, self._draw, size)
        self.widget = column(self._search, self._rows, self._pager.widget)
        state.watch(self._pager.rewind, self._search)
        self.show(table)

    def show(self, table: Table) -> None:
        with self._lock:
            self._table = table
            reveal(self._search, len(table.rows) > self._size or self._search.value)
            self._draw()

    def _draw(self) -> None:
        with self._lock:
            table, search = self._table, self._search.value
            if search.strip() and table.rows:
                table = replace(table, rows=table.matching(search), when_empty="No row matches.")
            self._rows.value = replace(table, rows=self._pager.cut(table.rows), columns=(), first=self._size).as_html()


class Panel:
    """Shows a report's blocks."""

    def __init__(self, state: ConsoleState) -> None:
        self._state = state
        self.widget = column()

    def show(self, *blocks: Block) -> None:
        old, self.widget.children = self.widget.children, [self._widget(block) for block in blocks]
        for widget in old:
            discard(widget)

    def _widget(self, block: Block) -> Any:
        if isinstance(block, Table):
            return Listing(self._state, block).widget
        if isinstance(block, Chart):
            # `with Output()` does not work from a thread, and swallows exceptions.
            output = widgets.Output(outputs=[{"output_type": "display_data", "data": block.bundle(), "metadata": {}}])
            meta = block.figure.get("layout", {}).get("meta")
            output.layout.min_width = f"{int(meta.get('least_width', 0)) if isinstance(meta, dict) else 0}px"
            return widgets.VBox([output]).add_class("figure")
        # Unlike an Output, this is never typeset, so dollar signs in the cluster's text stay as they are.
        return widgets.HTML(block.as_html())


class Confirmation:
    """Shows what would happen. Confirming does just that, once."""

    def __init__(self, state: ConsoleState) -> None:
        self._pending: list[Action] = []
        self._latest, self._panel, self._question = Latest(state), Panel(state), widgets.HTML()
        self._yes = state.button("", self._confirm)
        buttons = line(self._yes, state.button("Go back", self.withdraw))
        self.widget = column(self._question, self._panel.widget, buttons).add_class("confirmation")
        self.withdraw()

    def prepare(self, doing: str, find: Callable[[], Any], ask: Callable[[Any], object]) -> None:
        """Work out the question in the background. If it is withdrawn meanwhile, it is never asked."""
        self.withdraw()
        self._latest.ask(doing, find, ask)

    def ask(self, question: str, blocks: Sequence[Block], answer: str, action: Action | None, style: str) -> None:
        self._question.value = paragraph(question, "question")
        self._panel.show(*blocks)
        self._yes.description, self._yes.button_style = answer, style
        self._pending[:] = [action] if action else []
        reveal(self._yes, action)
        reveal(self.widget, True)

    def withdraw(self) -> None:
        self._latest.forget()
        self._pending.clear()
        reveal(self.widget, False)

    def _confirm(self) -> None:
        actions = list(self._pending)
        self.withdraw()
        for action in actions:
            action()


def discard(widget: Any) -> None:
    """The kernel and the browser both keep a widget until it is closed."""
    for child in getattr(widget, "children", ()):
        discard(child)
    for part in (widget, widget.layout, getattr(widget, "style", None)):
        if part is not None:
            part.close()
