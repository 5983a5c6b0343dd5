import random

import pytest
from msgspec.structs import replace

import gpuwb
from gpuwb.model.results.cases import Backend
from tests.conftest import MI300X
from tests.histories import Card, uuid_of
from tests.in_process import called, listed, refused
from tests.waiting import wait_for

SOUND = [Card()] * 8


def slow_of(analysis):
    return analysis.table("slow").set_index("uuid")


def test_among_4000_it_finds_the_planted_and_spares_the_sound(past, here):
    chance = random.Random(7)
    planted = set(chance.sample([(f"n{node}", index) for node in range(500) for index in range(8)], 200))
    nodes = {
        node: [Card(chance.gauss(1, 0.04) * (0.75 if (node, index) in planted else 1)) for index in range(8)]
        for node in (f"n{number}" for number in range(500))
    }
    # This recipe's rate has no floor, so the peers alone decide.
    past.history.add(past.records("sweep", 1, nodes, "mem"))

    named = set(slow_of(here.outliers()).index)

    truth = {uuid_of(*place) for place in planted}
    assert len(named & truth) >= 0.99 * 200
    assert len(named - truth) < 0.005 * 3800


def test_it_gives_the_group_the_shortfall_and_the_likely_cause(past, here):
    past.campaign("old", 3, {"a": [Card(fault="slow"), *SOUND[1:]]})
    past.campaign("new", 1, {"a": [Card(fault="slow"), Card(fault="overheats"), *SOUND[2:]], "b": SOUND})
    past.campaign("links", 1, {"b": [Card(fault="narrow-link"), *SOUND[1:]]}, "pcie")

    found = here.outliers()

    slow = slow_of(found)
    clocked, hot, narrow = (slow.loc[uuid_of(*place)] for place in (("a", 0), ("a", 1), ("b", 0)))
    assert (found.verdict, found.exit_status, len(slow)) == ("fail", 1, 3)
    assert (clocked.peers, narrow.peers) == (16, 8)
    assert 26 < clocked.shortfall_percent < 34
    assert "MHz against its peers" in clocked.cause
    assert hot.cause.startswith("heat")
    assert f"at up to {here.measurements(measurement='temperature')['value'].max():.0f} °C" in hot.cause
    assert narrow.cause == "a narrow link: 4 of 16 PCIe lanes"
    assert (clocked.confirmed, hot.confirmed) == (True, False)


def test_an_evenly_slow_rack_still_meets_the_floor(past, here):
    past.campaign("rack", 1, {"a": [Card(0.6)] * 8, "b": [Card(0.6)] * 8}, "bandwidth")

    slow = slow_of(here.outliers())

    assert len(slow) == 16
    assert slow["finding"].str.contains("below the fixed floor").all()


def test_unlike_gpus_are_not_peers_and_no_peers_is_no_pass(past, here):
    past.campaign("sweep", 1, {"a": SOUND, "amd": [Card(model=MI300X)] * 2})

    found = here.outliers()

    states = found.table().groupby("node")["state"].unique().map(list).to_dict()
    assert states == {"a": ["sound"], "amd": ["unjudged"]}
    assert (found.verdict, found.exit_status) == ("skipped", 3)


def test_a_power_cap_that_nobody_declared_is_the_cause_and_no_excuse(past, here):
    past.campaign("sweep", 1, {"a": SOUND, "capped": [Card(0.7, power_limit_w=400)]})

    (row,) = slow_of(here.outliers()).itertuples()

    assert (row.node, row.cause) == ("capped", "a power cap of 400 W, where the default limit is 700 W")


def test_a_throttled_gpu_is_slow_even_with_no_peers(past, here):
    past.campaign("pair", 1, {"a": [Card(), Card(fault="overheats")]})

    (row,) = here.outliers().table("slow").itertuples()

    assert (row.uuid, row.peers) == (uuid_of("a", 1), 2)
    assert row.cause.startswith("heat")
    assert row.last_against_first < 95


