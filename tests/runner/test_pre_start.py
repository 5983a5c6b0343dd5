import json
import os
import secrets
import time
from pathlib import Path

import msgspec
import pytest
import yaml

from gpuwb import UsageError
from gpuwb.cluster.client.objects import Pod as PodObject
from gpuwb.cluster.install.manifest_files import as_yaml, read_manifest
from gpuwb.cluster.install.pre_start_manifest import Check, add_check
from gpuwb.cluster.jobs.pre_start import OnError
from gpuwb.health.fleet import FleetReader, Sources
from gpuwb.model.recipes.run_spec import RunSpec
from gpuwb.model.results.cases import Backend, Case
from gpuwb.model.results.verdicts import FailOn, Verdict
from gpuwb.runner.modes.pre_start import Latch
from tests.commands import gpuwb, refusal, rows
from tests.conftest import H100, MI300X
from tests.health.cluster import health_of, inputs, states
from tests.health.test_machine import simulate
from tests.sandbox.pods import tenant_container
from tests.waiting import wait_for

CHECK = Check(image="node", device=Backend.SIM, on_error=OnError.HOLD, recipe="quick")
RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def workload(node="any", gpus=1, vendor="nvidia", **spec):
    containers = [tenant_container(gpus=gpus, vendor=vendor, securityContext=RESTRICTED)]
    spec = {"nodeSelector": {"kubernetes.io/hostname": node}, "containers": containers, **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "work"}, "spec": spec}


def checked(manifest, check=CHECK):
    add_check([manifest], check, "file")
    return manifest


class Tenant:
    """A namespace that enforces Pod Security `restricted`, and whose account has no rights."""

    def __init__(self, api):
        self.api, self.name = api, f"tenant-{secrets.token_hex(3)}"
        self.path = f"/api/v1/namespaces/{self.name}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        api.create("/api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}})
        wait_for(lambda: api.find(f"{self.path}/serviceaccounts/default", dict))

    def start(self, manifest):
        self.api.create(f"{self.path}/pods", manifest)

    def status(self):
        return self.api.get(f"{self.path}/pods/work", dict)["status"]

    def check(self):
        return self.status().get("initContainerStatuses", [{"state": {}, "restartCount": 0}])[0]

    def ended_check(self):
        return wait_for(lambda: self.check()["state"].get("terminated"))

    def events(self):
        return [event for event in self.api.items(f"{self.path}/events", dict) if event["reason"].startswith("Test")]

    def allow(self, **rights):
        rules = [{"apiGroups": [""], "resources": [name], "verbs": verbs} for name, verbs in rights.items()]
        named, rbac = {"metadata": {"name": self.name}}, "/apis/rbac.authorization.k8s.io/v1"
        account = {"kind": "ServiceAccount", "name": "default", "namespace": self.name}
        self.api.create(f"{rbac}/clusterroles", named | {"rules": rules})
        binding = {"roleRef": {"kind": "ClusterRole", "name": self.name}, "subjects": [account]}
        self.api.create(f"{rbac}/clusterrolebindings", named | binding)


@pytest.fixture
def tenant(sandbox):
    made = Tenant(sandbox.api)
    yield made
    sandbox.api.delete(f"{made.path}/pods/work", grace_s=0)


def test_a_workload_starts_on_sound_gpus(sandbox, node, tenant, wb):
    printed = gpuwb("manifest", "pre-start", "-", input=yaml.safe_dump(workload(node()))).stdout
    tenant.start(yaml.safe_load(printed))
    assert json.loads(tenant.ended_check()["message"])["verdict"] == "pass"
    wait_for(lambda: tenant.status()["phase"] == "Running")
    assert tenant.events() == []


@pytest.mark.parametrize(
    ("model", "vendor", "fault"), [(H100, "nvidia", "stuck-bit"), (MI300X, "amd", "wrong-product")]
)
def test_a_faulty_gpu_holds_the_workload_and_a_retry_cannot_pass(sandbox, node, tenant, model, vendor, fault):
    name = node(2, model, {1: fault})
    before = sandbox.api.get(f"/api/v1/nodes/{name}", dict)["metadata"]
    tenant.start(checked(workload(name, 2, vendor)))
    wait_for(lambda: tenant.check().get("lastState"))
    sandbox.set_fault(name, 1, None)
    tries = tenant.check()["restartCount"]
    wait_for(lambda: (now := tenant.check())["restartCount"] > tries and "waiting" in now["state"])
    assert tenant.check()["lastState"]["terminated"]["exitCode"] == 1
    assert tenant.status()["phase"] == "Pending"

    sound, faulty = health_of(sandbox, name).gpus
    assert (sound.state, faulty.state, faulty.findings[0].source) == ("healthy", "warning", "pre-start")
    assert faulty.workload == (f"{tenant.name}/work",)
    assert sandbox.api.get(f"/api/v1/nodes/{name}", dict)["metadata"] == before


