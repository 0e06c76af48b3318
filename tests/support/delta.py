"""Reads Delta Lake tables with two independent readers, delta-rs and DuckDB."""

from collections import Counter

import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder

from tests.support.warehouses import connect_duckdb, load_extension


def connect_delta_duckdb():
    """Return a DuckDB connection in UTC with the delta extension, which is loaded from its Python package."""
    database = connect_duckdb()
    load_extension(database, "delta")
    database.execute("SET TimeZone = 'UTC'")
    return database


def read_with_duckdb(location, database=None):
    """Return the rows of the table at `location`, a directory or an s3:// URL that `database` has a secret for."""
    database = database or connect_delta_duckdb()
    return database.execute("FROM delta_scan(?)", [str(location)]).to_arrow_table().to_pylist()


def read_with_delta_rs(directory):
    query = QueryBuilder().register("source", DeltaTable(directory))
    return pa.table(query.execute("SELECT * FROM source").read_all()).to_pylist()


def read_delta_table(directory, database=None):
    """Return the rows of the table in `directory` as dicts in no particular order. Both readers must agree."""
    rows = read_with_delta_rs(directory)
    assert _count_rows(read_with_duckdb(directory, database)) == _count_rows(rows)
    return rows


def _count_rows(rows):
    # NaN is not equal to itself.
    return Counter(tuple((name, "NaN" if value != value else value) for name, value in row.items()) for row in rows)
