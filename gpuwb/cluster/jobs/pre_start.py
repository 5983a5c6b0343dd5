"""What a pre-start check is told, and the termination message that it leaves, which needs no right to write."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from gpuwb.cluster.client.objects import Pod
from gpuwb.model.results.verdicts import Verdict

# On the pods of a manifest that has the check. With restartPolicy Never a failed check ends its pod at once,
# so whoever looks for failures lists these as well as the unfinished pods.
LABEL = "gpuwb/pre-start"
# How many GPUs the check requested, and the text of a site's own recipe.
GRANTED_VARIABLE = "GPUWB_GRANTED_GPUS"
RECIPE_VARIABLE = "GPUWB_RECIPE_TEXT"
# Where AMD's runner has these.
CONFIG_FOLDER = "/etc/test-runner"
LOG_FOLDER_VARIABLE = "LOG_MOUNT_DIR"
MAX_REASON = 200

_Name = Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,100}\Z")]


class OnError(StrEnum):
    """What becomes of the workload when the check reaches no verdict."""

    HOLD = "hold"
    ALLOW = "allow"


class FailedGpu(Struct, frozen=True, kw_only=True, omit_defaults=True):
    uuid: _Name | None = None
    serial: _Name | None = None
    pci: _Name | None = None


class Outcome(Struct, frozen=True, kw_only=True, omit_defaults=True):
    gpuwb: Literal["pre-start"]
    verdict: Verdict
    recipe: Annotated[str, Meta(max_length=100)] = ""
    reason: Annotated[str, Meta(max_length=MAX_REASON)] = ""
    failed: Annotated[tuple[FailedGpu, ...], Meta(max_length=64)] = ()
    simulated: bool = False


def failed_check(pod: Pod) -> tuple[Outcome, datetime | None] | None:
    """What the pod's check says, and when, if it failed. The pod's owner can make it say anything."""
    for status in pod.status.init_container_statuses:
        ended = status.state.terminated or status.last_state.terminated
        if ended is None or ended.exit_code == 0:
            continue
        try:
            outcome = msgspec.json.decode(ended.message, type=Outcome)
        except (msgspec.DecodeError, RecursionError):
            continue
        if outcome.verdict.is_failure:
            return outcome, ended.finished_at
    return None
