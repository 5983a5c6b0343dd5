"""One container of a pod, through its starts, its ends and the waits between them."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpuwb.sandbox.kubelet import statuses
from gpuwb.sandbox.kubelet.specs import ContainerSpec
from gpuwb.sandbox.kubelet.statuses import Running, State, Terminated, Waiting, timestamp
from gpuwb.sandbox.process import Tethered

# A kubelet's back-off begins at 10 s, which is longer than a sandbox's user cares to wait.
_FIRST_BACK_OFF_S = 1.0
_LONGEST_BACK_OFF_S = 60.0


class Container:
    def __init__(self, spec: ContainerSpec, *, is_init: bool, restart_policy: str, logs: Path) -> None:
        self.spec, self.is_init, self._logs = spec, is_init, logs
        self.is_sidecar = is_init and spec.restart_policy == "Always"
        if self.is_sidecar:
            self._restart_policy = "Always"
        else:
            self._restart_policy = "OnFailure" if is_init and restart_policy == "Always" else restart_policy
        self.state: State = Waiting("ContainerCreating")
        self.gpus: list[int] = []
        self.process: Tethered | None = None
        self.starts = 0
        # While it waits: when to try again, on the monotonic clock.
        self.not_before = 0.0
        self._last: Terminated | None = None

    @property
    def is_running(self) -> bool:
        return isinstance(self.state, Running)

    @property
    def has_succeeded(self) -> bool:
        return isinstance(self.state, Terminated) and self.state.exit_code == 0

    @property
    def has_failed(self) -> bool:
        return isinstance(self.state, Terminated) and self.state.exit_code != 0

    @property
    def is_done(self) -> bool:
        """Whether it has ended and will not be started again."""
        restarts = self._restart_policy == "Always" or (self._restart_policy == "OnFailure" and self.has_failed)
        return isinstance(self.state, Terminated) and not restarts

    @property
    def lets_the_next_start(self) -> bool:
        return self.starts > 0 if self.is_sidecar else self.has_succeeded

    def log(self, start: int) -> Path:
        return self._logs / f"{self.spec.name}.{start}.log"

    def hold_back(self, reason: str, message: str, seconds: float) -> None:
        self.state, self.not_before = Waiting(reason, message), time.monotonic() + seconds

    def mark_running(self) -> None:
        self.starts += 1
        self.state = Running(timestamp())

    def follow(self, process: Tethered, on_end: Callable[[], None]) -> None:
        def wait() -> None:
            process.wait()
            on_end()

        self.process = process
        self.mark_running()
        threading.Thread(target=wait, daemon=True).start()

    def end(self, exit_code: int, message: str = "", reason: str | None = None) -> None:
        began = self.state.started_at if isinstance(self.state, Running) else timestamp()
        reason = reason or ("Error" if exit_code else "Completed")
        self.state, self.process = Terminated(exit_code, reason, began, timestamp(), message), None

    def fail_to_start(self, cause: str) -> None:
        self.mark_running()
        self.end(128, f"failed to start the container: {cause}", "StartError")

    def collect(self, message_file: Path, message_bytes: int) -> None:
        """Take note of the process's end, if it has ended."""
        exit_code = self.process.poll() if self.process else None
        if exit_code is None:
            return
        message = _tail(message_file, statuses.MESSAGE_BYTES)
        if not message and exit_code and self.spec.termination_message_policy == "FallbackToLogsOnError":
            lines = _tail(self.log(self.starts), statuses.LOG_FALLBACK_BYTES).splitlines(keepends=True)
            message = "".join(lines[-statuses.LOG_FALLBACK_LINES :])
        self.end(exit_code, message.encode()[:message_bytes].decode(errors="ignore"))

    def restart_if_due(self) -> None:
        if isinstance(self.state, Terminated) and not self.is_done:
            self._last = self.state
            pause = min(_FIRST_BACK_OFF_S * 2 ** min(self.starts - 1, 10), _LONGEST_BACK_OFF_S)
            self.hold_back("CrashLoopBackOff", f"back-off {pause:.0f}s restarting container={self.spec.name}", pause)

    def stop(self, *, forcibly: bool) -> None:
        if self.process and forcibly:
            self.process.kill()
        elif self.process:
            self.process.terminate()
        elif self.is_running:
            self.end(143)
        elif isinstance(self.state, Waiting) and self._last:
            self.state, self._last = self._last, None
        elif isinstance(self.state, Waiting) and self.state.reason != "PodInitializing":
            self.state = statuses.UNKNOWN_END

    def status(self) -> dict[str, Any]:
        restarts = max(self.starts - 1, 0)
        return statuses.container_status(self.spec.name, self.spec.image, self.state, self._last, restarts)


def _tail(path: Path, size: int) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - size, 0))
            return file.read(size).decode(errors="ignore")
    except OSError:
        return ""
