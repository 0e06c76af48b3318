"""Reading rows with COPY into a temporary file.

A COPY holds its table lock until the last row is received, so rows are first written to disk as fast as they arrive.
Encoding and uploading start after the connection is closed.
"""

import os
import select
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from psycopg import errors, pq

from offramp.errors import Code, OfframpError
from offramp.postgres.row_size import require_row_within_limit
from offramp.postgres.selection import Selection, identify_invalid_field
from offramp.postgres.session import Session, SnapshotLostError

T = TypeVar("T")
# Complete rows. A row of more than BLOCK_BYTES is a memoryview.
Block = bytes | bytearray | memoryview

# Encoding a block has a fixed cost of about a millisecond.
BLOCK_BYTES = 2 * 2**20
# The server sends 8 kB at a time. A wakeup for each send costs both sides more CPU than the data does, so in a large
# COPY the reader sleeps briefly to let the socket buffer fill.
_READ_DELAY_THRESHOLD_BYTES = 2**16
_READ_DELAY_SECONDS = 0.001


@dataclass(frozen=True)
class SpooledRows:
    """The output of one COPY. Iteration yields blocks of complete rows."""

    file_descriptor: int
    blocks: Sequence[tuple[int, int]]  # (offset, byte count)
    row_count: int

    def __len__(self) -> int:
        return len(self.blocks)

    def __iter__(self) -> Iterator[bytes]:
        return (os.pread(self.file_descriptor, byte_count, offset) for offset, byte_count in self.blocks)


class Spool:
    """A temporary file for COPY output. Its `SpooledRows` are readable until the context exits."""

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile()
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def copy_rows(
        self, session: Session, selection: Selection, condition: str, *, order_by: str = "", tags: Sequence[str] = ()
    ) -> SpooledRows:
        """Append the rows of `selection` that match `condition`. `tags` are the SQL of extra leading columns."""
        start_offset = self._file.tell()

        def write_blocks(blocks: Iterator[Block]) -> list[tuple[int, int]]:
            self._file.seek(start_offset)
            return [self.append_block(block) for block in blocks]

        extents, row_count = stream_rows(session, selection, condition, write_blocks, order_by=order_by, tags=tags)
        return self.get_rows(extents, row_count)

    def append_block(self, block: Block) -> tuple[int, int]:
        """Append `block`, and return its offset and byte count."""
        return self._file.tell(), self._file.write(block)

    def get_rows(self, extents: Sequence[tuple[int, int]], row_count: int) -> SpooledRows:
        """Return the `row_count` rows in `extents`, which are results of `append_block`."""
        self._file.flush()
        return SpooledRows(self._file.fileno(), extents, row_count)

    def split_rows(self, rows: SpooledRows, group_count: int) -> list[SpooledRows]:
        """Append `rows` again, grouped by their first column, an index below `group_count`. Returns each group."""
        blocks_by_group: list[list[tuple[int, int]]] = [[] for _ in range(group_count)]
        row_counts = [0] * group_count
        for block in rows:
            lines_by_group = defaultdict(list)
            for line in block.splitlines(keepends=True):
                lines_by_group[int(line[: line.index(b"\t")])].append(line)
            for group_index, lines in lines_by_group.items():
                blocks_by_group[group_index].append((self._file.tell(), self._file.write(b"".join(lines))))
                row_counts[group_index] += len(lines)
        self._file.flush()
        return [SpooledRows(self._file.fileno(), *group) for group in zip(blocks_by_group, row_counts, strict=True)]


