"""The detection matrix: `acceptance` on simulated machines with planted faults.

    python benchmarks/detection.py [--seeds 50] [--sound 200]

Prints the table of docs/evidence/detection.md, and exits 1 if any GPU gets another verdict than its fault should give.
"""

import argparse
import os
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import msgspec

from gpuwb.devices.formats import FORMATS
from gpuwb.devices.protocol import Dimensions, Pattern, Shape
from gpuwb.devices.sim import SimulatedDevice
from gpuwb.devices.sim_card import SimulatedCard
from gpuwb.model.gpus.simulated import SIMULATED_GPUS_VARIABLE, Fault, SimulatedGpu, simulated_gpu, why_impossible
from gpuwb.model.recipes.actions import Precision
from gpuwb.model.recipes.limits import figures_of, model_names
from gpuwb.model.recipes.recipe import load_recipe
from gpuwb.model.recipes.run_spec import RunSpec
from gpuwb.model.results.cases import Backend, Case
from gpuwb.model.results.records import GpuResult
from gpuwb.runner.engine.run import run_test

EXPECTED: dict[Fault | None, str] = {
    **dict.fromkeys((Fault.STUCK_BIT, Fault.ADDRESS_ALIAS, Fault.WRONG_PRODUCT, Fault.RARE_FLIP), "fail"),
    **dict.fromkeys((Fault.ECC, Fault.LOST), "fail"),
    **dict.fromkeys((Fault.SLOW, Fault.OVERHEATS, Fault.NARROW_LINK), "warn"),
    **dict.fromkeys((Fault.VERY_SLOW, Fault.POWER_CAPPED, Fault.LINK_DOWN), "fail"),
    **dict.fromkeys((Fault.ECC_STANDING, Fault.RESET_NEEDED, Fault.GSP_TIMEOUT), "fail"),
    Fault.ECC_OFF: "warn",
    **dict.fromkeys((Fault.BAD_SM, Fault.SMALL_VALUES, Fault.RANDOM_ONLY), "fail"),
    Fault.HANG: "timeout",
    Fault.CRASH: "error",
    None: "pass",
}
# Several times what a machine's workers need to start and reach their hang.
_HANG_TIMEOUT_S = 15
_HANGS_ON_MACHINE = 13
_GPUS_ON_MACHINE, _LEAST_SOUND_ON_MACHINE = 8, 2


def run_machine(
    seed: int, model: str, faults: Sequence[Fault | None], timeout_s: int | None = None
) -> list[tuple[Fault | None, GpuResult]]:
    """Plants the faults in a shuffled order, and gives each with the row that bears its GPU's UUID."""
    shuffled = random.Random(seed).sample(list(faults), len(faults))
    gpus = [simulated_gpu(f"machine-{seed}", index, model, fault) for index, fault in enumerate(shuffled)]
    case, recipe = Case(recipe="acceptance", timeout_s=timeout_s), load_recipe("acceptance")
    with mock.patch.dict(os.environ, {SIMULATED_GPUS_VARIABLE: msgspec.json.encode(gpus).decode()}):
        record = run_test(RunSpec(run="detection", node="sim", case=case, recipe=recipe.to_data(), device=Backend.SIM))
    rows = {row.gpu.uuid: row for row in record.gpus}
    return [(gpu.fault, rows[gpu.gpu.uuid]) for gpu in gpus]


