"""The simulated GPUs that this process can see."""

import os

import msgspec
from msgspec.structs import replace

from gpuwb.devices.sensors import DiscoveredGpu
from gpuwb.devices.sim_card import SimulatedCard
from gpuwb.errors import UsageError
from gpuwb.model.gpus.simulated import SIMULATED_GPUS_VARIABLE, Fault, SimulatedGpu, simulated_gpu
from gpuwb.model.recipes.limits import figures_of, memory_bytes_of

_DEFAULT_MODEL = "NVIDIA H100 80GB HBM3"
_DEFAULT_POWER_LIMIT_W = 300
_CAPPED_SHARE = 0.3


def visible_simulated_gpus() -> list[SimulatedGpu]:
    text = os.environ.get(SIMULATED_GPUS_VARIABLE)
    if text is None:
        return [simulated_gpu("local", index, _DEFAULT_MODEL) for index in range(2)]
    try:
        return msgspec.json.decode(text, type=list[SimulatedGpu])
    except msgspec.DecodeError as error:
        raise UsageError(f"{SIMULATED_GPUS_VARIABLE} is not a JSON array of simulated GPUs: {error}") from error


def discovered_from(simulated: SimulatedGpu) -> DiscoveredGpu:
    gpu, figures = simulated.gpu, figures_of(simulated.gpu.model)
    default = gpu.default_power_limit_w or figures.get("power_w") or gpu.power_limit_w or _DEFAULT_POWER_LIMIT_W
    limit = round(default * _CAPPED_SHARE) if simulated.fault is Fault.POWER_CAPPED else default
    gpu = replace(
        gpu,
        memory_bytes=gpu.memory_bytes or memory_bytes_of(gpu.model or ""),
        power_limit_w=gpu.power_limit_w or limit,
        default_power_limit_w=default,
        driver=gpu.driver or "simulated",
    )
    counters = SimulatedCard(simulated, figures, gpu.power_limit_w).counters()
    return DiscoveredGpu(
        gpu=gpu,
        in_use="some of its memory is in use" if simulated.busy else "",
        counters=replace(counters, lost="it has fallen off the bus" if simulated.fault is Fault.LOST else ""),
    )
