"""The status of a lone machine, which has only its history to remember failures in."""

from collections.abc import Callable
from datetime import UTC, datetime

from msgspec.structs import replace

from gpuwb.analysis.faults import as_finding, as_passes
from gpuwb.health.rules.findings import NodeHealth
from gpuwb.health.status.facts import NodeFacts
from gpuwb.health.status.node import NodeStatus, node_status
from gpuwb.history.database import HistoryError
from gpuwb.history.store import History
from gpuwb.model.nodes.failure_log import FailureLogs
from gpuwb.model.nodes.status import Card, NodeTestStatus
from gpuwb.model.results.verdicts import Verdict


def machine_status(health: NodeHealth, history: History, warn: Callable[[str], None]) -> NodeStatus:
    uuids = [gpu.gpu.uuid for gpu in health.gpus if gpu.gpu.uuid]
    try:
        latest, entries = history.end_readings(uuids=uuids), history.entries()
        failures = [item for device in {one.device for one in latest} for item in history.failures(device)]
    except HistoryError as error:
        warn(f"{str(error).rstrip('.')}. Earlier failures are not shown.")
        latest, entries, failures = [], [], []
    logs = FailureLogs()
    for failure in (failure for failure in failures if failure.gpu.uuid in uuids):
        logs.add_failure(as_finding(failure), failure.gpu.serial, 0)
    logs.add_passes(as_passes(latest))
    tests = NodeTestStatus(
        cards={reading.gpu.uuid or "": Card(index=reading.gpu.index) for reading in latest},
        count=len(health.gpus),
        findings=tuple(as_finding(reading) for reading in latest if reading.verdict is Verdict.WARN),
    )
    facts = NodeFacts(name=health.node, now=datetime.now(UTC), tests=tests, is_local=True)
    return node_status(replace(health, listed=tuple(gpu.gpu for gpu in health.gpus)), facts, logs, entries)
