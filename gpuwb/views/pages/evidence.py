"""The first page of the archive for a GPU's vendor."""

import shlex
from collections.abc import Mapping

from gpuwb.analysis.life import Life
from gpuwb.model.recipes.actions import Kind, has_kind
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.records import Record
from gpuwb.model.results.rows import MEASUREMENT_COLUMNS, diagnosis_of, measurement_rows
from gpuwb.model.results.verdicts import Verdict
from gpuwb.views.html.blocks import Block, Html
from gpuwb.views.html.page import page_text
from gpuwb.views.html.rendering import count, minute, render
from gpuwb.views.html.tables import Table
from gpuwb.views.html.text import caption, heading, summary
from gpuwb.views.pages import life as parts


def evidence_page(life: Life, record: Record | None, sibling: Record | None, files: Mapping[str, str]) -> str:
    """`record` is the card's most telling run, and holds no other card."""
    gpu, failures = life.latest.gpu, sum(reading.verdict.is_failure for reading in life.readings)
    verdict = Verdict.FAIL if failures else record.verdict if record else Verdict.SKIPPED
    word = count(failures, "failed run") if failures else "no failed run"
    reason = diagnosis_of(record.gpus[0].reason) if record else ""
    sentence = f"{reason}, on {minute(record.finished)} UTC." if record and reason else "No test found a fault in it."
    story, in_cluster = life.story(), record and has_kind(record.recipe, Kind.CONTAINER)
    command = record and ("gpuwb run recipe.yaml --node NODE" if in_cluster else _check_command(record))
    blocks: list[Block] = [
        summary(
            "Evidence on one GPU", word, verdict, sentence, device=life.latest.device, facts=[parts.life_sentence(life)]
        ),
        parts.identity(gpu),
        heading("Failed runs"),
        parts.failure_table(life),
        heading("Beside a healthy GPU of the same model"),
        *_beside(record, sibling),
        heading("Error counters"),
        parts.counter_table(life.counters()),
        heading("Timeline"),
        parts.story_table(story, first=20),
        Html(render("evidence.html", command=command, in_cluster=in_cluster, vendor=gpu.vendor, files=files)),
    ]
    return page_text("Evidence", [block.as_html() for block in blocks])


def _beside(record: Record | None, sibling: Record | None) -> list[Block]:
    if record is None:
        return [caption("This GPU has not been tested.")]
    theirs = {
        (row["action"], row["measurement"]): row["value"] for row in (measurement_rows(sibling) if sibling else ())
    }
    rows = [row | {"sibling": theirs.get((row["action"], row["measurement"]))} for row in measurement_rows(record)]
    rows.sort(key=lambda row: Verdict(row["verdict"] or Verdict.NOT_APPLICABLE).rank)
    shown = {"verdict": "Verdict", "action": "Action", "measurement": "Measurement", "value": "This GPU"}
    shown |= {"sibling": "The other GPU", "unit": "Unit", "at_least": "At least", "at_most": "At most"}
    if sibling:
        when = "at the same time" if sibling.finished == record.finished else f"on {sibling.finished:%Y-%m-%d}"
        note = (
            f"The GPU for comparison is {sibling.gpus[0].gpu.uuid}, of the same model. It passed the same load {when}."
        )
    else:
        note = "The history has no healthy GPU of this model under the same load."
    empty = "The run ended before it measured anything."
    return [caption(note), Table("measurements", rows, (*MEASUREMENT_COLUMNS, "sibling"), shown, when_empty=empty)]


def _check_command(record: Record) -> str:
    # Copies between GPUs need the others too.
    is_alone = not has_kind(record.recipe, Kind.PEER, Kind.COLLECTIVE)
    options = ["--gpus", str(record.gpus[0].gpu.uuid)] if is_alone else []
    options += ["--iterations", str(record.case.iterations)] if record.case.iterations > 1 else []
    options += ["--device", record.device] if record.device is not Backend.CUDA else []
    return shlex.join(["gpuwb", "check", "recipe.yaml", *options])
