"""The events' two formats compared with each other, and Parquet with DuckDB's."""

from pathlib import Path

import duckdb

from benchmarks.commands import build_duckdb_command, build_events_export_command
from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import PRECISION_PROBE, Dataset, create_events_dataset
from benchmarks.measurement import Candidate, compare_commands, print_table
from benchmarks.peers import build_events_query

NDJSON, PARQUET = "Offramp, NDJSON.gz", "Offramp, Parquet"


def run_formats_suite(config: BenchmarkConfig) -> None:
    _compare_formats(config, create_events_dataset(config, "events", config.scale_row_count(1_000_000)))


def _compare_formats(config: BenchmarkConfig, dataset: Dataset) -> None:
    event_count = dataset.count_exported_events()

    def is_exact(output_directory: Path) -> bool:
        query = "select count(*), count(*) filter (contains(properties, ?)) from read_parquet(?)"
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as reader:
            counts = reader.execute(query, [PRECISION_PROBE, f"{output_directory}/**/*.parquet"]).fetchall()
        return counts == [(event_count, 1)]

    export_command = build_events_export_command(dataset)
    duckdb_query = build_events_query(dataset, table_name="pg.public.events")
    duckdb_sql = f"copy ({duckdb_query}) to 'e' (format parquet, compression zstd, per_thread_output)"
    print(f"## {event_count:,} events in each format")
    medians = compare_commands(
        config,
        [
            Candidate(NDJSON, export_command),
            Candidate(PARQUET, f"{export_command} --format parquet", is_exact),
            Candidate("DuckDB, zstd Parquet", build_duckdb_command(config, dataset.dsn, duckdb_sql), is_exact),
        ],
    )
    parquet, ndjson = medians[PARQUET], medians[NDJSON]
    print_table(
        ["Parquet over NDJSON", ""],
        [
            ["Time", f"{parquet.wall_seconds / ndjson.wall_seconds:.2f}"],
            ["Size", f"{parquet.output_mb / ndjson.output_mb:.2f}"],
        ],
    )
