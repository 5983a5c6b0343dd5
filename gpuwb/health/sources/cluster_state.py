"""What the API itself says of a node's GPUs: its labels and conditions, and the statuses of its pods."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from msgspec.structs import replace

from gpuwb.cluster.client.objects import DeviceHealth, Pod
from gpuwb.cluster.jobs.pre_start import failed_check
from gpuwb.cluster.nodes.inventory import GpuNode, gpu_quantities
from gpuwb.cluster.nodes.tenants import gpu_count
from gpuwb.files.text import printable
from gpuwb.health.readers.conditions import raised_conditions
from gpuwb.health.rules.faults import Fault
from gpuwb.health.rules.findings import HealthFinding, State
from gpuwb.health.rules.observations import Observation, pci_address
from gpuwb.model.results.records import Gpu

PRE_START = "pre-start"

_MOST_CLAIMED = 8
_AMD_LABEL = re.compile(r"metricsexporter\.amd\.com\.gpu\.(\d{1,3})\.state")


class NodeObjects:
    def read(self, nodes: Sequence[GpuNode]) -> dict[str, Iterator[Observation]]:
        return {node.name: chain(_labelled_unhealthy(node), raised_conditions(node)) for node in nodes}


def _labelled_unhealthy(node: GpuNode) -> Iterator[Observation]:
    # One search, since a node has a hundred labels.
    if "unhealthy" not in " ".join(node.labels.values()).lower():
        return
    for key, value in node.labels.items():
        if value.lower() == "unhealthy" and (label := _AMD_LABEL.fullmatch(key)):
            yield Observation(Gpu(index=int(label[1])), findings=[Fault.AMD_UNHEALTHY.finding("node label")])


def allocated_devices(pods: Iterable[Pod]) -> Iterator[Observation]:
    """The devices that running pods hold, where the kubelet reports them."""
    for pod in pods:
        for device in _devices_of(pod):
            finding = HealthFinding(
                source="kubelet",
                state=State.UNHEALTHY,
                text=f"the device plugin reports {device.resource_id}, which {pod.full_name} holds, as unhealthy",
                next_step="Have that pod's owner move its work, then test the GPU.",
                key="withdrawn",
            )
            findings = [finding] if device.health == "Unhealthy" else []
            yield Observation(_device(device.resource_id), findings=findings, workload=[pod.full_name])


def _devices_of(pod: Pod) -> list[DeviceHealth]:
    return [
        device
        for status in pod.status.all_container_statuses
        for resource in status.allocated_resources_status
        if gpu_quantities({resource.name: 1})
        for device in resource.resources
    ]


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
        # How many a claim gave cannot be told once its pod has ended.
        for named in outcome.failed[: gpu_count(pod) or _MOST_CLAIMED * pod.has_claims]:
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
