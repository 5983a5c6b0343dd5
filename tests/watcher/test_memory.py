"""What a watcher with no end keeps resident. `benchmarks.soak` measures the same over hundreds of tests."""

import platform
import subprocess
import sys

import pytest

# In a process of its own, since the allocator's settings are the whole process's.
LISTINGS_IN_THREADS = """
import io, threading
from concurrent.futures import ThreadPoolExecutor
import psutil, gpuwb
from gpuwb.config.options import WatchOptions
from gpuwb.watcher.memory import give_back_memory
from gpuwb.workbench.handles.watch import Watch

def resident():
    give_back_memory()
    return psutil.Process().memory_info().rss

def read_listing(size):
    listing = b"x" * size
    together.wait()

# After this, glibc puts smaller blocks in its arenas.
large = b"x" * 20_000_000
del large
watch = Watch(gpuwb.connect()._connection, WatchOptions(duration=None, selector="none=such"), io.StringIO())
watch.stop.set()
watch.run()
before, together = resident(), threading.Barrier(6, timeout=60)
with ThreadPoolExecutor(6) as pool:
    list(pool.map(read_listing, [8_000_000] * 6))
print(resident() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's allocator")
def test_the_threads_of_an_endless_watch_give_back_the_listings_that_they_have_freed(wb):
    kept = int(subprocess.check_output([sys.executable, "-c", LISTINGS_IN_THREADS]))
    assert kept < 24_000_000, "of the 48 MB that were freed"
