import json

import pytest
import yaml

import gpuwb
from gpuwb.workbench.options.frames import rows_of


def event(suites, labels=None, **more):
    message = suites if isinstance(suites, str) else json.dumps([{"number": 1, "suitesResult": suites}])
    return {
        "kind": "Event",
        "metadata": {"labels": {f"testrunner.amd.com/{key}": value for key, value in (labels or {}).items()}},
        "reason": "TestFailed",
        "message": message,
        "lastTimestamp": "2030-01-02T03:04:05Z",
        "source": {"component": "amd-test-runner", "host": "001"},
        **more,
    }


@pytest.fixture
def read(tmp_path):
    def read_text(text, *columns):
        (tmp_path / "events").write_text(text if isinstance(text, str) else json.dumps(text))
        rows = rows_of(gpuwb.read_events(tmp_path / "events"))
        return [tuple(row[name] for name in columns) for row in rows] if columns else rows

    return read_text


@pytest.mark.parametrize(
    ("key", "labels", "gpu", "kfd_id"),
    [
        ("41234", {"gpu.id.3": "41234", "gpu.kfd.41234": "3"}, 3, "41234"),
        ("3", {"gpu.id.3": "41234", "gpu.kfd.41234": "3"}, 3, "41234"),
        ("41234", {}, None, "41234"),
        ("3", {}, 3, None),
        ("No GPU detected", {}, None, None),
        ("", {}, None, None),
    ],
)
def test_a_gpu_key_is_read_as_what_it_is(read, key, labels, gpu, kfd_id):
    rows = read(event({key: {"gemm": "failure"}}, labels), "node", "gpu", "kfd_id", "action", "result")
    assert rows == [("001", gpu, kfd_id, "gemm", "failure")]


def test_an_event_with_no_results_still_gets_a_row(read):
    timed_out = event('[{"number":1,"status":"timed_out"}]', reason="TestTimedOut")
    rows = read([timed_out, event("bad JSON", reason="TestConfigError")], "reason", "iteration", "result", "message")
    assert rows == [("TestTimedOut", 1, "timedout", None), ("TestConfigError", None, None, "bad JSON")]


def test_a_list_that_may_lack_items_is_never_read_as_whole(read, caplog):
    def listed(*items, **more):
        return yaml.safe_dump({"apiVersion": "v1", "items": list(items), "kind": "List", **more})

    failed, one = "Unable to connect to the server: EOF\n", event({"0": {"a": "success"}})
    for text, key in ((listed() + failed, "Unable to connect"), (listed(one).replace("items:", "item:"), "'item'")):
        with pytest.raises(gpuwb.UsageError, match=f"{key}.* is no part of a List"):
            read(text)
    assert (read(listed(one) + failed, "gpu"), "may not be all" in caplog.text) == ([(0,)], True)
    assert (read(listed(metadata={"continue": "abc"})), "only one page" in caplog.text) == ([], True)


def test_lists_yaml_and_jsonpath_output_read_alike_and_other_events_are_left_out(read):
    events = [event({"0": {"a": "success"}}), event({"1": {"a": "failure"}}), event("pulled", reason="Pulled")]
    expected = read({"kind": "List", "items": events})
    assert [row["gpu"] for row in expected] == [0, 1]
    assert read(yaml.safe_dump({"items": events})) == read(" ".join(map(json.dumps, events))) == expected


def test_a_malformed_event_is_named_and_stops_no_other(read, caplog):
    sound = event({"0": {"a": "failure"}})
    events = [sound | {"lastTimestamp": "noon"}, event('[{"number":1,"sui'), sound | {"reason": None}, sound]
    assert read(events, "gpu", "message") == [(None, '[{"number":1,"sui'), (0, None)]
    for problem in (
        "events[0].lastTimestamp: invalid",
        "events[1]: a TestFailed Event is listed",
        "events[2]: its reason",
    ):
        assert problem in caplog.text


def test_no_events_is_an_answer_only_where_kubectl_says_so(read):
    assert read("No resources found in gpuwb namespace.\n") == read({"kind": "List", "items": []}) == []
    with pytest.raises(gpuwb.UsageError):
        read("No resources found in gpuwb namespace.\n" + json.dumps(event("x")))


def test_a_wide_table_gives_the_node(read):
    table = (
        "LAST SEEN  TYPE     REASON      OBJECT  SUBOBJECT  SOURCE     MESSAGE  FIRST SEEN  COUNT  NAME\n"
        "2m         Warning  TestFailed  pod/p              gpuwb, n1  "
        '[{"number":2,"suitesResult":{"5":{"m":"failure"}}}]'
        "  2m  1  gpuwb-x\n"
    )
    for text in (table, table.replace("  ", "\t"), table.splitlines()[1]):
        assert read(text, "node", "iteration", "gpu", "result") == [("n1", 2, 5, "failure")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hello", "holds no Event"),
        ('{"kind": "Node", "metadata": {}}', "holds no Event"),
        ('TYPE REASON OBJECT MESSAGE\nWarning TestFailed pod/p [{"number":1,"sui', "cut off"),
        (json.dumps(event("x"))[:-20], "not valid JSON"),
    ],
)
def test_a_file_that_is_not_whole_events_is_refused(read, text, cause):
    with pytest.raises(gpuwb.UsageError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("name", "count", "failures"),
    [
        ("event-test-failed-v1.2.json", 4, {(0, "35824")}),
        ("event-test-failed-latest-docs.json", 4, {(0, "35824")}),
        ("events-table-rvs-failed.txt", 4, {(None, "42924")}),
        ("events-table-agfhc-failed.txt", 10, {(2, None)}),
        ("events-table-agfhc-passed.txt", 10, set()),
    ],
)
def test_amds_published_events(samples, name, count, failures):
    rows = rows_of(gpuwb.read_events(samples / "amd" / name))
    assert len(rows) == count
    assert {(row["gpu"], row["kfd_id"]) for row in rows if row["result"] == "failure"} == failures
