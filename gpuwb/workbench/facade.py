"""The workbench: one object for everything that an administrator does with a cluster's GPUs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec.structs import replace

from gpuwb.campaign.execution.garbage_collection import CLEANUP_COLUMNS, clean_up
from gpuwb.campaign.execution.preview import previewed
from gpuwb.campaign.planning.listing import CAMPAIGN_COLUMNS, campaign_rows
from gpuwb.campaign.planning.planner import plan_local, plan_nodes
from gpuwb.cluster.client import keys
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.install.resources import install
from gpuwb.cluster.jobs.job import RETENTION_S
from gpuwb.cluster.nodes import queries
from gpuwb.cluster.nodes.inventory import describe
from gpuwb.cluster.nodes.tenants import Tenants
from gpuwb.config.options import Options
from gpuwb.errors import UsageError
from gpuwb.files.fields import build
from gpuwb.health.fleet import pods_for_health
from gpuwb.lifecycle.labelling import LABEL_COLUMNS, Relabelling, relabel
from gpuwb.lifecycle.pruning import prune
from gpuwb.lifecycle.statuses import read_statuses
from gpuwb.model.nodes.taints import parse_taint
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.events import EVENT_COLUMNS, event_rows
from gpuwb.model.results.rows import RESULT_COLUMNS
from gpuwb.runner.engine.run import list_gpus
from gpuwb.workbench.analyses import Analyses
from gpuwb.workbench.cards import CARD_COLUMNS, card_rows
from gpuwb.workbench.console import Consoles
from gpuwb.workbench.diagnosis import Diagnosis
from gpuwb.workbench.guarding import Guarding
from gpuwb.workbench.handles.campaigns import Campaign, Plan, cancelling, stored_plan
from gpuwb.workbench.handles.launch import Launch
from gpuwb.workbench.handles.results import Result
from gpuwb.workbench.measurements import Measuring
from gpuwb.workbench.nodes import node_table
from gpuwb.workbench.offline import case_frame
from gpuwb.workbench.options.campaign import Nodes, chosen_nodes, load_config, parse_options, request_for
from gpuwb.workbench.options.connection import Connection
from gpuwb.workbench.options.frames import frame
from gpuwb.workbench.options.notifying import Urls, receivers_for
from gpuwb.workbench.options.times import When
from gpuwb.workbench.past_results import past_results
from gpuwb.workbench.upkeep import Upkeep

_DAY_S = 24 * 3600


def connect(
    context: str | None = None,
    namespace: str | None = None,
    *,
    kubeconfig: str | Path | None = None,
    image: str | None = None,
    pull_secrets: str | Sequence[str] = (),
    runtime_class: str | None = None,
) -> "Workbench":
    """A workbench on a cluster, found as kubectl finds it. The last three settings shape the tests' pods."""
    cluster = Cluster.open(context or None, namespace, kubeconfig)
    return Workbench(Connection(cluster, image, _texts(pull_secrets, "pull_secrets"), runtime_class or None))


def local() -> "Workbench":
    """A workbench on this machine, with no cluster involved."""
    return Workbench(Connection())


