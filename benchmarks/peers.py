"""Both exports compared with psql, DuckDB and a bare COPY, which is the lower bound for any exporter."""

import gzip
import json
import zipfile
from collections.abc import Iterable
from decimal import Decimal
from functools import partial
from pathlib import Path

from benchmarks.commands import (
    build_duckdb_command,
    build_events_export_command,
    build_full_export_command,
    build_psql_command,
)
from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import (
    PRECISION_PROBE,
    Dataset,
    build_table_sql,
    create_custom_dataset,
    create_events_dataset,
    create_mixed_dataset,
)
from benchmarks.measurement import Candidate, Measurement, compare_commands, print_ratios
from offramp.catalog.event_fields import EVENT_FIELDS

OFFRAMP, BINARY_COPY, CSV_COPY, GZIP_6 = "Offramp", "bare binary COPY", "bare CSV COPY", "psql + gzip -6"
# COPY outputs JSON unescaped if the quote and delimiter characters never occur in it.
RAW_COPY_OPTIONS = r"(format csv, quote e'\x01', delimiter e'\x02')"


def build_events_query(
    dataset: Dataset, time_template: str = "{}", nested_template: str = "{}", table_name: str = "events"
) -> str:
    """Return a query for the exported events. The templates convert the time columns and the JSON columns."""
    expressions = {"ts": time_template.format("occurred_at"), "received_at": time_template.format("received_at")}
    expressions |= {name: nested_template.format(name) for name in ("a11y", "properties")}
    select_list = ", ".join(f"{expressions.get(name, name)} as {name}" for name in EVENT_FIELDS)
    return f"select {select_list} from {table_name} where {dataset.build_events_condition()}"


def run_events_suite(config: BenchmarkConfig) -> None:
    dataset = create_events_dataset(config, "events", config.scale_row_count(1_000_000))
    event_count = dataset.count_exported_events()
    build_psql = partial(build_psql_command, config, dataset.dsn)
    build_duckdb = partial(build_duckdb_command, config, dataset.dsn)
    bare_query = build_events_query(dataset)
    psql_query = build_events_query(dataset, "floor(extract(epoch from {}) * 1000)")
    psql_to_stdout = build_psql(f"copy (select row_to_json(e) from ({psql_query}) e) to stdout {RAW_COPY_OPTIONS}")
    duckdb_query = build_events_query(dataset, "epoch_ms({})", "{}::json", "pg.public.events")
    duckdb_to_stdout = build_duckdb(f"copy ({duckdb_query}) to '/dev/stdout' (format json)")
    duckdb_to_gzip = build_duckdb(
        f"copy ({duckdb_query}) to 'e' (format json, compression gzip, per_thread_output, file_extension 'gz')"
    )

    def is_exact(output_directory: Path) -> bool:
        paths = output_directory.rglob("*.gz")
        lines = [line for path in paths for line in gzip.decompress(path.read_bytes()).splitlines()]
        assert len(lines) == event_count, f"expected {event_count} events, got {len(lines)}"
        return _has_exact_probe(lines)

    print(f"## {event_count:,} events to NDJSON.gz")
    candidates = [
        Candidate(BINARY_COPY, build_psql(f"copy ({bare_query}) to stdout (format binary)")),
        Candidate(CSV_COPY, build_psql(f"copy ({bare_query}) to stdout (format csv)")),
        Candidate(OFFRAMP, build_events_export_command(dataset), is_exact),
        Candidate("DuckDB + igzip", f"{duckdb_to_stdout} | igzip -2 -c > e.gz", is_exact, ["igzip"]),
        Candidate("DuckDB, own gzip", duckdb_to_gzip, is_exact),
        Candidate("psql + igzip", f"{psql_to_stdout} | igzip -2 -c > e.gz", is_exact, ["igzip"]),
        Candidate(GZIP_6, f"{psql_to_stdout} | gzip -6 > e.gz", is_exact, ["gzip"]),
    ]
    _print_ratios(compare_commands(config, candidates))


def run_full_suite(config: BenchmarkConfig) -> None:
    for row_count in (500_000, 2_500_000):
        dataset = create_mixed_dataset(config, f"mixed_{row_count}", config.scale_row_count(row_count))
        _compare_full_exports(config, dataset)


def run_wide_suite(config: BenchmarkConfig) -> None:
    """One table of 20 columns, with values that differ in each row."""
    select_list = (
        "md5(n::text)::uuid as id, n as number, n % 5000 as customer_id, 'user' || n || '@example.com' as email, "
        "'Order ' || n || ' for ' || substr(md5((n % 9000)::text), 1, 12) as title, "
        "(array['open', 'paid', 'shipped', 'refunded'])[1 + n % 4] as state, "
        "round(n * 7919::numeric % 100000 / 100, 2) as total, n % 19 / 100.0::float8 as rate, n % 3 = 0 as is_gift, "
        "timestamptz '2025-01-01' + n * interval '31.007s' as created_at, "
        "case when n % 3 > 0 then timestamptz '2025-01-02' + n * interval '31.011s' end as paid_at, "
        "date '2025-01-01' + n % 400 as due_on, n % 977 || ' Harbour Road' as street, 'City ' || n % 300 as city, "
        "lpad((n % 99999)::text, 5, '0') as postcode, (array['DE', 'FR', 'US'])[1 + n % 3] as country, "
        "case when n % 10 = 0 then 'Leave it with \"reception\"; ring twice' end as note, "
        "'https://shop.example/orders/' || md5(n || 'u') as url, "
        f"case n when 1 then '{{\"probe\": {PRECISION_PROBE}}}' "
        "else jsonb_build_object('items', 1 + n % 7, 'coupon', 'C' || n % 50) end as properties"
    )
    statements = build_table_sql("orders", config.scale_row_count(1_000_000), select_list)
    _compare_full_exports(config, create_custom_dataset(config, "wide", statements))


