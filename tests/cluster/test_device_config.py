import pytest

from gpuwb import UsageError
from gpuwb.cluster.nodes.device_config import DEVICE_CONFIGS, read_device_config
from tests.waiting import wait_for

SPEC = """
selector: {pool: amd}
metricsExporter: {enable: true, serviceType: nodeport, port: "5010", nodePort: 32001}
testRunner:
  enable: True
  config: {name: tests}
  logsLocation: {hostPath: /data/logs}
  tolerations: [{key: gpu, operator: Exists}]
"""


def from_text(tmp_path, text):
    (tmp_path / "device.yaml").write_text(text)
    return read_device_config("device.yaml", None)


def test_a_spec_alone(tmp_path):
    found = from_text(tmp_path, SPEC)
    assert (found.runner_enabled, found.config_name, found.selector) == (True, "tests", "pool=amd")
    assert (found.exporter_service_type, found.exporter_port, found.exporter_node_port) == ("NodePort", 5010, 32001)
    assert found.tolerations == ({"key": "gpu", "operator": "Exists"},)
    assert (found.logs_location.host_path, found.namespace) == ("/data/logs", "kube-amd-gpu")
    assert from_text(tmp_path, SPEC + "  selector: {own: true}\n").selector == "own=true"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("full", ("gpu-operator", True, 32500, None)),
        ("fragment-v1.2", (None, True, 32500, None)),
        ("fragment-logs-export", (None, False, None, "sample-configmap")),
    ],
)
def test_published_samples(samples, name, expected):
    found = read_device_config(str(samples / f"amd/deviceconfig-{name}.yaml"), None)
    assert found.runner_enabled
    assert (found.name, found.exporter_enabled, found.exporter_node_port, found.config_name) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("kind: Pod", "neither"),
        ("kind: DeviceConfig", "neither"),
        ("testRunner: {enable: perhaps}", "enable"),
        ("metricsExporter: {port: 70000}", "port"),
        (f"{SPEC}---{SPEC}", "2 DeviceConfigs"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        from_text(tmp_path, text)


def test_a_live_one(sandbox):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "group": "amd.com",
        "scope": "Namespaced",
        "names": {"plural": "deviceconfigs", "kind": "DeviceConfig"},
        "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
    }
    definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    sandbox.api.create(definitions, {"metadata": {"name": "deviceconfigs.amd.com"}, "spec": definition})
    wait_for(lambda: sandbox.api.find(DEVICE_CONFIGS.path("default"), dict))
    body = {"apiVersion": "amd.com/v1alpha1", "kind": "DeviceConfig", "metadata": {"name": "live"}}
    sandbox.api.create(DEVICE_CONFIGS.path("default"), body | {"spec": {"testRunner": {"enable": True}}})
    for source in ("live", "default/live"):
        found = read_device_config(source, sandbox.api)
        assert (found.namespace, found.runner_enabled, found.exporter_enabled) == ("default", True, False)
    with pytest.raises(UsageError, match="no DeviceConfig"):
        read_device_config("absent", sandbox.api)
