"""Encodes a column of values in COPY's text format as JSON, as CSV and as unquoted text.

Every operation works on a whole column of bytes. A column is first searched for the few bytes that need escaping or
quoting. That is far cheaper than processing each value, and most columns contain none.
"""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from offramp.formats.fields import Kind

_BACKSLASH = b"\\"
_ESCAPED_BACKSLASH = 2 * _BACKSLASH
_COPY_ESCAPES = {b"\\b": b"\b", b"\\f": b"\f", b"\\n": b"\n", b"\\r": b"\r", b"\\t": b"\t", b"\\v": b"\v"}
# JSON has all of COPY's escapes except \v, and also requires these. PostgreSQL's text never contains a NUL.
_JSON_ESCAPES = {b'"': b'\\"'} | {bytes([code]): b"\\u%04x" % code for code in (*range(1, 8), *range(14, 32))}
# Inside a JSON string these are escaped twice, so one that is escaped once is white space between tokens.
_JSON_WHITESPACE = dict.fromkeys((b"\\n", b"\\r", b"\\t"), b" ")
_CSV_SPECIAL_BYTES = (b'"', b";", b"\n", b"\r")
FORMULA_PREFIXES = (b"=", b"+", b"-", b"@", b"\t", b"\r")
_NON_FINITE_NUMBERS = pa.array([b"NaN", b"Infinity", b"-Infinity"])
_EMPTY, _COPY_TRUE, _TRUE, _FALSE = (pa.scalar(text, pa.binary()) for text in (b"", b"t", b"true", b"false"))


@dataclass(frozen=True)
class EncodedColumn:
    """Each non-NULL element of `values` is to be written between `prefix` and `suffix`."""

    values: pa.Array
    prefix: bytes = b""
    suffix: bytes = b""


def get_value_bytes(values: pa.Array) -> memoryview:
    """Return the concatenated bytes of the binary array `values`, without copying them."""
    _, offset_buffer, data_buffer = values.buffers()
    offsets = memoryview(offset_buffer).cast("B").cast("i")
    return memoryview(data_buffer or b"").cast("B")[offsets[values.offset] : offsets[values.offset + len(values)]]


class Column:
    """Values that are valid JSON and CSV unchanged. Each subclass encodes another kind of value."""

    def __init__(self, values: pa.Array) -> None:
        self.values = values

    @cached_property
    def value_bytes(self) -> bytes:
        return bytes(get_value_bytes(self.values))

    def find_substrings(self, *substrings: bytes) -> list[bytes]:
        """Return those of `substrings` that occur in the concatenated values."""
        value_bytes = self.value_bytes
        return [substring for substring in substrings if substring in value_bytes]

    def encode_json(self) -> EncodedColumn:
        return EncodedColumn(self.values)

    def encode_csv(self) -> EncodedColumn:
        return EncodedColumn(self.values)

    def encode_text(self) -> pa.Array:
        """Return the values without any quoting or escaping."""
        return self.values

    def replace_escapes(self, escapes: Mapping[bytes, bytes], backslash: bytes = _BACKSLASH) -> "Column":
        """Return the column with COPY's `escapes` replaced, and each escaped backslash replaced by `backslash`."""
        if not self.find_substrings(_BACKSLASH):
            return self
        replacements = {escape: escapes[escape] for escape in self.find_substrings(*escapes)}
        if self.find_substrings(_ESCAPED_BACKSLASH):
            if replacements:
                # Replace each escaped backslash with NUL first, so that it cannot form an escape with the next byte.
                replacements = {_ESCAPED_BACKSLASH: b"\0", **replacements, b"\0": backslash}
            else:
                replacements = {_ESCAPED_BACKSLASH: backslash}
        return Column(_replace_substrings(self.values, replacements))

    def quote_csv_values(self, values: pa.Array, always_quote: pa.Array | None = None) -> EncodedColumn:
        """Quote the `values` that contain a special byte, and those selected by the mask `always_quote`.

        `values` must contain no special byte that this column lacks.
        """
        needs_quotes, special_bytes = always_quote, self.find_substrings(*_CSV_SPECIAL_BYTES)
        for special_byte in special_bytes:
            if needs_quotes is None or needs_quotes.false_count:
                matches = pc.match_substring(values, special_byte)
                needs_quotes = matches if needs_quotes is None else pc.or_(needs_quotes, matches)
        if needs_quotes is None:
            return EncodedColumn(values)
        if b'"' in special_bytes:
            values = pc.replace_substring(values, b'"', b'""')
        if needs_quotes.false_count == 0:
            return EncodedColumn(values, b'"', b'"')
        return EncodedColumn(_wrap_values(needs_quotes, values, b'"', b'"'))

    def get_first_bytes(self) -> bytes:
        """Return the first byte of each value. An empty value yields the first byte of the next one."""
        _, offset_buffer, _ = self.values.buffers()
        offsets = pa.Array.from_buffers(pa.int32(), len(self.values), [None, offset_buffer])
        terminated = pa.py_buffer(self.value_bytes + b"\0")
        byte_array = pa.Array.from_buffers(pa.uint8(), terminated.size, [None, terminated])
        return bytes(byte_array.take(offsets).buffers()[1])[: len(self.values)]


def parse_integers(values: pa.Array) -> "array[int]":
    """Return the binary array `values`, whose elements must be the text of 64-bit integers. A NULL becomes 0."""
    integers = values.cast(pa.int64())
    return array("q", integers.buffers()[1].to_pybytes()[: 8 * len(integers)])


