"""Mapping of PostgreSQL types to the way their values are selected and encoded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated

from psycopg.postgres import types as builtin_types
from pydantic import Field

from offramp.formats.fields import Kind
from offramp.postgres.nested_values import TIMESTAMP_NAME, NestedValueConverter, build_instant_sql, is_or_contains_type
from offramp.postgres.session import Session
from offramp.postgres.time_zone import UTC_NAME, resolve_time_zone
from offramp.postgres.type_definitions import Structure, TypeDefinition, query_type_definitions


@dataclass(frozen=True)
class ValueType:
    """A PostgreSQL type and its encoding. The field names are JSON keys in stored plans."""

    oid: int
    name: str
    kind: Kind
    template: str = "{}"  # the SQL to select, with {} or {0} for the value
    # PostgreSQL's typmod, which holds a length, or a precision and scale; -1 if there is none.
    modifier: Annotated[int, Field(exclude_if=lambda modifier: modifier < 0)] = -1

    @property
    def is_nested(self) -> bool:
        return self.kind in (Kind.JSON, Kind.JSONB)

    @property
    def manifest_name(self) -> str:
        return "json" if self.is_nested else self.name

    @property
    def delta_type(self) -> str:
        """The type of a Parquet column for these values, as a primitive type of Delta Lake."""
        if self.oid == builtin_types["numeric"].oid and self.modifier >= 0:
            return _get_decimal_type(self.modifier)
        return _DELTA_TYPES_BY_OID.get(self.oid, "string")

    def build_select_expression(self, expression: str) -> str:
        return self.template.format(expression)

    def has_same_encoding(self, oid: int) -> bool:
        """Return whether the type `oid` is encoded like this type, as after widening an integer column."""
        other = _COMMON_TYPES.get(oid)
        return oid == self.oid or (other is not None and (other.kind, other.template) == (self.kind, self.template))


_ENCODINGS_BY_TYPE_NAME = {
    "int2": (Kind.INTEGER, "{}"),
    "int4": (Kind.INTEGER, "{}"),
    "int8": (Kind.INTEGER, "{}"),
    "numeric": (Kind.NUMBER, "{}"),
    "float4": (Kind.NUMBER, "{}"),
    "float8": (Kind.NUMBER, "{}"),
    "money": (Kind.NUMBER, "{}::numeric"),
    "bool": (Kind.BOOLEAN, "{}"),
    "timestamp": (Kind.TIMESTAMP, "{}"),
    "timestamptz": (Kind.TIMESTAMP_UTC, "{}"),
    "json": (Kind.JSON, "{}"),
    "jsonb": (Kind.JSONB, "{}"),
    "bytea": (Kind.BASE64, "encode({}, 'base64')"),
    "uuid": (Kind.PLAIN, "{}"),
    "text": (Kind.TEXT, "{}"),
    "varchar": (Kind.TEXT, "{}"),
}
_COMMON_TYPES = {
    builtin_types[name].oid: ValueType(builtin_types[name].oid, builtin_types[name].regtype, kind, template)
    for name, (kind, template) in _ENCODINGS_BY_TYPE_NAME.items()
}
_COMMON_DEFINITIONS = {oid: TypeDefinition(value_type.name) for oid, value_type in _COMMON_TYPES.items()}
_DELTA_TYPES_BY_TYPE_NAME = {
    "int2": "short",
    "int4": "integer",
    "int8": "long",
    "float4": "float",
    "float8": "double",
    "bool": "boolean",
    "date": "date",
    "timestamp": "timestamp",
    "timestamptz": "timestamp",
    "bytea": "binary",
}
_DELTA_TYPES_BY_OID = {builtin_types[name].oid: delta_type for name, delta_type in _DELTA_TYPES_BY_TYPE_NAME.items()}
_MAX_DECIMAL_PRECISION = 38
# Stands for the value while a template is built. No PostgreSQL identifier contains it.
_VALUE_MARKER = "\0"


def query_value_types(
    session: Session, expressions: Mapping[str, str], source: str, subject: str, time_zone: str | None
) -> tuple[list[ValueType], str | None]:
    """Return the types of `expressions`, and the zone of the timestamps without one, or None if they contain none.

    `expressions` is keyed by field name, `source` is the SQL after FROM, and `time_zone` is the catalog's
    database.timezone. A domain is reported as its base type.
    """
    columns = session.query_result_columns(f"select {', '.join(expressions.values())} from {source}", subject)
    oids = [column.type_code for column in columns]
    definitions = query_type_definitions(session, oids, _COMMON_DEFINITIONS)
    local_time_names = [
        name
        for name, oid in zip(expressions, oids, strict=True)
        if is_or_contains_type(definitions, oid, TIMESTAMP_NAME)
    ]
    zone = resolve_time_zone(session, time_zone, f"{local_time_names[0]} in {subject}") if local_time_names else None
    # psycopg has no public attribute for the type modifier.
    return [
        replace(_build_value_type(definitions, column.type_code, zone or UTC_NAME), modifier=column._fmod)
        for column in columns
    ], zone


def _get_decimal_type(modifier: int) -> str:
    """Return the narrowest decimal type that holds every finite numeric of `modifier`, or "string" if none does."""
    # After a 4-byte header, the modifier has the precision in its high 16 bits and a signed scale in its low 11 bits.
    precision, scale = (modifier - 4) >> 16, (((modifier - 4) & 0x7FF) ^ 0x400) - 0x400
    # Unlike Parquet, PostgreSQL allows a scale that is negative or exceeds the precision.
    precision, scale = max(precision - scale, 0) + max(scale, 0), max(scale, 0)
    return f"decimal({precision},{scale})" if precision <= _MAX_DECIMAL_PRECISION else "string"


def _build_value_type(definitions: Mapping[int, TypeDefinition], oid: int, time_zone: str) -> ValueType:
    definition = definitions[oid]
    if definition.name == TIMESTAMP_NAME and time_zone != UTC_NAME:
        return ValueType(oid, definition.name, Kind.TIMESTAMP_UTC, build_instant_sql("{}", time_zone))
    if definition.structure is Structure.SCALAR:
        return _COMMON_TYPES.get(oid) or ValueType(oid, definition.name, Kind.TEXT)
    sql = NestedValueConverter(definitions, time_zone).build_conversion_sql(oid, _VALUE_MARKER)
    template = sql.replace("{", "{{").replace("}", "}}").replace(_VALUE_MARKER, "{0}")
    if definition.structure in (Structure.ARRAY, Structure.COMPOSITE):
        return ValueType(oid, definition.name, Kind.JSON, f"to_json({template})")
    return ValueType(oid, definition.name, Kind.TEXT, template)
