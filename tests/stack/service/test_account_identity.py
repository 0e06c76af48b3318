"""An account id that passes to another customer, and changes of the catalog's `account.identity`."""

import gzip

import pytest

from offramp.accounts.actors import Actor, ActorKind
from offramp.accounts.keys import KeyRequest
from offramp.errors import OfframpError
from offramp.full_export import direct_download
from offramp.maintenance import binding_sweep
from tests.support.in_process import start_in_process_stack
from tests.support.service import (
    HOST_ACTOR,
    JOBS_PATH,
    Account,
    assert_success,
    get_error_code,
    get_noon_days_ago,
    read_metrics,
    scan_items,
)

REJECTED = (404, "ACCOUNT_NOT_FOUND")
SHOP_CATALOG = """
[product]
name = "shop"
[account]
table = "shops"
key = "{key}"
{identity_line}
[tables.shops]
where = "{key} = :account"
columns = ["slug"]
"""


def reassign_id(account):
    """Rename `account` with its app, and return a new customer that has both former ids."""
    account.database.execute_sql(
        f"""
        set session_replication_role = replica;
        update users set email = 'former-' || id || email
        where id in (select user_id from memberships where tenant_id = '{account.id}');
        update tenants set id = id || '-renamed' where id = '{account.id}';
        update memberships set tenant_id = tenant_id || '-renamed' where tenant_id = '{account.id}';
        update sites set tenant_id = tenant_id || '-renamed' where tenant_id = '{account.id}';
        update apps set id = id || '-renamed', tenant_id = tenant_id || '-renamed' where tenant_id = '{account.id}';
        update events set app_id = app_id || '-renamed' where app_id = '{account.app_id}';
        """
    )
    return Account.create_account(account.stack, account.database, account_id=account.id)


def rename_account(account, *, rename_app=False):
    """Give `account` a new id, which no other customer takes over. Return it with the id of its app."""
    app_id = f"{account.app_id}-renamed" if rename_app else account.app_id
    account.database.execute_sql(
        f"""
        set session_replication_role = replica;
        update tenants set id = id || '-renamed' where id = '{account.id}';
        update apps set id = '{app_id}', tenant_id = tenant_id || '-renamed' where id = '{account.app_id}';
        """
    )
    return Account(account.stack, account.database, f"{account.id}-renamed"), app_id


def report_erasure(account, app_id):
    body = {"appId": app_id, "visitorIds": ["someone"]}
    return assert_success(account.send_request("POST", "/erasures", json=body, actor=HOST_ACTOR), 202)


def is_key_accepted(key):
    # NOT_FOUND for a job that does not exist shows that the key was accepted.
    error = get_error_code(key.get_path(f"{JOBS_PATH}/none"))
    assert error in ((404, "NOT_FOUND"), REJECTED)
    return error != REJECTED


def configure_delivery(account, store):
    account.configure_warehouse(get_noon_days_ago(1), destination=store.build_destination(), secretAccessKey="secret")


def open_session(account):
    """Return the headers of a new portal session."""
    link = assert_success(account.send_request("POST", "/portal-links"))["url"]
    return exchange_link(account.stack, link)


def exchange_link(in_process, link):
    return {"Cookie": f"offramp={in_process.context.portal_sessions.open_session(link.partition('link=')[2])}"}


@pytest.mark.parametrize("is_new_customer_known", [False, pytest.param(True, marks=pytest.mark.long)])
def test_former_credentials_do_not_reach_the_new_customer(in_process, account, store, is_new_customer_known):
    key, read_key, session_headers = account.create_key(), account.create_read_key(), open_session(account)
    unused_link = assert_success(account.send_request("POST", "/portal-links"))["url"]
    configure_delivery(account, store)
    account.report_erasure("someone")
    assert in_process.http.get("/portal", headers=session_headers).status_code == 200

    new_customer = reassign_id(account)
    new_customer.add_event(get_noon_days_ago(1))
    if is_new_customer_known:
        new_customer.create_key()

    assert get_error_code(key.start_job()) == get_error_code(key.get_path("/v1/exports/full.zip")) == REJECTED
    for path in ("/v1/warehouse/runs", "/v1/delta-sharing/shares"):
        assert get_error_code(read_key.get_path(path)) == REJECTED
    assert in_process.http.get("/portal", headers=session_headers).status_code == 404
    assert in_process.http.get("/portal", headers=exchange_link(in_process, unused_link)).status_code == 404
    assert in_process.drive_run(account.id, in_process.fire_daily()[account.id]) == "SUCCEEDED"
    assert [path.partition("/")[0] for path in store.objects] == ["erasures", "runs"], "only its own pending notice"


