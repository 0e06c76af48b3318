"""Writes the catalog's warehouse.tables to an output directory, as Delta Lake tables."""

import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import BinaryIO

from offramp.catalog.model import Catalog
from offramp.common.clock import Clock, utc_now
from offramp.common.ids import generate_id
from offramp.common.sizing import DataSize
from offramp.engine.full.attempts import MAX_ATTEMPTS, get_restart_delay_seconds, is_restart_allowed
from offramp.engine.warehouse.commit import finalize_tables, reserve_table_versions
from offramp.engine.warehouse.paths import get_table_directory
from offramp.engine.warehouse.plan import FileEntry, RunManifest, TableEntry
from offramp.engine.warehouse.table_ledger import TableLedger
from offramp.engine.warehouse.table_plan import TABLE_FILE_LIMIT, TablePlan, TableTaskResult
from offramp.engine.warehouse.table_planner import plan_tables
from offramp.errors import Code, OfframpError
from offramp.formats.delta_log import LOG_DIRECTORY
from offramp.formats.delta_log_reader import InvalidLogError, list_version_objects, read_version, validate_pointer
from offramp.formats.hashing import hash_file, hash_text
from offramp.postgres.accounts import find_account_by_untrimmed_id
from offramp.postgres.database import Database
from offramp.postgres.lock_monitor import hold_snapshot
from offramp.postgres.session import Session, SnapshotLostError
from offramp_cli.export.directory_owner import verify_directory_owner
from offramp_cli.export.history import read_complete_through
from offramp_cli.export.output_directory import OutputDirectory, open_output_directory
from offramp_cli.export.state import ExportState, TableExportState, load_state, lock_output_directory, save_state
from offramp_cli.export.workers import (
    DEFAULT_WORKER_COUNT,
    WorkerPool,
    get_worker_database,
    retry_on_transient_error,
    start_worker_pool,
)


@dataclass(frozen=True)
class TableExportResult:
    manifest: RunManifest
    written_files: list[FileEntry]
    unlisted_directories: list[Path]  # of tables that an earlier catalog had
    drift_count: int  # tables and columns omitted because they are unclassified or under review


def export_tables(
    dsn: str,
    catalog: Catalog,
    account: str,
    output_directory: Path,
    *,
    recheck: bool = False,
    worker_count: int | None = None,
    limit: DataSize = TABLE_FILE_LIMIT,
    clock: Clock = utc_now,
    on_restart: Callable[[int], None] = lambda attempt_number: None,
) -> TableExportResult:
    """Make the tables in `output_directory` equal to the rows of `account`, and delete their superseded files.

    With `recheck`, rows are compared by content and files by hash. `limit` is the size limit of one file. If the
    snapshot is lost, calls `on_restart` with the number of the next attempt, and starts over.
    """
    if not catalog.warehouse.tables:
        raise OfframpError(
            Code.CATALOG_INVALID, 'warehouse.tables: is empty. List tables under [warehouse], as in tables = ["users"].'
        )
    database = Database.from_dsn_with_reuse(dsn)
    # A repeated export often has nothing to build, and then the workers' imports would only compete with the planner.
    is_repeated = (output_directory / TableExportState.PATH).exists()
    with ExitStack() as stack:
        preload_module = __name__ if is_repeated else "offramp.engine.warehouse.table_builder"
        pool = stack.enter_context(start_worker_pool(worker_count, preload_module))
        with database.open_session() as session:
            account = find_account_by_untrimmed_id(session, catalog, account).require_exists().id
        output = stack.enter_context(open_output_directory(output_directory))
        stack.enter_context(lock_output_directory(output_directory))
        event_state = load_state(ExportState, output_directory, account)
        state = load_state(TableExportState, output_directory, account) or TableExportState(account=account)
        stored_owner = state.owner or (event_state.owner if event_state else None)
        owner = verify_directory_owner(database, catalog, account, stored_owner, output_directory)
        missing_paths = _find_damaged_files(output_directory, state.ledger, recheck)

        def plan_next_run(session: Session) -> TablePlan:
            now = clock()
            return plan_tables(
                session,
                catalog,
                account,
                catalog.warehouse.tables,
                state.ledger,
                run_id=generate_id(now),
                now=now,
                worker_count=worker_count or DEFAULT_WORKER_COUNT,
                missing_paths=missing_paths,
                recheck=recheck,
                limit=limit,
            )

        plan, ledger = _build_with_restarts(pool, dsn, database, output, plan_next_run, on_restart)
        # The id can have passed to another customer while the rows were read.
        owner = verify_directory_owner(database, catalog, account, owner, output_directory)
        published = {
            name: entry for name, entry in state.published.items() if _has_intact_log(output_directory, entry, recheck)
        }
        return _commit_run(pool, output, state.copy_with_changes(owner=owner, published=published), plan, ledger)


