"""Reading the JSON that gpuwb keeps in annotations, which anyone with the right may have edited."""

import functools
import logging
from typing import TypeVar

import msgspec

from gpuwb.cluster.client.objects import Named

T = TypeVar("T")
_log = logging.getLogger(__name__)


def read_annotation(stored: Named, key: str, kind: type[T]) -> T | None:
    """None if there is no such annotation, or if it is malformed, which is reported."""
    text = stored.metadata.annotations.get(key)
    try:
        return None if text is None else msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        report_ignored(stored, key, str(error)[:200])
        return None


def report_ignored(stored: Named, key: str, cause: str) -> None:
    _warn_once(f"the annotation {key} of {type(stored).__name__} {stored.metadata.name} is ignored: {cause}")


def report_damaged(stored: Named, cause: str) -> None:
    _warn_once(f"the {type(stored).__name__} {stored.metadata.name} is damaged, and is ignored: {cause}")


@functools.lru_cache(4096)
def _warn_once(message: str) -> None:
    """A campaign or a watcher reads the same object again and again."""
    _log.warning("%s", message)
