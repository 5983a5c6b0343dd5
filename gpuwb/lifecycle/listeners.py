"""What is done about a run that has ended. It follows from the stored plan, so a client that attaches does the same."""

from gpuwb.campaign.execution.base import Listener
from gpuwb.campaign.planning.plan import PlanData
from gpuwb.cluster.client.connection import Cluster
from gpuwb.lifecycle.quarantine import quarantine_failed
from gpuwb.model.results.records import Record


def listeners_for(cluster: Cluster, plan: PlanData) -> list[Listener]:
    listeners = []
    if (most := plan.limits.max_quarantined) and plan.on_gpus:

        def quarantine(record: Record) -> None:
            quarantine_failed(cluster, record, most)

        listeners.append(Listener("quarantine", lambda record: record.verdict.is_failure, quarantine))
    return listeners
