"""The runner: iterations, deadlines, stopping, and its workers' lives."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import psutil
import pytest
from msgspec.structs import replace

from gpuwb.devices.processor import memory_allowance
from gpuwb.errors import UsageError
from gpuwb.model.gpus.selection import Inventory
from gpuwb.model.gpus.simulated import SIMULATED_GPUS_VARIABLE, Fault
from gpuwb.model.judging.steps import judge_again
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.events import Dialect, summarise
from gpuwb.model.results.records import Origin, Record
from gpuwb.runner.engine.monitor import MOST_SAMPLES
from gpuwb.runner.engine.run import list_gpus, preflight, run_test
from tests.devices.fakes.machine import write_files
from tests.run_specs import brief, gemm, measured, spec_for, verdicts
from tests.waiting import wait_for

ROOT = Path(__file__).parents[2]


def workers_of(process):
    def is_worker(child):
        try:
            return "gpuwb.runner.engine.worker" in child.cmdline()
        except psutil.Error:
            return False

    return list(filter(is_worker, process.children()))


def test_stop_on_failure_ends_the_whole_run_after_the_iteration_in_which_a_gpu_failed(simulate):
    simulate(None, Fault.STUCK_BIT)
    for stop_on_failure, iterations in ((True, [1]), (False, [1, 2, 3])):
        sound, bad = run_test(spec_for("mem", iterations=3, stop_on_failure=stop_on_failure)).gpus
        assert [(result.iteration, result.verdict) for result in sound.actions] == [(n, "pass") for n in iterations]
        assert [(result.iteration, result.verdict) for result in bad.actions] == [(n, "fail") for n in iterations]
        assert verdicts([sound, bad]) == ["interrupted" if stop_on_failure else "pass", "fail"]


def test_a_gpu_that_a_neighbours_failure_stopped_has_not_passed_and_amds_event_keeps_its_shape(simulate):
    simulate(None, Fault.ECC_OFF, None, Fault.STUCK_BIT)
    record = run_test(spec_for("mem", iterations=500))
    sound, warned, _, _ = record.gpus

    assert verdicts(record.gpus) == ["interrupted"] * 3 + ["fail"]
    assert sound.reason == "stopped after iteration 1 of 500, because GPU 3 failed"
    assert warned.reason.startswith(f"{sound.reason}. So far: ECC is off")
    assert judge_again(record) == record
    suites = {str(index): {"memory": "failure" if index == 3 else "success"} for index in range(4)}
    assert json.loads(summarise(record, Dialect.AMD_1_4)[0]) == [
        {"number": 1, "suitesResult": suites, "status": "completed"}
    ]
    assert '"0":{"memory":"success","result":"interrupted"}' in summarise(record, Dialect.GPUWB)[0]


def test_a_lost_or_missing_gpu_ends_the_run_after_one_iteration_and_an_error_does_not(simulate):
    for faults, expected, ran in (([Fault.LOST], None, 1), ([], 2, 1), ([Fault.CRASH], None, 2)):
        simulate(None, *faults)
        sound, _ = run_test(spec_for("mem", inventory=Inventory(expected=expected), iterations=2)).gpus
        assert verdicts([sound, *sound.actions]) == ["pass" if ran == 2 else "interrupted", *["pass"] * ran]


def test_device_ids_choose_gpus_and_unknown_ones_are_named(simulate):
    gpus = simulate(None, Fault.STUCK_BIT, None)
    record = run_test(spec_for("mem", device_ids=("0", gpus[2].gpu.uuid, "9")))
    assert [(row.gpu.index, row.verdict) for row in record.gpus] == [(0, "pass"), (2, "pass")]
    assert "unknown GPU 9" in record.warnings[0]
    for start in (preflight, run_test):
        with pytest.raises(UsageError, match="unknown GPU 7, 9"):
            start(spec_for("mem", device_ids=("7", "9")))


def test_a_pods_shuffled_gpus_keep_their_faults_and_a_busy_one_is_skipped(simulate, monkeypatch):
    first, second, third = simulate(None, Fault.STUCK_BIT, None)
    seen = [replace(gpu, gpu=replace(gpu.gpu, index=place)) for place, gpu in enumerate([second, third, first])]
    seen[1] = replace(seen[1], busy=True)
    monkeypatch.setenv(SIMULATED_GPUS_VARIABLE, msgspec.json.encode(seen).decode())
    rows = run_test(spec_for("mem", inventory=Inventory(count=3, granted=3))).gpus

    assert [(row.gpu.index, row.gpu.uuid) for row in rows] == [
        (n, g.gpu.uuid) for n, g in enumerate([first, second, third])
    ]
    assert verdicts(rows) == ["pass", "fail", "skipped"]


def test_fewer_gpus_than_expected_no_gpu_and_no_action_that_applies_never_pass(simulate):
    simulate(None)
    assert verdicts(run_test(spec_for("mem", inventory=Inventory(expected=2))).gpus) == ["pass", "fail"]
    assert verdicts(run_test(spec_for("peer")).gpus) == ["skipped"]
    simulate()
    assert verdicts(run_test(spec_for("mem", inventory=Inventory(count=2, granted=2))).gpus) == ["error"] * 2


def test_a_hung_worker_is_killed_at_its_deadline_and_the_other_results_stand(simulate):
    simulate(Fault.HANG, None)
    checkpoints = []
    hung, sound = run_test(spec_for("quick", timeout_s=3, iterations=2), on_checkpoint=checkpoints.append).gpus
    assert (verdicts(hung.actions), verdicts(sound.actions)) == (["timeout"], ["pass"] * 4)
    assert sound.verdict == "interrupted"
    assert [checkpoint.verdict for checkpoint in checkpoints] == ["timeout"]
    assert not workers_of(psutil.Process())


def test_a_worker_that_will_not_die_does_not_hold_up_the_run(simulate, monkeypatch):
    simulate(Fault.HANG)
    # As the kernel does with a process that is stuck inside a driver.
    monkeypatch.setattr(os, "killpg", lambda group, signal: None)
    monkeypatch.setattr("gpuwb.runner.engine.child._DEATH_PATIENCE_S", 0.1)
    [row] = run_test(spec_for("mem", timeout_s=1, iterations=5, stop_on_failure=False)).gpus
    assert verdicts(row.actions) == ["timeout"]
    assert "could not be killed" in row.reason
    wait_for(lambda: not workers_of(psutil.Process()))


def test_stopping_keeps_a_failure_already_found_and_interrupts_the_rest(simulate):
    simulate(Fault.HANG, Fault.STUCK_BIT)
    stop, checkpoints = threading.Event(), []
    spec = spec_for("mem", timeout_s=3600)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_test, spec, stop=stop, on_checkpoint=checkpoints.append)
        try:
            [checkpoint] = wait_for(lambda: checkpoints)
        finally:
            stop.set()
        record = running.result(timeout=30)

    assert (checkpoint.origin, record.origin) == (Origin.CHECKPOINT, Origin.RUNNER)
    assert verdicts(checkpoint.gpus) == verdicts(record.gpus) == ["interrupted", "fail"]
    assert not workers_of(psutil.Process())
    assert verdicts(run_test(spec, stop=stop).gpus) == ["interrupted"] * 2


def test_a_callback_that_raises_leaves_no_worker(simulate):
    simulate(Fault.HANG, None)

    def interrupt(progress):
        if progress.verdict:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_test(spec_for("mem", timeout_s=3600), on_progress=interrupt)
    assert not workers_of(psutil.Process())


def test_a_worker_stuck_in_a_library_dies_with_a_runner_that_is_killed(machine):
    machine.add_nvidia("hang")
    script = """
