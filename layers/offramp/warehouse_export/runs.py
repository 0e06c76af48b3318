"""Use cases that start, read and fail runs of the warehouse export."""

from datetime import date, datetime, timedelta

from pydantic import ConfigDict, Field

from offramp.accounts.actors import SCHEDULE_IDENTITY, ActorIdentity, Capability
from offramp.accounts.audit import Action, AuditDetails
from offramp.accounts.callers import Caller
from offramp.accounts.mail_outbox import Mail
from offramp.accounts.state import get_account_state
from offramp.accounts.status import raise_if_error
from offramp.aws.rate_limiter import RateLimit
from offramp.aws.record_store import Change, retry_on_conflict
from offramp.aws.telemetry import emit_metric
from offramp.common.models import Failure, JsonModel, Timestamp
from offramp.context import ServiceContext
from offramp.engine.warehouse.plan import RecheckBudget
from offramp.errors import OfframpError
from offramp.executions.models import Run, Status
from offramp.warehouse_export.models import HistoryStatus, WarehouseConfig, build_failure_changes, get_config
from offramp.warehouse_export.schedule import TABLE_SKIP_PERIOD

_MIN_HOURLY_MAIL_INTERVAL = timedelta(days=1)
_HOURLY_FAILURE_METRIC_LIMIT = RateLimit(
    counter_name="failed runs", description="failed runs", max_count=1, window_seconds=86_400
)


class RunRequest(JsonModel):
    model_config = ConfigDict(extra="forbid")

    recheck: bool = Field(
        default=False,
        description="Also re-check every exported day for events that were not delivered. "
        "If a run is active, the re-check follows it.",
    )


class RunView(JsonModel):
    id: str
    status: Status
    created_at: Timestamp
    started_by: ActorIdentity
    finished_at: Timestamp | None
    expires_at: Timestamp | None
    days: list[date]
    complete_through: date | None
    row_count: int | None = Field(alias="rows", description="Events written.")
    rows_by_day: dict[date, int]
    file_count: int | None = Field(alias="files")
    erasure_count: int | None = Field(alias="erasures")
    table_count: int = Field(default=0, alias="tables", description="Tables that the run exports.")
    changed_table_count: int = Field(default=0, alias="changedTables", description="Tables that got a new version.")
    table_row_count: int = Field(default=0, alias="tableRows", description="Rows in the table files that it wrote.")
    withdrawn_app_ids: list[str] = Field(
        default=[], alias="withdrawnApps", description="Apps whose hosted files were withdrawn after an erasure."
    )
    unexportable_count: int = Field(
        default=0,
        alias="unexportable",
        description="The account's events that no run can export, because a time is infinite or not in milliseconds.",
    )
    recheck: bool = Field(default=False, description="Whether the run is a requested or scheduled re-check.")
    error: Failure | None
    next_run_id: str | None = Field(
        alias="next",
        description="The run that follows immediately: while catching up, "
        "or to export the events and erasure notices after the tables have failed.",
    )


def request_run(context: ServiceContext, caller: Caller, *, recheck: bool = False) -> tuple[RunView, bool]:
    """Return the active run of `caller.account`, starting one if there is none, and whether this call started it.

    With `recheck`, the whole history is re-checked: by the new run, or after the run that was already active.
    """
    caller.require_capability(Capability.MANAGE_WAREHOUSE)
    if not get_account_state(context.records, caller.account).erasures_pending_since:
        raise_if_error(caller.account_status.warehouse_access_error)
    run, is_new = _get_or_create_run(context, caller, recheck)
    if is_new:
        context.executions.start_workflow(run)
    return _build_run_view(run, context.clock()), is_new


def get_run(context: ServiceContext, caller: Caller, run_id: str) -> RunView:
    caller.require_capability(Capability.READ_WAREHOUSE)
    return _build_run_view(context.executions.get_execution(Run, caller.account, run_id), context.clock())


def list_runs(
    context: ServiceContext, caller: Caller, *, after: str | None = None, limit: int = 20, newest_first: bool = True
) -> list[RunView]:
    """Return up to `limit` runs, starting after the run id `after`."""
    caller.require_capability(Capability.READ_WAREHOUSE)
    runs = context.records.query_records(Run, caller.account, newest_first=newest_first, after=after, limit=limit)
    return [_build_run_view(run, context.clock()) for run in runs]


@retry_on_conflict
def fail_run(context: ServiceContext, run: Run, error: OfframpError) -> None:
    """Mark `run` as failed with `error`, unless it has already ended.

    The committed ledger is unchanged, so the next run covers the same days.
    """
    current_run = context.records.get_record(Run, run.account, run.id)
    if current_run is None or not current_run.is_active:
        return
    failure = Failure.from_error(error)
    changes = build_failure_changes(context, current_run, failure, _build_event_run(context, current_run))
    is_hourly = False
    if (
        current_run.recheck_budget
        and current_run.started_by == SCHEDULE_IDENTITY
        and not _has_unexported_days(context, current_run)
    ):
        # The day's run has succeeded, so the export is not failing. The alarms inform the vendor.
        if history := context.records.get_record(HistoryStatus, run.account):
            changes.append(history.copy_with_changes(has_failed=True))
    elif config := context.records.get_record(WarehouseConfig, run.account):
        changes += _build_failing_export_changes(context, config, failure)
        is_hourly = config.hourly_since is not None
    context.records.commit(*changes)
    # One hourly export that keeps failing must not hold the alarm, which would hide the failures of all others.
    if not is_hourly or context.rate_limiter.try_acquire(_HOURLY_FAILURE_METRIC_LIMIT, run.account):
        emit_metric("RunsFailed", 1)


