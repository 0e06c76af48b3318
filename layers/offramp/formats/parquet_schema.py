"""The names and types of the columns in a Parquet file. Does not import pyarrow."""

import re
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from offramp.formats.fields import Field

RESCUED_DATA_NAME = "_rescued_data"

# Spark and Delta Lake reject some ASCII punctuation and white space in a column name, and BigQuery most of the rest.
_UNSAFE_CHARACTER = re.compile(r"[^A-Za-z0-9_\x80-\U0010ffff]")


class ParquetColumn(NamedTuple):
    name: str
    type: str  # a primitive type of Delta Lake


def build_parquet_columns(fields: Sequence[Field]) -> list[ParquetColumn]:
    """Return a column for each of `fields`, followed by `_rescued_data`."""
    names = build_column_names([field.name for field in fields])
    columns = [ParquetColumn(name, field.delta_type) for name, field in zip(names, fields, strict=True)]
    return [*columns, ParquetColumn(RESCUED_DATA_NAME, "string")]


def build_column_names(field_names: Sequence[str]) -> list[str]:
    """Return a safe column name for each of `field_names`, unique even if letter case is ignored.

    An unsafe character becomes an underscore, and a duplicate gets the suffix _2, _3 and so on. A name that needs
    neither change is never given to another field.
    """
    used_names = {RESCUED_DATA_NAME}

    def reserve_name(name: str) -> bool:
        is_available = name.casefold() not in used_names
        used_names.add(name.casefold())
        return is_available

    def choose_name(field_name: str) -> str:
        stem = _UNSAFE_CHARACTER.sub("_", field_name) or "_"
        return next(filter(reserve_name, (f"{stem}_{number}" if number > 1 else stem for number in count(1))))

    unchanged_names = [
        name if not _UNSAFE_CHARACTER.search(name) and reserve_name(name) else "" for name in field_names
    ]
    return [name or choose_name(field_name) for name, field_name in zip(unchanged_names, field_names, strict=True)]
