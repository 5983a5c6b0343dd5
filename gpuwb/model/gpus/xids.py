"""What each of the NVIDIA driver's XID codes means: whose fault it is, how bad, and what to do next.

This is the one table for health and for tests, with a column for each. They differ only for 94: the GPU goes on working
after a contained error, but a test that met one has lost data.

Meanings and steps follow the immediate actions of NVIDIA's XID catalog, as leptonai/gpud mirrored it in October 2025.
Who is to blame, and so how bad it is, is gpuwb's own reading. So are the steps from 162 on, where it has none.
"""

from typing import NamedTuple

from gpuwb.model.results.records import Cause

# A reset or a reboot clears the counters and the driver's state, which the vendor asks for.
SAVE = "Save the evidence with `nvidia-bug-report.sh` first."
RESET = f"Move work off this GPU, reset it with `nvidia-smi --gpu-reset`, and test it before it gets work. {SAVE}"
REBOOT = f"Drain the node and reboot it, then test it. {SAVE} If this comes back, have the card reseated or replaced."
REPLACE = f"Keep work off this GPU, and ask the vendor to replace it. {SAVE}"
RESET_LATER = f"Reset the GPU when it is next free, which completes the repair. {SAVE}"
READ_LINE = "Read its line in the kernel log: `dmesg > node.log`, then `gpuwb health --from node.log`."
_RESTART = "Restart the application, whose own code is the usual cause. Test the GPU if other applications get it too."
_RESTART_HIT = "Restart the application that it hit. Others are not affected."
WATCH = "Nothing is needed now. Test the GPU if this comes back."
CHECK_LINK = f"Drain the node, reset its GPUs and run the `peer` recipe: either end of the link can be at fault. {SAVE}"
_SUPPORT = "Test the GPU, and tell the vendor."
_LOOK_UP = "Look the code up in NVIDIA's XID catalog, and test the GPU."

# NVIDIA's device plugin withdraws a GPU at any XID but these (k8s-device-plugin, health.go).
IGNORED_BY_PLUGIN = frozenset({13, 31, 43, 45, 68, 109})
# It announces each change of the recovery action, also the one back to none.
RECOVERY_XID = 154


class Rule(NamedTuple):
    meaning: str
    blame: str
    is_unhealthy: bool
    # What kind of failure it is for a test that meets it. With None, the test only warns.
    test_failure: Cause | None
    next_step: str


def _tenant(meaning: str) -> Rule:
    return Rule(meaning, "the application", False, None, _RESTART)


def _hardware(meaning: str, next_step: str = RESET, cause: Cause = Cause.OTHER) -> Rule:
    return Rule(meaning, "hardware", True, cause, next_step)


def _memory(meaning: str, next_step: str = RESET) -> Rule:
    return _hardware(meaning, next_step, Cause.UNCORRECTABLE_ERROR)


def _fatal(meaning: str, blame: str, next_step: str = RESET) -> Rule:
    return Rule(meaning, blame, True, Cause.OTHER, next_step)


def _notice(meaning: str, blame: str = "the driver", next_step: str = WATCH) -> Rule:
    return Rule(meaning, blame, False, None, next_step)


