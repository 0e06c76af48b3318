"""The PostgreSQL type for each type of the manifest, and the conversion of its values."""

import base64
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from zoneinfo import ZoneInfo

from offramp.catalog.quoting import quote_identifier, quote_literal
from offramp_cli.load.column_types import ColumnType
from offramp_cli.load.json_text import split_array, split_object_values
from offramp_cli.load.sql_types import (
    ArrayType,
    BuiltinType,
    CompositeType,
    DomainType,
    EnumType,
    OtherType,
    QualifiedName,
    SqlType,
)
from offramp_cli.load.tables import Column

_TEXT = ColumnType("text", is_substitute=True)
_JSON = ColumnType("json", _TEXT, takes_json=True, is_substitute=True)
_NUMERIC = ColumnType("numeric", _TEXT, is_substitute=True)
_MAX_ARRAY_DIMENSIONS = 6


@dataclass
class PostgresTypeMapper:
    """Maps types, and collects the statements that create the enums, domains and composites among them."""

    resolve_name: Callable[[QualifiedName], QualifiedName]  # to the name in the target
    table_names: Collection[QualifiedName]  # in the target
    time_zone: ZoneInfo | None
    extension_types: Mapping[str, str]  # the SQL name of each type that an extension in the target has
    has_cents: bool  # whether the target's money has two decimals
    statements: dict[QualifiedName, str] = field(default_factory=dict)  # by type name, in the order of dependency
    _names: dict[QualifiedName, QualifiedName] = field(default_factory=dict)

    def map_column(self, column: Column) -> ColumnType:
        column_type = self._map_type(column.type)
        return _JSON if column.is_nested and not column_type.takes_json else column_type

    def _map_type(self, sql_type: SqlType) -> ColumnType:
        match sql_type:
            case BuiltinType():
                return self._map_builtin(sql_type)
            case OtherType(name, modifiers) if name in self.extension_types:
                return ColumnType(self.extension_types[name] + _format_list(modifiers, quote_literal), _TEXT)
            case EnumType(name, labels):
                definition = f"enum ({', '.join(map(quote_literal, labels))})"
                return ColumnType(self._define_type("type", name, definition), _TEXT)
            case DomainType(name, base):
                base_type = self._map_type(base)
                return replace(base_type, sql=self._define_type("domain", name, base_type.sql))
            case ArrayType(element):
                element_type = self._map_type(element)
                return _build_nested_type(
                    f"{element_type.sql}[]", _build_array_converter(element, element_type), [element_type]
                )
            case CompositeType(name, members):
                types = [self._map_type(member_type) for _, member_type in members]
                definition = ", ".join(
                    f"{quote_identifier(member_name)} {member_type.sql}"
                    for (member_name, _), member_type in zip(members, types, strict=True)
                )
                sql_name = self._define_type("type", name, f"({definition})")
                return _build_nested_type(sql_name, partial(_convert_composite, types), types)
        return _TEXT

    def _map_builtin(self, sql_type: BuiltinType) -> ColumnType:
        name, modifiers = sql_type.name, sql_type.modifiers
        column_type = ColumnType(name + _format_list(modifiers, str), _TEXT, takes_json=name in ("json", "jsonb"))
        if modifiers and name.startswith(("numeric", "time", "interval")):
            column_type = column_type.limit_scale(modifiers[-1])
        match name:
            case "text":
                return ColumnType("text")
            case "bytea":
                return column_type.add_conversion(lambda text: "\\x" + base64.b64decode(text, validate=True).hex())
            case "money":
                # The session's lc_monetary is C, which stores hundredths.
                money_type = ColumnType("money", _NUMERIC).reject_values(r"\.\d{3}")
                return money_type if self.has_cents else _NUMERIC
            case "timestamp" | "tsrange" | "tsmultirange":
                return column_type.convert_to_local_time(self.time_zone)
        return column_type

    def _define_type(self, keyword: str, name: QualifiedName, definition: str) -> str:
        """Record the statement that creates the type `name`, and return the type's SQL name."""
        if name not in self._names:
            target_name = self.resolve_name(name)
            # A column can have the row type of an exported table, whose name the table takes.
            while target_name in self.table_names or target_name in self.statements:
                target_name = self.resolve_name(target_name._replace(name=f"{target_name.name}_type"))
            self._names[name] = target_name
            self.statements[target_name] = f"create {keyword} {quote_name(target_name)} as {definition}"
        return quote_name(self._names[name])


def quote_name(name: QualifiedName) -> str:
    return quote_identifier(*filter(None, name))


def _format_list(items: Sequence[str] | Sequence[int], format_item: Callable[[str], str]) -> str:
    return f"({','.join(format_item(str(item)) for item in items)})" if items else ""


def _build_nested_type(sql: str, convert: Callable[[str], str], inner_types: Sequence[ColumnType]) -> ColumnType:
    is_substitute = any(inner_type.is_substitute for inner_type in inner_types)
    return ColumnType(sql, _JSON, convert, takes_json=True, is_substitute=is_substitute)


def _build_array_converter(element: SqlType, element_type: ColumnType) -> Callable[[str], str]:
    while isinstance(element, DomainType):
        element = element.base
    delimiter = ";" if element == BuiltinType("box") else ","
    # Where an element can itself be a JSON array, an inner array is taken for an element, not for a dimension.
    is_flat = element_type.takes_json and not isinstance(element, CompositeType)

    def convert_array(text: str, dimension: int = 1) -> str:
        items = []
        for item in split_array(text):
            if item == "null":
                items.append("NULL")
            elif item.startswith("[") and not is_flat and dimension < _MAX_ARRAY_DIMENSIONS:
                items.append(convert_array(item, dimension + 1))
            else:
                items.append(_quote_item(element_type.convert_item(item)))
        return "{" + delimiter.join(items) + "}"

    return convert_array


def _convert_composite(member_types: Sequence[ColumnType], text: str) -> str:
    members = zip(member_types, split_object_values(text), strict=True)
    items = ("" if item == "null" else _quote_item(member_type.convert_item(item)) for member_type, item in members)
    return f"({','.join(items)})"


def _quote_item(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
