"""The first step for a run's tables: compares the ledger with the database, and plans the ranges to read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from math import ceil

from offramp.catalog.model import Catalog
from offramp.common.sizing import ZERO_SIZE, DataSize, pack_ranges
from offramp.engine.warehouse.plan import TableField
from offramp.engine.warehouse.table_keys import RangeSql, TableKeys
from offramp.engine.warehouse.table_ledger import RowRange, TableLedger, TableState
from offramp.engine.warehouse.table_plan import TABLE_FILE_LIMIT, PlannedTable, TablePlan, TableRead
from offramp.engine.warehouse.table_ranges import RangePlanner
from offramp.formats.hashing import hash_text
from offramp.formats.parquet_schema import build_parquet_columns
from offramp.postgres.resolution import read_resolved_tables
from offramp.postgres.row_versions import build_version_hash_sql, query_version_context
from offramp.postgres.selection import build_table_selection
from offramp.postgres.session import Session

# Bounds a task's duration and its temporary file.
_MAX_FILES_PER_TASK = 8


@dataclass(frozen=True)
class _DraftTable:
    planned: PlannedTable
    range_sql: RangeSql
    is_indexed: bool
    needs_single_scan: bool  # separate scans could each put a row into another range
    stale_sizes: dict[int, DataSize]  # by the index of each range to read


def plan_tables(
    session: Session,
    catalog: Catalog,
    account: str,
    table_names: Sequence[str],
    ledger: TableLedger,
    *,
    run_id: str,
    now: datetime,
    worker_count: int,
    missing_paths: Collection[str] = (),
    recheck: bool = False,
    limit: DataSize = TABLE_FILE_LIMIT,
) -> TablePlan:
    """Return the plan that brings the tables `table_names` of `account` from `ledger` to the snapshot of `session`.

    `worker_count` is the number of tasks that can run in parallel. `missing_paths` are files of `ledger` that no longer
    exist. With `recheck`, row versions are not trusted, and every range is compared by content. `limit` is the size
    limit of one file. Raises SnapshotLostError.
    """
    assert session.require_snapshot, "the tables of a run show one state of the database"
    tables, drift_count = read_resolved_tables(session, catalog, table_names)
    # The via parents are validated too. Nested in a subquery, a column that one lacks would resolve to the child's row.
    keys = {
        name: TableKeys(table, build_table_selection(session, table, account, catalog.database.timezone))
        for name, table in tables.items()
    }
    drafts = [
        _plan_table(session, name, keys[name], ledger.tables.get(name), now, set(missing_paths), recheck, limit)
        for name in table_names
    ]
    return TablePlan(
        run_id=run_id,
        created_at=now,
        snapshot=session.snapshot,
        drift_count=drift_count,
        tables=[draft.planned for draft in drafts],
        tasks=_plan_tasks(drafts, limit, worker_count),
        read_size_in_files=sum(_count_files(draft, limit) for draft in drafts),
    )


def _plan_table(
    session: Session,
    name: str,
    keys: TableKeys,
    previous: TableState | None,
    now: datetime,
    missing_paths: Collection[str],
    recheck: bool,
    limit: DataSize,
) -> _DraftTable:
    fields = keys.selection.fields
    state = TableState(
        fields=[TableField(name=column.name, type=column.type) for column in build_parquet_columns(fields)],
        encoding_digest=hash_text(repr([(field.name, field.kind.value, field.delta_type) for field in fields])),
        version_context=query_version_context(session, keys.table, keys.selection),
        changed_at=previous.changed_at if previous else now,
    )
    key, stored_ranges = None, state.ranges
    if previous and _has_reusable_ranges(session, previous, state, keys):
        old_context, context = previous.version_context, state.version_context
        are_versions_valid = bool(not recheck and context and old_context and context.is_compatible_with(old_context))
        key = previous.key if len(previous.ranges) > 1 else None
        stored_ranges = [_invalidate_range(stored, missing_paths, are_versions_valid) for stored in previous.ranges]
    version_hash_sql = build_version_hash_sql(keys.table.relation) if state.version_context else None
    key, ranges = RangePlanner(session, keys, version_hash_sql, limit).plan_ranges(key, stored_ranges)
    state = state.replace_ranges(draft.to_row_range() for draft in ranges)
    state = state.copy_with_changes(key=key if len(ranges) > 1 else None)
    has_stale_range = any(draft.is_stale for draft in ranges)
    needs_single_scan = len(ranges) > 1 and has_stale_range and not keys.is_repeatable(session, key)
    return _DraftTable(
        PlannedTable(
            name=name,
            selection=keys.selection,
            state=state,
            version_hash_sql=version_hash_sql,
            previous_files_digest=previous.files_digest if previous else None,
        ),
        keys.build_range_sql(state.key, state.bounds),
        keys.is_indexed(state.key),
        needs_single_scan,
        {index: draft.size for index, draft in enumerate(ranges) if draft.is_stale or needs_single_scan},
    )


def _has_reusable_ranges(session: Session, previous: TableState, state: TableState, keys: TableKeys) -> bool:
    if (previous.encoding_digest, previous.fields) != (state.encoding_digest, state.fields):
        return False
    key, bounds = previous.key, previous.bounds
    return not bounds or bool(key and keys.is_valid(key) and keys.has_ascending_bounds(session, key, bounds))


def _invalidate_range(stored: RowRange, missing_paths: Collection[str], are_versions_valid: bool) -> RowRange:
    """Return `stored` without what can no longer be relied on."""
    if stored.file and stored.file.path in missing_paths:
        return RowRange(lower_bound=stored.lower_bound)
    return stored if are_versions_valid else stored.copy_with_changes(version_checksum=None)


def _count_files(table: _DraftTable, limit: DataSize) -> float:
    """Return the size of the stale ranges of `table`, as a multiple of `limit`."""
    size = sum(table.stale_sizes.values(), ZERO_SIZE)
    return max(size.row_count / limit.row_count, size.byte_count / limit.byte_count)


def _plan_tasks(tables: Sequence[_DraftTable], limit: DataSize, worker_count: int) -> list[list[TableRead]]:
    """Pack the range groups of `tables` into tasks of at most `limit`. A larger group is a task of its own."""
    groups = [
        (table_index, range_indexes)
        for table_index, table in enumerate(tables)
        for range_indexes in _group_ranges(table, limit, worker_count)
    ]
    sizes = [sum((tables[index].stale_sizes[i] for i in range_indexes), ZERO_SIZE) for index, range_indexes in groups]
    return [
        [
            _plan_read(table_index, tables[table_index], [index for _, indexes in table_groups for index in indexes])
            for table_index, table_groups in groupby(groups[span.start : span.stop], lambda group: group[0])
        ]
        for span, _ in pack_ranges(sizes, limit)
        if span
    ]


def _group_ranges(table: _DraftTable, limit: DataSize, worker_count: int) -> list[list[int]]:
    """Divide the indexes of the stale ranges of `table` into groups that must each be read by one COPY.

    Unless the table is indexed, each COPY costs a scan of all its rows, so there is one group for each worker, if it
    is small enough.
    """
    indexes, file_count = list(table.stale_sizes), _count_files(table, limit)
    if table.needs_single_scan:
        return [indexes]
    if table.is_indexed:
        return [[index] for index in indexes]
    round_count = ceil(file_count / _MAX_FILES_PER_TASK / worker_count)
    group_count = min(round_count * worker_count, ceil(file_count), len(indexes))
    return [
        indexes[len(indexes) * number // group_count : len(indexes) * (number + 1) // group_count]
        for number in range(group_count)
    ]


def _plan_read(table_index: int, table: _DraftTable, range_indexes: list[int]) -> TableRead:
    return TableRead(
        table_index=table_index,
        range_indexes=range_indexes,
        condition=table.range_sql.build_condition(range_indexes),
        range_index_sql=table.range_sql.build_index_expression(),
    )