@pytest.mark.parametrize("on_nodes", [["patch"], ["get", "patch"]])
def test_with_rights_it_labels_the_node_and_writes_an_event(sandbox, node, tenant, wb, on_nodes):
    name = node(1, faults={0: "stuck-bit"})
    tenant.allow(events=["create"], nodes=on_nodes)
    config = {"PRE_START_JOB_CHECK": {"TestCases": [{"Recipe": "mem"}]}}
    config = {"TestConfig": {"GPU_HEALTH_CHECK": {"TestLocationTrigger": {name: {"TestParameters": config}}}}}
    data = {"config.json": json.dumps(config)}
    sandbox.api.create(f"{tenant.path}/configmaps", {"metadata": {"name": "tests"}, "data": data})

    def labels():
        return sandbox.api.get(f"/api/v1/nodes/{name}", dict)["metadata"]["labels"]

    before = labels()
    check = msgspec.structs.replace(CHECK, recipe=None, config_map="tests")
    tenant.start(checked(workload(name, restartPolicy="Never"), check))
    wait_for(lambda: labels().get("gpuwb/gpu_health_check.mem") == "running")
    wait_for(lambda: tenant.status()["phase"] == "Failed")
    (event,) = tenant.events()
    assert (event["reason"], event["metadata"]["labels"]["gpuwb/trigger"]) == ("TestFailed", "pre_start_job_check")
    assert labels() == before
    (row,) = wb.health(nodes=[name]).to_dict("records")
    assert (row["state"], row["workload"]) == ("warning", [])


@pytest.mark.parametrize(("policy", "phase"), [(OnError.HOLD, "Failed"), (OnError.ALLOW, "Running")])
def test_on_error_decides_a_run_with_no_verdict(sandbox, node, tenant, policy, phase):
    name = node(1, faults={0: "crash"})
    tenant.start(checked(workload(name, restartPolicy="Never"), msgspec.structs.replace(CHECK, on_error=policy)))
    assert json.loads(tenant.ended_check()["message"])["verdict"] == "error"
    wait_for(lambda: tenant.status()["phase"] == phase)
    assert states(health_of(sandbox, name)) == ["healthy"]


def test_a_tenants_word_reaches_only_its_own_gpus(sandbox, node):
    own, other = node(), node()
    uuids = [card.gpu.uuid for name in (own, other) for card in sandbox.gpus(name)]
    nodes, pods = inputs(sandbox.api, own, other)

    def after(*named, gpus=1, **more):
        said = {"gpuwb": "pre-start", "verdict": "fail", "failed": [{"uuid": uuid} for uuid in named]} | more
        ended = {"state": {"terminated": {"exitCode": 1, "message": json.dumps(said)}}}
        pod = workload(gpus=gpus, nodeName=own) | {"status": {"initContainerStatuses": [ended]}}
        healths = FleetReader(sandbox.api, Sources()).read(nodes, [*pods, msgspec.convert(pod, PodObject)])
        return [gpu.gpu.uuid for health in healths for gpu in health.gpus if gpu.state != "healthy"]

    assert after(uuids[1]) == [uuids[1]]
    assert after(*uuids) == [uuids[0]]
    assert after(uuids[2]) == after(uuids[0], gpus=0) == after(uuids[0], reason=7) == after("<b>") == []


@pytest.mark.parametrize("kind", ["Job", "Deployment", "StatefulSet", "CronJob"])
def test_the_check_comes_first_and_requests_the_sum(kind):
    sidecar = tenant_container(name="sidecar", gpus=1, restartPolicy="Always")
    pod = workload(initContainers=[sidecar, tenant_container(name="set-up", gpus=1)])
    pod["spec"]["containers"].append({"name": "big", "resources": {"limits": {"nvidia.com/gpu": "2", "memory": "8Gi"}}})
    spec = {"template": {"spec": pod["spec"]}}
    manifest = {"kind": kind, "spec": {"jobTemplate": {"spec": spec}} if kind == "CronJob" else spec}
    once = json.dumps(checked(manifest))
    first, *others = pod["spec"]["initContainers"]
    assert first["resources"]["limits"] == {"nvidia.com/gpu": 4, "memory": "8Gi"}
    assert [container["name"] for container in others] == ["sidecar", "set-up"]
    assert json.dumps(checked(manifest)) == once


def test_a_gpu_workload_of_an_unknown_kind_is_not_passed_over_in_silence(caplog):
    add_check([workload(), {"kind": "PyTorchJob", "spec": {"workers": [workload()]}}], CHECK, "file")
    assert "PyTorchJob: it requests GPUs and gets no check" in caplog.text


def test_the_rest_of_a_manifest_keeps_its_meaning():
    Path("in.yaml").write_text(
        "kind: X\nmode: 0644\nflag: yes\nday: 2025-01-02\nat: 12:30\ntexts: ['y', '1e3', '08']\n"
    )
    printed = as_yaml(read_manifest("in.yaml"))
    expected = {"mode": 0o644, "flag": True, "day": "2025-01-02", "at": "12:30", "texts": ["y", "1e3", "08"]}
    assert yaml.safe_load(printed) == {"kind": "X", **expected}
    assert '- "y"\n- "1e3"\n- "08"' in printed


