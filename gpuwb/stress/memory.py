"""The memory test: patterns and their inverses over nearly all free memory."""

from gpuwb.devices.protocol import ALL_ONES, Buffer, Device, Pattern, Shape
from gpuwb.model.recipes.actions import DEFAULT_MEMORY_SHARE
from gpuwb.model.results.records import Evidence
from gpuwb.stress.ledger import WordCheck
from gpuwb.stress.session import Session

_SHAPES = (Shape.OWN_ADDRESS, Shape.WALKING_BIT, Shape.CONSTANT, Shape.RANDOM)
_CONSTANTS = (0, 0x5555555555555555, 0x3333333333333333, 0x0F0F0F0F0F0F0F0F, 0x00FF00FF00FF00FF)
_SMALLEST_BLOCK_SHARE = 64


def run_memory(session: Session) -> Evidence:
    device = session.device
    check = WordCheck(device)
    free, total = device.free_and_total_bytes()
    blocks = _claim(device, int(free * (session.action.share or DEFAULT_MEMORY_SHARE)))
    tested = sum(block.size for block in blocks)
    if not tested:
        raise MemoryError("0% of free memory was covered")

    def enqueue(batch: int) -> None:
        with session.timed("memory_rate", 4 * tested / 1e9):
            check.sweep(blocks, _pattern(batch))
        check.ledger.post(batch)

    rates = session.sustain(enqueue, check.is_right, least_batches=len(_SHAPES))
    coverage = {"memory_covered": 100 * tested / free, "memory_free": 100 * free / total}
    return check.evidence(rates | coverage)


def _pattern(batch: int) -> Pattern:
    cycle, shape = batch // len(_SHAPES), _SHAPES[batch % len(_SHAPES)]
    if shape is Shape.CONSTANT:
        return Pattern(shape, _CONSTANTS[cycle % len(_CONSTANTS)])
    return Pattern(shape, cycle << 40 & ALL_ONES if shape is Shape.RANDOM else cycle)


def _claim(device: Device, wanted: int) -> list[Buffer]:
    """Smaller blocks fill the gaps of fragmented memory."""
    blocks: list[Buffer] = []
    claimed, block_bytes = 0, device.sizes.block_bytes
    while block_bytes >= device.sizes.block_bytes // _SMALLEST_BLOCK_SHARE and wanted - claimed >= 16:
        size = min(block_bytes, wanted - claimed) & -16
        try:
            blocks.append(device.allocate(size))
            claimed += size
        except MemoryError:
            block_bytes = size // 2
    return blocks
