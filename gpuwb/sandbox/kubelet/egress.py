"""What the API server reaches when it connects to a node or a pod: containers' logs, and the exporters' pages."""

import contextlib
import select
import ssl
from collections import deque
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer
from typing import Any, BinaryIO
from urllib.parse import parse_qsl, unquote, urlsplit

from gpuwb.sandbox.kubelet.agent import Agent
from gpuwb.sandbox.kubelet.container import Container
from gpuwb.sandbox.kubelet.exporters import EXPORTERS
from gpuwb.sandbox.kubelet.machine import Machine
from gpuwb.sandbox.kubelet.nodes import KUBELET_PORT
from gpuwb.sandbox.kubelet.statuses import Waiting
from gpuwb.sandbox.layout import Layout, socket_address

_FOLLOW_S = 0.1


class EgressServer(ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, layout: Layout, agent: Agent) -> None:
        self.agent = agent
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(layout.certificate, layout.key)
        with socket_address(layout.egress_socket) as address:
            super().__init__(address, _Tunnel)


class _Handler(BaseHTTPRequestHandler):
    server: EgressServer

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""

    def answer(self, status: HTTPStatus, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.end_headers()
        self.wfile.write(body)


class _Tunnel(_Handler):
    def do_CONNECT(self) -> None:
        address, _, port = self.path.rpartition(":")
        run = self.server.agent.pod_at(address)
        # The client may leave at any moment.
        with contextlib.suppress(OSError):
            if run is None and port == str(KUBELET_PORT):
                self.answer(HTTPStatus.OK)
                with self.server.tls.wrap_socket(self.connection.dup(), server_side=True) as secured:
                    _Kubelet(secured, self.client_address, self.server)
            elif run and run.is_serving and EXPORTERS[run.machine.vendor].listens(run.pod, port):
                self.answer(HTTPStatus.OK)
                _Metrics(run.machine, self)
            else:
                self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, "connection refused")


class _Metrics(_Handler):
    def __init__(self, machine: Machine, tunnel: _Tunnel) -> None:
        self._machine = machine
        super().__init__(tunnel.connection, tunnel.client_address, tunnel.server)

    def do_GET(self) -> None:
        if urlsplit(self.path).path == "/metrics":
            self.answer(HTTPStatus.OK, EXPORTERS[self._machine.vendor].page(self._machine))
        else:
            self.answer(HTTPStatus.NOT_FOUND, b"404 page not found\n")


class _Kubelet(_Handler):
    # Chunks, so that the API server can tell a log's end from a broken connection.
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        self.close_connection = True
        url = urlsplit(self.path)
        match unquote(url.path).split("/"):
            case ["", "containerLogs", namespace, pod, name] if run := self.server.agent.pod_named(namespace, pod):
                container = next(container for container in run.containers if container.spec.name == name)
                self._send_log(container, dict(parse_qsl(url.query)))
            case _:
                self._begin(HTTPStatus.NOT_FOUND)
        self.wfile.write(b"0\r\n\r\n")

    def _send_log(self, container: Container, options: dict[str, str]) -> None:
        is_previous = options.get("previous") == "true"
        start = container.starts - (is_previous and not isinstance(container.state, Waiting))
        if start < 1:
            self._begin(HTTPStatus.BAD_REQUEST)
            why = "has no previous run" if is_previous else "is waiting to start"
            self._send(f'container "{container.spec.name}" {why}'.encode())
            return
        self._begin(HTTPStatus.OK)
        if not container.log(start).exists():
            return
        with container.log(start).open("rb") as log:
            lines = int(options["tailLines"]) if "tailLines" in options else None
            limit = int(options["limitBytes"]) if "limitBytes" in options else None
            self._send(b"".join(deque(log, lines))[:limit])
            if options.get("follow") == "true" and not limit:
                self._follow(container, start, log)

    def _follow(self, container: Container, start: int, log: BinaryIO) -> None:
        while container.starts == start and (process := container.process) and process.poll() is None:
            # The client sends nothing more, so the socket is readable only once it has left.
            if select.select([self.connection], [], [], _FOLLOW_S)[0]:
                return
            self._send(log.read())
        self._send(log.read())

    def _begin(self, status: HTTPStatus) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()

    def _send(self, data: bytes) -> None:
        if data:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
