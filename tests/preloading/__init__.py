"""Starts commands, kernels, runners and simulated GPUs' workers by forking a process that has imported them already.

The suite starts thousands of them, and each would spend most of its life on imports. They are still real processes,
which run the same code. `PRELOAD=no make test` starts each in a new interpreter.
"""

import contextlib
import functools
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

from tests.preloading.client import ADDRESS, Forked, find_server, start_up_settings

WORKER, SUPERVISOR, KERNEL = "gpuwb.runner.engine.worker", "gpuwb.sandbox.supervisor", "ipykernel_launcher"
_HERE = Path(__file__).parent
_MAIN = [sys.executable, "-P", str(_HERE / "roles.py")]
_STARTING = threading.Lock()
_WRAPPER = """\
#!/bin/sh
exec "{python}" -S -P -c 'import sys; sys.path.append("{here}"); import client; client.stand_in_for("{name}")' "$@"
"""


def is_wanted():
    """An old kernel, or a container's seccomp profile, refuses the call by which a server follows its children."""
    try:
        os.close(os.pidfd_open(os.getpid()))
    except (AttributeError, OSError):
        return False
    return os.environ.get("PRELOAD") != "no"


@contextlib.contextmanager
def serving():
    """Gives the address at which the servers are to be had. Beside it are wrappers of `gpuwb` and `papermill`."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        for name in ("gpuwb", "papermill"):
            Path(folder, name).write_text(_WRAPPER.format(python=sys.executable, here=_HERE, name=name))
            Path(folder, name).chmod(0o700)
        # A socket's path has about 100 bytes at most, and the folder for temporary files may have more.
        opened = os.open(folder, os.O_PATH)
        address = f"/proc/{os.getpid()}/fd/{opened}/socket"
        listener.bind(address)
        listener.listen()
        threading.Thread(target=_hand_out, args=(listener, dict(os.environ)), daemon=True).start()
        yield address
        os.close(opened)


def _hand_out(listener, environment):
    settings, environment = start_up_settings(environment), tuple(environment.items())
    while True:
        with listener.accept()[0] as asking, contextlib.suppress(OSError, EOFError):
            kind, wanted = pickle.loads(asking.recv(1 << 20))
            socket.send_fds(asking, [b"."], [server_of(kind, environment).fileno()] if wanted == settings else [])


def turn_on(replace):
    """`replace` is called as `setattr` is."""
    import jupyter_client.launcher

    from gpuwb.runner.engine import child
    from gpuwb.sandbox import process

    replace(child, "subprocess", forking_workers(functools.partial(find_server, "worker")))
    replace(process, "subprocess", with_popen(_forking_supervisor))
    replace(jupyter_client.launcher, "Popen", _forking_kernel)


def wrappers():
    """The folder of the commands' wrappers, while preloading is on."""
    return Path(os.environ[ADDRESS]).parent if ADDRESS in os.environ else None


def with_popen(popen):
    """To stand for `subprocess` in one module."""
    return SimpleNamespace(**vars(subprocess) | {"Popen": popen})


def forking_workers(find):
    def popen(arguments, **options):
        # A fake driver is put on the module path, and the processor's worker wants threads of its own.
        is_simulated = "OMP_NUM_THREADS" in options["env"] and "FAKE_LIBRARIES" not in options["env"]
        if arguments[-1] == WORKER and is_simulated and (server := find(options["env"])):
            with server:
                return Forked(server, arguments, **options)
        return subprocess.Popen(arguments, **options)

    return with_popen(popen)


def _forking_kernel(arguments, **options):
    if arguments[0] == sys.executable and KERNEL in arguments and (server := find_server("command", options["env"])):
        with server:
            return Forked(server, arguments, **options)
    return subprocess.Popen(arguments, **options)


def _forking_supervisor(arguments, **options):
    """A sandbox's supervisor is started through roles.py, so that it forks its runners."""
    if SUPERVISOR in arguments:
        at = arguments.index(SUPERVISOR)
        arguments = [*arguments[: at - 3], *_MAIN, "supervisor", *arguments[at + 1 :]]
    return subprocess.Popen(arguments, **options)


def server_of(kind, environment):
    """It ends when this process does."""
    with _STARTING:
        return _started(kind, environment)[0]


@functools.cache
def _started(kind, environment):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-u", *_MAIN[1:], kind]
        environment = dict(environment, OPENBLAS_NUM_THREADS="1")
        return ours, subprocess.Popen(command, stdin=theirs, env=environment, cwd="/", start_new_session=True)
