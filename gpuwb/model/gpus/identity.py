"""Whether two descriptions are of the same GPU. Sources name a GPU differently, and each gives only some names."""

from msgspec.structs import replace

from gpuwb.model.results.records import Gpu


def same_gpu(one: Gpu, other: Gpu) -> bool | None:
    """Whether they are the same hardware, wherever it sits. None if their names cannot tell."""
    if one.uuid and other.uuid:
        if one.uuid.casefold() == other.uuid.casefold():
            return True
        # AMD's exporter and its driver give one GPU different UUIDs, and a MIG slice has one of its own.
        has_amd_serials = "amd" in (one.vendor, other.vendor) and one.serial and other.serial
        if _issuer(one.uuid) == _issuer(other.uuid) != "MIG" and not has_amd_serials:
            return False
    if not (one.serial and other.serial):
        return None
    # The GPUs of one NVIDIA board, such as an A16, share its serial number, so their addresses must decide.
    is_shared = one.serial == other.serial and "nvidia" in (one.vendor, other.vendor) and one.pci and other.pci
    return None if is_shared and one.pci != other.pci else one.serial == other.serial


def same_slot(one: Gpu, other: Gpu) -> bool:
    """Whether they are in the same place of one node. A replacement GPU has its predecessor's slot."""
    if one.pci and other.pci:
        return one.pci == other.pci
    return one.index is not None and one.index == other.index


def matches(one: Gpu, other: Gpu) -> bool:
    """For two descriptions from one node: by the hardware where that can be told, and else by the slot."""
    known = same_gpu(one, other)
    return same_slot(one, other) if known is None else known


def as_now_in(recorded: Gpu, was_in: str, node: str | None, index: int | None) -> Gpu:
    """An address belongs to the slot, so a card that has moved no longer has the one that its last test saw."""
    has_moved = node != was_in or (None not in (index, recorded.index) and index != recorded.index)
    return replace(recorded, pci=None, kfd_id=None) if has_moved else recorded


def _issuer(uuid: str) -> str:
    prefix = uuid.partition("-")[0].upper()
    return prefix if prefix in ("GPU", "MIG", "AMD") else "exporter"
