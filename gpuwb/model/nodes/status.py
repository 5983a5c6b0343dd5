"""What is remembered of a node between tests: its cards, their open failures, and the labels that gpuwb has set."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from gpuwb.model.gpus.selection import DeviceCount
from gpuwb.model.nodes.failures import OpenFinding, finding_of, outcome_of, passes_of, recipe_name
from gpuwb.model.results.journal import ZonedTime
from gpuwb.model.results.records import Gpu, GpuResult, Record
from gpuwb.model.results.verdicts import Verdict

_MOST_RECIPES = 6
# The values of the verdict label, worst first.
LABELS = ("fail", "incomplete", "warn", "pass")


class Card(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A GPU that has had a verdict."""

    index: int | None = None
    serial: str | None = None
    kfd_id: str | None = None
    # Whether its latest verdict was a failure.
    failed: bool = False
    # Its first test in the node's present boot, since when it cannot have been anywhere else.
    since: ZonedTime | None = None
    # Whether its latest test was for being unhealthy, and passed.
    passed_while_unhealthy: bool = False
    # The last two tests that have ended in an error since its latest verdict.
    errors: tuple[OpenFinding, ...] = ()


class RunningLabels(Struct, frozen=True):
    """The running labels that a test's Job has set, and that gpuwb may therefore remove."""

    job: str
    labels: tuple[str, ...]


class NodeTestStatus(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    cards: dict[str, Card] = {}
    # How many GPUs the node should have.
    count: DeviceCount = 0
    # Whether `cards` and `count` are of slices.
    divided: bool = False
    findings: tuple[OpenFinding, ...] = ()
    # The time of the last failure that a release has closed.
    released_at: ZonedTime | None = None
    tested: ZonedTime | None = None
    # By recipe, when it last gave every GPU a verdict.
    swept: dict[str, ZonedTime] = {}
    marks: RunningLabels | None = None
    # Of the last test.
    boot_id: str = ""
    # What a client knows and a runner cannot, such as an unhealthy GPU or a release with no retest, caps the label.
    at_best: Literal["incomplete", "warn", "pass"] = "pass"

    @property
    def label(self) -> str:
        if any(finding.verdict.is_failure for finding in self.findings):
            return "fail"
        if not self.cards or len(self.cards) < self.count:
            return "incomplete"
        return min("warn" if self.findings else "pass", self.at_best, key=LABELS.index)

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(
            Gpu(uuid=uuid, index=card.index, serial=card.serial, kfd_id=card.kfd_id)
            for uuid, card in self.cards.items()
        )

    def released(self, up_to: datetime) -> "NodeTestStatus":
        """With no open failure. A card that has not passed since is untested again, not healthy."""
        cards = {uuid: card for uuid, card in self.cards.items() if not card.failed}
        findings = tuple(item for item in self.findings if not item.verdict.is_failure)
        return replace(self, cards=cards, findings=findings, released_at=up_to)

    def after(
        self,
        record: Record,
        count: int | None,
        *,
        is_stated: bool = False,
        divided: bool = False,
        is_targeted: bool = False,
        boot_id: str = "",
    ) -> "NodeTestStatus":
        """With one more run taken in. Taking the same run in twice, or again after a release, changes nothing.

        The node's count falls only if it `is_stated` by the administrator, or its cards are `divided` into slices.
        """
        if self.released_at and record.finished <= self.released_at:
            return self
        judged = [result for result in record.gpus if result.verdict.is_failure or result.verdict.is_success]
        if record.is_of_fabric:
            # It says nothing of the cards.
            return replace(self, findings=_findings_after(self.findings, record, judged, 0, boot_id=boot_id))
        present = {result.gpu.uuid for result in judged}
        count = max(count or 0, len(record.gpus), 0 if is_stated or divided or self.divided else self.count)
        whole = None not in present and len(present) >= count
        cards = {
            uuid: card for uuid, card in self.cards.items() if uuid in present or not (whole or divided != self.divided)
        }
        if judged and boot_id != self.boot_id:
            cards = {uuid: replace(card, since=None) for uuid, card in cards.items()}
        # The runner's pass may have been taken in already, before the campaign's vote put it in doubt.
        for result in record.gpus:
            if _is_in_dispute(result) and not cards.get(result.gpu.uuid or "", Card()).failed:
                cards.pop(result.gpu.uuid or "", None)
        for result in (result for result in record.gpus if result.verdict is Verdict.ERROR and result.actions):
            if card := cards.get(uuid := result.gpu.uuid or ""):
                earlier = [error for error in card.errors if error.run != record.run]
                cards[uuid] = replace(card, errors=(*earlier[-1:], finding_of(record, result)))
        for gpu, verdict in ((result.gpu, result.verdict) for result in judged):
            if gpu.uuid:
                before = cards.get(gpu.uuid, Card())
                cards[gpu.uuid] = Card(
                    index=before.index if gpu.index is None else gpu.index,
                    serial=gpu.serial,
                    kfd_id=gpu.kfd_id,
                    failed=verdict.is_failure,
                    since=(before.since or record.finished.replace(microsecond=0)) if boot_id else None,
                    passed_while_unhealthy=is_targeted and verdict.is_success,
                )

        def has_left(finding: OpenFinding) -> bool:
            """Only a run that saw every card can tell that one was taken out. Slices get new UUIDs on the same card."""
            return (
                whole and not (divided or finding.on_slice) and finding.uuid is not None and finding.uuid not in present
            )

        staying = (item for item in self.findings if not has_left(item))
        findings = _findings_after(staying, record, judged, count, on_slice=divided, boot_id=boot_id)
        tested = max(self.tested or record.finished, record.finished) if judged else self.tested
        after = replace(self, cards=cards, count=count, divided=divided, findings=findings, tested=tested)
        if whole:
            name, ended = recipe_name(record), record.finished.replace(microsecond=0)
            swept = self.swept | {name: max(self.swept.get(name, ended), ended)}
            after = replace(after, swept=dict(sorted(swept.items(), key=lambda pair: pair[1])[-_MOST_RECIPES:]))
        return replace(after, boot_id=boot_id) if judged else after


def _findings_after(
    before: Iterable[OpenFinding], record: Record, judged: Iterable[GpuResult], count: int, **where: Any
) -> tuple[OpenFinding, ...]:
    passes = passes_of(record, count)
    findings = [item for item in before if outcome_of(item, passes, ()).is_open]
    for result in judged:
        if result.verdict is not Verdict.PASS:
            findings = with_finding(findings, replace(finding_of(record, result), **where))
    return tuple(findings)


def _is_in_dispute(result: GpuResult) -> bool:
    return result.verdict is Verdict.ERROR and any(one.evidence and one.evidence.votes for one in result.actions)


def with_finding(findings: list[OpenFinding], new: OpenFinding) -> list[OpenFinding]:
    """One finding of a kind for each GPU and recipe, the latest, which keeps the annotation small."""

    def kind(finding: OpenFinding) -> tuple[object, ...]:
        return finding.uuid or finding.index, finding.recipe, finding.verdict.is_failure, finding.lasting

    latest = max([new, *(old for old in findings if kind(old) == kind(new))], key=lambda finding: finding.time)
    return [*(old for old in findings if kind(old) != kind(new)), latest]
