"""The warehouse export, case by case."""

import gzip
import zlib
from datetime import UTC, date, datetime, timedelta

import pytest

from offramp.catalog.event_fields import EVENT_FIELDS
from offramp.common.sizing import DataSize
from offramp.engine.warehouse import event_planner
from offramp.engine.warehouse.event_queries import query_time_bins
from offramp.engine.warehouse.ledger import Ledger, to_day_number
from offramp.engine.warehouse.plan import RecheckBudget
from offramp.errors import Code, OfframpError
from offramp.postgres.events import describe_events
from tests.support.drivers import EVENTS_SCHEMA, WarehouseDriver, build_events_section
from tests.support.exports import read_ndjson_rows

NOW = datetime(2026, 3, 10, 4, 2, tzinfo=UTC)
DAY, HOUR = timedelta(days=1), timedelta(hours=1)
INSERT_EVENT = "insert into events (app_id, id, ts, received_at, properties) values (%s, %s, %s, %s, %s)"


@pytest.fixture
def source(database):
    database.execute_sql(EVENTS_SCHEMA)
    return database


def insert_event(database, event_id, ts, received_at=None, app_id="web", properties=None):
    database.execute_sql(INSERT_EVENT, [app_id, event_id, ts, received_at or ts, properties])


def test_row_has_all_event_fields_and_file_has_expected_path(source):
    source.execute_sql("insert into apps values ('a/b c=é', 1)")
    insert_event(source, "1", "2026-03-09 23:59:59.9999Z", "2026-03-10 00:00:00.123Z", "a/b c=é", '{"n": 1.10}')
    insert_event(source, "theirs", NOW - DAY, app_id="theirs")
    insert_event(source, "today", NOW - HOUR)
    warehouse = WarehouseDriver(
        source, date(2026, 3, 9), build_events_section(screen_w="'390'::text", name="7", plan="'pro'")
    )
    manifest = warehouse.execute_run(NOW)
    [file] = manifest.files
    assert file.path == f"events/app=a%2Fb%20c%3D%C3%A9/dt=2026-03-09/part-0-{int(NOW.timestamp()) * 1000}.ndjson.gz"
    assert (manifest.row_count, manifest.days, manifest.complete_through) == (1, [date(2026, 3, 9)], date(2026, 3, 9))
    [row] = warehouse.read_rows()
    assert list(row) == [*EVENT_FIELDS, "plan"]
    assert {
        name: str(value) if name == "properties" else value for name, value in row.items() if value is not None
    } == {
        "app_id": "a/b c=é",
        "id": "1",
        "ts": 1773100799999,
        "name": "7",
        "screen_w": 390,
        "properties": "{'n': Decimal('1.10')}",
        "received_at": 1773100800123,
        "plan": "pro",
    }


def test_ledger_of_first_release_prevents_duplicates(source):
    ledger_json = (
        b'{"version":1,"apps":{"web":{"start":20454,"through":20521,"horizon":1772841600000,'
        b'"checksums":"KVAAAMBKwtCcAQAA-aph2nUFdng="}}}'
    )
    insert_event(source, "1", NOW - DAY)
    insert_event(source, "late", NOW - 2 * DAY)
    warehouse = WarehouseDriver(source)
    warehouse.ledger = Ledger.from_bytes(gzip.compress(ledger_json))
    assert warehouse.read_ids(warehouse.execute_run(NOW)) == ["late"]


@pytest.mark.parametrize("already_exported", [False, True])
def test_events_deleted_during_run_and_reloaded_are_exported_by_next_run(source, already_exported):
    warehouse = WarehouseDriver(source, date(2026, 3, 8))
    if already_exported:
        warehouse.execute_run(NOW)
    insert_event(source, "steady", NOW - 2 * DAY)
    insert_event(source, "reloaded", NOW - DAY)
    plan, planned_ledger = warehouse.plan_run(NOW)
    source.execute_sql("delete from events where id = 'reloaded'")
    assert warehouse.read_ids(warehouse.execute_plan(plan, planned_ledger)) == ["steady"]
    insert_event(source, "reloaded", NOW - DAY)
    assert warehouse.read_ids(warehouse.execute_run(NOW)) == ["reloaded"]


def test_unchanged_source_produces_no_file(source):
    insert_event(source, "1", NOW - DAY)
    warehouse = WarehouseDriver(source)
    warehouse.run_until_caught_up(NOW)
    assert [warehouse.execute_run(NOW + days * DAY).files for days in (0, 0, 1, 5)] == [[]] * 4


