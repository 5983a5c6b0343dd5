"""The watcher's rule: one test for each incident of a GPU, and a cool-down between two."""

import bisect
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuwb.model.gpus.identity import matches, same_gpu
from gpuwb.model.results.records import Gpu, GpuResult, Origin, Record
from gpuwb.model.results.verdicts import Verdict

# The most pieces of evidence that one symptom names, which keeps the node's annotation small.
MOST_EVIDENCE = 24
# After a test that hit an error, or was cut short too often, so that a fault in the set-up is not hit at every poll.
_FIRST_PAUSE, _LONGEST_PAUSE = timedelta(minutes=5), timedelta(hours=1)
_PROMPT_RETRIES = 3
# Nodes that turn unhealthy within this of each other do so "at once".
_BURST = timedelta(minutes=10)

_Time = Annotated[datetime, Meta(tz=True)]


class Symptom(Struct, frozen=True, kw_only=True):
    """Why a GPU should be tested."""

    gpu: Gpu
    why: str
    # Names of what makes an incident a new one when it first shows: an XID's code, a pod's failed check.
    evidence: tuple[str, ...] = ()
    # A failed pre-start check goes away with its pod, which is just when the GPU can be tested.
    outlasts: bool = False
    off_the_bus: bool = False


class Incident(Struct, frozen=True, kw_only=True, omit_defaults=True):
    symptom: Symptom
    since: _Time
    # The campaign that is testing the GPU, or has tested this incident.
    campaign: str | None = None
    # That campaign began before this incident did, so it does not count as its test.
    began_in_test: bool = False
    tested: bool = False
    # How many of this card's tests in a row were cut short, and the end of the pause after the last of them.
    attempts: Annotated[int, Meta(ge=0)] = 0
    not_before: _Time | None = None
    # The end of this card's last test, from which the cool-down counts.
    last_test: _Time | None = None
    # The GPU is healthy again. The incident is kept only for its test or its cool-down.
    closed: bool = False

    def __post_init__(self) -> None:
        # Anyone who may annotate a node can write one, and times at the calendar's ends overflow in sums.
        if not all(1970 <= time.year < 9000 for time in (self.since, self.not_before, self.last_test) if time):
            raise ValueError("a time is out of range")

    @property
    def is_untested(self) -> bool:
        return not (self.tested or self.closed)

    @property
    def is_testing(self) -> bool:
        return self.campaign is not None and not self.tested

    def earliest(self, cooldown: timedelta) -> datetime:
        cooled = self.last_test and self.last_test + cooldown
        return max(filter(None, (self.since, self.not_before, cooled)))

    def is_due(self, now: datetime, cooldown: timedelta) -> bool:
        # Not `since` itself, which another watcher's clock may have put a moment ahead.
        return self.is_untested and not self.is_testing and self.earliest(cooldown) <= max(now, self.since)


# By the GPU's slot in its node.
Incidents = dict[str, Incident]


def decode_incidents(text: str | bytes) -> tuple[Incidents, str | None]:
    """All that can be read, and what is wrong with the rest. A forgotten incident costs one more test at most."""
    incidents, damage = {}, None
    try:
        for slot, raw in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items():
            try:
                incidents[slot] = msgspec.json.decode(raw, type=Incident)
            except msgspec.ValidationError as error:
                damage = f"GPU {slot[:64]}: {error}"
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        damage = str(error)
    return incidents, damage


def advance(
    incidents: Incidents, unhealthy: Mapping[str, Symptom], well: Iterable[str], now: datetime, cooldown: timedelta
) -> Incidents:
    """After one poll. A GPU that is neither unhealthy nor healthy is unknown, which changes nothing."""
    after = _still_needed(incidents, now, cooldown)
    for slot, symptom in unhealthy.items():
        after[slot] = _showing(after[slot], symptom, now) if slot in after else Incident(symptom=symptom, since=now)
    for slot in set(well) & after.keys() - unhealthy.keys():
        if after[slot].tested or not after[slot].symptom.outlasts:
            after[slot] = replace(after[slot], closed=True)
    return _still_needed(after, now, cooldown)


