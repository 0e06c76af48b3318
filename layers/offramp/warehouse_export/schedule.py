"""The schedule of the warehouse export: when a run is created, when another follows it, and when it is late."""

import json
import secrets
import zlib
from collections.abc import Iterator
from datetime import datetime, timedelta

from offramp.accounts.actors import SCHEDULE_IDENTITY
from offramp.accounts.state import AccountState, get_account_state
from offramp.accounts.status import AccountStatus
from offramp.aws.object_store import ObjectStore
from offramp.aws.record_store import RecordStore, retry_on_conflict
from offramp.common.deployment import HOURLY_SLOT_MINUTES, TEMPORARY_PREFIX
from offramp.context import ServiceContext
from offramp.engine.warehouse.coverage import Coverage, get_last_daily_start
from offramp.engine.warehouse.plan import RecheckBudget, RunPlan
from offramp.executions.models import Run
from offramp.warehouse_export.erasures import MAX_NOTICES_IN_RUN
from offramp.warehouse_export.file_writer import get_run_config
from offramp.warehouse_export.models import DAILY_QUEUE, HOURLY_QUEUE, WarehouseConfig
from offramp.warehouse_export.tables.models import get_table_export_state

ACCOUNT_LIST_PREFIX = f"{TEMPORARY_PREFIX}daily/"
# After the daily start.
DAILY_RUN_DEADLINE = timedelta(hours=1)
# After the previous run. One skipped or slow run does not exceed it.
HOURLY_RUN_DEADLINE = timedelta(minutes=150)
# Runs that only catch up or re-check scan the tables once in this period, which keeps an hourly export current.
TABLE_SKIP_PERIOD = timedelta(hours=1)


def write_daily_account_list(context: ServiceContext, scheduled_at: datetime) -> tuple[str, int]:
    """Upload the ids of all accounts that have a warehouse export, and return the object key and their number."""
    accounts = [account for queue in (DAILY_QUEUE, HOURLY_QUEUE) for account in _iter_accounts(context.records, queue)]
    return _write_account_list(context.objects, accounts, scheduled_at)


def write_hourly_account_list(context: ServiceContext, scheduled_at: datetime) -> tuple[str, int]:
    """Like `write_daily_account_list`, for the hourly accounts whose slot contains `scheduled_at`."""
    slot_index = scheduled_at.minute // HOURLY_SLOT_MINUTES
    accounts = [
        account for account in _iter_accounts(context.records, HOURLY_QUEUE) if get_slot_index(account) == slot_index
    ]
    return _write_account_list(context.objects, accounts, scheduled_at)


