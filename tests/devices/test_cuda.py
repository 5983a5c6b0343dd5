"""The real runner, actions, CuPy, NVRTC and bindings, over a fake GPU and a fake NVML."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from gpuwb.devices.host import HostDevice
from gpuwb.model.recipes.actions import Action, Kind, Precision
from gpuwb.model.results.records import Cause
from gpuwb.runner.engine.run import run_test
from gpuwb.stress.perform import perform
from gpuwb.stress.session import Session
from tests.run_specs import brief, gemm, measured, spec_for, verdicts

PRECISIONS = ["fp64", "fp32", "tf32", "fp16", "bf16", "int8", "fp8"]


def run(actions, **case):
    return run_test(spec_for(actions, "cuda", **case))


def test_a_sound_gpu_passes_every_action(machine, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    uuid = machine.add_nvidia(clock_reasons=0x4, corrected=812)
    others = [brief("units"), brief("memory"), brief("bandwidth"), brief("pcie"), brief("power", size=64)]
    pulses = {"kind": "power", "seconds": 0.4, "pulse_s": 0.1, "size": 64}
    record = run([*map(gemm, PRECISIONS), *others, pulses, brief("peer")])

    [row] = record.gpus
    assert [(result.reason, result.verdict) for result in row.actions[:-1]] == [("", "pass")] * 13
    assert row.actions[-1].verdict == "not_applicable"
    assert (row.gpu.uuid, row.gpu.pci, row.gpu.driver) == (uuid, "0000:1a:00.0", "580.65.06")
    assert not record.simulated
    assert record.versions["cupy"].startswith("14.")
    by_name = {result.action: result for result in row.actions}
    assert measured(by_name["gemm-fp8"], "checked_products").value == 48
    assert measured(by_name["memory"], "memory_covered").value >= 95
    assert "speed not judged" in measured(by_name["bandwidth"], "copy_rate").note
    assert measured(by_name["pcie"], "host_to_device_rate").value == 50
    assert measured(by_name["power"], "power_against_limit").value == 98.57
    assert by_name["power"].telemetry[0].slowdown == ("power_cap",)
    assert measured(by_name["units"], "multiprocessors").value == 4
    assert len({process for _, process in machine.calls(0)}) == 1


def test_the_kernels_and_the_processor_make_and_digest_the_same_bits(machine):
    machine.add_nvidia()
    # 512 brings in the full table of known answers. Integer products have only one right answer.
    [on_gpu] = run([gemm("int8", 512)]).gpus[0].actions
    action = Action(kind=Kind.GEMM, precision=Precision.INT8, seconds=0.001, size=512)
    on_cpu = perform(Session(HostDevice(), action, action.seconds))
    assert (on_gpu.verdict, on_cpu.wrong) == ("pass", 0)
    assert on_gpu.evidence.digest == on_cpu.digest != ""


def test_a_steady_round_neither_allocates_nor_empties_the_stream(machine):
    machine.add_nvidia()
    assert run([{**gemm("fp16"), "seconds": 0.2}]).verdict == "pass"

    calls = [call for call, _ in machine.calls(0)]
    steady = calls[calls.index("gemm_ex") : len(calls) - calls[::-1].index("gemm_ex")]
    assert steady.count("gemm_ex") >= 48
    assert not {"malloc", "hostAlloc", "free", "memcpy", "streamSynchronize", "deviceSynchronize"} & set(steady)
    # The host's one wait in 16 products is for the batch before, with the next one already queued.
    assert 0 < steady.count("still_queued") == steady.count("eventSynchronize") < steady.count("gemm_ex") / 16


def test_memory_faults_are_found_by_the_cuda_source(machine):
    for fault in ("stuck-bit", "address-alias", "scarce"):
        machine.add_nvidia(fault)
    stuck, alias, scarce = run([brief("memory")]).gpus

    assert verdicts([stuck, alias, scarce]) == ["fail", "fail", "error"]
    assert stuck.cause is alias.cause is Cause.WRONG_ANSWER
    assert "offset 0x12340" in stuck.reason
    assert "bad bit 37" in stuck.reason
    assert "offset 0x1000 read 0x0000000000101000" in alias.reason
    assert "0% of free memory" in scarce.reason


def test_wrong_products_are_found_by_the_cuda_source(machine):
    reasons = {
        "wrong-product": "has a known answer and 1 wrong element: element [5, 9]",
        "rare-flip": "1 wrong product: product 23 differs",
        "no-output": "4096 wrong elements",
        "stale-output": "stale output",
        "nan": "NaN",
    }
    for fault in reasons:
        machine.add_nvidia(fault)
    for row, reason in zip(run([gemm("fp16")]).gpus, reasons.values(), strict=True):
        assert (row.verdict, row.cause) == ("fail", Cause.WRONG_ANSWER)
        assert reason in row.reason
        assert row.next_step


def test_our_own_trouble_is_no_pass_and_no_fault_of_the_gpu(machine):
    reasons = {
        "no-cublas": "cuBLAS could not start",
        "wrong-gpu": "the wrong GPU",
        "blind-compare": "missed a deliberate error",
        "blind-verify": "missed a deliberate error",
        "declines-f4": "cuBLAS failed",
        "volta": "image or extra `cuda12`",
    }
    for fault in reasons:
        machine.add_nvidia(fault, capability=70 if fault == "volta" else 90)
    for row, reason in zip(run([gemm("fp32")]).gpus, reasons.values(), strict=True):
        assert row.verdict == "error"
        assert reason in row.reason


def test_a_type_that_the_gpu_or_the_library_lacks_decides_nothing(machine):
    machine.add_nvidia("declines-i1", capability=75)
    [row] = run([gemm("fp16"), gemm("bf16"), gemm("fp8"), gemm("int8")]).gpus
    assert verdicts([row, *row.actions]) == ["pass", "pass", *["not_applicable"] * 3]
    assert "does not support" in row.actions[-1].reason


def test_a_poisoned_context_is_that_gpus_result_and_the_next_action_gets_a_new_process(machine):
    machine.add_nvidia("ecc-error")
    machine.add_nvidia("illegal-address")
    ecc, illegal = run([gemm("fp64"), gemm("fp32")]).gpus

    assert verdicts(ecc.actions) == verdicts(illegal.actions) == ["fail", "pass"]
    assert (ecc.cause, illegal.cause) == (Cause.UNCORRECTABLE_ERROR, Cause.OTHER)
    assert "cudaErrorIllegalAddress" in illegal.reason
    assert len({process for _, process in machine.calls(0)}) == 2


def test_what_the_driver_reports_under_load_is_judged(machine):
    machine.add_nvidia(under_load={"uncorrected": 1, "xid": 48})
    machine.add_nvidia(under_load={"all": "!15"})
    ecc, lost = run([gemm("fp32")]).gpus
    assert (ecc.cause, lost.cause) == (Cause.UNCORRECTABLE_ERROR, Cause.LOST)
    assert "grew by 1" in ecc.reason
    assert "XID 48" in ecc.reason


def test_bad_peer_copies_are_laid_on_the_gpu_that_the_pairs_share(machine):
    # The last admits one process at a time, and has had a worker since the first action.
    for fault in (None, "bad-link", "exclusive"):
        machine.add_nvidia(fault)
    record = run([brief("bandwidth"), brief("peer")])

    assert verdicts(record.gpus) == ["pass", "fail", "pass"]
    assert "GPU 0, GPU 2" in record.gpus[1].reason
    matrix = [[(copy.index, copy.wrong_words > 0) for copy in row.actions[1].evidence.peers] for row in record.gpus]
    assert matrix == [[(1, True), (2, False)], [(0, True), (2, True)], [(0, False), (1, True)]]


def test_a_hung_gpu_does_not_keep_the_others_from_an_action_that_they_start_together(machine, monkeypatch):
    monkeypatch.setattr("gpuwb.runner.engine.run._BARRIER_PATIENCE_S", 0.5)
    machine.add_nvidia("hang")
    machine.add_nvidia()
    stop = threading.Event()

    def stop_at_the_end(progress):
        if progress.action == "pcie" and progress.verdict:
            stop.set()

    spec = spec_for([gemm("fp32"), brief("power", size=64), brief("pcie")], "cuda")
    hung, sound = run_test(spec, stop=stop, on_progress=stop_at_the_end).gpus
    assert (verdicts(hung.actions), verdicts(sound.actions)) == (["interrupted"], ["pass"] * 3)


@pytest.mark.parametrize(("patience_s", "told"), [(3600, []), (0, [["fail", "interrupted"], ["error", "error"]])])
def test_a_failure_that_like_gpus_overturn_is_held_back_or_else_taken_back(machine, monkeypatch, patience_s, told):
    monkeypatch.setattr("gpuwb.runner.engine.run._CHECKPOINT_PATIENCE_S", patience_s)
    machine.add_nvidia("wrong-product")
    machine.add_nvidia("late-wrong-product")
    checkpoints = []

    def release_the_second(progress):
        if progress.verdict:
            (machine.folder / "go").touch()

    spec = spec_for([gemm("fp32")], "cuda")
    record = run_test(spec, on_checkpoint=checkpoints.append, on_progress=release_the_second)
    assert verdicts(record.gpus) == ["error", "error"]
    assert [verdicts(checkpoint.gpus) for checkpoint in checkpoints] == told


def test_a_gpu_that_skips_to_its_next_iteration_does_not_deadlock_the_others(machine):
    machine.add_nvidia("no-cublas")
    machine.add_nvidia()
    actions = [brief("power", size=64), brief("pcie"), brief("pcie", name="again")]
    broken, sound = run(actions, iterations=2, stop_on_failure=False).gpus
    assert (verdicts(broken.actions), verdicts(sound.actions)) == (["error"] * 3, ["pass"] * 6)


def test_a_mig_slice_is_tested_for_answers_with_no_speed_limit(machine):
    machine.add_nvidia(name="NVIDIA H100 80GB HBM3", mig=1, most_slices=7, remapped=None)
    uuid = machine.add_slice(2, name="NVIDIA H100 80GB HBM3")
    [row] = run([brief("bandwidth"), brief("power")]).gpus

    assert (row.gpu.uuid, row.verdict) == (uuid, "pass")
    assert measured(row.actions[0], "copy_rate").note == "speed not judged on a MIG slice"
    assert row.actions[1].verdict == "not_applicable"


def test_every_action_runs_on_rocm_with_each_architectures_fp8(machine):
    for fault, architecture in ((None, "gfx942"), (None, "gfx950"), (None, "gfx90a"), ("no-algorithm", "gfx950")):
        machine.add_amd(fault, architecture=architecture, files={"product_name": f"AMD Instinct {architecture}"})
    rows = run([*map(gemm, PRECISIONS), brief("units"), brief("memory"), brief("pcie"), brief("power", size=64)]).gpus

    assert [(row.verdict, row.reason) for row in rows] == [("pass", "")] * 4
    left_out = [[result.action for result in row.actions if result.verdict != "pass"] for row in rows]
    assert left_out == [["gemm-tf32"]] * 2 + [["gemm-tf32", "gemm-fp8"]] * 2
    by_name = {result.action: result for result in rows[0].actions}
    assert by_name["gemm-bf16"].evidence.digest_key.endswith("rocBLAS 5.0.0.fake gfx942 4")
    assert "hipBLASLt 100000" in by_name["gemm-fp8"].evidence.digest_key
    assert (rows[0].gpu.kfd_id, measured(by_name["power"], "power").value) == ("35824", 741)


def test_a_fault_that_needs_a_shape_a_range_or_a_seed_is_found(machine):
    for fault in ("deep-sums", "tiny-operands", "rare-operand", None, None):
        machine.add_nvidia(fault)
    deep, tiny, rare, *sound = run([{**gemm("fp32"), "seconds": 1}]).gpus

    assert verdicts([deep, tiny, rare, *sound]) == ["fail"] * 3 + ["pass"] * 2
    assert "product 31 differs from the first product" in deep.reason
    assert "product 32 has a known answer and 1 wrong element" in tiny.reason
    assert "differ from those on which 2 same-model GPUs agree" in rare.reason
    assert rare.actions[0].evidence.digest == sound[0].actions[0].evidence.digest, (
        "the fixed inputs alone would pass it"
    )


@pytest.mark.parametrize(
    ("sms", "model", "sides"), [(40, "", [2048, 2048, 4096]), (78, "NVIDIA H20", [2048, 4096, 8192])]
)
def test_matrices_are_sized_to_the_gpu(machine, sms, model, sides):
    uuid = machine.add_nvidia(sms=sms)
    script = f"""
