"""A test yields to tenants and to other tests, and has no more rights than it needs."""

import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import pairwise

import msgspec
import pytest
import yaml
from msgspec.structs import replace

import gpuwb
from gpuwb.campaign.planning.planner import plan_nodes
from gpuwb.cluster.client import objects
from gpuwb.cluster.client.api import Api, ApiError
from gpuwb.cluster.client.objects import ConfigMap
from gpuwb.cluster.install.resources import path_of
from gpuwb.cluster.nodes.queries import choose_nodes
from gpuwb.cluster.nodes.tenants import Tenants
from gpuwb.cluster.results.record_store import open_record
from gpuwb.config.options import Options
from gpuwb.workbench.options.campaign import request_for
from tests.clusters import View, by_gpu, reasons, verdicts
from tests.commands import gpuwb as run
from tests.sandbox.pods import Pod, tenant_container
from tests.waiting import wait_for


def test_the_pod_is_placed_by_the_scheduler_and_yields_to_everyone(wb, node, view):
    name = node(faults={0: "hang"})
    campaign = wb.test("mem", nodes=name)
    view.under_test(name)
    (job,), (pod,) = view.of(name, "jobs"), view.of(name, "pods")
    assert not {"nodeName", "hostIPC"} & job["spec"]["template"]["spec"].keys()
    assert '"key": "metadata.name"' in json.dumps(pod["spec"]["affinity"])
    assert pod["spec"]["priority"] < -1000
    assert (pod["spec"]["preemptionPolicy"], pod["spec"]["terminationGracePeriodSeconds"]) == ("Never", 5)
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert view.running_labels(name) == ["gpuwb/gpu_health_check.mem"]
    campaign.cancel()


def test_a_part_busy_node_has_only_its_idle_gpus_tested(wb, node, tenant):
    name = node(gpus=4)
    pod = tenant(name, gpus=1).running()
    result = wb.test("mem", nodes=name).wait()
    assert sorted(verdicts(result)) == ["pass", "pass", "pass", "skipped"]
    assert f"in use by default/{pod.name}" in reasons(result)
    assert sorted(result.table()["gpu"]) == [0, 1, 2, 3]
    for needs_all in ({"recipe": "pcie"}, {"recipe": "mem", "gpus": "0"}):
        assert "needs the whole node idle" in wb.plan(nodes=name, **needs_all).table()["reason"][0]
    assert pod.status()["phase"] == "Running"


def test_a_shared_node_is_tested_only_when_wholly_idle_and_by_its_cards(wb, sandbox, node, tenant):
    name = node(gpus=2, replicas=3)
    pod = tenant(name, gpus=1).running()
    assert verdicts(wb.test("mem", nodes=name).wait()) == ["skipped", "skipped"]
    campaign = wb.test("mem", nodes=name, wait=120)
    wait_for(lambda: "whole node idle" in campaign.progress()["detail"][0])
    sandbox.api.delete(pod.path)
    assert verdicts(campaign.wait()) == ["pass", "pass"]


def test_a_busy_node_is_skipped_when_the_wait_is_over(wb, node, tenant):
    name = node(gpus=1)
    tenant(name).running()
    assert verdicts(wb.test("mem", nodes=name, wait=1).wait()) == ["skipped"]


def test_busy_nodes_do_not_hold_up_an_idle_one_that_comes_after_them(wb, node, tenant):
    busy, idle = [node(gpus=1, name=f"queue-{number:02}") for number in range(20)], node(gpus=1, name="queue-last")
    for pod in [tenant(name) for name in busy]:
        pod.running()
    campaign = wb.test("mem", nodes=[*busy, idle], wait=600, max_nodes=1)
    wait_for(lambda: list(campaign.progress().set_index("node").loc[[idle], "verdict"]) == ["pass"])
    campaign.cancel()


def test_a_tenant_preempts_the_test_and_runs(wb, node, tenant, view):
    name = node(gpus=1, faults={0: "hang"})
    campaign = wb.test("mem", nodes=name)
    view.under_test(name)
    pod = tenant(name).running()
    result = campaign.wait()
    assert (verdicts(result), result.exit_status) == (["interrupted"], 3)
    assert "preempted" in reasons(result)
    assert [event["reason"] for event in view.events(name)] == ["TestInterrupted"]
    view.assert_clean(name)
    assert pod.status()["phase"] == "Running"


