"""`offramp catalog check` on 10,000 accounts and 10 million rows, with and without indexes on the scopes."""

import json
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field

import psycopg

from benchmarks.commands import build_check_command
from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import Dataset
from benchmarks.measurement import compute_median, measure_command, print_table
from offramp.common.timers import run_periodically

_DATABASE_NAME = "catalog_check"
_ROLE = "benchmark_reader"
_SAMPLE_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class _TableSpec:
    row_count: int
    columns: str  # a select list on the row number `n`; `{name}` is a pseudorandom id of the table `name`
    scope: str
    primary_key: str | None = "id"
    index: str | None = None


_TABLES = {
    "accounts": _TableSpec(10_000, "n as id", 'where = "id = :account"'),
    "countries": _TableSpec(200, "n as id", "global = true"),
    "users": _TableSpec(
        100_000, "n as id, {countries} as country_id", 'via = "id <- memberships(user_id)"\nshared = true'
    ),
    "memberships": _TableSpec(
        140_000, "{accounts} as account_id, {users} as user_id", 'where = "account_id = :account"', None, "account_id"
    ),
    "sites": _TableSpec(
        50_000, "n as id, {accounts} as account_id", 'via = "account_id -> accounts"', "id", "account_id"
    ),
    "orders": _TableSpec(
        1_500_000, "n as id, {accounts} as account_id", 'where = "account_id = :account"', "id", "account_id"
    ),
    "order_lines": _TableSpec(
        2_500_000, "n as id, {orders} as order_id", 'via = "order_id -> orders"', "id", "order_id"
    ),
    "blobs": _TableSpec(350_000, "n as id", 'via = "id <- attachments(blob_id)"'),
    "attachments": _TableSpec(
        350_000,
        "n as id, n as blob_id, {sites} as record_id, (array['Site', 'Order'])[n % 2 + 1] as record_type",
        """via = ["record_id -> sites when record_type = 'Site'", "record_id -> orders when record_type = 'Order'"]""",
        index="record_id",
    ),
    "messages": _TableSpec(
        500_000,
        "n as id, {accounts} as sender_id, (n % 7 + 1)::bigint as recipient_id",
        'where = "sender_id = :account or recipient_id = :account"\nshared = true',
        index="sender_id",
    ),
    "audit_logs": _TableSpec(
        500_000,
        "n as id, jsonb_build_object('account', {accounts}) as details",
        """where = "details->>'account' = :account" """,
        index="(details->>'account')",
    ),
    "visits": _TableSpec(1_000_000, "{sites} as site_id", 'via = "site_id -> sites"', None, "site_id"),
    "events": _TableSpec(
        3_000_000,
        "md5(n::text)::uuid as id, {sites} as app_id, to_timestamp(1.7e9 + n) as ts, "
        "to_timestamp(1.7e9 + n) as received_at",
        'where = "app_id in (select s.id from sites s where s.account_id = :account)"',
        primary_key=None,
        index="app_id, ts",
    ),
}
_CATALOG_HEADER = """
[product]
name = "bench"
[account]
table = "accounts"
key = "id"
[events]
table = "events"
apps = "select s.id from sites s where s.account_id = :account"
[excluded]
stored_visits = "Exported through the view."
"""
_ACTIVITY_QUERY = f"""
select extract(epoch from clock_timestamp() - a.xact_start)::float8, a.backend_xid is not null,
       array(select distinct l.mode from pg_locks l where l.pid = a.pid and l.locktype = 'relation')
from pg_stat_activity a where a.usename = '{_ROLE}' and a.xact_start is not null
"""


@dataclass
class _Activity:
    """What a second connection observes while the check runs."""

    max_transaction_seconds: float = 0
    has_written: bool = False
    lock_modes: set[str] = field(default_factory=set)

    def add_sample(self, connection: psycopg.Connection) -> None:
        for transaction_seconds, has_transaction_id, lock_modes in connection.execute(_ACTIVITY_QUERY):
            self.max_transaction_seconds = max(self.max_transaction_seconds, transaction_seconds)
            self.has_written |= has_transaction_id
            self.lock_modes.update(lock_modes)


