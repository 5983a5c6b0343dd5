"""The cluster changes between two of a client's requests: no sound test is stopped, and no failure is lost."""

import os
import signal
import threading

import pytest

import gpuwb
from gpuwb.cluster.client import informer
from gpuwb.cluster.client.api import Api
from gpuwb.health.fleet import FleetReader
from gpuwb.workbench.handles.campaigns import execution_of
from tests.clusters import reasons, verdicts
from tests.waiting import wait_for

FAULTS = {0: "hang", 1: "stuck-bit"}


@pytest.fixture
def meanwhile(monkeypatch):
    """Does something just after, or just before, the next request of a kind. Gives an Event that tells that it has."""

    def arrange(method, path_part, action, before=False):
        send, once, done = Api.send, threading.Lock(), threading.Event()

        def act():
            action()
            done.set()

        def interleaved(api, verb, path, **more):
            is_due = verb == method and path_part in path and once.acquire(blocking=False)
            if is_due and before:
                act()
            try:
                return send(api, verb, path, **more)
            finally:
                if is_due and not before:
                    act()

        monkeypatch.setattr(Api, "send", interleaved)
        return done

    return arrange


def checkpoint(view, name):
    return next((lease["metadata"]["annotations"].get("gpuwb/checkpoint") for lease in view.of(name, "leases")), None)


def set_ready(view, name, status):
    ready = {"type": "Ready", "status": status, "lastTransitionTime": "2020-01-01T00:00:00Z"}
    view.api.patch(f"/api/v1/nodes/{name}/status", {"status": {"conditions": [ready]}})


def note(view, name, annotations):
    view.api.patch(f"{view.path('leases')}/{name}", {"metadata": {"annotations": annotations}})


def test_a_failure_found_after_a_stand_in_was_filed_outlives_its_runner(wb, node, view):
    name = node(faults=FAULTS)
    campaign = wb.test("mem", nodes=name, detach=True)
    found = wait_for(lambda: checkpoint(view, name))
    # A silent node's log is out of reach, so without the note nothing tells of the failure yet.
    note(view, name, {"gpuwb/checkpoint": None})
    set_ready(view, name, "Unknown")
    assert verdicts(wb.attach(campaign.id).wait()) == ["interrupted", "interrupted"]
    wb.cleanup()
    set_ready(view, name, "True")
    note(view, name, {"gpuwb/checkpoint": found})
    view.kill_runner(name)
    wb.cleanup()
    view.assert_clean(name)
    assert list(wb.history(campaign=campaign.id)["verdict"]) == ["interrupted", "fail"]
    assert len(view.of(name, "configmaps")) == 2


@pytest.mark.parametrize(("method", "path_part"), [("GET", "/leases/"), ("DELETE", "/jobs/")])
def test_a_failure_that_reaches_the_lease_during_a_sweep_is_kept(wb, node, view, meanwhile, method, path_part):
    name = node(faults=FAULTS)
    campaign = wb.test("mem", nodes=name, detach=True)
    found = wait_for(lambda: checkpoint(view, name))
    view.kill_runner(name)
    (pod,) = view.of(name, "pods")
    view.api.delete(f"{view.path('pods')}/{pod['metadata']['name']}", grace_s=0)
    wait_for(lambda: not view.of(name, "pods") and view.of(name, "jobs")[0]["status"].get("failed"))
    note(view, name, {"gpuwb/checkpoint": None})
    meanwhile(method, path_part, lambda: note(view, name, {"gpuwb/checkpoint": found}))
    wb.cleanup()
    view.assert_clean(name)
    assert list(wb.history(campaign=campaign.id)["verdict"]) == ["interrupted", "fail"]
    assert view.labels(name)["gpuwb/verdict"] == "fail"


def test_a_client_that_slept_does_not_test_again_a_node_whose_runner_died(wb, sandbox, node, view, meanwhile):
    name = node(faults=FAULTS)

    def another_client_runs_it():
        other = gpuwb.connect().attach("slept")
        wait_for(lambda: checkpoint(view, name))
        os.kill(view.under_test(name), signal.SIGKILL)
        other.wait()
        view.assert_clean(name)
        for gpu in FAULTS:
            sandbox.set_fault(name, gpu, None)

    meanwhile("POST", "/leases", another_client_runs_it, before=True)
    assert verdicts(wb.test("mem", nodes=name, campaign="slept").wait()) == ["interrupted", "fail"]
    assert list(wb.history(campaign="slept")["verdict"]) == ["interrupted", "fail"]
    view.assert_clean(name)


