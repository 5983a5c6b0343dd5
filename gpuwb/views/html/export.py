"""An executed notebook as a report.

A notebook runs from plan to verdict, and a report reads the other way. So cells tagged `report-last` move to the
end, and those tagged `report-omit` are left out. No code is shown.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpuwb.views.html.blocks import PLOTLY_TYPE, Chart
from gpuwb.views.html.page import BANNER, write_page
from gpuwb.views.html.rendering import render

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# papermill adds cells with the second tag, to point at an error.
_OMITTED = {"report-omit", "papermill-error-cell-tag"}


def export_notebook(notebook: Any, path: Path, problem: str | None = None) -> Path:
    """`problem` is why the notebook failed, which then heads the page."""
    shown = [cell for cell in notebook.cells if not _OMITTED & set(cell.metadata.get("tags", ()))]
    shown.sort(key=lambda cell: "report-last" in cell.metadata.get("tags", ()))
    parts = [part for cell in shown for part in _cell_parts(cell)]
    if problem and not any(map(BANNER.search, parts)):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        log = "".join(output.text for output in outputs if output.output_type == "stream")
        traceback = "\n".join(line for output in outputs for line in output.get("traceback", ()))
        parts.insert(0, render("broken.html", cause=problem, log=log[-20_000:], traceback=_COLOURS.sub("", traceback)))
    elif problem:
        parts.append(render("caption.html", text=f"The notebook stopped early: {problem}"))
    return write_page(path, "gpuwb report", parts)


def _cell_parts(cell: Any) -> Iterator[str]:
    if cell.cell_type == "markdown":
        yield _by_nbconvert(cell)
    for output in cell.get("outputs", ()):
        data = output.get("data", {})
        if PLOTLY_TYPE in data:
            # nbconvert would drop it without a word.
            yield Chart(data[PLOTLY_TYPE]).as_html()
        elif "text/html" in data:
            # nbconvert would parse it all again, which takes a minute for a large table.
            yield data["text/html"]
        elif data and "application/vnd.jupyter.widget-view+json" not in data:
            yield _by_nbconvert({**cell, "outputs": [output]})


def _by_nbconvert(cell: Any) -> str:
    import nbformat
    from nbconvert import HTMLExporter

    exporter = HTMLExporter(  # type: ignore[no-untyped-call]
        template_name="basic",
        exclude_input=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )
    body, _ = exporter.from_notebook_node(nbformat.v4.new_notebook(cells=[nbformat.from_dict(cell)]))  # type: ignore[no-untyped-call]
    return str(body)