def _compare_full_exports(config: BenchmarkConfig, dataset: Dataset) -> None:
    tables = dataset.tables

    def build_psql(statement_template: str) -> str:
        """Return a psql command that runs `statement_template` for each table, with its `name` and `query`."""
        sql = "".join(statement_template.format(name=table.name, query=table.query) + ";\n" for table in tables)
        return build_psql_command(config, dataset.dsn, sql)

    def is_exact(output_directory: Path) -> bool:
        archives = [zipfile.ZipFile(path) for path in output_directory.glob("*.zip")]
        members = (archive.read(name) for archive in archives for name in archive.namelist() if name.endswith(".json"))
        return _has_exact_probe(line.strip(b" \t,") for member in members for line in member.splitlines())

    statements = {
        "json": f"copy (select row_to_json(t) from ({{query}}) t) to stdout {RAW_COPY_OPTIONS}",
        "csv": "copy ({query}) to stdout (format csv, header, delimiter ';')",
    }
    psql_json, psql_csv = (build_psql(f"\\o {{name}}.{suffix}\n{sql}") for suffix, sql in statements.items())
    psql_pipelines = (f"{build_psql(sql)} | gzip -1 > {suffix}.gz" for suffix, sql in statements.items())
    duckdb_sql = "".join(
        f"create or replace temp table t as select * {_build_json_cast_clause(table.jsonb_columns)} "
        f"from postgres_query('pg', $q${table.query}$q$);"
        f"copy t to '{table.name}.json' (format json, array); copy t to '{table.name}.csv' (delimiter ';');"
        for table in tables
    )
    duckdb_command = build_duckdb_command(config, dataset.dsn, duckdb_sql)
    zip_json, zip_csv = (f"zip -1 -qm {extension}.zip *.{extension}" for extension in ("json", "csv"))
    print(f"## {dataset.row_count:,} rows of {len(tables)} tables to JSON and CSV in ZIP files")
    # The other tools process JSON and CSV in parallel, so that they also use two cores.
    candidates = [
        Candidate(BINARY_COPY, build_psql("copy ({query}) to stdout (format binary)")),
        Candidate(CSV_COPY, build_psql("copy ({query}) to stdout (format csv)")),
        Candidate(OFFRAMP, build_full_export_command(dataset), is_exact),
        Candidate("DuckDB + zip -1", f"{duckdb_command}; {zip_json} & {zip_csv}; wait $!", is_exact, ["zip"]),
        Candidate("psql + zip -1", f"({psql_json}; {zip_json}) & {psql_csv}; {zip_csv}; wait $!", is_exact, ["zip"]),
        Candidate("psql + gzip -1, piped", f"{' & '.join(psql_pipelines)}; wait $!", None, ["gzip"]),
        Candidate(GZIP_6, f"({psql_json}; gzip -6 *.json) & {psql_csv}; gzip -6 *.csv; wait $!", None, ["gzip"]),
    ]
    _print_ratios(compare_commands(config, candidates))


def _build_json_cast_clause(column_names: list[str]) -> str:
    return f"replace ({', '.join(f'{name}::json as {name}' for name in column_names)})" if column_names else ""


def _has_exact_probe(lines: Iterable[bytes]) -> bool:
    [row] = [json.loads(line, parse_float=Decimal) for line in lines if b"probe" in line]
    return bool(row["properties"] == {"probe": Decimal(PRECISION_PROBE)})


def _print_ratios(medians: dict[str, Measurement]) -> None:
    offramp, binary_copy, csv_copy = (medians.pop(name) for name in (OFFRAMP, BINARY_COPY, CSV_COPY))
    ratios = {
        f"Time of {name} over Offramp's": (peer.wall_seconds, offramp.wall_seconds) for name, peer in medians.items()
    }
    ratios[f"Offramp's time over that of a {BINARY_COPY}"] = offramp.wall_seconds, binary_copy.wall_seconds
    ratios[f"Offramp's database CPU over that of a {CSV_COPY}"] = (
        offramp.database_cpu_seconds,
        csv_copy.database_cpu_seconds,
    )
    if GZIP_6 in medians:
        ratios["Offramp's output over that of gzip -6"] = offramp.output_mb, medians[GZIP_6].output_mb
    print_ratios(ratios)
