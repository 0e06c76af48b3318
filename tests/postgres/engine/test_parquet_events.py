"""Events as Parquet, in the engine and on the command line."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import duckdb
import pytest

from offramp.catalog.event_fields import EVENT_FIELDS
from offramp.catalog.loader import parse_catalog
from offramp.common.clock import EPOCH, to_epoch_ms
from offramp.engine.warehouse.plan import RunPlan
from offramp.formats import large_row
from offramp.formats.parquet_schema import build_parquet_columns
from offramp_cli.export.events import export_events
from offramp_cli.verification import verify_exports
from tests.postgres.engine.test_export_command import run_export_command
from tests.support.drivers import CATALOG_HEADER, EVENTS_SCHEMA, WarehouseDriver, build_events_section
from tests.support.exports import count_rows, parse_strict_json, read_events, read_file_rows

NOW = datetime(2026, 3, 10, 4, 2, tzinfo=UTC)
START_DAY = date(2026, 3, 1)


@pytest.fixture
def source(database):
    database.execute_sql(EVENTS_SCHEMA)
    return database


def insert_event(database, event_id, ts, received_at=None, app_id="web"):
    database.execute_sql("insert into events values (%s, %s, %s, %s)", [app_id, event_id, ts, received_at or ts])


def create_driver(database, extra_toml="", **field_sql):
    return WarehouseDriver(database, START_DAY, build_events_section(**field_sql) + extra_toml, event_format="parquet")


def test_fields_have_their_types_and_the_file_has_the_expected_path(source, tmp_path):
    source.execute_sql(
        """insert into events values ('web', 1, '2026-03-02 23:59:59.999999Z', '2026-03-03Z', 'v', '{"n": 1.10}'),
        ('theirs', 2, '2026-03-02Z', '2026-03-02Z', 'v', null)"""
    )
    standard_fields = {"name": "7", "title": "date '2026-01-02'", "screen_w": "390::int2", "value": "1.5::numeric(5,2)"}
    custom_fields = {"lcp": "2.5::float8", '"is paid"': "true", "due": "date 'infinity'", "tags": "array['a']"}
    driver = create_driver(source, **standard_fields, **custom_fields)
    plan, planned_ledger = driver.plan_run(NOW)
    [file] = driver.execute_plan(RunPlan.model_validate_json(plan.model_dump_json()), planned_ledger).files
    assert file.path == f"events_parquet/app=web/dt=2026-03-02/part-0-{to_epoch_ms(NOW)}.parquet"
    [row] = driver.read_rows()
    assert list(row) == [*EVENT_FIELDS, "lcp", "is_paid", "due", "tags", "_rescued_data"]
    assert list(row) == [column.name for column in build_parquet_columns(plan.parquet_fields)]
    assert {name: value for name, value in row.items() if value is not None} == {
        "app_id": "web",
        "id": "1",
        "ts": datetime(2026, 3, 2, 23, 59, 59, 999999, UTC),
        "name": "7",
        "visitor_id": "v",
        "title": "2026-01-02",
        "screen_w": 390,
        "value": Decimal("1.50"),
        "properties": '{"n": 1.10}',
        "received_at": datetime(2026, 3, 3, tzinfo=UTC),
        "lcp": 2.5,
        "is_paid": True,
        "due": date.max,
        "tags": '["a"]',
        "_rescued_data": '{"due":"infinity"}',
    }
    (path := tmp_path / "events.parquet").write_bytes(driver.files[file.path])
    query = "select typeof(ts), typeof(screen_w), typeof(screen_h), typeof(path), typeof(lcp) from read_parquet(?)"
    reader = duckdb.connect(config={"autoinstall_known_extensions": False})
    assert reader.execute(query, [str(path)]).fetchall() == [
        ("TIMESTAMP WITH TIME ZONE", "BIGINT", "BIGINT", "VARCHAR", "DOUBLE")
    ]


@pytest.mark.parametrize(
    ("column_type", "value_sql", "time_zone"),
    [
        ("bigint", "1772443800123", "UTC"),
        ("numeric", "1772443800123.9", "UTC"),
        ("timestamp", "'2026-03-02 09:30:00.123'", "UTC"),
        ("timestamp", "'2026-03-02 18:30:00.123'", "Asia/Tokyo"),
    ],
)
def test_every_kind_of_time_column_becomes_a_timestamp(database, column_type, value_sql, time_zone):
    database.execute_sql(EVENTS_SCHEMA.replace("timestamptz", column_type))
    database.execute_sql(f"insert into events values ('web', 1, {value_sql}, {value_sql})")
    driver = create_driver(database, f'[database]\ntimezone = "{time_zone}"')
    driver.execute_run(NOW)
    [row] = driver.read_rows()
    assert row["ts"] == row["received_at"] == datetime(2026, 3, 2, 9, 30, 0, 123000, UTC)


def test_rows_and_fingerprints_of_one_task_are_split_by_file(source, monkeypatch):
    monkeypatch.setattr(large_row, "LARGE_ROW_BYTES", 2**20)
    source.execute_sql(
        """insert into apps values ('ios', 1);
        insert into events select (array['web', 'ios'])[n % 2 + 1], n, day, day, repeat('x', 1000)
        from generate_series(1, 3000) n, lateral (select timestamptz '2026-03-02Z' + n % 3 * interval '1 day' as day) d;
        update events set visitor_id = repeat(e'é\\t', 400000) where id = '7';
        insert into events values ('web', 'deleted', '2026-03-06Z', '2026-03-06Z')"""
    )
    driver = create_driver(source)
    plan, planned_ledger = driver.plan_run(NOW)
    source.execute_sql("delete from events where id = 'deleted'")
    written_files = driver.write_files(plan, range(len(plan.files)))
    assert sorted(file.entry.row_count for file in written_files) == [0, *[500] * 6]
    driver.commit_run(plan, planned_ledger, written_files)
    for path, content in driver.files.items():
        [(app_id, day)] = {(row["app_id"], row["ts"].date()) for row in read_file_rows(path, content)}
        assert path.startswith(f"events_parquet/app={app_id}/dt={day}/")
    visitor_ids = {row["id"]: row["visitor_id"] for row in driver.read_rows()}
    assert visitor_ids == {str(n): "é\t" * 400_000 if n == 7 else "x" * 1000 for n in range(1, 3001)}
    # The re-check compares fingerprints, so it repeats nothing and finds the backfill.
    insert_event(source, "backfill", "2026-03-03Z")
    assert driver.read_ids(driver.execute_run(NOW + timedelta(days=10))) == ["backfill"]


def test_change_of_format_in_a_directory_exports_again_and_is_remembered(source, tmp_path):
    catalog, previous_formats = parse_catalog(CATALOG_HEADER + build_events_section()), []

    def export_new_event(event_id, event_format):
        insert_event(source, event_id, NOW - timedelta(days=1), NOW - timedelta(minutes=int(event_id)))
        options = {"event_format": event_format, "on_format_change": previous_formats.append, "clock": lambda: NOW}
        export_events(source.dsn, catalog, "1", date(2026, 3, 9), tmp_path, worker_count=1, **options)
        return [sorted(row["id"] for row in read_events(tmp_path, prefix)) for prefix in ("events/", "events_parquet/")]

    assert export_new_event("1", "parquet") == [[], ["1"]]
    assert export_new_event("2", None) == [[], ["1", "2"]]
    assert previous_formats == []
    assert export_new_event("3", "ndjson") == [["1", "2", "3"], ["1", "2"]]
    assert export_new_event("4", "ndjson") == [["1", "2", "3", "4"], ["1", "2"]]
    assert previous_formats == ["parquet"]
    [report] = verify_exports(tmp_path)
    assert (report.errors, report.notes, report.row_count) == ([], [], 6)

    listed_path = next(tmp_path.glob("events_parquet/*/*/*"))
    content = listed_path.read_bytes()
    listed_path.with_name("intact.parquet").write_bytes(content)
    listed_path.with_name("truncated.parquet").write_bytes(content[:-20])
    listed_path.with_name("corrupt.parquet").write_bytes(content.replace(b"web", b"wex", 1))
    listed_path.unlink()
    [report] = verify_exports(tmp_path)
    assert ["intact.parquet" in note for note in report.notes] == [True]
    assert [error.partition(".parquet")[2].strip(": ") for error in report.errors] == [
        "is missing",
        *["is in no manifest, and is corrupt or truncated: it is not valid Parquet"] * 2,
    ]


@pytest.mark.long
def test_command_writes_the_same_events_in_both_formats(example, tmp_path):
    assert run_export_command("events", example, tmp_path).returncode == 0
    result = run_export_command("events", example, tmp_path, format="Parquet")
    assert result.returncode == 0
    assert "The format changes from ndjson to parquet" in result.stderr

    def convert_to_ndjson_value(name, value):
        if isinstance(value, datetime):
            return (value - EPOCH) // timedelta(milliseconds=1)
        return parse_strict_json(str(value)) if name in ("a11y", "properties", "value") and value is not None else value

    rows = read_events(tmp_path, "events_parquet/")
    assert {row.pop("_rescued_data") for row in rows} == {None}
    converted_rows = [{name: convert_to_ndjson_value(name, value) for name, value in row.items()} for row in rows]
    assert count_rows(converted_rows) == count_rows(read_events(tmp_path))
    assert run_export_command("events", example, tmp_path, format="csv").returncode == 2
