"""The shapes of figure that reports share. They are plain data, since plotly's own objects are slow to check."""

import html
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from gpuwb.model.results.verdicts import Verdict
from gpuwb.views.html.blocks import Chart
from gpuwb.views.html.style import FONT, LOOKS

T = TypeVar("T")
Trace = dict[str, Any]
# A verdict, the cell's text and its hover text, both escaped.
Cell = tuple[Verdict, str, str]

SYMBOLS = dict(
    zip(Verdict, ("x", "hourglass", "square", "triangle-left", "circle-open", "diamond", "circle"), strict=False)
)
LEGEND = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"}
# These suit a light page and a dark notebook alike.
GRID_COLOUR, _CLEAR, _INK = "rgba(128,138,157,0.2)", "rgba(0,0,0,0)", "#737d90"

_CHARACTER_PX = 7
_NODE_CHARACTERS = 15
# In a strip, beyond those that need a look.
_MOST_ORDINARY, _MOST_MARKED = 40, 60


def plain(outside: str) -> str:
    """Plotly reads a few tags, links among them, and fills in %{...} in templates."""
    return html.escape(outside, quote=False).replace("%{", "%&#123;")


def hover(*lines: str | None) -> str:
    return "<br>".join(plain(part) for line in lines for part in textwrap.wrap(line or "", 60)[:6])


def chart(traces: Sequence[Trace], height: int, *, least_width: float = 0, half: bool = False, **layout: Any) -> Chart:
    axis = {"automargin": True, "zeroline": False, "fixedrange": True, "ticks": "", "gridcolor": GRID_COLOUR}
    axes = {name: axis | layout.get(name, {}) for name in ("xaxis", "yaxis", *layout) if "axis" in name}
    common = {
        "template": {"layout": {}},
        "height": height,
        # By default plotly keeps 64 px for the plot, and cuts off the labels of a low one.
        "minreducedheight": 10,
        "margin": {"l": 0, "r": 8, "t": 6, "b": 6},
        "font": {"family": FONT, "size": 12, "color": _INK},
        "paper_bgcolor": _CLEAR,
        "plot_bgcolor": _CLEAR,
        "showlegend": "legend" in layout,
        "hovermode": "closest",
        "hoverlabel": {"align": "left"},
        "meta": {"least_width": round(least_width), "half": half},
    }
    return Chart({"data": list(traces), "layout": common | layout | axes})


def named_rows(names: Sequence[str]) -> dict[str, Any]:
    """An axis that goes by position: a node named 001 must not become the number 1."""
    texts = [f"{plain(name if len(name) <= 32 else f'{name[:12]}…{name[-19:]}')} " for name in names]
    return {"tickvals": list(range(len(names))), "ticktext": texts, "range": [len(names) - 0.5, -0.5]}


def short_nodes(names: Sequence[str]) -> list[str]:
    """A long name's end, as much as tells them apart. On a phone, whole names would push the failures off screen."""
    for length in range(_NODE_CHARACTERS, max(map(len, names), default=0)):
        ends = [name if len(name) <= length else f"…{name[1 - length :]}" for name in names]
        if len(set(ends)) == len(names):
            return ends
    return list(names)


def label_width(names: Sequence[str]) -> float:
    return _CHARACTER_PX * min(32, max(map(len, names), default=0))


def grid(
    rows: Sequence[str], columns: Sequence[str], cells: Mapping[tuple[int, int], Cell], *, title: str | None = None
) -> Chart:
    """With a title it is one of a pair, and takes half of a wide page."""
    traces = []
    # A trace for each verdict, so that each has its own ink.
    for verdict, look in LOOKS.items():
        if own := {place: cell for place, cell in cells.items() if cell[0] is verdict}:
            found = [[own.get((row, column)) for column in range(len(columns))] for row in range(len(rows))]
            traces.append(
                {
                    "type": "heatmap",
                    "z": [[1 if cell else None for cell in row] for row in found],
                    "text": [[cell[1] if cell else "" for cell in row] for row in found],
                    "hovertext": [[cell[2] if cell else "" for cell in row] for row in found],
                    "texttemplate": "%{text}",
                    "textfont": {"color": look.ink, "size": 11},
                    "hoverinfo": "text",
                    "hoverongaps": False,
                    "colorscale": [[0, look.fill], [1, look.fill]],
                    "showscale": False,
                    "xgap": 2,
                    "ygap": 2,
                }
            )
    # So few columns have room for the word, and a title would stand beside or among them.
    is_narrow = len(columns) <= 4 and title in (None, "GPU")
    across = {
        "tickvals": list(range(len(columns))),
        "ticktext": [plain(f"GPU {name}" if is_narrow else name) for name in columns],
        "tickangle": 0,
        "side": "top",
        "range": [-0.5, max(len(columns), 4) - 0.5],
        "showgrid": False,
        "title": {"text": "" if is_narrow else plain(title or "GPU"), "standoff": 4, "font": {"size": 12}},
    }
    return chart(
        traces,
        (36 if is_narrow else 56) + (24 if title else 30) * len(rows),
        least_width=label_width(rows) + 30 * len(columns),
        half=bool(title) and len(columns) <= 8,
        xaxis=across,
        yaxis=named_rows(rows) | {"showgrid": False},
    )


def strips(
    series: Mapping[str, Sequence[tuple[float, Verdict, T]]], describe: Callable[[T], str], line: float, suffix: str
) -> Chart:
    """A row of marks for each name, beside a dashed line. A long row is thinned to its quantiles and its worst."""
    marks: dict[Verdict, list[tuple[float, int, T]]] = {}
    for row, points in enumerate(series.values()):
        ordered = sorted(points, key=lambda point: point[0])
        ordinary = [point for point in ordered if point[1] is Verdict.PASS]
        marked = [point for point in ordered if point[1] is not Verdict.PASS]
        for value, verdict, subject in (*thinned(ordinary, _MOST_ORDINARY), *thinned(marked, _MOST_MARKED)):
            marks.setdefault(verdict, []).append((round(value, 3), row, subject))
    traces = [
        {
            "type": "scatter",
            "mode": "markers",
            "x": [value for value, _, _ in points],
            "y": [row for _, row, _ in points],
            "hovertext": [describe(subject) for _, _, subject in points],
            "hoverinfo": "text",
            "marker": marker(verdict),
        }
        for verdict, points in sorted(marks.items(), key=lambda item: -item[0].rank)
    ]
    dashed = {"color": _INK, "dash": "dash", "width": 1.5}
    return chart(
        traces,
        44 + 26 * len(series),
        least_width=label_width(list(series)) + 120,
        xaxis={"ticksuffix": suffix, "showgrid": False, "autorangeoptions": {"include": [line - 0.2, line + 0.2]}},
        yaxis=named_rows(list(series)),
        shapes=[{"type": "line", "x0": line, "x1": line, "yref": "paper", "y0": 0, "y1": 1, "line": dashed}],
    )


def marker(verdict: Verdict) -> dict[str, Any]:
    is_pass = verdict is Verdict.PASS
    look = {"color": LOOKS[verdict].accent, "opacity": 0.45 if is_pass else 0.9}
    return {"symbol": SYMBOLS[verdict], "size": 8 if is_pass else 10} | look


def thinned(items: Sequence[T], most: int) -> Sequence[T]:
    """Evenly spaced, with the first and the last."""
    return items if len(items) <= most else [items[round(n * (len(items) - 1) / (most - 1))] for n in range(most)]
