"""A child process that the runner can always walk away from: every wait on it has a deadline."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

_POLL_S = 0.1
# A process stuck inside a driver ignores even SIGKILL.
_DEATH_PATIENCE_S = 3.0
_KEPT_ERROR_BYTES = 4096


class Silence(Exception):
    """The deadline passed, or the run was stopped, before the child answered."""


class Death(Exception):
    """The child ended. The message says how."""


class Child:
    """Linux ties a child's death signal to the thread that started it, so that thread must outlive it."""

    def __init__(self, module: str, environment: Mapping[str, str], stop: threading.Event) -> None:
        self._stop = stop
        self._process = subprocess.Popen(
            # -P keeps a stray numpy.py in the user's folder out of the child.
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, **environment},
            start_new_session=True,
        )
        assert self._process.stdin
        assert self._process.stdout
        assert self._process.stderr
        self._requests, self._replies, self._errors = self._process.stdin, self._process.stdout, self._process.stderr
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._replies, selectors.EVENT_READ)
        self._selector.register(self._errors, selectors.EVENT_READ)
        self._unread = b""
        self._error_tail = b""

    def send(self, line: bytes) -> None:
        # A dead child is found out by the next `receive`.
        with contextlib.suppress(BrokenPipeError):
            self._requests.write(line + b"\n")

    def receive(self, deadline: float) -> bytes:
        while b"\n" not in self._unread:
            if self._stop.is_set() or time.monotonic() >= deadline:
                raise Silence
            # A grandchild can hold the pipes open after the child has gone.
            ended = self._process.poll() is not None
            if not self._read_ready() and ended:
                raise Death(self._epitaph())
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def kill(self) -> bool:
        """Kills its whole process group, and says whether the child has gone."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._selector.close()
        for pipe in (self._requests, self._replies, self._errors):
            pipe.close()
        try:
            self._process.wait(0.5 if self._stop.is_set() else _DEATH_PATIENCE_S)
        except subprocess.TimeoutExpired:
            return False
        return True

    def _read_ready(self) -> bool:
        ready = self._selector.select(_POLL_S)
        for key, _ in ready:
            data = os.read(key.fd, 1 << 16)
            if not data:
                self._selector.unregister(key.fileobj)
            elif key.fileobj is self._replies:
                self._unread += data
            else:
                self._error_tail = (self._error_tail + data)[-_KEPT_ERROR_BYTES:]
        return bool(ready)

    def _epitaph(self) -> str:
        status = self._process.returncode
        how = f"exited with status {status}" if status >= 0 else f"died of signal {-status}"
        if status < 0 and (meaning := signal.strsignal(-status)):
            how += f" ({meaning})"
        last_words = self._error_tail.decode(errors="replace").strip().splitlines()
        return f"{how}: {last_words[-1].strip()[:300]}" if last_words else how
