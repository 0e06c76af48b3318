"""Computes the bar chart of exported events by day."""

from dataclasses import dataclass
from datetime import date, timedelta

from offramp.warehouse_export.overview import WarehouseView

MAX_CHART_DAYS = 30
MIN_CHART_DAYS = 14
_MIN_HEIGHT_PERCENT = 1.5


@dataclass(frozen=True)
class Bar:
    day: date
    row_count: int
    height_percent: float  # relative to the highest bar
    is_complete: bool


def build_bars(warehouse: WarehouseView) -> list[Bar]:
    """Return one bar for each day, or none if no day has events. An hourly export also has one for today."""
    counts, complete_through = warehouse.event_counts, warehouse.complete_through or date.min
    if not (warehouse.start_day and counts):
        return []
    last_day = max(complete_through, *counts)
    day_count = min(MAX_CHART_DAYS, max(MIN_CHART_DAYS, (last_day - warehouse.start_day).days + 1))
    days = [last_day - timedelta(days=offset) for offset in reversed(range(day_count))]
    row_counts = {day: counts.get(day, 0) for day in days}
    if not (max_row_count := max(row_counts.values())):
        return []
    return [
        Bar(day, row_count, _compute_height_percent(row_count, max_row_count), day <= complete_through)
        for day, row_count in row_counts.items()
    ]


def _compute_height_percent(row_count: int, max_row_count: int) -> float:
    return max(_MIN_HEIGHT_PERCENT, round(100 * row_count / max_row_count, 1)) if row_count else 0
