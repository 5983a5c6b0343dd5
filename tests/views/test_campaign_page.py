import json
import re

import msgspec
import pytest

from gpuwb import UsageError
from gpuwb.model.gpus.simulated import Fault, simulated_gpu
from tests.commands import gpuwb
from tests.conftest import H100
from tests.histories import Card
from tests.views.pages import PHONE, downloaded, opened

LONG = "gke-production-a3-highgpu-pool-7f3a9c21-x4kq"


def test_a_report_draws_offline_and_offers_no_upload(browser, tmp_path, monkeypatch):
    cards = [simulated_gpu("here", 0, H100), simulated_gpu("here", 1, H100, Fault.STUCK_BIT)]
    monkeypatch.setenv("GPUWB_SIM_GPUS", msgspec.json.encode(cards).decode())
    gpuwb("run", "quick", "--local", "--device", "sim", "--report", tmp_path / "run.html", status=1)

    with opened(browser, tmp_path / "run.html") as page:
        assert page.locator("h1").first.inner_text() == "Fail"
        assert "Simulated" in page.inner_text("main")
        grid = page.locator(".plotly-graph-div").first
        assert sorted(filter(None, grid.locator(".heatmap-label text").all_text_contents())) == ["fail", "pass"]
        assert page.locator(".scatterlayer .point").count() >= 2
        grid.hover()
        assert page.locator(".modebar-btn").count() == 0
        assert "import gpuwb" not in page.inner_text("main")


def test_a_node_is_shown_by_action_with_its_peers_and_its_throttling(here, monkeypatch):
    cards = [simulated_gpu("here", 0, H100), simulated_gpu("here", 1, H100, Fault.OVERHEATS)]
    monkeypatch.setenv("GPUWB_SIM_GPUS", msgspec.json.encode(cards).decode())

    result = here.test("acceptance", device="sim", iterations=2).wait()

    _, rates, steps, peers, sensors = result.figures()
    assert "bandwidth " in rates.layout.yaxis.ticktext
    assert {"memory #1 ", "memory #2 "} <= set(steps.layout.yaxis.ticktext)
    (matrix,) = (trace.text for trace in peers.data)
    assert [[bool(cell) for cell in row] for row in matrix] == [[False, True], [True, False]]
    assert {trace.name for trace in sensors.data} == {"GPUs that passed", "GPU 1: warn", "throttled"}
    throttled = next(trace for trace in sensors.data if trace.name == "throttled")
    assert min(throttled.y) >= 85
    with pytest.raises(UsageError, match="has no node 'elsewhere'"):
        result.show_nodes("elsewhere")


def test_every_row_can_be_searched_and_exported(past, here, browser, tmp_path):
    nodes = {f"{number:03}": [Card()] * 4 for number in range(60)} | {LONG: [*[Card()] * 7, Card(fault="stuck-bit")]}
    past.campaign("sweep", 0, nodes, "mem")
    result = here.attach("sweep").wait()

    with opened(browser, result.report(tmp_path / "sweep.html"), PHONE) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE
        assert page.locator(".ytick text").first.text_content().strip() == "…-7f3a9c21-x4kq"
        failing = page.locator(".heatmap-label text", has_text="fail").first.bounding_box()
        assert failing["x"] + failing["width"] < PHONE
        assert "53 more passed" in page.inner_text("main")
        table = page.locator("[data-name=results]")
        assert table.locator("tbody tr").count() == 10
        everything = downloaded(page, table, "JSON")
        table.get_by_role("searchbox").fill("059 GPU 3")
        assert table.locator("td").all_inner_texts()[:3] == ["pass", "059", "3"]
        assert len(downloaded(page, table, "CSV").splitlines()) == 2

    result.export(tmp_path / "tables")
    assert len(json.loads(everything)) == 248
    assert json.loads(everything) == json.loads((tmp_path / "tables" / "results.json").read_text())


def test_a_rack_is_counted_by_node_with_its_odd_ones_out_and_its_untested_fabric(past, here, tmp_path):
    odd = [Card(driver="570.10"), Card(driver="570.10", fault="narrow-link")]
    past.campaign("rack", 0, {"a": [Card()] * 2, "b": [Card()] * 2, "c": odd}, "pcie")

    result = here.attach("rack").wait()

    assert repr(result).endswith("Nodes: 1 passed with a warning, 2 passed. The fabric between nodes was not tested.")
    hardware = result.tables()["hardware"]
    assert hardware.loc[hardware["state"] == "odd", ["setting", "has", "gpus", "nodes"]].to_numpy().tolist() == [
        ["driver", "570.10", 2, "c"],
        ["PCIe link", "generation 5, 4 lanes", 1, "c"],
    ]
    assert "GPUs of one model differ in: PCIe link, driver." in result.report(tmp_path / "rack.html").read_text()


def test_an_index_that_is_not_ours_is_left_alone(here, tmp_path):
    (tmp_path / "reports").mkdir()
    (tmp_path / "reports" / "index.html").write_text("mine")

    here.outliers().report(tmp_path / "reports" / "slow.html")

    assert (tmp_path / "reports" / "index.html").read_text() == "mine"


def test_a_table_is_searched_by_what_it_shows_sorted_by_severity_and_printed_whole(past, here, browser, tmp_path):
    mixed = [Card(fault="overheats"), Card(), Card(), Card(fault="stuck-bit")]
    past.campaign("sweep", 0, {f"gpu-a{number}": mixed for number in range(1, 10)})

    with opened(browser, here.attach("sweep").wait().report(tmp_path / "sweep.html")) as page:
        table, findings = page.locator("[data-name=results]"), page.locator("[data-name=findings]")
        search, verdicts = table.get_by_role("searchbox"), table.locator("td.badge")
        search.fill("gpu-a1 GPU 3")
        assert table.locator("td").all_inner_texts()[:3] == ["fail", "gpu-a1", "3"]
        assert verdicts.count() == 1
        # Every row has its campaign, in a column that is only exported.
        search.fill("sweep")
        assert table.locator(".shown").inner_text() == "No row matches."

        search.fill("gpu-a1")
        table.get_by_role("button", name="Verdict").press("Enter")
        assert verdicts.all_inner_texts() == ["fail", "warn", "pass", "pass"]
        arrow = table.locator("[aria-sort=ascending] button").evaluate("b => getComputedStyle(b, '::after').content")
        assert arrow not in ("none", '""')
        page.keyboard.press("Enter")
        assert verdicts.all_inner_texts() == ["pass", "pass", "warn", "fail"]

        on_screen = findings.locator("tbody tr").count()
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        assert on_screen < findings.locator("tbody tr").count() == 18


def test_every_charts_tooltip_names_the_node_and_gpu(past, here, browser, tmp_path):
    past.campaign("sweep", 0, {"gpu-a1": [Card(), Card(fault="overheats")]})

    with opened(browser, here.attach("sweep").wait().report(tmp_path / "sweep.html")) as page:
        charts = page.locator(".plotly-graph-div").all()
        assert len(charts) == 4
        for chart in charts:
            chart.scroll_into_view_if_needed()
            target = chart.locator(".heatmap-label text, .scatterlayer .point").last.bounding_box()
            page.mouse.move(target["x"] + target["width"] / 2, target["y"] + target["height"] / 2, steps=2)
            assert re.search(r"gpu-a1,? GPU \d", chart.locator(".hovertext").first.text_content())