def test_event_that_commits_behind_exported_rows_is_exported(source):
    warehouse = WarehouseDriver(source)
    with source.open_connection() as slow_connection:
        slow_connection.execute(INSERT_EVENT, ["web", "slow", NOW - DAY, NOW - DAY, None])
        insert_event(source, "quick", NOW - DAY + HOUR)
        warehouse.run_until_caught_up(NOW)
        assert warehouse.read_ids() == ["quick"]
    assert warehouse.read_ids(warehouse.execute_run(NOW + 30 * DAY)) == ["slow"]


def test_event_that_replaces_erased_event_in_its_window_is_exported(source):
    insert_event(source, "erased", NOW - DAY)
    warehouse = WarehouseDriver(source)
    warehouse.run_until_caught_up(NOW)
    source.execute_sql("update events set id = 'late'")
    assert warehouse.read_ids(warehouse.execute_run(NOW)) == ["late"]


def test_events_with_same_timestamp_are_split_at_row_limit(source):
    source.execute_sql("insert into events select 'web', n, %s, %s from generate_series(1, 60) n", [NOW - DAY] * 2)
    warehouse = WarehouseDriver(source, limit=DataSize(row_count=21, byte_count=2**30))
    [manifest] = warehouse.run_until_caught_up(NOW)
    assert warehouse.read_ids() == sorted(map(str, range(1, 61)))
    assert [file.row_count for file in manifest.files] == [21, 21, 18]


def test_wide_events_make_smaller_files(source):
    properties_sql = "to_json(repeat('x', 100000))"
    source.execute_sql(
        f"insert into events select 'web', n, %s, %s, null, {properties_sql} from generate_series(1, 40) n",
        [NOW - DAY] * 2,
    )
    warehouse = WarehouseDriver(source, limit=DataSize(row_count=1000, byte_count=2**20))
    [manifest] = warehouse.run_until_caught_up(NOW)
    assert manifest.row_count == 40
    assert max(file.row_count for file in manifest.files) <= 10


def test_old_event_is_exported_under_its_day_and_future_event_is_deferred(source):
    warehouse = WarehouseDriver(source)
    warehouse.run_until_caught_up(NOW)
    insert_event(source, "old", NOW - 40 * DAY, NOW)
    insert_event(source, "before the start", NOW - 400 * DAY, NOW)
    insert_event(source, "future", NOW + 20 * DAY, NOW)
    [file] = warehouse.execute_run(NOW + HOUR).files
    assert file.path.startswith(f"events/app=web/dt=2026-01-29/part-{int(NOW.timestamp()) * 1000}-")
    warehouse.run_until_caught_up(NOW + 20 * DAY)
    assert warehouse.read_ids() == ["old"]
    warehouse.run_until_caught_up(NOW + 21 * DAY)
    assert warehouse.read_ids() == ["future", "old"]


def test_catch_up_exports_one_week_per_run_and_includes_concurrent_arrivals(source):
    for days in range(1, 21):
        insert_event(source, f"{days:02}", NOW - days * DAY)
    warehouse = WarehouseDriver(source, (NOW - 20 * DAY).date())
    assert len(warehouse.execute_run(NOW).days) == 7
    insert_event(source, "behind", NOW - 19 * DAY, NOW)
    insert_event(source, "ahead", NOW - 2 * DAY, NOW)
    assert [manifest.complete_through for manifest in warehouse.run_until_caught_up(NOW)] == [
        date(2026, 3, 3),
        date(2026, 3, 9),
    ]
    assert warehouse.read_ids() == [*(f"{days:02}" for days in range(1, 21)), "ahead", "behind"]


def test_history_of_new_app_is_exported_without_runs_for_empty_weeks(source):
    warehouse = WarehouseDriver(source, date(2024, 4, 1))
    assert len(warehouse.run_until_caught_up(NOW)) == 1
    source.execute_sql("insert into apps values ('new', 1)")
    insert_event(source, "imported", NOW - 500 * DAY, app_id="new")
    assert len(warehouse.run_until_caught_up(NOW)) == 2
    assert warehouse.read_ids() == ["imported"]


def test_skipped_days_cost_no_index_scans(source):
    source.execute_sql(
        "insert into events (app_id, id, ts, received_at) select 'web', n, ts, ts from generate_series(1, 50) n, "
        "lateral (select timestamptz '2026-03-09Z' + n * interval '20 minutes') t(ts)"
    )
    warehouse, days = WarehouseDriver(source), range(to_day_number(date(2025, 1, 1)), to_day_number(NOW.date()))
    with warehouse.database.open_session() as session:
        events = describe_events(session, warehouse.catalog, "1")
        [time_bins] = query_time_bins(session, events, ["web"], days, "100", max_file_rows=10)
        [(scan_count,)] = session.query_metadata(
            "select sum(pg_stat_get_xact_numscans(oid)) from pg_class where relname like 'events%'"
        )
    assert sum(size.row_count for _, size in time_bins) == 50
    assert 288 <= scan_count < 2 * 288  # one day has 288 bins


