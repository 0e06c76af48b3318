"""Finds the keys that staged rows satisfy and that DuckDB supports. It accepts a foreign key only in CREATE TABLE."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from duckdb import DuckDBPyConnection

from offramp_cli.load.rows import LoadedTable
from offramp_cli.load.sql_types import QualifiedName
from offramp_cli.load.tables import ForeignKey
from offramp_cli.load.target import PARENT_NOT_UNIQUE, ROWS_VIOLATE_FOREIGN_KEY, ROWS_VIOLATE_PRIMARY_KEY

# A row can refer only to rows of an earlier statement, so a table that refers to itself is inserted level by level.
_MAX_LEVELS = 100
_NOT_INDEXABLE = "DuckDB cannot index the types of its columns"


@dataclass
class StagedTable:
    """A temporary table with the columns c0, c1 and so on, and the keys of the table that it will fill."""

    loaded: LoadedTable
    staging_sql: str
    target_name: QualifiedName
    has_primary_key: bool = False
    unique_keys: list[tuple[str, ...]] = field(default_factory=list)
    foreign_keys: list[ForeignKey] = field(default_factory=list)
    # Conditions on the staged rows, for one INSERT each.
    insert_conditions: Sequence[str] = ("true",)

    def get_indexes(self, names: Iterable[str]) -> list[int]:
        return list(map(self.loaded.table.column_names.index, names))

    def get_type_names(self, names: Iterable[str]) -> list[str]:
        return [self.loaded.types[index].sql for index in self.get_indexes(names)]


class KeyPlanner:
    def __init__(self, connection: DuckDBPyConnection, tables: Mapping[str, StagedTable]) -> None:
        self._connection = connection
        self._tables = tables

    def plan_keys(self) -> list[str]:
        """Set the keys of each table, and return a note for each key that is omitted."""
        notes = []
        for staged in self._tables.values():
            table = staged.loaded.table
            if table.primary_key and (cause := self._check_primary_key(staged)):
                notes.append(table.describe_omitted_primary_key(cause))
            else:
                staged.has_primary_key = bool(table.primary_key)
        for staged in self._tables.values():
            for key in staged.loaded.table.foreign_keys:
                if cause := self._add_foreign_key(staged, key):
                    notes.append(staged.loaded.table.describe_omitted_foreign_key(key, cause))
        return notes

    def sort_tables(self) -> list[StagedTable]:
        """Return the tables with each parent before its children. Raises CycleError."""
        parents = {name: {key.parent for key in staged.foreign_keys} - {name} for name, staged in self._tables.items()}
        return [self._tables[name] for name in TopologicalSorter(parents).static_order()]

    def _check_primary_key(self, staged: StagedTable) -> str | None:
        names = staged.loaded.table.primary_key
        if staged.loaded.null_column_indexes.intersection(staged.get_indexes(names)):
            return ROWS_VIOLATE_PRIMARY_KEY
        return self._check_unique_key(staged, names, ROWS_VIOLATE_PRIMARY_KEY)

    def _check_unique_key(self, staged: StagedTable, names: Sequence[str], duplicate_cause: str) -> str | None:
        indexes, types = staged.get_indexes(names), staged.loaded.types
        if any(types[index].text_structure or types[index].sql == "INTERVAL" for index in indexes):
            return _NOT_INDEXABLE
        columns = ", ".join(f"c{index}" for index in indexes)
        query = f"from {staged.staging_sql} where {_build_not_null_sql(indexes)} group by {columns} having count(*) > 1"
        return duplicate_cause if self._has_rows(query) else None

    def _add_foreign_key(self, child: StagedTable, key: ForeignKey) -> str | None:
        """Add `key` to `child`, or return the cause why it must be omitted."""
        parent = self._tables[key.parent]
        if parent.target_name.schema != child.target_name.schema:
            return "DuckDB has none between schemas; --schema puts all tables in one"
        if parent.get_type_names(key.parent_columns) != child.get_type_names(key.columns):
            return "DuckDB requires the same types on both sides"
        is_primary = parent.has_primary_key and key.parent_columns == parent.loaded.table.primary_key
        needs_unique_key = not is_primary and key.parent_columns not in parent.unique_keys
        if needs_unique_key and (cause := self._check_unique_key(parent, key.parent_columns, PARENT_NOT_UNIQUE)):
            return cause
        not_null_sql = _build_not_null_sql(child.get_indexes(key.columns))
        if self._has_rows(f"from {self._build_join_sql(child, key, 'anti')} where {not_null_sql}"):
            return ROWS_VIOLATE_FOREIGN_KEY
        child.foreign_keys.append(key)
        if cause := self._sort_rows(child) if parent is child else self._check_table_order():
            child.foreign_keys.pop()
            return cause
        if needs_unique_key:
            parent.unique_keys.append(key.parent_columns)
        return None

    def _check_table_order(self) -> str | None:
        try:
            self.sort_tables()
        except CycleError:
            return "DuckDB does not allow tables that refer to each other"
        return None

    def _sort_rows(self, staged: StagedTable) -> str | None:
        """Set `staged.insert_conditions`, so that each row follows those that it refers to, or return the cause."""
        levels_sql = f"{staged.staging_sql}_levels_{len(staged.foreign_keys)}"
        self._connection.execute(
            f"create or replace temp table {levels_sql} as select rowid as id, 0 as level from {staged.staging_sql}"
        )
        references_sql = " union all ".join(
            f"select child.rowid as id, parent.rowid as parent_id from {self._build_join_sql(staged, key, 'inner')}"
            for key in staged.foreign_keys
            if key.parent == staged.loaded.table.name
        )
        conditions = []
        for level in range(_MAX_LEVELS):
            level_sql = f"select id from {levels_sql} where level = {level}"
            conditions.append(f"rowid in ({level_sql})")
            [(row_count,)] = self._connection.execute(
                f"update {levels_sql} set level = {level + 1} "
                f"where id in (select id from ({references_sql}) where parent_id in ({level_sql}))"
            ).fetchall()
            if not row_count:
                staged.insert_conditions = conditions
                return None
        return f"its rows refer to each other in a cycle, or in a chain of more than {_MAX_LEVELS}"

    def _build_join_sql(self, child: StagedTable, key: ForeignKey, kind: str) -> str:
        parent = self._tables[key.parent]
        pairs = zip(child.get_indexes(key.columns), parent.get_indexes(key.parent_columns), strict=True)
        condition = " and ".join(f"child.c{index} = parent.c{parent_index}" for index, parent_index in pairs)
        return f"{child.staging_sql} child {kind} join {parent.staging_sql} parent on {condition}"

    def _has_rows(self, from_clause: str) -> bool:
        return bool(self._connection.execute(f"select 1 {from_clause} limit 1").fetchall())


def _build_not_null_sql(indexes: Iterable[int]) -> str:
    return " and ".join(f"c{index} is not null" for index in indexes)
