"""The manifest says `consistent: true` only if all parts were read from one state of the database."""

import pytest

from offramp.common.sizing import DataSize
from offramp.errors import Code, OfframpError
from offramp.postgres.database import Database
from tests.support.drivers import ACCOUNTS_SCHEMA, build_table_section, plan_full_export

SMALL_PART_LIMIT = DataSize(row_count=100, byte_count=2**30)
SELECT_ROWS = "select 1, n, 10 from generate_series(1, 400) n"
PLAIN_SCHEMA = f"""{ACCOUNTS_SCHEMA} create table t (account_id int, n int primary key, amount int);
    insert into t {SELECT_ROWS};"""
KEYLESS_SCHEMA = PLAIN_SCHEMA.replace(" primary key, amount", ", amount")
PARTITIONED_SCHEMA = f"""{ACCOUNTS_SCHEMA}
    create table t (account_id int, n int primary key, amount int) partition by range (n);
    create table low partition of t for values from (0) to (200);
    create table high partition of t for values from (200) to (1000) partition by range (n);
    create table highest partition of high for values from (200) to (1000); insert into t {SELECT_ROWS};"""
INHERITED_SCHEMA = f"{PLAIN_SCHEMA} create table child () inherits (t); insert into child values (1, 500, 10);"
SWAP_SCHEMAS = "alter schema public rename to previous; alter schema staging rename to public"
CREATE_VIEW = "create view w as select n as id, * from t;"


def plan_small_parts(database, name="t"):
    return plan_full_export(database.dsn, build_table_section(name, "n", "amount"), limit=SMALL_PART_LIMIT)


@pytest.mark.parametrize(
    "change",
    [
        "update t set amount = amount + case n when 1 then -5 else 5 end where n in (1, 400)",
        "delete from t where n > 300; insert into t values (1, 900, 1)",
        "alter table t add column later text",
        "create index on t (amount)",
        "reindex table t",
        "create table newer partition of t for values from (1000) to (2000); insert into t values (1, 1500, 1)",
    ],
)
def test_snapshot_hides_concurrent_change(database, change):
    database.execute_sql(PARTITIONED_SCHEMA)
    with plan_small_parts(database) as driver:
        driver.build_parts(1)
        database.execute_sql(change)
        export = driver.finish_export()
    assert export.manifest["consistent"]
    assert sorted((row["n"], row["amount"]) for row in export.read_json_rows("t")) == [(n, 10) for n in range(1, 401)]


@pytest.mark.parametrize("through_view", [False, True])
@pytest.mark.parametrize(
    ("schema", "change"),
    [
        (PLAIN_SCHEMA, "truncate t"),
        (PLAIN_SCHEMA, f"truncate t; insert into t {SELECT_ROWS}"),
        (PLAIN_SCHEMA, "alter table t add column r float default random()"),
        (PARTITIONED_SCHEMA, "truncate highest"),
        (PARTITIONED_SCHEMA, "alter table t detach partition high"),
        (PARTITIONED_SCHEMA, "alter table high detach partition highest"),
        (PARTITIONED_SCHEMA, "drop table highest"),
        (INHERITED_SCHEMA, "alter table child no inherit t"),
        (INHERITED_SCHEMA, "drop table child"),
    ],
    ids=lambda value: value[:45] if ACCOUNTS_SCHEMA not in value else "",
)
def test_change_that_breaks_snapshot_is_detected(database, schema, change, through_view):
    database.execute_sql(schema + CREATE_VIEW)
    name = "w" if through_view else "t"
    with plan_small_parts(database, name) as driver:
        driver.build_parts(1)
        database.execute_sql(change)
        export = driver.finish_export()
    # The rewrite check detects the change, not only the comparison with the planned row count.
    assert not all(part.consistent for part in driver.built_parts)
    assert not export.manifest["consistent"]
    exported_keys = [row["n"] for row in export.read_json_rows(name)]
    assert len(exported_keys) == len(set(exported_keys))
    assert set(exported_keys) >= {n for (n,) in database.query_rows("select n from t")}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (
            "t",
            "drop view v; alter table t add b int; update t set b = amount;"
            "alter table t drop amount; alter table t rename b to amount",
        ),
        ("t", "update t set spare = amount; alter table t rename amount to old; alter table t rename spare to amount"),
        ("v", "update t set spare = amount; create or replace view v as select account_id, n, spare as amount from t"),
        ("v", "update t set spare = amount; drop view v; create view v as select account_id, n, spare amount from t"),
    ],
    ids=["new column", "renamed column", "replaced view", "new view"],
)
def test_column_swap_is_detected(database, name, change):
    database.execute_sql(
        f"{PLAIN_SCHEMA} alter table t add spare int; create view v as select account_id, n, amount from t"
    )
    with plan_small_parts(database, name) as driver:
        driver.build_parts(1)
        database.execute_sql(change)
        export = driver.finish_export()
    assert not export.manifest["consistent"]
    assert [row["amount"] for row in export.read_json_rows(name)] == [10] * 400


