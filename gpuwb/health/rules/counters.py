"""The rules for a GPU's error counters, whichever source read them."""

from gpuwb.health.rules.findings import HealthFinding, State
from gpuwb.model.gpus.xids import REBOOT, REPLACE, RESET, RESET_LATER, recovery_request
from gpuwb.model.results.records import Counters


def counter_findings(source: str, counters: Counters) -> list[HealthFinding]:
    """Totals over a card's life are no evidence: only errors since the driver loaded, and repairs left undone.

    The rules for repairs are those of NVIDIA's guide to GPU memory error management.
    """
    errors = counters.uncorrectable_errors
    request, recovery = recovery_request(counters.recovery_action or 0)
    rules = (
        (counters.lost, "lost", State.UNHEALTHY, counters.lost, RESET if "reset" in counters.lost else REBOOT),
        (counters.remap_failed, "remap-failed", State.UNHEALTHY, "a bad row of memory could not be remapped", REPLACE),
        (errors, "ecc", State.UNHEALTHY, f"uncorrectable ECC errors since the driver loaded: {errors}", RESET),
        (counters.sram_threshold_exceeded, "sram", State.UNHEALTHY, "SRAM errors passed their threshold", REPLACE),
        (counters.recovery_action, "recovery-action", State.UNHEALTHY, request, recovery),
        (counters.repair_pending, "repair-pending", State.WARNING, "a memory repair waits for a reset", RESET_LATER),
    )
    return [
        HealthFinding(source=source, state=state, text=text, next_step=next_step, key=key)
        for holds, key, state, text, next_step in rules
        if holds
    ]


def any_was_read(counters: Counters) -> bool:
    readings = (counters.uncorrectable_errors, counters.remap_failed, counters.repair_pending, counters.pcie_replays)
    return any(reading is not None for reading in readings)
