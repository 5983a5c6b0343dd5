"""Why a test's Job is over or can get no further. None of these causes is a GPU's fault."""

import re
from datetime import datetime

from msgspec import Struct

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.annotations import read_annotation
from gpuwb.cluster.client.objects import ContainerState, Job, Lease, Node, Pod, StateDetail, condition
from gpuwb.cluster.jobs import leases
from gpuwb.cluster.jobs.job import START_S
from gpuwb.cluster.jobs.quotas import is_over_quota
from gpuwb.model.results.verdicts import Verdict

# A client creates the Job straight after the Lease, so one that is alone for longer has lost its client.
LEASE_ALONE_S = 10
# Long enough for the previous pod's GPUs to come free. Tenants are waited for before the Job is made.
_UNSCHEDULED_S = 15
# The scheduler's watches back off for up to a minute after the API server has been away, and it then lacks new nodes.
_NODE_UNSEEN_S = 90
_NODE_UNSEEN = re.compile(
    r"no nodes available|0/(\d+) nodes are available: \1 node\(s\) didn't satisfy plugin\(s\) \[NodeAffinity\]"
)
_SUSPENDED_S = 30
_NO_POD_S = 300
_OVERDUE_S = 30
_NODE_SILENT_S = 120

_HOPELESS = {
    "ImagePullBackOff": "its image cannot be pulled",
    "InvalidImageName": "its image's name is not valid",
    "ErrImageNeverPull": "its image is not on the node",
    "CreateContainerConfigError": "its container cannot be set up",
    "CreateContainerError": "its container cannot be created",
    "ImageInspectError": "the node's copy of its image cannot be read",
    # Only a sidecar is started again.
    "CrashLoopBackOff": "a sidecar of its pod keeps failing",
}
_AGAIN = "Run the test again."
_NODE_MAY_HAVE_FALLEN = "Look at the node's console and kernel log: the load may have brought it down."
_ONE_NUMA_NODE = "Its Topology Manager policy refuses a pod with every GPU: use `gpuwb run --local` on the node."


class TerminationReason(Struct, frozen=True):
    verdict: Verdict
    reason: str
    next_step: str = _AGAIN
    # Whether the container runtime tried to open the GPU, and could not.
    at_device: bool = False
    # Whether only tenants kept the test away, which is no cause for a warning.
    is_busy: bool = False


RETURNED = TerminationReason(
    Verdict.INTERRUPTED, "the GPU may be allocatable again, so the test stopped before a workload could get it"
)


class Situation(Struct, frozen=True, kw_only=True):
    """What the cluster holds about one Job."""

    job: Job | None
    # Its pod, or the last that was seen of it.
    pod: Pod | None
    pod_exists: bool
    # The node's Lease, if this Job holds it.
    lease: Lease | None
    node: Node | None
    # Why the Job's controller could not create the pod.
    refusal: str | None = None

    @property
    def pod_remains(self) -> bool:
        return self.pod is not None and self.pod_exists and not self.pod.finished and self.node is not None

    @property
    def may_be_running(self) -> bool:
        return self.pod is not None and self.pod_remains and not is_over(self.pod)


def is_over(pod: Pod) -> bool:
    """A sidecar that a webhook has added can keep a pod Running after its runner has ended."""
    return pod.finished or _runners_state(pod).terminated is not None


def is_running(pod: Pod) -> bool:
    """A pod is Pending for as long as a runner is its init container."""
    has_begun = pod.status.phase == "Running" or _runners_state(pod).running is not None
    return has_begun and pod.metadata.deletion_timestamp is None and not is_over(pod)


def noted_termination(lease: Lease | None) -> TerminationReason | None:
    """The reason that whoever stopped the test left on its Lease."""
    termination = read_annotation(lease, leases.TERMINATION, TerminationReason) if lease else None
    return termination if termination and termination.verdict.exit_status == 3 else None


def is_overdue(pod: Pod, now: datetime) -> bool:
    """A pod that outstays its grace by this much is held by a process that cannot be killed."""
    return _age(pod.metadata.deletion_timestamp, now) > _OVERDUE_S


