"""What the release 2407ba6 offered and stored still works. That release made these files: never make them anew."""

import gzip
import json
import subprocess

import msgspec
import pytest

from gpuwb.campaign.planning.stored import unpack_plan
from gpuwb.cluster.jobs.job import decode_payload
from gpuwb.cluster.jobs.pre_start import Outcome
from gpuwb.cluster.results.delivery import records_in
from gpuwb.model.nodes.incidents import decode_incidents
from gpuwb.model.nodes.status import NodeTestStatus
from gpuwb.model.results.events import TestEvent as Event
from gpuwb.model.results.events import event_rows
from gpuwb.model.results.journal import Entry
from tests.commands import program
from tests.product import surface

STORED = json.loads((surface.RELEASE / "stored.json").read_text())


def pinned(name):
    return json.loads((surface.RELEASE / name).read_text())


def test_every_function_flag_column_parameter_and_name_still_holds():
    assert surface.lost(pinned("surface.json"), surface.describe()) == []


def test_the_printed_manifests_keep_all_that_they_had():
    assert surface.lost(pinned("manifests.json"), surface.manifests()) == []


def test_a_change_is_a_loss_and_an_addition_is_none():
    assert surface.lost({"run": {"--node": [1]}}, {"run": {"--node": [1], "--new": [2]}}) == []
    assert len(surface.lost({"run": {"--node": [1], "--gone": [2]}}, {"run": {"--node": [3]}})) == 2


def decoder(kind):
    return msgspec.json.Decoder(kind).decode


@pytest.mark.parametrize(
    ("name", "decode"),
    [
        ("job_payload", decode_payload),
        ("plan", lambda text: unpack_plan(gzip.compress(text.encode()), "pinned")),
        ("gpuwb/state", decoder(NodeTestStatus)),
        ("gpuwb/quarantine", decoder(Entry)),
        ("gpuwb/incidents", lambda text: decode_incidents(text)[0]),
        ("incidents_file", lambda text: decode_incidents(text)[0]),
        ("journal_entry", decoder(Entry)),
        ("termination_message", decoder(Outcome)),
    ],
)
def test_a_stored_format_is_read_and_written_again_with_every_value(name, decode):
    before, after = (
        surface.keyed(json.loads(text)) for text in (STORED[name], msgspec.json.encode(decode(STORED[name])))
    )
    assert surface.lost(before, after) == []


def test_a_record_in_a_pods_log_and_an_events_message_are_read():
    [record] = records_in(STORED["log_line"])
    assert [row.verdict for row in record.gpus] == ["pass", "fail"]
    rows = event_rows(Event(reason="TestFailed", message=STORED["event_message"]))
    assert [(row["gpu"], row["result"]) for row in rows] == [(0, "success"), (1, "failure")]


def test_users_copies_of_its_notebooks_still_run(wb, node):
    name = node(gpus=1)
    wb.test("mem", nodes=name, campaign="before").wait()
    for notebook, parameters in {
        "manual_campaign": {"nodes": name, "recipe": "mem", "campaign": "after"},
        "auto_campaign": {},
        "compare": {"before": "before", "after": "after"},
        "fleet_report": {},
        "workbench": {},
    }.items():
        arguments = [word for pair in parameters.items() for word in ("-r", *pair)]
        command = [program("papermill"), surface.RELEASE / f"notebooks/{notebook}.ipynb", "out.ipynb", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[-2000:]