@pytest.mark.parametrize(
    "change",
    [
        "alter table t alter amount set not null",
        "begin; create or replace view w as select 0 as id, * from t; alter table t rename amount to old; rollback",
    ],
)
def test_migration_without_swap_keeps_snapshot(database, change):
    database.execute_sql(PLAIN_SCHEMA + CREATE_VIEW)
    with plan_small_parts(database, "w") as driver:
        database.execute_sql(change)
        assert driver.finish_export().manifest["consistent"]


def test_table_swap_is_detected(database):
    database.execute_sql(f"{PLAIN_SCHEMA} create table other as select account_id, n, 99 as amount from t")
    with plan_small_parts(database) as driver:
        driver.build_parts(1)
        database.execute_sql("alter table t rename to old; alter table other rename to t")
        assert not driver.finish_export().manifest["consistent"]


@pytest.mark.parametrize(
    ("change", "is_consistent"), [(SWAP_SCHEMAS, False), ("grant create on schema public to public", True)]
)
def test_schema_swap_is_detected(database, change, is_consistent):
    database.execute_sql(
        f"{PLAIN_SCHEMA} create schema staging; create table staging.t as select account_id, n, 99 as amount from t"
    )
    with plan_small_parts(database) as driver:
        driver.build_parts(1)
        database.execute_sql(change)
        assert driver.finish_export().manifest["consistent"] is is_consistent


def test_truncate_between_snapshot_and_plan_is_detected(database):
    database.execute_sql(PLAIN_SCHEMA)
    source = Database.from_dsn(database.dsn)
    with source.open_snapshot_holder() as holder:
        database.execute_sql(f"truncate t; insert into t {SELECT_ROWS}")
        with source.open_session(holder.snapshot) as session:
            assert session.query_rows("select count(*) from t", "t") == [(400,)]
            assert not session.consistent


@pytest.mark.parametrize("schema", [PLAIN_SCHEMA, KEYLESS_SCHEMA], ids=["key", "no key"])
def test_export_continues_without_holder_and_has_each_unchanged_row_once(database, schema):
    database.execute_sql(schema)
    with plan_small_parts(database) as driver:
        driver.build_parts(2)
        database.execute_sql("select pg_terminate_backend(%s, 5000)", [driver.holder.backend_pid])
        assert not driver.holder.can_hold_snapshot()
        database.execute_sql(
            "delete from t where n % 3 = 0; insert into t select 1, -n, 0 from generate_series(1, 50) n"
        )
        database.execute_sql("vacuum full t")
        export = driver.finish_export()
    assert not export.manifest["consistent"]
    assert sorted(row["n"] for row in export.read_json_rows("t") if row["n"] > 0 and row["n"] % 3) == [
        n for n in range(1, 401) if n % 3
    ]


def test_identical_rows_keep_their_count_when_the_table_is_rewritten(database):
    database.execute_sql(
        f"{ACCOUNTS_SCHEMA} create table t as select 1 + n % 2 as account_id, 1 as n, 10 as amount "
        "from generate_series(1, 800) n"
    )
    with plan_small_parts(database) as driver:
        driver.build_parts(2)
        database.execute_sql("delete from t where account_id = 2")
        database.execute_sql("vacuum full t")
        export = driver.finish_export()
    assert not export.manifest["consistent"]
    assert (len(export.read_json_rows("t")), len(export.manifest["parts"])) == (400, 5)


def test_other_snapshot_with_same_name_is_not_imported(database):
    source = Database.from_dsn(database.dsn)
    with source.open_snapshot_holder() as holder, source.open_session(holder.snapshot.split()[0] + " 123") as session:
        assert not session.consistent


def test_holder_releases_snapshot_after_max_age(database, monkeypatch):
    with Database.from_dsn(database.dsn).open_snapshot_holder() as holder:
        assert holder.can_hold_snapshot()
        monkeypatch.setattr("offramp.postgres.session.MAX_SNAPSHOT_SECONDS", 0)
        assert not holder.can_hold_snapshot()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("drop table t", 'relation "public.t" does not exist'),
        ("alter table t alter amount type text", "type of amount"),
    ],
)
def test_incompatible_schema_change_fails_export(database, change, expected):
    database.execute_sql(PLAIN_SCHEMA)
    with plan_small_parts(database) as driver:
        database.execute_sql(change)
        with pytest.raises(OfframpError, match=expected) as raised:
            driver.finish_export()
    assert raised.value.code is Code.SCHEMA_MISMATCH


def test_reader_is_terminated_when_it_blocks_migration(database):
    database.execute_sql(PLAIN_SCHEMA)
    with Database.from_dsn(database.dsn).open_session() as session:
        session.connection.execute("select from t")
        database.execute_sql("set lock_timeout = '30s'; alter table t add column later int")
        with pytest.raises(OfframpError, match="was blocking a migration") as raised:
            session.query_rows("select 1", "t")
    assert raised.value.is_retryable


def test_no_lock_is_held_between_reads(database):
    database.execute_sql(PLAIN_SCHEMA)
    with Database.from_dsn(database.dsn).open_session() as session:
        session.query_rows("select count(*) from t", "t")
        assert database.query_value("select count(*) from pg_locks where relation = 't'::regclass") == 0
