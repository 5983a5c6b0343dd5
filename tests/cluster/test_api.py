"""The client against a real server: its throttling, its credentials, and its judgement of names and selectors."""

import gc
import json
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gpuwb
from gpuwb.campaign.execution.launching import Launcher
from gpuwb.campaign.planning.plan import PlanData, Step
from gpuwb.campaign.planning.stored import offer_plan
from gpuwb.cluster.client.api import CONFIG_MAPS, JOBS, NODES, Api
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.objects import ConfigMap, Named
from gpuwb.cluster.client.quantities import amount
from gpuwb.cluster.client.selectors import parse_selector
from gpuwb.cluster.install.resources import path_of
from gpuwb.cluster.install.workloads import Workload, schedule_manifests
from gpuwb.cluster.jobs import leases
from gpuwb.cluster.jobs.job import PodSettings, job_manifest, job_name
from gpuwb.cluster.nodes.node_labels import running_labels, set_running
from gpuwb.cluster.nodes.queries import each_node
from gpuwb.cluster.results.events import announce
from gpuwb.cluster.results.record_store import deposit_for_runner
from gpuwb.model.gpus.selection import Inventory
from gpuwb.model.names import run_id, shorten
from gpuwb.model.results.cases import Backend, Case
from gpuwb.model.results.events import Dialect
from gpuwb.model.results.records import Gpu
from gpuwb.model.results.verdicts import Verdict
from tests.waiting import wait_for

FLOW = "/apis/flowcontrol.apiserver.k8s.io/v1"


