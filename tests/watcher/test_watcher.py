import contextlib
import io
import json
import re
import shutil
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import msgspec
import pytest
import yaml

import gpuwb
from gpuwb.automation.reported import watch_reported
from gpuwb.config.options import WatchOptions
from gpuwb.errors import UsageError
from gpuwb.model.gpus.simulated import SIMULATED_GPUS_VARIABLE, Fault, simulated_gpu
from gpuwb.workbench.handles.watch import MOST_REPORTS, Watch
from gpuwb.workbench.options.frames import rows_of
from tests.campaign.test_containers import recipe as container_recipe
from tests.commands import command
from tests.configs import config, config_map
from tests.conftest import H100, MI300X
from tests.in_process import listed, refused
from tests.runner.test_pre_start import Tenant, checked, workload
from tests.waiting import wait_for

AUTO = "AUTO_UNHEALTHY_GPU_WATCH"


@pytest.fixture
def rack(node, request):
    """Adds nodes that this test's watchers alone look at."""

    def add(**more):
        return node(**more | {"labels": {"rack": add.name, **more.get("labels", {})}})

    add.name = f"w{abs(hash(request.node.name))}"
    add.selector = f"rack={add.name}"
    return add


@pytest.fixture
def watch(wb, rack):
    def one_pass(**options):
        shortest = {} if {"config", "device_config"} & options.keys() else {"recipe": "quick"}
        return gpuwb.connect().watch(**{"selector": rack.selector} | shortest | options)

    return one_pass


def tested(watched, *columns):
    return [tuple(row[name] for name in columns or ("gpu", "verdict")) for row in rows_of(watched.table())]


tested.__test__ = False


def waiting(watched):
    return " | ".join(watched.table("waiting")["reason"])


@contextlib.contextmanager
def daemon(rack, tmp_path, *arguments):
    log = tmp_path / "watch.log"
    words = command("watch", "-l", rack.selector, "--interval", "0.3", "--report", tmp_path / "pages", *arguments)
    with log.open("w") as stream, subprocess.Popen(words, stderr=stream, stdout=subprocess.DEVNULL) as process:
        process.said = lambda text: wait_for(lambda: text in log.read_text(), timeout=120)
        try:
            process.said("Watching")
            yield process
        finally:
            process.terminate()
    assert "Traceback" not in log.read_text()


def test_an_unhealthy_gpu_alone_is_tested_once_for_each_incident(wb, sandbox, rack, view, watch, tenant):
    nvidia, amd = rack(gpus=4), rack(gpus=4, model=MI300X)
    pods = [tenant(nvidia).running(), tenant(amd, vendor="amd").running()]
    held = wb.health(rack.selector).query("workload.str.len() > 0")
    sick = {row.node: (int(row.gpu) + 1) % 4 for row in held.itertuples()}
    cards = {name: sandbox.gpus(name)[sick[name]].gpu for name in (nvidia, amd)}
    failures = {(name, sick[name], card.uuid, "fail") for name, card in cards.items()}

    def turn(healthy):
        for name, gpu in sick.items():
            sandbox.set_health(name, gpu, healthy=healthy)

    assert (watch().exit_status, view.events(nvidia), view.events(amd)) == (0, [], [])
    for name, gpu in sick.items():
        sandbox.set_fault(name, gpu, Fault.STUCK_BIT)
    turn(healthy=False)
    first = watch()
    assert (set(tested(first, "node", "gpu", "uuid", "verdict")), first.exit_status) == (failures, 1)
    for name, prefix, key in ((nvidia, "gpuwb/", str(sick[nvidia])), (amd, "testrunner.amd.com/", cards[amd].kfd_id)):
        (event,) = view.events(name)
        assert (event["reason"], event["metadata"]["labels"][f"{prefix}trigger"]) == ("TestFailed", AUTO.lower())
        assert list(json.loads(event["message"])[0]["suitesResult"]) == [key]

    again = watch(duration=0.3, interval=0.1, cooldown=0)
    assert (tested(again), again.exit_status) == ([], 3)
    turn(healthy=True)
    assert watch().verdict == "warn"
    turn(healthy=False)
    assert waiting(watch()).count("(--cooldown)") == 2
    assert set(tested(watch(cooldown=0), "node", "gpu", "uuid", "verdict")) == failures
    assert [pod.status()["phase"] for pod in pods] == ["Running"] * 2
    entries = wb._connection.synced_history().entries()
    for name in sick:
        assert len(view.events(name)) == 2
        assert [entry.happening for entry in entries if entry.node == name] == ["unhealthy", "recovered", "unhealthy"]
    view.assert_clean(*sick)


