"""Splits blocks of rows in COPY's text format into columns."""

import pyarrow as pa
from pyarrow import csv

_PARSE_OPTIONS = csv.ParseOptions(delimiter="\t", quote_char=False, ignore_empty_lines=False)
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def preserve_byte_order_mark(block: bytes) -> bytes:
    """Repeat a leading U+FEFF: pyarrow strips one as a byte order mark, even if it belongs to the first value."""
    return _BYTE_ORDER_MARK + block if block.startswith(_BYTE_ORDER_MARK) else block


class BlockParser:
    def __init__(self, column_count: int) -> None:
        self._column_names = [str(index) for index in range(column_count)]
        # By default pyarrow reads the strings NA and null as NULL.
        self._convert_options = csv.ConvertOptions(
            column_types=dict.fromkeys(self._column_names, pa.binary()), null_values=["\\N"], strings_can_be_null=True
        )

    def parse_block(self, block: bytes) -> list[pa.Array]:
        """Return a binary array for each column, still escaped. `block` must consist of complete rows."""
        block = preserve_byte_order_mark(block)
        read_options = csv.ReadOptions(column_names=self._column_names, block_size=len(block) + 1, use_threads=False)
        table = csv.read_csv(pa.BufferReader(block), read_options, _PARSE_OPTIONS, self._convert_options)
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
