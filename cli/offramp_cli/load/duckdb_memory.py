"""Keeps DuckDB's memory limit close to what a load needs. Its default lets the rows fill 80% of the machine's memory.

DuckDB moves rows to disk at the limit, but neither an index nor the vector that it is processing. Those would exceed
a fixed limit, so it is raised by their estimated size.
"""

from collections import deque
from collections.abc import Collection

from duckdb import DuckDBPyConnection

from offramp.formats.csv_decoder import RowBatch
from offramp_cli.load.duckdb_keys import StagedTable

_VECTOR_ROW_COUNT = 2048
_COLUMN_BYTES = 2**19  # of its open blocks
_VECTOR_COPY_COUNT = 4
# Upper bounds of measurements with random keys. A text key takes twice its length in addition.
_EMPTY_INDEX_BYTES = 3 * 2**20
_INDEX_ENTRY_BYTES = 56
_VARIABLE_LENGTH_TYPES = ("VARCHAR", "JSON", "BLOB")


class MemoryLimiter:
    """Sets the limit of `connection` to `cache_bytes` plus the reservations, up to DuckDB's default. It never falls."""

    def __init__(self, connection: DuckDBPyConnection, cache_bytes: int) -> None:
        self._connection = connection
        self._cache_bytes = cache_bytes
        self._max_limit_bytes = self._query_number("select parse_formatted_bytes(current_setting('memory_limit'))")
        self._batch_sizes: deque[tuple[int, int]] = deque()  # rows and bytes of the batches of the last vector
        self._vector_bytes = self._table_index_bytes = self._limit_bytes = 0

    def reserve_for_batch(self, batch: RowBatch) -> None:
        sizes = self._batch_sizes
        sizes.append((batch.row_count, batch.table.nbytes))
        while sum(row_count for row_count, _ in sizes) - sizes[0][0] >= _VECTOR_ROW_COUNT:
            sizes.popleft()
        byte_count = _VECTOR_COPY_COUNT * sum(byte_count for _, byte_count in sizes)
        byte_count += _COLUMN_BYTES * batch.table.num_columns
        self._vector_bytes = max(self._vector_bytes, byte_count)
        self.update_limit()

    def reserve_for_keys(self, tables: Collection[StagedTable]) -> None:
        """Reserve enough to build the indexes of any one of `tables`, which DuckDB does again when it commits."""
        foreign_keys = [key for staged in tables for key in staged.loaded.table.foreign_keys]
        for staged in tables:
            table = staged.loaded.table
            unique_keys = {table.primary_key, *(key.parent_columns for key in foreign_keys if key.parent == table.name)}
            keys = filter(None, (*unique_keys, *(key.columns for key in table.foreign_keys)))
            byte_count = sum(self._estimate_index_bytes(staged, names) for names in keys)
            self._table_index_bytes = max(self._table_index_bytes, byte_count)
        self.update_limit()

    def update_limit(self) -> None:
        """Account for the indexes that have been built since the last call."""
        index_bytes = self._query_number("select memory_usage_bytes from duckdb_memory() where tag = 'ART_INDEX'")
        limit_bytes = self._cache_bytes + self._vector_bytes + self._table_index_bytes + index_bytes
        if limit_bytes > self._limit_bytes:
            self._limit_bytes = limit_bytes
            self._connection.execute(f"set memory_limit = '{min(limit_bytes, self._max_limit_bytes)} bytes'")

    def _estimate_index_bytes(self, staged: StagedTable, names: Collection[str]) -> int:
        byte_count = _EMPTY_INDEX_BYTES
        for index in staged.get_indexes(names):
            byte_count += _INDEX_ENTRY_BYTES * staged.loaded.table.entry.row_count
            if staged.loaded.types[index].sql in _VARIABLE_LENGTH_TYPES:
                byte_count += 2 * self._query_number(f"select sum(strlen(c{index}::VARCHAR)) from {staged.staging_sql}")
        return byte_count

    def _query_number(self, query: str) -> int:
        [(value,)] = self._connection.execute(query).fetchall()
        return int(value or 0)
