"""Loads an export into a DuckDB file.

DuckDB has no savepoints, so the rows are first staged in temporary tables, where a failed statement does no harm. One
transaction then creates and fills the tables, with the types and keys that the rows allow.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path

import duckdb

from offramp.catalog.quoting import quote_identifier
from offramp.formats.csv_decoder import RowBatch
from offramp_cli.load.column_types import ColumnType
from offramp_cli.load.duckdb_keys import KeyPlanner, StagedTable
from offramp_cli.load.duckdb_memory import MemoryLimiter
from offramp_cli.load.duckdb_types import (
    MAX_DECIMAL_PRECISION,
    UNSIZED_NUMBER,
    map_column,
    normalize_case,
    quote_string,
)
from offramp_cli.load.manifest import build_manifest_error
from offramp_cli.load.rows import LoadedTable, write_rows
from offramp_cli.load.sql_types import QualifiedName
from offramp_cli.load.tables import Table, find_duplicate
from offramp_cli.load.target import LoadRequest, build_target_error, quote_columns

_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    # Each thread would buffer a row group. Under a memory limit they evict each other's, and are slower than one.
    "threads": 1,
}
_VALUE_ERRORS = (duckdb.DataError, duckdb.InvalidInputException)
# During a commit, the error has another class.
_OUT_OF_MEMORY = re.compile(r"Out of Memory|(failed to|could not) (allocate|pin)")
_EXISTING_TABLES_QUERY = """
select table_schema, table_name, (
    select coalesce(list(referenced_table), []) from duckdb_constraints() c
    where (c.database_name, c.schema_name, c.table_name) = (t.table_catalog, t.table_schema, t.table_name)
      and c.constraint_type = 'FOREIGN KEY' and c.referenced_table <> t.table_name)
