"""Access to the files that release 0.1.0 stored. See version_1/README.md."""

import json
from datetime import UTC, date, datetime
from pathlib import Path

STATE_DIRECTORY = Path(__file__).with_name("version_1")
RECORDED_AT = datetime(2027, 1, 5, 12, 1, tzinfo=UTC)
START_DAY = date(2026, 12, 26)


def read_json(relative_path):
    return json.loads((STATE_DIRECTORY / relative_path).read_text("utf-8"))


def write_upgraded_catalog(directory):
    """Apply the changelog's upgrade step to the release's catalog, whose key is text. Return the new file's path."""
    released_text = (STATE_DIRECTORY / "catalog.toml").read_text("utf-8")
    path = directory / "catalog.toml"
    path.write_text(released_text.replace('key = "id"\n', 'key = "id"\nidentity = "created_at"\n'), "utf-8")
    return path


def reassign_account_id(database, account_id):
    """Make the row of `account_id`, with its apps and events, that of another customer."""
    database.execute_sql("update accounts set created_at = '2027-01-05' where id = %s", [account_id])


def load_source_database(database):
    database.execute_sql((STATE_DIRECTORY / "schema.sql").read_text("utf-8"))


def insert_late_event(database):
    """Insert an event of an exported day into the account `finished`, and return its id."""
    return database.query_value(
        "insert into events (app_id, id, ts, received_at) "
        "values ('finished-web', 'late', '2026-12-29T10:00Z', '2027-01-04T23:00Z') returning id"
    )


def backfill_event(database, event_id, day):
    """Insert an event that was received on its `day` into the account `finished`."""
    database.execute_sql(
        "insert into events (app_id, id, ts, received_at) values ('finished-web', %s, %s, %s)",
        [event_id, f"{day}T10:00Z", f"{day}T10:00Z"],
    )


def check_migration_of_history(database, export_new_event_ids):
    """Assert that the first re-check of the released ledger finds a backfill, and that later ones are exact."""
    backfill_event(database, "in an empty day", "2026-12-27")
    backfill_event(database, "in an exported day", "2026-12-29")
    database.execute_sql("delete from events where id = '12-26-01'")
    # Only the day's row count shows that an event is missing, so that day is repeated.
    repeated_ids = ["12-29-01", "12-29-02", "12-29-03"]
    assert sorted(export_new_event_ids()) == [*repeated_ids, "in an empty day", "in an exported day"]

    database.execute_sql("delete from events where id in ('12-26-02', '12-29-01')")
    backfill_event(database, "after the upgrade", "2026-12-26")
    assert export_new_event_ids() == ["after the upgrade"]
    assert export_new_event_ids() == []


def is_superset(actual, expected):
    """Whether `actual` has every key and value of the JSON value `expected`. A later release can add keys."""
    if isinstance(expected, dict):
        return all(key in actual and is_superset(actual[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_superset, actual, expected))
    return actual == expected
