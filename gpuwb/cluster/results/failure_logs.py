"""A ConfigMap for each card that has failed. It outlives the Node object, and no runner can read or write it."""

import msgspec

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.annotations import report_damaged
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.objects import ConfigMap
from gpuwb.cluster.results import config_maps
from gpuwb.model.names import digest
from gpuwb.model.nodes.failure_log import FailureLog

KIND = "failure-log"
FAILURE_LOGS = f"{keys.KIND}={KIND}"


def name_of(log: FailureLog) -> str:
    return f"failures-{digest(log.key, 20)}"


def open_log(stored: ConfigMap) -> FailureLog | None:
    """None if it is damaged, which is reported."""
    try:
        return msgspec.json.decode(config_maps.text_of(stored), type=FailureLog)
    except (msgspec.DecodeError, RecursionError) as error:
        report_damaged(stored, str(error)[:200])
        return None


def save_log(cluster: Cluster, log: FailureLog) -> None:
    """Adds to what is stored, whatever another client has added meanwhile."""

    def edit(stored: ConfigMap | None) -> bytes | None:
        before = open_log(stored) if stored else None
        after = before.merged(log) if before else log
        return msgspec.json.encode(after) if after.tells_more_than(before) else None

    config_maps.change(cluster, name_of(log), KIND, edit)
