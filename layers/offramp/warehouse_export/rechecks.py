"""The schedule of re-checks: after the daily runs, the large histories share the stack's daily budget."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta

from offramp.accounts.actors import SCHEDULE_IDENTITY
from offramp.aws.object_store import ObjectNotFoundError
from offramp.aws.record_store import Change, DeleteRecord, RecordStore, retry_on_conflict
from offramp.context import ServiceContext
from offramp.engine.warehouse.legacy_history import PastRun
from offramp.engine.warehouse.plan import RecheckBudget, RunPlan
from offramp.executions.models import Run, Status
from offramp.warehouse_export.models import LARGE_HISTORY_QUEUE, SMALL_HISTORY_QUEUE, HistoryStatus, WarehouseConfig
from offramp.warehouse_export.schedule import ACCOUNT_LIST_PREFIX, TABLE_SKIP_PERIOD

MAX_UNCHECKED_AGE = timedelta(days=30)
# No re-check starts later than this after the daily trigger, so that none competes with the next day's runs.
_START_PERIOD = timedelta(hours=18)
_FAILURE_BACKOFF = timedelta(days=3)


def write_recheck_list(context: ServiceContext, scheduled_at: datetime) -> tuple[str, int]:
    """Upload the accounts to re-check with their shares of the day's budget. Returns the key and their number.

    A repeated trigger reuses the day's list, so that it does not spend the budget again.
    """
    key = f"{ACCOUNT_LIST_PREFIX}{scheduled_at:%Y-%m-%d}-rechecks.json"
    with suppress(ObjectNotFoundError):
        return key, len(json.loads(context.objects.get_object(key)))
    items, remaining_count = [], context.settings.recheck_events_per_day
    for history in _iter_due_histories(context, scheduled_at):
        event_count = min(max(1, history.unchecked_event_count), remaining_count)
        items.append({"account": history.account, "events": event_count})
        if (remaining_count := remaining_count - event_count) <= 0:
            break
    if items:
        context.objects.put_object(key, json.dumps(items).encode())
    return key, len(items)


@retry_on_conflict
def create_recheck_run(context: ServiceContext, account: str, scheduled_at: datetime, event_count: int) -> Run | None:
    """Create and return a run of `account` that re-checks up to `event_count` events.

    Returns None if the export was removed or paused, the day's re-check was already scheduled, a run is active, or
    the start period has ended.
    """
    config = context.records.get_record(WarehouseConfig, account)
    history = context.records.get_record(HistoryStatus, account)
    if (
        config is None
        or history is None
        or (history.last_scheduled_day and history.last_scheduled_day >= scheduled_at.date())
        or context.clock() > scheduled_at + _START_PERIOD
        or context.executions.find_active_execution(Run, account)
    ):
        return None
    run = context.executions.build_execution(Run, account, SCHEDULE_IDENTITY)
    run = run.copy_with_changes(
        recheck_budget=RecheckBudget(event_count=event_count), skips_tables_until=run.created_at + TABLE_SKIP_PERIOD
    )
    history = history.copy_with_changes(last_scheduled_day=scheduled_at.date())
    context.records.commit(*context.executions.build_start_changes(run), history, config)
    return run


def build_history_changes(context: ServiceContext, run: Run, plan: RunPlan | None) -> list[Change]:
    """Return the change of the account's HistoryStatus when `run` ends. `plan` is None if `run` was skipped."""
    history = context.records.get_record(HistoryStatus, run.account)
    if plan is None or plan.selection is None:  # the export is paused, or has no events
        return [DeleteRecord(history)] if history else []
    if (progress := plan.recheck_progress) is None:
        return []
    if history is None:
        # After a pause or an upgrade, the alarm's period begins now.
        history = HistoryStatus(
            account=run.account, unchecked_since=plan.created_at, event_count=0, unchecked_event_count=0
        )
    history = history.copy_with_changes(
        unchecked_since=max(history.unchecked_since, progress.rechecked_at or history.unchecked_since),
        event_count=progress.history_event_count,
        unchecked_event_count=progress.unchecked_event_count,
        has_failed=history.has_failed and run.recheck_budget is None,
    )
    return [history]


def count_overdue_rechecks(records: RecordStore, now: datetime) -> int:
    queues = (SMALL_HISTORY_QUEUE, LARGE_HISTORY_QUEUE)
    return sum(1 for queue in queues for _ in records.query_queue(queue, now - MAX_UNCHECKED_AGE))


def list_past_runs(records: RecordStore, account: str) -> list[PastRun]:
    """Return the runs of `account` that succeeded and are still on record."""
    return [
        PastRun(run.days, run.complete_through, run.rows_by_day)
        for run in records.query_records(Run, account)
        if run.status in (Status.SUCCEEDED, Status.EXPIRED)
    ]


def _iter_due_histories(context: ServiceContext, scheduled_at: datetime) -> Iterator[HistoryStatus]:
    """Yield the large histories that can be re-checked now, longest unchecked first.

    One whose re-check failed comes last for _FAILURE_BACKOFF, so that it cannot waste the budget every day.
    """
    failed_histories = []
    for key in context.records.query_queue(LARGE_HISTORY_QUEUE, datetime.max):  # noqa: DTZ901
        history = context.records.get_record(HistoryStatus, key.owner)
        config = context.records.get_record(WarehouseConfig, key.owner)
        if not (history and config) or config.error or (config.rechecked_at and config.rechecked_at >= scheduled_at):
            continue
        if history.has_failed and (history.last_scheduled_day or date.min) >= scheduled_at.date() - _FAILURE_BACKOFF:
            failed_histories.append(history)
        elif not context.executions.find_active_execution(Run, key.owner):
            yield history
    yield from failed_histories
