"""Records wait in the cluster, as immutable ConfigMaps that no Job owns, until each history has taken them in."""

import functools
from datetime import datetime, timedelta
from itertools import takewhile

from msgspec.structs import replace

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.api import CONFIG_MAPS
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.objects import ConfigMap, Named
from gpuwb.cluster.results import config_maps
from gpuwb.model.names import digest, shorten
from gpuwb.model.results.packing import UnreadableRecordError, pack, unpack
from gpuwb.model.results.records import Record

RECORDS = f"{keys.KIND}=record"
MAX_RECORD_BYTES = 64 << 10
# A campaign's plan waits beside its records.
PLANS = f"{keys.KIND}=campaign"
PLAN_PREFIX = "campaign-"
PLAN_FORMAT = 1
PLAN_KEY = "plan.json.gz"

_KEY = "record.json.gz"
_MOST_FROM_CLIENTS = 20
_MOST_AHEAD = timedelta(minutes=5)


def deposit(cluster: Cluster, record: Record) -> bool:
    """For the runner. False if its record of that run is there already."""
    return _create(cluster, _name(record.run), record)


def deposit_for_runner(cluster: Cluster, record: Record) -> Record:
    """For a client, unless a record that tells as much is there. Returns the better of the two."""
    for name in _clients_names(record.run):
        if _create(cluster, name, record):
            break
        if (filed := find_record(cluster, record.run)) and not record.tells_more_than(filed):
            return filed
    return record


def deposit_revised(cluster: Cluster, record: Record) -> None:
    """For a client whose vote has changed the runner's verdicts. Clients that count alike write the same name."""
    _create(cluster, f"{_name(record.run)}-vote-{digest(repr(record.votes))}", record)


def _name(run: str) -> str:
    return f"record-{run}"


def _clients_names(run: str) -> list[str]:
    """None can be changed, so each record that tells more takes the next name. The runner's own stays free."""
    return [f"{_name(run)}-client-{number}" for number in range(1, _MOST_FROM_CLIENTS + 1)]


def _create(cluster: Cluster, name: str, record: Record) -> bool:
    labels = {keys.KIND: "record", keys.RUN: record.run, keys.CAMPAIGN: record.campaign or ""}
    labels |= {keys.NODE: shorten(record.node), keys.VERDICT: record.verdict.value}
    metadata = {"name": name, "labels": labels, "annotations": {keys.NODE: record.node}}
    return config_maps.create_immutable(cluster, metadata, _KEY, pack(record, MAX_RECORD_BYTES))


def open_record(stored: ConfigMap) -> Record:
    """Raises UnreadableRecordError, also for a record that speaks of a node other than the one that wrote it."""
    record = unpack(stored.binary_data.get(_KEY, b""))
    node = stored.metadata.annotations.get(keys.NODE)
    if record.node != node or f"-{digest(record.node)}-" not in record.run:
        raise UnreadableRecordError(f"it was written by node {node} but is about another node")
    if not (lead := record.finished - believable_time(record.finished, stored)):
        return record
    said = f"{record.finished:%Y-%m-%d %H:%M %Z}"
    warning = f"the clock of this record's writer was ahead, and said {said}: the cluster's time is given instead"
    return set_back(record, lead, warning)


def set_back(record: Record, lead: timedelta, warning: str) -> Record:
    """Dated as if its writer's clock had not been ahead by `lead`, which is negative for one that was behind."""
    return replace(
        record, started=record.started - lead, finished=record.finished - lead, warnings=(*record.warnings, warning)
    )


def believable_time(claimed: datetime, stored: ConfigMap) -> datetime:
    """No later than the cluster received it: a pass or a release dated ahead would hide the next failures."""
    received = stored.metadata.creation_timestamp
    return received if received and claimed > received + _MOST_AHEAD else claimed


def has_record(cluster: Cluster, run: str) -> bool:
    names = _name(run), _clients_names(run)[0]
    return any(cluster.api.find(cluster.path(CONFIG_MAPS, name), Named) for name in names)


def find_record(cluster: Cluster, run: str) -> Record | None:
    """The record of a run that tells most."""

    fetch = functools.partial(config_maps.find, cluster)

    def opened(stored: ConfigMap | None) -> Record | None:
        try:
            record = open_record(stored) if stored else None
        except UnreadableRecordError:
            return None
        return record if record and record.run == run else None

    if own := opened(fetch(_name(run))):
        return own
    from_clients = list(takewhile(bool, map(fetch, _clients_names(run))))
    return next(filter(None, map(opened, reversed(from_clients))), None)
