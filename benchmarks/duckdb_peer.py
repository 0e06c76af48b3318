"""Runs a SQL script in DuckDB, with the PostgreSQL database attached as `pg`."""

import sys
from importlib.resources import files
from pathlib import Path

import duckdb

dsn, script_path = sys.argv[1:]
extension_path = next(Path(str(files("duckdb_extension_postgres_scanner"))).rglob("*.duckdb_extension"))
connection = duckdb.connect(config={"autoinstall_known_extensions": False, "preserve_insertion_order": False})
connection.execute(
    f"load '{extension_path}'; attach '{dsn}' as pg (type postgres, read_only); set enable_progress_bar = false"
)
connection.execute(Path(script_path).read_text())
