"""The audit trail. An entry is committed atomically with the action it records, then published to EventBridge."""

import base64
import zlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from enum import StrEnum
from itertools import islice
from operator import not_

from pydantic import Field

from offramp.accounts.actors import ActorIdentity, ActorKind, Capability
from offramp.accounts.callers import Caller
from offramp.aws.errors import AwsError
from offramp.aws.messaging import EventPublisher
from offramp.aws.record_store import Change, QueueEntry, Record, RecordStore, WriteConflictError, retry_on_conflict
from offramp.aws.telemetry import logger
from offramp.common.clock import Clock
from offramp.common.ids import generate_id
from offramp.common.models import JsonModel, Timestamp
from offramp.common.storage_ids import parse_account_id

AUDIT_RETENTION = timedelta(days=400)
UNPUBLISHED_QUEUE = "unpublished"

AuditDetails = dict[str, str | int | bool | list[str] | None]


class Action(StrEnum):
    DATA_EXPORTED = "Data exported"
    WAREHOUSE_SET_UP = "Warehouse export set up"
    WAREHOUSE_CHANGED = "Warehouse export changed"
    WAREHOUSE_REMOVED = "Warehouse export removed"
    RUN_REQUESTED = "Warehouse run requested"
    KEY_CREATED = "Export key created"
    KEY_REVOKED = "Export key revoked"
    READ_KEY_CREATED = "Read key created"
    READ_KEY_REVOKED = "Read key revoked"
    JOB_STARTED = "Full export started"
    JOB_RETRIEVED = "Full export retrieved"
    JOB_REFUSED = "Full export refused"
    JOB_FAILED = "Full export failed"
    JOB_CANCELLED = "Full export cancelled"
    JOB_WITHDRAWN = "Full export withdrawn"
    ACCOUNT_CLOSED = "Account closed"
    ACCOUNT_REOPENED = "Account reopened"


class AuditEvent(JsonModel):
    id: str
    account: str
    at: Timestamp
    action: Action
    actor: ActorIdentity
    details: AuditDetails


class AuditEntry(Record):
    KIND = "audit"

    at: Timestamp
    action: Action
    actor: ActorIdentity
    details: AuditDetails
    # The event's `details.paths`. Hundreds of them would multiply the cost of each write and read of the entry.
    compressed_paths: str | None = Field(default=None, exclude_if=not_)
    published: bool = False

    @property
    def event(self) -> AuditEvent:
        details = self.details
        if self.compressed_paths:
            details = details | {"paths": zlib.decompress(base64.b64decode(self.compressed_paths)).decode().split("\n")}
        return AuditEvent(
            id=self.id,
            account=parse_account_id(self.account),
            at=self.at,
            action=self.action,
            actor=self.actor,
            details=details,
        )

    @property
    def is_routine(self) -> bool:
        """Whether it records a scheduled run that succeeded, or a read key's download. Both can recur every hour."""
        is_success = self.action is Action.DATA_EXPORTED and "error" not in self.details
        return is_success and self.actor.kind in (ActorKind.SCHEDULE, ActorKind.READ_KEY)

    @property
    def queue_entry(self) -> QueueEntry | None:
        return None if self.published else QueueEntry(UNPUBLISHED_QUEUE, self.at)

    @property
    def ttl_at(self) -> datetime:
        return self.at + AUDIT_RETENTION


class AuditTrail:
    def __init__(self, records: RecordStore, event_publisher: EventPublisher, clock: Clock) -> None:
        self._records = records
        self._event_publisher = event_publisher
        self._clock = clock

    def commit_action(self, caller: Caller, action: Action, details: AuditDetails, *changes: Change) -> None:
        """Commit `changes` with an entry and with `caller`'s commit conditions. Raises WriteConflictError."""
        self.commit_with_entry(
            caller.account, caller.actor.identity, action, details, *changes, *caller.get_commit_conditions()
        )

    @retry_on_conflict
    def log_action(self, caller: Caller, action: Action, details: AuditDetails, *new_records: Record) -> None:
        """Like `commit_action`, but retries on a conflict, which is safe because it only creates records."""
        self.commit_action(caller, action, details, *new_records)

    @retry_on_conflict
    def log_links(self, caller: Caller, paths: Sequence[str], details: AuditDetails) -> None:
        """Log, in one entry, that `caller` gets links to the files at `paths`."""
        details = details | {"files": len(paths)}
        entry = self.build_entry(caller.account, caller.actor.identity, Action.DATA_EXPORTED, details)
        compressed_paths = base64.b64encode(zlib.compress("\n".join(paths).encode())).decode()
        self._commit_and_publish(
            *caller.get_commit_conditions(), entry.copy_with_changes(compressed_paths=compressed_paths)
        )

    def commit_with_entry(
        self, account: str, identity: ActorIdentity, action: Action, details: AuditDetails, *changes: Change
    ) -> None:
        """Commit `changes` with a new entry, and publish every committed entry. Raises WriteConflictError."""
        self._commit_and_publish(*changes, self.build_entry(account, identity, action, details))

    def _commit_and_publish(self, *changes: Change) -> None:
        records = self._records.commit(*changes)
        try:
            for record in records:
                if isinstance(record, AuditEntry):
                    self.publish_entry(record)
        except AwsError as error:
            logger.warning("Audit entry not published", aws_code=error.code, aws_operation=error.operation)

    def build_entry(self, account: str, identity: ActorIdentity, action: Action, details: AuditDetails) -> AuditEntry:
        now = self._clock()
        return AuditEntry(account=account, id=generate_id(now), at=now, action=action, actor=identity, details=details)

    def publish_entry(self, entry: AuditEntry) -> None:
        """Publish `entry` at least once. After an AwsError it stays in `UNPUBLISHED_QUEUE` for the reconciler."""
        self._event_publisher.publish_event(entry.action, entry.event.model_dump_json(), entry.at)
        with suppress(WriteConflictError):
            self._records.commit(entry.copy_with_changes(published=True))

    def list_events(
        self,
        caller: Caller,
        *,
        after: str | None = None,
        limit: int = 50,
        newest_first: bool = True,
        includes_routine: bool = True,
    ) -> list[AuditEvent]:
        """Return up to `limit` events of the caller's account, starting after the id `after`."""
        caller.require_capability(Capability.ADMINISTER_ACCOUNT)
        entries = self._records.query_records(
            AuditEntry,
            caller.account,
            newest_first=newest_first,
            after=after,
            limit=limit if includes_routine else None,
        )
        return list(islice((entry.event for entry in entries if includes_routine or not entry.is_routine), limit))
