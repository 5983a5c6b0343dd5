"""A fork server: each child takes on the streams, environment and folder of the request that it answers."""

import contextlib
import fcntl
import os
import pickle
import select
import signal
import socket


def serve(requests):
    """Returns only in a child, with its arguments. It ends once nobody can ask, and a child once nobody waits."""
    children, awaited = {}, {}
    while True:
        ready = select.select([requests, *children, *awaited], [], [])[0][0]
        if ready in awaited:
            _hang_up(awaited.pop(ready))
            continue
        if ready in children:
            pid, news = children.pop(ready)
            awaited.pop(news, None)
            with news, contextlib.suppress(OSError):
                news.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os.close(ready)
            continue
        request, files, _, _ = socket.recv_fds(requests, 1 << 20, 8)
        if not request:
            for pid in awaited.values():
                _hang_up(pid)
            os._exit(0)
        news = socket.socket(fileno=files.pop(0))
        if pid := os.fork():
            children[os.pidfd_open(pid)], awaited[news] = (pid, news), pid
            for file in files:
                os.close(file)
            continue
        os.setsid()
        news.send(b"%d" % os.getpid())
        for one in (requests, news, *(news for _, news in children.values())):
            one.detach()
        return _become(*pickle.loads(request), files)


def _hang_up(pid):
    """On this signal a command ends its kernel, and a pod's reaper its whole tree."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGHUP)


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
