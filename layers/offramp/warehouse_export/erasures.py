"""Erasure notices, which tell the customer that a person's events were erased."""

import gzip
import json
from collections.abc import Iterable
from datetime import timedelta
from typing import Annotated, BinaryIO, Self

from pydantic import ConfigDict, Field, StringConstraints, model_validator

from offramp.accounts.callers import Caller
from offramp.accounts.state import AccountState, get_account_state
from offramp.accounts.status import raise_if_error
from offramp.aws.record_store import ConditionCheck, RecordStore, retry_on_conflict
from offramp.catalog.names import find_name
from offramp.common.clock import to_epoch_ms
from offramp.common.ids import generate_id
from offramp.common.models import JsonModel, Timestamp
from offramp.context import ServiceContext
from offramp.errors import Code, OfframpError
from offramp.postgres.accounts import query_distinct_values
from offramp.warehouse_export.ledger_store import load_committed_ledger
from offramp.warehouse_export.models import ErasureNotice, WarehouseConfig
from offramp.warehouse_export.withdrawal import ALL_APPS, withdraw_event_files

MAX_IDS = 1_000
MAX_ID_LENGTH = 512
MAX_NOTICES_IN_RUN = 20_000
# DynamoDB limits an item to 400 kB.
MAX_NOTICE_BYTES = 350_000

Id = Annotated[str, StringConstraints(min_length=1, max_length=MAX_ID_LENGTH)]


class ErasureRequest(JsonModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True, coerce_numbers_to_str=True)

    app_id: Id
    visitor_ids: list[Id] = Field(default=[], max_length=MAX_IDS, description="Every visitor_id the person had.")
    user_ids: list[Id] = Field(default=[], max_length=MAX_IDS, description="Every user_id the person had.")
    ids: list[Id] = Field(default=[], max_length=MAX_IDS, description="Ids that match both visitor_id and user_id.")

    @model_validator(mode="after")
    def _require_an_id(self) -> Self:
        if not (self.visitor_ids or self.user_ids or self.ids):
            raise ValueError("visitorIds, userIds, ids: At least one of these lists must have an id")
        return self


class ErasureReceipt(JsonModel):
    erased_at: Timestamp
    queued: bool = Field(description="False if no export of events is set up; the ids are then not stored.")


def report_erasure(context: ServiceContext, caller: Caller, request: ErasureRequest) -> ErasureReceipt:
    """Record the erasure in `request`, and queue a notice or, without a warehouse export, withdraw the app's files.

    Requires no capability: the events are already erased, and a rejection would leave them in the customer's warehouse.
    """
    if caller.account_status.account.exists:
        raise_if_error(caller.account_status.service_access_error)
    now, has_column_ids = context.clock(), bool(request.visitor_ids or request.user_ids)
    notice = ErasureNotice(
        account=caller.account,
        id=generate_id(now),
        app_id=_resolve_app_id(context, caller.account_status.account.id, request.app_id.strip()),
        # A recipe that reads only `ids` must still erase all of the person's events.
        ids=_merge_ids(request.visitor_ids, request.user_ids, request.ids),
        visitor_ids=_merge_ids(request.visitor_ids, request.ids) if has_column_ids else None,
        user_ids=_merge_ids(request.user_ids, request.ids) if has_column_ids else None,
        erased_at=now,
    )
    if len(notice.model_dump_json().encode()) > MAX_NOTICE_BYTES:
        message = f"The total size exceeds {MAX_NOTICE_BYTES // 1000} kB. Split the ids across several requests."
        raise OfframpError(Code.REQUEST_TOO_LARGE, message, field="ids")
    is_queued = _commit_erasure(context.records, caller, notice)
    if not is_queued:
        withdraw_event_files(context, notice.account, {notice.app_id: now})
    if caller.account_status.account.identity_query and context.catalog.events:
        for storage_id in context.bindings.list_storage_ids_with_same_identity(caller.account):
            if not context.accounts.get_account_status(storage_id).account.exists:
                is_queued |= _report_under_former_id(context, caller, notice.copy_with_changes(account=storage_id))
    return ErasureReceipt(erased_at=now, queued=is_queued)


