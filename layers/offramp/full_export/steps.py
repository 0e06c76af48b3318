"""Workflow steps of a job. See `executions.attempts` for how they share a snapshot.

`attempt_number` is the attempt that a workflow is running, or None if the workflow cannot repeat its steps.
"""

import secrets
import tempfile
from contextlib import suppress
from typing import Any

from offramp.accounts.actors import ActorKind
from offramp.accounts.mail_outbox import Mail
from offramp.accounts.status import raise_if_error
from offramp.aws.record_store import retry_on_conflict
from offramp.aws.telemetry import emit_metric, logger
from offramp.common.storage_ids import parse_account_id
from offramp.context import ServiceContext
from offramp.engine.full.attachments.layout import encode_manifest
from offramp.engine.full.attachments.listing import list_attachments, store_batches
from offramp.engine.full.attempts import allows_page_ranges, get_restart_delay_seconds
from offramp.engine.full.file_names import MANIFEST_NAME
from offramp.engine.full.inventory import build_inventory
from offramp.engine.full.plan import BuiltPart, FullPlan
from offramp.engine.full.planner import plan_parts
from offramp.errors import Code, OfframpError
from offramp.executions.models import AttachmentPhase, Job, Status
from offramp.executions.step_runner import StepResult
from offramp.formats.hashing import hash_text
from offramp.full_export.attachment_steps import find_attachment_tasks, measure_job_batch, upload_attachment_part
from offramp.full_export.service_rows import load_service_rows
from offramp.postgres.copy import Spool
from offramp.postgres.session import SnapshotLostError

# About 40 parts. DynamoDB returns 1 MB for each call.
_MAX_COPIED_PART_BYTES = 20_000


def hold_snapshot(context: ServiceContext, job: Job, attempt_number: int | None) -> None:
    if attempt_number in (None, job.attempt_number):
        database = context.database_connector.get_database(context.connection_pools.snapshot_holders)
        context.attempts.hold_snapshot(
            database, job, status=Status.RUNNING, started_at=context.clock(), is_restartable=attempt_number is not None
        )


def plan_job(context: ServiceContext, job: Job, attempt_number: int | None) -> StepResult:
    """Store the plan of `job` unless it has one, and return its task list. An attempt that has ended has no tasks."""
    if attempt_number in (None, job.attempt_number):
        try:
            if job.plan_prefix is None:
                job = _store_plan(context, job)
            return {"pieces": job.task_list_key, "taskCount": job.task_count}
        except SnapshotLostError:
            context.attempts.start_next_attempt(job)
    return {"taskCount": 0}


def build_job_part(context: ServiceContext, job: Job, index: int) -> None:
    """Run the task `index` of the job's current phase: measure a batch, or build, upload and record a part."""
    if job.plan_prefix is None:
        return
    if job.attachment_phase is AttachmentPhase.MEASURE:
        measure_job_batch(context, job, index)
        return
    executions = context.executions
    plan = executions.load_plan(job, FullPlan)
    part_index = plan.table_part_count + index if job.attachment_phase else index
    part_number, part_name = part_index + 1, plan.get_part_name(part_index)
    if part_number > len(plan.parts) or executions.find_output_file(job, part_number):
        return
    # Each invocation has a unique key, so a stale worker cannot overwrite the part whose hash was recorded.
    key = f"{job.build_prefix()}{secrets.token_hex(4)}/{part_name}"
    try:
        upload_part = upload_attachment_part if job.attachment_phase else _upload_table_part
        built_part = upload_part(context, job, plan, part_index, key)
    except SnapshotLostError:
        context.attempts.start_next_attempt(job)
        return
    output_file = job.build_output_file(
        part_number,
        name=part_name,
        key=key,
        byte_count=built_part.size,
        sha256=built_part.sha256,
        row_counts=built_part.row_counts,
        consistent=built_part.consistent,
    ).copy_with_changes(attachments=built_part.attachments)
    if executions.record_output_file(job, output_file).key != key:
        context.objects.delete_prefix(key)
    logger.info(
        "Part built", rows=output_file.row_count, size=output_file.byte_count, consistent=output_file.consistent
    )


def finalize_job(context: ServiceContext, job: Job) -> StepResult | None:
    """Complete `job`, or return the tasks for its attachments, or its next attempt's number and delay."""
    next_attempt_number = job.attempt_number
    if job.plan_prefix:
        if tasks := find_attachment_tasks(context, job):
            return tasks
        with suppress(SnapshotLostError):
            _complete_job(context, job)
            return None
        next_attempt_number += 1
    return {"jobAttempt": next_attempt_number, "seconds": get_restart_delay_seconds(next_attempt_number)}


def clean_up_job(context: ServiceContext, job: Job) -> StepResult:
    """Send the account's pending mail and delete the files that the succeeded `job` no longer needs. Idempotent."""
    context.mail_outbox.send_pending_mail(job.account)
    context.objects.delete_prefix(job.build_prefix("work"))
    if job.attempt_number > 1:
        part_keys = {part.key for part in context.executions.list_output_files(job)}
        context.objects.delete_prefix(job.build_prefix(), lambda key: key.endswith(".zip") and key not in part_keys)
    return {}


