"""Lets a machine's GPUs start an action together, take turns, or end an iteration together."""

import math
import threading
import time
from collections.abc import Iterable

# A place in the run. Later places compare greater.
Point = tuple[int, ...]

_POLL_S = 0.1


class Barrier:
    def __init__(self, members: Iterable[int], patience_s: float, stop: threading.Event) -> None:
        self._last_heard = dict.fromkeys(members, time.monotonic())
        self._reached: dict[int, Point] = dict.fromkeys(self._last_heard, ())
        self._patience_s, self._stop = patience_s, stop
        self._changed = threading.Condition()
        self._held: dict[Point, list[int]] = {}

    def heard_from(self, member: int) -> None:
        with self._changed:
            self._last_heard[member] = time.monotonic()

    def leave(self, member: int) -> None:
        with self._changed:
            del self._last_heard[member], self._reached[member]
            self._changed.notify_all()

    def meet(self, point: Point, member: int, *, even_the_silent: bool = False) -> list[int]:
        """Waits for every member that is behind and still shows life, and gives those who came in time."""
        patience_s = math.inf if even_the_silent else self._patience_s
        with self._changed:
            self._reached[member] = point
            while point not in self._held:
                self._last_heard[member] = now = time.monotonic()
                behind = [other for other, reached in self._reached.items() if reached < point]
                if self._stop.is_set() or all(now - self._last_heard[other] >= patience_s for other in behind):
                    self._held[point] = sorted(other for other, reached in self._reached.items() if reached == point)
                    self._changed.notify_all()
                else:
                    self._changed.wait(_POLL_S)
            self._last_heard[member] = time.monotonic()
            return self._held[point]
