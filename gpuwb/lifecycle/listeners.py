"""What is done around a campaign's runs. It follows from the stored plan, so a client that attaches does the same."""

import logging
import queue
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from gpuwb.campaign.execution.base import Listener, Listeners
from gpuwb.campaign.planning.plan import PlanData
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.objects import Node
from gpuwb.cluster.nodes.inventory import describe
from gpuwb.cluster.nodes.queries import find_nodes
from gpuwb.health.fleet import Sources
from gpuwb.history.store import History
from gpuwb.lifecycle.budget import keep_within_budget
from gpuwb.lifecycle.gate import settle_gates
from gpuwb.lifecycle.machine import status_of_machine
from gpuwb.lifecycle.quarantine import quarantine_failed
from gpuwb.lifecycle.reconciling import reconcile, restore_quarantines
from gpuwb.lifecycle.releasing import release_retested
from gpuwb.lifecycle.statuses import Statuses, read_statuses
from gpuwb.model.results.records import Record
from gpuwb.notifications.noticing import Seen
from gpuwb.notifications.notifier import Notifier

_log = logging.getLogger(__name__)


def listeners_for(cluster: Cluster, plan: PlanData, sources: Sources, notifier: Notifier | None) -> Listeners:
    if not plan.on_gpus:
        return Listeners()
    limits, warned, everyone = plan.limits, set[str](), [step.node for step in plan.steps]
    failed: queue.SimpleQueue[str] = queue.SimpleQueue()

    def statuses_of(nodes: Sequence[Node]) -> Statuses:
        return read_statuses(cluster, list(filter(None, map(describe, nodes))), sources)

    def read(names: Sequence[str]) -> Statuses:
        return statuses_of(find_nodes(cluster.api, names))

    def restore(nodes: Sequence[Node]) -> None:
        reconcile(statuses := statuses_of(nodes))
        left_out = restore_quarantines(statuses, limits.quarantine_cap, quarantines_failed=bool(limits.max_quarantined))
        for warning in set(left_out) - warned:
            warned.add(warning)
            _log.warning("%s", warning)

    def finish(records: Sequence[Record]) -> None:
        if plan.release_as_of:
            release_retested(read(everyone), records, plan.release_as_of)
        if plan.lifts_gate:
            settle_gates(read(everyone), records)
        # Listed anew: a watch may not yet show what the last runners wrote.
        restore(find_nodes(cluster.api, everyone))
        if notifier:
            notifier.tell(lambda: seen(lambda: read(everyone)), plan.campaign)

    def look_at_failed() -> Seen:
        return seen(lambda: read([failed.get() for _ in range(failed.qsize())]))

    def on_failure(record: Record) -> None:
        try:
            if limits.max_quarantined:
                quarantine_failed(cluster, record, limits.max_quarantined)
        finally:
            # Afterwards, so that the message does not ask for a quarantine that there is.
            if notifier:
                failed.put(record.node)
                notifier.tell(look_at_failed, plan.campaign)

    quarantine = Listener("quarantine", lambda record: record.verdict.is_failure, on_failure)
    return Listeners(lambda nodes: restore(nodes()), [quarantine], finish)


def within_budget(
    listeners: Listeners, cluster: Cluster, plan: PlanData, history: History, sources: Sources
) -> Listeners:
    """Room is made before the campaign adds its records, and again once they have taken the place of older ones."""

    def before(nodes: Callable[[], Sequence[Node]]) -> None:
        keep_within_budget(cluster, history, sources, runs=len(plan.all_runs()))
        listeners.before(nodes)

    def after(records: Sequence[Record]) -> None:
        listeners.after(records)
        keep_within_budget(cluster, history, sources)

    return listeners._replace(before=before, after=after)


def local_listeners(plan: PlanData, history: History, notifier: Notifier | None) -> Listeners:
    def look() -> Seen:
        return Seen(datetime.now(UTC), [status_of_machine(plan.device, history, plan.steps[0].inventory.known)])

    return Listeners(after=lambda _: notifier.tell(look)) if notifier else Listeners()


def seen(read: Callable[[], Statuses]) -> Seen:
    as_of, statuses = datetime.now(UTC), read()
    return Seen(as_of, list(statuses.by_node.values()), statuses.logs)
