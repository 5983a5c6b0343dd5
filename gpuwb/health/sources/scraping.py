"""Getting each node's series: from its exporter through the API server, or from Prometheus."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from gpuwb.cluster.client.api import Api, ApiError
from gpuwb.cluster.nodes.exporters import Exporter, read_page
from gpuwb.errors import GpuwbError
from gpuwb.health.readers.exposition import Series, parse_page
from gpuwb.health.readers.metrics import read_series
from gpuwb.health.rules.findings import HealthFinding, silence
from gpuwb.health.rules.observations import Observation
from gpuwb.health.sources.prometheus import Prometheus

_log = logging.getLogger(__name__)

# What a node's exporter says of its cards, or why it says nothing.
Scrape = list[Observation] | HealthFinding

_THREADS = 24
# How far exporters that do not answer may delay a pass.
_OVERRUN_S = 10
_CHECK = "Check the server and its address."
_NODE_LABELS = ("node", "kubernetes_node", "node_name", "nodename", "hostname", "exported_hostname", "instance")


class Scraper:
    def __init__(self, api: Api, requests_per_second: float) -> None:
        self._api, self._gap_s = api, 1 / requests_per_second
        self._lock = threading.Lock()
        self._next_turn = 0.0
        self._failed_at: dict[str, float] = {}

    def read(self, exporters: Mapping[str, Exporter]) -> dict[str, Scrape]:
        """By node. Those that failed before go last, so that dead exporters crowd out no live one."""
        self._failed_at = {node: self._failed_at.get(node, 0) for node in exporters}
        nodes = sorted(exporters, key=self._failed_at.__getitem__)
        deadline = time.monotonic() + len(nodes) * self._gap_s + _OVERRUN_S
        refusals: dict[str, HealthFinding] = {}

        def scrape(node: str) -> Scrape:
            exporter = exporters[node]
            if exporter.namespace in refusals:
                return refusals[exporter.namespace]
            if time.monotonic() > deadline:
                return silence("exporter", "there was no time to ask it, because others were slow to answer")
            self._wait_for_turn()
            try:
                cards = _cards(parse_page(read_page(self._api, exporter)))
            except GpuwbError as error:
                self._failed_at[node] = time.monotonic()
                if isinstance(error, ApiError) and error.status == 403:
                    step = f"Run `gpuwb install --exporter-namespace {exporter.namespace}`, or give --prometheus."
                    return refusals.setdefault(exporter.namespace, silence("exporter", str(error), step))
                return silence("exporter", f"{exporter.full_name} cannot be read: {error}", "Look at that pod.")
            self._failed_at[node] = 0
            return cards or silence("exporter", f"{exporter.full_name} lists no GPU", "Look at that pod's log.")

        with ThreadPoolExecutor(_THREADS, "gpuwb-scrape") as pool:
            return dict(zip(nodes, pool.map(scrape, nodes), strict=True))

    def _wait_for_turn(self) -> None:
        with self._lock:
            now = time.monotonic()
            turn = max(now, self._next_turn)
            self._next_turn = turn + self._gap_s
        time.sleep(turn - now)


def query_fleet(prometheus: Prometheus, nodes: Sequence[str], exporters: Mapping[str, Exporter]) -> dict[str, Scrape]:
    """By node, which is that of the scraped pod, or else the one that a label names."""
    try:
        series, warnings = prometheus.read()
    except GpuwbError as error:
        return dict.fromkeys(nodes, silence("Prometheus", str(error), _CHECK))
    wanted = set(nodes)
    hosts = {exporter.pod: node for node, exporter in exporters.items()} | {node: node for node in wanted}
    on_node: dict[str | None, list[Series]] = defaultdict(list)
    for one in series:
        names = (one.labels.get(label, "").partition(":")[0].lower() for label in _NODE_LABELS)
        scraped = hosts.get(one.labels.get("pod", "")) if one.labels.get("pod") not in wanted else None
        on_node[scraped or next((hosts[name] for name in names if name in hosts), None)].append(one)
    absent = silence("Prometheus", "it has no GPU series of this node", "Check that it scrapes the node's exporter.")
    doubts = [silence("Prometheus", f"its answer may lack series: {text[:200]}", _CHECK) for text in warnings[:1]]

    def scrape(node: str) -> Scrape:
        try:
            cards = _cards(on_node[node])
        except GpuwbError as error:
            return silence("Prometheus", str(error))
        for card, doubt in product(cards, doubts):
            card.doubt(doubt)
        return cards or absent

    return {node: scrape(node) for node in nodes}


def _cards(series: Iterable[Series]) -> list[Observation]:
    try:
        return read_series(series)
    except GpuwbError:
        raise
    except Exception as error:  # One odd page must not blind a watcher to all the others.
        _log.debug("cannot read a node's series", exc_info=True)
        raise GpuwbError(f"gpuwb cannot parse its series: {error!r}") from error