def disruption(pod: Pod | None) -> TerminationReason | None:
    found = condition(pod.status.conditions, "DisruptionTarget") if pod else None
    if found is None:
        return None
    if found.reason == "PreemptionByScheduler":
        return TerminationReason(
            Verdict.INTERRUPTED, "the test was preempted by a tenant's pod", "Test again when the node is idle."
        )
    return TerminationReason(Verdict.INTERRUPTED, f"the test's pod was evicted: {found.message or found.reason}")


def diagnose(situation: Situation, now: datetime) -> TerminationReason | None:
    """None while the test is running or may yet start. Otherwise what to record, if the runner left nothing."""
    job, pod, lease = situation.job, situation.pod, situation.lease
    if situation.node is None:
        return TerminationReason(
            Verdict.INTERRUPTED, "the node was removed from the cluster (a spot node, or a scale-down)", ""
        )
    if noted := noted_termination(lease) or disruption(pod):
        return noted
    if pod and situation.may_be_running:
        return (
            _stuck(pod, situation.node, now)
            if job
            else TerminationReason(Verdict.INTERRUPTED, "the test's Job was deleted")
        )
    if job and any(item.reason == "DeadlineExceeded" for item in job.status.conditions):
        return TerminationReason(Verdict.INTERRUPTED, "the test's Job reached its deadline")
    if pod:
        return _exit(pod, has_begun=lease is not None and leases.POD in lease.metadata.annotations)
    if job is None:
        is_young = (
            lease
            and leases.POD not in lease.metadata.annotations
            and _age(lease.metadata.creation_timestamp, now) < LEASE_ALONE_S
        )
        return (
            None if is_young else TerminationReason(Verdict.INTERRUPTED, "the test's Job is gone, and left no record")
        )
    return _without_pod(job, situation.refusal, now)


def _is_about_gpu(message: str) -> bool:
    # No GPU has a management device of its own, so missing one shows only that the route is wrong.
    is_wrong_route = "unresolvable CDI devices management.nvidia.com/" in message
    return not is_wrong_route and any(sign in message for sign in ("nvidia-container-cli", "CDI device", "CDI spec"))


def _runners_state(pod: Pod) -> ContainerState:
    first = state_of(pod, keys.FIRST_CONTAINER)
    return (
        first if first.running or (first.terminated and first.terminated.exit_code) else state_of(pod, keys.CONTAINER)
    )


def state_of(pod: Pod, container: str) -> ContainerState:
    statuses = pod.status.all_container_statuses
    return next((status.state for status in statuses if status.name == container), ContainerState())


def why_unstartable(waiting: StateDetail | None) -> str | None:
    return f"{_HOPELESS[waiting.reason]}: {waiting.message}" if waiting and waiting.reason in _HOPELESS else None


def _age(since: datetime | None, now: datetime) -> float:
    return (now - since).total_seconds() if since else 0.0


def _without_pod(job: Job, refusal: str | None, now: datetime) -> TerminationReason | None:
    age = _age(job.metadata.creation_timestamp, now)
    if job.status.failed or job.status.succeeded:
        return TerminationReason(Verdict.INTERRUPTED, "the test's pod is gone, and left no record")
    # Another client's test has taken the quota since the dry run. The Job's controller tries again.
    if refusal and not (is_over_quota(refusal) and age <= _NO_POD_S):
        return refused(refusal)
    if job.spec.suspend and age > _SUSPENDED_S:
        step = "Exempt gpuwb's namespace from the queue."
        return TerminationReason(Verdict.SKIPPED, "the test's Job was suspended, as a queue such as Kueue does", step)
    if age > _NO_POD_S:
        return TerminationReason(
            Verdict.ERROR, f"the test's Job got no pod in {_NO_POD_S} s", "Check the controller manager."
        )
    return None


def refused(cause: str) -> TerminationReason:
    step = (
        "Change the namespace's quota or Pod Security level (a withdrawn GPU may need `privileged`), "
        "or add what an admission rule asks for with --pod-patch."
    )
    return TerminationReason(Verdict.ERROR, f"the cluster refused the test's pod: {cause}", step)


