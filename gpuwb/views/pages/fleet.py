"""The dashboard of a fleet over a period."""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from gpuwb.analysis import fleet
from gpuwb.analysis.fleet import Review
from gpuwb.health.status.gpu import Status
from gpuwb.model.results.rows import Row, diagnosis_of
from gpuwb.model.results.verdicts import Verdict
from gpuwb.views.html import charts
from gpuwb.views.html.blocks import Block, Panel
from gpuwb.views.html.rendering import count, minute, plural
from gpuwb.views.html.style import LOOKS
from gpuwb.views.html.tables import CARD, Table
from gpuwb.views.html.text import Caveat, Dashboard, Tile, about, caption, heading, noun_for, summary, tempered, tile
from gpuwb.views.pages import speed, timeline

_DAY_MS = 86_400_000
_PATTERNS = dict(zip(Verdict, ("x", "+", "|", "-", "\\", "/", ""), strict=False))


def report(
    review: Review,
    outliers: Sequence[Row],
    events: timeline.Timeline | None,
    racks: Block | None,
    facts: Sequence[str],
    caveats: Sequence[Caveat],
) -> Dashboard:
    """`events` and `racks` are None for a single machine."""
    verdict, word, notices = tempered(*_verdict(review, outliers), caveats)
    states = Counter(row["state"] for row in review.faults)
    faults = f"Faults: {states['new']:,} new, {states['open']:,} open from before, {states['fixed']:,} fixed."
    faults += f" {states[Status.NOT_RETESTED]:,} {Status.NOT_RETESTED}." if states[Status.NOT_RETESTED] else ""
    sentence = f"{coverage_sentence(review)} {faults}"
    slow = sum(row["state"] == "slow" for row in outliers)
    tiles = [
        tile(len(review.open_faults), plural(len(review.open_faults), "open fault"), Verdict.FAIL),
        tile(slow, plural(slow, "slow GPU"), Verdict.WARN),
        Tile(f"{100 * review.tested // max(len(review.coverage), 1)}%", "of the fleet tested"),
        Tile(f"{review.gpu_hours_spent:,.1f}", "GPU-hours spent on tests"),
        Tile(f"{review.gpu_hours_lost:,.1f}", "GPU-hours lost to quarantine"),
        *([Tile(f"{events.gap_hours:,.1f}", "hours with no collection of Events")] if events else []),
    ]
    is_empty = not review.days
    outages = {"state": "State", "node": "Node", "gpu": "GPU", "opened": "From (UTC)", "closed": "To (UTC)"}
    outages |= {"gpu_hours": "GPU-hours lost", "reason": "Why"}
    offenders = {CARD: "Node and GPU", "episodes": "Episodes", "faults": "Faults", "incidents": "Health incidents"}
    offenders |= {"nodes": "On nodes", "time": "Latest (UTC)"}
    coverage = {"state": "Coverage", "node": "Node", "gpu": "GPU", "verdict": "Last run", "days_since": "Days ago"}
    coverage |= {"status": "Status"} if any(row.get("status") for row in review.coverage) else {}
    coverage |= {"uuid": "UUID", "model": "Model"}
    health = {"status": "Status", CARD: "Node and GPU", "reason": "Why", "next_step": "Next step"}
    attention: list[Block] = [
        heading("Health"),
        Table("health", review.attention, fleet.ATTENTION_COLUMNS, health, stacks=True),
    ]
    warnings = {CARD: "Node and GPU", "recipe": "Recipe", "reason": "What was found", "next_step": "Next step"}
    steady = f"None of the {count(review.retested, 'GPU')} measured again is slower than in its first run."
    blocks: list[Block] = [
        summary(
            "Fleet report",
            word,
            verdict,
            sentence,
            device=review.device,
            facts=facts,
            notices=notices,
            tiles=tiles,
            covers=about((), (row["node"] for row in review.coverage), review.until),
        ),
        *([heading("The fleet by rack"), racks] if racks else []),
        heading("Faults"),
        fault_table(
            review.faults, "None is known, but no test has run." if is_empty else "None is open, new or fixed."
        ),
        *(attention if review.attention else []),
        heading("Warnings"),
        Table("warnings", review.warnings, fleet.WARNING_COLUMNS, warnings, first=5, stacks=True),
        heading("Slow GPUs"),
        speed.slow_table(outliers),
        heading("Drift"),
        drift_table(review.drift, steady if review.retested else "No GPU has been measured twice."),
        heading("Repeat offenders"),
        Table("offenders", review.offenders, fleet.OFFENDER_COLUMNS, offenders, first=5, stacks=True),
        heading("Quarantines and health incidents"),
        Table("outages", review.outages, fleet.OUTAGE_COLUMNS, outages, first=5, stacks=True),
        heading("Coverage"),
        *([] if is_empty else _days(review)),
        Table("coverage", review.coverage, fleet.COVERAGE_COLUMNS, coverage, when_empty="No GPU is known."),
        *(timeline.blocks(events) if events else []),
    ]
    return Dashboard(verdict, f"{word[:1].upper()}{word[1:]}. {sentence}", Panel(*blocks))


