"""The lifecycle of a full export job, from its start to the deletion of its files."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime, timedelta
from threading import Barrier

import pytest

from offramp.common.deployment import CHECK_ACTOR_ID_PREFIX
from offramp.executions.models import Job
from offramp.full_export import jobs
from offramp_cli.local.stack import Actor
from offramp_functions.api import responses
from tests.support.in_process import start_in_process_stack
from tests.support.postgres import ExampleDatabase
from tests.support.service import HOST_ACTOR, JOBS_PATH, Account, assert_success, get_error_code, read_metrics


def count_audit_entries(account, action):
    return sum(entry["action"] == action for entry in account.get_audit_log())


def test_request_replaces_the_job_that_the_deployment_check_will_withdraw(account):
    check_actor = Actor(id=f"{CHECK_ACTOR_ID_PREFIX}1")
    check_job_id = assert_success(account.send_request("POST", "/full-jobs", actor=check_actor), 202)["id"]
    assert assert_success(account.send_request("POST", "/full-jobs", actor=check_actor), 200)["id"] == check_job_id
    job_id = account.start_job()
    assert account.get_job(check_job_id)["error"]["code"] == "CANCELLED"
    assert_success(account.send_request("DELETE", f"/full-jobs/{check_job_id}", actor=check_actor))
    assert account.wait_for_job(job_id)["status"] == "succeeded"


def test_twenty_concurrent_starts_create_one_job(in_process, account):
    context, barrier = in_process.context, Barrier(20, timeout=60)
    caller = context.export_keys.authenticate_key(account.create_key().headers["Authorization"])

    def start_job_concurrently(_):
        barrier.wait()
        return jobs.start_job(context, caller)

    with ThreadPoolExecutor(20) as pool:
        results = list(pool.map(start_job_concurrently, range(20)))
    assert sum(is_new for _, is_new in results) == 1
    [job] = assert_success(account.send_request("GET", "/full-jobs"))["jobs"]
    assert {view.id for view, _ in results} == {job["id"]}
    assert count_audit_entries(account, "Full export started") == 1


def test_start_returns_the_active_job_which_has_no_files_yet(account):
    key = account.create_key()
    job = assert_success(key.start_job(), 202)
    assert (job["status"], job["parts"], job["progress"]["partsTotal"]) == ("queued", None, None)
    assert assert_success(key.start_job(), 200)["id"] == job["id"]
    assert assert_success(account.send_request("POST", "/full-jobs"), 200)["id"] == job["id"]
    for file_path in ("parts/1", "manifest.json"):
        assert get_error_code(key.get_path(f"{JOBS_PATH}/{job['id']}/{file_path}")) == (409, "NOT_READY")


def test_parts_are_available_on_day_6_and_expire_after_day_7(in_process, account):
    key = account.create_key()
    job = account.wait_for_job(assert_success(key.start_job())["id"])
    job_path = f"{JOBS_PATH}/{job['id']}"
    for part_number in (0, 2):
        assert get_error_code(key.get_path(f"{job_path}/parts/{part_number}")) == (404, "NOT_FOUND")

    in_process.clock.advance_time(days=6)
    in_process.invoke_function("reconciler")
    assert account.download_job(job["id"]).read_json_rows("tenants")[0]["id"] == account.id

    in_process.clock.freeze_time(datetime.fromisoformat(job["expiresAt"]) - timedelta(seconds=30))
    assert assert_success(key.get_path(f"{job_path}/parts/1?redirect=false"))["expiresAt"] == job["expiresAt"]

    in_process.clock.advance_time(days=1)
    expired_job = assert_success(key.get_path(job_path))
    assert (expired_job["status"], expired_job["parts"]) == ("expired", None)
    for file_path in ("parts/1", "manifest.json"):
        assert get_error_code(key.get_path(f"{job_path}/{file_path}")) == (410, "EXPIRED")
    assert account.list_object_keys()
    in_process.invoke_function("reconciler")
    assert (account.list_object_keys(), assert_success(key.get_path(job_path))["status"]) == ([], "expired")


def test_part_built_by_two_concurrent_workers_is_stored_once(in_process, account, run_before_upload):
    job_id = account.start_job()
    run_before_upload(".zip", lambda: in_process.invoke_step("full_part", account.id, job_id, task_index=0))
    assert account.wait_for_job(job_id)["consistent"] is True
    account.download_job(job_id)
    assert sorted(key.rpartition(".")[2] for key in account.list_object_keys()) == ["json", "zip"]


@pytest.mark.parametrize("key_suffix", ["plan.json", ".zip", "manifest.json"])
def test_cancelled_job_leaves_no_file_and_releases_the_lock(account, run_before_upload, key_suffix):
    job_id = account.start_job()
    run_before_upload(
        key_suffix, lambda: assert_success(account.send_request("DELETE", f"/full-jobs/{job_id}", actor=HOST_ACTOR))
    )
    job = account.wait_for_job(job_id)
    assert (job["status"], job["error"]["code"], account.list_object_keys()) == ("failed", "CANCELLED", [])
    assert account.start_job() != job_id


def test_withdrawal_invalidates_issued_links(in_process, account):
    job_path = f"/full-jobs/{account.wait_for_job(account.start_job())['id']}"
    signed_url = assert_success(account.send_request("GET", f"{job_path}/parts/1?redirect=false"))["url"]
    for _ in range(2):
        assert assert_success(account.send_request("DELETE", job_path, actor=HOST_ACTOR))["status"] == "expired"
    assert (in_process.http.get(signed_url).status_code, account.list_object_keys()) == (404, [])
    assert get_error_code(account.send_request("GET", f"{job_path}/parts/1")) == (410, "EXPIRED")
    assert count_audit_entries(account, "Full export withdrawn") == 1


def test_job_starts_with_a_key_are_rate_limited(in_process, account, monkeypatch):
    monkeypatch.setattr(jobs, "JOB_START_RATE_LIMIT", replace(jobs.JOB_START_RATE_LIMIT, max_count=2))
    # The counter resets on the hour, and all three requests must fall into one window.
    in_process.clock.set_time(in_process.clock().replace(minute=0, second=0) + timedelta(hours=1))
    key = account.create_key()
    for _ in range(2):
        job = assert_success(key.start_job(), 202)
        assert_success(account.send_request("DELETE", f"/full-jobs/{job['id']}"))
    response = key.start_job()
    assert get_error_code(response) == (429, "RATE_LIMITED")
    in_process.clock.advance_time(seconds=int(response.headers["Retry-After"]))
    assert_success(key.start_job(), 202)


def test_job_list_is_paginated(account):
    job_ids = [
        assert_success(account.send_request("DELETE", f"/full-jobs/{account.start_job()}"))["id"] for _ in range(3)
    ]
    first_page = assert_success(account.send_request("GET", "/full-jobs", params={"limit": 2}))["jobs"]
    last_page = assert_success(account.send_request("GET", "/full-jobs", params={"after": first_page[-1]["id"]}))[
        "jobs"
    ]
    assert [job["id"] for job in first_page] == [job_ids[2], job_ids[1]]
    assert [job["id"] for job in last_page] == [job_ids[0]]


def test_reconciler_starts_a_missing_workflow_or_fails_its_job_after_the_queue_timeout(
    in_process, create_account, monkeypatch
):
    state_machine_arns = in_process.context.state_machines.arns
    with monkeypatch.context() as patch:
        patch.setitem(state_machine_arns, "full", state_machine_arns["full"] + "-missing")
        timed_out_account = create_account()
        timed_out_job_id = timed_out_account.start_job()
        in_process.clock.advance_time(hours=7)
        delayed_account = create_account()
        delayed_job_id = delayed_account.start_job()
    for job_id in (timed_out_job_id, delayed_job_id):
        assert in_process.context.state_machines.get_execution_status("full", job_id) is None
    in_process.clock.advance_time(minutes=2)
    in_process.invoke_function("reconciler")
    assert timed_out_account.get_job(timed_out_job_id)["error"]["code"] == "WORKFLOW_STOPPED"
    assert delayed_account.wait_for_job(delayed_job_id)["status"] == "succeeded"


def test_service_table_is_renamed_if_a_product_table_has_its_name(stack, database, tmp_path):
    example = ExampleDatabase.load_example(database)
    example.execute_sql("create table export_jobs (tenant_id text, report text); grant select on export_jobs to public")
    catalog_path = tmp_path / "catalog.toml"
    table_section = '[tables.export_jobs]\nwhere = "tenant_id = :account"\ncolumns = ["tenant_id", "report"]\n'
    catalog_path.write_text(f"{example.catalog.read_text()}\n{table_section}")
    with start_in_process_stack(stack, example.reader_dsn, catalog_path) as in_process:
        account, other_account = (Account.create_account(in_process, example) for _ in range(2))
        example.execute_sql("insert into export_jobs values (%s, 'Sales')", [account.id])
        other_account.create_key("Somebody else's")
        headers = {"Offramp-Actor-Name": "Zo%C3%AB%00%0A'x"}
        assert_success(account.send_request("POST", "/export-keys", json={"name": "=Old"}, headers=headers))
        key = account.create_key()
        job_id = account.wait_for_job(assert_success(key.start_job())["id"])["id"]
        export = account.download_job(job_id)

    assert export.read_json_rows("export_jobs") == [{"tenant_id": account.id, "report": "Sales"}]
    [job] = export.read_json_rows("offramp_export_jobs")
    assert (job["id"], job["started_by_id"], job["started_by_name"]) == (job_id, key.id, "Next provider")
    assert [row["name"] for row in export.read_json_rows("export_keys")] == ["=Old", "Next provider"]
    assert export.read_csv_rows("export_keys")[0][1] == "'=Old"
    audit_entries = [(row["action"], row["actor_name"]) for row in export.read_json_rows("export_audit_log")]
    assert audit_entries[::2] == [("Export key created", "Zoë 'x"), ("Full export started", "Next provider")]
    assert not export.contains_text(hashlib.sha256(key.secret.encode()).hexdigest())


def test_dropped_column_fails_the_job_and_new_column_counts_as_drift(stack, database, capsys):
    example = ExampleDatabase.load_example(database)
    example.execute_sql("alter table users add totp_secret text; alter table goals drop active")
    with start_in_process_stack(stack, example.reader_dsn, example.catalog) as in_process:
        account = Account.create_account(in_process, example)
        job = account.wait_for_job(account.start_job())
        in_process.invoke_function("reconciler")
        assert account.list_object_keys() == []
    assert (job["status"], job["error"]["code"]) == ("failed", "SCHEMA_MISMATCH")
    assert "active" in job["error"]["message"]
    metrics = read_metrics(capsys)
    assert (metrics["JobsFailed"], metrics["CatalogDrift"]) == (1, 2)


def test_new_job_acquires_the_lock_of_a_deleted_job(in_process, account):
    in_process.context.records.delete_records(Job, account.id, [account.start_job()])
    assert account.wait_for_job(account.start_job())["status"] == "succeeded"


def test_large_manifest_is_returned_as_a_link(account, monkeypatch):
    monkeypatch.setattr(responses, "_MAX_INLINE_BYTES", 10)
    manifest_path = f"/full-jobs/{account.wait_for_job(account.start_job())['id']}/manifest.json"
    assert account.send_request("GET", manifest_path).status_code == 302
    link = assert_success(account.send_request("GET", manifest_path, params={"redirect": "false"}), 200)
    assert "manifest.json" in link["url"]


def test_a_slow_cleanup_leaves_the_remaining_jobs_to_the_next_reconciliation(in_process, account, monkeypatch):
    for _ in range(2):
        account.wait_for_job(account.start_job())
    in_process.clock.advance_time(days=8)
    executions = in_process.context.executions
    delete_files = executions.delete_files

    def delete_files_slowly(*arguments):
        delete_files(*arguments)
        in_process.clock.advance_time(minutes=4)

    monkeypatch.setattr(executions, "delete_files", delete_files_slowly)
    for expected_count in (1, 0):
        in_process.invoke_function("reconciler")
        assert sum(key.endswith("manifest.json") for key in account.list_object_keys()) == expected_count
