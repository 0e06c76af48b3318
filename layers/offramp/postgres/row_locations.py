"""Listing the physical locations of a selection's rows, and reading rows by them.

A scope with a join is usually executed from the account's side, and a range of keys or pages only filters its result.
Every part would then repeat the whole join. With a list it is executed once. Like page ranges, locations are valid only
within one snapshot.

A location identifies a row only together with its table, and a snapshot does not determine which tables a name refers
to: a table can gain a child, and schemas can be swapped. So both the listing and each read compare `tableoid`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from offramp.common.sizing import DataSize
from offramp.postgres.copy import Block, stream_rows
from offramp.postgres.page_ranges import PageScan
from offramp.postgres.selection import Selection, build_selection
from offramp.postgres.session import Session


def list_row_locations(
    session: Session, scan: PageScan, row_size_sql: str, limit: DataSize, store_list: Callable[[int, bytes], None]
) -> list[DataSize]:
    """Pass the index and the content of each list to `store_list`, and return the size of each list's rows.

    A list is within `limit`, unless it has a single row.
    """
    selection = scan.selection
    expressions = {"location": "ctid::text", "size": f"({row_size_sql})::bigint"}
    locations = build_selection(session, selection.subject, selection.source, selection.scope, expressions, None)

    def store_lists(blocks: Iterator[Block]) -> list[DataSize]:
        sizes: list[DataSize] = []
        for location_list, byte_count in _split_locations(blocks, limit):
            store_list(len(sizes), b";".join(location_list))
            sizes.append(DataSize(len(location_list), byte_count))
        return sizes

    return stream_rows(session, locations, _build_table_condition(scan.table_oid), store_lists)[0]


def select_listed_rows(selection: Selection, table_oid: int, lists: Iterable[bytes]) -> Selection:
    """Return a selection of the rows in `lists`. It must be read in the snapshot in which they were listed."""
    locations = b";".join(lists).decode()
    # The subquery hides the list's length from the planner, which would otherwise prefer to scan the whole table.
    location_condition = f"ctid = any(array(select string_to_table('{locations}', ';')::tid))"
    return replace(selection, scope=f"{_build_table_condition(table_oid)} and {location_condition}")


def _build_table_condition(table_oid: int) -> str:
    return f"tableoid = '{table_oid}'::oid"


def _split_locations(blocks: Iterator[Block], limit: DataSize) -> Iterator[tuple[list[bytes], int]]:
    """Yield each list and the byte count of its rows. A row of `blocks` has a location and a byte count."""
    locations: list[bytes] = []
    byte_count = 0
    for block in blocks:
        values = bytes(block).split()
        for location, row_bytes in zip(values[0::2], map(int, values[1::2]), strict=True):
            if locations and (len(locations) == limit.row_count or byte_count + row_bytes > limit.byte_count):
                yield locations, byte_count
                locations, byte_count = [], 0
            locations.append(location)
            byte_count += row_bytes
    yield locations, byte_count
