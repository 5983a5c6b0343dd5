"""Keeping new work off a node, and letting it back. No pod is evicted, and only gpuwb's label and taint change."""

import getpass
import logging
import threading
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import msgspec

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.annotations import read_annotation
from gpuwb.cluster.client.api import Api, ApiError
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.objects import DaemonSet, Node
from gpuwb.cluster.install.rights import user_name
from gpuwb.cluster.nodes.inventory import describe
from gpuwb.cluster.nodes.node_labels import Patch, change_node, status_of, status_patch
from gpuwb.cluster.nodes.queries import count_nodes, find_node, list_daemon_sets
from gpuwb.cluster.nodes.tenants import selects, tolerates
from gpuwb.cluster.results.journal import write_entry
from gpuwb.model.names import digest
from gpuwb.model.nodes.status import OpenFinding
from gpuwb.model.nodes.taints import QUARANTINE
from gpuwb.model.results.journal import Entry, Happening
from gpuwb.model.results.records import Record
from gpuwb.model.results.rows import Row

_log = logging.getLogger(__name__)

QUARANTINE_COLUMNS = ("node", "result", "who", "why", "run", "cannot_return")
RELEASE_COLUMNS = ("node", "result", "who", "why", "cleared", "verdict")

# Counting the quarantined nodes and adding one must not interleave.
_CAP_LOCK = threading.Lock()


def quarantine(
    cluster: Cluster,
    nodes: Sequence[Node],
    why: str,
    run: str | None = None,
    *,
    dry_run: bool = False,
    only_if: Callable[[Node], bool] = lambda _: True,
) -> list[Row]:
    who, daemon_sets = _who(cluster.api), _daemon_sets(cluster.api)
    rows = []
    for node in nodes:
        failures = [finding for finding in status_of(node).findings if finding.verdict.is_failure]
        gpu_node = describe(node)
        entry = _entry(Happening.QUARANTINED, node, who, why, run or next((item.run for item in failures), None))
        entry = msgspec.structs.replace(entry, gpus=gpu_node.gpus if gpu_node else None)
        if _is_quarantined(node) or not (dry_run or _mark(cluster, entry, only_if)):
            result, entry = "already quarantined", read_annotation(node, keys.QUARANTINE_ANNOTATION, Entry) or entry
        else:
            result = "would quarantine" if dry_run else "quarantined"
        stranded = [
            f"{item.metadata.namespace}/{item.metadata.name}"
            for item in daemon_sets
            if selects(item.spec.template, node) and not tolerates(item.spec.template, QUARANTINE)
        ]
        rows.append(
            {
                "node": entry.node,
                "result": result,
                "who": entry.who,
                "why": entry.why,
                "run": entry.run,
                "cannot_return": stranded,
            }
        )
    return rows


def quarantine_failed(cluster: Cluster, record: Record, most: int) -> None:
    """For a campaign or a watcher: only while this run's failure is open, and up to `most` nodes in the cluster."""

    def failures(node: Node) -> list[OpenFinding]:
        return [item for item in status_of(node).findings if item.run == record.run and item.verdict.is_failure]

    with _CAP_LOCK:
        node = find_node(cluster.api, record.node)
        if node is None or not failures(node) or _is_quarantined(node):
            return
        if count_nodes(cluster.api, keys.QUARANTINED) >= most:
            _log.warning(
                "node %s failed and is not quarantined: %s nodes are in quarantine already (--max-quarantined)",
                record.node,
                most,
            )
            return
        # An administrator may release the node meanwhile.
        why = failures(node)[0].reason
        (row,) = quarantine(cluster, [node], why, record.run, only_if=lambda current: bool(failures(current)))
    if row["result"] == "quarantined":
        stranded = f"; these DaemonSets do not tolerate the taint: {', '.join(row['cannot_return'])}"
        _log.warning("node %s is quarantined%s", record.node, stranded if row["cannot_return"] else "")


def release(cluster: Cluster, nodes: Sequence[Node], why: str, *, dry_run: bool = False) -> list[Row]:
    """Lift the quarantine, and close the node's open failures."""
    who = _who(cluster.api)
    return [_release(cluster, node, who, why, dry_run) for node in nodes]


def _release(cluster: Cluster, node: Node, who: str, why: str, dry_run: bool) -> Row:
    row: Row = {"node": node.metadata.name, "who": who, "why": why, "result": "nothing to release", "cleared": []}

    def change(current: Node) -> Patch | None:
        node_status = status_of(current)
        failures = [finding for finding in node_status.findings if finding.verdict.is_failure]
        metadata = current.metadata
        row["verdict"] = metadata.labels.get(keys.VERDICT)
        has_marks = keys.QUARANTINED in metadata.labels or keys.QUARANTINE_ANNOTATION in metadata.annotations
        if not (failures or has_marks or _has_taint(current)):
            return None
        patch = (
            status_patch(node_status.released(max(finding.time for finding in failures)))
            if failures
            else {"metadata": {"labels": {}, "annotations": {}}}
        )
        patch["metadata"]["labels"][keys.QUARANTINED] = patch["metadata"]["annotations"][keys.QUARANTINE_ANNOTATION] = (
            None
        )
        row["cleared"] = list(dict.fromkeys(finding.run for finding in failures))
        row["verdict"] = patch["metadata"]["labels"].get(keys.VERDICT, row["verdict"])
        return patch | {"spec": {"taints": [taint for taint in current.spec.taints if taint.key != QUARANTINE.key]}}

    if dry_run:
        return row | {"result": "would release"} if change(node) else row
    if not change_node(cluster.api, node.metadata.name, change):
        return row
    write_entry(cluster, _entry(Happening.RELEASED, node, who, why, next(iter(row["cleared"]), None)))
    return row | {"result": "released"}


def _mark(cluster: Cluster, entry: Entry, only_if: Callable[[Node], bool]) -> bool:
    def change(current: Node) -> Patch | None:
        if _is_quarantined(current) or not only_if(current):
            return None
        note = {keys.QUARANTINE_ANNOTATION: msgspec.json.encode(entry).decode()}
        taints = [*current.spec.taints, *([] if _has_taint(current) else [QUARANTINE])]
        return {"metadata": {"labels": {keys.QUARANTINED: "true"}, "annotations": note}, "spec": {"taints": taints}}

    if is_new := change_node(cluster.api, entry.node, change):
        write_entry(cluster, entry)
    return is_new


def _has_taint(node: Node) -> bool:
    return any(map(QUARANTINE.tolerates, node.spec.taints))


def _is_quarantined(node: Node) -> bool:
    return keys.QUARANTINED in node.metadata.labels and _has_taint(node)


def _entry(happening: Happening, node: Node, who: str, why: str, run: str | None) -> Entry:
    name, now = node.metadata.name, datetime.now(UTC)
    return Entry(
        id=digest(f"{happening} {name} {now}", 20),
        time=now,
        happening=happening,
        node=name,
        who=who,
        why=why[:1000],
        run=run,
    )


def _who(api: Api) -> str:
    """The cluster's name for us, and this machine's, since many administrators share one credential."""
    user = user_name(api)
    try:
        return f"{user} ({getpass.getuser()})"
    except (KeyError, OSError):
        return user


def _daemon_sets(api: Api) -> list[DaemonSet]:
    try:
        return list_daemon_sets(api)
    except ApiError as error:
        _log.warning("cannot tell which DaemonSets tolerate the quarantine taint: %s", error)
        return []