def test_neither_watchers_at_once_nor_an_exporter_that_falls_silent_test_anything_twice(sandbox, rack, view, watch):
    name = rack()
    sandbox.set_health(name, 1, healthy=False)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: watch(), range(3)))
    assert len(view.events(name)) == len(view.of(name, "configmaps")) - 1 == 1
    (step,) = {step for result in results for (step,) in tested(result, "next_step")}
    assert "until the node's device plugin is restarted" in step
    assert tested(watch(exporter_port=1, cooldown=0)) == tested(watch(cooldown=0)) == []


def test_each_route_reaches_the_withdrawn_gpu_and_stops_when_allocatable_rises(sandbox, rack, view, watch):
    routes = [
        ({}, None, '"runtimeClassName": "nvidia"'),
        ({}, "cdi", "nvidia.cdi.k8s.io/container.test"),
        ({}, "volume-mounts", "/var/run/nvidia-container-devices/GPU-"),
        ({"cloud.google.com/gke-accelerator": "nvidia-h100-80gb"}, None, "/home/kubernetes/bin/nvidia"),
    ]
    names = [rack(labels=labels | {"way": str(way)}, faults={1: "hang"}) for way, (labels, *_) in enumerate(routes)]
    watches, pods = [], []
    with ThreadPoolExecutor(len(routes)) as pool:
        try:
            for way, (_, route, _) in enumerate(routes):
                sandbox.set_health(names[way], 1, healthy=False)
                watches.append(pool.submit(watch, route=route, selector=f"{rack.selector},way={way}"))
            for name in names:
                view.under_test(name)
                pods += view.of(name, "pods")
                wait_for(lambda name=name: "gpuwb/progress" in view.of(name, "leases")[0]["metadata"]["annotations"])
        finally:
            for name in names:
                sandbox.set_health(name, 1, healthy=True)
    for (*_, sign), pod, watched in zip(routes, pods, watches, strict=True):
        assert sign in json.dumps(pod)
        assert "limits" not in pod["spec"]["containers"][0]["resources"]
        ((gpu, verdict, reason),) = tested(watched.result(), "gpu", "verdict", "reason")
        assert (gpu, verdict, "may be allocatable again" in reason) == (1, "interrupted", True)


def test_a_route_that_reaches_nothing_is_our_error_unless_the_gpu_is_off_the_bus(sandbox, rack, watch):
    sound, lost = rack(name="route-1"), rack(name="route-2", faults={0: "lost"})
    for name in (sound, lost):
        sandbox.set_health(name, 0, healthy=False)
    assert sorted(tested(watch(route="default-runtime"), "node", "verdict")) == [(sound, "error"), (lost, "fail")]


def test_an_old_xid_79_fails_no_gpu_that_nobody_looked_for(wb, sandbox, rack):
    sandbox.set_health(rack(faults={0: "lost"}), 0, healthy=False)
    assert tested(gpuwb.connect(image="unpullable").watch(selector=rack.selector)) == [(0, "error")]


def test_a_held_gpu_waits_visibly_and_one_that_is_still_allocatable_waits_for_the_whole_node(
    sandbox, rack, view, watch, tenant
):
    held, allocatable = rack(model=MI300X), rack(model=MI300X, exporter=False)
    pods = [tenant(held, gpus=2, vendor="amd").running(), tenant(allocatable, vendor="amd").running()]
    sandbox.set_health(held, 0, healthy=False)
    view.patch_node(allocatable, {"metadata": {"labels": {"metricsexporter.amd.com.gpu.1.state": "unhealthy"}}})
    busy = watch()
    reasons = busy.table("waiting").set_index("node")["reason"]
    assert (f"GPU 0 is in use by default/{pods[0].name}" in reasons[held], busy.exit_status) == (True, 3)
    assert "needs the whole node idle" in reasons[allocatable]
    for pod in pods:
        sandbox.api.delete(pod.path)
    wait_for(lambda: not any(pod.read() for pod in pods))
    expected = {(name, gpu, sandbox.gpus(name)[gpu].gpu.uuid, "pass") for name, gpu in ((held, 0), (allocatable, 1))}
    assert set(tested(watch(), "node", "gpu", "uuid", "verdict")) == expected


