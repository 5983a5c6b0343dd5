"""What GPUs a node has, read from its labels and resources as each platform writes them."""

import functools
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuwb.cluster.client import keys, quantities
from gpuwb.cluster.client.objects import Node, Quantities, condition
from gpuwb.cluster.nodes.hami import hami_cards
from gpuwb.model.gpus.flavours import flavour_for
from gpuwb.model.gpus.selection import MOST_DEVICES
from gpuwb.model.nodes.devices import NamedGpu
from gpuwb.model.recipes.limits import model_from_label

_GPU_RESOURCE = re.compile(r"nvidia\.com/(gpu(\.shared)?|mig-.+)|amd\.com/(gpu|[sdtqc]px_nps\d+)")
_PARTITION_RESOURCE = re.compile(r"amd\.com/[dtqc]px_")
_RACK_LABELS = ("rack", "topology.kubernetes.io/rack", "cloud.google.com/gce-topology-subblock")
_POOL_LABELS = (
    "cloud.google.com/gke-nodepool",
    "eks.amazonaws.com/nodegroup",
    "karpenter.sh/nodepool",
    "kubernetes.azure.com/agentpool",
    "agentpool",
    "alpha.eksctl.io/nodegroup-name",
)
_PRODUCT_LABELS = ("nvidia.com/gpu.product", "amd.com/gpu.product-name")
_CLOUD_NAME_LABELS = (
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
    "k8s.amazonaws.com/accelerator",
)
_COUNT_LABELS = (
    "nvidia.com/gpu.count",
    "karpenter.k8s.aws/instance-gpu-count",
    "eks.amazonaws.com/instance-gpu-count",
    "cloud.google.com/gke-accelerator-count",
)
_NVIDIA_SIGNS = {
    "nvidia.com/gpu.present": "true",
    "kubernetes.azure.com/accelerator": "nvidia",
    "accelerator": "nvidia",
    "cloud.google.com/gke-gpu": "true",
    "feature.node.kubernetes.io/pci-0302_10de.present": "true",
    "feature.node.kubernetes.io/pci-10de.present": "true",
}
_AMD_SIGNS = (
    "amd.com/gpu.product-name",
    "amd.com/gpu.family",
    "amd.com/gpu.device-id",
    "feature.node.kubernetes.io/amd-gpu",
    "feature.node.kubernetes.io/amd-vgpu",
)
# GKE's accelerator types, then the families of EC2's and Azure's machines, which EKS and AKS label with nothing else.
_CLOUD_MODELS = {
    "nvidia-tesla-p4": "Tesla P4",
    "nvidia-tesla-p100": "Tesla P100-PCIE-16GB",
    "nvidia-tesla-v100": "Tesla V100-SXM2-16GB",
    "nvidia-tesla-t4": "Tesla T4",
    "nvidia-l4": "NVIDIA L4",
    "nvidia-tesla-a100": "NVIDIA A100-SXM4-40GB",
    "nvidia-a100-80gb": "NVIDIA A100-SXM4-80GB",
    "nvidia-h100-80gb": "NVIDIA H100 80GB HBM3",
    "nvidia-h100-mega-80gb": "NVIDIA H100 80GB HBM3",
    "nvidia-h200-141gb": "NVIDIA H200",
    "nvidia-b200": "NVIDIA B200",
    "g4dn": "Tesla T4",
    "g5": "NVIDIA A10G",
    "g6": "NVIDIA L4",
    "g6e": "NVIDIA L40S",
    "p3": "Tesla V100-SXM2-16GB",
    "p4d": "NVIDIA A100-SXM4-40GB",
    "p4de": "NVIDIA A100-SXM4-80GB",
    "p5": "NVIDIA H100 80GB HBM3",
    "p5e": "NVIDIA H200",
    "p5en": "NVIDIA H200",
    "p6-b200": "NVIDIA B200",
    "T4_v3": "Tesla T4",
    "A100_v4": None,
    "H100_v5": None,
    "H200_v5": "NVIDIA H200",
    "MI300X_v5": "AMD Instinct MI300X",
}
_MACHINE_FAMILY = re.compile(r"([a-z0-9-]+)\.\w+|Standard_N\w+?_([A-Z]+\d+X?_v\d)")


