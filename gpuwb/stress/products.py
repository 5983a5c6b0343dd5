"""The matrices of the gemm and power actions, and the batches of products that are made from them.

A faulty multiplier is often wrong only for some operands, some exponents or some kernel. So each batch has other
inputs: a seed, a band of exponents, and a shape besides the square.
"""

from typing import NamedTuple

import numpy as np

from gpuwb.devices.protocol import WORD_BYTES, Buffer, DeviceError, Dimensions, Pattern, Shape
from gpuwb.model.recipes.actions import Precision
from gpuwb.model.results.records import StopReason
from gpuwb.stress.known_answers import exact_rows, period_of
from gpuwb.stress.ledger import ZEROS, Ledger, Page
from gpuwb.stress.session import Session

# The first batches have the same inputs in every run, one for each band.
FIXED_INPUTS = 3
# A batch ends with two products of its other shape, and then one with a known answer.
OTHER_SHAPE, KNOWN_ANSWER = (-3, -2), -1
# All ones: a NaN in every floating-point type.
POISON = ZEROS.inverse
_ZEROED_SHARE = 64


class Inputs(NamedTuple):
    # Counts the fixed sets, and the others, from 0.
    number: int
    is_fixed: bool


def inputs_of(batch: int) -> Inputs:
    """After the fixed inputs, new ones take turns with a fixed set again, which shows a fault that grows with heat."""
    if batch < FIXED_INPUTS:
        return Inputs(batch, is_fixed=True)
    turn, is_fixed = divmod(batch - FIXED_INPUTS, 2)
    return Inputs(turn % FIXED_INPUTS if is_fixed else turn, bool(is_fixed))


