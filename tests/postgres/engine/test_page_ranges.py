"""A full export that can start over splits large tables by their pages."""

import random

import pytest
from psycopg.conninfo import make_conninfo

from offramp.common.sizing import DataSize
from offramp.postgres.session import SnapshotLostError
from tests.support.drivers import ACCOUNTS_SCHEMA, build_table_section, plan_full_export

LIMIT = DataSize(row_count=4_000, byte_count=2**30)
SCHEMA = f"""
{ACCOUNTS_SCHEMA}
create table sites (id int primary key, account_id int);
insert into sites values (1, 1), (2, 2);
create table t (id uuid primary key, n int, account_id int, site_id int, note text);
insert into t select md5(n::text)::uuid, n, owner, owner, repeat('x', n % 90)
from generate_series(1, 20000) n, lateral (select case when {{}} then 1 else 2 end) account(owner);
"""
OTHER_ACCOUNT_ROWS = "select id, -n as n, 2 as account_id, 2 as site_id, note from t"
SITES_SECTION = build_table_section("sites", "id", "account_id")
COLUMNS = ("id", "n", "account_id", "site_id", "note")
DIRECT_SECTIONS = SITES_SECTION + build_table_section("t", *COLUMNS)
VIA_SECTIONS = SITES_SECTION + build_table_section("t", *COLUMNS, where=None, extra_toml='via = "site_id -> sites"')


def export_and_compare(database, sections, dsn=None, limit=LIMIT):
    """Assert that the export has exactly the account's rows within `limit`. Return whether it used page ranges."""
    with plan_full_export(dsn or database.dsn, sections, limit=limit, allows_page_ranges=True) as driver:
        export = driver.finish_export()
    expected_rows = database.query_rows("select n from t where account_id = 1 order by n")
    assert sorted((row["n"],) for row in export.read_json_rows("t")) == expected_rows
    assert export.manifest["consistent"]
    assert max(sum(part.row_counts) for part in driver.built_parts) <= limit.row_count
    return driver.plan.has_page_ranges


@pytest.mark.parametrize("seed", range(4))
def test_parts_hold_each_row_once(database, seed):
    rng = random.Random(seed)
    database.execute_sql(SCHEMA.format(rng.choice(["n % 4 > 0", "n < 6000 or n > 15000", "n > 9000"])))
    start = rng.randrange(20_000)
    database.execute_sql(f"delete from t where n between {start} and {start + 3000}")
    database.execute_sql("vacuum analyze t")
    database.execute_sql(f"update t set note = null where n % {rng.randrange(2, 9)} = 0")
    assert export_and_compare(database, VIA_SECTIONS if seed % 2 else DIRECT_SECTIONS)


def test_key_ranges_are_used_where_pages_are_too_coarse_or_unreadable(database):
    database.execute_sql(SCHEMA.format("n % 4 > 0"))
    assert not export_and_compare(database, DIRECT_SECTIONS, limit=DataSize(1_000, 2**30))
    role = f"{database.name}_reader"
    database.execute_sql(
        f"create role {role}; grant select on accounts, sites to {role}; "
        f"grant select ({', '.join(COLUMNS)}) on t to {role}"
    )
    assert not export_and_compare(database, DIRECT_SECTIONS, make_conninfo(database.dsn, options=f"-c role={role}"))


def test_key_ranges_are_used_where_an_index_serves_a_small_account(database):
    database.execute_sql(
        f"{SCHEMA.format('n < 5000')} insert into t select gen_random_uuid(), 0, 2 from generate_series(1, 50000);"
        "create index on t (account_id, id); analyze t"
    )
    assert not export_and_compare(database, DIRECT_SECTIONS)


@pytest.mark.parametrize("sections", [DIRECT_SECTIONS, VIA_SECTIONS], ids=["pages", "locations"])
def test_page_ranges_are_never_read_in_a_newer_snapshot(database, sections):
    database.execute_sql(SCHEMA.format("true"))
    with plan_full_export(database.dsn, sections, limit=LIMIT, allows_page_ranges=True) as driver:
        driver.build_parts(1)
    with pytest.raises(SnapshotLostError):
        driver.build_parts()


def test_parts_do_not_repeat_the_join_of_a_scope(database):
    database.execute_sql(SCHEMA.format("n % 4 > 0"))
    with (
        plan_full_export(database.dsn, VIA_SECTIONS, limit=LIMIT, allows_page_ranges=True) as driver,
        database.open_connection() as connection,
    ):
        driver.build_parts(1)
        connection.execute("update t set site_id = 3 - site_id; commit; lock table sites")
        export = driver.finish_export()
    assert sorted(row["n"] for row in export.read_json_rows("t")) == [n for n in range(1, 20_001) if n % 4]
    assert export.manifest["consistent"]


@pytest.mark.parametrize("statement", ["vacuum full t", "cluster t using t_pkey"])
def test_locations_are_not_read_after_a_rewrite(database, statement):
    database.execute_sql(SCHEMA.format("n % 4 > 0"))
    with plan_full_export(database.dsn, VIA_SECTIONS, limit=LIMIT, allows_page_ranges=True) as driver:
        database.execute_sql(statement)
        with pytest.raises(SnapshotLostError):
            driver.build_parts(1)


def test_lists_of_wide_rows_stay_within_the_byte_limit(database):
    database.execute_sql(
        SCHEMA.format("n <= 2500") + "update t set note = repeat('y', 20000) where n % 2 = 0 and n <= 2500"
    )
    limit = DataSize(250_000, 2**22)
    with plan_full_export(database.dsn, VIA_SECTIONS, limit=limit, allows_page_ranges=True) as driver:
        export = driver.finish_export()
    assert len(export.read_json_rows("t")) == 2_500
    assert len(driver.plan.parts) > 1_250 * 20_000 // limit.byte_count


def test_locations_are_not_read_from_a_table_that_inherits_after_the_snapshot(database):
    database.execute_sql(
        f"{SCHEMA.format('n % 4 > 0')} create schema staging; create table staging.child (like t);"
        f"insert into staging.child {OTHER_ACCOUNT_ROWS}"
    )
    with plan_full_export(database.dsn, VIA_SECTIONS, limit=LIMIT, allows_page_ranges=True) as driver:
        database.execute_sql("alter table staging.child inherit t")
        export = driver.finish_export()
    assert sorted(row["n"] for row in export.read_json_rows("t")) == [n for n in range(1, 20_001) if n % 4]


@pytest.mark.parametrize("is_rewrite_detected", [True, False])
def test_locations_are_not_read_after_the_schemas_were_swapped(database, monkeypatch, is_rewrite_detected):
    if not is_rewrite_detected:  # as if the schemas were swapped back during the read, which no lock prevents
        monkeypatch.setattr("offramp.postgres.session.REWRITE_PRECHECK_QUERY", "select where false")
    database.execute_sql(
        f"{SCHEMA.format('n % 4 > 0')} create schema staging; create table staging.t as {OTHER_ACCOUNT_ROWS};"
        "create table staging.accounts as table accounts; create table staging.sites as table sites"
    )
    with plan_full_export(database.dsn, VIA_SECTIONS, limit=LIMIT, allows_page_ranges=True) as driver:
        database.execute_sql("alter schema public rename to previous; alter schema staging rename to public")
        with pytest.raises(SnapshotLostError):
            driver.build_parts(1)
