"""Which events a run looks for. No database access.

An hourly export treats today as an exported day, so its later events are found like any late event: by their checksum
windows. Most of its runs compare only the windows since the previous run. The day's first run after DAILY_RUN_HOUR_UTC
compares all windows since the late-commit cutoff, as every daily run does, and only such a run advances the cutoff.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta
from enum import Enum, auto

from offramp.common.clock import to_epoch_ms
from offramp.common.deployment import DAILY_RUN_HOUR_UTC
from offramp.engine.warehouse.ledger import HourlyProgress, to_day_number

# For transactions that were in progress during the previous run. It is a multiple of CHECKSUM_WINDOW_MS.
_LOOKBACK_MARGIN_MS = 5 * 60_000


class Coverage(Enum):
    COMPLETE_DAYS = auto()
    THROUGH_NOW = auto()
    # Like THROUGH_NOW, but it omits late commits and the re-check if an earlier run of the day has looked for them.
    INCREMENTAL = auto()

    def get_last_day_number(self, now: datetime) -> int:
        return to_day_number(now.date()) - (self is Coverage.COMPLETE_DAYS)


def get_last_daily_start(now: datetime) -> datetime:
    """Return the latest time at or before `now` whose hour is DAILY_RUN_HOUR_UTC."""
    start = now.replace(hour=DAILY_RUN_HOUR_UTC, minute=0, second=0, microsecond=0)
    return start if start <= now else start - timedelta(days=1)


def find_lookback_ms(coverage: Coverage, progress: HourlyProgress | None, now: datetime) -> int | None:
    """Return the `received_at` from which an incremental run compares windows, or None if it must compare all."""
    if coverage is Coverage.INCREMENTAL and progress and progress.compared_at >= get_last_daily_start(now):
        return progress.newest_window_ms - _LOOKBACK_MARGIN_MS
    return None


def find_newest_window_ms(window_starts_ms: Iterable[int], now: datetime) -> int:
    """Return the last of `window_starts_ms` that is not in the future, or 0.

    The next run looks back from there and not from `now`, so that it also works behind a delayed ingestion queue.
    """
    now_ms = to_epoch_ms(now)
    return max((start_ms for start_ms in window_starts_ms if start_ms <= now_ms), default=0)
