"""A few weeks of simulated history for a sandbox's fleet, so that its dashboards have something to show.

The fleet's own faults set in during the last days. Among its healthy cards, one has failed twice and been released,
and one is slowly losing speed. The driver was upgraded half-way, and for a day and a half nobody collected Events.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec.structs import replace

from gpuwb.analysis.timeline import EVENT_LIFE
from gpuwb.cluster.client import keys
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.nodes import queries
from gpuwb.cluster.nodes.node_labels import change_node, status_patch
from gpuwb.devices.sim_card import SimulatedCard
from gpuwb.errors import UsageError
from gpuwb.history.store import History
from gpuwb.model.gpus.simulated import Fault, SimulatedGpu, simulated_gpu
from gpuwb.model.nodes.status import NodeTestStatus
from gpuwb.model.recipes.actions import Precision
from gpuwb.model.results.cases import Trigger
from gpuwb.model.results.journal import Entry, Happening
from gpuwb.model.results.records import Record
from gpuwb.sandbox.control import Sandbox
from gpuwb.sandbox.demo.record_factory import UNCOPIED, RecordFactory, event_of, store_campaign
from gpuwb.sandbox.fleet import FleetNode
from gpuwb.workbench.options.connection import Connection

_NIGHTLY, _WEEKLY = "gst_single", "mem"
_DAY = timedelta(days=1)
# All in days before now.
_ONSETS = (2.6, 9.6, 4.6)
_RELAPSES = (19.4, 5.4)
_QUARANTINE_DAYS = 1.2
_UPGRADE = 12.5
_GAP = (4.9, 3.4)
_DRIVERS = {"nvidia": ("550.90", "570.124"), "amd": ("6.8.5", "6.10.5")}
_DECLINE = 0.09

_Place = tuple[str, int]


@dataclass(frozen=True)
class _Story:
    now: datetime
    days: int
    record_factory: RecordFactory
    onsets: dict[_Place, tuple[float, Fault]]
    relapsing: _Place | None
    declining: _Place | None

    def record(self, campaign: str, node: FleetNode, recipe: str, ago: float, trigger: Trigger) -> Record:
        cards = [self._card(node, index, ago) for index in range(node.gpus)]
        return self.record_factory.record(campaign, node.name, recipe, self.now - ago * _DAY, cards, trigger)

    def is_quarantined(self, node: str, ago: float) -> bool:
        is_theirs = self.relapsing is not None and self.relapsing[0] == node
        return is_theirs and any(start >= ago > start - _QUARANTINE_DAYS for start in _RELAPSES)

    def _card(self, node: FleetNode, index: int, ago: float) -> tuple[SimulatedGpu, float]:
        place = node.name, index
        onset, planted = self.onsets.get(place, (0, None))
        fault = planted if ago < onset else None
        if place == self.relapsing and self.is_quarantined(node.name, ago):
            fault = Fault.ECC
        card = simulated_gpu(node.name, index, node.model, fault)
        template = simulated_gpu("template", self.record_factory.kinds.index((node.model, fault)), node.model)
        # So that a live test of the card continues its past.
        pace = _silicon(replace(card, fault=None)) / _silicon(template)
        pace *= 1 - _DECLINE * (1 - ago / self.days) if place == self.declining else 1
        driver = _DRIVERS[str(card.gpu.vendor)][ago < _UPGRADE]
        return replace(card, gpu=replace(card.gpu, driver=driver)), pace


def give_past(sandbox: Sandbox) -> None:
    """Invent a past for the sandbox's nodes, and leave on each the labels that it would have."""
    fleet = []
    for node in queries.gpu_nodes(sandbox.api):
        # A Node made by hand has no simulated GPUs.
        with contextlib.suppress(UsageError):
            cards = sandbox.gpus(node.name)
            faults = {index: card.fault for index, card in enumerate(cards) if card.fault}
            fleet.append(FleetNode(name=node.name, model=str(cards[0].gpu.model), gpus=len(cards), faults=faults))
    history = Connection(Cluster(sandbox.api, keys.DEFAULT_NAMESPACE)).synced_history()
    for name, node_status in invent_past(history, fleet).items():
        _mark(sandbox, name, node_status)


