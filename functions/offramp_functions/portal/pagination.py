"""Pages of a list that is displayed newest first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar


class _HasId(Protocol):
    @property
    def id(self) -> str: ...


ItemT = TypeVar("ItemT")
RecordT = TypeVar("RecordT", bound=_HasId)


@dataclass(frozen=True)
class Page(Generic[ItemT]):
    """A cursor is None if there is no such page, and empty for the newest page."""

    items: Sequence[ItemT]
    newer_cursor: str | None
    older_cursor: str | None


def query_page(list_records: Callable[..., list[RecordT]], cursor: str | None, page_size: int) -> Page[RecordT]:
    """Return the page after the id `cursor`. `list_records` takes `after`, `limit` and `newest_first`."""
    records = list_records(after=cursor, limit=page_size + 1)
    newer_cursor = None
    if cursor:
        # The newer page ends with the record `cursor`, which this query omits.
        newer_records = list_records(after=cursor, limit=page_size, newest_first=False)
        newer_cursor = newer_records[-1].id if len(newer_records) == page_size else ""
    return build_page(records, page_size, newer_cursor)


def build_page(records: Sequence[RecordT], page_size: int, newer_cursor: str | None = None) -> Page[RecordT]:
    """Return the first `page_size` of `records`. Any further record shows that there is an older page."""
    older_cursor = records[page_size - 1].id if len(records) > page_size else None
    return Page(records[:page_size], newer_cursor, older_cursor)


def build_offset_page(items: Sequence[ItemT], offset: int, page_size: int) -> Page[ItemT]:
    """Return the page that begins at `offset`, or the newest page if the list is no longer that long."""
    start = offset if offset < len(items) else 0
    newer_cursor = str(max(0, start - page_size) or "") if start else None
    older_cursor = str(start + page_size) if start + page_size < len(items) else None
    return Page(items[start : start + page_size], newer_cursor, older_cursor)