def test_the_reason_of_whoever_stopped_a_test_stands(wb, node, view, meanwhile):
    name = node(gpus=1, faults={0: "hang"})
    campaign = wb.test("mem", nodes=name, detach=True)
    os.kill(view.under_test(name), signal.SIGSTOP)
    (job,), (pod,) = view.of(name, "jobs"), view.of(name, "pods")

    def another_client_stops_it():
        note(view, name, {"gpuwb/ending": '{"verdict": "error", "reason": "the first cause"}'})
        view.api.delete(f"{view.path('jobs')}/{job['metadata']['name']}")

    # A sweep looks closely only at a test whose pod is not simply running.
    view.api.delete(f"{view.path('pods')}/{pod['metadata']['name']}")
    meanwhile("GET", "/leases/", another_client_stops_it)
    wb.cleanup()
    view.assert_clean(name)
    assert list(wb.history(campaign=campaign.id)["reason"]) == ["the first cause"]


def test_no_test_gives_way_to_a_pod_that_only_a_lagging_watch_shows_as_pending(
    wb, node, view, tenant, meanwhile, monkeypatch
):
    name, other, changes, placed = node(gpus=1, faults={0: "hang"}), node(gpus=1), informer.changes, threading.Event()

    def lagging(stream, kind):
        for change, item, version in changes(stream, kind):
            is_tenant = item is not None and item.metadata.namespace == "default"
            if not is_tenant or (change == "ADDED" and placed.wait(60)):
                yield change, item, version

    monkeypatch.setattr(informer, "changes", lagging)
    campaign = wb.test("mem", nodes=name)
    view.under_test(name)
    pod = tenant(name, schedulerName="volcano")
    view.api.create(f"{pod.path}/binding", {"metadata": {"name": pod.name}, "target": {"name": other}})
    asked = meanwhile("GET", pod.path, lambda: None)
    placed.set()
    wait_for(lambda: asked.is_set() or not view.of(name, "jobs"))
    campaign.cancel()
    assert reasons(campaign.wait()) == "the campaign was cancelled"


def test_a_release_is_not_undone_by_the_quarantine_of_the_failure_that_it_closed(wb, node, view, meanwhile):
    name = node(gpus=1, faults={0: "stuck-bit"})
    released = meanwhile("GET", "/daemonsets", lambda: wb.release(name))
    assert verdicts(wb.test("mem", nodes=name, quarantine=True).wait()) == ["fail"]
    assert released.is_set()
    assert "gpuwb/quarantined" not in view.labels(name)


def test_a_gpu_that_a_tenant_got_just_before_its_withdrawal_is_left_alone(wb, sandbox, node, view, tenant, monkeypatch):
    name, read = node(gpus=1), FleetReader.read

    def turn(healthy):
        sandbox.set_health(name, 0, healthy=healthy)
        wait_for(lambda: view.node(name)["status"]["allocatable"]["nvidia.com/gpu"] == str(int(healthy)))

    def slow_read(reader, *arguments):
        health = read(reader, *arguments)
        monkeypatch.setattr(FleetReader, "read", read)
        turn(healthy=True)
        tenant(name).running()
        turn(healthy=False)
        return health

    turn(healthy=False)
    monkeypatch.setattr(FleetReader, "read", slow_read)
    watched = wb.watch(selector=f"kubernetes.io/hostname={name}", recipe="mem")
    assert (verdicts(watched), list(watched.table("waiting")["node"])) == ([], [name])


def test_a_cancel_does_not_wait_for_every_node_to_be_started(wb, node, monkeypatch):
    names, send, started, is_back = [node(gpus=1) for _ in range(20)], Api.send, [], threading.Event()

    def slow(api, verb, path, **more):
        if verb == "POST" and path.endswith("/leases"):
            started.append(path)
            is_back.wait(60)
        return send(api, verb, path, **more)

    monkeypatch.setattr(Api, "send", slow)
    campaign = wb.test("mem", nodes=names, max_nodes=20)
    wait_for(lambda: started)
    execution_of(campaign).cancel()
    is_back.set()
    assert "interrupted" in verdicts(campaign.wait())
    assert len(started) < len(names)
