"""Lines of any width, in blocks whose sizes vary."""

import random

import pyarrow as pa
import pytest

from offramp.formats.column_encoder import EncodedColumn
from offramp.formats.line_assembler import LineAssembler


@pytest.mark.parametrize("column_count", [1, 3, 64, 300])
def test_lines_equal_those_joined_row_by_row(column_count):
    rng = random.Random(column_count)
    keys = [b" k%d=" % index for index in range(column_count)]
    assembler = LineAssembler(keys, line_suffix=b"\n", null_text=b"null")
    for row_count in (8, 9, 1, 50, 7):
        columns = [
            [None if rng.random() < null_share else b"x" * rng.randrange(3) for _ in range(row_count)]
            for null_share in rng.choices([0, 0.5, 1], k=column_count)
        ]
        expected_lines = [
            b"".join(
                key + (b"null" if value is None else b"<%s>" % value) for key, value in zip(keys, row, strict=True)
            )
            for row in zip(*columns, strict=True)
        ]
        lines = assembler.assemble_lines(
            [EncodedColumn(pa.array(values, pa.binary()), b"<", b">") for values in columns]
        )
        assert bytes(lines) == b"\n".join([*expected_lines, b""])
