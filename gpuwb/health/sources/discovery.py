"""Which cards a node holds, as its exporter says."""

import logging
import threading

from gpuwb.cluster.client.api import Api
from gpuwb.cluster.nodes.exporters import Exporter, find_exporters, read_page
from gpuwb.errors import GpuwbError
from gpuwb.health.readers.metrics import gpus_on_page
from gpuwb.model.results.records import Gpu

_log = logging.getLogger(__name__)


class GpuDiscovery:
    """Exporters are optional, so one that is absent or silent gives no cards and at most one warning."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._lock = threading.Lock()
        self._exporters: dict[str, Exporter] | None = None
        self._has_warned = False

    def cards(self, node: str) -> list[Gpu]:
        try:
            with self._lock:
                if self._exporters is None:
                    self._exporters = {}
                    self._exporters = find_exporters(self._api)
            exporter = self._exporters.get(node)
            return gpus_on_page(read_page(self._api, exporter)) if exporter else []
        except GpuwbError as error:
            if not self._has_warned:
                self._has_warned = True
                _log.warning("cannot read the exporter of %s, so some GPUs may go unnamed: %s", node, error)
            return []
