"""Nodes, pods and Events of the size and shape that a GPU cluster has."""

import hashlib
import json
from typing import Any

from gpuwb.model.nodes.taints import ALWAYS_TOLERATED

TOLERATIONS = ALWAYS_TOLERATED
_TIME = "2030-01-01T00:00:00Z"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def node(name: str) -> dict[str, Any]:
    """About 9 kB, with the hundred labels of a node under the GPU Operator."""
    labels = {
        "kubernetes.io/hostname": name,
        "rack": f"r{int(name[-4:]) // 32}",
        "cloud.google.com/gke-nodepool": f"pool-{name[-1]}",
        "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3",
        "nvidia.com/gpu.count": "8",
        "nvidia.com/gpu.replicas": "1",
        "nvidia.com/cuda.driver-version.full": "550.90.07",
        **{f"feature.node.kubernetes.io/cpu-cpuid.FEATURE{number}": "true" for number in range(70)},
        **{f"nvidia.com/gpu.deploy.operand-{number}": "true" for number in range(20)},
    }
    resources = {"cpu": "208", "memory": "1872Gi", "ephemeral-storage": "5Ti", "pods": "110", "nvidia.com/gpu": "8"}
    conditions = [
        {
            "type": kind,
            "status": str(kind == "Ready"),
            "reason": f"Kubelet{kind}",
            "message": f"the kubelet reports on {kind}",
        }
        | {"lastHeartbeatTime": _TIME, "lastTransitionTime": _TIME}
        for kind in ("MemoryPressure", "DiskPressure", "PIDPressure", "Ready")
    ]
    images = [
        {"names": [f"registry.example/team/image-{n}@sha256:{_hash(str(n))}"], "sizeBytes": 10**9 + n}
        for n in range(16)
    ]
    return {
        "metadata": {"name": name, "labels": labels, "annotations": {"node.alpha.kubernetes.io/ttl": "0"}},
        "spec": {
            "providerID": f"example://{name}",
            "taints": [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}],
        },
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": conditions,
            "images": images,
            "nodeInfo": {"machineID": _hash(name)[:32], "kubeletVersion": "v1.34.3", "osImage": "Ubuntu 24.04"},
        },
    }


def pod(number: int, node_name: str) -> dict[str, Any]:
    """About 4 kB, holding two GPUs."""
    container = {
        "name": "train",
        "image": "registry.example/team/trainer:1.4",
        "command": ["torchrun", "--nproc-per-node=2", "train.py", f"--shard={number}"],
        "env": [{"name": f"SETTING_{n}", "value": _hash(str(n))[:16]} for n in range(14)],
        "resources": {"limits": {"nvidia.com/gpu": "2", "cpu": "48", "memory": "400Gi"}},
        "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
    }
    return {
        "metadata": {
            "name": f"train-{number}",
            "labels": {"app": "train", "job-name": f"job-{number // 64}", "team": "ml"},
        },
        "spec": {"nodeName": node_name, "containers": [container], "volumes": [{"name": "scratch", "emptyDir": {}}]},
    }


def event(number: int, node_name: str) -> dict[str, Any]:
    """About 1.7 kB, in the shape of a test's."""
    suites = {"0": {f"action-{n}": "success" for n in range(10)}}
    named = {
        "category": "gpu_health_check",
        "trigger": "manual",
        "recipe": "gst_single",
        "hostname": node_name,
        "gpu.id.0": "1234",
    }
    return {
        "metadata": {
            "name": f"event-{number}",
            "labels": {f"testrunner.amd.com/{key}": value for key, value in named.items()},
        },
        "involvedObject": {"kind": "Pod", "name": f"train-{number}", "namespace": "default"},
        "reason": "TestPassed",
        "type": "Normal",
        "message": json.dumps([{"number": 1, "suitesResult": suites, "status": "completed"}]),
        "source": {"component": "amd-test-runner", "host": node_name},
        "count": 1,
        "firstTimestamp": _TIME,
        "lastTimestamp": _TIME,
    }