def _build_failing_export_changes(context: ServiceContext, config: WarehouseConfig, failure: Failure) -> list[Change]:
    """Return the changes that store `failure`, with a mail if this series of failures has had none.

    An hourly export that fails now and then gets at most one mail in _MIN_HOURLY_MAIL_INTERVAL.
    """
    now, needs_mail = context.clock(), config.error is None or config.is_failure_mail_deferred
    last_mail_at = config.last_failure_mail_at
    is_too_soon = bool(config.hourly_since and last_mail_at and now - last_mail_at < _MIN_HOURLY_MAIL_INTERVAL)
    config = config.copy_with_changes(
        error=failure, last_run_ended_at=now, is_failure_mail_deferred=needs_mail and is_too_soon
    )
    if is_too_soon or not needs_mail:
        return [config]
    return [config.copy_with_changes(last_failure_mail_at=now), _build_failure_mail(context, config, failure)]


def _build_event_run(context: ServiceContext, failed_run: Run) -> Run | None:
    """Return a run without tables, if `failed_run` failed in its tables and the export has events.

    A table can fail in every run until the vendor corrects it, and must not hold back events and notices that long.
    """
    if not failed_run.table_names or failed_run.are_tables_published:
        return None
    config = context.records.get_record(WarehouseConfig, failed_run.account)
    if config is None or config.start_day is None:
        return None
    run = context.executions.build_execution(Run, failed_run.account, failed_run.started_by)
    return run.copy_with_changes(
        skips_tables_until=run.created_at + TABLE_SKIP_PERIOD, recheck_budget=failed_run.recheck_budget
    )


def _has_unexported_days(context: ServiceContext, run: Run) -> bool:
    """Return whether the export of `run`'s account lacks a complete day."""
    config = context.records.get_record(WarehouseConfig, run.account)
    complete_through = config.complete_through if config else None
    return complete_through is None or complete_through < context.clock().date() - timedelta(days=1)


def _build_failure_mail(context: ServiceContext, config: WarehouseConfig, failure: Failure) -> Mail:
    product_name, period = context.catalog.product.display_name, "hour" if config.hourly_since else "day"
    return context.mail_outbox.build_mail(
        config.account,
        f"Your {product_name} warehouse export is failing",
        f"The warehouse export of your {product_name} account has failed.\n\n"
        f"{failure.store_code or failure.code}: {failure.get_customer_message(product_name)}\n\n"
        f"Nothing is lost: it is tried again each {period}, and the first run that succeeds makes up for the others. "
        f"You can change the settings and run it now on {product_name}'s Data export page. "
        "This is the only mail until then.\n",
    )


@retry_on_conflict
def _get_or_create_run(context: ServiceContext, caller: Caller, recheck: bool) -> tuple[Run, bool]:
    config = get_config(context.records, caller.account)
    details: AuditDetails = {"recheck": True} if recheck else {}
    if active_run := context.executions.find_active_execution(Run, caller.account):
        will_recheck = active_run.status is Status.QUEUED and active_run.is_requested_recheck
        if recheck and not (will_recheck or config.is_recheck_pending):
            config = config.copy_with_changes(is_recheck_pending=True)
            context.audit_trail.commit_action(caller, Action.RUN_REQUESTED, {"run": active_run.id, **details}, config)
        return active_run, False
    run = context.executions.build_execution(Run, caller.account, caller.actor.identity)
    if recheck:
        run = run.copy_with_changes(recheck_budget=RecheckBudget())
        config = config.copy_with_changes(is_recheck_pending=False)
    changes = context.executions.build_start_changes(run)
    context.audit_trail.commit_action(caller, Action.RUN_REQUESTED, {"run": run.id, **details}, *changes, config)
    return run, True


def _build_run_view(run: Run, now: datetime) -> RunView:
    return RunView(
        id=run.id,
        status=run.get_status(now),
        created_at=run.created_at,
        started_by=run.started_by,
        finished_at=run.finished_at,
        expires_at=run.expires_at,
        days=run.days,
        complete_through=run.complete_through,
        row_count=run.row_count,
        rows_by_day=run.rows_by_day,
        file_count=run.file_count,
        erasure_count=run.erasure_count,
        table_count=len(run.table_names),
        changed_table_count=run.changed_table_count,
        table_row_count=run.table_row_count,
        withdrawn_app_ids=run.withdrawn_app_ids,
        unexportable_count=run.unexportable_count,
        recheck=run.recheck_budget is not None,
        error=run.error,
        next_run_id=run.next_run_id,
    )
