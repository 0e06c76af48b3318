"""The records of an execution, which is a full-export job or a warehouse run."""

from abc import abstractmethod
from datetime import date, datetime, timedelta
from enum import StrEnum
from operator import not_
from typing import ClassVar, TypeVar

from pydantic import Field

from offramp.accounts.actors import ActorIdentity
from offramp.aws.object_store import build_prefix
from offramp.aws.record_store import QueueEntry, Record
from offramp.common.deployment import FULL_RETENTION_DAYS, WAREHOUSE_RETENTION_DAYS, RetentionClass
from offramp.common.models import Failure, Timestamp
from offramp.engine.full.manifest import AttachmentTotals
from offramp.engine.warehouse.fingerprints import FingerprintBlock
from offramp.engine.warehouse.plan import RecheckBudget
from offramp.errors import Code, OfframpError

ACTIVE_QUEUE = "active"
EXPIRING_QUEUE = "expiring"
PENDING_DELETION_QUEUE = "leftovers"

# Longer than Lambda's maximum timeout: this long after an execution ends, none of its workers can still write.
MAX_WORKER_LIFETIME = timedelta(minutes=20)

PLAN_NAME = "plan.json"
TASK_LIST_NAME = "pieces.json"

EXECUTION_RECORD_RETENTION = timedelta(days=400)
# How long an OutputFile record outlives its file. No execution lasts this long, and the reconciler normally deletes
# the record before its TTL.
_OUTPUT_FILE_TTL_MARGIN = timedelta(days=5)


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    EXPIRED = "expired"
    SKIPPED = "skipped"  # runs only: the export is paused and no erasure notice was pending


class AttachmentPhase(StrEnum):
    MEASURE = "measure"  # a task is a batch of files
    COPY = "copy"  # a task is a part


class ExecutionInactiveError(Exception):
    """The execution has ended or was deleted, so its step must stop."""


class OutputFile(Record):
    """A file that an execution has finished writing."""

    KIND = "piece"
    TRANSIENT = True

    number: int  # starts at 1
    name: str
    key: str
    byte_count: int = Field(alias="size")
    sha256: str
    row_counts: list[int] = Field(alias="counts")  # one for each table in the file
    consistent: bool = True
    max_line_bytes: int | None = None
    fingerprint_block: FingerprintBlock | None = Field(default=None, alias="fingerprints")  # of an event file
    window_block: FingerprintBlock | None = Field(default=None, alias="windows", exclude_if=not_)  # likewise
    attachments: AttachmentTotals | None = Field(default=None, exclude_if=not_)  # of a part that has any
    retain_until: Timestamp = Field(alias="keptUntil")

    @property
    def row_count(self) -> int:
        return sum(self.row_counts)

    @property
    def ttl_at(self) -> datetime:
        return self.retain_until


