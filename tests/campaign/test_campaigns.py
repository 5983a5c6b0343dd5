"""What a campaign finds, and what it tells the cluster."""

import contextlib
import json
import os
import subprocess
from datetime import UTC, datetime

import psutil
import pytest

import gpuwb
from gpuwb.cluster.client.api import Api
from gpuwb.workbench.options.frames import rows_of
from tests.clusters import by_gpu, reasons, verdicts
from tests.configs import config, config_map
from tests.conftest import H100, MI300X, unavailable
from tests.sandbox.pods import is_alive
from tests.waiting import wait_for


def test_a_fault_is_laid_on_the_right_index_and_uuid_whatever_order_the_pod_sees(wb, sandbox, node, view):
    name = node(gpus=8, faults={5: "stuck-bit"})
    result = wb.test("mem", nodes=[name]).wait()
    truth = [(card.gpu.index, card.gpu.uuid, "fail" if card.fault else "pass") for card in sandbox.gpus(name)]
    assert by_gpu(result, "uuid", "verdict") == truth
    assert (result.verdict, result.exit_status) == ("fail", 1)
    assert result.table()["simulated"].all()
    assert view.labels(name)["gpuwb/verdict"] == "fail"
    view.assert_clean(name)

    (event,) = view.events(name)
    assert (event["reason"], event["type"], event["source"]["component"]) == ("TestFailed", "Warning", "gpuwb")
    assert event["metadata"]["generateName"] == "gpuwb-gpu_health_check-"
    assert event["metadata"]["labels"]["gpuwb/gpu.id.5"] == truth[5][1]
    assert event["involvedObject"]["kind"] == "Pod"
    assert set(json.loads(event["message"])[0]["suitesResult"]["5"].values()) == {"failure"}

    (record,) = view.of(name, "configmaps")
    assert record["immutable"]
    assert "ownerReferences" not in record["metadata"]


@pytest.mark.parametrize("exporter", [True, False])
def test_a_withdrawn_gpu_gets_its_row_and_the_node_no_pass(wb, sandbox, node, view, exporter):
    name = node(gpus=8, exporter=exporter)
    sandbox.set_health(name, 2, healthy=False)
    result = wb.test("mem", nodes=name).wait()
    assert sorted(verdicts(result)) == ["pass"] * 7 + ["skipped"]
    assert (result.exit_status, view.labels(name)["gpuwb/verdict"]) == (3, "incomplete")
    assert "withdrawn" in reasons(result)
    if exporter:
        assert by_gpu(result, "uuid") == [(card.gpu.index, card.gpu.uuid) for card in sandbox.gpus(name)]
        assert verdicts(result)[2] == "skipped"
    else:
        assert by_gpu(result) == [(None,)] * 8


def test_an_earlier_whole_run_numbers_the_gpus_of_a_later_partial_one(wb, sandbox, node):
    name = node(gpus=3, model=MI300X, exporter=False)
    wb.test("mem", nodes=name).wait()
    sandbox.set_health(name, 0, healthy=False)
    sandbox.set_fault(name, 2, "stuck-bit")
    assert by_gpu(wb.test("mem", nodes=name).wait(), "verdict") == [(0, "skipped"), (1, "pass"), (2, "fail")]


def leads_a_session(process):
    """A worker does, and the tests' fork server does not."""
    with contextlib.suppress(ProcessLookupError):
        return os.getsid(process.pid) == process.pid