def test_when_no_source_names_the_gpu_the_node_is_tested_and_a_silent_source_starts_nothing(
    sandbox, rack, watch, capsys
):
    name = rack(gpus=3, exporter=False)
    silent = watch()
    assert (tested(silent), silent.exit_status) == ([], 3)
    assert "health is unknown" in capsys.readouterr().out
    sandbox.set_health(name, 0, healthy=False)
    assert sorted(tested(watch(), "verdict")) == [("pass",), ("pass",), ("skipped",)]
    assert "no source says which GPU" in capsys.readouterr().out
    assert tested(watch(cooldown=0)) == []


def test_when_much_of_the_fleet_turns_unhealthy_at_once_it_holds_back(sandbox, rack, watch):
    for name in [rack(gpus=1) for _ in range(3)]:
        sandbox.set_health(name, 0, healthy=False)
    held = watch()
    assert (tested(held), waiting(held).count("3 nodes turned unhealthy at once")) == ([], 3)
    assert tested(watch(max_unhealthy=3, max_nodes=2)) == [(0, "pass")] * 3


def test_the_per_node_recipe_of_amds_own_configmap_is_the_one_that_runs(sandbox, rack, watch, samples):
    for name in (rack(name="node1", model=MI300X), rack(name="node2", model=MI300X)):
        sandbox.set_health(name, 1, healthy=False)
    watched = watch(config=samples / "amd" / "configmap-auto-global-and-node-v1.2.yaml")
    assert sorted(tested(watched, "node", "recipe")) == [("node1", "mem"), ("node2", "gst_single")]


def test_after_a_killed_watcher_and_runner_the_interrupted_test_is_run_again(wb, sandbox, rack, view, watch, tmp_path):
    name = rack(faults={1: "hang"})
    sandbox.set_health(name, 1, healthy=False)
    with daemon(rack, tmp_path) as process:
        view.under_test(name)
        process.kill()
    view.kill_runner(name)
    sandbox.set_fault(name, 1, None)
    assert tested(watch()) + tested(watch()) + tested(watch()) == [(1, "interrupted"), (1, "pass")]
    view.assert_clean(name)


def test_a_restarted_watcher_starts_a_stored_container_only_if_it_is_its_own(rack, watch, tmp_path):
    rack(gpus=1, model=MI300X, exporter=False, labels={"metricsexporter.amd.com.gpu.0.state": "unhealthy"})
    site = container_recipe(f"touch {tmp_path}/ran")
    with patch("gpuwb.cluster.jobs.leases.acquire", side_effect=MemoryError):
        assert tested(watch(recipe=site)) == []
    assert (tested(watch()), (tmp_path / "ran").exists()) == ([], False)
    assert tested(watch(recipe=site), "recipe", "verdict") == [("site", "pass")]


def test_one_pass_through_the_notebook(wb, sandbox, rack, tmp_path):
    name = rack(faults={1: "wrong-product"})
    sandbox.set_health(name, 1, healthy=False)
    with pytest.raises(UsageError, match=r"cannot read absent\.json"):
        watch_reported({"config": "absent.json"}, None, sys.stderr)
    (row,) = listed("watch", "--once", "-l", rack.selector, "--report", "w.html", status=1)
    assert (row["node"], row["gpu"], row["verdict"], row["trigger"]) == (name, 1, "fail", AUTO.lower())
    page = (tmp_path / "w.html").read_text()
    assert row["uuid"] in page
    assert re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC", page.partition("<h1")[2].partition("<h2")[0])


