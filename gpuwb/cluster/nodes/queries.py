"""Listings of nodes, pods and Events, and their rows."""

import functools
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import force_setattr

from gpuwb.cluster.client.api import EVENTS, NODES, PODS, Api, ApiError, Query, Resource
from gpuwb.cluster.client.objects import DaemonSet, Event, Named, Node, Pod
from gpuwb.cluster.dra.index import with_dra
from gpuwb.cluster.nodes.inventory import GpuNode, describe
from gpuwb.cluster.nodes.tenants import UNFINISHED, Tenants, gpu_count
from gpuwb.errors import UsageError, suggestion
from gpuwb.model.names import is_dns_name
from gpuwb.model.results.rows import Row

_log = logging.getLogger(__name__)

NODE_COLUMNS = (
    *("node", "vendor", "model", "gpus", "capacity", "allocatable", "in_use", "sharing", "pool", "ready", "cordoned"),
    *("taints", "testing", "verdict", "driver", "used_by", "note", "status", "reason", "next_step"),
    *("quarantined_by", "quarantined_at", "quarantine_reason", "rack"),
)
POD_COLUMNS = ("namespace", "pod", "node", "phase", "gpus", "created")
KUBERNETES_EVENT_COLUMNS = ("time", "namespace", "type", "reason", "object", "source", "node", "count", "message")

# Up to this many named nodes are fetched one by one; beyond, one listing is cheaper.
_FEW = 20
_FIRST_PAGE = 100
_EVENT_DECODER = msgspec.json.Decoder(Event)


def each_node(api: Api, selector: str | None = None) -> Iterator[Node]:
    try:
        for page, _ in api.pages(NODES.path(), Node, {"labelSelector": selector}):
            yield from map(_with_shared_labels, page)
    except ApiError as error:
        if error.status == 400 and selector:
            raise UsageError(f"{selector!r} is not a label selector: {error}") from error
        raise


def _with_shared_labels(node: Node) -> Node:
    """A pool's nodes have nearly the same hundred labels, whose copies would be a large part of a listing's memory."""
    labels = node.metadata.labels
    shared = zip(_shared(tuple(labels)), map(sys.intern, labels.values()), strict=True)
    force_setattr(node.metadata, "labels", dict(shared))
    return node


@functools.lru_cache(64)
def _shared(keys: tuple[str, ...]) -> tuple[str, ...]:
    return keys


def each_event(api: Api, namespace: str | None, query: Query | None = None) -> Iterator[Event]:
    for page, _ in api.pages(EVENTS.path(namespace), msgspec.Raw, {"limit": 2000, **(query or {})}):
        yield from decoded_events(page)


def decoded_events(items: Iterable[msgspec.Raw]) -> Iterator[Event]:
    """One that cannot be read, as with a time in the year 0, is reported and ignored."""
    for item in items:
        try:
            yield _EVENT_DECODER.decode(item)
        except msgspec.ValidationError as error:
            name = msgspec.json.decode(item, type=Named).metadata.name
            _log.warning("the Event %s is ignored: %s", name, error)


def find_node(api: Api, name: str) -> Node | None:
    return api.find(NODES.path(name=name), Node)


def get_node(api: Api, name: str) -> Node:
    return api.get(NODES.path(name=name), Node)


def node_names_with(api: Api, selector: str) -> set[str]:
    nodes = api.items(NODES.path(), Named, {"labelSelector": selector}, metadata_only=True)
    return {node.metadata.name for node in nodes}


def list_pods(
    api: Api, namespace: str | None = None, *, labels: str | None = None, fields: str | None = None
) -> list[Pod]:
    return api.items(PODS.path(namespace), Pod, {"labelSelector": labels, "fieldSelector": fields})


def list_daemon_sets(api: Api) -> list[DaemonSet]:
    return api.items(Resource("apps/v1", "daemonsets").path(), DaemonSet)


def check_selector(api: Api, selector: str | None) -> None:
    if selector:
        next(each_node(api, selector), None)


def find_nodes(api: Api, names: Sequence[str]) -> list[Node]:
    """Those of the named nodes that exist."""
    return list(with_dra(api, found, names[0] if len(names) == 1 else None)) if (found := _named(api, names)) else []