class Workbench(Analyses, Consoles, Diagnosis, Guarding, Measuring, Upkeep):
    """Made by `gpuwb.connect` or `gpuwb.local`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __repr__(self) -> str:
        cluster = self._connection.remote
        where = f"context {cluster.context}, namespace {cluster.namespace}" if cluster else "this machine"
        return f"<Workbench on {where}>"

    def nodes(self, selector: str | None = None) -> pd.DataFrame:
        """A row for each GPU node, with the status of its worst GPU."""
        return node_table(self._connection, selector)

    def gpus(self, selector: str | None = None, *, device: str = "cuda") -> pd.DataFrame:
        """A row for each GPU, with its status. `device` is for this machine."""
        history = self._connection.synced_history()
        if cluster := self._connection.remote:
            nodes = list(queries.gpu_nodes(cluster.api, selector))
            statuses = [*read_statuses(cluster, nodes, self._connection.sources(), most_scrapes=None).by_node.values()]
        else:
            statuses = [self._machine_status(device, list_gpus(build(Backend, device, "device")))]
        return frame(card_rows(statuses, history.latest_verdicts()), CARD_COLUMNS)

    def pods(self, namespace: str | None = None, selector: str | None = None) -> pd.DataFrame:
        """A row for each pod, with the GPUs that it requests. By default, of every namespace."""
        return frame(queries.pod_rows(self._connection.cluster.api, namespace, selector), queries.POD_COLUMNS)

    def kubernetes_events(self, namespace: str | None = None) -> pd.DataFrame:
        """A row for each Event that Kubernetes holds now, of any kind. By default, of every namespace."""
        return frame(
            queries.kubernetes_event_rows(self._connection.cluster.api, namespace), queries.KUBERNETES_EVENT_COLUMNS
        )

    def events(self, namespaces: str | Sequence[str] = ()) -> pd.DataFrame:
        """Sync, then list every test Event ever collected: from our namespace, AMD's and `namespaces`."""
        history = self._connection.synced_history(_texts(namespaces, "namespaces"))
        return frame((row for event in history.events() for row in event_rows(event)), EVENT_COLUMNS)

    def history(
        self,
        node: Nodes | None = None,
        uuid: str | None = None,
        campaign: str | None = None,
        *,
        since: When = None,
        verdict: str | Sequence[str] = (),
        limit: int | None = None,
    ) -> pd.DataFrame:
        """Sync, then list a row for each GPU of each run, oldest first.

        `since` takes a date, a time, or a duration back such as "7d". `limit` keeps only so many of the latest rows.
        """
        return frame(past_results(self._connection, node, uuid, campaign, since, verdict, limit), RESULT_COLUMNS)

    def config(self, source: str | Path, node: str | None = None, trigger: str = "manual") -> pd.DataFrame:
        """The test cases that would apply, from a file or from the live configmap/NAME."""
        return case_frame(load_config(source, self._connection.read_live_config), node, trigger)

    def plan(self, recipe: str | Path | None = None, **options: Any) -> Plan:
        """Which nodes a campaign would test, in what order, and why not the others. It changes nothing.

        The options are the flags of `gpuwb run`, with `_` for `-`. `nodes` takes names or a DataFrame.
        """
        chosen = parse_options(Options, {"recipe": recipe, **options}, self._connection)
        request = request_for(chosen, self._connection.read_live_config)
        receivers_for(self._connection, chosen.notify)
        cluster = self._connection.remote
        if cluster is None and (chosen.pod_patch or chosen.requests):
            raise UsageError("a local run has no pod, and takes no pod patch or requests")
        if cluster is None:
            return Plan(Launch(self._connection, plan_local(request), notify=chosen.notify))
        settings = self._connection.pod_settings(chosen.pod_patch, chosen.requests, any_image=True)
        nodes = queries.choose_nodes(cluster.api, request.nodes, request.selector)
        gpu_nodes = list(filter(None, map(describe, nodes)))
        pods = pods_for_health(cluster.api, ())
        statuses = read_statuses(cluster, gpu_nodes, self._connection.sources(), pods).by_node
        request = replace(request, route=self._connection.route())
        tenants = Tenants(pods)
        planned = previewed(cluster, plan_nodes(cluster, request, nodes, tenants, statuses), nodes, tenants, settings)
        own: dict[str, Any] = {"notify": chosen.notify, "pod_patch": chosen.pod_patch, "requests": chosen.requests}
        return Plan(Launch(self._connection, planned, **own))

    def test(self, recipe: str | Path | None = None, *, detach: bool = False, **options: Any) -> Campaign:
        """Plan a campaign with the options of `plan`, and start it in the background."""
        return self.plan(recipe, **options).start(detach=detach)

    def retest(self, nodes: Nodes | None = None, *, release: bool = False, **options: Any) -> Campaign:
        """Run what failed, and `acceptance`, on whole nodes. With `release`, release each on which every GPU passes."""
        return self.test(nodes=nodes, retest=True, release=release, **options)

    def fabric(self, nodes: Nodes | None = None, *, leaf_label: str | None = None, **options: Any) -> Campaign:
        """Test the fabric between nodes, in the background. Its result has a row for each node and rail."""
        return self.test(nodes=nodes, fabric=True, leaf_label=leaf_label, **options)

    def campaigns(self) -> pd.DataFrame:
        """A row for each campaign that the cluster holds, whoever started it: the unfinished first, then the newest."""
        return frame(campaign_rows(self._connection.cluster), CAMPAIGN_COLUMNS)

    def attach(
        self,
        campaign: str | None = None,
        *,
        notify: Urls = (),
        pod_patch: str | Path | None = None,
        accept: str | Sequence[str] = (),
    ) -> Campaign:
        """Resume a campaign, from any machine: nodes still waiting are started, and none is repeated."""
        return stored_plan(self._connection, campaign, notify=notify, pod_patch=pod_patch, accept=accept).start()

    def cancel(self, campaign: str | None = None) -> Result:
        """Stop a campaign, whoever started it, and wait until nothing of it is left on the nodes."""
        return cancelling(self._connection, campaign).wait()

    def cleanup(self) -> pd.DataFrame:
        """Clear what killed runners and clients left behind, and record those runs. Running tests are left alone."""
        rows = clean_up(self._connection.cluster)
        self._connection.synced_history()
        return frame(rows, CLEANUP_COLUMNS)

    def prune(self, days: float = RETENTION_S / _DAY_S, *, dry_run: bool = False) -> pd.DataFrame:
        """Delete from the cluster the old records that this history holds. Returns a row for each."""
        if not 0 <= days <= 36500:
            raise UsageError(f"days cannot be {days}")
        cluster = self._connection.cluster
        statuses = read_statuses(cluster, list(queries.gpu_nodes(cluster.api)), self._connection.sources())
        gone = prune(statuses, self._connection.history(), age_s=days * _DAY_S, dry_run=dry_run)
        rows = (
            {"name": item.name, "node": item.annotations.get(keys.NODE), "created": item.creation_timestamp}
            for item in gone
        )
        return frame(rows, ("name", "node", "created"))

    def label(
        self,
        nodes: Nodes | None = None,
        labels: Mapping[str, str | None] | None = None,
        *,
        selector: str | None = None,
        remove: str | Sequence[str] = (),
        taint: str | Sequence[str] = (),
        untaint: str | Sequence[str] = (),
        dry_run: bool = False,
    ) -> pd.DataFrame:
        """Set and remove labels and taints on named nodes, a DataFrame's, or a selector's. Returns a row for each."""
        change = Relabelling(
            labels=build(dict[str, str | None], dict(labels or {}), "labels") | dict.fromkeys(_texts(remove, "remove")),
            add_taints=[parse_taint(text) for text in _texts(taint, "taint")],
            remove_taints=[parse_taint(text) for text in _texts(untaint, "untaint")],
        )
        api = self._connection.cluster.api
        chosen = chosen_nodes(api, nodes, selector)
        return frame(relabel(api, chosen, change, dry_run=dry_run), LABEL_COLUMNS)

    def install(self, exporter_namespaces: str | Sequence[str] = ()) -> pd.DataFrame:
        """Make the namespace, the runner's rights and the policies that confine it. Doing so again is harmless."""
        cluster = self._connection.cluster
        made = install(cluster.api, cluster.namespace, _texts(exporter_namespaces, "exporter_namespaces"))
        rows = ({"kind": item["kind"], **item["metadata"]} for item in made)
        return frame(rows, ("kind", "namespace", "name"))


def connection_of(workbench: Workbench) -> Connection:
    """For the rest of the package. A property would be public."""
    return workbench._connection


def _texts(given: str | Sequence[str], name: str) -> tuple[str, ...]:
    return tuple(filter(None, build(tuple[str, ...], given, name)))
