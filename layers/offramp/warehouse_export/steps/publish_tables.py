"""Carries out a run's publication: copies hosted files that would expire, and delivers data files and Delta logs.

It reads only the hosted copy, so a slow bucket keeps no database snapshot open.
"""

import secrets
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager

from offramp.aws.object_store import ObjectNotFoundError
from offramp.aws.record_store import ConditionCheck, retry_on_conflict
from offramp.common.concurrency import map_concurrently
from offramp.common.sizing import DataSize, pack_ranges
from offramp.context import ServiceContext
from offramp.delivery.bucket import CustomerBucket
from offramp.engine.warehouse.commit import TableUpdate
from offramp.engine.warehouse.plan import RunPlan
from offramp.executions.models import Run
from offramp.executions.step_runner import DependencyPendingError
from offramp.warehouse_export.file_writer import FileWriter, get_run_config, open_file_writer
from offramp.warehouse_export.tables.models import TableIndex, build_index_key, build_ledger_key, get_table_export_state
from offramp.warehouse_export.tables.prefix_claims import build_claim_changes, check_location_claim
from offramp.warehouse_export.tables.publication import FileTransfer, Publication, load_publication

# A batch of files is held in memory, and must be delivered within DELIVERY_TIMEOUT_SECONDS. A file counts as one row.
_BATCH_LIMIT = DataSize(row_count=200, byte_count=256 * 2**20)


def publish_tables(context: ServiceContext, run: Run, deadline: float) -> None:
    """Transfer the files, then write the logs and the hosted index. Raises DependencyPendingError at `deadline`."""
    publication = load_publication(context.objects, run)

    def open_writer() -> AbstractContextManager[FileWriter]:
        """Each batch has a new client for the bucket, whose timeout begins when it is opened."""
        if time.monotonic() > deadline:
            raise DependencyPendingError
        return open_file_writer(context, run, "tables")

    if publication.log_updates and (location := get_run_config(context.records, run).location):
        check_location_claim(context.records, run.account, location)
    while (file_count := run.transferred_file_count) < len(publication.transfers):
        with open_writer() as writer:
            file_count += _transfer_next_batch(context, writer, publication.transfers[file_count:])
        run = _save_transferred_count(context, run, file_count)
    if publication.log_updates:
        with open_writer() as writer:
            if writer.customer_bucket:
                _deliver_logs(context, run, publication, writer.customer_bucket)
    # The number after the event files belongs to the erasures file.
    first_file_number = len(context.executions.load_plan(run, RunPlan).files) + 2
    index = TableIndex(first_file_number=first_file_number, tables=publication.tables)
    context.objects.put_object(build_index_key(run.account, run.id), index.model_dump_json().encode())
    context.objects.put_object(build_ledger_key(run.account, run.id), publication.ledger.to_bytes())
    context.attempts.save_fields_once(run, "are_tables_published", are_tables_published=True)


@retry_on_conflict
def _save_transferred_count(context: ServiceContext, run: Run, file_count: int) -> Run:
    run = context.executions.reload_active_execution(run)
    return context.records.save_record(
        run.copy_with_changes(transferred_file_count=max(file_count, run.transferred_file_count))
    )


def _transfer_next_batch(context: ServiceContext, writer: FileWriter, transfers: Sequence[FileTransfer]) -> int:
    """Carry out a batch from the start of `transfers`, except for deselected tables, and return its length."""
    run = writer.run
    state = get_table_export_state(context.records, run.account)

    def transfer_file(transfer: FileTransfer) -> None:
        try:
            _transfer_file(writer, transfer)
        except ObjectNotFoundError:
            if not get_table_export_state(context.records, run.account).is_withdrawn(transfer.table_name, run.id):
                raise

    indexes, _ = next(pack_ranges([DataSize(1, transfer.source.entry.size) for transfer in transfers], _BATCH_LIMIT))
    batch = transfers[: indexes.stop]
    map_concurrently(transfer_file, [item for item in batch if not state.is_withdrawn(item.table_name, run.id)])
    return len(batch)


def _transfer_file(writer: FileWriter, transfer: FileTransfer) -> None:
    if transfer.copy_key:
        writer.objects.copy_object(transfer.source.key, transfer.copy_key)
    if transfer.is_delivered and writer.customer_bucket:
        writer.customer_bucket.ensure_object(transfer.source.entry.path, writer.objects.get_object(transfer.source.key))


def _deliver_logs(context: ServiceContext, run: Run, publication: Publication, bucket: CustomerBucket) -> None:
    """Claim the bucket's prefix and reserve the versions, then write the log of each table that is still selected."""

    def deliver_log(update: TableUpdate) -> None:
        for log_object in update.build_log_objects(run.started_at or run.created_at):
            bucket.ensure_object(log_object.path, log_object.content)

    @retry_on_conflict
    def reserve_versions() -> list[TableUpdate]:
        """As late as possible: a reserved version that is never committed leaves a gap in the log."""
        current_run = context.executions.reload_active_execution(run)
        state = get_table_export_state(context.records, run.account)
        updates = [update for update in publication.log_updates if not state.is_withdrawn(update.entry.name, run.id)]
        location = bucket.destination.location
        has_delivered_files = any(update.undelivered_files for update in updates)
        if not (has_delivered_files or check_location_claim(context.records, run.account, location)):
            # Empty tables have no data file that proves write access.
            bucket.put_object(f"_{context.catalog.product.name}/write-check-{secrets.token_hex(4)}.txt", b"")
        state = state.copy_with_changes(reserved_versions=publication.reserved_versions)
        context.records.commit(*build_claim_changes(context.records, state, location), ConditionCheck(current_run))
        return updates

    map_concurrently(deliver_log, reserve_versions())
