"""Assigns the rows of each table to the parts of a full export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from offramp.common.sizing import ZERO_SIZE, DataSize, pack_ranges
from offramp.engine.full.plan import SliceLocations, TableSlice
from offramp.postgres.ranges import KeyRanges

# A ZIP without the 64-bit extension holds at most 65,535 files, and each table has two.
MAX_TABLES_PER_PART = 10_000


@dataclass(frozen=True)
class LocationLists:
    """A table's rows, as stored lists of their locations."""

    table_oid: int
    keys: list[str]
    sizes: list[DataSize]


def assign_parts(
    table_sizes: Sequence[DataSize], split_table: Callable[[int], KeyRanges | LocationLists], limit: DataSize
) -> list[list[TableSlice]]:
    """Return the slices of each part, filling the parts up to `limit` in table order.

    `split_table(table_index)` is called only for a table that overflows the current part, because it scans the keys.
    """
    parts: list[list[TableSlice]] = [[]]
    part_size = ZERO_SIZE
    for table_index, table_size in enumerate(table_sizes):
        if len(parts[-1]) == MAX_TABLES_PER_PART:
            parts.append([])
            part_size = ZERO_SIZE
        if table_size.row_count == 0 or (part_size + table_size).fits_within(limit):
            parts[-1].append(TableSlice(table_index=table_index, row_count=table_size.row_count))
            part_size += table_size
            continue
        ranges, sequence = split_table(table_index), 0
        for span_index, (span, slice_size) in enumerate(pack_ranges(ranges.sizes, limit, initial_size=part_size)):
            if span_index:
                parts.append([])
                part_size = ZERO_SIZE
            if span:
                sequence += 1
                table_slice = TableSlice(table_index=table_index, sequence=sequence, row_count=slice_size.row_count)
                if isinstance(ranges, LocationLists):
                    locations = SliceLocations(table_oid=ranges.table_oid, keys=ranges.keys[span.start : span.stop])
                    parts[-1].append(table_slice.copy_with_changes(locations=locations))
                else:
                    parts[-1].append(table_slice.copy_with_changes(condition=ranges.build_condition(span)))
                part_size += slice_size
    return parts
