"""The workflows, the alert rules and the end-to-end suite's own rules."""

import os
import re
import shutil
import subprocess
import sys

import platformdirs
import pytest
import yaml

from gpuwb.sandbox.control_plane.programs import install_once
from tests.commands import ROOT
from tests.conftest import unavailable

WORKFLOWS = sorted((ROOT / ".github/workflows").iterdir())


def read(path):
    # BaseLoader, or `on` would be True.
    return yaml.load(path.read_text(), yaml.BaseLoader)


def run(*command, **options):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False, **options)
    return done.returncode, done.stdout + done.stderr


def test_actionlint_and_shellcheck_find_nothing():
    prefix, names = platformdirs.user_cache_path("gpuwb") / "actionlint", ("actionlint", "shellcheck")
    try:
        install_once(prefix, names, names, "actionlint and shellcheck")
    except Exception as error:
        unavailable(f"actionlint cannot be installed: {error}")
    actionlint, shellcheck = (prefix / "bin" / name for name in names)
    assert run(actionlint, "-shellcheck", shellcheck, "-config-file", ".github/actionlint.yaml", *WORKFLOWS) == (0, "")
    assert run(shellcheck, "deploy/kind-gpu.sh", "deploy/slim.sh") == (0, "")


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
def test_each_workflow_only_reads_is_pinned_and_ends(path):
    workflow = read(path)
    assert workflow["permissions"] == {"contents": "read"}
    # Only whoever may push a tag can start the one that has a secret.
    if workflow["on"] != {"push": {"tags": ["v*"]}}:
        assert not re.search(r"secrets[.:\[]|github\.token|pull_request_target", path.read_text())
    for job in workflow["jobs"].values():
        assert "permissions" not in job
        assert int(job["timeout-minutes"]) <= 60
        # Whatever can reach a machine of ours is started by a person alone.
        assert job["runs-on"] == "ubuntu-24.04" or list(workflow["on"]) == ["workflow_dispatch"]
        assert all(
            re.fullmatch(r"actions/[\w-]+@[0-9a-f]{40}", step["uses"]) for step in job["steps"] if "uses" in step
        )


def test_the_gpu_workflow_uses_a_gpu_keeps_its_report_and_tears_down():
    (job,) = read(ROOT / ".github/workflows/test-e2e-gpu.yml")["jobs"].values()
    assert job["runs-on"] == ["self-hosted", "linux", "x64", "gpu"]
    assert job["env"]["E2E_DEVICE"] == "cuda"
    upload, teardown = job["steps"][-2:]
    assert upload["if"] == teardown["if"] == "always()"
    assert job["env"]["E2E_REPORTS"].endswith(upload["with"]["path"])
    assert "kind delete cluster" in teardown["run"]
    script = (ROOT / "deploy/kind-gpu.sh").read_text()
    assert "/k8s-device-plugin/v0.17.0/" in script
    assert re.search(r"kindest/node:\S+@sha256:[0-9a-f]{64}", script)


@pytest.mark.parametrize(("name", "job"), [("images", "build"), ("release", "push")])
def test_the_workflows_build_the_dockerfiles_targets(name, job):
    targets = read(ROOT / f".github/workflows/{name}.yml")["jobs"][job]["strategy"]["matrix"]["target"]
    stages = re.findall(r"^FROM \S+ AS (\w+)", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)
    assert set(targets) == {"cuda12", "cuda13", "rocm", "workbench"} <= set(stages)


def test_with_no_gpu_the_cuda_suite_fails_and_does_not_skip(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("E2E_", "PYTEST_"))}
    env |= {"E2E_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}
    pytest_there = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}")
    status, said = run(*pytest_there, "tests/e2e", env=env)
    assert status == 1
    assert "no GPU was found" in said
    assert "1 failed" in said


def test_promtool_checks_and_tests_every_alert():
    if shutil.which("promtool") is None:
        unavailable("promtool is not on PATH")
    files = sorted(ROOT.glob("deploy/*_test.yaml"))
    for command in (("check", "rules", "deploy/alerts.yaml"), ("test", "rules", *files)):
        status, said = run("promtool", *command)
        assert status == 0, said
    cases = [case for file in files for test in read(file)["tests"] for case in test["alert_rule_test"]]
    alerts = {rule["alert"] for rule in read(ROOT / "deploy/alerts.yaml")["groups"][0]["rules"]}
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == alerts
