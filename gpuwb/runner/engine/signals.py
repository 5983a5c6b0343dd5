"""Being told to stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence


@contextlib.contextmanager
def on_stop_signals(
    action: Callable[[], object], numbers: Sequence[int] = (signal.SIGINT, signal.SIGTERM)
) -> Iterator[None]:
    """Within the block, these signals call `action` and nothing more. Only the main thread gets signals."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, lambda *_: action()) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
