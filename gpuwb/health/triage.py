"""One node's faulty GPUs: to their status it adds who is affected, and what each card did before."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from gpuwb.health.rules.findings import GpuHealth, State
from gpuwb.health.rules.observations import filled
from gpuwb.health.status.gpu import GpuStatus, outcome_text
from gpuwb.health.status.node import NodeStatus
from gpuwb.model.gpus.identity import as_now_in, same_gpu
from gpuwb.model.results.journal import Entry, Happening
from gpuwb.model.results.records import Gpu
from gpuwb.model.results.rows import Row, diagnosis_of
from gpuwb.model.results.verdicts import Verdict

_MOST_EPISODES = 5


class Past(Struct, frozen=True):
    """What a history remembers."""

    # Each card as its last test saw it, which is more than an exporter knows, and the node of that test.
    cards: Sequence[tuple[Gpu, str]] = ()
    entries: Sequence[Entry] = ()
    # A card's results by its UUID, on whatever node, oldest first.
    results: Callable[[str], list[Row]] = lambda _: []


class Suspect(Struct, frozen=True, kw_only=True):
    status: GpuStatus
    # When the incident now open was first written down.
    since: datetime | None
    # How often this card has failed a test or turned unhealthy, apart from the evidence above. None if it has no name.
    earlier: int | None
    # The latest of those, newest first.
    episodes: tuple[str, ...]
    last_test: str | None
    # How many of its tests gave each verdict.
    verdicts: Counter[str]
    # Whether that test is among the evidence already.
    is_last_test_shown: bool


class Assessment(Struct, frozen=True, kw_only=True):
    status: NodeStatus
    state: State
    # Worst first.
    suspects: tuple[Suspect, ...]
    # Every pod that holds a GPU of the node.
    pods: tuple[str, ...]
    next_step: str


def assess(status: NodeStatus, pods: Sequence[str], past: Past) -> Assessment:
    named = (replace(gpu, health=replace(gpu.health, gpu=_named(gpu.health, past.cards))) for gpu in status.gpus)
    status = replace(status, gpus=tuple(named))
    ranked = sorted(status.gpus, key=lambda gpu: (gpu.status.rank, gpu.health.gpu == Gpu()))
    state = min((gpu.health.state for gpu in status.gpus), key=lambda state: state.rank)
    return Assessment(
        status=status,
        state=state,
        suspects=tuple(_suspect(gpu, past) for gpu in ranked if gpu.health.state.is_fault),
        pods=tuple(pods),
        next_step=status.next_step or _with_no_fault(status, state),
    )


def _with_no_fault(status: NodeStatus, state: State) -> str:
    command = f"`gpuwb run acceptance {'--local' if status.facts.is_local else f'--node {status.facts.name}'}`"
    if state is State.HEALTHY:
        return (
            f"No health source shows a fault. Only a test finds wrong answers: if you doubt this node, run {command}."
        )
    return f"No health source reports on this node's GPUs. Test it: {command}."


def _named(health: GpuHealth, cards: Sequence[tuple[Gpu, str]]) -> Gpu:
    gpu = health.gpu
    same = [(card, node) for card, node in cards if card.uuid == gpu.uuid] if gpu.uuid else []
    same = same or [(card, node) for card, node in cards if gpu.serial and same_gpu(card, gpu)]
    if len(same) != 1:
        return gpu
    recorded = as_now_in(*same[0], health.node, gpu.index)
    return filled(replace(gpu, uuid=recorded.uuid), replace(recorded, index=None))


def _suspect(status: GpuStatus, past: Past) -> Suspect:
    health, gpu = status.health, status.health.gpu
    results = past.results(gpu.uuid) if gpu.uuid else []
    incidents = [
        entry
        for entry in past.entries
        if entry.happening in (Happening.UNHEALTHY, Happening.RECOVERED)
        and (entry.uuid == gpu.uuid if entry.uuid and gpu.uuid else (entry.node, entry.gpu) == (health.node, gpu.index))
    ]
    is_open = status.facts.health.state.is_fault and incidents and incidents[-1].happening is Happening.UNHEALTHY
    since = incidents.pop().time if is_open else None
    episodes = sorted(_episodes(results, incidents, {finding.key for finding in health.findings}), reverse=True)
    last = results[-1] if results else None
    return Suspect(
        status=status,
        since=since,
        earlier=None if gpu.uuid is None and not episodes else len(episodes),
        episodes=tuple(_dated(time, text) for time, text in episodes[:_MOST_EPISODES]),
        last_test=None if last is None else _dated(last["time"], outcome_text(last["recipe"], last["verdict"])),
        verdicts=Counter(row["verdict"] for row in results),
        is_last_test_shown=last is not None and any(finding.key == last["run"] for finding in health.findings),
    )


def _episodes(results: list[Row], incidents: list[Entry], shown: set[str]) -> Iterator[tuple[datetime, str]]:
    for row in results:
        if Verdict(row["verdict"]).is_failure and row["run"] not in shown:
            outcome = outcome_text(row["recipe"], row["verdict"])
            yield row["time"], f"{outcome} on {row['node']}: {diagnosis_of(row['reason'] or '')}"
    for entry in incidents:
        if entry.happening is Happening.UNHEALTHY:
            yield entry.time, f"unhealthy on {entry.node}: {entry.why}"


def _dated(time: datetime, text: str) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC, {text}"
