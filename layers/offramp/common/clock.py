"""The current time, and timestamp conversions. Time-dependent code takes a `Clock` or `now` as a parameter."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

Clock = Callable[[], datetime]

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def utc_now() -> datetime:
    return datetime.now(UTC)


def format_timestamp(timestamp: datetime) -> str:
    """Return `timestamp` as the column encoder formats one: ISO 8601 in UTC, without trailing fractional zeros."""
    iso_text = timestamp.astimezone(UTC).replace(tzinfo=None).isoformat(timespec="microseconds")
    return iso_text.rstrip("0").rstrip(".") + "+00:00"


def to_epoch_ms(timestamp: datetime) -> int:
    return (timestamp - EPOCH) // timedelta(milliseconds=1)
