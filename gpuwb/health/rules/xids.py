"""Health findings from XID and SXID codes, and from the driver's own words about them."""

import re
from datetime import datetime

from gpuwb.health.rules.counters import recovery_finding
from gpuwb.health.rules.findings import HealthFinding, State
from gpuwb.model.gpus.xids import CHECK_LINK, RECOVERY_XID, RESET, SAVE, WATCH, rule_for

_SEVERITY = re.compile(r"\b(Non-?fatal|Fatal)\b")
# The words after the number differ between drivers; the numbers are those of NVML's recovery actions.
_RECOVERY = re.compile(r"changed from .{0,80}? to 0x([0-9a-f]{1,8})\b")


def xid_finding(source: str, code: int, line: str = "", note: str = "", time: datetime | None = None) -> HealthFinding:
    """`line` is the driver's own text, where there is one, and outranks the table."""
    meaning, blame, is_unhealthy, _, next_step = rule_for(code)
    state = State.UNHEALTHY if is_unhealthy else State.WARNING
    if code == RECOVERY_XID and (recovery := _RECOVERY.search(line)):
        action = int(recovery[1], 16)
        asked = recovery_finding(source, action)
        state, next_step = asked.state, asked.next_step
        if action == 0:
            meaning, state, next_step = "the driver no longer asks for a recovery action", State.WARNING, WATCH
    elif (said := severity_of(line)) is State.WARNING:
        state, next_step = said, WATCH
    elif said and state is not said:
        state, next_step = said, CHECK_LINK if "NVLink" in meaning else RESET
    text = f"XID {code}, {meaning} (points to {blame}){note}"
    return HealthFinding(
        source=source, state=state, text=text, next_step=next_step, xid=code, time=time, key=f"xid-{code}"
    )


def sxid_finding(source: str, code: int, line: str, note: str, time: datetime | None) -> HealthFinding:
    """An NVSwitch's codes are a space of their own, and each line says how bad it is."""
    state = severity_of(line) or State.WARNING
    next_step = f"Drain the node, reset all its GPUs and NVSwitches, and run the `peer` recipe. {SAVE}"
    return HealthFinding(
        source=source,
        state=state,
        text=f"SXID {code}, an NVSwitch error{note}",
        next_step=next_step if state is State.UNHEALTHY else "Nothing is needed now. Run `peer` if this comes back.",
        time=time,
        key=f"sxid-{code}",
    )


def severity_of(line: str) -> State | None:
    """Fatal wins, since a tenant can put the other word in its process's name."""
    words = _SEVERITY.findall(line)
    return State.UNHEALTHY if "Fatal" in words else State.WARNING if words else None