def test_earlier_start_day_exports_again_under_new_paths(source):
    insert_event(source, "early", NOW - 5 * DAY)
    insert_event(source, "late", NOW - DAY)
    warehouse = WarehouseDriver(source, (NOW - 2 * DAY).date())
    warehouse.run_until_caught_up(NOW)
    warehouse.start_day -= 10 * DAY
    warehouse.run_until_caught_up(NOW)
    assert warehouse.read_ids() == ["early", "late", "late"]


@pytest.mark.parametrize("type_", ["timestamptz", "timestamp", "bigint", "numeric"])
def test_days_are_utc_for_any_server_time_zone_and_column_type(source, type_):
    source.execute_sql("""insert into events select 'web', extract(epoch from t)::bigint, t, t
                  from generate_series('2026-03-07Z'::timestamptz, '2026-03-09 23:30Z', '30 minutes') t""")
    using = {"timestamptz": "{}", "timestamp": "{} at time zone 'UTC'"}.get(type_, "extract(epoch from {}) * 1000")
    for column in ("ts", "received_at"):
        source.execute_sql(f"alter table events alter {column} type {type_} using {using.format(column)}")
    source.execute_sql(f"alter database {source.name} set timezone = 'America/New_York'")
    warehouse = WarehouseDriver(source, date(2026, 3, 7), build_events_section() + '[database]\ntimezone = "UTC"')
    manifest = warehouse.execute_run(NOW)
    assert [(file.path.split("/")[2], file.row_count) for file in manifest.files] == [
        (f"dt=2026-03-0{day}", 48) for day in (7, 8, 9)
    ]
    assert all(row["ts"] == row["received_at"] == int(row["id"]) * 1000 for row in warehouse.read_rows())


def test_only_unpaired_surrogates_are_replaced(source):
    properties = (
        r'{"a": "\ud83d", "b": "😀", "c": "\uD83D\uDE00", "d": "\\ud83d", "e": "\ude00\ud83d\ud83d\ude00",'
        + '\n"f": "\\u0000"}'
    )
    insert_event(source, r"\ud83d", NOW - DAY, properties=properties)
    warehouse = WarehouseDriver(source)
    warehouse.run_until_caught_up(NOW)
    [row] = warehouse.read_rows()
    assert row["id"] == r"\ud83d"
    assert row["properties"] == {"a": "\ufffd", "b": "😀", "c": "😀", "d": r"\ud83d", "e": "\ufffd\ufffd😀", "f": "\0"}


def test_file_of_many_blocks_is_one_gzip_member(source):
    source.execute_sql(
        "insert into events select 'web', n, %s, %s, repeat('v', 500) from generate_series(1, 9000) n", [NOW - DAY] * 2
    )
    warehouse = WarehouseDriver(source)
    warehouse.run_until_caught_up(NOW)
    [content] = warehouse.files.values()
    assert zlib.decompressobj(wbits=31).decompress(content).count(b"\n") == 9000


def test_small_files_share_a_task_without_mixing_rows(source):
    source.execute_sql("insert into apps select 'app' || n, 1 from generate_series(1, 9) n")
    source.execute_sql(
        "insert into events select 'app' || a, concat(a, '/', d, '/', n), %(now)s - d * interval '1 day', %(now)s, "
        "E'\\t\\r\\n\\x0b\\x1c\\u0085' from generate_series(1, 9) a, generate_series(1, 7) d, generate_series(1, 2) n",
        {"now": NOW},
    )
    warehouse = WarehouseDriver(source)
    plan, _ = warehouse.plan_run(NOW)
    assert [len(file_indexes) for file_indexes in plan.task_ranges] == [50, 13]
    assert plan.model_dump(mode="json")["taskRanges"] == [[0, 50], [50, 63]]
    for file in warehouse.execute_run(NOW).files:
        app, day = int(file.path.split("/")[1][-1]), 10 - int(file.path.split("/")[2][-1])
        rows = read_ndjson_rows(warehouse.files[file.path])
        assert sorted(row["id"] for row in rows) == [f"{app}/{day}/1", f"{app}/{day}/2"]
        assert {row["visitor_id"] for row in rows} == {"\t\r\n\x0b\x1c\x85"}


