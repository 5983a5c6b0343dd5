"""What makes a check a gate in front of a workload: its latch, its termination message and its exit status."""

import contextlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gpuwb.cluster.jobs.pre_start import MAX_REASON, FailedGpu, OnError, Outcome
from gpuwb.errors import UsageError
from gpuwb.files.places import pod_path
from gpuwb.model.names import digest
from gpuwb.model.results.packing import UnreadableRecordError, unpack
from gpuwb.model.results.records import Record
from gpuwb.model.results.verdicts import FailOn, Verdict, worst
from gpuwb.runner.engine.run import list_gpus
from gpuwb.runner.modes.log_folder import LATCH_START, OUR_ENDING, write_whole

_log = logging.getLogger(__name__)

# The kubelet keeps at most 4 KiB for a container, and 12 KiB shared among all those of a pod.
_MESSAGE_BYTES = 2048


class Latch:
    """A failed init container is started again on the same GPUs, where a fault that comes and goes would pass."""

    def __init__(self, folder: Path | None, fail_on: FailOn) -> None:
        # The folder may be the node's, and shared by its pods.
        pod = "/".join(os.environ.get(name, "") for name in ("POD_NAMESPACE", "POD_NAME", "POD_UID"))
        self._path = folder and folder / f"{LATCH_START}{digest(pod)}{OUR_ENDING}"
        self._set_by: str | None = None
        self._fail_on = fail_on

    def failure(self) -> Record | None:
        """The record of this pod's earlier failure."""
        if self._path is None or not self._path.exists():
            return None
        try:
            record = unpack(self._path.read_bytes())
        except (OSError, UnreadableRecordError) as error:
            raise UsageError(f"an earlier check of this pod failed, and {self._path} is unreadable: {error}") from error
        if not os.environ.get("POD_UID") and _are_gone(record):
            return None
        # Pruning goes by age.
        with contextlib.suppress(OSError):
            self._path.touch()
        return record

    def note(self, record: Record) -> None:
        if not self._fail_on.fails(row.verdict for row in record.gpus):
            if self._path and record.run == self._set_by:
                # The run has taken back its own checkpoint, as when every GPU gave the same wrong answer.
                with contextlib.suppress(OSError):
                    self._path.unlink()
                self._set_by = None
            return
        if self._set_by not in (None, record.run):
            return
        if self._path is None:
            _log.warning(
                "there is no log folder in which to record this failure, so a restart of the container may pass. "
                "Set LOG_MOUNT_DIR to a writable volume"
            )
            return
        try:
            write_whole(self._path, record)
            self._set_by = record.run
        except OSError as error:
            _log.warning(
                "cannot write %s, so a restart of the container may pass despite this failure: %s",
                self._path,
                error.strerror,
            )


def exit_status(verdict: Verdict, on_error: OnError) -> int:
    """A check that was told to stop lets nothing start."""
    if on_error is OnError.ALLOW and verdict in (Verdict.ERROR, Verdict.SKIPPED):
        _log.warning("the check reached no verdict, and --on-error allow lets the workload start on untested GPUs")
        return 0
    return verdict.exit_status


def leave_message(records: Sequence[Record]) -> None:
    verdict = worst(record.verdict for record in records)
    deciding = min(records, key=lambda record: record.verdict.rank)
    results = (result for record in records for result in record.gpus)
    gpus = dict.fromkeys(result.gpu for result in results if result.verdict.is_failure)
    failed = [FailedGpu(uuid=gpu.uuid, serial=gpu.serial, pci=gpu.pci) for gpu in gpus]
    outcome = Outcome(
        gpuwb="pre-start",
        verdict=verdict,
        recipe=deciding.case.recipe[:100],
        reason=min(deciding.gpus, key=lambda result: result.verdict.rank).reason[:MAX_REASON],
        failed=tuple(failed),
        simulated=deciding.simulated,
    )
    while len(message := msgspec.json.encode(outcome)) > _MESSAGE_BYTES:
        outcome = msgspec.structs.replace(outcome, failed=outcome.failed[:-1])
    # The kubelet makes the file. Outside a pod there is none, and none is made.
    with contextlib.suppress(OSError), pod_path("/dev/termination-log").open("r+b") as file:
        file.truncate()
        file.write(message)


def _are_gone(record: Record) -> bool:
    """Whether a later pod of the same name, as in a StatefulSet, has been given other GPUs."""
    failed = {result.gpu.uuid for result in record.gpus if result.verdict.is_failure}
    # With --fail-on warn, a warning is all that it may hold.
    failed = failed or {result.gpu.uuid for result in record.gpus if result.verdict is Verdict.WARN}
    try:
        return None not in failed and not failed & {gpu.uuid for gpu in list_gpus(record.device)}
    except UsageError:
        return False
