"""What kernels/units.cu computes, in NumPy: the known answers for a GPU, and the work itself for `cpu` and `sim`."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuwb.devices.protocol import ALL_ONES, Multiprocessors, Words

Floats = NDArray[Any]


class Unit(IntEnum):
    """The place of its digest in a thread's row."""

    INTEGER = 0
    FP32 = 1
    FP64 = 2
    SHARED = 3
    SHUFFLES = 4
    ATOMICS = 5
    # These two have no one right answer: each architecture approximates in its own way.
    SPECIAL = 6
    SOFTMAX = 7


SAMPLES, SM, ROW_WORDS = slice(8, 11), 11, 14
SPECIAL_FUNCTIONS = ("exp2", "log2", "sin", "rcp", "rsqrt")
_STEPS = 16
_CHAIN = 0x2545F4914F6CDD1D


def block_rows(seed: int, shape: Multiprocessors, exp2: Callable[[Floats], Floats] = np.exp2) -> Words:
    """A block's rows after one repeat, without the SM's id."""
    rows = np.zeros((shape.threads, ROW_WORDS), np.uint64)

    def inputs(unit: Unit, steps: int = _STEPS, seed: int = seed) -> Words:
        return _inputs(seed, unit, steps, shape.threads)

    rows[:, Unit.INTEGER] = _integers(seed, inputs(Unit.INTEGER))
    rows[:, Unit.FP32] = _fma32(inputs(Unit.FP32, _STEPS + 1))
    rows[:, Unit.FP64] = _fma64(inputs(Unit.FP64, 2 * _STEPS + 1))
    rows[:, Unit.SHARED] = 2 * (shape.shared_bytes // 4 // shape.threads)
    rows[:, Unit.SHUFFLES] = _shuffles(inputs(Unit.SHUFFLES, 1)[0], shape.warp_size)
    rows[:, Unit.ATOMICS] = _chained(_scatter(inputs(Unit.ATOMICS, seed=seed + more)) for more in (0, 1))
    results = _special_functions(_fractions(inputs(Unit.SPECIAL)), exp2).view(np.uint32)
    rows[:, Unit.SPECIAL] = _chained(results.transpose(1, 0, 2).reshape(-1, shape.threads))
    rows[:, SAMPLES].view(np.uint32)[:, : len(results)] = results[:, 0].T
    rows[:, Unit.SOFTMAX] = _softmax(_fractions(inputs(Unit.SOFTMAX, 1)).reshape(-1, shape.warp_size), exp2)
    return rows


def samples_of(rows: Words) -> Floats:
    """Each thread's first result of each special function."""
    return rows[:, SAMPLES].view(np.float32)[:, : len(SPECIAL_FUNCTIONS)]


def fused_multiply_add(a: Floats, b: Floats, c: Floats) -> Floats:
    """a * b + c, rounded once. NumPy has none, so this is Boldo and Melquiond's: exact parts, summed to odd."""
    if a.dtype == np.float32:
        return _sum_to_odd(a.astype(np.float64) * b, c.astype(np.float64)).astype(np.float32)
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, total_error = _exact_sum(c, product)
    result: Floats = total + _sum_to_odd(total_error, product_error)
    return result


def _halves(x: Floats) -> tuple[Floats, Floats]:
    spread = x * (2**27 + 1)
    high = spread - (spread - x)
    return high, x - high


def _exact_sum(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    total = a + b
    from_b = total - a
    return total, a - (total - from_b) + (b - from_b)


def _sum_to_odd(a: Floats, b: Floats) -> Floats:
    total, error = _exact_sum(a, b)
    is_inexact_and_even = (error != 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(is_inexact_and_even, np.nextafter(total, np.copysign(np.inf, error)), total)


def _inputs(seed: int, unit: Unit, steps: int, threads: int) -> Words:
    places = np.add.outer(np.arange(steps, dtype=np.uint64) << 16, np.arange(threads, dtype=np.uint64))
    values: Words = (places + np.uint64(seed + (unit << 32) & ALL_ONES)) * 0x9E3779B97F4A7C15
    values = (values ^ values >> 32) * 0xBF58476D1CE4E5B9
    values ^= values >> 29
    return values


def _chained(series: Iterable[NDArray[Any]]) -> Words:
    first, *rest = series
    digest = first.astype(np.uint64)
    for values in rest:
        digest = digest * _CHAIN + values
    return digest


def _integers(seed: int, inputs: Words) -> Words:
    x, series = np.full(inputs.shape[1], seed, np.uint64), []
    for r in inputs:
        x = x * r + (x >> (r & 63))
        x ^= x % (r >> 33 | 1)
        x += x << (r >> 6 & 63)
        series.append(x)
    return _chained(series)


def _fma32(inputs: Words) -> Words:
    exponents = 63 + (inputs[_STEPS] & 127) << 23
    factors, terms = inputs[:_STEPS] & 0x807FFFFF | 0x3F000000, inputs[:_STEPS] >> 32 & 0x807FFFFF | exponents
    return _fma_chain(factors.astype(np.uint32).view(np.float32), terms.astype(np.uint32).view(np.float32))


def _fma64(inputs: Words) -> Words:
    exponents, kept = 511 + (inputs[2 * _STEPS] & 1023) << 52, inputs & 0x800FFFFFFFFFFFFF
    factors, terms = kept[:_STEPS] | 0x3FE0000000000000, kept[_STEPS:-1] | exponents
    return _fma_chain(factors.view(np.float64), terms.view(np.float64))


def _fma_chain(factors: Floats, terms: Floats) -> Words:
    x, series = np.zeros_like(terms[0]), []
    for factor, term in zip(factors, terms, strict=True):
        x = fused_multiply_add(x, factor, term)
        series.append(x.view(f"u{x.itemsize}"))
    return _chained(series)


def _shuffles(inputs: Words, warp_size: int) -> Words:
    values, lanes = inputs.astype(np.uint32).reshape(-1, warp_size), np.arange(warp_size, dtype=np.uint64)
    series = []
    for offset in range(warp_size):
        ballots = ((values >> offset % 32 & 1) << lanes).sum(axis=1)
        series += [(values + offset)[:, (lanes + offset) % warp_size].ravel(), ballots.repeat(warp_size)]
    return _chained(series)


def _scatter(inputs: Words) -> Words:
    threads = inputs.shape[1]
    targets, values = (inputs % threads).astype(np.intp).ravel(), (inputs >> 32).ravel()
    sums, most = np.zeros((2, threads), np.uint64)
    np.add.at(sums, targets, values)
    np.maximum.at(most, targets, values)
    sums <<= 32
    counters: Words = sums | most
    return counters


def _fractions(inputs: Words) -> Floats:
    return (inputs & 0x7FFFFF | 0x3F800000).astype(np.uint32).view(np.float32)


def _special_functions(x: Floats, exp2: Callable[[Floats], Floats]) -> Floats:
    return np.stack([exp2((x - 1.5) * 16), np.log2(x), np.sin((x - 1.5) * 4), 1 / x, 1 / np.sqrt(x)])


def _softmax(fractions: Floats, exp2: Callable[[Floats], Floats]) -> Words:
    x = (fractions - 1.5) * 16
    powers = exp2(x - x.max(axis=1, keepdims=True))
    results = powers / powers.sum(axis=1, keepdims=True), x / np.sqrt((x * x).sum(axis=1, keepdims=True))
    return _chained(result.ravel().view(np.uint32) for result in results)
