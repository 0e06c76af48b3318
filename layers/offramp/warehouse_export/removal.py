"""The use case that removes a warehouse export."""

from contextlib import suppress

from offramp.accounts.actors import Capability
from offramp.accounts.audit import Action
from offramp.accounts.callers import Caller
from offramp.accounts.state import AccountState, get_account_state
from offramp.aws.object_store import build_prefix
from offramp.aws.record_store import DeleteRecord, WriteConflictError, retry_on_conflict
from offramp.context import ServiceContext
from offramp.warehouse_export.configuration_changes import build_reset_changes, build_table_changes
from offramp.warehouse_export.erasures import drop_notices
from offramp.warehouse_export.models import ErasureNotice, WarehouseConfig


def remove_warehouse(context: ServiceContext, caller: Caller) -> None:
    """Remove the configuration of `caller.account`.

    Hosted files remain, except those of tables, and of an app with a pending notice. The reconciler completes a removal
    that was interrupted.
    """
    caller.require_capability(Capability.MANAGE_WAREHOUSE)
    _commit_removal(context, caller)
    with suppress(WriteConflictError):
        complete_removal(context, get_account_state(context.records, caller.account))


def complete_removal(context: ServiceContext, state: AccountState) -> None:
    """Delete the erasure notices and ledgers of `state.account` unless it has a configuration.

    Raises WriteConflictError if `state` is stale.
    """
    records = context.records
    if records.get_record(WarehouseConfig, state.account):
        return
    notices = list(records.query_records(ErasureNotice, state.account))
    # Check again: the list may contain notices of an export that was set up during the query.
    if records.get_record(WarehouseConfig, state.account) is None:
        state = drop_notices(context, state, notices)
        context.objects.delete_prefix(build_prefix("ledgers", state.account))
        if state.erasures_pending_since:
            records.commit(state.copy_with_changes(erasures_pending_since=None))


@retry_on_conflict
def _commit_removal(context: ServiceContext, caller: Caller) -> None:
    if config := context.records.get_record(WarehouseConfig, caller.account):
        state = get_account_state(context.records, caller.account)
        # This timestamp keeps the account in the reconciler's queue until `complete_removal` clears it.
        state = state.copy_with_changes(erasures_pending_since=state.erasures_pending_since or context.clock())
        cancel_changes = build_reset_changes(context, caller.account, "The warehouse export was removed.")
        table_changes = build_table_changes(context, config, config.copy_with_changes(table_names=[], destination=None))
        context.audit_trail.commit_action(
            caller, Action.WAREHOUSE_REMOVED, {}, DeleteRecord(config), state, *table_changes, *cancel_changes
        )
