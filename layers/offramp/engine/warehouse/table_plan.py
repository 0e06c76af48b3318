"""The plan of a run's tables. It contains everything that building their files requires."""

from typing import Literal

from offramp.common.models import JsonModel, Timestamp
from offramp.common.sizing import DataSize
from offramp.engine.warehouse.paths import get_table_directory
from offramp.engine.warehouse.table_ledger import RowRange, TableState
from offramp.postgres.selection import Selection

# A changed range that exceeds this is split into ranges of half the size.
TABLE_FILE_LIMIT = DataSize(row_count=250_000, byte_count=128 * 2**20)


class PlannedTable(JsonModel):
    name: str
    selection: Selection
    # The tasks replace the ranges that they read. Until then, such a range has its previous file and checksums, if any.
    state: TableState
    version_hash_sql: str | None  # None if changes are detected by content alone
    previous_files_digest: str | None


class TableRead(JsonModel):
    """One COPY, of the ranges at `range_indexes`."""

    table_index: int
    range_indexes: list[int]
    condition: str
    range_index_sql: str


class TablePlan(JsonModel):
    version: Literal[2] = 2  # every plan of release 0.1.0 has version 1, so it rejects this one
    run_id: str
    created_at: Timestamp
    snapshot: str | None
    drift_count: int  # tables and columns that are unclassified or under review
    tables: list[PlannedTable]
    tasks: list[list[TableRead]]
    read_size_in_files: float  # what the tasks read, over the size limit of one file

    @property
    def task_count(self) -> int:
        return len(self.tasks)

    def get_file_path(self, table_name: str, sha256: str) -> str:
        """Return a data file's path. With the hash in it, a retried task cannot overwrite a file with other bytes."""
        return f"{get_table_directory(table_name)}part-{self.run_id}-{sha256[:16]}.parquet"


class TableTaskResult(JsonModel):
    ranges: list[RowRange]  # one for each range that the task read, in order
