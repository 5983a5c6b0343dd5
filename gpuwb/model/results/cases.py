"""A test case: which recipe runs, how often, for how long and on which GPUs."""

from enum import StrEnum

from msgspec import Struct

DEFAULT_RECIPE = "gst_single"


class Trigger(StrEnum):
    """Why a test runs. The values are those of AMD's Event labels."""

    AUTO = "auto_unhealthy_gpu_watch"
    MANUAL = "manual"
    PRE_START = "pre_start_job_check"


class Backend(StrEnum):
    """What `--device` chooses."""

    CUDA = "cuda"
    CPU = "cpu"
    SIM = "sim"


class Case(Struct, frozen=True, kw_only=True):
    recipe: str = DEFAULT_RECIPE
    iterations: int = 1
    stop_on_failure: bool = True
    # For each iteration. None lets it follow from the recipe.
    timeout_s: int | None = None
    # Host indexes or UUIDs. Empty means every GPU.
    device_ids: tuple[str, ...] = ()
    framework: str = "RVS"
