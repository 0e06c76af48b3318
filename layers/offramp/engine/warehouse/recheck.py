"""Re-checks the exported days for events that were never delivered, whatever their `received_at`.

One scan computes the digest of each app and day. Only where it differs from the ledger's are the day's fingerprints
read and compared with those of the delivered events. So a deletion repeats no event, and cannot hide an addition.

A pass covers the days in ascending order. It can span several runs: the ledger holds its cursor.
"""

import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain

from offramp.engine.warehouse.event_queries import query_day_digests, query_day_digests_by_index, query_fingerprints
from offramp.engine.warehouse.file_planner import FilePlanner
from offramp.engine.warehouse.fingerprints import (
    MAX_SEGMENT_FINGERPRINTS,
    Digest,
    FingerprintBlock,
    Fingerprints,
    SegmentReader,
    SegmentStore,
    SegmentWriter,
    combine_digests,
    compute_digest,
)
from offramp.engine.warehouse.ledger import AppLedger, ChecksumWindow, Ledger, RecheckCursor
from offramp.engine.warehouse.legacy_history import PastRun, count_delivered_events
from offramp.engine.warehouse.plan import SMALL_HISTORY_EVENTS, PlannedFile, RecheckBudget, RecheckProgress

# One run stops at the first day boundary after any of these limits, and a follow-up run continues the pass.
_MAX_SECONDS_PER_RUN = 180
_MAX_FILES_PER_RUN = 5_000
_MAX_LISTED_EVENTS_PER_RUN = 200_000
# A file's condition lists its fingerprints, at 20 bytes each. An app's day that lacks more events is exported whole.
MAX_LISTED_EVENTS_PER_DAY = 500_000
_MAX_EVENTS_PER_QUERY = 5_000_000
_MAX_DAYS_PER_QUERY = 92
_BUSY_APP_EVENTS_PER_DAY = 200
_BUSY_APP_SHARE = 0.2
# A larger day is compared in several partitions, which each cost a scan.
_MAX_FINGERPRINTS_PER_SET = 2_000_000
# Hourly runs add 24 blocks a day for each app. They are merged, because every run reads and writes the whole ledger.
_MAX_SMALL_BLOCKS_PER_DAY = 3
_SMALL_BLOCK_FINGERPRINTS = 10_000


@dataclass(frozen=True)
class RecheckOptions:
    """Without a `budget`, a history of up to SMALL_HISTORY_EVENTS is re-checked by each run that ends caught up."""

    store: SegmentStore
    budget: RecheckBudget | None = None
    # Called only while the ledger has days that were exported without fingerprints.
    list_past_runs: Callable[[], Sequence[PastRun]] = list


@dataclass(frozen=True)
class RecheckResult:
    files: list[PlannedFile]
    ledger: Ledger
    progress: RecheckProgress


@dataclass(frozen=True)
class AppHistory:
    """An app at the start of a run."""

    ledger: AppLedger
    changed_windows: Sequence[ChecksumWindow]  # the run exports these anyway, so the re-check omits them


def recheck_history(
    planner: FilePlanner, apps: Mapping[str, AppHistory], ledger: Ledger, options: RecheckOptions, now: datetime
) -> RecheckResult:
    """Re-check as much of the history of `apps` as `options.budget` allows. `ledger` is the run's planned ledger."""
    rechecker = _Rechecker(planner, apps, ledger, options)
    days, event_counts = rechecker.days, rechecker.expected_event_counts
    budget = options.budget or RecheckBudget(event_count=None if event_counts.total() <= SMALL_HISTORY_EVENTS else 0)
    max_event_count, cursor = budget.event_count, ledger.recheck_cursor
    if not budget.is_continuation and (max_event_count is None or event_counts.total() <= max_event_count > 0):
        max_event_count, cursor = None, None
    remaining_budget = None
    if max_event_count != 0:
        cursor = cursor or RecheckCursor(started_at=now, day_number=days.start)
        next_day = rechecker.recheck_days(range(max(cursor.day_number, days.start), days.stop), max_event_count)
        ledger = ledger.replace_blocks(rechecker.changed_blocks, rechecker.legacy_days)
        if next_day >= days.stop:
            ledger = ledger.copy_with_changes(rechecked_at=cursor.started_at, recheck_cursor=None)
        else:
            ledger = ledger.copy_with_changes(recheck_cursor=cursor.copy_with_changes(day_number=next_day))
            if max_event_count is None:
                remaining_budget = RecheckBudget(is_continuation=True)
            elif event_counts[next_day] < (event_count := max_event_count - rechecker.checked_event_count):
                remaining_budget = RecheckBudget(event_count=event_count, is_continuation=True)
    first_unchecked_day = ledger.recheck_cursor.day_number if ledger.recheck_cursor else days.start
    progress = RecheckProgress(
        rechecked_at=ledger.rechecked_at,
        history_event_count=event_counts.total(),
        unchecked_event_count=sum(count for day, count in event_counts.items() if day >= first_unchecked_day),
        remaining_budget=remaining_budget,
    )
    return RecheckResult(rechecker.files, ledger, progress)


