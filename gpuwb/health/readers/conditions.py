"""The Node conditions that clouds and node agents set: GKE's, EKS's, AKS's, AMD's detector and NVSentinel."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from gpuwb.cluster.client.objects import Condition
from gpuwb.cluster.nodes.inventory import GpuNode
from gpuwb.health.rules.dcgm import DcgmError, known_error
from gpuwb.health.rules.faults import Fault
from gpuwb.health.rules.findings import HealthFinding
from gpuwb.health.rules.links import link_reported_down
from gpuwb.health.rules.observations import Observation, pci_address
from gpuwb.health.rules.xids import sxid_finding, xid_finding
from gpuwb.model.results.records import Gpu

_EKS = "AcceleratedHardwareReady"
# True when bad. A site names AMD's itself, and may have one that is True when all is well.
_RAISED = re.compile(
    r"XidCriticalError|(GPU)?XIDErrors|GPUMissing|NVLinkStatusInactive|IBLinkFlapping|GPUClockThrottling"
    r"|UnhealthyNvidia\w+|AMDGPU(?!Healthy|Ready|Up$|IsUp)\w+|Gpu\w+Watch|GpuDcgm\w+|SysLogs\w+"
)
# Sought in the type, and in EKS's reason.
_FAULTS = {
    r"GPUMissing|DeviceCountMismatch": Fault.MISSING,
    r"FallenOff": Fault.LOST,
    r"DoubleBitError": Fault.UNCORRECTABLE,
    r"IBLinkFlapping": Fault.PORT_DOWN,
    r"SysLogsNIC": Fault.NIC_STALLED,
    r"GPUClockThrottling": Fault.SLOWDOWN,
    r"UnhealthyNvidia|GpuDcgm|DCGMError|FabricManagerNotRunning": Fault.SERVICE_DOWN,
}
# GKE's reason is a JSON object keyed by code, and EKS's reads NvidiaXID79Error.
_XID_IN_REASON = re.compile(r'(?:"|XID)([0-9]{1,3})(?![0-9])')
_XID_IN_MESSAGE = re.compile(r"\bXID(?:\s?\([^()]{0,40}\))?[^0-9(]{0,20}((?:[0-9]{1,3}\b[, ]*)+)", re.IGNORECASE)
_DCGM_CODE = re.compile(r"DCGM\w*Code([0-9]{1,4})")
# NVSentinel writes "ErrorCode:119 PCI:0000:9d:00 GPU_UUID:GPU-... the text Recommended Action=...;" for each fault.
_FAULT_END = re.compile(r"Recommended Action=\w*;?")
_TAG = re.compile(r"\b(ErrorCode|GPU|PCI|GPU_UUID):(\S+)")
_MOST_MESSAGE = 16_000


def raised_conditions(node: GpuNode) -> Iterator[Observation]:
    for raised in node.source.status.conditions:
        if not _is_bad(raised):
            continue
        for part in list(filter(str.strip, _FAULT_END.split(raised.message[:_MOST_MESSAGE]))) or [""]:
            findings = _findings(raised, part.strip(), node.model)
            yield Observation(
                _gpu(raised, part), findings=[replace(one, time=raised.last_transition_time) for one in findings]
            )


def _is_bad(condition: Condition) -> bool:
    if condition.type == _EKS:
        return condition.status == "False"
    return condition.status == "True" and _RAISED.fullmatch(condition.type) is not None


def _gpu(raised: Condition, message: str) -> Gpu:
    """Only NVSentinel says which it means. The address of an NVSwitch or a NIC is no GPU's."""
    tags = dict(reversed(_TAG.findall(message)))
    if "ErrorCode" not in tags or re.search("SXID|NIC", raised.type):
        return Gpu()
    index, uuid = tags.get("GPU", ""), tags.get("GPU_UUID", "")
    return Gpu(
        index=int(index) if re.fullmatch("[0-9]{1,3}", index) else None,
        uuid=uuid if uuid.startswith("GPU-") else None,
        pci=pci_address(tags.get("PCI", "")),
    )


def _findings(raised: Condition, message: str, model: str | None) -> list[HealthFinding]:
    source, said = f"condition {raised.type}", f"{raised.reason.removeprefix(raised.type)}: {message}".strip(": ")
    code = re.search(r"ErrorCode:([0-9]{1,6})", message)
    if "SXID" in raised.type and code:
        # NVSentinel sets a condition only for a fatal one.
        return [sxid_finding(source, int(code[1]), f"{message} Fatal", "", None)]
    xids = _XID_IN_REASON.findall(raised.reason)
    if not xids and "XID" in raised.type.upper():
        xids = [code[1]] if code else re.findall("[0-9]+", " ".join(_XID_IN_MESSAGE.findall(message)))
    if xids:
        return [xid_finding(source, int(xid), message) for xid in dict.fromkeys(xids)]
    if raised.type == "NVLinkStatusInactive":
        return link_reported_down(source, model, message)
    if fault := next((fault for mark, fault in _FAULTS.items() if re.search(mark, raised.type + raised.reason)), None):
        return [fault.finding(source, said)]
    number = _DCGM_CODE.fullmatch(raised.reason)
    known = known_error(source, DcgmError(message, int(number[1]) if number else None), model)
    return [Fault.REPORTED.finding(source, said)] if known is None else known
