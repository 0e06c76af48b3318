"""Concurrent requests to an object store."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

# Below the 10 connections that a boto3 client keeps.
_THREAD_COUNT = 8


def map_concurrently(function: Callable[[ItemT], ResultT], items: Iterable[ItemT]) -> list[ResultT]:
    """Return the results in the order of `items`. An error cancels the calls that have not begun."""
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        return list(pool.map(function, items))
