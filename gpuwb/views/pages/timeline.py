"""The dashboard of Events over time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from gpuwb.analysis.timeline import GAP_COLUMNS
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.rows import Row
from gpuwb.model.results.verdicts import Verdict, worst
from gpuwb.views.html import charts
from gpuwb.views.html.blocks import Block, Chart, Panel
from gpuwb.views.html.rendering import count, minute
from gpuwb.views.html.style import NEUTRAL, WORDS
from gpuwb.views.html.tables import Table
from gpuwb.views.html.text import Caveat, Dashboard, caption, heading, summary, tempered
from gpuwb.views.pages import sections

_MOST_NODES = 20
_MOST_MARKS = 600


@dataclass(frozen=True)
class Timeline:
    events: Sequence[Row]
    gaps: Sequence[Row]
    since: datetime
    until: datetime

    @property
    def gap_hours(self) -> float:
        return float(sum(gap["hours"] for gap in self.gaps))


def events(timeline: Timeline, facts: Sequence[str], caveats: Sequence[Caveat]) -> Dashboard:
    reasons = Counter(row["reason"] for row in timeline.events)
    # An Event that expired unseen may have been a failure.
    verdict = worst([*map(_verdict, reasons), *([Verdict.SKIPPED] if timeline.gaps else [])])
    parts = [f"{reasons[reason]:,} {reason}" for reason in sorted(reasons, key=lambda reason: _verdict(reason).rank)]
    sentence = f"{', '.join(parts) or 'None was collected'}."
    sentence += f" Nobody collected Events for {timeline.gap_hours:,.1f} hours." if timeline.gaps else ""
    device = Backend.SIM if any(row["simulated"] for row in timeline.events) else None
    verdict, word, notices = tempered(verdict, count(len(timeline.events), "Event"), caveats)
    top = summary("Event history", word, verdict, sentence, device=device, facts=facts, notices=notices)
    return Dashboard(verdict, f"{word}: {sentence}", Panel(top, *blocks(timeline)))


def blocks(timeline: Timeline) -> list[Block]:
    ranks: dict[str, int] = {}
    for row in timeline.events:
        ranks[_node(row)] = min(ranks.get(_node(row), Verdict.PASS.rank), _verdict(row["reason"]).rank)
    nodes = sorted(ranks, key=lambda node: (ranks[node], node))[:_MOST_NODES]
    note = "Shaded hours are gaps: nobody collected Events, and Kubernetes forgets them after an hour."
    note += f" These are the worst {len(nodes)} of {count(len(ranks), 'node')}." if len(ranks) > len(nodes) else ""
    newest_first = sorted(timeline.events, key=lambda row: row["time"], reverse=True)
    shown = {"since": "From (UTC)", "until": "To (UTC)", "hours": "Hours"}
    figure: list[Block] = [caption(note), _chart(timeline, nodes)] if nodes else []
    return [
        heading("Events by node"),
        *figure,
        sections.event_table(sorted(newest_first, key=lambda row: row["reason"] == "TestPassed")),
        heading("Gaps in collection", level=3),
        Table("gaps", timeline.gaps, GAP_COLUMNS, shown, first=5, when_empty="Events were collected throughout."),
    ]


def _chart(timeline: Timeline, nodes: Sequence[str]) -> Chart:
    places = {node: place for place, node in enumerate(nodes)}
    by_reason: dict[str, list[Row]] = {}
    for row in timeline.events:
        if _node(row) in places:
            by_reason.setdefault(row["reason"], []).append(row)
    corners = [(gap["since"], gap["since"], gap["until"], gap["until"], gap["since"], None) for gap in timeline.gaps]
    labels = charts.short_nodes(nodes)
    low, high = -0.5, len(nodes) - 0.5
    traces: list[charts.Trace] = [
        {
            "type": "scatter",
            "mode": "none",
            "name": "gap",
            "fill": "toself",
            "fillcolor": charts.GRID_COLOUR,
            "hoverinfo": "skip",
        }
        | {"x": [time and minute(time) for gap in corners for time in gap]}
        | {"y": [low, high, high, low, low, None] * len(corners)}
    ]
    for reason in sorted(by_reason, key=lambda reason: -_verdict(reason).rank):
        rows = charts.thinned(by_reason[reason], _MOST_MARKS)
        traces.append(
            {"type": "scatter", "mode": "markers", "name": charts.plain(reason), "hoverinfo": "text"}
            | {"x": [minute(row["time"]) for row in rows], "y": [places[_node(row)] for row in rows]}
            | {
                "hovertext": [
                    charts.hover(_node(row), minute(row["time"]), row["recipe"], row["detail"]) for row in rows
                ]
            }
            | {"marker": charts.marker(_verdict(reason)), "cliponaxis": False}
        )
    return charts.chart(
        traces,
        84 + 26 * len(nodes),
        least_width=charts.label_width(labels) + 240,
        xaxis={"type": "date", "range": [minute(timeline.since), minute(timeline.until)], "showgrid": False},
        yaxis=charts.named_rows(labels),
        legend=charts.LEGEND,
    )


def _verdict(reason: str) -> Verdict:
    return WORDS.get(reason, NEUTRAL)


def _node(row: Row) -> str:
    return str(row["node"] or "unknown")
