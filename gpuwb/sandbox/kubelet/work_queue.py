"""A pool of threads that works on each item when it is due, and never on one item twice at once."""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

_AFTER_A_BUG_S = 5.0


class WorkQueue(Generic[T]):
    """`work` returns when its item is due again, on the monotonic clock, or None."""

    def __init__(self, work: Callable[[T], float | None], threads: int) -> None:
        self._work = work
        self._due: dict[T, float] = {}
        # An entry that disagrees with `_due` is out of date.
        self._heap: list[tuple[float, int, T]] = []
        self._order = itertools.count()
        self._in_hand: set[T] = set()
        self._changed = threading.Condition()
        for _ in range(threads):
            threading.Thread(target=self._serve, daemon=True).start()

    def add(self, item: T, when: float | None = None) -> None:
        when = time.monotonic() if when is None else when
        with self._changed:
            self._due[item] = min(when, self._due.get(item, when))
            heapq.heappush(self._heap, (self._due[item], next(self._order), item))
            self._changed.notify()

    def _take(self) -> T:
        with self._changed:
            while True:
                pause = self._heap[0][0] - time.monotonic() if self._heap else None
                if pause is None or pause > 0:
                    self._changed.wait(pause)
                    continue
                when, _, item = heapq.heappop(self._heap)
                if self._due.get(item) == when and item not in self._in_hand:
                    del self._due[item]
                    self._in_hand.add(item)
                    # This thread may have been the only one waiting for the next entry's time.
                    self._changed.notify()
                    return item

    def _serve(self) -> None:
        while True:
            item = self._take()
            try:
                again = self._work(item)
            except Exception:
                logging.exception("the work on %s failed", item)
                again = time.monotonic() + _AFTER_A_BUG_S
            with self._changed:
                self._in_hand.remove(item)
                for when in filter(None, (again, self._due.get(item))):
                    self.add(item, when)
