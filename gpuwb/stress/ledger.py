"""Where the device notes what its checks find, and how the host reads that without stopping it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gpuwb.devices.protocol import (
    ALL_ONES,
    DIGEST_LANES,
    DIGEST_WORDS,
    TALLY_EXAMPLES,
    TALLY_WORDS,
    WORD_BYTES,
    Buffer,
    Device,
    DeviceError,
    Pattern,
    Shape,
)
from gpuwb.model.results.records import Evidence, StopReason
from gpuwb.stress.session import BATCHES_IN_FLIGHT

ZEROS = Pattern(Shape.CONSTANT)


class Example(NamedTuple):
    place: int
    got: int
    expected: int


class Page(NamedTuple):
    """What the checks of one batch found."""

    wrong: int
    wrong_bits: int
    lowest_place: int
    examples: list[Example]
    digests: list[int]
    not_finite: list[bool]


class Ledger:
    def __init__(self, device: Device, digests: int = 0) -> None:
        self._device = device
        size = (TALLY_WORDS + digests * DIGEST_WORDS) * WORD_BYTES
        self._open_page = device.allocate(size)
        self._posted = [device.allocate(size, pinned=True) for _ in range(BATCHES_IN_FLIGHT)]
        self.tally = self._open_page.part(0, TALLY_WORDS * WORD_BYTES)
        device.fill(self._open_page, ZEROS)

    def slot(self, number: int) -> Buffer:
        return self._open_page.part((TALLY_WORDS + number * DIGEST_WORDS) * WORD_BYTES, DIGEST_WORDS * WORD_BYTES)

    def post(self, batch: int) -> None:
        """Queues a copy of the batch's findings to the host, and turns to a clean page."""
        posted = self._posted[batch % BATCHES_IN_FLIGHT]
        # A copy that never arrives must not read as a clean page.
        self._device.words(posted)[:] = ALL_ONES
        self._device.copy(posted, self._open_page)
        self._device.fill(self._open_page, ZEROS)

    def read(self, batch: int) -> Page:
        words = self._device.words(self._posted[batch % BATCHES_IN_FLIGHT])
        wrong, bits, lowest, offered, *examples = words[:TALLY_WORDS].tolist()
        if offered == ALL_ONES:
            raise DeviceError(StopReason.SET_UP, "the results of its checks never reached the host")
        slots = words[TALLY_WORDS:].reshape(-1, DIGEST_WORDS)
        return Page(
            wrong=wrong,
            wrong_bits=bits,
            lowest_place=lowest ^ ALL_ONES,
            examples=sorted(Example(*examples[3 * n : 3 * n + 3]) for n in range(min(offered, TALLY_EXAMPLES))),
            digests=slots[:, :DIGEST_LANES].sum(axis=1).tolist(),
            not_finite=(slots[:, DIGEST_LANES] != 0).tolist(),
        )

    def read_now(self) -> Page:
        self.post(0)
        self._device.synchronize()
        return self.read(0)


class WordCheck:
    """Gathers the wrong words of an action that verifies patterns."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.ledger = Ledger(device)
        self.rounds = 0
        self.wrong = 0
        self._bits = 0
        self._first: Page | None = None
        self._prove_checker(device)

    def sweep(self, buffers: Sequence[Buffer], pattern: Pattern) -> None:
        """Queues the writing and reading of a pattern, and then of its inverse. Offsets run on through the buffers."""
        device, tally = self._device, self.ledger.tally
        first_words = accumulate((buffer.size // WORD_BYTES for buffer in buffers), initial=0)
        placed = list(zip(buffers, first_words, strict=False))
        # All are written before any is read: two addresses that are one cell may lie far apart.
        for buffer, first_word in placed:
            device.fill(buffer, pattern, first_word)
        for buffer, first_word in placed:
            device.verify(buffer, pattern, tally, first_word, invert=True)
        for buffer, first_word in reversed(placed):
            device.verify(buffer, pattern.inverse, tally, first_word)

    def are_intact(self, buffers: Sequence[Buffer]) -> bool:
        """Tests the memory that an action is about to rely on."""
        self.sweep(buffers, Pattern(Shape.RANDOM))
        return self._take(self.ledger.read_now())

    def is_right(self, batch: int) -> bool:
        return self._take(self.ledger.read(batch))

    def evidence(self, values: dict[str, float]) -> Evidence:
        if self._first is None:
            return Evidence(rounds=self.rounds, values=values)
        first = self._first
        examples = [
            f"offset {place * WORD_BYTES:#x} read {got:#018x}, expected {expected:#018x}"
            for place, got, expected in first.examples
        ]
        bits = [str(bit) for bit in range(64) if self._bits >> bit & 1]
        summary = f"bad bit {', '.join(bits)}" if len(bits) <= 4 else f"bad bits {self._bits:#018x}"
        return Evidence(
            rounds=self.rounds,
            wrong=self.wrong,
            wrong_places=(f"{examples[0]}; {summary}", *examples[1:]) if examples else (summary,),
            wrong_digest=f"{first.wrong}/{first.lowest_place:x}/{first.wrong_bits:x}",
            values=values | {"bad_bits": len(bits)},
        )

    def _take(self, page: Page) -> bool:
        self.rounds += 1
        self.wrong += page.wrong
        self._bits |= page.wrong_bits
        if page.wrong:
            self._first = self._first or page
        return not page.wrong

    def _prove_checker(self, device: Device) -> None:
        planted = device.allocate(2 * WORD_BYTES)
        device.write(planted, np.array([0, 1], np.uint64))
        device.verify(planted, ZEROS, self.ledger.tally)
        if not self.ledger.read_now().wrong:
            raise DeviceError(StopReason.SET_UP, "its self-test failed: the checker missed a deliberate error")