def drop_notices(context: ServiceContext, state: AccountState, notices: list[ErasureNotice]) -> AccountState:
    """Delete `notices`, which no run will write, after withdrawing their apps' files. Return the saved `state`."""
    if not notices:
        return state
    withdraw_event_files(context, state.account, {notice.app_id: notice.erased_at for notice in notices})
    state = context.records.save_record(
        state.copy_with_changes(dropped_notice_count=state.dropped_notice_count + len(notices))
    )
    context.records.delete_records(ErasureNotice, state.account, [notice.id for notice in notices])
    return state


def encode_notice(notice: ErasureNotice) -> bytes:
    fields = notice.model_dump(include={"app_id", "ids", "visitor_ids", "user_ids"}, by_alias=False, exclude_none=True)
    fields["erased_at"] = to_epoch_ms(notice.erased_at)
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"


def write_notices(lines: Iterable[bytes], output_file: BinaryIO) -> int:
    """Write the encoded notices `lines` to `output_file` with gzip, and return their count."""
    notice_count = 0
    with gzip.GzipFile(filename="", mode="wb", fileobj=output_file, mtime=0) as gzip_file:
        for line in lines:
            gzip_file.write(line)
            notice_count += 1
    return notice_count


def _report_under_former_id(context: ServiceContext, caller: Caller, notice: ErasureNotice) -> bool:
    """Queue `notice` for the state that the customer had before a rename, or withdraw all event files of that state.

    A deleted account of another customer can have the same identity, so the person's ids go only to an export that has
    had the notice's app. Any other export can hold the events under an app id that was renamed too.
    Returns whether `notice` was queued.
    """
    config = context.records.get_record(WarehouseConfig, notice.account)
    has_app = config is not None and notice.app_id in load_committed_ledger(context.objects, config).apps
    is_queued = _commit_erasure(context.records, caller, notice, can_queue=has_app)
    if not is_queued:
        withdraw_event_files(context, notice.account, {ALL_APPS: notice.erased_at})
    return is_queued


@retry_on_conflict
def _commit_erasure(records: RecordStore, caller: Caller, notice: ErasureNotice, *, can_queue: bool = True) -> bool:
    """Update the account's last erasure time, and return whether `notice` was queued for delivery."""
    state = get_account_state(records, notice.account)
    config = records.get_record(WarehouseConfig, notice.account)
    # Also needed without a warehouse export: a full export from a replica must wait for this erasure too.
    # It always increases, even if the functions' clocks differ, so that it shows which executions are older.
    next_time = state.last_erasure_at + timedelta(microseconds=1) if state.last_erasure_at else notice.erased_at
    state = state.copy_with_changes(last_erasure_at=max(notice.erased_at, next_time))
    if not can_queue or config is None or config.start_day is None:
        if notice.account == caller.account:
            caller.account_status.account.require_exists()
        # Without events, no bucket needs the notice: a deleted row leaves a table with the next run.
        dropped_count = state.dropped_notice_count + (caller.account_status.catalog.events is not None)
        records.commit(state.copy_with_changes(dropped_notice_count=dropped_count))
        return False
    state = state.copy_with_changes(erasures_pending_since=state.erasures_pending_since or notice.erased_at)
    records.commit(notice, state, ConditionCheck(config))
    return True


def _merge_ids(*id_lists: list[str]) -> list[str]:
    return list(dict.fromkeys(person_id for ids in id_lists for person_id in ids))


def _resolve_app_id(context: ServiceContext, account: str, input_app_id: str) -> str:
    """Return `input_app_id` as it appears in exported events, or unchanged if the app was deleted.

    The recipes compare app ids exactly, so an uppercase UUID would erase nothing.
    """
    if (events := context.catalog.events) is None:
        return input_app_id
    with context.database_connector.lookup_database.open_session() as session:
        app_ids = query_distinct_values(session, events.apps, account, "events.apps")
        return find_name(input_app_id, app_ids) or input_app_id
