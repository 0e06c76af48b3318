"""Use cases that close, reopen and delete an account."""

from datetime import UTC, datetime
from typing import Annotated

from pydantic import AwareDatetime, ConfigDict, Field

from offramp.accounts.actors import Actor, Capability
from offramp.accounts.audit import Action, AuditDetails
from offramp.accounts.bindings import FORMER_CUSTOMER_RETENTION, AccountBinding
from offramp.accounts.callers import Caller
from offramp.accounts.state import get_account_state
from offramp.accounts.status import CLOSURE_GRACE_PERIOD, MAX_ACCESS_AFTER_CLOSURE, raise_if_error
from offramp.aws.object_store import build_prefix
from offramp.aws.record_store import Change, DeleteRecord, retry_on_conflict
from offramp.common.clock import EPOCH, format_timestamp
from offramp.common.deployment import RETENTION_CLASSES
from offramp.common.ids import generate_id
from offramp.common.models import JsonModel
from offramp.context import ServiceContext
from offramp.errors import Code, OfframpError
from offramp.executions.models import MAX_WORKER_LIFETIME, Execution, Job, PendingDeletion, Run
from offramp.warehouse_export.models import WarehouseConfig
from offramp.warehouse_export.tables.prefix_claims import delete_claims

_ClosureTime = Annotated[AwareDatetime, Field(ge=EPOCH, lt=datetime(9000, 1, 1, tzinfo=UTC))]


class Closure(JsonModel):
    model_config = ConfigDict(extra="forbid")

    closed_at: _ClosureTime | None = Field(default=None, description="Defaults to the current time.")
    access_until: _ClosureTime | None = Field(
        default=None,
        description=f"When keys and downloads stop working: {CLOSURE_GRACE_PERIOD.days} to "
        f"{MAX_ACCESS_AFTER_CLOSURE.days} days after the closing time. If omitted, an earlier value is kept; "
        f"null restores the default of {CLOSURE_GRACE_PERIOD.days} days.",
    )


@retry_on_conflict
def close_account(context: ServiceContext, caller: Caller, closure: Closure) -> None:
    """Store the closing time of `caller.account` and the end of its access.

    Without `closure.closed_at`, a stored closing time is kept, and otherwise the current time is used.
    """
    caller.require_capability(Capability.ADMINISTER_ACCOUNT)
    raise_if_error(caller.account_status.service_access_error)
    state = get_account_state(context.records, caller.account)
    catalog_closed_at = caller.account_status.catalog_closed_at
    sets_access = "access_until" in closure.model_fields_set
    stored_closed_at = closure.closed_at or state.closed_at
    # Extending access must neither bring the catalog's closing time forward nor outlast a reopening in the database.
    if not (sets_access and catalog_closed_at):
        stored_closed_at = stored_closed_at or context.clock()
    closed_at = min(filter(None, (stored_closed_at, catalog_closed_at)))
    if closure.access_until:
        _validate_access_until(closure.access_until, closed_at)
    access_until = closure.access_until if sets_access else state.access_until
    if (stored_closed_at, access_until) != (state.closed_at, state.access_until):
        details: AuditDetails = {"closedAt": format_timestamp(stored_closed_at or closed_at)}
        if access_until:
            details["accessUntil"] = format_timestamp(access_until)
        closed_state = state.copy_with_changes(closed_at=stored_closed_at, access_until=access_until)
        context.audit_trail.commit_action(caller, Action.ACCOUNT_CLOSED, details, closed_state)


def _validate_access_until(access_until: datetime, closed_at: datetime) -> None:
    if not CLOSURE_GRACE_PERIOD <= access_until - closed_at <= MAX_ACCESS_AFTER_CLOSURE:
        raise OfframpError(
            Code.INVALID_REQUEST,
            f"Must be {CLOSURE_GRACE_PERIOD.days} to {MAX_ACCESS_AFTER_CLOSURE.days} days after the closing time, "
            f"{format_timestamp(closed_at)}. To end access sooner, revoke the keys or delete the account.",
            field="accessUntil",
        )


@retry_on_conflict
def reopen_account(context: ServiceContext, caller: Caller) -> None:
    """Clear the times that `close_account` stored."""
    caller.require_capability(Capability.ADMINISTER_ACCOUNT)
    state = get_account_state(context.records, caller.account)
    if state.closed_at or state.access_until:
        reopened_state = state.copy_with_changes(closed_at=None, access_until=None)
        context.audit_trail.commit_action(caller, Action.ACCOUNT_REOPENED, {}, reopened_state)


def delete_account(context: ServiceContext, actor: Actor, raw_account_id: str) -> None:
    """Delete every record and object of `raw_account_id`, including those of the id's former customers.

    The call is idempotent and always makes progress, so a call that times out can be repeated.
    """
    actor.require_capability(Capability.ADMINISTER_ACCOUNT)
    account_id = context.accounts.find_account(raw_account_id).id
    for storage_id in context.bindings.detach_customers(account_id) or [account_id]:
        _delete_customer(context, storage_id)


def delete_former_customers(context: ServiceContext, binding: AccountBinding) -> None:
    """Delete the customers of `binding` that were replaced at least `FORMER_CUSTOMER_RETENTION` ago."""
    # This query restores a customer whose identity is on the row again.
    context.accounts.get_account_status(binding.account)
    for storage_id in context.bindings.detach_customers(binding.account, context.clock() - FORMER_CUSTOMER_RETENTION):
        _delete_customer(context, storage_id)


def _delete_customer(context: ServiceContext, storage_id: str) -> None:
    """Every source of writes is stopped first: portal sessions, keys and active executions."""
    context.portal_sessions.delete_sessions(storage_id)
    context.export_keys.delete_keys(storage_id)
    context.read_keys.delete_keys(storage_id)
    _stop_exports(context, storage_id)
    delete_claims(context.records, storage_id)
    for retention_class in RETENTION_CLASSES:
        context.objects.delete_prefix(build_prefix(retention_class, storage_id))
    context.records.delete_account_records(storage_id)
    context.bindings.remove_customer(storage_id)


@retry_on_conflict
def _stop_exports(context: ServiceContext, account: str) -> None:
    """Cancel the active job and run of `account`, and delete its warehouse configuration."""
    execution_types: tuple[type[Execution], ...] = (Job, Run)
    active_executions = [
        execution
        for execution_type in execution_types
        if (execution := context.executions.find_active_execution(execution_type, account))
    ]
    changes: list[Change] = []
    for execution in active_executions:
        changes += context.executions.build_cancel_changes(execution, "The account was deleted.")
    if config := context.records.get_record(WarehouseConfig, account):
        changes.append(DeleteRecord(config))
    if active_executions:
        # A worker deletes the files that it wrote after the cancellation. This record covers a worker that crashes
        # before it can. It has no account, so that it survives the deletion.
        now = context.clock()
        prefixes = [
            execution.build_prefix(retention_class)
            for execution in active_executions
            for retention_class in (execution.RETENTION_CLASS, "work", "ledgers")
        ]
        changes.append(
            PendingDeletion(account="", id=generate_id(now), prefixes=prefixes, delete_at=now + MAX_WORKER_LIFETIME)
        )
    if changes:
        context.records.commit(*changes)
