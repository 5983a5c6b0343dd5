"""Judges which of a GPU's NVLinks or XGMI links are up.

A baseboard wires every link. A PCIe card has them up only where a bridge is fitted, so it never fails on them.
"""

from collections.abc import Sequence

from gpuwb.model.judging.measurements import Measurements, name_of
from gpuwb.model.recipes.limits import Bounds, figures_of, is_slice
from gpuwb.model.results.records import Counters
from gpuwb.model.results.verdicts import Verdict

_RESET_GPUS = {
    "amd": "Drain the node and reset its GPUs with `amd-smi reset --gpureset`.",
    "nvidia": "Drain the node, restart nvidia-fabricmanager if it has NVSwitches, and reset its GPUs.",
}
CHECK_BRIDGE = "Power the node down and reseat the card's bridges."
# A cube mesh has eight GPUs. A virtual machine with one half of it lacks each GPU's links to the other half.
_MESH_GPUS, _LINKS_TO_OTHER_HALF = 8, 2
_MOST_GPUS_WITHOUT_A_SWITCH = 4


def judge_nvlinks(measured: Measurements, same_model: Sequence[Measurements]) -> None:
    state = worst_state(measured)
    if state is None or state.nvlinks_up is None:
        return
    up, down = state.nvlinks_up, ", ".join(map(str, state.nvlinks_down))
    name = "XGMI link" if measured.gpu.vendor == "amd" else "NVLink"
    which = f"{name} {down} is down" if len(state.nvlinks_down) == 1 else f"{name}s {down} are down"
    if culprit := _other_end(measured, same_model):
        measured.show("nvlinks_up", up, note=f"its other links lead to {name_of(culprit.gpu.index, culprit.gpu.uuid)}")
    elif bounds := _bounds(measured, state):
        verdict, least = measured.measure(bounds, "nvlinks_up", up)
        if least is not None:
            count = f"{up} of {least:g} {name}s are up" if up < least else f"{up} {name}s are up"
            ends = " The fault may be at either end of a link." * _may_lack_a_switch(measured)
            sentence = f"{which}: {count}" if up and down else count
            measured.find(verdict, sentence, step_for_links(measured) + ends, topic="nvlinks_up")
    elif up:
        measured.show("nvlinks_up", up)
        most = max((other.nvlinks_up or 0 for other in map(worst_state, same_model) if other), default=0)
        if up < most and not is_on_baseboard(measured):
            sentence = f"{which}: {up} are up, and a same-model GPU has {most}"
            measured.find(Verdict.WARN, sentence, CHECK_BRIDGE, topic="nvlinks_up")


def lacks_links(measured: Measurements, everyone: Sequence[Measurements]) -> bool:
    """Through its own fault, as far as can be told."""
    return bool(_missing(measured)) and not _other_end(measured, [other for other in everyone if other is not measured])


def step_for_links(measured: Measurements) -> str:
    reset = _RESET_GPUS["amd" if measured.gpu.vendor == "amd" else "nvidia"]
    return f"{reset} If the links stay down, have the GPU reseated or the baseboard replaced."


def _missing(measured: Measurements) -> float:
    state = worst_state(measured)
    bounds = state and _bounds(measured, state)
    return max(0, (bounds.warn_below or bounds.fail_below or 0) - (state.nvlinks_up or 0)) if state and bounds else 0


def _may_lack_a_switch(measured: Measurements) -> bool:
    is_small = measured.evidence.node_gpus <= _MOST_GPUS_WITHOUT_A_SWITCH
    return is_small or measured.gpu.vendor == "amd" or "cube_mesh" in figures_of(measured.gpu.model)


def _other_end(measured: Measurements, same_model: Sequence[Measurements]) -> Measurements | None:
    """With no switch a dead link is down at both ends. Gives the GPU whose dead links account for several others'."""
    if not (_missing(measured) and same_model and _may_lack_a_switch(measured)):
        return None
    worst = max(same_model, key=_missing)
    rest = [count for other in (measured, *same_model) if other is not worst and (count := _missing(other))]
    return worst if len(rest) > 1 and sum(rest) == _missing(worst) else None


def is_on_baseboard(measured: Measurements) -> bool:
    return "nvlinks" in figures_of(measured.gpu.model)


def worst_state(measured: Measurements) -> Counters | None:
    """Of the readings before and after the action. MIG turns NVLink off."""
    ends = [end for end in (measured.evidence.after, measured.evidence.before) if end and end.nvlinks_up is not None]
    return None if is_slice(measured.gpu) else min(ends, key=lambda end: end.nvlinks_up or 0, default=None)


def _bounds(measured: Measurements, state: Counters) -> Bounds | None:
    if site_limit := measured.bounds("nvlinks_up"):
        return site_limit
    figures, node_gpus = figures_of(measured.gpu.model), measured.evidence.node_gpus
    least = figures.get("nvlinks")
    # A virtual machine that was given one GPU of a baseboard has none up. AMD marks such links disabled, not down.
    is_alone = node_gpus == 1 and not state.nvlinks_up
    if not least or is_alone or (measured.gpu.vendor == "amd" and not state.nvlinks_down):
        return None
    if figures.get("cube_mesh") and node_gpus < _MESH_GPUS:
        half = Bounds(fail_below=least - _LINKS_TO_OTHER_HALF, source="the links within half of a cube mesh")
        return half if 2 * node_gpus >= _MESH_GPUS else None
    return Bounds(fail_below=least, source="the links that this model has on its baseboard")
