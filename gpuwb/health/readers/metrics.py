"""What the series of dcgm-exporter, nvidia_gpu_exporter and AMD's exporter say of each GPU."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain

from gpuwb.health.readers.exposition import Series, parse_page
from gpuwb.health.readers.layouts import Fields
from gpuwb.health.readers.smi_fields import smi_observation
from gpuwb.health.rules.counters import counter_findings, slowdown_findings
from gpuwb.health.rules.dcgm import DcgmError, watch_findings
from gpuwb.health.rules.faults import Fault
from gpuwb.health.rules.findings import HealthFinding, State, silence
from gpuwb.health.rules.observations import Observation, filled, pci_address, stated
from gpuwb.health.rules.xids import xid_finding
from gpuwb.model.gpus.xids import READ_LINE
from gpuwb.model.results.records import Counters, Gpu

DCGM, AMD = "dcgm-exporter", "AMD exporter"
# The series that the rules below use, under each name that dcgm-exporter has had: DCGM renamed most fields in 2026.
_DCGM_SERIES = {
    "xid": ("DCGM_FI_DEV_XID_ERRORS", "DCGM_FI_DEV_XID_ERROR", "dcgm_xid_errors"),
    "xid count": ("DCGM_EXP_XID_ERRORS_COUNT", "DCGM_EXP_XID_ERRORS_TOTAL"),
    "health watch": ("DCGM_EXP_GPU_HEALTH_STATUS",),
    "ecc": ("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL",),
    "corrected": ("DCGM_FI_DEV_ECC_SBE_VOL_TOTAL",),
    "recovery action": ("DCGM_FI_DEV_GET_GPU_RECOVERY_ACTION", "DCGM_FI_DEV_GPU_RECOVERY_ACTION"),
    "clock events": ("DCGM_FI_DEV_CLOCK_THROTTLE_REASONS", "DCGM_FI_DEV_CLOCKS_EVENT_REASONS"),
    "fabric": ("DCGM_FI_DEV_FABRIC_MANAGER_STATUS",),
    "remap failed": ("DCGM_FI_DEV_ROW_REMAP_FAILURE", "DCGM_FI_DEV_ROW_REMAP_FAILED"),
    "repair pending": (
        "DCGM_FI_DEV_ROW_REMAP_PENDING",
        "DCGM_FI_DEV_RETIRED_PENDING",
        "DCGM_FI_DEV_PAGE_RETIRED_PENDING",
        "dcgm_retired_pages_pending",
    ),
    "replays": ("DCGM_FI_DEV_PCIE_REPLAY_COUNTER", "DCGM_FI_DEV_PCIE_REPLAY_TOTAL"),
    "memory": ("DCGM_FI_DEV_FB_USED", "DCGM_FI_DEV_FB_USED_BYTES"),
    # So that Prometheus lists a GPU that has no other.
    "temperature": ("DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_GPU_TEMP_CELSIUS"),
}
_MEANINGS = {name.lower(): meaning for meaning, names in _DCGM_SERIES.items() for name in names}
# A site chooses the prefix of AMD's series.
SERIES_PATTERN = "|".join([*chain.from_iterable(_DCGM_SERIES.values()), ".*gpu_(health|ecc_(un)?correct_total)"])
# DCGM's blank, not found, unsupported and no permission begin here: as 32-bit values, as floats and as 64-bit values.
_SENTINELS = (0x7FFFFFF0, 1 << 47)
_TOO_LARGE = 1 << 62
# dcgmFabricManagerStatus_t. DCGM also says "not started" of some GPUs that need no fabric manager.
_FABRIC = {2: Fault.FABRIC_UNREGISTERED, 4: Fault.FABRIC_FAILED}
_SMI_PREFIX, _SMI_EXPORTER = "nvidia_smi_", "nvidia_gpu_exporter"
_DCGM_FAILS = 20
_USED = re.compile(SERIES_PATTERN, re.IGNORECASE)
_EXPORTER_POD = re.compile(r"(dcgm|metrics)-exporter|^[0-9a-f]{12}$")
_PART_NUMBER = re.compile(r"\d{3}-\w+(-\w+)*|0x\w+")

# By whatever tells one card from another: its observation, and its readings.
_Cards = dict[tuple[object, ...], tuple[Observation, list[Series]]]


def gpus_on_page(page: str) -> list[Gpu]:
    """Who the page's GPUs are, by host index."""
    gpus = (observation.gpu for observation in read_series(parse_page(page)))
    return sorted((gpu for gpu in gpus if gpu.index is not None), key=lambda gpu: gpu.index or 0)


