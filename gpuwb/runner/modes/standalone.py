"""`gpuwb check` outside a campaign: on a bare machine, or in a pod that someone else wrote."""

import contextlib
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from gpuwb.cluster.jobs import pre_start
from gpuwb.config.amd import CONFIG_KEY, parse_trigger, read_config
from gpuwb.config.choices import Choice, case_resolver
from gpuwb.errors import UsageError
from gpuwb.files.fields import build
from gpuwb.files.places import pod_path
from gpuwb.health.sources.machine import machine_name
from gpuwb.history.database import HistoryError
from gpuwb.history.store import LOCAL, History
from gpuwb.history.voting import revised_by_vote
from gpuwb.model.gpus.selection import Inventory
from gpuwb.model.names import new_campaign_id, run_id
from gpuwb.model.recipes.run_spec import RunSpec
from gpuwb.model.results.cases import Backend, Case, Trigger
from gpuwb.model.results.progress import Progress
from gpuwb.model.results.records import Origin, Record
from gpuwb.model.results.verdicts import FailOn, Verdict
from gpuwb.runner.engine.run import preflight, run_test
from gpuwb.runner.modes.guest import Guest
from gpuwb.runner.modes.log_folder import find_log_folder, keep_record
from gpuwb.runner.modes.pre_start import Latch, leave_message

_log = logging.getLogger(__name__)


def trigger_of_environment() -> Trigger:
    trigger = parse_trigger(os.environ.get("TEST_TRIGGER") or Trigger.MANUAL)
    if trigger is Trigger.AUTO:
        raise UsageError(f"TEST_TRIGGER is {trigger.value.upper()}, and `gpuwb check` tests at once: use `gpuwb watch`")
    return trigger


def run_standalone(
    choice: Choice,
    config_path: str | None,
    device: Backend,
    expect_gpus: int | None,
    fail_on: FailOn,
    stop: threading.Event,
    on_progress: Callable[[Progress], None],
) -> list[Record]:
    folder, guest = find_log_folder(), Guest()
    latch = Latch(folder, fail_on) if choice.trigger is Trigger.PRE_START else None
    if latch and (failure := latch.failure()):
        _log.warning("this pod already failed its GPU check, which is not rerun. Delete the pod to reschedule it.")
        leave_message([failure])
        return [failure]

    def keep(record: Record) -> None:
        if latch:
            latch.note(record)
        if folder:
            keep_record(folder, record)
        if not _is_in_pod():
            _add_to_history(record)

    records = []
    with _announcing_mistakes(guest, choice, device):
        for spec in _specs(_with_config(choice, config_path), device, expect_gpus):
            with guest.labelling(spec):
                record = run_test(spec, stop=stop, on_progress=on_progress, on_checkpoint=keep)
                # A pod has no history, and so no earlier run to compare with.
                records += ([] if _is_in_pod() else revised_by_vote([record], History(LOCAL))) or [record]
                keep(records[-1])
                if latch:
                    leave_message(records)
                guest.announce(records[-1])
            for warning in records[-1].warnings:
                _log.warning("%s", warning)
    return records


def _is_in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def _with_config(choice: Choice, path: str | None) -> Choice:
    mounted = pod_path(pre_start.CONFIG_FOLDER) / CONFIG_KEY
    source = path or (mounted if mounted.exists() else None)
    return replace(choice, config=read_config(source)) if source else choice


def _specs(choice: Choice, device: Backend, expect_gpus: int | None) -> list[RunSpec]:
    if expect_gpus is not None and not 1 <= expect_gpus <= 1024:
        raise UsageError(f"--expect-gpus must be from 1 to 1024, not {expect_gpus}")
    node, name = machine_name(), new_campaign_id()
    # A pod sees only its own GPUs, numbered from 0, so their host indexes are unknown.
    granted = build(int, os.environ.get(pre_start.GRANTED_VARIABLE) or 0, pre_start.GRANTED_VARIABLE)
    inventory = Inventory(granted=granted if _is_in_pod() else None, expected=expect_gpus)
    with _carried_recipe() as carried:
        cases = replace(choice, recipe=choice.recipe or carried).cases(node)
        resolved = list(map(case_resolver(device), cases))
    specs = [
        RunSpec(
            run=run_id(name, node, number),
            node=node,
            trigger=choice.trigger,
            case=case,
            recipe=recipe.to_data(),
            device=device,
            inventory=inventory,
        )
        for number, (case, recipe) in enumerate(resolved, start=1)
    ]
    # In a pod, having no GPU is a result. At a terminal it is a mistake, to be told at once.
    for spec in [] if _is_in_pod() or choice.trigger is Trigger.PRE_START else specs:
        preflight(spec)
    for warning in choice.warnings(node):
        _log.warning("%s", warning)
    return specs


@contextlib.contextmanager
def _carried_recipe() -> Iterator[str | None]:
    """The path of a site's own recipe, where the manifest carries one."""
    if text := os.environ.get(pre_start.RECIPE_VARIABLE):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "site.yaml")
            path.write_text(text, encoding="utf-8")
            yield str(path)
    else:
        yield None


@contextlib.contextmanager
def _announcing_mistakes(guest: Guest, choice: Choice, device: Backend) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        node = machine_name()
        run = run_id(new_campaign_id(), node, 1)
        spec = RunSpec(run=run, node=node, trigger=choice.trigger, case=Case(recipe=""), recipe={}, device=device)
        guest.announce(spec.untested(Verdict.ERROR, str(error), origin=Origin.RUNNER), config_error=str(error))
        raise


def _add_to_history(record: Record) -> None:
    try:
        History(LOCAL).keep(record)
    except HistoryError as error:
        _log.warning("%s", error)
