"""Pods in the states that only a real kubelet reports, and what a campaign makes of each."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from gpuwb.cluster.client.objects import Job, Lease, Meta, Node, Pod
from gpuwb.cluster.jobs import leases
from gpuwb.cluster.jobs.termination import Situation, diagnose

MADE = datetime(2030, 1, 1, tzinfo=UTC)
NO_DEVICES = "Allocate failed due to no healthy devices present; cannot allocate unhealthy devices nvidia.com/gpu"
PROXY = {"name": "istio-proxy", "state": {"running": {}}}


def rejected(reason, message):
    return {"phase": "Failed", "reason": reason, "message": f"Pod was rejected: {message}"}


def ended(code, reason, message="", *, phase="Failed", beside=()):
    runner = {"name": "test", "state": {"terminated": {"exitCode": code, "reason": reason, "message": message}}}
    return {"phase": phase, "containerStatuses": [*beside, runner]}


def waiting(reason, key="containerStatuses"):
    return {"phase": "Pending", key: [{"name": "test", "state": {"waiting": {"reason": reason}}}]}


def termination_of(status, *, has_begun=False, minutes=1):
    pod = msgspec.convert({"metadata": {"creationTimestamp": MADE}, "status": status}, Pod)
    lease = Lease(Meta(annotations={leases.POD: "pod"} if has_begun else {}))
    situation = Situation(job=Job(), pod=pod, pod_exists=True, lease=lease, node=Node())
    return diagnose(situation, MADE + timedelta(minutes=minutes))


@pytest.mark.parametrize(
    ("status", "has_begun", "verdict", "words"),
    [
        (rejected("UnexpectedAdmissionError", NO_DEVICES), False, "skipped", "no healthy devices"),
        (rejected("UnexpectedAdmissionError", NO_DEVICES), True, "interrupted", "restarted during the test"),
        (rejected("OutOfpods", "Node didn't have enough resource: pods"), False, "skipped", "enough resource"),
        (rejected("Evicted", "The node had condition: [MemoryPressure]."), False, "skipped", "MemoryPressure"),
        (rejected("TopologyAffinityError", "Resources cannot be allocated"), False, "skipped", "Topology Manager"),
        ({"phase": "Failed", "reason": "Evicted", "message": "low on memory"}, True, "interrupted", "low on memory"),
        (ended(255, "Unknown"), True, "interrupted", "may have brought it down"),
        (ended(137, "ContainerStatusUnknown"), True, "interrupted", "killed"),
        (ended(137, "OOMKilled"), True, "error", "out of host memory"),
        (ended(137, "OOMKilled", phase="Running", beside=[PROXY]), True, "error", "out of host memory"),
        (ended(1, "Error", "exec format error"), False, "error", "exec format error"),
        (waiting("ImageInspectError"), False, "error", "image cannot be read"),
        (waiting("ImagePullBackOff", "initContainerStatuses"), False, "error", "cannot be pulled"),
        (waiting("CrashLoopBackOff", "initContainerStatuses"), False, "error", "sidecar"),
    ],
)
def test_each_end_is_told_by_its_cause(status, has_begun, verdict, words):
    ending = termination_of(status, has_begun=has_begun)
    assert (ending.verdict, ending.at_device) == (verdict, False)
    assert words in f"{ending.reason} {ending.next_step}"


@pytest.mark.parametrize("reason", ["ContainerCreating", "ErrImagePull"])
def test_a_slow_start_is_waited_for_but_not_for_ever(reason):
    assert termination_of(waiting(reason), minutes=19) is None
    assert "did not start" in termination_of(waiting(reason), minutes=21).reason


@pytest.mark.parametrize(
    ("phase", "key", "reason"),
    [("Running", "initContainerStatuses", "CrashLoopBackOff"), ("Pending", "containerStatuses", "ImagePullBackOff")],
)
def test_a_sidecars_trouble_stops_no_test_that_is_running(phase, key, reason):
    status = {"phase": phase, "containerStatuses": [{"name": "test", "state": {"running": {}}}]}
    status.setdefault(key, []).append({"name": "proxy", "state": {"waiting": {"reason": reason}}})
    assert termination_of(status, has_begun=True, minutes=21) is None


@pytest.mark.parametrize(
    ("message", "at_device"),
    [
        ("nvidia-container-cli: device error: GPU-1: unknown device", True),
        ("unresolvable CDI devices k8s.device-plugin.nvidia.com/gpu=GPU-1", True),
        ("failed to generate CDI spec: Not Found", True),
        ("unresolvable CDI devices management.nvidia.com/gpu=GPU-1", False),
        ("unresolvable CDI devices management.nvidia.com/gpu=all", False),
        ('exec: "gpuwb": executable file not found in $PATH', False),
    ],
)
def test_only_a_runtime_that_tried_the_gpu_has_looked_for_it(message, at_device):
    ending = termination_of(ended(128, "StartError", message))
    assert (ending.verdict, ending.at_device) == ("error", at_device)


@pytest.mark.parametrize(
    ("message", "is_waited_for"),
    [
        ("0/3 nodes are available: 3 node(s) didn't satisfy plugin(s) [NodeAffinity].", True),
        ("no nodes available to schedule pods", True),
        ("0/3 nodes are available: 1 Insufficient cpu, 2 node(s) didn't satisfy plugin(s) [NodeAffinity].", False),
        ("0/1 nodes are available: 1 node(s) didn't match Pod's node affinity/selector.", False),
    ],
)
def test_a_scheduler_that_has_not_seen_the_node_yet_is_given_time(message, is_waited_for):
    status = {"conditions": [{"type": "PodScheduled", "status": "False", "message": message}]}
    assert (termination_of(status, minutes=1) is None) == is_waited_for
    assert termination_of(status, minutes=2).verdict == "skipped"
