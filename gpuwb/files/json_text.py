"""JSON as people write it, with comments and trailing commas. A duplicate key is an error."""

import json
import re
from collections import Counter
from typing import Any

from msgspec import Struct

from gpuwb.errors import UsageError
from gpuwb.files.scalars import MAX_DEPTH, Scalar

_COMMENT = r"(?://|#)[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)"
_STRING = r'"(?>(?:[^"\\\n]++|\\.)*)"?'
_OPENING = re.compile(rf'(?>(?:[\s\[]++|{_COMMENT})*)\{{(?>(?:\s++|{_COMMENT})*)["\u201c]')
_STRING_OR_COMMENT = re.compile(f"({_STRING})|{_COMMENT}")
_STRING_OR_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")
_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class _Duplicate(Struct):
    """Stands in for an object until its place is known."""

    key: str


def looks_like_json(text: str) -> bool:
    """Such a text never goes to YAML, which would make something of its mistakes: {"Iterations": } has a null there."""
    return _OPENING.match(text) is not None and "\n---" not in text


def parse_json(text: str, source: str, scalar: Scalar) -> list[Any]:
    """Every value in the text, one after another as `jq` prints them."""
    decoder = json.JSONDecoder(object_pairs_hook=_mapping, parse_float=scalar, parse_int=scalar, parse_constant=scalar)
    try:
        try:
            documents = _decode_all(decoder, text)
        except json.JSONDecodeError as error:
            if _is_cut_off(error):
                raise
            documents = _decode_all(decoder, _STRING_OR_LAST_COMMA.sub(_blank, _STRING_OR_COMMENT.sub(_blank, text)))
    except json.JSONDecodeError as error:
        cause = "the text is cut off" if _is_cut_off(error) else error.msg.removesuffix(" at")
        raise UsageError(f"{source}, line {error.lineno}, column {error.colno}: not valid JSON: {cause}") from error
    except RecursionError as error:
        raise _too_deep(source) from error
    for document in documents:
        _check(document, [], source)
    if _SURROGATE.search(text):
        _refuse_half_characters(documents, source)
    return documents


def _decode_all(decoder: json.JSONDecoder, text: str) -> list[Any]:
    documents, end = [], 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        document, end = decoder.raw_decode(text, space.end())
        documents.append(document)
    return documents


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any] | _Duplicate:
    mapping = dict(pairs)
    if len(mapping) == len(pairs):
        return mapping
    return _Duplicate(Counter(key for key, _ in pairs).most_common(1)[0][0])


def _blank(match: re.Match[str]) -> str:
    """A string stays. Anything else becomes as many spaces, so that an error's line and column hold."""
    return match[1] or re.sub(".", " ", match[0])


def _is_cut_off(error: json.JSONDecodeError) -> bool:
    rest = error.doc[error.pos :].strip()
    is_in_string = error.msg.startswith("Unterminated")
    return is_in_string or any(word.startswith(rest) for word in ("true", "false", "null"))


def _check(value: Any, path: list[str | int], source: str) -> None:
    if isinstance(value, _Duplicate):
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
        raise UsageError(f"{source}: the key {value.key!r} appears twice{place and f' in {place}'}")
    if isinstance(value, dict | list):
        if len(path) >= MAX_DEPTH:
            raise _too_deep(source)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, str):
                _check(item, [*path, key], source)


def _too_deep(source: str) -> UsageError:
    return UsageError(f"{source} nests more than {MAX_DEPTH} levels deep")


def _refuse_half_characters(documents: list[Any], source: str) -> None:
    try:
        json.dumps(documents, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{source}: not valid JSON: {error.object[error.start]!r} is half a character") from error
