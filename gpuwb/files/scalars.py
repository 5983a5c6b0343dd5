"""What JSON and YAML share: the meaning of a value that is not in quotes, and how deep values may nest."""

import re
from collections.abc import Callable
from typing import Any

MAX_DEPTH = 100

Scalar = Callable[[str], Any]

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(r"-?[0-9]{1,30}(\.[0-9]{1,30})?")


def lossless(text: str) -> Any:
    """Whatever a conversion would alter stays text: 001, 550.90, 12:30, no."""
    if match := _NUMBER.fullmatch(text):
        number = float(text) if match[1] else int(text)
        return number if str(number) == text else text
    return _WORDS.get(text.lower(), text)
