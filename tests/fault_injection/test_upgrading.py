"""A deployment while executions are in progress."""

import pytest

from tests.fault_injection.checks import check_full_export, check_warehouse
from tests.fault_injection.product import CATALOG
from tests.support.exports import read_ndjson_rows
from tests.support.polling import wait_until
from tests.support.stack import list_worker_processes


@pytest.mark.long
def test_executions_finish_with_the_catalog_they_started_with_or_fail(fault_harness, tmp_path, request):
    stack, product = fault_harness.stack, fault_harness.product
    new_catalog = tmp_path / "catalog.toml"
    new_catalog.write_text(
        CATALOG.read_text()
        .replace('"version", "motto"]', '"version"]\ndropped.motto = "Internal."')
        .replace('locale = "null"', "locale = \"'en'\"")
    )
    account = fault_harness.create_account(day_count=1).configure_delivery()
    with product.block_copies("wallets", account.id), product.block_copies("events", account.id):
        job_id, run_id = account.start_job(), account.start_run()
        wait_until(lambda: product.count_blocked_copies() == 2)
        old_workers = list_worker_processes(stack, "full_part") + list_worker_processes(stack, "warehouse_chunk")
        request.addfinalizer(lambda: stack.use_catalog(CATALOG))
        stack.use_catalog(new_catalog)
        # The files are therefore built by workers that have loaded only the new catalog.
        assert not any(process.is_running() for process in old_workers)

    # The emulator's deployment also kills the snapshot's holder, so the job would have to plan again.
    assert account.wait_for_job(job_id)["error"]["code"] == "CANCELLED"
    assert account.wait_for_run(run_id)["status"] == "succeeded"
    check_warehouse(account)
    [event_file] = [content for path, content in account.list_deliveries() if path.startswith("events/")]
    assert {row["locale"] for row in read_ndjson_rows(event_file)} == {None}
    next_export = check_full_export(account, account.wait_for_job(account.start_job()))
    assert "motto" not in next_export.read_json_rows("tenants")[0]
