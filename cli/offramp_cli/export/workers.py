"""The process pool that runs an export's tasks."""

import importlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import cache
from multiprocessing.connection import wait as wait_for_any
from typing import TypeVar

from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from offramp.errors import Code, OfframpError
from offramp.postgres.database import Database
from offramp.postgres.session import SnapshotLostError

T = TypeVar("T")

# At least two, so that one uses the CPU while the other waits for the database. Each worker opens one connection.
DEFAULT_WORKER_COUNT = max(2, min(os.cpu_count() or 2, 8))

# Cached per process and DSN, so that a worker reuses its connection across tasks.
get_worker_database = cache(Database.from_dsn_with_reuse)

retry_on_transient_error = retry(
    retry=retry_if_exception(lambda error: isinstance(error, OfframpError) and error.is_retryable),
    stop=stop_after_attempt(5),
    wait=wait_exponential(),
    reraise=True,
)


class WorkerPool:
    def __init__(self, executor: ProcessPoolExecutor) -> None:
        self._executor = executor

    def run_tasks(self, tasks: Sequence[Callable[[], T]], sizes: Sequence[int] = ()) -> list[T]:
        """Return the results of `tasks` in order. Raises as soon as any task fails.

        The tasks with the largest `sizes` start first, so that no worker is left alone with one at the end.
        After a SnapshotLostError the pool is used again, so that is raised only when no task is left running.
        """
        order = sorted(range(len(tasks)), key=lambda index: -sizes[index] if sizes else 0)
        futures_by_index = {index: self._executor.submit(tasks[index]) for index in order}
        futures = [futures_by_index[index] for index in range(len(tasks))]
        try:
            for future in as_completed(futures):
                future.result()
        except SnapshotLostError:
            wait([future for future in futures if not future.cancel()])
            raise
        return [future.result() for future in futures]


@contextmanager
def start_worker_pool(worker_count: int | None, preload_module: str) -> Iterator[WorkerPool]:
    """Start `worker_count` processes, which import `preload_module` while the caller plans.

    The pool forks, so enter it before any connection or thread exists.
    """
    worker_count = worker_count or DEFAULT_WORKER_COUNT
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    existing_children = set(context.active_children())
    with ProcessPoolExecutor(
        worker_count, context, initializer=_initialize_worker, initargs=(preload_module,)
    ) as executor:
        # The executor starts its processes only when tasks are submitted.
        for _ in range(worker_count):
            executor.submit(int)
        try:
            yield WorkerPool(executor)
        except BrokenProcessPool:
            raise OfframpError(
                Code.INTERNAL, "A worker was killed, possibly for lack of memory. Run the command again."
            ) from None
        except BaseException:
            for process in set(context.active_children()) - existing_children:
                process.terminate()
            raise


def _initialize_worker(preload_module: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    importlib.import_module(preload_module)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        wait_for_any([parent.sentinel])
        os._exit(1)