def test_fail_on_warn_makes_a_warning_exit_1_in_watch_run_and_attach(wb, sandbox, rack):
    name = rack(faults={1: "ecc-off"})
    found = listed("run", "mem", "--node", name, "--fail-on", "warn", status=1)
    assert [row["verdict"] for row in found] == ["pass", "warn"]
    listed("attach", found[0]["campaign"], "--fail-on", "warn", status=1)
    listed("attach", found[0]["campaign"])
    sandbox.set_health(name, 1, healthy=False)
    (row,) = listed("watch", "--once", "-l", rack.selector, "--fail-on", "warn", status=1)
    assert row["verdict"] == "warn"
    assert "add --once" in refused("watch", "--fail-on", "warn")
    assert "gpuwb attach" in refused("run", "--detach", "--fail-on", "warn")


def test_a_device_config_gives_the_selector_tolerations_and_config(
    sandbox, rack, view, watch, tenant, tmp_path, caplog
):
    chosen = {"model": MI300X, "labels": {"chosen": "yes"}, "taints": ["special=gpu:NoSchedule"]}
    ours, theirs, unselected = rack(**chosen), rack(**chosen), rack(model=MI300X)
    runner = tenant(theirs, gpus=0, tolerations=[{"operator": "Exists"}]).running()
    view.api.patch(runner.path, {"metadata": {"labels": {"app.kubernetes.io/name": "test-runner"}}})
    view.api.create(view.path("configmaps"), config_map(config(everywhere={AUTO: [{"Recipe": "mem"}]}), ours))
    for name in (ours, theirs, unselected):
        sandbox.set_health(name, 0, healthy=False)

    def device_config(enable):
        spec = {
            "enable": enable,
            "config": {"name": ours},
            "selector": {"chosen": "yes"},
            "tolerations": [{"operator": "Exists"}],
        }
        manifest = {"kind": "DeviceConfig", "metadata": {"namespace": "gpuwb"}, "spec": {"testRunner": spec}}
        (tmp_path / "device.yaml").write_text(yaml.safe_dump(manifest))
        return tmp_path / "device.yaml"

    assert "testRunner is not enabled" in waiting(watch(device_config=device_config(False)))
    assert "metricsExporter is not enabled" in caplog.text
    watched = watch(device_config=device_config(True))
    assert tested(watched, "node", "recipe", "verdict") == [(ours, "mem", "pass")]
    assert waiting(watched) == "not tested: AMD's own test runner is running on the node"


def test_a_new_node_is_tested_once(rack, watch):
    rack(gpus=1)
    assert tested(watch(new_nodes="quick"), "recipe", "verdict") == [("quick", "pass")]
    assert tested(watch(new_nodes="quick")) == []


def test_a_lone_machine_is_watched_too(monkeypatch, home, caplog):
    gpus = [simulated_gpu("lone", index, H100, Fault.ECC if index else None) for index in range(2)]
    monkeypatch.setenv(SIMULATED_GPUS_VARIABLE, msgspec.json.encode(gpus).decode())
    (home / "history").mkdir(parents=True)
    (home / "history" / "incidents-sim.json").write_bytes(b'{"1": \xff')
    with contextlib.suppress(OSError), Path("/dev/full").open("w") as full_log, contextlib.redirect_stdout(full_log):
        watched = gpuwb.local().watch(device="sim", recipe="quick")
    assert tested(watched) == [(1, "fail")]
    assert "incidents-sim.json is damaged" in caplog.text
    assert tested(gpuwb.local().watch(device="sim", cooldown=0)) == []


def test_a_failed_pre_start_check_marks_no_node_and_its_gpu_is_tested_once_the_pod_lets_go(sandbox, rack, view, watch):
    name, tenant = rack(faults={1: "stuck-bit"}), Tenant(sandbox.api)
    tenant.start(checked(workload(name, gpus=2)))
    wait_for(lambda: "lastState" in (status := str(tenant.status())) and "terminated" in status)
    assert f"is in use by {tenant.name}/work" in waiting(watch())
    assert "gpuwb/verdict" not in view.labels(name)
    sandbox.api.delete(f"{tenant.path}/pods/work")
    wait_for(lambda: sandbox.api.find(f"{tenant.path}/pods/work", dict) is None)
    assert tested(watch()) == [(1, "fail")]
    assert (view.labels(name)["gpuwb/verdict"], tested(watch(cooldown=0))) == ("fail", [])


