"""The plan of a warehouse run, and the run's manifest."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime
from operator import not_
from typing import Literal
from urllib.parse import quote, unquote

from pydantic import Field

from offramp.catalog.event_fields import EVENT_FIELDS, EventFieldType
from offramp.common.models import JsonModel, Timestamp
from offramp.common.sizing import DataSize, pack_ranges
from offramp.engine.warehouse.paths import get_manifest_path
from offramp.formats import fields
from offramp.postgres.selection import Selection

FILE_LIMIT = DataSize(row_count=100_000, byte_count=256 * 2**20)
# Starting a task costs as much as exporting thousands of rows, so small files share a task.
TASK_LIMIT = DataSize(row_count=10_000, byte_count=8 * 2**20)
# A function uploads its files one after the other.
_MAX_FILES_PER_TASK = 50
# The daily run re-checks a history of this size whole.
SMALL_HISTORY_EVENTS = 100_000

EventFormat = Literal["ndjson", "parquet"]
_DIRECTORY_AND_SUFFIX_BY_FORMAT = {"ndjson": ("events", ".ndjson.gz"), "parquet": ("events_parquet", ".parquet")}
# In Parquet, these standard fields have the same type whatever their source column's is.
_DELTA_TYPES_BY_FIELD_TYPE = {
    EventFieldType.STRING: "string",
    EventFieldType.MILLISECONDS: "timestamp",
    EventFieldType.INTEGER: "long",
}
_DELTA_TYPES_BY_FIELD_NAME = {name: _DELTA_TYPES_BY_FIELD_TYPE.get(type_) for name, type_ in EVENT_FIELDS.items()}


def get_erasures_path(run_id: str, planned_at: datetime) -> str:
    return f"erasures/dt={planned_at:%Y-%m-%d}/erasures-{run_id}.ndjson.gz"


class RecheckBudget(JsonModel):
    """How much of the exported history a run, together with its follow-up runs, may re-check."""

    event_count: int | None = Field(default=None, alias="events")  # None is unlimited
    is_continuation: bool = False  # an earlier run has spent a part of the same budget


class RecheckProgress(JsonModel):
    """The state of the re-check after a run."""

    rechecked_at: Timestamp | None  # when the last complete pass began
    history_event_count: int  # of the days that were exported before the run
    unchecked_event_count: int  # in the rest of the current pass, or else in the next pass
    remaining_budget: RecheckBudget | None  # if set, a follow-up run must continue the pass


def parse_partition(path: str, name: str) -> str | None:
    """Return the value of the segment `name`=value in `path`."""
    match = re.search(f"/{name}=([^/]*)/", path)
    return unquote(match[1]) if match else None


class PlannedFile(JsonModel):
    """The events that go into one file."""

    app_id: str = Field(alias="app")
    day: date
    received_from_ms: int = Field(alias="receivedFrom")  # 0 in the first export of a day
    condition: str
    size: DataSize = Field(alias="load")  # an upper bound at planning time
    # Only for a new day: the task computes the file's checksum windows from this `received_at` on.
    windows_from_ms: int | None = Field(default=None, alias="windowsFrom", exclude_if=lambda value: value is None)


class FileEntry(JsonModel):
    path: str
    row_count: int = Field(alias="rows")
    size: int
    sha256: str
    # An upper bound, for loaders that size their buffer by it. Present only if a line is very large.
    max_line_bytes: int | None = Field(default=None, exclude_if=lambda value: value is None)


class TableField(JsonModel):
    name: str  # of the column in the Parquet files
    type: str  # a primitive type of Delta Lake, such as long or decimal(12,2)


class TableEntry(JsonModel):
    """The state of one table after a run. Its Delta log can be derived from this alone."""

    name: str
    version: int
    row_count: int = Field(alias="rows")
    is_changed: bool = Field(alias="changed")  # by this run
    fields: list[TableField]
    files: list[FileEntry]  # all current files, including those that earlier runs wrote


class RunManifest(JsonModel):
    run_id: str = Field(alias="run")
    version: Literal[1] = 1
    created_at: Timestamp
    days: list[date]
    complete_through: date | None
    # The zone from which timestamps that are stored without one were converted. Absent if there are none.
    timezone: str | None = Field(default=None, exclude_if=lambda name: name is None)
    row_count: int = Field(alias="rows")  # events only, without the erasures file
    files: list[FileEntry]
    tables: list[TableEntry] = Field(default=[], exclude_if=not_)
    # The account's events that no run can export. The key is omitted if there are none.
    unexportable_count: int = Field(default=0, alias="unexportable", exclude_if=not_)

    @property
    def path(self) -> str:
        return get_manifest_path(self.run_id)


class RunPlan(JsonModel):
    version: Literal[1] = 1
    run_id: str = Field(alias="run")
    created_at: Timestamp
    days: list[date] = []
    complete_through: date | None
    caught_up: bool = True
    format: EventFormat = Field(default="ndjson", exclude_if=lambda name: name == "ndjson")
    selection: Selection | None = None
    fingerprint_sql: str | None = Field(default=None, exclude_if=not_)  # None in a plan of release 0.1.0
    app_id_sql: str | None = Field(default=None, exclude_if=not_)  # likewise
    # `received_at` in epoch milliseconds, if that is not what `selection` has.
    received_at_sql: str | None = Field(default=None, exclude_if=not_)
    unexportable_count: int = Field(default=0, alias="unexportable", exclude_if=not_)
    # None if the run is catching up, or the export is paused.
    recheck_progress: RecheckProgress | None = Field(default=None, exclude_if=not_)
    files: list[PlannedFile] = Field(default=[], alias="chunks")
    # For each app and day, the number of events that the planned ledger records as exported by this run.
    expected_row_counts: list[tuple[str, date, int]] = Field(default=[], alias="inLedger")
    # How many of each day's planned events an earlier run has delivered, because their checksum window is repeated.
    repeated_rows_by_day: dict[date, int] = Field(default={}, exclude_if=not_)
    first_file_number: int = Field(default=0, alias="firstNumber")
    notice_ids: list[str] = Field(default=[], alias="notices")  # of erasure notice records, not of persons
    replayed_run_ids: list[str] = Field(default=[], exclude_if=not_)  # earlier runs whose notices are written again
    # Stored, so that a release with another TASK_LIMIT does not regroup a run in progress. Older plans lack the key.
    task_bounds: list[tuple[int, int]] | None = Field(
        default=None, alias="taskRanges", exclude_if=lambda bounds: bounds is None
    )

    @property
    def task_ranges(self) -> list[range]:
        """For each task, the indexes of the files that it builds."""
        bounds = compute_task_bounds(self.files) if self.task_bounds is None else self.task_bounds
        return [range(start, stop) for start, stop in bounds]

    @property
    def remaining_recheck_budget(self) -> RecheckBudget | None:
        return self.recheck_progress.remaining_budget if self.recheck_progress else None

    @property
    def erasures_path(self) -> str:
        return get_erasures_path(self.run_id, self.created_at)

    @property
    def has_notices(self) -> bool:
        return bool(self.notice_ids or self.replayed_run_ids)

    @property
    def parquet_fields(self) -> list[fields.Field]:
        """The fields of `selection` with their types in a Parquet file, whatever `format` is."""
        return [
            replace(field, delta_type=_DELTA_TYPES_BY_FIELD_NAME.get(field.name) or field.delta_type)
            for field in (self.selection.fields if self.selection else [])
        ]

    def get_file_path(self, file_index: int) -> str:
        file = self.files[file_index]
        directory, suffix = _DIRECTORY_AND_SUFFIX_BY_FORMAT[self.format]
        name = f"part-{file.received_from_ms}-{self.first_file_number + file_index}{suffix}"
        return f"{directory}/app={quote(file.app_id, safe='')}/dt={file.day}/{name}"

    def select_files(self, file_indexes: range) -> "RunPlan":
        """Return a plan for building only the files at `file_indexes`, which keep their paths."""
        return self.copy_with_changes(
            files=self.files[file_indexes.start : file_indexes.stop],
            first_file_number=self.first_file_number + file_indexes.start,
            days=[],
            expected_row_counts=[],
            notice_ids=[],
            task_bounds=None,
        )


def compute_task_bounds(
    files: Sequence[PlannedFile], max_file_count: int = _MAX_FILES_PER_TASK
) -> list[tuple[int, int]]:
    """Group consecutive `files` into tasks of at most TASK_LIMIT, and return each task's start and stop index."""
    min_row_count = TASK_LIMIT.row_count // max_file_count
    sizes = [DataSize(max(file.size.row_count, min_row_count), file.size.byte_count) for file in files]
    return [(span.start, span.stop) for span, _ in pack_ranges(sizes, TASK_LIMIT) if span]
