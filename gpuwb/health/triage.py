"""One node's faulty GPUs: the evidence, who is affected, what each card did before, and one next step."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from gpuwb.health.rules.findings import GpuHealth, HealthFinding, NodeHealth, State
from gpuwb.health.rules.observations import filled
from gpuwb.model.nodes import status
from gpuwb.model.results.journal import Entry, Happening
from gpuwb.model.results.records import Gpu
from gpuwb.model.results.rows import Row
from gpuwb.model.results.verdicts import Verdict

_TEST = "test"
_MOST_EPISODES = 5
_NO_RUN_STEP = "See `gpuwb history` for this node, and `gpuwb release` it once it is repaired."
_TEST_WITHDRAWN = " No pod can request a withdrawn GPU: `gpuwb watch --once` tests it."


class Past(Struct, frozen=True):
    """What is remembered, apart from the health sources."""

    node_status: status.NodeTestStatus
    # The cards that tests have seen, which know more of themselves than an exporter does.
    cards: Sequence[Gpu]
    entries: Sequence[Entry]
    # A card's results by its UUID, on whatever node, oldest first.
    results: Callable[[str], list[Row]]


class Suspect(Struct, frozen=True, kw_only=True):
    health: GpuHealth
    # When the incident now open was first written down.
    since: datetime | None
    # How often this card has failed a test or turned unhealthy, apart from the evidence above. None if it has no name.
    earlier: int | None
    # The latest of those, newest first.
    episodes: tuple[str, ...]
    last_test: str | None


class Assessment(Struct, frozen=True, kw_only=True):
    node: str
    state: State
    # Every card, with open failures among its findings.
    gpus: tuple[GpuHealth, ...]
    # Worst first.
    suspects: tuple[Suspect, ...]
    # Every pod that holds a GPU of the node.
    pods: tuple[str, ...]
    problems: tuple[str, ...]
    next_step: str


def assess(health: NodeHealth, pods: Sequence[str], past: Past) -> Assessment:
    gpus = _with_open_failures([replace(gpu, gpu=_named(gpu.gpu, past.cards)) for gpu in health.gpus], past)
    ranked = sorted(gpus, key=lambda gpu: (gpu.state.rank, gpu.gpu == Gpu()))
    return Assessment(
        node=health.node,
        state=ranked[0].state,
        gpus=tuple(gpus),
        suspects=tuple(_suspect(gpu, past) for gpu in ranked if gpu.state.is_fault),
        pods=tuple(pods),
        problems=health.problems,
        next_step=_next_step(ranked[0], past) + (_TEST_WITHDRAWN if health.withdrawn else ""),
    )


def gpu_name(gpu: Gpu) -> str:
    return f"GPU {gpu.index}" if gpu.index is not None else gpu.uuid or gpu.pci or "an unidentified GPU"


def _named(gpu: Gpu, cards: Sequence[Gpu]) -> Gpu:
    same = [card for card in cards if card.uuid == gpu.uuid] if gpu.uuid else []
    same = same or [card for card in cards if gpu.serial and card.serial == gpu.serial]
    return filled(replace(gpu, uuid=same[0].uuid), replace(same[0], index=None)) if len(same) == 1 else gpu


def _with_open_failures(gpus: list[GpuHealth], past: Past) -> list[GpuHealth]:
    """An exporter cannot see a wrong answer, so a card that it calls healthy may still have one against it."""
    for open_finding in past.node_status.findings:
        place = next((place for place, gpu in enumerate(gpus) if _is_about(open_finding, gpu.gpu)), None)
        if place is None:
            named = _named(Gpu(uuid=open_finding.uuid, index=open_finding.index), past.cards)
            gpus.append(GpuHealth(node=gpus[0].node, gpu=named, state=State.UNKNOWN))
            place = -1
        findings = [finding for finding in gpus[place].findings if finding.state.is_fault]
        findings = sorted([_as_finding(open_finding, past), *findings], key=lambda finding: finding.state.rank)
        gpus[place] = replace(gpus[place], state=findings[0].state, findings=tuple(findings))
    return gpus


def _is_about(finding: status.OpenFinding, gpu: Gpu) -> bool:
    if finding.uuid and gpu.uuid:
        return finding.uuid == gpu.uuid
    return finding.index is not None and finding.index == gpu.index


def _as_finding(finding: status.OpenFinding, past: Past) -> HealthFinding:
    rows = [row for row in past.results(finding.uuid) if row["run"] == finding.run] if finding.uuid else []
    simulated = " on a simulated GPU" if any(row["simulated"] for row in rows) else ""
    # A failure has no run where the node's label is all that is left of it.
    usual = f"Run `{finding.recipe}` on it again." if finding.run else _NO_RUN_STEP
    step = next((row["next_step"] for row in rows if row["next_step"]), usual)
    return HealthFinding(
        source=_TEST,
        state=State.UNHEALTHY if finding.verdict.is_failure else State.WARNING,
        text=f"{finding.recipe} gave {finding.verdict}{simulated}: {finding.reason}",
        next_step=step,
        time=finding.time,
        key=finding.run,
    )


def _suspect(health: GpuHealth, past: Past) -> Suspect:
    gpu = health.gpu
    results = past.results(gpu.uuid) if gpu.uuid else []
    incidents = [
        entry
        for entry in past.entries
        if entry.happening in (Happening.UNHEALTHY, Happening.RECOVERED)
        and (entry.uuid == gpu.uuid if entry.uuid and gpu.uuid else (entry.node, entry.gpu) == (health.node, gpu.index))
    ]
    is_live = any(finding.source != _TEST for finding in health.findings)
    is_open = is_live and incidents and incidents[-1].happening is Happening.UNHEALTHY
    since = incidents.pop().time if is_open else None
    episodes = sorted(_episodes(results, incidents, {finding.key for finding in health.findings}), reverse=True)
    last = results[-1] if results else None
    return Suspect(
        health=health,
        since=since,
        earlier=None if gpu.uuid is None and not episodes else len(episodes),
        episodes=tuple(_dated(time, text) for time, text in episodes[:_MOST_EPISODES]),
        last_test=None if last is None else _dated(last["time"], f"{last['recipe']} gave {last['verdict']}"),
    )


def _episodes(results: list[Row], incidents: list[Entry], shown: set[str]) -> Iterator[tuple[datetime, str]]:
    for row in results:
        if Verdict(row["verdict"]).is_failure and row["run"] not in shown:
            yield row["time"], f"{row['recipe']} gave {row['verdict']} on {row['node']}: {row['reason']}"
    for entry in incidents:
        if entry.happening is Happening.UNHEALTHY:
            yield entry.time, f"unhealthy on {entry.node}: {entry.why}"


def _dated(time: datetime, text: str) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC, {text}"


def _has_failed_again(health: GpuHealth, past: Past) -> bool:
    is_failing = any(finding.source == _TEST and finding.state is State.UNHEALTHY for finding in health.findings)
    results = past.results(health.gpu.uuid) if is_failing and health.gpu.uuid else []
    return len({row["run"] for row in results if Verdict(row["verdict"]) is Verdict.FAIL}) > 1


def _next_step(worst: GpuHealth, past: Past) -> str:
    if worst.state is State.HEALTHY:
        return (
            "No health source shows a fault. Only a test finds wrong answers: run `acceptance` if you doubt this node."
        )
    if worst.state is State.UNKNOWN:
        return worst.next_step or "No health source reports on this node's GPUs. Test it with `gpuwb run`."
    if _has_failed_again(worst, past):
        return (
            f"{gpu_name(worst.gpu)}: It has failed more than once. Keep work off it. If it was reset in between, "
            f"have it replaced: `gpuwb evidence {worst.gpu.uuid}` writes the archive for the vendor."
        )
    return worst.next_step if worst.gpu == Gpu() else f"{gpu_name(worst.gpu)}: {worst.next_step}"