def stream_rows(
    session: Session,
    selection: Selection,
    condition: str,
    consume_blocks: Callable[[Iterator[Block]], T],
    *,
    order_by: str = "",
    tags: Sequence[str] = (),
) -> tuple[T, int]:
    """Pass the rows of `selection` that match `condition` to `consume_blocks`. Returns its result and the row count.

    `consume_blocks` runs while the table is locked, must exhaust its argument, and is called again for a retry.
    """
    expressions = [*tags, *(column.type.build_select_expression(column.sql) for column in selection.columns)]
    statement = f"copy (select {', '.join(expressions)} {selection.build_from_clause(condition)} {order_by}) to stdout"

    def run_attempt() -> tuple[T, int]:
        _require_planned_types(session, selection)
        pgconn = session.connection.pgconn
        pgconn.send_query(statement.encode())
        while pgconn.flush():
            select.select([], [pgconn.socket], [])
        _require_status(pgconn, pq.ExecStatus.COPY_OUT)
        consumer_result = consume_blocks(_read_blocks(pgconn, selection))
        return consumer_result, _require_status(pgconn, pq.ExecStatus.COMMAND_OK).command_tuples or 0

    with identify_invalid_field(session, selection, condition):
        return session.run_read(run_attempt, selection.subject)


def _require_status(pgconn: pq.abc.PGconn, expected_status: pq.ExecStatus) -> pq.abc.PGresult:
    """Return the statement's next result, or raise its error unless it has `expected_status`."""
    result = _wait_for_result(pgconn)
    while result.status != pq.ExecStatus.COPY_OUT and pgconn.get_result():
        pass
    if result.status != expected_status:
        raise errors.error_from_result(result)
    return result


def _require_planned_types(session: Session, selection: Selection) -> None:
    """Raise SCHEMA_MISMATCH if a column's type changed since planning, because it would be encoded incorrectly.

    A session that requires its snapshot raises SnapshotLostError instead, so that the export is planned again.
    The table locks acquired here are held through the COPY.
    """
    query = f"select {', '.join(column.sql for column in selection.columns)} from {selection.source}"
    type_oids = session.query_result_types(query, selection.subject, keep_locks=True)
    for column, type_oid in zip(selection.columns, type_oids, strict=True):
        if not column.type.has_same_encoding(type_oid):
            if session.require_snapshot:
                raise SnapshotLostError
            raise OfframpError(
                Code.SCHEMA_MISMATCH,
                f"{selection.subject}: the type of {column.name} changed during the export. Restart the export.",
            )


def _read_blocks(pgconn: pq.abc.PGconn, selection: Selection) -> Iterator[Block]:
    """Yield the output of a COPY of `selection` in blocks of complete rows. A very large row is a block of its own.

    libpq returns one row per call. It is called directly, because psycopg's iterator costs several times more per row.
    """
    get_copy_data, block, size_at_last_read = pgconn.get_copy_data, bytearray(), -1
    while True:
        row_size, row = get_copy_data(1)
        while 0 < row_size <= BLOCK_BYTES:
            block += row
            row_size, row = get_copy_data(1)
        if row_size < 0:
            break
        if row_size:
            require_row_within_limit(row, selection.fields, selection.subject)
            yield from (block, row) if block else (row,)
            block, size_at_last_read = bytearray(), -1
            continue
        if len(block) == size_at_last_read and not _poll_socket(pgconn, timeout_seconds=0):
            if len(block) > _READ_DELAY_THRESHOLD_BYTES:
                time.sleep(_READ_DELAY_SECONDS)
            _poll_socket(pgconn, timeout_seconds=None)
        if len(block) >= BLOCK_BYTES:
            yield block
            block = bytearray()
        size_at_last_read = len(block)
        pgconn.consume_input()
    if block:
        yield block


def _wait_for_result(pgconn: pq.abc.PGconn) -> pq.abc.PGresult:
    while pgconn.is_busy():
        _poll_socket(pgconn, timeout_seconds=None)
        pgconn.consume_input()
    if (result := pgconn.get_result()) is None:
        raise errors.OperationalError
    return result


def _poll_socket(pgconn: pq.abc.PGconn, timeout_seconds: float | None) -> bool:
    """Return whether the socket becomes readable within `timeout_seconds`; None waits indefinitely.

    Waits outside libpq, so that other threads and signal handlers can run.
    """
    return bool(select.select([pgconn.socket], [], [], timeout_seconds)[0])
