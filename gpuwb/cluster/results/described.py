"""The output of `kubectl describe node`, as the objects that `kubectl get` would give."""

import re
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from typing import Any

from gpuwb.cluster.client import keys
from gpuwb.errors import UsageError

# The first two lines of each. Only a Node has roles.
MARK = re.compile(r"^([ \t]*+)Name:[ \t]++(\S++)[ \t]*+\n\s*+Roles?:", re.MULTILINE | re.IGNORECASE)
_DATE = r"\w{3}, [0-9]{2} \w{3} [0-9]{4} [0-9:]{8} [+-][0-9]{4}"
_CONDITION = re.compile(rf"(\S+)\s+(True|False|Unknown)\s+{_DATE}\s+({_DATE})(?:\s+(\S+))?\s*(.*)", re.IGNORECASE)
_ANNOTATION = re.compile(r"([\w./-]+):(?:\s+(.*))?")


def described_nodes(text: str, place: str) -> Iterator[dict[str, Any]]:
    starts = list(MARK.finditer(text))
    for start, end in zip(starts, [*(one.start() for one in starts[1:]), len(text)], strict=False):
        name, sections = start[2], _sections(text[start.start() : end], len(start[1]))
        capacity, allocatable = (_pairs(sections.get(key, []), ":") for key in ("capacity", "allocatable"))
        # Or a GPU whose line is gone would seem withdrawn.
        is_last = list(sections)[-1] == "allocatable"
        if not (capacity and allocatable) or (is_last and capacity.keys() - allocatable.keys()):
            raise UsageError(
                f"{place}: node {name} is cut off before the end of its Allocatable, or has lost its indentation"
            )
        yield {
            "metadata": {
                "name": name,
                "labels": _pairs(sections.get("labels", []), "="),
                "annotations": _annotations(sections.get("annotations", [])),
            },
            "spec": {
                "unschedulable": sections.get("unschedulable") == ["true"],
                "taints": list(_taints(sections.get("taints", []))),
            },
            "status": {
                "capacity": capacity,
                "allocatable": allocatable,
                "conditions": _conditions(sections.get("conditions", []), place),
            },
        }


def _sections(text: str, margin: int) -> dict[str, list[str]]:
    sections: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in filter(str.strip, text.split("\n")):
        is_heading = len(line) - len(line.lstrip()) <= margin
        heading, colon, rest = line.partition(":")
        if is_heading and colon and heading.replace(" ", "").replace("-", "").strip().isalpha():
            lines = sections.setdefault(heading.strip().lower(), [])
            lines += [rest.strip()] if rest.strip() not in ("", "<none>") else []
        else:
            lines.append(line.strip())
    return sections


def _pairs(lines: list[str], separator: str) -> dict[str, str]:
    split = (line.partition(separator) for line in lines)
    return {key.strip(): value.strip() for key, found, value in split if found and (value.strip() or separator == "=")}


def _annotations(lines: list[str]) -> dict[str, str]:
    """A long value stands below its key, and is cut short. gpuwb's own are then of no use."""
    annotations: dict[str, str] = {}
    key = ""
    for line in lines:
        if pair := _ANNOTATION.fullmatch(line):
            key = pair[1]
            annotations[key] = pair[2] or ""
        elif key and not annotations[key]:
            annotations[key] = line
    ours = keys.STATE.partition("/")[0]
    return {key: value for key, value in annotations.items() if not (key.startswith(ours) and value.endswith("..."))}


def _taints(lines: list[str]) -> Iterator[dict[str, str]]:
    for line in lines:
        pair, _, effect = line.rpartition(":")
        key, _, value = pair.partition("=")
        yield {"key": key, "value": value, "effect": effect}


def _conditions(lines: list[str], place: str) -> list[dict[str, Any]]:
    conditions = []
    for kind, status, changed, reason, message in (row.groups("") for row in map(_CONDITION.fullmatch, lines) if row):
        try:
            time = parsedate_to_datetime(changed).isoformat()
        except ValueError as error:
            raise UsageError(f"{place}: the condition {kind[:80]} has no valid time") from error
        conditions.append(
            {"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": time}
        )
    return conditions
