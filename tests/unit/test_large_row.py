"""A row that is encoded in slices equals the same row encoded as a block."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offramp.formats import large_row
from offramp.formats.fields import Field, Kind
from offramp.formats.large_row import LargeRow
from offramp.formats.row_encoder import RowEncoder

# In COPY's text format.
TEXT_TOKENS = [*"a'=-;\"\x01é", r"\\", r"\n", r"\t", r"\v", r"\r", "N", "ud83d", "v"]
JSON_TOKENS = [*"a=;", r"\\\\", r"\\ud83d", r"\\uDE00", r"\\u0041", r'\\"', r"\\n", r"\n", "ud83d"]
SHORT_VALUES = {
    Kind.TIMESTAMP: ["2026-01-01 00:00:00", "-infinity"],
    Kind.TIMESTAMP_UTC: ["2026-01-01 00:00:00.5+00", "0044-03-15 12:00:00+00 BC"],
    Kind.NUMBER: ["-1.50", "-Infinity"],
    Kind.BOOLEAN: ["t", "f"],
    Kind.PLAIN: ["a-b"],
    Kind.BASE64: ["", r"+A\n+A"],
}
STRATEGIES_BY_KIND = {kind: st.sampled_from(values) for kind, values in SHORT_VALUES.items()} | {
    Kind.TEXT: st.lists(st.sampled_from(TEXT_TOKENS), max_size=12).map("".join),
    Kind.JSON: st.lists(st.sampled_from(JSON_TOKENS), min_size=1, max_size=12).map("".join),
}
FIELDS = [Field(kind.value, kind) for kind in STRATEGIES_BY_KIND]


@pytest.mark.parametrize("tokens_per_slice", [1, 3])
def test_slices_and_block_have_the_same_encoding(monkeypatch, tokens_per_slice):
    pattern = large_row._SLICE.pattern.replace(b"16384", b"%d" % tokens_per_slice)
    monkeypatch.setattr(large_row, "_SLICE", re.compile(pattern, large_row._SLICE.flags))
    encoder = RowEncoder(FIELDS)

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(st.tuples(*(strategy | st.just(r"\N") for strategy in STRATEGIES_BY_KIND.values())))
    def compare_encodings(values):
        block = "\t".join(values).encode() + b"\n"
        row, columns = LargeRow(b"7\t" + block, FIELDS), encoder.parse_block(block)
        assert b",\n" + b"".join(row.encode_json()) == bytes(encoder.encode_json_items(columns))
        assert b"".join(row.encode_json(replace_surrogates=True)) + b"\n" == bytes(encoder.encode_ndjson(columns))
        assert b"".join(row.encode_csv()) == bytes(encoder.encode_csv_lines(columns))

    compare_encodings()
