"""Tables in the warehouse export: the hosted copy, its withdrawal, delivery, and failures."""

from datetime import datetime

import pytest

from offramp.engine.warehouse.paths import get_table_directory
from offramp.postgres.session import MAX_SNAPSHOT_SECONDS, SnapshotLostError
from offramp.warehouse_export import models
from offramp.warehouse_export.steps import tables as table_steps
from offramp.warehouse_export.tables.models import get_table_export_state
from offramp.warehouse_export.tables.withdrawal import delete_withdrawn_files
from offramp_cli.local.stack import Actor
from tests.support.delta import read_with_delta_rs
from tests.support.in_process import start_in_process_stack
from tests.support.service import assert_success, get_error_code, get_noon_days_ago, scan_items
from tests.support.stores import accept_upload, build_error_response
from tests.support.table_exports import CATALOG, EVENTS_SECTION, SCHEMA, TABLE_NAMES, TableAccount, sort_rows

ITEM_COLUMNS = '["id", "account_id", "name", "email"]'
ITEM_SCOPE = '[tables.items]\nwhere = "account_id = :account'


@pytest.fixture
def in_process(stack, database, tmp_path):
    database.execute_sql(SCHEMA)
    (tmp_path / "catalog.toml").write_text(CATALOG + EVENTS_SECTION)
    with start_in_process_stack(stack, database.dsn, tmp_path / "catalog.toml") as in_process:
        yield in_process


@pytest.fixture
def account(in_process, database):
    return TableAccount.create_with_rows(in_process, database)


@pytest.fixture
def deploy_catalog(in_process, tmp_path):
    def write_and_use(text):
        (tmp_path / "next.toml").write_text(text)
        in_process.use_catalog(tmp_path / "next.toml")

    return write_and_use


@pytest.fixture
def read_store(store, tmp_path_factory):
    """A function that maps each table in the fake store to its sorted rows."""

    def read_tables():
        directory = tmp_path_factory.mktemp("bucket")
        for key, content in store.objects.items():
            (directory / key).parent.mkdir(parents=True, exist_ok=True)
            (directory / key).write_bytes(content)
        return {name: sort_rows(read_with_delta_rs(directory / get_table_directory(name))) for name in TABLE_NAMES}

    return read_tables


@pytest.fixture
def force_fan_out(monkeypatch):
    monkeypatch.setattr(table_steps, "MAX_SINGLE_INVOCATION_FILES", 0)


def deliver_tables(account, store, table_names=TABLE_NAMES, **overrides):
    account.select_tables(table_names, destination=store.build_destination(**overrides), secretAccessKey="secret")


def reject_uploads(store, path_fragment, response):
    store.response = lambda request: response if path_fragment in request.path else accept_upload(request)


def test_a_run_hosts_the_selected_tables_and_writes_only_the_changed_one(account, database):
    TableAccount.create_with_rows(account.stack, database)
    account.select_tables()
    first_run = account.run_export()
    first_tables, first_rows = account.get_manifest_tables(first_run), account.query_tables()
    account.delete_first_item()
    run = account.run_export()

    assert account.download_tables(run) == account.query_tables()
    assert account.download_tables(first_run) == first_rows
    tables = account.get_manifest_tables(run)
    assert tables["items"]["version"] == first_tables["items"]["version"] + 1
    assert tables["Order Notes"] == first_tables["Order Notes"] | {"changed": False}
    assert (run["tables"], run["changedTables"], run["tableRows"], run["rows"], run["files"]) == (2, 1, 2, 0, 0)
    items, notes = account.get_warehouse()["offeredTables"]
    assert (items["rows"], notes["rows"]) == (2, 1)
    assert datetime.fromisoformat(items["changedAt"]) > datetime.fromisoformat(notes["changedAt"])
    assert not [key for key in account.list_object_keys() if key.startswith("work/") or "_delta_log" in key]


