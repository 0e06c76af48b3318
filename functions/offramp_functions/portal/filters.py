"""Jinja filters that format days, timestamps, sizes and actors."""

from collections.abc import Callable
from datetime import UTC, date, datetime
from itertools import groupby

from offramp.accounts.actors import ActorIdentity, ActorKind
from offramp.accounts.audit import AuditDetails
from offramp.common.formatting import format_count
from offramp.errors import Code

FORMAT_LABELS = {"ndjson": "NDJSON", "parquet": "Parquet"}
_ACTOR_KIND_LABELS = {
    ActorKind.API_TOKEN: "API token",
    ActorKind.EXPORT_KEY: "export key",
    ActorKind.READ_KEY: "read key",
}
_DISPLAYED_DETAIL_KEYS = ("keyName", "file", "table", "destination")
_MAX_LISTED_DAY_RANGES = 3


def format_day(day: date) -> str:
    return f"{day.day} {day:%b %Y}"


def format_time(timestamp: datetime) -> str:
    utc_timestamp = timestamp.astimezone(UTC)
    return f"{format_day(utc_timestamp)}, {utc_timestamp:%H:%M} UTC"


def format_days(days: list[date]) -> str:
    """Return `days` as ranges of consecutive days, or as their count if there are many ranges."""
    groups = groupby(enumerate(sorted(days)), lambda entry: entry[1].toordinal() - entry[0])
    day_ranges = [[day for _, day in group] for _, group in groups]
    if len(day_ranges) > _MAX_LISTED_DAY_RANGES:
        return f"{len(days)} separate days, the latest {format_day(max(days))}"
    return " and ".join(_format_day_range(day_range[0], day_range[-1]) for day_range in day_ranges)


def _format_day_range(first_day: date, last_day: date) -> str:
    if first_day == last_day:
        return format_day(first_day)
    return f"{format_day(first_day).removesuffix(f' {last_day.year}')} to {format_day(last_day)}"


def format_size(byte_count: int) -> str:
    for unit, bytes_per_unit in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if byte_count >= bytes_per_unit:
            return f"{byte_count / bytes_per_unit:.1f} {unit}"
    return format_count(byte_count, "byte")


def format_actor(actor: ActorIdentity, product_name: str) -> str:
    if actor.kind is ActorKind.SCHEDULE:
        return "the schedule"
    if actor.kind is ActorKind.HOST:
        return product_name
    name = actor.name or actor.id
    return f"the {_ACTOR_KIND_LABELS[actor.kind]} “{name}”" if actor.kind in _ACTOR_KIND_LABELS else name


def format_audit_details(details: AuditDetails) -> str:
    """Return a short summary of an audit entry's `details`, or an empty string if none is worth displaying."""
    if details.get("status") == "failed":
        return f"perhaps in part: the run {'was cancelled' if details.get('error') == Code.CANCELLED else 'failed'}"
    if error_code := details.get("error"):
        return "too much data for one ZIP" if error_code == Code.FULL_EXPORT_TOO_LARGE else str(error_code)
    if details.get("recheck"):
        return "re-check"
    if isinstance(row_count := details.get("rows"), int):
        return format_count(row_count, "row")
    if isinstance(paths := details.get("paths"), list):
        return paths[0] if len(paths) == 1 else format_count(len(paths), "file")
    return next((str(details[key]) for key in _DISPLAYED_DETAIL_KEYS if details.get(key)), "")


FILTERS: dict[str, Callable[..., str]] = {
    "format_actor": format_actor,
    "format_audit_details": format_audit_details,
    "format_count": format_count,
    "format_day": format_day,
    "format_days": format_days,
    "format_size": format_size,
    "format_time": format_time,
}
