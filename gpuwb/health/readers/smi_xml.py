"""The output of `nvidia-smi -q -x`."""

import re
from collections.abc import Iterator
from typing import cast
from xml.etree.ElementTree import Element, ParseError, XMLPullParser
from xml.parsers.expat import ErrorString

from gpuwb.errors import GpuwbError
from gpuwb.files.scalars import MAX_DEPTH
from gpuwb.health.readers.layouts import Fields, field_name
from gpuwb.health.readers.smi_fields import smi_report
from gpuwb.health.rules.observations import Observation

MAX_XML_BYTES = 8 << 20
_CHUNK = 1 << 14
_ROOT = re.compile(r"<nvidia_smi_log\b", re.IGNORECASE)
_END = re.compile(r"</nvidia_smi_log\s*>", re.IGNORECASE)
# The start of a report that never came.
_PROLOG = re.compile(r"<\?xml|<!DOCTYPE nvidia_smi_log|<[?!]?\w*+\s*+\Z", re.IGNORECASE)
MARK = re.compile(r"<(?:!DOCTYPE )?nvidia_smi_log\b", re.IGNORECASE)


def read_smi_xml(text: str) -> list[Observation]:
    """Several reports may follow each other. The DOCTYPE is never parsed, so no entity can be defined."""
    observations = []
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
        shared = [("driver_version", report.findtext("driver_version") or "")]
        cards = [[("pci_bus_id", card.get("id") or ""), *shared, *_fields(card)] for card in report.findall("gpu")]
        observations += smi_report(cards, report.findtext("attached_gpus") or "")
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


def _fields(element: Element, *path: str) -> Fields:
    own = [(field_name(*path), element.text or "")] if path and not len(element) else []
    return own + [field for child in element for field in _fields(child, *path, child.tag[:80])]
