"""A pod's status, in the shapes that a kubelet reports."""

from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

MESSAGE_BYTES = 4096
# Shared equally among a pod's containers.
POD_MESSAGE_BYTES = 12 * 1024
LOG_FALLBACK_BYTES = 2048
LOG_FALLBACK_LINES = 80


def timestamp() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


class _Part(Struct, rename="camel", frozen=True, omit_defaults=True):
    pass


class Waiting(_Part, frozen=True):
    reason: str
    message: str = ""


class Running(_Part, frozen=True):
    started_at: str


class Terminated(_Part, frozen=True):
    exit_code: int
    reason: str
    started_at: str | None = None
    finished_at: str | None = None
    message: str = ""


State = Waiting | Running | Terminated
UNKNOWN_END = Terminated(137, "ContainerStatusUnknown", message="The container could not be located when the pod ended")


def container_status(name: str, image: str, state: State, last: State | None, restarts: int) -> dict[str, Any]:
    return {
        "name": name,
        "image": image,
        "imageID": "",
        "ready": isinstance(state, Running),
        "started": isinstance(state, Running),
        "restartCount": restarts,
        "state": {type(state).__name__.lower(): state},
        "lastState": {"terminated": last} if last else {},
    }


class Conditions:
    """Remembers when each condition last changed."""

    def __init__(self) -> None:
        self._since: dict[str, tuple[bool, str]] = {}

    def report(self, *, initialized: bool, ready: bool, phase: str) -> list[dict[str, Any]]:
        not_ready = {"Succeeded": "PodCompleted", "Failed": "PodFailed"}.get(phase, "ContainersNotReady")
        return [
            self._condition("Initialized", initialized, "ContainersNotInitialized"),
            self._condition("ContainersReady", ready, not_ready),
            self._condition("Ready", ready, not_ready),
            self._condition("PodScheduled", True, ""),
        ]

    def _condition(self, kind: str, holds: bool, why_not: str) -> dict[str, Any]:
        if kind not in self._since or self._since[kind][0] != holds:
            self._since[kind] = holds, timestamp()
        since = self._since[kind][1]
        return {"type": kind, "status": str(holds), "reason": None if holds else why_not, "lastTransitionTime": since}
