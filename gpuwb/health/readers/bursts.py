"""One fault writes many lines to a kernel log. A burst is those of one kind, and gives one finding."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from gpuwb.files.text import printable
from gpuwb.health.readers.boots import time_as_written
from gpuwb.health.rules.faults import Fault
from gpuwb.health.rules.findings import HealthFinding, State
from gpuwb.health.rules.observations import pci_address
from gpuwb.health.rules.xids import sxid_finding, xid_finding

SOURCE = "kernel log"

_PROCESS = re.compile(r"(?:pid=[^,]*, )?(?:name=[^,]*, )?")


class Kind(NamedTuple):
    host: str | None
    # As the log spells it.
    address: str | None
    # "Xid", "SXid", "cause" for an XID that another names as its cause, or a fault that has no code.
    name: str | Fault
    code: int = 0
    severity: State | None = None
    # None for a fault of the node.
    vendor: str | None = "nvidia"

    @property
    def device(self) -> tuple[str | None, str | None]:
        return self.host, pci_address(self.address or "")


@dataclass
class Burst:
    """One fault writes many lines. The latest is kept, and the rest are counted."""

    count: int = 0
    prefix: str = ""
    text: str = ""
    time: datetime | None = None
    place: int = 0
    # Whether some line is of the present boot, or has no time of day and so may be.
    may_be_current: bool = False
    # Whether a bug report lists the latest line under an earlier boot.
    is_old: bool = False


def without_repeats(
    bursts: Mapping[Kind, Burst], devices: Iterable[tuple[str | None, str | None]]
) -> Iterator[tuple[Kind, Burst]]:
    """One fault writes lines of several kinds. The kind that names the GPU speaks for the others."""
    gpus: dict[tuple[str | None, str | None], str | None] = dict.fromkeys(devices, "nvidia")
    gpus |= {kind.device: kind.vendor for kind in bursts if kind.vendor}
    xids = {(kind.device, kind.code) for kind in bursts if kind.name == "Xid"}
    fatal_hosts = {kind.host for kind in bursts if kind.name in (Fault.PCIE_FATAL, Fault.PCIE_FATAL_ELSEWHERE)}
    explained = {(kind.host, _explains(kind, burst)) for kind, burst in bursts.items() if kind.vendor}
    for kind, burst in bursts.items():
        if kind.name is Fault.PCIE_UNRECOVERED and kind.host in fatal_hosts:
            yield kind._replace(name=Fault.PCIE_FATAL), burst
        elif kind.name is Fault.PCIE_FATAL_ELSEWHERE and kind.device in gpus:
            yield kind._replace(name=Fault.PCIE_FATAL, vendor=gpus[kind.device]), burst
        elif kind.name == "cause" and (kind.device, kind.code) in xids:
            continue
        elif kind.vendor or (kind.host, kind.name) not in explained:
            yield kind, burst


def _explains(kind: Kind, burst: Burst) -> Fault | None:
    """The fault of the node that this fault of a GPU accounts for."""
    if kind.name == "Xid":
        return Fault.NEEDS_RESET if finding_from(kind, burst).state is State.UNHEALTHY else None
    if kind.name in (Fault.PCIE_FATAL, Fault.PCIE_UNRECOVERED):
        return Fault.PCIE_FATAL_ELSEWHERE
    return Fault.AMD_WAS_RESET if kind.name in (Fault.AMD_WAS_RESET, Fault.AMD_RESET_FAILED) else None


def own_words(text: str) -> str:
    """Without the process's name, which a tenant chooses."""
    return _PROCESS.sub("", text, count=1)


def finding_from(kind: Kind, burst: Burst) -> HealthFinding:
    """Only a stamp with a zone is a time. Any other is quoted."""
    time, when = burst.time if burst.time and burst.time.tzinfo else None, time_as_written(burst.prefix)
    note = f"{f', {burst.count} times, last' if burst.count > 1 else ''}{when and f' at {when}'}"
    note += f": {printable(burst.text)[:200]}"
    if isinstance(kind.name, Fault):
        finding = kind.name.finding(SOURCE, time=time)
        return replace(finding, text=finding.text + note)
    make = sxid_finding if kind.name == "SXid" else xid_finding
    return make(SOURCE, kind.code, own_words(burst.text), note, time)
