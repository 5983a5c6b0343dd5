"""The part of a workbench that says which GPU is faulty."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from html import escape
from pathlib import Path

import pandas as pd

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.api import Api
from gpuwb.cluster.client.objects import Pod
from gpuwb.cluster.jobs import pre_start
from gpuwb.cluster.nodes import queries
from gpuwb.cluster.nodes.inventory import GpuNode, describe
from gpuwb.cluster.nodes.node_labels import status_of
from gpuwb.cluster.nodes.tenants import UNFINISHED, Tenants
from gpuwb.errors import ClusterError, UsageError
from gpuwb.files.fields import build
from gpuwb.files.text import printable
from gpuwb.health.fleet import FleetReader, Sources
from gpuwb.health.rules.findings import HEALTH_COLUMNS, GpuHealth, HealthFinding, NodeHealth, State, health_rows
from gpuwb.health.saved import read_saved
from gpuwb.health.sources.machine import read_machine
from gpuwb.health.triage import Assessment, Past, Suspect, assess, gpu_name
from gpuwb.history.database import HistoryError
from gpuwb.model.nodes.status import NodeTestStatus
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.records import Gpu
from gpuwb.views.html.rendering import with_code
from gpuwb.workbench.options.campaign import Nodes, node_names
from gpuwb.workbench.options.connection import Connection
from gpuwb.workbench.options.frames import frame

_log = logging.getLogger(__name__)

_MOST_PROBLEMS = 5
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))

# A heading, and its lines as a label and a text.
_Section = tuple[str, list[tuple[str, str]]]


def read_health(*paths: str | Path) -> pd.DataFrame:
    """A row for each GPU in saved metrics pages, kernel logs, `nvidia-smi -q -x` and `dcgmi diag -j`."""
    return frame(health_rows(read_saved(paths)), HEALTH_COLUMNS)


class Triage:
    """What is wrong with one node, and what to do. It shows itself in a terminal and in a notebook."""

    def __init__(self, assessment: Assessment, where: str, now: datetime, node_notes: Sequence[str] = ()) -> None:
        self._assessment, self._where, self._now, self._node_notes = assessment, where, now, node_notes

    @property
    def state(self) -> str:
        return self._assessment.state.value

    @property
    def next_step(self) -> str:
        return self._assessment.next_step

    @property
    def gpus(self) -> pd.DataFrame:
        """A row for each GPU, as in `health`, with open test failures among the findings."""
        past = {
            suspect.health: {"since": suspect.since, "episodes": suspect.earlier, "past": list(suspect.episodes)}
            for suspect in self._assessment.suspects
        }
        gpus = self._assessment.gpus
        rows = (row | past.get(gpu, {}) for gpu, row in zip(gpus, health_rows(gpus), strict=True))
        return frame(rows, (*HEALTH_COLUMNS, "since", "episodes", "past"))

    def __repr__(self) -> str:
        return "\n\n".join(
            "\n".join([printable(heading), *(f"  {label:<10} {printable(text)}" for label, text in lines)])
            for heading, lines in self._sections()
        )

    def _repr_html_(self) -> str:
        cell = "text-align: left; vertical-align: top"
        sections = (
            f"<p><strong>{with_code(heading)}</strong></p><table>"
            + "".join(
                f'<tr><th style="{cell}; white-space: nowrap">{label}</th><td style="{cell}">{escape(text)}</td></tr>'
                for label, text in lines
            )
            + "</table>"
            for heading, lines in self._sections()
        )
        # The classes keep MathJax away from dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(sections)}</div>'

    def _sections(self) -> Iterator[_Section]:
        found = self._assessment
        counts = ((sum(gpu.state is state and gpu.gpu != Gpu() for gpu in found.gpus), state) for state in State)
        lines = [("GPUs", ", ".join(f"{count} {state}" for count, state in counts if count) or "none is identified")]
        lines += [("Node", "; ".join(self._node_notes))] if self._node_notes else []
        lines += _labelled("GPU pods", found.pods) + _labelled("Silent", found.problems)
        yield f"{found.node} ({self._where}): {found.state}", lines
        for suspect in found.suspects:
            yield f"{gpu_name(suspect.health.gpu)}: {suspect.health.state}", self._lines(suspect)
        yield f"Next step: {found.next_step}", []

    def _lines(self, suspect: Suspect) -> list[tuple[str, str]]:
        health, gpu = suspect.health, suspect.health.gpu
        names = {"UUID": gpu.uuid, "Serial": gpu.serial, "PCI": gpu.pci, "Model": gpu.model}
        evidence = [f"{item.source}: {item.text} [{self._age(item, suspect.since)}]" for item in health.findings]
        unrecorded = "not known, since the GPU has no UUID" if suspect.earlier is None else "nothing in this history"
        before = [f"yes, {suspect.earlier} in all", *suspect.episodes] if suspect.earlier else [unrecorded]
        return [
            *([] if gpu == Gpu() else [(label, name or "unknown") for label, name in names.items()]),
            *_labelled("Evidence", evidence),
            *_labelled("Held by", health.workload or [_no_holder(health)]),
            *_labelled("Before", before),
            ("Last test", suspect.last_test or "none in this history"),
        ]

    def _age(self, finding: HealthFinding, since: datetime | None) -> str:
        time = finding.time or since
        if time is None:
            return "shown now; the source does not say since when"
        seconds = max(0, int((self._now - time).total_seconds()))
        unit, length = next((pair for pair in _UNITS if seconds >= 2 * pair[1]), _UNITS[-1])
        return f"{'' if finding.time else 'first seen '}{seconds // length} {unit} ago"


class Diagnosis:
    _connection: Connection

    def health(
        self, selector: str | None = None, *, nodes: Nodes | None = None, device: str = "cuda", **sources: object
    ) -> pd.DataFrame:
        """A row for each GPU, with what the health sources say. `device` is for a local workbench.

        Sources: prometheus (a URL), exporter_selector, exporter_port, requests_per_second.
        """
        chosen = self._sources(sources)
        if cluster := self._connection.remote:
            found = list(filter(None, map(describe, queries.choose_nodes(cluster.api, node_names(nodes), selector))))
            healths = FleetReader(cluster.api, chosen).read(found, _pods(cluster.api, found))
        elif selector or nodes is not None or chosen != Sources():
            raise UsageError("nodes, selectors, exporters and Prometheus need a cluster, and this workbench is local")
        else:
            healths = [read_machine(build(Backend, device, "device"))]
        _warn_of_silences(healths)
        return frame(health_rows(gpu for health in healths for gpu in health.gpus), HEALTH_COLUMNS)

    def triage(self, node: str | None = None, *, device: str = "cuda", **sources: object) -> Triage:
        """Which of a node's GPUs is faulty, the evidence, who is affected and one next step. It changes nothing."""
        cluster, chosen = self._connection.remote, self._sources(sources)
        if cluster is None:
            health = read_machine(build(Backend, device, "device"))
            if node not in (None, health.node):
                raise UsageError(f"this workbench is local to {health.node}, and cannot look at {node}")
            return Triage(self._assess(health, [], None), "this machine", datetime.now(UTC))
        if not node:
            raise UsageError("name the node to triage")
        found = describe(queries.choose_nodes(cluster.api, [node], None)[0])
        if found is None:
            raise UsageError(f"node {node} of context {cluster.context} has no GPU resource or GPU label")
        pods = _pods(cluster.api, [found])
        (health,) = FleetReader(cluster.api, chosen).read([found], pods)
        holders = sorted(pod.full_name for pod in Tenants(pods).holders(node))
        assessment = self._assess(health, holders, status_of(found.source))
        return Triage(assessment, f"context {cluster.context}", cluster.api.now(), _node_notes(found))

    def _sources(self, given: dict[str, object]) -> Sources:
        return build(Sources, self._connection.defaults_for(Sources) | given, "the health sources")

    def _assess(self, health: NodeHealth, pods: list[str], node_status: NodeTestStatus | None) -> Assessment:
        try:
            history = self._connection.synced_history()
            if node_status is None:
                # A lone machine has no Node to remember its open failures.
                node_status = NodeTestStatus()
                runs = list(dict.fromkeys(row["run"] for row in history.results(nodes=[health.node])))
                uuids = {gpu.gpu.uuid for gpu in health.gpus}
                for record in sorted(history.records(runs), key=lambda record: record.finished):
                    if any(result.gpu.uuid and result.gpu.uuid in uuids for result in record.gpus):
                        node_status = node_status.after(record, len(health.gpus))
            cards = [latest.gpu for latest in history.latest_verdicts()]
            past = Past(node_status, cards, history.entries(), lambda uuid: history.results(uuid=uuid))
        except (HistoryError, ClusterError) as error:
            _log.warning("%s. Triage goes on without the history.", error)
            past = Past(node_status or NodeTestStatus(), (), (), lambda _: [])
        return assess(health, pods, past)


