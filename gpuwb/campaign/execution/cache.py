"""A campaign's cache of the cluster, kept current by a fixed number of watches whatever the fleet's size."""

import functools
import queue
import time
from collections.abc import Callable
from typing import Any

from gpuwb.campaign.planning.plan import PlanData
from gpuwb.campaign.planning.stored import CANCELLED
from gpuwb.cluster.client import keys
from gpuwb.cluster.client.api import CONFIG_MAPS, EVENTS, JOBS, LEASES, NODES, PODS, Query
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.informer import Informer
from gpuwb.cluster.client.objects import ConfigMap, Job, Lease, Node, Pod, UndatedEvent
from gpuwb.cluster.dra.index import DraIndex
from gpuwb.cluster.jobs.job import JOB_NAME_LABEL, TESTS, job_name
from gpuwb.cluster.jobs.termination import Situation
from gpuwb.cluster.nodes.tenants import UNFINISHED, Tenants
from gpuwb.errors import GpuwbError

# A large campaign's changes come by the hundred each second, and are cheaper to follow in batches.
_BATCH_S_PER_NODE, _LONGEST_BATCH_S = 0.0001, 0.03


class Cache:
    """Changes only inside `refresh`, so its reader needs no lock. It may lag: a hint, to be checked before acting."""

    def __init__(self, cluster: Cluster, plan: PlanData) -> None:
        self.nodes: dict[str, Node] = {}
        self.tenants = Tenants()
        self.leases: dict[str, Lease] = {}
        # These three by the Job's name. A pod stays after its deletion, for what it says of the cause.
        self.jobs: dict[str, Job] = {}
        self.pods: dict[str, tuple[Pod, bool]] = {}
        self._refusals: dict[str, str] = {}
        self.cancelled = False
        self._dra = DraIndex(cluster.api)
        self._job_of = {step.node: job_name(plan.campaign, step.node) for step in plan.steps}
        self._node_of = {job: node for node, job in self._job_of.items()}
        self._batch_s = min(_BATCH_S_PER_NODE * len(plan.steps), _LONGEST_BATCH_S)
        self._changed: set[str] = set()
        self._arrived: list[ConfigMap] = []
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

        def informer(path: str, kind: Any, apply: Callable[[Any, bool], None], query: Query) -> Informer[Any]:
            return Informer(
                cluster.api, path, kind, lambda *change: self.later(functools.partial(apply, *change)), query
            )

        ours = {"labelSelector": f"{keys.CAMPAIGN}={plan.campaign}"}
        one_node = f"metadata.name={plan.steps[0].node}" if len(plan.steps) == 1 else None
        self._informers = [
            informer(NODES.path(), Node, self._on_node, {"fieldSelector": one_node}),
            # Our own pods too: in one watch, a tenant shows before the end of the test that it preempts.
            informer(PODS.path(), Pod, self._on_tenant, {"fieldSelector": UNFINISHED}),
            informer(cluster.path(LEASES), Lease, self._on_lease, {"labelSelector": TESTS}),
            informer(cluster.path(JOBS), Job, self._on_job, ours),
            informer(cluster.path(PODS), Pod, self._on_test_pod, {"labelSelector": TESTS}),
            informer(cluster.path(EVENTS), UndatedEvent, self._on_refusal, {"fieldSelector": "reason=FailedCreate"}),
            informer(cluster.path(CONFIG_MAPS), ConfigMap, self._on_stored, ours),
        ]

    def start(self) -> None:
        for informer in self._informers:
            informer.start()
        self._dra.follow()

    def stop(self) -> None:
        for informer in self._informers:
            informer.stop()
        self._dra.stop()

    def with_claims(self, name: str) -> Node | None:
        node = self.nodes.get(name)
        return node and self._dra.joined(node)

    def planned_nodes(self) -> list[Node]:
        """Those that still exist, with their claims. Any thread may ask."""
        return list(filter(None, map(self.with_claims, self._job_of)))

    @property
    def problem(self) -> GpuwbError | None:
        return next((informer.problem for informer in self._informers if informer.problem), self._dra.problem)

    def later(self, action: Callable[[], None]) -> None:
        """Have the reader's thread do something in its next `refresh`."""
        self._inbox.put(action)

    def refresh(self, patience_s: float) -> tuple[set[str], list[ConfigMap]]:
        """Wait for changes and apply them. Returns the nodes that it concerns, and the records that have arrived."""
        try:
            first = self._inbox.get(timeout=patience_s)
        except queue.Empty:
            pass
        else:
            time.sleep(self._batch_s)
            for action in [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]:
                action()
        news, self._changed, self._arrived = (self._changed, self._arrived), set(), []
        return news

    def situation(self, node: str) -> Situation:
        job = self._job_of[node]
        pod, exists = self.pods.get(job, (None, False))
        lease = self.leases.get(node)
        return Situation(
            job=self.jobs.get(job),
            pod=pod,
            pod_exists=exists,
            lease=lease if lease and lease.spec.holder_identity == job else None,
            node=self.nodes.get(node),
            refusal=self._refusals.get(job),
        )

    def _on_node(self, node: Node, deleted: bool) -> None:
        self._set(self.nodes, node, deleted)
        self._changed.add(node.metadata.name)

    def _on_lease(self, lease: Lease, deleted: bool) -> None:
        self._set(self.leases, lease, deleted)
        self._changed.add(lease.metadata.name)

    def _on_job(self, job: Job, deleted: bool) -> None:
        self._set(self.jobs, job, deleted)
        self._touch(job.metadata.name)

    def _on_tenant(self, pod: Pod, deleted: bool) -> None:
        self.tenants.update(pod, deleted)
        self._changed.add(pod.spec.node_name)

    def _on_test_pod(self, pod: Pod, deleted: bool) -> None:
        job = pod.metadata.labels.get(JOB_NAME_LABEL, "")
        if deleted and job not in self._node_of:
            self.pods.pop(job, None)
        else:
            self.pods[job] = pod, not deleted
        self._touch(job)

    def _on_refusal(self, event: UndatedEvent, deleted: bool) -> None:
        # A quota that many pods touch at once gives conflicts, which the Job's controller tries again.
        if not deleted and "is forbidden" in event.message and "status unknown for quota" not in event.message:
            self._refusals[event.involved_object.name] = event.message.partition("is forbidden: ")[2]
        elif not deleted and "denied" in event.message:
            self._refusals[event.involved_object.name] = event.message.removeprefix("Error creating: ")
        self._touch(event.involved_object.name)

    def _on_stored(self, stored: ConfigMap, deleted: bool) -> None:
        if stored.metadata.labels.get(keys.KIND) == "campaign":
            self.cancelled |= CANCELLED in stored.metadata.annotations
        elif not deleted:
            self._arrived.append(stored)
            self._changed.add(stored.metadata.annotations.get(keys.NODE, ""))

    def _touch(self, job: str) -> None:
        self._changed.add(self._node_of.get(job, ""))

    @staticmethod
    def _set(by_name: dict[str, Any], item: Node | Lease | Job, deleted: bool) -> None:
        if deleted:
            by_name.pop(item.metadata.name, None)
        else:
            by_name[item.metadata.name] = item
