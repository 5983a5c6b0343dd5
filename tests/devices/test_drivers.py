"""Finding GPUs and reading their sensors: the real NVML binding over a fake library, and AMD's sysfs."""

import struct
import subprocess
import sys

import msgspec
import pytest

from gpuwb.devices import amd
from gpuwb.devices.binding import binding_variables
from gpuwb.errors import UsageError
from gpuwb.model.recipes.limits import bounds_for
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.records import Cause, Counters, Link, Origin, Sample
from gpuwb.runner.engine import executor
from gpuwb.runner.engine.discovery import discover_gpus
from gpuwb.runner.engine.run import list_gpus, preflight, run_test
from tests.devices.fakes.machine import write_files
from tests.run_specs import H100, brief, spec_for, verdicts

READ_SENSORS = """
import msgspec, sys
from gpuwb.devices.drivers import find_gpus, open_sensors
sensors = [open_sensors(seen.gpu) for seen in find_gpus()]
sys.stdout.buffer.write(msgspec.json.encode([(one.sample(0), one.counters(), one.link()) for one in sensors]))
"""


def readings():
    output = subprocess.check_output([sys.executable, "-c", READ_SENSORS])
    return msgspec.json.decode(output, type=list[tuple[Sample, Counters, Link]])


@pytest.mark.parametrize(("status", "cause"), [(9, "driver is not loaded"), (18, "differ in version")])
def test_no_usable_driver_is_said_in_plain_words_and_recorded(machine, status, cause):
    machine.set_nvml(99, start=f"!{status}")
    spec = spec_for("quick", "cuda")
    with pytest.raises(UsageError, match=f"no GPU was found: .*{cause}.*--device cpu.*--device sim"):
        preflight(spec)
    record = run_test(spec)
    assert (record.verdict, record.origin) == ("error", Origin.RUNNER)
    assert cause in record.gpus[0].reason


def test_one_failing_query_leaves_the_rest_read(machine):
    absent = dict.fromkeys(("corrected", "uncorrected", "remapped", "serial"))
    machine.add_nvidia(**absent, power_mw="!999", retired_of_each_cause=2, retirement_pending=1)
    machine.add_nvidia(clock_reasons=0x1 | 0x4 | 0x40, temperature=0, field_161_17=2**40, field_162_3=1)
    (sample, counters, link), (other_sample, other_counters, _) = readings()

    assert sample == Sample(0, temperature_c=61, power_w=None, clock_mhz=1755, slowdown=())
    assert (counters.uncorrectable_errors, counters.retired_pages, counters.repair_pending) == (None, 4, True)
    assert counters.unread["uncorrectable_errors"] == "Not Supported"
    assert counters.nvlink_errors is None, "a field that failed reads as 0 unless its own status is checked"
    assert link == Link(generation=5, width=16, max_generation=5, max_width=16)
    assert (other_sample.temperature_c, other_sample.slowdown) == (None, ("power_cap", "hardware_thermal"))
    assert other_counters.nvlink_errors == 2**40 + 1


def test_power_limits_links_and_flags_are_read_from_nvml(machine):
    # Active, asleep, inactive, and with its traffic disabled.
    states = {f"field_165_{link}": state for link, state in enumerate((1, 2, 0, 3))}
    machine.add_nvidia(**states, power_limit_mw=200_000, field_230_0=1, sram_threshold_exceeded=1, ecc=0)
    machine.add_nvidia(link_0=1, link_1=0, field_230_0=0, sram_threshold_exceeded=0, ecc=0, default_ecc=0)
    machine.add_nvidia(default_power_limit_mw=None, ecc=None)
    bad, old, bare = discover_gpus(Backend.CUDA)

    def flags(seen):
        names = ("nvlinks_up", "nvlinks_down", "recovery_action", "sram_threshold_exceeded", "ecc_off")
        return [getattr(seen.counters, name) for name in names]

    assert (bad.gpu.power_limit_w, bad.gpu.default_power_limit_w, bare.gpu.default_power_limit_w) == (200, 700, None)
    assert flags(bad) == [2, (2, 3), 1, True, True]
    assert flags(old) == [1, (1,), 0, False, False]
    assert flags(bare) == [None, (), None, False, False]


@pytest.mark.parametrize(("on_bus", "verdict"), [(1, "pass"), (8, "fail")])
def test_dead_links_are_excused_by_the_machines_gpus_not_by_those_that_are_visible(machine, on_bus, verdict):
    machine.add_nvidia(name=H100, **{f"field_165_{link}": 0 for link in range(18)})
    for place in range(on_bus):
        files = {"vendor": "0x10de", "device": "0x2330"}
        write_files(machine.folder / f"sys/bus/pci/devices/0000:{0x1A + place:02x}:00.0", files)
    assert run_test(spec_for([brief("memory")], "cuda")).verdict == verdict


