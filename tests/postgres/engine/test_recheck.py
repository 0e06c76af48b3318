"""The re-check of exported days, and events whose times cannot be exported."""

import tomllib
from datetime import UTC, date, datetime, timedelta
from unittest.mock import Mock

import pytest

from offramp.catalog.loader import parse_catalog
from offramp.common.sizing import DataSize
from offramp.engine.warehouse import recheck
from offramp.engine.warehouse.plan import RecheckBudget
from offramp.errors import Code, OfframpError
from offramp_cli.export import events as events_export
from tests.support.drivers import CATALOG_HEADER, EVENTS_SCHEMA, WarehouseDriver, build_events_section
from tests.support.exports import read_ndjson_rows

NOW = datetime(2026, 3, 21, 4, tzinfo=UTC)
START_DAY = date(2026, 3, 1)
DAY = timedelta(days=1)
# Ten events on each of 20 days, with the ids "DAY-HOUR".
INSERT_HISTORY = """
insert into events select 'web', day || '-' || hour, at, at, 'visitor-' || hour
from generate_series(1, 20) day, generate_series(0, 9) hour,
     lateral (select make_timestamptz(2026, 3, day, hour, 0, 0, 'UTC')) event(at);
"""


@pytest.fixture
def source(database):
    database.execute_sql(EVENTS_SCHEMA + INSERT_HISTORY)
    return database


@pytest.fixture
def warehouse(source):
    """An export that has delivered the whole history."""
    warehouse = WarehouseDriver(source, START_DAY)
    warehouse.run_until_caught_up(NOW)
    return warehouse


def backfill_event(database, event_id, day_of_month):
    timestamp = datetime(2026, 3, day_of_month, 5, tzinfo=UTC)
    database.execute_sql("insert into events values ('web', %s, %s, %s)", [event_id, timestamp, timestamp])


def export_new_ids(warehouse, now=NOW, budget=None):
    warehouse.recheck_budget = budget
    return [event_id for manifest in warehouse.run_until_caught_up(now) for event_id in warehouse.read_ids(manifest)]


def test_backfilled_events_are_exported_once_and_alone(source, warehouse):
    backfill_event(source, "ten days old", 11)
    backfill_event(source, "four days old", 17)
    manifest = warehouse.execute_run(NOW)
    assert warehouse.read_ids(manifest) == ["four days old", "ten days old"]
    assert manifest.days == [date(2026, 3, 11), date(2026, 3, 17)]
    assert manifest.files[0].path.startswith("events/app=web/dt=2026-03-11/part-1773205200000-")
    assert export_new_ids(warehouse) == []


def test_deletion_does_not_hide_a_backfill_of_the_same_day(source, warehouse):
    source.execute_sql("delete from events where id = '5-5'")
    backfill_event(source, "replacement", 5)
    assert export_new_ids(warehouse) == ["replacement"]


def test_late_event_is_not_also_exported_by_the_recheck(source, warehouse):
    source.execute_sql("insert into events values ('web', 'late', '2026-03-05Z', %s)", [NOW])
    backfill_event(source, "backfilled", 5)
    assert export_new_ids(warehouse) == ["backfilled", "late"]
    assert export_new_ids(warehouse, NOW + 10 * DAY) == []


def test_event_that_moves_to_another_app_is_exported_under_that_app(source, warehouse):
    source.execute_sql("insert into apps values ('ios', 1)")
    warehouse.run_until_caught_up(NOW)
    source.execute_sql("update events set app_id = 'ios' where id = '5-5'")
    rows = warehouse.read_rows(warehouse.execute_run(NOW))
    assert [(row["app_id"], row["id"]) for row in rows] == [("ios", "5-5")]


def test_rows_that_pass_a_changed_filter_are_exported(source):
    section = build_events_section('table = "events"\nwhere = "visitor_id <> \'visitor-3\'"')
    warehouse = WarehouseDriver(source, START_DAY, section)
    warehouse.run_until_caught_up(NOW)
    warehouse.catalog = parse_catalog(CATALOG_HEADER + build_events_section())
    assert export_new_ids(warehouse) == sorted(f"{day}-3" for day in range(1, 21))