def test_a_group_that_is_half_slow_is_not_called_sound(past, here):
    past.campaign("sweep", 1, {"a": [Card(), Card(), Card(0.75), Card(0.75)]}, "mem")

    assert set(here.outliers().table()["state"]) == {"unjudged"}


def test_a_gpu_that_failed_is_not_called_sound_for_its_speed(past, here):
    past.campaign("memory", 2, {"a": [Card(fault="stuck-bit"), *SOUND[1:]]}, "mem")
    past.campaign("speed", 1, {"a": SOUND})

    (row,) = here.outliers().table("unjudged").itertuples()

    assert row.uuid == uuid_of("a", 0)
    assert row.finding.startswith("its last run of mem did not pass")


def test_an_empty_or_stale_history_is_no_pass(past, here):
    assert here.outliers().verdict == "skipped"
    past.campaign("old", 45, {"a": SOUND})
    assert here.outliers().verdict == "skipped"
    assert here.outliers(days=60).verdict == "pass"


def test_simulated_results_are_not_pooled_with_hardware(past, here):
    (relabelled,) = past.records("real", 2, {"real": [Card(0.8)] * 4})
    past.history.add([replace(relabelled, device=Backend.CUDA, simulated=False)])
    past.campaign("pretend", 1, {"a": SOUND, "b": SOUND})

    hardware, simulated = here.outliers(), here.outliers(device="sim")

    assert (set(hardware.table()["peers"]), hardware.verdict) == ({4}, "pass")
    assert set(simulated.table()["peers"]) == {16}
    assert "Those of sim are left out" in hardware.notices[0]
    assert len(here.fleet_report().table("coverage")) == 4


def test_the_command_lists_and_exits_by_its_finding_only_on_request(past, tmp_path):
    past.campaign("sweep", 1, {"001": [Card(0.8), *SOUND[1:]]})

    (row,) = listed("outliers", "--local", "--report", tmp_path / "slow.html", "--export", tmp_path / "tables")

    assert (row["node"], row["gpu"], row["state"], row["simulated"]) == ("001", 0, "slow", True)
    assert "1 slow GPU" in (tmp_path / "slow.html").read_text()
    assert len((tmp_path / "tables" / "gpus.csv").read_text().splitlines()) == 9
    table, _ = called("outliers", "--local", "--all", "--exit-code", status=1)
    assert table.count("sound") == 7
    assert "below the median of 8 same-model GPUs. Likely cause: " in table
    assert "days must be more than 0" in refused("outliers", "--local", "--days", "0")


def test_pods_narrow_it_to_the_gpus_of_one_job(cluster_past, wb, node, sandbox):
    shared, whole, other = node(gpus=4), node(gpus=2), node(gpus=2)
    cluster_past.campaign("sweep", 1, {shared: [Card()] * 4, other: [Card(0.6), Card()]})
    for name, gpus in ((shared, 1), (whole, 2)):
        container = {"name": "train", "image": "trainer", "resources": {"limits": {"nvidia.com/gpu": gpus}}}
        spec = {"nodeName": name, "containers": [container], "automountServiceAccountToken": False}
        sandbox.api.create(
            "/api/v1/namespaces/default/pods", {"metadata": {"name": name, "labels": {"job": shared}}, "spec": spec}
        )
    wait_for(lambda: list(wb.pods("default", f"job={shared}")["phase"]) == ["Running"] * 2)

    table = wb.outliers(pods=f"job={shared}").table()

    assert sorted(zip(table["node"], table["state"], strict=True)) == sorted(
        [(shared, "sound"), (whole, "unjudged"), (whole, "unjudged")]
    )
    assert called("outliers", "--pods", f"job={shared}")[0].count("no result in this period (2 GPUs)") == 1
    health = wb.health(nodes=[shared])
    assert list(table["uuid"].dropna()) == list(health.loc[health["workload"].map(bool), "uuid"])
    assert uuid_of(other, 0) in slow_of(wb.outliers()).index
    with pytest.raises(gpuwb.UsageError, match="no pod that matches 'job=none'"):
        wb.outliers(pods="job=none")
