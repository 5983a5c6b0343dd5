"""What only a GPU can settle. These need an idle GPU, and with E2E_DEVICE=cuda they fail without one."""

import fcntl
import os

import pytest

from gpuwb.errors import UsageError
from gpuwb.model.recipes.actions import Precision
from gpuwb.runner.engine.run import preflight, run_test
from tests.run_specs import measured, spec_for

pytestmark = pytest.mark.gpu
# The fake GPU has nothing to gain from a long load.
SECOND = 0.01 if "FAKE_LIBRARIES" in os.environ else 1


@pytest.fixture(autouse=True)
def _only_with_a_gpu(tmp_path_factory):
    # Parallel tests would find each other's GPU in use.
    with (tmp_path_factory.getbasetemp().parent / "gpuwb-gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            preflight(spec_for("quick", "cuda"))
        except UsageError as error:
            (pytest.fail if os.environ.get("E2E_DEVICE") == "cuda" else pytest.skip)(str(error))
        yield


def results_of(actions):
    record = run_test(spec_for(actions, "cuda"))
    assert record.verdict.is_success, [row.reason for row in record.gpus]
    return [row.actions for row in record.gpus]


def test_every_type_that_the_gpu_has_gives_the_known_answers_and_the_same_bits_twice():
    actions = [{"kind": "gemm", "precision": precision, "seconds": SECOND} for precision in Precision]
    for first, second in zip(results_of(actions), results_of(actions), strict=True):
        assert not [result.reason for result in first if "does not support" in result.reason]
        assert [result.evidence.digest for result in first] == [result.evidence.digest for result in second]


def test_every_sm_answers_and_gives_the_same_bits_twice():
    actions = [{"kind": "units", "seconds": 2 * SECOND}]
    for [first], [second] in zip(results_of(actions), results_of(actions), strict=True):
        assert measured(first, "multiprocessors").value > 1
        assert first.evidence.digest == second.evidence.digest


def test_memory_is_covered_and_copies_arrive():
    actions = [{"kind": kind, "seconds": 2 * SECOND} for kind in ("memory", "bandwidth", "pcie", "peer")]
    for memory, _, pcie, _ in results_of(actions):
        assert measured(memory, "memory_covered").value >= 95
        assert measured(pcie, "link_generation").value > 1


def test_collectives_give_the_known_answers_on_one_gpu_or_several():
    rows = run_test(spec_for([{"kind": "collective", "seconds": 5 * SECOND}], "cuda")).gpus
    for [result] in (row.actions for row in rows):
        assert (result.evidence.rounds >= 5, result.evidence.wrong_places) == (True, ()), result.reason
        assert result.verdict.is_success if len(rows) > 1 else result.verdict == "not_applicable"


def test_the_driver_gives_telemetry_under_load():
    for [power] in results_of([{"kind": "power", "seconds": 8}]):
        assert len(power.telemetry) > 8
        assert measured(power, "power_against_limit").value > 50
