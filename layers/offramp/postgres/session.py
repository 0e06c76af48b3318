"""One read-only transaction on the vendor's database."""

import codecs
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psycopg

from offramp.catalog.quoting import quote_literal
from offramp.errors import Code, OfframpError
from offramp.postgres.errors import translate_error
from offramp.postgres.rewrite_detection import REWRITE_CHECK_QUERY, REWRITE_PRECHECK_QUERY

Row = tuple[Any, ...]
Connection = psycopg.Connection[Row]
T = TypeVar("T")

# An open snapshot delays vacuum, and a Lambda invocation runs for at most 15 minutes.
MAX_SNAPSHOT_SECONDS = 14 * 60
MAX_STATEMENT_SECONDS = 10 * 60
_MAX_READ_ATTEMPTS = 3

# Applied with SET LOCAL, so that no setting persists on a pooled connection.
_SETTINGS = {
    # The text form of values must not depend on the server's or the role's defaults.
    "timezone": "UTC",
    "datestyle": "ISO",
    "intervalstyle": "iso_8601",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "lc_numeric": "C",
    "lc_time": "C",
    "standard_conforming_strings": "on",
    # With this off, a policy that would hide rows raises an error instead.
    "row_security": "off",
    "lock_timeout": "5s",
    "idle_in_transaction_session_timeout": "60s",
    # The query of a crashed worker must end before another worker leases its connection slot.
    "client_connection_check_interval": "1s",
    "tcp_keepalives_idle": "10s",
    "tcp_keepalives_interval": "3s",
    "tcp_keepalives_count": "3",
    "tcp_user_timeout": "20s",
    "max_parallel_workers_per_gather": "0",
    # A scan that joins another one begins in the middle of the table, which changes a view's row_number() over ().
    "synchronize_seqscans": "off",
    "jit": "off",
    "work_mem": "32MB",
}
_BEGIN_SQL = "begin isolation level repeatable read read only"
_SETTINGS_SQL = "; ".join(f"set local {name} = '{value}'" for name, value in _SETTINGS.items())
# Rolling back to a savepoint releases a statement's table locks and preserves the snapshot.
_RELEASE_LOCKS_SQL = "rollback to savepoint unlocked"
_BEGIN_SUBJECT = "Starting a transaction"


def build_database_setting_query(name: str) -> str:
    """Return a query for the value that ALTER DATABASE gave the setting `name`. It has no row if there is none."""
    return (
        "select substr(entry, strpos(entry, '=') + 1) from pg_db_role_setting, unnest(setconfig) entry "
        "where setrole = 0 and setdatabase = (select oid from pg_database where datname = current_database()) "
        f"and entry ilike '{name}=%'"
    )


# lc_monetary determines how many digits of a stored money value are decimals. So it must be the product's, which is the
# database's even if the export's role has another.
_MONETARY_LOCALE_SQL = (
    f"select set_config('lc_monetary', value, true) from ({build_database_setting_query('lc_monetary')}) setting(value)"
)


def build_blocking_query(backend_pid: int) -> str:
    """Return a query that has a row if another backend is waiting for `backend_pid`."""
    return f"select 1 from pg_locks where not granted and {backend_pid} = any(pg_blocking_pids(pid)) limit 1"


class SnapshotLostError(Exception):
    """The snapshot no longer exists, or no longer shows a table as it was."""


