"""The kernel's lines that show a fault, other than NVIDIA's own: amdgpu's, PCIe's error reports and mlx5's."""

import re
from typing import NamedTuple

from gpuwb.health.rules.counters import CORRECTED_STORM
from gpuwb.health.rules.faults import Fault

ADDRESS = r"(?P<pci>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-9])?)"
# Every line that counts has one of these, and few others do.
KEYWORDS = (
    *(
        "hardware error",
        "GPU reset",
        "GPU Recovery",
        "ASIC reset",
        "GPU init",
        "from bus",
        " timeout, signaled",
        "reaches threshold",
        "exceed threshold",
    ),
    *(
        "unrecoverable",
        "(Fatal)",
        "can't recover",
        "PCI error",
        "TX timeout",
        "Port module event[",
        "health compromised",
    ),
    *("Fatal error", "(mlx5_core)", "leak of a command"),
)
VENDORS = {"nvidia": "nvidia", "amdgpu": "amd"}

_DEVICE = re.compile(rf"(?P<driver>[\w-]{{1,30}})[ \t]{ADDRESS}:?[ \t]")
_REPORTED_BY = re.compile(rf"received(?::| from) {ADDRESS}")
_FATAL = r"Uncorrect(ed|able) \(Fatal\)"
# By driver. The first that matches counts.
_LINES = {
    "amdgpu": {
        r"uncorrectable hardware error ?\(|\b[1-9][0-9]* (new )?uncorrectable hardware error": Fault.AMD_UNCORRECTABLE,
        r"\b[1-9][0-9]* (new )?deferred hardware error": Fault.AMD_DEFERRED,
        rf"\b[1-9][0-9]{{{len(str(CORRECTED_STORM)) - 1},}} (new )?correctable hardware error": Fault.CORRECTED_STORM,
        r"(bad pages [0-9]+ reaches|RAS records:[0-9]+ exceed) threshold": Fault.AMD_BAD_PAGES,
        r"GPU reset\([0-9]+\) failed|GPU Recovery Failed|ASIC reset failed": Fault.AMD_RESET_FAILED,
        r"Fatal error during GPU init": Fault.AMD_RESET_FAILED,
        r"device lost from bus": Fault.LOST,
        rf"{_FATAL}|PCI error: detected callback, state\([23]\)": Fault.PCIE_FATAL,
        r"GPU reset begin|GPU reset\([0-9]+\) succeeded": Fault.AMD_WAS_RESET,
        r"ring \S+ timeout(?!.*soft recovered)|unrecoverable state": Fault.AMD_WAS_RESET,
    },
    "nvidia": {_FATAL: Fault.PCIE_FATAL, "can't recover": Fault.PCIE_UNRECOVERED},
    "pcieport": {_FATAL: Fault.PCIE_FATAL_ELSEWHERE},
    "mlx5_core": {
        r"Port module event\[error\]": Fault.NIC_MODULE,
        r"TX timeout detected|health compromised|Fatal error [0-9]+ detected|leak of a command": Fault.NIC_STALLED,
    },
}
_WATCHDOG = re.compile(r"NETDEV WATCHDOG: \S+ \(mlx5_core\).*timed out")


class FaultLine(NamedTuple):
    fault: Fault
    driver: str
    address: str | None
    # Where the kernel's own words begin.
    start: int


def fault_in(line: str) -> FaultLine | None:
    if watchdog := _WATCHDOG.search(line):
        return FaultLine(Fault.NIC_STALLED, "mlx5_core", None, watchdog.start())
    if (device := _DEVICE.search(line)) is None:
        return None
    patterns = _LINES.get(device["driver"], {})
    fault = next((fault for pattern, fault in patterns.items() if re.search(pattern, line[device.end() :])), None)
    return fault and FaultLine(fault, device["driver"], (_REPORTED_BY.search(line) or device)["pci"], device.start())
