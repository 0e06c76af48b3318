"""The steps that export a run's tables, between its plan and its event files.

Small changes are planned, built and published by one invocation, on one connection. For large ones, that invocation
starts an attempt instead: see `executions.attempts`. Files are built into the hosted copy, and delivered from there.
"""

import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import BinaryIO

from offramp.aws.object_store import ObjectNotFoundError, ObjectStore
from offramp.aws.telemetry import logger
from offramp.common.concurrency import map_concurrently
from offramp.common.models import JsonModel
from offramp.common.storage_ids import parse_account_id
from offramp.context import ServiceContext
from offramp.engine.full.attempts import MAX_ATTEMPTS, get_restart_delay_seconds
from offramp.engine.warehouse.commit import finalize_tables
from offramp.engine.warehouse.plan import FileEntry
from offramp.engine.warehouse.table_builder import build_task, read_task, write_task
from offramp.engine.warehouse.table_plan import TablePlan, TableTaskResult
from offramp.engine.warehouse.table_planner import plan_tables
from offramp.errors import Code, OfframpError
from offramp.executions.models import TASK_LIST_NAME, Run
from offramp.executions.step_runner import StepResult
from offramp.postgres.copy import Spool
from offramp.postgres.database import Database
from offramp.postgres.session import MAX_SNAPSHOT_SECONDS, Session, SnapshotLostError
from offramp.warehouse_export.file_writer import get_run_config
from offramp.warehouse_export.steps.plan import describe_event_tasks
from offramp.warehouse_export.steps.publish_tables import publish_tables
from offramp.warehouse_export.tables.models import (
    compute_catalog_digests,
    compute_scope_digests,
    get_table_export_state,
    load_hosted_tables,
)
from offramp.warehouse_export.tables.previous_run import PreviousRun, load_previous_run
from offramp.warehouse_export.tables.publication import plan_publication

# Up to this many full files take seconds in sequence, which is not worth one of the few slots for snapshot holders.
MAX_SINGLE_INVOCATION_FILES = 4
# A batch that begins by then ends within the function's timeout.
_MAX_BATCH_START_SECONDS = 600


class _StoredPlan(JsonModel):
    plan: TablePlan
    catalog_digests: dict[str, list[str]]  # of the catalog that it was planned with


def export_tables(context: ServiceContext, run: Run) -> StepResult:
    """Build the tables or collect their tasks' results, and publish them; or return the attempt to run first."""
    deadline = time.monotonic() + _MAX_BATCH_START_SECONDS
    if not run.has_read_tables:
        if run.attempt_number == 0:
            run = _build_in_one_session(context, run)
        elif run.table_plan_prefix:
            run = _collect_task_results(context, run)
    if not run.has_read_tables:
        delay_seconds = get_restart_delay_seconds(run.attempt_number) if run.attempt_number > 1 else 0
        return {"tableAttempt": run.attempt_number, "seconds": delay_seconds}
    if not run.are_tables_published:
        publish_tables(context, run, deadline)
    return describe_event_tasks(run)


def hold_table_snapshot(context: ServiceContext, run: Run, attempt_number: int) -> None:
    if run.attempt_number == attempt_number:
        database = context.database_connector.get_database(context.connection_pools.snapshot_holders)
        context.attempts.hold_snapshot(database, run)


def plan_table_tasks(context: ServiceContext, run: Run, attempt_number: int) -> StepResult:
    """Store the attempt's plan unless it has one, and return its task list. An attempt that has ended has no tasks."""
    if run.attempt_number == attempt_number:
        try:
            if run.table_plan_prefix is None:
                run = _store_plan(context, context.attempts.wait_for_snapshot(run))
            return {"pieces": f"{run.table_plan_prefix}{TASK_LIST_NAME}", "taskCount": run.table_task_count}
        except SnapshotLostError:
            _restart_or_fail(context, run)
    return {"taskCount": 0}


def build_table_task(context: ServiceContext, run: Run, task_index: int) -> None:
    """Write the files of task `task_index` to the hosted copy, and store its result beside the plan.

    It needs no lease: a file is named after its content, and every invocation reads the same snapshot.
    """
    if run.has_read_tables or task_index >= (run.table_task_count or 0):
        return
    plan = context.executions.load_plan(run, _StoredPlan, run.table_plan_prefix).plan
    database = _get_database(context, run, context.connection_pools.full)
    try:
        result = build_task(database, plan, task_index, partial(_store_file, context.objects, run))
    except SnapshotLostError:
        _restart_or_fail(context, run)
        return
    context.objects.put_object(_build_task_result_key(run, task_index), result.model_dump_json().encode())
    context.executions.reload_active_execution(run)


def _restart_or_fail(context: ServiceContext, run: Run) -> None:
    """Unlike a full export, tables never continue in a newer snapshot: a Delta reader would not see the warning."""
    with suppress(SnapshotLostError):  # another step has already started the next attempt
        run = context.attempts.reload_attempt(run)
        if context.attempts.is_restart_allowed(run):
            context.attempts.start_next_attempt(run)
            return
        if run.attempt_number >= MAX_ATTEMPTS:
            message = (
                f"The tables' snapshot was lost in each of {MAX_ATTEMPTS} attempts. Run again after the migration."
            )
        else:
            message = (
                f"The tables were not read within the snapshot's limit of {MAX_SNAPSHOT_SECONDS // 60} minutes. "
                "Raise connectionCap, or add large tables to the selection one run at a time."
            )
        if not run.has_read_tables:
            raise OfframpError(Code.QUERY_FAILED, message) from None