@pytest.mark.long
def test_new_customer_sees_nothing_of_the_former_one_and_can_use_the_service(in_process, account, store):
    account.add_event(get_noon_days_ago(1))
    account.configure_warehouse(get_noon_days_ago(1))
    [former_run], former_job_id = account.complete_runs(), assert_success(account.create_key().start_job())["id"]
    former_hosted_copy = account.create_read_key().describe_hosted_copy()
    former_external_id = account.get_warehouse()["roleTrust"]["externalId"]
    assert_success(account.send_request("PUT", "/closure", actor=HOST_ACTOR))

    customer = reassign_id(account)
    warehouse = customer.get_warehouse()
    assert (warehouse["state"], warehouse["unavailable"]) == ("not_set_up", None)
    assert warehouse["roleTrust"]["externalId"] != former_external_id
    for path in ("/export-keys", "/warehouse/read-keys", "/full-jobs", "/warehouse/runs", "/audit-log"):
        assert list(assert_success(customer.send_request("GET", path)).values()) == [[]]
    for path in (f"/full-jobs/{former_job_id}", f"/warehouse/runs/{former_run['id']}/files/1"):
        assert get_error_code(customer.send_request("GET", path)) == (404, "NOT_FOUND")

    read_key = customer.create_read_key()
    hosted_copy = read_key.describe_hosted_copy()
    assert hosted_copy["runs"] == [] and hosted_copy["account"] != former_hosted_copy["account"]

    event_id, key = customer.add_event(get_noon_days_ago(1)), customer.create_key()
    configure_delivery(customer, store)
    customer.report_erasure("someone")
    assert customer.download_event_ids(*customer.complete_runs()) == [event_id]
    assert len(store.objects) == 3
    job = customer.wait_for_job(assert_success(key.start_job(), 202)["id"])
    export = customer.download_job(job["id"])
    assert [row["id"] for row in export.read_json_rows("events")] == [event_id]
    assert [row["id"] for row in export.read_json_rows("export_keys")] == [read_key.id, key.id]
    assert key.get_path("/v1/exports/full.zip").status_code == 302
    assert {entry["account"] for entry in customer.get_audit_log()} == {account.id}
    assert len(customer.list_emails()) == 2
    assert "#" not in str(customer.list_emails())
    assert in_process.http.get("/portal", headers=open_session(customer)).status_code == 200

    assert_success(customer.send_request("DELETE", actor=HOST_ACTOR), 204)
    assert in_process.objects() == []
    assert all("leftover#" in record for record in account.list_records())


@pytest.mark.long
def test_deployed_roles_and_workflows_serve_the_new_customer(stack_account, store):
    former_key = stack_account.create_key()
    customer = reassign_id(stack_account)
    event_id = customer.add_event(get_noon_days_ago(1))
    customer.configure_warehouse(get_noon_days_ago(1))
    customer.report_erasure("hosted only")
    [hosted_run] = customer.complete_runs()
    assert customer.download_event_ids(hosted_run) == [event_id]
    configure_delivery(customer, store)
    assert customer.complete_runs()[0]["erasures"] == 1
    assert customer.wait_for_job(customer.start_job())["status"] == "succeeded"
    assert not is_key_accepted(former_key)

    assert_success(customer.send_request("DELETE", "/warehouse"))
    customer.report_erasure("no notice")
    assert customer.download_event_ids(hosted_run) == []
    customer.stack.invoke_function("reconciler")
    assert_success(customer.send_request("DELETE"), 204)


def test_planned_run_delivers_no_event_of_the_new_customer_and_mails_none_of_its_admins(in_process, account, store):
    account.add_event(get_noon_days_ago(1))
    configure_delivery(account, store)
    run_id = account.start_run()
    in_process.invoke_step("warehouse_plan", account.id, run_id)
    customer = reassign_id(account)
    customer.add_event(get_noon_days_ago(1))

    assert in_process.drive_run(account.id, run_id) == "FAILED"
    assert (store.objects, in_process.objects("warehouse/"), customer.list_emails()) == ({}, [], [])
    assert not [record for record in account.list_records() if "mail#" in record]


@pytest.mark.long
def test_queued_job_exports_nothing_of_the_new_customer(in_process, account):
    job_id = account.start_job()
    reassign_id(account)
    assert in_process.drive_job(account.id, job_id) == "FAILED"
    assert in_process.objects() == []


