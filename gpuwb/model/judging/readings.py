"""Judges what an action measured: its speed, the memory it covered, its link, power and heat."""

from collections.abc import Sequence
from statistics import median_high

from gpuwb.model.judging.measurements import RETRY, Measurements, Topic, rounded
from gpuwb.model.recipes.actions import DEFAULT_MEMORY_SHARE, Measures
from gpuwb.model.recipes.limits import Bounds, SiteLimit, default_power_limit_w, is_power_capped, is_slice
from gpuwb.model.results.records import Limit, Link, Measurement
from gpuwb.model.results.telemetry import time_throttled
from gpuwb.model.results.verdicts import Verdict

_SLOW = "Check its clocks, power limit and cooling with nvidia-smi or amd-smi, and test again."
_COOLING = "Check the node's fans, airflow, heat sinks and power cables."
_LINK = "Reseat the card and its riser, and check the slot's settings in the BIOS."
_RAISE_CAP = (
    "Restore the default with `nvidia-smi -pl` or `amd-smi set --power-cap`. "
    "If the cap is meant, declare it in the recipe: a limit on `power_limit`."
)
_SPEEDS = {
    "memory_rate": "the memory test ran at",
    "copy_rate": "memory bandwidth is",
    "device_to_host_rate": "copies to the host ran at",
    "host_to_device_rate": "copies from the host ran at",
}
_LANE_GB_S = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}
# A virtual machine, or memory on the far socket, costs a healthy link much of its line rate.
_LINE_RATE_WARNS_BELOW = 0.3
# Two shorter windows differ by chance.
_LEAST_SECONDS_FOR_A_TREND = 10
_LEAST_FREE_PERCENT = 50
# What a driver may not report, in any action and in a pcie action.
_FROM_DRIVER = (
    "temperature",
    "time_slowed",
    "new_corrected_errors",
    "new_retired_pages",
    "new_remapped_rows",
    "new_nvlink_errors",
    "pcie_replays",
    "power_limit",
    "nvlinks_up",
)
_FROM_LINK = ("link_width", "link_generation")
_UNREPORTED = "the driver did not report it"


def judge_readings(measured: Measurements, same_model: Sequence[Measurements]) -> None:
    # A power cap, heat and a narrow link come first, because they explain the slowness that follows from them.
    _judge_power_limit(measured)
    _judge_heat(measured)
    if measured.action.measures(Measures.PCIE_LINK):
        _judge_link(measured, measured.evidence.link or Link())
    for rate in measured.action.rates:
        _judge_speed(measured, rate)
    if not measured.action.pulse_s:
        _judge_against_same_model(measured, same_model)
        _judge_trend(measured)
    if measured.action.measures(Measures.MEMORY_COVERAGE):
        _judge_coverage(measured)
    _judge_power(measured)
    for name in ("matrix_side", "multiprocessors"):
        if count := measured.value(name):
            measured.show(name, count)


def judge_unread(measured: Measurements) -> None:
    """A built-in limit lapses where a card lacks the sensor. One that the site asked for must not lapse unseen."""
    shown = {measurement.name: measurement.value for measurement in measured.measurements}
    for name in _FROM_DRIVER + _FROM_LINK * measured.action.measures(Measures.PCIE_LINK):
        limit = measured.bounds(name)
        if shown.get(name) is not None or not isinstance(limit, SiteLimit):
            continue
        if not limit.is_lifted:
            if name not in shown:
                measured.show(name, None, note=_UNREPORTED)
            step = "Give that limit a `model`, if this one has no such sensor."
            measured.find(Verdict.WARN, f"the recipe's limit on {name} went unchecked: {_UNREPORTED}", step)


