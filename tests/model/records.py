"""Records made by hand, for the pure functions over them."""

import itertools
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from gpuwb.model.recipes.run_spec import RunSpec
from gpuwb.model.results.cases import Backend, Case
from gpuwb.model.results.records import Gpu, GpuResult, Origin
from gpuwb.model.results.verdicts import Verdict

_clock = itertools.count()


def row(index, verdict, uuid="", **more):
    gpu = Gpu(uuid=f"GPU-{index}" if uuid == "" else uuid, index=index)
    return GpuResult(gpu=gpu, verdict=Verdict(verdict), **more)


def record(*rows, recipe="mem", origin=Origin.RUNNER, run=None):
    """Each one is later than the last."""
    tick = next(_clock)
    spec = RunSpec(run=run or f"run-{tick}", node="n", case=Case(recipe=recipe), recipe={}, device=Backend.CUDA)
    return replace(
        spec.record(rows, origin=origin), finished=datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=tick)
    )
