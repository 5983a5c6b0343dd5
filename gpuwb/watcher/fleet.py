"""Watching a cluster. Incidents are remembered in an annotation on each node."""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta

import msgspec
from msgspec.structs import replace

from gpuwb.archive.sharing import share
from gpuwb.campaign.execution.base import Execution, Listener
from gpuwb.campaign.execution.fabric import controller_for
from gpuwb.campaign.execution.garbage_collection import sweep, sweep_labels
from gpuwb.campaign.execution.preview import quarantine_warnings
from gpuwb.campaign.planning.plan import Limits, PlanData
from gpuwb.campaign.planning.planner import Request, plan_nodes
from gpuwb.campaign.planning.reach import approach
from gpuwb.campaign.planning.stored import find_plan, offer_plan
from gpuwb.cluster.client import keys
from gpuwb.cluster.client.api import NODES, PODS, ApiError
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.informer import Informer
from gpuwb.cluster.client.objects import Node, Pod
from gpuwb.cluster.dra.index import DraIndex
from gpuwb.cluster.jobs.job import PodSettings
from gpuwb.cluster.nodes.exporters import exporters_among
from gpuwb.cluster.nodes.inventory import GpuNode, describe
from gpuwb.cluster.nodes.node_labels import Patch, change_node, foreign_running_labels, remember
from gpuwb.cluster.nodes.queries import check_selector, find_tenants, gpu_nodes
from gpuwb.cluster.nodes.tenants import Tenants, is_test
from gpuwb.cluster.results.events import announce_config_error
from gpuwb.cluster.results.journal import write_entry
from gpuwb.config.choices import Choice
from gpuwb.errors import ClusterError, GpuwbError
from gpuwb.health.fleet import FleetReader
from gpuwb.health.rules.findings import NodeHealth
from gpuwb.health.status.node import NodeStatus
from gpuwb.health.symptoms import UNNAMED
from gpuwb.history.store import History
from gpuwb.history.sync import sync
from gpuwb.lifecycle.budget import budget_bytes, keep_within_budget
from gpuwb.lifecycle.gate import settle_gates
from gpuwb.lifecycle.listeners import listeners_for
from gpuwb.lifecycle.pruning import prune
from gpuwb.lifecycle.reconciling import reconcile, restore_quarantines
from gpuwb.lifecycle.statuses import Statuses, read_statuses
from gpuwb.model.nodes.incidents import Incidents
from gpuwb.model.recipes.consent import site_containers
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.events import Dialect
from gpuwb.model.results.journal import Entry
from gpuwb.model.results.records import Origin
from gpuwb.watcher.best_effort import BestEffortHistory
from gpuwb.watcher.due import Due, Schedule
from gpuwb.watcher.loop import Ready, Watcher, explain
from gpuwb.watcher.settings import WatchSettings

_log = logging.getLogger(__name__)

# For the rest of a poll.
_SLACK = 1.5
# Well within the hour for which Kubernetes keeps an Event.
_SYNC_EVERY_S = 600
_SYNC_RETRY_S = 30
# Pruning reads the whole history, to be sure of it.
_PRUNE_EVERY_S = 6 * 3600
# Between a watcher's claim and its storing the plan.
_CLAIM_PATIENCE_S = 20
# An exporter and a device plugin each look every 30 s, so for a while they disagree.
_EXPORTER_LAG = timedelta(seconds=60)


