"""Re-checks in the service: in the daily run, on request, and within the stack's daily budget."""

from datetime import UTC, datetime, timedelta

import pytest

from offramp.engine.warehouse import recheck
from offramp.warehouse_export import models
from tests.support.service import Account, assert_success, get_error_code, get_noon_days_ago, read_metrics

HISTORY_DAYS_AGO = (12, 10, 8, 6)


@pytest.fixture
def large_histories(monkeypatch):
    """Makes a history of two events large."""
    for module in (recheck, models):
        monkeypatch.setattr(module, "SMALL_HISTORY_EVENTS", 1)


def export_history(account):
    for days in HISTORY_DAYS_AGO:
        account.add_event(get_noon_days_ago(days))
    account.configure_warehouse(get_noon_days_ago(max(HISTORY_DAYS_AGO)))
    account.complete_runs()
    return account


def set_daily_budget(stack, event_count):
    stack.context.settings = stack.context.settings.model_copy(update={"recheck_events_per_day": event_count})


def complete_next_daily_runs(stack):
    """Advance the clock to 04:02 UTC of its next day, and drive that day's runs. Map each account id to its run id."""
    stack.clock.set_time(stack.clock().replace(hour=4, minute=2) + timedelta(days=1))
    run_ids = stack.fire_daily()
    for account_id, run_id in run_ids.items():
        stack.drive_run(account_id, run_id)
    return run_ids


def complete_next_rechecks(stack, *accounts):
    """Complete the next day's runs and re-checks. Return the event ids that the re-checks export, by account id."""
    complete_next_daily_runs(stack)
    run_ids = stack.fire_daily(recheck=True)
    return {
        account.id: account.download_event_ids(*account.complete_runs(run_ids[account.id]))
        for account in accounts
        if account.id in run_ids
    }


def get_rechecked_at(account):
    return datetime.fromisoformat(account.get_warehouse()["recheckedAt"])


def test_daily_run_rechecks_a_small_history(in_process, account):
    export_history(account)
    event_id = account.add_event(get_noon_days_ago(10))
    run = account.get_run(complete_next_daily_runs(in_process)[account.id])
    assert (account.download_event_ids(run), run["recheck"]) == ([event_id], False)
    assert get_rechecked_at(account) >= datetime.fromisoformat(run["createdAt"])
    assert in_process.fire_daily(recheck=True) == {}


@pytest.mark.usefixtures("large_histories")
def test_requested_recheck_covers_a_large_history(account):
    export_history(account)
    event_id = account.add_event(get_noon_days_ago(10))
    assert account.download_event_ids(*account.complete_runs()) == []
    run = assert_success(account.send_request("POST", "/warehouse/runs", json={"recheck": True}), 202)
    assert run["recheck"]
    assert account.download_event_ids(*account.complete_runs(run["id"])) == [event_id]
    assert get_rechecked_at(account) >= datetime.fromisoformat(run["createdAt"])


@pytest.mark.usefixtures("large_histories")
def test_recheck_requested_during_a_run_follows_that_run(account):
    export_history(account)
    event_id, active_run_id = account.add_event(get_noon_days_ago(10)), account.start_run()
    for _ in range(2):
        response = account.send_request("POST", "/warehouse/runs", json={"recheck": True})
        assert assert_success(response, 200)["id"] == active_run_id
    runs = account.complete_runs(active_run_id)
    assert [(run["recheck"], account.download_event_ids(run)) for run in runs] == [(False, []), (True, [event_id])]


@pytest.mark.parametrize("body", [{"reCheck": True}, {"recheck": "all"}])
def test_invalid_run_request_is_rejected(account, body):
    account.configure_warehouse(get_noon_days_ago(1))
    assert get_error_code(account.send_request("POST", "/warehouse/runs", json=body)) == (400, "INVALID_REQUEST")


@pytest.mark.usefixtures("large_histories")
@pytest.mark.long
def test_large_histories_share_the_daily_budget_longest_unchecked_first(in_process, create_account):
    accounts = first, second = [export_history(create_account()) for _ in range(2)]
    set_daily_budget(in_process, 6)
    first_id, second_id = (account.add_event(get_noon_days_ago(6)) for account in accounts)

    assert complete_next_rechecks(in_process, *accounts) == {first.id: [first_id], second.id: []}
    assert in_process.fire_daily(recheck=True) == {}, "a repeated trigger spent the budget again"
    assert get_rechecked_at(second) < get_rechecked_at(first)
    set_daily_budget(in_process, 2)
    assert complete_next_rechecks(in_process, *accounts) == {second.id: [second_id]}
    assert get_rechecked_at(second) > get_rechecked_at(first)


