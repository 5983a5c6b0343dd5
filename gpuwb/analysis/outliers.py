"""Slow GPUs: each rate against the median of same-model GPUs, and against its fixed floor."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from gpuwb.history.readings import Rate, Reading
from gpuwb.model.judging.measurements import amount
from gpuwb.model.recipes.limits import default_power_limit_w, is_power_capped
from gpuwb.model.results.rows import Row

OUTLIER_COLUMNS = (
    *("state", "node", "gpu", "uuid", "model", "power_limit_w", "recipe", "rate", "value", "unit", "median", "floor"),
    *("shortfall_percent", "peers", "finding", "cause", "confirmed", "last_against_first", "time", "run", "simulated"),
)
STATES = ("slow", "unjudged", "sound")

LEAST_PEERS = 3
# Iglewicz and Hoaglin's cut-off for a modified z-score.
_CUTOFF = 3.5
# A small group's spread is too uncertain to go by, so it is taken to be at least that of healthy cards of one model.
_LARGE_GROUP, _LEAST_SPREAD_LARGE, _LEAST_SPREAD_SMALL = 30, 0.025, 0.04
# A link's rate also depends on the host.
_LEAST_SPREAD_OF_LINKS = 0.08
# Beyond this, so many of the group are off that its median is no yardstick.
_MOST_SPREAD = 0.1
# In percent of an action's time, as for a test's warning. Such a card is slow by its own word, with or without peers.
_MOST_TIME_SLOWED = 10


@dataclass(frozen=True)
class Group:
    """One rate of same-model GPUs."""

    rates: Sequence[Rate]
    median: float
    # The shortfall, as a share of the median, from which a GPU is slow. None where the group cannot say.
    threshold: float | None

    def shortfall(self, rate: Rate) -> float:
        return 1 - rate.value / self.median

    def is_slow(self, rate: Rate) -> bool:
        return self.is_behind(rate) or _is_below_floor(rate) or _is_throttled(rate)

    def is_behind(self, rate: Rate) -> bool:
        return self.threshold is not None and self.shortfall(rate) > self.threshold


@dataclass(frozen=True)
class Placing:
    """How one GPU compares, by its weakest rate."""

    state: str
    reading: Reading
    name: str | None = None
    group: Group | None = None

    @property
    def shortfall(self) -> float | None:
        if self.group is None or self.name is None or len(self.group.rates) < LEAST_PEERS:
            return None
        return self.group.shortfall(self.reading.rates[self.name])


def robust_spread(values: Sequence[float]) -> float:
    """The median absolute deviation, scaled to estimate a normal distribution's sigma."""
    middle = median(values)
    return 1.4826 * median(abs(value - middle) for value in values)


def place_all(readings: Sequence[Reading]) -> list[Placing]:
    """One for each card, slowest first. `readings` holds at most one for a card and recipe."""
    rates: dict[tuple[object, ...], list[Rate]] = defaultdict(list)
    for reading in readings:
        for name, rate in reading.rates.items():
            rates[(*_likeness(reading), name)].append(rate)
    groups = {key: _group(members) for key, members in rates.items()}
    by_card: dict[str | None, list[Placing]] = defaultdict(list)
    for reading in readings:
        by_card[reading.gpu.uuid].append(_place(reading, groups))
    return sorted(map(_most_telling, by_card.values()), key=_order)


def outlier_rows(placings: Iterable[Placing], earlier: Iterable[Reading]) -> list[Row]:
    """`earlier` holds the slow cards' runs, oldest first: the one before tells whether the finding repeats."""
    runs: dict[str | None, list[Reading]] = defaultdict(list)
    for reading in earlier:
        runs[reading.gpu.uuid].append(reading)
    return [_row(placing, runs[placing.reading.gpu.uuid]) for placing in placings]


def _likeness(reading: Reading) -> tuple[object, ...]:
    """A cap that nobody declared is no excuse."""
    cap = reading.gpu.power_limit_w if reading.declared_cap else None
    return reading.device, reading.gpu.model, cap, reading.recipe, reading.workload


def _group(rates: Sequence[Rate]) -> Group:
    values = [rate.value for rate in rates]
    middle = median(values)
    spread = robust_spread(values) / middle
    least = _LEAST_SPREAD_LARGE if len(rates) >= _LARGE_GROUP else _LEAST_SPREAD_SMALL
    least = _LEAST_SPREAD_OF_LINKS if rates[0].is_link else least
    can_say = len(rates) >= LEAST_PEERS and spread <= _MOST_SPREAD
    return Group(rates, middle, _CUTOFF * max(spread, least) if can_say else None)


def _place(reading: Reading, groups: dict[tuple[object, ...], Group]) -> Placing:
    likeness = _likeness(reading)
    placings = []
    for name, rate in reading.rates.items():
        group = groups[(*likeness, name)]
        state = "slow" if group.is_slow(rate) else "unjudged" if group.threshold is None else "sound"
        placings.append(Placing(state, reading, name, group))
    return min(placings, key=_order, default=Placing("unjudged", reading))


