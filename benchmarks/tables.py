"""The table export compared with DuckDB's snapshot, dlt's full refresh and a bare COPY."""

import os
import shlex
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from benchmarks.commands import build_duckdb_command, build_psql_command, build_tables_export_command
from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import Dataset, create_custom_dataset
from benchmarks.measurement import Measurement, compute_median, measure_command, print_measurements, print_ratios

_COPY, _DUCKDB, _DLT = "bare text COPY", "DuckDB, snapshot", "dlt, full refresh"
_FIRST, _UNCHANGED, _CHANGED = "Offramp, first export", "Offramp, nothing changed", "Offramp, newest 1% changed"
_DLT_PYTHON_VARIABLE = "BENCHMARK_DLT_PYTHON"

CREATE_ORDERS = """
create unlogged table orders as
select n::bigint as id, 1 as account_id, md5(n::text)::uuid as public_id,
    (array['open', 'paid', 'shipped', 'refunded'])[1 + (hashint4(n) & 3)] as status,
    ((hashint4(n + 1) & 65535) / 100.0)::numeric(12, 2) as total, 1 + (hashint4(n + 2) & 7) as quantity,
    hashint4(n + 3) > 0 as is_gift, 'customer' || (hashint4(n + 4) & 262143) || '@example.com' as email,
    case when n % 3 = 0 then 'Please ring twice, order ' || n end as note,
    jsonb_build_object('channel', 'web', 'coupon', hashint4(n + 5) & 1023) as attributes,
    timestamptz '2024-01-01 00:00:00+00' + n * interval '3.000017 seconds' as created_at,
    timestamptz '2024-01-02 00:00:00+00' + n * interval '3.000031 seconds' as updated_at
from generate_series(1, {row_count}) n;
alter table orders add primary key (id)
"""
# The same rows, with the uuid as their key and no index on created_at.
USE_RANDOM_KEY = """
drop view order_view; alter table orders drop constraint orders_pkey; alter table orders rename id to number;
alter table orders rename public_id to id; alter table orders add primary key (id)
"""


def run_tables_suite(config: BenchmarkConfig) -> None:
    _compare_shapes(config, config.scale_row_count(1_000_000), includes_dlt=True)


def run_large_tables_suite(config: BenchmarkConfig) -> None:
    """Each case runs once, because a round takes minutes."""
    _compare_shapes(replace(config, round_count=1), config.scale_row_count(10_000_000), includes_dlt=False)


def _compare_shapes(config: BenchmarkConfig, row_count: int, *, includes_dlt: bool) -> None:
    statements = [CREATE_ORDERS.format(row_count=row_count), "create view order_view as select * from orders"]
    dataset = create_custom_dataset(config, "tables", statements)
    catalog_text = dataset.catalog_path.read_text()
    # The peers read the same rows in each shape, so they are measured once.
    peers = _measure_peers(config, dataset, includes_dlt=includes_dlt)
    for shape, table_name in (("serial key", "orders"), ("view", "order_view"), ("random key", "orders")):
        if shape == "random key":
            dataset.execute_sql(USE_RANDOM_KEY)
            catalog_text = catalog_text.replace('"public_id"', '"number"')
        dataset.catalog_path.write_text(f'{catalog_text}[warehouse]\ntables = ["{table_name}"]\n')
        print(f"## {row_count:,} rows of 12 columns to Parquet: {shape}")
        _print_results(peers | _measure_offramp(config, dataset, row_count))


def _measure_peers(config: BenchmarkConfig, dataset: Dataset, *, includes_dlt: bool) -> dict[str, Measurement]:
    query = "select * from {}orders where account_id = 1"
    duckdb_sql = f"copy ({query.format('pg.public.')}) to 'orders.parquet' (compression zstd)"
    commands = {
        _COPY: build_psql_command(config, dataset.dsn, f"copy ({query.format('')}) to stdout"),
        _DUCKDB: build_duckdb_command(config, dataset.dsn, duckdb_sql),
    }
    medians = {
        name: compute_median([measure_command(config, command) for _ in range(config.round_count)])
        for name, command in commands.items()
    }
    if includes_dlt and (python_path := os.environ.get(_DLT_PYTHON_VARIABLE)):
        script_path = str(Path(__file__).with_name("dlt_peer.py"))
        medians[_DLT] = measure_command(config, shlex.join([python_path, script_path, dataset.dsn, "orders"]))
    elif includes_dlt:
        print(f"Skipped: dlt requires {_DLT_PYTHON_VARIABLE}, the Python of an environment for dlt_peer.py.\n")
    return medians


def _measure_offramp(config: BenchmarkConfig, dataset: Dataset, row_count: int) -> dict[str, Measurement]:
    """Return the median of each case. `output_mb` counts only the files that the case wrote."""
    command, measurements = build_tables_export_command(dataset), defaultdict(list)

    def measure_repeated_export() -> Measurement:
        previous_paths = set(config.output_directory.glob("tables/*/*.parquet"))
        measurement = measure_command(config, command, keep_previous_output=True)
        new_paths = set(config.output_directory.glob("tables/*/*.parquet")) - previous_paths
        return replace(measurement, output_mb=sum(path.stat().st_size for path in new_paths) / 1e6)

    for _ in range(config.round_count):
        measurements[_FIRST].append(measure_command(config, command))
        measurements[_UNCHANGED].append(measure_repeated_export())
        dataset.execute_sql(
            "update orders set quantity = quantity + 1 where created_at > timestamptz '2024-01-01 00:00:00+00' "
            f"+ {row_count * 0.99} * interval '3.000017 seconds'",
            "vacuum orders",
        )
        measurements[_CHANGED].append(measure_repeated_export())
    return {case: compute_median(samples) for case, samples in measurements.items()}


def _print_results(medians: dict[str, Measurement]) -> None:
    print_measurements(medians)
    first, unchanged, duckdb = medians[_FIRST], medians[_UNCHANGED], medians[_DUCKDB]
    ratios = {
        "Nothing changed: database CPU over that of a COPY": (
            unchanged.database_cpu_seconds,
            medians[_COPY].database_cpu_seconds,
        ),
        "Nothing changed: time of DuckDB over Offramp's": (duckdb.wall_seconds, unchanged.wall_seconds),
        "Newest 1% changed: bytes written over the first export's": (medians[_CHANGED].output_mb, first.output_mb),
        "First export: Offramp's time over DuckDB's": (first.wall_seconds, duckdb.wall_seconds),
    }
    if _DLT in medians:
        ratios["First export: time of dlt over Offramp's"] = medians[_DLT].wall_seconds, first.wall_seconds
    print_ratios(ratios)