_RESTART_CODES = (11, 25, 39, 40, 41, 60, 70, 71, 72, 75, 76, 77, 80, *range(82, 87), 88, 89, *range(96, 106))
_BY_GROUP = {
    **dict.fromkeys((*_RESTART_CODES, *range(126, 136), 139), _tenant("an engine error that ends the application")),
    **dict.fromkeys((37, 66, 67, 106, 107, 141, 152, 153), _notice("an event that NVIDIA says to ignore")),
    **dict.fromkeys(range(144, 151), _notice("NVLink error", "hardware", READ_LINE)),
    **dict.fromkeys(range(162, 166), _notice("a change in the power-smoothing circuit", "wear")),
    **dict.fromkeys((166, 170), _notice("encrypted NVLink error", "confidential computing")),
    **dict.fromkeys((171, 172), _memory("uncorrectable memory error, in detail")),
}
RULES: dict[int, Rule] = _BY_GROUP | {
    8: _tenant("the GPU stopped processing"),
    13: _tenant("graphics engine exception"),
    31: _tenant("memory page fault"),
    32: _tenant("corrupt command stream"),
    38: _notice("driver firmware error"),
    43: _tenant("a channel was stopped after a fault"),
    44: _notice("fault in a context switch"),
    45: _notice("clean-up after another error or a kill", "an earlier event", "Look for an earlier XID in dmesg."),
    46: _hardware("the GPU stopped processing"),
    48: _memory("double-bit ECC error"),
    54: _hardware("auxiliary power is missing", "Power the node down and check the card's power cables."),
    62: _fatal("a micro-controller halted", "firmware"),
    63: _notice("a row or page of memory is marked for repair", "wear", RESET_LATER),
    64: _memory("a memory repair failed", REPLACE),
    68: _tenant("video decoder exception"),
    69: _tenant("graphics class error"),
    74: _hardware("NVLink error", CHECK_LINK),
    78: _notice(
        "a vGPU could not start", "the driver", "Bring the host's and the guest's drivers to versions that match."
    ),
    79: _hardware("the GPU has fallen off the bus", REBOOT, Cause.LOST),
    92: _notice("many single-bit ECC errors", "wear", "Run the `mem` recipe, and tell the vendor if it goes on."),
    93: _notice("the InfoROM has reached its wear limit", "wear"),
    94: Rule("contained memory error", "hardware", False, Cause.UNCORRECTABLE_ERROR, _RESTART_HIT),
    95: _memory("uncontained memory error"),
    109: _notice("a context switch timed out", "the application or the GPU", f"Reset the GPU when it is free. {SAVE}"),
    110: _hardware("security fault"),
    119: _fatal("the GPU's system processor (GSP) timed out", "firmware"),
    120: _fatal("error in the GPU's system processor (GSP)", "firmware"),
    121: _notice("corrected chip-to-chip link error", "hardware"),
    123: _notice("a write to the firmware's flash failed", "firmware", _SUPPORT),
    136: _hardware("link training failed"),
    137: _tenant("NVLink privilege error"),
    140: _memory("unrecovered ECC error"),
    142: _notice("video encoder exception", "an unknown cause", _SUPPORT),
    143: _hardware("the GPU failed to initialise"),
    151: _fatal("key rotation error", "confidential computing", "Restart the virtual machine."),
    RECOVERY_XID: _fatal("the driver asks for a recovery action", "an earlier event", READ_LINE),
    155: _fatal("NVLink software error", "the driver"),
    156: _notice("a resource was retired", "wear", RESET_LATER),
    157: _notice("a resource could not be retired", "wear"),
    158: _hardware("fatal timeout"),
    159: _notice("chip-to-chip protocol error", "an earlier event", "Look for an earlier XID or a UVM error in dmesg."),
    160: _notice("a memory channel was retired", "wear"),
    161: _notice("a memory channel could not be retired", "wear"),
    167: _hardware("fatal PCIe timeout"),
    168: _notice("errors in protected memory have reduced its capacity", "hardware", _SUPPORT),
    169: _fatal("the security processor halted", "firmware"),
}
_UNLISTED = Rule("a code that gpuwb does not know", "an unknown cause", False, None, _LOOK_UP)

# nvmlDeviceGpuRecoveryAction_t, in which 0 is none.
_RECOVERY_ACTIONS = {
    1: ("a GPU reset", RESET),
    2: ("a reboot", REBOOT),
    3: ("its peer-to-peer traffic to be drained", RESET),
    4: ("a drain and a GPU reset", RESET),
    5: ("recovery of its IMEX domain", "Restart nvidia-imex on the nodes of its domain, and test again."),
    6: ("a reset of its PCIe bus", RESET),
    7: ("a reboot", REBOOT),
}


def rule_for(xid: int) -> Rule:
    return RULES.get(xid, _UNLISTED)


def recovery_request(action: int) -> tuple[str, str]:
    """What the driver asks for, as a sentence, and the next step."""
    what, next_step = _RECOVERY_ACTIONS.get(action, (f"recovery action {action}", RESET))
    return f"the driver asks for {what}", next_step
