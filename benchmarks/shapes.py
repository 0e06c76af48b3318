"""Command-line exports of data with other shapes and sizes than the example product's."""

from collections.abc import Iterator
from dataclasses import astuple

from benchmarks.commands import build_events_export_command, build_full_export_command, build_psql_command
from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import Dataset, build_table_sql, create_custom_dataset, create_events_dataset
from benchmarks.measurement import Measurement, compute_median, measure_command, print_ratios, print_table
from benchmarks.peers import build_events_query

_TABLE_HEADER = ["", "rows", "wall s", "bare CSV COPY s", "database CPU over the COPY's", "peak MB", "output MB"]
_NARROW_COLUMNS = (
    "n as id, md5(n::text) as name, n * 0.01 as amount, timestamptz '2026-01-01' + n * interval '1s' as at"
)
_UUID_COLUMNS = _NARROW_COLUMNS.replace("n as id", "md5(n::text)::uuid as id")


def create_shape_datasets(config: BenchmarkConfig) -> Iterator[tuple[str, Dataset]]:
    """Yield the label and a new dataset of each table shape for the full export."""
    templates = (
        "n + {0}",
        "md5(n::text || {0})",
        "n * 0.{0}1",
        "nullif(n % {0}, 0) = 1",
        "date '2026-01-01' + n % {0}",
    )
    wide_columns = ", ".join(f"{templates[number % 5].format(number)} as c{number}" for number in range(1, 199))
    series_clause = "from generate_series(1, 1500) i where n > 0"
    large_columns = (
        f"(select jsonb_object_agg('k' || i, md5(i || '-' || n)) {series_clause}) as document, "
        f"(select string_agg(sha256((i || '-' || n)::bytea), '') {series_clause}) as picture"
    )
    escaped_columns = """repeat(E'"Zoë" said; \\\\ 東京 😀\\n', 1 + n % 12) as note, '=' || n || ';"é"' as formula"""
    scale_row_count = config.scale_row_count
    statements_by_label = {
        "100 tiny tables": [sql for index in range(100) for sql in build_table_sql(f"t{index}", 20, _NARROW_COLUMNS)],
        "200 columns": build_table_sql("t", scale_row_count(100_000), f"n as id, {wide_columns}"),
        "JSON of 66 kB and binary of 48 kB": build_table_sql("t", scale_row_count(2_000), f"n as id, {large_columns}"),
        "quotes, line breaks, non-ASCII": build_table_sql("t", scale_row_count(290_000), f"n as id, {escaped_columns}"),
    }
    for index, (label, statements) in enumerate(statements_by_label.items()):
        yield label, create_custom_dataset(config, f"shape_{index}", statements)


def run_shapes_suite(config: BenchmarkConfig) -> None:
    print("## Other shapes")
    print_table(_TABLE_HEADER, _measure_shapes(config))


def run_narrow_suite(config: BenchmarkConfig) -> None:
    print("## Narrow rows with UUID keys")
    print_table(_TABLE_HEADER, _measure_narrow_rows(config))


def run_apps_suite(config: BenchmarkConfig) -> None:
    dataset = create_events_dataset(config, "apps", config.scale_row_count(1_000_000), app_count=50, day_count=730)
    print(f"## {dataset.count_exported_events():,} events of 50 apps over two years")
    copy_sql = f"copy ({build_events_query(dataset)}) to stdout (format csv)"
    commands = {
        "Bare CSV COPY": build_psql_command(config, dataset.dsn, copy_sql),
        "Offramp": build_events_export_command(dataset),
        "Offramp again, with nothing new": build_events_export_command(dataset),
        "Writing and syncing the same files": "cp -r events copy && find copy -print0 | xargs -0 -n 1000 -P 32 sync",
    }
    measurements = {
        label: measure_command(config, command, keep_previous_output=index > 0)
        for index, (label, command) in enumerate(commands.items())
    }
    print_table(
        ["", "wall s", "client CPU s", "database CPU s"],
        (
            [label, *(f"{seconds:.2f}" for seconds in astuple(measurement)[:3])]
            for label, measurement in measurements.items()
        ),
    )
    copy, export, _, files = (measurement.wall_seconds for measurement in measurements.values())
    print_ratios({"Offramp's time over that of two COPYs and the files": (export, 2 * copy + files)})


def _measure_narrow_rows(config: BenchmarkConfig) -> Iterator[list[str]]:
    """The account has 2 million rows, which are three quarters or a quarter of the table, evenly interleaved."""
    for share, row_count, condition in (("3/4", 2_666_666, "n % 4 = 0"), ("1/4", 8_000_000, "n % 4 > 0")):
        statements = build_table_sql("t", config.scale_row_count(row_count), _UUID_COLUMNS, f"1 + ({condition})::int")
        dataset = create_custom_dataset(config, f"narrow_{row_count}", statements)
        for columns in ("account_id", "account_id, id"):
            dataset.execute_sql(f"create index on t ({columns})")
            yield _measure_full_export(config, f"{share} of the table, index on {columns}", dataset)


def _measure_shapes(config: BenchmarkConfig) -> Iterator[list[str]]:
    for label, dataset in create_shape_datasets(config):
        yield _measure_full_export(config, label, dataset)


def _measure_full_export(config: BenchmarkConfig, label: str, dataset: Dataset) -> list[str]:
    command, queries = build_full_export_command(dataset), [table.query for table in dataset.tables]
    return [label, f"{dataset.row_count:,}", *_compare_with_copy(config, dataset, command, queries)]


def _compare_with_copy(config: BenchmarkConfig, dataset: Dataset, export_command: str, queries: list[str]) -> list[str]:
    """Measure `export_command` and a bare CSV COPY of `queries`. Returns the last five columns of `_TABLE_HEADER`."""
    copy_sql = "".join(f"copy ({query}) to stdout (format csv);\n" for query in queries)
    copy_command = build_psql_command(config, dataset.dsn, copy_sql)
    copy_samples: list[Measurement] = []
    export_samples: list[Measurement] = []
    for _ in range(config.round_count):
        copy_samples.append(measure_command(config, copy_command))
        export_samples.append(measure_command(config, export_command))
    baseline, export = compute_median(copy_samples), compute_median(export_samples)
    # The operating system reports CPU time in units of 0.01 seconds, which is too coarse for a short baseline.
    has_cpu_baseline = baseline.database_cpu_seconds >= 0.1
    return [
        f"{export.wall_seconds:.2f}",
        f"{baseline.wall_seconds:.2f}",
        f"{export.database_cpu_seconds / baseline.database_cpu_seconds:.2f}" if has_cpu_baseline else "",
        f"{export.peak_mb:.0f}",
        f"{export.output_mb:.1f}",
    ]
