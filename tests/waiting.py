import time


def wait_for(condition, timeout=60):
    """The first true value of `condition()`; fails the test at the deadline."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still not true after {timeout} s: {condition}"
        time.sleep(min(0.02 + waited / 10, 0.25))
    return value
