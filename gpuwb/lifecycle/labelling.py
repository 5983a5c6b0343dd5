"""Changing nodes' labels and taints for people, with a result for each node."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
from msgspec import Struct

from gpuwb.cluster.client.api import Api, ApiError
from gpuwb.cluster.client.objects import Node
from gpuwb.cluster.nodes.node_labels import Patch, change_node, patch_labels
from gpuwb.errors import ClusterError, UsageError
from gpuwb.model.names import check_label
from gpuwb.model.nodes.taints import Taint
from gpuwb.model.results.rows import Row

LABEL_COLUMNS = ("node", "result", "changes", "error")

_THREADS = 16


class Relabelling(Struct, frozen=True, kw_only=True):
    # None removes a label.
    labels: Mapping[str, str | None] = {}
    add_taints: Sequence[Taint] = ()
    remove_taints: Sequence[Taint] = ()

    def __post_init__(self) -> None:
        if not (self.labels or self.add_taints or self.remove_taints):
            raise UsageError("there is nothing to change: give a label or a taint")
        for key, value in self.labels.items():
            check_label(key, value)
        for taint in self.add_taints:
            if taint.effect is None:
                raise UsageError(f"the taint {taint} needs an effect, such as {taint}:NoSchedule")
            if taint.effect == "NoExecute":
                raise UsageError(f"the taint {taint} would evict the node's tenants, which gpuwb never does")

    def label_changes(self, node: Node) -> dict[str, str | None]:
        return {key: value for key, value in self.labels.items() if node.metadata.labels.get(key) != value}

    def taints_after(self, node: Node) -> list[Taint]:
        present = node.spec.taints
        new = [taint for taint in self.add_taints if str(taint) not in map(str, present)]
        # A node holds one taint for each key and effect.
        leaving = [*self.remove_taints, *(Taint(taint.key, effect=taint.effect) for taint in new)]
        return [*(taint for taint in present if not any(gone.tolerates(taint) for gone in leaving)), *new]

    def describe(self, node: Node) -> list[str]:
        before, after = node.spec.taints, self.taints_after(node)
        return [
            *(f"-{key}" if value is None else f"{key}={value}" for key, value in self.label_changes(node).items()),
            *(f"-taint {taint}" for taint in before if taint not in after),
            *(f"taint {taint}" for taint in after if taint not in before),
        ]


def relabel(api: Api, nodes: Sequence[Node], change: Relabelling, *, dry_run: bool) -> list[Row]:
    def one(node: Node) -> Row:
        changes = change.describe(node)
        row = {"node": node.metadata.name, "result": "unchanged", "changes": changes, "error": None}
        if not changes or dry_run:
            return row | {"result": "would change"} if changes else row
        try:
            _apply(api, node, change)
        except ClusterError as error:
            return row | {"result": "failed", "error": str(error)}
        return row | {"result": "changed"}

    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(one, nodes))


def _apply(api: Api, node: Node, change: Relabelling) -> None:
    name = node.metadata.name
    if not (change.add_taints or change.remove_taints):
        patch_labels(api, name, change.label_changes(node))
        return

    # A patch replaces the whole list of taints, and would lose another writer's without the version check.
    def patch(current: Node) -> Patch:
        taints = msgspec.to_builtins(change.taints_after(current))
        return {"metadata": {"labels": change.label_changes(current)}, "spec": {"taints": taints}}

    if not change_node(api, name, patch):
        raise ApiError(404, f"node {name} is no longer in the cluster")