def invent_past(
    history: History, fleet: Sequence[FleetNode], *, days: int = 28, seed: int = 0
) -> dict[str, NodeTestStatus]:
    """Fill a history up to now, and return each node's status. One that has results is left as it is."""
    if days < 1:
        raise UsageError(f"a past needs at least 1 day, not {days}")
    if not fleet or history.devices():
        return {}
    story = _story(fleet, days, seed)
    campaigns = list(_sweeps(story, fleet))
    entries: list[Entry] = []
    for start in (start for start in _RELAPSES if start < days and story.relapsing):
        tests, happenings = _relapse(story, fleet, start)
        campaigns += [[record] for record in tests]
        entries += happenings
    for records in campaigns:
        store_campaign(history, records)
    history.add_entries(entries)
    gap_start, gap_end = (story.now - ago * _DAY for ago in _GAP)
    times = (story.now - step * EVENT_LIFE / 2 for step in range(2 * days * _DAY // EVENT_LIFE))
    events = [event_of(record) for records in campaigns for record in records]
    history.add_events(
        (event for event in events if event.time and not gap_start < event.time < gap_end - EVENT_LIFE),
        [time for time in times if not gap_start < time < gap_end],
    )
    return _node_statuses([record for records in campaigns for record in records], entries)


def _node_statuses(records: Sequence[Record], entries: Sequence[Entry]) -> dict[str, NodeTestStatus]:
    steps: list[tuple[datetime, str, Record | None]] = [(record.finished, record.node, record) for record in records]
    steps += [(entry.time, entry.node, None) for entry in entries if entry.happening is Happening.RELEASED]
    node_statuses: dict[str, NodeTestStatus] = {}
    for time, node, record in sorted(steps, key=lambda step: step[0]):
        before = node_statuses.get(node, NodeTestStatus())
        node_statuses[node] = before.after(record, len(record.gpus)) if record else before.released(time)
    return node_statuses


def _mark(sandbox: Sandbox, node: str, node_status: NodeTestStatus) -> None:
    change_node(sandbox.api, node, lambda _: status_patch(node_status, node_status.label))


def _story(fleet: Sequence[FleetNode], days: int, seed: int) -> _Story:
    models = {node.name: node.model for node in fleet}
    planted = [((node.name, index), fault) for node in fleet for index, fault in node.faults.items()]
    onsets = {
        place: (_ONSETS[n % len(_ONSETS)], fault) for n, (place, fault) in enumerate(planted) if fault not in UNCOPIED
    }
    # A release closes every fault of its node, so the relapses are laid where there is no other.
    relapsing = next(((node.name, node.gpus - 1) for node in fleet if not node.faults), None)
    healthy = ((node.name, index) for node in fleet for index in range(node.gpus) if index not in node.faults)
    kinds: list[tuple[str, Fault | None]] = [(model, None) for model in models.values()]
    kinds += [(models[node], fault) for (node, _), (_, fault) in onsets.items()]
    kinds += [(models[relapsing[0]], Fault.ECC)] if relapsing else []
    record_factory = RecordFactory([_NIGHTLY, _WEEKLY], kinds, seed)
    declining = next((place for place in healthy if place != relapsing), None)
    return _Story(datetime.now(UTC), days, record_factory, onsets, relapsing, declining)


def _sweeps(story: _Story, fleet: Sequence[FleetNode]) -> Iterator[list[Record]]:
    for day in reversed(range(story.days)):
        for recipe, name, ago in ((_NIGHTLY, "nightly", day + 0.3), (_WEEKLY, "weekly", day + 0.1)):
            campaign = f"{name}-{story.now - ago * _DAY:%m%d}"
            nodes = [node for node in fleet if not story.is_quarantined(node.name, ago)]
            if nodes and (recipe == _NIGHTLY or day % 7 == 1):
                yield [story.record(campaign, node, recipe, ago, Trigger.MANUAL) for node in nodes]


def _relapse(story: _Story, fleet: Sequence[FleetNode], start: float) -> tuple[list[Record], list[Entry]]:
    """An incident, the automatic test that fails, a quarantine, a passing test and the release."""
    assert story.relapsing
    name, index = story.relapsing
    node, end = next(node for node in fleet if node.name == name), start - _QUARANTINE_DAYS
    stamp = f"{story.now - start * _DAY:%m%d}"
    failed = story.record(f"auto-{stamp}", node, _NIGHTLY, start - 0.01, Trigger.AUTO)
    passed = story.record(f"retest-{stamp}", node, _NIGHTLY, end - 0.001, Trigger.MANUAL)
    card = {"uuid": failed.gpus[index].gpu.uuid, "gpu": index}
    happenings: tuple[tuple[Happening, float, str, dict[str, Any]], ...] = (
        (Happening.UNHEALTHY, start, "simulated: an uncorrectable ECC error", card),
        (Happening.QUARANTINED, start - 0.011, f"simulated: {failed.gpus[index].reason}", {"gpus": node.gpus}),
        (Happening.RECOVERED, end + 0.02, "simulated: the GPU was reset", card),
        (Happening.RELEASED, end - 0.002, "simulated: it passed after a reset", {}),
    )
    entries = [
        replace(
            Entry(id=f"simulated-{kind}-{stamp}", time=story.now - ago * _DAY, happening=kind, node=name, why=why),
            **more,
        )
        for kind, ago, why, more in happenings
    ]
    return [failed, passed], entries


def _silicon(card: SimulatedGpu) -> float:
    return SimulatedCard(card, {}, None).flops(Precision.FP32)