def test_empty_text_or_nan_that_field_type_cannot_hold_is_null(source):
    source.execute_sql("insert into events values ('web', '1', %s, %s, '')", [NOW - DAY] * 2)
    field_sql = {"a11y": "visitor_id", "value": "visitor_id", "screen_h": "visitor_id", "screen_w": "'NaN'::float8"}
    warehouse = WarehouseDriver(source, section=build_events_section(**field_sql))
    warehouse.run_until_caught_up(NOW)
    assert [[row[field] for field in field_sql] for row in warehouse.read_rows()] == [[None] * 4]


@pytest.mark.parametrize(("type_", "app_id_sql"), [("uuid", "md5(n::text)"), ("int", "n"), ("numeric(4, 1)", "n")])
def test_events_are_separated_by_app_for_any_id_type(source, type_, app_id_sql):
    source.execute_sql(
        f"truncate apps; insert into apps select {app_id_sql}, 1 from generate_series(1, 25) n;"
        f"alter table events alter app_id type {type_} using null, alter id type uuid using null"
    )
    insert = f"insert into events select id::{type_}, gen_random_uuid(), %s, %s, id from apps"
    warehouse = WarehouseDriver(source)
    for received_at in (NOW - DAY, NOW - DAY, NOW):
        source.execute_sql(insert, [NOW - DAY, received_at])
        [*_, manifest] = warehouse.run_until_caught_up(NOW)
        for file in manifest.files:
            assert {f"app={row['visitor_id']}" for row in read_ndjson_rows(warehouse.files[file.path])} == {
                file.path.split("/")[1]
            }
    assert len(set(warehouse.read_ids())) == 75


def test_events_from_query_with_filter(source):
    insert_event(source, "included", NOW - DAY)
    insert_event(source, "replay", NOW - DAY)
    query = (
        'query = "select e.*, a.account_id from events e join apps a on a.id = e.app_id"\nwhere = "id <> \'replay\'"'
    )
    warehouse = WarehouseDriver(source, section=build_events_section(query, user_id="account_id"))
    warehouse.run_until_caught_up(NOW)
    assert [(row["id"], row["user_id"]) for row in warehouse.read_rows()] == [("included", "1")]


@pytest.mark.parametrize(
    ("change", "field_sql", "code", "expected"),
    [
        ("update events set ts = null", {}, Code.EVENTS_INVALID, "an event has no ts"),
        ("update events set received_at = null", {}, Code.EVENTS_INVALID, "an event has no received_at"),
        ("update events set id = null", {}, Code.EVENTS_INVALID, "an event has no id"),
        ("alter table events drop received_at", {}, Code.SCHEMA_MISMATCH, "has no column received_at"),
        ("select", {"ts": "extract(epoch from ts)"}, Code.CATALOG_INVALID, "not epoch milliseconds"),
        ("select", {"ts": "ts::text"}, Code.CATALOG_INVALID, "events.fields.ts: is text"),
        (
            "update events set visitor_id = '{'",
            {"a11y": "visitor_id"},
            Code.QUERY_FAILED,
            "a11y cannot be read as json",
        ),
        ("select", {"id": "NULL"}, Code.CATALOG_INVALID, "events.fields.id: every event needs it"),
    ],
)
def test_invalid_events_fail_the_run(source, change, field_sql, code, expected):
    insert_event(source, "1", NOW - DAY)
    source.execute_sql(change)
    with pytest.raises(OfframpError, match=expected) as raised:
        WarehouseDriver(source, section=build_events_section(**field_sql)).run_until_caught_up(NOW)
    assert raised.value.code is code


@pytest.mark.parametrize("max_quiet_events", [5, 1_000])
def test_many_apps_are_exported_whether_or_not_they_share_queries(database, monkeypatch, max_quiet_events):
    monkeypatch.setattr(event_planner, "_MAX_QUIET_EVENTS", max_quiet_events)
    database.execute_sql(f"{EVENTS_SCHEMA} insert into apps select 'app' || n, 1 from generate_series(1, 25) n")
    warehouse, now = WarehouseDriver(database, date(2026, 3, 1)), datetime(2026, 3, 3, tzinfo=UTC)
    for prefix, received_at in (("new", "2026-03-02 10:00+00"), ("late", "2026-03-02 11:00+00")):
        database.execute_sql(
            "insert into events select 'app' || n, %s || n, '2026-03-01 12:00+00', %s from generate_series(1, 25) n",
            [prefix, received_at],
        )
        warehouse.recheck_budget = RecheckBudget(event_count=0)
        manifest = warehouse.execute_run(now)
        assert warehouse.read_ids(manifest) == sorted(f"{prefix}{number}" for number in range(1, 26))
        assert len(manifest.files) == 25