def _pods(api: Api, nodes: Sequence[GpuNode]) -> list[Pod]:
    """The unfinished pods, and those that a pre-start check has ended."""
    where = f",spec.nodeName={nodes[0].name}" if len(nodes) == 1 else ""
    unfinished = queries.list_pods(api, fields=UNFINISHED + where)
    return [*unfinished, *queries.list_pods(api, labels=pre_start.LABEL, fields=f"status.phase=Failed{where}")]


def _node_notes(node: GpuNode) -> list[str]:
    """Whatever already keeps work off the node."""
    allocatable, capacity = sum(node.allocatable.values()), sum(node.capacity.values())
    notes = {
        "not Ready": not node.ready,
        "quarantined": keys.QUARANTINED in node.labels,
        "cordoned": node.source.spec.unschedulable,
        f"{allocatable} of {capacity} allocatable": allocatable < capacity,
    }
    return [note for note, holds in notes.items() if holds]


def _warn_of_silences(healths: Sequence[NodeHealth]) -> None:
    nodes_of: dict[str, list[str]] = defaultdict(list)
    for health in healths:
        for problem in health.problems:
            nodes_of[problem].append(health.node)
    commonest = sorted(nodes_of.items(), key=lambda item: -len(item[1]))
    for problem, (first, *others) in commonest[:_MOST_PROBLEMS]:
        _log.warning("%s%s: %s", first, f" and {len(others)} more" if others else "", printable(problem))
    if rest := commonest[_MOST_PROBLEMS:]:
        _log.warning("%d more health sources did not answer: see each row's findings", len(rest))


def _labelled(label: str, texts: Sequence[str]) -> list[tuple[str, str]]:
    return [("" if place else label, text) for place, text in enumerate(texts)]


def _no_holder(health: GpuHealth) -> str:
    return "nobody" if health.workload_known else "not known"
