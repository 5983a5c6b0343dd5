"""How each precision lays out its operands and its products, and how far its arithmetic is exact.

bf16 and fp8 are converted here because importing ml_dtypes takes about a second, which every worker would pay.
The tests hold these conversions to it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuwb.model.recipes.actions import Precision


class Element:
    """A number type that NumPy has. An integer has no exponent."""

    def __init__(self, stored_as: str, exponent: int = 0) -> None:
        self.stored_as = np.dtype(stored_as)
        self.size = self.stored_as.itemsize
        self.is_integer = not exponent
        self._exponent, self._mantissa = exponent, 8 * self.size - 1 - exponent

    def encode(self, numbers: NDArray[Any]) -> NDArray[Any]:
        return numbers.astype(self.stored_as)

    def decode(self, bits: NDArray[Any]) -> NDArray[Any]:
        return bits.view(self.stored_as)

    @property
    def exact_integer(self) -> int:
        """Every integer up to this one is held exactly."""
        return (1 << self._mantissa) - 1 if self.is_integer else 2 << self._mantissa

    @property
    def sign_bits(self) -> int:
        """A mask over a 64-bit word of floating-point elements, as are the two that follow."""
        return 0 if self.is_integer else self._in_each(1 << 8 * self.size - 1)

    @property
    def exponent_bits(self) -> int:
        return self._in_each((1 << self._exponent) - 1 << self._mantissa)

    @property
    def lowest_exponent_bits(self) -> int:
        return 0 if self.is_integer else self._in_each(1 << self._mantissa)

    def random_masks(self, shift: int = 0) -> tuple[int, int]:
        """A pattern's `keep` and `flip` that turn random bits into numbers of either sign between 1/8 and 2.

        They are times 2**shift, for a shift that is a multiple of 4.
        """
        if self.is_integer:
            return 2**64 - 1, 0
        keep = self.sign_bits | self._in_each((1 << self._mantissa + 2) - 1)
        lowest_exponent = (1 << self._exponent - 1) - 4 + shift
        # With no exponent bit set, the sign alone would be a NaN in FNUZ.
        always_set = 0 if lowest_exponent else self._in_each(1)
        return keep & ~always_set, self._in_each(lowest_exponent << self._mantissa) | always_set

    def _in_each(self, bits: int) -> int:
        return sum(bits << shift for shift in range(0, 64, 8 * self.size))


class _Bf16(Element):
    """The upper half of an fp32."""

    def encode(self, numbers: NDArray[Any]) -> NDArray[Any]:
        bits = numbers.astype(np.float32).view(np.uint32)
        to_nearest_even: NDArray[Any] = bits + 0x7FFF + (bits >> 16 & 1) >> 16
        return to_nearest_even.astype(np.uint16)

    def decode(self, bits: NDArray[Any]) -> NDArray[Any]:
        return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


class _Fp8(Element):
    """e4m3, which is only ever an operand: `encode` takes numbers that it holds exactly.

    AMD's gfx942 has the FNUZ kind, whose bias is one more, and whose only NaN is in the place of -0.
    """

    def __init__(self, *, is_fnuz: bool = False) -> None:
        super().__init__("u1", 4)
        codes = np.arange(128)
        magnitudes = np.ldexp(codes % 8 + 8 * (codes > 7), np.maximum(codes // 8, 1) - 10 - is_fnuz)
        self._magnitudes, self._values = magnitudes, np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
        self._values[[128] if is_fnuz else [127, 255]] = np.nan

    def encode(self, numbers: NDArray[Any]) -> NDArray[Any]:
        codes: NDArray[Any] = np.searchsorted(self._magnitudes, np.abs(numbers)) + 128 * (numbers < 0)
        return codes.astype(np.uint8)

    def decode(self, bits: NDArray[Any]) -> NDArray[Any]:
        values: NDArray[np.float32] = self._values[bits.view(np.uint8)]
        return values


class Format(NamedTuple):
    operand: Element
    product: Element
    # The widest integer to use as an operand, and the widest sum that the accumulator holds exactly.
    exact_operand: int
    exact_sum: int
    # Where `exact_operand` leaves low bits unused: the most for one term of each sum, which uses them all.
    full_operand: int = 0
    # Powers of two that scale the left and right operands: not at all, down and up. No known answer leaves its range.
    bands: tuple[tuple[int, int], ...] = ((0, 0), (-48, -48), (48, 48))


_FP64, _FP32, _FP16, _BF16 = Element("f8", 11), Element("f4", 8), Element("f2", 5), _Bf16("u2", 8)

# By MMA-Sim (arXiv 2511.10909), tensor and matrix cores keep 23 or more bits below their largest term's first.
FORMATS = {
    Precision.FP64: Format(
        _FP64, _FP64, 2**20, 2**53, full_operand=3 * 2**51, bands=((0, 0), (-400, -400), (400, 400))
    ),
    Precision.FP32: Format(_FP32, _FP32, 2047, 2**24, full_operand=3 * 2**22),
    Precision.TF32: Format(_FP32, _FP32, 2047, 2**24),
    Precision.FP16: Format(_FP16, _FP16, 2047, 2**24, bands=((0, 0), (-8, -4), (4, 0))),
    Precision.BF16: Format(_BF16, _BF16, 255, 2**24),
    Precision.INT8: Format(Element("i1"), Element("i4"), 127, 2**31 - 1, bands=((0, 0),) * 3),
    # For fp8, Ada's and Hopper's keep only 13.
    Precision.FP8: Format(_Fp8(), _BF16, 1, 2**14, full_operand=15, bands=((0, 0), (-4, -4), (4, 4))),
}
FNUZ_FORMATS = FORMATS | {Precision.FP8: FORMATS[Precision.FP8]._replace(operand=_Fp8(is_fnuz=True))}