class Execution(Record):
    WORKFLOW: ClassVar[str]
    RETENTION_CLASS: ClassVar[RetentionClass]
    FILE_RETENTION: ClassVar[timedelta]
    ATTEMPT_FIELDS: ClassVar[tuple[str, ...]]  # what an attempt has planned, which the next one discards

    status: Status = Status.QUEUED
    started_by: ActorIdentity
    created_at: Timestamp
    started_at: Timestamp | None = None
    finished_at: Timestamp | None = None
    expires_at: Timestamp | None = None
    error: Failure | None = None
    # The time of the last erasure that was reported before the execution was created.
    required_erasure_time: Timestamp | None = Field(default=None, alias="mustSee")
    # The key prefix of the planning attempt that was committed.
    plan_prefix: str | None = Field(default=None, alias="plan")
    task_count: int | None = Field(default=None, alias="pieces")
    row_count: int | None = Field(default=None, alias="rows")
    is_cleaned_up: bool = Field(default=False, alias="swept")
    # See `attempts`.
    attempt_number: int = 1
    snapshot_id: str | None = Field(default=None, alias="snapshot")
    snapshot_created_at: Timestamp | None = Field(default=None, exclude_if=not_)

    @property
    @abstractmethod
    def has_read_tables(self) -> bool:
        """Whether the execution no longer needs its snapshot, and can no longer start over."""

    @property
    def is_active(self) -> bool:
        return self.status in (Status.QUEUED, Status.RUNNING)

    @property
    def task_list_key(self) -> str:
        """The S3 key of the task indexes, which the workflow's Map state reads."""
        return f"{self.plan_prefix}{TASK_LIST_NAME}"

    @property
    def queue_entry(self) -> QueueEntry | None:
        if self.finished_at is None:
            return QueueEntry(ACTIVE_QUEUE, self.created_at)
        if self.is_cleaned_up:
            return None
        delete_at = self.expires_at or self.finished_at
        return QueueEntry(EXPIRING_QUEUE, max(delete_at, self.finished_at + MAX_WORKER_LIFETIME))

    @property
    def files_expire_at(self) -> datetime:
        """Counted from the start, because the bucket's lifecycle rules count from each file's creation."""
        return (self.started_at or self.created_at) + self.FILE_RETENTION

    @property
    def ttl_at(self) -> datetime | None:
        return self.created_at + EXECUTION_RECORD_RETENTION if self.is_cleaned_up else None

    def is_erasure_visible(self, erased_at: datetime) -> bool:
        """Return whether the execution's reads are guaranteed to reflect an erasure reported at `erased_at`."""
        return self.required_erasure_time is not None and erased_at <= self.required_erasure_time

    def get_status(self, now: datetime) -> Status:
        """Return the status at `now`, which is EXPIRED as soon as the files are due for deletion."""
        is_expired = self.status is Status.SUCCEEDED and self.expires_at and self.expires_at <= now
        return Status.EXPIRED if is_expired else self.status

    def require_files(self, now: datetime) -> None:
        """Raise EXPIRED or NOT_READY unless the execution's files can be downloaded at `now`."""
        match self.get_status(now):
            case Status.SUCCEEDED:
                return
            case Status.EXPIRED:
                raise OfframpError(
                    Code.EXPIRED, f"This {self.KIND}'s files have expired or were withdrawn. Export again."
                )
            case Status.QUEUED | Status.RUNNING:
                raise OfframpError(
                    Code.NOT_READY, f"This {self.KIND} is {self.status}. Try again when it has succeeded."
                )
            case _:
                raise OfframpError(
                    Code.NOT_READY, f"This {self.KIND} has no files: its status is {self.status}. Start a new one."
                )

    def build_prefix(self, retention_class: RetentionClass | None = None) -> str:
        """Return the execution's S3 key prefix in `retention_class`, by default that of its output files."""
        return build_prefix(retention_class or self.RETENTION_CLASS, self.account, self.id)

    @property
    def output_file_id_prefix(self) -> str:
        return f"{self.id}#"

    def build_output_file_id(self, number: int) -> str:
        return f"{self.output_file_id_prefix}{number:09}"

    def build_output_file(
        self,
        number: int,
        *,
        name: str,
        key: str,
        byte_count: int,
        sha256: str,
        row_counts: list[int],
        consistent: bool = True,
        max_line_bytes: int | None = None,
        fingerprint_block: FingerprintBlock | None = None,
        window_block: FingerprintBlock | None = None,
    ) -> OutputFile:
        return OutputFile(
            account=self.account,
            id=self.build_output_file_id(number),
            number=number,
            name=name,
            key=key,
            byte_count=byte_count,
            sha256=sha256,
            row_counts=row_counts,
            consistent=consistent,
            max_line_bytes=max_line_bytes,
            fingerprint_block=fingerprint_block,
            window_block=window_block,
            retain_until=self.created_at + self.FILE_RETENTION + _OUTPUT_FILE_TTL_MARGIN,
        )


ExecutionT = TypeVar("ExecutionT", bound=Execution)


class Job(Execution):
    """An execution of the full export."""

    KIND = "job"
    WORKFLOW = "full"
    RETENTION_CLASS = "full"
    FILE_RETENTION = timedelta(days=FULL_RETENTION_DAYS)
    ATTEMPT_FIELDS = ("plan_prefix", "task_count", "row_count", "attachment_count")

    consistent: bool | None = None
    # Whether the job's workflow can repeat its steps. An execution keeps the definition that it was started with.
    is_restartable: bool = False
    catalog_digest: str | None = None  # of the catalog of the first plan
    attachment_count: int | None = None  # None until the job is planned, or if the catalog has no attachments
    attachment_byte_count: int | None = None  # None until the attachments are measured
    # Set once the parts of all tables are built.
    attachment_phase: AttachmentPhase | None = None
    # A copy of a succeeded job's parts, if they are few, so that a list of jobs needs no query for each.
    parts: list[OutputFile] | None = None

    @property
    def has_read_tables(self) -> bool:
        return self.attachment_phase is not None

    @property
    def output_file_id_prefix(self) -> str:
        """Differs for each attempt, so that a stale worker cannot add a part to a later one."""
        return f"{self.id}#" if self.attempt_number == 1 else f"{self.id}.{self.attempt_number}#"


