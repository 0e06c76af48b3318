"""Divides the events that a run must export into files, and builds each file's SQL condition."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from offramp.common.sizing import DataSize, pack_ranges
from offramp.engine.warehouse.event_queries import TimeBin, build_days_condition, measure_events, require_ids
from offramp.engine.warehouse.fingerprints import Fingerprints
from offramp.engine.warehouse.ledger import CHECKSUM_WINDOW_MS, DAY_MS, ChecksumWindow, from_day_number
from offramp.engine.warehouse.plan import PlannedFile
from offramp.postgres.events import EventSource
from offramp.postgres.ranges import SortKey, split_into_ranges
from offramp.postgres.session import Session


@dataclass(frozen=True)
class FilePlanner:
    session: Session
    events: EventSource
    row_size_sql: str
    limit: DataSize  # of one file

    def plan_new_days(self, app_id: str, time_bins: Iterable[TimeBin], cutoff_ms: int) -> Iterator[PlannedFile]:
        """Yield files that cover the whole of each day in `time_bins`, and report their windows since `cutoff_ms`."""
        for day_number, day_bins in groupby(time_bins, key=lambda time_bin: time_bin[0] // DAY_MS):
            starts_ms, sizes = zip(*day_bins, strict=True)
            bounds_ms = [day_number * DAY_MS, *starts_ms[1:], (day_number + 1) * DAY_MS]
            for span, size in pack_ranges(sizes, self.limit):
                ts_condition = self.events.ts.build_range_condition(bounds_ms[span.start], bounds_ms[span.stop])
                condition = f"{self.events.build_app_condition(app_id)} and {ts_condition}"
                yield from self._split_into_files(app_id, day_number, 0, condition, size, cutoff_ms)

    def plan_changed_windows(self, app_id: str, changed_windows: Iterable[ChecksumWindow]) -> Iterator[PlannedFile]:
        """Yield files that cover only `changed_windows`, split by `received_at`."""
        for day_number, day_windows in groupby(changed_windows, key=lambda window: window.day_number):
            windows = list(day_windows)
            for span, size in pack_ranges([window.size for window in windows], self.limit):
                file_windows = windows[span.start : span.stop]
                start_ms, end_ms = file_windows[0].start_ms, file_windows[-1].start_ms + CHECKSUM_WINDOW_MS
                condition = (
                    f"{self.build_day_condition(app_id, day_number)} "
                    f"and {self.events.received_at.build_range_condition(start_ms, end_ms)} "
                    f"and {self._build_windows_condition(file_windows)}"
                )
                require_ids(self.session, self.events, condition)
                yield from self._split_into_files(app_id, day_number, start_ms, condition, size)

    def plan_all_events(self, app_id: str, day_number: int, condition: str) -> Iterator[PlannedFile]:
        """Yield files for the events that match `condition`, which must select from one app and day."""
        require_ids(self.session, self.events, condition)
        size, received_from_ms = measure_events(self.session, self.events, condition, self.row_size_sql)
        yield from self._split_into_files(app_id, day_number, max(0, received_from_ms), condition, size)

    def plan_listed_events(
        self, app_id: str, day_number: int, condition: str, fingerprints: Fingerprints
    ) -> Iterator[PlannedFile]:
        """Like `plan_all_events`, but only for the events that have one of `fingerprints`."""
        distinct_fingerprints = list(dict.fromkeys(fingerprints))
        for start in range(0, len(distinct_fingerprints), self.limit.row_count):
            array_literal = _build_array_literal(distinct_fingerprints[start : start + self.limit.row_count])
            listed_condition = f"{condition} and {self.events.id_hash_sql} = any({array_literal})"
            yield from self.plan_all_events(app_id, day_number, listed_condition)

    def build_day_condition(self, app_id: str, day_number: int, excluded_windows: Sequence[ChecksumWindow] = ()) -> str:
        condition = build_days_condition(self.events, [app_id], range(day_number, day_number + 1))
        if excluded_windows:
            condition += f" and ({self._build_windows_condition(excluded_windows)}) is false"
        return condition

    def _build_windows_condition(self, windows: Iterable[ChecksumWindow]) -> str:
        window_numbers = _build_array_literal(window.start_ms // CHECKSUM_WINDOW_MS for window in windows)
        return f"{self.events.received_at.build_bin_number_sql(CHECKSUM_WINDOW_MS)} = any({window_numbers})"

    def _split_into_files(
        self,
        app_id: str,
        day_number: int,
        received_from_ms: int,
        condition: str,
        size: DataSize,
        windows_from_ms: int | None = None,
    ) -> Iterator[PlannedFile]:
        """Yield the files for the events that match `condition`.

        There is one, unless `size` exceeds the limit, as that of a single bin or window does after a bulk import.
        """
        events, limit = self.events, self.limit
        files = [(condition, size)]
        if not size.fits_within(limit):
            sort_key = SortKey([events.received_at.sql, events.id_sql])
            range_size = DataSize(limit.row_count, max(1, limit.byte_count // 2))
            key_ranges = split_into_ranges(
                self.session, events.selection, sort_key, self.row_size_sql, size, range_size, condition
            )
            files = [
                (f"{condition} and {key_ranges.build_condition(span)}", file_size)
                for span, file_size in pack_ranges(key_ranges.sizes, limit)
            ]
        for file_condition, file_size in files:
            yield PlannedFile(
                app_id=app_id,
                day=from_day_number(day_number),
                received_from_ms=received_from_ms,
                condition=file_condition,
                size=file_size,
                windows_from_ms=windows_from_ms,
            )


def _build_array_literal(numbers: Iterable[int]) -> str:
    return f"'{{{','.join(map(str, numbers))}}}'"