def _stuck(pod: Pod, node: Node, now: datetime) -> TerminationReason | None:
    if pod.metadata.deletion_timestamp:
        return TerminationReason(Verdict.INTERRUPTED, "the test's pod was deleted")
    unscheduled = condition(pod.status.conditions, "PodScheduled", "False")
    patience_s = _NODE_UNSEEN_S if unscheduled and _NODE_UNSEEN.match(unscheduled.message) else _UNSCHEDULED_S
    if unscheduled and _age(unscheduled.last_transition_time or pod.metadata.creation_timestamp, now) > patience_s:
        cause = unscheduled.message.partition(" preemption:")[0]
        return TerminationReason(
            Verdict.SKIPPED, f"the scheduler cannot place the test: {cause}", "Test again when the node is idle."
        )
    ready = next((item for item in node.status.conditions if item.type == "Ready"), None)
    if ready and ready.status != "True" and _age(ready.last_transition_time, now) > _NODE_SILENT_S:
        return TerminationReason(
            Verdict.INTERRUPTED, "the node stopped reporting during the test", _NODE_MAY_HAVE_FALLEN
        )
    # Once the runner runs, no sidecar's failure is the test's.
    return None if _runners_state(pod).running else _unstarted(pod, now)


def _unstarted(pod: Pod, now: datetime) -> TerminationReason | None:
    for status in pod.status.all_container_statuses:
        if why := why_unstartable(status.state.waiting):
            reason = f"the test cannot start, because {why}"
            return TerminationReason(Verdict.ERROR, reason, "Check --image and its pull secret.", _is_about_gpu(why))
    first = state_of(pod, keys.FIRST_CONTAINER).terminated
    if (
        pod.status.phase == "Pending"
        and _age((first.finished_at if first else None) or pod.metadata.creation_timestamp, now) > START_S
    ):
        # The kubelet tells of a failed mount, network or runtime class in Events alone.
        step = f"See `kubectl get events -n {pod.metadata.namespace} --field-selector type=Warning`."
        return TerminationReason(
            Verdict.ERROR, f"the kubelet did not start the test's pod in {START_S // 60} minutes", step
        )
    return None


def _exit(pod: Pod, *, has_begun: bool) -> TerminationReason:
    end = _runners_state(pod).terminated or StateDetail()
    is_rejected = pod.status.message.startswith("Pod was rejected")
    # A kubelet that starts anew admits its pods again, before any device plugin is back. And containerd
    # gives the reason Unknown to a container that it finds dead.
    if (is_rejected and has_begun) or end.reason == "Unknown":
        return TerminationReason(
            Verdict.INTERRUPTED, "the node or its kubelet restarted during the test", _NODE_MAY_HAVE_FALLEN
        )
    if is_rejected:
        step = _ONE_NUMA_NODE if pod.status.reason == "TopologyAffinityError" else _AGAIN
        return TerminationReason(Verdict.SKIPPED, f"the kubelet refused the test's pod: {pod.status.message}", step)
    if pod.status.reason:
        return TerminationReason(
            Verdict.INTERRUPTED, f"the kubelet stopped the test's pod: {pod.status.message or pod.status.reason}"
        )
    if end.reason in ("StartError", "ContainerCannotRun"):
        reason = f"the test's container could not start: {end.message}"
        return TerminationReason(
            Verdict.ERROR, reason, "Check the image and the container runtime.", _is_about_gpu(end.message)
        )
    if end.reason == "OOMKilled":
        return TerminationReason(
            Verdict.ERROR,
            "the test's container ran out of host memory (OOMKilled)",
            "Check the namespace's LimitRange.",
        )
    if end.exit_code in (137, 143) or not is_over(pod) or pod.metadata.deletion_timestamp:
        return TerminationReason(Verdict.INTERRUPTED, "the test's container was killed before it finished")
    last_words = " ".join(end.message.split())[-400:]
    reason = f"the test's container exited with status {end.exit_code} and left no record" + (
        f": {last_words}" if last_words else ""
    )
    return TerminationReason(Verdict.ERROR, reason, "Check that --image is gpuwb's node image, of this version.")