def _judge_speed(measured: Measurements, name: str) -> None:
    rate, is_link = measured.value(name), measured.action.measures(Measures.PCIE_LINK)
    if not rate or rate < 0:
        _missing(measured, name, "no rate was measured")
        return
    # A chosen size or a pulse is not the steady load that the models' figures describe.
    if measured.action.pulse_s or (measured.action.size and not isinstance(measured.bounds(name), SiteLimit)):
        measured.show(name, rate, note="speed not judged under pulses or with a chosen size")
    else:
        what, step = _slowness(measured, _SPEEDS.get(name, "the sustained rate is"))
        otherwise = _line_rate_bounds(measured.evidence.link) if is_link else None
        measured.hold(name, rate, what, step, otherwise=otherwise, note=_why_no_limit(measured))


def _judge_against_same_model(measured: Measurements, same_model: Sequence[Measurements]) -> None:
    """The fastest is the yardstick, since most of a node can be slow. A link's rate also depends on its place."""
    comparable, shares = [other for other in same_model if _is_comparable(measured, other)], []
    is_link = measured.action.measures(Measures.PCIE_LINK)
    for name in measured.action.rates:
        rates = [rate for other in comparable if (rate := other.value(name))]
        if rates and (own := measured.value(name)):
            shares.append(100 * own / (median_high(rates) if is_link else max(rates)))
    if shares:
        name = "link_rate_against_like_gpus" if is_link else "rate_against_like_gpus"
        yardstick = "same-model GPUs" if is_link else "the fastest same-model GPU"
        # A link is as good as its slower direction.
        measured.hold(name, min(shares), *_slowness(measured, f"its rate against {yardstick} of the node is"))


def _slowness(measured: Measurements, what: str) -> tuple[str, str]:
    """How a finding of slowness begins, and its next step."""
    if measured.action.measures(Measures.PCIE_LINK):
        return what, _LINK
    if is_power_capped(measured.gpu) and not measured.has_declared_power_cap:
        return f"under {_power_cap(measured)}, {what}", _RAISE_CAP
    return what, _SLOW


def _power_cap(measured: Measurements) -> str:
    default = default_power_limit_w(measured.gpu)
    return f"a power cap of {measured.gpu.power_limit_w:g} W" + (
        f" (the default limit is {default:g} W)" if default else ""
    )


def _judge_power_limit(measured: Measurements) -> None:
    watts, bounds = measured.gpu.power_limit_w, measured.bounds("power_limit")
    if watts and isinstance(bounds, SiteLimit):
        step = "Set it with `nvidia-smi -pl` or `amd-smi set --power-cap`."
        measured.hold("power_limit", watts, "its power cap is", step)
    elif watts and bounds and is_power_capped(measured.gpu):
        verdict, _ = measured.measure(bounds, "power_limit", watts)
        measured.find(verdict, f"it runs under {_power_cap(measured)}", _RAISE_CAP, topic="power_limit")


def _judge_trend(measured: Measurements) -> None:
    action = measured.action
    # A processor shares its cores with whatever else runs, so its trend says nothing about it.
    if (
        action.seconds < _LEAST_SECONDS_FOR_A_TREND
        or action.measures(Measures.PCIE_LINK)
        or measured.gpu.vendor == "cpu"
    ):
        return
    for name in action.rates:
        first, last = measured.value(f"{name}_first"), measured.value(f"{name}_last")
        if first and last is not None:
            measured.hold(
                "last_against_first", 100 * last / first, "its rate at the end against the start is", _COOLING
            )


def _is_comparable(measured: Measurements, other: Measurements) -> bool:
    return (
        not (is_slice(measured.gpu) or other.evidence.wrong)
        and (other.gpu.power_limit_w == measured.gpu.power_limit_w or not measured.has_declared_power_cap)
        and other.value("matrix_side") == measured.value("matrix_side")
    )


def _why_no_limit(measured: Measurements) -> str:
    if is_slice(measured.gpu):
        return "speed not judged on a MIG slice"
    return f"speed not judged: no minimum is known for {measured.gpu.model or 'this model'}"


