"""A table of any length. Its first rows are HTML; all travel as data, for the page's script to search and export."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from gpuwb.model.results.rows import Row, cell_text
from gpuwb.views.html.rendering import minute, render

# Stands among the shown columns for the node, index, model and UUID together.
CARD = "card"
_OF_CARD = ("node", "gpu", "model", "uuid")
_GPU = re.compile(r"\bgpu +(\d+)\b", re.IGNORECASE)
# A notebook runs no script of ours, so this many rows can be unfolded there.
_MOST_IN_HTML = 200
_PROSE = ("story", "next_step", "finding", "cause", "detail", "closed_by", "note", "nodes")


@dataclass(frozen=True, repr=False)
class Table:
    # Also that of its exported files.
    name: str
    rows: Sequence[Row]
    # What is exported.
    columns: Sequence[str]
    # What the reader sees and searches, each with its heading.
    shown: Mapping[str, str]
    badges: Sequence[str] = ("state", "verdict", "status")
    first: int = 10
    when_empty: str = "None."
    # Whether, on a phone, a row is laid out downwards.
    stacks: bool = False

    def as_html(self) -> str:
        shown = [(key, heading, self._kind(key)) for key, heading in self.shown.items() if self._has(key)]
        unexported = [name for name in self._visible() if name not in self.columns] if self.columns else []
        data = {
            "name": self.name,
            "first": self.first,
            "shown": shown,
            "exported": self.columns,
            "columns": {name: _packed([row.get(name) for row in self.rows]) for name in (*self.columns, *unexported)},
        }
        # Nothing in it may close the script element that holds it.
        encoded = msgspec.json.encode(data).decode().replace("<", "\\u003c")
        return render("table.html", table=self, shown=shown, text=_shown_text, data=encoded, most=_MOST_IN_HTML)

    def bundle(self) -> dict[str, Any]:
        return {"text/html": self.as_html()}

    def matching(self, search: str) -> list[Row]:
        """As tables.js searches: every word is in a column that is shown, and "GPU 3" is that index."""
        indexes, words = set(_GPU.findall(search)), _GPU.sub(" ", search).casefold().split()
        if "gpu" not in (names := self._visible()):
            indexes, words = set(), search.casefold().split()

        def matches(row: Row) -> bool:
            text = " ".join(_shown_text(row.get(name)) for name in names).casefold()
            return indexes <= set(_shown_text(row.get("gpu")).split(", ")) and all(word in text for word in words)

        return list(filter(matches, self.rows))

    def _visible(self) -> list[str]:
        return [name for key in self.shown for name in (_OF_CARD if key == CARD else [key])]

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
        return "diagnosis" if key == "reason" else "prose" if key in _PROSE else "text"


def _packed(values: list[Any]) -> dict[str, Any]:
    """Most columns repeat a few values, which are then written once."""
    if list in set(map(type, values)):
        values = [tuple(value) if isinstance(value, list) else value for value in values]
    places = {value: place for place, value in enumerate(dict.fromkeys(values))}
    indexes = list(map(places.__getitem__, values))
    distinct = [cell_text(value) if isinstance(value, datetime) else value for value in places]
    return {"values": distinct} if len(distinct) == len(values) else {"values": distinct, "indexes": indexes}


def _shown_text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(cell_text, value))
    return minute(value) if isinstance(value, datetime) else cell_text(value)
