"""Terminating sessions that block a migration.

While a migration waits for a reader's lock, every later query on that table queues behind it. A busy connection cannot
query the lock queue itself, so a second connection polls it and terminates the reader.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from offramp.common.timers import run_periodically
from offramp.postgres.session import Connection, Session, build_blocking_query

POLL_INTERVAL_SECONDS = 2.0


@contextmanager
def terminate_if_blocking(
    session: Session, connection_factory: Callable[[], AbstractContextManager[Connection]]
) -> Iterator[None]:
    """Terminate the backend of `session` if it blocks another one. Each poll connects with `connection_factory`."""

    def poll_lock_queue() -> None:
        # The next poll retries a failed one. Any exception is ignored, because connecting can also fail in AWS.
        with suppress(Exception), connection_factory() as connection:
            if connection.execute(build_blocking_query(session.backend_pid).encode()).fetchall():
                session.terminated_by_monitor = True
                connection.execute("select pg_terminate_backend(%s)", [session.backend_pid])

    with run_periodically(poll_lock_queue, POLL_INTERVAL_SECONDS):
        yield


@contextmanager
def hold_snapshot(holder: Session) -> Iterator[None]:
    """Keep the exported snapshot of `holder` alive. Closes its connection once it is too old or blocks a backend."""

    def poll_holder() -> None:
        if not holder.can_hold_snapshot():
            holder.connection.close()

    with run_periodically(poll_holder, POLL_INTERVAL_SECONDS / 2):
        yield
