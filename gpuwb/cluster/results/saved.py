"""Nodes and test Events from kubectl's saved output."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from gpuwb.cluster.client.objects import Event, Node, Quantities
from gpuwb.cluster.nodes.inventory import GpuNode, describe, gpu_quantities
from gpuwb.cluster.results.described import described_nodes
from gpuwb.cluster.results.events import as_test_event
from gpuwb.errors import UsageError
from gpuwb.files.fields import build, fold, ignore, value_of
from gpuwb.files.reading import MAX_SAVED_BYTES, objects_in, parse_documents, read_text
from gpuwb.model.results.events import TEST_REASONS, Dialect, TestEvent, problem_with

T = TypeVar("T")
_log = logging.getLogger(__name__)

_NOTHING = re.compile(r"\s*+No (?:resources|events) found[^\n]*+\s*+")
_HEADER = r"TYPE\s++REASON\s++OBJECT\b"
_ROW = r"(?i:Normal|Warning)\s++(\S++)\s++[^\s/]++/\S++"
# The columns on the left differ with the command and its flags.
_LEFT = r"(?:[^\s\"]++\s++){0,8}?"
_TABLE_HEADER = re.compile(rf"\s*+{_LEFT}{_HEADER}", re.IGNORECASE)
_TABLE_ROW = re.compile(rf"\s*+{_LEFT}{_ROW}(.*)")
_COMPONENTS = "|".join(sorted({dialect.component for dialect in Dialect}))
_WIDE_SOURCE = re.compile(rf"(?:spec\.\S++\s++)?({_COMPONENTS})(?:, (\S++))?(?:\t|\s\s)\s*+(.*)")
_MOST_SHARES = 1_000_000
_REASONS = {fold(reason): reason for reason in TEST_REASONS}
# events.k8s.io shows the same Events under other field names.
_CORE_NAMES = {"note": "message", "deprecatedsource": "source", "deprecatedlasttimestamp": "lastTimestamp"}


def read_nodes(path: str | Path) -> list[GpuNode]:
    """The GPU nodes in the output of `kubectl get nodes -o json` or `-o yaml`, or of `kubectl describe node`."""
    return nodes_in(read_text(path, MAX_SAVED_BYTES), str(path))


def nodes_in(text: str, path: str) -> list[GpuNode]:
    found = list(described_nodes(text, path)) or _objects(text, path, "Node", "metadata", "with -o json or -o yaml")
    return list(filter(None, (describe(_node(item, f"{path}: nodes[{n}]")) for n, item in enumerate(found))))


def read_events(path: str | Path) -> list[TestEvent]:
    """The test Events in kubectl's output: JSON, YAML or a table. A table has no times and no labels.

    A malformed one among others is reported and ignored.
    """
    text = read_text(path, MAX_SAVED_BYTES)
    if _is_table(text):
        return list(_table_events(text, path))
    found = _objects(text, path, "Event", "reason", "as a table or with -o json or -o yaml")
    events, problems = [], []
    for number, item in enumerate(found):
        try:
            events.append(_event(item, f"{path}: events[{number}]"))
        except UsageError as error:
            problems.append(error)
    if problems and not events:
        raise problems[0]
    for problem in problems:
        _log.warning("%s; that Event is ignored", problem)
    return [event for event in events if event.reason in TEST_REASONS]


def _objects(text: str, path: str | Path, kind: str, telling_key: str, how_to_save: str) -> list[dict[str, Any]]:
    """Those of one kind. The items of the API's own lists have no `kind`, and are known by a key."""
    if _NOTHING.fullmatch(text):
        return []
    source = str(path)
    documents = parse_documents(text, source)
    is_plain_text = all(isinstance(document, str) for document in documents)
    objects = [] if is_plain_text else objects_in(documents, source)
    kinds = [value_of(item, "kind", source) for item in objects]
    found = [item for item, named in zip(objects, kinds, strict=True) if fold(named or kind) == fold(kind)]
    is_known = fold(kind) in map(fold, kinds) or any(value_of(item, telling_key, source) for item in found)
    if is_plain_text or (objects and not is_known):
        raise UsageError(f"{path} holds no {kind}: save `kubectl get {kind.lower()}s` {how_to_save}")
    return found


