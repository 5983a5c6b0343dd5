"""Operands whose product has one right answer on any healthy GPU, however it orders, splits or rounds its sums.

They are integers, and their products' magnitudes sum to no more than the accumulator holds, so it never rounds. A
16-bit product holds less, and a library may round to it as it likes, partial sums included. There, nearly every
eight terms cancel, and the few that remain fit the product's type together.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuwb.devices.formats import Format

# No library splits a sum more finely: this many 16-bit operands are one load.
CANCELLING_TERMS = 8
_LEAST_TERMS_LEFT = 16
# The most terms that a tensor core takes at once.
_LANES = 32


def period_of(side: int) -> int:
    """How many distinct rows an operand has: a prime, so that no two tiles have the same values on a lane."""
    return 251 if side >= 512 else 17


def exact_rows(layout: Format, side: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The distinct rows of both operands, as wide as they can be, since narrow ones leave faulty bits unused."""
    lanes = min(_LANES, side // 2) if layout.full_operand else 0
    ordinary_terms = side - lanes
    budget, room = (layout.exact_sum - layout.full_operand) // ordinary_terms, layout.product.exact_integer
    wide = min(layout.exact_operand, budget)
    narrow = min(layout.exact_operand, budget // wide, room // _LEAST_TERMS_LEFT)
    left, right = _integers(side, wide, seed=1), _integers(side, narrow, seed=2)
    if lanes:
        left = left.astype(np.int64)
        _lead_with_a_full_term(left[:, :lanes], right[:, :lanes], layout.full_operand)
    if ordinary_terms * wide * narrow + layout.full_operand > room:
        _cancel(left, right, wide, room // narrow)
    return left, right


def _integers(side: int, most: int, seed: int) -> NDArray[Any]:
    """From -most to most. A hash gives the same under every NumPy version, which a Generator does not promise."""
    count = period_of(side) * side
    bits: NDArray[Any] = np.arange(seed * count, (seed + 1) * count, dtype=np.uint32)
    for multiplier in (0x9E3779B1, 0x85EBCA6B):
        bits *= multiplier
        bits ^= bits >> 15
    # NumPy divides by a constant far faster than it takes a remainder.
    bits //= 2**32 // (2 * most + 1) + 1
    return bits.view(np.int32).reshape(-1, side) - most


def _lead_with_a_full_term(left: NDArray[Any], right: NDArray[Any], most: int) -> None:
    """Narrow operands end in zeros, and would hide a bit that is stuck at 0. Each row puts its term on another lane."""
    left[:], right[:] = 0, np.where(right < 0, -1, 1)
    for number, row in enumerate(left):
        scrambled = pow(7, 64 + number, 2**61 - 1)
        row[number % len(row)] = most - scrambled % (most // 3)


def _cancel(left: NDArray[Any], right: NDArray[Any], wide: int, room: int) -> None:
    """Makes each group of terms sum to 0, but for some whose left operands' magnitudes total `room` at most."""
    left, right = (rows.reshape(len(rows), -1, CANCELLING_TERMS) for rows in (left, right))
    half, groups = CANCELLING_TERMS // 2, left.shape[1]
    # Mirrored, a term and its opposite meet different multipliers, so one's fault does not cancel too.
    left[..., half:], right[..., half:] = left[..., half - 1 :: -1], -right[..., half - 1 :: -1]
    most = min(wide, room // _LEAST_TERMS_LEFT)
    stride = -(-groups // (room // most))
    # Each row leaves other groups, so that no part of the sum can be dropped unnoticed.
    remains = np.add.outer(np.arange(len(left)), np.arange(groups)) % stride == 0
    kept = left[remains, 0]
    left[remains, 0], left[remains, -1] = np.copysign(abs(kept) % most + 1, kept), 0