def test_table_files_need_warehouse_manage_and_an_export_that_is_not_paused(account, database):
    account.select_tables()
    run = account.run_export()
    path = f"/warehouse/runs/{run['id']}/files/{account.list_table_files(run)[0]['number']}"
    for actor in (
        Actor(role="member", permissions=("data.export",)),
        Actor(kind="api_token", permissions=("data.export", "warehouse.manage")),
    ):
        assert account.list_table_files(run, actor=actor) == []
        assert get_error_code(account.send_request("GET", path, actor=actor)) == (403, "FORBIDDEN")
    manager = Actor(role="member", permissions=("warehouse.manage",))
    assert account.send_request("GET", path, actor=manager).status_code == 302
    assert account.get_audit_log()[-1]["details"]["file"].startswith("tables/items/part-")

    database.execute_sql("update accounts set plan = 'free'")
    account.delete_first_item()
    account.report_erasure("visitor")
    hosted_keys = account.list_table_keys()
    assert account.get_manifest_tables(account.run_export()) == {}
    assert (account.list_table_files(run), account.list_table_keys()) == ([], hosted_keys)
    assert get_error_code(account.send_request("GET", path)) == (403, "PLAN_EXCLUDED")
    database.execute_sql("update accounts set plan = 'pro'")
    assert account.download_tables(account.run_export()) == account.query_tables()


def run_reconciler(in_process):
    in_process.clock.advance_time(minutes=2)
    in_process.invoke_function("reconciler")


@pytest.mark.long
@pytest.mark.parametrize("is_removed", [False, True], ids=["deselected", "export removed"])
def test_a_request_withdraws_tables_and_the_reconciler_deletes_them(in_process, account, is_removed):
    account.select_tables()
    run = account.run_export()
    hosted_keys = account.list_table_keys()
    if is_removed:
        assert_success(account.send_request("DELETE", "/warehouse"))
    else:
        account.select_tables([])
    account.select_tables()
    assert (account.list_table_files(run), account.list_table_keys()) == ([], hosted_keys)

    next_run = account.run_export()
    run_reconciler(in_process)
    assert not {*hosted_keys} & {*account.list_table_keys()}
    assert account.download_tables(next_run) == account.query_tables()


@pytest.mark.long
@pytest.mark.parametrize("is_selected_again", [False, True])
@pytest.mark.parametrize("key_suffix", [".parquet", "tables.json", "index.json"])
def test_the_active_run_continues_without_a_deselected_table(
    in_process, account, store, read_store, run_before_upload, key_suffix, is_selected_again
):
    deliver_tables(account, store)
    account.run_export()
    account.delete_first_item()
    account.database.execute_sql("""update "Order Notes" set note = 'New'""")
    store.requests.clear()

    def deselect_items():
        deliver_tables(account, store, ["Order Notes"])
        delete_withdrawn_files(in_process.context, get_table_export_state(in_process.context.records, account.id))
        if is_selected_again:
            deliver_tables(account, store)

    run_before_upload(key_suffix, deselect_items)
    run = account.run_export()
    assert account.download_tables(run) == account.query_tables(["Order Notes"])
    assert list(account.get_manifest_tables(run)) == ["Order Notes"]
    was_delivered = any("/tables/items/" in request.path for request in store.requests)
    assert was_delivered == (key_suffix == "index.json"), "the index is written after the delivery"
    run_reconciler(in_process)
    assert account.list_table_keys("tables/items/") == []

    deliver_tables(account, store)
    assert account.download_tables(account.run_export()) == read_store() == account.query_tables()


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        (ITEM_COLUMNS, '["id", "account_id", "name"]\ndropped.email = "Private."'),
        pytest.param(ITEM_COLUMNS, f'{ITEM_COLUMNS}\nfields.email.sql = "md5(email)"', marks=pytest.mark.long),
        pytest.param(ITEM_COLUMNS, '["id", "account_id", "name"]', marks=pytest.mark.long),
        pytest.param(ITEM_SCOPE, f"{ITEM_SCOPE} and email is null", marks=pytest.mark.long),
        pytest.param('["items", "Order Notes"]', '["Order Notes"]', marks=pytest.mark.long),
    ],
    ids=["column dropped", "column masked", "column unlisted", "scope corrected", "table no longer offered"],
)
def test_hosted_files_with_withheld_data_are_unavailable_immediately_and_deleted_by_the_next_run(
    account, deploy_catalog, old_text, new_text
):
    account.select_tables()
    old_runs = [account.run_export()]
    account.delete_first_item()
    old_runs.append(account.run_export())
    old_keys = account.list_table_keys("tables/items/")
    path = f"/warehouse/runs/{old_runs[0]['id']}/files/{account.list_table_files(old_runs[0])[0]['number']}"

    deploy_catalog(CATALOG.replace(old_text, new_text) + EVENTS_SECTION)
    assert [list(account.download_tables(run)) for run in old_runs] == [["Order Notes"]] * 2
    assert get_error_code(account.send_request("GET", path)) == (404, "NOT_FOUND")
    assert "@example.com" not in str(account.download_tables(account.run_export()))
    assert len(old_keys) == 2
    assert not {*old_keys} & {*account.list_object_keys()}
    deploy_catalog(CATALOG + EVENTS_SECTION)
    assert [list(account.download_tables(run)) for run in old_runs] == [["Order Notes"]] * 2


