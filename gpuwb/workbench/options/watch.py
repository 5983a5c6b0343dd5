"""The options of a watch. The library, the notebook and the command line all name them alike."""

import functools
import logging
from datetime import timedelta
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuwb.cluster.nodes.device_config import DeviceConfig, read_device_config
from gpuwb.cluster.nodes.routes import Route
from gpuwb.errors import UsageError
from gpuwb.files.fields import split_names
from gpuwb.health.fleet import Sources
from gpuwb.model.nodes.taints import ANY_KEY, Taint, parse_taint
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.events import Dialect
from gpuwb.watcher.fleet import FleetWatcher
from gpuwb.watcher.loop import Watcher
from gpuwb.watcher.machine import MachineWatcher
from gpuwb.watcher.settings import WatchSettings
from gpuwb.workbench.options.campaign import QUARANTINE_CAP, QuarantineCap, load_config
from gpuwb.workbench.options.connection import Connection

_log = logging.getLogger(__name__)

_YEAR_S = 365 * 24 * 3600
_Seconds = Annotated[float, Meta(ge=0, le=_YEAR_S)]
_Count = Annotated[int, Meta(ge=1)]
_DEFAULTS = WatchSettings()


class WatchOptions(Struct, frozen=True, kw_only=True):
    duration: _Seconds | None = 0
    interval: Annotated[float, Meta(gt=0, le=_YEAR_S)] = 30
    cooldown: _Seconds = _DEFAULTS.cooldown.total_seconds()
    selector: str | None = None
    config: str | None = None
    device_config: str | None = None
    recipe: str | None = None
    timeout: int | None = None
    device: Backend | None = None
    dialect: Dialect | None = None
    route: Route | None = None
    tolerate: tuple[str, ...] = ()
    max_nodes: _Count = _DEFAULTS.max_nodes
    max_unhealthy: _Count | None = None
    quarantine: bool = False
    max_quarantined: QuarantineCap = QUARANTINE_CAP
    new_nodes: str | None = None
    prometheus: str | None = None
    exporter_selector: str | None = None
    exporter_port: int | None = None
    requests_per_second: float = _DEFAULTS.sources.requests_per_second
    prune: bool = False
    listen: str | None = None
    reports: str | None = None
    summary: str | None = None

    def watcher(self, site: Connection) -> Watcher:
        """Raises for whatever is wrong with the options, having changed nothing."""
        if site.remote is None:
            given = ("selector", "device_config", "route", "tolerate", "quarantine", "new_nodes", "prometheus", "prune")
            if name := next((name for name in given if getattr(self, name)), None):
                raise UsageError(f"{name} needs a cluster, and this watch is local")
            return MachineWatcher(site.history(), self._settings(site, self.config))
        amd = read_device_config(self.device_config, site.remote.api) if self.device_config else None
        amd_config = f"configmap/{amd.namespace}/{amd.config_name}" if amd and amd.config_name else None
        settings, pods = self._settings(site, self.config or amd_config), replace(site.pod_settings(), route=self.route)
        if amd:
            settings, pods = _with_amds(settings, amd), replace(pods, log_host_path=amd.logs_location.host_path)
        site.remote.require_installed()
        site.history().check()
        return FleetWatcher(site.remote, site.history(), settings, pods, prunes=self.prune)

    def _settings(self, site: Connection, config: str | None) -> WatchSettings:
        return WatchSettings(
            selector=self.selector,
            read_config=functools.partial(load_config, config, site.read_live_config) if config else None,
            recipe=self.recipe,
            timeout_s=self.timeout,
            device=self.device,
            dialect=self.dialect,
            tolerate=tuple(map(parse_taint, split_names(self.tolerate))),
            sources=Sources(
                prometheus=self.prometheus,
                exporter_selector=self.exporter_selector,
                exporter_port=self.exporter_port,
                requests_per_second=self.requests_per_second,
            ),
            cooldown=timedelta(seconds=self.cooldown),
            max_nodes=self.max_nodes,
            max_unhealthy=self.max_unhealthy,
            max_quarantined=self.max_quarantined if self.quarantine else 0,
            new_nodes=self.new_nodes,
        )


def _with_amds(settings: WatchSettings, amd: DeviceConfig) -> WatchSettings:
    if not amd.exporter_enabled:
        _log.warning("the DeviceConfig's metricsExporter is not enabled, so the health of its GPUs may be unknown")
    turned_off = None if amd.runner_enabled else "the DeviceConfig's testRunner is not enabled, so no test starts"
    if turned_off:
        _log.warning("%s", turned_off)
    tolerations = (
        Taint(
            item.get("key", ANY_KEY),
            None if item.get("operator") == "Exists" else item.get("value", ""),
            item.get("effect"),
        )
        for item in amd.tolerations
    )
    return replace(
        settings,
        selector=",".join(filter(None, (settings.selector, amd.selector))) or None,
        tolerate=(*settings.tolerate, *tolerations),
        sources=replace(settings.sources, amd_exporter_port=amd.exporter_port),
        turned_off=turned_off,
    )
