"""The first step of a full export: turns the inventory into a plan."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from itertools import chain

from offramp.common.sizing import ZERO_SIZE, DataSize
from offramp.engine.full.attachments.plan import TemporaryStorage
from offramp.engine.full.file_names import build_file_stems
from offramp.engine.full.inventory import Inventory, MeasuredTable
from offramp.engine.full.manifest import DroppedColumn, ExcludedTable, Manifest
from offramp.engine.full.part_layout import LocationLists, assign_parts
from offramp.engine.full.plan import PART_LIMIT, FullPlan, PlannedTable, TableSlice
from offramp.postgres.ranges import KeyRanges, SortKey, iter_sort_keys, split_into_ranges
from offramp.postgres.repeatability import select_repeatable_columns
from offramp.postgres.row_locations import list_row_locations
from offramp.postgres.selection import identify_invalid_field
from offramp.postgres.session import Session

_RANGES_PER_PART = 25
_LISTS_PER_PART = 5
# People read small tables, so those are exported in key order. Sorting large ones would load the vendor's database.
_SORT_LIMIT = DataSize(row_count=10_000, byte_count=8 * 2**20)
# A larger export may outlast its snapshot, and would then have to start over with key ranges.
_PAGE_RANGE_LIMIT = DataSize(row_count=100_000_000, byte_count=50 * 2**30)


def plan_parts(
    session: Session,
    inventory: Inventory,
    now: datetime,
    storage: TemporaryStorage,
    key_prefix: str = "",
    limit: DataSize = PART_LIMIT,
) -> FullPlan:
    """Return a plan that divides `inventory` into parts of at most `limit`.

    Each part is read in a separate session, so the plan is consistent only if `session` uses a shared snapshot.
    The plan can refer to objects in `storage`, whose keys begin with `key_prefix`.
    """
    tables = inventory.tables
    sizes, has_page_ranges = [table.size for table in tables], False
    allows_page_ranges = sum(sizes, ZERO_SIZE).fits_within(_PAGE_RANGE_LIMIT)

    def split_table(table_index: int) -> KeyRanges | LocationLists:
        nonlocal has_page_ranges
        table = tables[table_index]
        if allows_page_ranges and table.page_scan and table.page_scan.has_join:
            has_page_ranges = True
            return _list_locations(session, table, limit, storage, f"{key_prefix}locations-{table_index}-")
        page_ranges = _split_by_pages(session, table, limit) if allows_page_ranges else None
        has_page_ranges |= page_ranges is not None
        return page_ranges or _split_by_key(session, table, limit)

    parts = assign_parts(sizes, split_table, limit)
    consistent = session.consistent and session.snapshot is not None
    plan = _build_plan(inventory, parts, now, snapshot=session.snapshot, consistent=consistent)
    return plan.copy_with_changes(has_page_ranges=has_page_ranges)


def plan_single_file(inventory: Inventory, now: datetime) -> FullPlan:
    """Return a plan with one part, which must be read in the session that built `inventory`."""
    slices = [
        TableSlice(table_index=table_index, row_count=table.size.row_count)
        for table_index, table in enumerate(inventory.tables)
    ]
    return _build_plan(inventory, [slices], now, snapshot=None, consistent=True)


def _list_locations(
    session: Session, table: MeasuredTable, limit: DataSize, storage: TemporaryStorage, key_prefix: str
) -> LocationLists:
    assert table.page_scan is not None

    def store_list(index: int, content: bytes) -> None:
        storage.put_object(f"{key_prefix}{index}", content)

    list_limit = _divide_limit(limit, _LISTS_PER_PART)
    sizes = list_row_locations(session, table.page_scan, table.row_size_sql, list_limit, store_list)
    return LocationLists(table.page_scan.table_oid, [f"{key_prefix}{index}" for index in range(len(sizes))], sizes)


def _divide_limit(limit: DataSize, divisor: int) -> DataSize:
    return DataSize(max(1, limit.row_count // divisor), max(1, limit.byte_count // divisor))


def _split_by_pages(session: Session, table: MeasuredTable, limit: DataSize) -> KeyRanges | None:
    """Return None if `table` cannot be split by pages, or not finely enough for `limit`."""
    if table.page_scan is None:
        return None
    page_ranges = table.page_ranges or table.page_scan.split_into_ranges(session, table.row_size_sql)
    return page_ranges if all(size.fits_within(limit) for size in page_ranges.sizes) else None


def _split_by_key(session: Session, table: MeasuredTable, limit: DataSize) -> KeyRanges:
    """Return the ranges of the first sort key that splits `table` finely enough for `limit`, or of the last one."""
    range_size = _divide_limit(limit, _RANGES_PER_PART)
    for sort_key in chain(_iter_repeatable_view_keys(session, table), table.iterate_sort_keys()):
        with identify_invalid_field(session, table.selection, "true"):
            key_ranges = split_into_ranges(
                session, table.selection, sort_key, table.row_size_sql, table.size, range_size
            )
        # A range exceeds range_size.row_count only if the sort key has duplicate values.
        if all(size.row_count <= range_size.row_count or size.fits_within(limit) for size in key_ranges.sizes):
            break
    return key_ranges


def _iter_repeatable_view_keys(session: Session, table: MeasuredTable) -> Iterator[SortKey]:
    """Yield the keys of a view without its columns that differ in each scan, as one from gen_random_uuid() does.

    Such a column would put a row into several parts or none. Nothing is yielded if the view has none.
    """
    if (view := table.relation) is None or view.kind != "view":
        return
    columns = {view.qualify_column(name): column for name, column in view.columns.items() if column.readable}
    repeatable_sql = select_repeatable_columns(session, table.selection, list(columns))
    if 0 < len(repeatable_sql) < len(columns):
        repeatable_columns = {columns[sql].name: columns[sql] for sql in repeatable_sql}
        yield from iter_sort_keys(replace(view, columns=repeatable_columns), table.selection)


def _build_plan(
    inventory: Inventory, parts: list[list[TableSlice]], now: datetime, *, snapshot: str | None, consistent: bool
) -> FullPlan:
    tables = inventory.tables
    draft_manifest = Manifest(
        format=f"{inventory.product}-export",
        created_at=now,
        consistent=consistent,
        timezone=next(filter(None, (table.selection.time_zone for table in tables)), None),
        tables=[table.entry for table in tables],
        types=inventory.types,
        excluded=[
            ExcludedTable(table=exclusion.table, reason=exclusion.reason)
            for exclusion in inventory.exclusions
            if exclusion.column is None
        ],
        dropped_columns=[
            DroppedColumn(table=exclusion.table, column=exclusion.column, reason=exclusion.reason)
            for exclusion in inventory.exclusions
            if exclusion.column
        ],
    )
    stems = build_file_stems(table.entry.name for table in tables)
    return FullPlan(
        snapshot=snapshot,
        draft_manifest=draft_manifest,
        attachments=inventory.attachments,
        tables=[PlannedTable(stem=stem, selection=table.selection) for stem, table in zip(stems, tables, strict=True)],
        parts=[[_add_order_by(table_slice, tables[table_slice.table_index]) for table_slice in part] for part in parts],
    )


def _add_order_by(table_slice: TableSlice, table: MeasuredTable) -> TableSlice:
    """Return `table_slice` with an ORDER BY clause if `table` is small and has a primary key, otherwise unchanged."""
    if not (table.entry.primary_key and table.size.fits_within(_SORT_LIMIT)):
        return table_slice
    return table_slice.copy_with_changes(order_by="order by " + ", ".join(next(table.iterate_sort_keys()).expressions))