def claim(incidents: Incidents, slots: Iterable[str], campaign: str) -> Incidents:
    return incidents | {slot: replace(incidents[slot], campaign=campaign) for slot in slots}


def settle(incidents: Incidents, campaign: str, records: Iterable[Record], now: datetime) -> Incidents:
    """After a campaign has ended. An incident is tested if the campaign reached its GPU, and was not cut short."""
    rows = [(record.origin, row) for record in records for row in record.gpus]

    def settled(incident: Incident) -> Incident:
        # Where the whole node was tested for want of a name, every row counts.
        own = [(origin, row) for origin, row in rows if matches(row.gpu, incident.symptom.gpu)] or rows
        freed = replace(incident, campaign=None, began_in_test=False)
        if _is_a_test(own):
            cooling = replace(freed, last_test=now, attempts=0, not_before=None)
            return cooling if incident.began_in_test else replace(cooling, campaign=campaign, tested=True)
        doublings = incident.attempts - (0 if any(row.verdict is Verdict.ERROR for _, row in own) else _PROMPT_RETRIES)
        pause = min(_FIRST_PAUSE * 2 ** min(doublings, 8), _LONGEST_PAUSE) if doublings >= 0 else timedelta()
        return replace(freed, attempts=incident.attempts + 1, not_before=now + pause)

    return {
        slot: settled(item) if item.is_testing and item.campaign == campaign else item
        for slot, item in incidents.items()
    }


def suspect_nodes(fleet: Mapping[str, Incidents], most: int) -> set[str]:
    """The nodes of which more than `most` turned unhealthy at once. That points at the source, not at the GPUs."""
    onsets = {
        node: max(item.since for item in incidents.values() if item.is_untested)
        for node, incidents in fleet.items()
        if any(item.is_untested for item in incidents.values())
    }
    times = sorted(onsets.values())
    return {
        node
        for node, onset in onsets.items()
        if bisect.bisect_right(times, onset + _BURST) - bisect.bisect_left(times, onset - _BURST) > most
    }


def _showing(old: Incident, symptom: Symptom, now: datetime) -> Incident:
    """The incident of a slot that has had one, and whose GPU shows this symptom."""
    new = Incident(symptom=symptom, since=now)
    if old.is_testing:
        new = replace(new, campaign=old.campaign, began_in_test=True)
    if same_gpu(symptom.gpu, old.symptom.gpu) is False:
        return new
    # The pause is carried over too, or a GPU that flaps faster than its test runs would start one at every flap.
    new = replace(new, last_test=old.last_test, attempts=old.attempts, not_before=old.not_before)
    if old.closed:
        return new
    if set(symptom.evidence) <= set(old.symptom.evidence):
        return old
    # Evidence that comes back has been seen, for as long as the GPU has not been healthy in between.
    earlier = [name for name in old.symptom.evidence if name not in symptom.evidence][-MOST_EVIDENCE:]
    outlasts = symptom.outlasts or (old.symptom.outlasts and not old.tested)
    symptom = replace(symptom, evidence=(*earlier, *symptom.evidence), outlasts=outlasts)
    return replace(new if old.tested or old.is_testing else old, symptom=symptom)


def _still_needed(incidents: Incidents, now: datetime, cooldown: timedelta) -> Incidents:
    def is_cooling(item: Incident) -> bool:
        return any(now < time + cooldown for time in (item.last_test, item.not_before) if time)

    return {slot: item for slot, item in incidents.items() if not item.closed or item.is_testing or is_cooling(item)}


def _is_a_test(rows: list[tuple[Origin, GpuResult]]) -> bool:
    verdicts = {row.verdict for _, row in rows}
    reached = any(row.verdict.is_success or (origin is Origin.RUNNER and row.actions) for origin, row in rows)
    return any(verdict.is_failure for verdict in verdicts) or (reached and Verdict.INTERRUPTED not in verdicts)
