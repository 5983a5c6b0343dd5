"""Health from saved files, each recognised by its content."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from gpuwb.errors import GpuwbError, UsageError
from gpuwb.files.reading import read_blocks
from gpuwb.health.readers.kernel_log import KernelLog, is_kernel_log
from gpuwb.health.readers.registry import FILE_READERS
from gpuwb.health.rules.findings import GpuHealth
from gpuwb.health.rules.observations import Observation, merge

_log = logging.getLogger(__name__)

# A report is anything but a kernel log. It is read whole, where a log is streamed.
MAX_REPORT_BYTES = 64 << 20
_KINDS = f"{', '.join(reader.description for reader in FILE_READERS)} or a kernel log (`dmesg`)"
# What people bring by mistake, and what to bring in its place.
_NEAR_MISSES = {
    r"Link \d+: |NVLink": "the state of NVLinks. Use the output of `nvidia-smi -q -x`, and `dmesg` for link errors",
    r"NVIDIA-SMI has failed|Failed to initialize NVML": "nvidia-smi failing. Use the output of `dmesg`",
    r"NVIDIA-SMI|NVSMI LOG|UUID: GPU-": "other output of nvidia-smi. Use that of `nvidia-smi -q -x`",
    r"\| Diagnostic +\| Result": "DCGM's table. Use the output of the same `dcgmi diag` with -j",
    r"AMD-SMI|ROCm System|\"asic\"|Associated Workload": "output of AMD's tools. Use their exporter's /metrics page",
    r"\"resultType\"": "an answer of Prometheus. Give the server's address to --prometheus",
}


def read_saved(paths: Sequence[str | Path]) -> list[GpuHealth]:
    """The files are merged by UUID or PCI address, and the worst evidence wins."""
    if not paths:
        raise UsageError(f"name at least one file: {_KINDS}")
    observations = []
    for path in paths:
        try:
            observations += _read_file(path)
        except UsageError:
            raise
        except GpuwbError as error:
            raise UsageError(f"{path}: {error}") from error
    hosts = {said.node for said in observations}
    cards = merge(observations)
    if vanished := sorted(host for host in hosts - {card.node for card in cards} if host):
        _log.warning(
            "the evidence from %s was matched to GPUs that another file places on a different host", vanished[0]
        )
    return [card.conclude() for card in cards]


def _read_file(path: str | Path) -> list[Observation]:
    """People paste the output of several commands into one file."""
    log, reports = KernelLog(), _Reports()
    head = ""
    for block in read_blocks(path):
        head = head or block
        log.read(block)
        reports.add(block)
    observations = [*reports.observations(str(path)), *log.observations()]
    if observations:
        return observations
    if log.has_driver_lines or is_kernel_log(head):
        _log.warning("%s is a kernel log with no XID in it, which says nothing of any GPU", path)
        return []
    if reports.size:
        raise UsageError(f"{path} names no GPU")
    advice = next((f". It looks like {text}" for mark, text in _NEAR_MISSES.items() if re.search(mark, head)), "")
    raise UsageError(f"{path} is none of the files that gpuwb reads health from: {_KINDS}{advice}")


class _Reports:
    """Keeps a file's text from the first report on, so that a log costs no memory."""

    def __init__(self) -> None:
        self.size = 0
        self._blocks: list[str] = []

    def add(self, block: str) -> None:
        if not self.size and not self._begins_in(block):
            # A report's opening may lie just before what marks it.
            self._blocks = [block]
            return
        self._blocks.append(block)
        self.size += len(block)
        if self.size > MAX_REPORT_BYTES:
            limit = f"the limit of {MAX_REPORT_BYTES >> 20} MiB"
            raise GpuwbError(
                f"its metrics or reports are larger than {limit}. Only a kernel log on its own may be larger"
            )

    def observations(self, place: str) -> list[Observation]:
        text = "".join(self._blocks) if self.size else ""
        return [seen for reader in FILE_READERS if reader.matches(text) for seen in reader.read(text, place)]

    def _begins_in(self, block: str) -> bool:
        # The lenient searches are too slow for every block of a long log.
        lowered = block.lower()
        keywords = (keyword for reader in FILE_READERS for keyword in reader.keywords)
        is_worth_a_look = not self._blocks or any(keyword in lowered for keyword in keywords)
        return is_worth_a_look and any(reader.matches(block) for reader in FILE_READERS)