class FleetWatcher(Watcher):
    def __init__(
        self, cluster: Cluster, history: History, settings: WatchSettings, pods: PodSettings, *, prunes: bool
    ) -> None:
        super().__init__(settings, settings.device or (Backend.SIM if cluster.is_sandbox else Backend.CUDA))
        self._schedule = Schedule(settings, self.device, self._warn)
        budget_bytes(cluster)
        for warning in quarantine_warnings(cluster) if settings.max_quarantined or settings.new_nodes else ():
            _log.warning("%s", warning)
        check_selector(cluster.api, settings.selector)
        self._cluster, self._pod_settings, self._prunes = cluster, pods, prunes
        self._history = BestEffortHistory(history)
        self._reader = FleetReader(cluster.api, settings.sources)
        self._lock = threading.Lock()
        self._live_nodes: dict[str, Node] = {}
        self._live_pods: dict[str, Pod] = {}
        # As of this poll.
        self._nodes: dict[str, GpuNode] = {}
        self._known: dict[str, NodeStatus] = {}
        self._tenants = Tenants()
        self._amd_runners: set[str] = set()
        self._is_slow = False
        self._synced = self._pruned = -math.inf
        self._dra = DraIndex(cluster.api)
        self._informers = (
            Informer(cluster.api, NODES.path(), Node, self._on_node, {"labelSelector": settings.selector}),
            # Finished pods too: one of them may hold a failed pre-start check.
            Informer(cluster.api, PODS.path(), Pod, self._on_pod),
        )
        try:
            for informer in self._informers:
                informer.start()
            self._dra.follow()
        except BaseException:
            self.close()
            raise

    @property
    def storage_problem(self) -> str | None:
        problem = self._history.problem
        return problem and f"{problem} Tests go on, and their records wait in the cluster."

    def close(self) -> None:
        for informer in self._informers:
            informer.stop()
        self._dra.stop()
        super().close()

    def _on_node(self, node: Node, deleted: bool) -> None:
        with self._lock:
            self._live_nodes[node.metadata.name] = node
            if deleted:
                del self._live_nodes[node.metadata.name]

    def _on_pod(self, pod: Pod, deleted: bool) -> None:
        with self._lock:
            self._live_pods[pod.metadata.uid] = pod
            if deleted:
                del self._live_pods[pod.metadata.uid]

    def _now(self) -> datetime:
        # The server's clock, which two watchers share, is good only to seconds. Ours is finer, when it agrees.
        ours, theirs = super()._now(), self._cluster.api.now()
        return ours if abs(ours - theirs) < timedelta(seconds=10) else theirs

    def _read_health(self) -> list[NodeHealth]:
        self._tidy()
        with self._lock:
            nodes, pods = list(self._live_nodes.values()), list(self._live_pods.values())
        if problem := next((informer.problem for informer in self._informers if informer.problem), self._dra.problem):
            raise problem
        self._nodes = {node.name: node for node in filter(None, map(self._describe, nodes))}
        self._tenants = Tenants(pods)
        self._amd_runners = {pod.spec.node_name for pod in pods if _is_amd_runner(pod)}
        self._check_pace(pods)
        return self._reader.read([self._nodes[name] for name in sorted(self._nodes)], pods)

    def _check_pace(self, pods: Sequence[Pod]) -> None:
        """Before the exporters are read, since that is what takes long."""
        sources, interval = self.settings.sources, self.settings.interval_s
        count = 0 if sources.prometheus else len(exporters_among(pods, sources.exporter_selector).keys() & self._nodes)
        is_slow = (seconds := count / sources.requests_per_second) > interval
        if is_slow and not self._is_slow:
            _log.warning(
                "reading %s exporters takes at least %.0f s, which is longer than the interval of %g s. To keep to it, "
                "give --prometheus URL, which reads them all in one query, or --requests-per-second %d. "
                "Or give --interval %d.",
                *(f"{count:,}", seconds, interval, math.ceil(count / interval * _SLACK), math.ceil(seconds * _SLACK)),
            )
        self._is_slow = is_slow

    def _describe(self, node: Node) -> GpuNode | None:
        return describe(self._dra.joined(node))

    def _tidy(self) -> None:
        """What cannot be cleared or stored must not blind the watcher."""
        for what, chore in (("clear old tests", self._sweep), ("sync or prune", self._sync_if_due)):
            try:
                chore()
            except Exception as error:
                if isinstance(error, ClusterError) and not isinstance(error, ApiError):
                    # With no server to ask, there is no health to read either.
                    raise
                self._warn(f"cannot {what}: {explain(error)}")

    def _sweep(self) -> None:
        with self._lock:
            nodes = list(self._live_nodes.values())
        sweep(self._cluster)
        sweep_labels(self._cluster, nodes)

    def _sync_if_due(self) -> None:
        if time.monotonic() - self._synced < (_SYNC_RETRY_S if self._history.problem else _SYNC_EVERY_S):
            return
        self._synced, self._history.problem = time.monotonic(), None
        sync(self._cluster, self._history)
        if not self._history.problem:
            share(self._history, self._cluster)
        used = keep_within_budget(self._cluster, self._history, self.settings.sources, is_kept=self._prunes)
        self.etcd = used, budget_bytes(self._cluster)
        if self._prunes and not self._history.problem and self._synced - self._pruned > _PRUNE_EVERY_S:
            self._pruned = self._synced
            nodes = list(gpu_nodes(self._cluster.api))
            prune(read_statuses(self._cluster, nodes, self.settings.sources), self._history.strict)

    def _statuses(self, healths: Sequence[NodeHealth]) -> list[NodeStatus]:
        # Afresh, since a test may have ended, or an incident begun, since the poll read the nodes.
        with self._lock:
            live = (self._live_nodes.get(health.node, self._nodes[health.node].source) for health in healths)
            nodes = [self._describe(node) or self._nodes[node.metadata.name] for node in live]
        statuses, settings = Statuses(self._cluster, nodes, healths), self.settings
        self._known, self._logs = statuses.by_node, statuses.logs
        try:
            reconcile(statuses)
            if settings.new_nodes:
                settle_gates(statuses)
            cap, adds = settings.quarantine_cap, bool(settings.max_quarantined)
            for warning in restore_quarantines(statuses, cap, quarantines_failed=adds):
                self._warn(warning)
        except ApiError as error:
            self._warn(f"cannot update the nodes' labels: {error}")
        return list(statuses.by_node.values())

    def _remembered(self, node: str) -> Incidents:
        return self._incidents_of(self._nodes[node].source)

    def _remember(self, node: str, change: Callable[[Incidents], Incidents]) -> Incidents:
        after: Incidents = {}

        def patch(current: Node) -> Patch | None:
            nonlocal after
            before = self._incidents_of(current)
            after = change(before)
            note = msgspec.json.encode(after).decode() if after else None
            return None if after == before else {"metadata": {"annotations": {keys.INCIDENTS: note}}}

        change_node(self._cluster.api, node, patch)
        return after

    def _incidents_of(self, node: Node) -> Incidents:
        where = f"the annotation {keys.INCIDENTS} of node {node.metadata.name}"
        return self._readable(node.metadata.annotations.get(keys.INCIDENTS, "{}"), where)

    def _prepare(self, health: NodeHealth, due: Incidents, choice: Choice) -> Ready | str:
        # Reading the fleet's health takes a while, and what is allocatable may have changed since.
        node = self._describe(self._live_nodes.get(health.node, Node())) or self._nodes[health.node]
        if list(due) == [UNNAMED] and not health.problems and self._now() - due[UNNAMED].since < _EXPORTER_LAG:
            return "no source says which GPU was withdrawn; waiting for its exporter to name it"
        if node.name in self._amd_runners or foreign_running_labels(node.source):
            return "not tested: AMD's own test runner is running on the node"
        way = approach(
            node, health, {slot: item.symptom for slot, item in due.items()}, self._tenants.holders(node.name)
        )
        if isinstance(way, str):
            return way
        if way.allocatable is not None and self._has_new_tenant(node.name):
            return "a pod has started on the node since its health was read, and may be using the GPU"
        # An unhealthy node has often been cordoned, and that is no reason to leave it untested.
        request = replace(
            self._request(choice),
            nodes=(node.name,),
            targets=way.targets,
            allocatable=way.allocatable,
            whole=way.needs_whole_node,
        )
        plan = plan_nodes(self._cluster, request, [node.source], self._tenants, self._known)
        (step,) = plan.steps
        if obstacle := (step.skip and f"{step.skip.reason}. {step.skip.next_step}") or step.waits_for:
            return "; ".join(filter(None, (way.note, obstacle)))
        return Ready(replace(plan, warnings=(*plan.warnings, *filter(None, [way.note]))), way.slots)

    def _has_new_tenant(self, node: str) -> bool:
        """It may have been given a GPU just before that was withdrawn. The server is asked, since a watch may lag."""
        known = {pod.metadata.uid for pod in self._tenants.holders(node)}
        holders = find_tenants(self._cluster.api, node).holders(node)
        return any(pod.metadata.uid not in known and not is_test(pod) for pod in holders)

    def _other_tests(self, nodes: set[str]) -> Iterator[tuple[str, Callable[[], Execution | None]]]:
        now, tenants = self._now(), self._tenants
        known = ((self._nodes[name], status) for name, status in self._known.items() if name in nodes)
        found = (self._schedule.due(node, status, now, is_idle=not tenants.users(node)) for node, status in known)
        for due in sorted(filter(None, found), key=lambda due: due.urgency):
            if campaign := next((name for name in due.campaigns if not self._history.has_finished(name)), None):
                yield due.node, functools.partial(self._attempt, campaign, due)

    def _attempt(self, campaign: str, due: Due) -> Execution | None:
        request = replace(self._request(Choice(recipe=due.recipe)), campaign=campaign, **due.options)
        plan = plan_nodes(self._cluster, request, [self._nodes[due.node].source], self._tenants, self._known)
        step = next(step for step in plan.steps if step.node == due.node)
        # Until its driver is up, or while it is busy, the node is simply looked at again at the next poll.
        obstacle = (step.skip and step.skip.reason) or step.waits_for or (step.note if request.whole else None)
        if obstacle and plan.lifts_gate:
            self._warn(f"the new node {due.node} keeps its start-up taint, and cannot be tested yet: {obstacle}")
        return None if obstacle else self._execution(campaign, plan)

    def _request(self, choice: Choice) -> Request:
        settings = self.settings
        return Request(
            campaign="",
            choice=choice,
            device=self.device,
            dialect=settings.dialect,
            tolerate=settings.tolerate,
            limits=Limits(max_quarantined=settings.max_quarantined, quarantine_cap=settings.quarantine_cap),
        )

    def _execution(self, campaign: str, plan: PlanData | None) -> Execution | None:
        # A stored plan's container is started only if this watcher has the same in a recipe of its own.
        own = [*self._own_recipes, *(plan.recipes.values() if plan else ())]
        pod_settings = replace(self._pod_settings, accepted=(*self._pod_settings.accepted, *site_containers(own)))
        plan = offer_plan(self._cluster, plan) if plan else self._stored_plan(campaign)
        if plan is None:
            return None
        # The poll that starts the test has just restored the node's labels.
        listeners = listeners_for(self._cluster, plan, self.settings.sources, self.notifier)._replace(
            before=lambda _: None
        )
        if campaign.startswith("sweep-"):
            listeners = listeners._replace(each=[*listeners.each, self._noting_sweep(plan)])
        return controller_for(plan)(self._cluster, plan, self._history, pod_settings, listeners)

    def _noting_sweep(self, plan: PlanData) -> Listener:
        """An older node image does not note it, and its node would stay due."""
        note = functools.partial(remember, self._cluster.api, inventory=plan.steps[0].inventory)
        return Listener("note the sweep of", lambda record: record.origin is Origin.RUNNER, note)

    def _stored_plan(self, campaign: str) -> PlanData | None:
        """Another watcher may have claimed the incident a moment ago, and be about to store it."""
        deadline = time.monotonic() + _CLAIM_PATIENCE_S
        try:
            while (plan := find_plan(self._cluster, campaign)) is None and time.monotonic() < deadline:
                time.sleep(0.5)
        except ClusterError:
            raise
        except GpuwbError as error:
            self._warn(f"a test was abandoned, and will be restarted: {error}")
            return None
        return plan

    def _write_entry(self, entry: Entry) -> None:
        write_entry(self._cluster, entry)

    def _announce_config_error(self, message: str) -> None:
        is_amd = bool(self._nodes) and all(node.vendor == "amd" for node in self._nodes.values())
        dialect = self.settings.dialect or (Dialect.AMD if is_amd else Dialect.GPUWB)
        try:
            announce_config_error(self._cluster, message, dialect)
        except ClusterError as error:
            self._warn(f"cannot write the Event of the broken configuration: {error}")


def _is_amd_runner(pod: Pod) -> bool:
    labels = pod.metadata.labels
    is_runner = labels.get("app.kubernetes.io/name") == "test-runner" or (
        "-test-runner-" in pod.metadata.name
        and ("daemonset-name" in labels or pod.metadata.namespace == keys.AMD_NAMESPACE)
    )
    return is_runner and pod.status.phase == "Running"
