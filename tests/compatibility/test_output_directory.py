"""`offramp export events` continues in a directory that the release wrote."""

import shutil
from datetime import timedelta

import pytest

from offramp.catalog.loader import load_catalog
from offramp.errors import OfframpError
from offramp_cli.export.events import export_events
from tests.compatibility.released_state import (
    RECORDED_AT,
    START_DAY,
    STATE_DIRECTORY,
    check_migration_of_history,
    insert_late_event,
    load_source_database,
    reassign_account_id,
    write_upgraded_catalog,
)
from tests.support.exports import read_ndjson_rows


@pytest.fixture
def output_directory(database, tmp_path):
    load_source_database(database)
    return shutil.copytree(STATE_DIRECTORY / "output_directory", tmp_path / "events")


@pytest.fixture
def export_new_event_ids(database, output_directory):
    def export_event_ids(now=RECORDED_AT):
        catalog = load_catalog(STATE_DIRECTORY / "catalog.toml")
        manifests = export_events(database.dsn, catalog, "finished", START_DAY, output_directory, clock=lambda: now)
        paths = [output_directory / file.path for manifest in manifests for file in manifest.files]
        return [row["id"] for path in paths for row in read_ndjson_rows(path.read_bytes())]

    return export_event_ids


def test_the_next_run_repeats_nothing_and_finds_a_late_event(database, output_directory, export_new_event_ids):
    released_files = {path: path.read_bytes() for path in output_directory.rglob("*.gz")}
    assert export_new_event_ids() == []
    late_event_id = insert_late_event(database)
    assert export_new_event_ids(RECORDED_AT + timedelta(days=1)) == [late_event_id]
    assert len(released_files) == 4
    assert {path: path.read_bytes() for path in released_files} == released_files


def test_the_directory_is_bound_to_its_customer_also_after_the_identity_is_edited(database, tmp_path):
    load_source_database(database)
    output_directory = shutil.copytree(STATE_DIRECTORY / "output_directory", tmp_path / "events")
    catalog_path = write_upgraded_catalog(tmp_path)

    def count_exported_events():
        catalog = load_catalog(catalog_path)
        manifests = export_events(
            database.dsn, catalog, "finished", START_DAY, output_directory, clock=lambda: RECORDED_AT
        )
        return sum(manifest.row_count for manifest in manifests)

    assert count_exported_events() == 0
    catalog_path.write_text(catalog_path.read_text().replace('identity = "created_at', 'identity = "id || created_at'))
    assert count_exported_events() == 0

    expected_paths = sorted(output_directory.rglob("*"))
    reassign_account_id(database, "finished")
    insert_late_event(database)
    with pytest.raises(OfframpError, match="holds the data of an earlier customer with the id 'finished'"):
        count_exported_events()
    assert sorted(output_directory.rglob("*")) == expected_paths


def test_a_late_event_in_the_first_run_is_not_taken_for_a_backfill(database, export_new_event_ids):
    late_event_id = insert_late_event(database)
    assert [export_new_event_ids(), export_new_event_ids()] == [[late_event_id], []]


def test_a_backfill_before_the_upgrade_is_exported(database, export_new_event_ids):
    check_migration_of_history(database, export_new_event_ids)


@pytest.mark.parametrize("pattern", ["runs/*", "runs/*-8ffc9f6f2c36.json"], ids=["all", "first"])
def test_deleted_manifests_cause_no_repeats(output_directory, export_new_event_ids, pattern):
    for path in output_directory.glob(pattern):
        path.unlink()
    assert export_new_event_ids() == []
