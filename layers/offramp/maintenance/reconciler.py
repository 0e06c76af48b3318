"""The periodic reconciler: completes interrupted operations, deletes expired files, and emits the alarms' metrics."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from itertools import islice, takewhile

from offramp.accounts.audit import UNPUBLISHED_QUEUE, AuditEntry
from offramp.accounts.bindings import FORMER_CUSTOMERS_QUEUE, AccountBinding
from offramp.accounts.mail_outbox import UNSENT_QUEUE, Mail
from offramp.accounts.state import UNDELIVERED_ERASURES_QUEUE, AccountState
from offramp.aws.rate_limiter import RateLimit
from offramp.aws.record_store import DeleteRecord, RecordKey, RecordStore, RecordT, WriteConflictError
from offramp.aws.telemetry import emit_metric, log_exception, logger
from offramp.context import ServiceContext
from offramp.errors import Code, OfframpError
from offramp.executions.models import (
    ACTIVE_QUEUE,
    EXPIRING_QUEUE,
    PENDING_DELETION_QUEUE,
    Execution,
    Job,
    PendingDeletion,
    Run,
    Status,
)
from offramp.executions.step_runner import MAX_QUEUE_TIME
from offramp.full_export.jobs import fail_job
from offramp.maintenance.account_lifecycle import delete_former_customers
from offramp.maintenance.binding_sweep import sweep_bindings
from offramp.postgres.identity import find_identity_errors
from offramp.postgres.resolution import read_resolved_catalog
from offramp.warehouse_export.rechecks import count_overdue_rechecks
from offramp.warehouse_export.removal import complete_removal
from offramp.warehouse_export.runs import fail_run
from offramp.warehouse_export.schedule import count_late_runs, delete_old_account_lists
from offramp.warehouse_export.tables.models import WITHDRAWAL_QUEUE, TableExportState
from offramp.warehouse_export.tables.withdrawal import delete_withdrawn_files

ERASURE_DELIVERY_DEADLINE = timedelta(hours=26)
# The process that committed a record has this long to perform the next operation before the reconciler does.
_GRACE_PERIOD = timedelta(minutes=1)
# While the event bus is missing, the backlog must not use up the time of the tasks that follow.
_MAX_PUBLISH_ATTEMPTS = 1000
# Nor must a backlog of expired runs, of which each hourly account has 25 a day. The function has 280 seconds.
_CLEANUP_TIMEOUT = timedelta(seconds=220)
_SCHEMA_CHECK_RATE_LIMIT = RateLimit(
    counter_name="schema checks", description="schema checks", max_count=1, window_seconds=3600
)

Task = Callable[[], None]


def fail_stopped_execution(context: ServiceContext, account: str, execution_id: str) -> str | None:
    """Fail the job or run `execution_id`, whose workflow has stopped, and delete its files. Return the next run's id.

    Idempotent. An execution that has succeeded is not changed.
    """
    error = OfframpError(Code.WORKFLOW_STOPPED, "The export stopped before it completed. Start it again.")
    if job := context.records.get_record(Job, account, execution_id):
        fail_job(context, job, error)
    elif run := context.records.get_record(Run, account, execution_id):
        fail_run(context, run, error)
    context.mail_outbox.send_pending_mail(account)
    execution = context.records.get_record(Job if job else Run, account, execution_id)
    if execution and execution.status is not Status.SUCCEEDED:
        context.executions.delete_files(type(execution), execution.account, execution.id)
    return execution.next_run_id if isinstance(execution, Run) else None


def reconcile(context: ServiceContext) -> None:
    """Run all due tasks, then raise if any failed. A failed task blocks no other, and is retried by the next call."""
    failure_count = 0
    for task in _iter_tasks(context, context.clock()):
        try:
            # A conflict means that another process, possibly another reconciler, has updated the record.
            with suppress(WriteConflictError):
                task()
        except Exception as error:
            log_exception(error)
            failure_count += 1
    if failure_count:
        raise OfframpError(Code.SERVICE_UNAVAILABLE, f"{failure_count} of the reconciler's tasks failed.")


def _iter_tasks(context: ServiceContext, now: datetime) -> Iterator[Task]:
    """Yield the due tasks. Those that need the database come last: during an outage, each attempt takes seconds."""
    records, grace_cutoff = context.records, now - _GRACE_PERIOD
    yield partial(_emit_lateness_metrics, records, now)
    yield from _iter_queue_tasks(records, ACTIVE_QUEUE, now, partial(_check_workflow, context), Job, Run)
    yield from islice(
        _iter_queue_tasks(records, UNPUBLISHED_QUEUE, grace_cutoff, context.audit_trail.publish_entry, AuditEntry),
        _MAX_PUBLISH_ATTEMPTS,
    )
    yield from _iter_queue_tasks(
        records, UNDELIVERED_ERASURES_QUEUE, grace_cutoff, partial(complete_removal, context), AccountState
    )
    yield from _iter_queue_tasks(
        records, WITHDRAWAL_QUEUE, grace_cutoff, partial(delete_withdrawn_files, context), TableExportState
    )
    yield from takewhile(
        lambda _: context.clock() < now + _CLEANUP_TIMEOUT,
        _iter_queue_tasks(records, EXPIRING_QUEUE, now, partial(_clean_up_execution, context), Job, Run),
    )
    yield from _iter_queue_tasks(
        records, PENDING_DELETION_QUEUE, now, partial(_apply_pending_deletion, context), PendingDeletion
    )
    yield partial(delete_old_account_lists, context.objects, now)
    yield partial(_emit_drift_metric, context)
    yield from _iter_queue_tasks(records, UNSENT_QUEUE, now, context.mail_outbox.send_mail, Mail)
    yield from _iter_queue_tasks(
        records, FORMER_CUSTOMERS_QUEUE, now, partial(delete_former_customers, context), AccountBinding
    )
    yield partial(sweep_bindings, context)


def _iter_queue_tasks(
    records: RecordStore,
    queue: str,
    due_by: datetime,
    process_record: Callable[[RecordT], None],
    *record_types: type[RecordT],
) -> Iterator[Task]:
    """Yield a task for each entry of `queue` up to `due_by`. It reloads the record, and processes it if still due."""
    types_by_kind = {record_type.KIND: record_type for record_type in record_types}

    def process_if_due(key: RecordKey) -> None:
        record = records.get_record(types_by_kind[key.kind], key.owner, key.id)
        if record and (entry := record.queue_entry) and entry.queue == queue and entry.due_at <= due_by:
            process_record(record)

    return (partial(process_if_due, key) for key in records.query_queue(queue, due_by))


def _check_workflow(context: ServiceContext, execution: Execution) -> None:
    """Start the workflow of the active `execution` if it is missing, or fail `execution` if its workflow has stopped.

    Step Functions runs no Catch when a workflow is aborted or times out.
    """
    workflow_status = context.executions.get_workflow_status(execution)
    if workflow_status is None:
        queue_time = context.clock() - execution.created_at
        if queue_time > MAX_QUEUE_TIME:
            fail_stopped_execution(context, execution.account, execution.id)
        elif queue_time > _GRACE_PERIOD:
            context.executions.start_workflow(execution)
    elif workflow_status != "RUNNING":
        next_run_id = fail_stopped_execution(context, execution.account, execution.id)
        if next_run_id and (next_run := context.executions.find_execution(Run, execution.account, next_run_id)):
            context.executions.start_workflow(next_run)


def _clean_up_execution(context: ServiceContext, execution: Execution) -> None:
    context.executions.delete_files(type(execution), execution.account, execution.id)
    if execution.status is Status.FAILED and isinstance(execution, Run):
        context.executions.delete_ledger_objects(execution.account, execution.id)
    status = execution.get_status(context.clock())
    if isinstance(execution, Job):
        execution = execution.copy_with_changes(parts=None)
    context.records.commit(execution.copy_with_changes(is_cleaned_up=True, status=status))


def _apply_pending_deletion(context: ServiceContext, pending_deletion: PendingDeletion) -> None:
    for prefix in pending_deletion.prefixes:
        context.objects.delete_prefix(prefix)
    context.records.commit(DeleteRecord(pending_deletion))


def _emit_lateness_metrics(records: RecordStore, now: datetime) -> None:
    emit_metric("RunsLate", count_late_runs(records, now))
    emit_metric("RechecksOverdue", count_overdue_rechecks(records, now))
    overdue_accounts = records.query_queue(UNDELIVERED_ERASURES_QUEUE, now - ERASURE_DELIVERY_DEADLINE)
    emit_metric("ErasuresUndelivered", sum(1 for _ in overdue_accounts))


def _emit_drift_metric(context: ServiceContext) -> None:
    if not context.rate_limiter.try_acquire(_SCHEMA_CHECK_RATE_LIMIT, ""):
        return
    with context.database_connector.lookup_database.open_session() as session:
        resolved_catalog = read_resolved_catalog(session, context.catalog)
    diagnostics = [*resolved_catalog.errors, *resolved_catalog.violations]
    if account_relation := resolved_catalog.schema.find_relation(context.catalog.account.table):
        diagnostics += find_identity_errors(account_relation, context.catalog.account)
    findings = [str(diagnostic) for diagnostic in diagnostics]
    findings += [".".join(filter(None, (exclusion.table, exclusion.column))) for exclusion in resolved_catalog.drift]
    if findings:
        logger.warning("The catalog and the database differ", findings=findings[:100])
    emit_metric("CatalogDrift", len(findings))