from information_schema.tables t where table_catalog = current_database() order by 1, 2
"""
# Up to this precision, DuckDB stores a DECIMAL in 64 bits.
_FAST_DECIMAL_PRECISION = 18


def load_into_duckdb(path: Path, cache_bytes: int, request: LoadRequest) -> list[str]:
    """Load and commit every table of `request`, and return a note for each deviation from the manifest."""
    # DuckDB would take a relative path such as md:name for a remote database.
    path = path.resolve()
    try:
        with _open_database(path) as connection:
            return _DuckDbLoader(connection, cache_bytes, request).load_tables()
    except duckdb.Error as error:
        cause = str(error).partition("\n")[0]
        remedy = ". Raise --cache-mb, or load into PostgreSQL" if _OUT_OF_MEMORY.search(cause) else ""
        raise build_target_error(cause + remedy) from None


@contextmanager
def _open_database(path: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """Connect to `path`. If that creates the file, an exception deletes it."""
    is_new = not path.exists()
    connection = duckdb.connect(path, config=_CONFIG)
    try:
        with connection:
            yield connection
    except BaseException:
        if is_new:
            path.with_name(f"{path.name}.wal").unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        raise


class _DuckDbLoader:
    def __init__(self, connection: duckdb.DuckDBPyConnection, cache_bytes: int, request: LoadRequest) -> None:
        self._connection = connection
        self._request = request
        connection.execute("set timezone = 'UTC'; set enable_progress_bar = false")
        [(self._database, is_file)] = connection.execute(
            "select database_name, path is not null and type = 'duckdb' from duckdb_databases() "
            "where database_name = current_database()"
        ).fetchall()
        # For an existing CSV, JSON or Parquet file, DuckDB opens an in-memory database.
        if not is_file:
            raise build_target_error("the file is not a DuckDB database")
        self._memory = MemoryLimiter(connection, cache_bytes)
        self._target_names = {
            table.name: request.resolve_name(table.qualified_name, "main") for table in request.tables
        }
        # Random, because a temporary table hides a table of the same name.
        prefix = f"staged_{secrets.token_hex(8)}"
        self._staging_names = {table.name: f"{prefix}_{index}" for index, table in enumerate(request.tables)}

    def load_tables(self) -> list[str]:
        self._validate_names()
        existing_names = self._list_existing_tables()
        self._request.require_replace(existing_names)
        tables = {table.name: self._load_staging_table(table) for table in self._request.tables}
        self._request.show_progress("Checking the keys")
        self._memory.reserve_for_keys(tables.values())
        planner = KeyPlanner(self._connection, tables)
        key_notes = planner.plan_keys()
        self._connection.begin()
        for name in existing_names:
            self._connection.execute(f"drop table {self._quote_table(name)}")
        for staged in planner.sort_tables():
            self._request.show_progress(f"Writing {staged.loaded.table.name}")
            self._write_table(staged, tables)
            self._memory.update_limit()
        self._request.wait_for_verification()
        self._connection.commit()
        return [*(note for staged in tables.values() for note in staged.loaded.list_notes()), *key_notes]

    def encode_batch(self, batch: RowBatch) -> RowBatch:
        return batch

    @contextmanager
    def create_table(
        self, table: Table, types: Sequence[ColumnType], *, dry_run: bool = False
    ) -> Iterator[Callable[[RowBatch], None]]:
        """Create the staging table. The next attempt replaces it, so it need not be removed."""
        sql_name = self._staging_names[table.name]
        columns = (f"c{index} {column_type.sql}" for index, column_type in enumerate(types))
        self._connection.execute(f"create or replace temp table {sql_name} ({', '.join(columns)})")
        values = ", ".join(
            f"c{index}::JSON::{column_type.text_structure}" if column_type.text_structure else f"c{index}"
            for index, column_type in enumerate(types)
        )

        def insert_batch(batch: RowBatch) -> None:
            self._memory.reserve_for_batch(batch)
            try:
                self._connection.from_arrow(batch.table).project(values).insert_into(sql_name)
            except _VALUE_ERRORS as error:
                # DuckDB's message quotes the value.
                raise ValueError(type(error).__name__) from None

        yield insert_batch

    def _validate_names(self) -> None:
        cause = "DuckDB does not distinguish {} from another name that differs only in case. Load into PostgreSQL"
        names = {name: _normalize_name(target_name) for name, target_name in self._target_names.items()}
        if duplicate := find_duplicate(names.values()):
            raise build_manifest_error(cause.format(next(name for name in names if names[name] == duplicate)))
        for table in self._request.tables:
            if column_name := find_duplicate(map(normalize_case, table.column_names)):
                raise build_manifest_error(cause.format(f"{table.name}.{column_name.decode()}"))

    def _list_existing_tables(self) -> list[QualifiedName]:
        """Return the target's tables and views that have a name of the export, with each child before its parents."""
        normalized_names = set(map(_normalize_name, self._target_names.values()))
        parents = {
            QualifiedName(schema, name): [QualifiedName(schema, parent) for parent in parent_names]
            for schema, name, parent_names in self._connection.execute(_EXISTING_TABLES_QUERY).fetchall()
        }
        names = [name for name in TopologicalSorter(parents).static_order() if name in parents]
        return [name for name in reversed(names) if _normalize_name(name) in normalized_names]

    def _load_staging_table(self, table: Table) -> StagedTable:
        self._request.show_progress(f"Loading {table.name}")
        types = [map_column(column, self._request.time_zone) for column in table.columns]
        loaded_table, sql_name = write_rows(self._request.reader, self, table, types), self._staging_names[table.name]
        return StagedTable(self._convert_to_decimals(loaded_table, sql_name), sql_name, self._target_names[table.name])

    def _convert_to_decimals(self, loaded_table: LoadedTable, sql_name: str) -> LoadedTable:
        """Convert each staged column of UNSIZED_NUMBER to a DECIMAL that holds all of its values, if there is one."""
        types = list(loaded_table.types)
        for index in [index for index, column_type in enumerate(types) if column_type is UNSIZED_NUMBER]:
            [(is_finite, integer_length, scale)] = self._connection.execute(
                rf"select coalesce(bool_and(regexp_full_match(c{index}, '-?\d+(\.\d+)?')), true), "
                f"coalesce(max(length(ltrim(split_part(c{index}, '.', 1), '-0'))), 0), "
                f"coalesce(max(length(split_part(c{index}, '.', 2))), 0) from {sql_name}"
            ).fetchall()
            if is_finite and integer_length + scale <= MAX_DECIMAL_PRECISION:
                is_short = integer_length + scale <= _FAST_DECIMAL_PRECISION
                precision = _FAST_DECIMAL_PRECISION if is_short else MAX_DECIMAL_PRECISION
                types[index] = ColumnType(f"DECIMAL({precision},{scale})")
                self._connection.execute(f"alter table {sql_name} alter c{index} type {types[index].sql}")
        return replace(loaded_table, types=types)

    def _write_table(self, staged: StagedTable, tables: Mapping[str, StagedTable]) -> None:
        table, not_null_names = staged.loaded.table, staged.loaded.not_null_names
        definitions = [
            f"{quote_identifier(name)} {column_type.sql}{' not null' if name in not_null_names else ''}"
            for name, column_type in zip(table.column_names, staged.loaded.types, strict=True)
        ]
        if staged.has_primary_key:
            definitions.append(f"primary key ({quote_columns(table.primary_key)})")
        definitions += [f"unique ({quote_columns(names)})" for names in staged.unique_keys]
        definitions += [
            f"foreign key ({quote_columns(key.columns)}) "
            f"references {quote_identifier(tables[key.parent].target_name.name)} ({quote_columns(key.parent_columns)})"
            for key in staged.foreign_keys
        ]
        schema_sql = quote_identifier(self._database, staged.target_name.schema or "")
        sql_name = self._quote_table(staged.target_name)
        for statement in (
            f"create schema if not exists {schema_sql}",
            # REFERENCES cannot name the database, and the schema's name alone is ambiguous if the file has it too.
            f"use {schema_sql}",
            f"create table {sql_name} ({', '.join(definitions)})",
            *table.build_comment_statements(sql_name, quote_string),
            *(f"insert into {sql_name} from {staged.staging_sql} where {sql}" for sql in staged.insert_conditions),
        ):
            self._connection.execute(statement)

    def _quote_table(self, name: QualifiedName) -> str:
        return quote_identifier(self._database, name.schema or "", name.name)


def _normalize_name(name: QualifiedName) -> tuple[bytes, bytes]:
    return normalize_case(name.schema or ""), normalize_case(name.name)