@pytest.mark.parametrize(
    "condition", ["visitor_id = 'visitor-3'", "ts < '2026-03-05 04:30Z'", "hashtext(id) % 2 = 0", "true"]
)
def test_deletions_repeat_no_event(source, warehouse, condition):
    source.execute_sql(f"delete from events where {condition}")
    assert export_new_ids(warehouse) == export_new_ids(warehouse, NOW + DAY) == []


@pytest.mark.parametrize("is_app_busy", [False, True])
@pytest.mark.parametrize("column_type", ["timestamptz", "timestamp", "bigint", "numeric"])
def test_only_changed_days_need_fingerprints(source, monkeypatch, column_type, is_app_busy):
    """Each day has an event at midnight, so a wrong bound would change two digests."""
    using = {"timestamptz": "ts", "timestamp": "ts at time zone 'UTC'"}.get(
        column_type, "extract(epoch from ts) * 1000"
    )
    source.execute_sql(f"alter table events alter ts type {column_type} using {using}")
    warehouse = WarehouseDriver(source, START_DAY)
    warehouse.run_until_caught_up(NOW)
    source.execute_sql("update events set id = 'replacement' where id = '5-0'")

    monkeypatch.setattr(recheck, "_BUSY_APP_EVENTS_PER_DAY", 1 if is_app_busy else 11)
    spies = {name: Mock(wraps=getattr(recheck, name)) for name in ("query_fingerprints", "query_day_digests_by_index")}
    for name, spy in spies.items():
        monkeypatch.setattr(recheck, name, spy)
    assert export_new_ids(warehouse) == ["replacement"]
    assert [spy.call_count for spy in spies.values()] == [1, is_app_busy]


def test_fingerprints_of_purged_days_are_deleted(source, warehouse):
    source.execute_sql("delete from events")
    warehouse.execute_run(NOW)
    assert (warehouse.segment_store.segments, warehouse.ledger.apps["web"].blocks) == ({}, b"")


def test_event_that_is_absent_only_while_its_file_is_written_is_exported_later(source):
    warehouse = WarehouseDriver(source, START_DAY)
    plan, planned_ledger = warehouse.plan_run(NOW)
    source.execute_sql("update events set id = 'substitute' where id = '5-5'")
    warehouse.execute_plan(plan, planned_ledger)
    source.execute_sql("update events set id = '5-5' where id = 'substitute'")
    warehouse.run_until_caught_up(NOW)
    assert warehouse.read_ids().count("5-5") == 1


@pytest.mark.parametrize("damage_segment", [lambda content: None, lambda content: content[:9], bytes.swapcase])
def test_missing_or_damaged_segment_repeats_only_the_changed_day(source, warehouse, damage_segment):
    segments = warehouse.segment_store.segments
    segments |= {name: damage_segment(content) for name, content in segments.items()}
    backfill_event(source, "backfilled", 5)
    assert export_new_ids(warehouse) == [*(f"5-{hour}" for hour in range(10)), "backfilled"]
    assert export_new_ids(warehouse) == []


def test_large_history_is_rechecked_only_within_a_budget(source, warehouse, monkeypatch):
    monkeypatch.setattr(recheck, "SMALL_HISTORY_EVENTS", 199)
    for day in (2, 9, 16):
        backfill_event(source, f"backfilled-{day}", day)
    assert export_new_ids(warehouse, NOW + DAY) == []

    budget = RecheckBudget(event_count=75)
    assert export_new_ids(warehouse, NOW + 2 * DAY, budget) == ["backfilled-2"]
    assert export_new_ids(warehouse, NOW + 3 * DAY, budget) == ["backfilled-9"]
    assert warehouse.ledger.rechecked_at == NOW
    assert export_new_ids(warehouse, NOW + 4 * DAY, budget) == ["backfilled-16"]
    assert warehouse.ledger.rechecked_at == NOW + 2 * DAY


