"""The dashboard of one GPU's life."""

from collections.abc import Sequence

from gpuwb.analysis.life import COUNTER_COLUMNS, COUNTERS, RATE_COLUMNS, STORY_COLUMNS, Life
from gpuwb.health.status.gpu import Status
from gpuwb.model.results.journal import Happening
from gpuwb.model.results.records import Gpu
from gpuwb.model.results.rows import Row, diagnosis_of
from gpuwb.model.results.verdicts import Verdict
from gpuwb.views.html import charts, text
from gpuwb.views.html.blocks import Block, Chart, Html, Panel
from gpuwb.views.html.rendering import count, minute
from gpuwb.views.html.style import LOOKS
from gpuwb.views.html.tables import Table
from gpuwb.views.html.text import Caveat, Dashboard, caption, heading, tempered
from gpuwb.views.pages import fleet

_MOST_POINTS = 400
# None of them is a verdict's.
_COLOURS = ("#3550b5", "#0e7490", "#475467", "#6d8ee8", "#22a5c0", "#98a2b3", "#1d2f6f")


def dashboard(life: Life, facts: Sequence[str], caveats: Sequence[Caveat]) -> Dashboard:
    latest = life.latest
    if open_faults := [row for row in life.faults if row["closed"] is None]:
        verdict, word = Verdict.FAIL, f"at fault since {open_faults[0]['opened']:%Y-%m-%d}"
    elif any(row["state"] == Status.NOT_RETESTED for row in life.faults):
        verdict, word = Verdict.SKIPPED, Status.NOT_RETESTED.value
    elif not latest.verdict.is_success:
        verdict, word = Verdict.SKIPPED, "no pass since its fault" if life.faults else "never judged"
    elif _is_unhealthy(life):
        verdict, word = Verdict.WARN, "reported unhealthy"
    elif life.drift:
        verdict, word = Verdict.WARN, "slower than it was"
    elif life.faults:
        verdict, word = Verdict.WARN, f"passes, after {count(len(life.faults), 'fault')}"
    else:
        verdict, word = latest.verdict, f"{LOOKS[latest.verdict].tally} in its last run"
    verdict, word, notices = tempered(verdict, word, caveats)
    sentence = life_sentence(life)
    rates = {"time": "Time (UTC)", "recipe": "Recipe", "rate": "Rate", "value": "Value", "unit": "Unit"}
    blocks: list[Block] = [
        text.summary("One GPU's life", word, verdict, sentence, device=latest.device, facts=facts, notices=notices),
        identity(latest.gpu),
        heading("Faults"),
        fleet.fault_table(life.faults, "None is recorded."),
        heading("Failed runs"),
        failure_table(life),
        heading("Runs and incidents"),
        story_table(life.story()),
        heading("Speed over time"),
        *_speed(life),
        *([fleet.drift_table(life.drift, "")] if life.drift else []),
        Table("rates", life.rates()[::-1], RATE_COLUMNS, rates | {"percent_of_first": "% of first"}, first=5),
        heading("Error counters"),
        counter_table(life.counters()),
    ]
    return Dashboard(verdict, f"{latest.gpu.uuid}: {word}. {sentence}", Panel(*blocks))


def life_sentence(life: Life) -> str:
    latest, nodes = life.latest, {reading.node for reading in life.readings}
    incidents = sum(entry.happening is Happening.UNHEALTHY for entry in life.entries)
    place = latest.node if latest.gpu.index is None else f"{latest.node}, GPU {latest.gpu.index}"
    return (
        f"{_failures_sentence(life)}Last tested {minute(latest.time)} UTC in {place}. "
        f"{count(len(life.readings), 'run')} on {count(len(nodes), 'node')}, "
        f"{count(len(life.faults), 'fault')}, {count(incidents, 'health incident')}."
    )


