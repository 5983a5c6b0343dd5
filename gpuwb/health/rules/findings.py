"""The health of a GPU and of a node, and their rows."""

from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from gpuwb.model.results.records import Gpu
from gpuwb.model.results.rows import Row

HEALTH_COLUMNS = (
    *("node", "gpu", "uuid", "pci", "serial", "model", "state", "xids", "workload", "findings", "next_step", "status"),
)


class State(StrEnum):
    """Worst first."""

    UNHEALTHY = "unhealthy"
    WARNING = "warning"
    UNKNOWN = "unknown"
    HEALTHY = "healthy"

    @property
    def rank(self) -> int:
        """0 for the worst."""
        return _RANKS[self]

    @property
    def is_fault(self) -> bool:
        return self in _FAULTS


_RANKS, _FAULTS = {state: rank for rank, state in enumerate(State)}, frozenset((State.UNHEALTHY, State.WARNING))


class HealthFinding(Struct, frozen=True, kw_only=True):
    """One piece of evidence. An `unknown` one says why there is none."""

    source: str
    state: State
    text: str
    next_step: str = ""
    xid: int | None = None
    # When it happened, where the source says.
    time: datetime | None = None
    # The same for as long as the same evidence stands, and whichever source gives it.
    key: str


class GpuHealth(Struct, frozen=True, kw_only=True, gc=False):
    # None only for a saved file that names no host.
    node: str | None
    # Empty for a fault that matches no known card.
    gpu: Gpu
    state: State
    # Worst first.
    findings: tuple[HealthFinding, ...] = ()
    # Each holder as namespace/pod. On a lone machine, words about the memory in use.
    workload: tuple[str, ...] = ()
    # Whether an empty `workload` means that the GPU is free.
    workload_known: bool = False

    @property
    def next_step(self) -> str:
        for finding in self.findings:
            if finding.next_step:
                return finding.next_step
        return ""


class NodeHealth(Struct, frozen=True, kw_only=True, gc=False):
    node: str
    gpus: tuple[GpuHealth, ...]
    # Capacity less allocatable, in the resource's own units; 0 while a device plugin is restarting.
    withdrawn: int = 0
    # The sources that were silent, and why.
    problems: tuple[str, ...] = ()
    # The cards on the exporter's page, which are the ones in the node today.
    listed: tuple[Gpu, ...] = ()
    # The pods that hold any of its GPUs, but for tests. Only given where one is unhealthy or has failed.
    tenants: tuple[str, ...] = ()

    @property
    def state(self) -> State:
        return min((gpu.state for gpu in self.gpus), key=lambda state: state.rank, default=State.UNKNOWN)


def silence(source: str, text: str, next_step: str = "") -> HealthFinding:
    return HealthFinding(source=source, state=State.UNKNOWN, text=text, next_step=next_step, key="silent")


def health_rows(gpus: Iterable[GpuHealth]) -> list[Row]:
    return [
        {
            "node": health.node,
            "gpu": health.gpu.index,
            **{name: getattr(health.gpu, name) for name in ("uuid", "pci", "serial", "model")},
            "state": health.state.value,
            "xids": sorted({finding.xid for finding in health.findings if finding.xid is not None}),
            "workload": list(health.workload),
            "findings": [f"{finding.source}: {finding.text}" for finding in health.findings],
            "next_step": health.next_step,
        }
        for health in gpus
    ]
