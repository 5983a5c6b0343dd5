import base64
import contextlib
import gzip
import json
import sqlite3
from datetime import timedelta

import pytest
from msgspec.structs import replace

import gpuwb
from gpuwb.campaign.planning.stored import pack_plan, store_plan
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.results.journal import write_entry
from gpuwb.cluster.results.record_store import deposit
from gpuwb.history.sync import history_of
from gpuwb.sandbox.demo.past import invent_past
from gpuwb.sandbox.demo.record_factory import event_of
from gpuwb.sandbox.fleet import FleetNode
from gpuwb.workbench.handles.campaigns import launch_of
from tests.conftest import H100
from tests.histories import Card, days_ago, entry, uuid_of


def test_amds_events_are_kept_and_counted_once(wb, node, sandbox):
    name, stamp = node(), f"{days_ago(0.01):%Y-%m-%dT%H:%M:%SZ}"
    labels = {"trigger": "auto_unhealthy_gpu_watch", "recipe": "gst_single", "gpu.id.0": "35824"}
    event = {
        "metadata": {"name": name, "labels": {f"testrunner.amd.com/{key}": value for key, value in labels.items()}},
        "involvedObject": {"kind": "Pod", "name": "runner", "namespace": "gpuwb"},
        "reason": "TestFailed",
        "type": "Warning",
        "message": json.dumps([{"number": 1, "suitesResult": {"35824": {"gst-1": "failure", "gst-2": "success"}}}]),
        "source": {"component": "amd-test-runner", "host": name},
        "lastTimestamp": stamp,
    }
    sandbox.api.create("/api/v1/namespaces/gpuwb/events", event)

    polls = [wb.timeline(nodes=[name]) for _ in range(2)]
    sandbox.api.delete(f"/api/v1/namespaces/gpuwb/events/{name}")
    polls.append(
        wb.timeline(nodes=[name], trigger="AUTO_UNHEALTHY_GPU_WATCH", recipe="gst_single", reason="testfailed")
    )

    for timeline in polls:
        assert timeline.table()[["source", "detail"]].to_numpy().tolist() == [
            ["amd-test-runner", "GPU 0 failure: gst-1"]
        ]
    for other in ({"trigger": "manual"}, {"recipe": "mem"}, {"reason": "TestPassed"}):
        assert wb.timeline(nodes=[name], **other).table().empty
    with pytest.raises(gpuwb.UsageError, match="Did you mean 'TestFailed'"):
        wb.timeline(reason="TestFaild")


def test_hours_with_no_collection_are_gaps_and_no_pass(cluster_past, wb):
    records = cluster_past.campaign("sweep", 0.9, {"quiet": [Card()]})
    now = days_ago(0)
    collected = [now - timedelta(hours=hour) for hour in range(25) if not 5 < hour < 12]
    cluster_past.history.add_events(map(event_of, records), collected)

    timeline = wb.timeline(days=1, nodes="quiet")

    assert list(timeline.table("gaps")["hours"]) == [6]
    assert timeline.verdict == "skipped"
    assert [trace.name for trace in timeline.figures()[0].data] == ["gap", "TestPassed"]
    cluster_past.history.add_events([], [now - timedelta(hours=hour) for hour in range(6, 12)])
    assert wb.timeline(days=1, nodes="quiet").verdict == "pass"


def test_an_invented_past_is_of_the_fleets_own_gpus_and_plainly_simulated(past, here):
    fleet = [FleetNode(name="a", model=H100, gpus=4, faults={1: "stuck-bit"}), FleetNode(name="b", model=H100, gpus=2)]

    invent_past(past.history, fleet)
    invent_past(past.history, fleet, seed=1)

    results, report = here.history(), here.fleet_report()
    assert results["simulated"].all()
    assert set(results["uuid"]) == {uuid_of(node.name, index) for node in fleet for index in range(node.gpus)}
    assert 27 < (days_ago(0) - results["time"].min()) / timedelta(days=1) < 28
    assert report.table()[["state", "uuid"]].to_numpy().tolist() == [
        ["new", uuid_of("a", 1)],
        ["fixed", uuid_of("b", 1)],
    ]
    assert list(report.table("offenders")["uuid"]) == [uuid_of("b", 1)]
    assert list(report.table("drift")["uuid"]) == [uuid_of("a", 0)]
    assert 0 < len(past.history.events()) < results["run"].nunique()
    assert here.attach(results["campaign"].iloc[0]).wait().verdict == "pass"


MAPS, EVENTS = "/api/v1/namespaces/gpuwb/configmaps", "/api/v1/namespaces/gpuwb/events"


@pytest.fixture
def cluster(sandbox):
    """Leaves no ConfigMap or Event of a test to the next."""
    yield Cluster(sandbox.api, "gpuwb")
    sandbox.api.send("DELETE", MAPS, query={"labelSelector": "gpuwb/kind"})
    sandbox.api.send("DELETE", EVENTS)


def stored_names(cluster):
    return {item["metadata"]["name"] for item in cluster.api.items(MAPS, dict, {"labelSelector": "gpuwb/kind"})} - {
        "pruned"
    }