def test_a_test_gives_way_to_a_pod_that_never_preempts_and_nothing_new_starts(wb, node, tenant, view):
    name, other = node(gpus=1, faults={0: "hang"}), node(gpus=1)
    campaign = wb.test("mem", nodes=name)
    view.under_test(name)
    too_big, pod = tenant(name, gpus=2, schedulerName="volcano"), tenant(name, schedulerName="volcano")
    result = campaign.wait()
    assert (verdicts(result), reasons(result)) == (
        ["interrupted"],
        f"the test was stopped to free its GPUs for the pending pod default/{pod.name}",
    )
    view.assert_clean(name)
    again = wb.test("mem", nodes=[name, other]).wait().table().set_index("node")
    assert (again["verdict"][name], again["verdict"][other]) == ("skipped", "pass")
    assert pod.read()
    assert too_big.read()


def test_twenty_campaigns_aimed_at_one_node_all_finish_and_never_overlap(wb, node, view):
    name = node(gpus=1)
    with ThreadPoolExecutor(20) as pool:
        results = list(pool.map(lambda _: gpuwb.connect().test("mem", nodes=name).wait(), range(20)))
    assert [verdicts(result) for result in results] == [["pass"]] * 20
    stored = view.api.items(view.path("configmaps"), ConfigMap, {"labelSelector": f"gpuwb/node={name}"})
    spans = sorted((record.started, record.finished) for record in map(open_record, stored))
    assert len(spans) == 20
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))
    view.assert_clean(name)


@pytest.mark.parametrize("last_read", ["leases", "jobs"])
def test_a_sweep_spares_a_test_that_starts_between_two_of_its_reads(wb, node, view, monkeypatch, last_read):
    name, send, may_start = node(gpus=1, faults={0: "hang"}), Api.send, threading.Event()

    def interleaved(api, method, path, **more):
        if method == "POST" and path.endswith("/jobs"):
            assert may_start.wait(60)
        try:
            return send(api, method, path, **more)
        finally:
            if threading.current_thread() is threading.main_thread() and f"/{last_read}/" in path:
                may_start.set()
                view.under_test(name)

    monkeypatch.setattr(Api, "send", interleaved)
    campaign = wb.test("mem", nodes=name)
    wait_for(lambda: view.of(name, "leases"))
    assert name not in list(wb.cleanup()["node"])
    monkeypatch.setattr(Api, "send", send)
    assert may_start.is_set()
    assert view.of(name, "jobs")
    campaign.cancel()
    assert "cancelled" in reasons(campaign.wait())


def test_a_label_of_amds_own_runner_is_never_removed(wb, node, view):
    name = node(gpus=1, model="AMD Instinct MI300X")
    theirs = "testrunner.amd.com.gpu_health_check.mem.gpu0"
    view.patch_node(name, {"metadata": {"labels": {theirs: "running"}}})
    wb.test("mem", nodes=name).wait()
    wb.cleanup()
    assert view.running_labels(name) == [theirs]


def test_an_image_that_will_not_pull_is_an_error_and_no_failure(wb, node, view):
    name, with_sidecars = node(), node(gpus=1, replicas=2, labels={"nvidia.com/gpu.sharing-strategy": "mps"})
    table = gpuwb.connect(image="unpullable").test("mem", nodes=[name, with_sidecars]).wait(timeout=60).table()
    assert list(table["verdict"]) == ["error"] * 3
    assert all("image cannot be pulled" in reason for reason in table["reason"])
    assert "gpuwb/verdict" not in view.labels(name)
    view.assert_clean(name, with_sidecars)


def test_under_the_operators_cdi_a_withdrawn_gpu_is_reached_and_a_wrong_route_fails_none(wb, sandbox, node, view):
    classes = "/apis/node.k8s.io/v1/runtimeclasses"
    view.api.create(classes, {"metadata": {"name": "nvidia-cdi"}, "handler": "nvidia-cdi"})

    def watched(fault, route=None):
        name = node(faults={1: fault})
        sandbox.set_health(name, 1, healthy=False)
        return wb.watch(selector=f"kubernetes.io/hostname={name}", recipe="mem", route=route)

    try:
        assert by_gpu(watched("stuck-bit"), "verdict") == [(1, "fail")]
        refused = watched("lost", "runtime-class")
        assert (verdicts(refused), "unresolvable CDI devices" in reasons(refused)) == (["error"], True)
    finally:
        view.api.delete(f"{classes}/nvidia-cdi")


def test_a_node_that_vanishes_is_interrupted(wb, sandbox, node, view):
    name = node(gpus=1, faults={0: "hang"})
    campaign = wb.test("mem", nodes=name)
    view.under_test(name)
    sandbox.remove_node(name)
    result = campaign.wait(timeout=45)
    assert (verdicts(result), "was removed" in reasons(result)) == (["interrupted"], True)
    assert not view.of(name, "leases")


