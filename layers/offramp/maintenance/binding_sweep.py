"""Binds all stored state after `account.identity` was added or changed, also that of accounts which nobody uses."""

import time

from offramp.aws.record_store import Record
from offramp.aws.telemetry import logger
from offramp.context import ServiceContext
from offramp.errors import Code, OfframpError

_TIME_BUDGET_SECONDS = 60
_PAGE_ITEM_COUNT = 200


class BindingSweep(Record):
    """The progress of the scan for one definition of the identity. It belongs to no account."""

    KIND = "sweep"

    definition: list[str]
    cursor: str | None = None
    is_complete: bool = False


def sweep_bindings(context: ServiceContext) -> None:
    """Continue the scan of the records table for `_TIME_BUDGET_SECONDS`, unless it is complete."""
    section = context.catalog.account
    if section.identity is None:
        return
    definition = [section.table, section.key, section.identity]
    sweep = context.records.get_record(BindingSweep, "") or BindingSweep(account="", definition=definition)
    if sweep.definition != definition:
        sweep = sweep.copy_with_changes(definition=definition, cursor=None, is_complete=False)
    deadline = time.monotonic() + _TIME_BUDGET_SECONDS
    bound_ids = {""}
    while not sweep.is_complete and time.monotonic() < deadline:
        storage_ids, cursor = context.records.scan_accounts(sweep.cursor, _PAGE_ITEM_COUNT)
        for storage_id in storage_ids - bound_ids:
            _bind_account(context, storage_id)
        bound_ids |= storage_ids
        sweep = context.records.save_record(sweep.copy_with_changes(cursor=cursor, is_complete=cursor is None))
        if sweep.is_complete:
            logger.info("All stored accounts are bound to account.identity")


def _bind_account(context: ServiceContext, storage_id: str) -> None:
    try:
        context.accounts.get_account_status(storage_id)
    except OfframpError as error:
        # An error in one account's row must not stop the scan. That account is refused until the row is corrected.
        if error.is_retryable or error.code is Code.SCHEMA_MISMATCH:
            raise
        logger.warning("The account cannot be bound", account=storage_id, code=error.code, cause=error.message)
