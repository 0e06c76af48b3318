"""The manifest's description of the product's tables: their fields, types and keys."""

from collections.abc import Iterator, Mapping, Sequence

from offramp.catalog.resolver import ExportedTable
from offramp.engine.full.manifest import FieldEntry, ForeignKeyEntry, MemberEntry, TableEntry, TypeEntry
from offramp.postgres.selection import Selection
from offramp.postgres.session import Session
from offramp.postgres.type_descriptions import query_custom_types, query_sql_types
from offramp.postgres.types import ValueType


def build_table_entries(
    session: Session, tables: Sequence[ExportedTable], selections: Sequence[Selection]
) -> list[TableEntry]:
    """Return the entry of each of `tables`, with the types of its selection and without files or a row count."""
    sql_types = query_sql_types(session, _list_value_types(selections))
    stored_names = {table.name: {field.name for field in table.fields if not field.sql_key} for table in tables}
    return [
        TableEntry(
            name=table.name,
            schema_name=_get_schema_name(table),
            description=table.description,
            primary_key=table.primary_key or None,
            foreign_keys=list(_iter_foreign_keys(table, stored_names)),
            fields=list(_iter_fields(table, selection, sql_types)),
        )
        for table, selection in zip(tables, selections, strict=True)
    ]


def build_type_entries(session: Session, selections: Sequence[Selection]) -> list[TypeEntry]:
    """Return the definitions of the enums, domains and composites that the fields of `selections` use."""
    return [
        TypeEntry(
            name=custom_type.name,
            kind=custom_type.kind,
            values=custom_type.labels if custom_type.kind == "enum" else None,
            base_type=custom_type.base_type,
            fields=[MemberEntry(name=name, sql_type=sql_type) for name, sql_type in custom_type.members] or None,
        )
        for custom_type in query_custom_types(session, _list_value_types(selections))
    ]


def _list_value_types(selections: Sequence[Selection]) -> list[ValueType]:
    return [column.type for selection in selections for column in selection.columns]


def _get_schema_name(table: ExportedTable) -> str | None:
    """Return the schema if the table's name begins with it. A dot can also be part of a name."""
    relation = table.relation
    return relation.schema if table.name == f"{relation.schema}.{relation.table}" else None


def _iter_fields(
    table: ExportedTable, selection: Selection, sql_types: Mapping[ValueType, str]
) -> Iterator[FieldEntry]:
    for field, column in zip(table.fields, selection.columns, strict=True):
        yield FieldEntry(
            name=field.name,
            type=column.type.manifest_name,
            sql_type=sql_types[column.type],
            nullable=bool(field.sql_key) or not table.relation.columns[field.name].not_null,
            description=field.description,
            references=field.references,
            values=field.values,
        )


def _iter_foreign_keys(table: ExportedTable, stored_names: Mapping[str, set[str]]) -> Iterator[ForeignKeyEntry]:
    """Yield the keys whose columns are exported on both sides. `stored_names` has each table's uncomputed fields."""
    for key in table.relation.foreign_keys:
        parent_names = stored_names.get(key.parent, set())
        if stored_names[table.name].issuperset(key.columns) and parent_names.issuperset(key.parent_columns):
            yield ForeignKeyEntry(fields=key.columns, table=key.parent, referenced_fields=key.parent_columns)