def other_shapes(side: int) -> list[Dimensions]:
    """Wide, deep, a little short of whole tiles, and as flat as a model's decoding step. All fit the square's room."""

    def whole(length: int) -> int:
        return max(16, length // 16 * 16)

    wanted = (side // 2, 2 * side, side // 2), (side // 4, side // 4, 4 * side), (side - 16,) * 3, (16, side, side)
    shapes = [Dimensions(*map(whole, shape)) for shape in wanted]
    return [shape._replace(k=min(shape.k, whole(side**2 // max(shape.m, shape.n)))) for shape in shapes]


class _KnownAnswer(NamedTuple):
    # The distinct rows of each operand, and of the product.
    operands: list[Buffer]
    answer: Buffer


class Products:
    def __init__(self, session: Session, precision: Precision, side: int) -> None:
        self._session, self._device, self._precision, self._side = session, session.device, precision, side
        device, self._layout = self._device, self._device.formats[precision]
        self._square, self._other_shapes = Dimensions(side, side, side), other_shapes(side)
        self.ledger = Ledger(device, digests=device.sizes.products_in_batch)

        def allocate(rows: int) -> tuple[Buffer, list[Buffer]]:
            product = device.allocate(rows * side * self._layout.product.size)
            return product, [device.allocate(rows * side * self._layout.operand.size) for _ in range(2)]

        self._product, self._operands = allocate(side)
        tables = [allocate(period_of(side)) for _ in self._layout.bands]
        self._known = [_KnownAnswer(operands, answer) for answer, operands in tables]
        self.buffers = [self._product, *self._operands, *(b for answer, rows in tables for b in (answer, *rows))]

    def load(self) -> None:
        device, layout, side = self._device, self._layout, self._side
        pair = [rows.astype(np.float64) for rows in exact_rows(layout, side)]
        table = pair[0] @ pair[1].T
        for band, (known, shifts) in enumerate(zip(self._known, layout.bands, strict=True)):
            scaled = [layout.operand.encode(rows * 2.0**shift) for rows, shift in zip(pair, shifts, strict=True)]
            answers = layout.product.encode(table * 2.0 ** sum(shifts))
            # The left operands are the wider, so one band has them on the right.
            if band % 2:
                scaled, answers = scaled[::-1], answers.T
            for buffer, rows in zip(known.operands, scaled, strict=True):
                device.write(buffer, rows)
            device.write(known.answer, answers[:, np.arange(side) % len(table)])
        self._first_words = layout.product.encode(table[0, : 2 * WORD_BYTES // layout.product.size])

    def prove_checks(self) -> Page:
        """Shows both checks a right product, and then the same with one bit flipped. Gives what the first showed."""
        self._repeat(self._known[0].answer, self._product)
        clean = self._check_now()
        planted = self._first_words.view(np.uint64) ^ np.array([0, 1], np.uint64)
        self._device.write(self._product.part(0, planted.nbytes), planted)
        spoilt = self._check_now()
        # A real fault may have spoilt the right product too, and is then reported as the GPU's.
        if (spoilt.wrong == 0 or spoilt.digests[0] == clean.digests[0]) and clean.wrong == 0:
            raise DeviceError(StopReason.SET_UP, "its self-test failed: the checker missed a deliberate error")
        self._device.fill(self._product, POISON)
        return clean

    def enqueue(self, batch: int) -> None:
        device, inputs = self._device, inputs_of(batch)
        slots, band = range(device.sizes.products_in_batch), inputs.number % len(self._known)
        squares, rate, work = slots[: OTHER_SHAPE[0]], f"{self._precision}_rate", 2 * self._side**3 / 1e12
        with self._session.timed(rate, len(squares) * work):
            self._fill_operands(inputs, band)
            # Swapped operands give the transpose, so no product is the same as the one that it overwrites.
            for slot in squares:
                self._multiply(self._square, self._operands[:: -1 if slot % 2 else 1], slot)
        # Not timed: published rates are for squares, and a library loads each shape's kernel on first use.
        for slot in OTHER_SHAPE:
            shape = self._other_shapes[inputs.number % len(self._other_shapes)]
            self._multiply(shape, self._operands, slots[slot], poison=True)
        with self._session.timed(rate, work):
            known = self._known[band]
            for rows, operand in zip(known.operands, self._operands, strict=True):
                self._repeat(rows, operand)
            self._multiply(self._square, self._operands, slots[KNOWN_ANSWER], poison=True)
            device.compare(self._product, self._precision, known.answer, self.ledger.tally)
        self.ledger.post(batch)

    def _fill_operands(self, inputs: Inputs, band: int) -> None:
        for place, (operand, shift) in enumerate(zip(self._operands, self._layout.bands[band], strict=True)):
            fixed_seed = 2 * inputs.number + place + 1 << 48
            seed = fixed_seed if inputs.is_fixed else self._session.seed_for(inputs.number, place)
            self._device.fill(operand, Pattern(Shape.RANDOM, seed, *self._layout.operand.random_masks(shift)))
            # A multiplier takes a short cut for a zero.
            zeros = operand.size // _ZEROED_SHARE & -16
            self._device.fill(operand.part(zeros * (1 + (seed >> 48) % (_ZEROED_SHARE - 1)), zeros), ZEROS)

    def _multiply(self, shape: Dimensions, operands: list[Buffer], slot: int, *, poison: bool = False) -> None:
        product = self._product.part(0, shape.m * shape.n * self._layout.product.size)
        if poison:
            self._device.fill(product, POISON)
        self._device.multiply(self._precision, shape, operands, product)
        self._device.digest(product, self._precision, self.ledger.slot(slot))

    def _check_now(self) -> Page:
        self._device.digest(self._product, self._precision, self.ledger.slot(0))
        self._device.compare(self._product, self._precision, self._known[0].answer, self.ledger.tally)
        return self.ledger.read_now()

    def _repeat(self, rows: Buffer, matrix: Buffer) -> None:
        """Fills the matrix with the rows, doubling what is there with each copy."""
        self._device.copy(matrix.part(0, rows.size), rows)
        done = rows.size
        while size := min(done, matrix.size - done):
            self._device.copy(matrix.part(done, size), matrix.part(0, size))
            done += size
