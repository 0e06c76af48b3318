"""The record of which events have been exported, and the rules that follow from it. No database access.

A watermark on `received_at` would lose an event that commits behind it. So, for the events received since the
late-commit cutoff, the ledger stores a checksum of the ids in each checksum window: one event day combined with ten
seconds of `received_at`. A window that is new, or whose checksum differs, is exported again. An event received before
the cutoff can no longer commit.

Every other change of an exported day is found by the re-check. For that, the ledger lists the blocks that hold the
fingerprints of each day's delivered events.

A day number counts UTC days since 1970-01-01. A name that ends in `_ms` is in milliseconds, since the epoch if it is
a point in time.
"""

import gzip
import struct
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from itertools import chain, starmap, zip_longest
from operator import not_
from typing import Literal, Self

from pydantic import ConfigDict, Field

from offramp.common.clock import EPOCH, to_epoch_ms
from offramp.common.models import JsonModel, Timestamp
from offramp.common.sizing import DataSize
from offramp.engine.warehouse.fingerprints import FingerprintBlock

DAY_MS = 86_400_000
# An erasure or a late commit repeats the other events of its window, so windows are short.
CHECKSUM_WINDOW_MS = 10_000
LATE_COMMIT_DAYS = 3
MAX_DAYS_PER_RUN = 7

_CHECKSUM_RECORD = struct.Struct("<iqQ")  # day_number, start_ms, checksum
_ROW_COUNT_RECORD = struct.Struct("<I")
_BLOCK_RECORD = struct.Struct("<iIIIQ")  # day_number, segment number, offset, row_count, checksum
WindowRecord = tuple[int, ...]  # the values of a _CHECKSUM_RECORD, followed by the window's row count


def to_day_number(day: date) -> int:
    return (day - EPOCH.date()).days


def from_day_number(day_number: int) -> date:
    return EPOCH.date() + timedelta(days=day_number)


@dataclass(frozen=True, slots=True)
class ChecksumWindow:
    day_number: int  # of ts
    start_ms: int  # of received_at
    size: DataSize
    checksum: int


