"""The last step of a run: write the erasures file and the manifest, then commit the ledger."""

import hashlib
import tempfile
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import chain

from offramp.accounts.audit import Action, AuditDetails
from offramp.accounts.state import AccountState, get_account_state
from offramp.aws.object_store import ObjectNotFoundError, ObjectStore
from offramp.aws.record_store import RecordStore, retry_on_conflict
from offramp.catalog.event_fields import EVENT_FIELDS
from offramp.context import ServiceContext
from offramp.engine.warehouse.commit import FinalizedRun, WrittenFile, finalize_run
from offramp.engine.warehouse.ledger import Ledger
from offramp.engine.warehouse.plan import FileEntry, RunPlan
from offramp.executions.models import Run, Status
from offramp.executions.step_runner import StepResult
from offramp.formats.fields import Field
from offramp.warehouse_export.erasures import encode_notice, write_notices
from offramp.warehouse_export.event_counts import add_event_counts, get_event_counts
from offramp.warehouse_export.file_writer import FileWriter, get_run_config, open_file_writer
from offramp.warehouse_export.ledger_store import ObjectSegmentStore, delete_superseded_objects
from offramp.warehouse_export.missed_notices import build_delivery_changes, read_hosted_notices
from offramp.warehouse_export.models import ErasureNotice
from offramp.warehouse_export.rechecks import build_history_changes
from offramp.warehouse_export.schedule import build_follow_up_run
from offramp.warehouse_export.tables.models import build_ledger_key, get_table_export_state
from offramp.warehouse_export.tables.publication import Publication, build_committed_state, load_completed_publication


def complete_run(context: ServiceContext, run: Run) -> None:
    """Write the remaining files of `run` and mark it as succeeded, or as skipped if it has a `skip_reason`."""
    if run.skip_reason:
        _commit_skip(context, run)
        return
    plan = context.executions.load_plan(run, RunPlan)
    publication = load_completed_publication(context, run)
    with open_file_writer(context, run, "finish") as writer:
        if plan.has_notices:
            _write_erasures_file(context, run, plan, writer)
        files = [
            WrittenFile(
                FileEntry(
                    path=file.name,
                    row_count=file.row_count,
                    size=file.byte_count,
                    sha256=file.sha256,
                    max_line_bytes=file.max_line_bytes,
                ),
                file.fingerprint_block,
                file.window_block,
            )
            for file in context.executions.list_output_files(run)
        ]
        tables = [table.entry for table in publication.tables]
        load_ledger = partial(_load_planned_ledger, context.objects, run)
        result = finalize_run(plan, files, load_ledger, ObjectSegmentStore(context.objects, run), tables)
        writer.upload_file(result.manifest.path, result.manifest.to_json_bytes())
        ledger_key = run.ledger_key
        if result.final_ledger is not None:
            ledger_key = f"{run.ledger_key}.final"
            context.objects.put_object(ledger_key, result.final_ledger.to_bytes())
    _commit_success(context, run, plan, result, ledger_key, publication)


def clean_up_run(context: ServiceContext, run: Run) -> StepResult:
    """Delete the delivered notices, superseded ledgers and temporary files of the succeeded `run`. Idempotent.

    Notices are deleted only after the commit, because the hosted files of a failed run are never listed.
    The result contains the id of the follow-up run, if there is one.
    """
    with suppress(ObjectNotFoundError):  # an earlier call has already deleted the plan
        plan = context.executions.load_plan(run, RunPlan)
        context.records.delete_records(ErasureNotice, run.account, plan.notice_ids)
    if run.ledger_key:
        delete_superseded_objects(context.objects, run, run.ledger_key)
    if run.previous_table_run_id:
        context.objects.delete_objects([build_ledger_key(run.account, run.previous_table_run_id)])
    context.objects.delete_prefix(run.build_prefix("work"))
    return {"next": run.next_run_id} if run.next_run_id else {}


def _write_erasures_file(context: ServiceContext, run: Run, plan: RunPlan, writer: FileWriter) -> None:
    file_number = len(plan.files) + 1
    if context.executions.find_output_file(run, file_number):
        return
    planned_ids = set(plan.notice_ids)
    notices = context.records.query_records(ErasureNotice, run.account)
    with tempfile.TemporaryFile() as file:
        new_lines = (encode_notice(notice) for notice in notices if notice.id in planned_ids)
        row_count = write_notices(
            chain(new_lines, read_hosted_notices(context, run.account, plan.replayed_run_ids)), file
        )
        file.seek(0)
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        entry = FileEntry(path=plan.erasures_path, row_count=row_count, size=file.tell(), sha256=sha256)
        writer.write_output_file(file_number, WrittenFile(entry), file)