def test_neither_damaged_objects_nor_a_disk_that_cannot_be_written_stop_a_watch(wb, sandbox, rack, view, home, caplog):
    name, log, pages = rack(faults={1: "stuck-bit"}), io.StringIO(), home / "pages"
    incident = {"symptom": {"gpu": {"index": 1}, "why": "", "evidence": ["xid-48"]}, "since": "2030-01-01T00:00:00Z"}
    note = {"0": incident | {"since": "2030-01-01T00:00:00"}, "1": incident | {"campaign": name}}
    for kind in ("campaign", "record", "entry"):
        labels = {"gpuwb/kind": kind}
        view.api.create(view.path("configmaps"), {"metadata": {"name": f"{kind}-{name}", "labels": labels}})
    event = {"metadata": {"name": name}, "involvedObject": {"namespace": "gpuwb"}, "source": {"component": "gpuwb"}}
    view.api.create(view.path("events"), event | {"reason": "TestFailed", "lastTimestamp": "0000-06-01T00:00:00Z"})
    options = WatchOptions(duration=None, interval=0.2, selector=rack.selector, recipe="quick", reports=str(pages))
    endless = Watch(wb._connection, options, log)
    shutil.rmtree(home / "history")
    for blocked in (home / "history", pages):
        blocked.touch()
    sandbox.set_health(name, 1, healthy=False)
    view.patch_node(name, {"metadata": {"annotations": {"gpuwb/incidents": json.dumps(note)}}})
    with ThreadPoolExecutor() as pool:
        watched = pool.submit(endless.run)
        try:
            wait_for(lambda: "has no report: cannot write the report" in log.getvalue() or watched.done())
        finally:
            endless.stop.set()
    assert tested(watched.result()) == [(1, "fail")]
    assert "Tests go on, and their records wait in the cluster" in log.getvalue()
    assert caplog.text.count(f"gpuwb/incidents of node {name} is damaged") == 1
    assert f"the stored plan of campaign {name} cannot be used" in caplog.text
    (home / "history").unlink()
    (row,) = rows_of(wb.history(name))
    assert row["verdict"] == wb.attach(row["campaign"]).wait().verdict == "fail"


# Last, since Kubernetes' controllers are slow for a while after the API server's restart.
def test_a_daemon_follows_config_edits_survives_a_lost_server_and_serves_its_metrics(wb, sandbox, rack, view, tmp_path):
    first, second, pages = rack(faults={0: "hang"}), rack(), tmp_path / "pages"
    path = f"{view.path('configmaps')}/{first}"
    view.api.create(view.path("configmaps"), config_map(config(everywhere={AUTO: [{"TimeoutSeconds": 3}]}), first))
    pages.mkdir()
    for name in ("auto-mine", *(f"auto-000101-{number:010}" for number in range(MOST_REPORTS))):
        (pages / f"{name}.html").touch()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def served(name):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{name}") as page:
            return set(page.read().decode().splitlines())

    with daemon(rack, tmp_path, "--config", f"configmap/{first}", "--listen", port) as process:
        sandbox.set_health(first, 0, healthy=False)
        process.said(f"{first}: testing")
        view.api.patch(path, {"data": {"config.json": config(everywhere={AUTO: [{"Recipe": "mem"}]})}})
        process.said("GPU 0 timeout")
        view.api.patch(path, {"data": {"config.json": "{"}})
        process.said("the last good configuration is kept")
        sandbox.set_health(second, 1, healthy=False)
        process.said("GPU 1 pass")
        metrics = {
            'gpuwb_gpus{state="unhealthy"} 2.0',
            'gpuwb_tests_total{verdict="timeout"} 1.0',
            "gpuwb_config_broken 1.0",
        }
        wait_for(lambda: metrics <= served("metrics"))
        sandbox.restart_api_server()
        third = rack(exporter=False)
        sandbox.set_health(third, 0, healthy=False)
        process.said(f"{third}: {sandbox.gpus(third)[1].gpu.uuid} pass")
        assert served("healthz") == {"ok"}
    assert process.returncode == 0
    sizes = [page.stat().st_size for page in pages.glob("auto-*-*.html")]
    assert (len(sizes), sum(map(bool, sizes)), (pages / "auto-mine.html").exists()) == (MOST_REPORTS, 3, True)
    assert list(wb.history([first, second])["recipe"]) == ["gst_single", "mem"]
    assert len(wb.events().query("reason == 'TestConfigError' and message.str.contains(@first)")) == 1