def test_the_narrowest_hop_above_a_cards_switch_is_read(machine):
    machine.add_nvidia()
    folder = machine.folder / "sys/devices/pci0000:00"
    for port, speed, width in (("root", 16, 8), ("up", 16, 8), ("down", 32, 16), ("gpu", 32, 16)):
        write_files(
            folder := folder / port, {"current_link_speed": f"{speed}.0 GT/s PCIe", "current_link_width": width}
        )
    (machine.folder / "sys/bus/pci/devices").mkdir(parents=True)
    (machine.folder / "sys/bus/pci/devices/0000:1a:00.0").symlink_to(folder)
    [(_, _, link)] = readings()
    assert (link.generation, link.width, link.uplink_generation, link.uplink_width) == (5, 16, 4, 8)


def gpu_metrics(revision, ticks, links):
    """Field by field, as kgd_pp_interface.h declares them, with the compiler's own padding."""
    if revision == 9:
        attributes = [(0, "H", [70]), *((9 + n, "I", [count]) for n, count in enumerate(ticks)), (31, "H", links)]
        listed = (
            struct.pack(f"<Q{len(values)}{kind}", "BbHhI".index(kind) << 20 | key << 10 | len(values), *values)
            for key, kind, values in attributes
        )
        return struct.pack("<HBBi", 0, 1, 9, len(attributes)) + b"".join(listed)
    clocks = [0] * (2 if revision == 6 else 3)
    head = struct.pack(f"@HBB6H{len(clocks)}Q6I", 0, 1, revision, *[70] * 6, *clocks, *ticks)
    return head + struct.pack("@I4H2I5Q2I16Q8H", *[0] * 30, *links)


@pytest.mark.parametrize(("revision", "up", "down"), [(6, None, ()), (7, 6, (3,)), (8, 6, (3,)), (9, 6, (3,))])
def test_amds_throttling_and_links_are_read_from_each_version_of_its_table(machine, revision, up, down):
    table = gpu_metrics(revision, [1000, 1, 900, 2, 3, 2**32 - 1], [2, 1, 1, 0, 1, 1, 1, 1])
    for content in (table, table[:30], table[:3] + b"\x63" + table[4:]):
        machine.add_amd(files={"gpu_metrics": content})
    whole, *unread = (seen.counters for seen in amd.find_gpus())
    assert whole.throttle_ticks == {"all": 1000, "prochot": 1, "socket_thm": 2, "vr_thm": 3}
    assert (whole.nvlinks_up, whole.nvlinks_down) == (up, down)
    assert [(one.throttle_ticks, one.nvlinks_up) for one in unread] == [({}, None)] * 2


def test_an_amd_virtual_function_is_known_by_its_pci_id_and_its_cap_and_ecc_are_read(machine):
    changes = {"hwmon/hwmon4/power1_cap": 300_000_000, "ras/features": "feature mask: 0x3fffe"}
    machine.add_amd(files=changes | {"product_name": None, "device": "0x74b5"})
    machine.add_amd()
    capped, sound = amd.find_gpus()
    assert bounds_for("bf16_rate", capped.gpu).fail_below == 196.05
    assert (capped.gpu.power_limit_w, capped.gpu.default_power_limit_w) == (300, 750)
    assert (capped.counters.ecc_off, sound.counters.ecc_off) == (True, False)


def test_a_lost_a_busy_and_an_unopenable_gpu_each_get_their_row_and_no_worker(machine):
    lost = machine.add_nvidia(all="!15")
    machine.add_nvidia(memory_used=77 << 30)
    machine.add_nvidia(all="!999")
    listed = {"0000:1a:00.0/information": f"Model: \t NVIDIA Testcard\nGPU UUID: \t {lost}\n"}
    listed |= {f"0000:{bus}:00.0/information": "Model: \t Unknown\nGPU UUID: \t GPU-????" for bus in ("1b", "1c")}
    write_files(machine.folder / "proc/driver/nvidia/gpus", listed)
    rows = run_test(spec_for("quick", "cuda")).gpus

    assert verdicts(rows) == ["fail", "skipped", "error"]
    assert (rows[0].cause, rows[0].gpu.uuid, rows[0].gpu.pci) == (Cause.LOST, lost, "0000:1a:00.0")
    assert "78848 MiB of its memory is in use" in rows[1].reason
    assert not any(machine.calls(index) for index in range(3))


