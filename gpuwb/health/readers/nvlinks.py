"""The state of NVLinks, from `nvidia-smi nvlink -s` and `dcgmi nvlink -s`."""

import re
from collections.abc import Sequence
from itertools import islice, takewhile

from gpuwb.errors import GpuwbError
from gpuwb.health.readers.layouts import lines_from
from gpuwb.health.rules.findings import silence
from gpuwb.health.rules.links import NvLinks, nvlink_findings
from gpuwb.health.rules.observations import Observation
from gpuwb.model.gpus.selection import MOST_DEVICES
from gpuwb.model.results.records import Gpu

_FLAGS = re.MULTILINE | re.IGNORECASE
# `nvidia-smi -L` prints just these lines.
SMI = re.compile(r"^[ \t]*+GPU ([0-9]{1,3}):[ \t]([^\n(]{1,80}+)\(UUID:[ \t](GPU-[0-9a-f-]{1,40}+)\)", _FLAGS)
DCGMI = re.compile(r"^[ \t]*+gpuId ([0-9]{1,3}):\s{0,200}+((?:[UDX_][ \t]*+){1,200}+)$", _FLAGS)
_LINK = re.compile(r"\s*Link ([0-9]{1,3}):\s*(?:(<inactive>)|[0-9.]+ GB/s)", re.IGNORECASE)
_MOST_LINES = 1000


def read_smi_nvlinks(text: str) -> list[Observation]:
    found = []
    for gpu in SMI.finditer(text):
        lines = list(takewhile(_is_of_links, islice(lines_from(text, gpu.end()), 1, _MOST_LINES)))
        links = list(filter(None, map(_LINK.match, lines)))
        down, model = tuple(int(link[1]) for link in links if link[2]), gpu[2].strip()
        is_all_down = any("all links are inactive" in line.lower() for line in lines)
        state = NvLinks(model, len(links) - len(down), down, is_all_down)
        found.append((Gpu(index=int(gpu[1]), vendor="nvidia", model=model, uuid=gpu[3]), state))
    return _observations("nvidia-smi nvlink", found)


def read_dcgmi_nvlinks(text: str) -> list[Observation]:
    found = []
    for index, row in DCGMI.findall(text):
        marks = "".join(row.upper().split())
        down = tuple(link for link, mark in enumerate(marks) if mark == "D")
        found.append((Gpu(index=int(index), vendor="nvidia"), NvLinks(None, marks.count("U"), down)))
    return _observations("dcgmi nvlink", found)


def _is_of_links(line: str) -> bool:
    return line.strip().lower().startswith(("link ", "nvml:")) or not line.strip()


def _observations(source: str, found: Sequence[tuple[Gpu, NvLinks]]) -> list[Observation]:
    """A bug report lists each GPU again, with other facts of its links. Of two runs, the worse counts."""
    worst_last = sorted(found, key=lambda pair: (pair[1].is_all_down, len(pair[1].down)))
    stated = {gpu: links for gpu, links in worst_last if links.up or links.down or links.is_all_down}
    quiet = silence(source, "it shows only the GPU's NVLinks", "Save `nvidia-smi -q` too.")
    if len(stated) > MOST_DEVICES:
        raise GpuwbError(f"it lists the NVLinks of more than the limit of {MOST_DEVICES:,} GPUs")
    faults = {gpu: nvlink_findings(source, links, list(stated.values())) for gpu, links in stated.items()}
    return [Observation(gpu, findings=faults.get(gpu) or [quiet]) for gpu in dict(found)]
