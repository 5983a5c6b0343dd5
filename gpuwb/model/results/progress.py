"""What a running test says of itself."""

from msgspec import Struct

from gpuwb.model.results.records import Gpu, Sample
from gpuwb.model.results.verdicts import Verdict


class Progress(Struct, frozen=True, kw_only=True, omit_defaults=True):
    gpu: Gpu
    # From 1.
    iteration: int
    action: str
    # None while the action runs. It is provisional: the record's verdict also weighs the node's other GPUs.
    verdict: Verdict | None = None
    telemetry: Sample | None = None
