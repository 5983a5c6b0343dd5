"""The units action: the same seeded work on every SM, each unit's results checked, and the L2 cache.

Most results have one right answer, which the host works out. Those of the special functions must be the same on every
SM, and within the documented error.
"""

import itertools
from collections import Counter, deque

import numpy as np
from msgspec.structs import replace

from gpuwb.devices.protocol import ALL_ONES, WORD_BYTES, Buffer, DeviceError, Multiprocessors, Pattern, Shape, Words
from gpuwb.devices.units import ROW_WORDS, SAMPLES, SM, SPECIAL_FUNCTIONS, Unit, block_rows, samples_of
from gpuwb.model.names import digest
from gpuwb.model.results.records import Evidence, StopReason
from gpuwb.stress.ledger import ZEROS, WordCheck
from gpuwb.stress.session import BATCHES_IN_FLIGHT, Session

_NAMES = {
    Unit.INTEGER: "integer arithmetic",
    Unit.FP32: "fp32 FMA",
    Unit.FP64: "fp64 FMA",
    Unit.SHARED: "shared memory",
    Unit.SHUFFLES: "warp shuffles",
    Unit.ATOMICS: "atomics",
    Unit.SPECIAL: "special functions",
    Unit.SOFTMAX: "softmax and normalisation",
}
# The first launches have the same seeds in every run, so that their digests can be compared with earlier runs'.
_FIXED_LAUNCHES = 3
# Part of the digest's key. Raise it with any change to the kernel's results.
_KERNEL_VERSION = 1
# Relative, or absolute below 1. PTX documents 2**-20.5 for sin and less for the rest; AMD documents none for sin.
_MOST_ERROR = 2**-18
_MOST_RELAUNCHES = 5
_MOST_PLACES = 6


