"""Kubernetes' quantities, such as 500m, 64Gi and 1e3."""

import functools
import math
import re

_QUANTITY = re.compile(
    r"([+-]?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2}\Z)?)([numkMGTPE]|[KMGTPE]i|)"
)
# So that any sum of counts fits a table's column of integers.
_MOST = 2**31
_SUFFIXES = {
    "": 1.0,
    **{letter: 1000.0**-power for power, letter in enumerate("mun", 1)},
    **{letter: 1000.0**power for power, letter in enumerate("kMGTPE", 1)},
    **{f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", 1)},
}


@functools.lru_cache(1024)
def amount(quantity: str | float) -> float:
    """0 for what is no quantity, which only a saved file can hold."""
    match = _QUANTITY.fullmatch(str(quantity).strip())
    return max(0.0, float(match[1]) * _SUFFIXES[match[2]]) if match else 0.0


@functools.lru_cache(1024)
def count(quantity: str | float) -> int:
    """Of whole devices. The API server writes 1000 as 1k."""
    return min(math.ceil(round(amount(quantity), 6)), _MOST)
