import json
import os
import random
import signal
import threading

import pytest

import gpuwb
from benchmarks.chaos import chaos_round
from gpuwb.cluster.client.api import NODES
from gpuwb.cluster.client.informer import Informer
from gpuwb.cluster.client.objects import Named
from tests.clusters import RBAC, View, by_gpu, reasons, verdicts
from tests.waiting import wait_for


@pytest.fixture
def elsewhere(wb, monkeypatch, tmp_path):
    """A workbench with a history of its own, as on another machine."""

    def connect():
        monkeypatch.setenv("GPUWB_HOME", str(tmp_path / "elsewhere"))
        return gpuwb.connect()

    return connect


def test_a_detached_campaign_finishes_by_itself_and_can_be_attached_from_elsewhere(wb, node, view, elsewhere):
    names = [node(gpus=1), node(gpus=1, faults={0: "stuck-bit"})]
    with pytest.raises(gpuwb.UsageError, match="--detach must start every node at once"):
        wb.test("mem", nodes=names, max_nodes=1, detach=True)
    campaign = wb.test("mem", nodes=names, detach=True)
    wait_for(lambda: all(view.events(name) and not view.of(name, "leases") for name in names))
    assert sorted(verdicts(elsewhere().attach(campaign.id).wait())) == ["fail", "pass"]
    assert [len(view.events(name)) for name in names] == [1, 1]
    view.assert_clean(*names)


def test_two_clients_of_one_campaign_repeat_no_node(wb, node, view):
    names = [node(gpus=1) for _ in range(4)]
    first = wb.test("mem", nodes=names, max_nodes=1)
    second = gpuwb.connect().attach(first.id)
    assert verdicts(first.wait()) == ["pass"] * 4
    assert second.wait().table().equals(first.wait().table())
    assert [len(view.of(name, "configmaps")) for name in names] == [1] * 4
    view.assert_clean(*names)


def test_a_node_whose_clock_is_behind_still_fails_after_a_release(wb, sandbox, node, tmp_path):
    name = node(gpus=1, faults={0: "stuck-bit"})
    wb.test("mem", nodes=name).wait()
    wb.release(name, reason="reseated")
    # The agent puts this folder first on each test pod's module path.
    clock = sandbox.kubeconfig.with_name("absent-modules") / "sitecustomize.py"
    travel = "import datetime, time_machine; time_machine.travel(datetime.timedelta(days=-10)).start()"
    clock.write_text(f"{travel}; open({str(tmp_path / 'travelled')!r}, 'w')")
    try:
        wb.test("mem", nodes=name).wait()
    finally:
        clock.unlink()
    assert (tmp_path / "travelled").exists()
    assert wb.nodes().set_index("node").loc[name, "verdict"] == "fail"
    assert wb.fleet_report().table().query("node == @name")["state"].iloc[0] == "new"


def test_cancelling_from_elsewhere_keeps_what_was_found_and_starts_no_more(wb, node, view):
    names = [node(faults={0: "hang", 1: "stuck-bit"}, name=f"cancel-{n}") for n in range(2)]
    campaign = wb.test("mem", nodes=names, max_nodes=1)
    wait_for(
        lambda: any("gpuwb/checkpoint" in lease["metadata"]["annotations"] for lease in view.of(names[0], "leases"))
    )
    cancelled = gpuwb.connect().cancel(campaign.id)
    assert verdicts(cancelled) == verdicts(campaign.wait()) == ["interrupted", "fail", "interrupted", "interrupted"]
    assert "the campaign was cancelled" in reasons(cancelled)
    view.assert_clean(*names)


def test_an_interrupt_while_waiting_cancels_and_cleans_up(wb, node, view):
    name = node(gpus=1, faults={0: "hang"})
    campaign = wb.test("mem", nodes=name)
    view.under_test(name)
    # A shell ignores SIGINT for what it starts in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        campaign.wait()
    assert not view.running_labels(name)
    assert verdicts(campaign.wait()) == ["interrupted"]


@pytest.mark.parametrize("sweeper", ["cleanup", "campaign elsewhere", "campaign there"])
def test_what_a_killed_runner_leaves_the_next_run_clears_and_a_found_failure_stands(wb, sandbox, node, view, sweeper):
    name = node(faults={0: "hang", 1: "stuck-bit"}, model="AMD Instinct MI300X")
    killed = wb.test("mem", nodes=name, detach=True)
    wait_for(lambda: any("gpuwb/checkpoint" in lease["metadata"]["annotations"] for lease in view.of(name, "leases")))
    assert wb.cleanup().query("node == @name").empty
    view.kill_runner(name)
    assert view.running_labels(name)
    if sweeper == "cleanup":
        assert list(wb.cleanup().query("node == @name")["verdict"]) == ["fail"]
    else:
        sandbox.set_fault(name, 0, None)
        wb.test("quick", nodes=name if sweeper == "campaign there" else node(gpus=1)).wait()
    view.assert_clean(name)
    assert list(wb.history(campaign=killed.id)["verdict"]) == ["interrupted", "fail"]
    assert view.labels(name)["gpuwb/verdict"] == "fail"


def test_a_killed_runner_is_interrupted_and_no_failure(wb, node, view):
    name = node(gpus=1, faults={0: "hang"})
    campaign = wb.test("mem", nodes=name)
    os.kill(view.under_test(name), signal.SIGKILL)
    assert by_gpu(campaign.wait(), "verdict") == [(0, "interrupted")]
    view.assert_clean(name)


def test_a_label_that_has_outlived_its_lease_is_removed(wb, node, view):
    name = node()
    view.patch_node(name, {"metadata": {"labels": {"gpuwb/gpu_health_check.mem": "running"}}})
    assert list(wb.cleanup().query("node == @name")["removed"]) == ["label"]
    assert not view.running_labels(name)


