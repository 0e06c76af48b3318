"""Change detection, ranges and tasks of the table engine, on PostgreSQL."""

import pytest

from offramp.common.sizing import DataSize
from offramp.engine.warehouse.plan import RunPlan
from offramp.engine.warehouse.table_plan import TABLE_FILE_LIMIT
from offramp.errors import Code, OfframpError
from offramp.postgres.database import Database as EngineDatabase
from offramp.postgres.session import SnapshotLostError
from offramp_cli.local.postgres import run_embedded_postgres
from tests.support.drivers import ACCOUNTS_SCHEMA, build_table_section
from tests.support.polling import wait_until
from tests.support.postgres import Database
from tests.support.table_driver import TableDriver, parse_table_catalog

ITEMS_SCHEMA = f"""
{ACCOUNTS_SCHEMA}
create type state as enum ('open', 'closed');
create table items (id int primary key, account_id int, name text, state state default 'open', secret text);
insert into items select n, 1, 'item ' || n from generate_series(1, 100) n;
insert into items select n, 2, 'theirs' from generate_series(101, 110) n;
create view item_view as select id, account_id, name, state from items;
"""
ITEMS_SECTION = build_table_section("items", "id", "name", "state")
BOTH_SECTIONS = ITEMS_SECTION + build_table_section("item_view", "id", "name", "state")


@pytest.fixture
def start_export(database, tmp_path):
    """Return a function that creates a schema and runs the first export of it."""

    def start_export(schema, sections, **options):
        database.execute_sql(schema)
        driver = TableDriver(database.dsn, sections, tmp_path, **options)
        driver.execute_run()
        return driver

    return start_export


def list_row_counts(driver, name="items"):
    return [file.row_count for file in driver.published[name].files]


def test_only_changed_ranges_are_read_and_written(database, start_export):
    driver = start_export(ITEMS_SCHEMA, BOTH_SECTIONS)
    first_entries = driver.published
    assert list_row_counts(driver) == list_row_counts(driver, "item_view") == [10] * 10
    assert [table.version_context is not None for table in driver.ledger.tables.values()] == [True, False]

    database.execute_sql("update items set name = 'changed' where account_id = 2")
    entries = driver.execute_run()
    assert driver.plan.task_count == 0
    assert entries == {name: entry.copy_with_changes(is_changed=False) for name, entry in first_entries.items()}

    database.execute_sql("update items set name = 'changed' where id = 15; delete from items where id = 77")
    for name, entry in driver.execute_run().items():
        assert (entry.version, entry.row_count) == (first_entries[name].version + 1, 99)
        assert [index for index, file in enumerate(entry.files) if file != first_entries[name].files[index]] == [1, 7]
        assert driver.read_values(name, "name").count("changed") == 1
    assert sum(len(read.range_indexes) for task in driver.plan.tasks for read in task) == 4


def test_new_row_versions_with_equal_content_write_nothing(database, start_export):
    driver = start_export(ITEMS_SCHEMA, ITEMS_SECTION)
    changed_at = driver.ledger.tables["items"].changed_at
    for sql in ("update items set secret = 'new'", "vacuum full items", "alter type state add value 'late'"):
        database.execute_sql(sql)
        assert not driver.execute_run()["items"].is_changed
        assert driver.plan.task_count > 0 and driver.written_files == []
        database.execute_sql("vacuum freeze")
        driver.execute_run()
        assert driver.plan.task_count == 0
    assert driver.ledger.tables["items"].changed_at == changed_at


HIDDEN_CHANGES = {
    "enum in an array": (
        "create type state as enum ('a'); create table items as select 1 account_id, '{a}'::state[] as value",
        "alter type state rename value 'a' to 'b'",
        '["b"]',
    ),
    "composite member": (
        "create type pair as (a int); create table items as select 1 account_id, row(1)::pair as value",
        "alter type pair rename attribute a to b",
        '{"b":1}',
    ),
    "column added again with a default": (
        "create table items as select 1 account_id, 'a' as value",
        "alter table items drop value; alter table items add value text default 'b'",
        "b",
    ),
    "columns swapped": (
        "create table items as select 1 account_id, 'a' as value, 'b' as other",
        "alter table items rename value to old; alter table items rename other to value",
        "b",
    ),
    "tables swapped": (
        "create table items as select 1 account_id, 'a' as value;"
        "create table next as select 1 account_id, 'b' as value",
        "drop table items; alter table next rename to items",
        "b",
    ),
    "partition altered while detached": (
        "create table items (account_id int, value text) partition by list (account_id);"
        "create table part partition of items default; insert into items values (1, 'a')",
        "alter table items detach partition part; alter table part drop value;"
        "alter table part add value text default 'b'; alter table items attach partition part default",
        "b",
    ),
    "object name": (
        "create table a (); create table items as select 1 account_id, 'a'::regclass as value",
        "alter table a rename to b",
        "b",
    ),
}


