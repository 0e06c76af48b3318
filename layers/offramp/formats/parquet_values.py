"""Converts a column of values in COPY's text format to the Arrow type of its Parquet column.

Each conversion first casts the whole column. Only if that fails does it look for the values that the type cannot hold.
"""

import re
from binascii import a2b_base64
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from offramp.formats.column_encoder import Column, get_value_bytes, parse_column
from offramp.formats.fields import Field, Kind
from offramp.formats.large_row import COPY_NULL, parse_slices
from offramp.formats.row_encoder import replace_unpaired_surrogates

_TIMESTAMP = pa.timestamp("us", "UTC")
_ARROW_TYPES = {
    "short": pa.int16(),
    "integer": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "boolean": pa.bool_(),
    "date": pa.date32(),
    "timestamp": _TIMESTAMP,
    "binary": pa.binary(),
    "string": pa.string(),
}
# The years 1 to 9999, the range that every warehouse supports.
_TIME_BOUNDS = {
    pa.date32(): ("0001-01-01", "9999-12-31"),
    _TIMESTAMP: ("0001-01-01T00:00:00Z", "9999-12-31T23:59:59.999999Z"),
}
_MIN_EPOCH_MS, _MAX_EPOCH_MS = -62_135_596_800_000, 253_402_300_799_999
_COPY_TRUE = pa.scalar(b"t", pa.binary())
_NULL_STRING = pa.scalar(None, pa.string())


class ConvertedColumn(NamedTuple):
    values: pa.Array
    # The exact text of each value that `values` does not hold, and NULL in the other rows. None if there are none.
    rescued_texts: pa.Array | None = None


def get_arrow_type(delta_type: str) -> pa.DataType:
    return _ARROW_TYPES.get(delta_type) or pa.decimal128(*map(int, re.findall(r"\d+", delta_type)))


def convert_column(values: pa.Array, field: Field, arrow_type: pa.DataType) -> ConvertedColumn:
    """Convert `values`, a binary array in COPY's text format, to `arrow_type`, the type of `field`."""
    if values.null_count == len(values):
        return ConvertedColumn(pa.nulls(len(values), arrow_type))
    match field.delta_type:
        case "string":
            return _convert_strings(parse_column(values, field.kind).encode_text(), field.kind)
        case "binary":
            # pyarrow has no kernel for base64.
            texts = parse_column(values, field.kind).encode_text().to_pylist()
            return ConvertedColumn(pa.array([text and a2b_base64(text) for text in texts], arrow_type))
        case "boolean":
            return ConvertedColumn(pc.equal(values, _COPY_TRUE))
        case "float" | "double":
            return ConvertedColumn(values.cast(arrow_type))
        case "short" | "integer" | "long":
            return _convert_integers(values, arrow_type)
        case "timestamp" if field.kind is Kind.INTEGER:
            return _convert_epoch_ms(values)
        case "timestamp" | "date":
            return _convert_times(values, field.kind, arrow_type)
        case _:
            return _convert_decimals(values.view(pa.string()), arrow_type)


def convert_large_value(value: memoryview, field: Field, arrow_type: pa.DataType) -> ConvertedColumn:
    """Like `convert_column`, for a single `value`. Unescapes it in slices, which takes one copy instead of several.

    JSON keeps its unpaired surrogates, because rescuing its text would more than double the row.
    """
    if value == COPY_NULL:
        return ConvertedColumn(pa.nulls(1, arrow_type))
    if field.delta_type not in ("string", "binary"):
        return convert_column(_wrap_bytes(value), field, arrow_type)
    text = bytearray()
    for column in parse_slices(value, field.kind):
        text += get_value_bytes(column.encode_text())
    return ConvertedColumn(_wrap_bytes(a2b_base64(text) if field.delta_type == "binary" else text).view(arrow_type))