def test_amds_example_keeps_its_other_objects(samples):
    objects, original = (read_manifest(samples / "amd/deployment-pre-start-check.yaml") for _ in range(2))
    add_check(objects, CHECK, "file")
    assert objects[:-1] == original[:-1]
    assert objects[-1]["spec"]["template"]["spec"]["initContainers"][0]["resources"]["limits"] == {"amd.com/gpu": 8}


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        (workload(gpus=0), "requests a GPU"),
        (workload(gpus="{{ gpus }}"), "not a whole number"),
        ({"kind": "Service"}, "requests a GPU"),
        ({"kind": "Job", "spec": {}}, "cut off"),
        (workload(containers=["main"]), "malformed"),
    ],
)
def test_a_manifest_that_cannot_take_the_check_is_refused(manifest, cause):
    with pytest.raises(UsageError, match=cause):
        checked(manifest)


def test_a_sites_own_recipe_travels_in_the_manifest(monkeypatch):
    Path("own.yaml").write_text("name: own\nactions: [{kind: memory, seconds: 1}]\n")
    Path("pod.json").write_text(json.dumps(workload()))
    printed = gpuwb("manifest", "pre-start", "pod.json", "--recipe", "own.yaml", "--device", "sim", "-o", "json")
    Path("own.yaml").unlink()
    (container,) = json.loads(printed.stdout)["spec"]["initContainers"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "some"))
    monkeypatch.setenv("LOG_MOUNT_DIR", "logs")
    simulate(monkeypatch, None)
    (row,) = rows(*container["command"][1:])
    assert (row["recipe"], row["trigger"], row["node"]) == ("own", "pre_start_job_check", "some")


def test_logs_are_pruned_by_age_and_size_and_a_latch_binds_one_pod(monkeypatch):
    logs = Path("logs")
    logs.mkdir()
    files = {"old_gpuwb.json.gz": (40, 1), "old_result.gz": (40, 1), "new_gpuwb.json.gz": (1, 1)}
    for name, (days, size) in files.items():
        (logs / name).write_bytes(b"x" * size)
        os.utime(logs / name, (time.time() - days * 86400,) * 2)
    for name, value in {"TEST_TRIGGER": "pre_start_job_check", "LOG_MOUNT_DIR": "logs", "POD_UID": "one"}.items():
        monkeypatch.setenv(name, value)
    simulate(monkeypatch, "lost")
    gpuwb("check", "quick", "--device", "sim", "--on-error", "allow", status=1)
    assert {path.name for path in logs.iterdir()} & files.keys() == {"old_result.gz", "new_gpuwb.json.gz"}

    os.truncate(logs / "new_gpuwb.json.gz", 300 << 20)
    monkeypatch.setenv("POD_UID", "another")
    simulate(monkeypatch, None)
    gpuwb("check", "quick", "--device", "sim")
    assert not (logs / "new_gpuwb.json.gz").exists()
    assert list(logs.glob("*_PRE_START_JOB_CHECK_quick_gpuwb.json.gz"))
    monkeypatch.setenv("POD_UID", "one")
    assert "already failed its GPU check" in gpuwb("check", "quick", "--device", "sim", status=1).stderr


def test_with_fail_on_warn_a_warning_holds_the_workload_and_is_latched(monkeypatch):
    Path("logs").mkdir()
    for name, value in {"TEST_TRIGGER": "pre_start_job_check", "LOG_MOUNT_DIR": "logs", "POD_UID": "one"}.items():
        monkeypatch.setenv(name, value)
    check = ("check", "quick", "--device", "sim", "--on-error", "allow")
    simulate(monkeypatch, "ecc-off", "crash")
    gpuwb(*check)
    gpuwb(*check, "--fail-on", "warn", status=1)
    simulate(monkeypatch, None)
    assert "already failed its GPU check" in gpuwb(*check, "--fail-on", "warn", status=1).stderr


def test_only_the_run_that_set_a_latch_can_take_it_back(tmp_path, monkeypatch):
    monkeypatch.setenv("POD_UID", "one")
    latch = Latch(tmp_path, FailOn.FAIL)

    def held_after(run, verdict):
        latch.note(RunSpec(run=run, node="n", case=Case(), recipe={}, device=Backend.SIM).untested(verdict, "why"))
        return latch.failure() is not None

    steps = [("a", Verdict.FAIL), ("a", Verdict.ERROR), ("b", Verdict.FAIL), ("c", Verdict.FAIL), ("c", Verdict.ERROR)]
    assert [held_after(*step) for step in steps] == [True, False, True, True, True]


@pytest.mark.parametrize(("trigger", "cause"), [("AUTO_UNHEALTHY_GPU_WATCH", "gpuwb watch"), ("PRESTRT", "PRE_START")])
def test_a_trigger_that_check_cannot_serve_is_refused(monkeypatch, trigger, cause):
    monkeypatch.setenv("TEST_TRIGGER", trigger)
    assert cause in refusal("check", "--device", "sim")