@pytest.mark.parametrize(("schema", "change", "expected_value"), HIDDEN_CHANGES.values(), ids=HIDDEN_CHANGES)
def test_text_that_changes_without_a_new_row_version(database, start_export, schema, change, expected_value):
    driver = start_export(ACCOUNTS_SCHEMA + schema, build_table_section("items", "value"))
    database.execute_sql(change)
    driver.execute_run()
    assert driver.read_values("items", "value") == [expected_value]


def test_scope_change_and_rewrite_that_puts_another_row_at_the_same_location(database, start_export):
    schema = f"""{ACCOUNTS_SCHEMA}
        create table folders (id int primary key, account_id int); insert into folders values (1, 1), (2, 2);
        create table items (name text, folder_id int references folders); insert into items values ('a', 1), ('b', 2);
        create index reversed on items (name desc)"""
    where = "folder_id in (select f.id from folders f where f.account_id = :account)"
    driver = start_export(schema, build_table_section("items", "name", where=where))
    database.execute_sql("update folders set account_id = 3 - account_id; cluster items using reversed")
    driver.execute_run()
    assert driver.read_values("items", "name") == ["b"]


def test_scope_with_a_subquery_is_evaluated_once_for_each_worker(start_export):
    schema = f"""{ITEMS_SCHEMA} create table notes (id int primary key, item_id int references items);
        insert into notes select n, 1 + n % 110 from generate_series(1, 220) n"""
    section = build_table_section("notes", "id", where=None, extra_toml='via = "item_id -> items"')
    driver = start_export(schema, ITEMS_SECTION + section)
    table_names = [driver.plan.tables[read.table_index].name for task in driver.plan.tasks for read in task]
    assert (table_names.count("items"), table_names.count("notes")) == (5, 3)
    assert list_row_counts(driver, "notes") == [10] * 20
    driver.execute_run()
    assert driver.plan.task_count == 0


def test_new_partition_does_not_cause_a_read(database, start_export):
    schema = f"""{ACCOUNTS_SCHEMA}
        create table items (id int, account_id int) partition by range (id);
        create table first partition of items for values from (0) to (10); insert into items values (1, 1)"""
    driver = start_export(schema, build_table_section("items", "id"))
    database.execute_sql("create table second partition of items for values from (10) to (20)")
    driver.execute_run()
    assert driver.plan.task_count == 0


def test_role_with_column_grants_compares_content(database, tmp_path):
    role, dsn = database.create_role()
    database.execute_sql(f"{ITEMS_SCHEMA} grant select (id, account_id, name, state) on items to {role}")
    driver = TableDriver(dsn, ITEMS_SECTION, tmp_path)
    driver.execute_run()
    assert driver.ledger.tables["items"].version_context is None
    database.execute_sql(f"grant select (ctid, xmin, tableoid) on items to {role}")
    assert not driver.execute_run()["items"].is_changed
    assert driver.ledger.tables["items"].version_context is not None


def test_ranges_are_split_and_merged(database, start_export):
    driver = start_export(ITEMS_SCHEMA, ITEMS_SECTION)
    database.execute_sql("insert into items select n, 1 from generate_series(201, 225) n")
    driver.execute_run()
    assert [file.row_count for file in driver.written_files] == [10, 10, 10, 5]
    database.execute_sql("delete from items where id <= 20 or id between 31 and 70 and id % 5 <> 0")
    driver.execute_run()
    assert list_row_counts(driver) == [10, 8, 10, 10, 10, 10, 10, 5]
    assert [file.row_count for file in driver.written_files] == [8]
    database.execute_sql("insert into items values (-1, 1); truncate items")
    assert driver.execute_run()["items"].files == [] == driver.read_rows("items")


KEY_CASES = {
    "random uuid": ("md5(n::text)::uuid", "primary key (id)", "created_at"),
    "random integer": ("hashint4(n)", "primary key (id)", "created_at"),
    "serial": ("n", "primary key (id)", "id"),
    "serial within the account": ("n", "primary key (account_id, id)", "id"),
}


@pytest.mark.long
@pytest.mark.parametrize(("id_sql", "constraint", "expected_column"), KEY_CASES.values(), ids=KEY_CASES)
def test_new_rows_rewrite_only_the_last_file(database, start_export, id_sql, constraint, expected_column):
    rows_sql = f"select {id_sql} id, 1 account_id, to_timestamp(n) created_at from generate_series({{}}) n"
    schema = f"{ACCOUNTS_SCHEMA} create table items as {rows_sql.format('1, 100')}; alter table items add {constraint}"
    driver = start_export(schema, build_table_section("items", "id", "account_id", "created_at"))
    assert driver.ledger.tables["items"].key.column_name == expected_column
    database.execute_sql(f"insert into items {rows_sql.format('101, 108')}")
    driver.execute_run()
    assert [file.row_count for file in driver.written_files] == [18]


