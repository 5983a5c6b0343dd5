"""A page in Prometheus' text format, as series."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from gpuwb.errors import GpuwbError

MAX_SERIES_BYTES = 64 << 10
_LABELLED = re.compile(r"([A-Za-z_:][\w:]*+)\s*+(\{.*)")
# One set, and not those of several series whose lines were joined.
_LABELS = re.compile(r'\{(?:[^"}]++|"(?:[^"\\]++|\\.)*+")*+\}')


class Series(NamedTuple):
    # Names are in lower case, because both exporters have changed theirs between versions.
    name: str
    labels: Mapping[str, str]
    value: float


def series_name(line: str) -> str | None:
    return match[1] if (match := _LABELLED.match(line)) else None


def parse_page(page: str) -> Iterator[Series]:
    """The series that have labels, which every one about a GPU has.

    A GPU's labels repeat on each of its lines and are slow to parse, so each different set is parsed once.
    """
    parsed: dict[str, Mapping[str, str]] = {}
    for number, line in enumerate(page.split("\n"), start=1):
        if (match := _LABELLED.match(line.strip())) is None:
            continue
        if len(line) > MAX_SERIES_BYTES:
            raise GpuwbError(f"line {number} is longer than the limit of {MAX_SERIES_BYTES >> 10} KiB for a series")
        labels, brace, rest = match[2].rpartition("}")
        try:
            if labels not in parsed:
                parsed[labels] = _parse_labels(labels + brace)
            value = rest.split()[0]
            # DCGM prints words such as <<<NOT_SUPPORTED>>> for a reading that it lacks.
            yield Series(match[1].lower(), parsed[labels], float("nan" if value.startswith("<<<") else value))
        except (ValueError, IndexError) as error:
            raise GpuwbError(f"line {number} is cut off, or not in Prometheus' text format") from error


def _parse_labels(text: str) -> Mapping[str, str]:
    if not _LABELS.fullmatch(text):
        raise ValueError(text)
    (family,) = text_string_to_metric_families(f"series{text} 0\n")
    return {name.lower(): value for name, value in family.samples[0].labels.items()}
