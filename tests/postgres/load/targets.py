"""Inspects a target database, and edits an export's manifest."""

import json
from pathlib import Path

import duckdb


class DuckDbTarget:
    """Has the methods of `Database` that the tests use. `dsn` is the file's path."""

    def __init__(self, path):
        self.dsn = str(path)

    def execute_sql(self, sql):
        self.query_rows(sql)

    def query_rows(self, sql):
        with duckdb.connect(self.dsn) as connection:
            return connection.execute(f"set timezone = 'UTC'; {sql}").fetchall()


def list_keys(target):
    """Return each key as (table, columns) or, for a foreign key, as (table, columns, parent, parent columns)."""
    if isinstance(target, DuckDbTarget):
        query = """
            select table_name, constraint_column_names, referenced_table, referenced_column_names
            from duckdb_constraints() where constraint_type in ('PRIMARY KEY', 'FOREIGN KEY')"""
    else:
        names_sql = (
            "array(select attname::text from unnest({}) with ordinality key(attnum, position) "
            "join pg_attribute using (attnum) where attrelid = {} order by position)"
        )
        query = f"""
            select child.relname, {names_sql.format("conkey", "conrelid")},
                parent.relname, {names_sql.format("confkey", "confrelid")}
            from pg_constraint join pg_class child on child.oid = conrelid
            left join pg_class parent on parent.oid = confrelid
            where contype in ('p', 'f') and connamespace <> 'pg_catalog'::regnamespace and conparentid = 0"""
    return {
        (table, " ".join(columns), *([parent, " ".join(parent_columns)] if parent else []))
        for table, columns, parent, parent_columns in target.query_rows(query)
    }


def list_tables(target):
    query = """
        select table_name from information_schema.tables
        where table_schema not in ('pg_catalog', 'information_schema')"""
    return sorted(name for (name,) in target.query_rows(query))


def update_manifest(directory, edit):
    path = Path(directory, "manifest.json")
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))
