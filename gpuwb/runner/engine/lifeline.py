"""What each of the runner's child processes does first."""

import ctypes
import os
import signal
import sys
import threading
import time
from typing import BinaryIO

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Ends this process when the runner ends, however it does."""
    # The kernel's signal also reaches a process that is stuck in a call which holds the interpreter's lock.
    if sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL) == 0:
        return
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def private_stdout() -> BinaryIO:
    """The pipe to the runner. From now on, whatever a library prints goes to standard error."""
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return pipe
