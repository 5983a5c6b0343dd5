"""What the API itself says of a node's GPUs: its labels and conditions, and the statuses of its pods."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from msgspec.structs import replace

from gpuwb.cluster.client.objects import Condition, Pod, condition
from gpuwb.cluster.jobs.pre_start import failed_check
from gpuwb.cluster.nodes.inventory import GpuNode, gpu_quantities
from gpuwb.cluster.nodes.tenants import gpu_count
from gpuwb.files.text import printable
from gpuwb.health.readers.metrics import amd_unhealthy
from gpuwb.health.rules.findings import HealthFinding, State
from gpuwb.health.rules.observations import Observation, pci_address
from gpuwb.health.rules.xids import xid_finding
from gpuwb.model.results.records import Gpu

PRE_START = "pre-start"

_AMD_LABEL = re.compile(r"metricsexporter\.amd\.com\.gpu\.(\d{1,3})\.state")
# GKE's reason is a JSON object keyed by code, and EKS's reads NvidiaXID79Error.
_XID_IN_REASON = re.compile(r'(?:"|XID)(\d{1,3})(?!\d)')
# EKS's agent raises its condition also when a service is down, which says nothing against a GPU.
_EKS_SERVICES = {"DCGMError": "DCGM", "FabricManagerNotRunning": "NVIDIA's Fabric Manager"}


class NodeObjects:
    def read(self, nodes: Sequence[GpuNode]) -> dict[str, Iterator[Observation]]:
        return {node.name: chain(_labelled_unhealthy(node), _conditions(node)) for node in nodes}


def _labelled_unhealthy(node: GpuNode) -> Iterator[Observation]:
    for key, value in node.labels.items():
        if value.lower() == "unhealthy" and (label := _AMD_LABEL.fullmatch(key)):
            yield Observation(Gpu(index=int(label[1])), findings=[amd_unhealthy("node label")])


def _conditions(node: GpuNode) -> Iterator[Observation]:
    """Neither cloud's condition says which GPU it means."""
    conditions = node.source.status.conditions
    for raised in (
        condition(conditions, "XidCriticalError"),
        condition(conditions, "AcceleratedHardwareReady", "False"),
    ):
        if raised is None:
            continue
        source, time = f"condition {raised.type}", raised.last_transition_time
        codes = _XID_IN_REASON.findall(raised.reason)
        findings = [xid_finding(source, int(code), time=time) for code in codes] or [_as_finding(source, raised)]
        yield Observation(Gpu(), findings=findings)


def allocated_devices(pods: Iterable[Pod]) -> Iterator[Observation]:
    """The devices that running pods hold, where the kubelet reports them."""
    for pod in pods:
        statuses = (*pod.status.init_container_statuses, *pod.status.container_statuses)
        resources = (resource for status in statuses for resource in status.allocated_resources_status)
        for device in (device for item in resources if gpu_quantities({item.name: 1}) for device in item.resources):
            finding = HealthFinding(
                source="kubelet",
                state=State.UNHEALTHY,
                text=f"the device plugin reports {device.resource_id}, which {pod.full_name} holds, as unhealthy",
                next_step="Have that pod's owner move its work, then test the GPU.",
                key="withdrawn",
            )
            findings = [finding] if device.health == "Unhealthy" else []
            yield Observation(_device(device.resource_id), findings=findings, workload=[pod.full_name])


def failed_checks(pods: Iterable[Pod]) -> Iterator[Observation]:
    """A tenant's word: never worse than a warning, and about no more GPUs than its pod was given."""
    for pod in pods:
        if (failure := failed_check(pod)) is None:
            continue
        outcome, time = failure
        simulated = ", simulated" if outcome.simulated else ""
        finding = HealthFinding(
            source=PRE_START,
            state=State.WARNING,
            text=printable(f"the check of {pod.full_name} failed ({outcome.recipe}{simulated}): {outcome.reason}"),
            next_step="Delete that pod if it still holds the GPU, then test the GPU.",
            time=time,
            key=f"{PRE_START}-{pod.metadata.uid}",
        )
        for named in outcome.failed[: gpu_count(pod)]:
            gpu = Gpu(uuid=named.uuid, serial=named.serial, pci=pci_address(named.pci or ""))
            yield Observation(gpu, findings=[finding], workload=[] if pod.finished else [pod.full_name])


def unplaced(finding: HealthFinding, gpu: Gpu) -> HealthFinding:
    """With the GPU's name in its text, for a row that has none."""
    name = gpu.uuid or gpu.pci or gpu.index
    return finding if name is None or str(name) in finding.text else replace(finding, text=f"{finding.text} ({name})")


def _device(resource_id: str) -> Gpu:
    """NVIDIA's plugin gives the UUID and AMD's the PCI address. GKE's gives a minor number, which is no index."""
    name = resource_id.partition("::")[0]
    return Gpu(uuid=name) if name.startswith("GPU-") else Gpu(pci=pci_address(name))


def _as_finding(source: str, raised: Condition) -> HealthFinding:
    service = _EKS_SERVICES.get(raised.reason)
    return HealthFinding(
        source=source,
        state=State.WARNING if service else State.UNHEALTHY,
        text=f"{raised.reason}: {raised.message}"[:300],
        next_step=f"Look at {service} on the node." if service else "Test the node once it is idle.",
        time=raised.last_transition_time,
        key=f"condition-{raised.reason[:40]}",
    )
