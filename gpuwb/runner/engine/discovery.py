"""Finding the GPUs. The drivers are asked in a child process, because a faulty one can stall any query."""

import importlib.util
import threading
import time

import msgspec

from gpuwb.devices.processor import identify_processor
from gpuwb.devices.sensors import DiscoveredGpu
from gpuwb.devices.sim_machine import discovered_from, visible_simulated_gpus
from gpuwb.errors import UsageError
from gpuwb.model.results.cases import Backend
from gpuwb.runner.engine.child import Child, Death, Silence

OTHER_DEVICES = "Use `--device cpu` to test this machine's processor, or `--device sim` for simulated GPUs."
_PATIENCE_S = 60


class NoGpuError(UsageError):
    """The machine has nothing that this back end can test."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}. {remedy} {OTHER_DEVICES}".replace("  ", " "))
        self.cause, self.remedy = cause, remedy


def discover_gpus(
    device: Backend, stop: threading.Event | None = None, patience_s: float = _PATIENCE_S
) -> list[DiscoveredGpu]:
    """The visible GPUs: at least one, or NoGpuError."""
    if device is Backend.CPU:
        return [DiscoveredGpu(gpu=identify_processor())]
    if device is Backend.CUDA:
        return _ask_drivers(stop or threading.Event(), patience_s)
    if simulated := visible_simulated_gpus():
        return list(map(discovered_from, simulated))
    raise NoGpuError("no GPU was found: no simulated GPU is visible")


def require_cupy(discovered: list[DiscoveredGpu]) -> None:
    if importlib.util.find_spec("cupy") is None:
        extra = "rocm" if discovered[0].gpu.vendor == "amd" else "cuda12"
        raise NoGpuError("CuPy is not installed", f"Install gpuwb with its extra `{extra}`.")


def _ask_drivers(stop: threading.Event, patience_s: float) -> list[DiscoveredGpu]:
    child = Child("gpuwb.runner.engine.probe", {}, stop)
    try:
        answer = msgspec.json.decode(child.receive(time.monotonic() + patience_s), type=list[DiscoveredGpu] | str)
    except Silence:
        cause = f"the GPU driver did not answer within {patience_s:g} s"
        raise NoGpuError(cause, "Look for XID 119 or 120 in the kernel log.") from None
    except Death as death:
        raise NoGpuError(f"the process that looks for GPUs {death}") from None
    finally:
        child.kill()
    if isinstance(answer, str):
        raise NoGpuError(f"no GPU was found: {answer}")
    discovered: list[DiscoveredGpu] = answer
    return discovered
