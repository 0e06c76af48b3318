"""Warehouse runs: catch-up, the daily schedule, failures and file retention."""

from datetime import datetime, timedelta
from urllib.parse import unquote

import pytest

from tests.support.service import assert_success, get_error_code, get_noon_days_ago, read_metrics
from tests.support.stores import accept_upload, build_error_response


def format_day(days_ago):
    return f"{get_noon_days_ago(days_ago):%Y-%m-%d}"


def complete_next_scheduled_run(account):
    """Advance the clock to 04:02 UTC of its next day, and return that day's finished run."""
    clock = account.stack.clock
    clock.set_time(clock().replace(hour=4, minute=2) + timedelta(days=1))
    [run] = account.complete_runs(account.stack.fire_daily()[account.id])
    return run


@pytest.mark.parametrize("event_interval_days", [360, 7])
@pytest.mark.long
def test_consecutive_runs_catch_up_on_two_years(stack_account, event_interval_days):
    account = stack_account
    event_ids = [account.add_event(get_noon_days_ago(days)) for days in {*range(729, 0, -event_interval_days), 1}]
    account.configure_warehouse(get_noon_days_ago(729))
    runs = account.complete_runs()
    assert {run["status"] for run in runs} == {"succeeded"}
    assert len(runs) >= 729 // event_interval_days
    assert max(len(run["days"]) for run in runs) == 7
    assert account.download_event_ids(*runs) == sorted(event_ids)
    warehouse = account.get_warehouse()
    assert (warehouse["completeThrough"], warehouse["state"]) == (format_day(days_ago=1), "active")
    internal_keys = [
        key for key in account.list_object_keys() if not (key.startswith("warehouse/") or key.endswith(".fingerprints"))
    ]
    assert len(internal_keys) == 1, "expected one ledger and no plan"


def test_no_event_is_lost_between_catch_up_and_scheduled_runs(in_process, account):
    event_ids = [account.add_event(get_noon_days_ago(days)) for days in (14, 1)]
    account.configure_warehouse(get_noon_days_ago(14))
    first_run = account.wait_for_run(account.start_run())
    event_ids.append(account.add_event(get_noon_days_ago(13), received_at=in_process.clock()))
    in_process.invoke_step("warehouse_plan", account.id, first_run["next"])
    event_ids += [account.add_event(get_noon_days_ago(days), received_at=in_process.clock()) for days in (2, 0)]

    tomorrow = get_noon_days_ago(-1)
    in_process.clock.set_time(tomorrow.replace(hour=4, minute=2))
    assert in_process.fire_daily() == {}
    runs = [first_run, *account.complete_runs(first_run["next"])]
    assert (len(runs), runs[-1]["completeThrough"]) == (3, format_day(days_ago=0))
    assert account.download_event_ids(*runs) == sorted(event_ids)

    latest_event_id = account.add_event(tomorrow)
    run = complete_next_scheduled_run(account)
    assert (account.download_event_ids(run), run["startedBy"]["kind"]) == ([latest_event_id], "schedule")


def test_run_without_new_events_writes_a_manifest_and_no_file(account):
    yesterday = format_day(days_ago=1)
    account.add_event(get_noon_days_ago(1))
    account.configure_warehouse(get_noon_days_ago(1))
    [first_run], [second_run] = account.complete_runs(), account.complete_runs()
    manifest = assert_success(account.send_request("GET", f"/warehouse/runs/{second_run['id']}/manifest.json"))
    assert first_run["rowsByDay"] == {yesterday: 1}
    assert second_run["id"] > first_run["id"]
    assert (manifest["run"], manifest["files"], manifest["completeThrough"]) == (second_run["id"], [], yesterday)


def test_account_has_one_active_run_and_one_scheduled_run_per_day(in_process, account):
    account.configure_warehouse(get_noon_days_ago(1))
    run_id = in_process.fire_daily()[account.id]
    assert assert_success(account.send_request("POST", "/warehouse/runs"), 200)["id"] == run_id
    assert account.get_warehouse()["running"] == run_id
    assert get_error_code(account.send_request("GET", f"/warehouse/runs/{run_id}/files")) == (409, "NOT_READY")
    account.wait_for_run(run_id)
    assert in_process.fire_daily() == {}


def test_downgrade_pauses_the_export_and_upgrade_resumes_it_without_a_gap(in_process, account):
    account.configure_warehouse(get_noon_days_ago(3))
    account.complete_runs()
    account.update_row(plan="free")
    pending_event_ids = [
        account.add_event(get_noon_days_ago(2), received_at=in_process.clock()),
        account.add_event(get_noon_days_ago(0)),
    ]
    assert get_error_code(account.send_request("POST", "/warehouse/runs")) == (403, "PLAN_EXCLUDED")
    in_process.clock.advance_time(days=1)
    run_id = in_process.fire_daily()[account.id]
    assert in_process.drive_run(account.id, run_id) == "SUCCEEDED"
    warehouse, run = account.get_warehouse(), account.get_run(run_id)
    assert (warehouse["state"], warehouse["unavailable"]["code"]) == ("paused", "PLAN_EXCLUDED")
    assert warehouse["lastError"] is None
    assert (run["status"], run["error"]["code"], account.list_emails()) == ("skipped", "PLAN_EXCLUDED", [])
    assert not [key for key in account.list_object_keys() if run_id in key]

    in_process.clock.advance_time(days=10)
    account.update_row(plan="agency")
    assert account.download_event_ids(*account.complete_runs()) == sorted(pending_event_ids)


