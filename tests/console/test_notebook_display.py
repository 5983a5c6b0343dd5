"""Results as JupyterLab shows them, with its own default settings and its dark theme."""

import nbformat
import pytest

from tests.console.jupyter import lab, run_all_cells
from tests.histories import Card
from tests.waiting import wait_for

DARK = {"apputils-extension/themes": {"theme": "JupyterLab Dark"}}
CELLS = (
    "import gpuwb\nresult = gpuwb.local().attach('sweep').wait()\nresult.show_grid()",
    *["print('far\\n' * 60)"] * 12,
    "result.show_gpus()",
    "result.show_nodes('gpu-a11')",
)
SIZE = "chart => [chart.offsetHeight, chart.querySelector('.main-svg').getBoundingClientRect().height]"


@pytest.mark.timeout(900)
def test_charts_tables_and_errors_can_be_read(past, browser, tmp_path):
    past.campaign("sweep", 0, {"gpu-a1": [Card()] * 7, "gpu-a2": [*[Card()] * 6, Card(fault="stuck-bit")]}, "mem")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    (tmp_path / "notebooks").mkdir()
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)), metadata=kernel)
    nbformat.write(notebook, tmp_path / "notebooks" / "mine.ipynb")

    with lab(tmp_path, settings=DARK) as (_, server):
        page, _ = run_all_cells(browser, server, "lab/tree/mine.ipynb", viewport={"width": 1280, "height": 900})
        scroller = page.locator(".jp-WindowedPanel-outer")

        def scroll_to(found, top):
            wait_for(lambda: scroller.evaluate(f"panel => panel.scrollTop = {top}") is None or found.is_visible(), 180)

        error = page.locator("[data-mime-type='application/vnd.jupyter.stderr']")
        scroll_to(error, "panel.scrollHeight")
        assert error.inner_text().strip() == "UsageError: campaign sweep has no node 'gpu-a11'. Did you mean 'gpu-a1'?"
        table = page.locator(".data").filter(has_text="Show 4 more rows")
        table.get_by_text("Show 4 more rows").click()
        assert table.locator("tbody tr:visible").count() == 14
        assert "10 of 14" not in table.inner_text()

        chart = page.locator(".js-plotly-plot").first
        scroll_to(chart, 0)
        assert chart.locator(".main-svg").first.evaluate("svg => svg.style.background") == "rgba(0, 0, 0, 0)"
        drawn = chart.evaluate(SIZE)
        scroll_to(error, "panel.scrollHeight")
        for height in (600, 1000):
            page.set_viewport_size({"width": 1280, "height": height})
            # Plotly puts off its resizing for a tenth of a second.
            page.evaluate("new Promise((done) => setTimeout(() => requestAnimationFrame(done), 1000))")
        scroller.evaluate("panel => panel.scrollTop = 0")
        assert chart.evaluate(SIZE) == drawn
        assert page.get_by_text("official Jupyter news").count() == 0
