"""Filtering the fleet, and picking nodes."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from gpuwb.console import parts
from gpuwb.console.state import Action, ConsoleState, Latest
from gpuwb.model.nodes.taints import QUARANTINE
from gpuwb.model.results.rows import Row
from gpuwb.views.html.rendering import count, render
from gpuwb.workbench.options.frames import rows_of

# Beyond so many characters, picks are counted and not named.
_NAMES_ROOM = 64
_STATES: dict[str, Callable[[Row], object]] = {
    "All nodes": lambda row: True,
    "Failed": lambda row: row["verdict"] == "fail",
    "Warned": lambda row: row["verdict"] == "warn",
    "No full verdict": lambda row: row["verdict"] in (None, "incomplete"),
    "Quarantined": lambda row: "quarantined" in row["states"],
    "Idle": lambda row: row["in_use"] == 0,
    "In use": lambda row: row["in_use"],
}


class Picker:
    def __init__(self, state: ConsoleState, identify: Action) -> None:
        """`identify` asks the cluster what it is, before any of its nodes can be picked."""
        self._identify = identify
        self._state, self._latest, self._lock = state, Latest(state), threading.RLock()
        self._fleet: dict[str, Row] = {}
        self._texts: dict[str, str] = {}
        self._picked: set[str] = set()
        # The one that the list was read with, which the field may no longer hold.
        self._listed_by = ""
        self._is_read = self._is_bulk = self._is_drawing = False
        self._listeners: list[Action] = []
        self._search = parts.field("Search", "name, model, pool, driver")
        self._selector = parts.field("Label selector", "rack=r17", continuous_update=False)
        self._show_only = parts.choice("Show", _STATES.keys())
        self._ticks = [parts.tick("") for _ in range(parts.PAGE_ROWS)]
        self._rows = [widgets.HBox([tick, widgets.HTML()]).add_class("node") for tick in self._ticks]
        self._pager, self._empty, self._tally = parts.Pager(state, self._draw), widgets.HTML(), widgets.HTML()
        self._all, self._none = state.button("Pick all", self._pick_all), state.button("Clear", self._clear)
        self.widget = parts.column(
            parts.line(self._search, self._selector, self._show_only, state.button("Refresh", self.load)),
            widgets.VBox([*self._rows, self._empty]).add_class("nodes"),
            parts.line(self._all, self._none, self._tally, self._pager.widget),
        )
        state.watch(self._pager.rewind, self._search, self._show_only)
        state.watch(self.load, self._selector)
        for tick in self._ticks:
            state.watch(functools.partial(self._toggle, tick), tick)
        self._draw()

    @property
    def picked(self) -> list[Row]:
        with self._lock:
            return [row for name, row in self._fleet.items() if name in self._picked]

    @property
    def names(self) -> list[str]:
        return [row["node"] for row in self.picked]

    @property
    def sentence(self) -> str:
        names = self.names
        named = f": {text}" if len(text := ", ".join(names)) <= _NAMES_ROOM else ""
        return f"{count(len(names), 'node')} picked{named}" if names else ""

    def scope(self) -> dict[str, Any]:
        """The picks as a campaign's options. A whole listing goes by its selector, and so follows the fleet."""
        with self._lock:
            if self._is_bulk and self._picked and self._picked == self._fleet.keys():
                return {"selector": self._listed_by} if self._listed_by else {}
            return {"nodes": self.names}

    def on_change(self, listener: Action) -> None:
        self._listeners.append(listener)

    def load(self) -> None:
        selector = self._selector.value.strip()
        self._latest.ask("Reading the fleet", lambda: self._read(selector), lambda rows: self._take(selector, rows))

    def _read(self, selector: str) -> list[Row]:
        self._identify()
        return rows_of(self._state.workbench.nodes(selector or None))

    def _take(self, selector: str, rows: list[Row]) -> None:
        with self._lock:
            before = self.names, self.scope()
            self._fleet = {row["node"]: row | {"states": _states(row)} for row in rows}
            self._texts = {name: parts.searchable(row) for name, row in self._fleet.items()}
            self._picked &= self._fleet.keys()
            self._listed_by, self._is_read = selector, True
            has_changed = before != (self.names, self.scope())
        if has_changed:
            self._changed()
        else:
            self._draw()

    def _matching(self) -> list[Row]:
        holds, search = _STATES[self._show_only.value], self._search.value
        return [row for name, row in self._fleet.items() if holds(row) and parts.matches(search, self._texts[name])]

    def _toggle(self, tick: Any) -> None:
        with self._lock:
            if self._is_drawing:
                return
            (self._picked.add if tick.value else self._picked.discard)(tick.description)
            self._is_bulk = False
        self._changed()

    def _pick_all(self) -> None:
        with self._lock:
            self._picked |= {row["node"] for row in self._matching()}
            self._is_bulk = not self._search.value.strip() and self._show_only.index == 0
        self._changed()

    def _clear(self) -> None:
        with self._lock:
            self._picked.clear()
        self._changed()

    def _changed(self) -> None:
        self._draw()
        for listener in self._listeners:
            listener()

    def _draw(self) -> None:
        with self._lock:
            matching = self._matching()
            shown = self._pager.cut(matching)
            self._is_drawing = True
            try:
                for place, widget in enumerate(self._rows):
                    parts.reveal(widget, place < len(shown))
                for row, widget in zip(shown, self._rows, strict=False):
                    tick, facts = widget.children
                    tick.description, tick.value = row["node"], row["node"] in self._picked
                    facts.value = render("console_node.html", node=row)
            finally:
                self._is_drawing = False
            hidden = len(self._picked - {row["node"] for row in matching})
            self._tally.value = parts.paragraph(self.sentence + (f" ({hidden:,} filtered out)" if hidden else ""))
            self._empty.value = parts.paragraph("" if matching else self._why_empty(), "empty")
            self._all.description = f"Pick all {len(matching):,}" if matching else "Pick all"
            self._all.disabled, self._none.disabled = not matching, not self._picked

    def _why_empty(self) -> str:
        if not self._is_read:
            return "The fleet has not been read yet."
        return "No node matches." if self._fleet or self._listed_by else "This cluster has no GPU node just now."


def _states(row: Row) -> list[str]:
    held = {
        "quarantined": any(taint.startswith(QUARANTINE.key) for taint in row["taints"]),
        "not ready": not row["ready"],
        "cordoned": row["cordoned"],
        "under test": row["testing"],
    }
    return [state for state, holds in held.items() if holds]
