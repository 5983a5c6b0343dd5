"""The vote on digests across a campaign's nodes and each card's earlier runs, once every node has reported.

A runner sees only its own node, so a lone GPU has no witness there. The vote never lifts a failure.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from datetime import timedelta
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from gpuwb.history.database import HistoryError
from gpuwb.history.store import History
from gpuwb.model.judging import judge_again
from gpuwb.model.records import ActionResult, Evidence, Gpu, Origin, Record, Votes
from gpuwb.model.verdicts import Verdict
from gpuwb.model.votes import Poll, has_vote, short_key, verdict_of

_log = logging.getLogger(__name__)

# A card's latest successful runs, of any recipe, that may witness.
_MOST_EARLIER_RUNS = 30


class _Ballot(NamedTuple):
    run: str
    # Its row in the record, and its place among that row's results.
    place: tuple[int, int]
    voter: Hashable
    gpu: Gpu
    result: ActionResult
    evidence: Evidence


def revised_by_vote(records: Collection[Record], history: History) -> list[Record]:
    """Those records in which the vote changes a verdict. Each is dated just after the record that it replaces."""
    finished = sorted((record for record in records if record.origin is Origin.RUNNER), key=lambda one: one.started)
    ballots = [ballot for record in finished for ballot in _ballots(record)]
    poll = _poll(ballots)
    unsettled = [
        ballot
        for ballot in ballots
        if ballot.result.verdict is Verdict.ERROR or not poll.is_settled(ballot.gpu, ballot.evidence)
    ]
    earlier = _earlier_digests(unsettled, finished, history)
    counts = [poll.count(one.voter, one.gpu, one.evidence, past) for one, past in zip(unsettled, earlier, strict=True)]
    if convicted := {one.voter for one, votes in zip(unsettled, counts, strict=True) if _convicts(votes)}:
        # A card that has been shown to be wrong casts no doubt on another.
        poll = _poll([ballot for ballot in ballots if ballot.voter not in convicted])
    changes: dict[str, dict[tuple[int, int], Votes]] = defaultdict(dict)
    for ballot, past, first_count in zip(unsettled, earlier, counts, strict=True):
        is_recounted = convicted and ballot.voter not in convicted
        votes = poll.count(ballot.voter, ballot.gpu, ballot.evidence, past) if is_recounted else first_count
        now, before = verdict_of(votes), ballot.result.verdict
        is_cleared = now is Verdict.PASS and before is Verdict.ERROR and votes.agree > 0
        if is_cleared or (now is not Verdict.PASS and now.rank < before.rank):
            changes[ballot.run][ballot.place] = votes
    revised = (_revised(record, changes[record.run]) for record in finished if record.run in changes)
    return list(filter(None, revised))


def _convicts(votes: Votes) -> bool:
    return verdict_of(votes) is Verdict.FAIL


def _ballots(record: Record) -> Iterator[_Ballot]:
    for number, row in enumerate(record.gpus):
        voter = row.gpu.uuid or (record.node, number)
        for place, result in enumerate(row.actions):
            if result.evidence and has_vote(result.evidence):
                yield _Ballot(record.run, (number, place), voter, row.gpu, result, result.evidence)


def _poll(ballots: Sequence[_Ballot]) -> Poll:
    poll = Poll()
    for ballot in ballots:
        poll.add(ballot.voter, ballot.gpu, ballot.evidence)
    return poll


def _earlier_digests(ballots: Sequence[_Ballot], records: Sequence[Record], history: History) -> list[list[str]]:
    """For each ballot, the card's last digest of the same inputs, as often as it gave that in a row."""
    given: dict[tuple[Hashable, str], list[str]] = defaultdict(list)
    uuids = {ballot.gpu.uuid for ballot in ballots if ballot.gpu.uuid}
    try:
        readings = history.last_successes(uuids, records[0].started, _MOST_EARLIER_RUNS) if uuids else []
    except HistoryError as error:
        readings = []
        _log.warning("results are not compared with those of earlier runs: %s", error)
    for reading in readings:
        for key, digest in reading.digests.items():
            given[reading.gpu.uuid, key].append(digest)
    found = []
    for ballot in ballots:
        past = given[ballot.voter, short_key(ballot.gpu, ballot.evidence)]
        last = past[-1] if past else ""
        found.append(list(takewhile(last.__eq__, reversed(past[-_MOST_EARLIER_RUNS:]))))
        # Its earlier iterations are witnesses too.
        if ballot.result.verdict.is_success:
            past.append(ballot.evidence.digest)
    return found


def _revised(record: Record, votes: dict[tuple[int, int], Votes]) -> Record | None:
    def with_votes(result: ActionResult, counted: Votes | None) -> ActionResult:
        return (
            replace(result, evidence=replace(result.evidence, votes=counted)) if counted and result.evidence else result
        )

    rows = tuple(
        replace(row, actions=tuple(with_votes(one, votes.get((number, at))) for at, one in enumerate(row.actions)))
        for number, row in enumerate(record.gpus)
    )
    judged, voted_on = judge_again(replace(record, gpus=rows)).gpus, {number for number, _ in votes}
    # A GPU that the vote has not touched keeps the runner's own words.
    kept = tuple(
        new if number in voted_on and (new.verdict, new.cause) != (old.verdict, old.cause) else old
        for number, (old, new) in enumerate(zip(record.gpus, judged, strict=True))
    )
    if kept == record.gpus:
        return None
    return replace(record, gpus=kept, finished=record.finished + timedelta(microseconds=1))
