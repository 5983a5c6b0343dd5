"""A row for each card of a fleet, from what the exporters say today and the records remember."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from gpuwb.cluster.client.api import Api
from gpuwb.cluster.nodes.inventory import GpuNode
from gpuwb.cluster.nodes.node_labels import status_of
from gpuwb.health.sources.discovery import GpuDiscovery
from gpuwb.history.store import LatestVerdict
from gpuwb.model.results.records import Gpu
from gpuwb.model.results.rows import Row

_IDENTITY = ("uuid", "vendor", "model", "pci", "serial", "kfd_id", "driver")
CARD_COLUMNS = ("node", "gpu", *_IDENTITY, "verdict", "last_tested", "simulated")


def fleet_cards(api: Api, nodes: Sequence[GpuNode], tested: Iterable[LatestVerdict]) -> list[Row]:
    on_node: dict[str, list[LatestVerdict]] = {}
    by_name: dict[str | None, LatestVerdict] = {}
    for latest in tested:
        on_node.setdefault(latest.node, []).append(latest)
        by_name |= {name: latest for name in (latest.gpu.uuid, latest.gpu.serial) if name}
    with ThreadPoolExecutor(8) as pool:
        exported = list(pool.map(GpuDiscovery(api).cards, (node.name for node in nodes)))
    rows = []
    for node, cards in zip(nodes, exported, strict=True):
        # A later card in a slot has replaced the earlier one, and the exporter knows the latest of all.
        recorded = {_slot(latest.gpu): latest.gpu for latest in on_node.get(node.name, ())}
        present = {name for card in cards for name in (card.uuid, card.serial) if name}
        slots = {slot: gpu for slot, gpu in recorded.items() if not present & {gpu.uuid, gpu.serial}}
        gpus = [*(slots | {_slot(card): card for card in cards}).values()]
        free = [index for index in range(node.gpus or 0) if index not in {gpu.index for gpu in gpus}]
        missing = max(0, (node.gpus or 0) - len(gpus))
        gpus += [Gpu(index=index) for index in free] if len(free) == missing else [Gpu()] * missing
        # A card that has failed one recipe is not healthy for having passed another since.
        findings = sorted(status_of(node.source).findings, key=lambda finding: -finding.verdict.rank)
        node_status = {finding.uuid: finding.verdict.value for finding in findings if finding.uuid}
        for gpu in sorted(gpus, key=lambda gpu: (gpu.index is None, gpu.index or 0)):
            row = card_row(node.name, gpu, by_name.get(gpu.uuid) or by_name.get(gpu.serial))
            row |= {"verdict": node_status[row["uuid"]]} if row["uuid"] in node_status else {}
            rows.append(row | {"vendor": node.vendor, "model": row["model"] or node.model})
    return rows


def card_row(node: str, gpu: Gpu, latest: LatestVerdict | None) -> Row:
    recorded = latest.gpu if latest else Gpu()
    identity = {name: getattr(recorded, name) or getattr(gpu, name) for name in _IDENTITY}
    today = {name: value for name in ("pci", "driver") if (value := getattr(gpu, name))}
    verdict = (
        {"verdict": latest.verdict.value, "last_tested": latest.time, "simulated": latest.simulated} if latest else {}
    )
    return {"node": node, "gpu": gpu.index} | identity | today | verdict


def _slot(gpu: Gpu) -> object:
    return gpu.uuid if gpu.index is None else gpu.index
