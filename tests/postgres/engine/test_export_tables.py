"""`offramp export tables`, and `offramp verify` on its output."""

import json
import shutil
from datetime import date, timedelta

import pytest

from offramp.catalog.loader import load_catalog, parse_catalog
from offramp.errors import OfframpError
from offramp_cli.export import tables
from offramp_cli.export.events import export_events
from offramp_cli.verification import verify_exports
from tests.support.commands import start_command
from tests.support.delta import read_delta_table, read_with_delta_rs
from tests.support.drivers import CATALOG_HEADER, EVENTS_SCHEMA, build_events_section, build_table_section
from tests.support.table_driver import SMALL_FILE_LIMIT, parse_table_catalog, run_tasks_in_process

SCHEMA = f"""{EVENTS_SCHEMA}
create table items (id int primary key, account_id int, name text);
insert into items select n, 1 + n / 31, 'item' from generate_series(1, 35) n;
"""
SECTIONS = build_events_section() + build_table_section("items", "id", "name")


@pytest.fixture
def export_items(database, tmp_path, monkeypatch):
    run_tasks_in_process(monkeypatch)
    database.execute_sql(SCHEMA)

    def export_items(account="1", sections=SECTIONS, **options):
        catalog = parse_table_catalog(sections)
        return tables.export_tables(database.dsn, catalog, account, tmp_path, limit=SMALL_FILE_LIMIT, **options)

    return export_items


def read_item_ids(directory):
    return sorted(row["id"] for row in read_with_delta_rs(directory / "tables/items"))


def verify_directory(directory):
    [report] = verify_exports(directory)
    return report.errors, report.notes


@pytest.mark.long
def test_command_exports_the_example(example, tmp_path):
    options = ("--dsn", example.reader_dsn, "--catalog", example.catalog, "--account", example.account)
    with start_command("export", "tables", *options, "--out", tmp_path) as command:
        assert command.wait_for_exit() == 0, command.output
    names = load_catalog(example.catalog).warehouse.tables
    assert f"{len(names)} changed" in command.output
    [manifest_path] = tmp_path.glob("runs/*.json")
    entries = json.loads(manifest_path.read_text())["tables"]
    assert [entry["name"] for entry in entries] == list(names)
    for entry in entries:
        assert len(read_delta_table(tmp_path / "tables" / entry["name"])) == entry["rows"] > 0
    assert verify_directory(tmp_path) == ([], [])


def test_superseded_files_are_deleted(database, export_items, tmp_path):
    export_items()
    assert export_items().written_files == []
    database.execute_sql("delete from items where id = 5")
    result = export_items()
    assert len(result.written_files) == 1
    assert {*tmp_path.glob("tables/items/*.parquet")} == {tmp_path / f.path for f in result.manifest.tables[0].files}
    assert read_item_ids(tmp_path) == [1, 2, 3, 4, *range(6, 31)]
    assert verify_directory(tmp_path) == ([], [])


def test_events_and_tables_share_a_directory(database, export_items, tmp_path):
    def export_account_events(account):
        start_day = database.query_value("select current_date") - timedelta(2)
        return export_events(database.dsn, parse_table_catalog(SECTIONS), account, start_day, tmp_path)[-1]

    [entry] = export_items().manifest.tables
    with pytest.raises(OfframpError, match="holds the tables of account 1"):
        export_account_events("2")
    manifest = export_account_events("1")
    assert manifest.tables == [entry.copy_with_changes(is_changed=False)]
    assert export_items().manifest.complete_through == manifest.complete_through > date.min
    assert verify_directory(tmp_path) == ([], [])
    (tmp_path / ".offramp/tables.json").unlink()
    with pytest.raises(OfframpError, match="holds the events of account 1"):
        export_items("2")


def test_directory_of_sync_is_rejected(export_items, tmp_path):
    (tmp_path / ".offramp-sync").mkdir()
    with pytest.raises(OfframpError, match="maintained by `offramp sync`"):
        export_items()
    assert not (tmp_path / "tables").exists()


