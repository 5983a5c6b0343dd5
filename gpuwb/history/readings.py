"""A reading: the little of one GPU's result that analyses need, kept beside the record so that they unpack none."""

import functools
from collections.abc import Sequence
from datetime import datetime
from statistics import median

import msgspec
from msgspec import Struct

from gpuwb.model.judging.votes import outvoted_digests, past_digests
from gpuwb.model.names import digest
from gpuwb.model.nodes.failures import finding_of, recipe_name
from gpuwb.model.recipes.limits import is_power_capped
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.records import ActionResult, Counters, Gpu, GpuResult, Link, Measurement, Record
from gpuwb.model.results.rows import Row
from gpuwb.model.results.verdicts import Verdict

_LINK_RATES = ("host_to_device_rate", "device_to_host_rate", "peer_rate")


class Rate(Struct, frozen=True, array_like=True, gc=False):
    """One speed, as the median of a run's iterations, with what may explain it."""

    value: float
    unit: str
    floor: float | None = None
    is_link: bool = False
    last_against_first: float | None = None
    temperature_c: float | None = None
    time_slowed: float | None = None
    clock_mhz: float | None = None
    power_w: float | None = None


class Reading(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    run: str
    time: datetime
    node: str
    gpu: Gpu
    device: Backend
    recipe: str
    # Differs between two recipes of one name whose actions differ.
    workload: str
    verdict: Verdict
    reason: str = ""
    next_step: str = ""
    # Whether it is a failure that no later pass clears.
    lasting: bool = False
    # Whether its recipe declared the power cap that it ran under.
    declared_cap: bool = False
    rates: dict[str, Rate] = {}
    link: Link | None = None
    counters: Counters | None = None
    digests: dict[str, str] = {}
    outvoted: dict[str, str] = {}
    versions: dict[str, str] = {}
    # The record's, on its first GPU.
    warnings: tuple[str, ...] = ()

    @property
    def is_judged(self) -> bool:
        """Whether the run said anything about the GPU itself."""
        return self.verdict.is_success or self.verdict.is_failure

    def identity(self) -> Row:
        return {
            "node": self.node,
            "gpu": self.gpu.index,
            "uuid": self.gpu.uuid,
            "model": self.gpu.model,
            "simulated": self.device is Backend.SIM,
        }


def readings_of(record: Record) -> list[Reading]:
    """One for each of the record's GPUs, in their order."""
    actions = record.recipe.get("actions", ())
    workload = digest(msgspec.json.encode(actions, order="sorted").decode())
    # Under pulses, a rate depends on how they fall.
    pulsed = {action.get("name") for action in actions if action.get("pulse_s")}
    readings: list[Reading] = []
    for result in record.gpus:
        evidence = [action.evidence for action in reversed(result.actions) if action.evidence]
        readings.append(
            Reading(
                run=record.run,
                time=record.finished,
                node=record.node,
                gpu=result.gpu,
                device=record.device,
                recipe=recipe_name(record),
                workload=workload,
                verdict=result.verdict,
                reason=result.reason,
                next_step=result.next_step,
                lasting=result.verdict.is_failure and finding_of(record, result).lasting,
                declared_cap=_has_declared_cap(result),
                rates=_rates(result, pulsed),
                link=next((item.link for item in evidence if item.link), None),
                counters=next((item.after for item in evidence if item.after), None),
                digests=past_digests(result),
                outvoted=outvoted_digests(result, record),
                versions=record.versions,
                warnings=() if readings else record.warnings,
            )
        )
    return readings


@functools.lru_cache(1024)
def rate_name(action: str, measurement: str) -> str | None:
    """What tables and figures call a measurement that is a rate. Only copies over PCIe have two to an action."""
    if not measurement.endswith("_rate"):
        return None
    return f"{action} {measurement.removesuffix('_rate').replace('_', ' ')}" if "_to_" in measurement else action


def _has_declared_cap(result: GpuResult) -> bool:
    shown = (item for action in result.actions for item in action.measurements if item.name == "power_limit")
    is_declared = any(
        item.verdict is Verdict.PASS and item.limit and (item.limit.at_least or not item.limit.at_most)
        for item in shown
    )
    return is_declared and is_power_capped(result.gpu)


def _rates(result: GpuResult, pulsed: set[str]) -> dict[str, Rate]:
    found: dict[str, list[Rate]] = {}
    for action in result.actions:
        for item in () if action.action in pulsed else action.measurements:
            if item.value and (name := rate_name(action.action, item.name)):
                found.setdefault(name, []).append(_rate(action, item, item.value))
    return {name: _middle(rates) for name, rates in found.items()}


def _rate(action: ActionResult, item: Measurement, value: float) -> Rate:
    values = {other.name: other.value for other in action.measurements}
    clocks = [sample.clock_mhz for sample in action.telemetry if sample.clock_mhz]
    return Rate(
        value,
        item.unit,
        item.limit.at_least if item.limit else None,
        item.name in _LINK_RATES,
        values.get("last_against_first"),
        values.get("temperature"),
        values.get("time_slowed"),
        median(clocks) if clocks else None,
        values.get("power"),
    )


def _middle(rates: Sequence[Rate]) -> Rate:
    return sorted(rates, key=lambda rate: rate.value)[(len(rates) - 1) // 2]