def coverage_sentence(review: Review) -> str:
    ages = [row["days_since"] for row in review.coverage if "days_since" in row]
    parts = [f"{review.tested:,} of {count(len(review.coverage), noun_for(review.device))} tested"]
    parts += [f"oldest {count(max(ages), 'day')}"] if any(ages) else []
    states = Counter(row["state"] for row in review.coverage)
    parts += [f"{states['never tested']:,} never tested"] if states["never tested"] else []
    parts += [f"{states[fleet.NO_RECORD]:,} with no record in this history"] if states[fleet.NO_RECORD] else []
    return f"{'; '.join(parts)}."


def fault_table(rows: Sequence[Row], when_empty: str) -> Table:
    shown = {"state": "State", CARD: "Node and GPU", "opened": "Since (UTC)", "story": "What was found"}
    shown |= {"next_step": "Next step"}
    rows = [row | {"story": _story(row)} for row in rows]
    settled = [row | {"next_step": _closing(row)} if row["closed"] else row for row in rows]
    return Table("faults", settled, fleet.FAULT_COLUMNS, shown, when_empty=when_empty, stacks=True)


def _story(row: Row) -> str:
    """Each date beside its own cause."""
    first, last = (diagnosis_of(row[key]) for key in ("first_reason", "reason"))
    if row["failures"] == 1:
        return last
    story = f"{first}. It failed {row['failures']} times, last on {minute(row['last_failed'])} UTC"
    return f"{story}." if last == first else f"{story}: {last}."


def _closing(row: Row) -> str:
    if row["state"] != Status.NOT_RETESTED:
        return f"None: {row['closed_by']}."
    return f"It has not passed {row['recipe']} since. Run `gpuwb retest {row['node']}`."


def drift_table(rows: Sequence[Row], when_empty: str) -> Table:
    shown = {CARD: "Node and GPU", "finding": "Since its first run", "since": "First run (UTC)"}
    return Table("drift", rows, fleet.DRIFT_COLUMNS, shown, first=5, when_empty=when_empty, stacks=True)


def _verdict(review: Review, outliers: Sequence[Row]) -> tuple[Verdict, str]:
    if review.open_faults:
        return Verdict.FAIL, count(len(review.open_faults), "open fault")
    if untested := sum(row["state"] == Status.NOT_RETESTED for row in review.faults):
        return Verdict.SKIPPED, f"{count(untested, 'GPU')} {Status.NOT_RETESTED}"
    if any(row["state"] == fleet.NO_RECORD for row in review.coverage):
        return Verdict.SKIPPED, "records are missing"
    if not review.tested:
        return Verdict.SKIPPED, "nothing was tested"
    if review.tested < len(review.coverage):
        return Verdict.SKIPPED, f"{count(len(review.coverage) - review.tested, 'GPU')} not tested"
    concerns = (
        review.warnings,
        review.attention,
        review.drift,
        review.offenders,
        any(row["state"] == "slow" for row in outliers),
        any(row["closed"] is None for row in review.outages),
        any(row["verdict"] not in (Verdict.PASS, Verdict.INTERRUPTED) for row in review.coverage),
    )
    return (Verdict.WARN, "no open fault, but warnings") if any(concerns) else (Verdict.PASS, "all tested, no fault")


def _days(review: Review) -> list[Block]:
    traces: list[charts.Trace] = []
    for verdict, shape in _PATTERNS.items():
        if days := [day for day in review.days if day.verdict is verdict]:
            look = LOOKS[verdict]
            pattern = {"shape": shape, "bgcolor": look.fill, "fgcolor": look.ink, "size": 6, "solidity": 0.12}
            traces.append(
                {"type": "bar", "name": verdict.value, "x": [day.date for day in days], "width": 0.8 * _DAY_MS}
                | {"y": [day.results for day in days], "marker": {"color": look.fill, "pattern": pattern}}
            )
    ends = (review.since - timedelta(days=1), review.until)
    across = {"type": "date", "range": [f"{time:%Y-%m-%d} 12:00" for time in ends], "tickformat": "%b %d"}
    ticks = {"dtick": _DAY_MS * (1 + (review.until - review.since).days // 8)}
    axes: dict[str, Any] = {"xaxis": {**across, **ticks}, "yaxis": {"ticksuffix": " "}}
    return [
        caption("Results a day. A GPU that was tested twice counts twice."),
        charts.chart(traces, 210, barmode="stack", legend=charts.LEGEND, **axes),
    ]
