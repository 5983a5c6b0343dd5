import random
import subprocess

import nbformat
import pytest
from msgspec.structs import replace

import gpuwb
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.records import GpuResult
from gpuwb.model.results.verdicts import Verdict
from tests.commands import ROOT, program, rows
from tests.conftest import MI300X
from tests.histories import Card, uuid_of
from tests.in_process import refused

SOUND = [Card()] * 8


def states(analysis):
    return analysis.table()["state"].value_counts().to_dict()


def noisy(chance, sigma, pace=1, nodes=5):
    return {f"n{node}": [Card(pace * chance.gauss(1, sigma)) for _ in range(8)] for node in range(nodes)}


def test_noise_alone_stops_no_roll_out(past, here):
    chance = random.Random(1)
    for ago in (4, 3, 2, 1):
        past.campaign(f"day-{ago}", ago, noisy(chance, 0.02), "mem")

    found = here.compare("day-2", "day-1")

    assert (found.verdict, found.exit_status, states(found)) == ("pass", 0, {"unchanged": 40})
    assert repr(found).endswith("No GPU's driver changed.")
    (rate,) = found.table("rates").itertuples()
    assert rate.noise_from == "earlier runs"
    assert 2 < rate.noise_percent < 4.1


def test_a_loss_that_every_gpu_shares_is_not_absorbed(past, here):
    chance = random.Random(2)
    past.campaign("before", 2, noisy(chance, 0.02), "mem")
    past.campaign("after", 1, noisy(chance, 0.02, pace=0.94), "mem")

    found = here.compare("before", "after")

    assert found.exit_status == 1
    assert list(found.table("rates")["state"]) == ["slower"]
    assert here.compare("before", "after", tolerance=20).exit_status == 0


def test_gpus_are_paired_by_uuid_and_what_else_changed_is_named(past, here):
    past.campaign("before", 2, {"a": [Card(0.9), Card(1.1)], "rest": SOUND})
    swapped = [Card(1.1, born=("a", 1), driver="570.10"), Card(0.9, born=("a", 0), driver="570.10")]
    past.campaign("after", 1, {"moved": swapped})

    found = here.compare("before", "after")

    assert (found.verdict, states(found)) == ("pass", {"only before": 8, "unchanged": 2})
    assert found.table("settings").to_numpy().tolist() == [["driver", "550.90", "570.10", 2], ["node", "a", "moved", 2]]
    assert found.notices == ("Still on driver 550.90 when last tested: 1 node: rest.",)
    assert repr(found).endswith("The driver went from 550.90 to 570.10. Also changed: node.")


def test_a_new_image_shows_by_the_versions_in_it(past, here):
    for campaign, ago, versions in (("before", 2, ("0.1.0", "12040")), ("after", 1, ("0.2.0", "13000"))):
        (record,) = past.records(campaign, ago, {"a": [Card()]})
        past.history.add([replace(record, versions=dict(zip(("gpuwb", "cuda"), versions, strict=True)))])

    found = here.compare("before", "after")

    assert found.table("settings").to_numpy().tolist() == [
        ["gpuwb", "0.1.0", "0.2.0", 1],
        ["cuda", "12040", "13000", 1],
    ]
    assert repr(found).endswith("Also changed: cuda, gpuwb.")


def test_replaced_nodes_are_compared_by_model_and_it_says_so(past, here):
    past.campaign("before", 3, {"old": SOUND})
    past.campaign("same", 2, {"new": SOUND})
    past.campaign("worse", 1, {"newer": [Card(0.9)] * 8})

    same, worse = here.compare("before", "same"), here.compare("before", "worse")

    assert (same.exit_status, worse.exit_status) == (0, 1)
    assert set(worse.table("rates")["basis"]) == {"by model"}
    assert "compared by model" in same.notices[0]


def test_a_model_that_the_new_driver_renames_is_still_paired(past, here):
    past.campaign("before", 2, {"a": SOUND}, "mem")
    (record,) = past.records("after", 1, {"a": [Card(0.8)] * 8}, "mem")
    renamed = tuple(replace(row, gpu=replace(row.gpu, model="H100-SXM5")) for row in record.gpus)
    past.history.add([replace(record, gpus=renamed)])

    found = here.compare("before", "after")

    assert (states(found), list(found.table("settings")["setting"])) == ({"slower": 8}, ["model"])


def test_only_a_new_failure_is_a_regression(past, here):
    past.campaign("sound", 3, {"a": SOUND}, "mem")
    for name, ago in (("broken", 2), ("again", 1)):
        past.campaign(name, ago, {"a": [Card(fault="stuck-bit"), *SOUND[1:]]}, "mem")

    new, old = here.compare("sound", "broken"), here.compare("broken", "again")

    assert (new.verdict, states(new)["failed"]) == ("fail", 1)
    assert (old.verdict, states(old)["still failing"]) == ("warn", 1)


