"""Use cases of full-export jobs, called by the export-key API, the management API and the portal."""

from datetime import datetime, timedelta
from itertools import takewhile

from pydantic import Field

from offramp.accounts.actors import ActorIdentity, ActorKind, Capability
from offramp.accounts.audit import Action
from offramp.accounts.callers import Caller
from offramp.aws.object_store import Link
from offramp.aws.rate_limiter import RateLimit
from offramp.aws.record_store import RecordStore, retry_on_conflict
from offramp.aws.telemetry import emit_metric
from offramp.common.models import Failure, JsonModel, Timestamp
from offramp.context import ServiceContext
from offramp.engine.full.file_names import MANIFEST_NAME
from offramp.engine.full.manifest import AttachmentTotals
from offramp.errors import Code, OfframpError
from offramp.executions.models import Job, OutputFile, Status
from offramp.executions.repository import ExecutionRepository
from offramp.full_export.job_replacement import build_replacement_changes, is_job_joinable

JOB_START_RATE_LIMIT = RateLimit(counter_name="jobs", description="jobs", max_count=20, window_seconds=3600)
# Retention counts from the start of a job, which can be hours after its creation.
_MAX_DOWNLOADABLE_AGE = Job.FILE_RETENTION + timedelta(days=1)


class AttachmentProgress(JsonModel):
    files_done: int = Field(description="Includes those that are missing or too large.")
    files_total: int
    bytes_done: int
    bytes_total: int | None = Field(
        description="Null until the files are measured. `partsTotal` is final from then on."
    )
    missing_count: int = Field(alias="missing", description="Files that the storage does not have.")
    too_large_count: int = Field(alias="tooLarge")


class Progress(JsonModel):
    """The totals are null until the job is planned."""

    parts_done: int
    parts_total: int | None
    rows_done: int
    rows_total: int | None
    attachments: AttachmentProgress | None = Field(
        default=None, description="Null until the job is planned, if it has no attachments, and once it has expired."
    )


class PartView(JsonModel):
    number: int
    name: str
    size: int
    sha256: str


class JobView(JsonModel):
    id: str
    status: Status
    created_at: Timestamp
    started_by: ActorIdentity
    finished_at: Timestamp | None
    expires_at: Timestamp | None
    progress: Progress
    attempt_number: int = Field(
        default=1, alias="attempt", description="Increases, and `progress` is reset, when the job loses its snapshot."
    )
    consistent: bool | None = Field(description="Whether all parts show one state of the database.")
    error: Failure | None
    parts: list[PartView] | None = Field(description="Only while the job's status is succeeded.")


def start_job(context: ServiceContext, caller: Caller) -> tuple[JobView, bool]:
    """Return the active job of `caller.account`, starting one if there is none, and whether this call started it.

    An active job that is not joinable is cancelled and replaced.
    """
    caller.require_data_access(Capability.EXPORT_ALL_DATA)
    job, is_new = _get_or_create_job(context, caller)
    if is_new:
        context.executions.start_workflow(job)
    return build_job_view(context.executions, job, context.clock()), is_new


def get_job(context: ServiceContext, caller: Caller, job_id: str) -> JobView:
    _require_read_access(caller)
    job = context.executions.get_execution(Job, caller.account, job_id)
    return build_job_view(context.executions, job, context.clock())


def list_jobs(context: ServiceContext, caller: Caller, *, after: str | None = None, limit: int = 20) -> list[JobView]:
    """Return up to `limit` jobs, newest first, starting after the job id `after`."""
    _require_read_access(caller)
    jobs = context.records.query_records(Job, caller.account, newest_first=True, after=after, limit=limit)
    return [build_job_view(context.executions, job, context.clock()) for job in jobs]


def list_current_jobs(context: ServiceContext, caller: Caller) -> list[Job]:
    """Return the newest job and every other job whose files have not expired, newest first."""
    _require_read_access(caller)
    now = context.clock()
    jobs = context.records.query_records(Job, caller.account, newest_first=True)
    if (newest_job := next(jobs, None)) is None:
        return []
    recent_jobs = takewhile(lambda job: now - job.created_at < _MAX_DOWNLOADABLE_AGE, jobs)
    return [newest_job, *(job for job in recent_jobs if job.get_status(now) is Status.SUCCEEDED)]


def create_part_link(context: ServiceContext, caller: Caller, job_id: str, number: int) -> Link:
    """Return a signed link to part `number`, counted from 1, and log the retrieval."""
    job = _get_downloadable_job(context, caller, job_id)
    copied_part = next((part for part in job.parts or () if part.number == number), None)
    if (part := copied_part or context.executions.find_output_file(job, number)) is None:
        raise OfframpError(
            Code.NOT_FOUND, f"Part {number} does not exist. The job's parts are numbered 1 to {job.task_count}."
        )
    context.audit_trail.log_action(caller, Action.JOB_RETRIEVED, {"job": job.id, "file": part.name})
    return context.objects.create_link(part.key, context.clock(), job.expires_at)


def get_manifest_key(context: ServiceContext, caller: Caller, job_id: str) -> str:
    """Return the object key of the job's manifest, and log the retrieval."""
    job = _get_downloadable_job(context, caller, job_id)
    context.audit_trail.log_action(caller, Action.JOB_RETRIEVED, {"job": job.id, "file": MANIFEST_NAME})
    return job.build_prefix() + MANIFEST_NAME