def test_required_time_is_preferred_to_a_random_key(database, start_export):
    rows_sql = "select md5(n::text)::uuid, 1, date '2026-01-01' + n from generate_series({}) n"
    schema = f"""{ACCOUNTS_SCHEMA} create table items (id uuid primary key, account_id int, sent_on date not null);
        insert into items {rows_sql.format("1, 50")}"""
    driver = start_export(schema, build_table_section("items", "id", "sent_on"))
    database.execute_sql(f"insert into items {rows_sql.format('51, 58')}")
    driver.execute_run()
    assert [file.row_count for file in driver.written_files] == [18]


@pytest.mark.parametrize("repeated_time_sql", ["null", "to_timestamp(1e6)", "to_timestamp(0)"])
def test_sample_rejects_a_key_with_many_equal_values(start_export, repeated_time_sql):
    schema = f"""{ACCOUNTS_SCHEMA} create table items as select 1 account_id, n as number,
        case when n <= 2500 then to_timestamp(n) else {repeated_time_sql} end created_at
        from generate_series(1, 13000) n"""
    driver = start_export(schema, build_table_section("items", "number", "created_at"), limit=DataSize(4000, 2**30))
    assert max(list_row_counts(driver)) < 4000
    assert driver.read_values("items", "number") == list(range(1, 13001))


def test_key_with_many_equal_values_is_replaced(database, start_export):
    schema = f"""{ACCOUNTS_SCHEMA} create table items as
        select 1 account_id, to_timestamp(n) created_at, n::float8 amount, n as hidden_id
        from generate_series(1, 50) n"""
    driver = start_export(schema, build_table_section("items", "created_at", "amount"))
    database.execute_sql("insert into items select 1, null, n, n from generate_series(51, 150) n")
    driver.execute_run()
    # The ledger would store values of hidden_id.
    assert driver.ledger.tables["items"].key.column_name is None
    assert max(list_row_counts(driver)) <= 20
    assert driver.read_values("items", "amount") == list(range(1, 151))


@pytest.mark.long
@pytest.mark.parametrize("constraint", ["primary key (id)", "check (id > 0)"])
def test_large_table_is_split_by_a_sample(start_export, constraint):
    schema = f"""{ACCOUNTS_SCHEMA} create table items (id int, account_id int, {constraint});
        insert into items select generate_series(1, 20000), 1"""
    driver = start_export(schema, build_table_section("items", "id"), limit=DataSize(8000, 2**30))
    assert all(3000 < row_count < 5000 for row_count in list_row_counts(driver)[:-1])
    assert driver.read_values("items", "id") == list(range(1, 20001))
    driver.execute_run()
    assert driver.plan.task_count == 0


@pytest.mark.long
def test_bounds_are_replaced_when_the_sort_order_of_text_changes(database, start_export):
    names = [f"{letter}{number}" for letter in "aéñ€" for number in range(10)]
    schema = f"""{ACCOUNTS_SCHEMA} create table items (name text collate "C" primary key, account_id int);
        insert into items select unnest(array{names}), 1"""
    driver = start_export(schema, build_table_section("items", "name"))
    assert driver.ledger.tables["items"].bounds == ["é0", "ñ0", "€0"]
    # The embedded server has no other collation, but in this encoding "€" precedes "é".
    restored = Database(database.server, f"{database.name}_restored")
    database.execute_sql(f"create database {restored.name} template template0 encoding 'WIN1252' locale 'C'")
    restored.execute_sql(schema)
    driver.database = EngineDatabase.from_dsn(restored.dsn)
    driver.execute_run()
    assert driver.read_values("items", "name") == names
    driver.execute_run()
    assert driver.plan.task_count == 0


@pytest.mark.parametrize(
    "id_sql",
    [
        "gen_random_uuid()",
        "row_number() over (order by md5(id || now()::text))",
        "md5(id || current_timestamp::text)",
    ],
)
def test_view_whose_key_differs_between_scans_has_each_row_once(database, start_export, id_sql):
    schema = f"""{ITEMS_SCHEMA} create view inner_view as select {id_sql} as id, account_id, name from items;
        create view computed as select * from inner_view"""
    driver = start_export(schema, build_table_section("computed", "id", "name"))
    expected_names = sorted(f"item {number}" for number in range(1, 101))
    assert driver.read_values("computed", "name") == expected_names
    database.execute_sql("delete from items where id = 1")
    driver.execute_run()
    assert driver.read_values("computed", "name") == expected_names[1:]