def _most_telling(placings: Sequence[Placing]) -> Placing:
    """A recipe that only this card ran takes nothing from one in which it had peers."""
    failed = [item.reading for item in placings if item.reading.verdict.is_failure]
    if failed and all(item.state != "slow" for item in placings):
        # However fast it gave its wrong answers, it is not healthy.
        return Placing("unjudged", failed[-1])
    return min([item for item in placings if item.state != "unjudged"] or placings, key=_order)


def _order(placing: Placing) -> tuple[int, float]:
    return STATES.index(placing.state), -(placing.shortfall or 0)


def _is_below_floor(rate: Rate) -> bool:
    return rate.floor is not None and rate.value < rate.floor


def _is_throttled(rate: Rate) -> bool:
    return (rate.time_slowed or 0) > _MOST_TIME_SLOWED


def _row(placing: Placing, runs: Sequence[Reading]) -> Row:
    reading, name, group = placing.reading, placing.name, placing.group
    row = reading.identity() | {
        "state": placing.state,
        "power_limit_w": reading.gpu.power_limit_w,
        "recipe": reading.recipe,
        "time": reading.time,
        "run": reading.run,
    }
    if name is None or group is None:
        what = f"did not pass: {reading.reason}" if reading.verdict.is_failure else "measured no rate"
        return row | {"finding": f"its last run of {reading.recipe} {what}"}
    rate, shortfall = reading.rates[name], placing.shortfall
    row |= {"rate": name, "value": rate.value, "unit": rate.unit, "floor": rate.floor, "peers": len(group.rates)}
    row |= {"last_against_first": rate.last_against_first}
    if shortfall is not None:
        row |= {"median": round(group.median, 2), "shortfall_percent": round(100 * shortfall, 1)}
    if placing.state == "unjudged":
        why = "too few peers" if shortfall is None else "peers too uneven"
        limit = f" at {reading.gpu.power_limit_w:g} W" if reading.declared_cap else ""
        return row | {"finding": f"{why} to judge by: {len(group.rates):,} of this model{limit} ran {reading.recipe}"}
    if placing.state == "sound":
        return row
    before = [run for run in runs if run.time < reading.time and _likeness(run) == _likeness(reading)]
    previous = next((run.rates[name] for run in reversed(before) if name in run.rates), None)
    return row | {
        "finding": _finding(name, rate, group),
        "cause": _likely_cause(reading, rate, group),
        "confirmed": None if previous is None else group.is_slow(previous),
    }


def _finding(name: str, rate: Rate, group: Group) -> str:
    parts = []
    if group.is_behind(rate):
        parts.append(f"{group.shortfall(rate):.0%} below the median of {len(group.rates):,} same-model GPUs")
    if rate.floor is not None and _is_below_floor(rate):
        parts.append(f"below the fixed floor of {amount(rate.floor, rate.unit)}")
    return f"{name} ran at {amount(rate.value, rate.unit)}, {' and '.join(parts) or 'throttled'}"


def _likely_cause(reading: Reading, rate: Rate, group: Group) -> str:
    link = reading.link
    if rate.is_link and not _is_throttled(rate):
        if link and link.width and link.max_width and link.width < link.max_width:
            return f"a narrow link: {link.width} of {link.max_width} PCIe lanes"
        if link and link.generation and link.max_generation and link.generation < link.max_generation:
            return f"a slow link: PCIe generation {link.generation} of {link.max_generation}"
        return "its link, or the host: check the slot, the riser and the NUMA placement"
    if is_power_capped(reading.gpu) and not reading.declared_cap:
        default = default_power_limit_w(reading.gpu)
        return f"a power cap of {reading.gpu.power_limit_w:g} W, where the default limit is {default:g} W"
    fade = f", ending at {rate.last_against_first:.0f}% of its start" if (rate.last_against_first or 100) < 95 else ""
    # Of the whole run, since a GPU goes on warming after its weakest action.
    hottest = max(other.temperature_c or 0 for other in reading.rates.values())
    heat = f" at up to {hottest:.0f} °C" if hottest else ""
    if rate.time_slowed:
        slowed = max(other.time_slowed or 0 for other in reading.rates.values())
        return f"heat or a power brake: in slowdown for up to {slowed:.0f}% of an action{heat}{fade}"
    if fade:
        return f"heat: it slows down as it warms{heat}{fade}"
    clocks = [peer.clock_mhz for peer in group.rates if peer.clock_mhz]
    if rate.clock_mhz and rate.clock_mhz < 0.93 * median(clocks):
        limit = reading.gpu.power_limit_w
        is_capped = rate.power_w and limit and rate.power_w > 0.95 * limit
        what = f"held at its power limit of {limit:g} W" if is_capped else "low clocks, perhaps locked"
        return f"{what}: {rate.clock_mhz:,.0f} MHz against its peers' {median(clocks):,.0f}"
    return "unknown: its temperature, clocks and PCIe link look normal"
