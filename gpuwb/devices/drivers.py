"""Both vendors' drivers behind one face. Any call here can stall, so only the runner's children make them."""

import os

from msgspec.structs import replace

from gpuwb.devices import amd, nvml
from gpuwb.devices.sensors import AbsentSensors, DiscoveredGpu, Sensors
from gpuwb.model.results.records import Gpu


def find_gpus() -> list[DiscoveredGpu] | str:
    """The GPUs that this process may use, or why there is none."""
    try:
        discovered, why_none = nvml.find_gpus(), "the NVIDIA driver lists no GPU"
    except nvml.NvmlUnavailableError as error:
        discovered, why_none = [], str(error)
    if _is_mps_share():
        discovered = [replace(seen, gpu=_as_share(seen.gpu)) for seen in discovered]
    # HIP chooses among those that ROCr leaves, and reads CUDA's variable when its own is not set.
    hip = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    variables = ["CUDA_VISIBLE_DEVICES"] if discovered else ["ROCR_VISIBLE_DEVICES", hip]
    discovered = discovered or amd.find_gpus()
    if not discovered:
        return f"{why_none}, and no AMD GPU is visible"
    # A batch system grants GPUs this way, and the drivers' lists ignore it.
    for variable in filter(os.environ.__contains__, variables):
        discovered = _granted(discovered, os.environ[variable])
        if not discovered:
            return f"{variable} names none of this machine's GPUs"
    return sorted(discovered, key=lambda seen: seen.gpu.index or 0)


def open_sensors(gpu: Gpu) -> Sensors:
    if gpu.vendor == "amd":
        return amd.open_sensors(gpu)
    try:
        return nvml.NvmlSensors(gpu)
    except nvml.NvmlUnavailableError as error:
        return AbsentSensors(str(error))


def _is_mps_share() -> bool:
    """NVIDIA's device plugin sets the share in its own daemon, whose pipe is under /mps. Others set it here."""
    is_whole = os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "").partition(".")[0] in ("", "100")
    return not is_whole or os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "").startswith("/mps/")


def _as_share(gpu: Gpu) -> Gpu:
    """The suffix keeps the whole card's speed limits off a part of it."""
    return replace(gpu, model=gpu.model and f"{gpu.model} (MPS share)", power_limit_w=None, default_power_limit_w=None)


def _granted(discovered: list[DiscoveredGpu], names: str) -> list[DiscoveredGpu]:
    """As the runtimes read the list: numbers count only the cards that can be opened, and an unknown name ends it."""
    cards, places = list(dict.fromkeys(seen.gpu.index for seen in discovered)), []
    for name in map(str.strip, names.split(",")):
        named = [
            place
            for place, seen in enumerate(discovered)
            if name == str(cards.index(seen.gpu.index)) or (name and (seen.gpu.uuid or "").startswith(name))
        ]
        if not named:
            break
        places += named
    return [discovered[place] for place in dict.fromkeys(places)]
