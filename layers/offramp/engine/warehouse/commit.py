"""The commit protocol of a warehouse run. The functions compute what to store; the caller stores it in this order:

1. The counter from `reserve_file_numbers`, so that no later run reuses a path, even if this run fails.
2. The data files, and their fingerprints and checksum windows through `store_fingerprints`.
3. The manifest from `finalize_run`, so that it never lists a file that does not exist.
4. The ledger, so that a failure at any earlier point repeats events and loses none.

Tables follow the same order. A data file's name contains its hash, so they need no counter:

1. The data files. `finalize_tables` returns the ledger that lists them.
2. The versions from `reserve_table_versions`, so that no later run reuses one, even if this run fails.
3. Each table's undelivered files and then its log objects, so that a reader sees the old version or the new one.
4. The manifest.
5. The table ledger, together with the manifest's entries. Only then can superseded files be deleted.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime

from offramp.common.clock import to_epoch_ms
from offramp.common.models import JsonModel
from offramp.engine.warehouse.coverage import find_newest_window_ms
from offramp.engine.warehouse.fingerprints import (
    FingerprintBlock,
    Fingerprints,
    SegmentReader,
    SegmentStore,
    SegmentWriter,
)
from offramp.engine.warehouse.ledger import Ledger, to_day_number
from offramp.engine.warehouse.paths import get_table_directory
from offramp.engine.warehouse.plan import FileEntry, RunManifest, RunPlan, TableEntry
from offramp.engine.warehouse.table_ledger import TableLedger
from offramp.engine.warehouse.table_plan import TablePlan, TableTaskResult
from offramp.engine.warehouse.written_windows import merge_windows
from offramp.formats.delta_log import LogObject, build_log_objects, choose_next_version


@dataclass(frozen=True)
class BuiltFile:
    entry: FileEntry
    fingerprints: Fingerprints  # of exactly the rows in the file
    windows: "array[int]"  # from `pack_windows`


@dataclass(frozen=True)
class WrittenFile:
    entry: FileEntry
    block: FingerprintBlock | None = None  # None if the file has no fingerprints
    window_block: FingerprintBlock | None = None  # holds `BuiltFile.windows`, unless there are none


@dataclass(frozen=True)
class FinalizedRun:
    manifest: RunManifest
    final_ledger: Ledger | None  # replaces the planned ledger; None if the files do not change that one
    rows_by_day: dict[date, int]  # in date order
    erasure_count: int


class TableUpdate(JsonModel):
    """What a destination needs to hold `entry`."""

    entry: TableEntry
    previous: TableEntry | None  # the last version that is known to be whole in the destination
    undelivered_files: list[FileEntry] = []

    def build_log_objects(self, created_at: datetime) -> list[LogObject]:
        """Return the objects to write in this order, after `undelivered_files`. There are none without a change."""
        return build_log_objects(get_table_directory(self.entry.name), self.entry, self.previous, created_at)


def reserve_file_numbers(plan: RunPlan, next_file_number: int) -> tuple[RunPlan, int]:
    """Return `plan` with its files numbered, and the new value of the account's counter `next_file_number`."""
    first_file_number = _compute_first_file_number(next_file_number, plan.created_at)
    return plan.copy_with_changes(first_file_number=first_file_number), first_file_number + len(plan.files)


def store_fingerprints(store: SegmentStore, files: Sequence[BuiltFile]) -> list[WrittenFile]:
    """Write the fingerprints and windows of one task's `files` to `store`. They take effect in `finalize_run`.

    The windows get segments of their own. No ledger refers to those, so they are deleted after the commit.
    """
    blocks = _write_blocks(store, [file.fingerprints for file in files])
    window_blocks = _write_blocks(store, [file.windows for file in files])
    return list(map(WrittenFile, [file.entry for file in files], blocks, window_blocks))


def finalize_tables(plan: TablePlan, results: Sequence[TableTaskResult]) -> TableLedger:
    """Return the ledger to commit, which has exactly the tables of `plan`. `results` has one element for each task."""
    if len(results) != plan.task_count:
        raise RuntimeError(f"Run {plan.run_id} has results for {len(results)} tasks; expected {plan.task_count}.")
    ranges_by_table = [list(table.state.ranges) for table in plan.tables]
    for reads, result in zip(plan.tasks, results, strict=True):
        positions = [(read.table_index, range_index) for read in reads for range_index in read.range_indexes]
        for (table_index, range_index), row_range in zip(positions, result.ranges, strict=True):
            ranges_by_table[table_index][range_index] = row_range
    tables = {}
    for table, ranges in zip(plan.tables, ranges_by_table, strict=True):
        state = table.state.replace_ranges(ranges)
        is_changed = state.files_digest != table.previous_files_digest
        tables[table.name] = state.copy_with_changes(changed_at=plan.created_at) if is_changed else state
    return TableLedger(tables=tables)


