"""When a full export that has lost its snapshot starts over in a new one."""

from datetime import timedelta

from offramp.postgres.session import MAX_SNAPSHOT_SECONDS

# Before the second and the third attempt. The migration that ended one snapshot often has further statements.
_RESTART_DELAYS_SECONDS = (2, 10)
MAX_ATTEMPTS = len(_RESTART_DELAYS_SECONDS) + 1
# An attempt that lasts this long would exceed the snapshot's age limit again. The margin covers the time between the
# snapshot's creation and the start of the caller's timer.
_MAX_RESTART_AGE = timedelta(seconds=MAX_SNAPSHOT_SECONDS - 30)


def is_restart_allowed(attempt_number: int, snapshot_age: timedelta) -> bool:
    """Return whether attempt `attempt_number`, counted from 1, is discarded if its snapshot is lost now.

    Otherwise it continues in newer snapshots, and the manifest says `consistent: false`.
    """
    return attempt_number < MAX_ATTEMPTS and snapshot_age < _MAX_RESTART_AGE


def allows_page_ranges(attempt_number: int) -> bool:
    """Only the first attempt can start over for any loss of its snapshot, its age included, and still have two left."""
    return attempt_number == 1


def get_restart_delay_seconds(next_attempt_number: int) -> int:
    return _RESTART_DELAYS_SECONDS[next_attempt_number - 2]