def get_slot_index(account: str) -> int:
    """Return the index of the HOURLY_SLOT_MINUTES in each hour at which the runs of `account` start."""
    return zlib.crc32(account.encode()) % (60 // HOURLY_SLOT_MINUTES)


def delete_old_account_lists(objects: ObjectStore, now: datetime) -> None:
    """Delete the account lists of all days before yesterday."""
    yesterday_prefix = f"{ACCOUNT_LIST_PREFIX}{now - timedelta(days=1):%Y-%m-%d}"
    objects.delete_prefix(ACCOUNT_LIST_PREFIX, key_filter=lambda key: key < yesterday_prefix)


@retry_on_conflict
def create_daily_run(context: ServiceContext, account: str, scheduled_at: datetime) -> Run | None:
    """Create and return the run of `account` for the day of `scheduled_at`.

    Returns None if the account has no warehouse export, the day was already scheduled, or a run is active. An active
    run is continued by follow-up runs until the export has caught up.
    """
    state = get_account_state(context.records, account)
    config = context.records.get_record(WarehouseConfig, account)
    if config is None or (state.last_scheduled_day and state.last_scheduled_day >= scheduled_at.date()):
        return None
    return _create_run_if_idle(context, config, state.copy_with_changes(last_scheduled_day=scheduled_at.date()))


@retry_on_conflict
def create_hourly_run(context: ServiceContext, account: str, scheduled_at: datetime) -> Run | None:
    """Like `create_daily_run`, for the hour of `scheduled_at`. Also returns None if the export is no longer hourly."""
    state, hour = get_account_state(context.records, account), scheduled_at.replace(minute=0, second=0, microsecond=0)
    config = context.records.get_record(WarehouseConfig, account)
    if not (config and config.hourly_since) or (state.last_scheduled_hour and state.last_scheduled_hour >= hour):
        return None
    return _create_run_if_idle(context, config, state.copy_with_changes(last_scheduled_hour=hour))


@retry_on_conflict
def apply_account_plan(context: ServiceContext, run: Run, account_status: AccountStatus) -> Coverage:
    """Start or stop the hourly runs if `account_status` has changed that, and return the coverage of `run`."""
    stored_config = get_run_config(context.records, run)
    config = stored_config.update_schedule(account_status)
    if config != stored_config:
        context.records.commit(config)
    if config.hourly_since is None:
        return Coverage.COMPLETE_DAYS
    is_routine = run.started_by == SCHEDULE_IDENTITY and run.recheck_budget is None
    return Coverage.INCREMENTAL if is_routine else Coverage.THROUGH_NOW


def build_follow_up_run(context: ServiceContext, config: WarehouseConfig, run: Run, plan: RunPlan) -> Run | None:
    """Return the run that must start immediately after `run`, if any.

    The schedule skips an account that has an active run, so a run that was planned before today also needs one.
    """
    now = context.clock()
    recheck_budget = RecheckBudget() if config.is_recheck_pending else plan.remaining_recheck_budget
    is_outdated = plan.created_at.date() < now.date()
    if not (recheck_budget or is_outdated or not plan.caught_up or len(plan.notice_ids) == MAX_NOTICES_IN_RUN):
        return None
    skips_tables_until = run.skips_tables_until or now + TABLE_SKIP_PERIOD
    needs_tables = (
        is_outdated or config.is_recheck_pending or skips_tables_until <= now or _has_new_tables(context, config, run)
    )
    return context.executions.build_execution(Run, run.account, run.started_by).copy_with_changes(
        recheck_budget=recheck_budget, skips_tables_until=None if needs_tables else skips_tables_until
    )


def count_late_runs(records: RecordStore, now: datetime) -> int:
    """Return the number of accounts for which no run has ended within the deadline of their frequency."""
    cutoffs = {DAILY_QUEUE: get_last_daily_start(now - DAILY_RUN_DEADLINE), HOURLY_QUEUE: now - HOURLY_RUN_DEADLINE}
    return sum(1 for queue, cutoff in cutoffs.items() for _ in records.query_queue(queue, cutoff))


def _has_new_tables(context: ServiceContext, config: WarehouseConfig, run: Run) -> bool:
    """Return whether a selected table is in neither `run` nor the hosted copy, for another reason than a failure."""
    if run.skips_tables_until and config.error:
        return False
    names = {*config.list_offered_tables(context.catalog)} - {*run.table_names}
    return bool(names and names - get_table_export_state(context.records, run.account).summaries.keys())


def _iter_accounts(records: RecordStore, queue: str) -> Iterator[str]:
    return (record_key.owner for record_key in records.query_queue(queue, datetime.max))  # noqa: DTZ901


def _write_account_list(objects: ObjectStore, accounts: list[str], scheduled_at: datetime) -> tuple[str, int]:
    """The list is passed as an object because a workflow payload is limited to 256 KiB."""
    key = f"{ACCOUNT_LIST_PREFIX}{scheduled_at:%Y-%m-%d}-{secrets.token_hex(4)}.json"
    if accounts:
        objects.put_object(key, json.dumps(accounts).encode())
    return key, len(accounts)


def _create_run_if_idle(context: ServiceContext, config: WarehouseConfig, state: AccountState) -> Run | None:
    """Commit `state`, together with a new run unless one is active."""
    if context.executions.find_active_execution(Run, config.account):
        context.records.commit(state)
        return None
    run = context.executions.build_execution(Run, config.account, SCHEDULE_IDENTITY)
    context.records.commit(*context.executions.build_start_changes(run), state, config)
    return run
