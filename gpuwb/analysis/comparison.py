"""Two campaigns, paired by UUID and held against run-to-run noise."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import expm1, log, sqrt
from statistics import NormalDist, median

from msgspec.structs import replace

from gpuwb.analysis.outliers import LEAST_PEERS, robust_spread
from gpuwb.history.readings import Reading
from gpuwb.model.judging.measurements import amount
from gpuwb.model.results.rows import Row
from gpuwb.model.results.verdicts import Verdict

GPU_COLUMNS = (
    *("state", "node", "gpu", "uuid", "model", "verdict_before", "verdict_after", "rate", "before", "after", "unit"),
    *("change_percent", "finding", "simulated"),
)
GROUP_COLUMNS = (
    *("state", "model", "rate", "basis", "gpus", "before", "after", "unit", "change_percent", "threshold_percent"),
    *("noise_percent", "noise_from", "simulated"),
)
SETTING_COLUMNS = ("setting", "was", "now", "gpus")
# What each state of a GPU, or of a model's rate, means for the roll-out. Worst first.
STATES = {
    "failed": Verdict.FAIL,
    "slower": Verdict.FAIL,
    "untested": Verdict.SKIPPED,
    "warns": Verdict.WARN,
    "still failing": Verdict.WARN,
    "only after": Verdict.NOT_APPLICABLE,
    "only before": Verdict.NOT_APPLICABLE,
    "recovered": Verdict.PASS,
    "faster": Verdict.PASS,
    "unchanged": Verdict.PASS,
}

# The chance that noise alone stops a roll-out, however many GPUs and rates are compared.
_FALSE_ALARMS = 0.01
_LEAST_SAMPLES = 8
# Noise is estimated from few samples, and a regression of half the fleet must not pass for it.
_LEAST_NOISE, _ASSUMED_NOISE, _MOST_NOISE = 0.005, 0.015, 0.04
_SPREAD_BETWEEN_CARDS = 0.04
# The standard error of a median, against that of a mean.
_MEDIAN_ERROR = 1.2533

_Key = tuple[str | None, str]


@dataclass(frozen=True)
class Noise:
    """The sigma of the logarithm of one run's rate over another's."""

    sigma: float
    source: str


@dataclass(frozen=True)
class Differences:
    gpus: list[Row]
    groups: list[Row]
    settings: list[Row]
    # By model and rate, in percent: each paired GPU's change, and that below which it is slower.
    changes: dict[_Key, list[tuple[float, Reading]]]
    thresholds: dict[_Key, float]
    recipes: set[str]


def compare(
    before: Sequence[Reading], after: Sequence[Reading], earlier: Sequence[Reading], tolerance: float
) -> Differences:
    """`earlier` holds older runs of the same cards, oldest first. A change within `tolerance`, a share, is none."""
    old, new = _by_card(before), _by_card(after)
    pairs = [(old[card], new[card]) for card in new if card in old and new[card].gpu.uuid]
    ratios = log_ratios(pairs)
    noise = estimate_noise(ratios, log_ratios(_repeats(earlier)))
    limits = thresholds(ratios, noise, tolerance)
    gone = _gone_from_tested_nodes(old, new)
    gpus = [_gpu_row(old.get(card) if reading.gpu.uuid else None, reading, limits) for card, reading in new.items()]
    _note_failures_not_retested(gpus, before, after)
    gpus += [_only_before(reading, card in gone) for card, reading in old.items() if card not in new]
    groups, order = _groups(old, new, ratios, noise, tolerance), list(STATES)
    covered = {row["model"] for row in groups if row["basis"] == "by model"}
    for row in gpus:
        if row["state"] == "only after" and row["model"] not in covered:
            row |= {
                "state": "untested",
                "finding": "it has no earlier rate, and there are too few GPUs of its model to compare with",
            }
    changes: dict[_Key, list[tuple[float, Reading]]] = defaultdict(list)
    for was, now in pairs:
        for name, ratio in _ratios(was, now).items():
            changes[now.gpu.model, name].append((_percent(ratio), now))
    return Differences(
        sorted(gpus, key=lambda row: (order.index(row["state"]), row.get("change_percent") or 0)),
        sorted(groups, key=lambda row: order.index(row["state"])),
        _settings(pairs or _model_pairs(old.values(), new.values())),
        changes,
        {key: _percent(-limit) for key, limit in limits.items()},
        {reading.recipe for reading in (*before, *after)},
    )


def log_ratios(pairs: Iterable[tuple[Reading, Reading]]) -> dict[_Key, list[float]]:
    ratios: dict[_Key, list[float]] = defaultdict(list)
    for old, new in pairs:
        for name, ratio in _ratios(old, new).items():
            ratios[new.gpu.model, name].append(ratio)
    return ratios


def estimate_noise(
    ratios: Mapping[_Key, Sequence[float]], repeats: Mapping[_Key, Sequence[float]]
) -> dict[_Key, Noise]:
    """The scatter of the changes is taken about their median, so a shift that they share is no part of it."""

    def estimate(key: _Key) -> Noise:
        for samples, source in ((repeats.get(key, ()), "earlier runs"), (ratios[key], "these pairs")):
            if len(samples) >= _LEAST_SAMPLES:
                # An estimate from few samples is often too small, and is widened by its own uncertainty.
                sigma = robust_spread(samples) * (1 + 2 / sqrt(len(samples)))
                return Noise(min(max(sigma, _LEAST_NOISE), _MOST_NOISE), source)
        return Noise(_ASSUMED_NOISE, "assumed")

    return {key: estimate(key) for key in ratios}


def thresholds(
    ratios: Mapping[_Key, Sequence[float]], noise: Mapping[_Key, Noise], tolerance: float
) -> dict[_Key, float]:
    """The least logarithm of a ratio that counts for one GPU."""
    cutoff = _cutoff(sum(map(len, ratios.values())))
    return {key: max(-log(1 - tolerance), cutoff * item.sigma) for key, item in noise.items()}


def change_row(old: Reading, new: Reading, limits: Mapping[_Key, float]) -> Row | None:
    """The rate that fell furthest against its threshold; else one that rose beyond it. None with no rate in common."""
    ratios = _ratios(old, new)
    if not ratios:
        return None
    scores = {name: ratio / limits[new.gpu.model, name] for name, ratio in ratios.items()}
    name = min(scores, key=scores.__getitem__)
    if scores[name] >= -1 and max(scores.values()) > 1:
        name = max(scores, key=scores.__getitem__)
    was, now, state = old.rates[name], new.rates[name], _direction(scores[name])
    change = _percent(ratios[name])
    finding = f"{name} went from {amount(was.value, was.unit)} to {amount(now.value, now.unit)} ({change:+.1f}%)"
    return {
        "state": state,
        "rate": name,
        "before": was.value,
        "after": now.value,
        "unit": now.unit,
        "change_percent": change,
        "finding": None if state == "unchanged" else finding,
    }


def _ratios(old: Reading, new: Reading) -> dict[str, float]:
    return {name: log(rate.value / old.rates[name].value) for name, rate in new.rates.items() if name in old.rates}


def _percent(ratio: float) -> float:
    return round(100 * expm1(ratio), 1)


def _direction(score: float) -> str:
    return "slower" if score < -1 else "faster" if score > 1 else "unchanged"


def _cutoff(comparisons: int) -> float:
    return NormalDist().inv_cdf(1 - _FALSE_ALARMS / 2 / max(comparisons, 1))


def _by_card(readings: Sequence[Reading]) -> dict[object, Reading]:
    """A card that ran several test cases has its worst verdict, and all their rates."""
    cards: dict[object, Reading] = {}
    for place, reading in enumerate(readings):
        card = reading.gpu.uuid or (reading.node, reading.gpu.index, reading.run, place)
        if known := cards.get(card):
            worse = min(known, reading, key=lambda item: item.verdict.rank)
            reading = replace(worse, rates=known.rates | reading.rates)  # noqa: PLW2901
        cards[card] = reading
    return cards


def _repeats(earlier: Sequence[Reading]) -> list[tuple[Reading, Reading]]:
    """Successive passes of one card with nothing changed between them."""
    series: dict[object, list[Reading]] = defaultdict(list)
    for reading in earlier:
        if reading.verdict is Verdict.PASS:
            series[reading.gpu.uuid, reading.workload, *_setup(reading).items()].append(reading)
    return [pair for runs in series.values() for pair in pairwise(runs)]


def _gone_from_tested_nodes(old: Mapping[object, Reading], new: Mapping[object, Reading]) -> set[object]:
    """The cards of nodes that were tested again, and showed fewer. A canary's other nodes are not missed."""
    had, has = (Counter(reading.node for reading in side.values()) for side in (old, new))
    return {card for card, reading in old.items() if card not in new and 0 < has[reading.node] < had[reading.node]}


