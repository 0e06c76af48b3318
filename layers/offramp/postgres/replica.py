"""The replay progress of a read replica."""

from datetime import UTC, datetime

from offramp.errors import Code, OfframpError
from offramp.postgres.session import Session

# The last replayed commit time does not advance while the primary is idle. The time of the WAL receiver's last message
# does, but only a role with pg_read_all_stats can read it.
_REPLAY_TIME_QUERY = """
select greatest(pg_last_xact_replay_timestamp(),
                (select last_msg_send_time from pg_stat_wal_receiver where latest_end_lsn <= pg_last_wal_replay_lsn()))
"""
# Aurora has none of these functions, and restarts a reader that lags by a minute.
_AURORA_REPLAY_TIME_QUERY = "select now() - interval '2 minutes'"


def query_replay_time(session: Session) -> datetime | None:
    """Return a time before which every commit is visible to later reads in `session`, or None on a primary.

    On a replica this moves `session` to a new snapshot, so call it before reading.
    """
    [(is_replica, is_aurora)] = session.query_metadata(
        "select pg_is_in_recovery(), to_regproc('aurora_version') is not null"
    )
    if not is_replica:
        return None
    [(replay_time,)] = session.query_metadata(_AURORA_REPLAY_TIME_QUERY if is_aurora else _REPLAY_TIME_QUERY)
    session.restart_transaction()
    return replay_time or datetime.fromtimestamp(0, UTC)


def require_erasure_replayed(replayed_up_to: datetime | None, erased_at: datetime | None) -> None:
    """Raise REPLICA_LAGGING if `replayed_up_to` is before `erased_at`. Does nothing if either is None."""
    if replayed_up_to and erased_at and replayed_up_to < erased_at:
        raise OfframpError(
            Code.REPLICA_LAGGING, "The database replica has not yet replayed the latest erasure. Try again later."
        )
