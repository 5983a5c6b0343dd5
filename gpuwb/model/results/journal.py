"""What happens to GPUs and nodes besides tests: health incidents, quarantine and release."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct


class Happening(StrEnum):
    UNHEALTHY = "unhealthy"
    RECOVERED = "recovered"
    QUARANTINED = "quarantined"
    RELEASED = "released"


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # The same whoever writes it down, so that nothing is counted twice.
    id: str
    time: datetime
    happening: Happening
    node: str
    # None where it concerns the whole node, or an unknown GPU of it.
    uuid: str | None = None
    gpu: int | None = None
    # How many GPUs a quarantine took out of service.
    gpus: int | None = None
    # The evidence, or the reason given.
    why: str = ""
    who: str | None = None
    run: str | None = None
