"""Keeping the resident memory of a process that runs for months close to what it uses."""

import ctypes
import gc
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# mallopt(3)'s parameter, and its default.
_M_TRIM_THRESHOLD, _TRIM_THRESHOLD = -1, 128 << 10


def pin_trim_threshold() -> None:
    """Left alone, glibc raises it, and each thread's arena then stays as large as the largest listing that it read.

    Setting it also stops glibc from raising its mmap threshold.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD)


def give_back_memory() -> None:
    """A test leaves its cache of the cluster in cycles, and glibc keeps what its threads and report freed."""
    gc.collect()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
