"""A client and a node image of different releases either work together, or say which to upgrade."""

import json

import msgspec
import pytest

from gpuwb.cluster.jobs.job import JobPayload, decode_payload
from gpuwb.model.results.events import Dialect
from gpuwb.model.results.packing import UnreadableRecordError, pack, unpack
from gpuwb.model.results.verdicts import Verdict
from tests.commands import refusal
from tests.run_specs import brief, spec_for


def payload_of(spec):
    return JobPayload(campaign="c", node="node", specs=(spec,), dialect=Dialect.GPUWB, marks=True)


@pytest.mark.parametrize(
    ("spec", "number"),
    [
        (spec_for("gst_single"), 1),
        (spec_for("quick"), 2),
        (spec_for([brief("memory")], limits=[{"measurement": "power_limit", "warn_below": 400}]), 2),
    ],
)
def test_the_first_release_is_given_the_key_that_it_needs_only_if_it_can_run_the_recipe(spec, number):
    text = payload_of(spec).encode()
    assert (json.loads(text)["format"], "orders" in json.loads(text)) == (number, number == 1)
    assert decode_payload(text) == payload_of(spec)


def test_an_image_that_is_older_than_its_client_says_so(monkeypatch):
    newer = json.loads(payload_of(spec_for("quick")).encode()) | {"format": 99}
    monkeypatch.setenv("GPUWB_ASSIGNMENT", json.dumps(newer))
    message = refusal("check")
    assert "it has format 99" in message
    assert "Build the node image from the client's version" in message


def test_a_record_with_an_unknown_trigger_needs_a_newer_gpuwb_and_is_not_called_damaged():
    record = msgspec.structs.replace(spec_for("mem").untested(Verdict.ERROR, "why"), trigger="retest")
    with pytest.raises(UnreadableRecordError, match="the trigger 'retest', which needs a newer gpuwb"):
        unpack(pack(record))
