"""The rules for NVLinks, InfiniBand ports and collectives. Each is judged against its peers, or its model."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuwb.health.rules.faults import Fault
from gpuwb.health.rules.findings import HealthFinding
from gpuwb.model.recipes.limits import figures_of

_NEEDS_IMEX = re.compile(r"\bG[BH]\d{3}|NVL\d\d|\bVR\d{3}")
_MESH_GPUS = _BOARD_GPUS = 8
# Without in-switch reduction, and at 1 GiB, a sound board gives three quarters of its published figure.
_ALL_REDUCE_SHARE, _LEAST_BYTES = 0.6, 1 << 30


class NvLinks(NamedTuple):
    model: str | None
    up: int
    # Those that are listed as down. With `is_all_down` none is listed.
    down: tuple[int, ...] = ()
    is_all_down: bool = False


class Port(NamedTuple):
    name: str
    # In lower case, as ibstat spells them.
    state: str
    physical_state: str
    link_layer: str
    gb_s: float | None = None
    lanes: int | None = None
    adapter_type: str = ""


def nvlink_findings(source: str, links: NvLinks, everyone: Sequence[NvLinks]) -> list[HealthFinding]:
    figures = figures_of(links.model)
    most = max(other.up for other in everyone if other.model == links.model)
    # A virtual machine with one GPU of a baseboard has no link up, and one with half a cube mesh lacks some.
    is_part = len(everyone) < _MESH_GPUS if "cube_mesh" in figures else len(everyone) == 1 and not links.up
    expected = max(most, 0 if is_part else int(figures.get("nvlinks", 0)))
    if links.up >= expected or not (links.down or links.is_all_down) or (not links.up and _has_bridges(links.model)):
        return []
    which = f" (down: {', '.join(map(str, links.down))})" if links.up else ""
    fault = Fault.NVLINKS_DOWN if links.up and "nvlinks" in figures else Fault.NVLINKS_IN_DOUBT
    return [fault.finding(source, f"{links.up} of {expected} are up{which}")]


def link_reported_down(source: str, model: str | None, detail: str) -> list[HealthFinding]:
    """For a source that says only that some link is down."""
    fault = Fault.NVLINKS_DOWN if "nvlinks" in figures_of(model) else Fault.NVLINKS_IN_DOUBT
    return [] if _has_bridges(model) else [fault.finding(source, detail)]


def imex_reported_down(source: str, model: str | None) -> list[HealthFinding]:
    return [Fault.IMEX_DOWN.finding(source)] if model is None or _NEEDS_IMEX.search(model) else []


def port_findings(source: str, ports: Sequence[Port]) -> Iterator[HealthFinding]:
    """An Ethernet port, or one that is disabled, is often simply not in use."""
    ours = [port for port in ports if port.link_layer != "ethernet" and port.physical_state != "disabled"]
    for port in ours:
        if port.state != "active":
            fault = Fault.PORT_UNMANAGED if port.physical_state == "linkup" else Fault.PORT_DOWN
            yield fault.finding(source, f"{port.name} is {port.state} ({port.physical_state})")
    rates = Counter((port.adapter_type, port.gb_s or 0) for port in ours if port.state == "active")
    for port in (port for port in ours if port.state == "active" and port.gb_s):
        faster = Counter(
            {rate: n for (kind, rate), n in rates.items() if kind == port.adapter_type and rate > (port.gb_s or 0)}
        )
        # Several ports at one lower rate are taken for another network, such as the storage's.
        is_odd = rates[port.adapter_type, port.gb_s or 0] == 1 and faster.total() > 1
        if faster and (is_odd or port.lanes == 1):
            usual = faster.most_common(1)[0][0]
            yield Fault.PORT_SLOW.finding(source, f"{port.name} runs at {port.gb_s:g} Gb/s, and they at {usual:g}")


def all_reduce_findings(source: str, models: Sequence[str], bus_gb_s: dict[int, float]) -> list[HealthFinding]:
    """`models` are of one node's ranks, and `bus_gb_s` is by size. Figures are known only for a whole board."""
    sound = figures_of(models[0]).get("all_reduce_gb_s") if len(models) == _BOARD_GPUS else None
    best = max((rate for size, rate in bus_gb_s.items() if size >= _LEAST_BYTES), default=None)
    if sound is None or best is None or best >= _ALL_REDUCE_SHARE * sound:
        return []
    return [Fault.SLOW_COLLECTIVE.finding(source, f"{best:g} GB/s of bus bandwidth, where {sound:g} is usual")]


def _has_bridges(model: str | None) -> bool:
    """Whether it is a PCIe card, whose links are up only where a bridge is fitted."""
    figures = figures_of(model)
    return "nvlinks" not in figures and bool(figures or "PCIE" in (model or "").upper())
