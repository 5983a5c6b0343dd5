"""NVIDIA GPUs through NVML. Each query stands alone: one that fails leaves its field unknown, and the rest are read."""

import contextlib
import ctypes
import re
from collections.abc import Callable
from itertools import product
from typing import Any

import pynvml
from msgspec.structs import replace

from gpuwb.devices.sensors import DiscoveredGpu, use_of
from gpuwb.devices.sysfs import with_uplink
from gpuwb.files.places import pod_path
from gpuwb.model.results.records import Counters, Gpu, Link, Sample

_LOST = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "it has fallen off the bus",
    pynvml.NVML_ERROR_RESET_REQUIRED: "the driver says that it needs a reset",
}
_START_FAILURES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the NVIDIA driver and its library differ in version",
}
_SLOWDOWNS = {
    0x4: "power_cap",
    0x8: "hardware_slowdown",
    0x20: "thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}
# Replays and recoveries, as (field, link): the first set that the card answers is used. Blackwell has only the second,
# and an old driver only the third. CRC errors are left out, because a healthy link corrects some.
_LINKS = range(pynvml.NVML_NVLINK_MAX_LINKS)
_NVLINK_FIELDS = (
    list(product((pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY, pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY), _LINKS)),
    [(pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS, link) for link in _LINKS],
    [
        (pynvml.NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL, 0),
        (pynvml.NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL, 0),
    ],
)
# Older bindings have no names for these fields.
_LINK_STATE_FIELD, _RECOVERY_ACTION_FIELD = 165, 230
# Active, and asleep to save power.
_LINK_UP_STATES = (1, 2)
# What an idle device shows as used. A driver before 510 counts its own reserve as well.
_IDLE_BYTES, _IDLE_SLICE_BYTES, _IDLE_WITH_RESERVE_BYTES = 64 << 20, 256 << 20, 1 << 30
_MOST_EVENTS = 64


class NvmlUnavailableError(Exception):
    pass


class _Reader:
    """Queries of one device, and what their failures said."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.unread: dict[str, str] = {}
        self.lost = ""

    def read(self, name: str, query: Callable[..., Any], *arguments: Any) -> Any:
        try:
            value = query(self.handle, *arguments)
        except (pynvml.NVMLError, UnicodeDecodeError) as error:
            self.unread[name] = str(error)
            self.lost = self.lost or _LOST.get(getattr(error, "value", None), "")
            return None
        self.unread.pop(name, None)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def read_either(self, name: str, new: Callable[..., Any], old: Callable[..., Any], *arguments: Any) -> Any:
        value = self.read(name, new, *arguments)
        return self.read(name, old, *arguments) if value is None else value


def find_gpus() -> list[DiscoveredGpu]:
    _start()
    try:
        count, driver = pynvml.nvmlDeviceGetCount(), pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        raise NvmlUnavailableError(f"the NVIDIA driver cannot list its GPUs: {error}") from error
    discovered = [seen for index in range(count) for seen in _sight(Gpu(index=index, vendor="nvidia", driver=driver))]
    return _with_names_from_proc(discovered)


class NvmlSensors:
    def __init__(self, gpu: Gpu) -> None:
        _start()
        self._handle, self._pci = _card_of(gpu), gpu.pci
        # A card's XIDs may be those of another slice's tenant.
        self._events = None if _is_slice(gpu) else _Reader(self._handle).read("xids", _listen_for_xids)

    def sample(self, elapsed_s: float) -> Sample:
        reader = _Reader(self._handle)
        celsius = reader.read_either(
            "temperature", _newer("nvmlDeviceGetTemperatureV"), pynvml.nvmlDeviceGetTemperature, 0
        )
        milliwatts = reader.read("power", pynvml.nvmlDeviceGetPowerUsage)
        reasons = reader.read_either(
            "slowdown",
            pynvml.nvmlDeviceGetCurrentClocksEventReasons,
            pynvml.nvmlDeviceGetCurrentClocksThrottleReasons,
        )
        return Sample(
            elapsed_s,
            # A sensor that is not there can read 0.
            celsius or None,
            milliwatts / 1000 if milliwatts else None,
            reader.read("clock", pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            None if reasons is None else tuple(name for bit, name in _SLOWDOWNS.items() if reasons & bit),
        )

    def counters(self) -> Counters:
        counters = _counters(_Reader(self._handle))
        if self._events is None:
            return replace(counters, unread=counters.unread | {"xids": "the driver sends no events for this device"})
        return replace(counters, xids=self._new_xids())

    def link(self) -> Link:
        reader = _Reader(self._handle)
        link = Link(
            generation=reader.read("link", pynvml.nvmlDeviceGetCurrPcieLinkGeneration),
            width=reader.read("link", pynvml.nvmlDeviceGetCurrPcieLinkWidth),
            max_generation=reader.read("link", pynvml.nvmlDeviceGetMaxPcieLinkGeneration),
            max_width=reader.read("link", pynvml.nvmlDeviceGetMaxPcieLinkWidth),
        )
        return with_uplink(link, pod_path(f"/sys/bus/pci/devices/{self._pci}"))

    def _new_xids(self) -> tuple[int, ...]:
        xids = []
        for _ in range(_MOST_EVENTS):
            try:
                xids.append(int(pynvml.nvmlEventSetWait_v2(self._events, 0).eventData))
            except pynvml.NVMLError:
                break
        return tuple(dict.fromkeys(xids))


def _start() -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        cause = _START_FAILURES.get(error.value, f"the NVIDIA driver cannot be used ({error})")
        raise NvmlUnavailableError(cause) from error


def _is_slice(gpu: Gpu) -> bool:
    return (gpu.uuid or "").startswith("MIG-")


def _card_of(gpu: Gpu) -> Any:
    """By its address where that works, because a search by UUID fails when any other GPU is lost."""
    with contextlib.suppress(pynvml.NVMLError):
        return pynvml.nvmlDeviceGetHandleByPciBusId(gpu.pci or "")
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        return pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if _is_slice(gpu) else handle
    except pynvml.NVMLError as error:
        raise NvmlUnavailableError(f"NVML cannot open the GPU: {error}") from error


def _sight(gpu: Gpu) -> list[DiscoveredGpu]:
    """The card at an index, or its MIG slices."""
    try:
        card = _Reader(pynvml.nvmlDeviceGetHandleByIndex(gpu.index))
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
            return []
        # An unknown error is also what a container gets that has lost its access, so it proves no fault.
        lost = _LOST.get(error.value, "")
        return [DiscoveredGpu(gpu=gpu, counters=Counters(lost=lost), unreachable=f"NVML cannot open it: {error}")]
    pci = card.read("pci", pynvml.nvmlDeviceGetPciInfo)
    limit, default = (
        milliwatts / 1000 if (milliwatts := card.read("power_limit", query)) else None
        for query in (pynvml.nvmlDeviceGetEnforcedPowerLimit, pynvml.nvmlDeviceGetPowerManagementDefaultLimit)
    )
    gpu = replace(
        gpu,
        pci=pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0",
        serial=card.read("serial", pynvml.nvmlDeviceGetSerial),
        vbios=card.read("vbios", pynvml.nvmlDeviceGetVbiosVersion),
    )
    mig_mode = card.read("mig", pynvml.nvmlDeviceGetMigMode)
    counters = _counters(card)
    whole = _describe(card, replace(gpu, power_limit_w=limit, default_power_limit_w=default), counters, _IDLE_BYTES)
    if not (mig_mode and mig_mode[0]):
        return [whole]
    places = range(card.read("mig", pynvml.nvmlDeviceGetMaxMigDeviceCount) or 0)
    handles = [card.read("mig", pynvml.nvmlDeviceGetMigDeviceHandleByIndex, place) for place in places]
    slices = [_describe(_Reader(handle), gpu, counters, _IDLE_SLICE_BYTES) for handle in handles if handle]
    return slices or [replace(whole, in_use="", unreachable="MIG is on, and none of its slices is visible")]


def _describe(device: _Reader, gpu: Gpu, counters: Counters, idle_bytes: int) -> DiscoveredGpu:
    memory = device.read("memory", pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2)
    if memory is None:
        memory, idle_bytes = device.read("memory", pynvml.nvmlDeviceGetMemoryInfo), _IDLE_WITH_RESERVE_BYTES
    in_use = use_of(memory and memory.used, idle_bytes)
    # A GPU that shares the host's memory gives no figure for it.
    if memory is None and device.read("processes", pynvml.nvmlDeviceGetComputeRunningProcesses):
        in_use = "a process is running on it"
    uuid, model = device.read("uuid", pynvml.nvmlDeviceGetUUID), device.read("model", pynvml.nvmlDeviceGetName)
    return DiscoveredGpu(
        gpu=replace(gpu, uuid=uuid, model=model, memory_bytes=memory and memory.total),
        in_use=in_use,
        counters=replace(counters, lost=counters.lost or device.lost),
        unreachable="" if uuid else f"NVML cannot read its UUID: {device.unread.get('uuid')}",
    )


def _counters(reader: _Reader) -> Counters:
    ecc, volatile = pynvml.nvmlDeviceGetTotalEccErrors, pynvml.NVML_VOLATILE_ECC
    rows = reader.read("remapped_rows", pynvml.nvmlDeviceGetRemappedRows)
    pending = rows[2] if rows else reader.read("repair_pending", pynvml.nvmlDeviceGetRetiredPagesPendingStatus)
    links = reader.read("nvlinks_up", _nvlink_states)
    return Counters(
        corrected_errors=reader.read("corrected_errors", ecc, pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, volatile),
        uncorrectable_errors=reader.read(
            "uncorrectable_errors", ecc, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, volatile
        ),
        retired_pages=reader.read("retired_pages", _retired_pages),
        remapped_rows=rows[0] + rows[1] if rows else None,
        repair_pending=None if pending is None else bool(pending),
        remap_failed=bool(rows[3]) if rows else None,
        pcie_replays=reader.read("pcie_replays", pynvml.nvmlDeviceGetPcieReplayCounter),
        nvlink_errors=reader.read("nvlink_errors", _nvlink_errors),
        nvlinks_up=sum(links.values()) if links else None,
        nvlinks_down=tuple(link for link, is_up in (links or {}).items() if not is_up),
        recovery_action=reader.read("recovery_action", _recovery_action),
        sram_threshold_exceeded=bool(reader.read("sram_threshold_exceeded", _sram_threshold_exceeded)),
        ecc_off=bool(reader.read("ecc_off", _is_ecc_off)),
        lost=reader.lost,
        unread=reader.unread,
    )


def _retired_pages(handle: Any) -> int:
    causes = range(pynvml.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
    return sum(len(pynvml.nvmlDeviceGetRetiredPages(handle, cause)) for cause in causes)


def _nvlink_errors(handle: Any) -> int:
    for wanted in _NVLINK_FIELDS:
        if counts := _field_values(handle, wanted):
            return sum(counts.values())
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def _nvlink_states(handle: Any) -> dict[int, bool]:
    """Whether each link that the card has is up. Only the field tells a sleeping link from a dead one."""
    if states := _field_values(handle, [(_LINK_STATE_FIELD, link) for link in _LINKS]):
        return {link: state in _LINK_UP_STATES for (_, link), state in states.items()}
    links = {}
    for link in _LINKS:
        with contextlib.suppress(pynvml.NVMLError):
            links[link] = bool(pynvml.nvmlDeviceGetNvLinkState(handle, link))
    return links


def _recovery_action(handle: Any) -> int | None:
    return next(iter(_field_values(handle, [(_RECOVERY_ACTION_FIELD, 0)]).values()), None)


def _field_values(handle: Any, wanted: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """Those that were answered. A field that failed raises nothing, and reads as 0."""
    narrow = pynvml.NVML_VALUE_TYPE_UNSIGNED_INT
    return {
        key: field.value.uiVal if field.valueType == narrow else field.value.ullVal
        for key, field in zip(wanted, pynvml.nvmlDeviceGetFieldValues(handle, wanted), strict=True)
        if not field.nvmlReturn
    }


def _sram_threshold_exceeded(handle: Any) -> bool:
    status = _newer("c_nvmlEccSramErrorStatus_v1_t")()
    pynvml.nvmlDeviceGetSramEccErrorStatus(handle, ctypes.byref(status))
    return bool(status.bThresholdExceeded)


def _is_ecc_off(handle: Any) -> bool:
    return not pynvml.nvmlDeviceGetEccMode(handle)[0] and bool(pynvml.nvmlDeviceGetDefaultEccMode(handle)[0])


def _listen_for_xids(handle: Any) -> Any:
    events = pynvml.nvmlEventSetCreate()
    pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
    return events


def _newer(name: str) -> Callable[..., Any]:
    """A call that an older binding lacks."""

    def missing(*_: Any) -> None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    return getattr(pynvml, name, missing)


def _with_names_from_proc(discovered: list[DiscoveredGpu]) -> list[DiscoveredGpu]:
    """NVML will not name a lost GPU, but the kernel module still lists its address. Both lists are in PCI order."""
    named = {seen.gpu.pci for seen in discovered}
    unnamed = [place for place, seen in enumerate(discovered) if seen.gpu.pci is None]
    folders = [path for path in sorted(pod_path("/proc/driver/nvidia/gpus").glob("*")) if path.name not in named]
    if len(folders) != len(unnamed):
        return discovered
    for place, folder in zip(unnamed, folders, strict=True):
        try:
            text = (folder / "information").read_text(errors="replace")
        except OSError:
            text = ""
        uuid, model = re.search(r"GPU-[0-9a-f-]{36}", text), re.search(r"^Model:\s*(?!Unknown)(\S.*)", text, re.M)
        gpu = discovered[place].gpu
        gpu = replace(
            gpu,
            pci=folder.name,
            uuid=gpu.uuid or (uuid[0] if uuid else None),
            model=gpu.model or (model[1] if model else None),
        )
        discovered[place] = replace(discovered[place], gpu=gpu)
    return discovered
