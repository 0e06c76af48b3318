"""What each run of an hourly export writes and reads."""

import random
from datetime import UTC, date, datetime, timedelta

import pytest

from offramp.engine.warehouse.coverage import Coverage
from offramp.engine.warehouse.ledger import to_day_number
from offramp_cli.export.events import export_events
from tests.support.drivers import EVENTS_SCHEMA, WarehouseDriver

MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)
NOON = datetime(2026, 3, 10, 12, tzinfo=UTC)
TODAY = NOON.date()
# Each visitor has 20 events within a few minutes. One event in 100 is from a device that was offline for days.
INSERT_HOUR_OF_EVENTS = """
insert into events
select 'web', %(hour)s || '-' || n, received - case when n %% 100 = 0 then interval '50 hours' else '1 second' end,
       received, %(hour)s || '-' || (n / 100 * 5 + n %% 5)
from generate_series(0, %(count)s - 1) n,
     lateral (select %(from)s::timestamptz + n * interval '1 hour' / %(count)s) at(received)
"""


@pytest.fixture
def warehouse(database):
    database.execute_sql(EVENTS_SCHEMA)
    warehouse = WarehouseDriver(database, date(2026, 3, 5))
    warehouse.coverage = Coverage.INCREMENTAL
    return warehouse


@pytest.fixture
def add_event(database):
    def add_event(event_id, received_at, ts=None):
        database.execute_sql(
            "insert into events values ('web', %s, %s, %s)", [event_id, ts or received_at, received_at]
        )

    return add_event


def export_ids(warehouse, now):
    return warehouse.read_ids(warehouse.execute_run(now))


def test_each_run_adds_the_events_since_the_previous_one(warehouse, add_event):
    add_event("yesterday", NOON - DAY)
    add_event("morning", NOON - HOUR)
    manifest = warehouse.execute_run(NOON)
    assert (warehouse.read_ids(manifest), manifest.complete_through) == (["morning", "yesterday"], TODAY - DAY)
    add_event("afternoon", NOON + MINUTE)
    add_event("offline", NOON + MINUTE, ts=NOON - 4 * DAY)
    add_event("tomorrow", NOON + MINUTE, ts=NOON + DAY)
    assert export_ids(warehouse, NOON + HOUR) == ["afternoon", "offline"]
    assert warehouse.execute_run(NOON + 2 * HOUR).files == []

    add_event("before midnight", NOON + 12 * HOUR - MINUTE)
    manifest = warehouse.execute_run(NOON + 12 * HOUR + MINUTE)
    assert (warehouse.read_ids(manifest), manifest.complete_through) == (["before midnight", "tomorrow"], TODAY)
    assert warehouse.execute_run(NOON + 16 * HOUR).files == []


def test_late_commit_is_exported_by_the_first_run_after_the_daily_start(warehouse, add_event):
    add_event("on time", NOON - MINUTE)
    warehouse.execute_run(NOON)
    add_event("in progress", NOON - 3 * MINUTE)
    add_event("late", NOON - 2 * DAY)
    assert export_ids(warehouse, NOON + HOUR) == ["in progress"]
    assert export_ids(warehouse, NOON + 16 * HOUR - MINUTE) == []
    assert export_ids(warehouse, NOON + 16 * HOUR) == ["late"]


def test_requested_run_finds_a_late_commit(warehouse, add_event):
    add_event("on time", NOON - MINUTE)
    warehouse.execute_run(NOON)
    add_event("late", NOON - 2 * DAY)
    warehouse.coverage = Coverage.THROUGH_NOW
    assert export_ids(warehouse, NOON + HOUR) == ["late"]


def test_lookback_follows_a_delayed_queue_and_ignores_a_wrong_clock(warehouse, add_event):
    add_event("wrong clock", NOON + 9 * HOUR, ts=NOON - HOUR)
    for hour in range(3):
        add_event(str(hour), NOON + (hour - 2) * HOUR)
        assert str(hour) in export_ids(warehouse, NOON + hour * HOUR)


def test_switch_to_daily_runs_repeats_and_omits_nothing(warehouse, add_event):
    add_event("morning", NOON - HOUR)
    warehouse.execute_run(NOON)
    add_event("evening", NOON + 8 * HOUR)
    add_event("next day", NOON + 14 * HOUR)
    warehouse.coverage = Coverage.COMPLETE_DAYS
    manifest = warehouse.execute_run(NOON + 16 * HOUR)
    assert (warehouse.read_ids(manifest), manifest.complete_through) == (["evening"], TODAY)
    assert export_ids(warehouse, NOON + 40 * HOUR) == ["next day"]


def test_daily_recheck_merges_the_fingerprints_of_hourly_runs(warehouse, add_event):
    for hour in range(8):
        add_event(str(hour), NOON + hour * HOUR - MINUTE)
        warehouse.execute_run(NOON + hour * HOUR)
    warehouse.execute_run(NOON + 16 * HOUR)
    [block] = warehouse.ledger.get_blocks_by_day(["web"])[to_day_number(TODAY)]["web"]
    assert (block.row_count, len(warehouse.segment_store.segments)) == (8, 1)
    add_event("backfill", NOON - 4 * DAY, ts=NOON)
    assert export_ids(warehouse, NOON + 40 * HOUR) == ["backfill"]


def test_command_line_adds_the_events_of_today(database, warehouse, add_event, tmp_path):
    def export_row_counts(now, **options):
        manifests = export_events(
            database.dsn, warehouse.catalog, "1", TODAY, tmp_path, worker_count=1, clock=lambda: now, **options
        )
        return [manifest.row_count for manifest in manifests]

    add_event("morning", NOON - HOUR)
    assert export_row_counts(NOON) == [0]
    assert export_row_counts(NOON, hourly=True) == [1]
    add_event("backfill", NOON - 4 * DAY, ts=NOON)
    assert export_row_counts(NOON + HOUR, hourly=True) == [0]
    assert export_row_counts(NOON + HOUR, hourly=True, recheck=True) == [1]


@pytest.mark.parametrize(("day_count", "events_per_hour"), [(1, 500), pytest.param(30, 4_000, marks=pytest.mark.long)])
def test_under_five_percent_of_rows_are_duplicates(database, warehouse, add_event, day_count, events_per_hour):
    """A day has 24 late commits and 24 erasures. Runs start inside a checksum window, and a tenth of them fail."""
    database.execute_sql("create index on events (visitor_id)")
    rng, delivered_count, delivered_ids = random.Random(1), 0, set()
    for hour in range(24 * day_count + 1):
        now = NOON + hour * HOUR + timedelta(seconds=5)
        database.execute_sql(INSERT_HOUR_OF_EVENTS, {"hour": str(hour), "from": now - HOUR, "count": events_per_hour})
        add_event(f"late-{hour}", now - timedelta(hours=rng.uniform(0, 72)))
        visitor_id = f"{max(0, hour - rng.randrange(100))}-{rng.randrange(events_per_hour // 20)}"
        database.execute_sql("delete from events where visitor_id = %s", [visitor_id])
        if hour == 24 * day_count:
            warehouse.coverage = Coverage.THROUGH_NOW
        elif rng.random() < 0.1:
            continue
        event_ids = export_ids(warehouse, now)
        delivered_count += len(event_ids)
        delivered_ids.update(event_ids)
        warehouse.files.clear()
    assert delivered_ids >= {event_id for (event_id,) in database.query_rows("select id from events")}
    duplicate_count = delivered_count - len(delivered_ids)
    print(f"{duplicate_count:,} of {delivered_count:,} rows were duplicates")
    assert duplicate_count < 0.05 * delivered_count
