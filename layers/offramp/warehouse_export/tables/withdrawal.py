"""Removes tables from the hosted copy. The state is committed first, so that a file is refused before it is deleted."""

from collections.abc import Collection
from contextlib import suppress
from datetime import datetime

from offramp.aws.object_store import build_prefix
from offramp.aws.record_store import WriteConflictError, retry_on_conflict
from offramp.context import ServiceContext
from offramp.engine.warehouse.paths import get_table_directory
from offramp.warehouse_export.tables.models import (
    HostedTable,
    TableExportState,
    get_table_export_state,
    load_hosted_tables,
)


def withdraw_tables(
    state: TableExportState, names: Collection[str], now: datetime, active_run_id: str | None = None
) -> TableExportState:
    """Return `state` with the tables `names` withdrawn from every run so far, and from the run `active_run_id`."""
    last_run_id = active_run_id or state.run_id
    if not (names and last_run_id):
        return state
    last_run_ids = {name: max(last_run_id, state.withdrawn_through.get(name, "")) for name in names}
    return state.copy_with_changes(
        summaries={name: summary for name, summary in state.summaries.items() if name not in names},
        withdrawn_through=state.withdrawn_through | last_run_ids,
        withdrawal_pending_since=state.withdrawal_pending_since or now,
    )


@retry_on_conflict
def withdraw_outdated_tables(
    context: ServiceContext, account: str, outdated_names: Collection[str] = ()
) -> dict[str, HostedTable]:
    """Withdraw and delete `outdated_names`, and each table whose hosted files the catalog no longer allows.

    Returns the remaining tables by name. Older runs need no check: a withdrawal covers all runs up to the last.
    """
    state = get_table_export_state(context.records, account)
    tables = {
        name: table
        for name, table in load_hosted_tables(context.objects, state).items()
        if table.is_offered(context.catalog) and name not in outdated_names
    }
    if names := state.summaries.keys() - tables.keys():
        delete_withdrawn_files(context, context.records.save_record(withdraw_tables(state, names, context.clock())))
    return tables


def delete_withdrawn_files(context: ServiceContext, state: TableExportState) -> None:
    """Complete the pending withdrawal of the stored `state`. It lists all hosted files, so no request calls it."""
    account_prefix = build_prefix("warehouse", state.account)
    names_by_directory = {get_table_directory(name): name for name in state.withdrawn_through}

    def is_withdrawn(key: str) -> bool:
        run_id, _, path = key.removeprefix(account_prefix).partition("/")
        name = names_by_directory.get(path.rpartition("/")[0] + "/")
        return name is not None and state.is_withdrawn(name, run_id)

    context.objects.delete_prefix(account_prefix, key_filter=is_withdrawn)
    with suppress(WriteConflictError):
        context.records.commit(state.copy_with_changes(withdrawal_pending_since=None))
