"""Keeping new work off a node. No pod is evicted, and only gpuwb's label and taint change."""

import getpass
import logging
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.api import Api, ApiError
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.objects import DaemonSet, Node
from gpuwb.cluster.install.rights import user_name
from gpuwb.cluster.nodes.inventory import describe
from gpuwb.cluster.nodes.node_labels import Patch, change_node, is_quarantined, quarantine_of, status_of
from gpuwb.cluster.nodes.queries import find_node, list_daemon_sets
from gpuwb.cluster.nodes.tenants import selects, tolerates
from gpuwb.cluster.results.journal import write_entry
from gpuwb.cluster.results.quarantine_cap import room_for
from gpuwb.model.names import digest
from gpuwb.model.nodes.failures import OpenFinding
from gpuwb.model.nodes.taints import QUARANTINE
from gpuwb.model.results.journal import Entry, Happening
from gpuwb.model.results.records import Record
from gpuwb.model.results.rows import Row, diagnosis_of

_log = logging.getLogger(__name__)

QUARANTINE_COLUMNS = ("node", "result", "who", "why", "run", "cannot_return")


def quarantine(cluster: Cluster, nodes: Sequence[Node], why: str, run: str | None, *, dry_run: bool) -> list[Row]:
    who, daemon_sets = who_am_i(cluster.api), _daemon_sets(cluster.api)
    rows = []
    for node in nodes:
        reason, cause = next(((diagnosis_of(failure.reason), failure.run) for failure in _failures(node)), ("", None))
        entry = quarantine_entry(node, who, why or reason, run or cause)
        if is_quarantined(node) or not (dry_run or _mark(cluster, entry, lambda _: True)):
            result, entry = "already quarantined", quarantine_of(node) or entry
        else:
            result = "would quarantine" if dry_run else "quarantined"
        said = {"node": entry.node, "result": result, "who": entry.who, "why": entry.why, "run": entry.run}
        rows.append(said | {"cannot_return": _blocked(node, daemon_sets)})
    return rows


def quarantine_failed(cluster: Cluster, record: Record, most: int) -> None:
    """For a campaign or a watcher: only while this run's failure is open."""

    def failures(node: Node) -> list[OpenFinding]:
        return [item for item in _failures(node) if item.run == record.run]

    node = find_node(cluster.api, record.node)
    if node and failures(node) and not is_quarantined(node):
        entry = quarantine_entry(node, who_am_i(cluster.api), diagnosis_of(failures(node)[0].reason), record.run)
        # An administrator may release the node meanwhile.
        if problem := quarantine_within(cluster, node, entry, most, lambda current: bool(failures(current))):
            _log.warning("%s", problem)


def quarantine_within(
    cluster: Cluster, node: Node, entry: Entry, most: int, only_if: Callable[[Node], bool], because: str = ""
) -> str | None:
    """Up to `most` nodes in the cluster. Returns what to warn of, if the cap was reached."""
    with room_for(cluster, entry.node, most) as has_room:
        if not has_room:
            full = f"{most} nodes are in quarantine already (--max-quarantined)"
            return f"node {entry.node} should be quarantined, and is not: {full}"
        is_new = _mark(cluster, entry, only_if)
    if is_new:
        blocked = ", ".join(_blocked(node, _daemon_sets(cluster.api)))
        note = f"; these DaemonSets do not tolerate the taint: {blocked}" if blocked else ""
        _log.warning("node %s is quarantined%s%s", entry.node, because, note)
    return None


def quarantine_entry(node: Node, who: str | None, why: str, run: str | None) -> Entry:
    gpu_node = describe(node)
    return replace(
        new_entry(Happening.QUARANTINED, node.metadata.name, who, why, run),
        gpus=gpu_node.gpus if gpu_node else None,
        node_uid=node.metadata.uid,
        boot_id=node.status.node_info.boot_id or None,
    )


def new_entry(happening: Happening, node: str, who: str | None, why: str, run: str | None) -> Entry:
    now = datetime.now(UTC)
    name = digest(f"{happening} {node} {now}", 20)
    return Entry(id=name, time=now, happening=happening, node=node, who=who, why=why[:1000], run=run or None)


def who_am_i(api: Api) -> str:
    """The cluster's name for us, and this machine's, since many administrators share one credential."""
    user = user_name(api)
    try:
        return f"{user} ({getpass.getuser()})"
    except (KeyError, OSError):
        return user


def _failures(node: Node) -> list[OpenFinding]:
    return [finding for finding in status_of(node).findings if finding.verdict.is_failure]


def _mark(cluster: Cluster, entry: Entry, only_if: Callable[[Node], bool]) -> bool:
    def change(current: Node) -> Patch | None:
        if is_quarantined(current) or not only_if(current):
            return None
        note = {keys.QUARANTINE_ANNOTATION: msgspec.json.encode(entry).decode()}
        taints = [*(taint for taint in current.spec.taints if not QUARANTINE.tolerates(taint)), QUARANTINE]
        return {"metadata": {"labels": {keys.QUARANTINED: "true"}, "annotations": note}, "spec": {"taints": taints}}

    if is_new := change_node(cluster.api, entry.node, change):
        write_entry(cluster, entry)
    return is_new


def _blocked(node: Node, daemon_sets: Sequence[DaemonSet]) -> list[str]:
    return [
        f"{item.metadata.namespace}/{item.metadata.name}"
        for item in daemon_sets
        if selects(item.spec.template, node) and not tolerates(item.spec.template, QUARANTINE)
    ]


def _daemon_sets(api: Api) -> list[DaemonSet]:
    try:
        return list_daemon_sets(api)
    except ApiError as error:
        _log.warning("cannot tell which DaemonSets tolerate the quarantine taint: %s", error)
        return []
