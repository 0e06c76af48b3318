"""An aborted workflow leaves no lock behind, and a duplicate trigger starts no second run."""

from concurrent.futures import ThreadPoolExecutor

from tests.fault_injection.checks import check_full_export, check_warehouse
from tests.support.polling import wait_until


def test_aborted_executions_release_their_locks(fault_harness):
    stack, product = fault_harness.stack, fault_harness.product
    account = fault_harness.create_account(day_count=1).configure_delivery()
    with product.block_copies("wallets", account.id), product.block_copies("events", account.id):
        job_id, run_id = account.start_job(), account.start_run()
        wait_until(lambda: product.count_blocked_copies() == 2)
        for execution_arn in (stack.get_execution_arn("full", job_id), stack.get_execution_arn("warehouse", run_id)):
            stack.client("stepfunctions").stop_execution(executionArn=execution_arn)
        wait_until(lambda: account.get_job(job_id)["error"] and account.get_run(run_id)["error"])
        for execution in (account.get_job(job_id), account.get_run(run_id)):
            assert (execution["status"], execution["error"]["code"]) == ("failed", "WORKFLOW_STOPPED")
        next_job_id, next_run_id = account.start_job(), account.start_run()

    check_full_export(account, account.wait_for_job(next_job_id))
    assert account.wait_for_run(next_run_id)["status"] == "succeeded"
    fault_harness.wait_until_idle()
    check_warehouse(account)
    assert not [key for key in stack.objects() if job_id in key or run_id in key]


def test_duplicate_daily_triggers_start_one_run(fault_harness):
    stack = fault_harness.stack
    account = fault_harness.create_account(day_count=1).configure_delivery()
    schedule_time = fault_harness.generate_schedule_time()
    with ThreadPoolExecutor() as pool:
        concurrent_arns = list(pool.map(stack.fire_daily, [schedule_time, schedule_time]))
    assert [stack.wait_for(execution_arn) for execution_arn in concurrent_arns] == ["SUCCEEDED"] * 2
    assert stack.wait_for(stack.fire_daily(schedule_time)) == "SUCCEEDED"

    assert [run["status"] for run in account.list_runs()] == ["succeeded"]
    assert [path.split("/")[0] for path, _ in account.list_deliveries()] == ["events", "runs"]
    check_warehouse(account)
