"""Writes the warehouse export to an output directory, in as many runs as it takes to catch up."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import IO

from offramp.catalog.model import Catalog
from offramp.common.clock import Clock, utc_now
from offramp.common.ids import generate_id
from offramp.common.sizing import DataSize
from offramp.engine.warehouse.commit import WrittenFile, finalize_run, reserve_file_numbers, store_fingerprints
from offramp.engine.warehouse.coverage import Coverage
from offramp.engine.warehouse.event_planner import plan_run, validate_start_day
from offramp.engine.warehouse.ledger import Ledger
from offramp.engine.warehouse.plan import (
    FILE_LIMIT,
    EventFormat,
    RecheckBudget,
    RunManifest,
    RunPlan,
    TableEntry,
    compute_task_bounds,
)
from offramp.engine.warehouse.recheck import RecheckOptions
from offramp.errors import Code, OfframpError
from offramp.postgres.accounts import find_account_by_untrimmed_id
from offramp.postgres.database import Database
from offramp.postgres.events import EventSource, describe_events
from offramp.postgres.replica import query_replay_time
from offramp_cli.export.directory_owner import DirectoryOwner, verify_directory_owner
from offramp_cli.export.history import DirectorySegmentStore, read_past_runs
from offramp_cli.export.output_directory import OutputDirectory, open_large_file, open_output_directory
from offramp_cli.export.state import ExportState, TableExportState, load_state, lock_output_directory, save_state
from offramp_cli.export.workers import WorkerPool, get_worker_database, retry_on_transient_error, start_worker_pool

# One call re-checks this many events. The next call continues the pass over a larger history.
DEFAULT_RECHECK_EVENTS = 2_000_000
# Without uploads, starting a task costs as much as writing a hundred small files.
_MAX_FILES_PER_TASK = 200


def export_events(
    dsn: str,
    catalog: Catalog,
    account: str,
    start_day: date,
    output_directory: Path,
    *,
    recheck: bool = False,
    hourly: bool = False,
    worker_count: int | None = None,
    event_format: EventFormat | None = None,
    on_format_change: Callable[[EventFormat], None] = lambda _: None,
    limit: DataSize = FILE_LIMIT,
    clock: Clock = utc_now,
) -> list[RunManifest]:
    """Add the events of `account` from `start_day` through yesterday that `output_directory` lacks.

    Returns the manifest of each run. With `recheck`, the whole history is re-checked, and not only
    DEFAULT_RECHECK_EVENTS of it. With `hourly`, today's events are added too.
    `limit` is the size limit of one file.

    `event_format` defaults to the directory's, or to NDJSON in a new one. Another format exports again from
    `start_day`, after a call of `on_format_change` with the previous one.
    """
    if catalog.events is None:
        raise OfframpError(
            Code.CATALOG_INVALID, "The catalog has no [events] section, so there are no events to export."
        )
    database = Database.from_dsn_with_reuse(dsn)
    with ExitStack() as stack:
        pool = stack.enter_context(start_worker_pool(worker_count, preload_module="offramp.engine.warehouse.builder"))
        account, events = _describe_source(database, catalog, account)
        output = stack.enter_context(open_output_directory(output_directory))
        stack.enter_context(lock_output_directory(output_directory))
        table_state = load_state(TableExportState, output_directory, account) or TableExportState(account=account)
        state = _load_state(output_directory, account, start_day, clock().date())
        verify_owner = partial(verify_directory_owner, database, catalog, account, directory=output_directory)
        state = state.copy_with_changes(owner=verify_owner(state.owner or table_state.owner))
        if event_format not in (None, state.format):
            if state.ledger.apps:
                on_format_change(state.format)
            state = state.copy_with_changes(format=event_format, ledger=Ledger())
        coverage = (Coverage.THROUGH_NOW if recheck else Coverage.INCREMENTAL) if hourly else Coverage.COMPLETE_DAYS
        exporter = _EventExporter(
            planner=_RunPlanner(database, catalog, events, coverage, limit, clock),
            build_files=partial(_build_run_files, pool, dsn),
            verify_owner=verify_owner,
            store=DirectorySegmentStore(output),
            # The newest manifest must list the directory's tables.
            tables=[entry.copy_with_changes(is_changed=False) for entry in table_state.published.values()],
        )
        return exporter.execute_runs(state, RecheckBudget(event_count=None if recheck else DEFAULT_RECHECK_EVENTS))


@retry_on_transient_error
def _describe_source(database: Database, catalog: Catalog, untrimmed_id: str) -> tuple[str, EventSource]:
    """Return the account's id, and its events."""
    with database.open_session() as session:
        account = find_account_by_untrimmed_id(session, catalog, untrimmed_id).require_exists().id
        return account, describe_events(session, catalog, account)


