"""The host's processor as a device: who it is, and how much memory a test may take."""

import contextlib
import os
import platform
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from gpuwb.model.results.records import Gpu

_MOST_BYTES = 256 << 20
_SHARE_OF_AVAILABLE = 0.25


def identify_processor() -> Gpu:
    name = re.search(r"^model name\s*: (.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    model = name[1].strip() if name else platform.processor() or platform.machine()
    # A pod's host name changes with every run, and its machine-id is the image's.
    machine = os.environ.get("NODE_NAME") or f"{platform.node()}/{_read(Path('/etc/machine-id')).strip()}"
    return Gpu(uuid=f"CPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{machine}/{model}')}", index=0, vendor="cpu", model=model)


def memory_allowance(root: Path = Path("/")) -> int:
    """A share of what is available to this process, whether the machine or a cgroup sets the bound."""
    import psutil

    available = min([psutil.virtual_memory().available, *_cgroup_headrooms(root)])
    return min(_MOST_BYTES, int(max(available, 0) * _SHARE_OF_AVAILABLE)) & -4096


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, names, cache = "sys/fs/cgroup", ("memory.max", "memory.current"), "inactive_file"
        elif "memory" in controllers.split(","):
            mount, names = "sys/fs/cgroup/memory", ("memory.limit_in_bytes", "memory.usage_in_bytes")
            cache = "total_inactive_file"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / mount / part for part in (group, *group.parents)):
            # Usage counts the page cache, which the kernel gives back when asked.
            cached = re.search(rf"^{cache} (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
            with contextlib.suppress(ValueError):
                limit, usage = (int(_read(folder / name)) for name in names)
                yield limit - usage + (int(cached[1]) if cached else 0)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
