"""Ids of jobs, runs and audit log entries."""

import secrets
from datetime import datetime

ID_PATTERN = r"^\d{8}T\d{9}Z-[0-9a-f]{12}$"


def generate_id(now: datetime) -> str:
    """Return a unique id that sorts by `now` and is valid in a file name and a Step Functions execution name."""
    return f"{build_id_prefix(now)}-{secrets.token_hex(6)}"


def build_id_prefix(timestamp: datetime) -> str:
    """Return a string that sorts before every id generated at or after `timestamp`, and after all earlier ones."""
    return f"{timestamp:%Y%m%dT%H%M%S}{timestamp.microsecond // 1000:03}Z"
