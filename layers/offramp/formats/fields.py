"""A field of an export file, and the kind of value that selects its encoder."""

import re
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise


class Kind(StrEnum):
    """The values are stored in plans."""

    TEXT = "text"
    PLAIN = "plain"  # a string that never needs escaping or quoting, and never starts a spreadsheet formula
    INTEGER = "integer"
    NUMBER = "number"  # may be NaN or infinite
    BOOLEAN = "boolean"
    TIMESTAMP = "timestamp"
    TIMESTAMP_UTC = "timestamptz"
    JSON = "json"  # stored verbatim: may contain line breaks and unpaired surrogates
    JSONB = "jsonb"
    BASE64 = "base64"  # wrapped at 76 characters


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    delta_type: str = "string"  # of the field's column in Parquet, as a primitive type of Delta Lake


def split_row(row: memoryview) -> list[memoryview]:
    """Return the values of `row`, a line in COPY's text format, without copying them."""
    delimiter_offsets = [-1, *(match.start() for match in re.finditer(b"\t", row)), len(row) - 1]
    return [row[start + 1 : end] for start, end in pairwise(delimiter_offsets)]