class _TextColumn(Column):
    def encode_json(self) -> EncodedColumn:
        values = self.values
        if self.find_substrings(_BACKSLASH) and self.find_substrings(b"\\v"):
            values = self.replace_escapes({b"\\v": b"\\u000b"}, backslash=_ESCAPED_BACKSLASH).values
        escapes = {character: _JSON_ESCAPES[character] for character in self.find_substrings(*_JSON_ESCAPES)}
        return EncodedColumn(_replace_substrings(values, escapes), b'"', b'"')

    def encode_csv(self) -> EncodedColumn:
        column = self.replace_escapes(_COPY_ESCAPES)
        values = column.values
        if formula_prefixes := column.find_substrings(*FORMULA_PREFIXES):
            first_bytes = column.get_first_bytes()
            if any(prefix in first_bytes for prefix in formula_prefixes):
                is_formula = pc.is_in(pc.binary_slice(values, 0, 1), pa.array(formula_prefixes))
                values = _wrap_values(is_formula, values, b"'", b"")
        return column.quote_csv_values(values, always_quote=pc.equal(values, _EMPTY))

    def encode_text(self) -> pa.Array:
        return self.replace_escapes(_COPY_ESCAPES).values


class _PlainColumn(Column):
    def __init__(self, values: pa.Array, suffix: bytes = b"") -> None:
        super().__init__(values)
        self._suffix = suffix

    def encode_json(self) -> EncodedColumn:
        return EncodedColumn(self.values, b'"', self._suffix + b'"')

    def encode_csv(self) -> EncodedColumn:
        return EncodedColumn(self.values, suffix=self._suffix)

    def encode_text(self) -> pa.Array:
        if not self._suffix:
            return self.values
        return pc.binary_join_element_wise(self.values, pa.scalar(self._suffix, pa.binary()), _EMPTY)


class _NumberColumn(Column):
    def encode_json(self) -> EncodedColumn:
        if not self.find_substrings(b"N", b"I"):
            return EncodedColumn(self.values)
        return EncodedColumn(_wrap_values(pc.is_in(self.values, _NON_FINITE_NUMBERS), self.values, b'"', b'"'))

    def encode_csv(self) -> EncodedColumn:
        if not self.find_substrings(b"I"):
            return EncodedColumn(self.values)
        return EncodedColumn(pc.replace_substring(self.values, b"-I", b"'-I"))


class _JsonColumn(Column):
    def encode_csv(self) -> EncodedColumn:
        return self.quote_csv_values(self.values)


def parse_column(values: pa.Array, kind: Kind) -> Column:
    """Return the Column that encodes `values`, a binary array in COPY's text format, as `kind`."""
    match kind:
        case Kind.TEXT:
            return _TextColumn(values)
        case Kind.PLAIN:
            return _PlainColumn(values)
        case Kind.INTEGER:
            return Column(values)
        case Kind.NUMBER:
            return _NumberColumn(values)
        case Kind.BOOLEAN:
            return Column(pc.if_else(pc.equal(values, _COPY_TRUE), _TRUE, _FALSE))
        case Kind.TIMESTAMP:
            return _parse_timestamps(Column(values), zone_suffix=b"+00:00")
        case Kind.TIMESTAMP_UTC:
            return _parse_timestamps(Column(values), zone_suffix=b":00")
        case Kind.BASE64:
            return _TextColumn(pc.replace_substring(values, b"\\n", b""))
        case Kind.JSONB:
            return _JsonColumn(Column(values).replace_escapes({}).values)
        case Kind.JSON:
            return _JsonColumn(Column(values).replace_escapes(_JSON_WHITESPACE).values)


def _parse_timestamps(column: Column, zone_suffix: bytes) -> Column:
    """Convert values such as `2026-10-18 09:15:00.123+00` to ISO 8601. `zone_suffix` completes the UTC offset.

    Infinities and years BC keep PostgreSQL's notation, which PostgreSQL can read back.
    """
    values = column.values
    if column.find_substrings(b"i", b"B"):
        iso_values = pc.replace_substring(values, b" ", b"T", max_replacements=1)
        return _TextColumn(pc.replace_substring_regex(iso_values, rb"(\d)( BC)?$", rb"\1" + zone_suffix + rb"\2"))
    validity_buffer, offset_buffer, _ = values.buffers()
    data_buffer = pa.py_buffer(column.value_bytes.replace(b" ", b"T"))
    iso_values = pa.Array.from_buffers(pa.binary(), len(values), [validity_buffer, offset_buffer, data_buffer])
    return _PlainColumn(iso_values, zone_suffix)


def _replace_substrings(values: pa.Array, replacements: Mapping[bytes, bytes]) -> pa.Array:
    for substring, replacement in replacements.items():
        values = pc.replace_substring(values, substring, replacement)
    return values


def _wrap_values(mask: pa.Array, values: pa.Array, prefix: bytes, suffix: bytes) -> pa.Array:
    """Return `values` with `prefix` and `suffix` added to the elements that `mask` selects."""
    if not mask.true_count:
        return values
    prefix_scalar, suffix_scalar = pa.scalar(prefix, pa.binary()), pa.scalar(suffix, pa.binary())
    return pc.if_else(mask, pc.binary_join_element_wise(prefix_scalar, values, suffix_scalar, _EMPTY), values)
