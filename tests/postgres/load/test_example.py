"""The example product round-trips with its keys, and an export of release 0.1.0 is loaded."""

from collections import Counter
from decimal import Decimal

import pytest

from offramp.catalog.loader import load_catalog
from offramp.engine.full.inventory import build_inventory
from offramp.postgres.database import Database
from offramp_cli.export.full import export_full
from offramp_cli.load import load_export
from tests.compatibility.released_state import STATE_DIRECTORY
from tests.postgres.load.targets import list_keys


@pytest.mark.long
def test_example_round_trips(example, postgres_target, duckdb_target, tmp_path):
    directory, catalog = tmp_path / "export", load_catalog(example.catalog)
    export_full(example.reader_dsn, catalog, example.account, directory)
    assert load_export(directory, postgres_target.dsn).notes == []
    assert load_export(directory, duckdb_target.dsn, schema="main").notes == []
    with Database.from_dsn(example.reader_dsn).open_session() as session:
        tables = build_inventory(session, catalog, example.account).tables
    for table in tables:
        name, selection = table.entry.name, table.selection
        columns = ", ".join(column.sql for column in selection.columns)
        source_rows = example.query_rows(f"select row({columns})::text {selection.build_from_clause()}")
        assert Counter(postgres_target.query_rows(f"select loaded::text from {name} loaded")) == Counter(source_rows)
        assert duckdb_target.query_rows(f'select count(*) from "{name}"') == [(len(source_rows),)]

    names = {table.relation.table for table in tables if table.relation}
    source_keys = {key for key in list_keys(example) if names.issuperset(key[::2])}
    assert len(source_keys) > len(tables)
    assert list_keys(postgres_target) >= source_keys
    duckdb_keys = {tuple(part.removeprefix("billing.") for part in key) for key in list_keys(duckdb_target)}
    assert duckdb_keys == list_keys(postgres_target)


def test_export_of_the_released_version_is_loaded(target, tmp_path):
    for path in (STATE_DIRECTORY / "bucket/full").rglob("*.*"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    assert load_export(tmp_path, target.dsn).notes == []
    rows = target.query_rows("select price, tags::text from items order by id")
    assert rows == [(Decimal("1.10") * number, f'["tag {number}"]') for number in range(1, 6)]
    assert {("items", "id"), ("items", "account_id", "accounts", "id")} <= list_keys(target)
