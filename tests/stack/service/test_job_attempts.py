"""A job or a direct download that loses its snapshot starts over, for up to three attempts."""

import pytest

from offramp.engine.full import builder
from offramp.executions.models import Job
from offramp.full_export import direct_download
from offramp.postgres import session
from tests.support.exports import read_direct_download

INVOICES_TABLE = "billing.invoices"
REWRITE_SQL = f"vacuum full {INVOICES_TABLE}"
TERMINATE_SQL = (
    "select pg_terminate_backend(pid, 5000) from pg_stat_activity "
    "where datname = current_database() and application_name = 'offramp' and state = 'idle in transaction'"
)


def execute_before_calls(monkeypatch, module, function_name, database, statements):
    """Execute one of `statements` before each call of the function, while any remain. Returns the list of calls."""
    function, calls = getattr(module, function_name), []

    def intercept_call(*arguments, **options):
        if len(calls) < len(statements):
            database.execute_sql(statements[len(calls)])
        calls.append(arguments)
        return function(*arguments, **options)

    monkeypatch.setattr(module, function_name, intercept_call)
    return calls


def get_attempt_number(account, job_id):
    return account.stack.context.records.get_record(Job, account.id, job_id).attempt_number


def read_invoice_ids(export):
    return [row["id"] for row in export.read_json_rows(INVOICES_TABLE)]


def invoke_attempt_step(account, function_name, job_id, attempt_number):
    return account.stack.invoke_function(
        function_name, {"account": account.id, "id": job_id, "jobAttempt": attempt_number}
    )


@pytest.mark.parametrize(
    ("loss_count", "expected_consistent"), [(2, True), pytest.param(3, False, marks=pytest.mark.long)]
)
def test_job_is_inconsistent_only_after_three_lost_snapshots(account, monkeypatch, loss_count, expected_consistent):
    statements = [TERMINATE_SQL, REWRITE_SQL, TERMINATE_SQL][:loss_count]
    calls = execute_before_calls(monkeypatch, builder, "build_part", account.database, statements)
    invoice_ids, job_id = account.add_invoices(5), account.start_job()
    job, export = account.wait_for_job(job_id), account.download_job(job_id)
    assert (job["consistent"], export.manifest["consistent"], len(calls)) == (*[expected_consistent] * 2, 3)
    assert read_invoice_ids(export) == list(invoice_ids)


def test_job_that_keeps_its_snapshot_finishes_with_the_catalog_of_its_plan(in_process, account, monkeypatch):
    invoice_ids, job_id = account.add_invoices(5), account.start_job()
    catalog, build_part = in_process.context.catalog, builder.build_part
    tables = {name: table for name, table in catalog.tables.items() if name != INVOICES_TABLE}

    def replace_catalog_and_build(*arguments, **options):
        monkeypatch.setattr(in_process.context, "catalog", catalog.model_copy(update={"tables": tables}))
        return build_part(*arguments, **options)

    monkeypatch.setattr(builder, "build_part", replace_catalog_and_build)
    assert account.wait_for_job(job_id)["consistent"] is True
    assert read_invoice_ids(account.download_job(job_id)) == list(invoice_ids)


def test_job_that_exceeds_the_snapshots_age_does_not_start_over(in_process, account, monkeypatch):
    invoice_ids, job_id = account.add_invoices(5), account.start_job()
    with monkeypatch.context() as patch:
        patch.setattr(session, "MAX_SNAPSHOT_SECONDS", 0)
        assert invoke_attempt_step(account, "full_hold", job_id, 1)["outcome"] == "done"
    in_process.clock.advance_time(seconds=session.MAX_SNAPSHOT_SECONDS)
    assert (account.wait_for_job(job_id)["consistent"], get_attempt_number(account, job_id)) == (False, 1)
    assert read_invoice_ids(account.download_job(job_id)) == list(invoice_ids)


def test_job_finishes_in_a_workflow_that_cannot_start_over(in_process, account, monkeypatch):
    """A workflow that began before an upgrade passes no jobAttempt, and would end after the first attempt."""
    monkeypatch.setattr(session, "MAX_SNAPSHOT_SECONDS", 0)
    job_id = account.start_job()
    for function_name, task_index in [
        ("full_hold", None),
        ("full_plan", None),
        ("full_part", 0),
        ("full_finish", None),
    ]:
        in_process.invoke_step(function_name, account.id, job_id, task_index=task_index)
    job = account.get_job(job_id)
    assert (job["status"], job["consistent"]) == ("succeeded", False)


@pytest.mark.long
def test_steps_of_an_ended_attempt_do_not_affect_the_next(in_process, account, run_before_upload):
    invoice_ids, job_id = account.add_invoices(5), account.start_job()

    def terminate_holder_and_repeat_step():
        account.database.execute_sql(TERMINATE_SQL)
        in_process.invoke_step("full_part", account.id, job_id, task_index=0)

    with in_process.hold_snapshot(account.id, job_id):
        invoke_attempt_step(account, "full_plan", job_id, 1)
        run_before_upload(".zip", terminate_holder_and_repeat_step)
        in_process.invoke_step("full_part", account.id, job_id, task_index=0)
    assert invoke_attempt_step(account, "full_hold", job_id, 1)["outcome"] == "done"
    assert invoke_attempt_step(account, "full_plan", job_id, 1)["taskCount"] == 0
    job = account.get_job(job_id)
    assert (job["status"], job["progress"]["partsDone"], job["progress"]["partsTotal"]) == ("running", 0, None)

    later_invoice_ids = account.add_invoices(1)
    assert account.wait_for_job(job_id)["consistent"] is True
    assert read_invoice_ids(account.download_job(job_id)) == sorted([*invoice_ids, *later_invoice_ids])
    assert sorted(key.rpartition(".")[2] for key in account.list_object_keys()) == ["json", "zip"]


@pytest.mark.parametrize(
    ("loss_count", "expected_consistent"), [(2, True), pytest.param(3, False, marks=pytest.mark.long)]
)
def test_direct_download_starts_over(account, monkeypatch, loss_count, expected_consistent):
    statements = [TERMINATE_SQL, REWRITE_SQL, REWRITE_SQL][:loss_count]
    calls = execute_before_calls(monkeypatch, direct_download, "read_part", account.database, statements)
    invoice_ids = account.add_invoices(5)
    response = account.create_key().get_path("/v1/exports/full.zip", follow_redirects=True)
    export = read_direct_download(response.raise_for_status().content)
    assert (export.manifest["consistent"], len(calls)) == (expected_consistent, 3)
    assert read_invoice_ids(export) == list(invoice_ids)
