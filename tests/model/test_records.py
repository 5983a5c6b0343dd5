import gzip
import json
import random
import subprocess
import sys

import pytest

from gpuwb.history.store import History
from gpuwb.model.nodes.status import NodeTestStatus
from gpuwb.model.results.events import MAX_MESSAGE_BYTES, Dialect, summarise
from gpuwb.model.results.packing import MAX_VALUES, UnreadableRecordError, pack, unpack
from gpuwb.model.results.records import ActionResult, Cause, Measurement, Origin, Sample
from gpuwb.model.results.verdicts import Verdict
from tests.commands import ROOT
from tests.model.records import record, row

LIMIT = 64 << 10


def long_run(iterations, samples, failing=()):
    noise = random.Random(1).random

    def actions(gpu):
        return tuple(
            ActionResult(
                action=name,
                iteration=number,
                verdict=Verdict.FAIL if (gpu, number) in failing else Verdict.PASS,
                measurements=(Measurement(name="rate", value=noise()),),
                telemetry=tuple(Sample(second, noise(), noise()) for second in range(samples)),
            )
            for number in range(1, iterations + 1)
            for name in ("gemm", "memory", "pcie")
        )

    return record(*(row(gpu, "fail" if gpu in dict(failing) else "pass", actions=actions(gpu)) for gpu in range(8)))


def verdicts(run):
    return [
        (result.gpu, [(item.iteration, item.action, item.verdict) for item in result.actions]) for result in run.gpus
    ]


def test_a_small_record_is_stored_whole():
    run = long_run(1, 5)
    assert unpack(pack(run, LIMIT)) == run


@pytest.mark.parametrize(("iterations", "samples"), [(1, 2000), (1000, 0)])
def test_a_large_record_is_thinned_to_fit_and_keeps_every_verdict(iterations, samples):
    run = long_run(iterations, samples, failing=[(2, 1), (2, 777)])
    packed = pack(run, LIMIT)
    assert len(packed) <= LIMIT < len(pack(run))
    assert verdicts(unpack(packed)) == verdicts(run)
    assert unpack(packed).gpus[2].actions[0].measurements == run.gpus[2].actions[0].measurements
    assert "this record lost" in unpack(packed).warnings[0]


def test_a_message_too_long_for_an_event_keeps_the_failed_iterations():
    message, left_out = summarise(long_run(1000, 0, failing=[(2, 999)]), Dialect.GPUWB)
    iterations = json.loads(message)
    assert len(message) <= MAX_MESSAGE_BYTES
    assert len(iterations) + left_out == 1000
    assert (iterations[-1]["number"], iterations[-1]["suitesResult"]["2"]["gemm"]) == (999, "failure")


def altered(old, new):
    text = gzip.decompress(pack(long_run(1, 1)))
    assert old in text
    return gzip.compress(text.replace(old, new, 1))


