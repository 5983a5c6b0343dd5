"""Finding the metrics exporters' pods, and reading their pages through the API server. No pod is ever dialled."""

import time
from collections.abc import Iterable

import urllib3
from msgspec import Struct

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.api import PODS, Api
from gpuwb.cluster.client.objects import Pod
from gpuwb.cluster.client.selectors import parse_selector
from gpuwb.errors import GpuwbError

NVIDIA_PORT, AMD_PORT = 9400, 5000
_SELECTORS = {
    "app=nvidia-dcgm-exporter": NVIDIA_PORT,
    "app.kubernetes.io/name in (dcgm-exporter, gke-managed-dcgm-exporter)": NVIDIA_PORT,
    "app.kubernetes.io/name=metrics-exporter,daemonset-name": AMD_PORT,
}
_USUAL_NAMESPACES = ("gpu-operator", "nvidia-gpu-operator", "gke-managed-system", "kube-system", keys.AMD_NAMESPACE)
# What NVIDIA's operator and chart, and AMD's operator, call the port. A site may change its number.
_PORT_NAMES = ("metrics", "exporter-port")
_TIMEOUT_S = 5
MAX_PAGE_BYTES = 16 << 20


class Exporter(Struct, frozen=True):
    namespace: str
    pod: str
    # None for a pod that declares none, and was found by the administrator's own selector.
    port: int | None

    @property
    def full_name(self) -> str:
        return f"{self.namespace}/{self.pod}"


def find_exporters(api: Api) -> dict[str, Exporter]:
    """By node."""
    queries = ({"labelSelector": selector, "fieldSelector": "status.phase=Running"} for selector in _SELECTORS)
    return exporters_among(pod for query in queries for pod in api.items(PODS.path(), Pod, query))


def exporters_among(pods: Iterable[Pod], selector: str | None = None) -> dict[str, Exporter]:
    """By node. A selector replaces the labels that the usual charts give."""
    ports: dict[str, int | None] = {selector: None} if selector else dict(_SELECTORS)
    kinds = [(parse_selector(text), port) for text, port in ports.items()]
    found = [
        (pod, _declared_port(pod) or port)
        for pod in pods
        if pod.status.phase == "Running"
        for matches, port in kinds
        if matches(pod.metadata.labels)
    ]
    # Anyone can put an exporter's labels on a pod, so the likeliest one comes last and wins.
    found.sort(key=lambda pair: _doubt(pair[0]), reverse=True)
    return {pod.spec.node_name: Exporter(pod.metadata.namespace, pod.metadata.name, port) for pod, port in found}


def read_page(api: Api, exporter: Exporter) -> str:
    path = PODS.path(exporter.namespace, f"{exporter.pod}:{exporter.port}", "proxy/metrics")
    # A dead exporter is no reason to wait.
    answer = api.send("GET", path, accept="text/plain, */*", stream=True, patience_s=0, timeout_s=_TIMEOUT_S)
    return read_bounded(answer, "its page", MAX_PAGE_BYTES, _TIMEOUT_S).decode(errors="replace")


def read_bounded(answer: urllib3.BaseHTTPResponse, what: str, most_bytes: int, patience_s: float) -> bytearray:
    """The whole of a streamed body. A socket's timeout alone would wait for ever on one that trickles or never ends."""
    body, deadline = bytearray(), time.monotonic() + patience_s
    try:
        while chunk := answer.read1(1 << 16, decode_content=True):
            body += chunk
            if len(body) > most_bytes:
                raise GpuwbError(f"{what} is larger than the limit of {most_bytes >> 20} MiB")
            if time.monotonic() > deadline:
                raise GpuwbError(f"{what} did not end within {patience_s:g} s")
    except urllib3.exceptions.HTTPError as error:
        raise GpuwbError(f"{what} is cut off: {error}") from error
    finally:
        # After a whole body the connection is back in its pool, and stays open.
        answer.close()
        answer.release_conn()
    return body


def _declared_port(pod: Pod) -> int | None:
    ports = (port for container in pod.spec.containers for port in container.ports)
    return next((port.container_port for port in ports if port.name in _PORT_NAMES), None)


def _doubt(pod: Pod) -> tuple[bool, bool, str]:
    meta = pod.metadata
    return meta.namespace not in _USUAL_NAMESPACES, meta.deletion_timestamp is not None, str(meta.creation_timestamp)
