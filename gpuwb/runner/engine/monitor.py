"""Reads a GPU's sensors from inside its worker, where a stalled driver holds up neither the load nor the run."""

import queue
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from gpuwb.devices.sensors import AbsentSensors, Sensors
from gpuwb.model.recipes.actions import Measures
from gpuwb.model.results.records import Counters, Link
from gpuwb.runner.engine.messages import Heartbeat, Reply, Request

MOST_SAMPLES = 120
_LEAST_INTERVAL_S = 0.25
_HEARTBEAT_S = 1.0
_AS_IT_RUNS = ("generation", "width", "uplink_generation", "uplink_width")


class Monitor:
    def __init__(
        self,
        open_sensors: Callable[[], Sensors],
        now: Callable[[], float],
        send: Callable[[Reply], None],
        patience_s: float,
        *,
        may_stall: bool,
    ) -> None:
        self._now, self._send, self._patience_s = now, send, patience_s
        self._sensors: Sensors = AbsentSensors("the driver could not be asked")
        self._jobs: queue.Queue[Callable[[], None]] | None = queue.Queue() if may_stall else None
        self._stalled = False
        self._began = self._next_sample = self._interval = self._next_heartbeat = 0.0
        self._watches_link = False
        self.link: Link | None = None
        if self._jobs:
            threading.Thread(target=_serve, args=(self._jobs,), daemon=True).start()
        self._submit(lambda: setattr(self, "_sensors", open_sensors()))

    def begin(self, request: Request) -> None:
        self._began = self._next_sample = self._now()
        self._interval = max(_LEAST_INTERVAL_S, request.seconds / MOST_SAMPLES)
        self._watches_link, self.link = request.action.measures(Measures.PCIE_LINK), None

    def elapsed_s(self) -> float:
        return round(self._now() - self._began, 2)

    def observe(self) -> None:
        """Takes a sample if one is due. It never waits for the driver."""
        if time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + _HEARTBEAT_S
            self._send(Heartbeat())
        if self._now() >= self._next_sample and not self._is_busy():
            self._next_sample = self._now() + self._interval
            self._submit(self._sample)

    def counters(self) -> Counters:
        answers: queue.SimpleQueue[Counters] = queue.SimpleQueue()
        # Once the driver has stalled, no more time is spent on it until it has answered.
        if not (self._stalled and self._is_busy()):
            self._submit(lambda: answers.put(self._sensors.counters()))
            try:
                counters = answers.get(timeout=self._patience_s)
                self._stalled = False
                return counters
            except queue.Empty:
                self._stalled = True
        return Counters(stalled=True, unread={"all": f"the driver did not answer within {self._patience_s:g} s"})

    def _sample(self) -> None:
        self._send(Heartbeat(self._sensors.sample(self.elapsed_s())))
        if self._watches_link:
            # A link slows down whenever it is idle, so the best reading is the one that counts.
            link, best = self._sensors.link(), self.link or Link()
            most = {name: max(getattr(link, name) or 0, getattr(best, name) or 0) or None for name in _AS_IT_RUNS}
            self.link = replace(link, **most)

    def _is_busy(self) -> bool:
        return bool(self._jobs and self._jobs.unfinished_tasks)

    def _submit(self, job: Callable[[], None]) -> None:
        if self._jobs:
            self._jobs.put(job)
        else:
            job()


def _serve(jobs: queue.Queue[Callable[[], None]]) -> None:
    while True:
        jobs.get()()
        jobs.task_done()
