"""The health of a cluster's GPU nodes, pass after pass."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuwb.cluster.client.api import Api
from gpuwb.cluster.client.objects import Pod
from gpuwb.cluster.client.selectors import parse_selector
from gpuwb.cluster.nodes.exporters import AMD_PORT, NVIDIA_PORT, Exporter, exporters_among
from gpuwb.cluster.nodes.inventory import GpuNode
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


class FleetReader:
    def __init__(self, api: Api, sources: Sources) -> None:
        self._sources = sources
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
        asked = (node for node in nodes if node.ready and node.name in exporters)
        return self._scraper.read({node.name: self._with_port(exporters[node.name], node) for node in asked})

    def _with_port(self, exporter: Exporter, node: GpuNode) -> Exporter:
        sources, is_amd = self._sources, node.vendor == "amd"
        chosen = sources.exporter_port or (sources.amd_exporter_port if is_amd else None)
        return replace(exporter, port=chosen or exporter.port or (AMD_PORT if is_amd else NVIDIA_PORT))


def _judge(node: GpuNode, scrape: Scrape, pods: Sequence[Pod], observed: Iterable[Observation]) -> NodeHealth:
    try:
        return judge_node(node, scrape, pods, observed)
    except Exception as error:  # One odd node must not blind a watcher to all the others.
        _log.debug("cannot judge %s", node.name, exc_info=True)
        why = silence("gpuwb", f"cannot read this node: {error!r}")
        unknown = GpuHealth(node=node.name, gpu=Gpu(), state=State.UNKNOWN, findings=(why,))
        return NodeHealth(node=node.name, gpus=(unknown,), problems=(why.text,))
