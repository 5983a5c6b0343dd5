"""The NVIDIA driver's lines in a kernel log: dmesg in any time format, the journal, syslog or raw kmsg."""

import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from gpuwb.errors import GpuwbError
from gpuwb.files.text import printable
from gpuwb.health.rules.findings import HealthFinding, State, silence
from gpuwb.health.rules.observations import Observation, pci_address, stated
from gpuwb.health.rules.xids import severity_of, sxid_finding, xid_finding
from gpuwb.model.gpus.xids import REBOOT
from gpuwb.model.results.records import Gpu

SOURCE = "kernel log"

MAX_FAULTS = 100_000
_LONGEST_LINE = 1000
_ADDRESS = r"(?P<pci>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.\d)?)"
_XID = r"Xid[ \t]?\((?=PCI|\d)"
# Only looked at, since raw kmsg and syslog write a message of several lines on one.
_TEXT = rf"(?=(?P<text>.{{0,{_LONGEST_LINE}}}))"
# These lines are few among millions, so a log is searched and not split, by patterns that begin with a literal.
_XID_LINE = re.compile(rf"{_XID}(?:PCI:)?{_ADDRESS}?(?:[^)\n]{{0,40}}\):[ \t]*+(?P<code>[0-9]{{1,6}}),)?{_TEXT}")
_OTHER_LINE = re.compile(rf"NVRM:[ \t]*+(?!{_XID}){_TEXT}")
_XID_STUMP = re.compile(r"Xid(\s*\(.*)?")
_NAMED = re.compile(rf"GPU\s(?:at\s(?:PCI:)?)?{_ADDRESS}(?::\s(?P<uuid>GPU-[0-9a-fA-F-]{{36}}))?")
_SERIAL = re.compile(r"GPU Board Serial Number: (\S+)")
_PROCESS = re.compile(r"(?:pid=[^,]*, )?(?:name=[^,]*, )?")
_ZONED_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)")
_LOCAL_TIME = re.compile(r"[A-Z][a-z]{2} +\d{1,2} \d\d:\d\d:\d\d(?: \d{4}\b)?|\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d")
_UPTIME = re.compile(r"\[ *(\d+)\.\d+\]")
_HOST = re.compile(r"(?<!\S)([A-Za-z][\w.-]*+)\skernel:")
_KERNEL_LINE = re.compile(
    r"^(?:<\d+>|\w+ *:\w+ *: )?(?:\[ *\d+\.\d+(?: <[ \d.]+>)?\]|\[\w{3} \w{3} +\d+ [\d:]{8} \d{4}\]"
    r"|\[\w{3} ?\d+ \d\d:\d\d\]|\d{4}-\d\d-\d\dT[\d:]{8},\d{6}[+-]|\d+,\d+,\d+,[-c+][^;\n]{0,40};|Linux version )"
    r"| kernel: ",
    re.MULTILINE,
)
_UNREADABLE, _NO_START = "unreadable", "no-start"
_UNCODED = {
    _UNREADABLE: ("an XID line is cut off or unreadable", "Save the log again."),
    _NO_START: ("the driver could not start the GPU", f"See whether nvidia-smi lists it. If not: {REBOOT}"),
}


class _Fault(NamedTuple):
    host: str | None
    # As the log spells it.
    address: str | None
    # "Xid", "SXid", or the key of a fault that has no code.
    kind: str
    code: int = 0
    severity: State | None = None


@dataclass
class _Burst:
    """One fault writes many lines. The last is kept, and the rest are counted."""

    count: int = 0
    prefix: str = ""
    text: str = ""


def is_kernel_log(text: str) -> bool:
    return _KERNEL_LINE.search(text) is not None


