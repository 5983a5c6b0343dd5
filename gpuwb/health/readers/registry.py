"""The formats that `gpuwb health --from` reads whole. A kernel log is not among them, since it is streamed."""

from collections.abc import Callable
from typing import NamedTuple

from gpuwb.health.readers import dcgm_diag, saved_page, smi
from gpuwb.health.rules.observations import Observation


class FileReader(NamedTuple):
    # As the list of formats in an error names it.
    description: str
    # In lower case. A file that has the format holds one of these, which spares a long log the slower `matches`.
    keywords: tuple[str, ...]
    matches: Callable[[str], bool]
    # Takes the text, which may hold other formats too, and the file's name for errors.
    read: Callable[[str, str], list[Observation]]


FILE_READERS = (
    FileReader("`dcgmi diag -r 2 -j`", ("dcgm",), dcgm_diag.is_diag_report, dcgm_diag.read_diag_report),
    FileReader(
        "`nvidia-smi -q -x`",
        ("<nvidia_smi_log", "the device handle"),
        smi.is_smi_report,
        lambda text, _: smi.read_smi_report(text),
    ),
    FileReader(
        "an exporter's metrics page",
        ("dcgm", "gpu_health", "gpu_ecc"),
        saved_page.is_page,
        lambda text, _: saved_page.read_saved_page(text),
    ),
)
