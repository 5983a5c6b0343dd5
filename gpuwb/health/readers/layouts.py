"""The layouts that several tools share: indented `key : value` lines, tables in a frame, CSV, and JSON among text."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuwb.errors import GpuwbError
from gpuwb.files.reading import parse_documents
from gpuwb.files.scalars import MAX_DEPTH
from gpuwb.health.rules.observations import stated

# Each value under its whole path, such as ecc_errors_volatile_dram_uncorrectable. A name may come twice.
Fields = list[tuple[str, str]]

LONGEST_LINE = 4000
# Prompts, logs and a tool's own lines may lie around a document, and several of those begin with a bracket.
_OPENING = re.compile(r"(?:^[ \t]*+|(?<=\}))(?:\[\s*+)?\{", re.MULTILINE)
_NOT_A_WORD = re.compile(r"[^a-z0-9]+")
# A spreadsheet writes 2.0 for 2.
_WHOLE = re.compile(r"^([0-9]+)\.0+$")
_UNIT = re.compile(r"\[[^\[\]]*\]$")


class Frame(NamedTuple):
    """A table of two columns. A border that names a group of rows is a row with that name and no right cell."""

    rows: list[tuple[str, str | None]]
    is_whole: bool


def field_name(*parts: str) -> str:
    return _NOT_A_WORD.sub("_", "_".join(parts).lower()).strip("_")


def values_of(fields: Fields, pattern: str) -> list[str]:
    is_wanted = re.compile(pattern).fullmatch
    return [value for name, value in fields if is_wanted(name)]


def first_stated(fields: Fields, pattern: str) -> str | None:
    return next(filter(None, map(stated, values_of(fields, pattern))), None)


def lines_from(text: str, start: int) -> Iterator[str]:
    """Without copying the rest of the text, which may hold a thousand more reports."""
    while start < len(text):
        end = text.find("\n", start)
        end = len(text) if end < 0 else end
        yield text[start : min(end, start + LONGEST_LINE)]
        start = end + 1


def indented_fields(text: str, heading: re.Match[str]) -> Fields:
    """Those below a heading, for as long as they are indented further than it. The heading starts its line."""
    lines = lines_from(text, heading.start())
    margin, fields = _indent(next(lines)), []
    parents: list[tuple[int, str]] = []
    for line in filter(str.strip, lines):
        if (indent := _indent(line)) <= margin or heading.re.match(line):
            break
        key, _, value = line.partition(":")
        parents = [parent for parent in parents if parent[0] < indent][:10]
        parents.append((indent, key.strip()[:80]))
        fields.append((field_name(*(name for _, name in parents)), value.strip()))
    return fields


def flattened(document: object, *path: str) -> Fields:
    if isinstance(document, dict) and len(path) < MAX_DEPTH:
        return [field for key, value in document.items() for field in flattened(value, *path, str(key)[:80])]
    return [] if isinstance(document, list | dict) else [(field_name(*path), str(document))]


def frame_at(text: str, title: re.Match[str]) -> Frame:
    """The rows below a table's title."""
    lines = lines_from(text, title.start())
    next(lines)
    rows: list[tuple[str, str | None]] = []
    is_closed = False
    for line in (line.strip() for line in lines if line.strip()):
        if not line.startswith(("|", "+")) or title.re.match(line):
            break
        is_closed = bool(rows) and not line.strip("+-") and line.count("+") > 1 and line.endswith("+")
        if line.startswith(("|-", "+-", "+=", "|=")):
            rows += [(name, None) for name in re.findall(r"[A-Za-z]+", line)[:1]]
        else:
            left, _, right = line[1:].partition("|")
            rows.append((left.strip(), right.removesuffix("|").removeprefix(" ")))
    return Frame(rows, is_closed)


def csv_rows(text: str, header: re.Match[str], what: str) -> Iterator[Fields]:
    """Those below a header, which starts its line. A spreadsheet may have changed the delimiter."""
    lines = lines_from(text, header.start())
    first = next(lines)
    delimiter = max(",;\t", key=first.strip().count)
    names = [field_name(_UNIT.sub("", name)) for name in _cells(first, delimiter)]
    for number, line in enumerate(lines, 1):
        cells = _cells(line, delimiter)
        if header.re.match(line):
            return
        if len(cells) == len(names) and any(cells):
            yield list(zip(names, cells, strict=True))
        elif _is_broken_row(cells, names):
            raise GpuwbError(f"row {number} of {what} is cut off, or has other columns than the header")
        elif any(cells) and not line.lstrip().startswith(("Unable to", "WARNING:")):
            return


def json_documents(text: str, place: str) -> Iterator[object]:
    decoder, end = json.JSONDecoder(), 0
    while opening := _OPENING.search(text, end):
        start = opening.end() - len(opening[0].lstrip())
        try:
            end = decoder.raw_decode(text, start)[1]
        except (ValueError, RecursionError):
            # The lenient parser reads it, or names the line and the cause.
            yield from parse_documents("\n" * text.count("\n", 0, start) + text[start:], place)
            return
        yield from parse_documents(text[start:end], place)
    if not end:
        yield from parse_documents(text, place)


def _indent(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs())


def _cells(line: str, delimiter: str) -> list[str]:
    return [
        _WHOLE.sub(r"\1", cell.strip())
        for cell in next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True), [])
    ]


def _is_broken_row(cells: Sequence[str], names: Sequence[str]) -> bool:
    """Unlike a prompt or a line of a log, it starts as a row does."""
    return len(cells) not in (0, len(names)) and bool(
        re.fullmatch(r"GPU-\S*|[\d:./ A-Fa-f]+|(NVIDIA|Tesla) .*", cells[0])
    )
