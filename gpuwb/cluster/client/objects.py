"""The few fields of Kubernetes' objects that gpuwb reads. The decoder skips all the others, which makes it fast."""

from datetime import datetime
from typing import Any

from msgspec import Struct, field

from gpuwb.model.nodes.devices import NodeDra
from gpuwb.model.nodes.taints import Taint

Quantities = dict[str, str | int | float]


class _Part(Struct, rename="camel", kw_only=True, frozen=True, gc=False):
    pass


class Meta(_Part, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Named(_Part, frozen=True):
    """Any object, when only its metadata matters."""

    metadata: Meta = Meta()


class Condition(_Part, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


def condition(conditions: tuple[Condition, ...], kind: str, status: str = "True") -> Condition | None:
    for item in conditions:
        if item.type == kind and item.status == status:
            return item
    return None


class NodeSpec(_Part, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeInfo(_Part, frozen=True):
    boot_id: str = field(name="bootID", default="")


class NodeStatus(_Part, frozen=True):
    node_info: NodeInfo = NodeInfo()
    capacity: Quantities = {}
    allocatable: Quantities = {}
    conditions: tuple[Condition, ...] = ()


class Node(Named, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()
    # No field of Kubernetes': what ResourceSlices and ResourceClaims say of the node, once that has been joined to it.
    dra: NodeDra | None = field(name="gpuwb/dra", default=None)


class Resources(_Part, frozen=True):
    # The API server insists that a request for a GPU comes with an equal limit.
    limits: Quantities = {}
    requests: Quantities = {}


class Port(_Part, frozen=True):
    name: str = ""
    container_port: int = 0


class Container(_Part, frozen=True):
    image: str = ""
    ports: tuple[Port, ...] = ()
    resources: Resources = Resources()
    restart_policy: str = ""


class Toleration(_Part, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class Reference(_Part, frozen=True):
    kind: str = ""
    name: str = ""


class PodSpec(_Part, frozen=True):
    node_name: str = ""
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    node_selector: dict[str, str] = {}
    affinity: dict[str, Any] = {}
    tolerations: tuple[Toleration, ...] = ()
    scheduling_gates: tuple[Reference, ...] = ()
    resource_claims: tuple[Reference, ...] = ()


class StateDetail(_Part, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int = 0
    finished_at: datetime | None = None


class ContainerState(_Part, frozen=True):
    waiting: StateDetail | None = None
    running: StateDetail | None = None
    terminated: StateDetail | None = None


class DeviceHealth(_Part, frozen=True):
    resource_id: str = field(name="resourceID", default="")
    health: str = ""


class AllocatedResource(_Part, frozen=True):
    name: str = ""
    resources: tuple[DeviceHealth, ...] = ()


class ContainerStatus(_Part, frozen=True):
    name: str = ""
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()
    allocated_resources_status: tuple[AllocatedResource, ...] = ()


class PodStatus(_Part, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    nominated_node_name: str = ""
    # Where DRA serves a plain request for an extended resource.
    extended_resource_claim_status: dict[str, Any] | None = None
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()

    @property
    def all_container_statuses(self) -> tuple[ContainerStatus, ...]:
        return self.init_container_statuses + self.container_statuses


class Pod(Named, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def has_claims(self) -> bool:
        return bool(self.spec.resource_claims or self.status.extended_resource_claim_status)

    @property
    def full_name(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"


class JobSpec(_Part, frozen=True):
    suspend: bool = False


class JobStatus(_Part, frozen=True):
    failed: int = 0
    succeeded: int = 0
    conditions: tuple[Condition, ...] = ()


class Job(Named, frozen=True):
    spec: JobSpec = JobSpec()
    status: JobStatus = JobStatus()


class LeaseSpec(_Part, frozen=True):
    holder_identity: str = ""


class Lease(Named, frozen=True):
    spec: LeaseSpec = LeaseSpec()


class ConfigMap(Named, frozen=True):
    data: dict[str, str] = {}
    binary_data: dict[str, bytes] = {}


class Secret(Named, frozen=True):
    data: dict[str, bytes] = {}


class EventSource(_Part, frozen=True):
    component: str = ""
    host: str = ""


class UndatedEvent(Named, frozen=True):
    """Without the times, which the API server takes from anyone in forms that no decoder reads back."""

    involved_object: Reference = Reference()
    source: EventSource = EventSource()
    type: str = ""
    reason: str = ""
    message: str = ""
    count: int | None = None


class Event(UndatedEvent, frozen=True):
    last_timestamp: datetime | None = None
    event_time: datetime | None = None

    @property
    def time(self) -> datetime | None:
        return self.last_timestamp or self.event_time or self.metadata.creation_timestamp


class _OwnedMeta(Meta, frozen=True):
    owner_references: tuple[Reference, ...] = ()


class DaemonSetSpec(Struct):
    template: Pod


class DaemonSet(Struct):
    metadata: _OwnedMeta
    spec: DaemonSetSpec
