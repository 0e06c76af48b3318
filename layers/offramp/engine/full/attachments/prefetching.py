"""Concurrent requests whose results are consumed in order, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

# With 8 concurrent parts and 30 ms for a request, this stays below S3's 5,500 reads a second for one prefix.
_THREAD_COUNT = 16


@contextmanager
def start_request_threads() -> Iterator[Executor]:
    """Yield an executor. On exit it does not wait for requests, so that a timeout or an error takes effect at once."""
    executor = ThreadPoolExecutor(_THREAD_COUNT)
    try:
        yield executor
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def prefetch_results(
    executor: Executor, requests: Iterable[tuple[Callable[[], T], int]], max_byte_count: int
) -> Iterator[T]:
    """Yield the result of each request, which is a function and the largest size of its result in bytes.

    Requests run ahead of the consumer until those sizes total `max_byte_count`.
    """
    pending: deque[tuple[Future[T], int]] = deque()
    pending_byte_count = 0
    for function, byte_count in requests:
        while pending and pending_byte_count + byte_count > max_byte_count:
            pending_byte_count -= pending[0][1]
            yield pending.popleft()[0].result()
        pending.append((executor.submit(function), byte_count))
        pending_byte_count += byte_count
    while pending:
        yield pending.popleft()[0].result()
