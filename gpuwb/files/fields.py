"""Turning a user's parsed document into a typed struct: lenient where the meaning is plain, exact about the rest."""

import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from gpuwb.errors import UsageError, suggestion

T = TypeVar("T")
Warn = Callable[[str], None]

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SEPARATORS = re.compile(r"[\s_-]")
_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)


def fold(key: object) -> str:
    """The form in which keys are compared: StopOnFailure, stoponfailure and stop_on_failure are one."""
    return _fold(str(key))


@lru_cache(1024)
def _fold(text: str) -> str:
    return _SEPARATORS.sub("", text).casefold()


def split_names(texts: Iterable[str]) -> tuple[str, ...]:
    """Takes "a,b" and "[a, b]" too, which is how a list arrives through `papermill -p`, and the lines of a file."""
    names = (name.strip("[]'\"") for text in texts for name in re.split(r"[,\s\ufeff]+", text))
    return tuple(dict.fromkeys(filter(None, names)))


def ignore(_warning: str) -> None:
    """The `warn` for another program's object, most of whose fields are not ours to know."""


def value_of(mapping: object, key: str, place: str) -> Any:
    """The value under a key, however that is spelt. None if there is none."""
    wanted = fold(key)
    names = [name for name in mapping if fold(name) == wanted] if isinstance(mapping, dict) else []
    if len(names) > 1:
        raise UsageError(f"{place}: {key} is given twice, as {names[0]!r} and {names[1]!r}")
    return mapping[names[0]] if isinstance(mapping, dict) and names else None


def build(kind: type[T], data: object, place: str, warn: Warn | None = None) -> T:
    """Convert `data`, naming `place` in any error. An unknown key is an error, or with `warn` a warning."""
    return _convert(_normalise(_type_info(kind), data, place, warn), kind, place)


def _convert(data: object, kind: type[T], place: str) -> T:
    try:
        return msgspec.convert(data, kind, strict=False)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `")
        inside = path.partition("$")[2].rstrip("`")
        raise UsageError(f"{place}{inside}: {cause[0].lower()}{cause[1:]}") from error


def _normalise(kind: inspect.Type, data: Any, place: str, warn: Warn | None) -> Any:
    match kind:
        case inspect.StrType() if isinstance(data, str):
            return data
        case inspect.StrType() if isinstance(data, bool):
            return str(data).lower()
        case inspect.StrType() if isinstance(data, int | float):
            return str(data)
        case inspect.StructType() if isinstance(data, dict):
            # Converted here, because msgspec's own errors leave out the key of a mapping: which node's block it was.
            return _convert(_normalise_struct(kind, data, place, warn), kind.cls, place)
        case inspect.Metadata():
            return _normalise(kind.type, data, place, warn)
        case inspect.UnionType():
            others = [member for member in kind.types if not isinstance(member, inspect.NoneType)]
            return _normalise(others[0], data, place, warn) if len(others) == 1 and data is not None else data
        case inspect.DictType() if isinstance(data, dict):
            return _normalise_dict(kind, data, place, warn)
        case inspect.ListType() | inspect.VarTupleType():
            items = data if isinstance(data, list | tuple) else [data]
            return [_normalise(kind.item_type, item, f"{place}[{n}]", warn) for n, item in enumerate(items)]
        case inspect.EnumType():
            return _choice([member.value for member in kind.cls], data, place)
        case inspect.LiteralType():
            return _choice(list(kind.values), data, place)
        case inspect.BoolType() if isinstance(data, str):
            return _BOOLEANS.get(data.strip().lower(), data)
        case inspect.IntType() | inspect.FloatType() if isinstance(data, str):
            return _number(int if isinstance(kind, inspect.IntType) else float, data, place)
    return data


def _normalise_dict(kind: inspect.DictType, data: dict[Any, Any], place: str, warn: Warn | None) -> dict[Any, Any]:
    normalised = {}
    for written, value in data.items():
        key = _normalise(kind.key_type, written, place, warn)
        if key in normalised:
            raise UsageError(f"{place}: {key} is given twice")
        normalised[key] = _normalise(kind.value_type, value, f"{place}.{key}", warn)
    return normalised


def _normalise_struct(kind: inspect.StructType, data: dict[Any, Any], place: str, warn: Warn | None) -> dict[str, Any]:
    fields = {_fold(field.encode_name): field for field in kind.fields}
    normalised: dict[str, Any] = {}
    blank = set()
    for key, value in data.items():
        field = fields.get(fold(key))
        if field is None:
            if warn is not ignore:
                _report_unknown(str(key), kind, place, warn)
        elif field.encode_name in normalised or field.encode_name in blank:
            raise UsageError(f"{place}: {field.encode_name} is given twice")
        elif value is None:
            blank.add(field.encode_name)
            if warn:
                warn(f"{place}: {field.encode_name} has no value, and is taken as left out")
        else:
            normalised[field.encode_name] = _normalise(field.type, value, f"{place}.{field.encode_name}", warn)
    return normalised


def _report_unknown(key: str, kind: inspect.StructType, place: str, warn: Warn | None) -> None:
    hint = suggestion(key, (field.encode_name for field in kind.fields))
    if warn is None:
        raise UsageError(f"{place}: unknown field {key!r:.100}.{hint}")
    warn(f"{place}: unknown field {key!r:.100} is ignored.{hint}")


def _number(kind: type[float], text: str, place: str) -> float:
    # msgspec takes only JSON's way to write a number.
    as_json = re.sub(r"^\.(?=\d)", "0.", text.strip().removeprefix("+"))
    try:
        return msgspec.convert(as_json, kind, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"{place}: {text!r:.40} is not a {'whole number' if kind is int else 'number'}") from error


def _choice(choices: list[Any], data: Any, place: str) -> Any:
    for choice in choices:
        if fold(choice) == fold(data):
            return choice
    names = [str(choice) for choice in choices]
    raise UsageError(f"{place}: {data!r:.100} is not one of {', '.join(names)}.{suggestion(str(data), names)}")