class Run(Execution):
    """An execution of the warehouse export."""

    KIND = "run"
    WORKFLOW = "warehouse"
    RETENTION_CLASS = "warehouse"
    # Shorter by two reconciler intervals, so that the files are deleted within the retention period.
    FILE_RETENTION = timedelta(days=WAREHOUSE_RETENTION_DAYS, minutes=-10)
    ATTEMPT_FIELDS = ("table_plan_prefix", "table_task_count")

    days: list[date] = []
    rows_by_day: dict[date, int] = {}
    complete_through: date | None = None
    file_count: int | None = Field(default=None, alias="files")
    erasure_count: int | None = Field(default=None, alias="erasures")
    # The number of notices at the end of the erasures file that an earlier run has already written.
    replayed_notice_count: int = 0
    withdrawn_app_ids: list[str] = []
    ledger_key: str | None = Field(default=None, alias="ledger")
    # Set if the export is paused and no erasure notice was pending.
    skip_reason: Failure | None = Field(default=None, alias="skippedBecause")
    next_run_id: str | None = Field(default=None, alias="next")
    recheck_budget: RecheckBudget | None = None  # a run without one re-checks only a small history
    unexportable_count: int = Field(default=0, alias="unexportable")
    table_names: list[str] = Field(default=[], alias="tables")  # set with the plan
    # Set if the run exports no tables. Its follow-up runs inherit it until that time.
    skips_tables_until: Timestamp | None = Field(default=None, exclude_if=not_)
    attempt_number: int = 0  # 0 while one invocation tries to build all tables, without a held snapshot
    table_plan_prefix: str | None = Field(default=None, exclude_if=not_)
    table_task_count: int | None = Field(default=None, exclude_if=not_)
    publication_key: str | None = Field(default=None, exclude_if=not_)  # set once every table file is built
    transferred_file_count: int = Field(default=0, exclude_if=not_)
    are_tables_published: bool = Field(default=False, exclude_if=not_)
    previous_table_run_id: str | None = None  # the run whose table ledger this one has superseded
    changed_table_count: int = Field(default=0, alias="changedTables")
    table_row_count: int = Field(default=0, alias="tableRows")  # in the table files that the run wrote

    @property
    def has_read_tables(self) -> bool:
        return self.publication_key is not None

    @property
    def is_requested_recheck(self) -> bool:
        """False for a scheduled re-check, and for a run that continues one."""
        return self.recheck_budget == RecheckBudget()

    @property
    def new_notice_count(self) -> int:
        return (self.erasure_count or 0) - self.replayed_notice_count


class Lock(Record):
    """Limits an account to one active execution of a kind, which is the lock's id.

    It exists exactly as long as that execution is active, because the two are only committed together.
    """

    KIND = "lock"

    execution_id: str = Field(alias="work")


class RetryStatus(Record):
    """The error after which a step is being retried. Its id is that of the execution.

    It is a separate record, so that reporting a retry never conflicts with the commit of another step.
    """

    KIND = "retry"
    TRANSIENT = True

    error: Failure
    failed_at: Timestamp

    @property
    def ttl_at(self) -> datetime:
        return self.failed_at + MAX_WORKER_LIFETIME


class PendingDeletion(Record):
    """S3 prefixes that no execution record covers, and when the reconciler must delete them."""

    KIND = "leftover"

    prefixes: list[str]
    delete_at: Timestamp

    @property
    def queue_entry(self) -> QueueEntry:
        return QueueEntry(PENDING_DELETION_QUEUE, self.delete_at)


def build_direct_download_lease_group(account: str) -> str:
    """Return the group of the lease that is held while a direct download of `account` is built."""
    return f"direct#{account}"