def write_invalid_bytes(path):
    path.write_bytes(b"x" * path.stat().st_size)


DAMAGES = {
    "data file deleted": ("items/part-*", lambda path: path.unlink(), "is missing", False),
    "data file corrupt": ("items/part-*", write_invalid_bytes, "its SHA-256 does not match", True),
    "table deleted": ("items", shutil.rmtree, "tables/items/ is missing", False),
    "checkpoint deleted": ("items/_delta_log/*.parquet", lambda path: path.unlink(), "lacks version", False),
    "checkpoint corrupt": ("items/_delta_log/*.parquet", write_invalid_bytes, "has a corrupt", True),
    "pointer corrupt": ("items/_delta_log/_last*", write_invalid_bytes, "has a corrupt _last_checkpoint", False),
}


@pytest.mark.long
@pytest.mark.parametrize(("pattern", "damage_path", "message", "needs_recheck"), DAMAGES.values(), ids=DAMAGES)
def test_damage_is_reported_and_repaired(export_items, tmp_path, pattern, damage_path, message, needs_recheck):
    export_items()
    damage_path(next((tmp_path / "tables").glob(pattern)))
    [error], _ = verify_directory(tmp_path)
    assert message in error
    export_items(recheck=needs_recheck)
    assert verify_directory(tmp_path) == ([], [])
    assert read_item_ids(tmp_path) == list(range(1, 31))


def test_verify_compares_the_log_with_the_manifest(database, export_items, tmp_path):
    export_items()
    database.execute_sql("delete from items where id = 5")
    export_items()
    log_directory = tmp_path / "tables/items/_delta_log"
    entry_path = max(log_directory.glob("*.json"))
    # Each tenth version has a checkpoint, which would hide the entry.
    entry_path.with_suffix(".checkpoint.parquet").unlink(missing_ok=True)
    lines = entry_path.read_text().splitlines(keepends=True)
    entry_path.write_text("".join(line for line in lines if not line.startswith('{"remove"')))
    [error], _ = verify_directory(tmp_path)
    assert "lists other files or columns" in error


def test_table_that_leaves_the_catalog_is_reported_and_not_deleted(export_items, tmp_path):
    export_items()
    result = export_items(sections=build_table_section("apps", "id"))
    assert result.unlisted_directories == [tmp_path / "tables/items"]
    [], [note] = verify_directory(tmp_path)
    assert note.startswith("tables/items/ is not in the newest manifest")
    export_items()
    assert read_item_ids(tmp_path) == list(range(1, 31))


@pytest.mark.long
@pytest.mark.parametrize("loss_count", [1, 3])
def test_lost_snapshot_restarts_the_export(database, export_items, tmp_path, monkeypatch, loss_count):
    plan_tables, attempt_numbers = tables.plan_tables, []

    def plan_and_rewrite_table(*arguments, **options):
        plan = plan_tables(*arguments, **options)
        if len(attempt_numbers) < loss_count:
            database.execute_sql("truncate items; insert into items values (7, 1)")
        return plan

    monkeypatch.setattr(tables, "plan_tables", plan_and_rewrite_table)
    monkeypatch.setattr(tables, "get_restart_delay_seconds", lambda attempt_number: 0)
    if loss_count == 1:
        export_items(on_restart=attempt_numbers.append)
        assert (attempt_numbers, read_item_ids(tmp_path)) == ([2], [7])
    else:
        with pytest.raises(OfframpError, match="attempt 3 lost its database snapshot"):
            export_items(on_restart=attempt_numbers.append)
        assert not (tmp_path / "tables").exists()


def test_catalog_without_warehouse_tables_is_rejected(database, tmp_path):
    with pytest.raises(OfframpError, match=r"warehouse\.tables: is empty"):
        tables.export_tables(database.dsn, parse_catalog(CATALOG_HEADER), "1", tmp_path)