def test_view_with_a_stored_key_and_a_clock_column_is_read_in_parallel(start_export):
    schema = f"{ITEMS_SCHEMA} create view computed as select id, account_id, now() as read_at from items"
    assert start_export(schema, build_table_section("computed", "id", "read_at")).plan.task_count > 1


def test_wide_rows_are_split_by_size(database, start_export):
    driver = start_export(ITEMS_SCHEMA, BOTH_SECTIONS, limit=DataSize(1000, 2**21))
    database.execute_sql("update items set name = repeat(id || 'x', 4500000 / id / id) where id in (1, 2, 3, 50)")
    driver.execute_run()
    for name in ("items", "item_view"):
        assert list_row_counts(driver, name)[:2] == [1, 1]
        names_by_id = {row["id"]: row["name"] for row in driver.read_rows(name)}
        assert names_by_id == dict(database.query_rows("select id, name from items where account_id = 1"))


@pytest.mark.long
def test_fifty_small_tables_are_one_task(start_export):
    names = [f"table_{number}" for number in range(50)]
    schema = "".join(f"create table {name} as select 1 account_id, generate_series(1, 500) id;" for name in names)
    sections = "".join(build_table_section(name, "id") for name in names)
    driver = start_export(ACCOUNTS_SCHEMA + schema, sections, limit=TABLE_FILE_LIMIT)
    assert (driver.plan.task_count, len(driver.written_files)) == (1, 50)


@pytest.mark.parametrize("sql", ["truncate items", "alter type state rename value 'open' to 'new'"])
def test_change_that_the_snapshot_does_not_hide_ends_the_attempt(database, tmp_path, sql):
    database.execute_sql(ITEMS_SCHEMA)
    driver = TableDriver(database.dsn, ITEMS_SECTION, tmp_path)
    with driver.plan_run():
        database.execute_sql(sql)
        with pytest.raises(SnapshotLostError):
            driver.build_task(0)


def test_only_errors_of_selected_tables_and_their_parents_fail_a_run(database, start_export):
    schema = f"{ITEMS_SCHEMA} create table notes (item_id int references items); create table other (account_id int)"
    sections = ITEMS_SECTION + build_table_section("other", "account_id")
    sections += build_table_section("notes", "item_id", where=None, extra_toml='via = "item_id -> items"')
    driver = start_export(schema, sections)
    assert driver.plan.drift_count == 2
    warehouse = driver.catalog.warehouse.model_copy(update={"tables": ("notes",)})
    driver.catalog = driver.catalog.model_copy(update={"warehouse": warehouse})
    database.execute_sql("drop table other")
    assert list(driver.execute_run()) == ["notes"]
    database.execute_sql("alter table items drop account_id cascade; alter table notes add account_id int")
    with pytest.raises(OfframpError, match=r"tables\.items"):
        driver.execute_run()


def test_scope_that_could_leak_is_rejected(database, start_export):
    driver = start_export(f"{ITEMS_SCHEMA} create table tags (name text, account_id int)", ITEMS_SECTION)
    where = "name in (select t.name from tags t where t.account_id = :account)"
    driver.catalog = parse_table_catalog(build_table_section("items", "id", where=where))
    with pytest.raises(OfframpError) as error:
        driver.execute_run()
    assert error.value.code is Code.CATALOG_INVALID


def test_table_plan_is_not_a_valid_event_plan(start_export):
    driver = start_export(ITEMS_SCHEMA, ITEMS_SECTION)
    with pytest.raises(ValueError, match="version"):
        RunPlan.model_validate(driver.plan.model_dump() | {"run": driver.plan.run_id, "completeThrough": None})


@pytest.mark.long
@pytest.mark.parametrize("version", [16, 18])
def test_row_versions_on_a_replica_are_trusted_until_it_restarts(tmp_path, version):
    with run_embedded_postgres(version=version) as server:
        primary = Database.create_database(server)
        primary.execute_sql(ITEMS_SCHEMA)
        with server.run_standby() as standby:
            replica = Database(standby, primary.name)
            driver = TableDriver(replica.dsn, ITEMS_SECTION, tmp_path)
            driver.execute_run()
            primary.execute_sql("update items set name = 'changed' where id = 1")
            wait_until(lambda: replica.query_value("select name = 'changed' from items where id = 1"))
            driver.execute_run()
            assert (driver.plan.task_count, len(driver.written_files)) == (1, 1)
            standby.restart_server()
            driver.database = EngineDatabase.from_dsn(replica.dsn)
            driver.execute_run()
            assert (driver.plan.task_count, len(driver.written_files)) == (5, 0)
