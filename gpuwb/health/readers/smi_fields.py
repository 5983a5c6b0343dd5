"""nvidia-smi's values for one GPU. Its XML, text, CSV and nvidia_gpu_exporter name them nearly alike."""

import logging
import re
from collections.abc import Iterator

from gpuwb.health.readers.layouts import Fields, first_stated, values_of
from gpuwb.health.rules.counters import any_was_read, counter_findings, slowdown_findings
from gpuwb.health.rules.faults import Fault
from gpuwb.health.rules.findings import HealthFinding, silence
from gpuwb.health.rules.observations import Observation, pci_address
from gpuwb.health.rules.xids import xid_finding
from gpuwb.model.results.records import Counters, Gpu

_log = logging.getLogger(__name__)

SOURCE = "nvidia-smi"

_YES = r"yes|true|[1-9]\d*"
_NO_READING = r"\[?(n/a|not supported|insufficient permissions)\]?|.*deprecated.*"
# What a counter or a flag reads when the driver has answered, if only to say that this card has none.
_ANSWERED = re.compile(rf"\d{{1,18}}|yes|no|true|false|{_NO_READING}")
_UNCORRECTABLE = (
    r"ecc_errors_volatile_((dram|sram)_uncorrectable(_parity|_sec_?ded)?|double_bit_total)"
    r"|ecc_errors_uncorrected_volatile_\w+"
)
_CORRECTED = r"ecc_errors_volatile_((dram|sram)_correctable|single_bit_total)|ecc_errors_corrected_volatile_\w+"
_REMAP_FAILED = r"remapped_(rows|banks)_((remapped_row_)?failure|remapping_failure_occurred)"
_REPAIR_PENDING = (
    r"remapped_(rows|banks)_(remapped_row_)?pending|retired_pages_pending(_retirement|(_page)?_blacklist)?"
)
_RECOVERY = "gpu_recovery_action"
_SLOWDOWN = re.compile(
    r"(?!.*counters).*reasons?_(?:hw_slowdown_)?((?:hw|hw_thermal|hw_power_brake|sw_thermal)_slowdown)"
)
_FLAGS = {
    "(gpu_)?reset_status_reset_required": Fault.NEEDS_RESET,
    "(gpu_)?reset_status_drain_and_reset_recommended": Fault.RESET_ADVISED,
    r"ecc_errors_\w*(sram_threshold_exceeded|sram_thresholdexceeded)": Fault.SRAM_THRESHOLD,
    "ecc_errors_unrepairable_memory": Fault.UNREPAIRABLE,
    "ecc_errors_(channel|tpc)_repair_pending": Fault.REPAIR_PENDING,
}
_TELLING = re.compile("|".join((_UNCORRECTABLE, _REMAP_FAILED, _REPAIR_PENDING, *_FLAGS)))
# A name, the value that is a fault, and which. The numbers are NVML's, as the exporter gives them.
_FABRIC = (
    ("fabric_state", "not started|in progress|1|2", Fault.FABRIC_UNREGISTERED),
    ("fabric_status", rf"(?!(success|0|{_NO_READING})$).+", Fault.FABRIC_FAILED),
    ("fabric_health_summary", "unhealthy", Fault.FABRIC_UNHEALTHY),
    ("fabric_health_summary", "limited.*", Fault.FABRIC_DEGRADED),
    ("fabric_health_route_unhealthy", "true", Fault.FABRIC_UNHEALTHY),
    ("fabric_health_incorrect_configuration", rf"(?!(none|false|{_NO_READING})$).+", Fault.FABRIC_UNHEALTHY),
    ("fabric_health_bandwidth", "degraded", Fault.FABRIC_DEGRADED),
    ("fabric_health_(route_recovery_in_progress|access_timeout_recovery)", "true", Fault.FABRIC_DEGRADED),
)
# NVML's codes by a word of their names, the most particular first.
_RECOVERY_CODES = {"drain and": 4, "bus reset": 6, "reset": 1, "reboot": 2, "p2p": 3, "imex": 5}


def smi_observation(fields: Fields, index: int | None = None, source: str = SOURCE) -> Observation:
    """`index` is for a format that has none among the fields."""
    gpu = _identity(fields, index)
    fields = [(name, " ".join(value.split()).lower()[:80]) for name, value in fields]
    counters = _counters(fields)
    findings = [*counter_findings(source, counters), *_other_findings(source, fields)]
    observation = Observation(gpu, findings=findings, is_conclusive=True)
    if not any_was_read(counters):
        observation.doubt(
            silence(source, "it gives no error counter for this GPU", "Save `nvidia-smi -q`, indented as it is.")
        )
    for name, value in fields:
        if (_TELLING.fullmatch(name) and not _ANSWERED.fullmatch(value)) or (name == _RECOVERY and not value):
            observation.doubt(silence(source, f"its {name} reads {value!r}", "Run nvidia-smi again."))
    return observation


