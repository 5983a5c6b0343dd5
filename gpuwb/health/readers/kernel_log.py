"""The faults in a kernel log: dmesg in any time format, the journal, syslog or raw kmsg."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpuwb.errors import GpuwbError
from gpuwb.health.readers.boots import Boot, has_booted_since, is_later, time_as_written, time_in
from gpuwb.health.readers.bursts import SOURCE, Burst, Kind, finding_from, own_words, without_repeats
from gpuwb.health.readers.kernel_lines import ADDRESS, KEYWORDS, VENDORS, fault_in
from gpuwb.health.readers.keywords import Keywords
from gpuwb.health.rules.faults import Fault, outlasts_a_reboot
from gpuwb.health.rules.findings import State, silence
from gpuwb.health.rules.observations import Observation, pci_address, stated
from gpuwb.health.rules.xids import severity_of
from gpuwb.model.results.records import Gpu

MAX_FAULTS = 100_000
_LONGEST_LINE = 1000
_MOST_BOOTS = 1000
_UNNAMED = "localhost"
_FIRST_LINE, _JOURNAL_MARKS, _BUG_REPORT_HOST = "Linux version ", ("-- Boot ", "-- Reboot --"), "uname: Linux "
# A bug report's headings of this boot's journal and of an earlier one's, and the line that ends a part.
_THIS_BOOT, _OLD_BOOT, _RULE = "journalctl -b -0:", "journalctl -b -", "_" * 40
_WORDS = Keywords(
    ("Xid", "NVRM:", _FIRST_LINE, *_JOURNAL_MARKS, _THIS_BOOT, _OLD_BOOT, _RULE, _BUG_REPORT_HOST, *KEYWORDS)
)
_XID = r"Xid[ \t]?\((?=PCI|\d)"
# Raw kmsg and syslog write a message of several lines on one, so several may match in a line.
_TEXT = rf"(?P<text>.{{0,{_LONGEST_LINE}}})"
_XID_LINE = re.compile(rf"{_XID}(?:PCI:)?{ADDRESS}?(?:[^)\n]{{0,40}}\):[ \t]*+(?P<code>[0-9]{{1,6}}),)?{_TEXT}")
_OTHER_LINE = re.compile(rf"NVRM:[ \t]*+(?!{_XID}){_TEXT}")
_XID_STUMP = re.compile(r"Xid(\s*\(.*)?")
_CAUSE = re.compile(r"caused by previous Xid ([0-9]{1,6})")
_NAMED = re.compile(rf"GPU\s(?:at\s(?:PCI:)?)?{ADDRESS}(?::\s(?P<uuid>GPU-[0-9a-fA-F-]{{36}}))?")
# A row of `kubectl describe node`, whose message may still quote the XID.
_CLEARED_CONDITION = re.compile(r"^\s*\w+\s+False\s+\w{3}, ")
_SERIAL = re.compile(r"GPU Board Serial Number: (\S+)")
# Any word but a number, which is a time.
_HOST = re.compile(r"(?![0-9]+(\.[0-9]+)?$)[A-Za-z0-9][\w.-]*")
_KERNEL_LINE = re.compile(
    r"^(?:<\d+>|\w+ *:\w+ *: )?(?:\[ *\d+\.\d+(?: <[ \d.]+>)?\]|\[\w{3} \w{3} +\d+ [\d:]{8} \d{4}\]"
    r"|\[\w{3} ?\d+ \d\d:\d\d\]|\d{4}-\d\d-\d\dT[\d:]{8},\d{6}[+-]|\d+,\d+,\d+,[-c+][^;\n]{0,40};|Linux version )"
    r"| kernel: |Start of NVIDIA bug report",
    re.MULTILINE,
)


def is_kernel_log(text: str) -> bool:
    return _KERNEL_LINE.search(text) is not None


class KernelLog:
    """Takes a log in blocks of whole lines, and keeps only what they say of each device."""

    def __init__(self) -> None:
        # Whether it has any of the lines that are read.
        self.has_lines = False
        # A bug report names the machine that all of it is about.
        self.host: str | None = None
        self.boots: dict[str | None, list[Boot]] = defaultdict(list)
        self._devices: dict[tuple[str | None, str | None], Observation] = {}
        self._bursts: dict[Kind, Burst] = defaultdict(Burst)
        self._last_named: dict[str | None, Observation] = {}
        self._read = self._place = 0
        self._heading = _RULE

    def read(self, block: str) -> None:
        line_end = 0
        for word, start in _WORDS.places_in(block):
            self._place = self._read + start
            if word == "Xid":
                if line := _XID_LINE.match(block, start):
                    self._read_xid(_prefix(block, start), line)
            elif word == "NVRM:":
                if line := _OTHER_LINE.match(block, start):
                    self.has_lines = True
                    self._read_message(_prefix(block, start), _message(line["text"]))
            elif start >= line_end:
                line_end = start + len(block[start : start + _LONGEST_LINE].partition("\n")[0])
                self._read_other(word, block, start, line_end)
        self._read += len(block)
        if max(len(self._bursts), len(self._devices), len(self.boots)) > MAX_FAULTS:
            raise GpuwbError(f"the log names more than the limit of {MAX_FAULTS:,} different faults or devices")

    def observations(self, other_boots: Mapping[str, Iterable[Boot]] | None = None) -> list[Observation]:
        """One for each device that the log names. A log never proves one healthy: its start may be gone.

        `other_boots` are those in other files, by host.
        """
        of_nodes = []
        cured = {kind: burst for kind, burst in self._bursts.items() if self._is_cured(kind, burst, other_boots or {})}
        current = {kind: burst for kind, burst in self._bursts.items() if kind not in cured}
        for kind, burst in (*without_repeats(current, self._devices), *cured.items()):
            finding = finding_from(kind, burst)
            if cured.get(kind) is burst:
                text, step = f"before the last reboot: {finding.text}", "Test the node, if that was not done since."
                finding = replace(finding, state=State.UNKNOWN, text=text, next_step=step)
            if kind.vendor is None:
                of_nodes.append(Observation(Gpu(), kind.host, [finding]))
            else:
                model = "NVSwitch" if kind.name == "SXid" else None
                self._device(kind.host, kind.address, kind.vendor).absorb(
                    Observation(Gpu(model=model), findings=[finding])
                )
        quiet = silence(SOURCE, "it shows no fault, which does not prove that there is none")
        for card in self._devices.values():
            card.findings = card.findings or [quiet]
        return [*self._devices.values(), *of_nodes]

    def _is_cured(self, kind: Kind, burst: Burst, other_boots: Mapping[str, Iterable[Boot]]) -> bool:
        if burst.may_be_current or burst.time is None or outlasts_a_reboot(finding_from(kind, burst)):
            return False
        boots = [*self.boots.get(kind.host, ()), *other_boots.get(kind.host or "", ())]
        # Some systems write their first lines before they have their name.
        if self._hosts <= {kind.host, _UNNAMED}:
            boots += self.boots.get(_UNNAMED, ())
        return burst.is_old or has_booted_since(burst.time, burst.place, boots)

    @functools.cached_property
    def _hosts(self) -> set[str | None]:
        return {*self.boots, *(kind.host for kind in self._bursts)} - {None}

    def _read_xid(self, prefix: str, line: re.Match[str]) -> None:
        address, code, text = line.group("pci", "code", "text")
        if " False " in prefix and _CLEARED_CONDITION.search(prefix):
            return
        if code is None:
            self._count(Kind(_host(prefix), address, Fault.UNREADABLE_XID), prefix, line[0])
            return
        host, text = _host(prefix), _message(text)
        severity = severity_of(own_words(text)) if "atal" in text else None
        self._count(Kind(host, address, "SXid" if prefix.endswith("S") else "Xid", int(code), severity), prefix, text)
        if "caused by" in text and (cause := _CAUSE.search(text)):
            self._count(Kind(host, address, "cause", int(cause[1])), prefix, f"XID {code} names it as its cause")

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
            self._count(Kind(host, card.gpu.pci if card else None, "Xid", 79), prefix, message)
        elif named and "RmInitAdapter failed" in message:
            self._count(Kind(host, named["pci"], Fault.NO_START), prefix, message)
        elif "NV_ERR_RESET_REQUIRED" in message:
            self._count(
                Kind(host, named and named["pci"], Fault.NEEDS_RESET, vendor=named and "nvidia"), prefix, message
            )
        elif _XID_STUMP.fullmatch(message):
            self._count(Kind(host, None, Fault.UNREADABLE_XID), prefix, message)

    def _read_other(self, word: str, block: str, start: int, end: int) -> None:
        prefix = _prefix(block, start)
        if word in (_THIS_BOOT, _OLD_BOOT, _RULE) and self.host and not prefix.strip():
            self._heading = word
        if word == _FIRST_LINE:
            # Another program's line may quote these words.
            self._note_boot([prefix] if prefix.rstrip().endswith(("kernel:", "]")) or not _after_time(prefix) else [])
        elif word in _JOURNAL_MARKS or word == _THIS_BOOT:
            # With `journalctl -r`, the first line of a boot is the one above its mark.
            above = [_prefix(block, max(0, start - len(prefix) - 1))] if word != _THIS_BOOT else []
            below = block[end + 1 : end + _LONGEST_LINE].partition("\n")[0]
            self._note_boot([] if prefix.strip() or not time_in(below) else [below, *above])
        elif word == _BUG_REPORT_HOST:
            self.host = self.host or next(iter(block[start + len(word) : end].split()), None)
        elif found := fault_in(line := prefix + block[start:end]):
            before = line[: found.start]
            kind = Kind(_host(before), found.address, found.fault, vendor=VENDORS.get(found.driver))
            self._count(kind, before, line[found.start :].strip())

    def _note_boot(self, lines: list[str]) -> None:
        """At the time of the latest of these lines."""
        dated = [(time, line) for line in lines if (time := time_in(line))]
        if dated:
            time, line = dated[-1] if is_later(dated[-1][0], dated[0][0]) else dated[0]
            if len(boots := self.boots[_host(line)]) < _MOST_BOOTS:
                boots.append(Boot(time, self._place))

    def _device(self, host: str | None, address: str | None, vendor: str = "nvidia") -> Observation:
        pci = pci_address(address or "")
        if (host, pci) not in self._devices:
            self._devices[host, pci] = Observation(Gpu(pci=pci, vendor=vendor), host)
        return self._devices[host, pci]

    def _count(self, kind: Kind, prefix: str, text: str) -> None:
        burst = self._bursts[kind]
        self.has_lines, burst.count = True, burst.count + 1
        time = None if burst.may_be_current else time_in(prefix)
        burst.may_be_current = time is None or self._heading == _THIS_BOOT
        if not (time and burst.time and time != burst.time and is_later(burst.time, time)):
            burst.prefix, burst.text, burst.time, burst.place = prefix, text, time, self._place
            burst.is_old = self._heading == _OLD_BOOT


def boots_by_host(logs: Iterable[KernelLog]) -> dict[str, list[Boot]]:
    """A rotated log has the fault in one file, and the reboot in the next. Only a name ties the two to one machine."""
    boots: dict[str, list[Boot]] = defaultdict(list)
    for log in logs:
        for host, own in log.boots.items():
            if host and host != _UNNAMED:
                boots[host] += [boot._replace(place=0) for boot in own]
    return boots


def _prefix(block: str, end: int) -> str:
    nearest = max(0, end - _LONGEST_LINE)
    return block[block.rfind("\n", nearest, end) + 1 or nearest : end]


def _message(text: str) -> str:
    return text.partition("NVRM: ")[0].strip()


def _host(prefix: str) -> str | None:
    before, found, _ = prefix.partition("kernel:")
    if found and before[-1:].isspace() and (words := before.split()):
        return _as_host(words[-1])
    # Another program's line, which may quote the kernel's.
    words = _after_time(prefix) if "]: " in prefix else []
    return _as_host(words[0]) if words[1:] and words[1].endswith(":") else None


@functools.lru_cache(4096)
def _as_host(word: str) -> str | None:
    return word if _HOST.fullmatch(word) else None


def _after_time(prefix: str) -> list[str]:
    """The words that follow its time. Empty if it has no time."""
    time = time_as_written(prefix)
    return prefix.partition(time)[2].split() if time else []
