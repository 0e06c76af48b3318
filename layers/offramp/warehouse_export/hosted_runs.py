"""The use case that tells a client which runs and tables the hosted copy has, and which runs it has missed."""

from datetime import date, datetime
from itertools import islice, takewhile
from typing import Literal

from pydantic import Field

from offramp.accounts.actors import Capability
from offramp.accounts.callers import Caller
from offramp.accounts.state import AccountState, get_account_state
from offramp.aws.record_store import RecordAddress
from offramp.common.ids import build_id_prefix
from offramp.common.models import Failure, JsonModel, Timestamp
from offramp.context import ServiceContext
from offramp.executions.models import EXECUTION_RECORD_RETENTION, Run, Status
from offramp.formats.hashing import hash_text
from offramp.warehouse_export.models import WarehouseConfig
from offramp.warehouse_export.tables.hosted_copy import NO_TABLES, get_current_tables
from offramp.warehouse_export.tables.models import TableExportState
from offramp.warehouse_export.withdrawal import MAX_HOSTED_RUN_AGE

MAX_RUNS_PER_PAGE = 1000


class HostedRun(JsonModel):
    id: str
    created_at: Timestamp
    expires_at: Timestamp
    days: list[date]
    complete_through: date | None
    row_count: int = Field(alias="rows", description="Events written.")
    file_count: int = Field(alias="files", description="Event and erasure files written, including withdrawn ones.")
    erasure_count: int = Field(alias="erasures")
    withdrawn_app_ids: list[str] = Field(
        alias="withdrawnApps", description="Apps whose files were withdrawn, and removed from the manifest."
    )


class ExpiredRuns(JsonModel):
    """The sum of the expired runs that had event or erasure files."""

    run_count: int = Field(alias="runs")
    days: list[date]
    file_count: int = Field(alias="files")
    erasure_count: int = Field(alias="erasures")
    is_exact: bool = Field(alias="exact", description="False if the period begins before the oldest run record.")


class TableVersion(JsonModel):
    name: str
    version: int


class HostedCopy(JsonModel):
    account: str = Field(description="Opaque. It differs for another customer or another stack.")
    state: Literal["not_set_up", "active", "paused"]
    paused: Failure | None = Field(description="Why the export is paused.")
    restarted_at: Timestamp | None = Field(description="When the export last began from the start day.")
    dropped_notice_count: int = Field(
        alias="droppedErasures", description="Grows with each erasure for which no notice will be written."
    )
    tables_run_id: str | None = Field(alias="tablesRun", description="The run whose manifest has the current tables.")
    tables: list[TableVersion] = Field(description="Those of that manifest's tables that are served now.")
    selected_tables: list[str] = Field(description="The tables that are selected and offered, whether served or not.")
    expired: ExpiredRuns | None = Field(
        description="On the first page: what expired after `since`, or without it after `restartedAt`."
    )
    runs: list[HostedRun] = Field(description="The runs whose files can be fetched, oldest first.")
    next_cursor: str | None = Field(alias="next", description="The `after` of the next page.")


def describe_hosted_copy(
    context: ServiceContext, caller: Caller, *, since: str | None, after: str | None, limit: int
) -> HostedCopy:
    """Return the hosted copy with up to `limit` runs after the id `after`. `since` is the client's newest run."""
    caller.require_data_access(Capability.READ_WAREHOUSE)
    records, now = context.records, context.clock()
    record_types = (AccountState, TableExportState, WarehouseConfig)
    with records.prefetch_records(*(RecordAddress(record_type, caller.account) for record_type in record_types)):
        state, config = get_account_state(records, caller.account), records.get_record(WarehouseConfig, caller.account)
        access_error = caller.account_status.warehouse_access_error if config else None
        # Read before the runs, so that they include the run of the tables.
        tables = get_current_tables(context, caller) if config and not access_error else NO_TABLES
    start_id = max(after or "", build_id_prefix(now - MAX_HOSTED_RUN_AGE))
    recent_runs = records.query_records(Run, caller.account, after=start_id)
    runs = list(islice((run for run in recent_runs if run.get_status(now) is Status.SUCCEEDED), limit + 1))
    expired = None
    if context.catalog.events and not after and (since or config):
        restart_id = build_id_prefix(config.restarted_at) if config and config.restarted_at else None
        expired = _find_expired_runs(context, caller.account, since or restart_id, now)
    return HostedCopy(
        account=hash_text(f"{context.settings.bucket}/{caller.account}")[:32],
        state="paused" if access_error else "active" if config else "not_set_up",
        paused=Failure.from_error(access_error) if access_error else None,
        restarted_at=config.restarted_at if config else None,
        dropped_notice_count=state.dropped_notice_count,
        tables_run_id=tables.run_id if tables.tables else None,
        tables=[TableVersion(name=table.entry.name, version=table.entry.version) for table in tables.tables],
        selected_tables=config.list_offered_tables(context.catalog) if config else [],
        expired=expired,
        runs=[HostedRun(**dict(run)) for run in runs[:limit]],
        next_cursor=runs[limit - 1].id if len(runs) > limit else None,
    )


def _find_expired_runs(context: ServiceContext, account: str, after: str | None, now: datetime) -> ExpiredRuns | None:
    # A run starts after its creation, so none that was created later has expired.
    end_id = build_id_prefix(now - Run.FILE_RETENTION) + "~"
    if after and after > end_id:
        return None
    old_runs = takewhile(lambda run: run.id < end_id, context.records.query_records(Run, account, after=after))
    runs = [run for run in old_runs if run.file_count and run.get_status(now) is Status.EXPIRED]
    is_exact = not after or after >= build_id_prefix(now - EXECUTION_RECORD_RETENTION)
    if is_exact and not runs:
        return None
    return ExpiredRuns(
        run_count=len(runs),
        days=sorted({day for run in runs for day in run.days}),
        file_count=sum(run.file_count or 0 for run in runs),
        erasure_count=sum(run.erasure_count or 0 for run in runs),
        is_exact=is_exact,
    )