@pytest.mark.long
def test_job_that_lost_its_snapshot_exports_nothing_of_the_new_customer(in_process, account):
    job_id = account.start_job()
    with in_process.hold_snapshot(account.id, job_id):
        in_process.invoke_step("full_plan", account.id, job_id)
        account.database.query_rows(
            "select pg_terminate_backend(pid, 5000) from pg_stat_activity "
            "where datname = current_database() and state = 'idle in transaction' and application_name = 'offramp'"
        )
    reassign_id(account)
    assert in_process.drive_job(account.id, job_id) == "FAILED"
    assert in_process.objects() == []


@pytest.mark.long
def test_direct_download_is_rejected_if_the_id_passes_after_authentication(in_process, account, monkeypatch):
    key, load_service_rows = account.create_key(), direct_download.load_service_rows
    monkeypatch.setattr(
        direct_download, "load_service_rows", lambda *arguments: reassign_id(account) and load_service_rows(*arguments)
    )
    assert get_error_code(key.get_path("/v1/exports/full.zip")) == REJECTED
    assert in_process.objects() == []


def test_request_in_progress_stores_no_credential_after_the_deletion(in_process, account):
    context = in_process.context
    caller = context.accounts.create_host_caller(account.id, Actor(kind=ActorKind.USER, id="1", role="admin"))
    assert_success(account.send_request("DELETE", actor=HOST_ACTOR), 204)
    with pytest.raises(OfframpError, match="The account was deleted"):
        context.export_keys.create_key(caller, KeyRequest(name="Late"))
    with pytest.raises(OfframpError, match="The account was deleted"):
        context.portal_sessions.create_link(caller, None)
    assert account.list_records() == []


@pytest.mark.long
def test_former_customer_is_deleted_after_thirty_days(in_process, account, store, capsys):
    former_key = account.create_key(validDays=365)
    configure_delivery(account, store)
    account.complete_runs()
    customer = reassign_id(account)
    key = customer.create_key(validDays=365)
    assert read_metrics(capsys)["AccountsReassigned"] == 1

    in_process.clock.advance_time(days=29)
    in_process.invoke_function("reconciler")
    assert "sealedSecret" in str(account.list_records())
    in_process.clock.advance_time(days=2)
    in_process.invoke_function("reconciler")
    assert "sealedSecret" not in str(account.list_records())
    assert in_process.objects() == []
    assert get_error_code(former_key.start_job()) == (401, "KEY_INVALID")
    assert is_key_accepted(key)


@pytest.mark.long
def test_erasure_under_a_new_id_reaches_the_bucket_of_the_former_id(stack_account, store):
    stack_account.add_event(get_noon_days_ago(1))
    configure_delivery(stack_account, store)
    stack_account.complete_runs()
    renamed_account, app_id = rename_account(stack_account)
    assert report_erasure(renamed_account, app_id)["queued"], "the ids are stored under the former id"

    stack_account.database.execute_sql(
        "set session_replication_role = replica; "
        f"update tenants set id = '{stack_account.id}' where id = '{renamed_account.id}'"
    )
    assert stack_account.complete_runs()[0]["erasures"] == 1
    [notices] = [gzip.decompress(content) for path, content in store.objects.items() if path.startswith("erasures/")]
    assert b"someone" in notices


@pytest.mark.long
@pytest.mark.parametrize("cause", ["app renamed", "export removed"])
def test_erasure_under_a_new_id_withdraws_the_former_files_that_no_notice_can_reach(in_process, create_account, cause):
    account, other_account = create_account(), create_account()
    account.database.execute_sql(
        "update tenants set created_at = (select created_at from tenants where id = %s) where id = %s",
        [account.id, other_account.id],
    )
    for exporting_account in (account, other_account):
        exporting_account.add_event(get_noon_days_ago(1))
        exporting_account.configure_warehouse(get_noon_days_ago(1))
        exporting_account.complete_runs()
    if cause == "export removed":
        assert_success(account.send_request("DELETE", "/warehouse"))
    report_erasure(*rename_account(account, rename_app=cause == "app renamed"))

    assert not [key for key in account.list_object_keys() if "/events/" in key]
    assert [key for key in other_account.list_object_keys() if "/events/" in key], "it has the same identity"
    assert "someone" not in str(scan_items(in_process))


@pytest.mark.long
def test_erasure_under_an_id_without_a_row_also_withdraws_the_files_of_an_earlier_id(in_process, account):
    account.add_event(get_noon_days_ago(1))
    account.configure_warehouse(get_noon_days_ago(1))
    account.complete_runs()
    assert_success(account.send_request("DELETE", "/warehouse"))
    renamed_account, app_id = rename_account(account)
    renamed_account.configure_warehouse(get_noon_days_ago(1))
    account.database.execute_sql(
        f"set session_replication_role = replica; delete from tenants where id = '{renamed_account.id}'"
    )

    assert report_erasure(renamed_account, app_id)["queued"]
    assert not [key for key in account.list_object_keys() if "/events/" in key]


