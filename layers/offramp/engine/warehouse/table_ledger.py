"""The record of which rows each table's files hold. No database access.

A table is split into ranges of one column's values, and each range is one file. The ranges stay the same from run to
run, so that a file is rewritten only when its own rows have changed. The ledger holds no SQL: the command line stores
it in a directory that the customer can write.
"""

import gzip
from collections.abc import Iterable
from typing import Literal, Self

from offramp.common.models import JsonModel, Timestamp
from offramp.engine.warehouse.plan import FileEntry, TableField
from offramp.formats.hashing import hash_text
from offramp.postgres.row_versions import RowVersionContext

# A checksum is a sum of 64-bit hashes, so it does not depend on the order of rows.
CHECKSUM_MODULUS = 2**64


class RangeKey(JsonModel):
    column_name: str | None  # None for a hash of the row
    type: str


class RowRange(JsonModel):
    """The rows from `lower_bound` to the next range's. The last range also has the rows whose key is NULL."""

    lower_bound: str | None = None  # the key's value as text; None in the first range
    row_count: int = 0
    version_checksum: int | None = None  # of the row versions; None if they are unknown
    content_checksum: int | None = None  # of the text of the rows in `file`
    file: FileEntry | None = None  # in a committed ledger, None only in the one range of an empty table


def list_bounds(ranges: Iterable[RowRange]) -> list[str]:
    """Return the key values that separate `ranges`."""
    return [row_range.lower_bound or "" for row_range in ranges][1:]


class TableState(JsonModel):
    fields: list[TableField]
    encoding_digest: str  # of what determines a file's content, besides the rows' text
    version_context: RowVersionContext | None  # None if changes are detected by content alone
    key: RangeKey | None = None  # can be None only if there is one range
    ranges: list[RowRange] = [RowRange()]
    changed_at: Timestamp

    @property
    def bounds(self) -> list[str]:
        return list_bounds(self.ranges)

    @property
    def files(self) -> list[FileEntry]:
        return [row_range.file for row_range in self.ranges if row_range.file]

    @property
    def row_count(self) -> int:
        return sum(file.row_count for file in self.files)

    @property
    def files_digest(self) -> str:
        return hash_text(repr((self.encoding_digest, [file.path for file in self.files])))

    def replace_ranges(self, ranges: Iterable[RowRange]) -> Self:
        """Return a copy with `ranges`. A range without rows becomes part of its neighbor, whose file stays valid."""
        first_range, *other_ranges = [row_range for row_range in ranges if row_range.row_count] or [RowRange()]
        return self.copy_with_changes(ranges=[first_range.copy_with_changes(lower_bound=None), *other_ranges])


class TableLedger(JsonModel):
    version: Literal[1] = 1
    tables: dict[str, TableState] = {}

    def to_bytes(self) -> bytes:
        return gzip.compress(self.model_dump_json().encode(), compresslevel=1, mtime=0)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls.model_validate_json(gzip.decompress(content))