def test_unlimited_budget_restarts_an_unfinished_pass(source, warehouse):
    export_new_ids(warehouse, budget=RecheckBudget(event_count=100))
    backfill_event(source, "behind the cursor", 2)
    assert export_new_ids(warehouse, budget=RecheckBudget()) == ["behind the cursor"]


@pytest.mark.parametrize("limit_name", ["_MAX_SECONDS_PER_RUN", "_MAX_FILES_PER_RUN", "_MAX_LISTED_EVENTS_PER_RUN"])
def test_follow_up_runs_continue_a_pass_that_exceeds_a_limit(source, warehouse, monkeypatch, limit_name):
    monkeypatch.setattr(recheck, limit_name, 0 if "SECONDS" in limit_name else 1)
    for day in (2, 9):
        backfill_event(source, f"backfilled-{day}", day)
    manifests = warehouse.run_until_caught_up(NOW + DAY)
    assert [warehouse.read_ids(manifest) for manifest in manifests if manifest.files] == [
        ["backfilled-2"],
        ["backfilled-9"],
    ]
    assert (warehouse.ledger.rechecked_at, warehouse.ledger.recheck_cursor) == (NOW + DAY, None)


def test_large_day_is_compared_in_partitions_and_exported_in_files_of_limited_size(source, warehouse, monkeypatch):
    monkeypatch.setattr(recheck, "_MAX_FINGERPRINTS_PER_SET", 7)
    monkeypatch.setattr(recheck, "MAX_SEGMENT_FINGERPRINTS", 4)
    warehouse.limit = DataSize(8, 2**30)
    source.execute_sql("delete from events where id = '5-5'")
    source.execute_sql(
        "insert into events select 'web', n, '2026-03-05Z', '2026-03-05Z' from generate_series(10, 29) n"
    )
    manifest = warehouse.execute_run(NOW)
    assert warehouse.read_ids(manifest) == list(map(str, range(10, 30)))
    assert [file.row_count for file in manifest.files] == [8, 8, 4]
    backfill_event(source, "next", 5)
    assert export_new_ids(warehouse) == ["next"]


def test_day_that_lacks_too_many_events_to_list_is_exported_whole_once(source, warehouse, monkeypatch):
    monkeypatch.setattr(recheck, "MAX_LISTED_EVENTS_PER_DAY", 1)
    backfill_event(source, "a", 5)
    backfill_event(source, "b", 5)
    assert export_new_ids(warehouse) == [*(f"5-{hour}" for hour in range(10)), "a", "b"]
    assert export_new_ids(warehouse) == []


def test_backfilled_event_without_an_id_fails_the_run(source, warehouse):
    backfill_event(source, None, 5)
    with pytest.raises(OfframpError, match="an event has no id"):
        warehouse.execute_run(NOW)


def test_command_line_rechecks_a_part_in_each_call_or_everything_on_request(source, tmp_path, monkeypatch):
    def export_ids(**options):
        manifests = events_export.export_events(
            source.dsn, catalog, "1", START_DAY, tmp_path, worker_count=1, clock=lambda: NOW, **options
        )
        paths = [tmp_path / file.path for manifest in manifests for file in manifest.files]
        return [row["id"] for path in paths for row in read_ndjson_rows(path.read_bytes())]

    catalog = parse_catalog(CATALOG_HEADER + build_events_section())
    assert len(export_ids()) == 200
    backfill_event(source, "default", 15)
    assert export_ids() == ["default"]

    monkeypatch.setattr(events_export, "DEFAULT_RECHECK_EVENTS", 110)
    backfill_event(source, "second call", 15)
    assert [export_ids(), export_ids()] == [[], ["second call"]]
    backfill_event(source, "requested", 15)
    assert export_ids(recheck=True) == ["requested"]

    source.execute_sql("delete from events")
    assert export_ids(recheck=True) == []
    assert list((tmp_path / ".offramp/fingerprints").iterdir()) == []