def test_writes_that_the_server_throttles_are_retried_and_none_is_lost(wb, node, view, tmp_path):
    names = [node(gpus=1, exporter=False) for _ in range(24)]
    operator = view.workbench_with("gpuwb-operator", tmp_path)
    (account,) = (path.stem for path in tmp_path.glob("user-*.kubeconfig"))
    limited = {"nominalConcurrencyShares": 1, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
    rule = {
        "subjects": [{"kind": "ServiceAccount", "serviceAccount": {"name": account, "namespace": "gpuwb"}}],
        "resourceRules": [{"verbs": ["patch"], "apiGroups": [""], "resources": ["nodes"], "clusterScope": True}],
    }
    schema = {"priorityLevelConfiguration": {"name": account}, "matchingPrecedence": 100, "rules": [rule]}
    view.api.create(
        f"{FLOW}/prioritylevelconfigurations",
        {"metadata": {"name": account}, "spec": {"type": "Limited", "limited": limited}},
    )
    view.api.create(f"{FLOW}/flowschemas", {"metadata": {"name": account}, "spec": schema})
    rounds = iter(range(100))

    def was_throttled():
        value = str(next(rounds))
        assert set(operator.label(names, {"round": value})["result"]) == {"changed"}
        assert {view.labels(name)["round"] for name in names} == {value}
        lines = view.api.send("GET", "/metrics").data.decode().splitlines()
        return any(
            line.startswith("apiserver_flowcontrol_rejected_requests_total") and account in line for line in lines
        )

    wait_for(was_throttled)


def test_a_listing_in_compressed_pages_is_read_whole(view):
    path, query = CONFIG_MAPS.path("default"), {"labelSelector": "paged", "limit": 2}
    texts = {f"paged-{number}": str(number) * 100_000 for number in range(5)}
    for name, text in texts.items():
        view.api.create(path, {"metadata": {"name": name, "labels": {"paged": ""}}, "data": {"text": text}})
    encoding = view.api.send("GET", path, query=query).headers["Content-Encoding"]
    listed = view.api.items(path, ConfigMap, query)
    view.api.send("DELETE", path, query={"labelSelector": "paged"})
    assert (encoding, {one.metadata.name: one.data["text"] for one in listed}) == ("gzip", texts)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_table_of_nodes_leaves_pythons_garbage_collector_as_it_was(wb, is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        wb.nodes()
        with pytest.raises(gpuwb.UsageError, match="not a label selector"):
            wb.nodes("a b c")
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_a_missing_object_keeps_nothing_of_its_callers_in_memory(view):
    def look():
        held = {"a listing"}
        assert view.api.find(CONFIG_MAPS.path("default", "absent"), Named) is None
        return weakref.ref(held)

    gc.disable()
    try:
        assert look()() is None
    finally:
        gc.enable()


def test_a_refused_token_is_fetched_anew(sandbox, tmp_path):
    settings = yaml.safe_load(sandbox.kubeconfig.read_text())
    good = settings["users"][0]["user"]["token"]
    token = tmp_path / "token.json"

    def issue(value):
        kind = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential"}
        token.write_text(
            json.dumps({**kind, "status": {"token": value, "expirationTimestamp": "2999-01-01T00:00:00Z"}})
        )

    plugin = {"command": sys.executable, "args": ["-c", f"print(open({str(token)!r}).read())"]}
    settings["users"][0]["user"] = {"exec": {"apiVersion": "client.authentication.k8s.io/v1", **plugin}}
    (tmp_path / "kubeconfig").write_text(json.dumps(settings))
    issue("revoked")
    wb = gpuwb.connect(kubeconfig=tmp_path / "kubeconfig")
    with pytest.raises(gpuwb.ClusterError, match="does not accept the credentials"):
        wb.pods("default")
    issue(good)
    with ThreadPoolExecutor(2) as pool:
        assert all("pod" in table for table in pool.map(wb.pods, ["default"] * 2))


@pytest.mark.parametrize(
    ("text", "context", "cause"),
    [
        (None, None, "no cluster is configured"),
        ("users: [secret", None, "is malformed"),
        ("", "gpuwb-sandbx", "Did you mean"),
    ],
)
def test_a_bad_kubeconfig_is_a_usage_error_that_quotes_no_secret(sandbox, tmp_path, text, context, cause):
    if text is not None:
        (tmp_path / "kubeconfig").write_text(text or sandbox.kubeconfig.read_text())
    with pytest.raises(gpuwb.UsageError, match=cause) as raised:
        gpuwb.connect(context, kubeconfig=tmp_path / "kubeconfig")
    assert "[secret" not in str(raised.value)


def dns_names(least, most):
    part = st.from_regex(r"[a-z0-9]([a-z0-9-]{0,4}[a-z0-9])?", fullmatch=True)
    stretched = st.tuples(st.lists(part, min_size=1, max_size=3), st.integers(least, most))
    return stretched.map(lambda drawn: (".".join(drawn[0]) * most)[: drawn[1] - 1].rstrip(".-") + "z")


NODE_NAMES = dns_names(1, 70) | dns_names(245, 253)
CAMPAIGNS = dns_names(1, 28).map(lambda name: name.replace(".", "-"))
RECIPES = st.tuples(st.text("aZ0_.-", max_size=4), st.integers(0, 61)).map(lambda d: f"R{(d[0] * 61)[: d[1]]}9")


class DryRun(Api):
    """Has the server check each write and store none."""

    def send(self, method, path, *, query=None, **more):
        checked = {} if method == "GET" else {"dryRun": "All", "fieldValidation": "Strict"}
        return super().send(method, path, query={**(query or {}), **checked}, **more)


@pytest.fixture(scope="module")
def dry(sandbox):
    sandbox.api.create(NODES.path(), {"metadata": {"name": "dry", "labels": {"a": "1", "b.c/d": "x", "in": ""}}})
    yield Cluster(DryRun(sandbox.api.credentials), "gpuwb")
    sandbox.api.delete(NODES.path(name="dry"))


# Each example is eight requests.
@settings(max_examples=settings.default.max_examples // 4)
@given(NODE_NAMES, CAMPAIGNS, RECIPES, st.sampled_from(Dialect), st.integers(0, 1023))
@example("n" * 253, "c" * 28, "R" * 63, Dialect.AMD, 1023)
def test_any_legal_names_give_objects_that_the_server_takes(dry, name, campaign, recipe, dialect, index):
    known = (Gpu(index=index, uuid="GPU-1", kfd_id="35824"),)
    step = Step(node=name, cases=(Case(recipe=recipe),), inventory=Inventory(count=1, known=known), dialect=dialect)
    plan = PlanData(
        campaign=campaign, context="c", device=Backend.SIM, on_gpus=True, steps=(step,), recipes={recipe: {}}
    )
    payload = Launcher(dry, plan, None).payload(step, None)
    record = payload.specs[0].untested(Verdict.SKIPPED, "a dry run")
    assert offer_plan(dry, plan) is plan
    assert leases.acquire(dry, payload)
    assert dry.api.create(dry.path(JOBS), job_manifest(payload, PodSettings(image="i"), {}, plan.tolerations))
    assert deposit_for_runner(dry, record) is record
    announce(dry, record, dialect, {"kind": "Node", "name": name})
    set_running(dry.api, "dry", payload.job, running_labels(dialect, recipe, [index]))


@given(NODE_NAMES, RECIPES, st.sampled_from(Dialect), st.data())
def test_names_that_differ_in_one_place_stay_different(name, recipe, dialect, data):
    def changed(text):
        at = data.draw(st.integers(0, len(text) - 1))
        return text[:at] + "q" * (text[at] != "q") + "w" * (text[at] == "q") + text[at + 1 :]

    other = changed(name)
    assert shorten(name) != shorten(other)
    assert job_name("c", name) != job_name("c", other)
    assert run_id("c", name, 1) != run_id("c", other, 1)
    ours, theirs = (running_labels(dialect, text, [1, 10]) for text in (recipe, changed(recipe)))
    assert len({*ours, *theirs}) == 2 * len(ours)


KEYS = st.sampled_from(["a", "b.c/d", "in", "z", "a/b/c", "-a", "é", "a" * 64])
VALUES = st.sampled_from(["", "1", "0", "2", "x", "in", "-1", "1_0", "x y", "9" * 20])
TERMS = st.one_of(
    st.tuples(st.sampled_from(["", "!", "! "]), KEYS),
    st.tuples(KEYS, st.sampled_from(["=", "==", " != ", ">", "\t<", "=!"]), VALUES),
    st.tuples(
        KEYS, st.sampled_from([" in (", " notin(", "in ("]), st.lists(VALUES, max_size=2).map(",".join), st.just(")")
    ),
    st.lists(st.sampled_from([*" ,()!=<a1", "in", "notin"]), max_size=5),
).map("".join)


@given(st.lists(TERMS, min_size=1, max_size=2).map(",".join))
@example("a>0")
@example("a=1,")
@example(" ")
def test_a_selector_means_what_it_means_to_the_server(dry, text):
    try:
        served = "dry" in {item.metadata.name for item in each_node(dry.api, text)}
    except gpuwb.UsageError:
        with pytest.raises(gpuwb.UsageError, match="is not a label selector"):
            parse_selector(text)
    else:
        assert parse_selector(text)(dry.api.get(NODES.path(name="dry"), Named).metadata.labels) == served


@given(st.from_regex(r"\+?([0-9]{1,3}\.?|[0-9]?\.[0-9]{1,3})([numkMG]|[KMG]i|[eE][+-]?[0-9])?", fullmatch=True))
def test_a_quantity_is_worth_the_same_as_the_server_rewrites_it(dry, text):
    answer = dry.api.send("POST", NODES.path(), body={"metadata": {"name": "q"}, "status": {"capacity": {"cpu": text}}})
    # The server rounds up to a thousandth.
    assert amount(answer.json()["status"]["capacity"]["cpu"]) == pytest.approx(amount(text), abs=0.0011)
    assert (amount(text) > 0) == bool(re.search("[1-9]", re.split("[eE]", text)[0]))


CRON_PARTS = st.from_regex(r"(\*|\?|[0-9]{1,2}|jan|MON)(-([0-9]{1,2}|fri))?(/[0-9])?(,[0-7])?", fullmatch=True)


@given(CRON_PARTS, st.integers(0, 4))
def test_a_schedule_that_gpuwb_prints_is_one_that_the_server_takes(dry, part, place):
    cron = " ".join(part if at == place else "*" for at in range(5))
    workload = Workload(name="a", namespace="gpuwb", image="c", storage="1Gi")
    try:
        job = schedule_manifests(workload, [], cron=cron, time_zone="Etc/UTC", deadline_s=1)[-1]
    except gpuwb.UsageError:
        return
    assert dry.api.create(path_of(job).rpartition("/")[0], job)
