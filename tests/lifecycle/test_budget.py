"""gpuwb's objects stay within their budget of etcd."""

import base64

import pytest

from gpuwb.cluster.results.usage import Usage
from gpuwb.workbench.facade import connection_of
from tests.in_process import refused


def used(wb):
    return Usage(connection_of(wb).cluster).bytes


def runs_in(view, name):
    return {item["metadata"]["labels"]["gpuwb/campaign"] for item in view.of(name, "configmaps")}


def test_campaigns_stay_within_it_and_keep_the_latest_and_open_failures(wb, node, view, monkeypatch, caplog):
    failed, idle, swept = node(faults={0: "stuck-bit"}), node(), node()
    wb.test("mem", nodes=[failed, idle, swept], campaign="first").wait()
    wb.test("mem", nodes=[failed], gpus="1", campaign="second").wait()
    budget = 2 * used(wb)
    monkeypatch.setenv("GPUWB_ETCD_BUDGET", str(budget))
    for night in range(8):
        wb.test("mem", nodes=swept, campaign=f"night-{night}").wait()
        assert used(wb) <= budget
    assert "were removed from the cluster, to stay within the etcd budget" in caplog.text
    assert (runs_in(view, failed), runs_in(view, idle)) == ({"first", "second"}, {"first"})
    assert ("night-7" in runs_in(view, swept), "night-0" in runs_in(view, swept)) == (True, False)
    assert len(wb.history(swept)) == 18
    assert wb.attach("night-0").wait().verdict == "pass"
    stored = view.api.items(view.path("configmaps"), dict, {"labelSelector": "gpuwb/kind"})
    content = sum(len(base64.b64decode(text)) for item in stored for text in item.get("binaryData", {}).values())
    assert content < used(wb) < content + 1500 * len(stored)
    (row,) = wb.doctor().query("check == 'etcd'").to_dict("records")
    assert (row["state"], "KiB a day" in row["finding"]) == ("ok", True)


def test_a_watcher_makes_room_too_and_warns_when_nothing_more_may_go(wb, node, view, monkeypatch, caplog):
    name = node(gpus=1)
    for campaign in ("older", "newer"):
        wb.test("mem", nodes=name, campaign=campaign).wait()
    monkeypatch.setenv("GPUWB_ETCD_BUDGET", "1Ki")
    wb.watch(selector=f"kubernetes.io/hostname={name}")
    assert runs_in(view, name) == {"newer"}
    assert "the budget is 1 KiB. The rest are nodes' latest records" in caplog.text
    assert list(wb.doctor().query("check == 'etcd'")["state"]) == ["warn"]


def test_a_campaign_warns_before_it_adds_more_where_it_may_not_remove(wb, node, view, monkeypatch, caplog, tmp_path):
    name = node(gpus=1)
    for campaign in ("one", "two"):
        wb.test("mem", nodes=name, campaign=campaign).wait()
    monkeypatch.setenv("GPUWB_ETCD_BUDGET", "1Ki")
    (tmp_path / "blocked").touch()
    monkeypatch.setenv("GPUWB_PUBLISH", str(tmp_path / "blocked"))
    campaign = wb.test("mem", nodes=name, campaign="three", detach=True)
    assert "This campaign adds about" in caplog.text
    assert "Old records cannot be removed" in caplog.text
    assert campaign.wait().verdict == "pass"
    assert runs_in(view, name) == {"one", "two", "three"}


@pytest.mark.parametrize("text", ["lots", "0", "256"])
def test_a_budget_that_is_no_size_is_refused(wb, node, monkeypatch, text):
    monkeypatch.setenv("GPUWB_ETCD_BUDGET", text)
    assert "etcd_budget must be a size such as 256Mi" in refused("run", "mem", "--node", node())


def test_records_of_the_last_release_state_no_size_and_are_sampled(wb, node, view):
    before, sizes = used(wb), range(9_000, 11_000, 20)
    for size in sizes:
        metadata = {"name": f"record-{size}", "labels": {"gpuwb/kind": "record"}}
        view.api.create(view.path("configmaps"), {"metadata": metadata, "binaryData": {"record.json.gz": bytes(size)}})
    assert sum(sizes) < used(wb) - before < 1.1 * sum(sizes)
