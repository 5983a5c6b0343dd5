"""Carrying out a plan on a cluster. All that matters lives there, so any number of clients may drive one campaign."""

import functools
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import product
from typing import Any, TypeVar

from msgspec.structs import replace

from gpuwb.campaign.execution.base import Execution, Listeners, Stage
from gpuwb.campaign.execution.cache import Cache
from gpuwb.campaign.execution.garbage_collection import (
    collect_job,
    collect_lease,
    record_untested,
    sweep,
    sweep_labels,
)
from gpuwb.campaign.execution.giving_way import TENANT_CAME, left_waiting, stopped_for
from gpuwb.campaign.execution.launching import Launcher
from gpuwb.campaign.execution.request_queue import RequestQueue
from gpuwb.campaign.planning.placement import Allocation, Busy, Obstacle, Queued, assess, behind, skipped
from gpuwb.campaign.planning.plan import PlanData, Step
from gpuwb.campaign.planning.planner import PAST_DEADLINE
from gpuwb.campaign.planning.stored import CANCELLED, FINISHED, annotate_plan, pack_plan
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.objects import Node, Pod
from gpuwb.cluster.jobs import leases
from gpuwb.cluster.jobs.job import JobPayload, PodSettings, payload_on
from gpuwb.cluster.jobs.queries import delete_job
from gpuwb.cluster.jobs.termination import Situation, TerminationReason, diagnose, is_running
from gpuwb.cluster.nodes.queries import is_unplaced
from gpuwb.cluster.results.delivery import publish
from gpuwb.cluster.results.events import node_subject
from gpuwb.cluster.results.record_store import deposit_revised, open_record
from gpuwb.errors import ClusterError
from gpuwb.history.store import History
from gpuwb.history.sync import readable, sync
from gpuwb.history.voting import revised_by_vote
from gpuwb.model.results.records import Origin, Record
from gpuwb.model.results.verdicts import Verdict

T = TypeVar("T")
_log = logging.getLogger(__name__)

_TICK_S = 0.5
# The watches do not keep step: a Job's end can show a moment before its record does.
_SETTLE_S = 0.5
# A runner exits straight after it has reported. A pod that lingers has a sidecar, or a worker that cannot be killed.
_LINGER_S = 10
# Changes are followed as they come. Only what the clock brings about, such as a timeout, waits for a revisit.
_REVISITS_PER_S = 200

CANCELLATION = TerminationReason(Verdict.INTERRUPTED, "the campaign was cancelled")
_DEADLINE = TerminationReason(Verdict.INTERRUPTED, "the campaign reached its deadline")


@dataclass
class NodeState:
    step: Step
    # Set once the node has a Job.
    payload: JobPayload | None = None
    stop: TerminationReason | None = None
    # Whether a request about it is in flight.
    occupied: bool = False
    # Whether a launch has been put off, as under a full quota.
    was_queued: bool = False
    # On the monotonic clock.
    busy_since: float | None = None
    over_since: float | None = None
    not_before: float = 0.0

    @property
    def is_ending(self) -> bool:
        return bool(self.stop or self.over_since) or self.payload is None


