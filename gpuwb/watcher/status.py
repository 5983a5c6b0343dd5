"""A watcher's /healthz and /metrics."""

import socket
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuwb.errors import UsageError
from gpuwb.health.rules.findings import State
from gpuwb.model.results.verdicts import Verdict
from gpuwb.watcher.loop import Poll, Watcher

# A poll may spend this long on an API server that is away.
_SLOWEST_POLL_S = 300
_CLIENT_PATIENCE_S = 30


class Status(Collector):
    """/healthz says whether the loop turns. A lost API server shows in the metrics: a restart would not fix it."""

    def __init__(self, watcher: Watcher, interval_s: float) -> None:
        self._watcher, self._patience_s = watcher, 3 * interval_s + _SLOWEST_POLL_S
        self._poll, self._polled, self._succeeded = Poll(), time.monotonic(), 0.0

    def update(self, poll: Poll) -> None:
        self._polled = time.monotonic()
        if poll.has_health:
            self._poll, self._succeeded = poll, time.time()

    @property
    def is_alive(self) -> bool:
        return time.monotonic() - self._polled < self._patience_s

    def collect(self) -> Iterator[Metric]:
        poll, watcher = self._poll, self._watcher
        states = Counter(gpu.health.state.value for node in poll.statuses for gpu in node.gpus)
        yield _family(GaugeMetricFamily("gpuwb_gpus", "GPUs by health.", labels=["state"]), State, states)
        tests = CounterMetricFamily("gpuwb_tests", "Finished automatic tests, by verdict.", labels=["verdict"])
        yield _family(
            tests, (verdict for verdict in Verdict if verdict is not Verdict.NOT_APPLICABLE), watcher.verdicts
        )
        for name, meaning, value in (
            ("tests_running", "Automatic tests under way.", len(watcher.running)),
            ("nodes_waiting", "Nodes with a GPU that needs a test and cannot have it yet.", len(poll.waiting)),
            ("nodes_held_back", "Nodes left untested because too many turned unhealthy at once.", len(poll.held_back)),
            (
                "config_broken",
                "1 while the configuration is broken and the last good one is used.",
                bool(watcher.config_error),
            ),
            ("last_poll_timestamp_seconds", "When health was last read.", self._succeeded),
        ):
            yield GaugeMetricFamily(f"gpuwb_{name}", meaning, float(value))


def _family(family: GaugeMetricFamily | CounterMetricFamily, labels: Iterable[str], counts: Counter[str]) -> Metric:
    for label in map(str, labels):
        family.add_metric([label], counts[label])
    return family


class _Ipv6Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6

    def server_bind(self) -> None:
        self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()


def serve(status: Status, address: str) -> ThreadingHTTPServer:
    """At HOST:PORT, or at PORT on loopback."""
    host, _, port = address.rpartition(":")
    # A kubelet probes the pod's own address, which may be of either family.
    host = "::" if host == "0.0.0.0" and socket.has_dualstack_ipv6() else host.strip("[]") or "127.0.0.1"
    registry = CollectorRegistry()
    registry.register(status)
    ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        # Or each client that connects and says nothing would hold a thread for ever.
        timeout = _CLIENT_PATIENCE_S

        def do_GET(self) -> None:
            path, code, body = self.path.partition("?")[0], 404, b"not found\n"
            if path == "/metrics":
                code, body = 200, generate_latest(registry)
            elif path == "/healthz":
                code, body = (200, b"ok\n") if status.is_alive else (503, b"the loop has stalled\n")
            self.send_response(code)
            self.send_header("Content-Type", CONTENT_TYPE_LATEST)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes would fill the log."""

    try:
        server = (_Ipv6Server if ":" in host else ThreadingHTTPServer)((host, int(port)), Handler)
    except (OSError, ValueError, OverflowError) as error:
        raise UsageError(f"cannot listen on {address}: {error}") from error
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
