"""Files in which one piece of evidence could hide, or wrongly add to, another."""

import pytest

import gpuwb
from tests.health.kinds import BOOT, ECC, PCI, PLUGIN, REMAP_PENDING, UP, XID_119, aer, amdgpu
from tests.health.texts import UUIDS, dcgm, xid_line
from tests.health.tool_output import (
    A100_PCIE,
    H100,
    bug_report,
    dcgmi_nvlinks,
    described,
    diag_table,
    gpu_exporter,
    health_table,
    ibstat,
    kernel,
    nccl,
    node_yaml,
    smi_csv,
    smi_nvlinks,
    smi_query,
)

OLD, LATER = {"time": "2030-01-01T00:00:00Z"}, {"time": "2030-02-01T00:00:00Z"}
REBOOTED = kernel(XID_119, **OLD) + kernel(BOOT, **LATER)
XID_SERIES = f'nvidia_smi_xid_errors_total{{uuid="{UUIDS[0][4:]}",xid="79"}} 1\n'
WORST = {
    "a reset is required after a cured XID": (REBOOTED + kernel("NVRM: [NV_ERR_RESET_REQUIRED]"), "unhealthy"),
    "a cured XID is named as a cause again": (
        REBOOTED + kernel(xid_line(45, "caused by previous Xid 119", PCI, "").strip()),
        "unhealthy",
    ),
    "an old fatal error elsewhere": (
        kernel("pcieport 0000:40:01.0: AER: Uncorrected (Fatal) error received", **OLD)
        + kernel(BOOT, **LATER)
        + kernel(f"nvidia {PCI}: AER: can't recover"),
        "warning",
    ),
    "containment of a fatal error": (
        kernel("pcieport 0000:2a:01.0: DPC: ERR_FATAL detected", f"nvidia {PCI}: AER: can't recover"),
        "unhealthy",
    ),
    "a corrected error after a fatal one": (aer("Uncorrected (Fatal)") + aer("Corrected"), "unhealthy"),
    "a hang with no address": (
        kernel("[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring gfx timeout, signaled seq=1"),
        "warning",
    ),
    "a critical temperature": (amdgpu("ERROR: GPU over temperature range(SW CTF) detected!"), "unhealthy"),
    "a boot before the machine has its name": (kernel(XID_119, **OLD) + kernel(BOOT, host="localhost"), None),
    "another program quotes a cured XID": (f"2030-01-01T00:00:00Z n1 agent[7]: {XID_119}\n" + kernel(BOOT), None),
    "a cleared condition quotes an XID": (described(condition=f"SysLogsXIDError False Healthy {XID_119}"), None),
    "this boot's journal in a bug report": (
        bug_report(
            "journalctl -b -0:\n" + kernel(BOOT, time="Dec 20 01:00:00") + kernel(XID_119, time="Nov 09 01:00:00")
        ),
        "unhealthy",
    ),
    "an old boot's journal in a bug report": (bug_report("journalctl -b -1:\n" + kernel(XID_119)), None),
    "a bug report with no GPU": (bug_report("No devices were found\n"), "warning"),
    "a GPU that does not answer lspci": (
        bug_report("2b:00.0 3D controller: NVIDIA Corporation GH100 (rev ff)\n"),
        "unhealthy",
    ),
    "a mild incident before a grave one": (
        health_table("Failure", f"{REMAP_PENDING}, Something else is broken"),
        "unhealthy",
    ),
    "a failed fabric among the software tests": (
        diag_table("Fail", "Training completed with an error", category="Deployment"),
        "unhealthy",
    ),
    "a warning between two rows": (smi_csv(ECC, 0, 7).replace("\n7,", "\nWARNING: something\n7,"), "unhealthy"),
    "a corrupt InfoROM": (smi_query({}) + "WARNING: infoROM is corrupted at gpu 0000:1B:00.0\n", "unhealthy"),
    "one counter under two names": (
        "index, ecc.errors.corrected.volatile.dram, ecc.errors.corrected.volatile.device_memory\n0, 600000, 600000\n",
        None,
    ),
    "an XID on nvidia_gpu_exporter's page": (gpu_exporter("index", 0) + XID_SERIES, "unhealthy"),
    "slowdown as a mask": (dcgm("CLOCKS_EVENT_REASONS", 0x48), "warning"),
    "idle and a power cap as a mask": (smi_csv("clocks_event_reasons.active", "0x0000000000000005"), None),
    "a link down in the first of two runs": (
        smi_nvlinks(H100, "U" * 17 + "D") + smi_nvlinks(H100, "U" * 18),
        "unhealthy",
    ),
    "a port down in the first of two runs": (ibstat(("Down", "Polling", 10, "InfiniBand")) + ibstat(UP), "warning"),
    "another resource registers": (f"'nvidia.com/mig-1g' device marked unhealthy: {UUIDS[1]}\n{PLUGIN}", "unhealthy"),
    "millions of wrong values, and no last line": (nccl(230, "5e+08").rpartition("[1,0]")[0], "unhealthy"),
    "a list of XIDs": (node_yaml("XIDErrors", message="XID errors found: 31, 79"), "unhealthy"),
    "links down alike, and a baseboard's model": (
        dcgmi_nvlinks(*["U" * 14 + "DDDD"] * 2) + smi_csv("name", H100, H100),
        "unhealthy",
    ),
    "links down, and a PCIe card's model": (dcgmi_nvlinks("UU", "DD") + smi_csv("name", A100_PCIE, A100_PCIE), None),
    "IMEX, and a model that needs none": (health_table("Failure", "IMEX is down") + smi_csv("name", H100, H100), None),
}


@pytest.mark.parametrize("name", WORST)
def test_the_worst_state(tmp_path, name):
    text, expected = WORST[name]
    (tmp_path / "saved").write_text(text)
    states = set(gpuwb.read_health(tmp_path / "saved")["state"])
    assert states
    assert next((state for state in ("unhealthy", "warning") if state in states), None) == expected


@pytest.mark.parametrize(
    ("hosts", "line"),
    [
        (["10.1.2.3", "10.1.2.4"], XID_119),
        (["10.1.2.3", "10.1.2.4"], "NVRM: [NV_ERR_RESET_REQUIRED]"),
        (["gpu.east", "gpu.west"], "NVRM: [NV_ERR_RESET_REQUIRED]"),
    ],
)
def test_hosts_whose_names_begin_alike_keep_their_own_faults(tmp_path, hosts, line):
    (tmp_path / "saved").write_text("".join(kernel(line, host=host) for host in hosts))
    assert list(gpuwb.read_health(tmp_path / "saved")["node"]) == hosts
