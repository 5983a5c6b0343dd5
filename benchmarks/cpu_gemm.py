"""Checked gemm on `--device cpu` against bare numpy.matmul of the same shape, in alternating turns.

python benchmarks/cpu_gemm.py [--turns 7] [--seconds 2]
"""

import argparse
import json
import statistics
import time

import numpy as np

from gpuwb.devices.formats import FORMATS
from gpuwb.devices.host import HostDevice
from gpuwb.devices.processor import identify_processor
from gpuwb.model.recipes.actions import Action, Kind, Precision
from gpuwb.stress.perform import perform
from gpuwb.stress.session import Session


def bare_tflops(precision: Precision, side: int, seconds: float) -> float:
    dtype = FORMATS[precision].operand.stored_as
    left, right, product = np.random.default_rng(0).standard_normal((3, side, side)).astype(dtype)
    np.matmul(left, right.T, out=product)
    products, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        np.matmul(left, right.T, out=product)
        products += 1
    return products * 2 * side**3 / elapsed / 1e12


def main() -> None:
    parser = argparse.ArgumentParser(description="Checked gemm on the processor against bare numpy.matmul.")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2)
    options = parser.parse_args()
    device, ratios = HostDevice(), {}
    for precision in (Precision.FP64, Precision.FP32):
        action, turns = Action(kind=Kind.GEMM, precision=precision, seconds=options.seconds), []
        for _ in range(options.turns):
            checked = perform(Session(device, action, options.seconds)).values[f"{precision}_rate"]
            turns.append(checked / bare_tflops(precision, device.matrix_side(precision, None), options.seconds))
        summary = {"median": statistics.median(turns), "least": min(turns), "most": max(turns)}
        ratios[precision] = {name: round(ratio, 3) for name, ratio in summary.items()}
    print(json.dumps({"processor": identify_processor().model, "target": 0.85, "checked_to_bare": ratios}, indent=2))


if __name__ == "__main__":
    main()
