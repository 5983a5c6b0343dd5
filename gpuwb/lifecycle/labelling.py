"""Changing nodes' labels and taints for people, with a result for each node."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
from msgspec import Struct

from gpuwb.cluster.client.api import Api, ApiError
from gpuwb.cluster.client.objects import Node
from gpuwb.cluster.nodes.node_labels import Patch, change_node, patch_labels
from gpuwb.errors import ClusterError, UsageError
from gpuwb.model.names import check_label
from gpuwb.model.nodes.taints import QUARANTINE, Taint
from gpuwb.model.results.rows import Row

_log = logging.getLogger(__name__)

LABEL_COLUMNS = ("node", "result", "changes", "was", "error")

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
        taints = (*self.add_taints, *self.remove_taints)
        if ours := next(filter(_is_ours, (*self.labels, *(taint.key for taint in taints))), None):
            raise UsageError(
                f"{ours} is gpuwb's own, and follows from each GPU's status. "
                "Use `gpuwb quarantine`, `gpuwb retest` or `gpuwb release` to change that."
            )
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

    def overwritten(self, node: Node) -> list[str]:
        labels = node.metadata.labels
        return [f"{key}={labels[key]}" for key in self.label_changes(node) if key in labels]

    def warnings(self, nodes: Sequence[Node]) -> list[str]:
        removed = (key for key, value in self.labels.items() if value is None and _is_kubernetes(key))
        return [
            f"{key} is a label of Kubernetes' own. Without it, pods that select nodes by it may not be scheduled"
            for key in removed
            if any(key in node.metadata.labels for node in nodes)
        ]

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
        row["was"] = change.overwritten(node)
        if not changes or dry_run:
            return row | {"result": "would change"} if changes else row
        try:
            _apply(api, node, change)
        except ClusterError as error:
            return row | {"result": "failed", "error": str(error)}
        return row | {"result": "changed"}

    for warning in change.warnings(nodes):
        _log.warning("%s", warning)
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(one, nodes))


def _is_ours(key: str) -> bool:
    return key.startswith("gpuwb/") or key == QUARANTINE.key


def _is_kubernetes(key: str) -> bool:
    return "/" in key and f".{key.partition('/')[0]}".endswith((".kubernetes.io", ".k8s.io"))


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