def _failures_sentence(life: Life) -> str:
    failures = [reading for reading in life.readings if reading.verdict.is_failure]
    if not failures:
        return ""
    first, last = (f"{minute(one.time)} UTC ({diagnosis_of(one.reason)})" for one in (failures[0], failures[-1]))
    passes = sum(one.verdict.is_success and one.time > failures[-1].time for one in life.readings)
    how_often = f"{len(failures):,} times: first on {first}, last on {last}" if failures[1:] else f"once, on {first}"
    return f"It failed {how_often}. It has passed {count(passes, 'run')} since. "


def failure_table(life: Life) -> Table:
    rows = [row for row in life.story() if row["state"] in (Verdict.FAIL, Verdict.TIMEOUT)]
    shown = {"state": "Verdict", "time": "Time (UTC)", "node": "Node", "gpu": "GPU", "recipe": "Recipe"}
    return Table("failures", rows, STORY_COLUMNS, shown | {"reason": "What was found"}, first=20, stacks=True)


def identity(gpu: Gpu) -> Html:
    limit = gpu.power_limit_w and f"{gpu.power_limit_w:g} W"
    named = {"UUID": gpu.uuid, "Model": gpu.model, "Serial number": gpu.serial, "PCI address": gpu.pci}
    return text.facts(named | {"Driver": gpu.driver, "VBIOS": gpu.vbios, "Power limit": limit})


def story_table(rows: Sequence[Row], first: int = 12) -> Table:
    shown = {"state": "What", "time": "Time (UTC)", "node": "Node", "gpu": "GPU", "recipe": "Recipe"}
    return Table("timeline", rows, STORY_COLUMNS, shown | {"driver": "Driver", "reason": "Detail"}, first=first)


def counter_table(rows: Sequence[Row]) -> Table:
    read = {name: _counter_name(name) for name in COUNTERS if any(row[name] is not None for row in rows)}
    shown = {"time": "Changed (UTC)", "node": "Node"} | read
    return Table("counters", rows, COUNTER_COLUMNS, shown, when_empty="No counter could be read.")


def _counter_name(name: str) -> str:
    return name.replace("_", " ").capitalize().replace("Pcie", "PCIe").replace("Nvlink", "NVLink")


def _is_unhealthy(life: Life) -> bool:
    health = [
        entry.happening for entry in life.entries if entry.happening in (Happening.UNHEALTHY, Happening.RECOVERED)
    ]
    return health[-1:] == [Happening.UNHEALTHY]


def _speed(life: Life) -> list[Html | Chart]:
    series: dict[tuple[str, str], list[Row]] = {}
    for row in life.rates():
        series.setdefault((row["recipe"], row["rate"]), []).append(row)
    series = {key: list(charts.thinned(rows, _MOST_POINTS)) for key, rows in series.items() if rows[1:]}
    if not series:
        return [caption("No recipe has measured it twice yet.")]
    traces = [
        {"type": "scatter", "mode": "lines", "name": charts.plain(rate)}
        | {"x": [minute(row["time"]) for row in rows], "y": [row["percent_of_first"] for row in rows]}
        | {"line": {"width": 1.5, "color": _COLOURS[place % len(_COLOURS)]}}
        for place, ((_, rate), rows) in enumerate(series.items())
    ]
    dotted = {"color": LOOKS[Verdict.FAIL].accent, "dash": "dot", "width": 1.5}
    starts = [minute(row["opened"]) for row in life.faults]
    shapes = [{"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": dotted} for x in starts]
    percents = [row["percent_of_first"] for rows in series.values() for row in rows]
    # On an axis that fitted the data, noise would look like a trend.
    upwards = {"ticksuffix": "% ", "range": [min(88, min(percents) - 2), max(104, max(percents) + 2)]}
    across = {"type": "date", "showgrid": False}
    return [
        caption("Each rate as a share of its first measurement. A dotted line is the start of a fault."),
        charts.chart(traces, 300, xaxis=across, yaxis=upwards, shapes=shapes, legend=charts.LEGEND),
    ]