def run_check_suite(config: BenchmarkConfig) -> None:
    print("## Checking a catalog")
    dataset = _create_dataset(config)
    command = build_check_command(config.server.build_dsn(_DATABASE_NAME, _ROLE, _ROLE), dataset.catalog_path)
    print_table(["", "wall s", "client CPU s", "database CPU s"], _measure_checks(config, dataset, command))
    _run_failing_check(dataset, command)


def _create_dataset(config: BenchmarkConfig) -> Dataset:
    dataset = Dataset(config.server.create_database(_DATABASE_NAME), config.temporary_directory / "catalog.toml")
    row_counts = {name: config.scale_row_count(table.row_count) for name, table in _TABLES.items()}
    # The multiplier is prime, so the ids are scattered, and each occurs if there are enough rows.
    random_ids = {name: f"(n * 1000003 % {row_count} + 1)" for name, row_count in row_counts.items()}
    sections = []
    for name, table in _TABLES.items():
        dataset.execute_sql(
            f"create unlogged table {name} as select {table.columns.format_map(random_ids)}, md5(n::text) as name "
            f"from generate_series(1::bigint, {row_counts[name]}) n"
        )
        if table.primary_key:
            dataset.execute_sql(f"alter table {name} add primary key ({table.primary_key})")
        columns = dataset.query_value(
            f"select array_agg(attname::text) from pg_attribute where attrelid = '{name}'::regclass and attnum > 0"
        )
        sections.append(f"[tables.{name}]\n{table.scope}\ncolumns = {json.dumps(columns)}\n")
    dataset.catalog_path.write_text(_CATALOG_HEADER + "".join(sections))
    dataset.execute_sql(
        "alter table visits rename to stored_visits; create view visits as table stored_visits",
        f"create role {_ROLE} login password '{_ROLE}' in role pg_read_all_data",
    )
    dataset.run_maintenance()
    return dataset


def _measure_checks(config: BenchmarkConfig, dataset: Dataset, command: str) -> Iterator[list[str]]:
    yield ["primary keys only", *_measure_check(config, command)]
    for name, table in _TABLES.items():
        if table.index:
            dataset.execute_sql(f"create index on {name.replace('visits', 'stored_visits')} ({table.index})")
    dataset.run_maintenance()
    yield ["with indexes on the scopes", *_measure_check(config, command)]


def _measure_check(config: BenchmarkConfig, command: str) -> list[str]:
    """`measure_command` raises unless the check finishes every query and finds no error."""
    median = compute_median([measure_command(config, command) for _ in range(config.round_count)])
    return [f"{value:.1f}" for value in (median.wall_seconds, median.client_cpu_seconds, median.database_cpu_seconds)]


def _run_failing_check(dataset: Dataset, command: str) -> None:
    """Give one row two owners and another none. Print the check's errors, and its activity in the database."""
    dataset.execute_sql("update attachments set blob_id = 2 where id = 1", "select pg_stat_reset()")
    activity = _Activity()
    with (
        psycopg.connect(dataset.dsn, autocommit=True) as connection,
        run_periodically(lambda: activity.add_sample(connection), _SAMPLE_INTERVAL_SECONDS),
    ):
        result = subprocess.run(command, shell=True, check=False, capture_output=True, text=True)
    lines = result.stdout.replace(f"{dataset.catalog_path}: ", "").splitlines()
    print(*(line for line in lines if line.startswith(("error", "Checked"))), sep="\n")
    temporary_bytes = dataset.query_value("select temp_bytes from pg_stat_database where datname = current_database()")
    row = [
        f"{activity.max_transaction_seconds:.1f}",
        f"{temporary_bytes / 1e6:.0f}",
        ", ".join(sorted(activity.lock_modes)),
        "yes" if activity.has_written else "none",
    ]
    print_table(["longest transaction s", "temporary files MB", "table locks", "writes"], [row])
