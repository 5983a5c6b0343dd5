"""A row for each GPU node, with its status."""

import logging
from collections.abc import Sequence

from gpuwb.cluster.client.objects import Pod
from gpuwb.cluster.nodes.inventory import GpuNode
from gpuwb.cluster.nodes.queries import node_row
from gpuwb.cluster.nodes.tenants import Tenants
from gpuwb.health.status.node import NodeStatus
from gpuwb.lifecycle.statuses import read_statuses
from gpuwb.model.results.rows import Row
from gpuwb.views.html.rendering import count
from gpuwb.workbench.options.connection import Connection

_log = logging.getLogger(__name__)

_LEFT_OUT = (
    "the exporters of %s were not asked, so a fault that only they show is not listed. "
    "Narrow the selector, set `prometheus`, or run `gpuwb health`."
)


def node_rows(connection: Connection, nodes: Sequence[GpuNode], pods: Sequence[Pod]) -> list[tuple[Row, NodeStatus]]:
    statuses, tenants = read_statuses(connection.cluster, nodes, connection.sources(), pods), Tenants(pods)
    if statuses.left_out:
        _log.warning(_LEFT_OUT, count(statuses.left_out, "node"))
    found = (statuses.by_node[node.name] for node in nodes)
    return [(node_row(node, tenants) | status.row(), status) for node, status in zip(nodes, found, strict=True)]