def _load_planned_ledger(objects: ObjectStore, run: Run) -> Ledger:
    assert run.ledger_key is not None, "a run that plans event files stores a ledger"
    return Ledger.from_bytes(objects.get_object(run.ledger_key))


@retry_on_conflict
def _commit_skip(context: ServiceContext, run: Run) -> None:
    current_run = context.executions.reload_active_execution(run)
    changes = context.executions.build_finish_changes(current_run, Status.SKIPPED, error=run.skip_reason)
    changes += build_history_changes(context, run, plan=None)
    config = get_run_config(context.records, run)
    context.records.commit(*changes, config.copy_with_changes(last_run_ended_at=context.clock()))


@retry_on_conflict
def _commit_success(
    context: ServiceContext,
    run: Run,
    plan: RunPlan,
    result: FinalizedRun,
    ledger_key: str | None,
    publication: Publication,
) -> None:
    """In one transaction, commit `ledger_key`, end `run`, add its audit entry, and create a follow-up run if needed."""
    run = context.executions.reload_active_execution(run)
    config = get_run_config(context.records, run)
    table_state = get_table_export_state(context.records, run.account) if run.table_names else None
    next_run = build_follow_up_run(context, config, run, plan)
    row_count, file_count = result.manifest.row_count, len(result.manifest.files)
    run = run.copy_with_changes(
        ledger_key=ledger_key,
        next_run_id=next_run.id if next_run else None,
        rows_by_day=result.rows_by_day,
        complete_through=plan.complete_through,
        row_count=row_count,
        file_count=file_count,
        erasure_count=result.erasure_count,
        unexportable_count=plan.unexportable_count,
        changed_table_count=sum(table.entry.is_changed for table in publication.tables),
        table_row_count=publication.written_row_count,
        previous_table_run_id=table_state.run_id if table_state else None,
        replayed_notice_count=max(0, result.erasure_count - len(plan.notice_ids)),
    )
    new_event_counts = Counter(result.rows_by_day) - Counter(plan.repeated_rows_by_day)
    config = config.copy_with_changes(
        ledger_key=ledger_key or config.ledger_key,
        complete_through=plan.complete_through,
        last_run_ended_at=context.clock(),
        rechecked_at=plan.recheck_progress.rechecked_at if plan.recheck_progress else config.rechecked_at,
        is_recheck_pending=False,
        error=config.error if run.skips_tables_until else None,
        event_counts=add_event_counts(get_event_counts(context.records, config), new_event_counts),
        source_fields=_list_schema_dependent_fields(plan) or config.source_fields,
    )
    changes = [
        *context.executions.build_finish_changes(run, Status.SUCCEEDED, successor=next_run),
        config,
        *build_history_changes(context, run, plan),
        _build_state_after_delivery(context.records, run.account, set(plan.notice_ids)),
        *build_delivery_changes(context, config, run, plan.replayed_run_ids),
    ]
    details: AuditDetails = {"run": run.id, "rows": row_count, "files": file_count, "erasures": result.erasure_count}
    if table_state:
        changes.append(build_committed_state(table_state, run, publication, config.location, context.clock()))
        details |= {"tables": len(run.table_names), "tableRows": run.table_row_count}
    context.audit_trail.commit_with_entry(run.account, run.started_by, Action.DATA_EXPORTED, details, *changes)


def _list_schema_dependent_fields(plan: RunPlan) -> list[Field]:
    fields = plan.selection.fields if plan.selection else []
    return [field for field in fields if field.name == "value" or field.name not in EVENT_FIELDS]


def _build_state_after_delivery(records: RecordStore, account: str, delivered_ids: set[str]) -> AccountState:
    """Return the account state with `erasures_pending_since` taken from the oldest notice not in `delivered_ids`."""
    state = get_account_state(records, account)
    if not state.erasures_pending_since:
        return state
    notices = records.query_records(ErasureNotice, account)
    pending_since = next((notice.erased_at for notice in notices if notice.id not in delivered_ids), None)
    return state.copy_with_changes(erasures_pending_since=pending_since)
