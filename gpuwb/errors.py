"""Exceptions are for the tool's own errors. A bad GPU is a result, never an exception."""

import difflib
from collections.abc import Iterable


class GpuwbError(Exception):
    """The root of every error that gpuwb raises on purpose. Its message names the cause."""

    exit_status = 3

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback, which would suggest a bug.
        return [f"{type(self).__name__}: {self}"]


class UsageError(GpuwbError):
    """A bad argument, file or configuration. Nothing was changed."""

    exit_status = 2


class ClusterError(GpuwbError):
    """The cluster could not be reached, or refused a request."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to a misspelt word, with a leading space; empty if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word[:300].casefold(), by_folded, n=1, cutoff=0.5)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