def test_only_granted_gpus_are_listed(machine, monkeypatch):
    uuids = [machine.add_nvidia(), machine.add_nvidia(all="!4"), machine.add_nvidia(), machine.add_nvidia()]
    assert [gpu.index for gpu in list_gpus(Backend.CUDA)] == [0, 2, 3]
    # CUDA numbers only the GPUs that it can open, and reads no further than a name that it does not know.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"1,{uuids[3]},-1,0")
    assert [gpu.uuid for gpu in list_gpus(Backend.CUDA)] == [uuids[2], uuids[3]]


def test_a_lost_gpu_leaves_the_sensors_of_the_others_readable(machine):
    machine.add_nvidia(uuid="!15")
    machine.add_nvidia(uncorrected=3)
    _, (sample, counters, _) = readings()
    assert (sample.power_w, counters.uncorrectable_errors) == (690, 3)


def test_a_gpu_that_gives_no_memory_figure_is_in_use_if_a_process_runs_on_it(machine):
    for processes in (0, 1):
        machine.add_nvidia(memory_total=None, processes=processes)
    assert [seen.in_use for seen in discover_gpus(Backend.CUDA)] == ["", "a process is running on it"]


@pytest.mark.parametrize("setting", ["ACTIVE_THREAD_PERCENTAGE=10", "PIPE_DIRECTORY=/mps/nvidia.com/gpu/pipe"])
def test_a_share_of_a_gpu_under_mps_is_not_held_to_the_cards_limits(machine, monkeypatch, setting):
    machine.add_nvidia(name=H100)
    monkeypatch.setenv(*f"CUDA_MPS_{setting}".split("="))
    [gpu] = list_gpus(Backend.CUDA)
    assert (gpu.model, gpu.power_limit_w, bounds_for("fp16_rate", gpu)) == (f"{H100} (MPS share)", None, None)


@pytest.mark.parametrize("percentage", ["", "100", "100.0"])
def test_a_gpu_that_mps_gives_whole_keeps_its_limits(machine, monkeypatch, percentage):
    machine.add_nvidia(name=H100)
    monkeypatch.setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", percentage)
    assert list_gpus(Backend.CUDA)[0].model == H100


def test_a_stalled_driver_does_not_hang_the_search_for_gpus(machine):
    machine.add_nvidia(name="stall")
    with pytest.raises(UsageError, match="did not answer"):
        discover_gpus(Backend.CUDA, patience_s=0.5)


def test_a_driver_that_stalls_under_load_does_not_hang_the_run(machine, monkeypatch):
    monkeypatch.setattr(executor, "_DRIVER_PATIENCE_S", 0.5)
    machine.add_nvidia(under_load={"all": "stall"})
    [row] = run_test(spec_for([brief("gemm", precision="fp32", size=64), brief("memory")], "cuda")).gpus
    assert verdicts(row.actions) == ["warn", "warn"]
    assert "The driver stalled" in row.reason


def test_amd_gpus_are_named_and_read_from_sysfs(machine):
    machine.add_amd()
    hot = {"hwmon/hwmon4/temp2_input": 101_000, "ras/gpu_vram_bad_pages": "0x00000001 : 0x00001000 : P\n"}
    machine.add_amd(files=hot | {"current_link_speed": "8.0 GT/s PCIe", "mem_info_vram_used": 9 << 30})
    machine.add_amd(files=dict.fromkeys(("ras/umc_err_count", "ras/gfx_err_count", "pp_dpm_sclk")))
    sound, busy, _ = discover_gpus(Backend.CUDA)
    (sample, counters, _), (hot_sample, hot_counters, link), (bare_sample, bare_counters, _) = readings()

    assert (sound.gpu.uuid, sound.gpu.kfd_id, sound.gpu.pci) == ("GPU-00c0ffee00000000", "35824", "0000:1a:00.0")
    assert (sound.gpu.power_limit_w, sound.in_use, bool(busy.in_use)) == (750, "", True)
    assert sample == Sample(0, temperature_c=64, power_w=741, clock_mhz=2100, slowdown=())
    assert (counters.corrected_errors, counters.uncorrectable_errors, counters.repair_pending) == (8, 0, False)
    assert (hot_sample.slowdown, hot_counters.repair_pending, link.generation) == (("thermal",), True, 3)
    assert (bare_sample.clock_mhz, bare_sample.power_w, bare_counters.uncorrectable_errors) == (None, 741, None)