from tests.devices.fakes.gpu import install; install()
from gpuwb.devices.cuda import open_device
from gpuwb.model.recipes.actions import Precision
from gpuwb.model.recipes.limits import figures_of
from gpuwb.model.results.records import Gpu
device = open_device(Gpu(uuid="{uuid}"), (), figures_of("{model}"))
print([device.matrix_side(Precision(name), None) for name in ("fp64", "fp32", "fp16")])
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": uuid}
    assert json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment)) == sides


def benchmark(*options):
    script = Path(__file__).parents[2] / "benchmarks/gpu.py"
    command = [sys.executable, script, "--seconds", "0.01", "--size", "64", *options]
    ended = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    report = json.loads(ended.stdout)
    assert ended.returncode == bool(report["missed"])
    # The fake is no measure of time.
    return report | {"missed": set(report["missed"]) - {"quick_s"}}


def test_the_gpu_benchmark_runs_every_action_beside_its_baseline(machine):
    """On the fake's clock, so the ratios say only that both sides count the same work."""
    machine.add_nvidia("hurried")
    machine.add_nvidia("hurried")
    report = benchmark("--peer", "1")

    copies = dict.fromkeys(("copy_rate", "device_to_host_rate", "host_to_device_rate", "peer_rate"), 1)
    assert {name: report["ratios"][name] for name in copies} == copies
    assert all(0.9 < report["ratios"][f"{precision}_rate"] < 1 for precision in PRECISIONS)
    assert not report["missed"]
    assert set(report["verdicts"]) >= {"quick", "memory", "bandwidth", "pcie", "peer", "power-pulses", "units"}


def test_a_missing_ratio_or_a_warning_is_a_miss_and_a_type_that_the_gpu_lacks_is_none(machine):
    machine.add_amd("no-algorithm", files={"current_link_width": 4})
    assert benchmark()["missed"] == {"fp8_rate", "gemm-fp8", "pcie"}
