"""Delivery of erasure notices, and its order relative to exports that can contain the erased events."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from threading import Event
from urllib.parse import urlsplit

import pytest

from offramp.common.clock import to_epoch_ms
from offramp.executions.models import build_direct_download_lease_group
from offramp.warehouse_export import schedule
from offramp.warehouse_export.steps import plan as plan_step
from offramp.warehouse_export.steps import write as write_step
from offramp_cli.local.postgres import run_embedded_postgres
from tests.support.exports import read_direct_download
from tests.support.in_process import start_in_process_stack
from tests.support.polling import wait_until
from tests.support.postgres import Database, ExampleDatabase
from tests.support.service import (
    HOST_ACTOR,
    Account,
    assert_success,
    get_error_code,
    get_noon_days_ago,
    read_metrics,
    scan_items,
)
from tests.support.stores import accept_upload, build_error_response

ERASED_ID = "person-4711"


def erase_events(account):
    """Delete the events of `ERASED_ID` and report the erasure, as a host would. Return the receipt."""
    account.database.execute_sql(
        "delete from events where app_id = %s and visitor_id = %s", [account.app_id, ERASED_ID]
    )
    return account.report_erasure(ERASED_ID)


def download_erased_ids(account, *runs):
    """Return the list of ids of each notice that `runs` wrote."""
    rows_by_path = account.download_run_files(*runs)
    return [row["ids"] for path, rows in rows_by_path.items() if path.startswith("erasures/") for row in rows]


def configure_delivery(account, store):
    account.configure_warehouse(get_noon_days_ago(1), destination=store.build_destination(), secretAccessKey="secret")


def list_uploaded_prefixes(store):
    """Return the first path segment of each object in `store`, in upload order."""
    return [key.partition("/")[0] for key in store.objects]


def test_next_run_writes_the_notice_and_deletes_the_stored_ids(in_process, account, capsys):
    account.configure_warehouse(get_noon_days_ago(1))
    body = {"appId": f" {account.app_id.upper()} ", "ids": [ERASED_ID, 42, ERASED_ID, "Zoë\n"]}
    receipt = assert_success(account.send_request("POST", "/erasures", actor=HOST_ACTOR, json=body), 202)
    assert ERASED_ID in str(scan_items(in_process, in_process.transient_table))
    assert ERASED_ID not in str(scan_items(in_process, in_process.records_table)), "the records table has backups"

    [run] = account.complete_runs()
    erased_at_ms = to_epoch_ms(datetime.fromisoformat(receipt["erasedAt"]))
    assert account.download_run_files(run) == {
        f"erasures/dt={run['createdAt'][:10]}/erasures-{run['id']}.ndjson.gz": [
            {"app_id": account.app_id, "ids": [ERASED_ID, "42", "Zoë\n"], "erased_at": erased_at_ms}
        ]
    }
    assert (receipt["queued"], run["rows"], run["erasures"]) == (True, 0, 1)
    assert ERASED_ID not in str([scan_items(in_process), capsys.readouterr()])
    assert download_erased_ids(account, *account.complete_runs()) == []


def test_notice_has_the_ids_of_each_column_and_all_of_them_in_ids(account):
    account.configure_warehouse(get_noon_days_ago(1))
    for fields in ({"userIds": [7]}, {"visitorIds": ["v", "7"], "userIds": ["7"], "ids": ["both"]}):
        assert_success(account.send_request("POST", "/erasures", json={"appId": account.app_id, **fields}), 202)
    [notices] = account.download_run_files(*account.complete_runs()).values()
    assert [(notice["ids"], notice["visitor_ids"], notice["user_ids"]) for notice in notices] == [
        (["7"], [], ["7"]),
        (["v", "7", "both"], ["v", "7", "both"], ["7", "both"]),
    ]


@pytest.mark.long
def test_request_replaces_an_active_job_that_is_older_than_an_erasure(in_process, account):
    account.add_event(get_noon_days_ago(1), visitor_id=ERASED_ID)
    other_event_id, key = account.add_event(get_noon_days_ago(1)), account.create_key()
    old_job_id = account.start_job()
    with in_process.hold_snapshot(account.id, old_job_id):
        in_process.invoke_step("full_plan", account.id, old_job_id)
        erase_events(account)
        job_id = assert_success(key.start_job(), 202)["id"]
    assert assert_success(key.start_job(), 200)["id"] == job_id

    error = account.wait_for_job(old_job_id)["error"]
    assert (error["code"], job_id in error["message"]) == ("CANCELLED", True)
    assert account.wait_for_job(job_id)["status"] == "succeeded"
    assert [row["id"] for row in account.download_job(job_id).read_json_rows("events")] == [other_event_id]
    assert {"job": old_job_id, "replacedBy": job_id} in [entry["details"] for entry in account.get_audit_log()]


def test_portal_does_not_reuse_a_direct_download_that_is_older_than_an_erasure(in_process, account, run_before_upload):
    account.add_event(get_noon_days_ago(1), visitor_id=ERASED_ID)
    other_event_id = account.add_event(get_noon_days_ago(1))
    link = assert_success(account.send_request("POST", "/portal-links"))["url"]
    headers = {"Cookie": f"offramp={in_process.context.portal_sessions.open_session(link.partition('link=')[2])}"}
    form = {"token": re.search(r'data-token="(\w+)"', in_process.http.get("/portal", headers=headers).text)[1]}
    # Every request is then within the grace period in which it can reuse the previous file.
    in_process.clock.freeze_time(in_process.clock())

    def request_download_url():
        return in_process.http.post("/portal/full.zip", headers=headers, data=form).headers["location"]

    run_before_upload(".zip", lambda: erase_events(account))
    first_url, second_url, third_url = (request_download_url() for _ in range(3))

    export = read_direct_download(in_process.http.get(second_url).content)
    assert [row["id"] for row in export.read_json_rows("events")] == [other_event_id]
    assert urlsplit(first_url).path != urlsplit(second_url).path == urlsplit(third_url).path


def test_job_is_replaced_also_if_the_clock_of_the_report_is_behind(in_process, account):
    erase_events(account)
    old_job_id = account.start_job()
    in_process.clock.advance_time(seconds=-30)
    erase_events(account)
    assert account.start_job() != old_job_id


def test_paused_export_delivers_notices_but_no_events(in_process, account, store):
    event_id = account.add_event(get_noon_days_ago(1))
    configure_delivery(account, store)
    account.update_row(plan="free")
    erase_events(account)
    [run] = account.complete_runs(in_process.fire_daily()[account.id])
    assert download_erased_ids(account, run) == [[ERASED_ID]]
    assert (account.download_event_ids(run), run["completeThrough"]) == ([], None)
    assert list_uploaded_prefixes(store) == ["erasures", "runs"]
    account.update_row(plan="pro")
    assert account.download_event_ids(*account.complete_runs()) == [event_id]


def test_no_id_is_stored_without_a_warehouse_export(in_process, account):
    assert erase_events(account)["queued"] is False
    assert ERASED_ID not in str(scan_items(in_process))
    account.configure_warehouse(get_noon_days_ago(1))
    erase_events(account)
    assert_success(account.send_request("DELETE", "/warehouse"))
    assert ERASED_ID not in str(scan_items(in_process))


def test_reconciler_deletes_the_ids_after_an_interrupted_removal(in_process, account, simulate_outage):
    account.configure_warehouse(get_noon_days_ago(1))
    erase_events(account)
    with simulate_outage("dynamodb", "BatchWriteItem"):
        assert get_error_code(account.send_request("DELETE", "/warehouse")) == (503, "SERVICE_UNAVAILABLE")
    in_process.clock.advance_time(minutes=2)
    in_process.invoke_function("reconciler")
    assert ERASED_ID not in str(scan_items(in_process))


def test_notice_waits_for_full_exports_that_started_before_it(in_process, account):
    account.configure_warehouse(get_noon_days_ago(1))
    job_id, earlier_run_id = account.start_job(), account.start_run()
    erase_events(account)
    assert download_erased_ids(account, account.wait_for_run(earlier_run_id)) == []
    run_id = account.start_run()
    assert in_process.invoke_step("warehouse_plan", account.id, run_id)["outcome"] == "wait"
    account.wait_for_job(job_id)
    with in_process.context.leases.acquire_lease(build_direct_download_lease_group(account.id), [0]):
        assert in_process.invoke_step("warehouse_plan", account.id, run_id)["outcome"] == "wait"
    account.start_job()
    assert download_erased_ids(account, account.wait_for_run(run_id)) == [[ERASED_ID]]


def test_notice_is_retained_after_a_failed_run_and_counted_as_undelivered(in_process, account, store, capsys):
    def reject_manifest(request):
        return build_error_response(403, "AccessDenied") if "/runs/" in request.path else accept_upload(request)

    configure_delivery(account, store)
    erase_events(account)
    store.response = reject_manifest
    assert account.complete_runs()[0]["status"] == "failed"
    in_process.clock.advance_time(hours=27)
    in_process.invoke_function("reconciler")
    assert read_metrics(capsys)["ErasuresUndelivered"] == 1

    store.response = accept_upload
    assert download_erased_ids(account, *account.complete_runs()) == [[ERASED_ID]]
    in_process.invoke_function("reconciler")
    assert read_metrics(capsys)["ErasuresUndelivered"] == 0


def test_notice_reported_during_a_run_is_written_by_the_next_run(account, run_before_upload):
    event_id = account.add_event(get_noon_days_ago(1), visitor_id=ERASED_ID)
    account.configure_warehouse(get_noon_days_ago(1))
    run_before_upload(".ndjson.gz", lambda: erase_events(account))
    [first_run], [next_run] = account.complete_runs(), account.complete_runs()
    assert (account.download_event_ids(first_run), download_erased_ids(account, first_run)) == ([event_id], [])
    assert (account.download_event_ids(next_run), download_erased_ids(account, next_run)) == ([], [[ERASED_ID]])


def test_notices_beyond_the_limit_are_written_by_follow_up_runs(account, monkeypatch):
    for module in (plan_step, schedule):
        monkeypatch.setattr(module, "MAX_NOTICES_IN_RUN", 2)
    account.configure_warehouse(get_noon_days_ago(1))
    for erased_id in "abc":
        account.report_erasure(erased_id)
    assert [download_erased_ids(account, run) for run in account.complete_runs()] == [[["a"], ["b"]], [["c"]]]


@pytest.fixture
def planned_run_id(in_process, account, store):
    """A planned run with one file to write, which contains an event of `ERASED_ID`."""
    account.add_event(get_noon_days_ago(1), visitor_id=ERASED_ID)
    configure_delivery(account, store)
    run_id = account.start_run()
    in_process.invoke_step("warehouse_plan", account.id, run_id)
    return run_id


def test_notice_waits_for_the_upload_of_a_failed_run(in_process, account, store, planned_run_id):
    upload_unblocked = Event()
    store.response = lambda request: upload_unblocked.wait(timeout=60) and accept_upload(request)
    with ThreadPoolExecutor() as pool:
        stale_worker = pool.submit(in_process.invoke_step, "warehouse_chunk", account.id, planned_run_id, task_index=0)
        wait_until(lambda: store.requests)
        in_process.invoke_step("work_failed", account.id, planned_run_id)
        erase_events(account)
        next_run_id = account.start_run()
        plan_result = in_process.invoke_step("warehouse_plan", account.id, next_run_id)
        upload_unblocked.set()
    assert (plan_result["outcome"], stale_worker.result()["outcome"]) == ("wait", "stop")
    account.complete_runs(next_run_id)
    assert list_uploaded_prefixes(store) == ["events", "erasures", "runs"]
    assert not [key for key in account.list_object_keys() if planned_run_id in key]


def test_worker_that_read_before_the_erasure_uploads_nothing_after_the_notice(
    in_process, account, store, planned_run_id, monkeypatch
):
    original_build_files = write_step.build_files

    def build_files_then_deliver_notice(*arguments):
        [built_file] = original_build_files(*arguments)
        assert built_file.entry.row_count == 1
        in_process.invoke_step("work_failed", account.id, planned_run_id)
        erase_events(account)
        account.complete_runs()
        return [built_file]

    monkeypatch.setattr(write_step, "build_files", build_files_then_deliver_notice)
    assert in_process.invoke_step("warehouse_chunk", account.id, planned_run_id, task_index=0)["outcome"] == "stop"
    assert list_uploaded_prefixes(store) == ["erasures", "runs"]


@pytest.mark.long
def test_exports_wait_until_the_standby_has_replayed_the_erasure(stack):
    with run_embedded_postgres() as primary:
        example = ExampleDatabase.load_example(Database.create_database(primary))
        account = Account.create_account(None, example)
        erased_event_id = account.add_event(get_noon_days_ago(1), visitor_id=ERASED_ID)
        other_event_id = account.add_event(get_noon_days_ago(1))
        with (
            primary.run_standby({"hot_standby_feedback": "on"}) as standby,
            start_in_process_stack(stack, standby.build_dsn(example.name), example.catalog) as in_process,
        ):
            account, replica = account.bind_stack(in_process), Database(standby, example.name)
            account.configure_warehouse(get_noon_days_ago(1))
            earlier_run_id = account.start_run()
            replica.execute_sql("select pg_wal_replay_pause()")
            wait_until(lambda: replica.query_value("select pg_get_wal_replay_pause_state()") == "paused")
            erase_events(account)

            earlier_run = account.wait_for_run(earlier_run_id)
            assert account.download_event_ids(earlier_run) == sorted([erased_event_id, other_event_id])
            assert download_erased_ids(account, earlier_run) == []
            run_id, job_id = account.start_run(), account.start_job()
            assert in_process.invoke_step("warehouse_plan", account.id, run_id)["outcome"] == "wait"
            assert in_process.invoke_step("full_hold", account.id, job_id)["outcome"] == "wait"
            assert get_error_code(account.send_request("GET", "/full.zip")) == (503, "REPLICA_LAGGING")

            replica.execute_sql("select pg_wal_replay_resume()")
            # The standby's replay time advances only with a later commit.
            account.update_row(name="Renamed")
            run = account.wait_for_run(run_id)
            assert erased_event_id not in account.download_event_ids(run)
            assert download_erased_ids(account, run) == [[ERASED_ID]]
            assert account.wait_for_job(job_id)["consistent"] is True
            assert [row["id"] for row in account.download_job(job_id).read_json_rows("events")] == [other_event_id]