def test_excluded_plan_cannot_configure_the_export(create_account):
    account = create_account(plan="free")
    response = account.send_request("PUT", "/warehouse", json={"startDay": format_day(days_ago=1)})
    assert get_error_code(response) == (403, "PLAN_EXCLUDED")
    warehouse = account.get_warehouse()
    assert (warehouse["state"], warehouse["unavailable"]["code"]) == ("not_set_up", "PLAN_EXCLUDED")


def test_consecutive_failures_send_one_email_and_the_next_success_exports_their_events(account, store, capsys):
    event_id = account.add_event(get_noon_days_ago(1))
    account.configure_warehouse(get_noon_days_ago(1), destination=store.build_destination(), secretAccessKey="secret")
    store.response = build_error_response(403, "AccessDenied")
    failed_runs = [complete_next_scheduled_run(account) for _ in range(2)]
    assert [(run["status"], run["error"]["storeCode"]) for run in failed_runs] == [("failed", "AccessDenied")] * 2
    warehouse = account.get_warehouse()
    assert (warehouse["state"], warehouse["completeThrough"]) == ("failing", None)
    assert warehouse["lastError"] == failed_runs[1]["error"]
    code_counts = [email["BodyText"].count("AccessDenied: ") for email in account.list_emails()]
    assert code_counts == [1, 1], "expected one email to the owner and one to the admin"
    assert read_metrics(capsys)["RunsFailed"] == 1

    store.response = accept_upload
    run = complete_next_scheduled_run(account)
    assert (account.download_event_ids(run), account.get_warehouse()["lastError"]) == ([event_id], None)
    assert list(store.objects) == [*account.download_run_files(run), f"runs/{run['id']}.json"]

    store.response = build_error_response(403, "AccessDenied")
    complete_next_scheduled_run(account)
    assert len(account.list_emails()) == 4


def test_retried_task_uploads_only_unrecorded_files(account, store):
    def throttle_second_request(request):
        return build_error_response(503, "SlowDown") if len(store.requests) == 2 else accept_upload(request)

    event_ids = [account.add_event(get_noon_days_ago(days)) for days in (3, 2, 1)]
    account.configure_warehouse(get_noon_days_ago(3), destination=store.build_destination(), secretAccessKey="secret")
    store.response = throttle_second_request
    [run] = account.complete_runs()
    first_path, second_path, third_path = account.download_run_files(run)
    uploaded_paths = [unquote(request.path).removeprefix("/data/") for request in store.requests]
    assert uploaded_paths == [first_path, second_path, second_path, third_path, f"runs/{run['id']}.json"]
    assert account.download_event_ids(run) == sorted(event_ids)


def test_hosted_files_are_available_for_29_days_and_deleted_within_30(in_process, account):
    event_id = account.add_event(get_noon_days_ago(1))
    account.configure_warehouse(get_noon_days_ago(1))
    [run] = account.complete_runs()
    in_process.clock.advance_time(days=29)
    in_process.invoke_function("reconciler")
    assert account.download_event_ids(run) == [event_id]

    in_process.clock.set_time(datetime.fromisoformat(run["createdAt"]) + timedelta(days=30, minutes=-5))
    for file_path in ("files", "files/1", "manifest.json"):
        response = account.send_request("GET", f"/warehouse/runs/{run['id']}/{file_path}")
        assert get_error_code(response) == (410, "EXPIRED")
    in_process.invoke_function("reconciler")
    assert {key.partition("/")[0] for key in account.list_object_keys()} == {"ledgers"}
    assert account.download_event_ids(*account.complete_runs()) == []


def test_late_run_metric_counts_accounts_without_a_finished_run_at_0500_utc(in_process, create_account, capsys):
    in_process.clock.set_time(get_noon_days_ago(0))
    on_time_account, late_account = create_account(), create_account()
    for account in (on_time_account, late_account):
        account.configure_warehouse(get_noon_days_ago(1))
    in_process.clock.set_time(get_noon_days_ago(-1).replace(hour=4, minute=30))
    on_time_account.complete_runs()
    late_run_counts = []
    for _ in range(2):
        in_process.invoke_function("reconciler")
        late_run_counts.append(read_metrics(capsys)["RunsLate"])
        in_process.clock.advance_time(hours=1)
    assert late_run_counts == [0, 1]


def test_missing_ledger_restarts_the_export(in_process, account):
    event_id = account.add_event(get_noon_days_ago(1))
    account.configure_warehouse(get_noon_days_ago(1))
    account.complete_runs()
    in_process.context.objects.delete_prefix("ledgers/")
    assert account.download_event_ids(*account.complete_runs()) == [event_id]
