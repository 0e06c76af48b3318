"""Loads one account's rows of a PostgreSQL table into Parquet files with dlt: a full refresh with the pyarrow backend.

It runs in an environment of its own, with dlt[sql_database,parquet,filesystem], numpy and psycopg2-binary.
"""

import os
import sys
from pathlib import Path

os.environ |= {"RUNTIME__DLTHUB_TELEMETRY": "false", "DLT_DATA_DIR": str(Path(".dlt").resolve())}

import dlt
from dlt.sources.sql_database import sql_table

dsn, table_name = sys.argv[1:]
table = sql_table(
    dsn.replace("postgresql://", "postgresql+psycopg2://"),
    table_name,
    backend="pyarrow",
    query_adapter_callback=lambda query, table: query.where(table.c.account_id == 1),
)
pipeline = dlt.pipeline("benchmark", destination=dlt.destinations.filesystem(str(Path("output").resolve())))
pipeline.run(table, loader_file_format="parquet", write_disposition="replace")