def _named(api: Api, names: Sequence[str]) -> list[Node]:
    if len(names) <= _FEW:
        return list(filter(None, (find_node(api, name) for name in filter(is_dns_name, names))))
    found = {node.metadata.name: node for node in each_node(api)}
    return [found[name] for name in names if name in found]


def choose_nodes(api: Api, names: Sequence[str], selector: str | None) -> list[Node]:
    """The named nodes that match the selector. A name that no node has is an error."""
    if not names:
        return list(with_dra(api, each_node(api, selector)))
    found = {node.metadata.name: node for node in find_nodes(api, names)}
    if missing := [name for name in names if name not in found]:
        everyone = [node.metadata.name for node in api.items(NODES.path(), Named, metadata_only=True)]
        more = f" (nor {', '.join(map(repr, missing[1:6]))}{', ...' if missing[6:] else ''})" if missing[1:] else ""
        context = api.credentials.context
        raise UsageError(f"context {context} has no node {missing[0]!r}{more}.{suggestion(missing[0], everyone)}")
    matching = {node.metadata.name for node in each_node(api, selector)} if selector else found
    return [found[name] for name in dict.fromkeys(names) if name in matching]


def gpu_nodes(api: Api, selector: str | None = None) -> Iterator[GpuNode]:
    return filter(None, map(describe, with_dra(api, each_node(api, selector))))


def first_gpu_nodes(api: Api, selector: str | None, most: int) -> list[GpuNode] | None:
    """With one small request. None if there are no others, and so no point in showing these first."""
    page = next(api.pages(NODES.path(), Node, {"labelSelector": selector, "limit": _FIRST_PAGE}))[0]
    return list(filter(None, map(describe, with_dra(api, page))))[:most] if len(page) == _FIRST_PAGE else None


def find_tenants(api: Api, node: str | None = None) -> Tenants:
    pages = api.pages(PODS.path(), Pod, {"fieldSelector": f"{UNFINISHED},spec.nodeName={node}" if node else UNFINISHED})
    return Tenants(pod for page, _ in pages for pod in page)


def is_unplaced(api: Api, pod: Pod) -> bool:
    """Whether that very pod still exists and has no node."""
    current = api.find(PODS.path(pod.metadata.namespace, pod.metadata.name), Pod)
    return current is not None and current.metadata.uid == pod.metadata.uid and not current.spec.node_name


def node_row(node: GpuNode, tenants: Tenants | None) -> Row:
    """Without the pods, what is in use is unknown."""
    spec = node.source.spec
    return {
        "node": node.name,
        "vendor": node.vendor,
        "model": node.model,
        "gpus": node.gpus,
        "capacity": sum(node.capacity.values()),
        "allocatable": sum(node.allocatable.values()),
        "in_use": tenants.count_in_use(node) if tenants else None,
        "sharing": node.sharing,
        "pool": node.pool,
        "rack": node.rack,
        "ready": node.ready,
        "cordoned": spec.unschedulable,
        "taints": [str(taint) for taint in spec.taints],
        "testing": node.testing,
        "driver": node.driver,
        "used_by": tenants.users(node) if tenants else None,
        "note": node.unusable or (tenants and tenants.why_unknown(node)) or None,
    }


def pod_rows(api: Api, namespace: str | None, selector: str | None) -> list[Row]:
    return [
        {
            "namespace": pod.metadata.namespace,
            "pod": pod.metadata.name,
            "node": pod.spec.node_name or None,
            "phase": pod.status.phase,
            "gpus": gpu_count(pod),
            "created": pod.metadata.creation_timestamp,
        }
        for page, _ in api.pages(PODS.path(namespace), Pod, {"labelSelector": selector})
        for pod in page
    ]


def kubernetes_event_rows(api: Api, namespace: str | None) -> list[Row]:
    return [
        {
            "time": event.time,
            "namespace": event.metadata.namespace,
            "type": event.type,
            "reason": event.reason,
            "object": f"{event.involved_object.kind.lower()}/{event.involved_object.name}",
            "source": event.source.component or None,
            "node": event.source.host or None,
            "count": event.count,
            "message": event.message,
        }
        for event in each_event(api, namespace)
    ]
