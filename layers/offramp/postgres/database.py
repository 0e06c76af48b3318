"""Connections to the vendor's database."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import psycopg

from offramp.errors import Code, OfframpError
from offramp.postgres.dsn import parse_dsn
from offramp.postgres.lock_monitor import terminate_if_blocking
from offramp.postgres.session import MAX_STATEMENT_SECONDS, Connection, Session

ConnectionFactory = Callable[[], AbstractContextManager[Connection]]

_DEFAULT_PARAMETERS = {
    "application_name": "offramp",
    "connect_timeout": 10,
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
}


def open_connection(dsn: str = "", **parameters: Any) -> Connection:
    """Open an autocommit connection to `dsn`. The libpq `parameters` override those in `dsn`."""
    options: dict[str, Any] = _DEFAULT_PARAMETERS | parse_dsn(dsn) | parameters | {"client_encoding": "UTF8"}
    try:
        return psycopg.connect(autocommit=True, prepare_threshold=None, **options)
    except psycopg.Error as error:
        cause = " ".join(str(error).splitlines()[0].removeprefix("connection failed:").split())
        raise OfframpError(Code.DATABASE_UNAVAILABLE, f"Cannot connect to the database: {cause}") from None


@dataclass(frozen=True)
class Database:
    """Opens sessions. Without `monitor_connection_factory`, they run without the lock monitor."""

    connection_factory: ConnectionFactory
    monitor_connection_factory: ConnectionFactory | None = None
    statement_timeout_seconds: float = MAX_STATEMENT_SECONDS
    # Called at the end of each `open_session` block that raised no error. It raises to reject what was read.
    validate_session: Callable[[Session], None] | None = None

    @classmethod
    def from_dsn(cls, dsn: str) -> Self:
        """Return a database that opens a new connection to `dsn` for each session."""

        def create_connection() -> AbstractContextManager[Connection]:
            return closing(open_connection(dsn))

        return cls(create_connection, create_connection)

    @classmethod
    def from_dsn_with_reuse(cls, dsn: str) -> Self:
        """Return a database that reuses connections to `dsn`: connecting costs more than reading a small file."""
        idle_connections: list[Connection] = []

        @contextmanager
        def acquire_connection() -> Iterator[Connection]:
            with ExitStack() as stack:
                connection = idle_connections.pop() if idle_connections else open_connection(dsn)
                stack.enter_context(closing(connection))
                yield connection
                with suppress(psycopg.Error):
                    connection.execute("rollback")
                    idle_connections.append(connection)
                    stack.pop_all()

        return cls(acquire_connection, cls.from_dsn(dsn).connection_factory)

    @contextmanager
    def open_session(self, snapshot: str | None = None, *, require_snapshot: bool = False) -> Iterator[Session]:
        """Open a read-only transaction, in `snapshot` if that still exists. The lock monitor can terminate it.

        With `require_snapshot`, losing the snapshot raises SnapshotLostError.
        """
        with self.connection_factory() as connection, ExitStack() as stack:
            stack.callback(_cancel_active_query, connection)
            session = Session(
                connection,
                snapshot,
                require_snapshot=require_snapshot,
                statement_timeout_seconds=self.statement_timeout_seconds,
            )
            if self.monitor_connection_factory:
                stack.enter_context(terminate_if_blocking(session, self.monitor_connection_factory))
            yield session
            if self.validate_session:
                self.validate_session(session)

    @contextmanager
    def open_snapshot_holder(self) -> Iterator[Session]:
        """Open a session whose `snapshot` other sessions can import. It reads no table, so it holds no table lock."""
        with self.connection_factory() as connection:
            yield Session(connection, export_snapshot=True)


def _cancel_active_query(connection: Connection) -> None:
    """Cancel a running query, because the server detects a closed connection only when it next sends data."""
    if connection.info.transaction_status is psycopg.pq.TransactionStatus.ACTIVE:
        with suppress(psycopg.Error):
            connection.cancel_safe(timeout=2)
