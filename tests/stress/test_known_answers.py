"""No sound arithmetic can miss the known answers, and a faulty multiplier does."""

import numpy as np
import pytest

from gpuwb.devices.formats import FORMATS
from gpuwb.model.recipes.actions import Precision
from gpuwb.stress.known_answers import CANCELLING_TERMS, exact_rows

# Significant bits: of an operand, of the narrowest accumulator that has been published, and of the product.
BITS = {
    Precision.FP64: (53, 53, 53),
    Precision.FP32: (24, 24, 24),
    Precision.TF32: (11, 24, 24),
    Precision.FP16: (11, 24, 11),
    Precision.BF16: (8, 24, 8),
    Precision.INT8: (7, 31, 31),
    Precision.FP8: (4, 14, 8),
}


@pytest.mark.parametrize("side", [32, 64, 80, 272, 528, 4096, 8192, 16384])
@pytest.mark.parametrize("precision", Precision)
def test_no_order_split_or_rounding_of_the_sums_changes_an_answer(precision, side):
    operand_bits, accumulator_bits, product_bits = BITS[precision]
    left, right = exact_rows(FORMATS[precision], side)
    assert max(abs(left).max(), abs(right).max()) < 2**operand_bits
    assert (abs(left).astype(np.int64) @ abs(right).max(axis=0)).max() <= 2**accumulator_bits

    # Any split of a sum gives partial sums of these groups. One that the product's type holds is never rounded.
    left, right = (rows[::16].astype(np.int64).reshape(len(rows[::16]), -1, CANCELLING_TERMS) for rows in (left, right))
    groups = np.einsum("igk,jgk->ijg", left, right)
    assert abs(groups).sum(axis=2).max() <= 2**product_bits
    assert groups.sum(axis=2).any()


@pytest.mark.parametrize("precision", Precision)
def test_every_lane_meets_every_significant_bit_of_an_operand(precision):
    """A bit that is never set on a lane could be stuck at 0 there."""
    left, _ = exact_rows(FORMATS[precision], 4096)
    bits = BITS[precision][0]
    significands = np.ldexp(np.frexp(abs(left))[0], bits).astype(np.int64)
    assert (np.bitwise_or.reduce(significands.reshape(-1, 8)) == 2**bits - 1).all()


@pytest.mark.parametrize("precision", [Precision.FP16, Precision.BF16, Precision.FP8])
def test_cancelling_terms_hide_neither_a_stuck_operand_bit_nor_a_dropped_group(precision):
    layout = FORMATS[precision]
    left, right = (rows[:128].astype(np.float32) for rows in exact_rows(layout, 8192))
    answers = left @ right.T
    assert len(np.unique(answers)) > 64
    assert (answers == 0).mean() < 0.1

    # One multiplier in 16 has the bit stuck at 1.
    for bit in range(8 * layout.operand.size):
        codes = layout.operand.encode(left[:16]).view(f"u{layout.operand.size}")
        codes[:, 5::16] |= 1 << bit
        with np.errstate(all="ignore"):
            spoilt = layout.product.encode(layout.operand.decode(codes).astype(np.float32) @ right[:16].T)
        assert (spoilt != layout.product.encode(answers[:16, :16])).any(), f"bit {bit}"
    groups = [rows.reshape(len(rows), -1, CANCELLING_TERMS) for rows in (left, right[:16])]
    assert np.einsum("igk,jgk->gij", *groups).any(axis=(1, 2)).all()
