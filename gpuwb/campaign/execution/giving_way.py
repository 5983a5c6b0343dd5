"""When a client stops a test for a tenant that the scheduler will not make room for."""

from collections.abc import Container
from datetime import datetime

from gpuwb.campaign.planning.placement import has_waited
from gpuwb.cluster.client.objects import Node, Pod
from gpuwb.cluster.jobs.termination import TerminationReason
from gpuwb.cluster.nodes.inventory import describe
from gpuwb.cluster.nodes.tenants import Tenants
from gpuwb.model.results.verdicts import Verdict

TENANT_CAME = TerminationReason(
    Verdict.INTERRUPTED, "a workload started on the node, and this test needs the whole node idle"
)


def left_waiting(node: Node | None, tenants: Tenants, now: datetime, served: Container[str]) -> Pod | None:
    """A pod that this node's test keeps pending. `served` are the UIDs of those that another test has stopped for."""
    gpu_node = describe(node) if node and tenants.anyone_waiting() else None
    for pod in tenants.waiting_for(gpu_node) if gpu_node else ():
        # A nominated pod is preempting by itself.
        if has_waited(pod, now) and not pod.status.nominated_node_name and pod.metadata.uid not in served:
            return pod
    return None


def stopped_for(pod: Pod) -> TerminationReason:
    reason = f"the test was stopped to free its GPUs for the pending pod {pod.full_name}"
    return TerminationReason(Verdict.INTERRUPTED, reason, "Test again when the node is idle.")
