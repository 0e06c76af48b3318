"""Decides what a run does with its built tables: which files it copies or delivers, and what it commits."""

from collections.abc import Mapping
from datetime import datetime, timedelta

from offramp.aws.object_store import ObjectStore
from offramp.common.models import JsonModel
from offramp.context import ServiceContext
from offramp.engine.warehouse.commit import TableUpdate, reserve_table_versions
from offramp.engine.warehouse.table_ledger import TableLedger
from offramp.errors import Code, OfframpError
from offramp.executions.models import Run
from offramp.warehouse_export.tables.models import (
    HostedFile,
    HostedTable,
    TableExportState,
    TableSummary,
    get_table_export_state,
)
from offramp.warehouse_export.tables.withdrawal import withdraw_tables

# A hosted file with less than this left is copied into the current run, so it outlasts this long a series of failures.
REFRESH_MARGIN = timedelta(days=15)


class FileTransfer(JsonModel):
    table_name: str
    source: HostedFile
    copy_key: str | None  # where to copy it in the service's bucket
    is_delivered: bool  # to the customer's bucket


class Publication(JsonModel):
    """It is stored before any of it takes effect, so that every retry writes the same objects."""

    ledger: TableLedger = TableLedger()
    tables: list[HostedTable] = []
    transfers: list[FileTransfer] = []
    log_updates: list[TableUpdate] = []
    reserved_versions: dict[str, int] = {}
    written_row_count: int = 0
    needs_fan_out: bool = False  # the work was too large for one invocation


def plan_publication(
    run: Run,
    ledger: TableLedger,
    catalog_digests: Mapping[str, list[str]],
    scope_digests: Mapping[str, str],
    state: TableExportState,
    previous_tables: Mapping[str, HostedTable],
    location: str | None,
    now: datetime,
) -> Publication:
    """Return the publication of `ledger` to `location`, given the hosted tables of the last successful run."""
    is_new_start = location is not None and (location != state.delivered_location or run.is_requested_recheck)
    published_entries = {} if is_new_start else {name: table.entry for name, table in previous_tables.items()}
    updates, reserved_versions = reserve_table_versions(ledger, published_entries, state.reserved_versions, now)
    previous_files = {file.entry.path: file for table in previous_tables.values() for file in table.files}
    delivered_paths = {file.path for update in updates for file in update.undelivered_files} if location else set()

    tables, transfers, written_row_count = [], [], 0
    for update in updates:
        name, files = update.entry.name, []
        for entry in update.entry.files:
            run_file = HostedFile(entry=entry, key=run.build_prefix() + entry.path, expires_at=run.files_expire_at)
            source = previous_files.get(entry.path, run_file)
            copy_key = run_file.key if source.expires_at < now + REFRESH_MARGIN else None
            if copy_key or entry.path in delivered_paths:
                transfers.append(
                    FileTransfer(
                        table_name=name, source=source, copy_key=copy_key, is_delivered=entry.path in delivered_paths
                    )
                )
            files.append(run_file if copy_key else source)
            written_row_count += 0 if entry.path in previous_files else entry.row_count
        tables.append(
            HostedTable(
                entry=update.entry, files=files, catalog_digests=catalog_digests[name], scope_digest=scope_digests[name]
            )
        )
    return Publication(
        ledger=ledger,
        tables=tables,
        transfers=transfers,
        log_updates=[update for update in updates if location and update.entry.is_changed],
        reserved_versions=reserved_versions,
        written_row_count=written_row_count,
    )


def load_publication(objects: ObjectStore, run: Run) -> Publication:
    assert run.publication_key is not None, "the tables are built"
    return Publication.model_validate_json(objects.get_object(run.publication_key))


def load_completed_publication(context: ServiceContext, run: Run) -> Publication:
    """Return the publication that `run` has carried out, without the tables that were deselected meanwhile."""
    if not run.table_names:
        return Publication()
    if not run.are_tables_published:
        # A workflow keeps the definition that it was started with, which can lack the tables' steps.
        raise OfframpError(Code.WORKFLOW_STOPPED, "The run began during an upgrade of the service. Start it again.")
    publication, state = load_publication(context.objects, run), get_table_export_state(context.records, run.account)
    return publication.copy_with_changes(
        tables=[table for table in publication.tables if not state.is_withdrawn(table.entry.name, run.id)]
    )


def build_committed_state(
    state: TableExportState, run: Run, publication: Publication, location: str | None, now: datetime
) -> TableExportState:
    """Return `state` with `publication` as the current one. Commit it together with the success of `run`."""
    committed_state = state.copy_with_changes(
        run_id=run.id,
        summaries={
            name: TableSummary(row_count=table.row_count, changed_at=table.changed_at)
            for name, table in publication.ledger.tables.items()
        },
        delivered_location=location,
        reserved_versions=publication.reserved_versions,
        needs_fan_out=publication.needs_fan_out,
    )
    # The run can have written files of a deselected table after the reconciler deleted the others.
    return withdraw_tables(committed_state, [name for name in run.table_names if state.is_withdrawn(name, run.id)], now)