def read_series(series: Iterable[Series]) -> list[Observation]:
    """An observation for each card. MIG series carry their card's UUID, and so join it."""
    cards: _Cards = {}
    by_labels: dict[tuple[object, ...], list[Series]] = {}
    of_smi: dict[str, Fields] = defaultdict(list)
    for one in series:
        if one.name.startswith(_SMI_PREFIX):
            of_smi[one.labels.get("uuid", "")] += _smi_fields(one)
            continue
        if (vendor := _vendor(one)) is None:
            continue
        if (labels := (vendor, *one.labels.items())) not in by_labels:
            by_labels[labels] = _enrol(_identity(vendor, one.labels), one.labels, cards)
        if is_used(one.name) and _is_reading(one.value):
            by_labels[labels].append(one)
    for observation, readings in cards.values():
        judge = _judge_amd if observation.gpu.vendor == "amd" else _judge_nvidia
        judge(observation, readings)
    observations = [card for card, _ in cards.values()]
    observations += [smi_observation(fields, source=_SMI_EXPORTER) for fields in of_smi.values()]
    return [card for card in observations if _is_named(card.gpu) or card.state.is_fault]


def is_used(name: str) -> bool:
    """Whether the rules read the series of this name."""
    return _USED.fullmatch(name) is not None


def _is_reading(value: float) -> bool:
    """A count of billions is real. Only the sixteen values from each sentinel on are not."""
    return 0 <= value < _TOO_LARGE and not any(least <= value < least + 16 for least in _SENTINELS)


def _smi_fields(series: Series) -> Fields:
    """Each series is one field of `nvidia-smi --query-gpu`, but for one whose labels name the GPU."""
    name = series.name.removeprefix(_SMI_PREFIX)
    if name == "gpu_info":
        return list(series.labels.items())
    if name.endswith("xid_errors_total") and series.value > 0:
        return [("uuid", series.labels.get("uuid", "")), ("xid", series.labels.get("xid", ""))]
    value = f"{series.value:.0f}" if 0 <= series.value < _TOO_LARGE else "n/a"
    return [("uuid", series.labels.get("uuid", "")), (name, value)]


def _vendor(series: Series) -> str | None:
    """None for a series about something else. Those of an NVLink name its GPU, but spell the labels differently."""
    if series.name.startswith("dcgm_"):
        return None if "nvlink" in series.labels else "nvidia"
    return "amd" if "gpu_" in series.name else None


def _enrol(gpu: Gpu, labels: Mapping[str, str], cards: _Cards) -> list[Series]:
    """Note the card that a series is about, and return the list of its readings."""
    host = labels.get("hostname") or None
    name = (gpu.uuid,) if gpu.uuid and gpu.vendor == "nvidia" else (host, gpu.vendor, gpu.index, gpu.uuid, gpu.serial)
    # Without its node's name, an exporter gives that of its pod or container.
    node = None if _EXPORTER_POD.search(host or "") else host
    observation, readings = cards.setdefault(name, (Observation(gpu, node), []))
    observation.gpu = filled(observation.gpu, gpu)
    observation.workload += _holders(labels)
    return readings


def _identity(vendor: str, labels: Mapping[str, str]) -> Gpu:
    def first(*names: str) -> str | None:
        return next(filter(None, (stated(labels.get(name)) for name in names)), None)

    index = labels.get("gpu" if vendor == "nvidia" else "gpu_id", "")
    # AMD's card_model is a part number, and the name is in card_series, which is optional.
    model = first("modelname", "card_series", "card_model")
    return Gpu(
        index=int(index) if index.isdecimal() and len(index) < 5 else None,
        vendor=vendor,
        uuid=first("uuid" if vendor == "nvidia" else "gpu_uuid"),
        model=None if _PART_NUMBER.fullmatch(model or "") else model,
        pci=pci_address(labels.get("pci_bus_id", "")),
        serial=first("serial_number", "dcgm_fi_dev_serial"),
        driver=first("dcgm_fi_driver_version", "dcgm_fi_system_driver_version", "driver_version"),
    )