def _line_rate_bounds(link: Link | None) -> Bounds | None:
    if link is None or link.generation not in _LANE_GB_S or not link.width:
        return None
    hops = [(link.generation, link.width, "")]
    if link.uplink_generation in _LANE_GB_S and link.uplink_width:
        hops.append((link.uplink_generation, link.uplink_width, ", its switch's uplink"))
    generation, width, which = min(hops, key=lambda hop: _LANE_GB_S[hop[0]] * hop[1])
    line_rate = _LANE_GB_S[generation] * width
    source = f"{_LINE_RATE_WARNS_BELOW:.0%} of the line rate of Gen{generation} x{width}{which}"
    return Bounds(warn_below=round(line_rate * _LINE_RATE_WARNS_BELOW, 2), source=source)


def _judge_link(measured: Measurements, link: Link) -> None:
    # Cards of a model that we do not know may be wired with half their lanes, as the T4 and A10G often are.
    width = Bounds(warn_below=link.max_width // 2, source="half of the card's lanes") if link.max_width else None
    generation = Bounds(warn_below=link.max_generation, source="the most that the card and its slot allow")
    for name, value, what, otherwise in (
        ("link_width", link.width, "under load its PCIe link has", width),
        ("link_generation", link.generation, "under load its PCIe generation is", generation),
    ):
        if value is None:
            measured.show(name, None, note=_UNREPORTED)
        else:
            measured.hold(name, value, what, _LINK, otherwise=otherwise)


def _judge_coverage(measured: Measurements) -> None:
    covered, free = measured.value("memory_covered"), measured.value("memory_free")
    if covered is None or free is None:
        _missing(measured, "memory_covered", "the share of memory covered is unknown")
        return
    asked = 100 * (measured.action.share or DEFAULT_MEMORY_SHARE)
    for name, value, least, source, sentence in (
        ("memory_covered", covered, round(asked * 95 / 97, 1), "the recipe", "of free memory could be allocated"),
        ("memory_free", free, _LEAST_FREE_PERCENT, "an idle GPU's memory is free", "of its memory was free to test"),
    ):
        verdict = Verdict.PASS if value >= least else Verdict.ERROR
        limit = Limit(at_least=least, source=source)
        measured.measurements.append(
            Measurement(name=name, value=rounded(value), unit="%", limit=limit, verdict=verdict)
        )
        if verdict is Verdict.ERROR:
            measured.find(verdict, f"only {value:.1f}% {sentence}", "Find what else holds its memory, and test again.")


def _judge_heat(measured: Measurements) -> None:
    temperature, slowed = measured.value("temperature"), measured.value("time_slowed")
    if (throttled := time_throttled(measured.evidence.before, measured.evidence.after)) is not None:
        slowed = max(throttled, slowed or 0)
    if slowed is not None:
        heat = f" (up to {temperature:g} °C)" if temperature else ""
        measured.hold("time_slowed", slowed, f"its time in thermal or hardware slowdown{heat} is", _COOLING)
    if temperature is not None:
        measured.hold("temperature", temperature, "its temperature reached", _COOLING)


def _judge_power(measured: Measurements) -> None:
    watts, limit = measured.value("power"), measured.gpu.power_limit_w
    if not measured.action.measures(Measures.POWER_DRAW):
        if watts is not None:
            measured.show("power", watts)
    elif watts is None or not limit:
        _missing(measured, "power", "its power draw could not be read")
    elif measured.action.pulse_s:
        measured.show("power_swing", measured.value("power_swing"), "W")
    else:
        step = "Check its power cables, clocks and cooling, and test again."
        measured.hold("power", watts, "under full load it draws", step)
        measured.hold("power_against_limit", 100 * watts / limit, f"its draw against its limit of {limit:g} W is", step)


def _missing(measured: Measurements, name: str, why: str) -> None:
    measured.show(name, None, note=why)
    measured.find(Verdict.ERROR, why, RETRY, topic=Topic.NOT_RUN)