def _build_in_one_session(context: ServiceContext, run: Run) -> Run:
    """Return `run` with its result or, if the work is too large, advanced to its first attempt."""
    if get_table_export_state(context.records, run.account).needs_fan_out:
        return context.attempts.start_next_attempt(run)
    previous_run = load_previous_run(context, run.account)
    database = _get_database(context, run, context.connection_pools.warehouse)
    with Spool() as spool, suppress(SnapshotLostError):
        with database.open_session(require_snapshot=True) as session:
            stored_plan = _plan_in_session(context, run, session, previous_run)
            plan = stored_plan.plan
            is_small = plan.read_size_in_files <= MAX_SINGLE_INVOCATION_FILES
            tasks = [read_task(session, spool, plan, index) for index in range(plan.task_count if is_small else 0)]
        if is_small:
            results = [write_task(plan, task, partial(_store_file, context.objects, run)) for task in tasks]
            return _store_publication(context, run, stored_plan, results)
    return context.attempts.start_next_attempt(run)


def _store_plan(context: ServiceContext, run: Run) -> Run:
    previous_run = load_previous_run(context, run.account)
    database = _get_database(context, run, context.connection_pools.full)
    with database.open_session(run.snapshot_id, require_snapshot=True) as session:
        stored_plan = _plan_in_session(context, run, session, previous_run)
    task_count = stored_plan.plan.task_count
    plan_prefix = context.executions.store_plan(run, stored_plan, task_count)
    return context.attempts.save_fields_once(
        run, "table_plan_prefix", table_plan_prefix=plan_prefix, table_task_count=task_count
    )


def _plan_in_session(context: ServiceContext, run: Run, session: Session, previous_run: PreviousRun) -> _StoredPlan:
    catalog = context.catalog
    table_names = [name for name in run.table_names if name in catalog.warehouse.tables]
    plan = plan_tables(
        session,
        catalog,
        parse_account_id(run.account),
        table_names,
        previous_run.ledger,
        run_id=run.id,
        now=context.clock(),
        worker_count=context.connection_pools.max_tasks_per_run if session.snapshot else 1,
        missing_paths=previous_run.missing_paths,
        recheck=run.is_requested_recheck,
    )
    # Excluding a partition narrows a scope without changing the table's own section of the catalog.
    scope_digests = compute_scope_digests(plan)
    if names := [name for name, digest in previous_run.scope_digests.items() if scope_digests.get(name) != digest]:
        return _plan_in_session(context, run, session, load_previous_run(context, run.account, names))
    catalog_digests = {name: compute_catalog_digests(catalog, name) for name in table_names}
    return _StoredPlan(plan=plan, catalog_digests=catalog_digests)


def _collect_task_results(context: ServiceContext, run: Run) -> Run:
    def load_result(task_index: int) -> TableTaskResult:
        return TableTaskResult.model_validate_json(context.objects.get_object(_build_task_result_key(run, task_index)))

    stored_plan = context.executions.load_plan(run, _StoredPlan, run.table_plan_prefix)
    # A step that is delivered twice can find the tasks of the attempt unfinished.
    with suppress(ObjectNotFoundError, SnapshotLostError):
        results = map_concurrently(load_result, range(run.table_task_count or 0))
        return _store_publication(context, run, stored_plan, results)
    return context.executions.reload_active_execution(run)


def _store_publication(
    context: ServiceContext, run: Run, stored_plan: _StoredPlan, results: Sequence[TableTaskResult]
) -> Run:
    state = get_table_export_state(context.records, run.account)
    publication = plan_publication(
        run,
        finalize_tables(stored_plan.plan, results),
        stored_plan.catalog_digests,
        compute_scope_digests(stored_plan.plan),
        state,
        load_hosted_tables(context.objects, state),
        get_run_config(context.records, run).location,
        context.clock(),
    ).copy_with_changes(needs_fan_out=stored_plan.plan.read_size_in_files > MAX_SINGLE_INVOCATION_FILES)
    key = f"{run.build_prefix('work')}{secrets.token_hex(4)}/tables.json"
    context.objects.put_object(key, publication.model_dump_json().encode())
    logger.info("Tables built", tables=len(publication.tables), tasks=len(results), rows=publication.written_row_count)
    return context.attempts.save_fields_once(run, "publication_key", publication_key=key)


def _get_database(context: ServiceContext, run: Run, pool: range) -> Database:
    return context.bindings.guard_database(context.database_connector.get_database(pool), run.account)


def _store_file(objects: ObjectStore, run: Run, entry: FileEntry, file: BinaryIO) -> None:
    objects.put_object(run.build_prefix() + entry.path, file)


def _build_task_result_key(run: Run, task_index: int) -> str:
    return f"{run.table_plan_prefix}results/{task_index}.json"