class GpuNode(Struct, frozen=True, kw_only=True, gc=False):
    source: Node
    vendor: str
    model: str | None
    # Physical cards; None where the node counts only slices.
    gpus: int | None
    # "none", "time-slicing", "mps", "mig" or "partitions".
    sharing: str
    # How many times each device is advertised.
    replicas: int
    capacity: dict[str, int]
    allocatable: dict[str, int]
    # Whether its GPUs are offered through DRA alone. Its capacity is then that of its ResourceSlices.
    is_dra: bool = False
    is_hami: bool = False

    @property
    def dra_gpus(self) -> tuple[NamedGpu, ...]:
        """With one missing, the others' places in the order of addresses are not their indexes, so they get none."""
        gpus = self.source.dra.gpus if self.source.dra else ()
        if len(gpus) != self.gpus or not all(one.gpu.pci for one in gpus):
            return gpus
        return tuple(replace(one, gpu=replace(one.gpu, index=index)) for index, one in enumerate(gpus))

    @property
    def can_choose(self) -> bool:
        """Whether a pod can say which of the GPUs it wants."""
        return self.is_dra or self.is_hami

    @property
    def name(self) -> str:
        return self.source.metadata.name

    @property
    def labels(self) -> dict[str, str]:
        return self.source.metadata.labels

    @property
    def devices(self) -> int | None:
        """How many devices a test of the whole node answers for: cards, or slices where cards are divided."""
        if self.is_divided:
            return sum(self.capacity.values()) // self.replicas or None
        return self.gpus

    @property
    def is_divided(self) -> bool:
        return self.sharing in ("mig", "partitions")

    @property
    def one_share_each(self) -> bool:
        """NVIDIA's plugin under MPS, and GKE's under any sharing, refuse a container that asks for more."""
        return self.sharing == "mps" or (
            self.replicas > 1 and "cloud.google.com/gke-gpu-sharing-strategy" in self.labels
        )

    @property
    def is_on_gke(self) -> bool:
        return "cloud.google.com/gke-accelerator" in self.labels

    @property
    def needs_host_ipc(self) -> bool:
        """GKE's MPS daemon can be reached no other way."""
        return self.is_on_gke and self.sharing == "mps"

    @property
    def ready(self) -> bool:
        return condition(self.source.status.conditions, "Ready") is not None

    @property
    def pool(self) -> str | None:
        return pool_of(self.source)

    @property
    def rack(self) -> str | None:
        """Kubernetes has no label for it, so sites and clouds have their own."""
        return _first(self.labels, _RACK_LABELS) or next(
            (self.labels[key] for key in self.labels if key.endswith("/rack")), None
        )

    @property
    def driver(self) -> str | None:
        if version := _first(self.labels, ("nvidia.com/cuda.driver-version.full", "amd.com/gpu.driver-version")):
            return version
        parts = (self.labels.get(f"nvidia.com/cuda.driver.{part}") for part in ("major", "minor", "rev"))
        return ".".join(filter(None, parts)) or None

    @property
    def flavour(self) -> str:
        """Of the node image."""
        major, minor = (_count(self.labels.get(f"nvidia.com/gpu.compute.{part}")) for part in ("major", "minor"))
        return flavour_for(self.vendor, major + minor / 10 or None, self.driver)

    @property
    def testing(self) -> str | None:
        """The recipes that the node's labels say are running, ours or AMD's."""
        if "running" not in self.labels.values():
            return None
        stems = keys.RUNNING_STEMS
        running = [key for key, value in self.labels.items() if value == "running" and key.startswith(stems)]
        recipes = {re.sub(r"^.*?gpu_health_check\.|\.gpu\d+$", "", key) for key in running}
        return ",".join(sorted(recipes)) or None

    @property
    def unusable(self) -> str | None:
        """Why no pod can request a GPU here, if none can."""
        if not self.capacity and self.source.dra and self.source.dra.unknown:
            return f"it advertises no GPU resource, and its ResourceSlices cannot be read: {self.source.dra.unknown}"
        if not self.capacity:
            return "it advertises no GPU resource: its driver, and its device plugin or DRA driver, are not up"
        if self.is_dra:
            return None
        if not any(self.allocatable.values()):
            return "no GPU is allocatable: the device plugin is restarting, or has withdrawn them all"
        return None


def pool_of(node: Node) -> str | None:
    return _first(node.metadata.labels, _POOL_LABELS)


def gpu_quantities(resources: Quantities) -> dict[str, int]:
    return {name: quantities.count(resources[name]) for name in filter(_is_gpu_resource, resources)}


def describe(node: Node) -> GpuNode | None:
    """None for a node that has no GPU resource or GPU label."""
    labels = node.metadata.labels
    advertised = gpu_quantities(node.status.capacity)
    capacity = {name: count for name, count in advertised.items() if count}
    if node.dra and node.dra.gpus and not capacity:
        return _of_slices(node, node.dra.gpus)
    family = _machine_family(labels)
    vendor = _vendor(labels, capacity or advertised, family)
    if vendor is None:
        return None
    allocatable = gpu_quantities(node.status.allocatable)
    sharing, replicas = _sharing(labels, capacity)
    model, cards = _model(labels, family), _cards(labels, capacity, sharing, replicas)
    if hami := hami_cards(node.metadata.annotations, sum(capacity.values())):
        model, cards, replicas = model or hami.model, hami.gpus, hami.replicas
        sharing = "time-slicing" if sharing == "none" else sharing
    return GpuNode(
        source=node,
        vendor=vendor,
        model=model,
        gpus=cards,
        sharing=sharing,
        replicas=replicas,
        capacity=capacity,
        allocatable={name: allocatable.get(name, 0) for name in capacity},
        is_hami=hami is not None,
    )