@pytest.mark.parametrize("cause", ["exceeded quota", "violates PodSecurity"])
def test_a_refused_pod_is_reported_by_its_cause(wb, sandbox, node, cause):
    view = View(sandbox, f"ns-{secrets.token_hex(3)}")
    other = gpuwb.connect(namespace=view.namespace)
    other.install()
    if "quota" in cause:
        view.api.create(view.path("resourcequotas"), {"metadata": {"name": "q"}, "spec": {"hard": {"pods": "0"}}})
        wait_for(lambda: view.api.get(f"{view.path('resourcequotas')}/q", dict)["status"])
    else:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        view.api.patch(f"/api/v1/namespaces/{view.namespace}", {"metadata": {"labels": labels}})
        assert verdicts(other.test("mem", nodes=node(gpus=1)).wait()) == ["pass"]
    name = node(gpus=1, model="AMD Instinct MI300X")
    result = other.test("mem", nodes=name).wait(timeout=60)
    assert (verdicts(result), cause in reasons(result)) == (["error"], True)
    view.assert_clean(name)


def test_a_pending_pod_that_could_not_fit_anyway_stops_no_test(wb, sandbox, node, tenant):
    name = node(gpus=1)
    tenant(name, schedulingGates=[{"name": "example.com/approval"}])
    huge = Pod(sandbox, name, tenant_container() | {"resources": {"limits": {"nvidia.com/gpu": 1, "memory": "900Ti"}}})
    try:
        assert list(wb.plan("mem", nodes=name).table()["action"]) == ["test"]
    finally:
        sandbox.api.delete(huge.path)


def test_under_mps_each_container_asks_for_one_share_and_all_are_held(wb, node, view):
    gke = {"cloud.google.com/gke-accelerator": "nvidia-l4", "cloud.google.com/gke-gpu-sharing-strategy": "mps"}
    name = node(gpus=1, replicas=3, labels=gke, faults={0: "hang"})
    campaign = wb.test("mem", nodes=name, timeout=3)
    spec = wait_for(lambda: view.of(name, "pods"))[0]["spec"]
    limits = [container["resources"]["limits"] for container in spec["initContainers"] + spec["containers"]]
    assert (limits, spec["hostIPC"]) == ([{"nvidia.com/gpu": "1"}] * 3, True)
    assert verdicts(campaign.wait()) == ["timeout"]


def test_a_campaign_of_the_same_name_in_another_namespace_is_waited_for(wb, node, view):
    name, other = node(gpus=1, faults={0: "hang"}), gpuwb.connect(namespace=f"team-{secrets.token_hex(3)}")
    other.install()
    first = wb.test("mem", nodes=name, campaign="nightly")
    view.under_test(name)
    view.sandbox.set_fault(name, 0, None)
    second = other.test("mem", nodes=name, campaign="nightly")
    wait_for(lambda: "another test is running" in str(second.progress().to_dict("records")))
    first.cancel()
    assert verdicts(second.wait()) == ["pass"]


def test_a_test_pod_that_will_not_die_is_named_and_not_waited_for(wb, node, tenant, view):
    name = node(gpus=1)
    stuck = tenant(name, gpus=0).running()
    view.api.patch(stuck.path, {"metadata": {"labels": {"gpuwb/kind": "test"}}})
    with pytest.raises(gpuwb.UsageError, match="another test is running"):
        wb.test("mem", nodes=name, detach=True)
    pod = msgspec.convert(stuck.read(), objects.Pod)
    terminating = replace(pod, metadata=replace(pod.metadata, deletion_timestamp=datetime(2020, 1, 1, tzinfo=UTC)))
    cluster = wb._connection.cluster
    request = request_for(Options(nodes=(name,)), cluster.read_config)
    (step,) = plan_nodes(cluster, request, choose_nodes(cluster.api, [name], None), Tenants([terminating]), {}).steps
    assert "is stuck in Terminating" in step.skip.reason


def is_allowed(api, method, path, body=None):
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    try:
        api.send(method, path, body=body, content_type=kind, query={"dryRun": "All"} if method != "GET" else {})
    except ApiError as error:
        if error.status != 403:
            raise
        return False
    return True