@pytest.mark.long
def test_a_corrected_scope_of_a_via_parent_withdraws_the_child(account, database, deploy_catalog):
    database.execute_sql("create table parts (item_id bigint references items); insert into parts select id from items")
    catalog = CATALOG.replace('"items", "Order Notes"', '"parts", "Order Notes"')
    catalog += '[tables.parts]\nvia = "item_id -> items"\ncolumns = ["item_id"]\n' + EVENTS_SECTION
    deploy_catalog(catalog)
    account.select_tables(["parts", "Order Notes"])
    run = account.run_export()
    deploy_catalog(catalog.replace(ITEM_COLUMNS, f'{ITEM_COLUMNS}\ndescription = "No effect on the rows."'))
    assert sorted(account.download_tables(run)) == ["Order Notes", "parts"]
    deploy_catalog(catalog.replace(ITEM_SCOPE, f"{ITEM_SCOPE} and email is null"))
    assert list(account.download_tables(run)) == ["Order Notes"]


@pytest.mark.long
def test_the_next_run_withdraws_the_files_with_rows_of_a_newly_excluded_partition(account, database, deploy_catalog):
    database.execute_sql(
        f"create table private_items () inherits (items); insert into private_items values (0, {account.id}, 'Secret')"
    )
    account.select_tables()
    old_run = account.run_export()
    old_keys = account.list_table_keys("tables/items/")
    assert "Secret" in str(account.download_tables(old_run))
    deploy_catalog(CATALOG.replace("[excluded]", '[excluded]\nprivate_items = "Private."') + EVENTS_SECTION)
    assert len(account.download_tables(account.run_export())["items"]) == 3
    assert list(account.download_tables(old_run)) == ["Order Notes"]
    assert not {*old_keys} & {*account.list_object_keys()}


@pytest.mark.long
@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [(ITEM_COLUMNS, f'{ITEM_COLUMNS}\ndropped.email = "Private."'), ("[excluded]", '[excluded]\nitems = "Private."')],
    ids=["column", "table"],
)
def test_hosted_files_are_withdrawn_if_the_catalog_both_lists_and_withholds_their_data(
    account, deploy_catalog, old_text, new_text
):
    account.select_tables()
    run = account.run_export()
    deploy_catalog(CATALOG.replace(old_text, new_text) + EVENTS_SECTION)
    assert list(account.download_tables(run)) == ["Order Notes"]
    assert "remove one entry" in account.complete_runs()[0]["error"]["message"]
    assert account.list_table_keys("tables/items/") == []


@pytest.mark.long
def test_a_failing_table_holds_back_neither_events_nor_erasure_notices(account, database, store):
    deliver_tables(account, store)
    last_good_run, rows = account.run_export(), account.query_tables()
    database.execute_sql("alter table items drop email")
    account.add_past_events([1])
    account.report_erasure("visitor")
    failed_run, event_run = account.complete_runs()

    assert "email" in failed_run["error"]["message"]
    assert (event_run["status"], event_run["erasures"], event_run["tables"]) == ("succeeded", 1, 0)
    assert "past-1" in account.download_event_ids(event_run)
    assert any(key.startswith("erasures/") for key in store.objects)
    assert account.get_warehouse()["lastError"] == failed_run["error"]
    assert account.download_tables(last_good_run) == rows