class Session:
    """A repeatable-read transaction. It imports `snapshot`, or with `export_snapshot` exports a new one.

    `consistent` is true while every read has used the requested snapshot, or the initial one if none was requested.
    With `require_snapshot`, a read raises SnapshotLostError instead of continuing in a newer snapshot.
    The `subject` parameter of a method identifies what is being read, and is the prefix of its error messages.
    """

    def __init__(
        self,
        connection: Connection,
        snapshot: str | None = None,
        *,
        export_snapshot: bool = False,
        require_snapshot: bool = False,
        statement_timeout_seconds: float = MAX_STATEMENT_SECONDS,
    ) -> None:
        self.connection = connection
        self.consistent = True
        self.terminated_by_monitor = False
        self.snapshot = snapshot
        self.require_snapshot = require_snapshot
        self._export_snapshot = export_snapshot
        self._statement_timeout_seconds = statement_timeout_seconds
        with self._translate_errors(_BEGIN_SUBJECT):
            try:
                self._begin_transaction()
            except psycopg.Error:
                # The error for a snapshot whose holder has exited differs between PostgreSQL versions.
                if snapshot is None or connection.broken:
                    raise
                self.snapshot = None
            if snapshot and self.snapshot != snapshot:
                self._reset_snapshot()

    @property
    def codec(self) -> str:
        """The name of a Python codec whose every character the database can store."""
        name = self.connection.info.parameter_status("server_encoding") or ""
        try:
            return codecs.lookup(name.replace("SQL_ASCII", "UTF8").replace("WIN", "cp").replace("KOI8", "koi8_")).name
        except LookupError:
            return "ascii"

    def query_rows(self, sql: str, subject: str) -> list[Row]:
        """Return the rows of `sql`, a query on the vendor's tables, through `run_read`."""
        return self.run_read(lambda: self._execute_sql(sql).fetchall(), subject)

    def run_read(self, action: Callable[[], T], subject: str) -> T:
        """Return the result of `action`. Retries in a new snapshot if a table it read was rewritten after this one."""
        with self._translate_errors(subject):
            for _ in range(_MAX_READ_ATTEMPTS):
                result = action()
                if not self._execute_sql(REWRITE_PRECHECK_QUERY).rowcount:
                    self._execute_sql(_RELEASE_LOCKS_SQL)
                    return result
                cursor = self._execute_sql(f"{REWRITE_CHECK_QUERY}; {_RELEASE_LOCKS_SQL}")
                [(was_rewritten, has_foreign_table)] = cursor.fetchall()
                if not was_rewritten:
                    self.consistent &= not has_foreign_table
                    return result
                self._reset_snapshot()
        raise OfframpError(
            Code.DATABASE_BUSY,
            f"{subject}: the table was rewritten during each of {_MAX_READ_ATTEMPTS} read attempts. "
            "Try again when the migration has finished.",
        )

    def query_metadata(self, sql: str, subject: str = "Reading the schema") -> list[Row]:
        """Return the rows of `sql`, a query on system catalogs or functions, without checking for rewrites."""
        with self._translate_errors(subject):
            return self._execute_sql(f"{sql}\n; {_RELEASE_LOCKS_SQL}").fetchall()

    def query_result_types(self, sql: str, subject: str, *, keep_locks: bool = False) -> list[int]:
        """Return the type OID of each column of `sql`, reading no row. `keep_locks` retains its table locks."""
        return [column.type_code for column in self.query_result_columns(sql, subject, keep_locks=keep_locks)]

    def query_result_columns(self, sql: str, subject: str, *, keep_locks: bool = False) -> list[psycopg.Column]:
        """Return the description of each column of `sql`, reading no row. `keep_locks` retains its table locks."""
        with self._translate_errors(subject, no_rows_read=True):
            cursor = self._execute_sql(f"{sql} limit 0" + ("" if keep_locks else f"; {_RELEASE_LOCKS_SQL}"))
            return cursor.description or []

    def can_hold_snapshot(self) -> bool:
        """Return whether the exported snapshot is still valid, is within MAX_SNAPSHOT_SECONDS and blocks no backend.

        A snapshot blocks without any table lock, because CREATE INDEX CONCURRENTLY waits for older snapshots.
        """
        expiry_query = f"select 1 where clock_timestamp() > now() + interval '{MAX_SNAPSHOT_SECONDS} seconds'"
        blocking_query = build_blocking_query(self.backend_pid)
        try:
            return not self._execute_sql(f"({expiry_query}) union all ({blocking_query})").fetchall()
        except psycopg.Error:
            return False

    def restart_transaction(self) -> None:
        """Begin a new transaction with a current snapshot. Does not change `consistent`."""
        with self._translate_errors(_BEGIN_SUBJECT):
            self.snapshot = None
            # In one message with BEGIN, so that a transaction pooler cannot pass the backend to another client while
            # the lock monitor still watches its pid.
            self._begin_transaction(preceding_sql="rollback;")

    def _begin_transaction(self, preceding_sql: str = "") -> None:
        # A restarted server reuses snapshot names, so `snapshot` is the name plus a hash of the visible transactions.
        name_literal = self.snapshot and quote_literal(self.snapshot.partition(" ")[0])
        import_sql = f"set transaction snapshot {name_literal};" if name_literal else ""
        name_sql = "pg_export_snapshot()" if self._export_snapshot else name_literal or "null"
        cursor = self._execute_sql(
            f"{preceding_sql} {_BEGIN_SQL}; {import_sql} {_SETTINGS_SQL}; {_MONETARY_LOCALE_SQL}; "
            f"set local statement_timeout = '{self._statement_timeout_seconds}s'; "
            f"select pg_backend_pid(), {name_sql} || ' ' || hashtextextended(pg_current_snapshot()::text, 0); "
            "savepoint unlocked"
        )
        self.backend_pid: int
        [(self.backend_pid, self.snapshot)] = cursor.set_result(-2).fetchall()

    def _reset_snapshot(self) -> None:
        if self.require_snapshot:
            raise SnapshotLostError
        self.consistent = False
        self.restart_transaction()

    def _execute_sql(self, sql: str) -> psycopg.Cursor[Row]:
        return self.connection.execute(sql.encode())

    @contextmanager
    def _translate_errors(self, subject: str, *, no_rows_read: bool = False) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            if self.terminated_by_monitor:
                raise OfframpError(
                    Code.DATABASE_BUSY,
                    f"{subject}: the read was terminated because it was blocking a migration. Try again.",
                ) from None
            if self.connection.info.transaction_status is psycopg.pq.TransactionStatus.INERROR:
                with suppress(psycopg.Error):
                    self._execute_sql(_RELEASE_LOCKS_SQL)
            raise translate_error(error, subject, no_rows_read=no_rows_read) from None
