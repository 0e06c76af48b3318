"""The first step of a run: determine the files and erasure notices that it will write."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice

from offramp.accounts.state import get_account_state
from offramp.aws.object_store import ObjectStore
from offramp.aws.record_store import retry_on_conflict
from offramp.common.models import Failure
from offramp.common.storage_ids import parse_account_id
from offramp.context import ServiceContext
from offramp.engine.warehouse.commit import reserve_file_numbers
from offramp.engine.warehouse.event_planner import plan_run
from offramp.engine.warehouse.ledger import Ledger
from offramp.engine.warehouse.plan import RunPlan
from offramp.engine.warehouse.recheck import RecheckOptions
from offramp.executions.models import Job, Run, Status, build_direct_download_lease_group
from offramp.executions.step_runner import DependencyPendingError, StepResult
from offramp.postgres.replica import query_replay_time, require_erasure_replayed
from offramp.warehouse_export.erasures import MAX_NOTICES_IN_RUN
from offramp.warehouse_export.file_writer import build_writer_lease_group, get_run_config
from offramp.warehouse_export.ledger_store import ObjectSegmentStore, load_committed_ledger
from offramp.warehouse_export.missed_notices import select_runs_to_replay
from offramp.warehouse_export.models import ErasureNotice
from offramp.warehouse_export.rechecks import list_past_runs
from offramp.warehouse_export.schedule import apply_account_plan
from offramp.warehouse_export.tables.withdrawal import withdraw_outdated_tables


@dataclass(frozen=True)
class _DraftPlan:
    plan: RunPlan
    planned_ledger: Ledger | None = None  # takes effect when the run succeeds
    skip_reason: Failure | None = None
    table_names: Sequence[str] = ()


def plan_next_run(context: ServiceContext, run: Run) -> StepResult:
    """Store the plan of `run` unless it has one, and return the object key of its task list.

    Raises DependencyPendingError while a writer of an earlier run holds its lease.
    """
    if run.plan_prefix is None:
        if context.leases.has_active_lease(build_writer_lease_group(run.account)):
            raise DependencyPendingError
        run = _commit_plan(context, run, _build_draft_plan(context, run))
    return describe_event_tasks(run) | ({"tableCount": len(run.table_names)} if run.table_names else {})


def describe_event_tasks(run: Run) -> dict[str, object]:
    """Return the part of a step's result from which the workflow builds the event files of the planned `run`."""
    return {"pieces": run.task_list_key, "taskCount": run.task_count}


def _build_draft_plan(context: ServiceContext, run: Run) -> _DraftPlan:
    config = get_run_config(context.records, run)
    if config.table_names:
        withdraw_outdated_tables(context, run.account)
    committed_ledger = load_committed_ledger(context.objects, config)
    replayed_run_ids = select_runs_to_replay(context, config, run)
    with context.database_connector.get_database(context.connection_pools.warehouse).open_session() as session:
        now = context.clock()
        replayed_up_to = query_replay_time(session)
        require_erasure_replayed(replayed_up_to, run.required_erasure_time)
        notice_ids = _select_notice_ids(context, run, replayed_up_to)
        account_status = context.accounts.get_account_status(run.account, session)
        coverage, access_error = apply_account_plan(context, run, account_status), account_status.warehouse_access_error
        table_names = [] if access_error or run.skips_tables_until else config.list_offered_tables(context.catalog)
        if access_error or context.catalog.events is None or config.start_day is None:
            plan = RunPlan(
                run_id=run.id,
                created_at=now,
                complete_through=config.complete_through,
                notice_ids=notice_ids,
                replayed_run_ids=replayed_run_ids,
            )
            skip_reason = Failure.from_error(access_error) if access_error and not plan.has_notices else None
            return _DraftPlan(plan, skip_reason=skip_reason, table_names=table_names)
        plan, planned_ledger = plan_run(
            session,
            context.catalog,
            parse_account_id(run.account),
            committed_ledger,
            run_id=run.id,
            start_day=config.start_day,
            now=now,
            recheck=RecheckOptions(
                ObjectSegmentStore(context.objects, run),
                run.recheck_budget,
                partial(list_past_runs, context.records, run.account),
            ),
            coverage=coverage,
            replayed_up_to=replayed_up_to,
            event_format=config.event_format,
        )
    plan = plan.copy_with_changes(notice_ids=notice_ids, replayed_run_ids=replayed_run_ids)
    return _DraftPlan(plan, planned_ledger, table_names=table_names)


def _select_notice_ids(context: ServiceContext, run: Run, replayed_up_to: datetime | None) -> list[str]:
    """Return the ids of the erasure notices that `run` delivers. Must be called before any events are read.

    A notice after `replayed_up_to` has not reached the replica, and is left for the next run.

    A full export that started before a notice may still write the erased events, so the notice is blocked and
    DependencyPendingError makes `run` wait. A blocked notice that is newer than `run` is left for the next run
    instead, because such notices may arrive indefinitely.
    """
    pending_notices = islice(context.records.query_records(ErasureNotice, run.account), MAX_NOTICES_IN_RUN)
    erased_at_by_id = {
        notice.id: notice.erased_at
        for notice in pending_notices
        if replayed_up_to is None or notice.erased_at <= replayed_up_to
    }
    active_job = context.executions.find_active_execution(Job, run.account)
    has_direct_download = context.leases.has_active_lease(build_direct_download_lease_group(run.account))
    blocked_ids = {
        notice_id
        for notice_id, erased_at in erased_at_by_id.items()
        if has_direct_download or (active_job and not active_job.is_erasure_visible(erased_at))
    }
    if any(run.is_erasure_visible(erased_at_by_id[notice_id]) for notice_id in blocked_ids):
        raise DependencyPendingError
    return [notice_id for notice_id in erased_at_by_id if notice_id not in blocked_ids]


@retry_on_conflict
def _commit_plan(context: ServiceContext, run: Run, draft: _DraftPlan) -> Run:
    """Store `draft` unless `run` already has a plan, and return the stored run.

    The same transaction advances the account's file counter, before any file is written. It is never decreased.
    """
    run = context.executions.reload_active_execution(run)
    if run.plan_prefix:
        return run
    state = get_account_state(context.records, run.account)
    plan, next_file_number = reserve_file_numbers(draft.plan, state.next_file_number)
    task_count = len(plan.task_ranges)
    planned_run = run.copy_with_changes(
        status=Status.RUNNING,
        started_at=plan.created_at,
        ledger_key=_store_ledger(context.objects, run, draft.planned_ledger) if draft.planned_ledger else None,
        plan_prefix=context.executions.store_plan(run, plan, task_count),
        task_count=task_count,
        days=plan.days,
        skip_reason=draft.skip_reason,
        table_names=list(draft.table_names),
    )
    return context.records.save_record(planned_run, state.copy_with_changes(next_file_number=next_file_number))


def _store_ledger(objects: ObjectStore, run: Run, ledger: Ledger) -> str:
    """Upload `ledger` under a unique key, and return that key."""
    key = f"{run.build_prefix('ledgers')}{secrets.token_hex(4)}.json.gz"
    objects.put_object(key, ledger.to_bytes())
    return key