class _Rechecker:
    """The state of one run's re-check. Days are day numbers."""

    def __init__(
        self, planner: FilePlanner, apps: Mapping[str, AppHistory], ledger: Ledger, options: RecheckOptions
    ) -> None:
        self._planner, self._session, self._events = planner, planner.session, planner.events
        self._apps = apps = {app_id: app for app_id, app in apps.items() if app.ledger.exported_days}
        self.days = range(
            min((app.ledger.exported_days.start for app in apps.values()), default=0),
            max((app.ledger.exported_days.stop for app in apps.values()), default=0),
        )
        self.files: list[PlannedFile] = []
        self.changed_blocks: dict[tuple[str, int], list[FingerprintBlock]] = {}
        self.legacy_days = {app_id: app.ledger.legacy_days for app_id, app in apps.items() if app.ledger.legacy_days}
        self.checked_event_count = self._listed_event_count = 0
        self._reader, self._writer = SegmentReader(options.store), SegmentWriter(options.store)
        self._blocks = ledger.get_blocks_by_day(apps)
        self._changed_windows: dict[tuple[str, int], list[ChecksumWindow]] = {}
        for app_id, app in apps.items():
            for window in app.changed_windows:
                self._changed_windows.setdefault((app_id, window.day_number), []).append(window)
        self._delivered = count_delivered_events(options.list_past_runs() if self.legacy_days else [], self.days.start)
        self.expected_event_counts = self._count_expected_events()

    def recheck_days(self, days: range, max_event_count: int | None) -> int:
        """Re-check the first of `days` and as many more as the limits allow. Returns the first day that remains."""
        deadline, next_day = time.monotonic() + _MAX_SECONDS_PER_RUN, days.stop
        for day, digests in self._iter_day_digests(days, max_event_count):
            self._recheck_day(day, digests)
            next_day = day + 1
            if (
                time.monotonic() > deadline
                or len(self.files) >= _MAX_FILES_PER_RUN
                or self._listed_event_count >= _MAX_LISTED_EVENTS_PER_RUN
            ):
                break
        self._writer.flush_segment()
        return next_day

    def _count_expected_events(self) -> Counter[int]:
        """Return the number of events that each day had when it was last exported or re-checked."""
        event_counts = Counter[int]()
        for day, blocks_by_app in self._blocks.items():
            event_counts[day] = sum(block.row_count for blocks in blocks_by_app.values() for block in blocks)
        for day in {day for days in set(self.legacy_days.values()) for day in days}:
            event_counts[day] = max(event_counts[day], self._delivered.row_counts[day])
        return event_counts

    def _iter_day_digests(self, days: range, max_event_count: int | None) -> Iterator[tuple[int, dict[str, Digest]]]:
        """Yield each of `days` with the digests of its apps, until the next day would exceed `max_event_count`."""
        start = days.start
        while start < days.stop:
            query_limit = _MAX_EVENTS_PER_QUERY
            if max_event_count is not None:
                query_limit = min(query_limit, remaining_count := max_event_count - self.checked_event_count)
                if start > days.start and self.expected_event_counts[start] > remaining_count:
                    return
            stop, event_count = start + 1, self.expected_event_counts[start]
            while stop < min(days.stop, start + _MAX_DAYS_PER_QUERY):
                if (event_count := event_count + self.expected_event_counts[stop]) > query_limit:
                    break
                stop += 1
            digests_by_day = self._query_digests(range(start, stop))
            for day in range(start, stop):
                yield day, digests_by_day.get(day, {})
            start = stop

    def _query_digests(self, days: range) -> dict[int, dict[str, Digest]]:
        """Return the digests of `days` by day and app. It omits empty days, and those that are not exported yet."""
        app_ids_by_days = defaultdict(list)
        for app_id, app in self._apps.items():
            exported_days = app.ledger.exported_days
            app_ids_by_days[range(max(days.start, exported_days.start), min(days.stop, exported_days.stop))].append(
                app_id
            )
        digests_by_day: dict[int, dict[str, Digest]] = defaultdict(dict)
        for app_days, app_ids in app_ids_by_days.items():
            busy_app_ids = self._select_busy_apps(app_ids, app_days) if self._events.has_day_index else []
            other_app_ids = [app_id for app_id in app_ids if app_id not in busy_app_ids]
            for app_id, day, digest in chain(
                query_day_digests(self._session, self._events, other_app_ids, app_days),
                *(query_day_digests_by_index(self._session, self._events, app_id, app_days) for app_id in busy_app_ids),
            ):
                digests_by_day[day][app_id] = digest
        return digests_by_day

    def _select_busy_apps(self, app_ids: Sequence[str], days: range) -> list[str]:
        """Return those of `app_ids` that are cheaper to scan separately. Small apps would reread each other's pages."""
        event_counts = Counter[str]()
        for day in days:
            for app_id, blocks in self._blocks.get(day, {}).items():
                event_counts[app_id] += sum(block.row_count for block in blocks)
        min_event_count = max(1, _BUSY_APP_EVENTS_PER_DAY * len(days), _BUSY_APP_SHARE * event_counts.total())
        return [app_id for app_id in app_ids if event_counts[app_id] >= min_event_count]

    def _recheck_day(self, day: int, digests: Mapping[str, Digest]) -> None:
        self.checked_event_count += sum(digest.row_count for digest in digests.values())
        blocks_by_app = self._blocks.get(day, {})
        legacy_app_ids = {app_id for app_id, days in self.legacy_days.items() if day in days}
        adopted_app_ids = legacy_app_ids if legacy_app_ids and not self._has_undelivered_events(day, digests) else set()
        for app_id in blocks_by_app.keys() - digests.keys():
            self.changed_blocks[app_id, day] = []
        for app_id, digest in digests.items():
            blocks = blocks_by_app.get(app_id, [])
            if digest != combine_digests(blocks):
                self._compare_fingerprints(app_id, day, digest, blocks, is_delivered=app_id in adopted_app_ids)
            elif len(blocks) > _MAX_SMALL_BLOCKS_PER_DAY + digest.row_count // _SMALL_BLOCK_FINGERPRINTS:
                self._replace_blocks(app_id, day, self._reader.read_blocks(blocks))
        for app_id in legacy_app_ids:
            if day == self.legacy_days[app_id].start:
                self.legacy_days[app_id] = range(day + 1, self.legacy_days[app_id].stop)

    def _has_undelivered_events(self, day: int, digests: Mapping[str, Digest]) -> bool:
        """Return whether `day` has more events than the past runs delivered, apart from its changed windows."""
        windows = (window for app_id in digests for window in self._changed_windows.get((app_id, day), ()))
        event_count = sum(digest.row_count for digest in digests.values())
        return self._delivered.is_exceeded(day, event_count - sum(window.size.row_count for window in windows))

    def _compare_fingerprints(
        self, app_id: str, day: int, digest: Digest, blocks: Sequence[FingerprintBlock], *, is_delivered: bool
    ) -> None:
        """Plan files for the day's events that `blocks` lack, and remove the deleted events from `blocks`.

        With `is_delivered`, all of the day's current events count as delivered.
        """
        condition = self._planner.build_day_condition(
            app_id, day, excluded_windows=self._changed_windows.get((app_id, day), ())
        )
        delivered, retained, missing = self._reader.read_blocks(blocks), array("q"), array("q")
        partition_count = 1 + max(digest.row_count, len(delivered)) // _MAX_FINGERPRINTS_PER_SET
        for partition_index in range(partition_count):
            current = query_fingerprints(self._session, self._events, condition, partition_index, partition_count)
            delivered_set = set(
                current if is_delivered else _select_partition(delivered, partition_index, partition_count)
            )
            retained.extend(filter(delivered_set.__contains__, current))
            missing.extend(fingerprint for fingerprint in current if fingerprint not in delivered_set)

        if len(missing) > MAX_LISTED_EVENTS_PER_DAY or (missing and not retained):
            retained = array("q")
            self.files += self._planner.plan_all_events(app_id, day, condition)
        elif missing:
            self._listed_event_count += len(missing)
            self.files += self._planner.plan_listed_events(app_id, day, condition, missing)
        if compute_digest(retained) != combine_digests(blocks):
            self._replace_blocks(app_id, day, retained)

    def _replace_blocks(self, app_id: str, day: int, fingerprints: Fingerprints) -> None:
        self.changed_blocks[app_id, day] = [
            self._writer.write_block(fingerprints[start : start + MAX_SEGMENT_FINGERPRINTS])
            for start in range(0, len(fingerprints), MAX_SEGMENT_FINGERPRINTS)
        ]


def _select_partition(fingerprints: Fingerprints, partition_index: int, partition_count: int) -> Fingerprints:
    """Return the fingerprints that `query_fingerprints` assigns to `partition_index`."""
    if partition_count == 1:
        return fingerprints
    return array("q", (value for value in fingerprints if (value & 0xFFFF_FFFF) % partition_count == partition_index))