def _wrap_bytes(value: bytes | bytearray | memoryview) -> pa.Array:
    """Return a binary array whose only element is `value`, without copying it."""
    offset_buffer = pa.array([0, len(value)], pa.int32()).buffers()[1]
    return pa.Array.from_buffers(pa.binary(), 1, [None, offset_buffer, pa.py_buffer(value)])


def _convert_strings(texts: pa.Array, kind: Kind) -> ConvertedColumn:
    # PostgreSQL has validated the UTF-8.
    strings = texts.view(pa.string())
    if kind is not Kind.JSON or not Column(texts).find_substrings(b"\\ud", b"\\uD"):
        return ConvertedColumn(strings)
    # A warehouse could not parse JSON with an unpaired surrogate.
    valid_json = pa.array([text and replace_unpaired_surrogates(text) for text in texts.to_pylist()], pa.string())
    return ConvertedColumn(valid_json, _select_texts(pc.not_equal(valid_json, strings), strings))


def _convert_integers(values: pa.Array, arrow_type: pa.DataType) -> ConvertedColumn:
    try:
        return ConvertedColumn(values.cast(arrow_type))
    except pa.ArrowInvalid:
        # The column was widened after the export was planned.
        integers = values.cast(pa.int64())
        truncated = integers.cast(arrow_type, safe=False)
        is_exact = pc.equal(integers, truncated)
        rescued_texts = _select_texts(pc.invert(is_exact), values.view(pa.string()))
        return ConvertedColumn(pc.if_else(is_exact, truncated, pa.scalar(None, arrow_type)), rescued_texts)


def _convert_decimals(texts: pa.Array, arrow_type: pa.DataType) -> ConvertedColumn:
    try:
        return ConvertedColumn(texts.cast(arrow_type))
    except pa.ArrowInvalid:
        # Rejects NaN, and the values of a column that was widened after the export was planned.
        integer_digit_count, scale = arrow_type.precision - arrow_type.scale, arrow_type.scale
        is_valid = pc.match_substring_regex(texts, rf"^-?0?\d{{0,{integer_digit_count}}}(\.\d{{0,{scale}}})?$")
        decimals = _select_texts(is_valid, texts).cast(arrow_type)
        return ConvertedColumn(decimals, _select_texts(pc.invert(is_valid), texts))


def _convert_epoch_ms(values: pa.Array) -> ConvertedColumn:
    integers = values.cast(pa.int64())
    clamped = pc.min_element_wise(
        pc.max_element_wise(integers, _MIN_EPOCH_MS, skip_nulls=False), _MAX_EPOCH_MS, skip_nulls=False
    )
    is_clamped = pc.not_equal(integers, clamped)
    rescued_texts = _select_texts(is_clamped, values.view(pa.string())) if is_clamped.true_count else None
    return ConvertedColumn(pc.multiply(clamped, 1000).view(_TIMESTAMP), rescued_texts)


def _convert_times(values: pa.Array, kind: Kind, arrow_type: pa.DataType) -> ConvertedColumn:
    parsed_type = pa.timestamp("us") if kind is Kind.TIMESTAMP else arrow_type
    try:
        # pyarrow parses only years of four digits, without an era.
        return ConvertedColumn(values.view(pa.string()).cast(parsed_type).view(arrow_type))
    except pa.ArrowInvalid:
        texts = parse_column(values, kind).encode_text().view(pa.string())
        is_too_early = pc.or_(pc.ends_with(texts, " BC"), pc.equal(texts, "-infinity"))
        is_out_of_range = pc.or_(is_too_early, pc.not_equal(pc.find_substring(texts, "-"), len("yyyy")))
        nearest_bounds = pc.if_else(is_too_early, *_TIME_BOUNDS[arrow_type])
        times = pc.if_else(is_out_of_range, nearest_bounds, texts).cast(arrow_type)
        return ConvertedColumn(times, _select_texts(is_out_of_range, texts))


def _select_texts(mask: pa.Array, texts: pa.Array) -> pa.Array:
    """Return `texts` with NULL in the rows that `mask` does not select."""
    return pc.if_else(mask, texts, _NULL_STRING)