def test_a_runner_is_confined_to_its_own_keys_on_its_own_node(wb, node, view, tmp_path):
    own, other = node(gpus=1, faults={0: "hang"}), node(gpus=1)
    campaign = wb.test("mem", nodes=own)
    view.under_test(own)
    runner = view.api_of("gpuwb-runner", tmp_path, view.of(own, "pods")[0]["metadata"]["name"])
    view.api.create(view.path("leases"), {"metadata": {"name": other}})

    def label(name, key, value="running"):
        return "PATCH", f"/api/v1/nodes/{name}", {"metadata": {"labels": {key: value}}}

    def record(name, kind="record"):
        metadata = {"name": f"{kind}-x", "labels": {"gpuwb/kind": kind}, "annotations": {"gpuwb/node": name}}
        return "POST", view.path("configmaps"), {"metadata": metadata}

    def event(name, **labels):
        subject = {"kind": "Pod", "name": "p", "namespace": "gpuwb"}
        body = {"metadata": {"name": "e", "labels": labels}, "involvedObject": subject, "source": {"host": name}}
        return "POST", view.path("events"), body

    def lease(name):
        return "PATCH", f"{view.path('leases')}/{name}", {"metadata": {"annotations": {"a": "b"}}}

    allowed = [
        label(own, "gpuwb/gpu_health_check.x"),
        label(own, "amd.testrunner.gpu_health_check.x"),
        label(own, "testrunner.amd.com.gpu_health_check.x.gpu0"),
        *(request(own) for request in (record, event, lease)),
    ]
    refused = [
        label(other, "gpuwb/gpu_health_check.x"),
        label(own, "rack"),
        label(own, "gpuwb/quarantined"),
        label(own, "kubernetes.io/hostname", None),
        ("PATCH", f"/api/v1/nodes/{own}", {"metadata": {"annotations": {"theirs": "x"}}}),
        ("PATCH", f"/api/v1/nodes/{own}", {"spec": {"unschedulable": True}}),
        ("PATCH", f"/api/v1/nodes/{own}", {"spec": {"taints": [{"key": "a", "effect": "NoExecute"}]}}),
        ("PATCH", f"/api/v1/nodes/{own}/status", {"status": {"allocatable": {"nvidia.com/gpu": "9"}}}),
        *(request(other) for request in (record, event, lease)),
        record(own, "campaign"),
        event(own, **{"gpuwb/hostname": other}),
        ("DELETE", f"{view.path('leases')}/{other}"),
        ("POST", view.path("jobs"), {}),
        ("GET", view.path("secrets")),
        # No admission policy covers these.
        ("POST", "/api/v1/namespaces/default/configmaps", record(own)[2]),
        ("POST", "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases", {"metadata": {"name": "x"}}),
        ("DELETE", "/api/v1/namespaces/default/pods/x"),
    ]
    try:
        wait_for(lambda: not any(is_allowed(runner, *request(other)) for request in (record, event, lease)))
        assert [request for request in allowed if not is_allowed(runner, *request)] == []
        assert [request for request in refused if is_allowed(runner, *request)] == []
        assert not is_allowed(view.api_of("gpuwb-runner", tmp_path), *allowed[0])
    finally:
        view.api.delete(f"{view.path('leases')}/{other}")
        campaign.cancel()


def test_the_operator_role_runs_campaigns_and_the_viewer_role_lists_everything(wb, node, view, tmp_path):
    name = node(gpus=1)
    operator, viewer = view.workbench_with("gpuwb-operator", tmp_path), view.workbench_with("gpuwb-viewer", tmp_path)
    assert verdicts(operator.test("mem", nodes=name).wait()) == ["pass"]
    assert list(operator.label(name, {"a": "b"})["result"]) == ["changed"]
    operator.cleanup()
    operator.prune()
    for listing in (
        viewer.nodes,
        viewer.gpus,
        viewer.events,
        viewer.history,
        viewer.pods,
        viewer.plan(nodes=name).table,
    ):
        assert name in set(listing()["node"])
    with pytest.raises(gpuwb.ClusterError, match=r"does not have permission to \w+ \w+ in namespace gpuwb"):
        viewer.test("mem", nodes=name)
    assert "does not have permission to patch nodes across the cluster" in viewer.label(name, {"a": "c"})["error"][0]


def test_the_printed_manifests_need_no_cluster_and_are_strictly_valid(sandbox):
    manifests = list(yaml.safe_load_all(run("install", "--print").stdout))
    assert {"Namespace", "ServiceAccount", "ValidatingAdmissionPolicy"} <= {item["kind"] for item in manifests}
    query = {"fieldManager": "gitops", "fieldValidation": "Strict", "dryRun": "All", "force": "true"}
    for item in manifests:
        applied = sandbox.api.send(
            "PATCH", path_of(item), body=item, query=query, content_type="application/apply-patch+yaml"
        )
        assert applied.status == 200