def test_what_could_not_be_compared_is_no_pass(past, here):
    past.campaign("before", 2, {"a": SOUND})
    past.campaign("other-model", 1, {"b": [Card(model=MI300X)] * 4})
    past.campaign("other-recipe", 1, {"a": SOUND}, "mem")
    past.campaign("seven", 1, {"a": SOUND[:7]})
    (record,) = past.records("one-busy", 1, {"a": SOUND})
    busy = GpuResult(gpu=record.gpus[7].gpu, verdict=Verdict.SKIPPED, reason="someone is using this GPU")
    past.history.add([replace(record, gpus=(*record.gpus[:7], busy))])

    for after in ("other-model", "other-recipe", "seven", "one-busy"):
        assert here.compare("before", after).exit_status == 3, after


def test_bad_names_and_mixed_devices_are_refused(past, here):
    past.campaign("before", 2, {"a": SOUND})
    (record,) = past.records("real", 1, {"a": SOUND})
    past.history.add([replace(record, device=Backend.CUDA, simulated=False)])

    for after, message in (("before", "name two campaigns"), ("real", "different devices"), (None, "name the")):
        with pytest.raises(gpuwb.UsageError, match=message):
            here.compare("before", after)
    assert "no campaign 'befor'. Did you mean 'before'?" in refused("compare", "befor", "real", "--local")


def test_the_command_and_plain_papermill_can_stop_a_roll_out(past, tmp_path):
    past.campaign("001", 2, {"a": SOUND})
    past.campaign("002", 1, {"a": [Card(0.9, driver="570.10"), *SOUND[1:]]})

    listed = rows("compare", "001", "002", "--local", "--report", tmp_path / "compare.html", status=1)
    names = ["-r", "before", "001", "-r", "after", "002", "-p", "local", "true"]
    notebook = [program("papermill"), ROOT / "notebooks" / "compare.ipynb", tmp_path / "out.ipynb", *names]
    plain = subprocess.run(notebook, capture_output=True, text=True, check=False)

    assert [(row["uuid"], row["state"]) for row in listed[:1]] == [(uuid_of("a", 0), "slower")]
    assert "<title>Comparison: regression</title>" in (tmp_path / "compare.html").read_text()
    assert plain.returncode == 1
    assert "Regression. Of 8 simulated GPUs: 1 slower, 7 unchanged." in plain.stderr
    assert "550.90" in (tmp_path / "out.ipynb").read_text()


def test_the_notebook_with_its_defaults_says_in_one_line_what_to_set(tmp_path):
    notebook = [
        program("papermill"),
        ROOT / "notebooks" / "compare.ipynb",
        tmp_path / "out.ipynb",
        "-p",
        "local",
        "true",
    ]
    assert subprocess.run(notebook, capture_output=True, check=False).returncode == 1
    cells = nbformat.read(tmp_path / "out.ipynb", 4).cells
    (error,) = (output for cell in cells for output in cell.get("outputs", []) if output.output_type == "error")
    assert error.traceback == ["UsageError: name the campaigns before and after: `gpuwb history` lists them"]


def test_new_cards_too_few_to_compare_leave_the_answer_open(past, here):
    past.campaign("before", 2, {"a": SOUND[:2]}, "mem")
    past.campaign("after", 1, {"a": SOUND[:2], "b": [Card(0.8)]}, "mem")
    assert (states(found := here.compare("before", "after"))["untested"], found.exit_status) == (1, 3)


def test_a_card_that_failed_before_and_passes_now_has_recovered(past):
    past.campaign("before", 2, {"a": [Card(), Card(fault="stuck-bit")]}, "mem")
    past.campaign("after", 1, {"a": [Card(), Card()]}, "mem")

    found = rows("compare", "before", "after", "--local")

    assert {row["gpu"]: row["state"] for row in found} == {0: "unchanged", 1: "recovered"}


def test_a_pass_of_another_recipe_is_no_recovery(past, here):
    past.campaign("before", 2, {"a": [Card(fault="stuck-bit")]}, "gst_single")
    past.campaign("after", 1, {"a": [Card()]}, "mem")
    found = here.compare("before", "after")
    (row,) = found.table().to_dict("records")
    assert (row["verdict_after"], row["state"], found.exit_status) == ("pass", "untested", 3)
    assert row["finding"].startswith("it failed gst_single before, which was not run again")
