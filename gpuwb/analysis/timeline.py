"""Test Events over time, and the hours in which some may have expired unseen."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from gpuwb.model.results.events import WHOLE_GPU, TestEvent, event_rows
from gpuwb.model.results.rows import Row

TIMELINE_COLUMNS = ("time", "node", "reason", "trigger", "recipe", "source", "detail", "run", "simulated")
GAP_COLUMNS = ("since", "until", "hours")

# kube-apiserver's default --event-ttl: a collection sees this far back.
EVENT_LIFE = timedelta(hours=1)
# Collections are noted to the minute, and an hourly schedule wanders by a few.
_LEAST_GAP = timedelta(minutes=5)
_MOST_DETAIL = 2000


def timeline_rows(events: Iterable[TestEvent]) -> list[Row]:
    """One for each Event. Its detail is whatever in it was no success."""
    rows = []
    for event in events:
        parts = event_rows(event)
        first = next(parts)
        unsuccessful = () if event.reason == "TestPassed" else (first, *parts)
        detail = _describe(part for part in unsuccessful if part["result"] != "success")
        rows.append({name: first.get(name) for name in TIMELINE_COLUMNS} | {"detail": detail[:_MOST_DETAIL]})
    return rows


def gap_rows(collections: Sequence[datetime], since: datetime, until: datetime) -> list[Row]:
    gaps, covered = [], since
    for start, end in [*((time - EVENT_LIFE, time) for time in collections), (until, until)]:
        if start - covered >= _LEAST_GAP:
            gaps.append({"since": covered, "until": start, "hours": round((start - covered) / timedelta(hours=1), 1)})
        covered = max(covered, end)
    return gaps


def _describe(parts: Iterable[Row]) -> str:
    """As in "GPU 3 failure: memory, power; GPU 4 skipped"."""
    actions: dict[str, dict[str, None]] = {}
    for part in parts:
        unindexed = part["uuid"] or (part["kfd_id"] and f"KFD {part['kfd_id']}")
        gpu = unindexed if part["gpu"] is None else f"GPU {part['gpu']}"
        named = actions.setdefault(" ".join(filter(None, (gpu, part["result"], part["message"]))), {})
        if part["action"] not in (None, WHOLE_GPU):
            named[part["action"]] = None
    return "; ".join(f"{what}: {', '.join(named)}" if named else what for what, named in actions.items() if what)
