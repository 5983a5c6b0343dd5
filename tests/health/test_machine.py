import msgspec
import pytest

import gpuwb
from gpuwb.health.sources.machine import read_machine
from gpuwb.model.gpus.simulated import Fault, simulated_gpu
from gpuwb.model.results.cases import Backend
from tests.commands import gpuwb as command
from tests.conftest import H100
from tests.health.cluster import states
from tests.health.texts import xid_line


def simulate(monkeypatch, *faults):
    cards = [simulated_gpu("lone", index, H100, fault and Fault(fault)) for index, fault in enumerate(faults)]
    monkeypatch.setenv("GPUWB_SIM_GPUS", msgspec.json.encode(cards).decode())


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Stands in for the machine's files, and runs a script in place of NVML's start in the child that asks it."""
    monkeypatch.setenv("GPUWB_POD_ROOT", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def install(start="raise pynvml.NVMLError(12)", files=None):
        script = f"import os, pynvml, time\ndef start(): {start}\npynvml.nvmlInit = start\n"
        for name, text in {"sitecustomize.py": script, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return install


def test_simulated_faults_that_a_driver_would_show(monkeypatch):
    simulate(monkeypatch, None, "lost", "ecc", "stuck-bit")
    assert list(gpuwb.local().health(device="sim")["state"]) == ["healthy", "unhealthy", "unhealthy", "healthy"]


def test_amds_counters_are_read_from_sysfs(driver):
    files = {}
    for index, errors in enumerate((0, 2)):
        topology = f"sys/devices/virtual/kfd/kfd/topology/nodes/{index}"
        files[f"{topology}/gpu_id"] = str(4000 + index)
        files[f"{topology}/properties"] = f"location_id {256 * (index + 1)}\ndrm_render_minor {index}\n"
        files[f"sys/class/drm/renderD{index}/device/ras/umc_err_count"] = f"ue: {errors}\nce: 5\n"
    driver(files=files)
    health = read_machine(Backend.CUDA, patience_s=60)
    assert states(health) == ["healthy", "unhealthy"]
    assert "/dev/kmsg" in health.problems[0]


def test_a_stalled_driver_is_left_and_the_kernel_log_still_speaks(driver):
    driver("time.sleep(300)", {"dev/kmsg": "6,1,5,-;booting\n" + xid_line(119, prefix="3,2,1000000,-;")})
    health = read_machine(Backend.CUDA, patience_s=0.5)
    assert states(health) == ["unhealthy", "unknown"]
    assert health.gpus[0].findings[0].xid == 119
    assert health.gpus[0].findings[0].time is not None
    assert "did not answer" in health.problems[0]


def test_the_lines_that_count_in_a_saved_log_count_here_too(driver):
    lines = ("amdgpu 0000:2b:00.0: amdgpu: GPU reset(2) failed", "mlx5_core 0000:3a:00.0 ens3: TX timeout detected")
    driver(files={"dev/kmsg": "".join(f"3,{number},1000000,-;{line}\n" for number, line in enumerate(lines))})
    found = [(row.gpu.pci, row.state) for row in read_machine(Backend.CUDA, patience_s=60).gpus]
    assert found == [("0000:2b:00.0", "unhealthy"), (None, "warning")]


@pytest.mark.parametrize(("start", "cause"), [("raise pynvml.NVMLError(12)", "no NVIDIA"), ("os._exit(9)", "status 9")])
def test_no_driver_is_unknown(driver, start, cause):
    driver(start)
    health = read_machine(Backend.CUDA, patience_s=60)
    assert states(health) == ["unknown"]
    assert cause in health.problems[0]


def test_local_triage_remembers_a_failed_test(monkeypatch):
    simulate(monkeypatch, "stuck-bit")
    command("check", "quick", "--device", "sim", status=1)
    found = gpuwb.local().triage(device="sim")
    assert found.state == "unhealthy"
    assert "quick failed on a simulated GPU" in str(found)
