"""The steps that copy a job's attachments. They run after the parts of its tables, once its snapshot is released.

The workflow alternates between the job's last step, which returns the tasks of the current phase, and those tasks. Each
call derives what remains from the stored state, so a repeated or late call does no harm.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from offramp.aws.object_store import ObjectNotFoundError
from offramp.aws.record_store import retry_on_conflict
from offramp.context import ServiceContext
from offramp.engine.full.attachments.layout import add_attachment_parts
from offramp.engine.full.plan import BuiltPart, FullPlan
from offramp.errors import Code, OfframpError
from offramp.executions.models import AttachmentPhase, Job
from offramp.executions.step_runner import DependencyPendingError, StepResult

# Leaves a minute of the invocation to complete or abort the upload.
MAX_COPY_SECONDS = 14 * 60
_CANCELLATION_POLL_INTERVAL_SECONDS = 5


def find_attachment_tasks(context: ServiceContext, job: Job) -> StepResult | None:
    """Advance `job` to its next phase if the current one is complete. Return that phase's tasks, or None at the end."""
    plan = context.executions.load_plan(job, FullPlan)
    if not (plan.attachments and plan.attachments.file_count):
        return None
    if job.attachment_phase is AttachmentPhase.MEASURE:
        with suppress(ObjectNotFoundError):
            plan = add_attachment_parts(plan, context.objects)
            job = _start_phase(context, job, AttachmentPhase.COPY, plan)
    elif sum(1 for _ in context.executions.list_output_files(job)) == len(plan.parts):
        if job.attachment_phase is AttachmentPhase.COPY:
            return None
        job = _start_phase(context, job, AttachmentPhase.MEASURE, plan)
    elif job.attachment_phase is None:
        raise DependencyPendingError
    return {"pieces": job.task_list_key, "taskCount": _count_tasks(plan)}


def measure_job_batch(context: ServiceContext, job: Job, batch_index: int) -> None:
    from offramp.engine.full.attachments.measuring import measure_batch  # only this step's function has pyarrow

    attachments = context.executions.load_plan(job, FullPlan).require_attachments()
    if batch_index < attachments.batch_count:
        measure_batch(attachments, context.objects, batch_index)
        context.executions.reload_active_execution(job)


def upload_attachment_part(context: ServiceContext, job: Job, plan: FullPlan, part_index: int, key: str) -> BuiltPart:
    """Stream part `part_index` to the object `key`. The upload is aborted if `job` ends, or after MAX_COPY_SECONDS."""
    from offramp.engine.full.attachments.builder import build_attachment_part

    def check_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
        started_at = polled_at = time.monotonic()
        for chunk in chunks:
            if (now := time.monotonic()) - polled_at > _CANCELLATION_POLL_INTERVAL_SECONDS:
                context.executions.reload_active_execution(job)
                polled_at = now
            if now - started_at > MAX_COPY_SECONDS:
                message = (
                    f"Part {part_index + 1} was not copied within {MAX_COPY_SECONDS} seconds: its store is too slow."
                )
                raise OfframpError(Code.ATTACHMENTS_UNAVAILABLE, message)
            yield chunk
        context.executions.reload_active_execution(job)

    return build_attachment_part(
        plan, context.objects, part_index, lambda chunks: context.objects.upload_chunks(key, check_chunks(chunks))
    )


def _count_tasks(plan: FullPlan) -> int:
    attachments = plan.require_attachments()
    return len(attachments.parts) or attachments.batch_count


def _start_phase(context: ServiceContext, job: Job, phase: AttachmentPhase, plan: FullPlan) -> Job:
    """Raises DependencyPendingError, so that the step is called again, if another step has changed the plan."""
    plan_prefix = context.executions.store_plan(job, plan, _count_tasks(plan))
    byte_count = plan.require_attachments().byte_count if phase is AttachmentPhase.COPY else None

    @retry_on_conflict
    def commit_phase() -> Job:
        current_job = context.executions.reload_active_execution(job)
        if current_job.plan_prefix != job.plan_prefix:
            raise DependencyPendingError
        return context.records.save_record(
            current_job.copy_with_changes(
                attachment_phase=phase,
                plan_prefix=plan_prefix,
                task_count=len(plan.parts),
                attachment_byte_count=byte_count,
            )
        )

    return commit_phase()
