"""What `gpuwb doctor` finds: a row for each check of a set-up."""

from collections.abc import Sequence
from typing import Literal, NamedTuple


class Checkup(NamedTuple):
    check: str
    # With `fail` no test can run. With `warn` something is left out. `unknown` is what could not be checked.
    state: Literal["ok", "warn", "fail", "unknown"]
    finding: str
    # The command that fixes it.
    fix: str | None = None


def some_of(names: Sequence[object], most: int = 5) -> str:
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most} more" if names[most:] else "")
