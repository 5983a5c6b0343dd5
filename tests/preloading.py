"""Starts runners and simulated GPUs' workers by forking a process that has imported them already.

The suite starts two thousand of them, and each would spend most of its life on imports. They are still real processes,
which run the same code. `PRELOAD=no make test` starts each in a new interpreter, as `gpuwb sandbox up` does.
"""

import contextlib
import fcntl
import functools
import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

_WORKER, _SUPERVISOR = "gpuwb.runner.engine.worker", "gpuwb.sandbox.supervisor"
_OF_WORKERS = (_WORKER, "gpuwb.devices.sim", "gpuwb.devices.sim_machine")
_OF_RUNNERS = ("gpuwb.cli.main", "gpuwb.runner.modes.job", "gpuwb.runner.modes.pre_start", "gpuwb.sandbox.reaper")
_OWN_COMMAND = [sys.executable, "-P", __file__]
_STARTING = threading.Lock()


def turn_on(monkeypatch):
    if hasattr(os, "pidfd_open") and os.environ.get("PRELOAD") != "no":
        server = functools.partial(server_of, "worker", os.environ.get("PYTHONPATH", ""))
        monkeypatch.setattr("gpuwb.runner.engine.child.subprocess", forking_workers(server))
        monkeypatch.setattr("gpuwb.sandbox.process.subprocess", with_popen(forking_supervisor))


class Forked:
    """As much of a Popen as gpuwb uses. It always leads a new session."""

    def __init__(self, server, arguments, *, env, cwd=None, pass_fds=(), **options):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._news, self._lock, self.returncode = ours, threading.Lock(), None
        with contextlib.ExitStack() as stack:
            stack.enter_context(theirs)
            streams = [self._stream(name, options[name], stack) for name in ("stdin", "stdout", "stderr")]
            request = pickle.dumps((arguments, dict(env), cwd or os.getcwd(), [0, 1, 2, *pass_fds]))  # noqa: PTH109
            socket.send_fds(server, [request], [theirs.fileno(), *streams, *pass_fds])
        self.pid = int(ours.recv(32))

    def _stream(self, name, wanted, stack):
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

    def __del__(self):
        self._news.close()


def with_popen(popen):
    """To stand for `subprocess` in one module."""
    return SimpleNamespace(**vars(subprocess) | {"Popen": popen})


def forking_workers(server):
    def popen(arguments, **options):
        # A fake driver is put on the module path, and the processor's worker wants threads of its own.
        is_simulated = "OMP_NUM_THREADS" in options["env"] and "FAKE_LIBRARIES" not in options["env"]
        if arguments[-1] == _WORKER and is_simulated:
            return Forked(server(), arguments, **options)
        return subprocess.Popen(arguments, **options)

    return with_popen(popen)


def forking_supervisor(arguments, **options):
    """A sandbox's supervisor is started through this file, so that it forks its runners."""
    if _SUPERVISOR in arguments:
        at = arguments.index(_SUPERVISOR)
        arguments = [*arguments[: at - 3], *_OWN_COMMAND, "supervisor", *arguments[at + 1 :]]
    return subprocess.Popen(arguments, **options)


def server_of(kind, module_path):
    """It ends when this process does."""
    with _STARTING:
        return _started(kind, module_path)[0]


@functools.cache
def _started(kind, module_path):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        environment = os.environ | {"PYTHONPATH": module_path, "OPENBLAS_NUM_THREADS": "1"}
        server = subprocess.Popen(
            [sys.executable, "-u", *_OWN_COMMAND[1:], kind], stdin=theirs, env=environment, start_new_session=True
        )
    return ours, server


def _serve(requests):
    """Returns only in a child, with its arguments."""
    children = {}
    while True:
        ready = select.select([requests, *children], [], [])[0][0]
        if ready in children:
            pid, news = children.pop(ready)
            with news, contextlib.suppress(OSError):
                news.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os.close(ready)
            continue
        request, files, _, _ = socket.recv_fds(requests, 1 << 20, 8)
        if not request:
            os._exit(0)
        news = socket.socket(fileno=files.pop(0))
        if pid := os.fork():
            children[os.pidfd_open(pid)] = pid, news
            for file in files:
                os.close(file)
            continue
        os.setsid()
        news.send(b"%d" % os.getpid())
        for one in (requests, news, *(news for _, news in children.values())):
            one.detach()
        return _become(*pickle.loads(request), files)


def _become(arguments, environment, folder, numbers, files):
    top = max(numbers) + 1
    for number, file in zip(numbers, [fcntl.fcntl(file, fcntl.F_DUPFD, top) for file in files], strict=True):
        os.dup2(file, number)
    for number in {*map(int, os.listdir("/proc/self/fd"))} - {*numbers}:  # noqa: PTH208
        with contextlib.suppress(OSError):
            os.close(number)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    return arguments


def _work(requests):
    _serve(requests)
    sys.modules[_WORKER].main()
    os._exit(0)


def _reap_a_runner(requests):
    """As `python reaper.py PARENT PIPE python ... -c SCRIPT ARGUMENTS` would."""
    reaper, arguments = sys.modules["gpuwb.sandbox.reaper"], _serve(requests)
    pipe, *command = arguments[arguments.index(sys.executable, 1) - 1 :]

    def fork(*_, setsigmask, **__):
        if pid := os.fork():
            return pid
        os.close(int(pipe))
        os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, setsigmask)
        raise _IsRunner

    reaper.os = SimpleNamespace(**vars(os) | {"posix_spawn": fork})
    with contextlib.suppress(_IsRunner):
        os._exit(reaper.main(os.getppid(), int(pipe), command))
    _run(command[command.index("-c") + 1 :])


class _IsRunner(Exception):
    pass


def _run(script_and_arguments):
    # Now, since a process may not fork once it has threads.
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not os.fork():
        ours.close()
        _work(theirs)
    theirs.close()
    sys.modules["gpuwb.runner.engine.child"].subprocess = forking_workers(lambda: ours)
    sys.argv = script_and_arguments
    exec(script_and_arguments[0], {})


def _supervise():
    from gpuwb.sandbox import process

    def popen(arguments, **options):
        module_path = options["env"].get("PYTHONPATH", "") if options["env"] else ""
        if "absent-modules" in module_path and "check" in arguments and "-c" in arguments:
            return Forked(server_of("runner", module_path), arguments, **options)
        return subprocess.Popen(arguments, **options)

    process.subprocess = with_popen(popen)
    runpy.run_module(_SUPERVISOR, run_name="__main__")


if __name__ == "__main__":
    if (role := sys.argv.pop(1)) == "supervisor":
        _supervise()
    else:
        for name in _OF_WORKERS + _OF_RUNNERS * (role == "runner"):
            importlib.import_module(name)
        gc.freeze()
        (_reap_a_runner if role == "runner" else _work)(socket.socket(fileno=os.dup(0)))