class AppLedger(JsonModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    start_day_number: int = Field(alias="start")
    last_exported_day_number: int = Field(alias="through")
    late_commit_cutoff_ms: int = Field(default=0, alias="horizon")
    checksums: bytes = b""  # one _CHECKSUM_RECORD for each exported window since the cutoff
    # One _ROW_COUNT_RECORD for each of `checksums`, used only for statistics. Release 0.1.0 did not store the key.
    row_counts: bytes = Field(default=b"", exclude_if=not_)
    blocks: bytes = Field(default=b"", exclude_if=not_)  # one _BLOCK_RECORD for each block of fingerprints
    # The start and stop of `legacy_days`. Release 0.1.0 did not store the key.
    legacy_day_bounds: tuple[int, int] | None = Field(default=None, alias="legacyDays", exclude_if=not_)

    @property
    def exported_days(self) -> range:
        return range(self.start_day_number, self.last_exported_day_number + 1)

    @property
    def legacy_days(self) -> range:
        """The days that were exported without fingerprints, and have not been re-checked since."""
        if self.legacy_day_bounds is None:
            return self.exported_days
        return range(max(self.start_day_number, self.legacy_day_bounds[0]), self.legacy_day_bounds[1])

    def find_changed_windows(self, windows: Iterable[ChecksumWindow]) -> Iterator[ChecksumWindow]:
        """Return those of `windows` that are not in the ledger with the same checksum."""
        exported = set(_CHECKSUM_RECORD.iter_unpack(self.checksums))
        return (window for window in windows if (window.day_number, window.start_ms, window.checksum) not in exported)

    def count_repeated_rows(self, changed_windows: Iterable[ChecksumWindow]) -> Counter[date]:
        """Return how many events of `changed_windows` were exported before, by day."""
        row_counts = {record[:2]: record[3] for record in self.iter_records()}
        repeated_rows = Counter[date]()
        for window in changed_windows:
            if exported_count := row_counts.get((window.day_number, window.start_ms)):
                repeated_rows[from_day_number(window.day_number)] += min(exported_count, window.size.row_count)
        return repeated_rows

    def iter_records(self) -> Iterator[WindowRecord]:
        records, counts = _CHECKSUM_RECORD.iter_unpack(self.checksums), _ROW_COUNT_RECORD.iter_unpack(self.row_counts)
        return (record + count for record, count in zip_longest(records, counts, fillvalue=(0,)))

    def replace_records(self, records: Sequence[WindowRecord]) -> "AppLedger":
        return self.copy_with_changes(
            checksums=b"".join(_CHECKSUM_RECORD.pack(*record[:3]) for record in records),
            row_counts=b"".join(_ROW_COUNT_RECORD.pack(record[3]) for record in records),
        )

    def add_records(self, records: Sequence[WindowRecord]) -> "AppLedger":
        """Return a copy that also has `records`, whose windows it must lack."""
        added, stored_count = self.replace_records(records), len(self.checksums) // _CHECKSUM_RECORD.size
        row_counts = self.row_counts.ljust(stored_count * _ROW_COUNT_RECORD.size, b"\0")
        return self.copy_with_changes(
            checksums=self.checksums + added.checksums, row_counts=row_counts + added.row_counts
        )

    def advance_progress(
        self, last_day_number: int, cutoff_ms: int, windows: Iterable[ChecksumWindow], compared_from_ms: int
    ) -> "AppLedger":
        """Return the ledger after an export through `last_day_number`, with the checksums since `cutoff_ms`.

        `windows` replace the stored checksums from `compared_from_ms` on. They are those at planning time, so an event
        that commits while the files are written appears as a change in the next run.
        """
        records = chain(
            (record for record in self.iter_records() if record[1] < compared_from_ms),
            ((window.day_number, window.start_ms, window.checksum, window.size.row_count) for window in windows),
        )
        return self.replace_records([record for record in records if record[1] >= cutoff_ms]).copy_with_changes(
            last_exported_day_number=max(self.last_exported_day_number, last_day_number),
            late_commit_cutoff_ms=cutoff_ms,
        )


class RecheckCursor(JsonModel):
    """The position of an unfinished pass of the re-check."""

    started_at: Timestamp
    day_number: int = Field(alias="day")  # the next day to check


class HourlyProgress(JsonModel):
    """What the next hourly run need not read again: see `offramp.engine.warehouse.coverage`."""

    compared_at: Timestamp  # when a run last compared all windows since the late-commit cutoff
    newest_window_ms: int = Field(alias="newestWindow")


class Ledger(JsonModel):
    """Release 0.1.0 can read a ledger. It drops the re-check's keys, after which all exported days are legacy days."""

    version: Literal[1] = 1
    apps: dict[str, AppLedger] = {}
    segment_names: dict[int, str] = Field(default={}, alias="segments", exclude_if=not_)  # by segment number
    rechecked_at: Timestamp | None = Field(default=None, exclude_if=not_)  # when the last complete pass began
    recheck_cursor: RecheckCursor | None = Field(default=None, exclude_if=not_)
    hourly_progress: HourlyProgress | None = Field(default=None, alias="hourly", exclude_if=not_)

    def get_app_ledger(self, app_id: str, start_day_number: int) -> AppLedger:
        """Return the progress of `app_id`. It is reset if `start_day_number` is earlier than the stored one."""
        stored = self.apps.get(app_id)
        if stored is None or start_day_number < stored.start_day_number:
            return AppLedger(
                start_day_number=start_day_number,
                last_exported_day_number=start_day_number - 1,
                legacy_day_bounds=(0, 0),
            )
        return stored.copy_with_changes(
            legacy_day_bounds=(stored.legacy_days.start, stored.legacy_days.stop),
            start_day_number=start_day_number,
            last_exported_day_number=max(stored.last_exported_day_number, start_day_number - 1),
        )

    def merge_apps(self, apps: Mapping[str, AppLedger]) -> "Ledger":
        """Return a copy in which `apps` are added or replaced."""
        return self.copy_with_changes(apps={**self.apps, **apps})

    def invalidate_days(self, app_days: Collection[tuple[str, date]]) -> "Ledger":
        """Return a copy without the checksums of `app_days`, so that the next run exports their windows again."""
        apps = dict(self.apps)
        for app_id, day in app_days:
            day_number, records = to_day_number(day), apps[app_id].iter_records()
            apps[app_id] = apps[app_id].replace_records([record for record in records if record[0] != day_number])
        return self.copy_with_changes(apps=apps)

    def get_blocks_by_day(self, app_ids: Iterable[str]) -> dict[int, dict[str, list[FingerprintBlock]]]:
        """Return the blocks of `app_ids`, by day number and app. It omits the days before an app's start day."""
        blocks_by_day: dict[int, dict[str, list[FingerprintBlock]]] = {}
        for app_id in app_ids:
            app_ledger = self.apps[app_id]
            for day_number, segment_number, *fields in _BLOCK_RECORD.iter_unpack(app_ledger.blocks):
                if day_number >= app_ledger.start_day_number:
                    block = FingerprintBlock(self.segment_names[segment_number], *fields)
                    blocks_by_day.setdefault(day_number, {}).setdefault(app_id, []).append(block)
        return blocks_by_day

    def add_blocks(self, blocks: Iterable[tuple[str, int, FingerprintBlock]]) -> "Ledger":
        """Return a copy that also lists `blocks`, each preceded by its app and day number. Their segments are new."""
        first_number = max(self.segment_names, default=0) + 1
        segment_numbers: dict[str, int] = {}
        records_by_app: dict[str, bytearray] = defaultdict(bytearray)
        for app_id, day_number, (segment_name, *fields) in blocks:
            segment_number = segment_numbers.setdefault(segment_name, first_number + len(segment_numbers))
            records_by_app[app_id] += _BLOCK_RECORD.pack(day_number, segment_number, *fields)
        apps = {
            app_id: self.apps[app_id].copy_with_changes(blocks=self.apps[app_id].blocks + records)
            for app_id, records in records_by_app.items()
        }
        segment_names = self.segment_names | {number: name for name, number in segment_numbers.items()}
        return self.merge_apps(apps).copy_with_changes(segment_names=segment_names)

    def replace_blocks(
        self, blocks_by_app_day: Mapping[tuple[str, int], Sequence[FingerprintBlock]], legacy_days: Mapping[str, range]
    ) -> "Ledger":
        """Return a copy with the blocks of each app and day number replaced, and the `legacy_days` of each app.

        It drops the blocks before an app's start day, and the segments that no block refers to.
        """
        apps, segment_numbers = {}, set[int]()
        for app_id, app_ledger in self.apps.items():
            records = [
                record
                for record in _BLOCK_RECORD.iter_unpack(app_ledger.blocks)
                if record[0] >= app_ledger.start_day_number and (app_id, record[0]) not in blocks_by_app_day
            ]
            segment_numbers.update(record[1] for record in records)
            days = legacy_days.get(app_id, app_ledger.legacy_days)
            apps[app_id] = app_ledger.copy_with_changes(
                blocks=b"".join(starmap(_BLOCK_RECORD.pack, records)), legacy_day_bounds=(days.start, days.stop)
            )
        segment_names = {number: name for number, name in self.segment_names.items() if number in segment_numbers}
        return self.copy_with_changes(apps=apps, segment_names=segment_names).add_blocks(
            (*app_day, block) for app_day, blocks in blocks_by_app_day.items() for block in blocks
        )

    def to_bytes(self) -> bytes:
        return gzip.compress(self.model_dump_json().encode(), compresslevel=1, mtime=0)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls.model_validate_json(gzip.decompress(content))


def compute_late_commit_cutoff_ms(visible_up_to: datetime) -> int:
    """Return the time before which every received event must have committed by `visible_up_to`."""
    return (to_epoch_ms(visible_up_to) // DAY_MS - LATE_COMMIT_DAYS) * DAY_MS


def select_run_days(first_unexported_day: int, first_day_with_events: int | None, last_day: int) -> range:
    """Return the next MAX_DAYS_PER_RUN day numbers at most, through `last_day`. All parameters are day numbers.

    A run that is catching up skips the days before `first_day_with_events`, but never the last MAX_DAYS_PER_RUN days.
    """
    first_recent_day = last_day - MAX_DAYS_PER_RUN + 1
    skip_to_day = first_recent_day if first_day_with_events is None else min(first_day_with_events, first_recent_day)
    first_day = max(first_unexported_day, skip_to_day)
    return range(first_day, min(first_day + MAX_DAYS_PER_RUN, last_day + 1))