class KernelLog:
    """Takes a log in blocks of whole lines, and keeps only what they say of each device."""

    def __init__(self) -> None:
        self.has_driver_lines = False
        self._devices: dict[tuple[str | None, str | None], Observation] = {}
        self._bursts: dict[_Fault, _Burst] = defaultdict(_Burst)
        self._last_named: dict[str | None, Observation] = {}

    def read(self, block: str) -> None:
        for line in _OTHER_LINE.finditer(block):
            self.has_driver_lines = True
            self._read_message(_prefix(block, line.start()), _message(line["text"]))
        for line in _XID_LINE.finditer(block):
            prefix = _prefix(block, line.start())
            address, code, text = line.group("pci", "code", "text")
            if code is None:
                self._count(_Fault(_host(prefix), address, _UNREADABLE), prefix, line[0] + _message(text))
                continue
            text = _message(text)
            severity = severity_of(_own_words(text)) if "atal" in text else None
            kind = "SXid" if prefix.endswith("S") else "Xid"
            self._count(_Fault(_host(prefix), address, kind, int(code), severity), prefix, text)
        if max(len(self._bursts), len(self._devices)) > MAX_FAULTS:
            raise GpuwbError(f"the log names more than the limit of {MAX_FAULTS:,} different faults or devices")

    def observations(self) -> list[Observation]:
        """One for each device that the log names. A log never proves one healthy: its start may be gone."""
        for fault, burst in self._bursts.items():
            model = "NVSwitch" if fault.kind == "SXid" else None
            self._device(fault.host, fault.address).absorb(
                Observation(Gpu(model=model), findings=[_finding(fault, burst)])
            )
        quiet = silence(SOURCE, "it shows no fault, which does not prove that there is none")
        for card in self._devices.values():
            card.findings = card.findings or [quiet]
        return list(self._devices.values())

    def _read_message(self, prefix: str, message: str) -> None:
        host = _host(prefix)
        if named := _NAMED.search(message):
            self._last_named[host] = self._device(host, named["pci"])
            if named["uuid"]:
                self._last_named[host].absorb(Observation(Gpu(uuid=named["uuid"])))
        # A message of several lines has the address on its first.
        card = self._last_named.get(host)
        if card and (serial := _SERIAL.match(message)):
            card.absorb(Observation(Gpu(serial=stated(serial[1]))))
        elif "fallen off the bus" in message:
            self._count(_Fault(host, card.gpu.pci if card else None, "Xid", 79), prefix, message)
        elif named and "RmInitAdapter failed" in message:
            self._count(_Fault(host, named["pci"], _NO_START), prefix, message)
        elif _XID_STUMP.fullmatch(message):
            self._count(_Fault(host, None, _UNREADABLE), prefix, message)

    def _device(self, host: str | None, address: str | None) -> Observation:
        pci = pci_address(address or "")
        if (host, pci) not in self._devices:
            self._devices[host, pci] = Observation(Gpu(pci=pci, vendor="nvidia"), host)
        return self._devices[host, pci]

    def _count(self, fault: _Fault, prefix: str, text: str) -> None:
        burst = self._bursts[fault]
        burst.count, burst.prefix, burst.text = burst.count + 1, prefix, text


def _prefix(block: str, end: int) -> str:
    nearest = max(0, end - _LONGEST_LINE)
    return block[block.rfind("\n", nearest, end) + 1 or nearest : end]


def _message(text: str) -> str:
    return text.partition("NVRM: ")[0].strip()


def _host(prefix: str) -> str | None:
    return found[1] if "kernel:" in prefix and (found := _HOST.search(prefix)) else None


def _own_words(text: str) -> str:
    """Without the process's name, which a tenant chooses."""
    return _PROCESS.sub("", text, count=1)


def _finding(fault: _Fault, burst: _Burst) -> HealthFinding:
    time, when = _when(burst.prefix)
    note = f"{f', {burst.count} times, last' if burst.count > 1 else ''}{when}: {printable(burst.text)[:200]}"
    if fault.kind in _UNCODED:
        text, step = _UNCODED[fault.kind]
        return HealthFinding(
            source=SOURCE, state=State.WARNING, text=text + note, next_step=step, time=time, key=fault.kind
        )
    make = sxid_finding if fault.kind == "SXid" else xid_finding
    return make(SOURCE, fault.code, _own_words(burst.text), note, time)


def _when(prefix: str) -> tuple[datetime | None, str]:
    """Only a stamp with a zone is a time. Any other is quoted."""
    if stamp := _ZONED_TIME.search(prefix):
        try:
            return datetime.fromisoformat(stamp[0]), f" at {stamp[0]}"
        except ValueError:
            return None, ""
    if stamp := _LOCAL_TIME.search(prefix):
        return None, f" at {stamp[0]}"
    stamp = _UPTIME.search(prefix)
    return None, f" at {stamp[1]} s after boot" if stamp else ""
