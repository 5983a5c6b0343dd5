import time

import pytest

import gpuwb
from gpuwb.workbench.options.frames import rows_of
from tests.clusters import reasons, verdicts


def steps(plan):
    return {row["node"]: (row["action"], row["reason"]) for row in rows_of(plan.table())}


def test_a_plan_says_why_each_node_is_skipped_and_changes_nothing(wb, node, tenant, view):
    rack = {"rack": "plan"}
    free = node(labels=rack, taints=["nvidia.com/gpu=present:NoSchedule", "dedicated=experimental:PreferNoSchedule"])
    busy, cordoned, tainted = node(labels=rack), node(labels=rack), node(labels=rack, taints=["special=gpu:NoExecute"])
    pod = tenant(busy, gpus=2).running()
    view.patch_node(cordoned, {"spec": {"unschedulable": True}})
    before = [view.node(free), view.api.items(view.path("configmaps"), dict)]
    plan = wb.plan("mem", selector="rack=plan")
    assert steps(plan) == {
        free: ("test", None),
        busy: ("skip", f"every allocatable GPU is in use, by default/{pod.name}"),
        cordoned: ("skip", "the node is cordoned"),
        tainted: ("skip", "the node has the taint special=gpu:NoExecute, which the test does not tolerate"),
    }
    assert plan.gpu_hours > 0
    assert "context gpuwb-sandbox" in repr(plan)
    assert "ending about" in repr(plan)
    assert steps(wb.plan("mem", selector="rack=plan", wait=5))[busy][0] == "wait"
    assert plan.run(dry_run=True).table().empty
    assert [view.node(free), view.api.items(view.path("configmaps"), dict)] == before

    result = plan.start().wait()
    assert (sorted(verdicts(result)), result.exit_status) == (["pass"] * 2 + ["skipped"] * 6, 3)
    assert [event["reason"] for event in view.events(busy)] == ["TestSkipped"]
    assert wb.test("mem", selector="rack=plan", allow_skipped=True).wait().exit_status == 0
    assert wb.test("mem", nodes=busy, allow_skipped=True).wait().exit_status == 3


def test_named_and_tolerated_nodes_are_tested_and_keep_their_cordon_and_taint(wb, node, view):
    name = node(gpus=1, taints=["special=gpu:NoExecute"])
    view.patch_node(name, {"spec": {"unschedulable": True}})
    before = view.node(name)["spec"]
    assert steps(wb.plan(nodes=name, tolerate="special=other"))[name][0] == "skip"
    assert verdicts(wb.test("mem", nodes=name, tolerate="special=gpu:NoExecute").wait()) == ["pass"]
    assert view.node(name)["spec"] == before


def test_the_longest_untested_go_first_and_the_budget_takes_those(wb, node):
    names = [node(gpus=1, labels={"rack": "order"}, name=f"order-{n}") for n in range(3)]
    for name in names[1::-1]:
        wb.test("mem", nodes=name).wait()
    plan = wb.plan("mem", selector="rack=order")
    assert list(steps(plan)) == names[::-1]
    limited = wb.plan("mem", selector="rack=order", gpu_hours=plan.gpu_hours * 0.7)
    assert [action for action, _ in steps(limited).values()] == ["test", "test", "skip"]
    assert "budget" in steps(limited)[names[0]][1]
    hurried = wb.plan("mem", selector="rack=order", max_nodes=1, iterations=600, deadline="15m")
    assert [action for action, _ in steps(hurried).values()] == ["test", "skip", "skip"]


@pytest.mark.parametrize(
    ("limits", "fleet", "most"), [({"max_nodes": 1}, "ab", 1), ({"max_per_group": 1, "group_by": "rack"}, "aab", 2)]
)
def test_no_more_nodes_run_at_once_than_allowed(wb, node, view, limits, fleet, most):
    racks = {node(gpus=1, labels={"rack": rack}): rack for rack in fleet}
    campaign, seen = wb.test("mem", nodes=list(racks), **limits), []
    while not campaign.done:
        time.sleep(0.02)
        held = [lease["metadata"]["name"] for lease in view.api.items(view.path("leases"), dict)]
        seen.append([racks[name] for name in held if name in racks])
    assert verdicts(campaign.wait()) == ["pass"] * len(fleet)
    assert max(map(len, seen)) == most
    assert all(len(set(at_once)) == len(at_once) for at_once in seen)


def test_a_campaign_stops_after_so_many_failures(wb, node):
    names = [node(gpus=1, faults={0: "stuck-bit"}) for _ in range(3)]
    result = wb.test("mem", nodes=names, max_nodes=1, max_failures=1).wait()
    assert sorted(verdicts(result)) == ["fail", "skipped", "skipped"]
    assert "stopped after 1 failed node" in reasons(result)


def test_the_deadline_stops_a_running_test(wb, node, view):
    name = node(gpus=1, faults={0: "hang"})
    result = wb.test("mem", nodes=name, deadline=9).wait()
    assert (verdicts(result), "deadline" in reasons(result)) == (["interrupted"], True)
    view.assert_clean(name)


def test_a_node_with_more_gpus_than_a_record_holds_is_an_error_and_stops_no_other(wb, node, view):
    absurd, sound = node(gpus=1), node(gpus=1)
    many = {"nvidia.com/gpu": "5000"}
    view.patch_node(absurd, {"metadata": {"labels": {"nvidia.com/gpu.count": None}}})
    view.api.patch(f"/api/v1/nodes/{absurd}/status", {"status": {"capacity": many, "allocatable": many}})
    table = wb.test("quick", nodes=[absurd, sound]).wait().table().set_index("node")
    assert list(table["verdict"][[absurd, sound]]) == ["error", "pass"]
    assert "advertises 5,000 GPUs" in table["reason"][absurd]


def test_a_pool_at_zero_is_normal_and_no_pass(wb):
    result = wb.test(selector="cloud.google.com/gke-nodepool=empty").wait()
    assert (result.table().empty, result.verdict, result.exit_status) == (True, "skipped", 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nodes": "refuse-1x"}, "no node 'refuse-1x'. Did you mean 'refuse-1'"),
        ({"nodes": "../pods"}, "no node"),
        ({"nodes": []}, "list of nodes is empty"),
        ({"selector": "a b c"}, "not a label selector"),
        ({"nodes": "refuse-1", "gpus": [7, 8]}, "unknown GPU 7, 8"),
        ({"recipe": "gst_singel"}, "Did you mean 'gst_single'"),
        ({"itterations": 2}, "Did you mean 'iterations'"),
        ({"iterations": 0}, "iterations must be"),
        ({"device": "cuda", "timeout": 1}, "shorter than the recipe"),
        ({"tolerate": "a=b:Never"}, "effect"),
        ({"deadline": "soon"}, "neither a duration"),
        ({"config": "configmap/none"}, "no ConfigMap"),
        ({"max_nodes": 0}, "more than 0"),
        ({"wait": float("inf")}, "wait cannot be"),
    ],
)
def test_a_bad_request_is_refused_by_its_cause(wb, node, options, cause):
    node(name="refuse-1")
    with pytest.raises(gpuwb.UsageError, match=cause):
        wb.plan(**options)


def test_a_namespace_without_gpuwb_is_refused_before_anything_starts(wb, node):
    with pytest.raises(gpuwb.UsageError, match="gpuwb install -n default"):
        gpuwb.connect(namespace="default").test(nodes=node())
