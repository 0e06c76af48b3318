"""The commit protocol of a warehouse run."""

from datetime import UTC, date, datetime

import pytest

from offramp.common.sizing import DataSize
from offramp.engine.warehouse.commit import WrittenFile, finalize_run, reserve_file_numbers
from offramp.engine.warehouse.ledger import AppLedger, ChecksumWindow, Ledger, to_day_number
from offramp.engine.warehouse.plan import FileEntry, PlannedFile, RunPlan
from tests.support.drivers import MemorySegmentStore

NOW = datetime(2026, 3, 10, 4, tzinfo=UTC)
NOW_MS = 1_773_115_200_000
MARCH_8, MARCH_9 = date(2026, 3, 8), date(2026, 3, 9)
PLAN = RunPlan(
    run_id="run-1",
    created_at=NOW,
    days=[MARCH_8, MARCH_9],
    complete_through=MARCH_9,
    files=[
        PlannedFile(app_id=app_id, day=day, received_from_ms=0, condition="true", size=DataSize(5, 500))
        for app_id, day in [("web", MARCH_9), ("web", MARCH_9), ("web", MARCH_8), ("ios", MARCH_9)]
    ],
    expected_row_counts=[("web", MARCH_9, 5), ("web", MARCH_8, 2), ("ios", MARCH_9, 1)],
)


def build_files(*row_counts):
    return [
        WrittenFile(FileEntry(path=f"file-{index}", row_count=row_count, size=10, sha256="0" * 64))
        for index, row_count in enumerate(row_counts)
    ]


def build_app_ledger(*days):
    """Return an app's ledger with one checksum for each of `days`."""
    windows = [ChecksumWindow(to_day_number(day), NOW_MS, DataSize(1, 1), checksum=7) for day in days]
    return AppLedger(start_day_number=0, last_exported_day_number=0).advance_progress(
        to_day_number(MARCH_9), 0, windows, 0
    )


def reject_ledger_access():
    raise AssertionError("the ledger was loaded although no day is incomplete")


@pytest.mark.parametrize(("counter", "expected_first_number"), [(0, NOW_MS), (NOW_MS + 9, NOW_MS + 9)])
def test_file_numbers_start_at_greater_of_counter_and_clock(counter, expected_first_number):
    plan, next_file_number = reserve_file_numbers(PLAN, counter)
    assert plan.get_file_path(3) == f"events/app=ios/dt=2026-03-09/part-0-{expected_first_number + 3}.ndjson.gz"
    assert next_file_number == expected_first_number + 4


def test_manifest_omits_empty_files_and_counts_erasures_separately():
    plan = PLAN.copy_with_changes(notice_ids=["notice-1"])
    finalized = finalize_run(plan, build_files(5, 0, 3, 1, 4), reject_ledger_access, MemorySegmentStore())
    assert [file.path for file in finalized.manifest.files] == ["file-0", "file-2", "file-3", "file-4"]
    assert (finalized.manifest.row_count, finalized.erasure_count) == (9, 4)
    assert list(finalized.rows_by_day.items()) == [(MARCH_8, 3), (MARCH_9, 6)]
    assert finalized.final_ledger is None


def test_run_with_only_erasures_needs_no_ledger():
    plan = RunPlan(run_id="run-1", created_at=NOW, complete_through=None, notice_ids=["notice-1"])
    finalized = finalize_run(plan, build_files(2), reject_ledger_access, MemorySegmentStore())
    assert (finalized.manifest.row_count, finalized.erasure_count, finalized.rows_by_day) == (0, 2, {})


def test_only_incomplete_day_of_affected_app_is_invalidated():
    planned_ledger = Ledger(apps={"web": build_app_ledger(MARCH_8, MARCH_9), "ios": build_app_ledger(MARCH_9)})
    finalized = finalize_run(PLAN, build_files(2, 2, 2, 5), lambda: planned_ledger, MemorySegmentStore())
    assert finalized.final_ledger.apps == {"web": build_app_ledger(MARCH_8), "ios": build_app_ledger(MARCH_9)}


@pytest.mark.parametrize(("notice_ids", "file_count", "expected_count"), [([], 3, 4), ([], 5, 4), (["notice-1"], 4, 5)])
def test_wrong_file_count_is_rejected(notice_ids, file_count, expected_count):
    plan = PLAN.copy_with_changes(notice_ids=notice_ids)
    with pytest.raises(RuntimeError, match=f"run-1 has results for {file_count} files; expected {expected_count}"):
        finalize_run(plan, build_files(*[5] * file_count), reject_ledger_access, MemorySegmentStore())
