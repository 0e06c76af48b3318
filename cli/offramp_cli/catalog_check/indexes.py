"""Report missing indexes. Only the schema is inspected, so an empty database gets the same warnings as a full one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import sqlglot
from sqlglot import exp

from offramp.catalog.analysis.parsing import has_account_placeholder
from offramp.catalog.diagnostics import Diagnostic
from offramp.catalog.names import find_name
from offramp.catalog.quoting import parenthesize_sql, quote_identifier, quote_literal
from offramp.catalog.resolver import ExportedTable
from offramp.catalog.schema import Relation, Schema
from offramp.postgres.events import EventSource
from offramp.postgres.session import Session

_INDEXABLE_KINDS = ("table", "partitioned", "materialized")
_UNINDEXED_DESCENDANTS_QUERY = """
select c.oid from pg_class c where c.oid = any('{{{oids}}}') and c.relkind = 'r' and not exists (
    select from pg_index i where i.indrelid = c.oid and i.indisvalid and i.indpred is null and array[{names}] = array(
        select a.attname::text from unnest(i.indkey::int2[]) with ordinality k(number, position)
        left join pg_attribute a on a.attrelid = c.oid and a.attnum = k.number order by k.position))
"""


@dataclass(frozen=True)
class MissingIndex:
    key: str
    relation: Relation
    columns: tuple[str, ...]
    consequence: str

    @property
    def diagnostic(self) -> Diagnostic:
        return Diagnostic(
            self.key, f"no index on {self.relation.name}({', '.join(self.columns)}), so {self.consequence}."
        )

    def is_covered_by(self, other: "MissingIndex") -> bool:
        return other.relation.name == self.relation.name and other.columns[: len(self.columns)] == self.columns


def build_index_statements(session: Session, missing_indexes: Sequence[MissingIndex]) -> Iterator[str]:
    """Yield the statements that create `missing_indexes`, except those whose columns are a prefix of another's."""
    selected_indexes: list[MissingIndex] = []
    for index in sorted(missing_indexes, key=lambda index: (index.relation.name, -len(index.columns))):
        if not any(map(index.is_covered_by, selected_indexes)):
            selected_indexes.append(index)
            yield from _build_create_statements(session, index.relation, index.columns)


def find_table_indexes(table: ExportedTable, schema: Schema) -> Iterator[MissingIndex]:
    """Yield the missing index for each lookup in the `via` or `where` of `table`."""
    if table.section.is_global:
        return
    for via in table.vias:
        yield from _find_lookup_index(f"{table.key}.via", table.relation, [name for name, _ in via.column_pairs])
    if table.section.where:
        yield from find_sql_indexes(f"{table.key}.where", table.section.where, schema, table.relation)


def find_sql_indexes(
    key_path: str, sql: str, schema: Schema, outer_relation: Relation | None = None
) -> Iterator[MissingIndex]:
    """Yield an index for each table that `sql` filters by account, if none begins with one of the lookup columns.

    `outer_relation` is the table that `sql` applies to, if `sql` is a condition and not a query.
    """
    tree = sqlglot.parse_one(sql, read="postgres")
    relations_by_alias = {
        table.alias_or_name.lower(): schema.find_relation(_get_qualified_name(table))
        for table in tree.find_all(exp.Table)
    }
    default_relation = outer_relation or next(iter(relations_by_alias.values()), None)
    columns_by_table: dict[str, list[str]] = {}
    for column in _iter_lookup_columns(tree, outer_relation):
        relation = relations_by_alias.get(column.table.lower(), outer_relation) if column.table else default_relation
        if relation and (column_name := find_name(column.name, relation.columns)):
            columns_by_table.setdefault(relation.name, []).append(column_name)
    for table_name, column_names in columns_by_table.items():
        yield from _find_lookup_index(key_path, schema.relations[table_name], list(dict.fromkeys(column_names)))


def find_event_indexes(event_source: EventSource) -> Iterator[MissingIndex]:
    """Yield an index for each time column that no index begins with, either alone or after the app column."""
    relation = event_source.relation
    if relation is None or relation.kind not in _INDEXABLE_KINDS:
        return
    app_column = _find_bare_column(event_source.app_id_sql, relation)
    purposes_by_time_column = {
        _find_bare_column(event_source.ts.sql, relation): "a day's events",
        _find_bare_column(event_source.received_at.sql, relation): "late events",
    }
    for time_column, purpose in purposes_by_time_column.items():
        is_indexed = any(
            index.columns[:2] == (app_column, time_column) or index.columns[:1] == (time_column,)
            for index in relation.indexes
            if not index.partial
        )
        if app_column and time_column and not is_indexed:
            consequence = f"every run scans extra rows to find {purpose}"
            yield MissingIndex("events", relation, (app_column, time_column), consequence)


def _iter_lookup_columns(tree: exp.Expr, outer_relation: Relation | None) -> Iterator[exp.Column]:
    """Yield the columns that are compared with `:account`, and those of `outer_relation` that an EXISTS joins on."""
    for comparison in tree.find_all(exp.EQ, exp.In):
        if has_account_placeholder(comparison):
            for operand in (comparison.this, comparison.args.get("expression")):
                elements = operand.expressions if isinstance(operand, exp.Tuple) else [operand]
                yield from (element for element in elements if isinstance(element, exp.Column))
        elif outer_relation and comparison.find_ancestor(exp.Exists):
            columns = comparison.find_all(exp.Column)
            yield from (column for column in columns if column.table.lower() == outer_relation.table.lower())


def _find_lookup_index(key_path: str, relation: Relation, column_names: Sequence[str]) -> Iterator[MissingIndex]:
    leading_columns = {index.columns[0] for index in relation.indexes if index.columns and not index.partial}
    if column_names and relation.kind in _INDEXABLE_KINDS and leading_columns.isdisjoint(column_names):
        yield MissingIndex(key_path, relation, tuple(column_names), "every export scans the whole table")


def _build_create_statements(session: Session, relation: Relation, column_names: Sequence[str]) -> Iterator[str]:
    """A partitioned table's index cannot be built concurrently, but it attaches the existing ones of its partitions."""
    column_list = ", ".join(map(quote_identifier, column_names))
    descendants = {descendant.oid: descendant for descendant in relation.descendants}
    query = _UNINDEXED_DESCENDANTS_QUERY.format(
        oids=",".join(map(str, descendants)), names=", ".join(map(quote_literal, column_names))
    )
    for (oid,) in sorted(session.query_metadata(query)):
        table_name = quote_identifier(descendants[oid].schema, descendants[oid].table)
        yield f"CREATE INDEX CONCURRENTLY ON {table_name} ({column_list});"
    modifier = "" if relation.kind == "partitioned" else " CONCURRENTLY"
    yield f"CREATE INDEX{modifier} ON {relation.sql_name} ({column_list});"


def _find_bare_column(sql: str, relation: Relation) -> str | None:
    """Return the column's name if `sql` is just a column of `relation`, and None for any other expression."""
    node = sqlglot.parse_one(parenthesize_sql(sql), read="postgres").unnest()
    return find_name(node.name, relation.columns) if isinstance(node, exp.Column) else None


def _get_qualified_name(table: exp.Table) -> str:
    return ".".join(part.name for part in table.parts)
