"""Summarizes the last day of runs, which an hourly export spreads over several pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from offramp.common.ids import build_id_prefix
from offramp.errors import Code
from offramp.executions.models import Status
from offramp.warehouse_export.runs import RunView

# A day of hourly runs, with the daily one and some that were requested.
MAX_SUMMARIZED_RUNS = 40
_DAY = timedelta(days=1)


@dataclass(frozen=True)
class RunSummary:
    succeeded_count: int
    failed_count: int
    last_failure_cursor: str | None  # of the page that begins with the newest failed run


def summarize_last_day(newest_runs: Sequence[RunView], now: datetime) -> RunSummary:
    """`newest_runs` are newest first. A cancelled run does not count as failed."""
    runs = [run for run in newest_runs if run.created_at > now - _DAY]
    failed_runs = [
        run for run in runs if run.status is Status.FAILED and run.error and run.error.code != Code.CANCELLED
    ]
    return RunSummary(
        succeeded_count=sum(run.status is Status.SUCCEEDED for run in runs),
        failed_count=len(failed_runs),
        last_failure_cursor=_build_cursor(failed_runs[0].created_at) if failed_runs else None,
    )


def build_previous_day_cursor(run: RunView) -> str:
    """Return the cursor of the page that begins one day before `run`."""
    return _build_cursor(run.created_at - _DAY)


def _build_cursor(timestamp: datetime) -> str:
    """Return an id that sorts after those of all runs created through `timestamp`."""
    return f"{build_id_prefix(timestamp)}-{'f' * 12}"
