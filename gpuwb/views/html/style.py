"""How each verdict looks. Colour never carries one alone: there is always its word."""

from typing import NamedTuple

from gpuwb.model.results.verdicts import Verdict


class Look(NamedTuple):
    fill: str
    ink: str
    # For text and lines on white.
    accent: str
    # As in "3 failed".
    tally: str


LOOKS = {
    Verdict.FAIL: Look("#b42318", "#ffffff", "#b42318", "failed"),
    Verdict.TIMEOUT: Look("#7a2e8e", "#ffffff", "#7a2e8e", "timed out"),
    Verdict.ERROR: Look("#344054", "#ffffff", "#344054", "hit an error"),
    Verdict.INTERRUPTED: Look("#c7d7fe", "#1d2f6f", "#3550b5", "interrupted"),
    Verdict.SKIPPED: Look("#e4e7ec", "#344054", "#667085", "skipped"),
    Verdict.WARN: Look("#fdd37a", "#5c3b00", "#a15c07", "passed with a warning"),
    Verdict.PASS: Look("#cdeedb", "#085d3a", "#067647", "passed"),
    Verdict.NOT_APPLICABLE: Look("#f2f4f7", "#667085", "#667085", "not applicable"),
}
# The other words that wear a badge, each with the verdict whose look it borrows.
_BORROWERS = {
    Verdict.FAIL: ("slow", "slower", "failed", "new", "open", "unhealthy", "TestFailed"),
    Verdict.TIMEOUT: ("quarantined", "TestTimedOut"),
    Verdict.ERROR: ("TestError", "TestConfigError"),
    Verdict.INTERRUPTED: ("TestInterrupted",),
    Verdict.WARN: ("warning", "warns", "still failing", "overdue", "odd", "released, not retested"),
    Verdict.PASS: ("healthy", "passed", "sound", "unchanged", "faster", "fixed", "released", "recovered", "TestPassed"),
}
WORDS = {verdict.value: verdict for verdict in Verdict} | {
    word: verdict for verdict, words in _BORROWERS.items() for word in words
}
NEUTRAL = Verdict.SKIPPED
FONT = "system-ui, -apple-system, 'Segoe UI', Roboto, 'DejaVu Sans', sans-serif"


def look_of(word: str) -> Look:
    return LOOKS[WORDS.get(word, NEUTRAL)]
