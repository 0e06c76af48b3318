"""The portal's chart of events by day."""

from datetime import date, timedelta
from types import SimpleNamespace

from offramp.warehouse_export.event_counts import add_event_counts
from offramp_functions.portal.chart import build_bars

LAST_DAY = date(2026, 3, 31)


def subtract_days(day_count):
    return LAST_DAY - timedelta(days=day_count)


def build_chart(rows_by_day_of_runs, complete_through=LAST_DAY):
    counts = {}
    for rows_by_day in rows_by_day_of_runs:
        counts = add_event_counts(counts, rows_by_day)
    return build_bars(
        SimpleNamespace(start_day=date(2025, 1, 1), complete_through=complete_through, event_counts=counts)
    )


def test_late_events_count_for_their_event_day_and_small_bars_have_a_minimum_height():
    bars = build_chart([{subtract_days(2): 9500, subtract_days(40): 10**9}, {LAST_DAY: 1, subtract_days(2): 500}])
    assert len(bars) == 30
    assert [(bar.row_count, bar.height_percent) for bar in bars[-3:]] == [(10_000, 100), (0, 0), (1, 1.5)]


def test_chart_is_empty_without_rows():
    assert build_chart([{}]) == []
    assert build_chart([{subtract_days(30): 1}]) == []


def test_chart_of_hourly_runs_has_thirty_days_and_ends_with_the_incomplete_one():
    runs = [{subtract_days(hour // 24): 1} for hour in reversed(range(40 * 24))]
    bars = build_chart(runs, complete_through=subtract_days(1))
    assert [(bar.row_count, bar.is_complete) for bar in bars] == [(24, True)] * 29 + [(24, False)]
