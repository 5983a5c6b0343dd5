"""The commands, as a user types them."""

import csv
import io
import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import typer

from gpuwb.cli.main import app
from tests import preloading
from tests.commands import command, gpuwb, refusal, rows
from tests.configs import config
from tests.in_process import called, listed, refused
from tests.waiting import wait_for

RUN_KEYS = {
    "run",
    "campaign",
    "time",
    "node",
    "gpu",
    "uuid",
    "model",
    "trigger",
    "recipe",
    "verdict",
    "reason",
    "device",
    "simulated",
}
DEVICE = os.environ.get("E2E_DEVICE", "cpu")


def test_a_local_run_tests_this_machine_reports_and_is_remembered(tmp_path):
    found = rows("run", "quick", "--local", "--device", DEVICE, "--report", "out {x}/page.html")
    assert found[0].keys() >= RUN_KEYS
    assert {(row["device"], row["simulated"], row["verdict"] in ("pass", "warn")) for row in found} == {
        (DEVICE, False, True)
    }
    assert found[0]["time"].endswith("Z")
    page = (tmp_path / "out {x}" / "page.html").read_text()
    assert ("No GPU was tested" in page) == (DEVICE == "cpu")
    assert (tmp_path / "out {x}" / "page.ipynb").exists()
    assert listed("history") == listed("history", "--local") == found


@pytest.mark.parametrize("arguments", [("run", "gst_single", "--local"), ("check",)])
def test_with_no_gpu_and_no_device_the_message_is_plain(arguments, home):
    if os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd"):  # noqa: PTH110
        pytest.skip("this machine has a GPU")
    message = refusal(*arguments)
    assert "--device cpu" in message
    assert "insufficient" not in message
    assert len(message.splitlines()) == 1
    assert not home.exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("nodes",), "no cluster is configured"),
        (("run", "--local", "--device", "gpu"), "not one of"),
        (("run", "--selector", ""), "--selector is empty"),
        (("--context", "", "quarantine", "a"), "--context is empty"),
        (("release", "-l", " "), "--selector is empty"),
        (("prune", "-n", ""), "--namespace is empty"),
        (("cancel", ""), "campaign is empty"),
        (("label", "gpu-a1"), "Nodes are named with --node"),
        (("manifest", "watcher", "-o", "csv"), "printed as yaml or json"),
        (("run", "--local", "--device", "sim", "--report", "/dev/null/x.html"), "cannot write the report"),
        (("check", "--device", "sim", "--gpus", "77"), "unknown GPU 77"),
        (("check", "mem", "--device", "cpu", "--timeout", "1"), "shorter than the recipe"),
        (("events", "--from", "absent.json"), "cannot read absent.json"),
        (("nodes", "-o", "xml"), "xml"),
    ],
)
def test_bad_arguments_exit_2_with_their_cause(arguments, cause):
    assert cause in refused(*arguments)


def test_check_needs_nothing_but_the_node_side_and_warns_of_an_unknown_id():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['pandas', 'plotly', 'IPython', 'jinja2', 'kubernetes']))"
    script = f"{blocked}; from gpuwb.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "check", "mem", "--device", "sim", "--gpus", "0,77", "-o", "json"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert [(row["gpu"], row["verdict"]) for row in json.loads(done.stdout)] == [(0, "pass")]
    assert "unknown GPU 77" in done.stderr


def test_config_show_and_recipes(tmp_path):
    (tmp_path / "c.json").write_text(
        config(node1={"MANUAL": [{"Recipe": "=1+1", "DeviceIDs": [0, 1], "Iteration": 2}]})
    )
    (case,) = listed("config", "show", "c.json", "--node", "node1")
    assert (case["device_ids"], case["iterations"], case["stop_on_failure"], case["timeout_s"]) == (
        ["0", "1"],
        1,
        True,
        600,
    )
    done = gpuwb("-o", "csv", "config", "show", "c.json", "--node", "node1")
    assert next(csv.DictReader(io.StringIO(done.stdout)))["recipe"] == "'=1+1"
    assert "Did you mean 'Iterations'" in done.stderr
    assert "levels/rvs_level_1" in called("recipes")[0]


def test_a_cluster_run_with_a_page_for_each_node(wb, node, view, tmp_path):
    node(gpus=1, name="001", faults={0: "stuck-bit"})
    node(gpus=1, name="1e5")
    planned, _ = listed("run", "mem", "--node", "001,1e5", "--dry-run")
    assert "It stops by 2099-01-01 00:00:00 UTC" in called("run", "--dry-run", "--deadline", "2099-01-01T00:00Z")[1]
    assert (planned["node"], planned["action"], view.of("001", "configmaps")) == ("001", "test", [])
    found = rows("run", "mem", "--node", "001", "--node", "1e5", "--report", "r.html", "--report-per-node", status=1)
    assert [(row["node"], row["gpu"], row["verdict"]) for row in found] == [("001", 0, "fail"), ("1e5", 0, "pass")]
    for row, other in zip(found, found[::-1], strict=True):
        page = (tmp_path / "r-nodes" / f"{row['node']}.html").read_text()
        assert f"<title>GPU test: {row['verdict']}</title>" in page
        assert row["uuid"] in page
        assert other["uuid"] not in page
        assert (tmp_path / "r-nodes" / f"{row['node']}.ipynb").exists()
    assert len(view.events("001")) == 1
    (stored,) = listed("history", "--node", "001")
    assert stored["next_step"] in found[0]["next_step"]
    assert stored | {"next_step": ""} == found[0] | {"next_step": ""}
    assert called("cancel", stored["campaign"])[0].splitlines()[-1] == "The other 1 passed."
    shown = {row["node"]: row for row in listed("nodes")}["001"]
    assert (shown["gpus"], shown["in_use"], shown["verdict"], shown["cordoned"]) == (1, 0, "fail", False)
    assert [(row["gpu"], row["iteration"], row["result"]) for row in listed("events") if row["node"] == "001"] == [
        (0, 1, "failure")
    ]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_cancels_cleans_up_and_leaves_a_report(wb, node, view, tmp_path, stop):
    name = node(gpus=1, faults={0: "hang"})
    arguments = command("run", "mem", "--node", name, "--report", "r.html", "-o", "json")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, start_new_session=True) as run:
        view.under_test(name)
        os.killpg(run.pid, stop)
        assert [row["verdict"] for row in json.loads(run.stdout.read())] == ["interrupted"]
    assert run.returncode == 3
    assert "the campaign was cancelled" in (tmp_path / "r.html").read_text()
    view.assert_clean(name)