def test_amds_label_event_and_pipeline_work_and_a_hung_gpu_times_out(wb, sandbox, programs, node, view):
    if programs.kubectl is None:
        unavailable("there is no kubectl")
    for old in view.api.items(view.path("events"), dict, {"fieldSelector": "source=amd-test-runner"}):
        view.api.delete(f"{view.path('events')}/{old['metadata']['name']}")
    name = node(model=MI300X, faults={1: "hang"})
    campaign = wb.test("gst_single", nodes=name, timeout=12)
    runner = psutil.Process(view.under_test(name))
    processes = [runner, *wait_for(lambda: list(filter(leads_a_session, runner.children(recursive=True))))]

    def shell(line):
        line = line.replace("kubectl", str(programs.kubectl))
        return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout

    shown = shell(f"kubectl get node {name} --show-labels")
    assert "amd.testrunner.gpu_health_check.gst_single=running" in shown
    assert "testrunner.amd.com.gpu_health_check.gst_single.gpu1=running" in shown
    assert wb.nodes().set_index("node")["testing"][name] == "gst_single"

    assert by_gpu(campaign.wait(), "verdict") == [(0, "pass"), (1, "timeout")]
    view.assert_clean(name)
    assert not any(map(is_alive, processes))
    jsonpath = """-o=jsonpath='{.items[?(@.source.component=="amd-test-runner")]}'"""
    (iteration,) = json.loads(shell(f"kubectl get events {jsonpath} -n gpuwb | jq -r .message | jq ."))
    sound, hung = (card.gpu.kfd_id for card in sandbox.gpus(name))
    assert (list(iteration), iteration["status"]) == (["number", "suitesResult", "status"], "timed_out")
    assert set(iteration["suitesResult"][sound].values()) == {"success"}
    assert "timedout" in iteration["suitesResult"][hung].values()
    (event,) = view.events(name)
    assert (event["reason"], event["metadata"]["generateName"]) == ("TestTimedOut", "amd-test-runner-gpu_health_check-")
    expected = {"category": "gpu_health_check", "trigger": "manual", "recipe": "gst_single", "hostname": name}
    expected |= {"gpu.id.1": hung, f"gpu.kfd.{hung}": "1"}
    assert event["metadata"]["labels"].items() >= {f"testrunner.amd.com/{k}": v for k, v in expected.items()}.items()


@pytest.mark.parametrize("dialect", ["gpuwb", "amd", "amd-1.4"])
def test_an_event_reads_back_in_every_dialect(wb, sandbox, node, view, dialect):
    name = node(model=MI300X, faults={1: "stuck-bit"})
    wb.test("mem", nodes=name, dialect=dialect).wait()
    keys = [card.gpu.kfd_id if dialect == "amd" else str(card.gpu.index) for card in sandbox.gpus(name)]
    assert sorted(json.loads(view.events(name)[0]["message"])[0]["suitesResult"]) == sorted(keys)
    rows = wb.events().query("node == @name")
    assert sorted(zip(rows["gpu"], rows["result"], strict=True)) == [(0, "success"), (1, "failure")]
    assert set(zip(rows["trigger"], rows["recipe"], strict=True)) == {("manual", "mem")}
    assert {*rows["source"], *wb.timeline(nodes=[name]).table()["source"]} == {"gpuwb"}


def test_the_longest_names_still_give_valid_labels_and_events(wb, node, view, tmp_path):
    name = node(gpus=1, model=MI300X, name=".".join(["n" * 63] * 3 + ["n" * 61]))
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"name: {'R' * 63}\ndescription: $(POD_NAME) $$\nactions: [{{kind: memory, seconds: 5}}]")
    assert verdicts(wb.test(recipe, nodes=name).wait()) == ["pass"]
    assert [event["reason"] for event in view.events(name)] == ["TestPassed"]
    assert list(wb.events().query("node == @name")["result"]) == ["success"]
    view.assert_clean(name)


def test_a_live_config_gives_each_node_its_own_cases_and_all_of_them_run(wb, node, view):
    special, plain = node(faults={0: "stuck-bit"}), node(gpus=1)
    cases = [{"Recipe": "mem", "Iterations": 3}, {"Recipe": "babel", "Iterations": 2, "DeviceIDs": ["1", "9"]}]
    text = config(everywhere={"MANUAL": [{}]}, **{special: {"MANUAL": cases}})
    view.api.create(view.path("configmaps"), config_map(text, plain))
    plan = wb.plan(config=f"configmap/{plain}", nodes=[special, plain])
    assert any("unknown GPU 9" in warning for warning in plan.warnings)
    result = plan.start().wait()
    iterations = result.measurements().groupby("run")["iteration"].max()
    ran = {(row.node, row.recipe, row.gpu, row.verdict, iterations[row.run]) for row in result.table().itertuples()}
    assert ran == {
        (plain, "gst_single", 0, "pass", 1),
        (special, "mem", 0, "fail", 1),
        (special, "mem", 1, "interrupted", 1),
        (special, "babel", 1, "pass", 2),
    }
    assert len(view.events(special)) == 2


