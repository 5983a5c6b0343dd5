"""Filtering the fleet, and picking nodes."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from gpuwb.console import parts
from gpuwb.console.fleet import Fleet, FleetNode, read_first, read_fleet
from gpuwb.console.state import Action, ConsoleState, Latest
from gpuwb.errors import UsageError
from gpuwb.model.results.rows import Row
from gpuwb.views.html.rendering import count, render
from gpuwb.views.pages.fleet_map import fleet_map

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
_UNGROUPED = ("nothing", "")


class Picker:
    def __init__(self, state: ConsoleState, identify: Action, triage: Callable[[str], object]) -> None:
        """`identify` asks the cluster what it is, before any of its nodes can be picked."""
        self._identify, self._triage = identify, triage
        self._state, self._latest, self._lock = state, Latest(state), threading.RLock()
        self._fleet = Fleet({}, "", "The fleet has not been read yet.")
        self._picked: set[str] = set()
        self._is_bulk = self._is_drawing = False
        self._listeners: list[Action] = []
        self._search = parts.field("Search", "name, model or label")
        self._selector = parts.field("Label selector", "rack=r17", continuous_update=False)
        self._show_only, self._group_by = parts.choice("Show", _STATES.keys()), parts.choice("Group by", [_UNGROUPED])
        self._map, self._clicked = widgets.HTML(), widgets.Text(layout={"display": "none"}).add_class("clicked")
        self._lines = [_Line(state, self._toggle, triage) for _ in range(parts.PAGE_ROWS)]
        self._pager, self._empty, self._tally = parts.Pager(state, self._draw), widgets.HTML(), widgets.HTML()
        self._all, self._none = state.button("Pick all", self._pick_all), state.button("Clear", self._clear)
        filters = (self._search, self._selector, self._show_only, self._group_by)
        self.widget = parts.column(
            parts.line(*filters, state.button("Refresh", self.load), self._clicked),
            self._map,
            widgets.VBox([*(line.widget for line in self._lines), self._empty]).add_class("nodes"),
            parts.line(self._all, self._none, self._tally, self._pager.widget),
        )
        state.watch(self._pager.rewind, self._search, self._show_only, self._group_by)
        state.watch(self._draw_map, self._group_by)
        state.watch(self.load, self._selector)
        state.watch(self._on_map, self._clicked)
        self._draw()

    @property
    def picked(self) -> list[Row]:
        with self._lock:
            return [node.row for name, node in self._fleet.nodes.items() if name in self._picked]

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
            if self._is_bulk and self._picked and self._picked == self._fleet.nodes.keys():
                return {"selector": self._fleet.selector} if self._fleet.selector else {}
            return {"nodes": self.names}

    def on_change(self, listener: Action) -> None:
        self._listeners.append(listener)

    def load(self) -> None:
        selector = self._selector.value.strip()
        # A large fleet takes seconds, so its first nodes are shown meanwhile.
        is_new = not self._fleet.nodes or selector != self._fleet.selector
        self._latest.ask("Reading the fleet", lambda: self._read(selector, is_new), self._take)

    def _read(self, selector: str, is_new: bool) -> Fleet:
        self._identify()
        connection = self._state.connection
        try:
            first = read_first(connection, selector, parts.PAGE_ROWS) if is_new and not self._picked else None
            if first and selector == self._selector.value.strip():
                self._take(first)
            return read_fleet(connection, selector)
        except UsageError:
            if not selector:
                raise
            example = "Write it as in kubectl, such as rack=r17, or rack in (r17,r18)."
            return Fleet({}, selector, f"“{selector}” is not a label selector. {example}")

    def _take(self, fleet: Fleet) -> None:
        with self._lock:
            before = self.names, self.scope()
            self._fleet = fleet
            self._picked &= fleet.nodes.keys()
            has_changed = before != (self.names, self.scope())
            chosen, keys = self._group_by.value, fleet.telling_labels()
            if [key for _, key in self._group_by.options[1:]] != keys:
                self._group_by.options = [_UNGROUPED, *((key, key) for key in keys)]
                self._group_by.value = chosen if chosen in keys else ""
        if has_changed:
            self._changed()
        else:
            self._draw()
        self._draw_map()

    def _matching(self) -> list[FleetNode]:
        holds, search, key = _STATES[self._show_only.value], self._search.value, self._group_by.value
        nodes = [node for node in self._fleet.nodes.values() if holds(node.row)]
        nodes = [node for node in nodes if parts.matches(search, node.text)] if search.strip() else nodes
        return sorted(nodes, key=lambda node: (key not in node.labels, node.labels.get(key, ""))) if key else nodes

    def _toggle(self, tick: Any) -> None:
        with self._lock:
            if self._is_drawing:
                return
            (self._picked.add if tick.value else self._picked.discard)(tick.description)
            self._is_bulk = False
        self._changed()

    def _pick_all(self) -> None:
        with self._lock:
            self._picked |= {node.row["node"] for node in self._matching()}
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

    def _on_map(self) -> None:
        if name := self._clicked.value:
            self._clicked.value = ""
            self._triage(name)

    def _draw_map(self) -> None:
        fleet, key = self._fleet, self._group_by.value
        groups = {name: node.labels.get(key) if key else node.place for name, node in fleet.nodes.items()}
        statuses = [node.status for node in fleet.nodes.values()] if fleet.is_whole else []
        self._map.value = fleet_map(statuses, groups, has_triage=True).html if statuses else ""

    def _draw(self) -> None:
        with self._lock:
            fleet, matching, key = self._fleet, self._matching(), self._group_by.value
            shown, keys = self._pager.cut(matching), [key for _, key in self._group_by.options[1:]]
            self._is_drawing = True
            try:
                for place, line in enumerate(self._lines):
                    node = shown[place] if place < len(shown) else None
                    is_first = key and node and (not place or shown[place - 1].labels.get(key) != node.labels.get(key))
                    group = _group_heading(matching, key, node.labels.get(key)) if node and is_first else ""
                    line.show(node, group, keys, self._picked)
            finally:
                self._is_drawing = False
            hidden = len(self._picked - {node.row["node"] for node in matching})
            tally = self.sentence + (f" ({hidden:,} filtered out)" if hidden else "")
            self._tally.value = parts.paragraph(
                tally if fleet.is_whole else "These are the first nodes. Reading the rest…"
            )
            why = "No node matches." if fleet.nodes else fleet.why_empty
            self._empty.value = parts.paragraph("" if matching else why, "empty")
            self._all.description = f"Pick all {len(matching):,}" if matching and fleet.is_whole else "Pick all"
            self._all.disabled, self._none.disabled = not (matching and fleet.is_whole), not self._picked


class _Line:
    """One place in the list, which shows another node on each page."""

    def __init__(self, state: ConsoleState, toggle: Callable[[Any], None], triage: Callable[[str], object]) -> None:
        self._group, self._tick, self._facts = widgets.HTML().add_class("group"), parts.tick(""), widgets.HTML()
        self._triage = state.button("Triage", lambda: triage(self._tick.description))
        self.widget = widgets.VBox(
            [self._group, widgets.HBox([self._tick, self._facts, self._triage]).add_class("node")]
        )
        state.watch(functools.partial(toggle, self._tick), self._tick)

    def show(self, node: FleetNode | None, group: str, keys: list[str], picked: set[str]) -> None:
        parts.reveal(self.widget, node)
        if node:
            name = node.row["node"]
            self._group.value = parts.paragraph(group, "question")
            self._tick.description, self._tick.value = name, name in picked
            self._facts.value = render("console_node.html", node=node.row, labels=node.shown_labels(keys))
            parts.reveal(self._triage, node.row["reason"])


def _group_heading(nodes: list[FleetNode], key: str, value: str | None) -> str:
    members = [node.row for node in nodes if node.labels.get(key) == value]
    failed = sum(row["verdict"] == "fail" for row in members)
    name = f"No label {key}" if value is None else f"{key}={value}"
    return f"{name}: {count(len(members), 'node')}" + (f", {failed:,} failed" if failed else "")
