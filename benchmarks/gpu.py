"""Every action on a real GPU beside a bare baseline, as a JSON of ratios. It needs only the node side.

    python benchmarks/gpu.py [--gpu 0] [--seconds 10] [--output gpu.json]

The actions run through the runner, as in a Job. gpu_baseline.py then runs unchecked on the same GPU.
Exits 1 at any miss: a ratio that is under its target or absent, or an action that should apply and did not pass.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec

from gpuwb.devices.binding import binding_variables
from gpuwb.errors import UsageError
from gpuwb.model.recipes.actions import Action, Kind, Precision
from gpuwb.model.recipes.limits import figures_of
from gpuwb.model.recipes.recipe import Recipe
from gpuwb.model.recipes.run_spec import RunSpec
from gpuwb.model.results.cases import Backend, Case
from gpuwb.model.results.records import Gpu, GpuResult
from gpuwb.runner.engine.run import list_gpus, run_test

LEAST_RATIOS = {"bf16_rate": 0.95, "fp16_rate": 0.95, "memory_rate": 0.9, "power": 0.95}
MOST_QUICK_S = 10
_BASELINE = Path(__file__).with_name("gpu_baseline.py")
# For a type that our own action did not run.
_FALLBACK_SIDE = 256


def run_actions(gpus: list[Gpu], actions: list[Action]) -> tuple[list[GpuResult], dict[str, str]]:
    case = Case(recipe="benchmark", device_ids=tuple(gpu.uuid or "" for gpu in gpus))
    recipe = Recipe(name="benchmark", actions=tuple(actions)).to_data()
    record = run_test(RunSpec(run="benchmark", node="local", case=case, recipe=recipe, device=Backend.CUDA))
    return list(record.gpus), record.versions


def time_quick(gpu: Gpu) -> tuple[float, str]:
    """`gpuwb check quick`, from the start of a new process to its end. No kernel is ever cached on disk."""
    command = [sys.executable, "-m", "gpuwb", "check", "quick", "--gpus", gpu.uuid or "", "--output", "json"]
    with tempfile.TemporaryDirectory() as home:
        started = time.monotonic()
        printed = subprocess.run(command, env=os.environ | {"GPUWB_HOME": home}, stdout=subprocess.PIPE, check=False)
        seconds = time.monotonic() - started
    [row] = json.loads(printed.stdout or '[{"verdict": "error"}]')
    return seconds, f"{row['verdict']} {row.get('reason') or ''}".strip()


def measure(gpu: Gpu, peers: list[Gpu], seconds: float, size: int | None) -> dict[str, Any]:
    quick_s, quick = time_quick(gpu)
    # The power test goes first, so that the checked loops, like the bare ones after them, find the GPU warm.
    actions = [Action(kind=Kind.POWER, seconds=3 * seconds, size=size)]
    actions += [Action(kind=Kind.POWER, seconds=max(seconds, 0.4), pulse_s=max(seconds / 10, 0.1), size=size)]
    actions += [Action(kind=kind, seconds=seconds) for kind in (Kind.PCIE, Kind.MEMORY, Kind.BANDWIDTH, Kind.UNITS)]
    actions += [Action(kind=Kind.GEMM, precision=precision, seconds=seconds, size=size) for precision in Precision]
    [row], versions = run_actions([gpu], actions)
    results = {result.action: result for result in row.actions}
    values = {name: result.evidence.values for name, result in results.items() if result.evidence}
    checked = {name: value for action in values.values() for name, value in action.items()}
    checked["power"] = values.get("power", {}).get("power", 0)
    if peers:
        rows, _ = run_actions([gpu, *peers], [Action(kind=Kind.PEER, seconds=seconds)])
        for result in next(row for row in rows if row.gpu.uuid == gpu.uuid).actions:
            results["peer"] = result
            if result.evidence and result.evidence.peers:
                checked["peer_rate"] = result.evidence.peers[0].gb_s or 0

    sides = {kind: int(values.get(f"gemm-{kind}", {}).get("matrix_side", size or _FALLBACK_SIDE)) for kind in Precision}
    order, bound = {"sides": sides, "seconds": seconds}, os.environ | binding_variables([gpu, *peers])
    bare = json.loads(subprocess.check_output([sys.executable, _BASELINE], input=msgspec.json.encode(order), env=bound))
    bare["power"] = gpu.power_limit_w
    ratios = {name: _share(checked.get(name), baseline) for name, baseline in bare.items()}
    peaks = {f"{name}_rate": peak for name, peak in figures_of(gpu.model).items() if f"{name}_rate" in bare}
    peaks |= dict.fromkeys(("copy_rate", "memory_rate"), figures_of(gpu.model).get("memory_gb_s"))
    verdicts = {"quick": quick} | {
        name: f"{result.verdict} {result.reason}".strip() for name, result in results.items()
    }
    # The baseline knows by itself which types this GPU has.
    lacking = {f"gemm-{kind}" for kind in Precision if f"{kind}_rate" not in bare}
    missed = [name for name, ratio in ratios.items() if ratio is None or ratio < LEAST_RATIOS.get(name, 0)]
    missed += ["quick_s"] * (quick_s > MOST_QUICK_S)
    missed += [name for name, verdict in verdicts.items() if verdict != "pass" and name not in lacking]
    return {
        "gpu": msgspec.to_builtins(gpu),
        "versions": versions,
        "ratios": ratios,
        "quick_s": round(quick_s, 2),
        "targets": LEAST_RATIOS | {"quick_s": MOST_QUICK_S},
        "missed": missed,
        "share_of_peak": {name: _share(checked.get(name), peak) for name, peak in peaks.items()},
        "checked": {name: checked.get(name) for name in bare},
        "bare": bare,
        "verdicts": verdicts,
    }


def _share(part: float | None, whole: float | None) -> float | None:
    return round(part / whole, 3) if part and whole else None


def main() -> int:
    parser = argparse.ArgumentParser(description="Every action on a real GPU beside a bare baseline.")
    parser.add_argument("--gpu", type=int, default=0, help="its place among the visible GPUs")
    parser.add_argument("--peer", type=int, help="another GPU's place, for peer copies")
    parser.add_argument("--seconds", type=float, default=10, help="for each action and each baseline")
    parser.add_argument("--size", type=int, help="the side of the matrices, for tuning")
    parser.add_argument("--output", type=Path, help="also write the JSON here")
    options = parser.parse_args()
    try:
        gpus = list_gpus(Backend.CUDA)
        gpu, peers = gpus[options.gpu], [] if options.peer is None else [gpus[options.peer]]
    except UsageError as error:
        parser.error(getattr(error, "cause", str(error)))
    except IndexError:
        parser.error(f"the visible GPUs are 0 to {len(gpus) - 1}")
    report = measure(gpu, peers, options.seconds, options.size)
    print(json.dumps(report, indent=2))
    if options.output:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(report, indent=2) + "\n")
    return int(bool(report["missed"]))


if __name__ == "__main__":
    raise SystemExit(main())