def test_more_cases_than_a_containers_variable_holds_are_an_error_that_says_so(wb, node, view, tmp_path):
    name, recipe = node(gpus=1), tmp_path / "wordy.yaml"
    recipe.write_text(f"name: wordy\ndescription: {'$' * 22_000}\nactions: [{{kind: memory, seconds: 1}}]")
    result = wb.test(recipe, nodes=name).wait()
    assert (verdicts(result), "a Job carries 120,000 at most" in reasons(result)) == (["error"], True)
    assert not view.leftovers(name)


def test_a_job_that_finds_no_gpu_records_that(wb, node, view):
    name = node()
    result = wb.test("mem", nodes=name, device="cuda").wait()
    if result.verdict != "error":
        pytest.skip("this machine has a GPU")
    assert verdicts(result) == ["error", "error"]
    assert "insufficient" not in reasons(result)
    assert [event["reason"] for event in view.events(name)] == ["TestError"]
    assert view.labels(name).get("gpuwb/verdict") != "fail"


def test_fewer_gpus_than_expected_fail_the_node(wb, node, view):
    name = node()
    view.patch_node(name, {"metadata": {"labels": {"nvidia.com/gpu.count": "3"}}})
    result = wb.test("mem", nodes=name, expect_gpus=3).wait()
    assert by_gpu(result, "verdict") == [(0, "pass"), (1, "pass"), (None, "fail")]


def test_syncing_twice_adds_nothing_and_another_administrator_gets_the_same(wb, node, view, monkeypatch, tmp_path):
    name = node()
    wb.test("mem", nodes=name).wait()
    history, events = wb.history(name), wb.events()
    assert len(history) == 2
    assert wb.history(name).equals(history)
    assert wb.events().equals(events)
    assert len(wb.history(uuid=history["uuid"][0].lower())) == 1
    with monkeypatch.context() as other:
        other.setenv("GPUWB_HOME", str(tmp_path / "other"))
        assert gpuwb.connect().history(name).equals(history)
    for plural, items in (("events", view.events(name)), ("configmaps", view.of(name, "configmaps"))):
        view.api.delete(f"{view.path(plural)}/{items[0]['metadata']['name']}")
    assert wb.history(name).equals(history)
    assert wb.events().equals(events)


def test_a_campaign_does_not_fetch_again_the_records_that_it_saw_arrive(wb, node, monkeypatch):
    name, send, read = node(), Api.send, []

    def noting(self, method, path, **options):
        answer = send(self, method, path, **options)
        read.append(path)
        if method == "DELETE" and "/jobs/" in path:
            # Until then, a lagging watch is a good reason to fetch the record.
            read.clear()
        return answer

    monkeypatch.setattr(Api, "send", noting)
    result = wb.test("mem", nodes=name).wait()
    assert len(wb.history(name)) == 2
    assert [path for path in read if f"/record-{result.campaign}" in path] == []


def test_amds_own_events_are_collected_and_bad_objects_stop_no_sync(wb, node, view, caplog):
    name = node()
    event = {
        "metadata": {"name": name},
        "involvedObject": {"kind": "Pod", "name": "runner", "namespace": "kube-amd-gpu"},
        "reason": "TestFailed",
        "message": '[{"number": "one"',
        "source": {"component": "amd-test-runner", "host": name},
    }
    view.api.create("/api/v1/namespaces", {"metadata": {"name": "kube-amd-gpu"}})
    view.api.create("/api/v1/namespaces/kube-amd-gpu/events", event)
    broken = {"metadata": {"name": name, "labels": {"gpuwb/kind": "record"}}, "binaryData": {"record.json.gz": b"x"}}
    view.api.create(view.path("configmaps"), broken)
    try:
        assert list(wb.events().query("node == @name")["message"]) == [event["message"]]
        assert f"the record {name} is ignored" in caplog.text
        assert name in set(wb.kubernetes_events("kube-amd-gpu")["node"])
    finally:
        view.api.delete(f"{view.path('configmaps')}/{name}")