def smi_report(cards: list[Fields], attached: str) -> list[Observation]:
    """With -i a report lists one GPU of several, and a minor number is not an index."""
    count = int(attached) if re.fullmatch(r"\s*[0-9]{1,6}\s*", attached) else 0
    if count > len(cards):
        _log.warning("nvidia-smi's report describes only %s of %s attached GPUs", len(cards), count)
    return [smi_observation(card, index if count == len(cards) else None) for index, card in enumerate(cards)]


def _identity(fields: Fields, index: int | None) -> Gpu:
    listed = next((value for value in values_of(fields, "index") if re.fullmatch("[0-9]{1,4}", value)), None)
    uuid = first_stated(fields, "(gpu_)?uuid")
    return Gpu(
        # nvidia_gpu_exporter takes the prefix off.
        uuid=f"GPU-{uuid}" if uuid and re.match("[0-9a-f]{8}-", uuid) else uuid,
        index=int(listed) if listed else index,
        vendor="nvidia",
        model=first_stated(fields, "product_name|(gpu_)?name"),
        pci=pci_address(first_stated(fields, "pci_(pci_)?bus_id|gpu_bus_id") or ""),
        serial=first_stated(fields, "(gpu_)?serial(_number)?"),
        driver=first_stated(fields, "driver_version"),
    )


def _counters(fields: Fields) -> Counters:
    words = "\n".join(value for name, value in fields if "process" not in name)
    lost = "it has fallen off the bus" if "gpu is lost" in words else ""
    codes = (_recovery_code(value) or 0 for value in values_of(fields, _RECOVERY))
    return Counters(
        uncorrectable_errors=_total(fields, _UNCORRECTABLE),
        corrected_errors=_total(fields, _CORRECTED),
        remap_failed=_answer(values_of(fields, _REMAP_FAILED)),
        repair_pending=_answer(values_of(fields, _REPAIR_PENDING)),
        pcie_replays=_total(fields, "pci_(replay_counter|replays_since_reset)"),
        recovery_action=next(filter(None, codes), None),
        lost=lost or ("it needs a reset" if "gpu requires reset" in words else ""),
    )


def _other_findings(source: str, fields: Fields) -> Iterator[HealthFinding]:
    for pattern, fault in _FLAGS.items():
        if _answer(values_of(fields, pattern)):
            yield fault.finding(source)
    for value in values_of(fields, _RECOVERY):
        if value and _recovery_code(value) is None:
            yield Fault.UNKNOWN_RECOVERY.finding(source, value)
    for xid in values_of(fields, "xid"):
        yield xid_finding(source, int(xid) if re.fullmatch("[0-9]{1,5}", xid) else 0)
    if "invalid" in values_of(fields, "inforom_checksum_validation"):
        yield Fault.INFOROM.finding(source)
    found: dict[Fault, list[str]] = {}
    fabric = [(name, value) for name, value in fields if name.startswith("fabric")]
    for pattern, is_bad, fault in _FABRIC:
        for name, value in fabric:
            if re.fullmatch(pattern, name) and re.fullmatch(is_bad, value):
                found.setdefault(fault, []).append(f"{name.replace('_', ' ')} is {value}")
    # Until registration has ended, its status is no result.
    if Fault.FABRIC_UNREGISTERED in found:
        found.pop(Fault.FABRIC_FAILED, None)
    slowed = (_SLOWDOWN.fullmatch(name) for name, value in fields if value in ("active", "1"))
    if reasons := [reason[1] for reason in slowed if reason]:
        found[Fault.SLOWDOWN] = reasons
    for mask in () if reasons else values_of(fields, "clocks_(event|throttle)_reasons_active"):
        yield from slowdown_findings(source, int(mask, 0) if re.fullmatch("0x[0-9a-f]+|[1-9][0-9]*", mask) else 0)
    yield from (fault.finding(source, ", ".join(details)) for fault, details in found.items())


def _recovery_code(value: str) -> int | None:
    if re.fullmatch("[0-9]{1,3}", value):
        return int(value)
    is_none = value == "none" or re.fullmatch(_NO_READING, value)
    return 0 if is_none else next((code for word, code in _RECOVERY_CODES.items() if word in value), None)


def _total(fields: Fields, pattern: str) -> int | None:
    """DRAM and SRAM make up the whole. Any other count is a total, or an older name for a part of those."""
    wanted = re.compile(pattern)
    counts = [
        (name, int(value)) for name, value in fields if wanted.fullmatch(name) and re.fullmatch("[0-9]{1,18}", value)
    ]
    parts = sum(count for name, count in counts if "dram" in name or "sram" in name)
    return max(parts, *(count for _, count in counts)) if counts else None


def _answer(values: list[str]) -> bool | None:
    return True if any(re.fullmatch(_YES, value) for value in values) else False if {"no", "0"} & {*values} else None