@dataclass(frozen=True)
class _RunPlanner:
    database: Database
    catalog: Catalog
    events: EventSource
    coverage: Coverage
    limit: DataSize
    clock: Clock

    @retry_on_transient_error
    def plan_next_run(self, state: ExportState, recheck_options: RecheckOptions) -> tuple[RunPlan, Ledger]:
        now = self.clock()
        with self.database.open_session() as session:
            return plan_run(
                session,
                self.catalog,
                state.account,
                state.ledger,
                run_id=generate_id(now),
                start_day=state.start_day,
                now=now,
                recheck=recheck_options,
                coverage=self.coverage,
                replayed_up_to=query_replay_time(session),
                limit=self.limit,
                event_format=state.format,
                events=self.events,
            )


@dataclass(frozen=True)
class _EventExporter:
    planner: _RunPlanner
    build_files: Callable[[DirectorySegmentStore, RunPlan], tuple[list[WrittenFile], dict[str, Path]]]
    verify_owner: Callable[[DirectoryOwner | None], DirectoryOwner | None]
    store: DirectorySegmentStore
    tables: list[TableEntry]

    def execute_runs(self, state: ExportState, budget: RecheckBudget) -> list[RunManifest]:
        """Run until `state` has caught up and `budget` is spent. A run is synced while the next one is built."""
        store, manifests = self.store, []
        list_past_runs = partial(read_past_runs, store.output.root)
        with ThreadPoolExecutor(1) as committer:
            commit = committer.submit(lambda: None)
            while True:
                plan, planned_ledger = self.planner.plan_next_run(state, RecheckOptions(store, budget, list_past_runs))
                plan, next_file_number = reserve_file_numbers(plan, state.next_file_number)
                files, staging_paths = self.build_files(store, plan)
                finalized = finalize_run(plan, files, planned_ledger.model_copy, store, self.tables)
                # The id can have passed to another customer while the rows were read.
                state = state.copy_with_changes(owner=self.verify_owner(state.owner), next_file_number=next_file_number)
                next_state = state.copy_with_changes(ledger=finalized.final_ledger or planned_ledger)
                commit.result()
                staging_paths |= store.list_staged_segments(next_state.ledger)
                commit = committer.submit(
                    _commit_run, store.output, state, staging_paths, finalized.manifest, next_state
                )
                manifests.append(finalized.manifest)
                state, budget = next_state, plan.remaining_recheck_budget or RecheckBudget(event_count=0)
                if plan.caught_up or plan.remaining_recheck_budget:
                    commit.result()  # the caller, or the next re-check, reads what was committed
                if plan.caught_up and plan.remaining_recheck_budget is None:
                    store.delete_unused_segments(state.ledger)
                    return manifests


def _build_run_files(
    pool: WorkerPool, dsn: str, store: DirectorySegmentStore, plan: RunPlan
) -> tuple[list[WrittenFile], dict[str, Path]]:
    """Stage the files of `plan`. Returns them, and the staging path of each one that has rows, by its final path."""
    paths = [store.output.get_staging_path(plan.first_file_number + index) for index in range(len(plan.files))]
    task_count = math.ceil(len(paths) / _MAX_FILES_PER_TASK)
    bounds = compute_task_bounds(plan.files, math.ceil(len(paths) / task_count)) if paths else []
    tasks = [partial(_build_staged_files, dsn, store, plan.select_files(range(start, stop))) for start, stop in bounds]
    row_counts = [sum(file.size.row_count for file in plan.files[start:stop]) for start, stop in bounds]
    files = [file for task_files in pool.run_tasks(tasks, row_counts) for file in task_files]
    return files, {file.entry.path: path for file, path in zip(files, paths, strict=True) if file.entry.row_count}


def _commit_run(
    output: OutputDirectory,
    reserved_state: ExportState,
    staging_paths: dict[str, Path],
    manifest: RunManifest,
    final_state: ExportState,
) -> None:
    """Write in the commit protocol's order: counter, data files, manifest, ledger. Each is on disk before the next."""
    save_state(output, reserved_state)
    output.publish_files(staging_paths)
    output.write_file(manifest.path, manifest.to_json_bytes())
    save_state(output, final_state)


def _load_state(output_directory: Path, account: str, start_day: date, today: date) -> ExportState:
    """Return the state stored in `output_directory` with `start_day` applied, or a new state if there is none."""
    state = load_state(ExportState, output_directory, account)
    # A daily job with a fixed --from must keep working when that day is more than two years ago.
    if not (state and state.start_day == start_day):
        validate_start_day(start_day, today)
    return state.copy_with_changes(start_day=start_day) if state else ExportState(account=account, start_day=start_day)


@retry_on_transient_error
def _build_staged_files(dsn: str, store: DirectorySegmentStore, plan: RunPlan) -> list[WrittenFile]:
    from offramp.engine.warehouse.builder import build_files  # pyarrow's threads must not exist when the pool forks

    def open_staged_files() -> Iterator[IO[bytes]]:
        for index in range(len(plan.files)):
            path = store.output.get_staging_path(plan.first_file_number + index)
            with open_large_file(path) if len(plan.files) == 1 else path.open("wb") as file:
                yield file

    return store_fingerprints(store, build_files(get_worker_database(dsn), plan, open_staged_files()))
