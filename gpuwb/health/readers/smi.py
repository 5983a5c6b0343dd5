"""The output of `nvidia-smi -q -x`."""

import logging
import re
from collections.abc import Iterable, Iterator
from typing import cast
from xml.etree.ElementTree import Element, ParseError, XMLPullParser
from xml.parsers.expat import ErrorString

from gpuwb.errors import GpuwbError
from gpuwb.files.scalars import MAX_DEPTH
from gpuwb.health.rules.counters import any_was_read, counter_findings
from gpuwb.health.rules.findings import HealthFinding, State, silence
from gpuwb.health.rules.observations import Observation, pci_address, stated
from gpuwb.model.gpus.xids import REBOOT, REPLACE, RESET, RESET_LATER
from gpuwb.model.results.records import Counters, Gpu

_log = logging.getLogger(__name__)

SOURCE = "nvidia-smi"

MAX_XML_BYTES = 8 << 20
_CHUNK = 1 << 14
_ROOT = re.compile(r"<nvidia_smi_log\b", re.IGNORECASE)
_END = re.compile(r"</nvidia_smi_log\s*>", re.IGNORECASE)
# The start of a report that never came.
_PROLOG = re.compile(r"<\?xml|<!DOCTYPE nvidia_smi_log|<[?!]?\w*+\s*+\Z", re.IGNORECASE)
# What it prints in place of a GPU that it cannot open.
_NO_HANDLE = re.compile(
    r"Unable to determine the device handle for (?:GPU|gpu) ?(?:\d{1,3}: )?([0-9A-Fa-f:.]{7,20}): (.{0,200})"
)
# A system's log may quote those words, after a prefix of its own.
_REPORT = re.compile(rf"<(?i:(?:!DOCTYPE )?nvidia_smi_log\b)|^[ \t]*+{_NO_HANDLE.pattern}", re.MULTILINE)
_YES = r"yes|[1-9]\d*"
# What a counter or a flag reads when the driver has answered, if only to say that this card has none.
_ANSWERED = re.compile(r"\d{1,18}|yes|no|\[?(n/a|not supported|insufficient permissions)\]?|.*deprecated.*")
_VOLATILE = re.compile(r"(dram|sram)_uncorrectable(_parity|_secded)?")
_REMAP_FAILED = "remapped_rows/remapped_row_failure"
_REPAIR_PENDING = (
    "remapped_rows/remapped_row_pending",
    "retired_pages/pending_retirement",
    "retired_pages/pending_blacklist",
)
_SLOWDOWNS = ("hw_slowdown", "hw_thermal_slowdown", "hw_power_brake_slowdown", "sw_thermal_slowdown")
_COOLING = "Check the node's cooling and power supply."
# A path, the text there (in lower case) that is a fault, and what it means.
_FLAGS = (
    ("gpu_reset_status/reset_required", _YES, State.UNHEALTHY, "the driver says that it needs a reset", RESET),
    ("gpu_reset_status/drain_and_reset_recommended", _YES, State.WARNING, "the driver advises a reset", RESET_LATER),
    ("gpu_recovery_action", ".*reset.*", State.UNHEALTHY, "the driver asks for a reset", RESET),
    ("gpu_recovery_action", ".*reboot.*", State.UNHEALTHY, "the driver asks for a reboot", REBOOT),
    (
        "gpu_recovery_action",
        f"(?!.*reset|.*reboot|none$|(?:{_ANSWERED.pattern})$).+",
        State.WARNING,
        "the driver asks for a recovery action",
        "`nvidia-smi -q` names it, under GPU Recovery Action.",
    ),
    ("ecc_errors//sram_threshold_exceeded", _YES, State.UNHEALTHY, "SRAM errors passed their threshold", REPLACE),
    ("ecc_errors/unrepairable_memory", _YES, State.UNHEALTHY, "some of its memory cannot be repaired", REPLACE),
    ("ecc_errors/channel_repair_pending", _YES, State.WARNING, "a channel repair waits for a reset", RESET_LATER),
    ("ecc_errors/tpc_repair_pending", _YES, State.WARNING, "a TPC repair waits for a reset", RESET_LATER),
)


def is_smi_report(text: str) -> bool:
    return _REPORT.search(text) is not None


def read_smi_report(text: str) -> list[Observation]:
    """Several reports may follow each other. The DOCTYPE is never parsed, so no entity can be defined."""
    observations = [_unopened(address, why) for address, why in _NO_HANDLE.findall(text)]
    position = 0
    while root := _ROOT.search(text, position):
        end = _END.search(text, root.end())
        position = end.end() if end else len(text)
        try:
            report = _parse(text[root.start() : position])
        except ParseError as error:
            line = text.count("\n", 0, root.start()) + error.position[0]
            cause = f"damaged at line {line}: {ErrorString(error.code)}" if end else "cut off"
            raise GpuwbError(f"nvidia-smi's XML is {cause}") from error
        cards = report.findall("gpu")
        # With -i it lists one GPU of several, and a minor number is not an index.
        attached = _numbers(report.iterfind("attached_gpus"))
        is_whole = attached == [len(cards)]
        if max(attached, default=0) > len(cards):
            _log.warning("nvidia-smi's XML describes only %s of %s attached GPUs", len(cards), max(attached))
        driver = stated(report.findtext("driver_version"))
        observations += [_observation(card, index if is_whole else None, driver) for index, card in enumerate(cards)]
    if _PROLOG.search(text, position):
        raise GpuwbError("nvidia-smi's XML is cut off")
    if len(_END.findall(text)) > len(_ROOT.findall(text)):
        raise GpuwbError("nvidia-smi's XML is damaged: a report has an end and no beginning")
    return observations


