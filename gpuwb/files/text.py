"""Other people's text, made safe for where it is going."""

import re

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]+")


def printable(text: str) -> str:
    """On one line, with nothing that a terminal would obey."""
    return _CONTROLS.sub(" ", text)


def inert(text: str) -> str:
    """As a CSV cell that a spreadsheet will not take for a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def without_secrets(text: str) -> str:
    """With the user, password, query and fragment of each URL taken out."""
    return re.sub(r"(?<=://)(?:\S*@)?([^?#\s]*)\S*", r"\1", text)