def test_what_is_malformed_or_newer_is_named_stops_nothing_and_is_kept(wb, cluster, cluster_past, caplog, tmp_path):
    (sound,) = cluster_past.records("sound", 0.1, {"a": [Card()]})
    deposit(cluster, sound)
    deposit(cluster, *cluster_past.records("undatable", -200 * 365, {"a": [Card()]}))
    write_entry(cluster, replace(entry("unhealthy", "a", 0, gpu=2**63), id="huge"))
    unreadable = stored_names(cluster) - {f"record-{sound.run}"}
    for kind, key, text in (
        ("record", "record.json.gz", b'{"format": 2}'),
        ("record", "record.json.gz", b"[" * 100_000),
        ("campaign", "plan.json.gz", b'{"format": 2}'),
    ):
        unreadable.add(name := f"{kind}-{len(text)}")
        content = {key: base64.b64encode(gzip.compress(text)).decode()}
        cluster.api.create(MAPS, {"metadata": {"name": name, "labels": {"gpuwb/kind": kind}}, "binaryData": content})
    now = f"{days_ago(0):%Y-%m-%dT%H:%M:%SZ}"
    events = {
        "sound": (now, '[{"number": 1, "suitesResult": {"0": {"gst": "failure"}}}]'),
        "year-0": ("0000-06-01T00:00:00Z", "[]"),
        "year-9999": ("9999-01-01T00:00:00Z", "[]"),
        "huge": (now, f'[{{"number": {10**30}}}]'),
        "deep": (now, "[" * 100_000),
        "surrogate": (now, r'[{"number": 1, "suitesResult": {"\ud800": {}}}]'),
    }
    for name, (time, message) in events.items():
        about = {"involvedObject": {"namespace": "gpuwb"}, "source": {"component": "amd-test-runner", "host": name}}
        said = {"reason": "TestFailed", "message": message, "lastTimestamp": time}
        cluster.api.create(EVENTS, {"metadata": {"name": name}, **about, **said})

    assert list(wb.history("a")["run"]) == [sound.run]
    assert set(wb.events()["node"]) >= set(events) - {"year-0"}
    assert set(wb.timeline().table()["node"]) & set(events) == {"sound", "huge", "deep", "surrogate"}
    page = wb.fleet_report().report(tmp_path / "week.html").read_text()
    assert "Left out: 4 records that could not be read (entry-huge, record-100000, record-13" in page
    assert set(wb.uninstall(dry_run=True).query("kind == 'ConfigMap' and result == 'kept'")["name"]) == unreadable
    assert list(wb.prune(0)["name"]) == [f"record-{sound.run}"]

    assert stored_names(cluster) == unreadable
    assert [name for name in (*unreadable, *events) if name not in caplog.text] == ["sound"]


@pytest.mark.parametrize("days_ahead", [0.4, 400])
def test_a_clock_that_is_ahead_neither_loses_a_failure_nor_hides_a_later_one(wb, cluster, cluster_past, days_ahead):
    early = cluster_past.records("early", -days_ahead, {"a": [Card(fault="stuck-bit")], "b": [Card()]}, "mem")
    for record in early:
        deposit(cluster, record)
    write_entry(cluster, replace(entry("released", "b", -days_ahead), id="early"))
    deposit(cluster, *cluster_past.records("later", 0, {"b": [Card(fault="stuck-bit")]}, "mem"))

    faults = wb.fleet_report().table().query("node in ('a', 'b')")

    assert sorted(faults[["node", "state"]].to_numpy().tolist()) == [["a", "new"], ["b", "new"]]
    assert list(wb.history("b")["verdict"]) == ["pass", "fail"]
    (kept,) = cluster_past.history.records([early[0].run])
    assert (kept.gpus, kept.finished - kept.started) == (early[0].gpus, early[0].finished - early[0].started)
    assert f"was ahead, and said {early[0].finished:%Y-%m-%d}" in kept.warnings[-1]


def test_pruning_keeps_how_each_gpu_and_node_last_stood(wb, node, cluster):
    name = node(gpus=2)
    happenings = {
        "sick": entry("unhealthy", name, 5, gpu=0),
        "other-gpu": entry("unhealthy", name, 4.5, gpu=1),
        "out": entry("quarantined", name, 4),
        "well": entry("recovered", name, 3, gpu=0),
        "back": entry("released", name, 2),
        "whole-node": entry("unhealthy", name, 1),
        "node-gone": entry("quarantined", "deleted", 1),
    }
    for key, item in happenings.items():
        write_entry(cluster, replace(item, id=key))

    assert wb.prune().empty
    wb.prune(0)

    # A quarantined node may register again.
    kept = {"other-gpu", "well", "back", "whole-node", "node-gone"}
    assert stored_names(cluster) == {f"entry-{key}" for key in kept}
    assert [item.id for item in history_of(cluster).entries()] == list(happenings)


def test_pruning_never_deletes_the_only_sound_copy(wb, node, cluster, cluster_past):
    history, records = cluster_past.history, cluster_past.records("old", 9, {"a": [Card()], "b": [Card()]})
    plan = launch_of(wb.plan("mem", nodes=[node()], campaign="old")).data
    store_plan(cluster, plan)
    history.add_plan("old", pack_plan(plan)[:99])
    deposit(cluster, records[0])
    wb.history()
    with contextlib.closing(sqlite3.connect(history.path)) as db, db:
        db.execute("UPDATE runs SET record = substr(record, 1, 99)")
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'collections'"
        (page,) = db.execute(query).fetchone()

    assert len(wb.prune(0)) == 2
    assert history.plan("old") == pack_plan(plan)
    assert history.records([records[0].run]) == records[:1]

    deposit(cluster, records[1])
    with history.path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))
    with pytest.raises(gpuwb.GpuwbError, match="which is damaged"):
        wb.prune(0)
    assert stored_names(cluster) == {f"record-{records[1].run}"}