def _parse(xml: str) -> Element:
    """With every name in lower case. It is fed in chunks, so that deep nesting is refused before it is built."""
    if len(xml) > MAX_XML_BYTES:
        raise GpuwbError(f"nvidia-smi's XML is larger than the limit of {MAX_XML_BYTES >> 20} MiB for one report")
    parser: XMLPullParser[Element] = XMLPullParser(("start", "end"))
    opened: list[Element] = []
    for start in range(0, len(xml), _CHUNK):
        parser.feed(xml[start : start + _CHUNK])
        if start + _CHUNK >= len(xml):
            parser.close()
        for event, element in cast(Iterator[tuple[str, Element]], parser.read_events()):
            if event == "end":
                last = opened.pop()
                continue
            element.tag = element.tag.lower()
            opened.append(element)
            if len(opened) > MAX_DEPTH:
                raise GpuwbError(f"nvidia-smi's XML nests more than {MAX_DEPTH} levels deep")
    return last


def _unopened(address: str, why: str) -> Observation:
    # A container that has lost its access to a healthy GPU gets the unknown error too.
    state = State.UNHEALTHY if "lost" in why else State.WARNING
    step = REBOOT if state is State.UNHEALTHY else "Look for XID 79 in the kernel log."
    finding = HealthFinding(
        source=SOURCE, state=state, text=f"it cannot open the GPU: {why}", next_step=step, key="lost"
    )
    return Observation(Gpu(pci=pci_address(address), vendor="nvidia"), findings=[finding])


def _observation(card: Element, index: int | None, driver: str | None) -> Observation:
    gpu = Gpu(
        uuid=stated(card.findtext("uuid")),
        index=index,
        vendor="nvidia",
        model=stated(card.findtext("product_name")),
        pci=pci_address(card.get("id") or card.findtext("pci/pci_bus_id") or ""),
        serial=stated(card.findtext("serial")),
        driver=driver,
    )
    counters = _counters(card)
    findings = counter_findings(SOURCE, counters) + [
        HealthFinding(source=SOURCE, state=state, text=text, next_step=step, key=path.rpartition("/")[2])
        for path, fault, state, text, step in _FLAGS
        if any(re.fullmatch(fault, _value(element)) for element in card.iterfind(path))
    ]
    active = [element.tag for element in card.iter() if _value(element) == "active"]
    if slowed := [name for name in _SLOWDOWNS if any(tag.endswith(f"reason_{name}") for tag in active)]:
        text = f"its clocks are held down by {', '.join(slowed)}"
        findings.append(
            HealthFinding(source=SOURCE, state=State.WARNING, text=text, next_step=_COOLING, key="slowdown")
        )
    observation = Observation(gpu, findings=findings, is_conclusive=True)
    if not any_was_read(counters):
        observation.doubt(silence(SOURCE, "it gives no error counter for this GPU"))
    flags = _find(card, _REMAP_FAILED, *_REPAIR_PENDING, *(path for path, fault, *_ in _FLAGS if fault == _YES))
    for element in (*_error_counts(card), *flags):
        if not _ANSWERED.fullmatch(_value(element)):
            observation.doubt(silence(SOURCE, f"its {element.tag} reads {_value(element)!r}", "Run nvidia-smi again."))
    return observation


def _counters(card: Element) -> Counters:
    errors = _numbers(_error_counts(card))
    words = "\n".join(card.itertext()).lower()
    lost = "it has fallen off the bus" if "gpu is lost" in words else ""
    return Counters(
        uncorrectable_errors=sum(errors) if errors else None,
        remap_failed=_answer(_find(card, _REMAP_FAILED)),
        repair_pending=_answer(_find(card, *_REPAIR_PENDING)),
        pcie_replays=max(_numbers(card.iterfind("pci/replay_counter")), default=None),
        lost=lost or ("the driver says that it needs a reset" if "gpu requires reset" in words else ""),
    )


def _error_counts(card: Element) -> list[Element]:
    """Drivers before 450 count by the kind of error, with a total."""
    volatile = [item for item in card.iterfind("ecc_errors/volatile/*") if _VOLATILE.fullmatch(item.tag)]
    return volatile or _find(card, "ecc_errors/volatile/double_bit/total")


def _find(card: Element, *paths: str) -> list[Element]:
    return [element for path in paths for element in card.iterfind(path)]


def _value(element: Element) -> str:
    return " ".join((element.text or "").split()).lower()[:80]


def _answer(elements: Iterable[Element]) -> bool | None:
    values = [_value(element) for element in elements]
    return True if any(re.fullmatch(_YES, value) for value in values) else False if {"no", "0"} & {*values} else None


def _numbers(elements: Iterable[Element]) -> list[int]:
    return [int(value) for value in map(_value, elements) if value.isdecimal() and len(value) < 19]
