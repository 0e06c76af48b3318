"""Encodes one very large row in slices. Encoding it as a block takes about ten times its size in memory."""

import re
from collections.abc import Iterator, Sequence

import pyarrow as pa

from offramp.formats.column_encoder import Column, get_value_bytes, parse_column
from offramp.formats.fields import Field, Kind, split_row
from offramp.formats.row_encoder import encode_json_key, replace_unpaired_surrogates

LARGE_ROW_BYTES = 8 * 2**20
COPY_NULL = b"\\N"
# At most 1 MiB of COPY's text format. It never ends inside one of COPY's escapes, nor inside these escapes of JSON,
# whose backslashes COPY has doubled: a backslash, a surrogate pair, or another code point.
_SLICE = re.compile(
    rb"(?:[^\\]{1,64} | \\\\\\\\ | \\\\ud[89ab]\w\w\\\\ud[c-f]\w\w | \\\\u\w{4} | \\.){1,16384}+",
    re.VERBOSE | re.IGNORECASE,
)


def is_large_row(block: bytes) -> bool:
    """Return whether `block` is a single row of more than LARGE_ROW_BYTES."""
    return len(block) > LARGE_ROW_BYTES and block.find(b"\n") == len(block) - 1


class LargeRow:
    """A `row` in COPY's text format. Any columns that precede `fields` are ignored."""

    def __init__(self, row: bytes, fields: Sequence[Field]) -> None:
        values = split_row(memoryview(row))
        self._values = list(zip(fields, values[-len(fields) :], strict=True))

    def encode_json(self, *, replace_surrogates: bool = False) -> Iterator[bytes]:
        """Yield the row as a JSON object. With `replace_surrogates`, each unpaired one becomes U+FFFD."""
        for index, (field, value) in enumerate(self._values):
            yield (b"," if index else b"{") + encode_json_key(field)
            if value == COPY_NULL:
                yield b"null"
                continue
            for slice_index, column in enumerate(parse_slices(value, field.kind)):
                encoded = column.encode_json()
                text = (b"" if slice_index else encoded.prefix) + get_value_bytes(encoded.values)
                yield replace_unpaired_surrogates(text) if replace_surrogates and field.kind is Kind.JSON else text
            yield encoded.suffix
        yield b"}"

    def encode_csv(self) -> Iterator[bytes]:
        """Yield the row as a CSV line."""
        for index, (field, value) in enumerate(self._values):
            if index:
                yield b";"
            if value != COPY_NULL:
                yield from _encode_csv_value(value, field.kind)
        yield b"\n"


def _encode_csv_value(value: memoryview, kind: Kind) -> Iterator[bytes]:
    """Yield the CSV of each slice without its own quotes, and quote the whole value if any slice needs that."""
    # A slice of base64 that is only a line break becomes empty, which needs quotes only as the whole value.
    columns = (column for column in parse_slices(value, kind) if column.value_bytes or not value)
    quote = b'"' if any(column.encode_csv().prefix for column in columns) else b""
    yield quote
    for slice_index, column in enumerate(parse_slices(value, kind)):
        encoded = column.encode_csv()
        text = bytes(get_value_bytes(encoded.values)) + encoded.suffix.removesuffix(b'"')
        # Only the value's start gets the apostrophe that disables a formula.
        has_added_apostrophe = text.startswith(b"'") and not column.value_bytes.startswith(b"'")
        yield text[1:] if slice_index and has_added_apostrophe else text
    yield quote


def parse_slices(value: memoryview, kind: Kind) -> Iterator[Column]:
    """Yield at least one column of one element. Only strings and JSON are long enough to have several."""
    for text in (match[0] for match in _SLICE.finditer(value)) if value else [b""]:
        yield parse_column(pa.array([text], pa.binary()), kind)
