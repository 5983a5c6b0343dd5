"""When a log's lines were written, and so whether a machine has booted since."""

import functools
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_STAMP = re.compile(
    r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9:]{8}(?:[.,][0-9]+)?(?:Z|[+-][0-9]{2}:?[0-9]{2})?"
    rf"|(?:{'|'.join(_MONTHS)})[ \t]+[0-9]{{1,2}}[ \t][0-9:]{{8}}(?: [0-9]{{4}}(?=\]))?"
)
_UPTIME = re.compile(r"\[ *([0-9]+)\.[0-9]+\]")
# It has a 29 February.
_NO_YEAR = 4
_YEAR, _HALF_A_YEAR, _TWO_MONTHS = timedelta(days=366), timedelta(days=183), timedelta(days=62)


class Boot(NamedTuple):
    time: datetime
    # How far into the file its line is.
    place: int


def time_in(prefix: str) -> datetime | None:
    """None for a line that has only the seconds since boot. syslog's usual stamp has no year and no zone."""
    return _parsed(stamp[0]) if (stamp := _STAMP.search(prefix)) else None


def time_as_written(prefix: str) -> str:
    if stamp := _STAMP.search(prefix):
        return stamp[0]
    return f"{uptime[1]} s after boot" if (uptime := _UPTIME.search(prefix)) else ""


def is_later(one: datetime, other: datetime) -> bool:
    return timedelta() < _gap(one, other) < (_HALF_A_YEAR if _lacks_a_year(one, other) else timedelta.max)


def has_booted_since(time: datetime, place: int, boots: Iterable[Boot]) -> bool:
    """With no year, a boot that seems later may be of the year before, so it must be near unless the file agrees."""
    for boot in (boot for boot in boots if is_later(boot.time, time)):
        is_in_order = boot.place > place and boot.time.month >= time.month
        if is_in_order or not _lacks_a_year(boot.time, time) or _gap(boot.time, time) < _TWO_MONTHS:
            return True
    return False


def _lacks_a_year(*times: datetime) -> bool:
    return any(time.year == _NO_YEAR for time in times)


def _gap(one: datetime, other: datetime) -> timedelta:
    """Where either has no zone, both are taken for the machine's local time."""
    if not (one.tzinfo and other.tzinfo):
        one, other = one.replace(tzinfo=UTC), other.replace(tzinfo=UTC)
    if not _lacks_a_year(one, other):
        return one - other
    return (one.replace(year=_NO_YEAR) - other.replace(year=_NO_YEAR)) % _YEAR


@functools.lru_cache(256)
def _parsed(stamp: str) -> datetime | None:
    if not stamp[0].isdigit():
        month, day, clock, *year = stamp.split()
        stamp = f"{year[0] if year else f'{_NO_YEAR:04}'}-{_MONTHS.index(month) + 1:02}-{day:0>2}T{clock}"
    try:
        return datetime.fromisoformat(stamp)
    except ValueError:
        return None
