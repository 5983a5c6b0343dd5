"""From a node's health to the GPUs that need a test."""

import math

from gpuwb.health.rules.findings import GpuHealth, HealthFinding, NodeHealth, State
from gpuwb.health.sources.cluster_state import PRE_START
from gpuwb.model.gpus.selection import Target
from gpuwb.model.nodes.incidents import MOST_EVIDENCE, Symptom
from gpuwb.model.results.records import Gpu

# The slot of a fault that no source ties to a card.
UNNAMED = "unnamed"

_OFF_THE_BUS = 79


def slot_of(gpu: Gpu) -> str:
    return str(gpu.index) if gpu.index is not None else gpu.uuid or gpu.pci or UNNAMED


def unhealthy_and_healthy(health: NodeHealth) -> tuple[dict[str, Symptom], set[str] | None]:
    """The slots known to be well are None when all the others are: the whole node was heard from."""
    unhealthy = {slot_of(gpu.gpu): symptom for gpu in health.gpus if (symptom := _symptom(gpu))}
    if all(gpu.state is not State.UNKNOWN for gpu in health.gpus) and not health.problems:
        return unhealthy, None
    well = {slot_of(gpu.gpu) for gpu in health.gpus if gpu.state in (State.HEALTHY, State.WARNING)}
    return unhealthy, set() if health.problems else well


def target_of(symptom: Symptom, after_pass: str) -> Target:
    return Target(gpu=symptom.gpu, off_the_bus=symptom.why if symptom.off_the_bus else "", after_pass=after_pass)


def _symptom(health: GpuHealth) -> Symptom | None:
    findings = [item for item in health.findings if item.state is State.UNHEALTHY or item.source == PRE_START]
    if not findings:
        return None
    gpu = health.gpu
    return Symptom(
        gpu=Gpu(uuid=gpu.uuid, index=gpu.index, pci=gpu.pci, serial=gpu.serial),
        why=f"{findings[0].source}: {findings[0].text}"[:200],
        evidence=_evidence(findings),
        outlasts=any(item.source == PRE_START for item in findings),
        off_the_bus=any(item.xid == _OFF_THE_BUS for item in findings),
    )


def _evidence(findings: list[HealthFinding]) -> tuple[str, ...]:
    """Being unhealthy is evidence itself, which is news after a failed pre-start check."""
    by_age = sorted(findings, key=lambda item: (item.time.timestamp() if item.time else math.inf, item.key))
    names = [item.key for item in by_age if item.xid is not None or item.source == PRE_START]
    names += [State.UNHEALTHY.value] if any(item.state is State.UNHEALTHY for item in findings) else []
    return tuple(dict.fromkeys(names))[-MOST_EVIDENCE:]