def _gpu_row(old: Reading | None, new: Reading, limits: Mapping[_Key, float]) -> Row:
    row = new.identity() | {"verdict_before": old and old.verdict.value, "verdict_after": new.verdict.value}
    if new.verdict.is_failure:
        return row | {
            "state": "still failing" if old and old.verdict.rank <= new.verdict.rank else "failed",
            "finding": new.reason,
        }
    if not new.is_judged:
        return row | {"state": "untested", "finding": new.reason}
    change = change_row(old, new, limits) if old else None
    if old and old.verdict.is_failure and new.verdict is Verdict.PASS and (change or {}).get("state") != "slower":
        return row | (change or {}) | {"state": "recovered", "finding": f"it passes now. Before: {old.reason}"}
    if old is None or not old.rates:
        row |= {"state": "only after", "finding": old and f"it had no rate before ({old.verdict})"}
    else:
        row |= change or {}
        if row.get("state") != "slower" and (lost := [name for name in old.rates if name not in new.rates]):
            return row | {"state": "untested", "finding": f"measured before, and not after: {', '.join(lost)}"}
    if row["state"] != "slower" and new.verdict is Verdict.WARN and not (old and old.verdict is Verdict.WARN):
        return row | {"state": "warns", "finding": new.reason}
    return row


def _note_failures_not_retested(rows: Sequence[Row], before: Sequence[Reading], after: Sequence[Reading]) -> None:
    """A pass of another recipe says nothing of the fault."""
    passed = {(reading.gpu.uuid, reading.recipe) for reading in after if reading.verdict.is_success}
    owed = {one.gpu.uuid: one for one in before if one.verdict.is_failure and (one.gpu.uuid, one.recipe) not in passed}
    for row in rows:
        if (failure := owed.get(row["uuid"] or "")) and row["state"] in (
            "recovered",
            "warns",
            "unchanged",
            "faster",
            "only after",
        ):
            finding = f"it failed {failure.recipe} before, which was not run again: {failure.reason}"
            row |= {"state": "untested", "finding": finding}


