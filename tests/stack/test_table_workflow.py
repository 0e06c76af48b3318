"""Tables through the deployed workflow, with the functions' roles enforced."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pyarrow as pa
import pytest
from deltalake import DeltaTable, QueryBuilder

from offramp.engine.warehouse.paths import get_table_directory
from tests.support.delta import connect_delta_duckdb, read_with_duckdb
from tests.support.minio import ROOT_PASSWORD, ROOT_USER
from tests.support.postgres import Database
from tests.support.service import assert_success
from tests.support.stack import start_stack
from tests.support.table_exports import CATALOG, EVENTS_SECTION, SCHEMA, TABLE_NAMES, TableAccount, sort_rows

pytestmark = pytest.mark.long

SMALL_TABLE_NAMES = [f"small_{index}" for index in range(50)]


@pytest.fixture(scope="module")
def product_database(postgres):
    database = Database.create_database(postgres)
    database.execute_sql(SCHEMA)
    for name in SMALL_TABLE_NAMES:
        database.execute_sql(f"create table {name} (id serial primary key, account_id int)")
    return database


@pytest.fixture(scope="module")
def table_stack(product_database, tmp_path_factory):
    sections = [
        f'[tables.{name}]\nwhere = "account_id = :account"\ncolumns = ["id", "account_id"]\n'
        for name in SMALL_TABLE_NAMES
    ]
    catalog = CATALOG.replace(json.dumps(TABLE_NAMES), json.dumps(TABLE_NAMES + SMALL_TABLE_NAMES))
    catalog_path = tmp_path_factory.mktemp("catalog") / "catalog.toml"
    catalog_path.write_text(catalog + "".join(sections) + EVENTS_SECTION)
    with start_stack(product_database.dsn, catalog_path) as stack:
        yield stack


@pytest.fixture
def account(table_stack, product_database):
    return TableAccount.create_with_rows(table_stack, product_database)


def deliver_tables(account, customer, table_names=TABLE_NAMES):
    account.select_tables(
        table_names, destination=customer.build_destination(folder="exports"), secretAccessKey=customer.secret
    )


def read_bucket(minio, customer, table_names=TABLE_NAMES):
    """Map each table to its sorted rows, read in place. DuckDB and delta-rs must agree."""
    duckdb = connect_delta_duckdb()
    duckdb.execute(
        f"CREATE SECRET (TYPE s3, KEY_ID '{ROOT_USER}', SECRET '{ROOT_PASSWORD}', ENDPOINT '{minio.address}', "
        "REGION 'us-east-1', URL_STYLE 'path', USE_SSL false)"
    )
    options = {
        "endpoint": minio.endpoint,
        "access_key_id": ROOT_USER,
        "secret_access_key": ROOT_PASSWORD,
        "region": "us-east-1",
        "allow_http": "true",
    }
    rows_by_table = {}
    for name in table_names:
        url = f"s3://{customer.bucket}/exports/{get_table_directory(name)}"
        query = QueryBuilder().register("source", DeltaTable(url, storage_options=options))
        rows_by_table[name] = sort_rows(pa.table(query.execute("SELECT * FROM source").read_all()).to_pylist())
        assert sort_rows(read_with_duckdb(url, duckdb)) == rows_by_table[name]
    return rows_by_table


def count_invocations(stack, function_name, run):
    return sum("Step ended" in line and run["id"] in line for line in stack.logs(function_name))


def test_a_bucket_with_only_put_object_has_the_current_rows_after_every_change_of_the_export(account, minio):
    first_customer, second_customer = minio.create_customer(), minio.create_customer()

    def update_rows_and_check_bucket(customer):
        account.delete_first_item()
        account.add_items(2)
        account.run_export()
        assert read_bucket(minio, customer) == account.query_tables()

    for customer in (first_customer, first_customer, second_customer, first_customer):
        deliver_tables(account, customer)
        update_rows_and_check_bucket(customer)
    assert_success(account.send_request("DELETE", "/warehouse"))
    deliver_tables(account, first_customer)
    update_rows_and_check_bucket(first_customer)

    # The run fails before its log entry, and then after it.
    for denied_pattern, shows_change in (("tables/*/_delta_log/*", False), ("runs/*", True)):
        rows_before = account.query_tables()
        account.delete_first_item()
        with minio.deny_uploads(first_customer, f"exports/{denied_pattern}"):
            assert account.complete_runs()[0]["error"]["storeCode"] == "AccessDenied"
        assert read_bucket(minio, first_customer) == (account.query_tables() if shows_change else rows_before)
        update_rows_and_check_bucket(first_customer)
    update_rows_and_check_bucket(first_customer)


def test_50_small_tables_take_one_invocation(table_stack, account, minio):
    for name in SMALL_TABLE_NAMES:
        account.database.execute_sql(
            f"insert into {name} (account_id) select {account.id} from generate_series(1, 100)"
        )
    account.database.execute_sql("delete from events")
    customer = minio.create_customer()
    deliver_tables(account, customer, SMALL_TABLE_NAMES)
    run = account.run_export()
    functions = ("warehouse_tables", "warehouse_hold", "warehouse_chunk")
    assert [count_invocations(table_stack, name, run) for name in functions] == [1, 0, 0]
    assert read_bucket(minio, customer, SMALL_TABLE_NAMES) == account.query_tables(SMALL_TABLE_NAMES)


def test_large_tables_show_one_state_although_they_change_during_the_run(table_stack, account, minio):
    account.add_items(1_300_000)
    account.database.execute_sql("analyze items")
    customer, stop_event = minio.create_customer(), Event()
    deliver_tables(account, customer)

    def update_first_and_last_item_with_the_note():
        while not stop_event.wait(0.1):
            account.database.execute_sql(
                """with note as (update "Order Notes" set note = now() where account_id = %(id)s) """
                "update items set name = now() where id in (%(first)s, %(last)s)",
                {"id": account.id, "first": first_id, "last": last_id},
            )

    [(first_id, last_id)] = account.database.query_rows(
        "select min(id), max(id) from items where account_id = %s", [account.id]
    )
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(update_first_and_last_item_with_the_note)
        try:
            run = account.run_export()
        finally:
            stop_event.set()
    writer.result()

    assert count_invocations(table_stack, "warehouse_hold", run) == 1
    items, [(_, note)] = account.download_tables(run).values()
    assert (len(items), items[0][2], items[-1][2]) == (1_300_003, note, note)
    assert note != "Fragile"
    assert account.run_export()["tableRows"] < len(items) / 2
