"""Data regions, account closure and deletion, and rotation of the database credentials."""

from datetime import timedelta

import pytest

from offramp.aws.object_store import build_prefix
from offramp.common.clock import format_timestamp
from tests.support.service import HOST_ACTOR, JOBS_PATH, assert_success, get_error_code, get_noon_days_ago, scan_items

# NOT_FOUND for this path shows that the key was accepted.
MISSING_JOB_PATH = f"{JOBS_PATH}/none"


@pytest.mark.parametrize("region", ["us", ""])
def test_account_in_another_region_is_rejected(create_account, region):
    account = create_account(region=region)
    assert get_error_code(account.send_request("POST", "/full-jobs")) == (403, "WRONG_REGION")
    assert account.list_records() == []


def test_region_comparison_ignores_case_and_whitespace(create_account):
    create_account(region=" EU ").create_key()


def test_queued_executions_fail_after_the_account_changes_region(account):
    account.add_event(get_noon_days_ago(1))
    account.configure_warehouse(get_noon_days_ago(1))
    job_id, run_id = account.start_job(), account.start_run()
    account.update_row(data_region="us")
    assert account.wait_for_job(job_id)["error"]["code"] == "WRONG_REGION"
    assert account.wait_for_run(run_id)["error"]["code"] == "WRONG_REGION"
    assert account.list_object_keys() == []


def test_host_closes_and_reopens_an_account(in_process, account):
    key, revoked_key = account.create_key(validDays=90), account.create_key(validDays=90)
    assert_success(account.send_request("PUT", "/closure", actor=HOST_ACTOR), 204)
    in_process.clock.advance_time(days=29)
    assert_success(account.send_request("PUT", "/closure", actor=HOST_ACTOR), 204)
    assert_success(account.send_request("DELETE", f"/export-keys/{revoked_key.id}"))
    assert get_error_code(key.get_path(MISSING_JOB_PATH))[1] == "NOT_FOUND"
    assert get_error_code(revoked_key.get_path(MISSING_JOB_PATH))[1] == "KEY_REVOKED"
    in_process.clock.advance_time(days=2)
    assert get_error_code(key.get_path(MISSING_JOB_PATH)) == (403, "ACCOUNT_CLOSED")
    assert_success(account.send_request("DELETE", "/closure", actor=HOST_ACTOR), 204)
    assert get_error_code(key.get_path(MISSING_JOB_PATH))[1] == "NOT_FOUND"


def put_closure(account, **times):
    body = {name: time and time.isoformat() for name, time in times.items()}
    return account.send_request("PUT", "/closure", actor=HOST_ACTOR, json=body)


@pytest.mark.parametrize("is_closed_in_database", [False, True])
def test_access_until_extends_access(in_process, account, is_closed_in_database):
    key, now = account.create_key(validDays=365), in_process.clock()
    if is_closed_in_database:
        account.update_row(closed_at=now - timedelta(days=45))
        assert get_error_code(key.get_path(MISSING_JOB_PATH)) == (403, "ACCOUNT_CLOSED")
    access_until = now + timedelta(days=90)
    assert_success(put_closure(account, accessUntil=access_until), 204)
    [entry] = assert_success(account.send_request("GET", "/audit-log", params={"limit": 1}))["entries"]
    assert (entry["action"], entry["details"]["accessUntil"]) == ("Account closed", format_timestamp(access_until))
    assert_success(put_closure(account), 204)
    in_process.clock.advance_time(days=89)
    assert get_error_code(key.get_path(MISSING_JOB_PATH))[1] == "NOT_FOUND"
    in_process.clock.advance_time(days=2)
    assert get_error_code(key.get_path(MISSING_JOB_PATH)) == (403, "ACCOUNT_CLOSED")

    assert_success(put_closure(account, accessUntil=now + timedelta(days=120)), 204)
    assert get_error_code(key.get_path(MISSING_JOB_PATH))[1] == "NOT_FOUND"
    assert_success(put_closure(account, accessUntil=None), 204)
    assert get_error_code(key.get_path(MISSING_JOB_PATH)) == (403, "ACCOUNT_CLOSED")


