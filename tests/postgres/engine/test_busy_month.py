"""The cost of a busy app: duplicate rows for the customer, and rows read for the vendor."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from offramp.engine.warehouse import recheck
from offramp.engine.warehouse.plan import RecheckBudget
from tests.support.drivers import EVENTS_SCHEMA, WarehouseDriver

DAY = timedelta(days=1)
START_TIME = datetime(2026, 3, 1, 4, tzinfo=UTC)
# Each visitor has 20 events within a few minutes. One event in 100 is from a device that was offline for days.
INSERT_DAY_OF_EVENTS = """
insert into events
select 'web', %(day)s || '-' || n, received - case when n %% 100 = 0 then interval '50 hours' else '1 second' end,
       received, %(day)s || '-' || (n / 400 * 20 + n %% 20)
from generate_series(0, %(count)s - 1) n,
     lateral (select %(from)s::timestamptz + n * interval '1 day' / %(count)s) at(received)
"""


@pytest.mark.long
@pytest.mark.parametrize("has_retention", [False, True])
@pytest.mark.parametrize(("day_count", "events_per_day"), [(8, 15_000), (30, 100_000)])
def test_under_five_percent_of_rows_are_duplicates(database, day_count, events_per_day, has_retention):
    """Every run re-checks the whole history, which is the most that any schedule does."""
    database.execute_sql(f"{EVENTS_SCHEMA} create index on events (visitor_id)")
    rng, warehouse = random.Random(1), WarehouseDriver(database, START_TIME.date())
    delivered_count, delivered_ids = 0, set()
    for day in range(day_count):
        now = START_TIME + (day + 1) * DAY
        database.execute_sql(INSERT_DAY_OF_EVENTS, {"day": str(day), "from": now - DAY, "count": events_per_day})
        for late_index in range(30):
            received_at = now - timedelta(seconds=rng.uniform(0, 3 * 86_400))
            database.execute_sql(
                "insert into events values ('web', %s, %s, %s)", [f"late-{day}-{late_index}", received_at, received_at]
            )
        erased_days = [max(0, day - rng.randrange(max_age)) for max_age in (3, 30) for _ in range(10)]
        visitor_ids = [f"{erased_day}-{rng.randrange(events_per_day // 20)}" for erased_day in erased_days]
        database.execute_sql("delete from events where visitor_id = any(%s)", [visitor_ids])
        if has_retention:  # the purge ends in the middle of a day
            database.execute_sql("delete from events where ts < %s", [now - (day_count // 2 + 0.4) * DAY])
        warehouse.recheck_budget = RecheckBudget()
        event_ids = warehouse.read_ids(warehouse.execute_run(now))
        delivered_count += len(event_ids)
        delivered_ids.update(event_ids)
        warehouse.files.clear()
    expected_rows = database.query_rows(
        "select id from events where ts >= %s and ts < %s", [START_TIME.replace(hour=0), now.replace(hour=0)]
    )
    assert delivered_ids >= {event_id for (event_id,) in expected_rows}
    duplicate_count = delivered_count - len(delivered_ids)
    print(f"{duplicate_count:,} of {delivered_count:,} rows were duplicates")
    assert duplicate_count < 0.05 * delivered_count


def test_rows_read_by_daily_run_do_not_grow_with_a_large_history(database, monkeypatch):
    monkeypatch.setattr(recheck, "SMALL_HISTORY_EVENTS", 1_000)
    database.execute_sql(EVENTS_SCHEMA)
    insert_history = """insert into events select 'web', n, at, at from generate_series(%s::int, %s::int) n,
                        lateral (select %s - n * interval '10 minutes') event(at)"""

    def query_total_rows_read():
        with warehouse.database.connection_factory() as connection:
            connection.execute("select pg_stat_force_next_flush()")
            query = """select max(seq_tup_read) + sum(idx_tup_read)::int from pg_stat_user_tables
                       join pg_stat_user_indexes using (relname) where relname = 'events'"""
            return connection.execute(query).fetchone()[0]

    def measure_rows_read_by_daily_run():
        database.execute_sql("vacuum analyze events")
        warehouse.ledger, initial_count = previous_day_ledger, query_total_rows_read()
        assert warehouse.execute_run(START_TIME).row_count == 144
        return query_total_rows_read() - initial_count

    database.execute_sql(insert_history, [1, 10_000, START_TIME])
    warehouse = WarehouseDriver(database, (START_TIME - 720 * DAY).date())
    warehouse.run_until_caught_up(START_TIME - DAY)
    previous_day_ledger = warehouse.ledger
    rows_read_with_70_days = measure_rows_read_by_daily_run()
    database.execute_sql(insert_history, [10_001, 100_000, START_TIME])
    assert 0 < measure_rows_read_by_daily_run() <= 1.2 * rows_read_with_70_days < 2_000
