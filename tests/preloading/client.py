"""Asking a fork server for a process. Each command's wrapper imports this, so it imports little."""

import contextlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading

# Where the test's process hands out its servers.
ADDRESS = "PRELOADED_AT"
_STREAMS = ("stdin", "stdout", "stderr")


def start_up_settings(environment):
    """The variables that an interpreter reads as it starts, and that a fork therefore cannot be given."""
    return sorted(pair for pair in environment.items() if pair[0].startswith(("PYTHON", "LC_", "LANG", "TZ")))


def find_server(kind, environment):
    """None if there is none that suits."""
    if ADDRESS not in environment:
        return None
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as asking:
        asking.connect(environment[ADDRESS])
        asking.send(pickle.dumps((kind, start_up_settings(environment))))
        files = socket.recv_fds(asking, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]
    return socket.socket(fileno=files[0]) if files else None


class Forked:
    """As much of a Popen as gpuwb and Jupyter use. It always leads a new session."""

    def __init__(self, server, arguments, *, env, cwd=None, pass_fds=(), **options):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._news, self._lock, self.returncode = ours, threading.Lock(), None
        with contextlib.ExitStack() as stack:
            stack.enter_context(theirs)
            streams = [self._stream(name, options.get(name), stack) for name in _STREAMS]
            request = pickle.dumps((arguments, dict(env), cwd or os.getcwd(), [0, 1, 2, *pass_fds]))  # noqa: PTH109
            socket.send_fds(server, [request], [theirs.fileno(), *streams, *pass_fds])
        self.pid = int(ours.recv(32))

    def _stream(self, name, wanted, stack):
        setattr(self, name, None)
        if wanted is None:
            return _STREAMS.index(name)
        if wanted == subprocess.DEVNULL:
            theirs = os.open(os.devnull, os.O_RDWR)
        elif wanted == subprocess.PIPE:
            reading, writing = os.pipe()
            theirs, ours, mode = (reading, writing, "wb") if name == "stdin" else (writing, reading, "rb")
            setattr(self, name, os.fdopen(ours, mode, buffering=0))
        else:
            return wanted.fileno()
        stack.callback(os.close, theirs)
        return theirs

    def _has_news(self, timeout):
        waiting = select.poll()
        waiting.register(self._news, select.POLLIN)
        return waiting.poll(timeout and 1000 * timeout)

    def poll(self):
        with self._lock:
            if self.returncode is None and self._has_news(0):
                self.returncode = int(self._news.recv(32) or -signal.SIGKILL)
        return self.returncode

    def wait(self, timeout=None):
        if not self._has_news(timeout):
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._news.close()


def stand_in_for(name):
    """Runs an installed command with this process's arguments and streams, and ends as it does."""
    arguments = [os.path.join(os.path.dirname(sys.executable), name), *sys.argv[1:]]  # noqa: PTH118, PTH120
    if (server := find_server("command", os.environ)) is None:
        os.execv(arguments[0], arguments)
    process = Forked(server, arguments, env=os.environ)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(process.pid, number))
    status = process.wait()
    os._exit(status if status >= 0 else 128 - status)
