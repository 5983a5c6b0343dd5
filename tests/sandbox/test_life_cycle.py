"""Sandboxes of their own: starting, crashing and stopping."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import urllib3
from typer.testing import CliRunner

from gpuwb.cli.sandbox import app
from gpuwb.errors import GpuwbError, UsageError
from gpuwb.model.gpus.simulated import Fault
from gpuwb.sandbox.control import Sandbox
from gpuwb.sandbox.control_plane.programs import ProgramsUnavailableError, find_programs
from gpuwb.sandbox.fleet import FleetNode
from tests.sandbox.pods import SLEEP, Pod, gpuwb_container, is_alive, tenant_container
from tests.waiting import wait_for

FLEET = [FleetNode(name="n1", model="NVIDIA L4", gpus=2)]


def command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def processes_in(folder):
    """Every process of a sandbox works in its folder."""
    found = [each for each in psutil.process_iter(["cwd"]) if (each.info["cwd"] or "").startswith(str(folder))]
    return [each for each in found if is_alive(each)]


def assert_only_its_owner_can_reach(sandbox):
    state = sandbox.kubeconfig.parent
    assert state.stat().st_mode & 0o077 == 0
    sockets = [each for process in processes_in(state.parent) for each in process.net_connections("inet")]
    listening = {f"https://{each.laddr.ip}:{each.laddr.port}" for each in sockets if each.status == psutil.CONN_LISTEN}
    server = sandbox.api.credentials.server
    assert listening == {server}
    assert server.startswith("https://127.0.0.1:")
    assert urllib3.PoolManager(ca_certs=str(state / "ca.crt")).request("GET", f"{server}/version").status == 401


def test_the_commands_run_a_sandbox_through_a_crash_in_a_long_folder(programs, tmp_path, monkeypatch):
    home = tmp_path / ("long name " * 20).strip()
    monkeypatch.setenv("GPUWB_HOME", str(home))
    (tmp_path / "fleet.yaml").write_text("nodes: [{name: n1, model: NVIDIA L4, gpus: 2}]")
    assert command("down").stderr == "No sandbox is running.\n"
    try:
        # Returns only if the sandbox leaves the caller's pipes closed.
        up = [sys.executable, "-c", "from gpuwb.cli.sandbox import app; app()", "up"]
        assert subprocess.run(up, capture_output=True, text=True, check=True).stdout.startswith("export KUBECONFIG=")
        assert len(Sandbox.find().api.items("/api/v1/nodes", dict)) == 4
        assert "running already" in command("up").stderr
        with pytest.raises(UsageError, match="sandbox down"):
            command("up", "--fleet", "fleet.yaml")

        Pod(Sandbox.find(), "gpu-a2", gpuwb_container(SLEEP)).ready()
        [supervisor] = [each for each in processes_in(home) if "gpuwb.sandbox.supervisor" in each.cmdline()]
        supervisor.kill()
        wait_for(lambda: not processes_in(home))
        with pytest.raises(UsageError, match="no sandbox is running"):
            command("kubeconfig")

        command("up", "--fleet", "fleet.yaml")
        sandbox = Sandbox.find()
        assert command("kubeconfig").stdout == f"{sandbox.kubeconfig}\n"
        command("fault", "n1", "1", "stuck-bit")
        assert [card.fault for card in sandbox.gpus("n1")] == [None, Fault.STUCK_BIT]
        command("fault", "n1", "1", "none")
        assert [card.fault for card in sandbox.gpus("n1")] == [None, None]
        command("health", "n1", "0", "unhealthy")
        assert sandbox.api.get("/api/v1/nodes/n1", dict)["status"]["allocatable"]["nvidia.com/gpu"] == "1"
        Pod(sandbox, "n1", gpuwb_container("subprocess.Popen(['sleep', '300'], process_group=0); " + SLEEP)).ready()
    finally:
        command("down")
    assert processes_in(home) == []
    assert not sandbox.kubeconfig.exists()
    assert not (tmp_path / "no-kubeconfig").exists()


def test_an_instant_sandbox_runs_nothing_and_dies_with_its_starter(programs, tmp_path):
    folder = tmp_path / "sandbox"
    script = "import sys; from gpuwb.sandbox.control import *; Sandbox.start(folder=sys.argv[1], instant=True); "
    starting = [sys.executable, "-c", script + "print('up', flush=True); input()", folder]
    with subprocess.Popen(starting, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as starter:
        assert starter.stdout.readline() == b"up\n"
        assert Pod(Sandbox.find(folder), "gpu-a2", gpuwb_container("os._exit(1)")).ended()["phase"] == "Succeeded"
        assert len(processes_in(folder)) > 4
        starter.kill()
        wait_for(lambda: not processes_in(folder))


def test_the_agent_rides_out_a_restart_of_the_api_server(programs, tmp_path):
    with Sandbox.start(FLEET, folder=tmp_path / "sandbox") as sandbox:
        script = """
        import socket
        print("ready")
        while socket.socket().connect_ex(("127.0.0.1", int(os.environ["KUBERNETES_SERVICE_PORT"]))) == 0:
            time.sleep(0.1)
        """
        ends_in_the_gap = Pod(sandbox, "n1", gpuwb_container(script, gpus=2)).ready()
        sandbox.restart_api_server(down_s=0.5)
        assert ends_in_the_gap.ended()["phase"] == "Succeeded"
        Pod(sandbox, "n1", tenant_container(gpus=2), nodeName="n1").running()
    assert processes_in(tmp_path / "sandbox") == []
    with pytest.raises(GpuwbError, match="does not answer"):
        sandbox.gpus("n1")


def test_a_program_that_will_not_start_is_quoted_and_nothing_is_left(programs, tmp_path, monkeypatch):
    broken = tmp_path / "bin" / "kube-apiserver"
    broken.parent.mkdir()
    broken.write_text("#!/bin/sh\necho 'unknown flag' >&2\nexit 9\n")
    broken.chmod(0o700)
    monkeypatch.setenv("PATH", os.pathsep.join([str(broken.parent), str(Path(programs.etcd).parent), os.defpath]))
    with pytest.raises(GpuwbError, match=r"kube-apiserver ended with status 9.*unknown flag"):
        Sandbox.start(FLEET, folder=tmp_path / "sandbox")
    assert processes_in(tmp_path / "sandbox") == []


def test_a_failed_install_names_the_programs_and_the_cause(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a file"))
    with pytest.raises(ProgramsUnavailableError, match=r"needs etcd, kube-apiserver.*Not a directory"):
        find_programs()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["fault", "n1", "0", "stuck-bat"], "Did you mean 'stuck-bit'"),
        (["health", "n1", "0", "sick"], "not one of healthy, unhealthy"),
        (["health", "n1", "0", "healthy"], "gpuwb sandbox up"),
        (["up", "--fleet", "absent.yaml"], "cannot read absent.yaml"),
    ],
)
def test_a_bad_command_changes_nothing(home, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        command(*arguments)
    assert not home.exists()


def test_a_sandbox_is_marked_and_private_and_stops_itself_when_its_folder_is_deleted(programs, tmp_path):
    with Sandbox.start([], folder=tmp_path / "sandbox", detach=True) as sandbox:
        system = sandbox.api.get("/api/v1/namespaces/kube-system", dict)
        assert system["metadata"]["labels"]["gpuwb/sandbox"] == "true"
        assert sandbox.api.find("/api/v1/namespaces/gpuwb", dict)
        assert_only_its_owner_can_reach(sandbox)
        processes = processes_in(tmp_path / "sandbox")
        shutil.rmtree(tmp_path / "sandbox")
        wait_for(lambda: not any(map(is_alive, processes)))
    assert len(processes) > 4