@pytest.mark.parametrize("received_at", ["20000-01-01", "10000-01-01", "9999-12-31 23:59:59", "0001-01-01"])
def test_event_with_a_distant_received_at_is_exported_once(source, warehouse, received_at):
    source.execute_sql("insert into events values ('web', 'distant', '2026-03-05Z', %s)", [f"{received_at}Z"])
    expected_ms = source.query_value("select extract(epoch from received_at) * 1000 from events where id = 'distant'")
    rows = warehouse.read_rows(warehouse.execute_run(NOW))
    assert [(row["id"], row["received_at"]) for row in rows] == [("distant", expected_ms)]
    assert export_new_ids(warehouse, NOW + 5 * DAY) == []


@pytest.mark.parametrize(
    ("column_type", "valid_value", "invalid_values"),
    [
        ("timestamptz", "2026-03-20Z", ["infinity", "-infinity", "294276-12-31Z"]),
        ("timestamp", "2026-03-20", ["infinity", "-infinity"]),
        ("bigint", "1773964800000", ["1773964800000000", str(2**63 - 1), str(-(2**63))]),
        ("numeric", "1773964800000.5", ["NaN", "Infinity", "-Infinity", "1e400"]),
        ("float8", "1773964800000", ["NaN", "Infinity", "1e300"]),
    ],
)
def test_unexportable_events_are_counted_and_block_no_other(database, column_type, valid_value, invalid_values):
    database.execute_sql(EVENTS_SCHEMA.replace("timestamptz", column_type))
    warehouse, insert = WarehouseDriver(database, START_DAY), "insert into events values (%s, %s, %s, %s)"
    database.execute_sql(insert, ["web", "valid", valid_value, valid_value])
    for round_number in (1, 2):  # in a new day, and in an exported one
        for value in invalid_values:
            for ts, received_at in ((value, valid_value), (valid_value, value), (value, value)):
                database.execute_sql(insert, ["web", f"{round_number} {ts} {received_at}", ts, received_at])
            database.execute_sql(insert, ["theirs", value, value, value])
        [*_, manifest] = warehouse.run_until_caught_up(NOW)
        assert manifest.unexportable_count == round_number * 3 * len(invalid_values)
    assert warehouse.read_ids() == ["valid"]


def test_seconds_among_milliseconds_are_counted_but_early_and_future_events_are_not(database):
    database.execute_sql(EVENTS_SCHEMA.replace("timestamptz", "bigint"))
    for event_id, ts in {"seconds": 1773964800, "2001": 10**12, "2033": 2 * 10**12, "valid": 1773964800000}.items():
        database.execute_sql("insert into events values ('web', %s, %s, 1773964800000)", [event_id, ts])
    warehouse = WarehouseDriver(database, START_DAY)
    [*_, manifest] = warehouse.run_until_caught_up(NOW)
    assert (warehouse.read_ids(), manifest.model_dump()["unexportable"]) == (["valid"], 1)


@pytest.mark.parametrize(
    ("column_type", "value"),
    [("int", 1773964800), ("float8", 1773964800), ("bigint", 1773964800 * 10**6), ("bigint", 1773964800 * 10**9)],
)
def test_advice_for_another_time_unit_works(database, column_type, value):
    database.execute_sql(f"{EVENTS_SCHEMA} alter table events add created {column_type}")
    database.execute_sql(
        "insert into events (app_id, id, received_at, created) values ('web', 1, %s, %s)", [NOW, value]
    )
    with pytest.raises(OfframpError, match="not epoch milliseconds") as raised:
        WarehouseDriver(database, START_DAY, build_events_section(ts="created")).execute_run(NOW)
    advised_fields = tomllib.loads(raised.value.message.partition("write: ")[2])
    warehouse = WarehouseDriver(database, START_DAY, build_events_section(**advised_fields))
    warehouse.run_until_caught_up(NOW)
    assert [row["ts"] for row in warehouse.read_rows()] == [1773964800000]


def test_integer_overflow_in_a_time_field_names_the_field_and_the_cast(source):
    source.execute_sql("alter table events add created int default 1773964800")
    with pytest.raises(OfframpError, match=r"events\.fields\.ts: .* \"created::bigint \* 1000\"") as raised:
        WarehouseDriver(source, START_DAY, build_events_section(ts="created * 1000")).execute_run(NOW)
    assert raised.value.code is Code.CATALOG_INVALID
