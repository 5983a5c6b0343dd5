"""What a driver says of a GPU, apart from any test. Nothing here needs NumPy, so the runner can import it."""

from typing import Protocol

from msgspec import Struct

from gpuwb.model.results.records import Counters, Gpu, Link, Sample


class Sensors(Protocol):
    def sample(self, elapsed_s: float) -> Sample: ...

    def counters(self) -> Counters: ...

    def link(self) -> Link: ...


class DiscoveredGpu(Struct, frozen=True, kw_only=True):
    """A GPU as it was found, before any context of ours exists on it."""

    gpu: Gpu
    # Who else uses it, in words; empty when it is free.
    in_use: str = ""
    # Why no worker can be bound to it, when the driver does not say that it is lost.
    unreachable: str = ""
    counters: Counters = Counters()


class AbsentSensors:
    """For a device that has none, or whose driver cannot be asked."""

    def __init__(self, why: str) -> None:
        self._why = why

    def sample(self, elapsed_s: float) -> Sample:
        return Sample(elapsed_s)

    def counters(self) -> Counters:
        return Counters(unread={"all": self._why})

    def link(self) -> Link:
        return Link()


def use_of(used_bytes: int | None, idle_bytes: int) -> str:
    """Use is judged by memory, because a container's process list leaves out other containers."""
    if used_bytes is None or used_bytes <= idle_bytes:
        return ""
    return f"{used_bytes >> 20} MiB of its memory is in use"
