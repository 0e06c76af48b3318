"""An export never blocks a migration for long, and its result is still correct."""

import pytest

from tests.fault_injection.checks import check_full_export, check_warehouse, get_attempt_number
from tests.support.polling import wait_until
from tests.support.stack import list_worker_processes


def run_migration(product, statement):
    """A blocked COPY never finishes, so `statement` meets its lock timeout only if the export releases its locks."""
    with product.open_connection(autocommit=True) as connection:
        connection.execute("set lock_timeout = '10s'")
        connection.execute(statement)


@pytest.mark.long
def test_job_does_not_block_a_rewrite_of_the_table_it_is_reading(fault_harness):
    product, account = fault_harness.product, fault_harness.create_account()
    with product.block_copies("wallets", account.id):
        job_id = account.start_job()
        wait_until(product.count_blocked_copies)
        product.transfer_funds(account.id, 1, 2, 5)
        run_migration(product, "alter table wallets alter balance type integer using balance + 0")

    job = account.wait_for_job(job_id)
    check_full_export(account, job)
    assert (job["consistent"], get_attempt_number(account, job)) == (True, 2)


@pytest.mark.long
def test_run_does_not_block_alter_table(fault_harness):
    product, account = fault_harness.product, fault_harness.create_account(day_count=1).configure_delivery()
    with product.block_copies("events", account.id):
        run_id = account.start_run()
        wait_until(product.count_blocked_copies)
        run_migration(product, "alter table events alter visitor_id set default 'nobody'")

    assert account.wait_for_run(run_id)["status"] == "succeeded"
    check_warehouse(account)


def test_snapshot_holder_does_not_block_create_index_concurrently(fault_harness):
    product, account = fault_harness.product, fault_harness.create_account()
    with product.block_copies("wallets", account.id):
        job_id = account.start_job()
        wait_until(product.count_blocked_copies)
        assert product.count_sessions("backend_xmin is not null and query not like 'copy %'")
        product.transfer_funds(account.id, 1, 2, 5)
        run_migration(product, "create index concurrently on tenants (version)")

    job = account.wait_for_job(job_id)
    check_full_export(account, job)
    assert job["consistent"] is True


def test_query_of_a_killed_worker_does_not_block_alter_table(fault_harness):
    product, account = fault_harness.product, fault_harness.create_account()
    with product.block_copies("wallets", account.id):
        job_id = account.start_job()
        wait_until(product.count_blocked_copies)
        for process in list_worker_processes(fault_harness.stack, "full_part"):
            process.kill()
        run_migration(product, "alter table wallets alter balance set default 0")

    job = account.wait_for_job(job_id)
    check_full_export(account, job)
    assert job["consistent"] is True
