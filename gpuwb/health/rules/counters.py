"""The rules for a GPU's error counters, whichever source read them."""

from gpuwb.health.rules.faults import Fault
from gpuwb.health.rules.findings import HealthFinding, State
from gpuwb.model.gpus.xids import recovery_request
from gpuwb.model.results.records import Counters

# A sound card has a handful since the driver loaded, and the failing ones in public reports have billions.
CORRECTED_STORM = 1_000_000
# NVML's codes for draining peer-to-peer traffic and recovering an IMEX domain. The GPU itself goes on working.
_MILD_RECOVERIES = (3, 5)
# Hardware slowdown, software and hardware thermal slowdown, and the power brake.
_SLOWDOWNS = 0x08 | 0x20 | 0x40 | 0x80


def counter_findings(source: str, counters: Counters, vendor: str | None = "nvidia") -> list[HealthFinding]:
    """Totals over a card's life are no evidence: only errors since the driver loaded, and repairs left undone.

    The rules for repairs are those of NVIDIA's guide to GPU memory error management.
    """
    errors, corrected = counters.uncorrectable_errors, counters.corrected_errors or 0
    is_reset = "reset" in counters.lost
    rules = (
        (counters.lost, Fault.NEEDS_RESET if is_reset else Fault.LOST, ""),
        (counters.remap_failed, Fault.REMAP_FAILED, ""),
        (errors, Fault.AMD_UNCORRECTABLE if vendor == "amd" else Fault.UNCORRECTABLE, errors),
        (counters.sram_threshold_exceeded, Fault.SRAM_THRESHOLD, ""),
        (counters.repair_pending, Fault.REPAIR_PENDING, ""),
        (corrected >= CORRECTED_STORM, Fault.CORRECTED_STORM, f"{corrected:,} since the driver loaded"),
    )
    findings = [fault.finding(source, detail) for holds, fault, detail in rules if holds]
    return findings + ([recovery_finding(source, counters.recovery_action)] if counters.recovery_action else [])


def slowdown_findings(source: str, reasons: int) -> list[HealthFinding]:
    """`reasons` is NVML's mask of clock event reasons."""
    return [Fault.SLOWDOWN.finding(source, f"clock event reasons {reasons:#x}")] if reasons & _SLOWDOWNS else []


def recovery_finding(source: str, action: int) -> HealthFinding:
    text, next_step = recovery_request(action)
    state = State.WARNING if action in _MILD_RECOVERIES else State.UNHEALTHY
    return HealthFinding(source=source, state=state, text=text, next_step=next_step, key="recovery-action")


def any_was_read(counters: Counters) -> bool:
    readings = (counters.uncorrectable_errors, counters.remap_failed, counters.repair_pending, counters.pcie_replays)
    return any(reading is not None for reading in readings)
