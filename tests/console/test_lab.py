"""`gpuwb lab`, and the workbench notebook in real JupyterLab and under papermill."""

import subprocess

import nbformat
import psutil
import pytest

import gpuwb
from gpuwb.sandbox.control import NotRunningError, Sandbox
from tests.commands import ROOT, program
from tests.commands import gpuwb as run
from tests.console.jupyter import lab, run_all_cells
from tests.health.kinds import KINDS
from tests.health.texts import xid_line

NOTEBOOK = ROOT / "notebooks" / "workbench.ipynb"


@pytest.mark.timeout(900)
def test_in_jupyterlab_a_node_is_picked_tested_and_its_event_found(
    browser, sandbox, node, tenant, view, home, tmp_path
):
    name = node(faults={1: "stuck-bit"})
    # It holds the test back until the browser has seen it under way, however slow the browser is.
    holder = tenant(name, gpus=2, nodeName=name)
    home.mkdir()
    (home / "sandbox").symlink_to(sandbox.kubeconfig.parents[1])
    (home / "settings.yaml").write_text("context: production\n")
    with lab(tmp_path, "--sandbox") as (_, server):
        assert server["hostname"] == "127.0.0.1"
        page, outside = run_all_cells(browser, server)
        console = page.locator(".gpuwb-console")

        def press(label):
            console.get_by_role("button", name=label, exact=True).click()

        console.get_by_text("Simulated: no real GPU").wait_for()
        console.get_by_role("checkbox", name=name).check()
        press("Set up a test")
        console.get_by_label("Recipe", exact=True).select_option("mem")
        console.get_by_text("More settings").click()
        console.get_by_label("Wait if busy").fill("800")
        console.get_by_text("-r recipe mem -p wait 800").wait_for()
        press("Show the plan")
        press("Start the test")
        console.get_by_text("0 of 1 node done").wait_for()

        editor = page.locator(".jp-CodeCell .cm-content").first
        editor.fill("print('kernel is', 'free')")
        editor.press("Control+Enter")
        page.get_by_text("kernel is free").wait_for()

        sandbox.api.delete(holder.path, grace_s=0)
        console.get_by_text("Of 2 simulated GPUs on 1 node: 1 failed, 1 passed.").wait_for()
        press("Open the result")
        console.locator(".js-plotly-plot .main-svg").first.wait_for()
        press("Events")
        # The simulated past has Events too, so this one is known by its time.
        (event,) = view.events(name)
        row = console.get_by_role("row").filter(has_text=event["lastTimestamp"][:16].replace("T", " "))
        console.get_by_label("Reason").select_option("TestFailed")
        row.filter(has_text="TestFailed").filter(has_text=name).first.wait_for()
        press("Fleet")
        console.get_by_label(f"{name}, GPU 1: failed").click()
        press(f"Triage {name}")
        console.get_by_text(f"{name} (context gpuwb-sandbox): unhealthy").wait_for()
        console.get_by_text("Paste or upload a log or report").click()
        console.locator(".paste textarea").fill(xid_line(79))
        press("Diagnose the text")
        console.get_by_text("XID 79, the GPU has fallen off the bus").wait_for()
        (tmp_path / "report.gz").write_bytes(KINDS["bug-report-packed"].faulty)
        with page.expect_file_chooser() as chooser:
            console.get_by_role("button", name="Upload files").click()
        chooser.value.set_files(tmp_path / "report.gz")
        console.get_by_text("Of 2 GPUs: 1 unhealthy, 1 healthy.").wait_for()
        assert console.get_by_role("alert").filter(has_text="Error").count() == 0
        assert outside == []
    assert Sandbox.find().gpus(name)


def test_a_sandbox_that_lab_started_has_a_past_and_stops_with_it(programs, tmp_path):
    with lab(tmp_path, "--sandbox") as (process, _):
        wb = gpuwb.connect(kubeconfig=Sandbox.find().kubeconfig)
        times, faults = wb.history()["time"], wb.fleet_report().table()
        assert (times.max() - times.min()).days > 20
        marks = wb.nodes().set_index("node")["verdict"].to_dict()
        assert marks == {"amd-m1": "fail", "gpu-a1": "fail", "gpu-a2": "pass", "gpu-l1": "warn"}
        assert 'white-space:nowrap">gpu-a1<' in wb.nodes()._repr_html_()
        assert set(faults.loc[faults["closed"].isna(), "node"]) == {"amd-m1", "gpu-a1"}
        family = psutil.Process(process.pid).children(recursive=True)
    assert psutil.wait_procs(family, timeout=60)[1] == []
    with pytest.raises(NotRunningError):
        Sandbox.find()


def test_notebooks_are_copied_but_never_over_an_edited_one_and_arguments_are_passed_on(tmp_path):
    import jupyterlab

    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks" / "compare.ipynb").write_text("mine")
    assert run("lab", "--version").stdout.strip() == jupyterlab.__version__
    assert (tmp_path / "notebooks" / "compare.ipynb").read_text() == "mine"
    assert (tmp_path / "notebooks" / "workbench.ipynb").read_bytes() == NOTEBOOK.read_bytes()


def executed():
    subprocess.run([program("papermill"), NOTEBOOK, "out.ipynb"], capture_output=True, check=True)
    (output,) = next(cell for cell in nbformat.read("out.ipynb", 4).cells if cell.id == "console").outputs
    return output["data"]


def test_under_papermill_the_notebook_makes_a_console(wb):
    shown = executed()
    assert "application/vnd.jupyter.widget-view+json" in shown
    assert "context gpuwb-sandbox" in shown["text/plain"]


def test_with_no_cluster_the_notebook_says_how_to_get_one():
    shown = executed()["text/html"]
    assert "No cluster is configured" in shown
    assert "gpuwb lab --sandbox" in shown
