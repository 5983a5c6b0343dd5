"""Verdicts, their order, and the exit status that each gives."""

from collections.abc import Iterable
from enum import StrEnum


class Verdict(StrEnum):
    """Worst first."""

    FAIL = "fail"
    TIMEOUT = "timeout"
    ERROR = "error"
    INTERRUPTED = "interrupted"
    SKIPPED = "skipped"
    WARN = "warn"
    PASS = "pass"
    NOT_APPLICABLE = "not_applicable"

    @property
    def rank(self) -> int:
        """0 for the worst."""
        return _RANKS[self]

    @property
    def is_failure(self) -> bool:
        return self in (Verdict.FAIL, Verdict.TIMEOUT)

    @property
    def is_success(self) -> bool:
        return self in (Verdict.PASS, Verdict.WARN)

    @property
    def exit_status(self) -> int:
        if self.is_failure:
            return 1
        return 0 if self.is_success else 3


_RANKS = {verdict: rank for rank, verdict in enumerate(Verdict)}


class FailOn(StrEnum):
    """The mildest verdict that counts as a failure in a command's exit status."""

    FAIL = "fail"
    WARN = "warn"

    def fails(self, verdicts: Iterable[str]) -> bool:
        return any(verdict.is_failure or verdict is Verdict(self) for verdict in map(Verdict, verdicts))


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The verdict of a whole. With no part that decides anything, nothing was tested: that is `skipped`."""
    deciding = (verdict for verdict in verdicts if verdict is not Verdict.NOT_APPLICABLE)
    return min(deciding, key=_RANKS.__getitem__, default=Verdict.SKIPPED)
