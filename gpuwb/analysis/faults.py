"""Faults: each from a GPU's first failure to whatever closed it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from gpuwb.history.readings import Reading
from gpuwb.history.store import History
from gpuwb.model.recipes.limits import is_slice
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.journal import Entry, Happening


@dataclass
class Fault:
    failures: list[Reading]
    closed: datetime | None = None
    closed_by: str | None = None

    @property
    def opened(self) -> datetime:
        return self.failures[0].time


def find_faults(history: History, device: Backend, entries: Sequence[Entry]) -> list[Fault]:
    """Oldest first. Failures of one GPU with no fix between them are one fault."""
    failures = history.failures(device)
    if not failures:
        return []
    by_card: dict[object, list[Reading]] = defaultdict(list)
    for failure in failures:
        by_card[failure.gpu.uuid or (failure.node, failure.gpu.index)].append(failure)
    nodes = sorted({failure.node for failure in failures})
    uuids = sorted({failure.gpu.uuid for failure in failures if failure.gpu.uuid})
    on_node = _grouped(history.readings(nodes=nodes, device=device, since=failures[0].time), "node")
    of_card = _grouped(history.readings(uuids=uuids, device=device, since=failures[0].time), "uuid")
    releases = [entry for entry in entries if entry.happening is Happening.RELEASED]
    faults = []
    for series in by_card.values():
        own, fault = of_card[series[0].gpu.uuid], None
        for failure in series:
            if fault is None or (fault.closed and fault.closed < failure.time):
                faults.append(fault := Fault([]))
            ending = min(_terminations(failure, own, on_node[failure.node], releases), default=None)
            # It is over once each of its failures is.
            if ending is None or (fault.failures and fault.closed is None):
                fault.closed = fault.closed_by = None
            elif fault.closed is None or ending[0] > fault.closed:
                fault.closed, fault.closed_by = ending
            fault.failures.append(failure)
    return sorted(faults, key=lambda fault: fault.opened)


def _grouped(readings: Iterable[Reading], key: str) -> dict[str | None, list[Reading]]:
    groups: dict[str | None, list[Reading]] = defaultdict(list)
    for reading in readings:
        groups[reading.identity()[key]].append(reading)
    return groups


def _terminations(
    failure: Reading, own: Sequence[Reading], on_node: Sequence[Reading], releases: Sequence[Entry]
) -> Iterable[tuple[datetime, str]]:
    gpu = failure.gpu
    for entry in releases:
        concerns = entry.uuid == gpu.uuid if entry.uuid else entry.node == failure.node
        if concerns and entry.time > failure.time:
            yield entry.time, "released"
    if gpu.uuid is None:
        yield from _whole_passes(failure, on_node)
        return
    for later in () if failure.lasting else own:
        if later.time > failure.time and later.recipe == failure.recipe and later.verdict.is_success:
            yield later.time, f"passed {failure.recipe} again"
    # A card that was only moved is still at fault, and a lost one's neighbours take over its index.
    last_seen = max(reading.time for reading in own or [failure])
    neighbours = {reading.gpu.uuid for reading in on_node if reading.time <= last_seen}
    for later in on_node if own[-1:] and own[-1].node == failure.node else ():
        is_in_its_slot = later.gpu.pci == gpu.pci if gpu.pci else gpu.index is not None and later.gpu.index == gpu.index
        # Slices of one card share its address, and get new UUIDs whenever it is divided anew.
        is_same_card = is_slice(gpu) or is_slice(later.gpu) or (gpu.serial and gpu.serial == later.gpu.serial)
        if is_in_its_slot and not is_same_card and later.verdict.is_success and later.gpu.uuid not in neighbours:
            yield later.time, "the GPU was replaced"


def _whole_passes(failure: Reading, on_node: Sequence[Reading]) -> Iterable[tuple[datetime, str]]:
    """A card that never gave its name is back when a run passes as many as the failed run answered for."""
    runs: dict[str, list[Reading]] = defaultdict(list)
    for reading in on_node:
        runs[reading.run].append(reading)
    for rows in runs.values():
        is_later = rows[0].time > failure.time and rows[0].recipe == failure.recipe
        if is_later and len(rows) >= len(runs[failure.run]) and all(row.verdict.is_success for row in rows):
            yield rows[0].time, f"the whole node passed {failure.recipe}"
