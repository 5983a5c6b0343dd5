"""One action's measurements on one GPU, and what was found wrong with them."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from gpuwb.model.recipes.actions import Action
from gpuwb.model.recipes.limits import UNITS, Bounds, SiteLimit, bounds_for, has_declared_power_cap
from gpuwb.model.results.records import Cause, Evidence, Gpu, Limit, Measurement
from gpuwb.model.results.verdicts import Verdict

RESET_OR_REBOOT = "Reset the GPU with `nvidia-smi --gpu-reset` or `amd-smi reset --gpureset`, or reboot the node."
RETRY = "This is not a fault of the GPU. Fix the cause and test again."


class Diagnosis(NamedTuple):
    verdict: Verdict
    sentence: str
    next_step: str = ""
    cause: Cause | None = None
    topic: str = ""


class Topic(StrEnum):
    """What a finding is about, where it is not that a measurement broke its limit."""

    MEMORY = "wrong_words"
    HOST_COPIES = "wrong_host_copies"
    PEER_COPIES = "wrong_peer_copies"
    # Followed by the number type.
    PRODUCTS = "wrong_products "
    UNITS = "wrong_units"
    UNCORRECTABLE = "uncorrectable_errors"
    LOST = "lost"
    FAULTED = "faulted"
    HANG = "hang"
    NOT_RUN = "not_run"


class Measurements:
    def __init__(self, action: Action, gpu: Gpu, evidence: Evidence, site_limits: Sequence[SiteLimit]) -> None:
        self.action, self.gpu, self.evidence = action, gpu, evidence
        self._site_limits = site_limits
        self.has_declared_power_cap = has_declared_power_cap(gpu, site_limits)
        self.measurements: list[Measurement] = []
        self.findings: list[Diagnosis] = []

    def value(self, name: str) -> float | None:
        value = self.evidence.values.get(name)
        return value if value is not None and math.isfinite(value) else None

    def bounds(self, name: str) -> Bounds | None:
        return bounds_for(name, self.gpu, self._site_limits)

    def find(
        self, verdict: Verdict, sentence: str, next_step: str = "", cause: Cause | None = None, topic: str = ""
    ) -> None:
        if verdict is Verdict.FAIL:
            cause = cause or Cause.OTHER
        self.findings.append(Diagnosis(verdict, sentence, next_step, cause if verdict is Verdict.FAIL else None, topic))

    def show(self, name: str, value: float | None, unit: str = "", note: str = "") -> None:
        self.measurements.append(Measurement(name=name, value=rounded(value), unit=UNITS.get(name, unit), note=note))

    def count(self, name: str, value: int, verdict: Verdict, source: str) -> None:
        """Shows a count that must be 0, and has this verdict otherwise."""
        limit = Limit(at_most=0, source=source)
        self.measurements.append(
            Measurement(name=name, value=value, limit=limit, verdict=verdict if value else Verdict.PASS)
        )

    def hold(
        self, name: str, value: float, what: str, next_step: str, *, otherwise: Bounds | None = None, note: str = ""
    ) -> None:
        """Holds a measurement to its limit, or to `otherwise` where neither the site nor the model has one."""
        self.hold_to(self.bounds(name) or otherwise, name, value, what, next_step, note)

    def hold_to(self, bounds: Bounds | None, name: str, value: float, what: str, next_step: str, note: str) -> None:
        if bounds is None:
            self.show(name, value, note=note)
            return
        verdict, broken = self.measure(bounds, name, value)
        if broken is not None:
            side, unit = "below" if value < broken else "above", UNITS[name]
            sentence = f"{what} {amount(value, unit)}, {side} the limit of {amount(broken, unit)}"
            self.find(verdict, sentence, next_step, topic=name)

    def measure(self, bounds: Bounds, name: str, value: float) -> tuple[Verdict, float | None]:
        """Shows a measurement beside its limit. Gives its verdict and the bound that it broke, and finds nothing."""
        verdict, broken = breach(value, bounds)
        lower = bounds.fail_below if bounds.warn_below is None else bounds.warn_below
        upper = bounds.fail_above if bounds.warn_above is None else bounds.warn_above
        if broken is not None:
            lower, upper = (broken, upper) if value < broken else (lower, broken)
        limit = Limit(at_least=lower, at_most=upper, source=bounds.source)
        self.measurements.append(
            Measurement(name=name, value=rounded(value), unit=UNITS[name], limit=limit, verdict=verdict)
        )
        return verdict, broken


def breach(value: float, bounds: Bounds) -> tuple[Verdict, float | None]:
    """The verdict of a value, and the bound that it broke."""
    for verdict, lower, upper in (
        (Verdict.FAIL, bounds.fail_below, bounds.fail_above),
        (Verdict.WARN, bounds.warn_below, bounds.warn_above),
    ):
        if lower is not None and value < lower:
            return verdict, lower
        if upper is not None and value > upper:
            return verdict, upper
    return Verdict.PASS, None


def rounded(value: float | None) -> float | None:
    """Four significant digits. A count stays whole, however large."""
    if value is None or isinstance(value, int):
        return value
    return int(value) if value.is_integer() else float(f"{value:.4g}")


def amount(value: float, unit: str) -> str:
    return f"{rounded(value)}{'' if unit in ('', '%', '/min') else ' '}{unit}"


def name_of(index: int | None, uuid: str | None) -> str:
    return f"GPU {index}" if index is not None else uuid or "an unnamed GPU"
