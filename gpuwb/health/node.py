"""One node's health: its cards, with what the exporter and the API say of each."""

import functools
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.objects import Pod
from gpuwb.cluster.nodes.inventory import GpuNode
from gpuwb.cluster.nodes.node_labels import status_of
from gpuwb.cluster.nodes.tenants import gpu_count, is_test
from gpuwb.health.rules.faults import Fault
from gpuwb.health.rules.findings import GpuHealth, HealthFinding, NodeHealth, State, silence
from gpuwb.health.rules.observations import Observation, filled, host_order, in_host_order
from gpuwb.health.sources import cluster_state
from gpuwb.health.sources.scraping import Scrape
from gpuwb.model.gpus import identity
from gpuwb.model.gpus.xids import IGNORED_BY_PLUGIN
from gpuwb.model.results.records import Gpu

_ABSENT = "absent"
_MOST_CARDS = 1024


def judge_node(node: GpuNode, scrape: Scrape, pods: Sequence[Pod], observed: Iterable[Observation] = ()) -> NodeHealth:
    """`pods` are those of this node, and `observed` is what the registered sources say of it."""
    running = [pod for pod in pods if not pod.finished]
    observed, allocated = list(observed), list(cluster_state.allocated_devices(running))
    failed_checks = list(cluster_state.failed_checks(pods))
    if isinstance(scrape, HealthFinding) and not (observed or allocated or failed_checks) and _is_all_advertised(node):
        return _unobserved(node, scrape, running)
    cards = _Cards(node, scrape)
    silences = [scrape] if isinstance(scrape, HealthFinding) else []
    for observation in observed:
        if observation.gpu != Gpu():
            cards.add(observation)
            continue
        for finding in observation.findings:
            cards.add_about_node(finding)
    # A plugin that stops takes all its devices with it, and the kubelet then calls each one unhealthy.
    is_restarting = node.unusable is not None and not (node.capacity and all(map(_is_suspect, cards.known)))
    for observation in allocated:
        cards.add(Observation(observation.gpu, workload=observation.workload) if is_restarting else observation)
    withdrawn = 0 if is_restarting else max(0, sum(node.capacity.values()) - sum(node.allocatable.values()))
    cards.account_for(withdrawn)
    cards.note_unadvertised()
    for observation in failed_checks:
        cards.add(observation, is_trusted=False)
    if is_restarting:
        silences.append(silence("device plugin", node.unusable or "", "Look at the device plugin's pod."))

    # An exporter's labels can outlast a pod by half a minute.
    present = {pod.full_name for pod in running}
    rows = in_host_order([*cards.known, cards.unplaced] if cards.unplaced.findings else cards.known)
    for card in rows:
        card.node, card.workload = node.name, sorted(present.intersection(card.workload))
        card.findings += silences
    is_known = _are_holders_known(node, running, cards.known)
    is_suspect = node.labels.get(keys.VERDICT) == "fail" or any(card.state is State.UNHEALTHY for card in rows)
    tenants = (pod for pod in running if (gpu_count(pod) or pod.has_claims) and not is_test(pod))
    return NodeHealth(
        node=node.name,
        tenants=tuple(sorted(pod.full_name for pod in tenants)) if is_suspect else (),
        gpus=tuple(card.conclude(workload_known=is_known and card is not cards.unplaced) for card in rows),
        withdrawn=withdrawn,
        listed=() if isinstance(scrape, HealthFinding) else tuple(card.gpu for card in in_host_order(scrape)),
        problems=tuple(f"{finding.source}: {finding.text}" for finding in silences),
    )


def saved_node_observations(node: GpuNode) -> list[Observation]:
    """What a Node object says by itself. It lists no GPU, so it makes none healthy."""
    observed = list(cluster_state.NodeObjects().read([node])[node.name])
    quiet = silence(
        "Node", "it shows no fault, which does not prove that there is none", "Read the node's exporter too."
    )
    rows = judge_node(node, quiet, [], ()).gpus
    counted = list(dict.fromkeys(finding for row in rows for finding in row.findings if finding != quiet))
    observed = [seen for seen in (*observed, Observation(Gpu(), findings=counted)) if seen.findings]
    for seen in observed:
        seen.node = node.name
    return observed or [Observation(Gpu(), node.name, [quiet])]


