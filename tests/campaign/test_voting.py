"""A GPU with no same-model GPU on its node gets its witnesses from other nodes, and from its own past."""

import msgspec
import pytest
from msgspec.structs import replace

import gpuwb
from gpuwb.history.store import LOCAL, History
from gpuwb.history.voting import revised_by_vote
from gpuwb.model.gpus.simulated import SIMULATED_GPUS_VARIABLE, Fault, simulated_gpu
from gpuwb.model.results.packing import pack, unpack
from gpuwb.runner.engine.run import run_test
from tests.clusters import reasons
from tests.conftest import H100
from tests.run_specs import spec_for


def by_node(result):
    return dict(result.table()[["node", "verdict"]].to_numpy())


def test_a_lone_gpu_is_outvoted_by_two_like_nodes_and_everyone_is_told(wb, node, view, monkeypatch, tmp_path):
    bad, *sound = node(gpus=1, faults={0: "random-only"}), node(gpus=1), node(gpus=1)
    result = wb.test("quick", nodes=[bad, *sound], quarantine=True).wait()

    assert by_node(result) == {bad: "fail"} | dict.fromkeys(sound, "pass")
    assert "random products differ from those on which 2 same-model GPUs agree" in reasons(result)
    assert (view.labels(bad)["gpuwb/verdict"], "gpuwb/quarantined" in view.labels(bad)) == ("fail", True)
    assert sorted(event["reason"] for event in view.events(bad)) == ["TestFailed", "TestPassed"]
    assert [view.labels(name)["gpuwb/verdict"] for name in sound] == ["pass"] * 2

    monkeypatch.setenv("GPUWB_HOME", str(tmp_path / "another administrator"))
    other = gpuwb.connect()
    assert by_node(other.attach(result.campaign).wait()) == by_node(result)
    assert list(other.history(node=bad)["verdict"]) == ["fail"]
    assert len(view.events(bad)) == 2


def test_two_nodes_that_disagree_blame_nobody_and_neither_has_passed(wb, node, view):
    names = node(gpus=1, faults={0: "random-only"}), node(gpus=1)
    assert by_node(wb.test("quick", nodes=names).wait()) == dict.fromkeys(names, "error")
    assert [view.labels(name)["gpuwb/verdict"] for name in names] == ["incomplete"] * 2


def test_other_nodes_settle_a_dispute_between_a_nodes_two_gpus(wb, node):
    pair, third = node(gpus=2, faults={1: "random-only"}), node(gpus=1)
    table = wb.test("quick", nodes=[pair, third]).wait().table()
    assert list(table[table["node"] == pair]["verdict"]) == ["pass", "fail"]


@pytest.fixture
def plant(monkeypatch):
    def plant(fault=None, node="node", driver="580"):
        card = simulated_gpu(node, 0, H100, fault)
        card = replace(card, gpu=replace(card.gpu, driver=driver))
        monkeypatch.setenv(SIMULATED_GPUS_VARIABLE, msgspec.json.encode([card]).decode())

    return plant


@pytest.mark.parametrize(
    ("sound_runs", "driver", "verdict", "words"),
    [
        (2, "580", "fail", "on which 2 earlier runs of this GPU agree"),
        (1, "580", "error", "those of 1 earlier run of this GPU, and no majority"),
        (2, "590", "pass", ""),
    ],
)
def test_a_card_is_held_to_its_earlier_runs_until_an_upgrade(plant, sound_runs, driver, verdict, words):
    here = gpuwb.local()
    plant()
    assert [here.test("quick", device="sim").wait().verdict for _ in range(sound_runs)] == ["pass"] * sound_runs
    plant(Fault.RANDOM_ONLY, driver=driver)
    result = here.test("quick", device="sim").wait()
    assert (result.verdict, here.history()["verdict"].iloc[-1]) == (verdict, verdict)
    assert words in reasons(result)


def test_a_card_that_was_outvoted_does_not_pass_alone_with_the_same_results(monkeypatch, plant):
    cards = [simulated_gpu("node", index, H100, fault) for index, fault in enumerate([Fault.RANDOM_ONLY, None, None])]
    monkeypatch.setenv(SIMULATED_GPUS_VARIABLE, msgspec.json.encode(cards).decode())
    here = gpuwb.local()
    assert list(here.test("quick", device="sim").wait().table()["verdict"]) == ["fail", "pass", "pass"]
    plant(Fault.RANDOM_ONLY, driver=None)
    alone = here.test("quick", device="sim").wait()
    assert (alone.verdict, "again those that an earlier run found to be wrong" in reasons(alone)) == ("fail", True)
    plant(driver=None)
    assert here.test("quick", device="sim").wait().verdict == "pass"


def run_on(plant, node, fault=None, driver="580"):
    plant(fault, node, driver)
    return run_test(replace(spec_for("quick"), run=node, node=node, campaign="shared"))


def test_nodes_with_another_driver_are_no_witnesses(plant):
    records = [run_on(plant, "a"), run_on(plant, "b"), run_on(plant, "upgraded", Fault.RANDOM_ONLY, "590")]
    assert revised_by_vote(records, History(LOCAL)) == []


def test_a_record_that_was_thinned_to_fit_the_cluster_is_still_voted_on(plant):
    records = [run_on(plant, "a"), run_on(plant, "b"), run_on(plant, "bad", Fault.RANDOM_ONLY)]
    thinned = [unpack(pack(record, 1100)) for record in records]
    assert all("the values of passed actions" in record.warnings[-1] for record in thinned)

    [revised] = revised_by_vote(thinned, History(LOCAL))
    assert (revised.node, revised.verdict, revised.tells_more_than(thinned[2])) == ("bad", "fail", True)
    assert revised_by_vote([*thinned[:2], revised], History(LOCAL)) == []
