"""Fixtures that write simulated campaigns into a history. Each folder that uses them imports them in its conftest."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import pytest
from msgspec.structs import replace

import gpuwb
from gpuwb.history.store import LOCAL, History
from gpuwb.model.gpus.simulated import Fault, simulated_gpu
from gpuwb.model.results.journal import Entry, Happening
from gpuwb.sandbox.demo.record_factory import RecordFactory, store_campaign
from gpuwb.workbench.facade import connection_of
from tests.conftest import H100, MI300X


class Card(NamedTuple):
    """A GPU in one run. `born` is the node and index from which it has its identity, if not those it has now."""

    pace: float = 1
    fault: str | None = None
    model: str = H100
    born: tuple[str, int] | None = None
    driver: str = "550.90"
    power_limit_w: float | None = None


def uuid_of(node, index):
    return simulated_gpu(node, index, H100).gpu.uuid


def days_ago(days):
    return datetime.now(UTC) - timedelta(days=days)


def entry(happening, node, ago, **more):
    return Entry(id=f"{happening} {node} {ago}", time=days_ago(ago), happening=Happening(happening), node=node, **more)


class Past:
    """Writes campaigns of any age into a history."""

    def __init__(self, record_factory, history):
        self.record_factory, self.history = record_factory, history

    def records(self, campaign, ago, nodes, recipe="gst_single"):
        return [
            self.record_factory.record(
                campaign, node, recipe, days_ago(ago), [_paced(node, *pair) for pair in enumerate(cards)]
            )
            for node, cards in nodes.items()
        ]

    def campaign(self, campaign, ago, nodes, recipe="gst_single"):
        records = self.records(campaign, ago, nodes, recipe)
        store_campaign(self.history, records)
        return records


def _paced(node, index, card):
    made = simulated_gpu(*(card.born or (node, index)), card.model, card.fault and Fault(card.fault))
    pci = simulated_gpu(node, index, card.model).gpu.pci
    gpu = replace(made.gpu, index=index, pci=pci, driver=card.driver, power_limit_w=card.power_limit_w)
    return replace(made, gpu=gpu), card.pace


@pytest.fixture(scope="session")
def record_factory(fork_servers):
    faults = (None, Fault.STUCK_BIT, Fault.ECC, Fault.SLOW, Fault.OVERHEATS, Fault.NARROW_LINK)
    cards = [*((H100, fault) for fault in faults), (MI300X, None)]
    with fork_servers():
        return RecordFactory(["gst_single", "mem", "bandwidth", "pcie"], cards)


@pytest.fixture
def past(record_factory):
    """This machine's history, which `here` reads."""
    return Past(record_factory, History(LOCAL))


@pytest.fixture
def here():
    return gpuwb.local()


@pytest.fixture
def cluster_past(record_factory, wb):
    """The shared sandbox's history, which `wb` reads. Earlier tests' records are synced into it too."""
    return Past(record_factory, connection_of(wb).history())
