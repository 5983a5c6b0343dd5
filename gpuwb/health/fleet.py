"""The health of a cluster's GPU nodes, pass after pass."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.api import Api
from gpuwb.cluster.client.objects import Pod
from gpuwb.cluster.client.selectors import parse_selector
from gpuwb.cluster.jobs import pre_start
from gpuwb.cluster.nodes.exporters import AMD_PORT, NVIDIA_PORT, Exporter, exporters_among
from gpuwb.cluster.nodes.inventory import GpuNode
from gpuwb.cluster.nodes.node_labels import status_of
from gpuwb.cluster.nodes.queries import list_pods
from gpuwb.cluster.nodes.tenants import UNFINISHED
from gpuwb.config.options import WatchOptions
from gpuwb.errors import UsageError
from gpuwb.health.node import judge_node
from gpuwb.health.rules.findings import GpuHealth, NodeHealth, State, silence
from gpuwb.health.rules.observations import Observation
from gpuwb.health.sources.prometheus import Prometheus
from gpuwb.health.sources.registry import HEALTH_SOURCES
from gpuwb.health.sources.scraping import Scrape, Scraper, query_fleet
from gpuwb.model.results.records import Gpu

_log = logging.getLogger(__name__)

_NOT_READY = silence("node", "it is not Ready, so its exporter was not asked", "Look at the node and its kubelet.")
_NOT_ASKED = silence("exporter", "it was not asked, since the fleet is large", "Run `gpuwb health`.")
_NO_EXPORTER = silence(
    "exporter",
    "none is running on this node",
    "Install dcgm-exporter or AMD's metrics exporter, or give --exporter-selector or --prometheus.",
)


class Sources(Struct, frozen=True, kw_only=True):
    # With a server's URL, no exporter is asked.
    prometheus: str | None = None
    # For exporters whose pods are labelled, or listen, in a way of their own.
    exporter_selector: str | None = None
    exporter_port: int | None = None
    # A DeviceConfig's, which says nothing of NVIDIA nodes.
    amd_exporter_port: int | None = None
    requests_per_second: float = WatchOptions().requests_per_second

    def __post_init__(self) -> None:
        for port in (self.exporter_port, self.amd_exporter_port):
            if port is not None and not 1 <= port <= 65535:
                raise UsageError(f"an exporter's port must be from 1 to 65535, not {port}")
        if not self.requests_per_second > 0:
            raise UsageError(f"the requests a second must be above 0, not {self.requests_per_second}")
        parse_selector(self.exporter_selector or "")


def pods_for_health(api: Api, nodes: Sequence[GpuNode]) -> list[Pod]:
    """The unfinished pods, and those that a pre-start check has ended."""
    where = f",spec.nodeName={nodes[0].name}" if len(nodes) == 1 else ""
    unfinished = list_pods(api, fields=UNFINISHED + where)
    return [*unfinished, *list_pods(api, labels=pre_start.LABEL, fields=f"status.phase=Failed{where}")]


class FleetReader:
    def __init__(self, api: Api, sources: Sources, *, most_scrapes: int | None = None) -> None:
        self._sources, self._most_scrapes = sources, most_scrapes
        # How many exporters the last pass left out, for `most_scrapes`.
        self.left_out = 0
        self._prometheus = Prometheus(sources.prometheus) if sources.prometheus else None
        self._scraper = Scraper(api, sources.requests_per_second)
        self._registered = [make(api) for make in HEALTH_SOURCES]

    def read(self, nodes: Sequence[GpuNode], pods: Iterable[Pod]) -> list[NodeHealth]:
        """In the order of `nodes`. It lists nothing itself, and whatever fails becomes a node's problem.

        `pods` are the cluster's unfinished ones. A finished one among them counts only for its pre-start check.
        """
        pods = list(pods)
        on_node: dict[str, list[Pod]] = defaultdict(list)
        for pod in pods:
            on_node[pod.spec.node_name].append(pod)
        scrapes = self._scrape(nodes, exporters_among(pods, self._sources.exporter_selector))
        said = [source.read(nodes) for source in self._registered]
        return [
            _judge(
                node,
                scrapes.get(node.name, _NO_EXPORTER if node.ready else _NOT_READY),
                on_node[node.name],
                (seen for by_node in said for seen in by_node.get(node.name, ())),
            )
            for node in nodes
        ]

    def _scrape(self, nodes: Sequence[GpuNode], exporters: dict[str, Exporter]) -> dict[str, Scrape]:
        if self._prometheus:
            return query_fleet(self._prometheus, [node.name for node in nodes], exporters)
        asked, others = [node for node in nodes if node.ready and node.name in exporters], []
        if self._most_scrapes and len(asked) > self._most_scrapes:
            asked.sort(key=_reasons_to_ask, reverse=True)
            asked, others = asked[: self._most_scrapes], asked[self._most_scrapes :]
        self.left_out = len(others)
        scrapes = self._scraper.read({node.name: self._with_port(exporters[node.name], node) for node in asked})
        return scrapes | {node.name: _NOT_ASKED for node in others}

    def _with_port(self, exporter: Exporter, node: GpuNode) -> Exporter:
        sources, is_amd = self._sources, node.vendor == "amd"
        chosen = sources.exporter_port or (sources.amd_exporter_port if is_amd else None)
        return replace(exporter, port=chosen or exporter.port or (AMD_PORT if is_amd else NVIDIA_PORT))


def _reasons_to_ask(node: GpuNode) -> tuple[bool, bool]:
    """A node's cards change only while it is down."""
    tests = status_of(node.source)
    is_suspect = node.allocatable != node.capacity or keys.INCIDENTS in node.source.metadata.annotations
    has_rebooted = tests.boot_id != node.source.status.node_info.boot_id
    return is_suspect or bool(tests.findings) or tests.at_best != "pass", has_rebooted


def _judge(node: GpuNode, scrape: Scrape, pods: Sequence[Pod], observed: Iterable[Observation]) -> NodeHealth:
    try:
        return judge_node(node, scrape, pods, observed)
    except Exception as error:  # One odd node must not blind a watcher to all the others.
        _log.debug("cannot judge %s", node.name, exc_info=True)
        why = silence("gpuwb", f"cannot read this node: {error!r}")
        unknown = GpuHealth(node=node.name, gpu=Gpu(), state=State.UNKNOWN, findings=(why,))
        return NodeHealth(node=node.name, gpus=(unknown,), problems=(why.text,))
