"""Writes a table's rows to a target. If a column's type cannot hold a value, it starts over with the fallback type."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from offramp.errors import Code, OfframpError
from offramp.formats.compression import prefetch_chunks
from offramp.formats.csv_decoder import RowBatch
from offramp_cli.formatting import escape_unprintable
from offramp_cli.load.column_types import ColumnType
from offramp_cli.load.reader import ExportReader
from offramp_cli.load.tables import Table

EncodedT = TypeVar("EncodedT")


class RowWriter(Protocol[EncodedT]):
    def encode_batch(self, batch: RowBatch) -> EncodedT:
        """Prepare `batch` for insertion. Runs in another thread, while the previous batch is inserted."""

    def create_table(
        self, table: Table, types: Sequence[ColumnType], *, dry_run: bool = False
    ) -> AbstractContextManager[Callable[[EncodedT], None]]:
        """Create `table`, and yield a function that inserts a batch. That raises ValueError if it rejects a value.

        After an exception, and with `dry_run`, the table can be created again.
        """


@dataclass(frozen=True)
class LoadedTable:
    table: Table
    types: Sequence[ColumnType]
    null_column_indexes: set[int]

    @property
    def not_null_names(self) -> list[str]:
        return [
            column.name
            for index, column in enumerate(self.table.columns)
            if not column.nullable and index not in self.null_column_indexes
        ]

    def list_notes(self) -> Iterator[str]:
        """Describe each column that differs from the manifest's."""
        for index, (column, column_type) in enumerate(zip(self.table.columns, self.types, strict=True)):
            name = f"{self.table.name}.{column.name}"
            if column_type.is_substitute:
                yield f"{name} is {column_type.sql}, because the target cannot hold its values as {column.type_name}."
            if not column.nullable and index in self.null_column_indexes:
                yield f"{name} is nullable, because it has NULL values."


class _RejectedBatchError(Exception):
    def __init__(self, batch: RowBatch) -> None:
        self.batch = batch


def write_rows(
    reader: ExportReader, writer: RowWriter[EncodedT], table: Table, types: Sequence[ColumnType]
) -> LoadedTable:
    """Create and fill `table`. Each column gets its element of `types`, or the first fallback that holds its values."""
    while True:
        try:
            return LoadedTable(table, types, _write_batches(reader, writer, table, types))
        except _RejectedBatchError as error:
            fitting_types = [
                _find_fitting_type(writer, table, index, column_type, error.batch)
                for index, column_type in enumerate(types)
            ]
            if fitting_types == list(types):
                message = f"The target rejects a row of {table.name} ({error.__cause__}). Nothing was loaded."
                raise OfframpError(Code.QUERY_FAILED, escape_unprintable(message)) from None
            types = fitting_types


def _write_batches(
    reader: ExportReader, writer: RowWriter[EncodedT], table: Table, types: Sequence[ColumnType]
) -> set[int]:
    """Return the indexes of the columns that have NULL values."""

    def encode_batch(batch: RowBatch) -> tuple[RowBatch, EncodedT]:
        try:
            return batch, writer.encode_batch(_convert_batch(batch, types))
        except ValueError as error:
            raise _RejectedBatchError(batch) from error

    null_column_indexes: set[int] = set()
    with (
        writer.create_table(table, types) as insert_batch,
        closing(reader.read_batches(table)) as batches,
        closing(prefetch_chunks(map(encode_batch, batches))) as encoded_batches,
    ):
        for batch, encoded_batch in encoded_batches:
            null_column_indexes |= batch.find_columns_with_nulls()
            try:
                insert_batch(encoded_batch)
            except ValueError as error:
                raise _RejectedBatchError(batch) from error
    return null_column_indexes


def _convert_batch(batch: RowBatch, types: Sequence[ColumnType]) -> RowBatch:
    for index, column_type in enumerate(types):
        if column_type.convert:
            batch = batch.convert_column(index, column_type.convert, column_type.convert_pattern)
    return batch


def _find_fitting_type(
    writer: RowWriter[EncodedT], table: Table, index: int, column_type: ColumnType, batch: RowBatch
) -> ColumnType:
    """Return the first of `column_type` and its fallbacks that holds column `index` of `batch`, or else the last."""
    table, batch = replace(table, columns=(table.columns[index],)), batch.select_column(index)
    while column_type.fallback:
        try:
            with writer.create_table(table, [column_type], dry_run=True) as insert_batch:
                insert_batch(writer.encode_batch(_convert_batch(batch, [column_type])))
        except ValueError:
            column_type = column_type.fallback
        else:
            break
    return column_type
