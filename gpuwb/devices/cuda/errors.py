"""Which CUDA errors are the GPU's fault. HIP uses the same numbers."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from cupy.cuda import driver, runtime

from gpuwb.devices.protocol import DeviceError
from gpuwb.model.results.records import StopReason

P = ParamSpec("P")
T = TypeVar("T")

_OUT_OF_MEMORY = 2
_UNCORRECTABLE = {214, 220, 226}
# Our kernels and cuBLAS do not fault on a healthy GPU. Each of these also poisons the context.
_FAULTS = {700, 714, 715, 716, 717, 718, 719}
# CUDA's own words for these do not name the cause.
_PLAIN_WORDS = {
    35: "the NVIDIA driver is missing, or too old for this CuPy: image `cuda13` needs 580, and `cuda12` 525",
    46: "another process holds this GPU, or its compute mode prohibits work",
    802: "the machine's NVSwitch fabric is not ready; check that nvidia-fabricmanager runs",
}


def translated(call: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(call)
    def translating(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return call(*arguments, **keywords)
        except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
            raise _meaning(error.status, str(error)) from error

    return translating


def _meaning(status: int, text: str) -> Exception:
    if status == _OUT_OF_MEMORY:
        return MemoryError(text)
    if status in _UNCORRECTABLE:
        return DeviceError(StopReason.UNCORRECTABLE_ERROR, text)
    if status in _PLAIN_WORDS and not runtime.is_hip:
        text = _PLAIN_WORDS[status]
    return DeviceError(StopReason.DEVICE_FAULT if status in _FAULTS else StopReason.SET_UP, text)