class Shop(Account):
    def deploy_catalog(self, identity, key="slug"):
        path = self.stack.context.settings.config_directory / "next.toml"
        path.write_text(SHOP_CATALOG.format(key=key, identity_line=f'identity = "{identity}"' if identity else ""))
        self.stack.use_catalog(path)

    def execute_sql(self, sql):
        self.database.execute_sql(sql)

    def reassign_id(self):
        self.execute_sql(f"delete from shops where slug = '{self.id}'; insert into shops values ('{self.id}')")


@pytest.fixture
def shop(stack, stack_database, database):
    """The account `acme`, whose id is a slug, on a stack with `identity = "created_at"`."""
    database.execute_sql(
        "create table shops (slug text primary key, number serial unique, created_at timestamp default now());"
        "insert into shops (slug, created_at) values ('acme', '2026-01-01'), ('other', '2026-01-02')"
    )
    with start_in_process_stack(stack, database.dsn, stack_database.catalog) as in_process:
        shop = Shop(in_process, database, "acme")
        shop.deploy_catalog("created_at")
        yield shop


@pytest.mark.long
@pytest.mark.parametrize(
    ("migration_sql", "identity"),
    [
        ("select", "number"),
        ("alter table shops drop created_at", "number"),
        ("alter table shops rename created_at to opened_at", "opened_at"),
        ("alter table shops alter created_at type timestamptz using created_at at time zone 'UTC'", "created_at"),
        ("update shops set created_at = created_at + '8 hours'", "created_at - interval '8 hours'"),
    ],
    ids=["edited", "column dropped", "column renamed", "type changed", "values shifted"],
)
def test_changed_identity_keeps_the_customer_and_still_detects_the_next(shop, migration_sql, identity):
    key = shop.create_key()
    shop.execute_sql(migration_sql)
    shop.deploy_catalog(identity)
    assert is_key_accepted(key)
    assert len(shop.get_audit_log()) == 1

    shop.reassign_id()
    assert not is_key_accepted(key)


@pytest.mark.long
@pytest.mark.parametrize("is_column_dropped", [False, True])
def test_changed_identity_does_not_give_the_state_to_a_new_customer(shop, is_column_dropped):
    key = shop.create_key()
    shop.reassign_id()
    if is_column_dropped:
        assert not is_key_accepted(key)
        shop.execute_sql("alter table shops drop created_at")
    shop.deploy_catalog("number")
    assert not is_key_accepted(key)
    assert shop.get_audit_log() == []


@pytest.mark.long
def test_customer_gets_its_state_back_when_a_changed_value_is_restored(shop):
    key = shop.create_key(validDays=365)
    shop.execute_sql("update shops set created_at = now()")
    interim_key = shop.create_key(validDays=365)
    shop.execute_sql("update shops set created_at = '2026-01-01'")
    shop.stack.clock.advance_time(days=31)
    shop.stack.invoke_function("reconciler")
    assert (is_key_accepted(key), is_key_accepted(interim_key)) == (True, False)


@pytest.mark.long
def test_identity_can_be_added_to_and_removed_from_an_integer_key(shop, monkeypatch):
    shop.deploy_catalog(None, key="number")
    first_key, second_key = (Account(shop.stack, shop.database, number).create_key() for number in "12")
    shop.deploy_catalog("slug", key="number")
    monkeypatch.setattr(binding_sweep, "_PAGE_ITEM_COUNT", 1)
    shop.stack.invoke_function("reconciler")
    shop.execute_sql("update shops set slug = 'next' where number = 2")
    assert (is_key_accepted(first_key), is_key_accepted(second_key)) == (True, False)

    shop.execute_sql("update shops set slug = 'changed' where number = 1")
    shop.deploy_catalog(None, key="number")
    assert (is_key_accepted(first_key), is_key_accepted(second_key)) == (True, False)
    assert first_key.get_path("/v1/exports/full.zip").status_code == 302


@pytest.mark.parametrize(("identity", "expected_text"), [(None, "is required"), ("nullif(number, 1)", "is NULL")])
def test_account_without_an_identity_is_rejected_but_can_be_deleted(shop, identity, expected_text):
    shop.create_key()
    shop.deploy_catalog(identity)
    response = shop.send_request("GET", "/export-keys")
    assert get_error_code(response) == (500, "CATALOG_INVALID")
    assert f"account.identity: {expected_text}" in response.text
    assert_success(shop.send_request("DELETE", actor=HOST_ACTOR), 204)
    assert shop.list_records() == []