class CampaignController(Execution):
    """With `detach` it returns once every Job exists. With no `settings` it can only cancel."""

    def __init__(
        self,
        cluster: Cluster,
        plan: PlanData,
        history: History,
        settings: PodSettings | None,
        listeners: Listeners,
        *,
        detach: bool = False,
    ) -> None:
        super().__init__(plan, history, listeners)
        self._cluster, self._detach = cluster, detach
        self._cache = Cache(cluster, plan)
        self._launcher = Launcher(cluster, plan, settings)
        self._requests = RequestQueue(self._cache.later)
        self._waiting = {step.node: NodeState(step) for step in plan.steps}
        self._active: dict[str, NodeState] = {}
        self._active_in: Counter[str | None] = Counter()
        self._failed_nodes = 0
        self._unsaved: list[Record] = []
        # The UIDs of their ConfigMaps, which a sync then need not fetch.
        self._unsaved_uids: list[str] = []
        self._gave_way_to: set[str] = set()
        self._cancel_sent = self._abandoned = False

    def abandon(self) -> None:
        self._abandoned = True

    def _execute(self) -> None:
        try:
            self._cache.start()
            self._loop()
        finally:
            self._cache.stop()
            self._requests.close()
            self._save()
        if not self._detach:
            self.history.add_plan(self.plan.campaign, pack_plan(self.plan))
            try:
                sync(self._cluster, self.history)
                annotate_plan(self._cluster, self.plan.campaign, FINISHED)
            except ClusterError as error:
                _log.warning("every result is stored, but the campaign could not be closed: %s", error)

    def _loop(self) -> None:
        self._take_news(0)
        self._await("restore the nodes' labels", lambda: self._listeners.before(self._cache.planned_nodes))
        nodes = list(self._cache.nodes.values())
        self._requests.insist("clear old tests", lambda: sweep(self._cluster, but_campaign=self.plan.campaign))
        self._requests.insist("clear old labels", lambda: sweep_labels(self._cluster, nodes))
        self._drive()
        if not self._detach:
            self._vote()
            self._drive()
            self._await("update the nodes' labels", functools.partial(self._listeners.after, self.records()))

    def _await(self, what: str, request: Callable[[], None]) -> None:
        self._requests.insist(what, request)
        while self._requests.in_flight:
            if self._abandoned:
                raise ClusterError("this client has left the campaign")
            self._tick()
            self._take_news(_TICK_S / 2)

    def _drive(self) -> None:
        changed, ticked, revisited = set(self._waiting), 0.0, 0.0
        put_off: set[str] = set()
        while self._waiting or self._requests.in_flight or (self._active and not self._detach):
            if self._abandoned:
                raise ClusterError("this client has left the campaign")
            now = time.monotonic()
            if now - ticked >= _TICK_S:
                ticked = now
                if self._halt() or now - revisited >= len(self._active) / _REVISITS_PER_S:
                    revisited = now
                    changed |= self._active.keys()
                self._tick()
                changed |= {name for name, node in self._active.items() if node.is_ending}
            due = changed | put_off
            # A change during a request about the node is followed once that has been answered.
            put_off = {name for name in due if name in self._active and self._active[name].occupied}
            for name in due:
                self._adopt(name)
                self._observe(name)
            self._start_more(changed)
            changed = self._take_news(_TICK_S / 2)

    def _take_news(self, patience_s: float) -> set[str]:
        changed, arrived = self._cache.refresh(patience_s)
        for uid, record in readable(arrived, open_record):
            self._keep(record)
            self._unsaved_uids.append(uid)
        return changed

    def _keep(self, record: Record) -> None:
        self._take(record)
        self._unsaved.append(record)

    def _save(self) -> None:
        self.history.add(self._unsaved, self._unsaved_uids)
        self._unsaved, self._unsaved_uids = [], []

    def _tick(self) -> None:
        if self._unsaved:
            self._save()
        if self._cancelled.is_set() and not self._cancel_sent:
            self._cancel_sent = True
            self._requests.insist(
                "tell other clients", lambda: annotate_plan(self._cluster, self.plan.campaign, CANCELLED)
            )
        if error := self._requests.outage(self._cache.problem, self.patience_s):
            verb = "Stop it with `gpuwb cancel" if self._cancelled.is_set() else "Resume it with `gpuwb attach"
            raise ClusterError(f"{error}. {verb} {self.plan.campaign}`.")
        self.outage = str(self._requests.problem) if self._requests.problem else None
        if self.plan.on_gpus:
            self._give_way()

    def _submit(
        self,
        node: NodeState,
        request: Callable[[], T],
        then: Callable[[T], object] = lambda _: None,
        otherwise: Callable[[], object] = lambda: None,
    ) -> None:
        """One request at a time about a node. If it fails, the loop comes to the same step again."""

        def answered(outcome: T) -> None:
            node.occupied = False
            then(outcome)

        def unanswered() -> None:
            node.occupied, node.not_before = False, time.monotonic() + 1
            otherwise()

        node.occupied = True
        self._requests.send(request, answered, unanswered)

    def _halt(self) -> TerminationReason | None:
        """Why everything must stop, if it must."""
        if self._cancelled.is_set() or self._cache.cancelled:
            return CANCELLATION
        deadline = self.plan.limits.deadline
        return _DEADLINE if deadline and datetime.now(UTC) >= deadline else None

    def _adopt(self, name: str) -> None:
        """Follow a waiting node that another client of this campaign has started, or even finished."""
        node = self._waiting.get(name)
        if node is None or node.occupied:
            return
        situation = self._cache.situation(name)
        has_records = [run in self._records for run in self.plan.runs(node.step)]
        if situation.job or situation.pod or any(has_records):
            if all(has_records) and not (situation.job or situation.lease):
                self._done(node, [])
            else:
                stored = payload_on(situation.job) if situation.job else None
                if stored is None or [spec.run for spec in stored.specs] != self.plan.runs(node.step):
                    stored = self._launcher.payload(node.step, situation.node)
                self._activate(node).payload = stored

    def _start_more(self, changed: set[str]) -> None:
        limits, now, halt = self.plan.limits, time.monotonic(), self._halt()
        if limits.max_failures and self._failed_nodes >= limits.max_failures:
            halt = halt or skipped(
                f"the campaign stopped after {limits.max_failures} failed node(s)",
                "Look at the failed nodes, then run again or raise --max-failures.",
            )
        slots, in_group = limits.max_nodes - len(self._active), self._active_in.copy()
        for node in list(self._waiting.values()):
            # A queued start would rest on old news of the node's tenants, and hold up every stop behind it.
            if self._requests.is_full:
                break
            step, termination = node.step, node.step.skip or halt
            if node.occupied or (now < node.not_before and step.node not in changed and not halt):
                continue
            if termination:
                self._skip(node, termination)
            elif slots <= 0 or self._cache.problem:
                break
            elif in_group[step.group] < (limits.max_per_group or 1 << 30) and (free := self._consider(node)):
                slots -= 1
                in_group[step.group] += 1
                self._start(node, *free)

    def _consider(self, node: NodeState) -> tuple[Node, Allocation] | None:
        """What the node's test may have now. Otherwise the node is made to wait, or is skipped."""
        step, limits, now = node.step, self.plan.limits, time.monotonic()
        if limits.deadline and datetime.now(UTC) + timedelta(seconds=step.seconds) > limits.deadline:
            self._skip(node, PAST_DEADLINE)
            return None
        source = self._cache.with_claims(step.node)
        found = self._assess(node, source)
        if isinstance(found, Busy) or (isinstance(found, Allocation) and found.part_busy):
            node.busy_since = node.busy_since or now
            if now - node.busy_since < limits.wait_s and not self._detach:
                found = Queued(
                    found.termination if isinstance(found, Busy) else skipped(f"some GPUs are {found.withheld}")
                )
        if isinstance(found, Queued):
            self._hold(node, found)
        elif isinstance(found, Obstacle):
            self._skip(node, found.termination)
        elif source:
            return source, found
        return None

    def _start(self, node: NodeState, source: Node, allocation: Allocation) -> None:
        self._activate(node)
        if not node.was_queued:
            self._update(node.step.node, Stage.STARTING)
        self._launch(node, functools.partial(self._launcher.launch, node.step, source, allocation))

    def _assess(self, node: NodeState, source: Node | None) -> Allocation | Obstacle:
        name, cache = node.step.node, self._cache
        found = assess(source, cache.tenants, self.plan, node.step, self._cluster.api.now())
        if name not in cache.leases or cache.situation(name).lease or not isinstance(found, Allocation):
            return found
        return behind(cache.leases[name])

    def _hold(self, node: NodeState, obstacle: Queued) -> None:
        self._update(node.step.node, Stage.WAITING, obstacle.termination.reason)
        is_due, node.not_before = time.monotonic() >= node.not_before, time.monotonic() + 1
        lease = self._cache.leases.get(node.step.node)
        pod, exists = self._cache.pods.get(lease.spec.holder_identity if lease else "", (None, False))
        if lease and is_due and not (pod and exists and is_running(pod)):
            self._submit(node, lambda: collect_lease(self._cluster, lease))
            # To the back, or many such nodes would keep the queue full before an idle one is reached.
            self._waiting[node.step.node] = self._waiting.pop(node.step.node)

    def _launch(self, node: NodeState, launch: Callable[[], Any]) -> None:
        def launched(outcome: JobPayload | Queued | list[Record]) -> None:
            if isinstance(outcome, JobPayload):
                node.payload, node.not_before = outcome, time.monotonic() + _SETTLE_S
            elif isinstance(outcome, Queued):
                node.not_before, node.was_queued = time.monotonic() + _SETTLE_S, True
                self._update(node.step.node, Stage.WAITING, outcome.termination.reason)
                self._requeue(node)
            else:
                self._done(node, outcome)

        self._submit(node, launch, launched)

    def _skip(self, node: NodeState, termination: TerminationReason) -> None:
        inventory = replace(node.step.inventory, is_busy=termination.is_busy)
        payload = self._launcher.payload(node.step, self._cache.nodes.get(node.step.node), inventory)
        if self._cache.situation(node.step.node).lease:
            # A client took the Lease, and may be making the Job this instant.
            self._activate(node).payload, node.stop = payload, termination
        else:
            self._submit(
                node, lambda: record_untested(self._cluster, payload, termination), lambda made: self._done(node, made)
            )

    def _observe(self, name: str) -> None:
        node = self._active.get(name)
        if node is None or node.occupied:
            return
        payload = node.payload
        if payload is None:
            # The launch failed part-way. It can be repeated.
            self._requeue(node)
            return
        situation, now = self._cache.situation(name), time.monotonic()
        if self._detach:
            return
        if self._has_reported(node) and not situation.lease:
            node.over_since = node.over_since or now
            if situation.pod_remains and now - node.over_since < _LINGER_S:
                return
            self._submit(
                node,
                lambda: delete_job(self._cluster, payload.job),
                lambda _: self._done(node, []),
            )
            return
        stop = node.stop = node.stop or self._halt()
        if not stop and not diagnose(situation, self._cluster.api.now()):
            node.over_since = None
            self._show(node, situation)
            return
        node.over_since = node.over_since or now
        if now >= max(node.not_before, 0 if stop else node.over_since + _SETTLE_S):
            node.not_before = now + 1
            if stop:
                self._update(name, Stage.STOPPING, stop.reason)
            request = functools.partial(
                collect_job, self._cluster, payload, last_pod=situation.pod, refusal=situation.refusal, stop=stop
            )
            self._submit(node, request, lambda records: self._done(node, records) if records else None)

    def _has_reported(self, node: NodeState) -> bool:
        records = map(self._records.get, self.plan.runs(node.step))
        return all(record and record.origin is Origin.RUNNER for record in records)

    def _show(self, node: NodeState, situation: Situation) -> None:
        if situation.lease:
            self.live[node.step.node] = leases.progress_on(situation.lease)
        if situation.pod and is_running(situation.pod):
            self._update(node.step.node, Stage.RUNNING, ", ".join(case.recipe for case in node.step.cases))
        elif self.latest[node.step.node].stage is Stage.WAITING:
            self._update(node.step.node, Stage.STARTING)

    def _give_way(self) -> None:
        """Stop one test for each pod that has been left waiting: its scheduler may be one that never preempts."""
        now, tenants = self._cluster.api.now(), self._cache.tenants
        for name, node in self._active.items():
            if node.step.allocatable is not None:
                # It holds no GPU that a tenant could want, and so no tenant preempts it.
                if node.step.needs_whole_node and tenants.in_use(name):
                    node.stop = node.stop or TENANT_CAME
            elif not (node.stop or node.occupied) and (
                pod := left_waiting(self._cache.nodes.get(name), tenants, now, self._gave_way_to)
            ):
                self._give_way_to(pod, node)

    def _give_way_to(self, pod: Pod, node: NodeState) -> None:
        def answered(is_pending: bool) -> None:
            if is_pending:
                node.stop = stopped_for(pod)

        uid = pod.metadata.uid
        self._gave_way_to.add(uid)
        # A watch that lags shows a pod as pending long after it was placed.
        self._submit(node, lambda: is_unplaced(self._cluster.api, pod), answered, lambda: self._gave_way_to.remove(uid))

    def _activate(self, node: NodeState) -> NodeState:
        self._active[node.step.node] = self._waiting.pop(node.step.node)
        self._active_in[node.step.group] += 1
        return node

    def _deactivate(self, node: NodeState) -> None:
        if self._active.pop(node.step.node, None):
            self._active_in[node.step.group] -= 1

    def _requeue(self, node: NodeState) -> None:
        self._deactivate(node)
        self._waiting = {node.step.node: node, **self._waiting}

    def _done(self, node: NodeState, records: list[Record]) -> None:
        for record in records:
            self._keep(record)
        self._deactivate(node)
        self._waiting.pop(node.step.node, None)
        if self._finish(node.step).is_failure:
            self._failed_nodes += 1
        for record, listener in product(
            map(self._records.__getitem__, self.plan.runs(node.step)), self._listeners.each
        ):
            if listener.wants(record):
                self._requests.insist(f"{listener.verb} {record.node}", functools.partial(listener.react, record))

    def _vote(self) -> None:
        steps = {step.node: step for step in self.plan.steps}
        for record in revised_by_vote(self._records.values(), self.history):
            self._keep(record)
            self._finish(steps[record.node])
            payload = self._launcher.payload(steps[record.node], self._cache.nodes.get(record.node))
            self._requests.insist(
                f"revise the verdict of {record.node}", functools.partial(self._revise, payload, record)
            )

    def _revise(self, payload: JobPayload, record: Record) -> None:
        """The record goes last: until it is there, a client that attaches does all this again."""
        publish(self._cluster, payload, record, node_subject(record.node))
        for listener in self._listeners.each:
            if listener.wants(record):
                listener.react(record)
        deposit_revised(self._cluster, record)
