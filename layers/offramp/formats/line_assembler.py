"""Assembles encoded columns into lines.

A line is a sequence of slots that alternate between separators and values. A separator closes the previous value and
opens the next, so it has four variants, depending on which of the two is NULL. All variants and all columns are
concatenated into one array, the pool, and a single `take` copies them out in file order. That is about three times as
fast as joining the columns row by row.
"""

import sys
from array import array
from collections.abc import Sequence
from itertools import chain, pairwise

import pyarrow as pa
import pyarrow.compute as pc

from offramp.formats.column_encoder import EncodedColumn, get_value_bytes

_INDEX_TYPE, _INDEX_BYTES = pa.int32(), 4
_LOWEST_BYTE_OFFSET = 0 if sys.byteorder == "little" else _INDEX_BYTES - 1
_VARIANTS_PER_SEPARATOR = 4


class LineAssembler:
    def __init__(self, column_prefixes: Sequence[bytes], *, line_suffix: bytes, null_text: bytes) -> None:
        """Each value follows its column's prefix, `line_suffix` follows the last one, and NULL is `null_text`."""
        self._delimiters = [*column_prefixes, line_suffix]
        self._null_text = null_text
        self._slots_per_line = 2 * len(column_prefixes) + 1
        self._line_capacity = 0

    def assemble_lines(self, columns: Sequence[EncodedColumn]) -> memoryview:
        """Return one line for each row of `columns`."""
        row_count = len(columns[0].values)
        self._reserve_capacity(row_count)
        # With padding, a column has the same offset in the pool of every block, so the indexes can be precomputed.
        padding = self._padding[row_count:]
        padded_columns = chain.from_iterable((column.values, padding) for column in columns)
        pool = pa.concat_arrays([self._build_separators(columns), *padded_columns])
        pool_indexes = self._select_variants(columns, row_count)
        return get_value_bytes(pc.take(_drop_validity(pool), pool_indexes, boundscheck=False))

    def _select_variants(self, columns: Sequence[EncodedColumn], row_count: int) -> pa.Array:
        """Return the pool index of every slot. A separator's variants differ only in the index's lowest byte."""
        line_bytes = self._slots_per_line * _INDEX_BYTES
        indexes = bytearray(self._indexes[: row_count * line_bytes])
        no_nulls = self._zeros[:row_count]
        null_flags = (
            column.values.is_null().cast(pa.uint8()) if column.values.null_count else no_nulls for column in columns
        )
        for separator_index, (previous, following) in enumerate(pairwise([no_nulls, *null_flags, no_nulls])):
            if previous is not no_nulls or following is not no_nulls:
                first_variant = pa.scalar(_VARIANTS_PER_SEPARATOR * separator_index % 256, pa.uint8())
                variants = pc.add(pc.add(previous, previous), pc.add(following, first_variant))
                offset = 2 * separator_index * _INDEX_BYTES + _LOWEST_BYTE_OFFSET
                indexes[offset::line_bytes] = variants.buffers()[1][:row_count]
        return pa.Array.from_buffers(_INDEX_TYPE, row_count * self._slots_per_line, [None, pa.py_buffer(indexes)])

    def _build_separators(self, columns: Sequence[EncodedColumn]) -> pa.Array:
        """Return the four variants of each separator, at index 2 * (previous is NULL) + (next is NULL)."""
        suffixes = [b"", *(column.suffix for column in columns)]
        prefixes = [*(column.prefix for column in columns), b""]
        return pa.array(
            [
                closing + delimiter + opening
                for suffix, delimiter, prefix in zip(suffixes, self._delimiters, prefixes, strict=True)
                for closing in (suffix, b"")
                for opening in (prefix, self._null_text)
            ],
            pa.binary(),
        )

    def _reserve_capacity(self, row_count: int) -> None:
        """Precompute the pool index of every slot of at least `row_count` lines without a NULL."""
        if row_count <= self._line_capacity:
            return
        self._line_capacity = capacity = row_count + row_count // 8
        first_value_index, column_count = _VARIANTS_PER_SEPARATOR * len(self._delimiters), len(self._delimiters) - 1
        value_indexes = pa.arange(first_value_index, first_value_index + column_count * capacity).cast(_INDEX_TYPE)
        column_major = array("i", value_indexes.buffers()[1].to_pybytes())
        indexes = array("i", [_VARIANTS_PER_SEPARATOR * (slot // 2) for slot in range(self._slots_per_line)]) * capacity
        for index in range(column_count):
            indexes[2 * index + 1 :: self._slots_per_line] = column_major[index * capacity : (index + 1) * capacity]
        self._indexes = memoryview(indexes).cast("B")
        self._padding = pa.repeat(pa.scalar(b"", pa.binary()), capacity)
        self._zeros = pa.repeat(pa.scalar(0, pa.uint8()), capacity)


def _drop_validity(values: pa.Array) -> pa.Array:
    """Return `values` with each NULL as an empty value. `take` is several times slower with a validity bitmap."""
    return pa.Array.from_buffers(values.type, len(values), [None, *values.buffers()[1:]])
