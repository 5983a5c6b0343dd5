"""How reports and the history scale, each figure beside its peer. The records are simulated.

python -m benchmarks.reports [report] [history] [--nodes 5000] [--results 1000000] [--keep FOLDER]
"""

import argparse
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import nbformat
from msgspec.structs import replace
from playwright.sync_api import sync_playwright

from benchmarks.usage import clocks
from gpuwb.history.store import LOCAL, History
from gpuwb.model.gpus.simulated import Fault, simulated_gpu
from gpuwb.sandbox.demo.record_factory import RecordFactory, event_of, store_campaign

MODEL = "NVIDIA H100 80GB HBM3"
FAULTS = (None, Fault.WRONG_PRODUCT, Fault.OVERHEATS, Fault.SLOW)
GPUS_IN_NODE = 8
HISTORY_NODES = 500
DRAWN = """() => document.readyState === 'complete'
    && [...document.querySelectorAll('.plotly-graph-div')].every((figure) => figure.querySelector('.main-svg'))
    && new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"""


def timed(work, times=1):
    """The medians of wall and CPU seconds."""
    spans = []
    for _ in range(times):
        start = clocks()
        work()
        spans.append([after - before for before, after in zip(start, clocks(), strict=True)])
    return [statistics.median(column) for column in zip(*spans, strict=True)]


def show(what, ours, peer, peers, target):
    wall, cpu = (
        f"{mine:.3g} s against {theirs:.3g} s, {mine / theirs:.2f} times"
        for mine, theirs in zip(ours, peers, strict=True)
    )
    print(f"{what}, against {peer} (target: under {target} times)\n  wall {wall}\n  CPU  {cpu}", flush=True)


def sweep(record_factory, campaign, nodes, finished):
    """One GPU in 200 has a fault."""
    for number in range(nodes):
        node, chance = f"gpu-{number:04}", random.Random(number)
        faults = chance.choices(FAULTS, (597, 1, 1, 1), k=GPUS_IN_NODE)
        cards = [(simulated_gpu(node, n, MODEL, fault), chance.gauss(1, 0.02)) for n, fault in enumerate(faults)]
        yield record_factory.record(campaign, node, "gst_single", finished, cards)


def draw_seconds(browser, page_path):
    page = browser.new_page()
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    page.goto(page_path.as_uri())
    wall = page.wait_for_function(DRAWN).json_value() / 1000
    metrics = {item["name"]: item["value"] for item in session.send("Performance.getMetrics")["metrics"]}
    page.close()
    return wall, metrics["TaskDuration"]


def report(folder, record_factory, nodes):
    history, campaign, page = History(LOCAL), f"large-{nodes}", folder / f"large-{nodes}.html"
    if not history.plan(campaign):
        records = list(sweep(record_factory, campaign, nodes, datetime.now(UTC)))
        store_campaign(history, records)
        history.add_events(map(event_of, records))
        del records
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("")], metadata=kernel), folder / "bare.ipynb"
    )

    def build(notebook, parameters, path):
        # In a process of its own, so that each pays for its imports, as a command does.
        code = "import sys, json, pathlib; from gpuwb.automation.notebooks import run_notebook as run; "
        code += "sys.exit(run(sys.argv[1], json.loads(sys.argv[2]), pathlib.Path(sys.argv[3])))"
        subprocess.run(
            [sys.executable, "-c", code, notebook, json.dumps(parameters), path], check=True, capture_output=True
        )

    empty = timed(lambda: build(str(folder / "bare"), {}, folder / "empty.html"), 3)
    large = timed(lambda: build("manual_campaign", {"local": True, "attach": campaign}, page), 3)
    show(
        f"Building the report of {nodes * GPUS_IN_NODE:,} GPUs", large, "an empty notebook's run and export", empty, 2.5
    )
    peak_gib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"Its kernel's peak memory: {peak_gib:.2f} GiB (target: under 1 GiB)")
    print(f"Its size: {page.stat().st_size / 1e6:.1f} MB (target: under 15 MB)")
    demo = folder / "demo.html"
    subprocess.run([sys.executable, "-m", "gpuwb", "demo", "--report", demo], check=True, capture_output=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        runs = [[draw_seconds(browser, path) for path in (page, demo)] for _ in range(5)]
    ours, peers = ([statistics.median(run[side][clock] for run in runs) for clock in (0, 1)] for side in (0, 1))
    show("Drawing it in Chromium", ours, "the demo's", peers, 3)


def filled_history(record_factory, results):
    """The same fleet, swept every day and a half for as long as it takes. A stored run keeps one action."""
    history, now = History(f"of-{results}"), datetime.now(UTC)
    if history.devices():
        return history
    fleet = [
        replace(
            record,
            gpus=tuple(
                replace(row, actions=(replace(row.actions[0], telemetry=(), evidence=None),)) for row in record.gpus
            ),
        )
        for record in sweep(record_factory, "sweep", HISTORY_NODES, now)
    ]
    for back in reversed(range(results // (HISTORY_NODES * GPUS_IN_NODE))):
        ago = back * timedelta(days=1.5)
        named = ((record, {"run": f"{back}-{record.node}", "campaign": f"sweep-{back}"}) for record in fleet)
        history.add(
            replace(record, started=record.started - ago, finished=now - ago, **names) for record, names in named
        )
    return history


def queries(record_factory, results):
    small, large = (filled_history(record_factory, size) for size in (results // 10, results))
    uuid, month = simulated_gpu("gpu-0007", 3, MODEL).gpu.uuid, datetime.now(UTC) - timedelta(days=30)
    for what, query, repeats in (
        ("The fleet's latest verdicts", lambda history: history.latest_verdicts(), 20),
        ("One GPU's last month", lambda history: history.results(uuid=uuid, since=month), 500),
    ):
        figures = []
        for history in (large, small):
            batch = timed(lambda: [query(history) for _ in range(repeats)], 5)  # noqa: B023
            figures.append([seconds / repeats for seconds in batch])
        show(
            f"{what} ({len(query(large)):,} rows) among {results:,} results",
            figures[0],
            f"{results // 10:,}",
            figures[1],
            2,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="report, history, or by default both")
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--results", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="a folder in which the generated histories stay, for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        os.environ["GPUWB_HOME"] = str(folder)
        record_factory = RecordFactory(["gst_single"], [(MODEL, fault) for fault in FAULTS])
        if "report" in options.parts or not options.parts:
            report(folder, record_factory, options.nodes)
        if "history" in options.parts or not options.parts:
            queries(record_factory, options.results)


if __name__ == "__main__":
    main()