def stop_job(context: ServiceContext, caller: Caller, job_id: str, *, withdraw: bool = True) -> JobView:
    """Cancel an active job or, with `withdraw`, withdraw a succeeded one.

    Its files are deleted, which invalidates links to them.
    """
    caller.require_capability(Capability.ADMINISTER_ACCOUNT)
    _commit_stop(context, caller, job_id, withdraw)
    job = context.executions.get_execution(Job, caller.account, job_id)
    if withdraw or job.status is not Status.SUCCEEDED:
        context.executions.delete_files(Job, job.account, job.id)
    return build_job_view(context.executions, job, context.clock())


@retry_on_conflict
def fail_job(context: ServiceContext, job: Job, error: OfframpError) -> None:
    """Mark `job` as failed with `error`, unless it has already ended."""
    current_job = context.records.get_record(Job, job.account, job.id)
    if current_job and current_job.is_active:
        changes = context.executions.build_finish_changes(current_job, Status.FAILED, error=Failure.from_error(error))
        context.records.commit(*changes)
        emit_metric("JobsFailed", 1)


@retry_on_conflict
def _get_or_create_job(context: ServiceContext, caller: Caller) -> tuple[Job, bool]:
    active_job = context.executions.find_active_execution(Job, caller.account)
    job = context.executions.build_execution(Job, caller.account, caller.actor.identity)
    if active_job and is_job_joinable(active_job, job):
        return active_job, False
    if caller.actor.kind is ActorKind.EXPORT_KEY:
        _check_start_rate(context.records, job)
    changes = (
        build_replacement_changes(context, active_job, job)
        if active_job
        else context.executions.build_start_changes(job)
    )
    context.audit_trail.commit_action(caller, Action.JOB_STARTED, {"job": job.id}, *changes)
    return job, True


def _check_start_rate(records: RecordStore, new_job: Job) -> None:
    """Raise if `new_job` exceeds the rate limit.

    Job records are counted instead of requests, so a request that only returns the active job is not charged.
    """
    limit = JOB_START_RATE_LIMIT
    recent_jobs = list(records.query_records(Job, new_job.account, newest_first=True, limit=limit.max_count))
    if len(recent_jobs) == limit.max_count:
        remaining_seconds = limit.window_seconds - (new_job.created_at - recent_jobs[-1].created_at).total_seconds()
        if remaining_seconds > 0:
            raise limit.build_error(int(remaining_seconds) + 1)


@retry_on_conflict
def _commit_stop(context: ServiceContext, caller: Caller, job_id: str, withdraw: bool) -> None:
    job = context.executions.get_execution(Job, caller.account, job_id)
    now = context.clock()
    if job.is_active:
        reason = "The job was cancelled. Start a new one if you still need it."
        changes = context.executions.build_cancel_changes(job, reason)
        context.audit_trail.commit_action(caller, Action.JOB_CANCELLED, {"job": job.id}, *changes)
    elif withdraw and job.get_status(now) is Status.SUCCEEDED:
        withdrawn_job = job.copy_with_changes(status=Status.EXPIRED, expires_at=now)
        context.audit_trail.commit_action(caller, Action.JOB_WITHDRAWN, {"job": job.id}, withdrawn_job)


def _require_read_access(caller: Caller) -> None:
    if not caller.actor.has_capability(Capability.ADMINISTER_ACCOUNT):
        caller.require_capability(Capability.EXPORT_ALL_DATA)


def _get_downloadable_job(context: ServiceContext, caller: Caller, job_id: str) -> Job:
    caller.require_data_access(Capability.EXPORT_ALL_DATA)
    job = context.executions.get_execution(Job, caller.account, job_id)
    job.require_files(context.clock())
    return job


def build_job_view(executions: ExecutionRepository, job: Job, now: datetime) -> JobView:
    status = job.get_status(now)
    has_parts = job.plan_prefix and status in (Status.RUNNING, Status.SUCCEEDED)
    parts = (job.parts or list(executions.list_output_files(job))) if has_parts else []
    if status is Status.EXPIRED:
        parts_done, rows_done = job.task_count or 0, job.row_count or 0
    else:
        parts_done, rows_done = len(parts), sum(part.row_count for part in parts)
    part_views = [
        PartView(number=part.number, name=part.name, size=part.byte_count, sha256=part.sha256) for part in parts
    ]
    return JobView(
        id=job.id,
        status=status,
        created_at=job.created_at,
        started_by=job.started_by,
        finished_at=job.finished_at,
        expires_at=job.expires_at,
        progress=Progress(
            parts_done=parts_done,
            parts_total=job.task_count,
            rows_done=rows_done,
            rows_total=job.row_count,
            attachments=_build_attachment_progress(job, parts) if has_parts else None,
        ),
        attempt_number=job.attempt_number,
        consistent=job.consistent,
        error=job.error,
        parts=part_views if status is Status.SUCCEEDED else None,
    )


def _build_attachment_progress(job: Job, parts: list[OutputFile]) -> AttachmentProgress | None:
    if not job.attachment_count:
        return None
    totals = sum((part.attachments for part in parts if part.attachments), AttachmentTotals())
    file_count = totals.included_count + totals.missing_count + totals.too_large_count
    return AttachmentProgress(
        files_done=file_count,
        files_total=job.attachment_count,
        bytes_done=totals.byte_count,
        # An object can have changed since it was measured.
        bytes_total=totals.byte_count if file_count == job.attachment_count else job.attachment_byte_count,
        missing_count=totals.missing_count,
        too_large_count=totals.too_large_count,
    )
