"""A row for each GPU node, with its status."""

import contextlib
import gc
import logging
from collections.abc import Iterator, Sequence

import pandas as pd

from gpuwb.cluster.client.objects import Pod
from gpuwb.cluster.nodes.inventory import GpuNode
from gpuwb.cluster.nodes.queries import NODE_COLUMNS, gpu_nodes, node_row
from gpuwb.cluster.nodes.tenants import Tenants
from gpuwb.health.fleet import pods_for_health
from gpuwb.health.status.node import NodeStatus
from gpuwb.lifecycle.statuses import read_statuses
from gpuwb.model.results.rows import Row
from gpuwb.views.html.rendering import count
from gpuwb.workbench.options.connection import Connection
from gpuwb.workbench.options.frames import frame

_log = logging.getLogger(__name__)

_LEFT_OUT = (
    "the exporters of %s were not asked, so a fault that only they show is not listed. "
    "Narrow the selector, set `prometheus`, or run `gpuwb health`."
)


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """A large fleet's objects form no cycles, and searching them for some took a tenth of the table's CPU."""
    # Only a thread that will resume it may pause it.
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_gc_paused()
def node_table(connection: Connection, selector: str | None) -> pd.DataFrame:
    api = connection.cluster.api
    nodes = list(gpu_nodes(api, selector))
    return frame((row for row, _ in node_rows(connection, nodes, pods_for_health(api, nodes))), NODE_COLUMNS)


def node_rows(
    connection: Connection, nodes: Sequence[GpuNode], pods: Sequence[Pod]
) -> Iterator[tuple[Row, NodeStatus]]:
    statuses, tenants = read_statuses(connection.cluster, nodes, connection.sources(), pods), Tenants(pods)
    if statuses.left_out:
        _log.warning(_LEFT_OUT, count(statuses.left_out, "node"))
    for node in nodes:
        status = statuses.by_node[node.name]
        yield node_row(node, tenants) | status.row(), status
