"""What is done around a campaign's runs. It follows from the stored plan, so a client that attaches does the same."""

import logging
from collections.abc import Sequence

from gpuwb.campaign.execution.base import Listener, Listeners
from gpuwb.campaign.planning.plan import PlanData
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.nodes.inventory import describe
from gpuwb.cluster.nodes.queries import find_nodes
from gpuwb.health.fleet import Sources
from gpuwb.lifecycle.quarantine import quarantine_failed
from gpuwb.lifecycle.reconciling import reconcile, restore_quarantines
from gpuwb.lifecycle.releasing import release_retested
from gpuwb.lifecycle.statuses import Statuses, read_statuses
from gpuwb.model.results.records import Record

_log = logging.getLogger(__name__)


def listeners_for(cluster: Cluster, plan: PlanData, sources: Sources) -> Listeners:
    if not plan.on_gpus:
        return Listeners()
    limits, warned = plan.limits, set[str]()

    def read() -> Statuses:
        nodes = find_nodes(cluster.api, [step.node for step in plan.steps])
        return read_statuses(cluster, list(filter(None, map(describe, nodes))), sources)

    def restore() -> None:
        reconcile(statuses := read())
        left_out = restore_quarantines(statuses, limits.quarantine_cap, quarantines_failed=bool(limits.max_quarantined))
        for warning in set(left_out) - warned:
            warned.add(warning)
            _log.warning("%s", warning)

    def finish(records: Sequence[Record]) -> None:
        if plan.release_as_of:
            release_retested(read(), records, plan.release_as_of)
        restore()

    def quarantine(record: Record) -> None:
        quarantine_failed(cluster, record, limits.max_quarantined)

    each = [Listener("quarantine", lambda record: record.verdict.is_failure, quarantine)]
    return Listeners(restore, each if limits.max_quarantined else (), finish)
