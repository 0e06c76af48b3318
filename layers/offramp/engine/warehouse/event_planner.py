"""The first step of a warehouse run: compares the ledger with the database, and plans the files and the next ledger."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime

from offramp.catalog.model import Catalog
from offramp.common.sizing import DataSize
from offramp.engine.warehouse.coverage import Coverage, find_lookback_ms, find_newest_window_ms
from offramp.engine.warehouse.event_queries import (
    TimeBin,
    build_days_condition,
    count_unexportable_events,
    exceeds_row_count,
    query_checksum_windows,
    query_first_day_with_events,
    query_time_bins,
    require_ids,
    require_timestamps,
)
from offramp.engine.warehouse.file_planner import FilePlanner
from offramp.engine.warehouse.ledger import (
    MAX_DAYS_PER_RUN,
    AppLedger,
    ChecksumWindow,
    HourlyProgress,
    Ledger,
    compute_late_commit_cutoff_ms,
    from_day_number,
    select_run_days,
    to_day_number,
)
from offramp.engine.warehouse.plan import FILE_LIMIT, EventFormat, PlannedFile, RunPlan, compute_task_bounds
from offramp.engine.warehouse.recheck import AppHistory, RecheckOptions, recheck_history
from offramp.errors import Code, OfframpError
from offramp.postgres.accounts import query_distinct_values
from offramp.postgres.events import EventSource, describe_events
from offramp.postgres.session import Session
from offramp.postgres.size_estimation import estimate_row_size

MAX_APPS = 5_000
MAX_HISTORY_YEARS = 2
# A busy app has about 30,000 checksum windows, and all windows of one query are held in memory.
_MAX_BUSY_APPS_PER_QUERY = 10
# Apps are quiet if they have at most this many recent events together, and as many in the new days.
_MAX_QUIET_EVENTS = 100_000
_MAX_QUIET_APPS_PER_QUERY = 100


def get_earliest_start_day(today: date) -> date:
    """Return the date MAX_HISTORY_YEARS before `today`."""
    is_leap_day = (today.month, today.day) == (2, 29)
    return today.replace(year=today.year - MAX_HISTORY_YEARS, day=28 if is_leap_day else today.day)


def validate_start_day(start_day: date, today: date) -> None:
    """Raise INVALID_REQUEST if `start_day` is after `today`, or more than MAX_HISTORY_YEARS before it."""
    earliest_day = get_earliest_start_day(today)
    if not earliest_day <= start_day <= today:
        raise OfframpError(
            Code.INVALID_REQUEST, f"The start day must be from {earliest_day} to {today} (UTC), not {start_day}."
        )


def plan_run(
    session: Session,
    catalog: Catalog,
    account: str,
    ledger: Ledger,
    *,
    run_id: str,
    start_day: date,
    now: datetime,
    recheck: RecheckOptions,
    coverage: Coverage = Coverage.COMPLETE_DAYS,
    replayed_up_to: datetime | None = None,
    limit: DataSize = FILE_LIMIT,
    event_format: EventFormat = "ndjson",
    events: EventSource | None = None,
) -> tuple[RunPlan, Ledger]:
    """Return the plan for the events of `account` that `ledger` lacks, and the ledger after that run has succeeded.

    `replayed_up_to` is the replay time if `session` is on a replica, and `limit` is the size limit of one file. The
    files are not numbered yet: see `offramp.engine.warehouse.commit`. A caller that plans several runs can pass the
    result of `describe_events` as `events`.
    """
    assert catalog.events is not None, "the callers require an events section"
    events = events or describe_events(session, catalog, account)
    app_ids = query_distinct_values(session, catalog.events.apps, account, "events.apps")
    if len(app_ids) > MAX_APPS:
        raise OfframpError(Code.EVENTS_INVALID, f"events.apps: returns {len(app_ids)} apps; the limit is {MAX_APPS}.")
    start_day_number, yesterday = to_day_number(start_day), to_day_number(now.date()) - 1
    app_ledgers = {app_id: ledger.get_app_ledger(app_id, start_day_number) for app_id in app_ids}
    last_day = coverage.get_last_day_number(now)
    new_days = _find_new_days(session, events, app_ledgers, last_day)
    cutoff_ms = compute_late_commit_cutoff_ms(min(now, replayed_up_to or now))
    is_recheck_continued = recheck.budget is not None and recheck.budget.is_continuation
    lookback_ms = None if is_recheck_continued else find_lookback_ms(coverage, ledger.hourly_progress, now)

    sample_condition = build_days_condition(events, app_ids, new_days or range(yesterday, yesterday + 1))
    row_size_sql = estimate_row_size(session, events.selection, events.relation, sample_condition).row_size_sql
    planner = FilePlanner(session, events, row_size_sql, limit)

    files: list[PlannedFile] = []
    app_histories = {}
    next_app_ledgers, expected_row_counts = {}, Counter[tuple[str, date]]()
    repeated_rows_by_day = Counter[date]()
    newest_window_ms = ledger.hourly_progress.newest_window_ms if ledger.hourly_progress else 0
    for group in _group_apps_by_progress(app_ledgers):
        for statistics in _query_event_statistics(planner, group, new_days.stop, cutoff_ms, lookback_ms):
            app_id = statistics.app_id
            files += planner.plan_changed_windows(app_id, statistics.changed_windows)
            files += planner.plan_new_days(app_id, statistics.time_bins, statistics.next_ledger.late_commit_cutoff_ms)
            app_histories[app_id] = AppHistory(app_ledgers[app_id], statistics.changed_windows)
            next_app_ledgers[app_id] = statistics.next_ledger
            repeated_rows_by_day += app_ledgers[app_id].count_repeated_rows(statistics.changed_windows)
            window_starts_ms = (window.start_ms for window in statistics.changed_windows)
            newest_window_ms = max(newest_window_ms, find_newest_window_ms(window_starts_ms, now))
            for window in statistics.changed_windows:
                expected_row_counts[app_id, from_day_number(window.day_number)] += window.size.row_count

    last_exported_day = _get_last_exported_day(next_app_ledgers.values(), default=last_day)
    last_complete_day, is_caught_up = min(last_exported_day, yesterday), last_exported_day >= last_day
    next_ledger, recheck_progress = ledger.merge_apps(next_app_ledgers), None
    if coverage is not Coverage.COMPLETE_DAYS:
        compared_at = ledger.hourly_progress.compared_at if ledger.hourly_progress and lookback_ms is not None else now
        hourly_progress = HourlyProgress(compared_at=compared_at, newest_window_ms=newest_window_ms)
        # The re-check waits for the run that catches up, so that run must not be incremental.
        next_ledger = next_ledger.copy_with_changes(hourly_progress=hourly_progress if is_caught_up else None)
    # The first run has no history, so its re-check costs nothing and starts the count towards the alarm.
    is_recheck_due = recheck.budget.event_count != 0 if recheck.budget else is_caught_up or not ledger.apps
    if is_recheck_due and lookback_ms is None:
        result = recheck_history(planner, app_histories, next_ledger, recheck, now)
        files, next_ledger, recheck_progress = files + result.files, result.ledger, result.progress
        for file in result.files:
            expected_row_counts[file.app_id, file.day] += file.size.row_count

    plan = RunPlan(
        run_id=run_id,
        created_at=now,
        days=sorted({*map(from_day_number, new_days), *(file.day for file in files)}),
        complete_through=from_day_number(last_complete_day) if last_complete_day >= start_day_number else None,
        caught_up=is_caught_up,
        format=event_format,
        selection=events.timestamp_selection if event_format == "parquet" else events.selection,
        fingerprint_sql=events.id_hash_sql,
        app_id_sql=events.app_id_sql,
        received_at_sql=events.received_at_ms_sql if event_format == "parquet" else None,
        unexportable_count=count_unexportable_events(session, events, app_ids),
        recheck_progress=recheck_progress,
        files=files,
        expected_row_counts=[(*app_day, row_count) for app_day, row_count in expected_row_counts.items()],
        repeated_rows_by_day=repeated_rows_by_day,
        task_bounds=compute_task_bounds(files),
    )
    return plan, next_ledger


def _get_last_exported_day(app_ledgers: Iterable[AppLedger], default: int) -> int:
    """Return the number of the last day that is exported for all of `app_ledgers`, or `default` if there are none."""
    return min((app_ledger.last_exported_day_number for app_ledger in app_ledgers), default=default)


def _find_new_days(session: Session, events: EventSource, app_ledgers: dict[str, AppLedger], last_day: int) -> range:
    """Return the numbers of the days that this run exports for the first time, through `last_day` at most."""
    first_unexported_day = _get_last_exported_day(app_ledgers.values(), default=last_day) + 1
    first_day_with_events = None
    for app_id, app_ledger in app_ledgers.items():
        days = range(app_ledger.last_exported_day_number + 1, first_day_with_events or last_day + 1)
        if days and app_ledger.last_exported_day_number < last_day - MAX_DAYS_PER_RUN:
            first_day_with_events = query_first_day_with_events(session, events, app_id, days) or first_day_with_events
    return select_run_days(first_unexported_day, first_day_with_events, last_day)


def _group_apps_by_progress(app_ledgers: dict[str, AppLedger]) -> Iterator[dict[str, AppLedger]]:
    """Yield groups of apps that have the same progress, and so can share queries."""
    apps_by_progress = defaultdict(list)
    for app_id, app_ledger in app_ledgers.items():
        progress = app_ledger.start_day_number, app_ledger.last_exported_day_number, app_ledger.late_commit_cutoff_ms
        apps_by_progress[progress].append((app_id, app_ledger))
    for apps in apps_by_progress.values():
        yield from _split_group(apps, _MAX_QUIET_APPS_PER_QUERY)


def _split_group(apps: list[tuple[str, AppLedger]], max_app_count: int) -> Iterator[dict[str, AppLedger]]:
    return (dict(apps[start : start + max_app_count]) for start in range(0, len(apps), max_app_count))


@dataclass(frozen=True)
class _AppStatistics:
    app_id: str
    changed_windows: list[ChecksumWindow]  # of days that were already exported
    time_bins: list[TimeBin]  # of new days
    next_ledger: AppLedger


def _query_event_statistics(
    planner: FilePlanner, group: dict[str, AppLedger], stop_day_number: int, cutoff_ms: int, lookback_ms: int | None
) -> Iterator[_AppStatistics]:
    """Yield the statistics of the days before `stop_day_number` for each app of `group`, all with equal progress.

    With `lookback_ms`, the exported days' earlier windows are not compared, so the stored cutoff must stay.
    """
    session, events, row_size_sql = planner.session, planner.events, planner.row_size_sql
    app_ids, progress = list(group), next(iter(group.values()))
    new_days = range(progress.last_exported_day_number + 1, stop_day_number)
    # Compare from the stored cutoff, not the current one, so that no event falls between them after an outage.
    compared_from_ms = stored_cutoff_ms = progress.late_commit_cutoff_ms
    cutoff_ms = max(cutoff_ms, stored_cutoff_ms)
    if lookback_ms is not None and progress.exported_days:
        compared_from_ms, cutoff_ms = max(lookback_ms, stored_cutoff_ms), stored_cutoff_ms
    if len(group) > _MAX_BUSY_APPS_PER_QUERY and not _is_quiet(planner, app_ids, progress, new_days, compared_from_ms):
        for subgroup in _split_group(list(group.items()), _MAX_BUSY_APPS_PER_QUERY):
            yield from _query_event_statistics(planner, subgroup, stop_day_number, cutoff_ms, lookback_ms)
        return
    require_timestamps(session, events, app_ids)
    if new_days:
        require_ids(session, events, build_days_condition(events, app_ids, new_days))
    exported_windows_by_app = query_checksum_windows(
        session, events, app_ids, progress.exported_days, compared_from_ms, row_size_sql
    )
    time_bins_by_app = query_time_bins(session, events, app_ids, new_days, row_size_sql, planner.limit.row_count)
    for (app_id, app_ledger), exported_windows, time_bins in zip(
        group.items(), exported_windows_by_app, time_bins_by_app, strict=True
    ):
        yield _AppStatistics(
            app_id=app_id,
            changed_windows=list(app_ledger.find_changed_windows(exported_windows)),
            time_bins=time_bins,
            next_ledger=app_ledger.advance_progress(stop_day_number - 1, cutoff_ms, exported_windows, compared_from_ms),
        )


def _is_quiet(
    planner: FilePlanner, app_ids: list[str], progress: AppLedger, new_days: range, compared_from_ms: int
) -> bool:
    events = planner.events
    since_condition = events.received_at.build_since_condition(compared_from_ms)
    conditions = (
        f"{build_days_condition(events, app_ids, progress.exported_days)} and {since_condition}",
        build_days_condition(events, app_ids, new_days),
    )
    return not any(exceeds_row_count(planner.session, events.selection, sql, _MAX_QUIET_EVENTS) for sql in conditions)
