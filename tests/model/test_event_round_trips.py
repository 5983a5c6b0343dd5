"""A record, written as an Event in each dialect, reads back as the same results."""

import json
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpuwb.cluster.client.objects import Event
from gpuwb.cluster.results.events import announce, as_test_event
from gpuwb.model.results import events
from gpuwb.model.results.events import EVENT_COLUMNS, MAX_MESSAGE_BYTES, Dialect, event_rows, problem_with
from gpuwb.model.results.records import ActionResult, Gpu, GpuResult
from gpuwb.model.results.verdicts import Verdict, worst
from gpuwb.workbench.options.frames import frame
from tests.model.records import record

# The design's table of verdicts.
SAID = {
    "fail": ("TestFailed", "failure"),
    "timeout": ("TestTimedOut", "timedout"),
    "error": ("TestError", "error"),
    "interrupted": ("TestInterrupted", "interrupted"),
    "skipped": ("TestSkipped", "skipped"),
    "warn": ("TestPassed", "success"),
    "pass": ("TestPassed", "success"),
}


def round_trip(run, dialect):
    sent = []
    api = SimpleNamespace(create=lambda _path, body: sent.append(body))
    cluster = SimpleNamespace(api=api, namespace="gpuwb", path=lambda _resource: "")
    announce(cluster, run, dialect, {"kind": "Pod", "name": "test"})
    return as_test_event(msgspec.json.decode(json.dumps(sent[0]), type=Event))


def result(index, kfd_id, verdicts, verdict=None):
    actions = tuple(
        ActionResult(action=("gemm-fp8", "memory")[n % 2], iteration=1 + n // 2, verdict=Verdict(value))
        for n, value in enumerate(verdicts)
    )
    gpu = Gpu(uuid=f"GPU-{kfd_id}-{index}", index=index, kfd_id=kfd_id and str(kfd_id))
    return GpuResult(gpu=gpu, verdict=verdict or worst(action.verdict for action in actions), actions=actions)


@st.composite
def results(draw):
    indexes = draw(st.lists(st.integers(0, 7), min_size=1, max_size=4, unique=True))
    # A KFD ID is a hash, so it may be another GPU's index.
    kfd_ids = draw(st.permutations([1, 2, 3, 300, 41234, 65535]))
    is_amd, has_indexes = draw(st.booleans()), draw(st.booleans())
    return [
        result(
            index if has_indexes else None,
            kfd_id + (0 if has_indexes else 1000) if is_amd else None,
            draw(st.lists(st.sampled_from(Verdict), max_size=5)),
            draw(st.none() | st.sampled_from([Verdict(name) for name in SAID])),
        )
        for index, kfd_id in zip(indexes if has_indexes or is_amd else indexes[:1], kfd_ids, strict=False)
    ]


def is_about(row, gpu):
    named = [(row["gpu"], gpu.index), (row["kfd_id"], gpu.kfd_id), (row["uuid"], gpu.uuid)]
    stated = [(said, real) for said, real in named if said is not None]
    return stated and row["gpu"] == gpu.index and all(said == real for said, real in stated)


@pytest.mark.parametrize("dialect", Dialect)
@given(results())
@example([result(0, 1, ["fail"]), result(1, 41234, ["pass"])])
def test_each_gpu_gets_back_its_own_results_and_no_other(dialect, gpus):
    run = record(*gpus)
    event = round_trip(run, dialect)
    rows = list(event_rows(event))
    assert problem_with(event) is None
    assert {(row["time"], row["node"], row["reason"], row["recipe"], row["trigger"], row["run"]) for row in rows} == {
        (run.finished, "n", SAID[run.verdict][0], "mem", "manual", run.run)
    }
    assert all(any(is_about(row, each.gpu) for each in gpus) for row in rows)
    for each in gpus:
        own = {(row["iteration"], row["action"]): row["result"] for row in rows if is_about(row, each.gpu)}
        whole = [own.pop(key) for key in list(own) if key[1] == "result"]
        assert own == {(a.iteration, a.action): SAID[a.verdict][1] for a in each.actions if a.verdict in SAID}
        assert SAID[each.verdict][1] in (whole or own.values())


@pytest.mark.parametrize("dialect", Dialect)
def test_a_message_cut_down_to_size_keeps_the_failure(dialect):
    event = round_trip(record(result(0, 41234, ["pass"] * 2999 + ["fail"])), dialect)
    assert len(event.message) < MAX_MESSAGE_BYTES
    assert [row["iteration"] for row in event_rows(event) if row["result"] == "failure"] == [1500]


_NUMBERS = st.sampled_from(["0", "3", "41234", "9" * 60, "\u0663", "-1", ""])
_SUITES = st.dictionaries(_NUMBERS, st.sampled_from([None, {}, {"a": "failure"}, {"a": 1}, []]), max_size=2)
_ITERATION = st.fixed_dictionaries({"number": st.sampled_from([1, -1, 10**30, 2**63, "1"]), "suitesResult": _SUITES})


@given(
    st.lists(_ITERATION, max_size=2).map(json.dumps) | st.sampled_from(["", "[", "[" * 9999, "no GPU", "null"]),
    st.dictionaries(st.builds("gpuwb/gpu.{}.{}".format, st.sampled_from(["id", "kfd"]), _NUMBERS), _NUMBERS),
)
def test_any_event_gives_a_row_and_a_malformed_one_names_its_problem(message, labels):
    event = events.TestEvent(reason="TestFailed", message=message, labels=labels)
    table = frame(event_rows(event), EVENT_COLUMNS)
    assert set(table["reason"]) == {"TestFailed"}
    is_unread = table["iteration"].isna().all() and message not in ("[]", "no GPU", "null")
    assert (problem_with(event) is not None) == is_unread