@pytest.mark.long
@pytest.mark.parametrize(
    ("interruption", "expected_table_counts"),
    [(None, [1, 0, 0, 0]), ("an hour passes", [1, 0, 1, 0]), ("table selected", [1, 0, 2, 0])],
)
def test_runs_that_catch_up_scan_the_tables_once_an_hour(in_process, account, interruption, expected_table_counts):
    in_process.clock.set_time(get_noon_days_ago(0))
    account.add_past_events(range(2, 26))
    account.configure_warehouse(get_noon_days_ago(25), tables=["items"])
    first_run = account.wait_for_run(account.start_run())
    if interruption == "an hour passes":
        in_process.clock.advance_time(minutes=61)
    elif interruption:
        account.configure_warehouse(get_noon_days_ago(25), tables=TABLE_NAMES)
    runs = [first_run, *account.complete_runs(first_run["next"])]
    assert [run["tables"] for run in runs] == expected_table_counts
    assert account.create_read_key().describe_hosted_copy()["tables"][0]["name"] == "items"


@pytest.mark.long
def test_a_scheduled_recheck_scans_no_table(in_process, account, monkeypatch):
    monkeypatch.setattr(models, "SMALL_HISTORY_EVENTS", -1)
    in_process.clock.set_time(get_noon_days_ago(0))
    account.select_tables()
    account.run_export()
    in_process.clock.advance_time(days=1)
    [run] = account.complete_runs(in_process.fire_daily(recheck=True)[account.id])
    assert (run["status"], run["recheck"], run["tables"]) == ("succeeded", True, 0)


@pytest.mark.long
def test_the_reconciler_starts_the_run_without_tables_after_an_aborted_workflow(in_process, account):
    account.select_tables()
    account.report_erasure("visitor")
    run_id = account.start_run()
    in_process.invoke_step("warehouse_plan", account.id, run_id)
    in_process.invoke_function("reconciler")
    assert account.wait_for_run(account.get_run(run_id)["next"])["erasures"] == 1


@pytest.mark.long
def test_a_product_without_events_has_no_start_day_and_no_erasure_notices(account, deploy_catalog):
    deploy_catalog(CATALOG)
    view = assert_success(account.send_request("PUT", "/warehouse", json={"tables": TABLE_NAMES}))
    assert (view["hasEvents"], view["startDay"], view["earliestStartDay"]) == (False, None, None)
    assert not account.report_erasure("visitor")["queued"]
    run = account.run_export()
    assert (account.download_tables(run), run["files"], run["completeThrough"]) == (account.query_tables(), 0, None)

    deploy_catalog(CATALOG + EVENTS_SECTION)
    assert account.run_export()["rows"] == 0
    account.select_tables()
    assert account.run_export()["rows"] == 1


@pytest.mark.long
def test_a_prefix_receives_the_tables_of_one_account_until_that_is_deleted(account, database, store, read_store):
    other_account = TableAccount.create_with_rows(account.stack, database)
    settings = {"startDay": f"{get_noon_days_ago(2):%Y-%m-%d}", "secretAccessKey": "secret", "tables": TABLE_NAMES}
    settings["destination"] = store.build_destination()
    deliver_tables(other_account, store)
    deliver_tables(account, store)
    account.run_export()
    assert other_account.complete_runs()[0]["error"]["code"] == "CONFLICT"
    assert read_store() == account.query_tables()
    assert_success(account.send_request("DELETE", "/warehouse"))
    assert get_error_code(other_account.send_request("PUT", "/warehouse", json=settings)) == (409, "CONFLICT")

    assert_success(account.send_request("DELETE"))
    assert account.list_object_keys() == []
    assert not [item for item in scan_items(account.stack) if "prefix#" in item or f"account#{account.id}'" in item]
    deliver_tables(other_account, store)
    other_account.run_export()
    assert read_store() == other_account.query_tables()


