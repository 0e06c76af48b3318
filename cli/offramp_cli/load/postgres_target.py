"""Loads an export into PostgreSQL, in one transaction. Keys are added after the rows, which is several times faster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import psycopg
from psycopg import errors

from offramp.catalog.quoting import quote_identifier, quote_literal
from offramp.formats.csv_decoder import RowBatch
from offramp.postgres.database import open_connection
from offramp.postgres.session import Connection
from offramp_cli.load.column_types import ColumnType
from offramp_cli.load.manifest import build_manifest_error
from offramp_cli.load.postgres_types import PostgresTypeMapper, quote_name
from offramp_cli.load.rows import LoadedTable, write_rows
from offramp_cli.load.sql_types import MAX_NAME_BYTES, QualifiedName, is_valid_name
from offramp_cli.load.tables import Table, find_duplicate
from offramp_cli.load.target import (
    PARENT_NOT_UNIQUE,
    ROWS_VIOLATE_FOREIGN_KEY,
    ROWS_VIOLATE_PRIMARY_KEY,
    LoadRequest,
    build_target_error,
    quote_columns,
)

_TARGET_QUERY = "select current_schema(), current_user, scale(0::money::numeric) = 2"
_SETTINGS_SQL = (
    "set local search_path = pg_catalog; set local statement_timeout = 0; "
    "set local idle_in_transaction_session_timeout = 0; set local lc_monetary = 'C'; set local array_nulls = on; "
    "set local xmloption = content"
)
_EXTENSION_TYPES_QUERY = """
select t.typname, format_type(t.oid, null) from pg_type t
join pg_depend d on d.classid = 'pg_type'::regclass and d.objid = t.oid and d.deptype = 'e'
where t.typtype = 'b' and t.typcategory <> 'A'
"""
# Every table and view has a type. PostgreSQL renames an array type that is in the way.
_EXISTING_NAMES_QUERY = """
select n.nspname, t.typname from unnest(%s::text[], %s::text[]) requested(schema_name, name)
join pg_namespace n on n.nspname = requested.schema_name
join pg_type t on t.typnamespace = n.oid and t.typname = requested.name
where not exists (select from pg_type element where element.oid = t.typelem and element.typarray = t.oid)
order by 1, 2
"""
# The input functions of types raise errors of these classes: unsupported feature, data, syntax, limit, internal.
_VALUE_ERROR_SQLSTATES = ("0A", "22", "42", "54", "XX000")
_KEY_TYPE_ERRORS = (errors.UndefinedObject, errors.UndefinedFunction, errors.DatatypeMismatch)


def load_into_postgres(dsn: str, request: LoadRequest) -> list[str]:
    """Load and commit every table of `request`, and return a note for each deviation from the manifest."""
    with closing(open_connection(dsn)) as connection:
        try:
            with connection.transaction():
                return _PostgresLoader(connection, request).load_tables()
        except errors.DependentObjectsStillExist as error:
            dependent = (error.diag.message_detail or "").partition("\n")[0]
            raise build_target_error(f"{dependent}, which --replace would drop. Drop it, or use --schema") from None
        except psycopg.Error as error:
            raise build_target_error(error.diag.message_primary or "the connection was closed") from None


class _PostgresLoader:
    def __init__(self, connection: Connection, request: LoadRequest) -> None:
        self._connection = connection
        self._request = request
        [(self._default_schema, self._user, has_cents)] = self._execute_sql(_TARGET_QUERY)
        if not (self._default_schema or request.schema):
            raise build_target_error("its search_path has no schema. Use --schema")
        self._execute_sql(_SETTINGS_SQL)
        self._table_names = {table.name: self._resolve_name(table.qualified_name) for table in request.tables}
        if duplicate := find_duplicate(self._table_names.values()):
            raise build_manifest_error(f"two tables would be named {duplicate}. Use --schema")
        extension_types: dict[str, str] = dict(self._execute_sql(_EXTENSION_TYPES_QUERY).fetchall())
        self._mapper = PostgresTypeMapper(
            self._resolve_name, set(self._table_names.values()), request.time_zone, extension_types, has_cents
        )

    def load_tables(self) -> list[str]:
        tables, notes = self._request.tables, list[str]()
        for table in tables:
            for name in table.column_names:
                _validate_length(name)
        types_by_table = [list(map(self._mapper.map_column, table.columns)) for table in tables]
        self._drop_existing_objects()
        self._create_schemas()
        for statement in self._mapper.statements.values():
            self._execute_sql(statement)
        for table, types in zip(tables, types_by_table, strict=True):
            self._request.show_progress(f"Loading {table.name}")
            loaded_table = write_rows(self._request.reader, self, table, types)
            self._complete_columns(loaded_table)
            notes += loaded_table.list_notes()
        notes += self._add_keys()
        self._request.wait_for_verification()
        return notes

    def encode_batch(self, batch: RowBatch) -> memoryview:
        return batch.encode_csv()

    @contextmanager
    def create_table(
        self, table: Table, types: Sequence[ColumnType], *, dry_run: bool = False
    ) -> Iterator[Callable[[memoryview], None]]:
        sql_name = self._quote_table(table.name)
        columns = (
            f"{quote_identifier(name)} {type_.sql}" for name, type_ in zip(table.column_names, types, strict=True)
        )

        def insert_batch(content: memoryview) -> None:
            try:
                with self._connection.cursor().copy(
                    f"copy {sql_name} from stdin (format csv, freeze)".encode()
                ) as copy:
                    copy.write(content)
            except psycopg.Error as error:
                if (error.sqlstate or "").startswith(_VALUE_ERROR_SQLSTATES):
                    # The server's message can quote the value.
                    raise ValueError(f"{type(error).__name__}, SQLSTATE {error.sqlstate}") from None
                raise

        with self._connection.transaction(force_rollback=dry_run):
            self._execute_sql(f"create table {sql_name} ({', '.join(columns)})")
            yield insert_batch

    def _resolve_name(self, name: QualifiedName) -> QualifiedName:
        target_name = self._request.resolve_name(name, self._default_schema)
        schema = target_name.schema or ""
        # A schema with the role's name is first on the default search_path, so its tables would hide the role's own.
        is_reserved = schema.startswith("pg_") or schema in ("information_schema", self._user)
        if is_reserved and schema not in (self._request.schema, self._default_schema):
            raise build_manifest_error(f"{name} would be created in a reserved schema. Use --schema")
        _validate_length(schema)
        _validate_length(target_name.name)
        return target_name

    def _drop_existing_objects(self) -> None:
        """Without CASCADE, so that nothing is dropped that the export does not replace."""
        table_names, type_names = self._table_names.values(), self._mapper.statements.keys()
        names = [*table_names, *type_names]
        parameters = [name.schema for name in names], [name.name for name in names]
        existing_names = [QualifiedName(*row) for row in self._connection.execute(_EXISTING_NAMES_QUERY, parameters)]
        self._request.require_replace(existing_names)
        for keyword, candidates in (("table", table_names), ("type", type_names)):
            if sql_names := [quote_name(name) for name in existing_names if name in candidates]:
                self._execute_sql(f"drop {keyword} {', '.join(sql_names)}")

    def _create_schemas(self) -> None:
        """IF NOT EXISTS would need the CREATE privilege on the database, also for an existing schema."""
        existing_schemas = {name for (name,) in self._execute_sql("select nspname from pg_namespace")}
        for schema in {name.schema for name in (*self._table_names.values(), *self._mapper.statements)}:
            if schema and schema not in existing_schemas:
                self._execute_sql(f"create schema {quote_identifier(schema)}")

    def _complete_columns(self, loaded_table: LoadedTable) -> None:
        """Add the comments and the NOT NULL constraints."""
        table, sql_name = loaded_table.table, self._quote_table(loaded_table.table.name)
        statements = table.build_comment_statements(sql_name, quote_literal)
        if actions := [f"alter {quote_identifier(name)} set not null" for name in loaded_table.not_null_names]:
            statements.append(f"alter table {sql_name} {', '.join(actions)}")
        self._execute_sql("; ".join(statements))

    def _add_keys(self) -> Iterator[str]:
        """Add the keys that the rows satisfy, and yield a note for each other one."""
        unique_keys = set()
        for table in self._request.tables:
            if table.primary_key:
                self._request.show_progress(f"Adding the primary key of {table.name}")
                statement = self._build_key_sql(table.name, "primary key", table.primary_key)
                if cause := self._try_statements([statement], ROWS_VIOLATE_PRIMARY_KEY):
                    yield table.describe_omitted_primary_key(cause)
                else:
                    unique_keys.add((table.name, table.primary_key))
        for table in self._request.tables:
            for key in table.foreign_keys:
                self._request.show_progress(f"Adding the foreign keys of {table.name}")
                statements = [
                    f"{self._build_key_sql(table.name, 'foreign key', key.columns)} "
                    f"references {self._quote_table(key.parent)} ({quote_columns(key.parent_columns)})"
                ]
                if (key.parent, key.parent_columns) not in unique_keys:
                    statements.insert(0, self._build_key_sql(key.parent, "unique", key.parent_columns))
                if cause := self._try_statements(statements, PARENT_NOT_UNIQUE):
                    yield table.describe_omitted_foreign_key(key, cause)
                else:
                    unique_keys.add((key.parent, key.parent_columns))

    def _try_statements(self, statements: Sequence[str], duplicate_cause: str) -> str | None:
        """Run all of `statements`, which add constraints, or run none and return the cause."""
        try:
            with self._connection.transaction():
                self._execute_sql("; ".join(statements))
        except errors.ForeignKeyViolation:
            return ROWS_VIOLATE_FOREIGN_KEY
        except errors.IntegrityError:
            return duplicate_cause
        except errors.ProgramLimitExceeded:
            return "a value is too large for an index"
        except _KEY_TYPE_ERRORS:
            return "PostgreSQL cannot compare the types of its columns"
        return None

    def _build_key_sql(self, table_name: str, kind: str, column_names: Sequence[str]) -> str:
        return f"alter table {self._quote_table(table_name)} add {kind} ({quote_columns(column_names)})"

    def _quote_table(self, table_name: str) -> str:
        return quote_name(self._table_names[table_name])

    def _execute_sql(self, sql: str) -> psycopg.Cursor[Any]:
        return self._connection.execute(sql.encode())


def _validate_length(name: str) -> None:
    if not is_valid_name(name):
        raise build_manifest_error(
            f"PostgreSQL would truncate the name {name[:200]!r} to {MAX_NAME_BYTES} bytes. DuckDB has no such limit"
        )
