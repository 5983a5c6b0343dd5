"""A table of any length. Its first rows are HTML; all travel as data, for the page's script to search and export."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from gpuwb.model.results.rows import Row, cell_text
from gpuwb.views.html.rendering import minute, render

# Stands among the shown columns for the node, index, model and UUID together.
CARD = "card"
_PROSE = ("reason", "next_step", "finding", "cause", "detail", "closed_by", "note", "nodes")


@dataclass(frozen=True, repr=False)
class Table:
    # Also that of its exported files.
    name: str
    rows: Sequence[Row]
    # What is exported and searched.
    columns: Sequence[str]
    # What the reader sees, each with its heading.
    shown: Mapping[str, str]
    badges: Sequence[str] = ("state", "verdict")
    first: int = 10
    when_empty: str = "None."
    # Whether, on a phone, a row is laid out downwards.
    stacks: bool = False

    def as_html(self) -> str:
        shown = [(key, heading, self._kind(key)) for key, heading in self.shown.items() if self._has(key)]
        data = {
            "name": self.name,
            "first": self.first,
            "shown": shown,
            "columns": {name: _packed([row.get(name) for row in self.rows]) for name in self.columns},
        }
        # Nothing in it may close the script element that holds it.
        encoded = msgspec.json.encode(data).decode().replace("<", "\\u003c")
        return render("table.html", table=self, shown=shown, text=_shown_text, data=encoded)

    def bundle(self) -> dict[str, Any]:
        return {"text/html": self.as_html()}

    def _has(self, key: str) -> bool:
        return key == CARD or any(row.get(key) not in (None, "", []) for row in self.rows)

    def _kind(self, key: str) -> str:
        if key == CARD or key in self.badges:
            return "card" if key == CARD else "badge"
        example = next((row[key] for row in self.rows if row.get(key) is not None), None)
        if isinstance(example, datetime):
            return "time"
        if isinstance(example, int | float) and not isinstance(example, bool):
            return "number"
        return "prose" if key in _PROSE else "text"


def _packed(values: list[Any]) -> dict[str, Any]:
    """Most columns repeat a few values, which are then written once."""
    places: dict[object, int] = {}
    indexes = [places.setdefault(tuple(value) if isinstance(value, list) else value, len(places)) for value in values]
    distinct = [cell_text(value) if isinstance(value, datetime) else value for value in places]
    return {"values": distinct} if len(distinct) == len(values) else {"values": distinct, "indexes": indexes}


def _shown_text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(cell_text, value))
    return minute(value) if isinstance(value, datetime) else cell_text(value)
