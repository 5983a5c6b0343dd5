"""From `install` to `uninstall` on a real device. docs/development/gpu-ci.md lists the E2E_ variables."""

import fcntl
import os
import secrets
from pathlib import Path

import pytest

from tests.commands import ROOT, gpuwb, rows

DEVICE = os.environ.get("E2E_DEVICE") or "cpu"


def _path(variable):
    """Tests run in folders of their own, so a relative path is taken from the checkout."""
    return ROOT / os.environ[variable] if os.environ.get(variable) else None


@pytest.fixture
def target(request, monkeypatch, tmp_path_factory):
    """The flags that choose what to test, and how many devices must answer; None where only the run can say."""
    assert DEVICE in ("cpu", "cuda"), f"E2E_DEVICE is cpu or cuda, not {DEVICE!r}"
    kubeconfig = _path("E2E_KUBECONFIG")
    if kubeconfig is None and DEVICE == "cuda":
        # The other tests of a real GPU take this lock too.
        with (tmp_path_factory.getbasetemp().parent / "gpuwb-gpu.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield ["--local"], None
        return
    if kubeconfig:
        assert os.environ.get("E2E_IMAGE"), "E2E_KUBECONFIG needs E2E_IMAGE, the node image"
        monkeypatch.setenv("GPUWB_IMAGE", os.environ["E2E_IMAGE"])
        monkeypatch.setenv("GPUWB_RUNTIME_CLASS", os.environ.get("E2E_RUNTIME_CLASS", ""))
    else:
        request.getfixturevalue("node")(gpus=1)
        kubeconfig = request.getfixturevalue("sandbox").kubeconfig
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    monkeypatch.setenv("GPUWB_NAMESPACE", f"gpuwb-e2e-{secrets.token_hex(3)}")
    gpuwb("install")
    try:
        free = [row for row in rows("nodes") if row["allocatable"] and not row["in_use"]]
        assert free, "the cluster has no node with idle GPUs"
        yield ["--node", free[0]["node"]], free[0]["gpus"] if DEVICE == "cuda" else 1
    finally:
        removed = rows("uninstall")
    assert [row["result"] for row in removed if row["kind"] == "Namespace"] == ["removed"]


@pytest.mark.timeout(1800)
def test_a_campaign_passes_on_a_real_device_and_is_remembered(target, tmp_path):
    where, count = target
    report = (_path("E2E_REPORTS") or tmp_path) / f"e2e-{DEVICE}.html"
    recipe = "acceptance" if DEVICE == "cuda" else "quick"

    tested = rows("run", recipe, *where, "--device", DEVICE, "--report", report)

    assert len(tested) == (count or len({row["uuid"] for row in tested})) > 0
    for row in tested:
        assert row["verdict"] in ("pass", "warn"), row["reason"]
        assert (row["device"], row["simulated"]) == (DEVICE, False)
        assert row["uuid"] in Path(report).read_text()
    assert report.with_suffix(".ipynb").exists()
    remembered = rows("history", *where)
    assert {(row["run"], row["uuid"]) for row in remembered} == {(row["run"], row["uuid"]) for row in tested}
    if where != ["--local"]:
        assert {row["reason"] for row in rows("events") if row["node"] == where[1]} >= {"TestPassed"}
        assert [row["testing"] for row in rows("nodes") if row["node"] == where[1]] == [None]
