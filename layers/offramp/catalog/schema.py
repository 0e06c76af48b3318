"""The live database schema: relations with their columns, keys and indexes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from offramp.catalog.names import find_name, flatten_name
from offramp.catalog.quoting import parenthesize_sql, quote_identifier

_TYPE_COLUMN_SUFFIXES = ("type", "kind", "class", "model", "table", "typeid", "contenttypeid")


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    not_null: bool
    readable: bool
    comment: str | None = None
    enum_values: tuple[str, ...] = ()


@dataclass(frozen=True)
class ForeignKey:
    columns: tuple[str, ...]
    parent: str
    parent_columns: tuple[str, ...]


@dataclass(frozen=True)
class Index:
    """A valid B-tree index. `columns` stops at the first expression."""

    columns: tuple[str, ...]
    unique: bool
    primary: bool
    partial: bool


@dataclass(frozen=True)
class Descendant:
    """A partition or an inheriting table, at any depth. A query on the ancestor reads its rows too."""

    oid: int
    schema: str
    table: str
    lineage: tuple[str, ...]  # the names from the ancestor's child down to this table
    has_local_columns: bool = False  # then it is a relation of its own, too

    @property
    def name(self) -> str:
        return self.lineage[-1]


@dataclass(frozen=True)
class Relation:
    name: str  # schema-qualified only if the relation is not visible on the search path
    schema: str
    table: str
    kind: Literal["table", "partitioned", "view", "materialized", "foreign"]
    columns: dict[str, Column]
    comment: str | None = None
    foreign_keys: tuple[ForeignKey, ...] = ()
    indexes: tuple[Index, ...] = ()
    descendants: tuple[Descendant, ...] = ()
    ancestor: str | None = None  # for a partition or a child without columns of its own: the root's name
    query: str | None = None  # set if the catalog defines the relation, and the database does not have it

    @property
    def sql_name(self) -> str:
        """The relation as an item of a FROM clause."""
        if self.query:
            return f"{parenthesize_sql(self.query)} as {quote_identifier(self.table)}"
        return quote_identifier(self.schema, self.table)

    @property
    def stores_rows(self) -> bool:
        """False for views: their rows come from tables, so the catalog need not classify them."""
        return self.kind not in ("view", "materialized")

    @property
    def primary_key(self) -> tuple[str, ...]:
        return next((index.columns for index in self.indexes if index.primary), ())

    def find_type_column(self, column_name: str) -> str | None:
        """Return the column that says which table `column_name` refers to, if that is a polymorphic id."""
        match = re.fullmatch(r"(.+?)(?:uuid|id|pk)", flatten_name(column_name))
        is_constrained = any(column_name in foreign_key.columns for foreign_key in self.foreign_keys)
        if not match or is_constrained or self.primary_key == (column_name,):
            return None
        type_names = {match[1] + suffix for suffix in _TYPE_COLUMN_SUFFIXES}
        if match[1] == "object":
            type_names.add("contenttypeid")  # Django's generic foreign key
        return next((name for name in self.columns if flatten_name(name) in type_names), None)

    def exclude_descendants(self, condition: str, descendants: Iterable[Descendant]) -> str:
        """Return the SQL `condition`, restricted to the rows that are not stored in `descendants`."""
        oid_list = ", ".join(map(str, sorted({descendant.oid for descendant in descendants})))
        return f"({condition} and {self.qualify_column('tableoid')} not in ({oid_list}))" if oid_list else condition

    def qualify_column(self, column_name: str) -> str:
        """Return the quoted SQL reference `"table"."column_name"`."""
        return quote_identifier(self.table, column_name)


@dataclass(frozen=True)
class Function:
    name: str
    schema: str
    is_visible: bool  # on the search path
    query: str | None  # the body of a function in LANGUAGE sql
    text: str | None  # the body, if it can be searched for statements that read a table
    parameter_names: tuple[str, ...]
    result_names: tuple[str, ...]  # () for a scalar
    min_argument_count: int
    max_argument_count: int | None
    returns_set: bool
    is_aggregate: bool
    search_path: tuple[str, ...] | None

    def is_callable_with(self, count: int) -> bool:
        return self.min_argument_count <= count and (
            self.max_argument_count is None or count <= self.max_argument_count
        )


@dataclass(frozen=True)
class Schema:
    """Every relation of the database, except partitions, system tables and tables that belong to extensions."""

    relations: dict[str, Relation]

    def find_relation(self, input_name: str) -> Relation | None:
        """Return the relation that `input_name` refers to, with or without its schema. Matches as `find_name` does."""
        name = find_name(input_name, self._relations_by_name)
        return self._relations_by_name[name] if name else None

    @cached_property
    def _relations_by_name(self) -> dict[str, Relation]:
        by_qualified_name = {f"{relation.schema}.{relation.table}": relation for relation in self.relations.values()}
        return by_qualified_name | self.relations
