"""Encodes blocks of rows in COPY's text format as lines of JSON and CSV."""

import json
import re
from collections.abc import Sequence

from offramp.formats.block_parser import BlockParser
from offramp.formats.column_encoder import Column, parse_column
from offramp.formats.fields import Field, Kind
from offramp.formats.line_assembler import LineAssembler

# Group 1 is an unpaired surrogate. An escaped backslash and a complete pair are matched only to skip them.
_UNPAIRED_SURROGATE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))", re.IGNORECASE)


def encode_json_key(field: Field) -> bytes:
    return json.dumps(field.name, ensure_ascii=False).encode() + b":"


def replace_unpaired_surrogates(json_text: bytes | memoryview) -> bytes:
    """Replace each with U+FFFD, because warehouses reject a whole file that contains one."""
    return _UNPAIRED_SURROGATE.sub(lambda match: "\ufffd".encode() if match[1] else match[0], json_text)


class RowEncoder:
    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self._parser = BlockParser(len(fields))
        first_key, *other_keys = map(encode_json_key, fields)
        prefixes = [b"," + key for key in other_keys]
        self._json_assembler = LineAssembler([b",\n{" + first_key, *prefixes], line_suffix=b"}", null_text=b"null")
        self._ndjson_assembler = LineAssembler([b"{" + first_key, *prefixes], line_suffix=b"}\n", null_text=b"null")
        self._csv_assembler = LineAssembler([b"", *[b";"] * len(other_keys)], line_suffix=b"\n", null_text=b"")

    def parse_block(self, block: bytes) -> list[Column]:
        """Return one Column for each field. `block` must consist of complete rows."""
        arrays = self._parser.parse_block(block)
        return [parse_column(values, field.kind) for values, field in zip(arrays, self._fields, strict=True)]

    def encode_json_items(self, columns: Sequence[Column]) -> memoryview:
        """Return the rows of `columns` as JSON array items. A comma and a line break precede each, the first too."""
        return self._json_assembler.assemble_lines([column.encode_json() for column in columns])

    def encode_ndjson(self, columns: Sequence[Column]) -> memoryview | bytes:
        """Return the rows of `columns` as NDJSON, with each unpaired surrogate replaced by U+FFFD."""
        lines = self._ndjson_assembler.assemble_lines([column.encode_json() for column in columns])
        json_columns = (column for column, field in zip(columns, self._fields, strict=True) if field.kind is Kind.JSON)
        if any(column.find_substrings(b"\\ud", b"\\uD") for column in json_columns):
            return replace_unpaired_surrogates(lines)
        return lines

    def encode_csv_header(self) -> bytes:
        names = (field.name for field in self._fields)
        quoted_names = ('"' + name.replace('"', '""') + '"' if re.search('[;"\r\n]', name) else name for name in names)
        return ";".join(quoted_names).encode() + b"\n"

    def encode_csv_lines(self, columns: Sequence[Column]) -> memoryview:
        return self._csv_assembler.assemble_lines([column.encode_csv() for column in columns])
