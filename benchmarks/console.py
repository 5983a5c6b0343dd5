"""How long the console takes to open in JupyterLab, on a large fleet and on four nodes.

python -m benchmarks.console [NODES]
"""

import shutil
import statistics
import sys
import tempfile
import time

from playwright.sync_api import sync_playwright

from benchmarks.fleet import add_nodes, empty_sandbox
from tests.console.jupyter import lab, run_all_cells


def opening(browser, nodes):
    """Seconds from Run All Cells until the first nodes are listed, and until all can be picked."""
    with tempfile.TemporaryDirectory() as folder, lab(folder) as (_, server):
        page, _ = run_all_cells(browser, server)
        began = time.monotonic()
        page.get_by_role("checkbox", name="gpu-00000").wait_for()
        listed = time.monotonic() - began
        page.get_by_role("button", name=f"Pick all {nodes:,}").wait_for()
        whole = time.monotonic() - began
        page.close()
    return listed, whole


def medians(browser, nodes):
    with empty_sandbox() as sandbox:
        add_nodes(sandbox.api, nodes)
        times = [opening(browser, nodes) for _ in range(3)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main(nodes=5000):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        small, large = medians(browser, 4), medians(browser, nodes)
    stages = ("It opens, with its first nodes listed (target: 2 times)", "The whole fleet is read")
    for what, few, many in zip(stages, small, large, strict=True):
        print(f"{what}: {many:.1f} s on {nodes:,} nodes, {few:.1f} s on four, {many / few:.2f} times")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