def test_an_mi300s_aca_counters_are_read_and_a_sum_is_never_partial(machine):
    files = dict.fromkeys(("ras/umc_err_count", "ras/gfx_err_count")) | {"ras/aca_umc": "ue: 1\nce: 5\nde: 2\n"}
    machine.add_amd(files=files | {"ras/aca_xgmi_wafl": "ue: 4\nce: 0\nde: 0\n"})
    machine.add_amd(files={"ras/umc_err_count": "Query currently inaccessible\n"})
    # The kernel answers a query that fails with EINVAL.
    machine.add_amd(files={"ras/umc_err_count": None, "ras/umc_err_count/unreadable": ""})
    machine.add_amd(files={"ras/umc_err_count": "ue: 3\nce: 0\n", "ras/mp0_err_count/unreadable": ""})
    aca, resetting, failing, partly_mute = (seen.counters for seen in amd.find_gpus())
    assert (aca.uncorrectable_errors, aca.corrected_errors, aca.nvlink_errors) == (7, 5, 4)
    assert (resetting.uncorrectable_errors, resetting.corrected_errors) == (None, None)
    assert (failing.uncorrectable_errors, partly_mute.uncorrectable_errors) == (None, 3)


def test_an_amd_cards_link_is_the_one_above_its_own_switch(machine):
    machine.add_amd()
    port = machine.folder / "sys/devices/pci0000:00/port"
    slot = {"vendor": "0x1022", "max_link_speed": "16.0 GT/s PCIe", "max_link_width": 255}
    edge = {"vendor": "0x1002", "current_link_speed": "8.0 GT/s PCIe", "current_link_width": 4}
    write_files(port, slot)
    write_files(port / "up", edge | {"max_link_speed": "32.0 GT/s PCIe", "max_link_width": 16, "down/vendor": "0x1002"})
    device = machine.folder / "sys/class/drm/renderD128/device"
    device.symlink_to(device.rename(port / "up/down/gpu"))
    [seen] = amd.find_gpus()
    assert amd.open_sensors(seen.gpu).link() == Link(generation=3, width=4, max_generation=4, max_width=16)


@pytest.mark.parametrize("shift", [0, 28])
def test_a_later_partition_is_read_from_its_card_and_only_its_own_tenant_makes_it_busy(machine, shift):
    machine.add_amd(files={"current_compute_partition": "CPX", "mem_info_vram_used": 40 << 30})
    system = machine.folder / "sys"
    kfd, device = system / "devices/virtual/kfd/kfd", system / "class/drm/renderD128/device"
    for folder in ("bus/pci/devices", "devices/platform/amdgpu_xcp.2"):
        (system / folder).mkdir(parents=True)
    device.rename(system / "bus/pci/devices/0000:1a:00.0")
    device.symlink_to(system / "devices/platform/amdgpu_xcp.2")
    facts = f"unique_id 7\nlocation_id {0x1A00 | 3 << shift}\ndrm_render_minor 128\n"
    write_files(kfd, {"topology/nodes/9/properties": facts, "proc/41/vram_111": 40 << 30, "proc/41/vram_35824": 0})

    [seen] = amd.find_gpus()
    assert (seen.gpu.uuid, seen.gpu.model) == ("GPU-0000000000000007-3", "AMD Instinct Testcard (partition)")
    assert (seen.in_use, seen.counters.corrected_errors) == ("", 8)
    write_files(kfd, {"proc/42/vram_35824": 1 << 30})
    assert amd.find_gpus()[0].in_use


def test_amd_gpus_are_granted_in_the_runtimes_order_and_by_hips_variable_too(machine, monkeypatch):
    for _ in range(3):
        machine.add_amd()
    nodes = machine.folder / "sys/devices/virtual/kfd/kfd/topology/nodes"
    (nodes / "11").rename(nodes / "2")
    for variable, value, indexes in (("ROCR_VISIBLE_DEVICES", "2,0", [1, 2]), ("HIP_VISIBLE_DEVICES", "1", [2])):
        monkeypatch.setenv(variable, value)
        assert [gpu.index for gpu in list_gpus(Backend.CUDA)] == indexes


def test_an_amd_gpu_with_no_id_is_bound_by_its_place_among_those_that_can_be_read(machine):
    for unique_id in (None, None, 0):
        machine.add_amd(unique_id=unique_id)
    (machine.folder / "sys/devices/virtual/kfd/kfd/topology/nodes/9/properties").unlink()
    with_id, without = (seen.gpu for seen in amd.find_gpus())
    assert binding_variables([without, with_id])["ROCR_VISIBLE_DEVICES"] == "1,GPU-00c0ffee00000001"
