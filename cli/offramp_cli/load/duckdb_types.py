"""The DuckDB type for each type of the manifest, and the conversion of its values."""

import base64
import json
import re
from collections.abc import Mapping
from functools import partial
from zoneinfo import ZoneInfo

from offramp.catalog.quoting import quote_identifier
from offramp_cli.load.column_types import ColumnType
from offramp_cli.load.json_text import split_array, split_object_values
from offramp_cli.load.sql_types import ArrayType, BuiltinType, CompositeType, DomainType, EnumType, SqlType
from offramp_cli.load.tables import Column, find_duplicate

MAX_DECIMAL_PRECISION = 38
# A number without a usable precision. It is staged as text, and becomes a DECIMAL if one holds all of its values.
UNSIZED_NUMBER = ColumnType("VARCHAR", is_substitute=True)

_TEXT = ColumnType("VARCHAR", is_substitute=True)
_JSON = ColumnType("JSON", _TEXT, takes_json=True, is_substitute=True)
_TEXT_NAMES = ("text", "character varying", "bpchar", "name", '"char"')
_TYPES_BY_NAME = {
    "smallint": "SMALLINT",
    "integer": "INTEGER",
    "bigint": "BIGINT",
    "oid": "UINTEGER",
    "real": "FLOAT",
    "double precision": "DOUBLE",
    "boolean": "BOOLEAN",
    "uuid": "UUID",
    "time": "TIME",
}
_DURATION = re.compile(
    r"P(?:(-?\d+)Y)?(?:(-?\d+)M)?(?:(-?\d+)D)?(?:T(?:(-?\d+)H)?(?:(-?\d+)M)?(?:(-?\d+)(?:\.(\d{1,6}))?S)?)?"
)


def map_column(column: Column, time_zone: ZoneInfo | None) -> ColumnType:
    column_type = _map_type(column.type, time_zone)
    return _JSON if column.is_nested and not column_type.takes_json else column_type


def normalize_case(name: str) -> bytes:
    """Return a key that is equal for the names that DuckDB takes for the same: it ignores the case of ASCII letters."""
    return name.encode().lower()


def quote_string(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _map_type(sql_type: SqlType, time_zone: ZoneInfo | None) -> ColumnType:
    match sql_type:
        case BuiltinType():
            return _map_builtin(sql_type, time_zone)
        case EnumType(_, labels) if labels:
            return ColumnType(f"ENUM({', '.join(map(quote_string, labels))})", _TEXT)
        case DomainType(_, base):
            return _map_type(base, time_zone)
        case ArrayType(element):
            # PostgreSQL's type does not say how many dimensions the arrays have.
            list_type = partial(_build_list_type, fallback=_JSON)
            element_type = _map_type(element, time_zone)
            return list_type(element_type, fallback=list_type(list_type(element_type)))
        case CompositeType(_, members) if members and not find_duplicate(normalize_case(name) for name, _ in members):
            return _build_struct_type({name: _map_type(member_type, time_zone) for name, member_type in members})
        case CompositeType():
            return _JSON
    return _TEXT


def _map_builtin(sql_type: BuiltinType, time_zone: ZoneInfo | None) -> ColumnType:
    match sql_type.name, sql_type.modifiers:
        case name, _ if name in _TEXT_NAMES:
            return ColumnType("VARCHAR")
        case name, _ if name in _TYPES_BY_NAME:
            return ColumnType(_TYPES_BY_NAME[name], _TEXT)
        case "numeric", (precision, scale) if 0 <= scale <= precision <= MAX_DECIMAL_PRECISION:
            return ColumnType(f"DECIMAL({precision},{scale})", UNSIZED_NUMBER).limit_scale(scale)
        case "numeric" | "money", _:
            return UNSIZED_NUMBER
        case "json" | "jsonb", _:
            return ColumnType("JSON", _TEXT, takes_json=True)
        case "bytea", _:
            return ColumnType("BLOB", _TEXT, _convert_base64)
        case "timetz", _:
            # DuckDB reads the offset +00:00:05 as five minutes.
            return ColumnType("TIMETZ", _TEXT).reject_values(r"[+-]\d\d:\d\d:")
        case "date" | "timestamp" | "timestamptz" as name, _:
            column_type = ColumnType(name.upper(), _TEXT)
            local_type = column_type.convert_to_local_time(time_zone if name == "timestamp" else None)
            return local_type.add_conversion(_convert_era, " BC")
        case name, _ if name.startswith("interval"):
            return ColumnType("INTERVAL", _TEXT, _convert_duration)
    return _TEXT


def _convert_base64(text: str) -> str:
    content = base64.b64decode(text, validate=True)
    return "\\x" + content.hex(" ").replace(" ", "\\x") if content else ""


def _convert_era(text: str) -> str:
    """DuckDB ignores BC at the end of a date, and expects (BC) before the time."""
    if not text.endswith(" BC"):
        return text
    date, _, time = text.removesuffix(" BC").partition("T")
    return f"{date} (BC) {time}".rstrip()


def _convert_duration(text: str) -> str:
    if not (match := _DURATION.fullmatch(text)):
        raise ValueError("The interval is not an ISO 8601 duration.")
    years, months, days, hours, minutes, seconds, fraction = match.groups("0")
    microseconds = (int(hours) * 60 + int(minutes)) * 60_000_000 + int(f"{seconds}{fraction:0<6}")
    return f"{int(years) * 12 + int(months)} months {days} days {microseconds} microseconds"


def _build_list_type(element_type: ColumnType, fallback: ColumnType) -> ColumnType:
    def convert_array(text: str) -> str:
        return f"[{','.join(_convert_item(element_type, item) for item in split_array(text))}]"

    return ColumnType(
        f"{element_type.sql}[]",
        fallback,
        convert_array,
        takes_json=True,
        is_substitute=element_type.is_substitute,
        text_structure=f"{element_type.text_structure or 'VARCHAR'}[]",
    )


def _build_struct_type(member_types: Mapping[str, ColumnType]) -> ColumnType:
    def convert_composite(text: str) -> str:
        members = zip(member_types.items(), split_object_values(text), strict=True)
        pairs = (f"{json.dumps(name)}:{_convert_item(member_type, item)}" for (name, member_type), item in members)
        return "{" + ",".join(pairs) + "}"

    members = [(quote_identifier(name), member_type) for name, member_type in member_types.items()]
    text_members = (f"{name} {member_type.text_structure or 'VARCHAR'}" for name, member_type in members)
    return ColumnType(
        f"STRUCT({', '.join(f'{name} {member_type.sql}' for name, member_type in members)})",
        _JSON,
        convert_composite,
        takes_json=True,
        is_substitute=any(member_type.is_substitute for member_type in member_types.values()),
        text_structure=f"STRUCT({', '.join(text_members)})",
    )


def _convert_item(item_type: ColumnType, item: str) -> str:
    """Return `item` as JSON in which every scalar is a string, because DuckDB reads a JSON number as a double."""
    if item == "null":
        return item
    if item.startswith("[") and not item_type.takes_json:
        raise ValueError("The array has more dimensions than its type.")
    text = item_type.convert_item(item)
    return text if item_type.text_structure else json.dumps(text)
