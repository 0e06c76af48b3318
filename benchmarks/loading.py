"""`offramp load` compared with unzip and psql's \\copy, which neither verify the export nor restore every value."""

import json
import shlex
import subprocess
from pathlib import Path

import psycopg

from benchmarks.commands import build_full_export_command, build_load_command, build_psql_command
from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import create_mixed_dataset
from benchmarks.measurement import Measurement, compute_median, measure_command, print_table

OFFRAMP, PSQL, OFFRAMP_DUCKDB = "Offramp into PostgreSQL", "unzip + psql", "Offramp into DuckDB"


def run_load_suite(config: BenchmarkConfig) -> None:
    dataset = create_mixed_dataset(config, "mixed", config.scale_row_count(2_500_000))
    measure_command(config, build_full_export_command(dataset))
    compare_loads(config, config.output_directory.rename(config.temporary_directory / "export"))


def compare_loads(config: BenchmarkConfig, export_directory: Path) -> None:
    tables = json.loads((export_directory / "manifest.json").read_bytes())["tables"]
    dsn = config.server.create_database("target")
    measurements: dict[str, list[Measurement]] = {OFFRAMP: [], PSQL: []}
    psql_command = None
    for _ in range(config.round_count):
        _reset_target(config)
        measurements[OFFRAMP].append(measure_command(config, build_load_command(export_directory, dsn)))
        psql_command = psql_command or _build_peer_command(config, export_directory, dsn, tables)
        _reset_target(config)
        measurements[PSQL].append(measure_command(config, psql_command))
    measurements[OFFRAMP_DUCKDB] = [measure_command(config, build_load_command(export_directory, "target.duckdb"))]
    medians = {name: compute_median(samples) for name, samples in measurements.items()}
    print(f"## Loading {sum(table['rows'] for table in tables):,} rows of {len(tables)} tables")
    print_table(
        ["", "wall s", f"over {PSQL}", "client CPU s", "database CPU s", "peak MB"],
        (
            [
                name,
                f"{median.wall_seconds:.2f}",
                f"{median.wall_seconds / medians[PSQL].wall_seconds:.2f}",
                f"{median.client_cpu_seconds:.2f}",
                f"{median.database_cpu_seconds:.2f}",
                f"{median.peak_mb:.0f}",
            ]
            for name, median in medians.items()
        ),
    )


def _reset_target(config: BenchmarkConfig) -> None:
    with psycopg.connect(config.server.dsn, autocommit=True) as connection:
        connection.execute("drop database target with (force)")
    config.server.create_database("target")


def _build_peer_command(config: BenchmarkConfig, export_directory: Path, dsn: str, tables: list[dict]) -> str:
    """Return the fastest form of the peer for the tables in `dsn`: only the CSV is unpacked, and the keys come last."""
    tables_sql, keys_sql = (
        subprocess.check_output([config.server.bin_directory / "pg_dump", f"--section={section}", dsn], text=True)
        for section in ("pre-data", "post-data")
    )
    copy_commands = "".join(
        f"\\copy {table['name']} from '{name}' (format csv, header, delimiter ';', freeze)\n"
        for table in tables
        for name in table["files"]
        if name.endswith(".csv")
    )
    # The CSV has arrays as JSON, which COPY cannot read into an array column.
    sql = f"begin; {tables_sql.replace('text[]', 'json')} set search_path = public;\n{copy_commands}{keys_sql} commit;"
    unzip_command = f"for part in {shlex.quote(str(export_directory))}/*.zip; do unzip -q \"$part\" 'csv/*'; done"
    return f"{unzip_command}; {build_psql_command(config, dsn, sql)}"
