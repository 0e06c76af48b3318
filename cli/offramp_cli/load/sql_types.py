"""Parses the manifest's type names. A target builds its SQL from the result, never from the manifest's text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from offramp_cli.load.manifest import ManifestField, ManifestType

MAX_NAME_BYTES = 63

_INTERVAL_FIELDS = (
    "year, month, day, hour, minute, second, year to month, day to hour, day to minute, day to second, "
    "hour to minute, hour to second, minute to second"
)
_UNALIASED_NAMES = (
    "smallint, integer, bigint, numeric, real, double precision, money, boolean, text, character varying, bpchar, "
    'name, "char", bytea, uuid, date, interval, json, jsonb, jsonpath, xml, "bit", bit varying, inet, cidr, macaddr, '
    "macaddr8, point, line, lseg, box, path, polygon, circle, tsvector, tsquery, oid, tid, xid, xid8, cid, pg_lsn, "
    "pg_snapshot, int4range, int8range, numrange, daterange, tsrange, tstzrange, int4multirange, int8multirange, "
    "nummultirange, datemultirange, tsmultirange, tstzmultirange"
)
# The built-in types whose text means the same in every database, by the name that format_type gives them.
_BUILTIN_NAMES = {
    **{name: name for name in _UNALIASED_NAMES.split(", ")},
    **{f"interval {fields}": f"interval {fields}" for fields in _INTERVAL_FIELDS.split(", ")},
    # Without a length, the SQL names character and bit would have a length of 1.
    "character": "bpchar",
    "bit": '"bit"',
    "time without time zone": "time",
    "time with time zone": "timetz",
    "timestamp without time zone": "timestamp",
    "timestamp with time zone": "timestamptz",
}
_SCALAR = re.compile(r"([^()]+)(?:\(([\w-]{1,30}(?:,[\w-]{1,30})?)\)( with(?:out)? time zone)?)?", re.ASCII)
_IDENTIFIER = r'[a-z_][a-z0-9_$]*|"(?:[^"\0]|"")+"'
_QUALIFIED_NAME = re.compile(rf"(?:({_IDENTIFIER})\.)?({_IDENTIFIER})")
# Definitions can be cyclic, or refer to each other so that they expand exponentially.
_MAX_DEPTH = 32
_MAX_EXPANDED_TYPES = 10_000


class QualifiedName(NamedTuple):
    schema: str | None  # None for the default schema
    name: str

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name


@dataclass(frozen=True)
class BuiltinType:
    name: str  # a value of _BUILTIN_NAMES
    modifiers: tuple[int, ...] = ()


@dataclass(frozen=True)
class OtherType:
    """A type that the manifest does not define, such as an extension's. `name` is empty if it is malformed."""

    name: str = ""
    modifiers: tuple[str, ...] = ()


@dataclass(frozen=True)
class ArrayType:
    element: "SqlType"


@dataclass(frozen=True)
class EnumType:
    name: QualifiedName
    labels: tuple[str, ...]


@dataclass(frozen=True)
class DomainType:
    name: QualifiedName
    base: "SqlType"


@dataclass(frozen=True)
class CompositeType:
    name: QualifiedName
    members: tuple[tuple[str, "SqlType"], ...]


SqlType = BuiltinType | OtherType | ArrayType | EnumType | DomainType | CompositeType


def is_valid_name(name: str) -> bool:
    """Return whether PostgreSQL stores `name` unchanged. It truncates a longer one without an error."""
    return len(name.encode()) <= MAX_NAME_BYTES and "\0" not in name


class TypeParser:
    def __init__(self, definitions: Sequence[ManifestType]) -> None:
        self._definitions = {definition.name: definition for definition in definitions}
        self._expanded_type_count = 0

    def parse_field_type(self, field: ManifestField) -> SqlType:
        self._expanded_type_count = 0
        if field.sql_type is not None:
            return self._parse_type(field.sql_type, depth=0)
        # Release 0.1.0 has no definitions, but lists an enum's labels as the field's values. citext is the only
        # other type whose values a catalog is likely to list.
        labels = [value for value in field.values if isinstance(value, str)]
        if labels and field.type not in _BUILTIN_NAMES and not field.type.endswith("citext"):
            self._definitions.setdefault(field.type, ManifestType(name=field.type, kind="enum", values=labels))
        return self._parse_type(field.type, depth=0)

    def _parse_type(self, text: str, depth: int) -> SqlType:
        self._expanded_type_count += 1
        if depth > _MAX_DEPTH or self._expanded_type_count > _MAX_EXPANDED_TYPES:
            return OtherType()
        if text.endswith("[]"):
            return ArrayType(self._parse_type(text.removesuffix("[]"), depth + 1))
        if text in self._definitions:
            return self._parse_definition(self._definitions[text], depth + 1)
        if not (match := _SCALAR.fullmatch(text)):
            return OtherType()
        name, modifiers = match[1] + (match[3] or ""), tuple(match[2].split(",")) if match[2] else ()
        if name in _BUILTIN_NAMES and all(re.fullmatch(r"-?\d+", modifier) for modifier in modifiers):
            return BuiltinType(_BUILTIN_NAMES[name], tuple(map(int, modifiers)))
        qualified_name = _parse_name(name)
        return OtherType(qualified_name.name, modifiers) if qualified_name else OtherType()

    def _parse_definition(self, definition: ManifestType, depth: int) -> SqlType:
        name = _parse_name(definition.name)
        if name and definition.kind == "enum" and _is_valid_name_list(definition.values):
            return EnumType(name, tuple(definition.values))
        if name and definition.kind == "domain":
            return DomainType(name, self._parse_type(definition.base_type, depth))
        member_names = [member.name for member in definition.fields]
        if name and definition.kind == "composite" and all(member_names) and _is_valid_name_list(member_names):
            member_types = [self._parse_type(member.sql_type, depth) for member in definition.fields]
            return CompositeType(name, tuple(zip(member_names, member_types, strict=True)))
        return OtherType()


def _parse_name(text: str) -> QualifiedName | None:
    if not (match := _QUALIFIED_NAME.fullmatch(text)):
        return None
    schema, name = (part[1:-1].replace('""', '"') if part.startswith('"') else part for part in match.groups(""))
    return QualifiedName(schema or None, name)


def _is_valid_name_list(names: Sequence[str]) -> bool:
    return all(map(is_valid_name, names)) and len(set(names)) == len(names)