def _build_with_restarts(
    pool: WorkerPool,
    dsn: str,
    database: Database,
    output: OutputDirectory,
    plan_next_run: Callable[[Session], TablePlan],
    on_restart: Callable[[int], None],
) -> tuple[TablePlan, TableLedger]:
    """Plan and build the files in one snapshot. Returns the plan, and the ledger that lists the staged files."""

    @retry_on_transient_error
    def plan_in_new_snapshot() -> tuple[TablePlan, ExitStack]:
        """Return the plan, and a context that holds its snapshot."""
        with ExitStack() as stack:
            holder = stack.enter_context(Database.from_dsn(dsn).open_snapshot_holder())
            stack.enter_context(hold_snapshot(holder))
            with database.open_session(holder.snapshot, require_snapshot=True) as session:
                plan = plan_next_run(session)
            return plan, stack.pop_all()

    for attempt_number in range(1, MAX_ATTEMPTS + 1):
        if attempt_number > 1:
            on_restart(attempt_number)
            time.sleep(get_restart_delay_seconds(attempt_number))
        started_at = utc_now()
        try:
            plan, snapshot_context = plan_in_new_snapshot()
            with snapshot_context:
                tasks = [partial(_build_staged_files, dsn, output, plan, index) for index in range(plan.task_count)]
                return plan, finalize_tables(plan, pool.run_tasks(tasks))
        except SnapshotLostError:
            if not is_restart_allowed(attempt_number, utc_now() - started_at):
                break
    raise OfframpError(
        Code.DATABASE_BUSY,
        f"warehouse.tables: attempt {attempt_number} lost its database snapshot, to a migration or to the limit on a "
        "snapshot's age. No table was changed. Try again after the migration, or with more --jobs.",
    )


def _commit_run(
    pool: WorkerPool, output: OutputDirectory, state: TableExportState, plan: TablePlan, ledger: TableLedger
) -> TableExportResult:
    """Follow the commit protocol. Each step is on disk before the next one begins."""
    updates, reserved_versions = reserve_table_versions(
        ledger, state.published, state.reserved_versions, plan.created_at
    )
    entries = [update.entry for update in updates]
    written_files = [file for entry in entries for file in entry.files if _get_staging_path(output, file).exists()]
    if reserved_versions != state.reserved_versions:
        state = save_state(output, state.copy_with_changes(reserved_versions=reserved_versions))
    output.publish_files({file.path: _get_staging_path(output, file) for file in written_files})
    # A checkpoint needs pyarrow, which the workers have imported.
    tasks = [partial(update.build_log_objects, plan.created_at) for update in updates if update.entry.is_changed]
    # One table's objects are written in order. Those of different tables share a sync to disk.
    for log_objects in zip_longest(*pool.run_tasks(tasks)):
        output.write_files({log_object.path: log_object.content for log_object in log_objects if log_object})
    manifest = RunManifest(
        run_id=plan.run_id,
        created_at=plan.created_at,
        days=[],
        complete_through=read_complete_through(output.root),
        row_count=0,
        files=[],
        tables=entries,
    )
    output.write_file(manifest.path, manifest.to_json_bytes())
    save_state(output, state.copy_with_changes(ledger=ledger, published={entry.name: entry for entry in entries}))

    directories = {output.root / get_table_directory(entry.name) for entry in entries}
    # A file system can ignore case, and then two tables can share a directory.
    current_paths = {str(output.root / file.path).casefold() for entry in entries for file in entry.files}
    for path in [path for directory in directories for path in directory.glob("part-*.parquet")]:
        if str(path).casefold() not in current_paths:
            path.unlink(missing_ok=True)
    unlisted_directories = sorted(path for path in {*output.root.glob("tables/*")} - directories if path.is_dir())
    return TableExportResult(manifest, written_files, unlisted_directories, plan.drift_count)


def _find_damaged_files(output_directory: Path, ledger: TableLedger, recheck: bool) -> set[str]:
    """Return the paths of `ledger` whose file is absent or has another size, or with `recheck` another hash."""

    def is_intact(file: FileEntry) -> bool:
        path = output_directory / file.path
        if not path.is_file() or path.stat().st_size != file.size:
            return False
        return not recheck or hash_file(path) == file.sha256

    return {file.path for table in ledger.tables.values() for file in table.files if not is_intact(file)}


def _has_intact_log(output_directory: Path, entry: TableEntry, recheck: bool) -> bool:
    """Return whether the log has the objects of `entry`. With `recheck`, they are also parsed."""
    log_directory = output_directory / get_table_directory(entry.name) / LOG_DIRECTORY
    try:
        (read_version if recheck else list_version_objects)(log_directory, entry.version)
        validate_pointer(log_directory)
    except InvalidLogError:
        return False
    return True


def _get_staging_path(output: OutputDirectory, file: FileEntry) -> Path:
    return output.get_staging_path(hash_text(file.path))


@retry_on_transient_error
def _build_staged_files(dsn: str, output: OutputDirectory, plan: TablePlan, task_index: int) -> TableTaskResult:
    # pyarrow's threads must not exist when the pool forks.
    from offramp.engine.warehouse.table_builder import build_task

    def write_staged_file(entry: FileEntry, file: BinaryIO) -> None:
        with _get_staging_path(output, entry).open("wb") as staged_file:
            shutil.copyfileobj(file, staged_file)

    return build_task(get_worker_database(dsn), plan, task_index, write_staged_file)
