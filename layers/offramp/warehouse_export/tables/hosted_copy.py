"""The tables that the hosted copy serves."""

from dataclasses import dataclass

from offramp.accounts.actors import Capability
from offramp.accounts.callers import Caller
from offramp.accounts.status import raise_if_error
from offramp.context import ServiceContext
from offramp.executions.models import Run, Status
from offramp.warehouse_export.tables.models import (
    HostedFile,
    HostedTable,
    TableExportState,
    get_table_export_state,
    load_table_index,
)


@dataclass(frozen=True)
class HostedTables:
    """The tables of the run `run_id` that can be fetched now."""

    run_id: str | None
    tables: list[HostedTable]
    files_by_number: dict[int, tuple[HostedTable, HostedFile]]  # in order, as the run's file routes number them


NO_TABLES = HostedTables(None, [], {})


def get_current_tables(context: ServiceContext, caller: Caller) -> HostedTables:
    """Return the tables of the last successful run that exported any. Raises the reason if the export is paused."""
    caller.require_data_access(Capability.DOWNLOAD_TABLES)
    raise_if_error(caller.account_status.warehouse_access_error)
    state = get_table_export_state(context.records, caller.account)
    run = context.executions.find_execution(Run, caller.account, state.run_id) if state.run_id else None
    return _load_hosted_tables(context, state, run) if run else NO_TABLES


def get_run_tables(context: ServiceContext, caller: Caller, run: Run) -> HostedTables:
    """Return the tables of `run` that `caller` may fetch: none without the capability, or while paused."""
    if (
        not run.table_names
        or not caller.actor.has_capability(Capability.DOWNLOAD_TABLES)
        or caller.account_status.warehouse_access_error
    ):
        return NO_TABLES
    return _load_hosted_tables(context, get_table_export_state(context.records, run.account), run)


def _load_hosted_tables(context: ServiceContext, state: TableExportState, run: Run) -> HostedTables:
    """A table is served whole or not at all, so one expired file excludes it."""
    now = context.clock()
    index = load_table_index(context.objects, run.account, run.id) if run.get_status(now) is Status.SUCCEEDED else None
    if index is None:
        return NO_TABLES
    tables = {
        table.entry.name: table
        for table in index.tables
        if table.is_offered(context.catalog)
        and not state.is_withdrawn(table.entry.name, run.id)
        and all(file.expires_at > now for file in table.files)
    }
    all_files = enumerate(((table, file) for table in index.tables for file in table.files), index.first_file_number)
    files_by_number = {number: (table, file) for number, (table, file) in all_files if table.entry.name in tables}
    return HostedTables(run.id, list(tables.values()), files_by_number)