def reserve_table_versions(
    ledger: TableLedger, published: Mapping[str, TableEntry], reserved_versions: Mapping[str, int], now: datetime
) -> tuple[list[TableUpdate], dict[str, int]]:
    """Return the update of each table in `ledger`, and the new value of `reserved_versions`.

    `published` has the entries of the last succeeded run that the destination is known to hold, by name.
    """
    updates = []
    for name, state in ledger.tables.items():
        previous, reserved_version = published.get(name), reserved_versions.get(name)
        # A failed run may have delivered its reserved version, and its manifest may have caused a loader to delete
        # files of `previous`. So the table needs a new version, and all of its files.
        current = previous if previous and previous.version == reserved_version else None
        if current and (current.fields, current.files) == (state.fields, state.files):
            updates.append(TableUpdate(entry=current.copy_with_changes(is_changed=False), previous=current))
            continue
        previous_version = previous.version if previous else None
        entry = TableEntry(
            name=name,
            version=choose_next_version(previous_version, reserved_version, now),
            row_count=state.row_count,
            is_changed=True,
            fields=state.fields,
            files=state.files,
        )
        delivered_paths = {file.path for file in current.files} if current else set()
        files = [file for file in state.files if file.path not in delivered_paths]
        updates.append(TableUpdate(entry=entry, previous=previous, undelivered_files=files))
    return updates, {**reserved_versions, **{update.entry.name: update.entry.version for update in updates}}


def finalize_run(
    plan: RunPlan,
    files: Sequence[WrittenFile],
    load_ledger: Callable[[], Ledger],
    store: SegmentStore,
    tables: Sequence[TableEntry] = (),
) -> FinalizedRun:
    """Return the manifest of `plan`, the ledger to commit, and the run's row counts.

    `files` has one entry for each planned file, in order and even if it is empty, followed by the erasures file if
    the plan has notices. `load_ledger` returns the ledger planned with `plan`, and is called only to change it.
    """
    expected_file_count = len(plan.files) + plan.has_notices
    if len(files) != expected_file_count:
        raise RuntimeError(f"Run {plan.run_id} has results for {len(files)} files; expected {expected_file_count}.")
    event_files, erasure_files = files[: len(plan.files)], files[len(plan.files) :]

    rows_by_app_day, rows_by_day = Counter[tuple[str, date]](), Counter[date]()
    blocks = []
    for planned_file, file in zip(plan.files, event_files, strict=True):
        rows_by_app_day[planned_file.app_id, planned_file.day] += file.entry.row_count
        rows_by_day[planned_file.day] += file.entry.row_count
        if file.block:
            blocks.append((planned_file.app_id, to_day_number(planned_file.day), file.block))
    incomplete_days = _find_incomplete_days(plan, rows_by_app_day)

    manifest = RunManifest(
        run_id=plan.run_id,
        created_at=plan.created_at,
        days=plan.days,
        complete_through=plan.complete_through,
        timezone=plan.selection.time_zone if plan.selection else None,
        row_count=rows_by_day.total(),
        files=[file.entry for file in files if file.entry.row_count],
        tables=list(tables),
        unexportable_count=plan.unexportable_count,
    )
    final_ledger = None
    if incomplete_days or blocks:
        final_ledger = load_ledger().invalidate_days(incomplete_days).add_blocks(blocks)
        final_ledger = _add_written_windows(final_ledger, plan, event_files, SegmentReader(store))
    return FinalizedRun(
        manifest=manifest,
        final_ledger=final_ledger,
        rows_by_day=dict(sorted(rows_by_day.items())),
        erasure_count=sum(file.entry.row_count for file in erasure_files),
    )


def _write_blocks(store: SegmentStore, contents: Sequence["array[int]"]) -> list[FingerprintBlock | None]:
    writer = SegmentWriter(store)
    blocks = [writer.write_block(values) if values else None for values in contents]
    writer.flush_segment()
    return blocks


def _add_written_windows(ledger: Ledger, plan: RunPlan, files: Sequence[WrittenFile], reader: SegmentReader) -> Ledger:
    """Return `ledger` with the windows of `files`. The next run repeats those of a lost block."""
    blocks: dict[str, dict[date, list[FingerprintBlock]]] = defaultdict(dict)
    for planned_file, file in zip(plan.files, files, strict=True):
        if file.window_block:
            blocks[planned_file.app_id].setdefault(planned_file.day, []).append(file.window_block)
    apps, progress = {}, ledger.hourly_progress
    for app_id, blocks_by_day in blocks.items():
        records = [
            record
            for day, day_blocks in blocks_by_day.items()
            for record in merge_windows(to_day_number(day), reader.read_blocks(day_blocks))
        ]
        apps[app_id] = ledger.apps[app_id].add_records(records)
        if progress:
            newest_window_ms = find_newest_window_ms((record[1] for record in records), plan.created_at)
            progress = progress.copy_with_changes(newest_window_ms=max(progress.newest_window_ms, newest_window_ms))
    return ledger.merge_apps(apps).copy_with_changes(hourly_progress=progress)


def _compute_first_file_number(next_file_number: int, now: datetime) -> int:
    # Never below the clock, so that paths stay unique if the counter is deleted with its account or output directory.
    return max(next_file_number, to_epoch_ms(now))


def _find_incomplete_days(plan: RunPlan, rows_by_app_day: Counter[tuple[str, date]]) -> set[tuple[str, date]]:
    """Return each app and day whose files contain fewer events than the planned ledger records.

    Events that vanished between planning and writing can reappear, as when a day is deleted and reloaded. Their
    checksums would then match, and only the next re-check would find them.
    """
    return {
        (app_id, day)
        for app_id, day, expected_row_count in plan.expected_row_counts
        if rows_by_app_day[app_id, day] < expected_row_count
    }
