"""YAML as people write it, with tabs. A duplicate key is an error.

Values are built straight from libyaml's events. PyYAML's own loader recurses without a limit, lets aliases multiply,
and keeps a tree of the whole text that takes gigabytes for a large cluster's nodes.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from gpuwb.errors import UsageError
from gpuwb.files.json_text import looks_like_json
from gpuwb.files.scalars import MAX_DEPTH, Scalar

# What all the aliases of a file may add to it. Text counts as one value more for each 16 characters.
MAX_ALIASED_VALUES = 1_000_000

_Parser = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_INDENT_WITH_TABS = re.compile(r"^[ -]*+\t[ \t]*+", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"
_TEXT_TAGS = {"!", *(_TAG + name for name in ("str", "binary", "timestamp"))}
_OTHER_TAGS = {None, *(_TAG + name for name in ("int", "float", "bool", "null", "map", "seq"))}
_MERGE = "<<"
_TOO_DEEP = f"it nests more than {MAX_DEPTH} levels deep"
_ENDS_AT_A_KEY = re.compile(r"[ -]*+[\w./-]++: *+")


def parse_yaml(text: str, source: str, scalar: Scalar) -> list[Any]:
    """Every document that holds something."""
    if _ENDS_AT_A_KEY.fullmatch(text, text.rfind("\n") + 1):
        line = text.count("\n") + 1
        raise UsageError(f"{source}, line {line}: the text is cut off: it ends at a key, with no value and no line end")
    try:
        return _load_despite_tabs(text, scalar)
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = ". Indent with spaces, not tabs" if _INDENT_WITH_TABS.search(text) else ""
        raise UsageError(f"{source}{place}: not valid YAML: {error.problem}{advice}") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from error


def _load_despite_tabs(text: str, scalar: Scalar) -> list[Any]:
    """YAML forbids tabs as indentation. Editors write them all the same: take any width that leaves no doubt."""
    try:
        return _Builder(text, scalar).documents()
    except (yaml.scanner.ScannerError, yaml.parser.ParserError):
        readings = []
        for width in (2, 4, 8) if _INDENT_WITH_TABS.search(text) else ():
            with contextlib.suppress(yaml.scanner.ScannerError, yaml.parser.ParserError):
                readings.append(_Builder(_expand_tabs(text, width), scalar).documents())
        if not readings or any(_meaning(reading) != _meaning(readings[0]) for reading in readings[1:]):
            raise
        return readings[0]


def _meaning(value: Any) -> Any:
    """How a block of JSON is indented within itself means nothing. In a script it does."""
    if isinstance(value, dict):
        return {key: _meaning(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_meaning(item) for item in value]
    is_json = isinstance(value, str) and looks_like_json(value)
    return [line.strip() for line in value.split("\n")] if is_json else value


def _expand_tabs(text: str, width: int) -> str:
    return _INDENT_WITH_TABS.sub(lambda indent: indent[0].expandtabs(width), text)


class _Builder:
    def __init__(self, text: str, scalar: Scalar) -> None:
        self._next = _Parser(text).get_event
        self._scalar = scalar
        # Each anchor's value, and how many values that holds.
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0
        self._aliased = 0

    def documents(self) -> list[Any]:
        documents = []
        for event in self._until(yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent):
                documents.append(self._value(self._next(), 0))
        return [document for document in documents if document is not None]

    def _until(self, end: type[yaml.Event]) -> Iterator[Any]:
        while not isinstance(event := self._next(), end):
            yield event

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        is_text = event.tag in _TEXT_TAGS
        if not is_text and event.tag not in _OTHER_TAGS:
            raise _mistake(f"the tag {event.tag} is unknown", event)
        before = self._values
        self._values += 1
        if isinstance(event, yaml.ScalarEvent):
            self._values += len(event.value) // 16
            value = event.value if is_text or (event.style and not event.tag) else self._scalar(event.value)
        elif depth >= MAX_DEPTH:
            raise _mistake(_TOO_DEEP, event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise _mistake(f"the alias *{event.anchor} contains itself, or has no anchor above it", event)
        value, size = self._anchors[event.anchor]
        self._values += size
        self._aliased += size
        if self._aliased > MAX_ALIASED_VALUES:
            raise _mistake(f"its aliases expand to more than the limit of {MAX_ALIASED_VALUES:,} values", event)
        if depth + _height(value) > MAX_DEPTH:
            raise _mistake(_TOO_DEEP, event)
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for event in self._until(yaml.MappingEndEvent):
            key = self._value(event, depth)
            if isinstance(key, dict | list):
                raise _mistake("a key must be text: is this a template that was not filled in?", event)
            # As in JSON, every key is text.
            key = key if isinstance(key, str) else json.dumps(key)
            if key in mapping:
                raise _mistake(f"the key {key!r} appears twice", event)
            mapping[key] = value = self._value(self._next(), depth)
            if key == _MERGE and not all(isinstance(part, dict) for part in _as_list(value)):
                raise _mistake(f"{_MERGE} takes a mapping, or a list of them", event)
        for merged in _as_list(mapping.pop(_MERGE)) if _MERGE in mapping else ():
            for key, value in merged.items():
                mapping.setdefault(key, value)
        return mapping


def _height(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_height, value.values() if isinstance(value, dict) else value), default=0)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _mistake(problem: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
