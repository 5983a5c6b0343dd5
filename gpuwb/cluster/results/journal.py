"""Journal entries wait in the cluster as records do, so that every history comes to hold them."""

import msgspec
from msgspec.structs import replace

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.api import CONFIG_MAPS
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.objects import ConfigMap
from gpuwb.cluster.results.record_store import believable_time
from gpuwb.model.results.journal import Entry
from gpuwb.model.results.packing import blaming_damage, check_index, check_time

ENTRIES = f"{keys.KIND}=entry"

_KEY = "entry.json"


def write_entry(cluster: Cluster, entry: Entry) -> None:
    body = {
        "metadata": {
            "name": f"entry-{entry.id}",
            "labels": {keys.KIND: "entry"},
            "annotations": {keys.NODE: entry.node},
        },
        "immutable": True,
        "data": {_KEY: msgspec.json.encode(entry).decode()},
    }
    cluster.api.create(cluster.path(CONFIG_MAPS), body)


def open_entry(stored: ConfigMap) -> Entry:
    """Raises UnreadableRecordError."""
    with blaming_damage():
        entry = msgspec.json.decode(stored.data.get(_KEY, ""), type=Entry)
    check_time(entry.time)
    check_index(entry.gpu, entry.gpus)
    return replace(entry, time=believable_time(entry.time, stored))
