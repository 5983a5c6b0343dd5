"""One cluster's history, or this machine's. Several threads and processes may write it at once."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gpuwb.cluster.client import keys
from gpuwb.cluster.results.pruned import PrunedCampaign
from gpuwb.files.places import home
from gpuwb.history import unsaved
from gpuwb.history.database import COLUMNS, FAILED, HISTORY_FORMAT, JUDGED, UNDECODABLE, Database, HistoryError
from gpuwb.history.filing import StoredResult, as_json, insert_record, is_intact, rank, stamp, stored_record
from gpuwb.history.readings import Reading
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.events import TestEvent
from gpuwb.model.results.journal import Entry
from gpuwb.model.results.records import Gpu, Origin, Record
from gpuwb.model.results.rows import RESULT_COLUMNS, Row
from gpuwb.model.results.verdicts import Verdict

_log = logging.getLogger(__name__)

T = TypeVar("T")

LOCAL = "local"

_RECORDS_AT_ONCE = 100
_IN_LIST = "IN (SELECT value FROM json_each(?))"
_READING = "(SELECT reading FROM readings WHERE readings.id = results.id)"


class LatestVerdict(msgspec.Struct, frozen=True):
    gpu: Gpu
    node: str
    time: datetime
    verdict: Verdict
    device: Backend

    @property
    def simulated(self) -> bool:
        return self.device is Backend.SIM


class Day(msgspec.Struct, frozen=True, array_like=True):
    """The results of one verdict on one day, in UTC."""

    date: str
    verdict: Verdict
    results: int
    gpu_seconds: float


def history_folder() -> Path:
    return home() / "history"


class History:
    def __init__(self, name: str, folder: Path | None = None) -> None:
        self.path = (folder or history_folder()) / f"{name}.sqlite"
        self._file = Database(self.path)

    def check(self) -> None:
        """Raise now, before anything is tested, if results could not be stored."""
        with self._file.open(write=True) as db:
            # Only a real write shows that the file is read-only.
            db.execute(f"PRAGMA user_version = {HISTORY_FORMAT}")
        self.take_in_unsaved()

    def verify(self) -> None:
        self._file.verify()

    def keep(self, record: Record) -> None:
        """Like `add`, for a record that has no other copy: if it cannot be added now, it waits in a file."""
        try:
            with self._file.open(write=True) as db:
                insert_record(db, record)
        except HistoryError as error:
            if (path := unsaved.set_aside(self.path, record)) is None:
                raise
            _log.warning("%s The record waits in %s, and the next run or listing imports it.", error, path)

    def take_in_unsaved(self) -> None:
        for path, record in unsaved.waiting(self.path):
            try:
                with self._file.open(write=True) as db:
                    insert_record(db, record)
            except HistoryError as error:
                raise HistoryError(f"{error} A record that it lacks waits in {path}.") from error
            with contextlib.suppress(OSError):
                path.unlink()

    def add(self, records: Iterable[Record], synced: Iterable[str] = ()) -> None:
        """A run that is there already is replaced only by a more trusted record of it, or if its own is damaged."""
        with self._file.open(write=True) as db:
            for record in records:
                insert_record(db, record)
            db.executemany("INSERT OR IGNORE INTO synced VALUES (?)", ((uid,) for uid in synced))

    def add_events(self, events: Iterable[TestEvent], collected: Iterable[datetime] | None = None) -> None:
        """`collected` is when the cluster was asked for them: by default, now."""
        minutes = (f"{time.astimezone(UTC):%Y-%m-%dT%H:%MZ}" for time in collected or [datetime.now(UTC)])
        rows = (
            (event.uid, event.time and stamp(event.time), event.labels.get(keys.CAMPAIGN), msgspec.json.encode(event))
            for event in events
        )
        with self._file.open(write=True) as db:
            db.executemany("INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?)", rows)
            db.executemany("INSERT OR IGNORE INTO collections VALUES (?)", ((minute,) for minute in minutes))

    def collections(self, since: datetime) -> list[datetime]:
        """The minutes in which Events were collected."""
        rows = self._file.select("SELECT time FROM collections WHERE time >= ? ORDER BY time", stamp(since))
        with self._file.reading_columns():
            return [datetime.fromisoformat(time) for (time,) in rows]

    def add_entries(self, entries: Iterable[Entry], synced: Iterable[str] = ()) -> None:
        rows = ((item.id, stamp(item.time), item.node, item.uuid, msgspec.json.encode(item)) for item in entries)
        with self._file.open(write=True) as db:
            repair = "ON CONFLICT (id) DO UPDATE SET entry = excluded.entry WHERE NOT json_valid(CAST(entry AS TEXT))"
            db.executemany(f"INSERT INTO journal VALUES (?, ?, ?, ?, ?) {repair}", rows)
            db.executemany("INSERT OR IGNORE INTO synced VALUES (?)", ((uid,) for uid in synced))

    def entries(self) -> list[Entry]:
        rows = self._file.select("SELECT id, entry FROM journal ORDER BY time, rowid")
        return self._decoded(rows, msgspec.json.Decoder(Entry).decode)

    def add_plan(self, campaign: str, packed: bytes) -> None:
        """One that is there already stays, unless it is damaged."""
        with self._file.open(write=True) as db:
            held = db.execute("SELECT plan FROM plans WHERE campaign = ?", (campaign,)).fetchone()
            if not (held and is_intact(held[0])):
                db.execute("INSERT OR REPLACE INTO plans VALUES (?, ?)", (campaign, packed))

    def plan(self, campaign: str) -> bytes | None:
        rows = self._file.select("SELECT plan FROM plans WHERE campaign = ?", campaign)
        return next((packed for (packed,) in rows), None)

    def campaign_ends(self, campaigns: Iterable[str]) -> dict[str, PrunedCampaign]:
        """Of those that have any run here: how many, and when the last ended."""
        query = f"SELECT campaign, count(*), max(time) FROM runs WHERE campaign {_IN_LIST} GROUP BY campaign"
        return self._by_campaign(self._file.select(query, as_json(list(campaigns))))

    def note_pruned(self, pruned: Mapping[str, PrunedCampaign]) -> None:
        if rows := [(name, item.runs, stamp(item.time)) for name, item in self._lacking(pruned).items()]:
            with self._file.open(write=True) as db:
                # Made on first need: earlier versions ignore a table, but would refuse a new format.
                db.execute("CREATE TABLE IF NOT EXISTS gaps (campaign TEXT PRIMARY KEY, runs INTEGER, time TEXT)")
                db.executemany("INSERT OR REPLACE INTO gaps VALUES (?, ?, ?)", rows)

    def gaps(self) -> dict[str, PrunedCampaign]:
        """The campaigns that had records which were pruned from the cluster before this history synced them."""
        if not self._file.select("SELECT 1 FROM sqlite_master WHERE name = 'gaps'"):
            return {}
        return self._lacking(self._by_campaign(self._file.select("SELECT campaign, runs, time FROM gaps")))

    def _lacking(self, pruned: Mapping[str, PrunedCampaign]) -> dict[str, PrunedCampaign]:
        held = self.campaign_ends(pruned) if pruned else {}
        return {name: item for name, item in pruned.items() if name not in held or held[name].runs < item.runs}

    def _by_campaign(self, rows: Iterable[tuple[str, int, str]]) -> dict[str, PrunedCampaign]:
        with self._file.reading_columns():
            return msgspec.convert({name: rest for name, *rest in rows}, dict[str, PrunedCampaign])

    def last_runs(self, device: Backend, since: datetime) -> list[Row]:
        """For each slot, the latest result that is not `skipped`, whether or not it says anything of the GPU."""
        query = """SELECT node, gpu, uuid, verdict, max(time) FROM results
                   WHERE device = ? AND time >= ? AND verdict != 'skipped' GROUP BY node, gpu, uuid ORDER BY 5"""
        rows = self._file.select(query, device, stamp(since))
        return [dict(zip(("node", "gpu", "uuid", "verdict"), row, strict=False)) for row in rows]

    def synced(self) -> set[str]:
        return {uid for (uid,) in self._file.select("SELECT uid FROM synced")}

    def results(
        self,
        *,
        nodes: Sequence[str] = (),
        uuid: str | None = None,
        campaign: str | None = None,
        since: datetime | None = None,
    ) -> list[Row]:
        """Oldest first."""
        where, values = _where(nodes=nodes, uuid=uuid, campaign=campaign, since=since)
        query = f"SELECT {COLUMNS} FROM results WHERE {where} ORDER BY time, id"
        rows = [dict(zip(RESULT_COLUMNS, found, strict=True)) for found in self._file.select(query, *values)]
        with self._file.reading_columns():
            checked = msgspec.convert(rows, list[StoredResult])
        return [
            row | {"time": result.time, "simulated": bool(row["simulated"])}
            for row, result in zip(rows, checked, strict=True)
        ]

    def has_failed_before(self, uuid: str, time: datetime) -> bool:
        try:
            return any(row["time"] < time and Verdict(row["verdict"]).is_failure for row in self.results(uuid=uuid))
        except HistoryError:
            # This only sharpens a next step, and a run's result must come even when the disk is full.
            return False

    def readings(self, **filters: Any) -> list[Reading]:
        """Oldest first. The filters are those of `results`, and `uuids` and `device`."""
        where, values = _where(**filters)
        return self._readings(f"SELECT id, {_READING} FROM results WHERE {where} ORDER BY time, id", *values)

    def failures(self, device: Backend) -> list[Reading]:
        """Oldest first."""
        query = f"SELECT id, {_READING} FROM results WHERE device = ? AND {FAILED} ORDER BY time, id"
        return self._readings(query, device)

    def end_readings(self, *, first: bool = False, **filters: Any) -> list[Reading]:
        """For each card and recipe, the latest reading that has a verdict on the card; or the first."""
        where, values = _where(**filters)
        # SQLite takes the other columns from the row that has the extreme.
        ends = f"""SELECT id, {"min" if first else "max"}(time) AS time FROM results
                   WHERE {where} AND {JUDGED} AND uuid IS NOT NULL GROUP BY +uuid, recipe_name"""
        return self._readings(f"SELECT id, {_READING} FROM ({ends}) AS results ORDER BY time, id", *values)

    def last_readings(self, uuids: Iterable[str], before: datetime, most: int) -> list[Reading]:
        """Each of these cards' last runs that gave it a verdict, oldest first."""
        ranked = f"""SELECT id, time, row_number() OVER (PARTITION BY uuid ORDER BY time DESC) AS age FROM results
                     WHERE uuid COLLATE NOCASE {_IN_LIST} AND time < ? AND {JUDGED}"""
        query = f"SELECT id, {_READING} FROM ({ranked}) AS results WHERE age <= ? ORDER BY time, id"
        return self._readings(query, as_json(list(uuids)), stamp(before), most)

    def days(self, device: Backend, since: datetime) -> list[Day]:
        query = """SELECT substr(time, 1, 10), verdict, count(*), total(gpu_seconds) FROM results
                   WHERE device = ? AND time >= ? GROUP BY 1, 2 ORDER BY 1"""
        with self._file.reading_columns():
            return msgspec.convert(self._file.select(query, device, stamp(since)), list[Day])

    def devices(self) -> list[Backend]:
        """The back ends that have results, the last used first."""
        query = "SELECT max(time) FROM results WHERE device = ?"
        times = {device: time for device in Backend for (time,) in self._file.select(query, device) if time}
        return sorted(times, key=times.__getitem__, reverse=True)

    def campaigns(self) -> list[str]:
        return [name for (name,) in self._file.select("SELECT DISTINCT campaign FROM runs WHERE campaign IS NOT NULL")]

    def records(self, runs: Sequence[str]) -> list[Record]:
        """The best of each run that has one, even if it still waits in a file."""
        wanted = set(runs)
        found = [record for _, record in unsaved.waiting(self.path) if record.run in wanted]
        # Nothing outranks the runner's own, and a history that could not be written may not be readable either.
        wanted -= {record.run for record in found if record.origin is Origin.RUNNER}
        query = f"SELECT run, record FROM runs WHERE run {_IN_LIST}"
        rows = self._file.select(query, as_json(wanted)) if wanted else []
        best: dict[str, Record] = {}
        for record in (*self._decoded(rows, stored_record), *found):
            if record.run not in best or rank(record) > rank(best[record.run]):
                best[record.run] = record
        return list(best.values())

    def each_record(self, runs: Sequence[str]) -> Iterator[Record]:
        """In their order, a few at a time, since all of a fleet's would fill the memory."""
        for start in range(0, len(runs), _RECORDS_AT_ONCE):
            some = runs[start : start + _RECORDS_AT_ONCE]
            yield from sorted(self.records(some), key=lambda record: some.index(record.run))

    def events(self, campaign: str | None = None, *, since: datetime | None = None) -> list[TestEvent]:
        filters = {"campaign = ?": campaign, "time >= ?": since and stamp(since)}
        where, values = _conjunction(filters)
        rows = self._file.select(f"SELECT uid, event FROM events WHERE {where} ORDER BY time, rowid", *values)
        return self._decoded(rows, msgspec.json.Decoder(TestEvent).decode)

    def latest_verdicts(self) -> list[LatestVerdict]:
        """For each card that has had one, oldest first."""
        gpu = "json(CASE WHEN json_valid(identity) THEN identity ELSE json_object('uuid', uuid) END)"
        fields = f"'gpu', {gpu}, 'node', node, 'time', time, 'verdict', verdict, 'device', device"
        rows = self._file.select(f"SELECT uuid, json_object({fields}) FROM cards ORDER BY time")
        return self._decoded(rows, msgspec.json.Decoder(LatestVerdict).decode)

    def _readings(self, query: str, *values: object) -> list[Reading]:
        decoder, readings = msgspec.json.Decoder(Reading), []
        for number, stored in self._file.select(query, *values):
            try:
                readings.append(decoder.decode(stored))
            except UNDECODABLE as error:
                readings.append(self._bare_reading(number))
                self._file.warn_of_damage(readings[-1].run, "only its verdict is used", error)
        return readings

    def _bare_reading(self, number: int) -> Reading:
        """From the result's row. To ignore a damaged reading would be to forget a failure."""
        query = """SELECT json_object(
            'run', run, 'time', time, 'node', node, 'gpu', json_object('uuid', uuid, 'index', gpu, 'model', model),
            'device', device, 'recipe', recipe_name, 'workload', '', 'verdict', verdict, 'reason', reason,
            'next_step', next_step, 'lasting', json(CASE verdict WHEN 'fail' THEN 'true' ELSE 'false' END)
        ) FROM results WHERE id = ?"""
        with self._file.reading_columns():
            ((text,),) = self._file.select(query, number)
            return msgspec.json.decode(text, type=Reading)

    def _decoded(self, rows: Iterable[tuple[str, bytes]], decode: Callable[[bytes], T]) -> list[T]:
        """One damaged item is reported and ignored."""
        items = []
        for name, stored in rows:
            try:
                items.append(decode(stored))
            except UNDECODABLE as error:
                self._file.warn_of_damage(name, "is ignored", error)
        return items


def _where(
    *,
    nodes: Sequence[str] = (),
    uuid: str | None = None,
    uuids: Sequence[str] | None = None,
    campaign: str | None = None,
    since: datetime | None = None,
    device: Backend | None = None,
) -> tuple[str, list[object]]:
    # The plus keeps SQLite from choosing the device's index over a narrower one.
    is_narrow = nodes or uuid or uuids is not None or campaign
    return _conjunction(
        {
            f"node {_IN_LIST}": nodes and as_json(nodes),
            "uuid = ? COLLATE NOCASE": uuid,
            f"uuid COLLATE NOCASE {_IN_LIST}": uuids is not None and as_json(uuids),
            "run IN (SELECT run FROM runs WHERE campaign = ?)": campaign,
            "time >= ?": since and stamp(since),
            "+device = ?" if is_narrow else "device = ?": device,
        }
    )


def _conjunction(filters: Mapping[str, object]) -> tuple[str, list[object]]:
    chosen = {clause: value for clause, value in filters.items() if value}
    return " AND ".join(chosen) or "1", list(chosen.values())
