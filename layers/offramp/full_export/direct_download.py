"""The direct download: the full export of a small account as one ZIP file, built within one request."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import IO

from offramp.accounts.actors import ActorKind, Capability
from offramp.accounts.audit import Action, AuditDetails, AuditEntry
from offramp.accounts.callers import Caller
from offramp.accounts.state import get_account_state
from offramp.aws.errors import AwsError
from offramp.aws.leases import LeaseUnavailableError
from offramp.aws.object_store import build_prefix
from offramp.aws.rate_limiter import RateLimit
from offramp.aws.record_store import ConditionCheck, retry_on_conflict
from offramp.common.sizing import ZERO_SIZE
from offramp.common.storage_ids import parse_account_id
from offramp.common.timers import DeadlineExceeded, enforce_timeout
from offramp.context import ServiceContext
from offramp.engine.full.attachments.listing import TooManyAttachmentsError, list_attachments
from offramp.engine.full.attachments.plan import ATTACHMENT_PART_LIMIT
from offramp.engine.full.attempts import MAX_ATTEMPTS
from offramp.engine.full.builder import read_part, write_single_file
from offramp.engine.full.inventory import SizeLimitError, build_inventory
from offramp.engine.full.plan import DIRECT_LIMIT
from offramp.engine.full.planner import plan_single_file
from offramp.errors import Code, OfframpError
from offramp.executions.models import PendingDeletion, build_direct_download_lease_group
from offramp.full_export.service_rows import load_service_rows
from offramp.postgres.copy import Spool
from offramp.postgres.database import Database
from offramp.postgres.replica import query_replay_time, require_erasure_replayed
from offramp.postgres.session import Session, SnapshotLostError

DIRECT_DOWNLOAD_RATE_LIMIT = RateLimit(
    counter_name="direct downloads", description="direct downloads", max_count=20, window_seconds=3600
)
MAX_DIRECT_FILE_COUNT = ATTACHMENT_PART_LIMIT.row_count
# Long enough to finish a slow download that started before the link expired.
_FILE_RETENTION = timedelta(hours=1)


def create_direct_download(context: ServiceContext, caller: Caller, timeout_seconds: float) -> str:
    """Build and upload the ZIP file of `caller.account` within `timeout_seconds`, and return its object key."""
    caller.require_data_access(Capability.EXPORT_ALL_DATA)
    with ExitStack() as stack:
        try:
            stack.enter_context(context.leases.acquire_lease(build_direct_download_lease_group(caller.account), [0]))
        except LeaseUnavailableError:
            raise OfframpError(
                Code.RATE_LIMITED,
                "A direct download of this account is already being built. Retry when it has finished.",
                retry_after=10,
            ) from None
        if caller.actor.kind is ActorKind.EXPORT_KEY:
            context.rate_limiter.check_limit(DIRECT_DOWNLOAD_RATE_LIMIT, caller.account)
        return _build_and_log(context, caller, timeout_seconds)


def _build_and_log(context: ServiceContext, caller: Caller, timeout_seconds: float) -> str:
    """The start is logged only together with the retrieval. A download that yields no file is logged as such."""
    start_entry = context.audit_trail.build_entry(
        caller.account, caller.actor.identity, Action.JOB_STARTED, {"direct": True}
    )
    prefix = build_prefix("work", caller.account, start_entry.id)
    pending_deletion = PendingDeletion(
        account=caller.account, id=start_entry.id, prefixes=[prefix], delete_at=start_entry.at + _FILE_RETENTION
    )
    _commit_pending_deletion(context, caller, pending_deletion)
    try:
        file_name = _upload_archive(context, start_entry, prefix, timeout_seconds)
        _log_retrieval(context, caller, start_entry, file_name)
    except Exception as error:
        with suppress(OfframpError, AwsError):
            context.objects.delete_prefix(prefix)
        with suppress(OfframpError, AwsError):
            _log_failure(context, start_entry, error)
        raise
    return prefix + file_name


def _upload_archive(context: ServiceContext, start_entry: AuditEntry, prefix: str, timeout_seconds: float) -> str:
    """Upload the ZIP file under `prefix`, and return its file name."""
    try:
        with enforce_timeout(timeout_seconds), tempfile.TemporaryFile() as archive_file:
            file_name = _write_archive(context, start_entry, archive_file)
            context.objects.put_object(prefix + file_name, archive_file)
            return file_name
    except SizeLimitError:
        raise _build_too_large_error(
            f"The account has more than {DIRECT_LIMIT.row_count:,} rows or {DIRECT_LIMIT.byte_count / 2**30:g} GiB"
        ) from None
    except TooManyAttachmentsError:
        raise _build_too_large_error(f"The account has more than {MAX_DIRECT_FILE_COUNT:,} attachments") from None
    except (DeadlineExceeded, LeaseUnavailableError):
        raise _build_too_large_error("The export could not be built within the request timeout") from None


def _write_archive(context: ServiceContext, start_entry: AuditEntry, output_file: IO[bytes]) -> str:
    """Write the export of `start_entry.account` to `output_file`, and return its file name."""
    for _ in range(MAX_ATTEMPTS - 1):
        with suppress(SnapshotLostError):
            return _write_attempt(context, start_entry, output_file, require_snapshot=True)
    return _write_attempt(context, start_entry, output_file, require_snapshot=False)


def _write_attempt(
    context: ServiceContext, start_entry: AuditEntry, output_file: IO[bytes], *, require_snapshot: bool
) -> str:
    """Read every table, and only then write to `output_file`. With `require_snapshot`, can raise SnapshotLostError."""
    account = start_entry.account
    service_rows = load_service_rows(context, account, start_entry)
    last_erasure_at = get_account_state(context.records, account).last_erasure_at
    database = context.database_connector.get_database(context.connection_pools.full)
    with Spool() as spool:
        with _open_attempt_session(context.bindings.guard_database(database, account), require_snapshot) as session:
            require_erasure_replayed(query_replay_time(session), last_erasure_at)
            inventory = build_inventory(
                session, context.catalog, parse_account_id(account), service_rows, size_limit=DIRECT_LIMIT
            )
            plan = plan_single_file(inventory, context.clock())
            source_rows = list_attachments(session, spool, inventory.attachments, MAX_DIRECT_FILE_COUNT)
            slice_rows = read_part(session, spool, plan, 0, context.objects)
        if any(rows.row_count for rows in source_rows):
            # Imported late, to keep the store's client out of the cold start of a product without attachments.
            from offramp.engine.full.attachments.builder import write_single_file_with_attachments

            remaining_size = DIRECT_LIMIT - sum((table.size for table in inventory.tables if table.relation), ZERO_SIZE)
            write_single_file_with_attachments(
                plan, slice_rows, source_rows, session.consistent, remaining_size, output_file
            )
        else:
            write_single_file(plan, slice_rows, session.consistent, output_file)
    return f"{plan.base_name}.zip"


@contextmanager
def _open_attempt_session(database: Database, require_snapshot: bool) -> Iterator[Session]:
    """Open a session that has a snapshot of its own, which is therefore also lost if the session is terminated."""
    with database.open_session(require_snapshot=require_snapshot) as session:
        try:
            yield session
        except OfframpError as error:
            if require_snapshot and session.connection.broken:
                raise SnapshotLostError from error
            raise


@retry_on_conflict
def _commit_pending_deletion(context: ServiceContext, caller: Caller, pending_deletion: PendingDeletion) -> None:
    context.records.commit(pending_deletion, *caller.get_commit_conditions())


@retry_on_conflict
def _log_retrieval(context: ServiceContext, caller: Caller, start_entry: AuditEntry, file_name: str) -> None:
    details: AuditDetails = {"direct": True, "file": file_name}
    condition = _build_account_condition(context, start_entry)
    context.audit_trail.commit_action(caller, Action.JOB_RETRIEVED, details, start_entry, condition)


@retry_on_conflict
def _log_failure(context: ServiceContext, start_entry: AuditEntry, error: Exception) -> None:
    default_code = Code.SERVICE_UNAVAILABLE if isinstance(error, AwsError) else Code.INTERNAL
    code = error.code if isinstance(error, OfframpError) else default_code
    action = Action.JOB_REFUSED if code.status < 500 else Action.JOB_FAILED
    details: AuditDetails = {"direct": True, "error": code}
    condition = _build_account_condition(context, start_entry)
    context.audit_trail.commit_with_entry(start_entry.account, start_entry.actor, action, details, condition)


def _build_account_condition(context: ServiceContext, start_entry: AuditEntry) -> ConditionCheck:
    """Return a condition that fails if the account is deleted, which also deletes the download's PendingDeletion."""
    if (pending_deletion := context.records.get_record(PendingDeletion, start_entry.account, start_entry.id)) is None:
        raise OfframpError(Code.CANCELLED, "The account was deleted.")
    return ConditionCheck(pending_deletion)


def _build_too_large_error(reason: str) -> OfframpError:
    return OfframpError(Code.FULL_EXPORT_TOO_LARGE, f"{reason}. Start a background job: POST /v1/exports/full-jobs.")