def _node(item: dict[str, Any], place: str) -> Node:
    node = build(Node, item, place, ignore)
    metadata, status = node.metadata, node.status
    if not metadata.name:
        raise UsageError(f"{place} has no metadata.name: it is cut off, or is no Node")
    if not status.capacity:
        _log.warning("%s: %s has no status.capacity: the file may be cut off", place, metadata.name)
    served = replace(
        status,
        capacity=_quantities(status.capacity, f"{place}.status.capacity"),
        allocatable=_quantities(status.allocatable, f"{place}.status.allocatable"),
        # Without its quotes, "True" was read as a truth value.
        conditions=tuple(replace(each, status=each.status.capitalize()) for each in status.conditions),
    )
    return replace(node, metadata=replace(metadata, labels=_as_served(metadata.labels, place)), status=served)


def _quantities(quantities: Quantities, place: str) -> Quantities:
    """A count of GPUs that is no number would be taken for none."""
    served = _as_served(quantities, place, is_caseless=True)
    for name, count in gpu_quantities(served).items():
        number = count or build(int, served[name], f"{place}.{name}")
        if not 0 <= number < _MOST_SHARES:
            raise UsageError(f"{place}.{name}: {served[name]} is no count of GPUs")
        served[name] = number
    return served


def _event(item: dict[str, Any], place: str) -> TestEvent:
    core = {_CORE_NAMES.get(fold(key), key): value for key, value in item.items()}
    event = build(Event, core, place, ignore)
    event = replace(event, reason=_reason(event.reason))
    # `reason` comes near the end of kubectl's YAML.
    if event.reason not in TEST_REASONS and any(reason.startswith(event.reason) for reason in TEST_REASONS):
        raise UsageError(f"{place}: its reason is missing or cut off")
    try:
        test_event = as_test_event(event)
    except OverflowError as error:
        raise UsageError(f"{place}: its time is out of range") from error
    test_event = replace(test_event, labels=_as_served(test_event.labels, place))
    _report_problem(test_event, place)
    return test_event


def _reason(written: str) -> str:
    return _REASONS.get(fold(written), written)


def _as_served(mapping: dict[str, T], place: str, *, is_caseless: bool = False) -> dict[str, T]:
    """No server takes capitals in a key's prefix, so an editor put them there: NVIDIA.COM/GPU is nvidia.com/gpu."""

    def spelt(key: str) -> str:
        return key.lower() if is_caseless or ("/" in key and not key.partition("/")[0].islower()) else key

    served = {spelt(key): value for key, value in mapping.items()}
    if len(served) < len(mapping):
        raise UsageError(f"{place}: a label or resource is given twice, in two letter cases")
    return served


def _report_problem(event: TestEvent, place: str) -> None:
    if problem := problem_with(event):
        _log.warning("%s: a %s Event is listed without its results: %s", place, event.reason, problem)


def _is_table(text: str) -> bool:
    """`grep` takes the header off, and a title or kubectl's warnings may stand above it."""
    lines = text[:10_000].strip().split("\n")[:5]
    return any(_TABLE_HEADER.match(line) for line in lines) or _TABLE_ROW.match(lines[0]) is not None


def _table_events(text: str, path: str | Path) -> Iterator[TestEvent]:
    lines = text.rstrip().split("\n")
    is_in_table = False
    for number, line in enumerate(lines, 1):
        place, is_last = f"{path}, line {number}", number == len(lines)
        row = _TABLE_ROW.match(line)
        event = row and _table_event(_reason(row[1]), row[2].strip())
        if is_last and (event is None or problem_with(event)):
            raise UsageError(f"{place}: the table is cut off, or its lines are wrapped: save the Events with -o json")
        if event or _TABLE_HEADER.match(line):
            is_in_table = True
        elif is_in_table and line.strip():
            _log.warning("%s is no row of the table, and is ignored", place)
        if event and event.reason in TEST_REASONS:
            _report_problem(event, place)
            yield event


def _table_event(reason: str, rest: str) -> TestEvent:
    wide = _WIDE_SOURCE.fullmatch(rest)
    if wide is None:
        return TestEvent(reason=reason, message=rest)
    # The message is followed by FIRST SEEN, COUNT and NAME.
    message, *after = wide[3].rsplit(maxsplit=3)
    is_whole = len(after) == 3 and after[1].isdecimal()
    return TestEvent(reason=reason, message=message if is_whole else wide[3], source=wide[1], node=wide[2])
