"""The checksum windows that tasks compute must equal those that the database computes in the next run."""

from datetime import UTC, date, datetime, timedelta

import pytest

from offramp.common.sizing import DataSize
from tests.support.drivers import EVENTS_SCHEMA, WarehouseDriver

NOW = datetime(2026, 3, 10, 4, 2, tzinfo=UTC)
EVENT_COUNT = 600
# Five days, of which two precede the late-commit cutoff. Each window has events with distant values of ts.
INSERT_EVENTS = f"""
select setseed(0.5);
insert into apps values ('ios', 1);
insert into events (app_id, id, ts, received_at)
select (array['web', 'ios'])[1 + n % 2], n, day + random() * interval '1 day', day + random() * interval '30 seconds'
from generate_series(1, {EVENT_COUNT}) n, lateral (select timestamptz '2026-03-05Z' + n % 5 * interval '1 day') d(day);
"""


@pytest.mark.parametrize("max_file_rows", [25, 100_000])
@pytest.mark.parametrize("event_format", ["ndjson", "parquet"])
@pytest.mark.parametrize("time_type", ["timestamptz", "numeric"])
def test_next_run_repeats_only_a_changed_window(database, time_type, event_format, max_file_rows):
    database.execute_sql(EVENTS_SCHEMA + INSERT_EVENTS)
    if time_type == "numeric":
        database.execute_sql(
            "alter table events alter received_at type numeric using extract(epoch from received_at) * 1000"
        )
    limit = DataSize(max_file_rows, 2**30)
    warehouse = WarehouseDriver(database, date(2026, 3, 5), limit=limit, event_format=event_format)

    manifest = warehouse.execute_run(NOW)
    assert manifest.row_count == EVENT_COUNT
    assert max(file.row_count for file in manifest.files) <= max_file_rows
    assert sum(record[3] for app in warehouse.ledger.apps.values() for record in app.iter_records()) == 360
    assert not warehouse.execute_run(NOW + timedelta(minutes=1)).files

    database.execute_sql("insert into events select app_id, 'late', ts, received_at from events where id = '4'")
    repeated_ids = warehouse.read_ids(warehouse.execute_run(NOW + timedelta(minutes=2)))
    assert {"4", "late"} <= set(repeated_ids)
    assert len(repeated_ids) < 40


def test_lost_windows_repeat_their_events_and_lose_none(database):
    database.execute_sql(EVENTS_SCHEMA + INSERT_EVENTS)
    warehouse = WarehouseDriver(database, date(2026, 3, 5))
    plan, planned_ledger = warehouse.plan_run(NOW)
    files = warehouse.write_files(plan, range(len(plan.files)))
    del warehouse.segment_store.segments[files[-1].window_block.segment_name]
    warehouse.commit_run(plan, planned_ledger, files)

    assert warehouse.execute_run(NOW + timedelta(minutes=1)).row_count == 360
