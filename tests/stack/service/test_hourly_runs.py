"""Hourly runs in the service: their schedule, the fallback to daily runs, and their alarms, mails and audit entries."""

import re
from collections import Counter
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl

import pytest

from offramp.common.deployment import HOURLY_SLOT_MINUTES
from offramp.warehouse_export.schedule import count_late_runs, get_slot_index
from offramp_cli.local.stack import ADMIN
from tests.support.portal_client import PortalClient
from tests.support.service import assert_success, get_noon_days_ago, read_metrics
from tests.support.stores import accept_upload, build_error_response
from tests.support.tenants import Tenant

HOUR = timedelta(hours=1)


def move_to_slot(timestamp, account):
    return timestamp.replace(minute=get_slot_index(account.id) * HOURLY_SLOT_MINUTES + 3)


@pytest.fixture
def hourly_account(in_process, create_account):
    """An account with hourly runs from today. The clock is in its slot after 12:00 UTC."""
    account = create_account(plan="agency")
    in_process.clock.set_time(move_to_slot(get_noon_days_ago(-1), account))
    account.configure_warehouse(in_process.clock(), frequency="hourly")
    return account


def complete_next_hourly_run(account, hour_count=1):
    """Advance the clock by `hour_count`, and return the run that the hourly schedule then starts, or None."""
    account.stack.clock.advance_time(hours=hour_count)
    run_id = account.stack.fire_hourly().get(account.id)
    return run_id and account.wait_for_run(run_id)


@pytest.mark.long
def test_hourly_rule_starts_a_run_that_exports_the_events_of_today(stack, stack_account):
    stack_account.update_row(plan="agency")
    stack_account.configure_warehouse(get_noon_days_ago(1), frequency="hourly")
    event_id = stack_account.add_event(datetime.now(UTC))
    assert stack.wait_for(stack.fire_hourly(move_to_slot(datetime.now(UTC), stack_account))) == "SUCCEEDED"
    run = stack_account.list_runs()[-1]
    assert (run["startedBy"]["kind"], stack_account.download_event_ids(run)) == ("schedule", [event_id])


def test_slots_spread_the_accounts_evenly():
    account_counts = Counter(get_slot_index(str(account_id)) for account_id in range(12_000))
    assert sorted(account_counts) == list(range(60 // HOURLY_SLOT_MINUTES))
    assert max(account_counts.values()) < 1_100


def test_account_gets_one_run_in_its_slot_unless_one_is_active(in_process, hourly_account, create_account):
    create_account(plan="agency").configure_warehouse(in_process.clock())
    started_run_ids = []
    for _ in range(60 // HOURLY_SLOT_MINUTES):
        in_process.clock.advance_time(minutes=HOURLY_SLOT_MINUTES)
        started_run_ids += in_process.fire_hourly().items()
    [(account_id, run_id)] = started_run_ids
    assert account_id == hourly_account.id
    assert complete_next_hourly_run(hourly_account) is None
    assert hourly_account.wait_for_run(run_id)["files"] == 0
    assert in_process.fire_hourly() == {}, "a repeated trigger started another run"
    assert complete_next_hourly_run(hourly_account)["status"] == "succeeded"


def test_downgrade_falls_back_to_daily_runs_without_a_gap(in_process, hourly_account):
    account, clock = hourly_account, in_process.clock
    event_ids = [account.add_event(clock())]
    runs = [complete_next_hourly_run(account)]
    assert (account.download_event_ids(*runs), runs[0]["completeThrough"]) == (event_ids, None)

    account.update_row(plan="pro")
    runs.append(complete_next_hourly_run(account))
    event_ids.append(account.add_event(clock()))
    assert complete_next_hourly_run(account) is None
    warehouse = account.get_warehouse()
    assert (warehouse["state"], warehouse["frequency"], warehouse["hourlyAllowed"]) == ("active", "hourly", False)
    clock.advance_time(hours=13)
    todays_event_id = account.add_event(clock() - HOUR)
    runs.append(account.wait_for_run(in_process.fire_daily()[account.id]))
    assert account.download_event_ids(*runs) == sorted(event_ids)

    account.update_row(plan="agency")
    clock.advance_time(hours=24)
    runs.append(account.wait_for_run(in_process.fire_daily()[account.id]))
    event_ids += [todays_event_id, account.add_event(clock())]
    runs.append(complete_next_hourly_run(account))
    assert account.download_event_ids(*runs) == sorted(event_ids)


def test_export_is_late_after_two_missed_runs(in_process, hourly_account):
    def count_late_runs_after(duration):
        return count_late_runs(in_process.context.records, in_process.clock() + duration)

    assert [count_late_runs_after(2 * HOUR), count_late_runs_after(3 * HOUR)] == [0, 1]
    complete_next_hourly_run(hourly_account, hour_count=3)
    assert count_late_runs_after(2 * HOUR) == 0
    hourly_account.configure_warehouse(in_process.clock(), frequency="daily")
    assert count_late_runs_after(3 * HOUR) == 0


def test_failing_export_sends_one_mail_and_one_alarm_a_day(in_process, hourly_account, store, capsys):
    account, denied_response = hourly_account, build_error_response(403, "AccessDenied")
    account.configure_warehouse(in_process.clock(), destination=store.build_destination(), secretAccessKey="secret")

    def run_with_response(response, hour_count=1):
        """Return the run's status, the number of mails so far to each of two admins, and whether the alarm fires."""
        store.response = response
        status = complete_next_hourly_run(account, hour_count)["status"]
        return status, len(account.list_emails()) // 2, "RunsFailed" in read_metrics(capsys)

    assert run_with_response(denied_response) == ("failed", 1, True)
    assert run_with_response(accept_upload) == ("succeeded", 1, False)
    assert run_with_response(denied_response) == ("failed", 1, False)
    assert run_with_response(denied_response, hour_count=24) == ("failed", 2, True)
    assert run_with_response(denied_response, hour_count=25) == ("failed", 2, True)
    assert "tried again each hour" in account.list_emails()[0]["BodyText"]


def test_audit_log_can_omit_routine_exports(hourly_account):
    for _ in range(2):
        complete_next_hourly_run(hourly_account)
    hourly_account.complete_runs()

    def list_entries(**parameters):
        entries = assert_success(hourly_account.send_request("GET", "/audit-log", params=parameters))["entries"]
        return [(entry["action"], entry["actor"]["kind"]) for entry in entries]

    manual_entries = [(action, "user") for action in ("Data exported", "Warehouse run requested")]
    assert list_entries(limit=3) == [*manual_entries, ("Data exported", "schedule")]
    assert list_entries(limit=3, routine="false") == [*manual_entries, ("Warehouse export set up", "user")]

    portal = PortalClient(hourly_account.stack.http, Tenant(**vars(hourly_account)), ADMIN)
    hiding_query = re.search(r'id="log-routine" href="[^"?]*\?([^"#]*)', portal.first_page)[1]
    pages = portal.first_page, portal.get_page(**dict(parse_qsl(hiding_query))).text
    assert [page.count("Data exported") for page in pages] == [3, 1]
