"""A row for each card: its status, under all the names that exporters and records know it by."""

from collections.abc import Iterable, Iterator, Sequence

from gpuwb.health.rules.findings import GpuHealth
from gpuwb.health.status.gpu import GpuStatus, Status
from gpuwb.health.status.node import NodeStatus
from gpuwb.history.store import LatestVerdict
from gpuwb.model.gpus.identity import as_now_in
from gpuwb.model.results.records import Gpu
from gpuwb.model.results.rows import Row

_IDENTITY = ("uuid", "vendor", "model", "pci", "serial", "kfd_id", "driver")
CARD_COLUMNS = ("node", "gpu", *_IDENTITY, "verdict", "last_tested", "simulated", "status", "reason", "next_step")


def card_rows(statuses: Iterable[NodeStatus], tested: Sequence[LatestVerdict]) -> Iterator[Row]:
    by_name = {name: latest for latest in tested for name in (latest.gpu.uuid, latest.gpu.serial) if name}
    for status in statuses:
        for one in (*status.gpus, *status.slices()):
            gpu = one.health.gpu
            latest = by_name.get(gpu.uuid or "") or by_name.get(gpu.serial or "")
            if gpu != Gpu() or one.health.state.is_fault:
                yield {"node": status.facts.name, "gpu": gpu.index} | _identity(one.health, latest) | _status(one)


def _identity(health: GpuHealth, latest: LatestVerdict | None) -> Row:
    gpu = health.gpu
    recorded = as_now_in(latest.gpu, latest.node, health.node, gpu.index) if latest else Gpu()
    identity = {name: getattr(recorded, name) or getattr(gpu, name) for name in _IDENTITY}
    today = {name: value for name in ("pci", "driver") if (value := getattr(gpu, name))}
    return identity | today | ({"last_tested": latest.time, "simulated": latest.simulated} if latest else {})


def _status(gpu: GpuStatus) -> Row:
    failure = min(gpu.facts.open_failures, key=lambda item: item.verdict.rank, default=None)
    is_new = not gpu.facts.is_tested and gpu.status in (Status.UNTESTED, Status.WARNING)
    verdict = failure.verdict.value if failure else None if is_new else gpu.verdict
    step = gpu.next_step if gpu.health.state.is_fault else None
    return {"verdict": verdict, "status": gpu.status.value, "reason": gpu.reason, "next_step": step}
