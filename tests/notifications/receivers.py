"""Receivers on loopback. Each holds what it is sent to its service's published format."""

import contextlib
import json
import socket
import threading
import time
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

SECRET = "s3cr3t-T0KEN"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _check_cloud_event(body, headers):
    assert headers["Content-Type"] == "application/cloudevents+json"
    assert body["specversion"] == "1.0"
    assert all(isinstance(body[key], str) and body[key] for key in ("id", "source", "type"))
    assert datetime.fromisoformat(body["time"]).tzinfo
    assert {"node", "gpu", "uuid", "reason", "next_step"} <= body["data"].keys()
    assert int(headers["Content-Length"]) <= 64 << 10


def _check_slack(body, headers):
    assert headers["Content-Type"] == "application/json"
    assert 0 < len(body["text"]) <= 40_000
    assert not {"<", ">"} & set(body["text"])


def _check_pagerduty(body, headers):
    assert headers["Content-Type"] == "application/json"
    assert body["routing_key"] == SECRET
    assert 0 < len(body["dedup_key"]) <= 255
    assert body["event_action"] in ("trigger", "resolve")
    if body["event_action"] == "trigger":
        assert 0 < len(body["payload"]["summary"]) <= 1024
        assert body["payload"]["source"]
        assert body["payload"]["severity"] in ("critical", "error", "warning", "info")


_CHECKS = {"hook": _check_cloud_event, "slack": _check_slack, "pagerduty": _check_pagerduty, "am": lambda *_: None}


class Message(NamedTuple):
    node: str
    gpu: int | None
    # `opened` or `closed`.
    news: str
    id: str


class Receivers(ThreadingHTTPServer):
    def __init__(self, answer_after_s=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.base = f"http://127.0.0.1:{self.server_port}"
        self.hook, self.slack = f"{self.base}/hook/{SECRET}", f"slack+{self.base}/slack/{SECRET}"
        self.pagerduty = f"pagerduty://{SECRET}"
        self.taken, self.asked = [], []
        # A late answer leaves time to kill a sender whose message has arrived.
        self.answer_after_s = answer_after_s
        # A status and headers with which to refuse.
        self.refusal = None
        self.may_answer = threading.Event()
        self.may_answer.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.may_answer.set()
        self.shutdown()
        self.server_close()

    def got(self, service, about=""):
        found = [(body, headers) for name, body, headers in list(self.taken) if name == service]
        for body, headers in found:
            _CHECKS[service](body, headers)
        return [body for body, _ in found if about in json.dumps(body)]

    def messages(self, about=""):
        events = ((event["type"].removeprefix("gpuwb.failure."), event) for event in self.got("hook", about))
        return [Message(event["data"]["node"], event["data"]["gpu"], news, event["id"]) for news, event in events]

    def types(self, node):
        return [message.news for message in self.messages(node)]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        # The sender may be killed part-way. A message that is cut off has not been received.
        with contextlib.suppress(ConnectionError, json.JSONDecodeError):
            self._take(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _take(self, body):
        self.server.asked.append(self.path)
        status, headers = self.server.refusal or (202, {})
        if not self.server.may_answer.is_set():
            self.server.may_answer.wait(60)
            return
        if status == 202:
            self.server.taken.append((self.path.split("/")[1], body, self.headers))
        time.sleep(self.server.answer_after_s)
        self.send_response(status)
        for pair in headers.items():
            self.send_header(*pair)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receivers(monkeypatch):
    with Receivers() as server:
        monkeypatch.setenv("GPUWB_PAGERDUTY_URL", f"{server.base}/pagerduty")
        yield server
