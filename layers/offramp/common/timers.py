"""Background actions and timeouts."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class DeadlineExceeded(BaseException):
    """Raised by `enforce_timeout`. Not an `Exception`, so that no library's retry loop catches it."""


def start_in_background(action: Callable[[], T]) -> Future[T]:
    """Call `action` in a daemon thread. Unlike an executor's thread, one that hangs does not delay the exit."""
    future: Future[T] = Future()

    def run_action() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_action, daemon=True).start()
    return future


@contextmanager
def run_periodically(action: Callable[[], None], interval_seconds: float) -> Iterator[None]:
    """Call `action` in a background thread every `interval_seconds` until the block exits."""
    stop_event = threading.Event()

    def repeat_action() -> None:
        while not stop_event.wait(interval_seconds):
            action()

    thread = threading.Thread(target=repeat_action, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


@contextmanager
def enforce_timeout(timeout_seconds: float) -> Iterator[None]:
    """Interrupt the block with `DeadlineExceeded` after `timeout_seconds`.

    Uses SIGALRM, so it works only in the main thread, which is where Lambda runs a handler.
    """

    def handle_alarm(*_: object) -> None:
        raise DeadlineExceeded

    previous_handler = signal.signal(signal.SIGALRM, handle_alarm)
    signal.setitimer(signal.ITIMER_REAL, max(timeout_seconds, 0.001))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
