"""For each kind of public report: a faulty machine's file in a layout of its own, and a sound machine's twin."""

import gzip
import json
from typing import NamedTuple

from tests.health.texts import UUIDS, dcgm, quiet_page, smi, xid_line
from tests.health.tool_output import (
    A100_PCIE,
    H100,
    amd_smi,
    bug_report,
    dcgmi_nvlinks,
    described,
    diag_table,
    fabric,
    gpu_exporter,
    health_table,
    ibstat,
    ibstatus,
    kernel,
    nccl,
    node_yaml,
    smi_csv,
    smi_nvlinks,
    smi_query,
    smi_table,
    volatile,
)

PCI = "0000:2b:00.0"
UP, UNUSED = ("Active", "LinkUp", 200, "InfiniBand"), ("Down", "Disabled", 40, "Ethernet")
REMAP_FAILED = "GPU 1 had uncorrectable memory errors and row remapping failed."
REMAP_PENDING = "GPU 1 had memory errors and row remappings are pending"
BOOT, XID_119 = "Linux version 5.15.0-1", xid_line(119, pci="0000:2b:00", prefix="").strip()
PLUGIN = "2030/03/04 01:02:03 Registered device plugin for 'nvidia.com/gpu' with Kubelet\n"
ECC = "ecc.errors.uncorrected.volatile.total"


class Kind(NamedTuple):
    faulty: str | bytes
    # Of the only row that has a fault: its GPU's index, or else its address, UUID or node; its state; some of its text.
    expected: tuple[object, str, str]
    sound: str | bytes


def watch(code, model):
    return quiet_page(2, modelName=model) + dcgm(
        "DCGM_EXP_GPU_HEALTH_STATUS", 20, 1, modelName=model, health_watch="NVLINK", health_error_code=code
    )


def sentinel(kind, message, status="True"):
    return node_yaml(kind, status, f"{kind}IsNotHealthy", f"{message} Recommended Action=COMPONENT_RESET;")


def amdgpu(*messages):
    return kernel(*(f"amdgpu {PCI}: amdgpu: {message}" for message in messages))


def aer(severity):
    return kernel(f"nvidia {PCI}: PCIe Bus Error: severity={severity}, type=Transaction Layer, (Receiver ID)")


def hami(count):
    cards = [{"id": uuid, "count": count, "devmem": 24576, "type": "NVIDIA A10"} for uuid in UUIDS[:2]]
    return node_yaml(**{"hami.io/node-nvidia-register": json.dumps(cards)})


