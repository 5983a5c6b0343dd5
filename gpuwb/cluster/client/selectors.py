"""Label selectors, for objects that are already at hand."""

import re
from collections.abc import Callable, Mapping, Sequence

from gpuwb.errors import UsageError
from gpuwb.model.names import check_label

Labels = Mapping[str, str]

# With each run of white space made one blank, which keeps the matching linear.
_TERM = re.compile(
    r" ?(?:! ?(?P<absent>[\w./-]+)|(?P<key>[\w./-]+)"
    r"(?: ?(?P<sign>==?|!=|<|>) ?(?P<value>[\w.-]*)| (?P<word>in|notin) ?\((?P<values>[\w., -]*)\))?) ?(?:,(?=.)|\Z)"
)
# Under the names that they have in a pod's affinity.
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn", "<": "Lt", ">": "Gt"}


def parse_selector(text: str) -> Callable[[Labels], bool]:
    """A test of an object's labels, from a selector as kubectl takes it."""
    plain, position = re.sub(r"[ \t\r\n]+", " ", text).strip(" "), 0
    rules: list[tuple[str, str, list[str]]] = []
    try:
        while position < len(plain):
            term = _TERM.match(plain, position)
            if term is None:
                raise UsageError(f"it cannot be parsed from {plain[position:].strip()!r}")
            rules.append(_rule(term))
            position = term.end()
    except UsageError as error:
        raise UsageError(f"{text!r} is not a label selector: {error}") from None
    return lambda labels: all(holds(operator, values, labels.get(key)) for key, operator, values in rules)


def holds(operator: str, values: Sequence[str], label: str | None) -> bool:
    """One rule of a selector or an affinity, given the label's value if the object has that label."""
    if operator in ("In", "NotIn"):
        return (label in values) == (operator == "In")
    if operator in ("Gt", "Lt"):
        number, bound = _integer(label or ""), _integer(values[0])
        return number is not None and bound is not None and (number > bound if operator == "Gt" else number < bound)
    return (label is not None) == (operator == "Exists")


def _rule(term: re.Match[str]) -> tuple[str, str, list[str]]:
    key, sign = term["key"] or term["absent"], term["sign"] or term["word"]
    values = [value.strip() for value in (term["value"] or term["values"] or "").split(",")]
    for value in values:
        check_label(key, value)
    if sign in ("<", ">") and _integer(values[0]) is None:
        raise UsageError(f"{key}{sign} takes a whole number")
    if sign is None:
        return key, "Exists" if term["key"] else "DoesNotExist", []
    return key, _OPERATORS[sign], values


def _integer(text: str) -> int | None:
    """As Go reads an int64."""
    return int(text) if re.fullmatch(r"[+-]?[0-9]{1,63}", text) and abs(int(text)) < 2**63 else None