def run_units(session: Session) -> Evidence:
    device, shape = session.device, session.device.multiprocessors
    words = WordCheck(device)
    cached = device.allocate(shape.l2_bytes // 2 & -16)
    size = shape.blocks * shape.threads * ROW_WORDS * WORD_BYTES
    rows, posted = device.allocate(size), [device.allocate(size, pinned=True) for _ in range(BATCHES_IN_FLIGHT)]
    if not words.are_intact([rows]):
        return words.evidence({"wrong_words": words.wrong})
    findings, numbers = _Findings(shape), itertools.count()
    in_flight: deque[tuple[int, int]] = deque()

    def enqueue(batch: int) -> None:
        number = next(numbers)
        seed = number << 48 if number < _FIXED_LAUNCHES else session.seed_for(number)
        # Odd, so that summing the repeats loses no bit.
        repeats = min((2 << min(batch, 16)) - 1, shape.most_repeats)
        in_flight.append((seed, repeats))
        device.fill(rows, ZEROS.inverse)
        device.run_units(rows, seed, repeats)
        device.words(posted[batch % BATCHES_IN_FLIGHT])[:] = ALL_ONES
        device.copy(posted[batch % BATCHES_IN_FLIGHT], rows)
        _check_l2(session, words, cached, seed)
        words.ledger.post(batch)

    def is_right(batch: int) -> bool:
        findings.take(device.words(posted[batch % BATCHES_IN_FLIGHT]), *in_flight.popleft())
        return words.is_right(batch) and not findings.wrong

    session.sustain(enqueue, is_right, least_batches=_FIXED_LAUNCHES)
    for _ in range(_MOST_RELAUNCHES):
        if len(findings.answered) < shape.present and not (findings.wrong or words.wrong or findings.silent):
            session.sustain(enqueue, is_right, seconds=1e-9)
    evidence = findings.evidence(words.evidence({}))
    return replace(evidence, digest_key=f"v{_KERNEL_VERSION} units {device.arithmetic(None)}")


def _check_l2(session: Session, words: WordCheck, cached: Buffer, seed: int) -> None:
    """L1 does not outlive a kernel. Reading from another start gives each line to another block than wrote it."""
    device, start = session.device, 16 * (1 + seed % (cached.size // 16 - 1))
    for pattern in (Pattern(Shape.RANDOM, seed), Pattern(Shape.RANDOM, seed).inverse):
        device.fill(cached, pattern)
        device.verify(cached.part(start, cached.size - start), pattern, words.ledger.tally, start // WORD_BYTES)
        device.verify(cached.part(0, start), pattern, words.ledger.tally)


class _Findings:
    def __init__(self, shape: Multiprocessors) -> None:
        self._shape = shape
        self._launches = 0
        self._fixed: list[bytes] = []
        # Where results were wrong, and in which units.
        self._units_by_place: dict[str, set[Unit]] = {}
        self._on_every_sm = ""
        self.answered: set[int] = set()
        self.wrong = self.silent = 0

    def take(self, words: Words, seed: int, repeats: int) -> None:
        blocks = words.reshape(self._shape.blocks, self._shape.threads, ROW_WORDS)
        self._launches += 1
        if (is_silent := (blocks[:, :, SM] == ALL_ONES).all(axis=1)).any():
            self.silent += int(is_silent.sum())
            blocks = blocks[~is_silent]
        if not len(blocks):
            return
        ids = blocks[:, :, SM] >> 32
        stayed = (blocks[:, :, SM] == (ids[:, :1] << 32 | ids[:, :1])).all(axis=1)
        self.answered.update(ids[stayed, 0].tolist())
        noun, expected = self._shape.noun, block_rows(seed, self._shape)
        places = [
            f"{noun} {sm}" if has_stayed else f"a block that moved between {noun}s"
            for sm, has_stayed in zip(ids[:, 0].tolist(), stayed, strict=True)
        ]
        for unit in Unit:
            results = blocks[:, :, unit]
            if unit < Unit.SPECIAL:
                self._compare(unit, results, expected[:, unit] * np.uint64(repeats), places)
            else:
                self._vote(unit, results, places)
        if not self.wrong:
            self._check_error_bound(blocks[0], expected)
        if self._launches <= _FIXED_LAUNCHES:
            self._fixed.append(blocks[0, :, Unit.SPECIAL : SAMPLES.stop].tobytes())

    def evidence(self, l2: Evidence) -> Evidence:
        shape, answered = self._shape, len(self.answered)
        if not (self.wrong or l2.wrong) and (self.silent or answered < shape.present):
            silent = f", and {self.silent} blocks left no result" if self.silent else ""
            raise DeviceError(StopReason.SET_UP, f"{answered} of its {shape.present} {shape.noun}s answered{silent}")
        places = [
            f"{', '.join(_NAMES[unit] for unit in sorted(units))}, on {place}"
            for place, units in list(self._units_by_place.items())[:_MOST_PLACES]
        ]
        places += [f"the L2 cache, or the memory behind it: {place}" for place in l2.wrong_places[:1]]
        is_on_every_sm = self._on_every_sm and len(places) == 1
        return Evidence(
            rounds=self._launches,
            wrong=self.wrong + l2.wrong,
            wrong_places=("; ".join(places),) if places else (),
            wrong_digest=self._on_every_sm if is_on_every_sm else "" if self.wrong else l2.wrong_digest,
            digest=digest(repr(self._fixed), 16),
            values={"multiprocessors": answered} | ({"wrong_on_every_sm": 1} if is_on_every_sm else {}),
        )

    def _compare(self, unit: Unit, results: Words, right: Words, places: list[str]) -> None:
        wrong = np.flatnonzero((results != right).any(axis=1))
        if len(wrong) == len(results) and (results == results[0]).all():
            self._note_on_every_sm(unit, results[0], len(results))
            return
        for block in wrong:
            self._note(unit, places[block])

    def _vote(self, unit: Unit, results: Words, places: list[str]) -> None:
        if (results == results[0]).all():
            return
        # An SM has one vote for each result that it gave, however many blocks it ran.
        votes = Counter(
            given for _, given in {(place, row.tobytes()) for place, row in zip(places, results, strict=True)}
        )
        [(winner, count)] = votes.most_common(1)
        if 2 * count > votes.total():
            self._compare(unit, results, np.frombuffer(winner, np.uint64), places)
        else:
            self._note(unit, f"{self._shape.noun}s that disagree with no majority")

    def _check_error_bound(self, rows: Words, expected: Words) -> None:
        """All SMs agree by now. This finds what they are all wrong in."""
        got, right = samples_of(rows), samples_of(expected)
        is_near = (abs(got - right) <= _MOST_ERROR * np.maximum(1, abs(right))).all(axis=0)
        if beyond := [name for name, near in zip(SPECIAL_FUNCTIONS, is_near, strict=True) if not near]:
            self._note_on_every_sm(
                Unit.SPECIAL, rows[:, SAMPLES], 1, f" ({', '.join(beyond)} beyond the documented error)"
            )

    def _note_on_every_sm(self, unit: Unit, results: Words, count: int, detail: str = "") -> None:
        self._on_every_sm = self._on_every_sm or digest(repr(results.tobytes()), 16)
        self._note(unit, f"every {self._shape.noun} alike{detail}", count)

    def _note(self, unit: Unit, place: str, count: int = 1) -> None:
        self.wrong += count
        self._units_by_place.setdefault(place, set()).add(unit)
