"""Type names, conversions and quoting rules of each warehouse's SQL dialect."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

# The primitive types of Delta Lake other than decimal, and json. Each has its name in BigQuery, Snowflake and DuckDB.
_TYPE_NAMES = {
    "string": ("STRING", "VARCHAR", "VARCHAR"),
    **dict.fromkeys(("short", "integer", "long"), ("INT64", "BIGINT", "BIGINT")),
    "float": ("FLOAT64", "DOUBLE", "FLOAT"),
    "double": ("FLOAT64", "DOUBLE", "DOUBLE"),
    "boolean": ("BOOL", "BOOLEAN", "BOOLEAN"),
    "date": ("DATE", "DATE", "DATE"),
    "timestamp": ("TIMESTAMP", "TIMESTAMP_LTZ", "TIMESTAMPTZ"),
    "binary": ("BYTES", "BINARY", "BLOB"),
    "json": ("JSON", "VARIANT", "JSON"),
}


@dataclass(frozen=True)
class Dialect:
    warehouse: Literal["BigQuery", "Snowflake", "DuckDB"]
    type_names: dict[str, str]
    quote_identifier: Callable[[str], str]
    quote_literal: Callable[[str], str]
    # Format strings for SQL. A conversion that fails yields NULL, so that one value cannot break every query.
    json_to_text_sql: str
    text_to_json_sql: str
    cast_function: str

    def get_type_name(self, type_name: str) -> str:
        """Return the SQL type for `type_name`, which is a primitive type of Delta Lake or json."""
        if not type_name.startswith("decimal"):
            return self.type_names[type_name]
        if self.warehouse != "BigQuery":
            return type_name.upper()
        precision, scale = map(int, re.findall(r"\d+", type_name))
        return "NUMERIC" if precision - scale <= 29 and scale <= 9 else "BIGNUMERIC"

    def build_conversion_sql(self, sql: str, source_type: str, target_type: str) -> str:
        """Return SQL that converts `sql` from `source_type`, which is string or json, to `target_type`."""
        if target_type == "json":
            return self.text_to_json_sql.format(sql)
        text_sql = self.json_to_text_sql.format(sql) if source_type == "json" else sql
        if target_type == "string":
            return text_sql
        return f"{self.cast_function}({text_sql} AS {self.get_type_name(target_type)})"


def _select_type_names(index: int) -> dict[str, str]:
    return {type_name: sql_names[index] for type_name, sql_names in _TYPE_NAMES.items()}


def _quote_with_doubling(quote: str, text: str) -> str:
    return quote + text.replace(quote, quote * 2) + quote


def _quote_with_backslashes(quote: str, text: str) -> str:
    return quote + text.replace("\\", "\\\\").replace(quote, "\\" + quote) + quote


DIALECTS = (
    Dialect(
        "BigQuery",
        _select_type_names(0),
        quote_identifier=lambda name: _quote_with_backslashes("`", name),
        quote_literal=lambda text: _quote_with_backslashes("'", text),
        json_to_text_sql="JSON_VALUE({}, '$')",
        text_to_json_sql="SAFE.PARSE_JSON({}, wide_number_mode => 'round')",
        cast_function="SAFE_CAST",
    ),
    Dialect(
        "Snowflake",
        _select_type_names(1),
        # Snowflake folds unquoted identifiers to uppercase, so only an uppercase name can be queried without quotes.
        quote_identifier=lambda name: _quote_with_doubling('"', name.upper()),
        quote_literal=lambda text: _quote_with_doubling("'", text.replace("\\", "\\\\")),
        json_to_text_sql="{}::VARCHAR",
        text_to_json_sql="TRY_PARSE_JSON({}, 'd')",
        cast_function="TRY_CAST",
    ),
    Dialect(
        "DuckDB",
        _select_type_names(2),
        quote_identifier=lambda name: _quote_with_doubling('"', name),
        quote_literal=lambda text: _quote_with_doubling("'", text),
        json_to_text_sql="{} ->> '$'",
        text_to_json_sql="TRY_CAST({} AS JSON)",
        cast_function="TRY_CAST",
    ),
)
