"""Health from saved files, each recognised by its content."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gpuwb.cluster.results import described
from gpuwb.cluster.results.saved import nodes_in
from gpuwb.errors import GpuwbError, UsageError
from gpuwb.files.reading import NotTextError, Source, Stream, read_blocks, unwrap
from gpuwb.health.node import saved_node_observations
from gpuwb.health.readers.kernel_log import KernelLog, boots_by_host, is_kernel_log
from gpuwb.health.readers.keywords import Keywords
from gpuwb.health.readers.layouts import LONGEST_LINE
from gpuwb.health.readers.registry import FILE_READERS, FileReader
from gpuwb.health.rules.findings import GpuHealth
from gpuwb.health.rules.links import for_model
from gpuwb.health.rules.observations import Observation, merge
from gpuwb.model.results.records import Gpu

_log = logging.getLogger(__name__)

# A report is anything but a kernel log. It is read whole, where a log is streamed.
MAX_REPORT_BYTES, MAX_NODES_BYTES = 64 << 20, 256 << 20
MAX_FILES = 10_000
_NODE_LIST = re.compile(
    r"""^[\s\-{\[]{0,200}+(?:[^\n]{0,200}?[{,]\s?)?["']?kind["']?\s*:\s*["']?Node(?:List)?\b""",
    re.IGNORECASE | re.MULTILINE,
)
# What people bring by mistake, and what to bring in its place.
_NEAR_MISSES = {
    r"NVIDIA-SMI has failed|initialize NVML": "nvidia-smi failing. Use the output of `dmesg`",
    r"Link \d+: ": "part of a list of NVLinks. Use the whole output of `nvidia-smi nvlink -s`",
    r"NVIDIA-SMI|NVSMI LOG|UUID: GPU-": "other output of nvidia-smi. Use that of `nvidia-smi -q -x`",
    r", (NVIDIA|Tesla|GPU-)": "nvidia-smi's CSV with no header. Leave out `noheader`",
    r"AMD-SMI|ROCm System|Associated Workload": "other output of AMD's tools. Use that of `amd-smi metric --ecc`",
    r"Health Monitor Report": "`dcgmi health` as JSON. Use the output of the same command without -j",
    r"\"resultType\"": "an answer of Prometheus. Give the server's address to --prometheus",
}


def _read_nodes(text: str, place: str) -> list[Observation]:
    return [seen for node in nodes_in(unwrap(text), place) for seen in saved_node_observations(node)]


_READERS = (*FILE_READERS, FileReader("saved nodes", ("roles:", "role:"), described.MARK, _read_nodes))
_KEYWORDS = Keywords(keyword for reader in _READERS for keyword in reader.keywords)
# In characters: how far from its keyword a mark may begin or end.
_NEAR = 150
_KINDS = ", ".join(dict.fromkeys(reader.description for reader in _READERS))
_KINDS += ", a kernel log (`dmesg`) or nvidia-bug-report.log"


class _OtherKindError(UsageError):
    """The file is none that health is read from."""


class _File(NamedTuple):
    name: str
    log: KernelLog
    reported: list[Observation]


def read_saved(paths: Sequence[Source]) -> list[GpuHealth]:
    """The files are merged by UUID or PCI address, and the worst evidence wins. `-` is standard input."""
    if not paths:
        raise UsageError(f"name at least one file: {_KINDS}")
    files = [file for path in dict.fromkeys(paths) for file in _read_path(path)]
    boots = boots_by_host(file.log for file in files)
    observations = []
    for file in files:
        found = [*file.reported, *file.log.observations(boots)]
        if not found:
            _log.warning(
                "%s is a kernel log with no XID or other fault in it, which says nothing of any GPU", file.name
            )
        for seen in found:
            seen.node = seen.node or file.log.host
        observations += found
    hosts = {said.node for said in observations}
    cards = merge(observations)
    if vanished := sorted(host for host in hosts - {card.node for card in cards} if host):
        _log.warning(
            "the evidence from %s was matched to GPUs that another file places on a different host", vanished[0]
        )
    for card in cards:
        card.findings = for_model(card.findings, card.gpu.model)
    # A row that says nothing of a node is only for where there is no other.
    listed = {host for card in cards if card.gpu != Gpu() for host in (card.node, None)}
    return [card.conclude() for card in cards if card.gpu != Gpu() or card.state.is_fault or card.node not in listed]


def _read_path(path: Source) -> list[_File]:
    if isinstance(path, Stream):
        return [_read_file(path)]
    if str(path) == "-":
        return [_read_file(Stream("standard input", open(0, "rb", closefd=False)))]
    if not os.path.isdir(os.path.expanduser(path)):  # noqa: PTH111, PTH112
        return [_read_file(path)]
    files = list(_read_folder(Path(path).expanduser()))
    if not files:
        raise UsageError(f"the folder {path} has none of the files that gpuwb reads health from: {_KINDS}")
    return files


def _read_folder(folder: Path) -> Iterator[_File]:
    """A file of another kind is passed over. One of a known kind that is damaged may hide a fault, and is not."""
    is_shown = (
        path for path in folder.rglob("*") if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    paths = sorted(islice(filter(Path.is_file, is_shown), MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        raise UsageError(f"the folder {folder} has more than the limit of {MAX_FILES:,} files")
    for path in paths:
        try:
            yield _read_file(path)
        except (NotTextError, _OtherKindError):
            _log.warning("%s is none of the files that gpuwb reads health from, and is left out", path)


def _read_file(path: Source) -> _File:
    """People paste the output of several commands into one file."""
    log, reports = KernelLog(), _Reports()
    head = ""
    try:
        for block in read_blocks(path):
            head = head or block
            reports.add(block)
            # A condition may quote a line of the kernel's, long after it has been cleared.
            if not reports.is_node_list:
                log.read(block)
        reported = reports.observations(str(path))
    except UsageError:
        raise
    except GpuwbError as error:
        raise UsageError(f"{path}: {error}") from error
    if reported or log.has_lines or (is_kernel_log(head) and not reports.is_node_list):
        return _File(str(path), log, reported)
    if reports.size:
        raise _OtherKindError(f"{path} names no GPU")
    advice = next((f". It looks like {text}" for mark, text in _NEAR_MISSES.items() if re.search(mark, head)), "")
    raise _OtherKindError(f"{path} is none of the files that gpuwb reads health from: {_KINDS}{advice}")


class _Reports:
    """Keeps a file's text from the first report on, so that a log costs no memory."""

    def __init__(self) -> None:
        self.size = 0
        # Nodes as JSON or YAML, which share a file with nothing else.
        self.is_node_list = False
        self._blocks: list[str] = []
        self._readers: set[FileReader] = set()

    def add(self, block: str) -> None:
        self.is_node_list |= not self._blocks and _NODE_LIST.search(block[: 1 << 16]) is not None
        # The first block is searched whole, since most files have no other.
        self._readers |= set() if self.is_node_list else self._found_in(block, whole=not self._blocks)
        if not (self._readers or self.is_node_list):
            # A report's opening may lie just before what marks it.
            self._blocks = [block]
            return
        self._blocks.append(block)
        self.size += len(block)
        if self.size > (most := MAX_NODES_BYTES if self.is_node_list else MAX_REPORT_BYTES):
            limit = f"the limit of {most >> 20} MiB"
            raise GpuwbError(
                f"its nodes, metrics or reports are larger than {limit}. Only a kernel log on its own may be larger"
            )

    def observations(self, place: str) -> list[Observation]:
        text = "".join(self._blocks) if self.size else ""
        if self.is_node_list:
            return _read_nodes(text, place)
        return [seen for reader in _READERS if reader in self._readers for seen in reader.read(text, place)]

    def _found_in(self, block: str, *, whole: bool) -> set[FileReader]:
        """The marks are too slow to seek all through a long log, so they are sought near their keywords."""
        wanted = [reader for reader in _READERS if reader not in self._readers]
        if whole:
            return {reader for reader in wanted if reader.mark.search(block)}
        lowered, nearby = block.lower(), defaultdict(list)
        searched: dict[str, int] = defaultdict(int)
        for keyword, place in _KEYWORDS.places_in(lowered):
            if place >= searched[keyword]:
                first = max(0, place - LONGEST_LINE)
                start = lowered.rfind("\n", first, max(first, place - _NEAR)) + 1 or first
                end = searched[keyword] = lowered.find("\n", place + _NEAR) + 1 or len(lowered)
                nearby[keyword].append(lowered[start:end])
        texts = {reader: "".join(text for keyword in reader.keywords for text in nearby[keyword]) for reader in wanted}
        return {reader for reader, text in texts.items() if reader.mark.search(text)}
