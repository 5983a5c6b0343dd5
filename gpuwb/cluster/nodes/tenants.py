"""Who holds a node's GPUs, and who is waiting for some."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.objects import Node, Pod, Toleration
from gpuwb.cluster.client.quantities import amount
from gpuwb.cluster.client.selectors import holds
from gpuwb.cluster.nodes.hami import hami_gpus
from gpuwb.cluster.nodes.inventory import GpuNode, gpu_quantities
from gpuwb.model.nodes.devices import NamedGpu
from gpuwb.model.nodes.taints import CORDON, Taint

UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


def gpu_requests(pod: Pod) -> dict[str, int]:
    """As the scheduler counts: the containers and sidecars together, or the largest init container if that is more."""
    # Plain dicts: with Counters this was most of the cost of listing pods.
    running: dict[str, int] = {}
    starting: dict[str, int] = {}
    for container in pod.spec.init_containers:
        for name, count in gpu_quantities(container.resources.limits).items():
            starting[name] = max(starting.get(name, 0), running.get(name, 0) + count)
            if container.restart_policy == "Always":
                running[name] = running.get(name, 0) + count
    for container in pod.spec.containers:
        for name, count in gpu_quantities(container.resources.limits).items():
            running[name] = running.get(name, 0) + count
    for name, count in starting.items():
        running[name] = max(running.get(name, 0), count)
    return running if all(running.values()) else {name: count for name, count in running.items() if count}


def gpu_count(pod: Pod) -> int:
    return sum(gpu_requests(pod).values())


def is_test(pod: Pod) -> bool:
    return pod.metadata.labels.get(keys.KIND) == "test"


class _Holder(msgspec.Struct, frozen=True, gc=False):
    pod: Pod
    requests: dict[str, int]


class Tenants:
    """The unfinished pods that request GPUs, and our tests, by node."""

    def __init__(self, pods: Iterable[Pod] = ()) -> None:
        self._on: dict[str, dict[str, _Holder]] = {}
        self._waiting: dict[str, tuple[Pod, dict[str, int], bytes]] = {}
        # By node and UID, the names of the pods that have ResourceClaims, of whatever devices.
        self._claiming: dict[str, dict[str, str]] = {}
        for pod in pods:
            self.update(pod, deleted=False)

    def update(self, pod: Pod, deleted: bool) -> None:
        uid, spec = pod.metadata.uid, pod.spec
        self._waiting.pop(uid, None)
        self._on.get(spec.node_name, {}).pop(uid, None)
        if pod.has_claims:
            self._claiming.setdefault(spec.node_name, {})[uid] = pod.full_name
            if deleted or pod.finished or is_test(pod):
                del self._claiming[spec.node_name][uid]
            self._claiming.get("", {}).pop(uid, None)
        # A request that DRA serves shows in its claim.
        requests = {} if pod.status.extended_resource_claim_status else gpu_requests(pod)
        if deleted or pod.finished or not (requests or is_test(pod)):
            return
        if spec.node_name:
            self._on.setdefault(spec.node_name, {})[uid] = _Holder(pod, requests)
        elif not is_test(pod) and pod.metadata.deletion_timestamp is None and not _is_parked(pod):
            demands = (
                sorted(requests.items()),
                _host_requests(pod),
                spec.node_selector,
                spec.affinity.get("nodeAffinity"),
                spec.tolerations,
            )
            self._waiting[uid] = pod, requests, msgspec.json.encode((demands, pod.status.nominated_node_name))

    def holders(self, node: str) -> list[Pod]:
        return [holder.pod for holder in self._on.get(node, {}).values()]

    def in_use(self, node: str) -> Counter[str]:
        """By tenants, and not by our tests."""
        used: Counter[str] = Counter()
        for holder in self._on.get(node, {}).values():
            if not is_test(holder.pod):
                used.update(holder.requests)
        return used

    def users(self, node: GpuNode) -> list[str]:
        """All who hold a GPU of the node, by a request or by a claim."""
        dra = node.source.dra
        return sorted({*(pod.full_name for pod in self.holders(node.name)), *(dra.holders if dra else ())})

    def count_in_use(self, node: GpuNode) -> int | None:
        if self.why_unknown(node):
            return None
        claimed = sum(bool(gpu.holders) for gpu in node.source.dra.gpus) if node.source.dra else 0
        return claimed + sum(sum(holder.requests.values()) for holder in self._on.get(node.name, {}).values())

    def why_unknown(self, node: GpuNode) -> str | None:
        """Where not even the slices may be read, a node is still known to be free of claims if no pod on it has one."""
        dra = node.source.dra
        if dra and dra.unknown and (dra.gpus or self._claiming.get(node.name)):
            return f"it is not known which of its GPUs are claimed: {dra.unknown}"
        return None

    def named_gpus(self, node: GpuNode) -> tuple[NamedGpu, ...]:
        """With their holders. Empty unless a pod can choose among the node's GPUs."""
        if node.is_dra:
            return node.dra_gpus
        return (
            hami_gpus(node.source, (pod for pod in self.holders(node.name) if not is_test(pod))) if node.is_hami else ()
        )

    def anyone_waiting(self) -> bool:
        return bool(self._waiting)

    def waiting_for(self, node: GpuNode) -> list[Pod]:
        """The pending pods that would fit this node, were no test on it."""
        if not self._waiting:
            return []
        used = self.in_use(node.name)
        fits: dict[bytes, bool] = {}
        # A queue of thousands of pods comes in few shapes.
        for pod, requests, shape in self._waiting.values():
            if shape not in fits:
                has_room = all(count <= node.allocatable.get(name, 0) - used[name] for name, count in requests.items())
                fits[shape] = has_room and self._has_host_room(pod, node) and _accepts(pod, node.source)
        return [pod for pod, _, shape in self._waiting.values() if fits[shape]]

    def _has_host_room(self, pod: Pod, node: GpuNode) -> bool:
        """In processors and memory. Pods with no GPU are not counted, which errs towards giving way."""
        taken = [_host_requests(holder) for holder in self.holders(node.name)]
        allocatable = node.source.status.allocatable
        return all(
            asked + sum(other[name] for other in taken) <= amount(allocatable[name])
            for name, asked in _host_requests(pod).items()
            if name in allocatable
        )