UNREADABLE = {
    "empty": (b"", "cut off"),
    "text": (b"text", "damaged"),
    "array": (gzip.compress(b"[]"), "damaged"),
    "newer": (gzip.compress(b'{"format": 2, "gpus": "of another shape"}'), "format 2, which needs a newer gpuwb"),
    "no format": (altered(b'"format":1', b'"format":true'), "states no format"),
    "wrong type": (altered(b'"node":"n"', b'"node":7'), "node"),
    "not UTF-8": (altered(b'"node":"n"', b'"node":"\xff"'), "damaged"),
    "lone surrogate": (altered(b'"node":"n"', rb'"node":"\ud800"'), "damaged"),
    "year 1": (altered(b'"finished":"2030', b'"finished":"0001'), "its date 0001"),
    "no zone": (altered(b'Z","gpus"', b'","gpus"'), "its date 2030"),
    "huge index": (altered(b'"index":0', b'"index":9223372036854775808'), "a number that is out of range"),
    "huge value": (altered(b'"value":0.', b'"value":' + b"9" * 400 + b',"x":0.'), "damaged"),
    "deep": (altered(b'"recipe":{}', b'"recipe":{"a":' + b"[" * 40 + b"]" * 40 + b"}"), "32 levels"),
    "deeper": (altered(b'"recipe":{}', b'"recipe":{"a":' + b"[" * 100_000 + b"}"), "32 levels"),
    "recipe": (altered(b'"recipe":{}', b'"recipe":{"actions":[1]}'), "damaged"),
    "backward repeats": (altered(b'"iteration":1', b'"iteration":3,"through":1'), "a number that is out of range"),
    "endless repeats": (altered(b'"iteration":1', b'"iteration":1,"through":2000000'), "limit of 1,000,000 results"),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_an_unreadable_record_says_why(kind):
    packed, cause = UNREADABLE[kind]
    with pytest.raises(UnreadableRecordError, match=cause):
        unpack(packed)


def test_a_limit_out_of_all_reach_costs_no_record():
    assert unpack(altered(b'"recipe":{}', b'"recipe":{"limits":[{"fail_above":1e99}]}')).recipe["limits"]
    record = unpack(altered(b'"value":0.', b'"limit":{"at_most":1e99,"source":"the recipe"},"value":0.'))
    assert record.gpus[0].actions[0].measurements[0].limit.at_most == 1e99


def test_bombs_are_refused_under_a_cap_on_memory_and_time():
    code = """
import resource, zlib
from gpuwb.model.results.packing import UnreadableRecordError, unpack
resource.setrlimit(resource.RLIMIT_AS, (256 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
for piece, mebibytes in ((b"    ", 1000), (b"{}, ", 30)):
    packer = zlib.compressobj(wbits=31)
    head, block = (packer.compress(part) + packer.flush(zlib.Z_FULL_FLUSH) for part in (b"[", piece * (1 << 18)))
    # The last block, and the checksum of all that it unpacks to.
    size, check = 1 + (mebibytes << 20), zlib.crc32(b"[")
    for _ in range(min(mebibytes, 33)):
        check = zlib.crc32(piece * (1 << 18), check)
    tail = packer.flush()[:-8] + check.to_bytes(4, "little") + size.to_bytes(4, "little")
    try:
        unpack(head + block * mebibytes + tail)
    except UnreadableRecordError as error:
        print(error)
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, cwd=ROOT).stdout
    assert said.splitlines() == [
        "it unpacks to more than the limit of 32 MiB",
        "it holds more than the limit of 2,000,000 values",
    ]


def test_a_record_that_packs_small_is_still_thinned_until_it_can_be_unpacked():
    wordy = ActionResult(action="gemm", iteration=1, verdict=Verdict.FAIL, reason="," * MAX_VALUES)
    run = record(row(0, "fail", actions=(wordy,)))
    assert verdicts(unpack(pack(run, LIMIT))) == verdicts(run)


@pytest.mark.parametrize("backwards", [False, True])
def test_a_true_record_supersedes_a_stand_in_and_a_found_failure_outranks_one(backwards):
    history = History("test")
    pairs = [
        record(row(0, "interrupted"), run="a", origin=Origin.PLACEHOLDER),
        record(row(0, "pass"), run="a"),
        record(row(0, "fail"), run="b", origin=Origin.CHECKPOINT),
        record(row(0, "interrupted"), run="b", origin=Origin.PLACEHOLDER),
    ]
    history.add(pairs[::-1] * 2 if backwards else pairs * 2)
    assert [(item["run"], item["verdict"]) for item in history.results()] == [("a", "pass"), ("b", "fail")]


@pytest.mark.parametrize("origin", [Origin.CHECKPOINT, Origin.RUNNER])
def test_a_failure_that_its_run_takes_back_leaves_each_card_as_it_was(origin):
    history = History("test")
    history.add([record(row(0, "pass"))])
    history.add([record(row(0, "fail"), row(1, "fail"), run="a", origin=Origin.CHECKPOINT)])
    history.add([record(row(0, "error"), row(1, "error"), run="a", origin=origin)])
    assert [item["verdict"] for item in history.results()] == ["pass", "error", "error"]
    assert [(card.gpu.uuid, card.verdict) for card in history.latest_verdicts()] == [("GPU-0", "pass")]


def labels(*runs, count=2):
    node_status, seen = NodeTestStatus(), []
    for run in runs:
        node_status = node_status.after(run, count)
        assert node_status.after(run, count) == node_status
        seen.append(node_status.label)
    return seen


def test_a_node_is_incomplete_until_every_gpu_has_had_a_verdict():
    halves = record(row(0, "pass"), row(1, "skipped")), record(row(1, "warn")), record(row(1, "pass"))
    assert labels(*halves) == ["incomplete", "warn", "pass"]


def test_a_failure_stands_until_the_same_recipe_passes_on_that_gpu():
    runs = [
        record(row(0, "pass"), row(1, "timeout")),
        record(row(0, "pass"), row(1, "pass"), recipe="quick"),
        record(row(0, "pass"), row(1, "error")),
        record(row(1, "pass")),
    ]
    assert labels(*runs) == ["fail", "fail", "fail", "pass"]


def test_an_older_pass_that_arrives_late_clears_nothing():
    early, late = record(row(0, "pass"), row(1, "pass")), record(row(0, "pass"), row(1, "fail"))
    assert labels(late, early) == ["fail", "fail"]


def test_a_wrong_answer_outlasts_a_pass_but_leaves_with_its_card():
    runs = [
        record(row(0, "pass"), row(1, "fail", cause=Cause.WRONG_ANSWER)),
        record(row(0, "pass"), row(1, "pass")),
        record(row(0, "pass"), row(1, "pass", uuid="GPU-new")),
    ]
    assert labels(*runs) == ["fail", "fail", "pass"]


def test_dividing_the_cards_wipes_no_failure_and_a_release_is_not_undone():
    failed = record(row(0, "fail", cause=Cause.WRONG_ANSWER))
    node_status = NodeTestStatus().after(failed, 1).after(record(row(None, "pass", uuid="MIG-1")), 1, divided=True)
    assert node_status.label == "fail"
    assert node_status.released(failed.finished).after(failed, 1).label == "pass"


def test_a_lost_card_is_not_forgotten_when_the_node_comes_to_count_one_fewer():
    node_status = NodeTestStatus().after(record(row(0, "pass"), row(1, "fail", uuid=None)), 2)
    node_status = node_status.after(record(row(0, "pass")), 1)
    assert node_status.label == "fail"
    assert node_status.after(record(row(0, "pass"), row(1, "pass")), 2).label == "pass"