def _only_before(old: Reading, is_missed: bool) -> Row:
    row = old.identity() | {"verdict_before": old.verdict.value, "state": "only before"}
    return row | {"state": "untested", "finding": "its node was tested again without it"} if is_missed else row


def _groups(
    old: Mapping[object, Reading],
    new: Mapping[object, Reading],
    ratios: Mapping[_Key, Sequence[float]],
    noise: Mapping[_Key, Noise],
    tolerance: float,
) -> list[Row]:
    """Each model's rates: by the pairs, and by model for the cards that have no pair, as where nodes are replaced."""
    paired = {card for card in new if card in old and old[card].rates and new[card].rates}
    # A new driver may spell a model's name otherwise.
    was = _values(replace(old[card], gpu=new[card].gpu) for card in paired)
    now = _values(new[card] for card in paired)
    all_before, unpaired = _values(old.values()), _values(new[card] for card in new if card not in paired)
    sample = next(iter(new.values()))
    units = {name: rate.unit for reading in new.values() for name, rate in reading.rates.items()}
    cutoff, rows = _cutoff(len(ratios) + len(unpaired)), []

    def add(key: _Key, basis: str, sides: Sequence[Sequence[float]], ratio: float, noise: Noise, weight: float) -> None:
        threshold = max(-log(1 - tolerance), cutoff * _MEDIAN_ERROR * noise.sigma * sqrt(weight))
        named = {"state": _direction(ratio / threshold), "model": key[0], "rate": key[1], "basis": basis}
        medians = {"before": round(median(sides[0]), 2), "after": round(median(sides[1]), 2), "unit": units[key[1]]}
        change = {"gpus": len(sides[1]), "change_percent": _percent(ratio), "threshold_percent": _percent(-threshold)}
        scatter = {"noise_percent": round(100 * noise.sigma, 1), "noise_from": noise.source}
        rows.append(named | medians | change | scatter | {"simulated": sample.identity()["simulated"]})

    for key in sorted(ratios, key=lambda key: key[0] or ""):
        add(key, "paired", (was[key], now[key]), median(ratios[key]), noise[key], 1 / len(ratios[key]))
    for key, values in unpaired.items():
        baseline = all_before.get(key, ())
        if min(len(baseline), len(values)) >= LEAST_PEERS:
            spread = robust_spread(baseline) / median(baseline) if len(baseline) >= _LEAST_SAMPLES else None
            between = Noise(max(spread, _LEAST_NOISE), "between cards") if spread is not None else None
            ratio, weight = log(median(values) / median(baseline)), 1 / len(baseline) + 1 / len(values)
            add(key, "by model", (baseline, values), ratio, between or Noise(_SPREAD_BETWEEN_CARDS, "assumed"), weight)
    return rows


def _values(readings: Iterable[Reading]) -> dict[_Key, list[float]]:
    values: dict[_Key, list[float]] = defaultdict(list)
    for reading in readings:
        for name, rate in reading.rates.items():
            values[reading.gpu.model, name].append(rate.value)
    return values


def _model_pairs(old: Iterable[Reading], new: Iterable[Reading]) -> list[tuple[Reading, Reading]]:
    examples = {reading.gpu.model: reading for reading in old if reading.rates}
    pairs = ((examples[reading.gpu.model], reading) for reading in new if reading.gpu.model in examples)
    return [(replace(example, node=reading.node), reading) for example, reading in pairs]


def _setup(reading: Reading) -> dict[str, str | None]:
    gpu = reading.gpu
    limit = f"{gpu.power_limit_w:g} W" if gpu.power_limit_w else None
    own = {"driver": gpu.driver, "VBIOS": gpu.vbios, "power limit": limit, "model": gpu.model, "node": reading.node}
    return own | {"recipe": reading.recipe} | reading.versions


def _settings(pairs: Sequence[tuple[Reading, Reading]]) -> list[Row]:
    """What else changed."""
    counts: Counter[tuple[str, str | None, str | None]] = Counter()
    for old, new in pairs:
        if old.rates and new.rates:
            was, now = _setup(old), _setup(new)
            counts.update((name, was.get(name), now.get(name)) for name in was | now if was.get(name) != now.get(name))
            if old.recipe == new.recipe and old.workload != new.workload:
                counts["the recipe's actions", old.workload, new.workload] += 1
    return [dict(zip(SETTING_COLUMNS, (*change, gpus), strict=True)) for change, gpus in counts.most_common()]
