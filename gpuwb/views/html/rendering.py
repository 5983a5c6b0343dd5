"""The templates' environment. It escapes everything, since most of what they show is other people's text."""

import functools
import html
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import jinja2

from gpuwb.model.results.records import Limit
from gpuwb.views.html.style import FONT, LOOKS, look_of

_PLAIN_NAMES = {"against like gpus": "relative to same-model GPUs", "time slowed": "time throttled"}
_PLAIN_NAMES |= {"last against first": "rate at the end, relative to the start", "pcie": "PCIe", "nvlink": "NVLink"}


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 or value == int(value) else f"{value:.4g}"


def moment(time: datetime | None) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" if time else ""


def count(how_many: int, noun: str) -> str:
    return f"{how_many:,} {plural(how_many, noun)}"


def plural(how_many: int, noun: str) -> str:
    return noun if how_many == 1 else f"{noun}s"


def some_of(names: Iterable[str], most: int = 10) -> str:
    ordered = sorted(set(names))
    return ", ".join(ordered[:most]) + (f" and {len(ordered) - most:,} more" if ordered[most:] else "")


def minute(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M}"


def with_code(text: str) -> str:
    """As HTML, with what stands between backticks set as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))


def _bounds(limit: Limit) -> str:
    sides = (("≥", limit.at_least), ("≤", limit.at_most))
    return ", ".join(f"{sign} {number(bound)}" for sign, bound in sides if bound is not None)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpuwb.views"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"number": number, "moment": moment, "counted": count, "bounds": _bounds}
    environment.filters |= {"measurement": _measurement, "with_code": with_code}
    environment.globals |= {"LOOKS": LOOKS, "FONT": FONT, "look_of": look_of}
    return environment


def _measurement(name: str) -> str:
    """The names are stored in records and written in recipes, so only what a page shows can be plainer."""
    shown = name.replace("_", " ")
    for stored, plain in _PLAIN_NAMES.items():
        shown = shown.replace(stored, plain)
    return shown
