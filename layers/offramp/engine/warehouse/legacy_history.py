"""Evidence about the days that release 0.1.0 exported, which stored no fingerprints.

The first re-check of such a day takes its current events as delivered, unless they outnumber the rows that the past
runs wrote. Then the day was backfilled, and it is exported again whole.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta

from offramp.engine.warehouse.ledger import MAX_DAYS_PER_RUN, to_day_number


@dataclass(frozen=True)
class PastRun:
    """A run that succeeded."""

    days: Sequence[date]
    complete_through: date | None
    rows_by_day: Mapping[date, int]


@dataclass(frozen=True)
class DeliveredCounts:
    """For each day number, an upper bound on the delivered events of all apps."""

    row_counts: Counter[int] = field(default_factory=Counter)
    first_known_day: int | None = None  # runs that are no longer on record exported the earlier days

    def is_exceeded(self, day_number: int, event_count: int) -> bool:
        is_known = self.first_known_day is not None and day_number >= self.first_known_day
        return is_known and event_count > self.row_counts[day_number]


def count_delivered_events(past_runs: Sequence[PastRun], start_day_number: int) -> DeliveredCounts:
    """Sum the rows of `past_runs`. Older runs may have expired or been deleted."""
    row_counts = Counter[int]()
    for run in past_runs:
        row_counts.update({to_day_number(day): row_count for day, row_count in run.rows_by_day.items()})
    oldest_run = min(
        (run for run in past_runs if run.complete_through in run.days),
        key=lambda run: run.complete_through or date.min,
        default=None,
    )
    if oldest_run is None or oldest_run.complete_through is None:
        return DeliveredCounts(row_counts)
    last_day = oldest_run.complete_through
    # An export's first run covers a whole week, or else every day from the start day.
    day_count = min(MAX_DAYS_PER_RUN, to_day_number(last_day) - start_day_number + 1)
    is_first_run = day_count > 0 and {last_day - timedelta(offset) for offset in range(day_count)} == {*oldest_run.days}
    return DeliveredCounts(row_counts, start_day_number if is_first_run else to_day_number(last_day) + 1)
