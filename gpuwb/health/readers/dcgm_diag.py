"""The output of `dcgmi diag -j`, from DCGM 2 to 4, and of its engine nvvs."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from gpuwb.errors import GpuwbError
from gpuwb.files.fields import build, fold, ignore
from gpuwb.files.reading import objects_in, parse_documents
from gpuwb.health.rules.findings import HealthFinding, State, silence
from gpuwb.health.rules.observations import Observation, stated
from gpuwb.model.results.records import Gpu

SOURCE = "dcgmi diag"

_TITLE = re.compile(r"""(?:^|["'{])DCGM[ _]?(GPU[ _]?)?Diagnostic["']?\s*:""", re.IGNORECASE | re.MULTILINE)
# Prompts, logs and lines of dcgmi's own may lie around a document, and several of those begin with a bracket.
_OPENING = re.compile(r"(?:^[ \t]*+|(?<=\}))(?:\[\s*+)?\{", re.MULTILINE)
_FAILURE = re.compile(r'"status"\s*:\s*"fail', re.IGNORECASE)
_STATUSES = ("pass", "skip", "notrun", "warn", "warning", "fail")
# From dcgm_errors.h: the categories of software's and DCGM's own errors, and two of the severities.
_SET_UP_CATEGORIES = (3, 4, 6, 7, 8, 16)
_EUD, _PCIE = 7, 13
_ISOLATE, _CONFIG = 2, 5
# Of the deployment tests, only these look at the card.
_ABOUT_HARDWARE = re.compile(r"retire|remap|inforom", re.IGNORECASE)

_Index = Annotated[int, Meta(ge=0, lt=1 << 32)]


class _Result(Struct):
    status: str
    entity_group: str = "GPU"
    entity_id: _Index | None = None
    gpu_id: str = ""
    gpu_ids: str = ""
    # A text, an object, or a list of either.
    warnings: Any = None


class _Test(Struct):
    name: str = ""
    results: list[_Result | None] = []
    test_summary: _Result | None = None


class _Category(Struct):
    category: str = ""
    tests: list[_Test | None] = []


class _Diagnostic(Struct):
    test_categories: list[_Category | None] = []
    runtime_error: str = ""


class _Entity(Struct):
    entity_id: _Index
    serial_num: str = ""


class _Group(Struct):
    entity_group: str = ""
    entities: list[_Entity] = []


class _Report(Struct):
    dcgm_diagnostic: _Diagnostic | None = None
    dcgm_gpu_diagnostic: _Diagnostic | None = None
    entity_groups: list[_Group] = []
    gpu_device_serials: dict[str, str] = {}


class _Iterations(Struct):
    """What --iterations prints."""

    iterations: list[_Report | None] = []
    overall_result: str = ""
    warning: str = ""


class _Warning(Struct):
    warning: str = ""
    error_category: int | None = None
    error_severity: int | None = None


def is_diag_report(text: str) -> bool:
    return _TITLE.search(text) is not None


def read_diag_report(text: str, place: str) -> list[Observation]:
    documents = objects_in(list(_documents(text, place)), place)
    cards = [card for document in documents for card in _read_document(document, place)]
    if _FAILURE.search(text) and not any(card.state.is_fault for card in cards):
        raise GpuwbError("a test has failed, but the report is damaged or of a shape that gpuwb does not know")
    return cards


def _documents(text: str, place: str) -> Iterator[object]:
    decoder, end = json.JSONDecoder(), 0
    while opening := _OPENING.search(text, end):
        start = opening.end() - len(opening[0].lstrip())
        try:
            end = decoder.raw_decode(text, start)[1]
        except (ValueError, RecursionError):
            # The lenient parser reads it, or names the line and the cause.
            yield from parse_documents("\n" * text.count("\n", 0, start) + text[start:], place)
            return
        yield from parse_documents(text[start:end], place)
    if not end:
        yield from parse_documents(text, place)


def _read_document(document: object, place: str) -> list[Observation]:
    repeated = build(_Iterations, document, place, warn=ignore)
    reports = list(filter(None, repeated.iterations)) or [build(_Report, document, place, warn=ignore)]
    cards = [card for report in reports for card in _read(report, place)]
    diagnostics = (report.dcgm_diagnostic or report.dcgm_gpu_diagnostic for report in reports)
    problem = next((found.runtime_error for found in diagnostics if found and found.runtime_error), "")
    if not cards:
        raise GpuwbError(f"DCGM's diagnostic did not run: {problem[:300] or 'it holds no result'}")
    if problem or fold(repeated.overall_result) == "fail":
        why = f"it did not finish: {(problem or repeated.warning)[:300] or 'it gives no reason'}"
        for card in cards:
            card.doubt(silence(SOURCE, why, "Run the diagnostic again."))
    return cards


def _read(report: _Report, place: str) -> list[Observation]:
    diagnostic = report.dcgm_diagnostic or report.dcgm_gpu_diagnostic or _Diagnostic()
    groups = (group for group in report.entity_groups if fold(group.entity_group) == "gpu")
    listed = {entity.entity_id: entity.serial_num for group in groups for entity in group.entities}
    cards: dict[int | None, Observation] = {}

    def card(index: int | None) -> Observation:
        serial = None if index is None else listed.get(index) or report.gpu_device_serials.get(str(index))
        return cards.setdefault(index, Observation(Gpu(index=index, vendor="nvidia", serial=stated(serial))))

    for category, test, result in _results(diagnostic):
        if fold(result.status) not in _STATUSES:
            raise GpuwbError(f"the {test} test has the status {result.status[:40]!r}, which gpuwb does not know")
        findings = list(_findings(category, test, result, place)) if _is_fault(result) else []
        for index in _indexes(result):
            card(index).is_conclusive |= fold(result.status) == "pass" and fold(category) != "deployment"
            card(index).findings += findings
    # A GPU on which no test ran gets a row too.
    for index in listed if cards else ():
        card(index)
    # A test of the deployment that passed is about no card.
    if None in cards and len(cards) > 1 and not cards[None].findings:
        del cards[None]
    for found in cards.values():
        found.findings += [] if found.is_conclusive else [silence(SOURCE, "no test of its hardware passed")]
    return list(cards.values())


def _results(diagnostic: _Diagnostic) -> Iterator[tuple[str, str, _Result]]:
    for category in filter(None, diagnostic.test_categories):
        for test in filter(None, category.tests):
            results = list(filter(None, test.results))
            # A test can fail as a whole and charge no GPU.
            if test.test_summary and _is_fault(test.test_summary) and not any(map(_is_fault, results)):
                results.append(test.test_summary)
            yield from ((category.category, test.name, result) for result in results)


def _is_fault(result: _Result) -> bool:
    return fold(result.status) in ("fail", "warn", "warning")


def _indexes(result: _Result) -> list[int | None]:
    if result.entity_id is not None:
        return [result.entity_id if fold(result.entity_group) == "gpu" else None]
    return [int(index) for index in re.findall(r"\d{1,4}", result.gpu_id or result.gpu_ids)] or [None]


def _findings(category: str, test: str, result: _Result, place: str) -> Iterator[HealthFinding]:
    given = result.warnings if isinstance(result.warnings, list) else [result.warnings]
    for item in list(filter(None, given)) or [""]:
        warning = build(_Warning, item if isinstance(item, dict) else {"warning": item}, place, warn=ignore)
        is_set_up = _is_set_up(warning, category, test)
        failed = fold(result.status) == "fail"
        yield HealthFinding(
            source=SOURCE,
            state=State.UNHEALTHY if failed and not is_set_up else State.WARNING,
            text=f"the {test} test {'failed' if failed else 'warned'}: {warning.warning[:300] or 'it gives no reason'}",
            next_step="DCGM reports a software or configuration problem. Fix it and rerun `dcgmi diag`."
            if is_set_up
            else "Keep work off this GPU, and run the `acceptance` recipe on it.",
            key=f"diag-{test}",
        )


def _is_set_up(warning: _Warning, category: str, test: str) -> bool:
    kind, severity = warning.error_category, warning.error_severity
    if not kind:
        return fold(category) == "deployment" and not _ABOUT_HARDWARE.search(f"{test} {warning.warning}")
    # dcgm_errors.c files a failure of the vendor's hardware test under software, and a narrow link under settings.
    if (kind, severity) in ((_EUD, _ISOLATE), (_PCIE, _CONFIG)):
        return False
    return kind in _SET_UP_CATEGORIES or severity == _CONFIG
