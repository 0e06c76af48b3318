"""Many accounts that are due at the same time, of which one is very large and one has a missing bucket."""

import re
from itertools import accumulate

import pytest

from offramp.common.timers import run_periodically
from offramp.executions.models import Run
from tests.fault_injection.checks import check_full_export, check_warehouse
from tests.fault_injection.harness import start_fault_harness
from tests.fault_injection.product import READER_ROLE
from tests.support.polling import wait_until

# The exports' connections, and how many of them are in a blocked COPY.
CONNECTION_COUNTS_QUERY = (
    "select count(*), count(*) filter (where wait_event = 'PgSleep') "
    f"from pg_stat_activity where usename = '{READER_ROLE}'"
)


def count_peak_connections(server_log):
    messages = re.findall(rf"^\d+ {READER_ROLE} LOG:  (connection authorized|disconnection)", server_log, re.MULTILINE)
    return max(accumulate(-1 if message == "disconnection" else 1 for message in messages))


def check_daily_schedule(harness, *, account_count, large_event_count):
    product, warehouse_slot_count = harness.product, len(harness.connection_pools.warehouse)
    # The large account is configured first, so it has waited longest and is first in the day's list.
    large_account = harness.create_account(event_count=large_event_count, day_count=4).configure_delivery()
    failing_account = harness.create_account(day_count=1).configure_delivery(bucket="no-such-bucket")
    small_accounts = [harness.create_account(day_count=1).configure_delivery() for _ in range(account_count - 2)]
    harness.wait_until_idle()
    log_offset, samples = product.server.log_path.stat().st_size, []

    def sample_connections():
        samples.append(sampling_connection.execute(CONNECTION_COUNTS_QUERY).fetchone())

    def list_finished_account_ids():
        return {run.account for run in harness.scan_records(Run) if not run.is_active}

    with product.open_connection(autocommit=True) as sampling_connection, run_periodically(sample_connections, 0.02):
        # However fast the machine is, the large account keeps its connections until all others have finished.
        with product.block_copies("events", large_account.id):
            with product.block_copies("events", *(account.id for account in small_accounts)):
                daily_arn = harness.stack.fire_daily(harness.generate_schedule_time())
                job_id = small_accounts[0].start_job()
                wait_until(lambda: samples and samples[-1][1] >= warehouse_slot_count, timeout_seconds=600)
            expected_ids = {account.id for account in (failing_account, *small_accounts)}
            wait_until(
                lambda: list_finished_account_ids() >= expected_ids,
                timeout_seconds=1800,
                poll_interval_seconds=0.05 + account_count / 100,  # Polling more often would slow the emulator.
            )
            assert large_account.id not in list_finished_account_ids()
        assert harness.stack.wait_for(daily_arn) == "SUCCEEDED"

    server_log = product.server.log_path.read_bytes()[log_offset:].decode()
    assert "too many connections" not in server_log
    sampled_peak, peak_copy_count = map(max, zip(*samples, strict=True))
    logged_peak = count_peak_connections(server_log)
    assert sampled_peak <= harness.connection_cap
    # More files than slots were waiting to be read.
    assert peak_copy_count <= warehouse_slot_count
    assert warehouse_slot_count <= logged_peak <= harness.connection_cap
    print(f"Peak connections: {logged_peak} logged, {sampled_peak} sampled; the cap is {harness.connection_cap}.")

    check_full_export(small_accounts[0], small_accounts[0].wait_for_job(job_id))
    for account in (large_account, *small_accounts):
        assert [run["status"] for run in account.list_runs()] == ["succeeded"]
        check_warehouse(account)
    [failed_run] = failing_account.list_runs()
    assert (failed_run["status"], failed_run["error"]["storeCode"]) == ("failed", "NoSuchBucket")
    assert len(failing_account.list_emails()) == 1


@pytest.mark.long
def test_six_accounts_stay_within_the_connection_cap(fault_harness):
    check_daily_schedule(fault_harness, account_count=6, large_event_count=2_000)


@pytest.mark.long
def test_two_hundred_accounts_stay_within_the_connection_cap():
    with start_fault_harness() as harness:
        check_daily_schedule(harness, account_count=200, large_event_count=1_000_000)