def _host_requests(pod: Pod) -> dict[str, float]:
    asked = [container.resources.requests for container in pod.spec.containers]
    return {name: sum(amount(requests.get(name, 0)) for requests in asked) for name in ("cpu", "memory")}


def _is_parked(pod: Pod) -> bool:
    """Gated by something other than Kueue, which holds a pod back for want of room."""
    return any(not gate.name.startswith("kueue.x-k8s.io/") for gate in pod.spec.scheduling_gates)


def selects(pod: Pod, node: Node) -> bool:
    """Whether the pod's node selector and required affinity allow the node."""
    required = (pod.spec.affinity.get("nodeAffinity") or {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    return pod.spec.node_selector.items() <= node.metadata.labels.items() and (
        not required or any(_matches(term, node) for term in required.get("nodeSelectorTerms") or ())
    )


def tolerates(pod: Pod, taint: Taint) -> bool:
    return taint.effect == "PreferNoSchedule" or any(_tolerates(item, taint) for item in pod.spec.tolerations)


def _accepts(pod: Pod, node: Node) -> bool:
    taints = [*node.spec.taints, CORDON] if node.spec.unschedulable else node.spec.taints
    is_free_to_go = pod.status.nominated_node_name in ("", node.metadata.name)
    return is_free_to_go and selects(pod, node) and all(tolerates(pod, taint) for taint in taints)


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or toleration.value == (taint.value or ""))
    )


def _matches(term: Mapping[str, Any], node: Node) -> bool:
    rules = [
        *((rule, node.metadata.labels.get(rule["key"])) for rule in term.get("matchExpressions") or ()),
        *((rule, node.metadata.name) for rule in term.get("matchFields") or ()),
    ]
    return bool(rules) and all(holds(rule["operator"], rule.get("values") or (), value) for rule, value in rules)
