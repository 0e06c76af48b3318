"""The planner's queries on the events. Each reads only the days, or the recently received events, that it needs.

Every `days` parameter is a range of day numbers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from offramp.common.sizing import DataSize
from offramp.engine.warehouse.fingerprints import CHECKSUM_MODULUS, Digest, Fingerprints, parse_fingerprints
from offramp.engine.warehouse.ledger import CHECKSUM_WINDOW_MS, DAY_MS, ChecksumWindow
from offramp.errors import Code, OfframpError
from offramp.postgres.events import EventSource
from offramp.postgres.selection import Selection, identify_invalid_field
from offramp.postgres.session import Row, Session
from offramp.postgres.size_estimation import build_total_size_sql

_MINUTE_MS = 60_000
# An empty bin costs as much as 20 events, so only an app that needs them gets the narrow ones.
_INDEX_BIN_WIDTHS_MS = (5 * _MINUTE_MS, _MINUTE_MS)
_MAX_APPS_PER_DIGEST_QUERY = 200

# The start of an interval of `ts` in epoch milliseconds, and an upper bound on the size of its events.
TimeBin = tuple[int, DataSize]


def build_days_condition(events: EventSource, app_ids: Sequence[str], days: range) -> str:
    """Return the SQL condition for the events of `app_ids` whose `ts` is in `days`."""
    ts_condition = events.ts.build_range_condition(days.start * DAY_MS, days.stop * DAY_MS)
    return f"{events.build_app_condition(*app_ids)} and {ts_condition}"


def query_first_day_with_events(session: Session, events: EventSource, app_id: str, days: range) -> int | None:
    """Return the first of `days` on which `app_id` has an event, or None."""
    from_clause = events.selection.build_from_clause(build_days_condition(events, [app_id], days))
    query = f"select {events.ts.build_bin_number_sql(DAY_MS)} {from_clause} order by {events.ts.sql} limit 1"
    rows = session.query_rows(query, "events")
    return rows[0][0] if rows else None


def query_checksum_windows(
    session: Session, events: EventSource, app_ids: Sequence[str], days: range, cutoff_ms: int, row_size_sql: str
) -> list[list[ChecksumWindow]]:
    """Return, for each of `app_ids`, the sorted windows of the events in `days` received since `cutoff_ms`."""
    ts, received_at = events.ts, events.received_at
    condition = f"{build_days_condition(events, app_ids, days)} and {received_at.build_since_condition(cutoff_ms)}"
    query_tail = (
        f"{ts.build_bin_number_sql(DAY_MS)}, {received_at.build_bin_number_sql(CHECKSUM_WINDOW_MS)}, "
        f"count(*), {build_total_size_sql(row_size_sql)}, {_build_checksum_sql(events)} "
        f"{events.selection.build_from_clause(condition)} "
        f"group by {ts.build_bin_sql(DAY_MS)}, {received_at.build_bin_sql(CHECKSUM_WINDOW_MS)}"
    )
    return [
        [
            ChecksumWindow(
                day_number,
                window_number * CHECKSUM_WINDOW_MS,
                DataSize(row_count, byte_count),
                hash_sum % CHECKSUM_MODULUS,
            )
            for day_number, window_number, row_count, byte_count, hash_sum in rows
        ]
        for rows in _query_rows_by_app(session, events, app_ids, days, query_tail)
    ]


def query_time_bins(
    session: Session, events: EventSource, app_ids: Sequence[str], days: range, row_size_sql: str, max_file_rows: int
) -> list[list[TimeBin]]:
    """Return, for each of `app_ids`, the sorted time bins in `days` that contain events.

    A bin is a whole day if the events would all fit into one file of `max_file_rows`, and otherwise minutes.
    """
    # Narrow rows have a constant size. Without the catalog's filter, the index on app and time suffices to count them.
    selection = replace(events.selection, scope="true") if row_size_sql.isdigit() else events.selection
    condition = build_days_condition(events, app_ids, days)
    bin_ms = _MINUTE_MS if days and exceeds_row_count(session, selection, condition, max_file_rows) else DAY_MS
    if bin_ms == _MINUTE_MS and events.has_day_index:
        return [
            _query_time_bins_by_index(session, events, selection, app_id, days, row_size_sql, max_file_rows)
            for app_id in app_ids
        ]
    query_tail = (
        f"{events.ts.build_bin_number_sql(bin_ms)}, count(*), {build_total_size_sql(row_size_sql)} "
        f"{selection.build_from_clause(condition)} group by {events.ts.build_bin_sql(bin_ms)}"
    )
    return [
        [(bin_number * bin_ms, DataSize(row_count, byte_count)) for bin_number, row_count, byte_count in rows]
        for rows in _query_rows_by_app(session, events, app_ids, days, query_tail)
    ]


def _query_time_bins_by_index(
    session: Session,
    events: EventSource,
    selection: Selection,
    app_id: str,
    days: range,
    row_size_sql: str,
    max_file_rows: int,
) -> list[TimeBin]:
    """Count each bin with an index scan of its own, which costs the database a third of a GROUP BY."""
    # `days` includes those that a run skips for having no events, which can be years of empty bins.
    if (first_day := query_first_day_with_events(session, events, app_id, days)) is None:
        return []
    aggregates_sql = f"count(*), {build_total_size_sql(row_size_sql)}"
    for bin_ms in _INDEX_BIN_WIDTHS_MS:
        bin_numbers = range(first_day * DAY_MS // bin_ms, days.stop * DAY_MS // bin_ms)
        with identify_invalid_field(session, selection, build_days_condition(events, [app_id], days)):
            rows = _query_bins_by_index(session, events, selection, app_id, bin_numbers, bin_ms, aggregates_sql)
        if all(row_count <= max_file_rows // 2 for _, row_count, _ in rows):
            break
    return [(bin_number * bin_ms, DataSize(row_count, byte_count)) for bin_number, row_count, byte_count in rows]


def exceeds_row_count(session: Session, selection: Selection, condition: str, row_count: int) -> bool:
    """Return whether more than `row_count` rows match `condition`. It reads no more than that."""
    with identify_invalid_field(session, selection, condition):
        return bool(
            session.query_rows(f"select {selection.build_from_clause(condition)} offset {row_count} limit 1", "events")
        )


def query_day_digests(
    session: Session, events: EventSource, app_ids: Sequence[str], days: range
) -> Iterator[tuple[str, int, Digest]]:
    """Yield the app, the day number and the digest for each of `days` on which one of `app_ids` has events."""
    for start in range(0, len(app_ids), _MAX_APPS_PER_DIGEST_QUERY):
        group = app_ids[start : start + _MAX_APPS_PER_DIGEST_QUERY]
        query_tail = (
            f"{events.ts.build_bin_number_sql(DAY_MS)}, count(*), {_build_checksum_sql(events)} "
            f"{_get_digest_selection(events).build_from_clause(build_days_condition(events, group, days))} "
            f"group by {events.ts.build_bin_sql(DAY_MS)}"
        )
        for app_id, rows in zip(group, _query_rows_by_app(session, events, group, days, query_tail), strict=True):
            for day_number, row_count, hash_sum in rows:
                yield app_id, day_number, Digest(row_count, hash_sum % CHECKSUM_MODULUS)


def query_day_digests_by_index(
    session: Session, events: EventSource, app_id: str, days: range
) -> Iterator[tuple[str, int, Digest]]:
    """Like `query_day_digests`, with one index scan for each day. Requires `events.has_day_index`.

    For a busy app it costs the database a fifth less, because it needs no GROUP BY.
    """
    selection, aggregates_sql = _get_digest_selection(events), f"count(*), {_build_checksum_sql(events)}"
    for day_number, row_count, hash_sum in _query_bins_by_index(
        session, events, selection, app_id, days, DAY_MS, aggregates_sql
    ):
        yield app_id, day_number, Digest(row_count, hash_sum % CHECKSUM_MODULUS)


def query_fingerprints(
    session: Session, events: EventSource, condition: str, partition_index: int, partition_count: int
) -> Fingerprints:
    """Return the fingerprints of the events that match `condition`, in one of `partition_count` disjoint partitions."""
    if partition_count > 1:
        condition += f" and ({events.id_hash_sql} & {0xFFFF_FFFF}) % {partition_count} = {partition_index}"
    query = f"select string_agg(int8send({events.id_hash_sql}), '') {events.selection.build_from_clause(condition)}"
    [(content,)] = session.query_rows(query, "events")
    return parse_fingerprints(content or b"")


def measure_events(session: Session, events: EventSource, condition: str, row_size_sql: str) -> tuple[DataSize, int]:
    """Return the size of the events that match `condition`, and the start of their first checksum window."""
    query = (
        f"select count(*), {build_total_size_sql(row_size_sql)}, "
        f"min({events.received_at.build_bin_number_sql(CHECKSUM_WINDOW_MS)}) "
        f"{events.selection.build_from_clause(condition)}"
    )
    with identify_invalid_field(session, events.selection, condition):
        [(row_count, byte_count, window_number)] = session.query_rows(query, "events")
    return DataSize(row_count, byte_count or 0), (window_number or 0) * CHECKSUM_WINDOW_MS


def count_unexportable_events(session: Session, events: EventSource, app_ids: Sequence[str]) -> int:
    """Return the number of events of `app_ids` that no run can export, because a time is infinite or implausible."""
    from_clause = replace(events.selection, scope=events.catalog_scope).build_from_clause
    # One query for each range: with OR, the database would read all of an app's events if it misjudged one range.
    queries, conditions = [], events.build_unexportable_conditions()
    for index, condition in enumerate(conditions):
        exclusions = "".join(f" and ({previous}) is not true" for previous in conditions[:index])
        queries.append(
            f"(select count(*) {from_clause(f'{events.build_app_condition(*app_ids)} and {condition}{exclusions}')})"
        )
    [(event_count,)] = session.query_rows(f"select {' + '.join(queries)}", "events")
    return int(event_count)


def require_timestamps(session: Session, events: EventSource, app_ids: Sequence[str]) -> None:
    """Raise if an event of `app_ids` lacks `ts` or `received_at`. It is in no day or window, so it would be lost."""
    for field_name, column in (("ts", events.ts), ("received_at", events.received_at)):
        _reject_nulls(session, events, field_name, column.sql, events.build_app_condition(*app_ids))


def require_ids(session: Session, events: EventSource, condition: str) -> None:
    """Raise if an event that matches `condition` lacks an id. Loaders would deduplicate all such events into one."""
    _reject_nulls(session, events, "id", events.id_sql, condition)


def _get_digest_selection(events: EventSource) -> Selection:
    # Testing received_at would make the database decode most of each row. The rare event that only the test excludes
    # makes the digest differ, and `query_fingerprints` then omits it.
    return replace(events.selection, scope=events.catalog_scope)


def _build_checksum_sql(events: EventSource) -> str:
    """Return an aggregate expression that is congruent to the checksum, but can be negative."""
    return f"(sum({events.id_hash_sql}) % {CHECKSUM_MODULUS})::bigint"


def _query_bins_by_index(
    session: Session,
    events: EventSource,
    selection: Selection,
    app_id: str,
    bin_numbers: range,
    bin_ms: int,
    aggregates_sql: str,
) -> list[Row]:
    """Return the number and the aggregates of each bin of `ts` that has events. The first aggregate is their count."""
    condition = f"{events.build_app_condition(app_id)} and {events.ts.build_bin_condition('offramp_bins.n', bin_ms)}"
    query = (
        f"select * from generate_series({bin_numbers.start}, {bin_numbers.stop - 1}) offramp_bins(n), "
        f"lateral (select {aggregates_sql} {selection.build_from_clause(condition)}) bin(row_count) "
        "where row_count > 0"
    )
    return sorted(session.query_rows(query, "events"))


def _query_rows_by_app(
    session: Session, events: EventSource, app_ids: Sequence[str], days: range, query_tail: str
) -> list[list[Row]]:
    """Return the sorted rows for each of `app_ids`. `query_tail` follows SELECT and ends with a GROUP BY clause."""
    rows_by_app: list[list[Row]] = [[] for _ in app_ids]
    if not days:
        return rows_by_app
    # Each grouping column costs time for every row, so a single app is not grouped by.
    if len(app_ids) > 1:
        query = f"select {events.build_app_index_sql(app_ids)}, {query_tail}, {events.app_id_sql}"
    else:
        query = f"select 0, {query_tail}"
    with identify_invalid_field(session, events.selection, build_days_condition(events, app_ids, days)):
        rows = session.query_rows(query, "events")
    for row in sorted(rows):
        rows_by_app[row[0]].append(row[1:])
    return rows_by_app


def _reject_nulls(session: Session, events: EventSource, field_name: str, field_sql: str, condition: str) -> None:
    from_clause = events.selection.build_from_clause(f"{condition} and {field_sql} is null")
    if events.is_nullable(field_sql) and session.query_rows(f"select {from_clause} limit 1", "events"):
        raise OfframpError(
            Code.EVENTS_INVALID,
            f"events: an event has no {field_name}. "
            "Map it to a non-null value under [events.fields], or skip such rows with events.where.",
        )