def _is_named(gpu: Gpu) -> bool:
    return gpu.index is not None or bool(gpu.uuid or gpu.serial)


def _holders(labels: Mapping[str, str]) -> list[str]:
    """Prometheus moves the tenant to exported_pod, and may put the exporter itself in pod."""
    for pod, namespace in (("exported_pod", "exported_namespace"), ("pod_name", "pod_namespace"), ("pod", "namespace")):
        if labels.get(pod) and not (pod == "pod" and "job" in labels and _EXPORTER_POD.search(labels[pod])):
            return [f"{labels.get(namespace) or labels.get('namespace', '')}/{labels[pod]}"]
    return []


def _judge_nvidia(observation: Observation, readings: list[Series]) -> None:
    # MIG instances repeat their card's values, so these are never summed.
    highest: dict[str, int] = {}
    for name, labels, value in readings:
        meaning = _MEANINGS.get(name, "")
        highest[meaning] = max(highest.get(meaning, 0), int(value))
        if value and meaning == "xid":
            observation.findings.append(xid_finding(DCGM, int(value)))
        elif value and meaning == "xid count":
            observation.findings.append(_counted_xid(labels))
        elif value and meaning == "health watch":
            watch, error = labels.get("health_watch", "health"), DcgmError(labels.get("health_error_code", ""))
            fails = value >= _DCGM_FAILS
            observation.findings += watch_findings(DCGM, watch, error, observation.gpu.model, fails=fails)
        elif meaning == "fabric" and value in _FABRIC:
            observation.findings.append(_FABRIC[int(value)].finding(DCGM))
    counters = Counters(
        uncorrectable_errors=highest.get("ecc"),
        corrected_errors=highest.get("corrected"),
        recovery_action=highest.get("recovery action"),
        remap_failed=bool(highest.get("remap failed")),
        repair_pending=bool(highest.get("repair pending")),
    )
    observation.findings += counter_findings(DCGM, counters) + slowdown_findings(DCGM, highest.get("clock events", 0))
    # Recent DCGM has no XID series while there is no XID. The default list has it between these two.
    has_default_list = {"replays", "memory"} <= highest.keys()
    telling = {"xid", "xid count", "ecc", "remap failed", "health watch"}
    observation.is_conclusive = has_default_list or bool(telling & highest.keys())
    if not observation.is_conclusive:
        step = "Add DCGM_FI_DEV_XID_ERRORS and DCGM_FI_DEV_ROW_REMAP_FAILURE to the exporter's counters."
        observation.findings.append(silence(DCGM, "it has no XID, ECC or health metric", step))


def _counted_xid(labels: Mapping[str, str]) -> HealthFinding:
    if re.fullmatch(r"[1-9]\d{0,4}", labels.get("xid", "")):
        return xid_finding(DCGM, int(labels["xid"]))
    text = "it counts XIDs, and does not say which"
    return HealthFinding(source=DCGM, state=State.WARNING, text=text, next_step=READ_LINE, key="xid")


def _judge_amd(observation: Observation, readings: list[Series]) -> None:
    def highest(ending: str) -> int:
        return max((int(series.value) for series in readings if series.name.endswith(ending)), default=0)

    verdicts = {series.value for series in readings if series.name.endswith("gpu_health")}
    errors, observation.is_conclusive = highest("_uncorrect_total"), verdicts == {1}
    if 0 in verdicts:
        observation.findings.append(Fault.AMD_UNHEALTHY.finding(AMD))
    elif not observation.is_conclusive:
        observation.findings.append(silence(AMD, "it gives no gpu_health", "Turn on the exporter's health service."))
    # The exporter weighs these against the site's own threshold.
    if errors and observation.is_conclusive:
        observation.findings.append(Fault.AMD_TOLERATED.finding(AMD, errors))
        errors = 0
    counters = Counters(uncorrectable_errors=errors, corrected_errors=highest("_correct_total"))
    observation.findings += counter_findings(AMD, counters, "amd")
