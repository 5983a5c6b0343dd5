"""amdgpu's binary gpu_metrics table, as Linux lays it out in kgd_pp_interface.h. An unknown version is left unread."""

import struct
from typing import NamedTuple

# The firmware's count of ticks, and then of those in which each cause held the clocks down.
_TICKS = ("all", "prochot", "ppt", "socket_thm", "vr_thm", "hbm_thm")
# By the table's version: where those counts begin, and the state of the XGMI links if it has that.
_OFFSETS = {(1, 6): (32, None), (1, 7): (40, 264), (1, 8): (40, 264)}
# This version lists its attributes, each with its id and type.
_SELF_DESCRIBING = (1, 9)
_FIRST_TICKS_ID, _LINKS_ID = 9, 31
_TYPES = "BbHhIiQq"
_NOT_REPORTED = (2**32 - 1, 2**64 - 1)
_DOWN, _UP = 0, 1


class Metrics(NamedTuple):
    throttle_ticks: dict[str, int]
    links_up: int | None
    links_down: tuple[int, ...]


def read_metrics(table: bytes) -> Metrics:
    try:
        ticks, links = _fields(table)
    except (struct.error, IndexError):
        ticks, links = {}, ()
    # ppt is the ordinary power cap, which a healthy GPU meets under full load.
    ticks = {name: count for name, count in ticks.items() if name != "ppt" and count not in _NOT_REPORTED}
    down = tuple(number for number, state in enumerate(links) if state == _DOWN)
    return Metrics(ticks, links.count(_UP) if down or _UP in links else None, down)


def _fields(table: bytes) -> tuple[dict[str, int], tuple[int, ...]]:
    version = struct.unpack_from("<BB", table, 2)
    if version == _SELF_DESCRIBING:
        found = _attributes(table)
        ticks = {name: found[key][0] for key, name in enumerate(_TICKS, _FIRST_TICKS_ID) if key in found}
        return ticks, found.get(_LINKS_ID, ())
    if version not in _OFFSETS:
        return {}, ()
    ticks_at, links_at = _OFFSETS[version]
    links = struct.unpack_from("<8H", table, links_at) if links_at else ()
    return dict(zip(_TICKS, struct.unpack_from("<6I", table, ticks_at), strict=True)), links


def _attributes(table: bytes) -> dict[int, tuple[int, ...]]:
    found, offset = {}, 8
    for _ in range(struct.unpack_from("<i", table, 4)[0]):
        [encoding] = struct.unpack_from("<Q", table, offset)
        layout = f"<{encoding & 0x3FF}{_TYPES[encoding >> 20 & 0xF]}"
        found[encoding >> 10 & 0x3FF] = struct.unpack_from(layout, table, offset + 8)
        offset += 8 + struct.calcsize(layout)
    return found
