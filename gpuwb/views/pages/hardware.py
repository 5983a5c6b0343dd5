"""What a campaign's GPUs have and run, and which of them differ from the rest of their model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpuwb.model.results.records import GpuResult, Record
from gpuwb.model.results.rows import Row
from gpuwb.views.html.rendering import some_of
from gpuwb.views.html.tables import Table

_SHOWN = {"state": "State", "model": "Model", "setting": "Setting", "has": "Value", "gpus": "GPUs", "nodes": "On"}


def setting_rows(records: Sequence[Record]) -> list[Row]:
    """The odd ones first. Where no value is the commonest, all are odd."""
    holders: dict[tuple[str | None, str], dict[str, set[tuple[str, str | None]]]] = defaultdict(
        lambda: defaultdict(set)
    )
    for record in records:
        for result in record.gpus:
            for setting, value in _settings(result):
                holders[result.gpu.model, setting][value].add((record.node, result.gpu.uuid))
    rows: list[Row] = []
    for (model, setting), values in holders.items():
        for value, gpus in values.items():
            is_odd = any(len(others) >= len(gpus) for other, others in values.items() if other != value)
            state = {"state": "odd", "nodes": some_of(node for node, _ in gpus)} if is_odd else {"state": "usual"}
            rows.append({"model": model, "setting": setting, "has": value, "gpus": len(gpus)} | state)
    return sorted(rows, key=lambda row: row["state"] != "odd")


def oddities(rows: Sequence[Row]) -> list[str]:
    settings = some_of(row["setting"] for row in rows if row["state"] == "odd")
    return [f"GPUs of one model differ in: {settings}. See Hardware and drivers."] if settings else []


def table(rows: Sequence[Row]) -> Table:
    return Table("hardware", rows, tuple(_SHOWN), _SHOWN, first=12)


def _settings(result: GpuResult) -> Iterator[tuple[str, str]]:
    """Those that were read. A link slows down while it is idle, so its best reading counts."""
    gpu = result.gpu
    links = (action.evidence.link for action in result.actions if action.evidence)
    best = max(
        ((link.generation, link.width) for link in links if link and link.generation and link.width), default=None
    )
    named = {
        "driver": gpu.driver,
        "VBIOS": gpu.vbios,
        "power limit": f"{gpu.power_limit_w:g} W" if gpu.power_limit_w else None,
        "PCIe link": f"generation {best[0]}, {best[1]} lanes" if best else None,
    }
    return ((setting, value) for setting, value in named.items() if value and result.actions)
