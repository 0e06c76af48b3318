"""The source databases of the benchmarks."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import psycopg

from benchmarks.config import BenchmarkConfig
from offramp.catalog.loader import load_catalog
from offramp.catalog.quoting import quote_identifier
from offramp.engine.full.inventory import build_inventory
from offramp.postgres.database import Database
from offramp.postgres.introspection import read_schema
from offramp.postgres.selection import Selection
from offramp_cli.example import ACCOUNT, APPS, CATALOG, ExampleSize, add_events, create_example

# One event contains this number, which a float cannot represent, to detect exporters that lose precision.
PRECISION_PROBE = "12345678901234567890.123456789"
# Generated events for each exported one: replay events are not exported.
_GENERATED_EVENT_RATIO = 1.0155


@dataclass(frozen=True)
class Table:
    name: str
    row_count: int
    query: str
    jsonb_columns: list[str]


@dataclass(frozen=True)
class Dataset:
    dsn: str
    catalog_path: Path = CATALOG
    account: str = ACCOUNT
    day_count: int = 7

    @property
    def first_day(self) -> date:
        return datetime.now(UTC).date() - timedelta(self.day_count)

    @cached_property
    def tables(self) -> list[Table]:
        """The tables of the account's full export."""
        with Database.from_dsn(self.dsn).open_session() as session:
            inventory = build_inventory(session, load_catalog(self.catalog_path), self.account)
        return [
            Table(
                table.entry.name,
                table.size.row_count,
                _build_table_query(table.selection),
                [column.name for column in table.selection.columns if column.type.name == "jsonb"],
            )
            for table in inventory.tables
        ]

    @property
    def row_count(self) -> int:
        return sum(table.row_count for table in self.tables)

    def build_events_condition(self) -> str:
        """Return the SQL condition for the events of the account's warehouse export."""
        app_ids = self.query_value(
            f"select string_agg(quote_literal(id), ', ') from apps where tenant_id = '{self.account}'"
        )
        start, end = (f"'{self.first_day + timedelta(offset)} 00:00:00+00'" for offset in (0, self.day_count))
        return f"app_id in ({app_ids}) and type <> 'replay' and occurred_at >= {start} and occurred_at < {end}"

    def count_exported_events(self) -> int:
        return int(self.query_value(f"select count(*) from events where {self.build_events_condition()}"))

    def execute_sql(self, *statements: str) -> None:
        with psycopg.connect(self.dsn, autocommit=True) as connection:
            for statement in statements:
                connection.execute(statement.encode())

    def query_value(self, query: str) -> Any:
        with psycopg.connect(self.dsn) as connection:
            return connection.execute(query.encode()).fetchall()[0][0]

    def run_maintenance(self) -> None:
        self.execute_sql("vacuum (freeze, analyze)", "checkpoint")


def create_events_dataset(
    config: BenchmarkConfig, database_name: str, event_count: int, *, day_count: int = 7, app_count: int = 1
) -> Dataset:
    """Create the example product with about `event_count` exported events in `day_count` days and `app_count` apps."""
    dataset = Dataset(config.server.create_database(database_name), day_count=day_count)
    create_example(dataset.dsn, ExampleSize(row_count=1000, event_count=100, day_count=7))
    app_ids = [APPS[0], *(f"bikeshop-web-{number}" for number in range(1, app_count))]
    for app_id in app_ids[1:]:
        dataset.execute_sql(
            f"insert into apps select '{app_id}', tenant_id, site_id, platform from apps where id = '{APPS[0]}'"
        )
    generated_count = round(event_count * _GENERATED_EVENT_RATIO)
    add_events(dataset.dsn, generated_count, first_day=dataset.first_day, day_count=day_count, apps=app_ids)
    _add_precision_probe(dataset)
    dataset.run_maintenance()
    return dataset


def create_mixed_dataset(config: BenchmarkConfig, database_name: str, row_count: int) -> Dataset:
    """Create the example product with `row_count` rows: a fifth are events, the rest orders, visits and similar."""
    dataset = Dataset(config.server.create_database(database_name))
    create_example(dataset.dsn, ExampleSize(row_count=row_count * 4 // 5, event_count=row_count // 5, day_count=7))
    _add_precision_probe(dataset)
    dataset.run_maintenance()
    return dataset


def create_custom_dataset(config: BenchmarkConfig, database_name: str, statements: Sequence[str]) -> Dataset:
    """Run `statements`, whose tables must have an account_id. The catalog exports all their columns for account 1."""
    catalog_path = config.temporary_directory / f"{database_name}.toml"
    dataset = Dataset(config.server.create_database(database_name), catalog_path, account="1")
    dataset.execute_sql(
        "create table accounts (account_id int primary key); insert into accounts values (1), (2)", *statements
    )
    with Database.from_dsn(dataset.dsn).open_session() as session:
        relations = read_schema(session).relations.values()
    catalog_path.write_text(
        '[product]\nname = "bench"\n[account]\ntable = "accounts"\nkey = "account_id"\n'
        + "".join(
            f'[tables.{relation.name}]\nwhere = "account_id = :account"\n'
            f"columns = {json.dumps(list(relation.columns))}\n"
            for relation in relations
        )
    )
    dataset.run_maintenance()
    return dataset


def build_table_sql(table_name: str, row_count: int, select_list: str, account_sql: str = "1") -> list[str]:
    """Return the statements that create a table. `select_list` and `account_sql` can use the row number `n`."""
    return [
        f"create table {table_name} as select {account_sql} as account_id, {select_list} "
        f"from generate_series(1, {row_count}) n",
        f"alter table {table_name} add primary key (id)",
    ]


def _build_table_query(selection: Selection) -> str:
    select_list = ", ".join(f"{column.sql} as {quote_identifier(column.name)}" for column in selection.columns)
    return f"select {select_list} {selection.build_from_clause()}"


def _add_precision_probe(dataset: Dataset) -> None:
    dataset.execute_sql(
        f"""update events set properties = '{{"probe": {PRECISION_PROBE}}}' """
        f"where id = (select id from events where {dataset.build_events_condition()} limit 1)"
    )
