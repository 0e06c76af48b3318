"""Writes blocks of rows in COPY's text format to a Parquet file, holding one row group in memory."""

import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from offramp.formats.block_parser import BlockParser
from offramp.formats.column_encoder import parse_integers
from offramp.formats.fields import Field, split_row
from offramp.formats.hashing import HashingWriter
from offramp.formats.large_row import is_large_row
from offramp.formats.parquet_schema import build_parquet_columns
from offramp.formats.parquet_values import ConvertedColumn, convert_column, convert_large_value, get_arrow_type

ROW_GROUP_BYTES = 32 * 2**20  # in Arrow's memory layout
_DICTIONARY_SAMPLE_ROW_COUNT = 1024


@dataclass(frozen=True)
class ParquetFile:
    row_count: int
    size: int  # in bytes
    sha256: str
    tags: list["array[int]"]  # for each tag column, its value in each row


def write_parquet(
    fields: Sequence[Field], blocks: Iterable[bytes], output_file: IO[bytes], *, tag_count: int = 0
) -> ParquetFile:
    """Write the rows of `blocks` to `output_file`, with the columns of `build_parquet_columns(fields)`.

    In each row, `tag_count` integers precede `fields`. They are returned instead of written.
    """
    converter, sink, row_count = _BlockConverter(fields, tag_count), HashingWriter(output_file), 0
    batches = map(converter.convert_block, blocks)
    row_group = _collect_row_group(batches, converter.schema)
    with _open_writer(sink, row_group) as writer:
        while row_group.num_rows:
            writer.write_table(row_group, row_group_size=row_group.num_rows)
            row_count += row_group.num_rows
            del row_group  # before the next one is built
            row_group = _collect_row_group(batches, converter.schema)
    digest = sink.finish_file()
    return ParquetFile(row_count, digest.size, digest.sha256, converter.tags)


class _BlockConverter:
    def __init__(self, fields: Sequence[Field], tag_count: int) -> None:
        self.schema = pa.schema((name, get_arrow_type(type_)) for name, type_ in build_parquet_columns(fields))
        self.tags = [array("q") for _ in range(tag_count)]
        self._fields = fields
        self._parser = BlockParser(tag_count + len(fields))

    def convert_block(self, block: bytes) -> pa.RecordBatch:
        """Return the rows of `block`, and append their tags to `tags`."""
        tag_count, arrow_types = len(self.tags), self.schema.types
        if is_large_row(block):
            values = split_row(memoryview(block))
            block_tags = [array("q", [int(value)]) for value in values[:tag_count]]
            columns = list(map(convert_large_value, values[tag_count:], self._fields, arrow_types))
        else:
            arrays = self._parser.parse_block(block)
            block_tags = list(map(parse_integers, arrays[:tag_count]))
            columns = list(map(convert_column, arrays[tag_count:], self._fields, arrow_types))
        for tag_values, block_values in zip(self.tags, block_tags, strict=True):
            tag_values.extend(block_values)
        rescued_data = _build_rescued_data(self.schema.names, columns)
        return pa.RecordBatch.from_arrays([*(column.values for column in columns), rescued_data], schema=self.schema)


def _build_rescued_data(names: Sequence[str], columns: Sequence[ConvertedColumn]) -> pa.Array:
    """Return for each row a JSON object of its rescued texts by column name, or NULL if it has none."""
    members = None
    for name, (_, texts) in zip(names, columns, strict=False):
        if texts is not None:
            # No rescued text has a control character: they are numbers, times, and JSON without line breaks or tabs.
            escaped_texts = pc.replace_substring(pc.replace_substring(texts, "\\", "\\\\"), '"', '\\"')
            member = pc.binary_join_element_wise(json.dumps(name, ensure_ascii=False) + ':"', escaped_texts, '"', "")
            if members is not None:
                member = pc.coalesce(pc.binary_join_element_wise(members, member, ","), members, member)
            members = member
    if members is None:
        return pa.nulls(len(columns[0].values), pa.string())
    return pc.binary_join_element_wise("{", members, "}", "")


def _collect_row_group(batches: Iterator[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    """Return the next `batches`, until they have ROW_GROUP_BYTES. The table is empty if there are no more."""
    collected_batches, byte_count = [], 0
    for batch in batches:
        collected_batches.append(batch)
        byte_count += batch.get_total_buffer_size()
        if byte_count >= ROW_GROUP_BYTES:
            break
    return pa.Table.from_batches(collected_batches, schema)


def _open_writer(sink: HashingWriter, first_row_group: pa.Table) -> pq.ParquetWriter:
    schema, sample = first_row_group.schema, first_row_group.slice(0, _DICTIONARY_SAMPLE_ROW_COUNT)
    return pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        compression_level=1,
        # Building a dictionary of mostly distinct values takes time and makes the file larger.
        use_dictionary=[name for name in schema.names if _has_repeated_values(sample[name])],
        # The bounds of a string column rarely let a reader skip a row group, and copy a large value several times.
        write_statistics=[field.name for field in schema if field.type not in (pa.string(), pa.binary())],
        # Version 2 pages are not readable everywhere.
        data_page_version="1.0",
        write_page_checksum=True,
        store_decimal_as_integer=True,
        store_schema=False,
    )


def _has_repeated_values(values: pa.ChunkedArray) -> bool:
    if values.nbytes >= ROW_GROUP_BYTES:  # counting would copy a huge value
        return False
    return bool(2 * pc.count_distinct(values).as_py() <= len(values) - values.null_count)
