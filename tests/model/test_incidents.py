import json
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from gpuwb.health.rules.findings import GpuHealth, HealthFinding, NodeHealth, State
from gpuwb.health.symptoms import unhealthy_and_healthy
from gpuwb.model.nodes.incidents import Symptom, advance, claim, decode_incidents, settle, suspect_nodes
from gpuwb.model.results.records import Gpu
from tests.model.records import record, row

START, MINUTE = datetime(2030, 1, 1, tzinfo=UTC), timedelta(minutes=1)
WELL, UNKNOWN = "well", "unknown"


def polls_that_test(readings, cooldown=0, verdicts=()):
    """A poll a minute. A reading is WELL, UNKNOWN or an XID; tests end at once, with these verdicts and then `fail`."""
    incidents, tested, verdicts = {}, [], list(verdicts)
    for poll, reading in enumerate(readings):
        now = START + poll * MINUTE
        sick = {} if reading in (WELL, UNKNOWN) else {"0": Symptom(gpu=Gpu(index=0), why="", evidence=(str(reading),))}
        incidents = advance(incidents, sick, ["0"] if reading == WELL else [], now, cooldown * MINUTE)
        if sick and incidents["0"].is_due(now, cooldown * MINUTE):
            tested.append(poll)
            outcome = record(row(0, verdicts.pop(0) if verdicts else "fail"))
            incidents = settle(claim(incidents, ["0"], "c"), "c", [outcome], now)
    return tested


def test_a_stuck_gauge_is_one_incident_even_across_a_silence_and_a_new_code_is_another():
    assert polls_that_test([48, 48, UNKNOWN, 48, 79, 79, 48]) == [0, 4]


def test_recovery_re_arms_and_the_cool_down_defers():
    assert polls_that_test([48, WELL, 48]) == [0, 2]
    assert polls_that_test([48, WELL, 48, WELL, 48, 48, 48, 48], cooldown=6) == [0, 6]


def test_an_interrupted_test_is_run_again_and_a_broken_set_up_only_after_a_pause():
    assert polls_that_test([48] * 4, verdicts=["interrupted", "pass"]) == [0, 1]
    assert polls_that_test([48] * 7, verdicts=["error", "pass"]) == [0, 5]


def test_a_gpu_that_flaps_faster_than_its_test_runs_is_not_tested_at_every_flap():
    assert polls_that_test([48, WELL] * 12, cooldown=30, verdicts=["interrupted"] * 12) == [0, 2, 4, 6, 12, 22]


@pytest.mark.parametrize("verdicts", [("fail", "interrupted"), ("pass", "skipped"), ("pass", "error")])
def test_one_gpus_verdict_does_not_stand_for_another_in_the_same_test(verdicts):
    gpus = [Gpu(index=index, uuid=f"GPU-{index}", serial="one board") for index in (0, 1)]
    sick = {str(gpu.index): Symptom(gpu=gpu, why="") for gpu in gpus}
    rows = [replace(row(gpu.index, verdict), gpu=gpu) for gpu, verdict in zip(gpus, verdicts, strict=True)]
    claimed = claim(advance({}, sick, [], START, MINUTE), sick, "c")
    settled = settle(claimed, "c", [record(*rows)], START)
    assert [incident.tested for incident in settled.values()] == [True, False]


def test_an_untested_incident_follows_the_card_and_a_failed_check_outlasts_a_passing_xid():
    old, new = (Symptom(gpu=Gpu(index=0, uuid=uuid), why="") for uuid in ("GPU-old", "GPU-new"))
    assert advance(advance({}, {"0": old}, [], START, MINUTE), {"0": new}, [], START, MINUTE)["0"].symptom == new
    incidents = advance({}, {"0": replace(old, evidence=("check",), outlasts=True)}, [], START, MINUTE)
    incidents = advance(incidents, {"0": replace(old, evidence=("48",))}, [], START, MINUTE)
    assert advance(incidents, {}, ["0"], START, MINUTE)["0"].is_due(START, MINUTE)


def test_many_failed_checks_are_one_incident_and_a_gpu_that_then_turns_unhealthy_is_another():
    checks = [HealthFinding(source="pre-start", state=State.WARNING, text="", key=f"pod-{pod}") for pod in range(100)]
    unhealthy = HealthFinding(source="exporter", state=State.UNHEALTHY, text="", key="amd")
    incidents, due = {}, []
    for findings in (checks, checks, [unhealthy, *checks], [unhealthy]):
        gpu = GpuHealth(node="n", gpu=Gpu(index=0), state=findings[0].state, findings=tuple(findings))
        incidents = advance(
            incidents, unhealthy_and_healthy(NodeHealth(node="n", gpus=(gpu,)))[0], [], START, 0 * MINUTE
        )
        due.append(incidents["0"].is_due(START, 0 * MINUTE))
        incidents = settle(claim(incidents, ["0"], "c"), "c", [record(row(0, "pass"))], START)
    assert due == [True, False, True, False]


@pytest.mark.parametrize(
    "damage",
    [
        {"since": "2030-01-01T00:00:00"},
        {"since": "9999-12-31T23:59:59Z"},
        {"last_test": "0001-01-01T00:00:00+10:00"},
        {"attempts": -1},
        {"symptom": None},
    ],
)
def test_a_damaged_incident_is_named_and_the_others_are_kept(damage):
    sound = {"symptom": {"gpu": {}, "why": ""}, "since": "2030-01-01T00:00:00Z"}
    incidents, why = decode_incidents(json.dumps({"0": sound | damage, "1": sound}))
    assert (list(incidents), why[:6]) == (["1"], "GPU 0:")


@pytest.mark.parametrize("text", ["", "[]", "null", '{"0": ', b'{"\xff": 1}', '{"0":' + "[" * 100_000], ids=range(6))
def test_what_is_no_list_of_incidents_is_said_to_be_damaged(text):
    incidents, why = decode_incidents(text)
    assert (incidents, bool(why)) == ({}, True)


def test_only_nodes_that_turn_unhealthy_together_are_suspect():
    sick = {"0": Symptom(gpu=Gpu(), why="")}
    fleet = {f"n{minute}": advance({}, sick, [], START + minute * MINUTE, MINUTE) for minute in (0, 1, 2, 60, 120)}
    assert suspect_nodes(fleet, most=2) == {"n0", "n1", "n2"}
    assert suspect_nodes(fleet, most=3) == set()