@pytest.mark.parametrize("signals", [[signal.SIGHUP], [signal.SIGINT, signal.SIGINT]])
def test_a_hang_up_or_a_second_interrupt_says_how_to_stop_what_still_runs(wb, node, view, signals):
    name = node(gpus=1, faults={0: "hang"})
    arguments = command("run", "mem", "--node", name, "-o", "json")
    # Under nohup, the command would inherit that a hang-up is ignored.
    listening = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL), "text": True}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **listening) as run:
        view.under_test(name)
        (kernel,) = psutil.Process(run.pid).children()
        # So that it cannot clean up between the two signals.
        kernel.suspend()
        for number in signals[:-1]:
            run.send_signal(number)
            assert any("Interrupt again" in line for line in run.stderr)
        run.send_signal(signals[-1])
        said, (row,) = run.stderr.read(), json.loads(run.stdout.read())
    assert (run.returncode, row["verdict"]) == (3, "interrupted")
    assert "may still be running in the cluster" in said
    assert f"gpuwb attach {row['campaign']} --context" in said
    gpuwb(*re.search("gpuwb (cancel .*)", said)[1].split())
    view.assert_clean(name)


def test_a_dead_kernel_leaves_a_report_that_says_why_and_attach_finishes_the_campaign(wb, node, view, tmp_path):
    first, second = node(gpus=1, faults={0: "hang"}, name="dead-1"), node(gpus=1, name="dead-2")
    arguments = (
        "run",
        "mem",
        "--node",
        f"{first},{second}",
        "--max-nodes",
        "1",
        "--campaign",
        "dead",
        "--report",
        "r.html",
    )
    with subprocess.Popen(command(*arguments, "-o", "json"), stdout=subprocess.PIPE) as run:
        view.under_test(first)
        (kernel,) = psutil.Process(run.pid).children()
        kernel.kill()
        assert [row["verdict"] for row in json.loads(run.stdout.read())] == ["error", "error"]
    assert run.returncode == 3
    assert "kernel failed" in (tmp_path / "r.html").read_text()
    view.kill_runner(first)
    assert [row["verdict"] for row in rows("attach", "dead", status=3)] == ["interrupted", "pass"]
    view.assert_clean(first, second)


def test_detach_then_cancel(wb, node, view):
    name = node(gpus=1, faults={0: "hang"})
    called("run", "mem", "--node", name, "--detach", "--campaign", name)
    view.under_test(name)
    assert [row["verdict"] for row in listed("cancel", name)] == ["interrupted"]
    view.assert_clean(name)


@pytest.mark.parametrize("has_control_plane", [True, False])
def test_the_demo_finds_just_the_planted_faults_and_stops_what_it_started(request, tmp_path, has_control_plane):
    environment = {**os.environ, "DEMO_MARK": str(tmp_path)}
    if has_control_plane:
        request.getfixturevalue("programs")
    else:
        environment |= {"PATH": str(tmp_path), "XDG_CACHE_HOME": "/dev/null/cache"}
        environment.pop(preloading.ADDRESS, None)
    done = gpuwb("demo", "--report", "demo.html", "-o", "json", env=environment)
    found = json.loads(done.stdout)
    failed = [(row["node"], row["gpu"]) for row in found if row["verdict"] == "fail"]
    if has_control_plane:
        assert failed == [("amd-m1", 2), ("gpu-a1", 3), ("gpu-a1", 3)]
        assert found[-1]["trigger"] == "auto_unhealthy_gpu_watch"
    else:
        assert ([gpu for _, gpu in failed], "The local control plane could not be started" in done.stderr) == (
            [3],
            True,
        )
    assert "Simulated." in (tmp_path / "demo.html").read_text()

    def survivors():
        """A forked process shows its server's environment, and is known by its folder."""
        others = (item for item in psutil.process_iter(["environ", "cwd"]) if item.pid != os.getpid())
        return [
            item
            for item in others
            if str(tmp_path) in (item.info["cwd"], (item.info["environ"] or {}).get("DEMO_MARK"))
        ]

    wait_for(lambda: not survivors(), timeout=10)


def test_help_gives_every_command_a_whole_line():
    lines = called("-h")[0].partition("Commands:")[2].strip().splitlines()
    assert len(lines) > 25
    assert [line for line in lines if line.endswith("...")] == []
    assert {line.split()[0] for line in lines if line.strip()} >= set(typer.main.get_command(app).commands)