def test_pruning_keeps_the_young_the_latest_and_an_open_failure(wb, sandbox, node, view):
    name = node(gpus=1)
    runs = []
    for fault in (None, "stuck-bit", None, None):
        sandbox.set_fault(name, 0, fault)
        runs.append(wb.test("mem", nodes=name).wait().table()["run"][0])

    def stored():
        return {item["metadata"]["labels"]["gpuwb/run"] for item in view.of(name, "configmaps")}

    assert wb.prune().empty
    assert len(wb.prune(0, dry_run=True).query("node == @name")) == 2
    assert stored() == set(runs)
    wb.prune(0)
    assert stored() == {runs[1], runs[3]}
    assert list(wb.history(name)["run"]) == runs
    assert (datetime.now(UTC) - wb.history(name)["time"][0]).days == 0


def test_a_campaigns_name_cannot_be_used_again_while_a_record_of_it_remains(wb, node, view, monkeypatch, tmp_path):
    name = node(gpus=1)
    wb.test("quick", nodes=name, campaign=name).wait()
    view.api.delete(f"{view.path('configmaps')}/campaign-{name}")
    monkeypatch.setenv("GPUWB_HOME", str(tmp_path / "other"))
    with pytest.raises(gpuwb.UsageError, match="choose another name"):
        gpuwb.connect().test("mem", nodes=name, campaign=name)


def test_a_card_that_has_left_the_capacity_keeps_its_row_until_the_administrator_says_so(wb, sandbox, node, view):
    name = node(gpus=3)
    wb.test("quick", nodes=name).wait()
    sandbox.set_health(name, 2, healthy=False)
    view.api.patch(f"/api/v1/nodes/{name}/status", {"status": {"capacity": {"nvidia.com/gpu": "2"}}})
    view.patch_node(name, {"metadata": {"labels": {"nvidia.com/gpu.count": None}}})
    result = wb.test("quick", nodes=name).wait()
    assert by_gpu(result, "verdict") == [(0, "pass"), (1, "pass"), (2, "skipped")]
    assert "no longer advertised" in reasons(result)
    wb.test("quick", nodes=name, expect_gpus=2).wait()
    assert verdicts(wb.test("quick", nodes=name).wait()) == ["pass", "pass"]


def test_a_count_that_no_machine_could_have_stops_no_listing(wb, sandbox):
    absurd = {"metadata": {"name": "absurd"}, "status": {"capacity": {"nvidia.com/gpu": "9" * 15}}}
    sandbox.api.create("/api/v1/nodes", absurd)
    try:
        assert wb.nodes().set_index("node").loc["absurd", "capacity"] == 2**31
    finally:
        sandbox.api.delete("/api/v1/nodes/absurd")


def test_live_nodes_say_who_uses_their_gpus(wb, node, tenant):
    name = node(gpus=4, labels={"rack": "inventory"})
    pod = tenant(name, gpus=3).running()
    (row,) = rows_of(wb.nodes("rack=inventory"))
    assert (row["node"], row["model"], row["gpus"], row["in_use"], row["ready"]) == (name, H100, 4, 3, True)
    assert row["used_by"] == [f"default/{pod.name}"]
    assert wb.pods("default").set_index("pod").loc[pod.name, ["node", "gpus"]].tolist() == [name, 3]


@pytest.mark.parametrize("model", [H100, MI300X])
def test_cards_come_from_the_exporter_and_then_carry_their_verdicts(wb, sandbox, node, model):
    name = node(model=model, faults={1: "stuck-bit"})
    selector = f"kubernetes.io/hostname={name}"
    before = rows_of(wb.gpus(selector))
    assert [(row["gpu"], row["verdict"]) for row in before] == [(0, None), (1, None)]
    assert all(row["uuid"] or row["serial"] for row in before)
    wb.test("mem", nodes=name).wait()
    truth = [card.gpu.uuid for card in sandbox.gpus(name)]
    assert [(row["uuid"], row["verdict"]) for row in rows_of(wb.gpus(selector))] == [
        (truth[0], "pass"),
        (truth[1], "fail"),
    ]