@pytest.mark.parametrize(
    "damage",
    ['{"cards": {', '{"tested": "2030-01-01T00:00:00"}', '{"count": 10000000000}', '{"x":' + "[" * 99_999, None, "{}"],
    ids=["cut off", "no zone", "endless", "deep", "deleted", "emptied"],
)
def test_a_damaged_annotation_stops_no_listing_and_loses_no_failure(wb, node, view, caplog, damage):
    name = node(gpus=1)
    notes = {"gpuwb/state": damage, "gpuwb/quarantine": damage}
    view.patch_node(name, {"metadata": {"labels": {"gpuwb/verdict": "fail"}, "annotations": notes}})
    assert list(wb.plan(nodes=name).table()["gpus"]) == [1]
    assert name in set(wb.gpus()["node"])
    assert (f"the annotation gpuwb/state of Node {name} is ignored" in caplog.text) == (damage not in (None, "{}"))
    assert wb.release(name)[["result", "verdict"]].values.tolist() == [["released", "incomplete"]]


def test_malformed_objects_are_reported_and_stop_no_campaign_or_cleanup(wb, node, view, caplog):
    names = [failed, garbled, foreign, held] = [node(gpus=1) for _ in range(4)]
    view.patch_node(failed, {"metadata": {"labels": {"gpuwb/verdict": "fail"}, "annotations": {"gpuwb/state": "{"}}})
    ours = {"gpuwb/kind": "test", "gpuwb/campaign": "old"}
    empty = json.dumps({"campaign": "a b,", "node": failed, "orders": [], "dialect": "gpuwb", "marks": True})
    pod = {"spec": {"restartPolicy": "Never", "containers": [{"name": "c", "image": "i"}]}}
    objects = [
        ("leases", {"name": garbled, "labels": ours, "annotations": {"gpuwb/assignment": "{"}}, {}),
        ("leases", {"name": foreign, "labels": {"gpuwb/kind": "tset"}}, {}),
        ("leases", {"name": held, "labels": ours, "finalizers": ["example.com/hold"]}, {}),
        ("configmaps", {"name": "campaign-bad", "labels": {"gpuwb/kind": "campaign"}}, {}),
        (
            "jobs",
            {"name": "bad", "labels": ours, "annotations": {"gpuwb/assignment": empty}},
            {"spec": {"suspend": True, "template": pod}},
        ),
    ]
    for plural, metadata, body in objects:
        view.api.create(view.path(plural), {"metadata": metadata, **body})
    try:
        table = wb.test("quick", nodes=names).wait(timeout=60).table().set_index("node")
        assert list(table["verdict"][names]) == ["pass", "pass", "skipped", "skipped"]
        assert "cannot be deleted" in table["reason"][held]
        assert view.labels(failed)["gpuwb/verdict"] == "fail"
        assert held not in set(wb.cleanup()["node"])
        for what in (f"Lease {garbled}", "Job bad", f"Node {failed}"):
            assert f"of {what} is ignored" in caplog.text
        with pytest.raises(gpuwb.GpuwbError, match="the stored plan of campaign bad cannot be used"):
            wb.attach("bad")
    finally:
        view.api.patch(f"{view.path('leases')}/{held}", {"metadata": {"finalizers": None}})
        for plural, metadata, _ in objects:
            view.api.delete(f"{view.path(plural)}/{metadata['name']}")


def test_a_record_that_the_runner_cannot_deliver_is_brought_from_its_log(wb, sandbox, node):
    view = View(sandbox, "undeliverable")
    other = gpuwb.connect(namespace=view.namespace)
    other.install()
    view.api.delete(f"{RBAC}/namespaces/{view.namespace}/rolebindings/gpuwb-runner")
    name = node(faults={1: "stuck-bit"})
    assert by_gpu(other.test("mem", nodes=name).wait(), "verdict") == [(0, "pass"), (1, "fail")]
    assert [event["reason"] for event in view.events(name)] == ["TestFailed"]
    view.assert_clean(name)


def test_a_silent_nodes_test_is_interrupted_until_its_true_record_arrives(wb, node, view):
    name = node(gpus=1, faults={0: "hang"})
    campaign = wb.test("mem", nodes=name, timeout=10)
    runner = view.under_test(name)
    os.kill(runner, signal.SIGSTOP)
    silent = {"type": "Ready", "status": "Unknown", "lastTransitionTime": "2020-01-01T00:00:00Z"}
    view.api.patch(f"/api/v1/nodes/{name}/status", {"status": {"conditions": [silent]}})
    try:
        assert reasons(campaign.wait()) == "the node stopped reporting during the test"
        assert view.of(name, "leases")
    finally:
        os.kill(runner, signal.SIGCONT)
    wait_for(lambda: list(wb.history(name)["verdict"]) == ["timeout"])


def test_a_watch_whose_version_is_too_old_lists_again_and_misses_no_deletion(sandbox, node):
    name, seen = node(), []
    mirror = Informer(
        sandbox.api, NODES.path(), Named, lambda item, deleted: seen.append((item.metadata.name, deleted))
    )
    # Lists, as `start` does, and only begins to watch after the server has forgotten that version.
    mirror._list()
    sandbox.remove_node(name)
    sandbox.restart_api_server()
    threading.Thread(target=mirror._follow, daemon=True).start()
    wait_for(lambda: (name, True) in seen)
    mirror.stop()


@pytest.mark.parametrize(("seed", "victims"), [(1, ["runner", "client"]), (3, ["api", "worker"])])
def test_chaos(wb, sandbox, seed, victims):
    assert chaos_round(sandbox, random.Random(seed), f"chaos-{seed}", victims).violations == []