def test_access_until_leaves_the_closing_time_to_the_database(in_process, account):
    key, now = account.create_key(validDays=365), in_process.clock()
    account.update_row(closed_at=now + timedelta(days=10))
    assert_success(put_closure(account, accessUntil=now + timedelta(days=60)), 204)
    account.update_row(closed_at=None)
    in_process.clock.advance_time(days=61)
    assert get_error_code(key.get_path(MISSING_JOB_PATH))[1] == "NOT_FOUND"


def test_access_until_is_limited(in_process, account):
    key, now = account.create_key(), in_process.clock()
    for day_count in (29, 366):
        response = put_closure(account, closedAt=now, accessUntil=now + timedelta(days=day_count))
        assert get_error_code(response) == (400, "INVALID_REQUEST")
        assert "30 to 365 days" in response.text
    assert_success(put_closure(account, closedAt=now, accessUntil=now + timedelta(days=365)), 204)
    account.update_row(closed_at=now - timedelta(days=366))
    assert get_error_code(key.get_path(MISSING_JOB_PATH)) == (403, "ACCOUNT_CLOSED")


def test_deletion_removes_all_data_of_one_account_even_without_its_row(in_process, create_account):
    account = create_account()
    other_account = create_account(account_id=f"{account.id}0")
    for exporting_account in (account, other_account):
        exporting_account.add_event(get_noon_days_ago(1))
        exporting_account.configure_warehouse(get_noon_days_ago(1))
        exporting_account.complete_runs()
    expected_items, expected_object_keys = other_account.list_records(), other_account.list_object_keys()
    key = account.create_key()
    account.wait_for_job(assert_success(key.start_job())["id"])
    assert key.get_path("/v1/exports/full.zip").status_code == 302
    account.report_erasure("someone")
    assert_success(account.send_request("POST", "/portal-links"))
    account.database.execute_sql(
        f"set session_replication_role = replica; delete from tenants where id = '{account.id}'"
    )
    assert get_error_code(key.get_path(MISSING_JOB_PATH)) == (404, "ACCOUNT_NOT_FOUND")

    for _ in range(2):
        assert_success(account.send_request("DELETE", actor=HOST_ACTOR), 204)
    assert scan_items(in_process) == expected_items
    assert in_process.objects() == expected_object_keys


@pytest.mark.parametrize("key_suffix", ["plan.json", ".ndjson.gz", "{run_id}.json"], ids=["plan", "write", "finalize"])
def test_deletion_during_a_run_leaves_no_data(in_process, account, run_before_upload, key_suffix):
    account.add_event(get_noon_days_ago(1))
    account.configure_warehouse(get_noon_days_ago(1))
    run_id = account.start_run()
    run_before_upload(
        key_suffix.format(run_id=run_id), lambda: assert_success(account.send_request("DELETE", actor=HOST_ACTOR))
    )
    assert in_process.drive_run(account.id, run_id) == "FAILED"
    assert account.list_object_keys() == []
    # Only PendingDeletion records remain. Their stored kind is "leftover".
    assert all("leftover#" in record for record in account.list_records())


def test_reconciler_deletes_a_file_that_a_stale_worker_wrote_after_the_deletion(in_process, account):
    job_id = account.start_job()
    assert_success(account.send_request("DELETE", actor=HOST_ACTOR))
    in_process.context.objects.put_object(build_prefix("full", account.id, job_id) + "late.zip", b"")
    in_process.clock.advance_time(minutes=21)
    in_process.invoke_function("reconciler")
    assert (account.list_object_keys(), account.list_records()) == ([], [])


def test_rotated_credentials_are_reloaded_without_a_failed_request(in_process, account):
    database = account.database
    role_options = f"in role {database.name}_reader"
    (first_role, first_dsn), (_, second_dsn) = (database.create_role(role_options) for _ in range(2))
    in_process.use_database(first_dsn)
    account.create_key()

    database.execute_sql(f"alter role {first_role} password 'rotated'")
    response = account.send_request("GET", "/export-keys")
    assert get_error_code(response) == (503, "DATABASE_UNAVAILABLE")
    assert first_role not in response.text

    in_process.use_database(database.server.build_dsn(database.name, first_role, "rotated"))
    account.create_key()
    in_process.use_database(second_dsn)
    database.execute_sql(f"alter role {first_role} nologin")
    account.create_key()
