"""The tables of `dcgmi diag` and `dcgmi health -c`, from DCGM 2 to 4."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpuwb.errors import GpuwbError
from gpuwb.health.readers.layouts import Frame, frame_at
from gpuwb.health.rules.dcgm import DIAG, DcgmError, DiagResult, judge_diagnostic, watch_findings
from gpuwb.health.rules.findings import silence
from gpuwb.health.rules.observations import Observation
from gpuwb.model.results.records import Gpu

_HEALTH = "dcgmi health"
_FLAGS = re.MULTILINE | re.IGNORECASE
DIAG_TITLE = re.compile(r"^[ \t]*+\|[ \t]*+Diagnostic[ \t]*+\|[ \t]*+Result\b", _FLAGS)
HEALTH_TITLE = re.compile(r"^[ \t]*+\|[ \t]*+Health Monitor Report\b", _FLAGS)
# DCGM 3 writes "Fail - GPUs: 0, 2" or "Pass - All", and DCGM 4 "GPU0: Pass".
_STATUS = re.compile(
    r"(?:GPU ?(?P<gpu>[0-9]{1,4}):\s*|\w+:\s*)?(?P<status>pass|fail|warn|skip|not ?run)\w*+"
    r"(?:\s*-\s*(?:(?P<all>All)|GPUs?:(?P<gpus>[0-9,\s]*)))?",
    re.IGNORECASE,
)
_NOTE = re.compile(r"(warning|error|info)\b(?::\s*GPU ?([0-9]{1,4}))?.*", re.IGNORECASE)
_OF_GPU = re.compile(r"\bGPU ?([0-9]{1,4})\b")
_ENTITY = re.compile(r"(?:->|(GPU|Switch|CPU) ID:)\s*([0-9]{1,4})", re.IGNORECASE)
# DCGM 2 has the watch, its verdict and the message in the right cell.
_OLD_INCIDENT = re.compile(r"([\w -]{1,40}?) system:\s*(warning|failure)(.*)", re.IGNORECASE)
_FAULTY = ("warning", "failure")
_MOST_TEXT = 2000


@dataclass
class _Note:
    kind: str
    index: int | None
    text: str = ""

    def add(self, cell: str) -> None:
        """The diagnostic breaks a line where the cell is full, even within a word."""
        self.text = (self.text + (cell.removesuffix("  ") if cell.endswith("  ") else f"{cell.rstrip()} "))[:_MOST_TEXT]

    @property
    def words(self) -> str:
        return " ".join(self.text.split())


@dataclass
class _Test:
    category: str
    name: str
    # None stands for the test as a whole, or for all GPUs.
    statuses: dict[int | None, str] = field(default_factory=dict)
    is_of_all: bool = False
    notes: list[_Note] = field(default_factory=list)


def read_diag_tables(text: str) -> list[Observation]:
    observations = []
    for title in DIAG_TITLE.finditer(text):
        frame = frame_at(text, title)
        tests = _tests(frame)
        named = {index for test in tests for index in test.statuses if index is not None}
        cards = judge_diagnostic((result for test in tests for result in _results(test, named)), {})
        if not cards:
            raise GpuwbError("the table of `dcgmi diag` holds no result")
        for card in () if frame.is_whole else cards:
            card.doubt(silence(DIAG, "its table is cut off", "Save the whole table."))
        observations += cards
    return observations


def read_health_tables(text: str) -> list[Observation]:
    """It lists only the GPUs that have an incident, and only of the watches that are on."""
    observations = []
    for title in HEALTH_TITLE.finditer(text):
        for note, fails in _incidents(frame_at(text, title)):
            errors = DcgmError(note.words).parts()
            findings = [one for error in errors for one in watch_findings(_HEALTH, note.kind, error, None, fails=fails)]
            gpu = Gpu() if note.index is None else Gpu(index=note.index, vendor="nvidia")
            observations.append(Observation(gpu, findings=findings))
    return observations or [Observation(Gpu(), findings=[silence(_HEALTH, "it shows no incident, and names no GPU")])]


def _tests(frame: Frame) -> list[_Test]:
    tests: list[_Test] = []
    category, note, last = "", None, ""
    for left, right in frame.rows:
        if right is None:
            category = left
        elif category.casefold() == "metadata":
            continue
        elif tests and (kind := _NOTE.fullmatch(left)):
            tests[-1].notes.append(note := _Note(kind[1].lower(), int(kind[2]) if kind[2] else None))
            note.add(right)
        elif (left or tests) and (status := _STATUS.fullmatch(right.strip())):
            tests += [_Test(category, left)] if left else []
            note, last = None, re.sub(" ", "", status["status"].lower())
            tests[-1].is_of_all |= bool(status["all"])
            _set_status(tests[-1], status["gpu"] or status["gpus"] or "", last)
        elif note and not left:
            note.add(right)
        elif tests and not left and re.fullmatch(r"[0-9,\s]*[0-9][0-9,\s]*", right):
            _set_status(tests[-1], right, last)
        elif re.search(r"\bfail", right, re.IGNORECASE):
            raise GpuwbError(f"the table of `dcgmi diag` has a failure that gpuwb cannot place: {right.strip()[:80]!r}")
    # DCGM 3 names the GPU only within the message.
    for note in (note for test in tests for note in test.notes if note.index is None):
        note.index = int(named[1]) if (named := _OF_GPU.search(note.words)) else None
    return tests


def _set_status(test: _Test, gpus: str, status: str) -> None:
    indexes: list[int | None] = [int(index) for index in re.findall(r"[0-9]{1,4}", gpus)]
    for index in indexes or [None]:
        test.statuses[index] = "fail" if test.statuses.get(index) == "fail" else status


def _results(test: _Test, named: set[int]) -> Iterator[DiagResult]:
    """`named` are the GPUs that the table names anywhere. With -i, nothing else says which "All" means."""
    statuses = dict(test.statuses)
    if whole := statuses.pop(None, None):
        noted = {note.index for note in test.notes if note.index is not None and note.kind != "info"}
        statuses = dict.fromkeys(noted | named if test.is_of_all else noted, whole) | statuses
        if whole not in statuses.values():
            statuses[None] = whole
    for note in test.notes:
        if note.index not in statuses and (note.index is not None or "suppressed" in note.text.lower()):
            statuses[note.index] = whole or "pass"
    has_fault = any(status in ("fail", "warn") for status in statuses.values())
    for index, status in statuses.items():
        is_blamed = status in ("fail", "warn") or not has_fault
        notes = [note for note in test.notes if note.index == index or (note.index is None and is_blamed)]
        errors = tuple(DcgmError(note.words) for note in notes if note.kind != "info")
        yield DiagResult(
            test.category, test.name, index, status, errors, tuple(note.words for note in notes if note.kind == "info")
        )


def _incidents(frame: Frame) -> list[tuple[_Note, bool]]:
    """Each with whether it is a failure."""
    incidents: list[tuple[_Note, bool]] = []
    verdicts: dict[int | None, str] = {}
    group, index, overall = "gpu", None, ""
    for left, cell in frame.rows:
        right = (cell or "").strip()
        if entity := _ENTITY.fullmatch(left):
            index = int(entity[2]) if (entity[1] or group).casefold() == "gpu" else None
            verdicts[index] = right.lower()
        elif left.startswith("->") and right.lower() in _FAULTY:
            incidents.append((_Note(left.strip("-> ").removesuffix(" system"), index), right.lower() == "failure"))
        elif old := _OLD_INCIDENT.fullmatch(right):
            incidents.append((_Note(old[1], index, f"{old[3]} "), old[2].lower() == "failure"))
        elif left.lower().startswith(("overall", "group")):
            overall = right.lower().rpartition(" ")[2]
        elif left and not left.startswith("->"):
            group = left
        elif incidents and not left:
            incidents[-1][0].add(right)
    # Where the incidents are cut off, an entity's verdict still stands, or else the whole table's.
    for explained, _ in incidents:
        verdicts.pop(explained.index, None)
    if not incidents and not set(verdicts.values()) & set(_FAULTY):
        verdicts = {None: overall}
    return incidents + [(_Note("health", gpu), word == "failure") for gpu, word in verdicts.items() if word in _FAULTY]
