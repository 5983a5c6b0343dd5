"""Confirms, from inside a worker, that its devices are the GPUs that it was bound to."""

import ctypes
import uuid
from collections.abc import Sequence

from cupy.cuda import runtime

from gpuwb.devices.protocol import DeviceError
from gpuwb.model.results.records import Gpu, StopReason


def confirm_binding(gpus: Sequence[Gpu]) -> None:
    if runtime.is_hip != (gpus[0].vendor == "amd"):
        build, extra = ("ROCm", "cuda12") if runtime.is_hip else ("CUDA", "rocm")
        raise DeviceError(StopReason.SET_UP, f"this is CuPy's {build} build; use gpuwb's image or extra `{extra}`")
    if (count := runtime.getDeviceCount()) != len(gpus):
        raise DeviceError(StopReason.SET_UP, f"its worker should see {len(gpus)} of the GPUs, and sees {count}")
    for ordinal, gpu in enumerate(gpus):
        if runtime.is_hip:
            # ROCm's CuPy gives no UUID. The function number is left out, because partitions differ in it.
            wanted, found = (address.lower().split(".")[0] for address in (gpu.pci or "", _pci_address(ordinal)))
        else:
            wanted, found = (gpu.uuid or "")[4:].lower(), _driver_uuid(ordinal)
        if found != wanted:
            raise DeviceError(StopReason.SET_UP, f"its worker was given the wrong GPU: {found} instead of {wanted}")


def _pci_address(ordinal: int) -> str:
    return str(runtime.deviceGetPCIBusId(ordinal))


def _driver_uuid(ordinal: int) -> str:
    """CuPy's own `uuid` property is cut short at a zero byte. This call also names a MIG slice, not its card."""
    library, device, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    if status := library.cuDeviceGet(ctypes.byref(device), ordinal) or library.cuDeviceGetUuid_v2(raw, device):
        raise DeviceError(StopReason.SET_UP, f"the driver would not give its GPU's UUID: CUDA error {status}")
    return str(uuid.UUID(bytes=raw.raw))
