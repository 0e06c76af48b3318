"""Kills a worker after each write of a job or a run in turn, because random faults rarely hit a narrow window."""

from itertools import count

import pytest

from offramp.aws.leases import Lease
from offramp.warehouse_export.models import ErasureNotice
from tests.fault_injection.checks import check_full_export, check_mail, check_retention, check_warehouse
from tests.fault_injection.faults import STEPS
from tests.fault_injection.product import TABLE_NAMES
from tests.fault_injection.table_checks import check_tables
from tests.support.service import assert_success

pytestmark = [pytest.mark.long, pytest.mark.parametrize("abort_workflows", [False, True], ids=["retried", "aborted"])]


class CrashInterceptor:
    """Kills the worker that makes the write numbered `write_number`, not counting writes of leases.

    With `abort_workflows` it also aborts the workflows, so that nothing retries the interrupted step.
    """

    def __init__(self, harness, write_number, abort_workflows):
        self._harness, self._write_number, self._abort_workflows = harness, write_number, abort_workflows
        self._write_numbers = count(1)
        self.crash_point = None

    def __call__(self, call):
        response = call.forward_request()
        is_step = call.worker and call.worker.function_name in (*STEPS, "daily_list", "daily_begin")
        is_lease_call = f'"{Lease.SPACE}#'.encode() in call.body
        if is_step and call.is_write and not is_lease_call and next(self._write_numbers) == self._write_number:
            self.crash_point = f"{call.worker.function_name}: {call.service} {call.operation}"
            if self._abort_workflows:
                for execution_arn in self._harness.list_running_workflows():
                    self._harness.stack.client("stepfunctions").stop_execution(executionArn=execution_arn)
            call.worker.process.kill()
        return response


def check_crash_points(harness, abort_workflows, start_export, check_export, prepare_account=lambda account: None):
    """Export a new account for each write number, until an export finishes without reaching that write."""
    accounts = []
    for write_number in count(1):
        account = harness.create_account(day_count=1).configure_delivery()
        accounts.append(account)
        prepare_account(account)
        interceptor = CrashInterceptor(harness, write_number, abort_workflows)
        with harness.proxy.intercept_calls(interceptor):
            start_export(account)
            harness.wait_until_idle()
        print(write_number, interceptor.crash_point)
        check_export(account)
        assert_success(account.send_request("DELETE", "/warehouse"))
        if interceptor.crash_point is None:
            break
    assert write_number > 1
    check_retention(harness, accounts)


def test_job_survives_a_crash_after_every_write(fault_harness, abort_workflows):
    def start_export(account):
        assert_success(account.create_key().start_job())

    def check_export(account):
        [job] = account.list_jobs()
        if abort_workflows and job["status"] == "failed":
            job = account.wait_for_job(account.start_job())
        check_full_export(account, job)
        check_mail(account)

    check_crash_points(
        fault_harness, abort_workflows, start_export, check_export, lambda account: account.add_documents([100, None])
    )


def test_run_survives_a_crash_after_every_write(fault_harness, abort_workflows):
    def start_export(account):
        fault_harness.product.delete_events(account.id, "visitor-1")
        account.report_erasure("visitor-1")
        fault_harness.stack.fire_daily(fault_harness.generate_schedule_time())

    def check_export(account):
        if abort_workflows:
            account.complete_runs()
        else:
            assert [run["status"] for run in account.list_runs()] == ["succeeded"]
        check_warehouse(account)
        assert any(path.startswith("erasures/") for path, _ in account.list_deliveries())
        assert not fault_harness.scan_records(ErasureNotice)

    check_crash_points(fault_harness, abort_workflows, start_export, check_export)


def test_tables_survive_a_crash_after_every_write(fault_harness, abort_workflows):
    """The retried runs use the fan-out. An aborted run's files are discarded, however they were built."""

    def prepare_account(account):
        account.configure_delivery(table_names=TABLE_NAMES).complete_runs()
        fault_harness.product.transfer_funds(account.id, 1, 2, 5)
        if not abort_workflows:
            fault_harness.require_fan_out(account)

    def check_export(account):
        if abort_workflows:
            fault_harness.product.transfer_funds(account.id, 2, 1, 5)
            account.complete_runs()
        else:
            assert {run["status"] for run in account.list_runs()} == {"succeeded"}
        check_tables(account)

    check_crash_points(
        fault_harness, abort_workflows, lambda account: account.start_run(), check_export, prepare_account
    )