def _upload_table_part(context: ServiceContext, job: Job, plan: FullPlan, part_index: int, key: str) -> BuiltPart:
    from offramp.engine.full.builder import build_part  # only this step's Lambda function has pyarrow

    database = context.database_connector.get_database(context.connection_pools.full)
    database = context.bindings.guard_database(database, job.account)
    with tempfile.TemporaryFile() as part_file:
        built_part = build_part(
            database, plan, part_index, context.objects, part_file, require_snapshot=_is_restart_allowed(context, job)
        )
        context.executions.reload_active_execution(job)
        context.objects.put_object(key, part_file)
    return built_part


def _store_plan(context: ServiceContext, job: Job) -> Job:
    """Plan `job` in its snapshot, and return the stored job."""
    catalog = context.catalog
    catalog_digest = hash_text(catalog.model_dump_json())
    if job.catalog_digest not in (None, catalog_digest):
        raise OfframpError(
            Code.CANCELLED,
            "The job was interrupted, and the catalog has changed since it began. Start a new job.",
        )
    job = context.attempts.wait_for_snapshot(job)
    service_rows = load_service_rows(context, job.account)
    database = context.database_connector.get_database(context.connection_pools.full)
    if catalog.used_stores:
        database = context.bindings.guard_database(database, job.account)
    key_prefix = f"{job.build_prefix('work')}{secrets.token_hex(4)}/"
    with Spool() as spool:
        with database.open_session(job.snapshot_id, require_snapshot=_is_restart_allowed(context, job)) as session:
            raise_if_error(context.accounts.get_account_status(job.account, session).service_access_error)
            inventory = build_inventory(
                session,
                catalog,
                parse_account_id(job.account),
                service_rows,
                allows_page_ranges=session.require_snapshot and allows_page_ranges(job.attempt_number),
            )
            source_rows = list_attachments(session, spool, inventory.attachments)
            plan = plan_parts(session, inventory, job.started_at or context.clock(), context.objects, key_prefix)
        plan = store_batches(plan, source_rows, context.objects, key_prefix)
    emit_metric("CatalogDrift", inventory.drift_count)
    plan_prefix = context.executions.store_plan(job, plan, len(plan.parts))
    return context.attempts.save_fields_once(
        job,
        "plan_prefix",
        plan_prefix=plan_prefix,
        task_count=len(plan.parts),
        row_count=plan.row_count,
        catalog_digest=catalog_digest,
        attachment_count=plan.attachments.file_count if plan.attachments else None,
    )


def _complete_job(context: ServiceContext, job: Job) -> None:
    """Upload the manifest and mark `job` as succeeded."""
    parts = list(context.executions.list_output_files(job))
    built_parts = [
        BuiltPart(
            size=part.byte_count,
            sha256=part.sha256,
            row_counts=part.row_counts,
            consistent=part.consistent,
            attachments=part.attachments,
        )
        for part in parts
    ]
    plan = context.executions.load_plan(job, FullPlan)
    manifest = plan.build_manifest(built_parts)
    manifest_key, chunks = job.build_prefix() + MANIFEST_NAME, encode_manifest(plan, manifest, context.objects)
    if job.attachment_count:
        context.objects.upload_chunks(manifest_key, chunks)
    else:
        context.objects.put_object(manifest_key, b"".join(chunks))
    row_count = sum(table.row_count for table in manifest.tables)
    is_small = sum(len(part.model_dump_json()) for part in parts) <= _MAX_COPIED_PART_BYTES
    _commit_success(
        context, job, consistent=manifest.consistent, row_count=row_count, parts=parts if is_small else None
    )


def _is_restart_allowed(context: ServiceContext, job: Job) -> bool:
    return job.is_restartable and context.attempts.is_restart_allowed(job)


@retry_on_conflict
def _commit_success(context: ServiceContext, job: Job, **fields: Any) -> None:
    current_job = context.attempts.reload_attempt(job)
    changes = context.executions.build_finish_changes(current_job, Status.SUCCEEDED, **fields)
    if job.started_by.kind is ActorKind.EXPORT_KEY:
        changes.append(_build_ready_mail(context, job))
    context.records.commit(*changes)


def _build_ready_mail(context: ServiceContext, job: Job) -> Mail:
    product_name, key_name = context.catalog.product.display_name, job.started_by.name
    return context.mail_outbox.build_mail(
        job.account,
        f"A full export of your {product_name} account is ready",
        f'The export key "{key_name}" started a full export of your {product_name} account '
        f"on {job.created_at:%Y-%m-%d at %H:%M} UTC. "
        f"It is ready, and whoever has that key can download it for {Job.FILE_RETENTION.days} days.\n\n"
        f"If you did not expect this, revoke the key on {product_name}'s Data export page. "
        "It stops working at once.\n\n"
        f"Job: {job.id}",
    )
