"""The few figures of an action's telemetry that are judged. They are kept, because the samples may be thinned."""

from collections.abc import Sequence

from gpuwb.model.results.records import Counters, Sample

# A power cap is what a healthy GPU does under full load, so it is not among these.
HARMFUL_SLOWDOWNS = frozenset({"thermal", "hardware_thermal", "hardware_slowdown", "power_brake"})


def summarise(samples: Sequence[Sample]) -> dict[str, float]:
    values = {}
    if temperatures := [sample.temperature_c for sample in samples if sample.temperature_c is not None]:
        values["temperature"] = max(temperatures)
    # The first quarter is the ramp: a driver averages power over a second, and flags a slowdown as clocks change.
    settled = samples[(len(samples) + 2) // 4 :]
    if watts := [sample.power_w for sample in settled if sample.power_w is not None]:
        values["power"] = sum(watts) / len(watts)
        values["power_swing"] = max(watts) - min(watts)
    if reasons := [sample.slowdown for sample in settled if sample.slowdown is not None]:
        values["time_slowed"] = 100 * sum(not HARMFUL_SLOWDOWNS.isdisjoint(named) for named in reasons) / len(reasons)
    return values


def time_throttled(before: Counters | None, after: Counters | None) -> float | None:
    """In percent, by AMD's firmware. Its reasons overlap, so the longest counts. The counters are 32 bits wide."""
    old, new = (end.throttle_ticks if end else {} for end in (before, after))
    growth = {name: (new[name] - old[name]) % 2**32 for name in old.keys() & new.keys()}
    ticks = growth.pop("all", 0)
    # Counters that began again, as after a reset, would read as nearly a full turn.
    return min(100, 100 * max(growth.values()) / ticks) if growth and 0 < ticks < 2**31 else None
