"""The number of events that an export has delivered for each recent day."""

from collections import Counter
from collections.abc import Mapping
from datetime import date, timedelta

from offramp.aws.record_store import RecordStore
from offramp.executions.models import Run
from offramp.warehouse_export.models import WarehouseConfig

COUNTED_DAYS = 31
# Release 0.1.0 ran daily and on request, so this many runs cover COUNTED_DAYS.
_MAX_LEGACY_RUNS = 60


def get_event_counts(records: RecordStore, config: WarehouseConfig) -> dict[date, int]:
    """Return the counts since the export last began from its start day."""
    if config.ledger_key is None:
        return {}
    if config.event_counts is not None:
        return config.event_counts
    # Release 0.1.0 stored the counts only in each run.
    runs = records.query_records(Run, config.account, newest_first=True, limit=_MAX_LEGACY_RUNS)
    since = config.restarted_at
    return add_event_counts(*(run.rows_by_day for run in runs if since is None or run.created_at >= since))


def add_event_counts(*counts: Mapping[date, int]) -> dict[date, int]:
    """Return the sum of `counts`, for the COUNTED_DAYS days through the last one that has events."""
    totals = sum(map(Counter, counts), Counter[date]())
    return {day: totals[day] for day in sorted(totals) if day > max(totals) - timedelta(days=COUNTED_DAYS)}