KINDS = {
    "fabric-in-progress": Kind(
        smi_query(fabric(), fabric("Not Started", "N/A")),
        (1, "warning", "not registered"),
        smi_query(fabric("N/A", "N/A")),
    ),
    "fabric-status-failed": Kind(
        smi_csv("fabric.status", "Success", "Timeout"),
        (1, "unhealthy", "timeout"),
        smi_csv("fabric.status", "Success", "[N/A]"),
    ),
    "fabric-health-unhealthy": Kind(
        smi_query({}, fabric(**{"Route Unhealthy": "True"})),
        (1, "unhealthy", "fabric is unhealthy"),
        smi_query(
            fabric(
                Summary="Healthy", Bandwidth="Full", **{"Route Unhealthy": "False", "Incorrect Configuration": "None"}
            )
        ),
    ),
    "ecc-corrected-storm": Kind(
        quiet_page() + dcgm("ECC_SBE_VOL_TOTAL", "2.2e+09", 1),
        (1, "warning", "2,200,000,000"),
        quiet_page() + dcgm("ECC_SBE_VOL_TOTAL", 900) + dcgm("ECC_SBE_VOL_TOTAL", 2147483634, 1),
    ),
    "diag-pass-no-allocation": Kind(
        diag_table("Fail", "Couldn't allocate at least 75.0% of GPU memory on GPU 1"),
        (1, "warning", "Couldn't allocate"),
        diag_table("Pass", "Allocated 83214385152 bytes (97.9%)", "Info"),
    ),
    "diag-pass-suppressed-error": Kind(
        diag_table("Pass", f"Suppressed error: {REMAP_FAILED}", "Info"), (1, "unhealthy", "remapped"), diag_table()
    ),
    "node-nvsentinel": Kind(
        sentinel("GpuMemWatch", f"ErrorCode:DCGM_FR_ROW_REMAP_FAILURE GPU:1 PCI:{PCI}"),
        (1, "unhealthy", "remapped"),
        sentinel("SysLogsXIDError", f"ErrorCode:119 {XID_119}", "False"),
    ),
    "node-aks-detector": Kind(
        described(condition="GPUXIDErrors True GPUXIDErrors Found XID 79 in the log"),
        ("n1", "unhealthy", "XID 79"),
        described(condition="GPUXIDErrors False NoXIDErrors Found XID 79 in the log"),
    ),
    "node-amd-detector": Kind(
        node_yaml("AMDGPUXgmi", "True", "Down", resource="amd.com/gpu"),
        ("n1", "unhealthy", "AMDGPUXgmi"),
        node_yaml("AMDGPUHealthy", "True", resource="amd.com/gpu"),
    ),
    "bug-report": Kind(
        bug_report(smi_query({}, volatile(4)), smi_nvlinks(H100, "U" * 18, "U" * 18), ibstat(UP)),
        (1, "unhealthy", "uncorrectable"),
        bug_report(
            "  journalctl -b -0:\n" + kernel("NVRM: loading", time="Mar 04 09:00:00"),
            "  journalctl -b -1:\n" + kernel(XID_119, time="Mar 04 08:00:00"),
            smi_query({}, {}),
        ),
    ),
    "amdgpu-ras": Kind(
        amdgpu("2 uncorrectable hardware errors detected in gfx block"),
        (PCI, "unhealthy", "amd-smi reset"),
        amdgpu(
            "0 uncorrectable hardware errors detected in gfx block", "3 correctable hardware errors detected in umc"
        ),
    ),
    "amdgpu-reset": Kind(
        amdgpu("GPU reset begin!", "GPU reset(2) failed"),
        (PCI, "unhealthy", "could not reset"),
        amdgpu("ring gfx_0.0.0 uses VM inv eng 0 on hub 0", "RAS INFO: ras initialized successfully"),
    ),
    "reset-required": Kind(
        kernel(f"NVRM: GPU {PCI}: Check failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062)"),
        (PCI, "unhealthy", "reset"),
        kernel("NVRM: nvCheckOkFailedNoLog: Check failed: Out of memory [NV_ERR_NO_MEMORY] (0x00000051)"),
    ),
    "xid-caused-by": Kind(
        kernel(xid_line(45, "Ch 00000008 caused by previous Xid 79", "0000:2b:00", "").strip()),
        (PCI, "unhealthy", "XID 79"),
        kernel(f"NVRM: GPU at PCI:0000:2b:00: {UUIDS[1]}", "app: caused by previous Xid 79"),
    ),
    "mlx5-tx-timeout": Kind(
        kernel("mlx5_core 0000:3a:00.0: poll_health:971:(pid 0): device's health compromised - reached miss count"),
        ("n1", "warning", "0000:3a:00.0"),
        kernel(
            "mlx5_core 0000:3a:00.0: Port module event: module 0, Cable unplugged",
            "e1000e 0000:01:00.0 eth0: TX timeout detected",
        ),
    ),
    "pcie-aer-fatal": Kind(aer("Uncorrectable (Fatal)"), (PCI, "unhealthy", "fatal PCIe"), aer("Corrected")),
    "imex-not-in-use": Kind(
        watch("DCGM_FR_IMEX_UNHEALTHY", "NVIDIA GB200"),
        (1, "warning", "nvidia-imex"),
        watch("DCGM_FR_IMEX_UNHEALTHY", "NVIDIA B200"),
    ),
    "node-eks-imex": Kind(
        node_yaml("AcceleratedHardwareReady", "False", "DCGMHealthCode80"),
        ("n1", "unhealthy", "remapped"),
        node_yaml("AcceleratedHardwareReady", "False", "DCGMHealthCode122", model="NVIDIA-H100-80GB-HBM3"),
    ),
    "nvlink-down-no-bridge": Kind(
        watch("DCGM_FR_NVLINK_DOWN", H100), (1, "unhealthy", "NVLinks"), watch("DCGM_FR_NVLINK_DOWN", "NVIDIA H100 NVL")
    ),
    "diag-nonfatal-xid": Kind(
        diag_table("Fail", "While the test ran on this card: Detected XID 145 for GPU 1"),
        (1, "warning", "XID 145"),
        diag_table("Skip"),
    ),
    "diag-remap-pending": Kind(
        diag_table("Fail", REMAP_PENDING, category="Deployment"),
        (1, "warning", "waits for a reset"),
        diag_table(category="Deployment"),
    ),
    "xid-earlier-boot": Kind(
        kernel(XID_119)
        + "-- Reboot --\n"
        + kernel(BOOT, time="2030-03-01T00:00:00+0100")
        + kernel("up", time="2030-03-01T00:00:00+0100"),
        (PCI, "unhealthy", "XID 119"),
        kernel(BOOT, time="2030-03-05T00:00:00+0100") + kernel(XID_119),
    ),
    "host-starts-with-digit": Kind(
        kernel("NVRM: Assertion failed: [NV_ERR_RESET_REQUIRED]", host="10.1.2.3")
        + kernel("NVRM: loading", host="10.1.2.4"),
        ("10.1.2.3", "unhealthy", "reset"),
        kernel(XID_119, host="4u-a") + kernel(BOOT, time="2030-03-05T00:00:00+0100", host="4u-a"),
    ),
    "smi-query-text": Kind(
        smi_query({}, {"ECC Errors": {"Volatile": {"Double Bit": {"Device Memory": 2, "Total": 2}}}}),
        (1, "unhealthy", "loaded: 2"),
        smi_query({"Clocks Event Reasons Counters": {"SW Thermal Slowdown": "1 us"}}),
    ),
    "smi-table": Kind(smi_table(0, 12), (1, "unhealthy", "loaded: 12"), smi_table(0, "N/A", "Off")),
    "smi-csv": Kind(smi_csv(ECC, 0, 5), (1, "unhealthy", "loaded: 5"), smi_csv(ECC, 0, "[N/A]")),
    "nvlink-status": Kind(
        smi_nvlinks(H100, "U" * 18, "U" * 16 + "DD"),
        (1, "unhealthy", "16, 17"),
        smi_nvlinks(A100_PCIE, "U" * 12, "U" * 12, "D" * 12),
    ),
    "dcgmi-nvlink": Kind(
        dcgmi_nvlinks("UUUU__", "UDUU__"), (1, "warning", "3 of 4"), dcgmi_nvlinks("UUDD", "UUDD", "XXXX")
    ),
    "diag-table": Kind(
        diag_table("Fail", "Found 3 faulty memory elements on GPU 1"), (1, "unhealthy", "3 faulty"), diag_table()
    ),
    "health-table": Kind(
        health_table("Failure", "A corrupt InfoROM has been detected"), (1, "unhealthy", "InfoROM"), health_table()
    ),
    "amd-smi-ecc": Kind(amd_smi("json", 0, 3), (1, "unhealthy", "amd-smi reset"), amd_smi("csv", 0, "N/A")),
    "device-plugin-log": Kind(
        f"{PLUGIN}XidCriticalError: Xid=48 on Device=nvidia1, uuid={UUIDS[1]}, the device will go unhealthy.\n",
        (UUIDS[1], "unhealthy", "XID 48"),
        f"'nvidia.com/gpu' device marked unhealthy: {UUIDS[1]}\n{PLUGIN}",
    ),
    "gpu-exporter-page": Kind(
        gpu_exporter("remapped_rows_failure", 0, 1),
        (1, "unhealthy", "remapped"),
        gpu_exporter("remapped_rows_correctable", 0, 1),
    ),
    "describe-node-health": Kind(
        described("n0") + described(allocatable=2), ("n1", "unhealthy", "2 of 4"), described()
    ),
    "bug-report-packed": Kind(
        gzip.compress(bug_report("").encode()) + gzip.compress(smi_query({}, volatile(1)).encode()),
        (1, "unhealthy", "uncorrectable"),
        gzip.compress(bug_report(smi()).encode()),
    ),
    "ibstat-port-down": Kind(
        ibstatus(UP, ("Init", "LinkUp", 200, "InfiniBand")), (None, "warning", "mlx5_1"), ibstat(UP, UP, UNUSED)
    ),
    "ibstatus-low-rate": Kind(
        ibstat(UP, ("Active", "LinkUp", 100, "InfiniBand"), UP),
        (None, "warning", "mlx5_1"),
        ibstatus(UP, UP, UP, *[("Active", "LinkUp", 100, "InfiniBand")] * 2, ("Active", "LinkUp", 25, "Ethernet")),
    ),
    "nccl-wrong-values": Kind(nccl(230, wrong=9), ("n1", "unhealthy", "wrong values"), nccl(230)),
    "nccl-low-bandwidth": Kind(
        nccl(20),
        ("n1", "warning", "20 GB/s"),
        nccl(20, size=1 << 20) + nccl(20, ratio=0.875) + nccl(20, hosts=["n1", "n2"] * 4) + nccl(20, model=A100_PCIE),
    ),
}
# For `gpuwb nodes`: each file, with its GPUs and capacity.
NODE_KINDS = {
    "hami-split": [(hami(10), 2, 20), (hami(1), 20, 20)],
    "describe-node-list": [
        (described(), 4, 4),
        (
            described(
                capacity=40, allocatable=40, annotation=f"hami.io/node-nvidia-register:\n{' ' * 22}{UUIDS[0]},10,24..."
            ),
            4,
            40,
        ),
    ],
}
