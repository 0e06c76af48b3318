"""Writes a full export to an output directory."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from offramp.catalog.model import Catalog
from offramp.common.clock import utc_now
from offramp.common.sizing import DataSize
from offramp.engine.full.attachments.layout import encode_manifest
from offramp.engine.full.attachments.listing import list_attachments, store_batches
from offramp.engine.full.attempts import allows_page_ranges, get_restart_delay_seconds, is_restart_allowed
from offramp.engine.full.file_names import MANIFEST_NAME
from offramp.engine.full.inventory import Inventory, build_inventory
from offramp.engine.full.manifest import Manifest
from offramp.engine.full.plan import PART_LIMIT, BuiltPart, FullPlan
from offramp.engine.full.planner import plan_parts
from offramp.errors import Code, OfframpError
from offramp.postgres.accounts import find_account_by_untrimmed_id
from offramp.postgres.copy import Spool, SpooledRows
from offramp.postgres.database import Database
from offramp.postgres.lock_monitor import hold_snapshot
from offramp.postgres.session import Session, SnapshotLostError
from offramp_cli.export.attachments import StagingStorage, copy_attachments
from offramp_cli.export.output_directory import open_large_file, open_output_directory
from offramp_cli.export.workers import WorkerPool, get_worker_database, retry_on_transient_error, start_worker_pool


@dataclass(frozen=True)
class FullExportResult:
    manifest: Manifest  # without the paths of attachments
    drift_count: int  # tables and columns omitted because they are unclassified or under review


@dataclass(frozen=True)
class _Attempt:
    number: int
    started_at: datetime

    @property
    def is_restart_allowed(self) -> bool:
        return is_restart_allowed(self.number, utc_now() - self.started_at)


def export_full(
    dsn: str,
    catalog: Catalog,
    account: str,
    output_directory: Path,
    *,
    worker_count: int | None = None,
    limit: DataSize = PART_LIMIT,
    on_restart: Callable[[int], None] = lambda attempt_number: None,
) -> FullExportResult:
    """Write the data of `account` to `output_directory` in parts of at most `limit`, and then the manifest.

    If the snapshot is lost, calls `on_restart` with the number of the next attempt, and starts over.
    """
    if (output_directory / MANIFEST_NAME).exists():
        raise OfframpError(
            Code.CONFLICT, f"{output_directory} already holds an export. Move it, or choose another --out."
        )
    with start_worker_pool(worker_count, preload_module="offramp.engine.full.builder") as pool:
        attempt_number = 1
        while True:
            try:
                return _run_attempt(pool, dsn, catalog, account, output_directory, limit, attempt_number)
            except SnapshotLostError:
                attempt_number += 1
                on_restart(attempt_number)
                time.sleep(get_restart_delay_seconds(attempt_number))


def _run_attempt(
    pool: WorkerPool, dsn: str, catalog: Catalog, account: str, output_directory: Path, limit: DataSize, number: int
) -> FullExportResult:
    database = Database.from_dsn(dsn)
    with ExitStack() as stack:
        with ExitStack() as snapshot_stack, Spool() as spool:
            # The database may still be restarting after it ended the previous attempt.
            open_holder = retry_on_transient_error(_open_holder) if number > 1 else _open_holder
            holder = open_holder(snapshot_stack, database)
            attempt = _Attempt(number, utc_now())
            snapshot_stack.enter_context(hold_snapshot(holder))
            location_storage = StagingStorage(Path(snapshot_stack.enter_context(TemporaryDirectory())))
            inventory, plan, source_rows = _plan_export(
                database, holder.snapshot, spool, location_storage, attempt, catalog, account, limit
            )
            output = stack.enter_context(open_output_directory(output_directory))
            storage = StagingStorage(output.staging_directory)
            plan = store_batches(plan, source_rows, storage)
            stage_part = partial(_build_staged_part, dsn, attempt, plan, location_storage)
            built_parts = pool.run_tasks(
                [partial(stage_part, index, output.get_staging_path(index)) for index in range(len(plan.parts))]
            )
        if plan.attachments:
            plan, attachment_parts = copy_attachments(pool, plan, output)
            built_parts += attachment_parts
        output.publish_files(
            {plan.get_part_name(index): output.get_staging_path(index) for index in range(len(plan.parts))}
        )
        manifest, manifest_path = plan.build_manifest(built_parts), output.get_staging_path(MANIFEST_NAME)
        with manifest_path.open("wb") as manifest_file:
            manifest_file.writelines(encode_manifest(plan, manifest, storage))
        output.publish_files({MANIFEST_NAME: manifest_path})
    return FullExportResult(manifest, inventory.drift_count)


def _open_holder(stack: ExitStack, database: Database) -> Session:
    return stack.enter_context(database.open_snapshot_holder())


@retry_on_transient_error
def _plan_export(
    database: Database,
    snapshot: str | None,
    spool: Spool,
    storage: StagingStorage,
    attempt: _Attempt,
    catalog: Catalog,
    untrimmed_id: str,
    limit: DataSize,
) -> tuple[Inventory, FullPlan, list[SpooledRows]]:
    with database.open_session(snapshot, require_snapshot=attempt.is_restart_allowed) as session:
        account = find_account_by_untrimmed_id(session, catalog, untrimmed_id).require_exists()
        inventory = build_inventory(
            session,
            catalog,
            account.id,
            allows_page_ranges=session.require_snapshot and allows_page_ranges(attempt.number),
        )
        source_rows = list_attachments(session, spool, inventory.attachments)
        return inventory, plan_parts(session, inventory, utc_now(), storage, limit=limit), source_rows


@retry_on_transient_error
def _build_staged_part(
    dsn: str, attempt: _Attempt, plan: FullPlan, storage: StagingStorage, part_index: int, staging_path: Path
) -> BuiltPart:
    from offramp.engine.full.builder import build_part  # pyarrow's threads must not exist when the pool forks

    # A reused connection would stay open while the attachments are copied.
    database = Database.from_dsn(dsn) if plan.attachments else get_worker_database(dsn)
    with open_large_file(staging_path) as output_file:
        return build_part(database, plan, part_index, storage, output_file, require_snapshot=attempt.is_restart_allowed)