@pytest.mark.usefixtures("large_histories")
def test_failed_scheduled_recheck_sends_no_email_and_goes_last_for_three_days(in_process, create_account, capsys):
    failing, other = (export_history(create_account()) for _ in range(2))
    set_daily_budget(in_process, 4)
    complete_next_daily_runs(in_process)
    in_process.invoke_step("work_failed", failing.id, in_process.fire_daily(recheck=True)[failing.id])
    assert (failing.get_warehouse()["state"], failing.list_emails()) == ("active", [])
    assert read_metrics(capsys)["RunsFailed"] == 1
    assert list(complete_next_rechecks(in_process, failing, other)) == [other.id]
    in_process.clock.advance_time(days=2)
    assert list(complete_next_rechecks(in_process, failing, other)) == [failing.id]


@pytest.mark.usefixtures("large_histories")
def test_no_recheck_starts_shortly_before_the_next_daily_runs(in_process, account):
    export_history(account)
    complete_next_daily_runs(in_process)
    event = {"account": account.id, "time": in_process.clock().isoformat(), "events": 4}
    in_process.clock.advance_time(hours=19)
    assert "id" not in in_process.invoke_function("daily_begin", event)


@pytest.mark.usefixtures("large_histories")
@pytest.mark.long
def test_metric_counts_exports_whose_last_recheck_is_30_days_old(in_process, create_account, capsys):
    def read_overdue_count():
        in_process.invoke_function("reconciler")
        return read_metrics(capsys)["RechecksOverdue"]

    accounts = _, paused, removed = [export_history(create_account()) for _ in range(3)]
    in_process.clock.advance_time(days=29)
    assert read_overdue_count() == 0
    in_process.clock.advance_time(days=1)
    assert read_overdue_count() == 3
    paused.update_row(plan="free")
    assert_success(removed.send_request("DELETE", "/warehouse"), 204)
    in_process.clock.advance_time(days=-24)
    complete_next_daily_runs(in_process)
    in_process.clock.advance_time(days=25)
    assert read_overdue_count() == 1
    accounts[0].complete_runs(
        assert_success(accounts[0].send_request("POST", "/warehouse/runs", json={"recheck": True}), 202)["id"]
    )
    assert read_overdue_count() == 0


def test_run_counts_unexportable_events(account):
    account.add_event("infinity", received_at=get_noon_days_ago(1))
    account.configure_warehouse(get_noon_days_ago(1))
    [run] = account.complete_runs()
    assert (run["status"], run["unexportable"]) == ("succeeded", 1)


def test_only_the_segments_that_the_ledger_refers_to_are_stored(in_process, account):
    def list_segment_keys():
        return [key for key in account.list_object_keys() if key.endswith(".fingerprints")]

    export_history(account)
    assert len(list_segment_keys()) == 1
    account.add_event(get_noon_days_ago(10))
    failed_run_id = account.start_run()
    in_process.invoke_step("warehouse_plan", account.id, failed_run_id)
    in_process.invoke_step("warehouse_chunk", account.id, failed_run_id, task_index=0)
    in_process.invoke_step("work_failed", account.id, failed_run_id)
    [run] = account.complete_runs()
    assert run["rows"] == 1
    assert [run["id"] in key for key in list_segment_keys()] == [False, True]
    assert_success(account.send_request("DELETE", "/warehouse"), 204)
    assert list_segment_keys() == []


@pytest.mark.long
def test_daily_workflow_rechecks_a_large_history_after_the_daily_run(stack, stack_database):
    account, timestamp = Account.create_account(stack, stack_database), get_noon_days_ago(5)
    stack_database.execute_sql(
        "insert into events (app_id, id, occurred_at, type, received_at) "
        "select %s, gen_random_uuid(), at, 'pageview', at from generate_series(0, %s) n, "
        "lateral (select %s::timestamptz + n * interval '0.1 seconds') event(at)",
        [account.app_id, recheck.SMALL_HISTORY_EVENTS, timestamp],
    )
    account.configure_warehouse(timestamp)
    account.complete_runs()
    event_id = account.add_event(timestamp)
    assert stack.wait_for(stack.fire_daily(datetime.now(UTC) + timedelta(seconds=1))) == "SUCCEEDED"
    recheck_run, daily_run, _ = account.list_runs()
    assert (daily_run["rows"], recheck_run["recheck"], account.download_event_ids(recheck_run)) == (0, True, [event_id])
