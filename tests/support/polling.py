"""Polling with a deadline."""

import time

DEFAULT_TIMEOUT_SECONDS = 120


def wait_until(condition, timeout_seconds=DEFAULT_TIMEOUT_SECONDS, poll_interval_seconds=0.05):
    """Call `condition` until its result is truthy, and return that result. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() >= deadline:
            name = getattr(condition, "__qualname__", repr(condition))
            raise AssertionError(f"{name} was still false after timeout_seconds={timeout_seconds}")
        time.sleep(poll_interval_seconds)
    return result
