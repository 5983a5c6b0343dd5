"""The kernel's lines that show a fault, other than NVIDIA's own: amdgpu's, PCIe's error reports and mlx5's."""

import re
from typing import NamedTuple

from gpuwb.health.rules.counters import CORRECTED_STORM
from gpuwb.health.rules.faults import Fault

ADDRESS = r"(?P<pci>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-9])?)"
# Every line that counts has one of these, and few others do.
KEYWORDS = (
    *("hardware error", "GPU reset", "GPU Recovery", "ASIC reset", "GPU init", "from bus", " timeout, signaled"),
    *("reaches threshold", "exceed threshold", "unrecoverable", "CTF"),
    *("(Fatal)", "ERR_FATAL", "can't recover", "PCI error"),
    *("TX timeout", "Port module event[", "health compromised", "Health issue", "Fatal error", "(mlx5_core)"),
    "leak of a command",
)
VENDORS = {"nvidia": "nvidia", "amdgpu": "amd"}

_DEVICE = re.compile(rf"(?P<driver>[\w-]{{1,30}})[ \t]{ADDRESS}:?[ \t]")
_REPORTED_BY = re.compile(rf"received(?::| from) {ADDRESS}")
_FATAL = r"Uncorrect(ed|able) \(Fatal\)|DPC: .*ERR_FATAL"
# By driver. The first that matches counts.
_LINES = {
    "amdgpu": {
        r"uncorrectable hardware error ?\(|\b[1-9][0-9]* (new )?uncorrectable hardware error": Fault.AMD_UNCORRECTABLE,
        r"\b[1-9][0-9]* (new )?deferred hardware error": Fault.AMD_DEFERRED,
        rf"\b[1-9][0-9]{{{len(str(CORRECTED_STORM)) - 1},}} (new )?correctable hardware error": Fault.CORRECTED_STORM,
        r"(bad pages [0-9]+ reaches|RAS records:[0-9]+ exceed) threshold": Fault.BAD_PAGES,
        r"GPU reset\([0-9]+\) failed|GPU Recovery Failed|ASIC reset failed": Fault.AMD_RESET_FAILED,
        r"Fatal error during GPU init|GPU reset end with ret = -": Fault.AMD_RESET_FAILED,
        r"GPU over temperature range|Critical Temperature Fault": Fault.OVERHEATED,
        r"device lost from bus": Fault.LOST,
        rf"{_FATAL}|PCI error: detected callback, state\([23]\)": Fault.PCIE_FATAL,
        r"GPU reset begin|GPU reset\([0-9]+\) succeeded": Fault.AMD_WAS_RESET,
        r"ring \S+ timeout(?!.*soft recovered)|unrecoverable state": Fault.AMD_WAS_RESET,
    },
    "nvidia": {_FATAL: Fault.PCIE_FATAL, "can't recover": Fault.PCIE_UNRECOVERED},
    "pcieport": {_FATAL: Fault.PCIE_FATAL_ELSEWHERE},
    "mlx5_core": {
        _FATAL: Fault.PCIE_FATAL_ELSEWHERE,
        r"Port module event\[error\]": Fault.NIC_MODULE,
        r"TX timeout detected|health compromised|Fatal error [0-9]+ detected|leak of a command": Fault.NIC_STALLED,
        r"Health issue observed": Fault.NIC_STALLED,
    },
}
_WITH_NO_ADDRESS = {
    r"NETDEV WATCHDOG: \S+ \(mlx5_core\).*timed out": Fault.NIC_STALLED,
    r"\[drm:amdgpu_job_timedout.*ring \S+ timeout, signaled": Fault.AMD_WAS_RESET,
}


class FaultLine(NamedTuple):
    fault: Fault
    driver: str
    address: str | None
    # Where the kernel's own words begin.
    start: int


def fault_in(line: str) -> FaultLine | None:
    for pattern, unplaced in _WITH_NO_ADDRESS.items():
        if found := re.search(pattern, line):
            return FaultLine(unplaced, "", None, found.start())
    if (device := _DEVICE.search(line)) is None:
        return None
    patterns = _LINES.get(device["driver"], {})
    fault = next((fault for pattern, fault in patterns.items() if re.search(pattern, line[device.end() :])), None)
    return fault and FaultLine(fault, device["driver"], (_REPORTED_BY.search(line) or device)["pci"], device.start())
