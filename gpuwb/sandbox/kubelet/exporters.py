"""Each vendor's metrics exporter: its pod, and the page that it serves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuwb.model.gpus.simulated import Fault
from gpuwb.model.names import digest
from gpuwb.sandbox.kubelet.machine import Machine
from gpuwb.sandbox.kubelet.nodes import NVIDIA_DRIVER, memory_mib
from gpuwb.sandbox.kubelet.specs import Pod

# A series' name, help text, labels and value.
_Sample = tuple[str, str, dict[str, str], float]
_FALLEN_OFF = (79, "GPU has fallen off the bus")
_DOUBLE_BIT = (48, "Double Bit ECC Error")
# AMD's exporter gives no model name unless it is set to.
_AMD_PART_NUMBER = "102-G00000-00"


def _dcgm_samples(machine: Machine, index: int) -> Iterator[_Sample]:
    card, holders = machine.gpus[index], machine.holders(index)
    labels = {
        "gpu": str(index),
        "UUID": card.gpu.uuid or "",
        "pci_bus_id": f"0000{card.gpu.pci}".upper(),
        "device": f"nvidia{index}",
        "modelName": machine.node.model,
        "Hostname": machine.name,
        "DCGM_FI_DRIVER_VERSION": NVIDIA_DRIVER,
        **(_workload(machine, index) if holders else {}),
    }
    total = memory_mib(machine)
    used = total // 2 if holders else 0
    for name, text, idle, held in (
        ("SM_CLOCK", "SM clock frequency (in MHz).", 345, 1410),
        ("GPU_TEMP", "GPU temperature (in C).", 31, 62),
        ("POWER_USAGE", "Power draw (in W).", 28, 66),
        ("PCIE_REPLAY_COUNTER", "Total number of PCIe retries.", 0, 0),
        ("GPU_UTIL", "GPU utilization (in %).", 0, 97),
        ("FB_FREE", "Framebuffer memory free (in MiB).", total, total - used),
        ("FB_USED", "Framebuffer memory used (in MiB).", 0, used),
        ("UNCORRECTABLE_REMAPPED_ROWS", "Number of remapped rows for uncorrectable errors", 0, 0),
        ("ROW_REMAP_FAILURE", "Whether remapping of rows has failed", 0, 0),
    ):
        yield f"DCGM_FI_DEV_{name}", text, labels, held if holders else idle
    # As with current DCGM, the series is absent while there is no XID.
    if index in machine.unhealthy:
        code, message = _FALLEN_OFF if card.fault is Fault.LOST else _DOUBLE_BIT
        error = {**labels, "err_code": str(code), "err_msg": message}
        yield "DCGM_FI_DEV_XID_ERRORS", "Value of the last XID error encountered.", error, code


def _amd_samples(machine: Machine, index: int) -> Iterator[_Sample]:
    is_held, is_unhealthy = bool(machine.holders(index)), index in machine.unhealthy
    labels = {
        "gpu_id": str(index),
        "card_model": _AMD_PART_NUMBER,
        "serial_number": machine.gpus[index].gpu.serial or "",
        "hostname": machine.name,
        "gpu_partition_id": "0",
        "gpu_compute_partition_type": "spx",
        "gpu_memory_partition_type": "nps1",
        **_workload(machine, index),
    }
    total = memory_mib(machine)
    yield "gpu_health", "Health of the GPU (0 = Unhealthy | 1 = Healthy)", labels, int(not is_unhealthy)
    yield "gpu_ecc_uncorrect_total", "Total uncorrectable ECC errors", labels, int(is_unhealthy)
    yield "gpu_junction_temperature", "Junction temperature (C)", labels, 68 if is_held else 39
    yield "gpu_gfx_activity", "Graphics engine usage (%)", labels, 97 if is_held else 0
    yield "gpu_total_vram", "Total VRAM (MB)", labels, total
    yield "gpu_used_vram", "Used VRAM (MB)", labels, total // 2 if is_held else 0


def _workload(machine: Machine, index: int) -> dict[str, str]:
    first = next(iter(machine.holders(index)), None)
    return {name: getattr(first, name, "") for name in ("container", "namespace", "pod")}


@dataclass(frozen=True)
class Exporter:
    namespace: str
    name: str
    labels: dict[str, str]
    image: str
    port: int
    port_name: str
    samples: Callable[[Machine, int], Iterator[_Sample]]

    def pod_name(self, machine: Machine) -> str:
        return f"{self.name}-{digest(machine.name)}"

    def pod(self, machine: Machine) -> dict[str, Any]:
        container = {
            "name": self.name,
            "image": self.image,
            "ports": [{"name": self.port_name, "containerPort": self.port}],
        }
        return {
            "metadata": {"name": self.pod_name(machine), "labels": self.labels},
            "spec": {
                "nodeName": machine.name,
                "containers": [container],
                "tolerations": [{"operator": "Exists"}],
                "automountServiceAccountToken": False,
            },
        }

    def listens(self, pod: Pod, port: str) -> bool:
        return port == str(self.port) and any(container.image == self.image for container in pod.spec.containers)

    def page(self, machine: Machine) -> bytes:
        families: dict[str, GaugeMetricFamily] = {}
        for index in range(machine.node.gpus):
            for name, text, labels, value in self.samples(machine, index):
                families.setdefault(name, GaugeMetricFamily(name, text)).add_sample(name, labels, value)
        return generate_latest(_Page(list(families.values())))


@dataclass
class _Page(Collector):
    families: list[GaugeMetricFamily]

    def collect(self) -> list[GaugeMetricFamily]:
        return self.families


EXPORTERS = {
    "nvidia": Exporter(
        namespace="gpu-operator",
        name="nvidia-dcgm-exporter",
        labels={"app": "nvidia-dcgm-exporter"},
        image="sandbox.invalid/nvidia/dcgm-exporter",
        port=9400,
        port_name="metrics",
        samples=_dcgm_samples,
    ),
    "amd": Exporter(
        namespace="kube-amd-gpu",
        name="default-metrics-exporter",
        labels={"app.kubernetes.io/name": "metrics-exporter", "daemonset-name": "default"},
        image="sandbox.invalid/rocm/device-metrics-exporter",
        port=5000,
        port_name="exporter-port",
        samples=_amd_samples,
    ),
}
