"""Timestamps without a zone are read in database.timezone, and refused where their zone is ambiguous."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from offramp.catalog.diagnostics import CatalogError
from offramp.catalog.loader import parse_catalog
from offramp.common.clock import to_epoch_ms
from offramp.errors import Code, OfframpError
from offramp.postgres.accounts import find_account
from offramp.postgres.database import Database
from offramp_cli.catalog_check import check_catalog
from tests.support.drivers import (
    ACCOUNTS_SCHEMA,
    CATALOG_HEADER,
    EVENTS_SCHEMA,
    WarehouseDriver,
    build_events_section,
    build_table_section,
    run_full_export,
)
from tests.support.exports import read_ndjson_rows

LOS_ANGELES = "America/Los_Angeles"
SCHEMA = f"""{ACCOUNTS_SCHEMA} create table t (account_id int default 1, n serial primary key, v timestamp);
    grant select on accounts, t to public;"""
TABLE_SECTION = build_table_section("t", "n", "v")
LOCAL_EVENTS_SCHEMA = EVENTS_SCHEMA.replace("timestamptz", "timestamp")


def build_database_section(time_zone):
    return f'[database]\ntimezone = "{time_zone}"\n'


def set_database_time_zone(database, time_zone=LOS_ANGELES):
    database.execute_sql(f"alter database {database.name} set timezone = '{time_zone}'")


def export_timestamps(dsn, database_section=""):
    export = run_full_export(dsn, TABLE_SECTION + database_section)
    values = [row["v"] for row in export.read_json_rows("t")]
    assert [value for _, value in export.read_csv_rows("t")] == values
    return export.manifest["timezone"], values


def test_local_time_is_rejected_until_the_catalog_names_its_zone(database):
    set_database_time_zone(database)
    database.execute_sql(
        f"{SCHEMA} insert into t (v) values (timestamptz '2026-03-08 09:59:59.5Z'), (timestamptz '2026-03-08 10:00Z'), "
        "(timestamptz '2026-11-01 10:00Z'), ('infinity')"
    )
    with pytest.raises(OfframpError, match=f'v in tables.t has .* add timezone = "{LOS_ANGELES}"') as raised:
        export_timestamps(database.dsn)
    assert raised.value.code is Code.CATALOG_INVALID
    assert export_timestamps(database.dsn, build_database_section(LOS_ANGELES)) == (
        LOS_ANGELES,
        ["2026-03-08T09:59:59.5+00:00", "2026-03-08T10:00:00+00:00", "2026-11-01T10:00:00+00:00", "infinity"],
    )
    assert export_timestamps(database.dsn, build_database_section("UTC"))[1][1] == "2026-03-08T03:00:00+00:00"


def test_export_without_such_a_column_needs_no_zone(database):
    set_database_time_zone(database)
    database.execute_sql(SCHEMA)
    assert "timezone" not in run_full_export(database.dsn, build_table_section("t", "n")).manifest


def test_zone_of_the_role_or_client_is_not_the_databases(database):
    role, dsn = database.create_role()
    database.execute_sql(f"{SCHEMA} insert into t (v) values ('2026-01-01'); alter role {role} set timezone = 'Japan'")
    expected = ("UTC", ["2026-01-01T00:00:00+00:00"])
    assert export_timestamps(dsn) == export_timestamps(f"{database.dsn}?options=-ctimezone%3DJapan") == expected
    set_database_time_zone(database, "Etc/GMT")
    assert export_timestamps(dsn) == expected

    set_database_time_zone(database)
    database.execute_sql(f"alter role {role} set timezone = 'UTC'")
    with pytest.raises(OfframpError, match=f"TimeZone is {LOS_ANGELES}"):
        export_timestamps(dsn)


@pytest.mark.long
def test_zone_in_the_servers_configuration_is_the_databases(postgres, database):
    database.execute_sql(SCHEMA)
    with (
        postgres.run_standby({"timezone": "Europe/London"}) as standby,
        pytest.raises(OfframpError, match='add timezone = "Europe/London"'),
    ):
        export_timestamps(standby.build_dsn(database.name))


@pytest.mark.parametrize("name", ["CET", "+02:00", "UTC+2", "Europe/Berlin'"])
def test_abbreviation_or_offset_is_rejected(name):
    with pytest.raises(CatalogError, match=r"database\.timezone: must be"):
        parse_catalog(CATALOG_HEADER + build_database_section(name))


@pytest.mark.parametrize(
    ("database_section", "expected"),
    [("", "is required, because v in tables.t"), (build_database_section("Europe/Berlni"), "has no time zone")],
)
def test_check_reports_a_missing_or_unknown_zone_once(database, tmp_path, database_section, expected):
    set_database_time_zone(database)
    database.execute_sql(f"{SCHEMA} create table u as table t")
    catalog_path = tmp_path / "catalog.toml"
    sections = [build_table_section(name, "account_id", "n", "v") for name in "tu"]
    catalog_path.write_text("".join([CATALOG_HEADER, *sections, database_section]))
    [message] = check_catalog(database.dsn, catalog_path).errors
    assert message.startswith("database.timezone: ")
    assert expected in message


def test_closing_time_is_read_in_the_zone(database):
    set_database_time_zone(database)
    database.execute_sql(f"{ACCOUNTS_SCHEMA} alter table accounts add closed timestamp default '2026-07-01 17:00'")
    catalog_text = CATALOG_HEADER.replace('key = "id"', 'key = "id"\nclosed_at = "closed"')
    with Database.from_dsn(database.dsn).open_session() as session:
        with pytest.raises(OfframpError, match="closed_at in account has a timestamp without a zone"):
            find_account(session, parse_catalog(catalog_text), "1")
        account = find_account(session, parse_catalog(catalog_text + build_database_section(LOS_ANGELES)), "1")
    assert account.closed_at == datetime(2026, 7, 2, tzinfo=UTC)


def test_local_event_times_are_rejected_without_a_zone(database):
    set_database_time_zone(database)
    database.execute_sql(LOCAL_EVENTS_SCHEMA)
    with pytest.raises(OfframpError, match="ts in events has a timestamp without a zone"):
        WarehouseDriver(database).execute_run(datetime(2026, 1, 5, tzinfo=UTC))


@pytest.mark.parametrize(
    ("time_zone", "transition_day"),
    [
        (LOS_ANGELES, date(2026, 3, 8)),
        (LOS_ANGELES, date(2026, 11, 1)),
        # These two change their offset within an hour of 00:00 UTC, where one day's file ends.
        ("Asia/Jerusalem", date(2026, 3, 27)),
        ("Asia/Jerusalem", date(2026, 10, 25)),
    ],
)
def test_events_are_filed_by_utc_day_across_daylight_saving(database, time_zone, transition_day):
    start_day = transition_day - timedelta(days=2)
    local_start = datetime.fromisoformat(f"{start_day}T12:00")
    local_times = [local_start + timedelta(minutes=20 * index) for index in range(250)]
    database.execute_sql(LOCAL_EVENTS_SCHEMA)
    database.execute_sql("insert into events select 'web', t, t, t from unnest(%s::timestamp[]) t", [local_times])
    section = build_events_section(local_time="ts") + build_database_section(time_zone)
    driver, now = WarehouseDriver(database, start_day, section), local_start.replace(tzinfo=UTC)
    manifests = [driver.execute_run(now + timedelta(days=day_count)) for day_count in range(1, 7)]

    # A local time that is skipped or repeated has two possible instants. PostgreSQL takes the later.
    instants = [
        max(local_time.replace(tzinfo=ZoneInfo(time_zone), fold=fold).astimezone(UTC) for fold in (0, 1))
        for local_time in local_times
    ]
    exported = sorted(
        (row["id"], path.split("/")[2], row["ts"], row["received_at"], row["local_time"])
        for path, content in driver.files.items()
        for row in read_ndjson_rows(content)
    )
    assert exported == [
        (str(local_time), f"dt={instant.date()}", to_epoch_ms(instant), to_epoch_ms(instant), instant.isoformat())
        for local_time, instant in zip(local_times, instants, strict=True)
    ]
    assert manifests[0].timezone == time_zone


def test_condition_on_local_times_uses_the_index(database):
    database.execute_sql(f"{LOCAL_EVENTS_SCHEMA} insert into events values ('web', 'a', '2026-01-02', '2026-01-02')")
    driver = WarehouseDriver(database, section=build_events_section() + build_database_section(LOS_ANGELES))
    plan, _ = driver.plan_run(datetime(2026, 1, 5, tzinfo=UTC))
    assert plan.selection.time_zone == LOS_ANGELES
    database.execute_sql(f"alter database {database.name} set enable_seqscan = off")
    database.execute_sql("drop index events_app_id_received_at_idx")
    query_plan = database.query_rows(f"explain select {plan.selection.build_from_clause(plan.files[0].condition)}")
    assert any("Index Cond" in line and "ts >= '2026-01-01 16:00:00'" in line for (line,) in query_plan)
