"""Every measurement as one table, and the notebook that asks questions of it."""

import subprocess

import nbformat
import pytest

import gpuwb
from tests.commands import ROOT, program
from tests.conftest import MI300X
from tests.histories import Card, days_ago
from tests.in_process import listed


@pytest.fixture(autouse=True)
def _fleet(past):
    past.campaign("old", 20, {"a": [Card(), Card(0.9)], "b": [Card(model=MI300X)]})
    past.campaign("new", 2, {"a": [Card(), Card(0.9)]})
    past.campaign("memory", 1, {"a": [Card(), Card()]}, "mem")


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, {("old", "a"), ("old", "b"), ("new", "a"), ("memory", "a")}),
        ({"recipe": "mem"}, {("memory", "a")}),
        ({"model": "mi300"}, {("old", "b")}),
        ({"nodes": "b"}, {("old", "b")}),
        ({"since": "7d"}, {("new", "a"), ("memory", "a")}),
        ({"since": days_ago(5).date(), "until": days_ago(1.5)}, {("new", "a")}),
        ({"measurement": "fp16_rate", "nodes": ["a"]}, {("old", "a"), ("new", "a")}),
        ({"since": days_ago(20).date(), "until": days_ago(20).date()}, {("old", "a"), ("old", "b")}),
        ({"model": "no such model"}, set()),
    ],
)
def test_each_filter_narrows_the_table(here, filters, expected):
    table = here.measurements(**filters)
    assert set(zip(table["campaign"], table["node"], strict=True)) == expected


def test_a_row_is_one_value_of_one_gpu_in_one_run(here):
    table = here.measurements("gst_single", nodes="a", measurement="fp16_rate")
    rates = table.pivot(index="campaign", columns="gpu", values="value")
    assert list(rates[1] / rates[0]) == pytest.approx([0.9, 0.9], abs=0.03)
    assert table["time"].is_monotonic_increasing
    printed = listed("measurements", "--local", "--recipe", "gst_single", "--node", "a", "--measurement", "fp16_rate")
    assert [row["value"] for row in printed] == list(table["value"])


def test_a_misspelt_name_or_date_is_pointed_out(here, caplog):
    assert here.measurements(measurement="fp16rate").empty
    assert "Did you mean 'fp16_rate'" in caplog.text
    assert (here.measurements("memm").empty, here.measurements(nodes="aa").empty) == (True, True)
    assert ("recipe 'memm'. Did you mean 'mem'" in caplog.text, "node 'aa'" in caplog.text) == (True, True)
    with pytest.raises(gpuwb.UsageError, match="since must be a date"):
        here.measurements(since="last week")


def test_the_example_notebook_finds_the_slow_gpu():
    arguments = [program("papermill"), ROOT / "notebooks" / "measurements.ipynb", "out.ipynb", "-p", "local", "True"]
    subprocess.run(arguments, capture_output=True, check=True)
    cells = nbformat.read("out.ipynb", 4).cells
    _, slowest, *charts = (output["data"] for cell in cells for output in cell.get("outputs", ()) if "data" in output)
    assert slowest["text/plain"].splitlines()[2].split()[:2] == ["a", "1"]
    assert [bool(chart["application/vnd.plotly.v1+json"]["data"]) for chart in charts[-2:]] == [True, True]