from gpuwb.runner.engine.run import run_test
from tests.run_specs import gemm, spec_for
run_test(spec_for([gemm("fp32")], "cuda"))
"""
    runner = subprocess.Popen([sys.executable, "-c", script], cwd=ROOT)
    try:
        wait_for(lambda: "eventSynchronize" in dict(machine.calls(0)))
        [worker] = workers_of(psutil.Process(runner.pid))
        assert os.getpgid(worker.pid) == worker.pid
    finally:
        runner.kill()
        runner.wait()

    def is_dead():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(is_dead, 20)


def test_progress_carries_telemetry_and_then_the_verdict(simulate):
    simulate(None)
    heard = []
    record = run_test(spec_for("mem"), on_progress=heard.append)
    assert [progress.verdict for progress in heard] == [*[None] * (len(heard) - 1), "pass"]
    samples = [progress.telemetry for progress in heard[:-1] if progress.telemetry]
    assert tuple(samples) == record.gpus[0].actions[0].telemetry
    assert samples[0].temperature_c < samples[-1].temperature_c


def test_burn_in_keeps_bounded_telemetry_and_its_record_survives_json(simulate):
    simulate(None, None)
    record = run_test(spec_for("burn_in"))
    assert (record.verdict, record.simulated) == ("pass", True)
    assert max(len(result.telemetry) for result in record.gpus[0].actions) <= MOST_SAMPLES
    assert msgspec.json.decode(msgspec.json.encode(record), type=Record) == record


def test_the_processor_is_really_tested():
    actions = [gemm("fp64"), gemm("fp16"), gemm("fp8"), brief("memory", share=0.1), brief("pcie"), brief("power")]
    record = run_test(spec_for(actions, "cpu"))
    [row] = record.gpus
    assert verdicts(row.actions) == ["pass", "pass", "not_applicable", "pass", "not_applicable", "not_applicable"]
    assert (row.gpu, record.simulated) == (list_gpus(Backend.CPU)[0], False)
    errors = measured(row.actions[0], "new_uncorrectable_errors")
    assert (errors.value, errors.note) == (None, "a processor has no such sensor")


def test_the_processor_takes_a_modest_share_of_what_its_cgroup_has_left(tmp_path):
    pod = {"memory.max": 200 << 20, "memory.current": 150 << 20, "memory.stat": f"inactive_file {50 << 20}\n"}
    write_files(tmp_path / "sys/fs/cgroup/pod", pod | {"app/memory.max": "max", "app/memory.current": 1})
    write_files(tmp_path, {"proc/self/cgroup": "0::/pod/app\n"})
    assert memory_allowance(tmp_path) == 25 << 20


def test_the_runner_itself_imports_neither_numpy_nor_a_gpu_library():
    script = """
import sys, gpuwb.runner.engine.run, gpuwb.devices.binding
print({"numpy", "cupy", "pynvml"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
