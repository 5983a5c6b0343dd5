"""Judges which of a GPU's NVLinks or XGMI links are up.

A baseboard wires every link. A PCIe card has them up only where a bridge is fitted, so it never fails on them.
"""

from collections.abc import Sequence

from gpuwb.model.limits import Bounds, figures_of, is_slice
from gpuwb.model.records import Counters
from gpuwb.model.sheet import Sheet, breach
from gpuwb.model.verdicts import Verdict

CHECK_LINKS = (
    "Drain the node, restart nvidia-fabricmanager if it has NVSwitches, and reset its GPUs. "
    "If the links stay down, have the GPU reseated or the baseboard replaced."
)
CHECK_BRIDGE = "Power the node down and reseat the card's bridges."
# A cube mesh has eight GPUs. A virtual machine with one half of it lacks each GPU's links to the other half.
_MESH_GPUS, _LINKS_TO_OTHER_HALF = 8, 2


def judge_nvlinks(sheet: Sheet, like: Sequence[Sheet]) -> None:
    state = worst_state(sheet)
    if state is None or state.nvlinks_up is None:
        return
    up, down = state.nvlinks_up, ", ".join(map(str, state.nvlinks_down))
    name = "XGMI link" if sheet.gpu.vendor == "amd" else "NVLink"
    which = f"{name} {down} is down" if len(state.nvlinks_down) == 1 else f"{name}s {down} are down"
    if bounds := _bounds(sheet, state):
        verdict, least = sheet.measure(bounds, "nvlinks_up", up)
        if least is not None:
            count = f"{up} of {least:g} {name}s are up" if up < least else f"{up} {name}s are up"
            sheet.find(verdict, f"{which}: {count}" if up and down else count, CHECK_LINKS)
    elif up:
        sheet.show("nvlinks_up", up)
        most = max((other.nvlinks_up or 0 for other in map(worst_state, like) if other), default=0)
        if up < most and not is_on_baseboard(sheet):
            sheet.find(Verdict.WARN, f"{which}: {up} are up, and a like GPU has {most}", CHECK_BRIDGE)


def lacks_links(sheet: Sheet) -> bool:
    state = worst_state(sheet)
    bounds = state and _bounds(sheet, state)
    return bool(state and bounds and breach(state.nvlinks_up or 0, bounds)[0] is not Verdict.PASS)


def is_on_baseboard(sheet: Sheet) -> bool:
    return "nvlinks" in figures_of(sheet.gpu.model)


def worst_state(sheet: Sheet) -> Counters | None:
    """Of the readings before and after the action. MIG turns NVLink off."""
    ends = [end for end in (sheet.evidence.after, sheet.evidence.before) if end and end.nvlinks_up is not None]
    return None if is_slice(sheet.gpu) else min(ends, key=lambda end: end.nvlinks_up or 0, default=None)


def _bounds(sheet: Sheet, state: Counters) -> Bounds | None:
    if site_limit := sheet.bounds("nvlinks_up"):
        return site_limit
    figures, node_gpus = figures_of(sheet.gpu.model), sheet.evidence.node_gpus
    least = figures.get("nvlinks")
    # A virtual machine that was given one GPU of a baseboard has none up. AMD marks such links disabled, not down.
    is_alone = node_gpus == 1 and not state.nvlinks_up
    if not least or is_alone or (sheet.gpu.vendor == "amd" and not state.nvlinks_down):
        return None
    if figures.get("cube_mesh") and node_gpus < _MESH_GPUS:
        half = Bounds(fail_below=least - _LINKS_TO_OTHER_HALF, source="the links within half of a cube mesh")
        return half if 2 * node_gpus >= _MESH_GPUS else None
    return Bounds(fail_below=least, source="the links that this model has on its baseboard")