@pytest.mark.long
@pytest.mark.parametrize("has_rows", [True, False])
def test_an_account_without_write_access_cannot_claim_a_prefix(account, database, store, read_store, has_rows):
    other_account = TableAccount.create_with_rows(account.stack, database)
    if not has_rows:
        database.execute_sql("delete from items where account_id = %s", [other_account.id])
    deliver_tables(other_account, store, ["items"])
    reject_uploads(store, "/", build_error_response(403, "AccessDenied"))
    assert other_account.complete_runs()[0]["error"]["storeCode"] == "AccessDenied"

    store.response = accept_upload
    deliver_tables(account, store)
    account.run_export()
    assert read_store() == account.query_tables()


@pytest.mark.long
def test_an_edit_that_is_reverted_after_a_failed_run_gets_a_new_version(account, database, store, read_store):
    deliver_tables(account, store)
    account.run_export()
    database.execute_sql("""insert into "Order Notes" values (%s, 'Temporary')""", [account.id])
    reject_uploads(store, "/runs/", build_error_response(403, "AccessDenied"))
    assert account.complete_runs()[-1]["status"] == "failed"
    assert read_store() == account.query_tables()

    database.execute_sql("""delete from "Order Notes" where note = 'Temporary'""")
    store.response = accept_upload
    assert account.run_export()["changedTables"] == 1
    assert read_store() == account.query_tables()


@pytest.mark.long
def test_a_requested_recheck_delivers_the_current_files_again(account, store, read_store):
    deliver_tables(account, store)
    account.run_export()
    hosted_keys = account.list_table_keys()
    store.objects.clear()
    account.run_export()
    assert not [key for key in store.objects if key.startswith("tables/")]
    account.complete_runs(assert_success(account.send_request("POST", "/warehouse/runs", json={"recheck": True}))["id"])
    assert read_store() == account.query_tables()
    assert account.list_table_keys() == hosted_keys


@pytest.mark.long
def test_a_store_that_forbids_overwriting_gets_every_version(account, store, read_store):
    deliver_tables(account, store)
    account.run_export()
    store.response = lambda request: (
        build_error_response(403, "ObjectLockedByBucketPolicy")
        if request.path.removeprefix("/data/") in store.objects
        else accept_upload(request)
    )
    account.delete_first_item()
    run_id = assert_success(account.send_request("POST", "/warehouse/runs", json={"recheck": True}))["id"]
    assert account.wait_for_run(run_id)["status"] == "succeeded"
    assert read_store() == account.query_tables()


@pytest.mark.long
def test_an_unchanged_table_can_be_fetched_for_90_days_and_no_hosted_file_is_older_than_30(in_process, account, store):
    deliver_tables(account, store)
    versions = {name: table["version"] for name, table in account.get_manifest_tables(account.run_export()).items()}
    expected_rows, first_days_by_key = account.query_tables(), dict.fromkeys(account.list_table_keys(), 0)
    store.requests.clear()
    for day in range(1, 91):
        in_process.clock.advance_time(days=1)
        in_process.invoke_function("reconciler")
        assert account.download_tables(account.list_runs()[0]) == expected_rows
        run = account.complete_runs(in_process.fire_daily()[account.id])[-1]
        assert account.download_tables(run) == expected_rows
        assert {name: table["version"] for name, table in account.get_manifest_tables(run).items()} == versions
        assert all(day - first_days_by_key.setdefault(key, day) < 30 for key in account.list_table_keys())
    assert not [request.path for request in store.requests if "/tables/" in request.path]


@pytest.mark.long
@pytest.mark.parametrize("cause", ["expired", "deleted"])
def test_hosted_files_that_are_gone_are_rewritten(in_process, account, store, read_store, cause):
    deliver_tables(account, store)
    account.run_export()
    if cause == "deleted":
        in_process.context.objects.delete_objects(account.list_table_keys())
    else:
        in_process.clock.advance_time(days=10)
        last_run = account.run_export()
        in_process.clock.advance_time(days=21)
        in_process.invoke_function("reconciler")
        assert account.list_table_files(last_run) == []
    assert account.download_tables(account.run_export()) == read_store() == account.query_tables()


