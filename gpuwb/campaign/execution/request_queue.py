"""A driver's requests: sent from a pool of threads, with their outcomes taken on the driver's own."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from gpuwb.cluster.client.api import ApiError
from gpuwb.errors import ClusterError, GpuwbError

T = TypeVar("T")
_log = logging.getLogger(__name__)

# An attribute of the log record that says that the API server is away.
OUTAGE = "is_outage"

_THREADS = 8


class RequestQueue:
    def __init__(self, later: Callable[[Callable[[], None]], None]) -> None:
        self._later, self._pool = later, ThreadPoolExecutor(_THREADS)
        self.in_flight = 0
        self._failure: GpuwbError | None = None
        self._failing_since: float | None = None
        self.problem: GpuwbError | None = None

    @property
    def is_full(self) -> bool:
        """Whether every thread has a request, and one more to go on with."""
        return self.in_flight >= 2 * _THREADS

    def send(self, request: Callable[[], T], then: Callable[[T], object], otherwise: Callable[[], object]) -> None:
        """`otherwise` is called when the server was away, and the request is worth making again."""

        def finished(future: Future[T]) -> None:
            self.in_flight -= 1
            try:
                outcome = future.result()
            except ClusterError as error:
                if _is_final(error):
                    raise
                self._failure = error
                otherwise()
            else:
                self._failure = None
                then(outcome)

        self.in_flight += 1
        self._pool.submit(request).add_done_callback(lambda future: self._later(lambda: finished(future)))

    def insist(self, what: str, request: Callable[[], object]) -> None:
        """For a secondary request: it is retried until it succeeds, and a refusal is only a warning."""

        def best_effort() -> None:
            try:
                request()
            except ApiError as error:
                if not error.is_final:
                    raise
                _log.warning("cannot %s: %s", what, error)

        self.send(best_effort, lambda _: None, lambda: self.insist(what, request))

    def outage(self, watch_problem: GpuwbError | None, patience_s: float) -> GpuwbError | None:
        """The error for which to give up, if it has come to that."""
        problem = self.problem = watch_problem or self._failure
        if problem is None:
            self._failing_since = None
            return None
        if self._failing_since is None:
            _log.warning("%s; trying again", problem, extra={OUTAGE: True})
            self._failing_since = time.monotonic()
        is_over = _is_final(problem) or time.monotonic() - self._failing_since > patience_s
        return problem if is_over else None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _is_final(error: Exception) -> bool:
    return isinstance(error, ApiError) and error.is_final
