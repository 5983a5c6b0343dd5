"""The dashboards about speed: outliers, and two campaigns compared."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from gpuwb.analysis import comparison
from gpuwb.analysis.outliers import LEAST_PEERS, OUTLIER_COLUMNS
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.rows import Row
from gpuwb.model.results.verdicts import Verdict, worst
from gpuwb.views.html import charts
from gpuwb.views.html.blocks import Block, Panel
from gpuwb.views.html.rendering import count, some_of
from gpuwb.views.html.style import WORDS
from gpuwb.views.html.tables import CARD, Table
from gpuwb.views.html.text import Caveat, Dashboard, about, caption, heading, noun_for, summary, tempered, tile

_MOST_STRIPS = 30
_COMPARISON_WORDS = {
    Verdict.FAIL: "regression",
    Verdict.SKIPPED: "inconclusive",
    Verdict.WARN: "no regression, with warnings",
    Verdict.PASS: "no regression",
}


def outliers(rows: Sequence[Row], device: Backend, facts: Sequence[str], caveats: Sequence[Caveat]) -> Dashboard:
    states = Counter(row["state"] for row in rows)
    slow, unjudged, healthy = states["slow"], states["unjudged"], states["sound"]
    sentence = f"Of {count(len(rows), noun_for(device))}: {slow:,} slow, {unjudged:,} not judged, {healthy:,} normal."
    if slow:
        verdict, word = Verdict.FAIL, count(slow, "slow GPU")
    elif not rows:
        verdict, word, sentence = Verdict.SKIPPED, "nothing to judge", "No GPU has a result in this period."
    elif unjudged:
        verdict, word = Verdict.SKIPPED, "inconclusive"
    else:
        verdict, word = Verdict.PASS, "no slow GPU"
    verdict, word, notices = tempered(verdict, word, caveats)
    if verdict is Verdict.PASS:
        sentence += " If a job on them is slow, look at the network or the job itself."
    covers = about((row["recipe"] for row in rows if "recipe" in row), (row["node"] for row in rows))
    top = summary("Outliers", word, verdict, sentence, device=device, facts=facts, notices=notices, covers=covers)
    blocks: list[Block] = [top]
    blocks += [heading("Slow GPUs"), slow_table(rows)]
    strips: dict[str, list[tuple[float, Verdict, Row]]] = defaultdict(list)
    for row in rows:
        if row.get("shortfall_percent") is not None:
            look = WORDS.get(row["state"], Verdict.SKIPPED)
            strips[_short(row["model"])].append((-row["shortfall_percent"], look, row))
    if strips:
        blocks += [
            heading("Against same-model GPUs"),
            caption("Each mark is a GPU's weakest rate, against the median of same-model GPUs. A cross is a slow GPU."),
            charts.strips(strips, _describe, 0, "%"),
        ]
    if unjudged:
        rest, why = [row for row in rows if row["state"] == "unjudged"], {CARD: "Node and GPU", "finding": "Why"}
        blocks += [heading("Not judged"), Table("unjudged", rest, OUTLIER_COLUMNS, why, first=5, stacks=True)]
    shown = {"state": "State", "node": "Node", "gpu": "GPU", "model": "Model", "rate": "Weakest rate"}
    shown |= {"shortfall_percent": "Shortfall %", "peers": "Group", "last_against_first": "End, % of start"}
    blocks += [heading("All GPUs"), Table("gpus", rows, OUTLIER_COLUMNS, shown)]
    return Dashboard(verdict, sentence, Panel(*blocks))


def slow_table(rows: Sequence[Row]) -> Table:
    slow = [row for row in rows if row["state"] == "slow"]
    shown = {CARD: "Node and GPU", "finding": "What was found", "cause": "Likely cause", "confirmed": "Slow before"}
    unjudged = sum(row["state"] == "unjudged" for row in rows)
    note = f"None of {count(len(rows) - unjudged, 'GPU')} is slow." if unjudged < len(rows) else "None could be judged."
    note += f" {unjudged:,} more could not be judged." if 0 < unjudged < len(rows) else ""
    return Table("slow", slow, OUTLIER_COLUMNS, shown, first=6, when_empty=note, stacks=True)


def compared(
    found: comparison.Differences, device: Backend, facts: Sequence[str], caveats: Sequence[Caveat]
) -> Dashboard:
    states = Counter(row["state"] for row in found.gpus)
    verdict = worst(comparison.STATES[row["state"]] for row in (*found.gpus, *found.groups))
    # Passes alone compare nothing.
    if not (found.groups or verdict.is_failure or states["recovered"] == len(found.gpus)):
        verdict = Verdict.SKIPPED
    verdict, word, notices = tempered(verdict, _COMPARISON_WORDS[verdict], caveats)
    sentence = _comparison_sentence(found, states, device)
    if any(row["basis"] == "by model" for row in found.groups):
        notices.append("Some GPUs were not in both campaigns, so they are compared by model, which is coarser.")
    tiles = [tile(states[state], state, look) for state, look in comparison.STATES.items() if states[state]]
    covers = about(found.recipes, (row["node"] for row in found.gpus))
    top = summary(
        "Comparison", word, verdict, sentence, device=device, facts=facts, notices=notices, tiles=tiles, covers=covers
    )
    blocks: list[Block] = [top]
    if urgent := [row for row in found.gpus if comparison.STATES[row["state"]].rank < Verdict.PASS.rank]:
        shown = {"state": "State", CARD: "Node and GPU", "finding": "What was found"}
        blocks += [
            heading("Needs action"),
            Table("findings", urgent, comparison.GPU_COLUMNS, shown, first=6, stacks=True),
        ]
    settings = {"setting": "Setting", "was": "Before", "now": "After", "gpus": "GPUs"}
    groups = {"state": "State", "model": "Model", "rate": "Rate", "basis": "Basis", "gpus": "GPUs", "before": "Before"}
    groups |= {"after": "After", "unit": "Unit", "change_percent": "Change %", "noise_percent": "Noise %"}
    gpus = {"state": "State", "node": "Node", "gpu": "GPU", "uuid": "UUID", "verdict_before": "Before"}
    gpus |= {"verdict_after": "After", "rate": "Rate", "change_percent": "Change %"}
    blocks += [
        heading("What else changed"),
        Table(
            "settings",
            found.settings,
            comparison.SETTING_COLUMNS,
            settings,
            when_empty="Nothing that gpuwb records has changed.",
        ),
        heading("Change in each rate"),
        *_change_strips(found),
        heading("Medians by model", level=3),
        Table("rates", found.groups, comparison.GROUP_COLUMNS, groups, when_empty="The two have no rate in common."),
        heading("All GPUs"),
        Table("gpus", found.gpus, comparison.GPU_COLUMNS, gpus, badges=("state", "verdict_before", "verdict_after")),
    ]
    return Dashboard(verdict, f"{word.capitalize()}. {sentence}", Panel(*blocks))


def _comparison_sentence(found: comparison.Differences, states: Counter[str], device: Backend) -> str:
    parts = ", ".join(f"{states[state]:,} {state}" for state in comparison.STATES if states[state])
    sentence = f"Of {count(len(found.gpus), noun_for(device))}: {parts}."
    if slower := [row for row in found.groups if row["state"] == "slower" and row["gpus"] >= LEAST_PEERS]:
        row = min(slower, key=lambda row: row["change_percent"])
        sentence += f" On the {row['model']}, the median of {row['rate']} fell by {-row['change_percent']:g}%."
    return f"{sentence} {_settings_sentence(found.settings) if found.groups else 'No rate could be compared.'}"


def _settings_sentence(settings: Sequence[Row]) -> str:
    """A green comparison says nothing of an upgrade that did not take."""
    drivers = [f"from {row['was']} to {row['now']}" for row in settings if row["setting"] == "driver"]
    others = some_of(row["setting"] for row in settings if row["setting"] != "driver")
    driver = f"The driver went {some_of(drivers, 3)}." if drivers else "No GPU's driver changed."
    return f"{driver} Also changed: {others}." if others else driver


def _change_strips(found: comparison.Differences) -> list[Block]:
    strips: dict[str, list[tuple[float, Verdict, str]]] = defaultdict(list)
    for (model, rate), changes in found.changes.items():
        limit = found.thresholds[model, rate]
        strips[rate] += [
            (change, Verdict.FAIL if change < limit else Verdict.PASS, f"{one.node}, GPU {one.gpu.index}: {change:+g}%")
            for change, one in changes
        ]
    if not strips:
        return []
    note = "Each mark is one GPU, after against before. A cross is a loss beyond both the noise and the tolerance."
    return [caption(note), charts.strips(dict(list(strips.items())[:_MOST_STRIPS]), charts.hover, 0, "%")]


def _short(model: str | None) -> str:
    return (model or "unknown").removeprefix("NVIDIA ").removeprefix("AMD Instinct ")


def _describe(row: Row) -> str:
    return charts.hover(f"{row['node']}, GPU {row['gpu']}", f"{row['rate']}: {row['value']} {row['unit']}")
