"""The limit on a row's size, which bounds a worker's memory and the length of a line that a warehouse must load."""

from collections.abc import Mapping, Sequence

from offramp.errors import Code, OfframpError
from offramp.formats.fields import Field, Kind, split_row

MAX_ROW_BYTES = 256 * 2**20

# JSON writes a control character as \u0001. COPY has already escaped those that have a short escape, except \v.
_MAX_EXPANSION = 6
_UNESCAPED_CONTROL_BYTES = bytes([*range(1, 8), *range(14, 32)])
_SCAN_BYTES = 2**20


def require_row_within_limit(row: memoryview, fields: Sequence[Field], subject: str) -> None:
    """Raise ROW_TOO_LARGE if the values of `row`, in COPY's text format, exceed MAX_ROW_BYTES once escaped for JSON."""
    if len(row) * _MAX_EXPANSION <= MAX_ROW_BYTES:
        return
    # Tags can precede the fields.
    sizes_by_name = {
        field.name: _measure_json_string(value) if field.kind is Kind.TEXT else len(value)
        for field, value in zip(fields, split_row(row)[-len(fields) :], strict=True)
    }
    if sum(sizes_by_name.values()) > MAX_ROW_BYTES:
        raise build_row_size_error(subject, sizes_by_name)


def build_row_size_error(subject: str, sizes_by_name: Mapping[str, int]) -> OfframpError:
    column_name = max(sizes_by_name, key=sizes_by_name.__getitem__)
    return OfframpError(
        Code.ROW_TOO_LARGE,
        f"{subject}: a row is larger than {MAX_ROW_BYTES // 2**20} MiB as JSON; its largest value is in "
        f"{column_name}. Shorten that value, or drop the column or shorten it with the field's SQL.",
    )


def _measure_json_string(value: memoryview) -> int:
    """Return the size of `value` as a JSON string. Each `\\v` counts as an escape, so this can be slightly too high."""
    byte_count = len(value)
    for offset in range(0, len(value), _SCAN_BYTES):
        chunk = bytes(value[offset : offset + _SCAN_BYTES])
        control_count = len(chunk) - len(chunk.translate(None, _UNESCAPED_CONTROL_BYTES))
        byte_count += 5 * control_count + 4 * chunk.count(b"\\v") + chunk.count(b'"')
    return byte_count