def _of_slices(node: Node, gpus: Sequence[NamedGpu]) -> GpuNode:
    labels, first = node.metadata.labels, gpus[0]
    counts = [max(1, sum(device.is_tested for device in gpu.devices)) for gpu in gpus]
    is_mig = any(one.is_tested and one.device_class != one.driver for gpu in gpus for one in gpu.devices)
    sharing = "mig" if is_mig else "partitions" if max(counts) > 1 else "none"
    free = sum(count for count, gpu in zip(counts, gpus, strict=True) if not gpu.is_tainted)
    return GpuNode(
        source=node,
        vendor=first.gpu.vendor or "nvidia",
        model=first.gpu.model or _model(labels, _machine_family(labels)),
        gpus=max(len(gpus), _count(_first(labels, _COUNT_LABELS)) if sharing == "none" else 0),
        sharing=sharing,
        replicas=1,
        capacity={first.devices[0].driver: sum(counts)},
        allocatable={first.devices[0].driver: free},
        is_dra=True,
    )


@functools.lru_cache(1024)
def _is_gpu_resource(name: str) -> bool:
    return _GPU_RESOURCE.fullmatch(name) is not None


def _count(label: str | None) -> int:
    """0 for a label that is absent, or that no machine could have."""
    return int(label) if label and len(label) < 9 and label.isdecimal() and int(label) <= MOST_DEVICES else 0


def _first(labels: Mapping[str, str], names: tuple[str, ...]) -> str | None:
    for name in names:
        if value := labels.get(name):
            return value
    return None


def _machine_family(labels: Mapping[str, str]) -> str:
    match = _MACHINE_FAMILY.fullmatch(labels.get("node.kubernetes.io/instance-type", ""))
    return (match[1] or match[2]) if match else ""


def _vendor(labels: Mapping[str, str], resources: Mapping[str, int], family: str) -> str | None:
    if resources:
        return min(resources).partition(".")[0]
    manufacturer = labels.get("karpenter.k8s.aws/instance-gpu-manufacturer")
    if _first(labels, _AMD_SIGNS) or manufacturer == "amd" or family.startswith("MI"):
        return "amd"
    signs = any(labels.get(key) == value for key, value in _NVIDIA_SIGNS.items())
    named = _first(labels, ("nvidia.com/gpu.product", "nvidia.com/gpu.count", *_CLOUD_NAME_LABELS))
    return "nvidia" if signs or named or family in _CLOUD_MODELS else None


def _model(labels: Mapping[str, str], family: str) -> str | None:
    if product := _first(labels, _PRODUCT_LABELS):
        return _model_of_product(product)
    name = _first(labels, _CLOUD_NAME_LABELS)
    return _CLOUD_MODELS.get(name or "") or _CLOUD_MODELS.get(family) or name


@functools.lru_cache(1024)
def _model_of_product(label: str) -> str:
    product = re.sub(r"(-MIG-.*|-SHARED)$", "", label)
    return model_from_label(product) or product


def _sharing(labels: Mapping[str, str], capacity: Mapping[str, int]) -> tuple[str, int]:
    product = labels.get("nvidia.com/gpu.product", "")
    stated = _first(labels, ("cloud.google.com/gke-max-shared-clients-per-gpu", "nvidia.com/gpu.replicas"))
    replicas = max(1, _count(stated))
    if _is_mig_single(labels) or _has_mig_profile((*capacity, *labels)):
        return "mig", replicas
    partition = labels.get("amd.com/compute-memory-partition", "spx")
    if not partition.startswith("spx") or any(map(_PARTITION_RESOURCE.match, capacity)):
        return "partitions", 1
    strategy = _first(labels, ("cloud.google.com/gke-gpu-sharing-strategy", "nvidia.com/gpu.sharing-strategy"))
    cards, advertised = _count(_first(labels, _COUNT_LABELS)), sum(capacity.values())
    if replicas == 1 and cards and advertised >= 2 * cards:
        replicas = advertised // cards
    if strategy == "mps":
        return "mps", replicas
    is_shared = strategy not in (None, "none") or product.endswith("-SHARED") or "nvidia.com/gpu.shared" in capacity
    return "time-slicing" if is_shared or replicas > 1 else "none", replicas


@functools.lru_cache(64)
def _has_mig_profile(names: tuple[str, ...]) -> bool:
    """Cached, since a pool's nodes have the same hundred label keys."""
    return any(name.startswith("nvidia.com/mig-") for name in names)


def _is_mig_single(labels: Mapping[str, str]) -> bool:
    """Whether nvidia.com/gpu counts slices. The label mig.strategy cannot tell: it says `single` with MIG off too."""
    return "-MIG-" in labels.get("nvidia.com/gpu.product", "") or "cloud.google.com/gke-gpu-partition-size" in labels


def _cards(labels: Mapping[str, str], capacity: Mapping[str, int], sharing: str, replicas: int) -> int | None:
    if _is_mig_single(labels):
        return _count(_first(labels, _COUNT_LABELS[1:])) or None
    labelled = _count(_first(labels, _COUNT_LABELS))
    if sharing == "none":
        # A card that fell off the bus leaves the capacity when the plugin restarts, but may still be in the label.
        return max(labelled, sum(capacity.values())) or None
    if sharing in ("mig", "partitions") or replicas == 1:
        return labelled or None
    return labelled or sum(capacity.values()) // replicas or None
