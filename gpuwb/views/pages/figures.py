"""A campaign's figures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from gpuwb.history.readings import rate_name
from gpuwb.model.judging.measurements import name_of
from gpuwb.model.results.records import ActionResult, GpuResult, Measurement, Record, Sample
from gpuwb.model.results.rows import diagnosis_of
from gpuwb.model.results.telemetry import HARMFUL_SLOWDOWNS
from gpuwb.model.results.verdicts import Verdict, worst
from gpuwb.views.html import charts
from gpuwb.views.html.blocks import Block, Chart, Panel
from gpuwb.views.html.charts import Cell, Trace, hover, plain
from gpuwb.views.html.rendering import count, number
from gpuwb.views.html.style import LOOKS
from gpuwb.views.html.text import caption, heading
from gpuwb.views.pages import sections

_MOST_NODES = 24
_MOST_STEPS = 40
_MOST_SAMPLES = 240
_LEAST_BREAK_S = 10
# To fit a cell on a phone.
_SHORT = {Verdict.TIMEOUT: "hung", Verdict.INTERRUPTED: "stop", Verdict.SKIPPED: "skip", Verdict.NOT_APPLICABLE: "n/a"}
_SENSORS = {"temperature_c": "°C", "power_w": "W", "clock_mhz": "MHz"}
_DASHES = ("solid", "dash", "dot", "dashdot")


def grid(records: Sequence[Record]) -> Panel:
    """Nodes down, GPUs across, the worst nodes first."""
    cells = _cells(records)
    if not cells:
        return Panel()
    verdicts = {node: worst(result.verdict for result in row.values()) for node, row in cells.items()}
    nodes = sorted(cells, key=lambda node: (verdicts[node].rank, node))
    affected = sum(verdict is not Verdict.PASS for verdict in verdicts.values())
    shown = nodes if len(nodes) <= _MOST_NODES else nodes[: min(_MOST_NODES, max(affected, 8))]
    drawn: dict[tuple[int, int], Cell] = {
        (row, column): (
            result.verdict,
            _word(result.verdict) + (" ?" if result.gpu.index is None else ""),
            hover(f"{node}, GPU {_index(result)}: {result.verdict}", result.gpu.uuid, result.reason),
        )
        for row, node in enumerate(shown)
        for column, result in cells[node].items()
    }
    notes = []
    if rest := nodes[len(shown) :]:
        others = f"{affected - len(shown):,} more did not pass" if affected > len(shown) else ""
        passed = f"{len(nodes) - max(affected, len(shown)):,} more passed" if verdicts[rest[-1]] is Verdict.PASS else ""
        notes.append(
            f"The worst {len(shown)} of {count(len(nodes), 'node')}: {' and '.join(filter(None, (others, passed)))}."
        )
    if any(result.gpu.index is None for node in shown for result in cells[node].values()):
        notes.append("A cell with ? is a GPU whose index on the host is unknown: its column means nothing.")
    columns = [str(column) for column in range(max(column for _, column in drawn) + 1)]
    title = heading("Nodes and GPUs", simulated=records[0].simulated)
    return Panel(title, charts.grid(charts.short_nodes(shown), columns, drawn), *map(caption, notes))


def rates(records: Sequence[Record]) -> list[Block]:
    """Each measured rate as a multiple of its floor, so that unlike units and models share an axis."""
    series: dict[str, list[tuple[float, Verdict, tuple[str, GpuResult, Measurement]]]] = defaultdict(list)
    for record in records:
        for result in record.gpus:
            for action in result.actions:
                for item in action.measurements:
                    floor = item.limit and item.limit.at_least
                    if floor and item.value is not None and (name := rate_name(action.action, item.name)):
                        verdict = action.verdict
                        series[name].append((item.value / floor, verdict, (record.node, result, item)))
    if not series:
        return []

    def describe(point: tuple[str, GpuResult, Measurement]) -> str:
        node, result, item = point
        return hover(f"{node}, GPU {_index(result)}: {number(item.value or 0)} {item.unit}")

    return [
        caption(
            "Each mark is a GPU's rate, as a multiple of its floor, the dashed line. A cross failed, a diamond warned."
        ),
        charts.strips(series, describe, 1, "×"),  # noqa: RUF001
    ]


def node(record: Record) -> list[Block]:
    """One run in detail: GPU by action for each iteration, the peer matrix, and the sensors over time."""
    tested = [result for result in record.gpus if result.actions]
    if not tested:
        return []
    title = heading(f"{record.node}: {record.case.recipe}", level=3, word=record.verdict)
    return [
        title,
        *filter(None, (_steps(record.node, tested), _peers(record.node, tested))),
        *telemetry(record.node, tested),
    ]


def telemetry(node: str, results: Sequence[GpuResult]) -> list[Block]:
    """Temperature, power and clock, one above the other. A GPU that did not pass has its colour; the rest are grey."""
    starts = _starts(results)
    courses = [(result, _course(result, starts)) for result in sorted(results, key=lambda result: -result.verdict.rank)]
    read = [
        name for name in _SENSORS if any(getattr(s, name) is not None for _, course in courses for _, _, s in course)
    ]
    if not read:
        return []
    traces: list[Trace] = []
    layout: dict[str, Any] = {}
    for place, sensor in enumerate(read, 1):
        axis, top = "" if place == 1 else str(place), 1 - (place - 1) / len(read)
        layout[f"yaxis{axis}"] = {
            "domain": [top - 0.8 / len(read), top],
            "ticksuffix": f" {_SENSORS[sensor]} ",
            "nticks": 4,
            "rangemode": "tozero",
        }
        traces += [trace | {"yaxis": f"y{axis}"} for trace in _sensor_traces(node, courses, sensor)]
    named: set[str] = set()
    for trace in traces:
        trace |= {"legendgroup": trace["name"], "showlegend": trace["name"] not in named}
        named.add(trace["name"])
    across = {"anchor": traces[-1]["yaxis"], "ticksuffix": " s", "showgrid": False}
    return [
        caption("Temperature, power and clock through the run."),
        charts.chart(traces, 70 + 100 * len(read), xaxis=across, legend=charts.LEGEND, **layout),
    ]


def _sensor_traces(
    node: str, courses: Sequence[tuple[GpuResult, Sequence[tuple[float, str, Sample]]]], sensor: str
) -> list[Trace]:
    traces: list[Trace] = []
    slowed: list[tuple[float, float, str]] = []
    for place, (result, course) in enumerate(courses):
        gpu, has_passed = name_of(result.gpu.index, result.gpu.uuid), result.verdict is Verdict.PASS
        points = [(time, getattr(sample, sensor), step, sample) for time, step, sample in course]
        drawn = charts.thinned(points, _MOST_SAMPLES)
        marked = {"color": LOOKS[result.verdict].accent, "width": 2, "dash": _DASHES[(len(courses) - 1 - place) % 4]}
        traces.append(
            {
                "type": "scatter",
                "mode": "lines",
                "name": "GPUs that passed" if has_passed else plain(f"{gpu}: {result.verdict}"),
                "x": [time for time, *_ in drawn],
                "y": [value for _, value, *_ in drawn],
                "text": [plain(step) for _, _, step, _ in drawn],
                "hovertemplate": f"{plain(node)}, {plain(gpu)}, %{{text}}: %{{y}}<extra></extra>",
                "line": {"color": "#98a2b3", "width": 1} if has_passed else marked,
            }
        )
        reasons = ((time, value, HARMFUL_SLOWDOWNS.intersection(s.slowdown or ())) for time, value, _, s in points)
        slowed += [
            (time, value, hover(f"{node}, {gpu}: {', '.join(sorted(why))}")) for time, value, why in reasons if why
        ]
    if slowed:
        times, values, texts = map(list, zip(*charts.thinned(slowed, _MOST_SAMPLES // 3), strict=True))
        mark = {"symbol": "triangle-down", "size": 7, "color": LOOKS[Verdict.FAIL].accent}
        named = {"type": "scatter", "mode": "markers", "name": "throttled", "hoverinfo": "text", "marker": mark}
        traces.append(named | {"x": times, "y": values, "hovertext": texts})
    return traces


def _starts(results: Sequence[GpuResult]) -> dict[tuple[int, str], float]:
    """One clock for all GPUs, on which each step lasts as long as it did on the slowest. A failed one ends early."""
    lengths: dict[tuple[int, str], float] = defaultdict(float)
    for action in (action for result in results for action in result.actions):
        step = action.iteration, action.action
        lengths[step] = max(lengths[step], action.seconds or 0)
    return dict(zip(lengths, accumulate(lengths.values(), initial=0.0), strict=False))


def _course(result: GpuResult, starts: Mapping[tuple[int, str], float]) -> list[tuple[float, str, Sample]]:
    course: list[tuple[float, str, Sample]] = []
    ended = 0.0
    for action in result.actions:
        start = starts[action.iteration, action.action]
        if start - ended > _LEAST_BREAK_S:
            # An empty sample breaks the line, which would otherwise invent what lay between.
            course.append((ended, action.action, Sample(0)))
        course += [(round(start + sample.elapsed_s, 1), action.action, sample) for sample in action.telemetry]
        ended = start + (action.seconds or 0)
    return course


def _steps(node: str, results: Sequence[GpuResult]) -> Chart:
    ranks: dict[tuple[int, str], int] = {}
    for action in (action for result in results for action in result.actions):
        step = action.iteration, action.action
        ranks[step] = min(ranks.get(step, Verdict.PASS.rank), action.verdict.rank)
    kept = set(sorted(ranks, key=ranks.__getitem__)[:_MOST_STEPS])
    rows = {step: row for row, step in enumerate(step for step in ranks if step in kept)}
    cells: dict[tuple[int, int], Cell] = {
        (rows[step], column): (
            action.verdict,
            _word(action.verdict),
            hover(f"{node}, GPU {_index(result)}", *_said_of(result, action)),
        )
        for column, result in enumerate(results)
        for action in result.actions
        if (step := (action.iteration, action.action)) in rows
    }
    is_repeated = any(iteration > 1 for iteration, _ in ranks)
    names = [f"{action} #{iteration}" if is_repeated else action for iteration, action in rows]
    title = "GPU" if len(rows) == len(ranks) else f"GPU (the worst {len(rows)} of {len(ranks):,} steps)"
    return charts.grid(names, [_index(result) for result in results], cells, title=title)


def _peers(node: str, results: Sequence[GpuResult]) -> Chart | None:
    columns = {result.gpu.uuid: column for column, result in enumerate(results)}
    cells: dict[tuple[int, int], Cell] = {}
    for row, result in enumerate(results):
        for action in result.actions:
            floor = next((m.limit.at_least for m in action.measurements if m.name == "peer_rate" and m.limit), None)
            for copy in action.evidence.peers if action.evidence else ():
                if copy.uuid in columns and copy.gb_s:
                    is_slow = copy.gb_s < (floor or 0)
                    verdict = Verdict.FAIL if copy.wrong_words else Verdict.WARN if is_slow else Verdict.NOT_APPLICABLE
                    text = "bad" if copy.wrong_words else f"{copy.gb_s:.0f}{' !' if is_slow else ''}"
                    route = "direct" if copy.direct else "through the host"
                    ends = f"{node}, GPU {_index(result)} to {name_of(copy.index, copy.uuid)}"
                    said = hover(ends, f"{number(copy.gb_s)} GB/s, {route}; {count(copy.wrong_words, 'wrong word')}")
                    place = row, columns[copy.uuid]
                    cells[place] = min((verdict, text, said), cells.get(place, (verdict, text, said)), key=_rank)
    if not cells:
        return None
    indexes = [_index(result) for result in results]
    return charts.grid([f"from {index}" for index in indexes], indexes, cells, title="Peer copies in GB/s, to GPU")


def _rank(cell: Cell) -> int:
    return cell[0].rank


def _cells(records: Sequence[Record]) -> dict[str, dict[int, GpuResult]]:
    """Each GPU's worst result, by node and column. One with no index takes a free column."""
    by_slot: dict[str, dict[int | str, GpuResult]] = {}
    for record in records:
        for place, result in enumerate(record.gpus):
            slots, slot = by_slot.setdefault(record.node, {}), sections.slot(result.gpu, place)
            slots[slot] = min(slots.get(slot, result), result, key=lambda item: item.verdict.rank)
    cells = {}
    for name, slots in by_slot.items():
        free = (column for column in range(len(slots) + 1) if column not in slots)
        cells[name] = {slot if isinstance(slot, int) else next(free): result for slot, result in slots.items()}
    return cells


def _said_of(result: GpuResult, action: ActionResult) -> list[str]:
    diagnosis = [diagnosis_of(result.reason)] if action.reason and action.verdict is result.verdict else []
    return [*diagnosis, action.reason or f"{action.action}: {action.verdict}"]


def _index(result: GpuResult) -> str:
    return "?" if result.gpu.index is None else str(result.gpu.index)


def _word(verdict: Verdict) -> str:
    word = _SHORT.get(verdict, verdict.value)
    return word if verdict.rank >= Verdict.PASS.rank else f"<b>{word}</b>"
