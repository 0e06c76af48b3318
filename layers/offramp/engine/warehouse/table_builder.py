"""The second step for a run's tables: reads the ranges of one task, and writes a file for each one that has changed."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from offramp.engine.warehouse.plan import FileEntry
from offramp.engine.warehouse.table_ledger import RowRange
from offramp.engine.warehouse.table_plan import PlannedTable, TablePlan, TableTaskResult
from offramp.engine.warehouse.table_rows import RangeContent, read_range_contents
from offramp.formats.parquet_encoder import write_parquet
from offramp.postgres.copy import BLOCK_BYTES, Spool, SpooledRows
from offramp.postgres.database import Database
from offramp.postgres.rewrite_detection import TYPE_CHANGE_QUERY
from offramp.postgres.session import Session, SnapshotLostError

# Receives a new data file, positioned at its start. The file is deleted after the call.
FileSink = Callable[[FileEntry, BinaryIO], None]


@dataclass(frozen=True)
class SpooledRange:
    table: PlannedTable
    planned_range: RowRange
    rows: SpooledRows
    content: RangeContent


def build_task(database: Database, plan: TablePlan, task_index: int, store_file: FileSink) -> TableTaskResult:
    """Read task `task_index` in the snapshot of `plan`, and write its files. Raises SnapshotLostError."""
    assert plan.snapshot is not None, "a plan without a snapshot is read in the session that made it"
    with Spool() as spool:
        with database.open_session(plan.snapshot, require_snapshot=True) as session:
            ranges = read_task(session, spool, plan, task_index)
        return write_task(plan, ranges, store_file)


def read_task(session: Session, spool: Spool, plan: TablePlan, task_index: int) -> list[SpooledRange]:
    """Copy the ranges of task `task_index` into `spool`. `session` must have the snapshot in which `plan` was made."""
    ranges = []
    for read in plan.tasks[task_index]:
        table = plan.tables[read.table_index]
        contents = read_range_contents(
            session, table.selection, read.condition, read.range_index_sql, table.version_hash_sql, spool
        )
        for range_index in read.range_indexes:
            content = contents.pop(range_index, RangeContent())
            rows = spool.get_rows(content.extents, content.row_count)
            ranges.append(SpooledRange(table, table.state.ranges[range_index], rows, content))
        if contents:
            raise RuntimeError(f"{table.selection.subject}: rows were assigned to the unplanned ranges {[*contents]}.")
    if session.query_metadata(TYPE_CHANGE_QUERY):
        raise SnapshotLostError
    return ranges


def write_task(plan: TablePlan, ranges: Sequence[SpooledRange], store_file: FileSink) -> TableTaskResult:
    """Pass a Parquet file to `store_file` for each of `ranges` whose rows differ from those of its previous file."""
    return TableTaskResult(ranges=[_write_range(plan, spooled_range, store_file) for spooled_range in ranges])


def _write_range(plan: TablePlan, spooled_range: SpooledRange, store_file: FileSink) -> RowRange:
    table, planned, content = spooled_range.table, spooled_range.planned_range, spooled_range.content
    row_count, checksum = content.row_count, content.content_checksum
    entry = planned.file
    if not row_count:
        entry = None
    elif not entry or (entry.row_count, planned.content_checksum) != (row_count, checksum):
        with tempfile.TemporaryFile() as file:
            parquet = write_parquet(table.selection.fields, _join_blocks(spooled_range.rows), file)
            path = plan.get_file_path(table.name, parquet.sha256)
            entry = FileEntry(path=path, row_count=parquet.row_count, size=parquet.size, sha256=parquet.sha256)
            file.seek(0)
            store_file(entry, file)
    return RowRange(
        lower_bound=planned.lower_bound,
        row_count=row_count,
        version_checksum=content.version_checksum if table.version_hash_sql else None,
        content_checksum=checksum,
        file=entry,
    )


def _join_blocks(rows: SpooledRows) -> Iterator[bytes]:
    """Yield `rows` in blocks of about BLOCK_BYTES. They are much smaller if the COPY alternated between ranges."""
    pending_blocks: list[bytes] = []
    byte_count = 0
    for block in rows:
        if pending_blocks and byte_count + len(block) > BLOCK_BYTES:
            yield b"".join(pending_blocks)
            pending_blocks, byte_count = [], 0
        pending_blocks.append(block)
        byte_count += len(block)
    yield b"".join(pending_blocks)
