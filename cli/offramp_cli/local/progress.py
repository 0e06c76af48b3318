"""Progress on the terminal: a spinner while a step runs, and one line when it is done."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console


def create_progress_console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def report_step(console: Console, title: str, *, show_spinner: bool = True) -> Iterator[None]:
    started_at = time.monotonic()
    status = console.status(title)
    if show_spinner:
        status.start()
    try:
        yield
    finally:
        status.stop()
    console.print(f"{time.monotonic() - started_at:5.1f} s  {title}")
