"""Decodes the full export's CSV into columns of text, for a loader. No value is parsed as a number."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from offramp.formats.block_parser import preserve_byte_order_mark
from offramp.formats.column_encoder import FORMULA_PREFIXES

# PostgreSQL's limit for a line of COPY.
_MAX_ROW_BYTES = 2**30
_PARSE_OPTIONS = csv.ParseOptions(delimiter=";", newlines_in_values=True, ignore_empty_lines=False)
_GUARDED_PREFIXES = pa.array([b"'" + prefix for prefix in FORMULA_PREFIXES])


@dataclass(frozen=True)
class RowBatch:
    """Consecutive rows, as an Arrow table of the string columns c0, c1 and so on. Invalid input raises ValueError."""

    table: pa.Table

    @classmethod
    def parse_block(cls, block: bytes, column_count: int) -> "RowBatch":
        """Return the rows of `block`, which must be complete. An empty value is NULL unless it is quoted."""
        block, names = preserve_byte_order_mark(block), [f"c{index}" for index in range(column_count)]
        read_options = csv.ReadOptions(column_names=names, block_size=len(block) + 1, use_threads=False)
        convert_options = csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        )
        try:
            return cls(csv.read_csv(pa.BufferReader(block), read_options, _PARSE_OPTIONS, convert_options))
        except pa.ArrowInvalid:
            # pyarrow's message quotes the row.
            raise ValueError(f"a row is not UTF-8, or does not have {column_count} fields") from None

    @property
    def row_count(self) -> int:
        return int(self.table.num_rows)

    def split_header(self) -> tuple[list[str | None], "RowBatch"]:
        """Return the values of the first row, and the other rows."""
        return [column[0].as_py() for column in self.table.columns], RowBatch(self.table.slice(1))

    def select_column(self, index: int) -> "RowBatch":
        return RowBatch(pa.table({"c0": self.table.column(index)}))

    def find_columns_with_nulls(self) -> set[int]:
        return {index for index, column in enumerate(self.table.columns) if column.null_count}

    def remove_formula_guards(self, find_unguarded_rows: Callable[[int], Collection[int]]) -> "RowBatch":
        """Remove the apostrophe that the export puts before a string such as =1.

        CSV does not distinguish that from the string '=1. `find_unguarded_rows` takes the index of a column that has
        either, and returns the indexes of the rows whose apostrophe belongs to the value.
        """
        batch = self
        for index, column in enumerate(self.table.columns):
            if not pc.any(pc.starts_with(column, "'")).as_py():
                continue
            is_guarded = pc.is_in(pc.binary_slice(column.cast(pa.binary()), 0, 2), _GUARDED_PREFIXES)
            if not pc.any(is_guarded).as_py():
                continue
            if row_indexes := find_unguarded_rows(index):
                is_guarded = pc.and_(is_guarded, pa.array(row not in row_indexes for row in range(len(column))))
            batch = batch._replace_column(index, pc.if_else(is_guarded, pc.utf8_slice_codeunits(column, 1), column))
        return batch

    def convert_column(self, index: int, convert: Callable[[str], str], pattern: str | None = None) -> "RowBatch":
        """Apply `convert` to each distinct value of column `index`, unless no value matches the regex `pattern`."""
        column = self.table.column(index)
        if pattern and not pc.any(pc.match_substring_regex(column, pattern)).as_py():
            return self
        encoded = column.combine_chunks().dictionary_encode()
        converted_values = pa.array(list(map(convert, encoded.dictionary.to_pylist())), pa.string())
        return self._replace_column(index, converted_values.take(encoded.indices))

    def encode_csv(self) -> memoryview:
        """Return the rows in the CSV format of COPY. Every value is quoted, so none reads as NULL or as end of data."""
        output = pa.BufferOutputStream()
        csv.write_csv(self.table, output, csv.WriteOptions(include_header=False))
        return memoryview(output.getvalue()).cast("B")

    def _replace_column(self, index: int, values: pa.Array) -> "RowBatch":
        return RowBatch(self.table.set_column(index, f"c{index}", values))


def split_at_row_ends(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the CSV in `blocks` again, split only at line breaks outside quotes."""
    pending, quote_count = bytearray(), 0
    for block in blocks:
        quote_count += block.count(b'"')
        end, quote_count_before_end = len(block), quote_count
        while (newline_offset := block.rfind(b"\n", 0, end)) >= 0:
            quote_count_before_end -= block.count(b'"', newline_offset, end)
            if quote_count_before_end % 2 == 0:
                yield b"".join((pending, memoryview(block)[: newline_offset + 1]))
                pending.clear()
                break
            end = newline_offset
        pending += block[newline_offset + 1 :]
        if len(pending) > _MAX_ROW_BYTES:
            raise ValueError(f"a row is larger than {_MAX_ROW_BYTES:,} bytes")
    if pending:
        raise ValueError("the last row is incomplete")
