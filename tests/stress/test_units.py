"""The units action: its CUDA source runs through real CuPy on fibers, with faults planted beneath it."""

import ctypes
import os
from fractions import Fraction

import numpy as np
import pytest

from gpuwb.devices.protocol import Multiprocessors
from gpuwb.devices.units import ROW_WORDS, Unit, block_rows, fused_multiply_add, samples_of
from gpuwb.model.results.records import Cause
from gpuwb.runner.engine.run import run_test
from tests.run_specs import brief, measured, spec_for, verdicts


def run_units(machine, *faults):
    for fault in faults:
        machine.add_nvidia(fault)
    return run_test(spec_for([brief("units")], "cuda")).gpus


def test_each_fault_is_named_with_its_unit_and_its_sm(machine):
    # The fake's SM n has the id 2n.
    reasons = {
        "exp2 on 2": "special functions, softmax and normalisation, on SM 4",
        "fma on 0": "fp32 FMA, on SM 0",
        "shared-bit on 3": "shared memory, on SM 6",
        "swapped-lane on 1": "warp shuffles, on SM 2",
        "lost-atomic on 1 2": "atomics, on SM 2; atomics, on SM 4",
        "l2-line": "the L2 cache, or the memory behind it: offset 0x4440",
        "exp2 on 1 preempted": "on a block that moved between SMs",
        "exp2-by-sm on 0 1 2 3": "on SMs that disagree with no majority",
    }
    *faulty, sound = run_units(machine, *reasons, None)

    assert sound.verdict == "pass"
    for row, reason in zip(faulty, reasons.values(), strict=True):
        assert (row.verdict, row.cause) == ("fail", Cause.WRONG_ANSWER)
        assert reason in row.reason
    assert [row.reason.partition(": ")[2] for row in faulty[:5]] == [
        f"{text} (during units)" for text in list(reasons.values())[:5]
    ]


def test_an_sm_that_does_not_answer_is_no_pass(machine):
    silent, idle, blind = run_units(machine, "silent on 2", "idle-sm", "blind-units")
    assert verdicts([silent, idle, blind]) == ["error"] * 3
    assert "3 of its 4 SMs answered, and 6 blocks left no result" in silent.reason
    assert idle.reason.endswith("4 of its 5 SMs answered (during units)")
    assert "0 of its 4 SMs" in blind.reason


@pytest.mark.parametrize(
    ("fault", "words"), [("fma", "fp32 FMA"), ("exp2-far-off", "exp2 beyond the documented error")]
)
@pytest.mark.parametrize(("beside", "expected"), [([], ["error"]), ([None], ["fail", "pass"])])
def test_what_every_sm_gets_wrong_alike_is_the_compilers_unless_a_like_gpu_passes(
    machine, fault, words, beside, expected
):
    rows = run_units(machine, f"{fault} on 0 1 2 3", *beside)
    assert verdicts(rows) == expected
    assert words in rows[0].reason
    assert "every SM alike" in rows[0].reason


def test_a_last_bit_that_every_sm_gets_wrong_is_outvoted_by_like_gpus(machine):
    rows = run_units(machine, None, "exp2 on 0 1 2 3", None)
    assert verdicts(rows) == ["pass", "fail", "pass"]
    assert "special functions' results differ from those on which 2 same-model GPUs agree" in rows[1].reason


@pytest.mark.parametrize("warp_size", [32, 64])
@pytest.mark.parametrize("seed", [0, 2**64 - 1, 0x1234_5678_9ABC_DEF0])
def test_the_kernel_gives_the_hosts_answers_and_stays_within_its_rows(fakes, warp_size, seed):
    library, shape = ctypes.CDLL(str(fakes / "units.so")), Multiprocessors("SM", 1, 1, 256, warp_size, 227 << 10, 0)
    ctypes.c_int.in_dll(library, "warpSize").value = warp_size
    ctypes.c_uint64.in_dll(library, "shared_bytes").value = shape.shared_bytes
    rows, expected = np.zeros((2, 256, ROW_WORDS), np.uint64), block_rows(seed, shape)
    arguments = rows.ctypes.data, rows[0].size // 2, seed, 3, 0, shape.shared_bytes // 4
    library.launch_units(0, 2, 256, (ctypes.c_uint64 * 6)(*arguments))

    assert (rows[0, :, : Unit.SPECIAL] == 3 * expected[:, : Unit.SPECIAL]).all()
    np.testing.assert_allclose(samples_of(rows[0]), samples_of(expected), rtol=1e-6, atol=1e-7)
    assert not rows[1].any()


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_the_hosts_fma_rounds_once(kind):
    a, b, c = np.random.default_rng(0).uniform(-2, 2, (3, 3000)).astype(kind)
    # Sums that cancel, and sums just off a tie, where rounding twice goes wrong.
    c[:1000] = -a[:1000] * b[:1000]
    step = np.finfo(kind).eps
    a[-500:], b[-500:], c[-500:] = 1 + step, (1 - step) * step / 2, 1 + step * np.arange(500, dtype=kind)
    got = fused_multiply_add(a, b, c)

    for x, y, z, result in zip(*(array.tolist() for array in (a, b, c, got)), strict=True):
        exact = Fraction(x) * Fraction(y) + Fraction(z)
        neighbours = np.nextafter(kind(result), np.array([-np.inf, np.inf], kind)).tolist()
        assert all(abs(Fraction(result) - exact) <= abs(Fraction(other) - exact) for other in neighbours)
    assert (got[-500:] != (a.astype("f8") * b + c).astype(kind)[-500:]).any()


def test_a_processors_cores_stand_for_its_sms():
    [row] = run_test(spec_for([brief("units")], "cpu")).gpus
    assert (row.verdict, measured(row.actions[0], "multiprocessors").value) == ("pass", len(os.sched_getaffinity(0)))
