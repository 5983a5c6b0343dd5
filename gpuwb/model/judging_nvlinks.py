"""Judges which of a GPU's NVLinks or XGMI links are up.

A baseboard wires every link. A PCIe card has them up only where a bridge is fitted, so it never fails on them.
"""

from collections.abc import Sequence

from gpuwb.model.limits import Bounds, figures_of, is_slice
from gpuwb.model.records import Counters
from gpuwb.model.sheet import Sheet, name_of
from gpuwb.model.verdicts import Verdict

_RESET_GPUS = {
    "amd": "Drain the node and reset its GPUs with `amd-smi reset --gpureset`.",
    "nvidia": "Drain the node, restart nvidia-fabricmanager if it has NVSwitches, and reset its GPUs.",
}
CHECK_BRIDGE = "Power the node down and reseat the card's bridges."
# A cube mesh has eight GPUs. A virtual machine with one half of it lacks each GPU's links to the other half.
_MESH_GPUS, _LINKS_TO_OTHER_HALF = 8, 2
_MOST_GPUS_WITHOUT_A_SWITCH = 4


def judge_nvlinks(sheet: Sheet, like: Sequence[Sheet]) -> None:
    state = worst_state(sheet)
    if state is None or state.nvlinks_up is None:
        return
    up, down = state.nvlinks_up, ", ".join(map(str, state.nvlinks_down))
    name = "XGMI link" if sheet.gpu.vendor == "amd" else "NVLink"
    which = f"{name} {down} is down" if len(state.nvlinks_down) == 1 else f"{name}s {down} are down"
    if culprit := _other_end(sheet, like):
        sheet.show("nvlinks_up", up, note=f"its other links lead to {name_of(culprit.gpu.index, culprit.gpu.uuid)}")
    elif bounds := _bounds(sheet, state):
        verdict, least = sheet.measure(bounds, "nvlinks_up", up)
        if least is not None:
            count = f"{up} of {least:g} {name}s are up" if up < least else f"{up} {name}s are up"
            ends = " The fault may be at either end of a link." * _may_lack_a_switch(sheet)
            sheet.find(verdict, f"{which}: {count}" if up and down else count, step_for_links(sheet) + ends)
    elif up:
        sheet.show("nvlinks_up", up)
        most = max((other.nvlinks_up or 0 for other in map(worst_state, like) if other), default=0)
        if up < most and not is_on_baseboard(sheet):
            sheet.find(Verdict.WARN, f"{which}: {up} are up, and a like GPU has {most}", CHECK_BRIDGE)


def lacks_links(sheet: Sheet, everyone: Sequence[Sheet]) -> bool:
    """Through its own fault, as far as can be told."""
    return bool(_missing(sheet)) and not _other_end(sheet, [other for other in everyone if other is not sheet])


def step_for_links(sheet: Sheet) -> str:
    reset = _RESET_GPUS["amd" if sheet.gpu.vendor == "amd" else "nvidia"]
    return f"{reset} If the links stay down, have the GPU reseated or the baseboard replaced."


def _missing(sheet: Sheet) -> float:
    state = worst_state(sheet)
    bounds = state and _bounds(sheet, state)
    return max(0, (bounds.warn_below or bounds.fail_below or 0) - (state.nvlinks_up or 0)) if state and bounds else 0


def _may_lack_a_switch(sheet: Sheet) -> bool:
    is_small = sheet.evidence.node_gpus <= _MOST_GPUS_WITHOUT_A_SWITCH
    return is_small or sheet.gpu.vendor == "amd" or "cube_mesh" in figures_of(sheet.gpu.model)


def _other_end(sheet: Sheet, like: Sequence[Sheet]) -> Sheet | None:
    """With no switch a dead link is down at both ends. Gives the GPU whose dead links account for several others'."""
    if not (_missing(sheet) and like and _may_lack_a_switch(sheet)):
        return None
    worst = max(like, key=_missing)
    rest = [count for other in (sheet, *like) if other is not worst and (count := _missing(other))]
    return worst if len(rest) > 1 and sum(rest) == _missing(worst) else None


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
