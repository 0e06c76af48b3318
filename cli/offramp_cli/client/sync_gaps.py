"""Tracks the events and erasure notices that a synced directory has missed for good."""

from datetime import date
from itertools import groupby

from offramp_cli.client.sync_directory import SyncState
from offramp_cli.client.warehouse_api import HostedCopy


def record_gap(state: SyncState, hosted: HostedCopy) -> SyncState:
    """Return `state` with the gap that `hosted` reports. The service reports it only until a later run is synced."""
    has_dropped_erasures = state.last_run_id is not None and hosted.dropped_erasure_count > state.dropped_erasure_count
    expired = hosted.expired
    return state.copy_with_changes(
        dropped_erasure_count=hosted.dropped_erasure_count,
        has_gap=state.has_gap or has_dropped_erasures or expired is not None,
        missed_days=sorted({*state.missed_days, *(expired.days if expired else ())}),
        has_unlisted_gap=state.has_unlisted_gap or (expired is not None and not expired.exact),
    )


def describe_gap(state: SyncState) -> str | None:
    if not state.has_gap:
        return None
    if state.missed_days:
        others = ", and possibly earlier days" if state.has_unlisted_gap else ""
        cause = (
            f"runs expired before they were fetched, with the events of {_format_days(state.missed_days)}{others}, "
            "and with any erasure notices"
        )
    else:
        cause = "erasure notices or events are no longer stored, and were never fetched"
    return (
        f"The events in this directory are incomplete, or include erased ones: {cause}. Its tables are not affected. "
        "Ask an admin of the account to remove the export and set it up again, then sync into a new directory. "
        "If you need no events, sync into a new directory with --tables-only."
    )


def _format_days(days: list[date]) -> str:
    """Return the sorted `days` with consecutive ones as a range: 2026-10-01 to 2026-10-07, 2026-10-09."""
    groups = groupby(enumerate(days), key=lambda item: item[1].toordinal() - item[0])
    spans = [[day for _, day in group] for _, group in groups]
    return ", ".join(f"{span[0]} to {span[-1]}" if span[1:] else str(span[0]) for span in spans)
