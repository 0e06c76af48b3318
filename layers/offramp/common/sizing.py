"""Data sizes in rows and bytes, and packing of consecutive items into groups up to a size limit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field


@dataclass(frozen=True)
class DataSize:
    """A row count and an estimated uncompressed byte count. The aliases are the JSON keys in stored plans."""

    row_count: Annotated[int, Field(alias="rows")] = 0
    byte_count: Annotated[int, Field(alias="size")] = 0

    def __add__(self, other: "DataSize") -> "DataSize":
        return DataSize(self.row_count + other.row_count, self.byte_count + other.byte_count)

    def __sub__(self, other: "DataSize") -> "DataSize":
        return DataSize(self.row_count - other.row_count, self.byte_count - other.byte_count)

    def fits_within(self, limit: "DataSize") -> bool:
        return self.row_count <= limit.row_count and self.byte_count <= limit.byte_count


ZERO_SIZE = DataSize()


def pack_ranges(
    sizes: Sequence[DataSize], limit: DataSize, initial_size: DataSize = ZERO_SIZE
) -> Iterator[tuple[range, DataSize]]:
    """Group consecutive `sizes` up to `limit`. Yields each group's index range and the sum of its sizes.

    `initial_size` counts towards the limit of the first group, whose range can therefore be empty. An item that
    exceeds `limit` by itself gets a separate group.
    """
    start_index = row_count = byte_count = 0
    available = limit - initial_size
    for index, size in enumerate(sizes):
        is_full = (
            row_count + size.row_count > available.row_count or byte_count + size.byte_count > available.byte_count
        )
        if is_full and (row_count or available.row_count < limit.row_count):
            yield range(start_index, index), DataSize(row_count, byte_count)
            start_index, row_count, byte_count, available = index, 0, 0, limit
        row_count, byte_count = row_count + size.row_count, byte_count + size.byte_count
    yield range(start_index, len(sizes)), DataSize(row_count, byte_count)