@pytest.mark.long
def test_records_that_are_restored_from_a_backup_reuse_no_version(in_process, account, store, read_store):
    deliver_tables(account, store)
    account.run_export()
    dynamodb = in_process.client("dynamodb")
    backup_items = dynamodb.scan(TableName=in_process.records_table)["Items"]
    for _ in range(2):
        account.add_items(1)
        account.run_export()
    for item in backup_items:
        dynamodb.put_item(TableName=in_process.records_table, Item=item)
    account.delete_first_item()
    assert account.download_tables(account.run_export()) == read_store() == account.query_tables()


@pytest.mark.usefixtures("force_fan_out")
@pytest.mark.parametrize(
    ("statement", "shows_change"),
    [("select", False), pytest.param("alter table items alter name type varchar(99)", True, marks=pytest.mark.long)],
    ids=["snapshot kept", "snapshot lost"],
)
def test_tasks_read_one_snapshot_or_start_over(account, database, statement, shows_change):
    account.select_tables()
    rows_before = account.query_tables()
    invoke_function = account.stack.invoke_function
    pending_sql = [f"""delete from "Order Notes"; update items set name = 'New'; {statement}"""]

    def update_rows_before_first_task(function_name, event):
        if "piece" in event and pending_sql:
            database.execute_sql(pending_sql.pop())
        return invoke_function(function_name, event)

    account.stack.invoke_function = update_rows_before_first_task
    run = account.run_export()
    expected_rows = account.query_tables(["items"]) if shows_change else rows_before
    assert (account.download_tables(run), pending_sql) == (expected_rows, [])


@pytest.mark.long
@pytest.mark.usefixtures("force_fan_out")
@pytest.mark.parametrize(("delay_seconds", "attempt_count"), [(0, 3), (MAX_SNAPSHOT_SECONDS, 1)])
def test_tables_stay_unchanged_if_no_attempt_can_keep_its_snapshot(
    in_process, account, database, monkeypatch, delay_seconds, attempt_count
):
    account.select_tables()
    first_run, first_tables = account.run_export(), account.query_tables()
    database.execute_sql("update items set name = 'Planned'")
    build_task, task_indexes = table_steps.build_task, []

    def end_snapshot_and_build(*arguments):
        task_indexes.append(arguments[2])
        database.execute_sql(
            """update items set name = 'Read'; update "Order Notes" set note = note || '!'; """
            "select pg_terminate_backend(pid, 5000) from pg_stat_activity "
            "where datname = current_database() and state = 'idle in transaction' and application_name = 'offramp'"
        )
        in_process.clock.advance_time(seconds=delay_seconds)
        return build_task(*arguments)

    monkeypatch.setattr(table_steps, "build_task", end_snapshot_and_build)
    failed_run, event_run = account.complete_runs()
    assert (failed_run["error"]["code"], len(task_indexes)) == ("QUERY_FAILED", attempt_count)
    assert (event_run["status"], event_run["tables"]) == ("succeeded", 0)
    assert account.download_tables(first_run) == first_tables

    monkeypatch.setattr(table_steps, "build_task", build_task)
    assert account.download_tables(account.run_export()) == account.query_tables()


@pytest.mark.long
def test_the_events_are_exported_if_no_attempt_can_plan_the_tables(account, monkeypatch):
    def lose_snapshot(*_, **__):
        raise SnapshotLostError

    account.select_tables()
    monkeypatch.setattr(table_steps, "plan_tables", lose_snapshot)
    run_id = assert_success(account.send_request("POST", "/warehouse/runs", json={"recheck": True}))["id"]
    failed_run, event_run = account.complete_runs(run_id)
    assert "each of 3 attempts" in failed_run["error"]["message"]
    assert (account.download_event_ids(event_run), event_run["recheck"]) == (["e"], True)


@pytest.mark.long
def test_deleting_the_account_while_its_tables_are_written_leaves_nothing(account, store, run_before_upload):
    deliver_tables(account, store)
    run_id = account.start_run()
    run_before_upload(".parquet", lambda: assert_success(account.send_request("DELETE")))
    assert account.stack.drive_run(account.id, run_id) == "FAILED"
    assert (account.list_object_keys(), store.objects) == ([], {})
