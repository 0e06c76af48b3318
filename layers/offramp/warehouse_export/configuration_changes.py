"""The changes to other records that are committed together with a change or the removal of a configuration."""

from offramp.aws.record_store import Change, DeleteRecord
from offramp.common.models import Failure
from offramp.context import ServiceContext
from offramp.errors import Code
from offramp.executions.models import Run
from offramp.warehouse_export.models import HistoryStatus, WarehouseConfig, build_failure_changes
from offramp.warehouse_export.tables.models import get_table_export_state
from offramp.warehouse_export.tables.withdrawal import withdraw_tables


def build_table_changes(context: ServiceContext, old_config: WarehouseConfig, config: WarehouseConfig) -> list[Change]:
    """Return the changes that withdraw the tables that `config` deselects, also from the active run.

    The reconciler deletes their files.
    """
    saved_state = state = get_table_export_state(context.records, config.account)
    if deselected_names := {*old_config.table_names} - {*config.table_names}:
        active_run = context.executions.find_active_execution(Run, config.account)
        state = withdraw_tables(state, deselected_names, context.clock(), active_run.id if active_run else None)
    if state.delivered_location != config.location:
        state = state.copy_with_changes(delivered_location=None)
    return [] if state == saved_state else [state]


def build_reset_changes(context: ServiceContext, account: str, reason: str) -> list[Change]:
    """Return the changes that cancel the active run with `reason`, and delete the status of the exported history."""
    run = context.executions.find_active_execution(Run, account)
    changes = build_failure_changes(context, run, Failure(code=Code.CANCELLED, message=reason)) if run else []
    if history := context.records.get_record(HistoryStatus, account):
        changes.append(DeleteRecord(history))
    return changes
