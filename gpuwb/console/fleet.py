"""The fleet as the console lists it: each node's row, with its labels and status."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gpuwb.cluster.client.keys import RUNNING_STEMS
from gpuwb.cluster.client.objects import Pod
from gpuwb.cluster.client.selectors import parse_selector
from gpuwb.cluster.nodes import queries
from gpuwb.cluster.nodes.inventory import GpuNode
from gpuwb.health.fleet import pods_for_health
from gpuwb.health.status.node import NodeStatus
from gpuwb.model.results.rows import Row, diagnosis_of
from gpuwb.workbench.nodes import node_rows
from gpuwb.workbench.options.connection import Connection

_SEARCHED = ("node", "model", "pool", "driver", "verdict", "status", "reason", "quarantine_reason")
_MOST_LABELS_SHOWN = 4


@dataclass(frozen=True)
class FleetNode:
    row: Row
    labels: dict[str, str]
    status: NodeStatus

    @property
    def place(self) -> str | None:
        return self.row["rack"] or self.row["pool"] or None

    @functools.cached_property
    def text(self) -> str:
        labels = (f"{key}={value}" for key, value in self.labels.items())
        return " ".join([*(self.row[name] or "" for name in _SEARCHED), *self.row["states"], *labels]).casefold()

    def shown_labels(self, keys: Sequence[str]) -> tuple[list[str], list[str]]:
        """The site's own, the rack's first; and all of them."""
        own = [key for key in keys if key in self.labels and ("/" not in key or key.endswith("/rack"))]
        pairs = {key: f"{key}={value}" for key, value in sorted(self.labels.items())}
        return [pairs[key] for key in own[:_MOST_LABELS_SHOWN]], list(pairs.values())


@dataclass(frozen=True)
class Fleet:
    nodes: dict[str, FleetNode]
    # The one that it was read with, which the field may no longer hold.
    selector: str
    why_empty: str
    is_whole: bool = True

    def telling_labels(self) -> list[str]:
        """The keys to group by: the racks', the site's own, and any other on which nodes differ."""
        values: dict[str, set[str]] = defaultdict(set)
        for key, value in set().union(*(node.labels.items() for node in self.nodes.values())):
            values[key].add(value)
        keys = (key for key in values if ("/" not in key or len(values[key]) > 1 or key.endswith("/rack")))
        lasting = {key for key in keys if not key.startswith(RUNNING_STEMS)}
        return sorted(lasting - {"kubernetes.io/hostname"}, key=lambda key: (not key.endswith("rack"), "/" in key, key))


def read_fleet(connection: Connection, selector: str) -> Fleet:
    parse_selector(selector)
    api = connection.cluster.api
    nodes = list(queries.gpu_nodes(api, selector or None))
    why_empty = "No node matches." if selector else "This cluster has no GPU node just now."
    return Fleet(_described(connection, nodes, pods_for_health(api, nodes)), selector, why_empty)


def read_first(connection: Connection, selector: str, most: int) -> Fleet | None:
    """None for a fleet that is small enough to be read at once."""
    parse_selector(selector)
    api = connection.cluster.api
    if not (nodes := queries.first_gpu_nodes(api, selector or None, most)):
        return None
    pods = [pod for node in nodes for pod in pods_for_health(api, [node])]
    return Fleet(_described(connection, nodes, pods), selector, "", is_whole=False)


def _described(connection: Connection, nodes: Sequence[GpuNode], pods: Sequence[Pod]) -> dict[str, FleetNode]:
    described = {}
    for node, (row, status) in zip(nodes, node_rows(connection, nodes, pods), strict=True):
        held = {
            "quarantined": status.facts.quarantine,
            "not ready": not row["ready"],
            "cordoned": row["cordoned"],
            "under test": row["testing"],
        }
        states = [state for state, holds in held.items() if holds]
        reason = row["reason"] and diagnosis_of(row["reason"])
        described[node.name] = FleetNode(row | {"states": states, "reason": reason}, node.labels, status)
    return described
