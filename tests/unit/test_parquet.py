"""The Parquet encoder's column names, row groups and large rows."""

import hashlib
import io
import struct

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offramp.formats import large_row, parquet_encoder
from offramp.formats.fields import Field, Kind
from offramp.formats.parquet_encoder import write_parquet
from offramp.formats.parquet_schema import build_column_names


def encode_blocks(fields, blocks, tag_count=0):
    """Return the description of the written file, and a reader for it."""
    output_file = io.BytesIO()
    file = write_parquet(fields, blocks, output_file, tag_count=tag_count)
    assert (file.size, file.sha256) == (output_file.tell(), hashlib.sha256(output_file.getvalue()).hexdigest())
    return file, pq.ParquetFile(output_file)


@pytest.mark.parametrize(
    ("field_names", "expected"),
    [
        (["a b", "a_b", "a-b"], ["a_b_2", "a_b", "a_b_3"]),
        (["Id", "ID", "id_2"], ["Id", "ID_3", "id_2"]),
        (["_Rescued_Data", "Ä", "ä", "数量"], ["_Rescued_Data_2", "Ä", "ä_2", "数量"]),
        ([" ,;{}()\n\t=", ""], ["_" * 10, "_"]),
    ],
)
def test_column_names(field_names, expected):
    assert build_column_names(field_names) == expected


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("aA _2", max_size=3), unique=True))
def test_column_names_are_unique_and_need_no_further_change(field_names):
    names = build_column_names(field_names)
    assert len({name.lower() for name in names}) == len(field_names)
    assert build_column_names(names) == names


def test_file_without_rows_has_a_schema():
    file, reader = encode_blocks([Field("id", Kind.INTEGER, "long")], [])
    assert (file.row_count, reader.num_row_groups, reader.schema_arrow.names) == (0, 0, ["id", "_rescued_data"])


def test_rows_and_tags_keep_their_order_across_row_groups(monkeypatch):
    monkeypatch.setattr(parquet_encoder, "ROW_GROUP_BYTES", 2000)
    blocks = [b"".join(b"%d\t%d\n" % (-n, n) for n in range(start, start + 100)) for start in range(0, 1000, 100)]
    file, reader = encode_blocks([Field("id", Kind.INTEGER, "long")], blocks, tag_count=1)
    assert reader.num_row_groups > 2
    assert reader.read()["id"].to_pylist() == [-tag for tag in file.tags[0]] == list(range(file.row_count))
    assert file.row_count == 1000


def test_dictionary_keeps_the_sign_of_zero():
    _, reader = encode_blocks([Field("v", Kind.NUMBER, "double")], [b"0\n-0\nNaN\n" * 20])
    expected = [struct.pack("d", value) for value in (0.0, -0.0, float("nan"))] * 20
    assert [struct.pack("d", value) for value in reader.read()["v"].to_pylist()] == expected


def test_large_row_has_the_same_values_as_in_a_block(monkeypatch):
    values_by_field = {
        Field("text", Kind.TEXT): "é\\\\n\\n\\v😀".encode() * 20_000,
        Field("empty", Kind.TEXT): b"",
        Field("null", Kind.TEXT): b"\\N",
        Field("bytes", Kind.BASE64, "binary"): b"\\n".join([b"QUJD" * 19] * 20_000) + b"\\nQQ==",
        Field("json", Kind.JSON): b"[\\n" + b'"\\\\ud83d\\\\ude00",' * 20_000 + b"1]",
        Field("time", Kind.TIMESTAMP, "timestamp"): b"infinity",
        Field("time_text", Kind.TIMESTAMP): b"2026-01-02 03:04:05",
        Field("price", Kind.NUMBER, "decimal(4,2)"): b"-1.50",
    }
    block = b"7\t" + b"\t".join(values_by_field.values()) + b"\n"
    _, block_reader = encode_blocks(list(values_by_field), [block], tag_count=1)
    monkeypatch.setattr(large_row, "LARGE_ROW_BYTES", 0)
    file, reader = encode_blocks(list(values_by_field), [block], tag_count=1)
    [row] = reader.read().to_pylist()
    assert [row] == block_reader.read().to_pylist()
    assert (row["text"], row["bytes"]) == ("é\\n\n\v😀" * 20_000, b"ABC" * 380_000 + b"A")
    assert list(file.tags[0]) == [7]
    _, reader = encode_blocks([Field("json", Kind.JSON)], [b'"\\\\ud83d"\n'])
    assert reader.read().to_pylist() == [{"json": '"\\ud83d"', "_rescued_data": None}]
