"""Lengths of time as people type them."""

import re

_UNITS_S = {"d": 86400, "h": 3600, "m": 60, "s?": 1}
_DURATION = re.compile("".join(rf"(?:(\d+(?:\.\d+)?){unit})?" for unit in _UNITS_S))


def duration_s(text: str) -> float | None:
    """For 600, 90m, 2h30m or 1d. None for anything else."""
    parts = _DURATION.fullmatch(text.strip().lower())
    return parts and sum(float(part or 0) * unit for part, unit in zip(parts.groups(), _UNITS_S.values(), strict=True))