def machines(seeds: int, sound: int) -> list[tuple[str, list[Fault | None]]]:
    """Machines of eight GPUs that hold each fault `seeds` times, spread over the models that can have it."""
    models, by_model = model_names(), defaultdict(list)
    for number, fault in enumerate(fault for fault in Fault if fault is not Fault.HANG):
        able = [model for model in models if not why_impossible(fault, model, figures_of(model), _GPUS_ON_MACHINE)]
        for seed in range(seeds):
            by_model[able[(number * seeds + seed) % len(able)]].append(fault)
    room, found = _GPUS_ON_MACHINE - _LEAST_SOUND_ON_MACHINE, []
    for model, faults in by_model.items():
        count = -(-len(faults) // room)
        found += [
            (model, [*faults[first::count], *[None] * _GPUS_ON_MACHINE][:_GPUS_ON_MACHINE]) for first in range(count)
        ]
    # Machines with no fault come in the sizes that are sold.
    return found + [(models[n % len(models)], [None] * (1, 2, 4, 8)[(n + n // len(models)) % 4]) for n in range(sound)]


def repeats_agree(simulated: SimulatedGpu, products: int = 100) -> bool:
    """The method of gpu-burn and DCGM, made stricter: every product must equal the GPU's own first, bit for bit."""
    device = SimulatedDevice(simulated, SimulatedCard(simulated, {}, None))
    side, element = device.matrix_side(Precision.FP32, None), FORMATS[Precision.FP32].operand
    *operands, product = (device.allocate(side**2 * element.size) for _ in range(3))
    for seed, operand in enumerate(operands):
        device.fill(operand, Pattern(Shape.RANDOM, seed << 32, *element.random_masks()))
    results = set()
    for _ in range(products):
        device.multiply(Precision.FP32, Dimensions(side, side, side), operands, product)
        results.add(device.words(product).tobytes())
    return len(results) == 1


def main() -> int:
    parser = argparse.ArgumentParser(description="The detection matrix, on simulated GPUs.")
    parser.add_argument("--seeds", type=int, default=50, help="GPUs for each fault")
    parser.add_argument("--sound", type=int, default=200, help="runs on machines with no fault")
    options = parser.parse_args()
    seeds, models = options.seeds, model_names()

    sound_runs: Counter[bool] = Counter()
    tally: dict[Fault | None, Counter[str]] = defaultdict(Counter)
    # Hung machines only wait for their deadline, so they do that beside the others.
    with ProcessPoolExecutor(2) as working, ProcessPoolExecutor(1) as waiting:
        runs = [working.submit(run_machine, seed, *one) for seed, one in enumerate(machines(seeds, options.sound))]
        for seed, first in enumerate(range(0, seeds, _HANGS_ON_MACHINE), len(runs)):
            hangs = [Fault.HANG] * min(_HANGS_ON_MACHINE, seeds - first)
            runs.append(waiting.submit(run_machine, seed, models[seed % len(models)], hangs, _HANG_TIMEOUT_S))
        for outcomes in (run.result() for run in runs):
            for fault, row in outcomes:
                tally[fault][row.verdict] += 1
                if row.verdict != EXPECTED[fault]:
                    print(f"{fault} on {row.gpu.model} gave {row.verdict}: {row.reason}", file=sys.stderr)
            if not any(fault for fault, _ in outcomes):
                sound_runs[all(row.verdict == "pass" for _, row in outcomes)] += 1

    print(
        "| Fault | Should give | GPUs | Gave it | Caught by comparing with the first product |\n|---|---|---|---|---|"
    )
    for fault, expected in EXPECTED.items():
        naive = ""
        if fault in (Fault.WRONG_PRODUCT, Fault.RARE_FLIP, Fault.SMALL_VALUES, Fault.RANDOM_ONLY):
            naive = str(
                sum(not repeats_agree(simulated_gpu(f"machine-{n}", 0, models[0], fault)) for n in range(seeds))
            )
        name = f"`{fault}`" if fault else "none"
        print(f"| {name} | `{expected}` | {tally[fault].total()} | {tally[fault][expected]} | {naive} |")
    print(f"\n{sound_runs[True]} of {sound_runs.total()} runs on sound machines passed, over {len(models)} models.")
    return int(any(tally[fault].total() != tally[fault][expected] for fault, expected in EXPECTED.items()))


if __name__ == "__main__":
    raise SystemExit(main())
