"""Votes on digests. A result that repeats itself can still be wrong, so same-model GPUs must agree on it, bit for bit.

Two that disagree cannot say which is wrong: blame takes three. Only results of one model, driver and library are
compared, so an upgrade blames nobody.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuwb.model import names
from gpuwb.model.judging.measurements import RESET_OR_REBOOT, Diagnosis
from gpuwb.model.results.records import Cause, Evidence, Gpu, GpuResult, Record, Votes
from gpuwb.model.results.verdicts import Verdict

_MORE_WITNESSES = "Test it in one run with at least two more GPUs of its model, on this node or on others."


class Ballot(NamedTuple):
    voter: Hashable
    gpu: Gpu
    evidence: Evidence
    # The card's own earlier digests of the fixed inputs: those that passed, and those that it was failed for.
    earlier: Sequence[str] = ()
    outvoted: Collection[str] = ()


class Poll:
    """Each GPU has one vote for each digest that it gave, however often."""

    def __init__(self, ballots: Iterable[Ballot]) -> None:
        self._voters: dict[Hashable, dict[str, set[Hashable]]] = defaultdict(lambda: defaultdict(set))
        for ballot in ballots:
            for inputs, digest in _digests(ballot):
                self._voters[inputs][digest].add(ballot.voter)

    def is_settled(self, ballot: Ballot) -> bool:
        """Whether another GPU shares its digest, and none gave a different one. Far quicker than counting."""
        groups = [self._voters[inputs] for inputs, _ in _digests(ballot)]
        return all(len(voters) == 1 for voters in groups) and len(groups[0][ballot.evidence.digest]) > 1

    def count(self, ballots: Sequence[Ballot]) -> list[Votes]:
        """For each ballot, the votes on its least supported digest. A GPU that fails casts no doubt on another."""
        counted = [(ballot, self._count(ballot, set())) for ballot in ballots]
        failed = {ballot.voter for ballot, votes in counted if verdict_of(votes) is Verdict.FAIL}
        return [
            self._count(ballot, failed) if failed and ballot.voter not in failed else votes for ballot, votes in counted
        ]

    def _count(self, ballot: Ballot, left_out: set[Hashable]) -> Votes:
        counts, silent = [], left_out | {ballot.voter}
        for place, (inputs, digest) in enumerate(_digests(ballot)):
            others = {given: len(group) - len(group & silent) for given, group in self._voters[inputs].items()}
            votes = _votes(others, digest, Counter(() if place else ballot.earlier))
            counts.append(replace(votes, seeded=place > 0, outvoted=digest in ballot.outvoted and not votes.agree))
        return min(counts, key=lambda votes: verdict_of(votes).rank, default=Votes())


def past_digests(row: GpuResult) -> dict[str, str]:
    """What a successful run leaves to witness for or against the card's later ones. Short, since each run stores it."""
    given = (result.evidence for result in row.actions if result.evidence and has_vote(result.evidence))
    return {short_key(row.gpu, evidence): evidence.digest for evidence in given} if row.verdict.is_success else {}


def outvoted_digests(row: GpuResult, record: Record) -> dict[str, str]:
    """The digests of the fixed inputs that a card was failed for, so that it cannot pass with them when alone."""
    failed = [result.evidence for result in row.actions if result.cause is Cause.WRONG_ANSWER and result.evidence]
    others = (result.evidence for other in record.gpus if other is not row for result in other.actions)
    shared = {evidence.digest for evidence in others if evidence} if failed else set()
    return {
        short_key(row.gpu, evidence): evidence.digest
        for evidence in filter(has_vote, failed)
        if evidence.digest not in shared and not (evidence.votes and evidence.votes.seeded)
    }


def short_key(gpu: Gpu, evidence: Evidence) -> str:
    return names.digest(_comparable_key(gpu, evidence), 8)


def has_vote(evidence: Evidence) -> bool:
    return bool(evidence.digest and not evidence.wrong and not evidence.stop_reason)


def verdict_of(votes: Votes) -> Verdict:
    """Two cards are not broken in just the same way, so a digest that is shared convicts nobody."""
    if votes.outvoted:
        return Verdict.FAIL
    witnesses = votes.against + votes.earlier
    if not witnesses or votes.agree >= witnesses:
        return Verdict.PASS
    return Verdict.FAIL if witnesses >= 2 and not votes.agree else Verdict.ERROR


def finding_of(votes: Votes, results: str) -> Diagnosis | None:
    """`results` names what the digests are of."""
    verdict = verdict_of(votes)
    if verdict is Verdict.PASS:
        return None
    if votes.outvoted:
        sentence = f"its {results} are again those that an earlier run found to be wrong"
        return Diagnosis(verdict, sentence, "Keep work off this GPU, and have it replaced.", Cause.WRONG_ANSWER)
    gpus, runs = _some(votes.against, "same-model GPU"), _some(votes.earlier, "earlier run")
    witnesses = " and ".join(filter(None, (gpus, runs and f"{runs} of this GPU")))
    if verdict is Verdict.FAIL:
        return Diagnosis(
            verdict, f"its {results} differ from those on which {witnesses} agree", RESET_OR_REBOOT, Cause.WRONG_ANSWER
        )
    if votes.agree:
        sentence = (
            f"its {results} agree with those of {_some(votes.agree, 'same-model GPU')}, and differ from those of {gpus}"
        )
        return Diagnosis(verdict, sentence, "Look for what the two groups do not share: image, firmware or settings.")
    sentence = f"its {results} differ from those of {witnesses}, and no majority says which is wrong"
    return Diagnosis(verdict, sentence, _MORE_WITNESSES)


def _comparable_key(gpu: Gpu, evidence: Evidence) -> str:
    return f"{gpu.model} {gpu.driver} {evidence.digest_key}"


def _digests(ballot: Ballot) -> Iterator[tuple[Hashable, str]]:
    """Each with what names its inputs. That of the fixed inputs comes first."""
    if has_vote(evidence := ballot.evidence):
        key = _comparable_key(ballot.gpu, evidence)
        yield key, evidence.digest
        yield from (((key, evidence.seed, group), digest) for group, digest in enumerate(evidence.digests))


def _votes(others: dict[str, int], digest: str, earlier: Counter[str]) -> Votes:
    agree = others.get(digest, 0)
    # Another card's word outweighs this one's own past, which may be where it was wrong.
    rivals = [(others.get(given, 0), 0 if agree else earlier[given]) for given in {*others, *earlier} - {digest}]
    against, before = max(rivals, key=lambda rival: (sum(rival), rival), default=(0, 0))
    return Votes(agree=agree, against=against, earlier=before)


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count > 1)}" if count else ""
