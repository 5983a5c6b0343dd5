"""A small sample of each kind of file that users bring, and how it is read."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from gpuwb.cluster.install.manifest_files import as_yaml, read_manifest
from gpuwb.cluster.install.pre_start_manifest import Check, add_check
from gpuwb.cluster.jobs.pre_start import OnError
from gpuwb.cluster.nodes.device_config import read_device_config
from gpuwb.cluster.nodes.queries import node_row
from gpuwb.cluster.results.saved import read_events, read_nodes
from gpuwb.config.amd import read_config
from gpuwb.config.settings import read_settings
from gpuwb.model.recipes.recipe import load_recipe
from gpuwb.model.results.cases import Backend, Trigger
from gpuwb.model.results.events import event_rows
from gpuwb.sandbox.fleet import read_fleet
from tests.configs import config, config_map


class Kind(NamedTuple):
    data: dict[str, Any]
    read: Callable[[Path], Any]
    # Tells that the sample was understood, and not only read alike each time.
    sign: str


def as_json(data):
    return json.dumps(data, indent=2) + "\n"


def as_list(*items):
    return {"apiVersion": "v1", "items": list(items), "kind": "List", "metadata": {"resourceVersion": ""}}


def _cases(path):
    loaded = read_config(path)
    return loaded.cases("001", Trigger.MANUAL), loaded.cases("other", Trigger.MANUAL), loaded.warnings


def _checked(path):
    objects = read_manifest(path)
    add_check(objects, Check(image="gpuwb", device=Backend.CUDA, on_error=OnError.HOLD, recipe="quick"), str(path))
    return yaml.safe_load(as_yaml([{"objects": objects}]))


def _event_rows(path):
    return [row for event in read_events(path) for row in event_rows(event)]


_CONFIG = config(
    everywhere={"MANUAL": [{"Recipe": "mem", "Iterations": 3, "StopOnFailure": False}]},
    **{"001": {"MANUAL": [{"Recipe": "pcie", "DeviceIDs": ["0", "1"], "TimeoutSeconds": 90}]}},
)
_RECIPE = {
    "name": "nightly",
    "actions": [{"kind": "gemm", "precision": "bf16", "seconds": 120}, {"kind": "memory", "seconds": 6, "share": 0.5}],
    "limits": [{"measurement": "bf16_rate", "model": "NVIDIA L4", "fail_below": 55.5}],
}
_FLEET_NODE = {"name": "001", "model": "NVIDIA L4", "gpus": 2, "faults": {"1": "hang"}, "taints": ["a=b:NoSchedule"]}
NODE = {
    "apiVersion": "v1",
    "kind": "Node",
    "metadata": {"labels": {"nvidia.com/gpu.product": "NVIDIA-L4", "gpuwb/verdict": "fail"}, "name": "001"},
    "spec": {"taints": [{"effect": "NoSchedule", "key": "nvidia.com/gpu"}], "unschedulable": True},
    "status": {
        "allocatable": {"nvidia.com/gpu": "3"},
        "capacity": {"nvidia.com/gpu": "4"},
        "conditions": [{"lastTransitionTime": "2030-01-02T03:04:05Z", "status": "True", "type": "Ready"}],
    },
}
_MESSAGE = '[{"number":2,"suitesResult":{"41234":{"gemm":"failure"}},"status":"completed"}]'
EVENT = {
    "apiVersion": "v1",
    "kind": "Event",
    "lastTimestamp": "2030-01-02T03:04:05Z",
    "message": _MESSAGE,
    "metadata": {"labels": {"testrunner.amd.com/gpu.id.3": "41234", "testrunner.amd.com/recipe": "mem"}},
    "reason": "TestFailed",
    "source": {"component": "amd-test-runner", "host": "001"},
}
_DEVICE_CONFIG = {
    "kind": "DeviceConfig",
    "metadata": {"name": "operator"},
    "spec": {"metricsExporter": {"enable": True, "port": 5010}, "testRunner": {"config": {"name": "tests"}}},
}
_CONTAINER = {"name": "main", "args": ["010", "y"], "resources": {"limits": {"nvidia.com/gpu": 2}}}
_JOB = {"kind": "Job", "spec": {"backoffLimit": 0, "template": {"spec": {"containers": [_CONTAINER]}}}}

KINDS = {
    "config": Kind(json.loads(_CONFIG), _cases, "timeout_s=90, device_ids=('0', '1')"),
    "config-map": Kind(config_map(_CONFIG), _cases, "recipe='mem', iterations=3, stop_on_failure=False"),
    "recipe": Kind(_RECIPE, lambda path: load_recipe(str(path)), "fail_below=55.5"),
    "fleet": Kind({"nodes": [_FLEET_NODE]}, read_fleet, "faults={1: <Fault.HANG"),
    "settings": Kind({"exporter_port": 9400, "pull_secrets": ["a", "b"]}, read_settings, "exporter_port=9400"),
    "nodes": Kind(NODE, lambda path: [node_row(node, None) for node in read_nodes(path)], "'allocatable': 3"),
    "events": Kind(EVENT, _event_rows, "'gpu': 3, 'kfd_id': '41234'"),
    "device-config": Kind(_DEVICE_CONFIG, lambda path: read_device_config(str(path), None), "exporter_port=5010"),
    "manifest": Kind(_JOB, _checked, "'args': ['010', 'y']"),
}
TABLE = (
    "LAST SEEN   TYPE      REASON       OBJECT   MESSAGE\n"
    "9m          Normal    Pulled       pod/p    Container image is present\n"
    f"8m          Warning   TestFailed   pod/p    {_MESSAGE}\n"
)