class _Cards:
    def __init__(self, node: GpuNode, scrape: Scrape) -> None:
        self._node = node
        exported = [] if isinstance(scrape, HealthFinding) else scrape
        self.known = _with_unlisted(node, exported)
        self.unplaced = Observation(Gpu())

    def add(self, observation: Observation, *, is_trusted: bool = True) -> None:
        matches = [card for card in self.known if identity.matches(card.gpu, observation.gpu)]
        nameless = [card for card in self.known if not (card.gpu.uuid or card.gpu.serial)]
        if not matches and len(self.known) == 1 and (is_trusted or nameless):
            matches = self.known
        if len(matches) == 1:
            matches[0].findings += observation.findings
            matches[0].workload += observation.workload
            if is_trusted:
                matches[0].gpu = filled(matches[0].gpu, observation.gpu)
        elif observation.findings and (is_trusted or nameless or matches):
            self.unplaced.findings += [
                cluster_state.unplaced(finding, observation.gpu) for finding in observation.findings
            ]
            self.unplaced.workload += observation.workload

    def add_about_node(self, finding: HealthFinding) -> None:
        """It goes to the cards that show the same XID."""
        showing = [card for card in self.known if any(other.key == finding.key for other in card.findings)]
        for card in showing or (self.known if len(self.known) == 1 else [self.unplaced]):
            card.findings.append(finding)

    def account_for(self, withdrawn: int) -> None:
        """The Node says how many devices are withdrawn, and never which."""
        node = self._node
        # How many slices went with one card is not known.
        count = min(withdrawn, 1) if node.sharing in ("mig", "partitions") else -(-withdrawn // node.replicas)
        unexplained = count - sum(card.state is State.UNHEALTHY for card in self.known)
        if unexplained <= 0:
            return
        text = f"the device plugin has withdrawn {withdrawn} of {sum(node.capacity.values())} devices"
        suspects = [card for card in self.known if card.state is State.WARNING and _is_suspect(card)]
        if len(suspects) == unexplained:
            text, step = f"{text}, and the evidence points to this one", Fault.WITHDRAWN.next_step
        else:
            suspects = [self.unplaced]
            text, step = (
                f"{text}, and no health source says which",
                "Test the node once it is idle, or read its kernel log.",
            )
        for card in suspects:
            finding = HealthFinding(
                source="allocatable", state=State.UNHEALTHY, text=text, next_step=step, key="withdrawn"
            )
            card.findings.append(finding)

    def note_unadvertised(self) -> None:
        """A card that fell off the bus leaves the capacity too, once the plugin has restarted."""
        node, advertised = self._node, sum(self._node.capacity.values())
        if node.sharing == "none" and 0 < advertised < (node.gpus or 0):
            text = f"the node is labelled with {node.gpus} GPUs and advertises {advertised}"
            step = "Look for the missing GPU with lspci and in the kernel log."
            self.add_about_node(
                HealthFinding(source="capacity", state=State.WARNING, text=text, next_step=step, key=_ABSENT)
            )


def _is_all_advertised(node: GpuNode) -> bool:
    is_failed = node.labels.get(keys.VERDICT) == "fail"
    return not is_failed and node.allocatable == node.capacity and sum(node.capacity.values()) >= (node.gpus or 1)


def _unobserved(node: GpuNode, why: HealthFinding, running: Sequence[Pod]) -> NodeHealth:
    """Most of a large fleet: no source says anything of any of its GPUs, so there is nothing to weigh."""
    name, findings, is_known = node.name, (why,), _are_holders_known(node, running, ())
    gpus = [
        GpuHealth(node=name, gpu=gpu, state=State.UNKNOWN, findings=findings, workload_known=is_known)
        for gpu in sorted(_unlisted(node, []), key=host_order)
    ]
    return NodeHealth(node=name, gpus=tuple(gpus), problems=(f"{why.source}: {why.text}",))


def _unlisted(node: GpuNode, exported: list[Observation]) -> Sequence[Gpu]:
    """The cards that the exporter's page lacks: those that tests have seen, then bare slots."""
    unlisted = list(status_of(node.source).gpus) if node.sharing != "mig" else []
    if node.gpus and not (exported or unlisted):
        return _slots(min(node.gpus, _MOST_CARDS), node.vendor, node.model)
    for card in exported:
        tested = [gpu for gpu in unlisted if identity.matches(card.gpu, replace(gpu, index=None))]
        if len(tested) == 1:
            # AMD's exporter has UUIDs of its own, and tests know a card by the driver's.
            card.gpu = filled(replace(card.gpu, uuid=tested[0].uuid), replace(tested[0], index=None))
            unlisted.remove(tested[0])
    count = min(node.gpus or 0, _MOST_CARDS) or (0 if exported else len(unlisted) or 1)
    missing = count - len(exported)
    free = sorted(set(range(count)) - {card.gpu.index for card in exported})
    if len(unlisted) == missing:
        gpus = [gpu if gpu.index in free else replace(gpu, index=None) for gpu in unlisted]
    elif len(free) == missing and node.gpus:
        by_index = {gpu.index: gpu for gpu in unlisted}
        gpus = [by_index.get(index) or Gpu(index=index) for index in free]
    else:
        gpus = [Gpu()] * missing
    return [replace(gpu, vendor=node.vendor, model=node.model) for gpu in gpus]


@functools.lru_cache(64)
def _slots(count: int, vendor: str, model: str | None) -> tuple[Gpu, ...]:
    return tuple(Gpu(index=index, vendor=vendor, model=model) for index in range(count))


def _with_unlisted(node: GpuNode, exported: list[Observation]) -> list[Observation]:
    """Every card of the node, those on the exporter's page first."""
    gpus = _unlisted(node, exported)
    absent = HealthFinding(
        source="exporter",
        state=State.WARNING,
        text=f"it lists {len(exported)} of the node's {len(exported) + len(gpus)} GPUs, and not this one",
        next_step="Look for the GPU with lspci, and for XID 79 in the kernel log.",
        key=_ABSENT,
    )
    for card in exported:
        card.gpu = replace(card.gpu, vendor=card.gpu.vendor or node.vendor, model=card.gpu.model or node.model)
    return [*exported, *(Observation(gpu, findings=[absent] if exported else []) for gpu in gpus)]


def _is_suspect(card: Observation) -> bool:
    """Whether its evidence is of a kind for which a device plugin withdraws a GPU."""
    return card.state is State.UNHEALTHY or any(
        finding.key == _ABSENT or (finding.xid is not None and finding.xid not in IGNORED_BY_PLUGIN)
        for finding in card.findings
    )


def _are_holders_known(node: GpuNode, running: Sequence[Pod], cards: Sequence[Observation]) -> bool:
    """Only when every GPU that a pod requests is shown with that pod. With sharing, a card shows one pod of many."""
    if node.source.dra and node.source.dra.unknown and any(pod.has_claims for pod in running):
        return False
    shown = [name for card in cards for name in card.workload] if node.sharing == "none" else []
    return all(shown.count(pod.full_name) >= gpu_count(pod) for pod in running)
