"""The columns that a recipe loads events into, and the types that its view converts them to.

A type is a primitive type of Delta Lake, or json.
"""

from collections.abc import Sequence
from typing import NamedTuple

from offramp.catalog.event_fields import EVENT_FIELDS, EventFieldType
from offramp.formats.fields import Field, Kind
from offramp.formats.parquet_schema import RESCUED_DATA_NAME, build_column_names

_NDJSON_TYPES = {
    EventFieldType.STRING: "string",
    EventFieldType.MILLISECONDS: "long",
    EventFieldType.INTEGER: "long",
    EventFieldType.NUMBER: "double",
    EventFieldType.NESTED: "json",
}
_PARQUET_TYPES = {
    EventFieldType.STRING: (Kind.TEXT, "string"),
    EventFieldType.MILLISECONDS: (Kind.TIMESTAMP_UTC, "timestamp"),
    EventFieldType.INTEGER: (Kind.INTEGER, "long"),
    EventFieldType.NUMBER: (Kind.NUMBER, "string"),
    EventFieldType.NESTED: (Kind.JSON, "string"),
}


class LoadedColumn(NamedTuple):
    name: str
    table_type: str
    view_type: str


def list_event_fields(custom_names: Sequence[str], source_fields: Sequence[Field]) -> list[Field]:
    """Return the standard fields and `custom_names`. A custom field that `source_fields` lacks is taken for JSON."""
    fields_by_name = {field.name: field for field in source_fields}
    field_types = EVENT_FIELDS | dict.fromkeys(custom_names, EventFieldType.NESTED)
    return [fields_by_name.get(name, Field(name, *_PARQUET_TYPES[type_])) for name, type_ in field_types.items()]


def list_parquet_columns(fields: Sequence[Field]) -> list[LoadedColumn]:
    names = build_column_names([field.name for field in fields])
    return [
        *(
            LoadedColumn(name, field.delta_type, _get_view_type(field))
            for name, field in zip(names, fields, strict=True)
        ),
        LoadedColumn(RESCUED_DATA_NAME, "string", "json"),
    ]


def list_ndjson_columns(fields: Sequence[Field]) -> list[LoadedColumn]:
    """A custom field is loaded as JSON and typed only in the view, so that a change of its type cannot fail a load."""
    return [
        *(LoadedColumn(name, _NDJSON_TYPES[type_], _NDJSON_TYPES[type_]) for name, type_ in EVENT_FIELDS.items()),
        *(
            LoadedColumn(field.name, "json", "string" if field.kind is Kind.BASE64 else _get_view_type(field))
            for field in fields
            if field.name not in EVENT_FIELDS
        ),
    ]


def _get_view_type(field: Field) -> str:
    """Parquet files hold JSON, and numeric without a precision, as strings."""
    if field.kind in (Kind.JSON, Kind.JSONB):
        return "json"
    return "double" if (field.kind, field.delta_type) == (Kind.NUMBER, "string") else field.delta_type
