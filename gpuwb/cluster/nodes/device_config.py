"""The settings that a watcher takes from the AMD GPU Operator's DeviceConfig."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, to_builtins

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.api import Api, ApiError, Resource
from gpuwb.cluster.nodes.exporters import AMD_PORT
from gpuwb.errors import UsageError
from gpuwb.files.fields import build, fold, ignore, value_of
from gpuwb.files.reading import objects_in, read_documents
from gpuwb.model.names import check_label, is_dns_name

DEVICE_CONFIGS = Resource("amd.com/v1alpha1", "deviceconfigs")
AMD_LOG_FOLDER = "/var/log/amd-test-runner"

_Port = Annotated[int, Meta(ge=0, le=65535)]


class _Part(Struct, rename="camel", frozen=True):
    pass


class LogsLocation(_Part, frozen=True):
    mount_path: str = AMD_LOG_FOLDER
    host_path: str = AMD_LOG_FOLDER


class _Name(_Part, frozen=True):
    name: str = ""
    namespace: str = ""


class _Toleration(_Part, frozen=True):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""
    toleration_seconds: int | None = None


class _Runner(_Part, frozen=True):
    enable: bool = False
    config: _Name = _Name()
    logs_location: LogsLocation = LogsLocation()
    tolerations: tuple[_Toleration, ...] = ()
    selector: dict[str, str] = {}


class _Exporter(_Part, frozen=True):
    enable: bool = False
    service_type: str = "ClusterIP"
    port: _Port = AMD_PORT
    node_port: _Port = 0


class _Spec(_Part, frozen=True):
    test_runner: _Runner = _Runner()
    metrics_exporter: _Exporter = _Exporter()
    selector: dict[str, str] = {}


class _Object(_Part, frozen=True):
    metadata: _Name = _Name()
    spec: _Spec = _Spec()


class DeviceConfig(Struct, frozen=True, kw_only=True):
    # None for a fragment of a spec.
    name: str | None
    namespace: str
    runner_enabled: bool
    # The ConfigMap of the test configuration, in `namespace`.
    config_name: str | None
    logs_location: LogsLocation
    tolerations: tuple[dict[str, Any], ...]
    # The runner's own, or else the whole DeviceConfig's.
    selector: str | None
    exporter_enabled: bool
    # ClusterIP or NodePort.
    exporter_service_type: str
    exporter_port: int
    exporter_node_port: int | None


def read_device_config(source: str, api: Api | None) -> DeviceConfig:
    """From a file, which may hold only part of the spec; or live, as NAME or NAMESPACE/NAME."""
    namespace, _, name = source.rpartition("/")
    is_name = is_dns_name(name) and is_dns_name(namespace or name) and not name.endswith((".yaml", ".yml", ".json"))
    if api is None or not is_name or Path(source).is_file():
        return _settings(_from_file(source), f"{source}: DeviceConfig")
    return _settings(_live(api, namespace, name), f"DeviceConfig {source}")


def _from_file(path: str) -> dict[str, Any]:
    found = []
    for item in objects_in(read_documents(path), path):
        kind, spec = value_of(item, "kind", path), value_of(item, "spec", path)
        part = spec or item
        is_fragment = kind is None and any(value_of(part, key, path) for key in ("testRunner", "metricsExporter"))
        if is_fragment or fold(kind) == "deviceconfig":
            found.append({"metadata": value_of(item, "metadata", path), "spec": part if is_fragment else spec})
    if len(found) > 1:
        raise UsageError(f"{path} holds {len(found)} DeviceConfigs: keep one")
    if not found or not found[0].get("spec"):
        raise UsageError(f"{path} holds neither a DeviceConfig with a spec, nor its testRunner or metricsExporter")
    return found[0]


def _live(api: Api, namespace: str, name: str) -> dict[str, Any]:
    """With no namespace given, AMD's usual one is tried, then all."""
    if found := api.find(DEVICE_CONFIGS.path(namespace or keys.AMD_NAMESPACE, name), dict):
        return found
    try:
        named = [] if namespace else api.items(DEVICE_CONFIGS.path(), dict, {"fieldSelector": f"metadata.name={name}"})
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        named = []
    if len(named) != 1:
        cause = "several namespaces have a" if named else "there is no file and no"
        raise UsageError(f"{cause} DeviceConfig named {name!r}: give a file, or NAMESPACE/NAME")
    return named[0]


def _settings(data: dict[str, Any], place: str) -> DeviceConfig:
    whole = build(_Object, data, place, ignore)
    runner, exporter = whole.spec.test_runner, whole.spec.metrics_exporter
    selector = runner.selector or whole.spec.selector
    try:
        for key, value in selector.items():
            check_label(key, value)
    except UsageError as error:
        raise UsageError(f"{place}: in its selector, {error}") from error
    service_type = {"clusterip": "ClusterIP", "": "ClusterIP", "nodeport": "NodePort"}.get(fold(exporter.service_type))
    if service_type is None:
        raise UsageError(f"{place}: the exporter's serviceType is {exporter.service_type!r}, not ClusterIP or NodePort")
    return DeviceConfig(
        name=whole.metadata.name or None,
        namespace=whole.metadata.namespace or keys.AMD_NAMESPACE,
        runner_enabled=runner.enable,
        config_name=runner.config.name or None,
        logs_location=runner.logs_location,
        tolerations=tuple(
            {key: value for key, value in to_builtins(toleration).items() if value not in ("", None)}
            for toleration in runner.tolerations
        ),
        selector=",".join(f"{key}={value}" for key, value in selector.items()) or None,
        exporter_enabled=exporter.enable,
        exporter_service_type=service_type,
        exporter_port=exporter.port or AMD_PORT,
        exporter_node_port=exporter.node_port or None,
    )
