"""Exports through PgBouncer in transaction mode, where a connection has a backend only during a transaction."""

import os
import socket
import subprocess
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from offramp.catalog.loader import parse_catalog
from offramp.common.sizing import DataSize
from offramp.errors import OfframpError
from offramp.postgres import lock_monitor
from offramp.postgres.database import Database
from offramp.postgres.session import SnapshotLostError
from offramp_cli.export.events import export_events
from offramp_cli.export.full import export_full
from tests.support.drivers import (
    CATALOG_HEADER,
    EVENTS_SCHEMA,
    build_events_section,
    build_table_section,
    plan_full_export,
)
from tests.support.exports import read_events, read_full_export
from tests.support.polling import wait_until
from tests.support.programs import require_program

SCHEMA = f"""{EVENTS_SCHEMA}
    create table t as select 1 as account_id, n, timestamp '2026-03-08' as at from generate_series(1, 400) n;"""
TABLE_SECTION = build_table_section("t", "n", "at")
EXPECTED_ROWS = [{"n": n, "at": "2026-03-08T00:00:00+00:00"} for n in range(1, 401)]
SMALL_PART_LIMIT = DataSize(row_count=100, byte_count=2**30)
SETTINGS_QUERY = "select name, setting from pg_settings where name <> 'application_name' order by 1"


@pytest.fixture
def pooled_dsn(postgres, database, tmp_path):
    """The DSN of a PgBouncer that gives each transaction another backend if it can."""
    database.execute_sql(SCHEMA)
    with socket.create_server((postgres.host, 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "pgbouncer.ini").write_text(
        f"[databases]\n* = host={postgres.host} port={postgres.port} "
        f"user={postgres.user} password={postgres.password}\n"
        f"[pgbouncer]\nlisten_addr = {postgres.host}\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        "pool_mode = transaction\nserver_round_robin = 1\n"
    )
    dsn = f"postgresql://{postgres.user}@{postgres.host}:{port}/{database.name}"

    def is_listening():
        with suppress(psycopg.OperationalError), psycopg.connect(dsn):
            return True

    # PgBouncer does not run as root.
    user_options = ["--user=nobody"] if os.geteuid() == 0 else []
    with subprocess.Popen([require_program("pgbouncer"), "-q", *user_options, tmp_path / "pgbouncer.ini"]) as process:
        try:
            wait_until(is_listening)
            yield dsn
        finally:
            process.kill()


def read_sorted_rows(export):
    return sorted(export.read_json_rows("t"), key=lambda row: row["n"])


@pytest.mark.long
def test_commands_export_through_the_pooler(database, pooled_dsn, tmp_path):
    start_time = datetime.now(UTC) - timedelta(days=20)
    database.execute_sql(
        "insert into events select 'web', n, t, t from generate_series(0, 17) n, "
        "lateral (select %s + n * interval '1 day' as t) times",
        [start_time],
    )
    catalog = parse_catalog(CATALOG_HEADER + TABLE_SECTION + build_events_section())
    assert export_full(pooled_dsn, catalog, "1", tmp_path / "full", limit=SMALL_PART_LIMIT).manifest.consistent
    assert read_sorted_rows(read_full_export(tmp_path / "full")) == EXPECTED_ROWS
    export_events(pooled_dsn, catalog, "1", start_time.date(), tmp_path / "events")
    assert sorted(int(row["id"]) for row in read_events(tmp_path / "events")) == list(range(18))


def test_parts_share_the_snapshot_until_its_holder_disconnects(database, pooled_dsn):
    with plan_full_export(pooled_dsn, TABLE_SECTION, limit=SMALL_PART_LIMIT) as driver:
        driver.build_parts(1)
        database.execute_sql("update t set n = -n")
        export = driver.finish_export()
    assert (export.manifest["consistent"], read_sorted_rows(export)) == (True, EXPECTED_ROWS)

    wait_until(
        lambda: not database.query_rows("select from pg_stat_activity where pid = %s", [driver.holder.backend_pid])
    )
    with pytest.raises(SnapshotLostError), driver.database.open_session(driver.plan.snapshot, require_snapshot=True):
        pass


def test_no_setting_or_prepared_statement_passes_between_clients(pooled_dsn):
    with psycopg.connect(pooled_dsn, autocommit=True, prepare_threshold=None) as other_client:
        other_client.execute("set extra_float_digits = -5; set intervalstyle = 'sql_standard'")
        [(backend_pid,)] = other_client.execute("select pg_backend_pid()")
        settings = other_client.execute(SETTINGS_QUERY).fetchall()
        with Database.from_dsn_with_reuse(pooled_dsn).open_session() as session:
            assert session.backend_pid == backend_pid
            for _ in range(10):
                rows = session.query_rows("select pi()::text, interval '1 day'::text", "test")
                assert rows == [("3.141592653589793", "P1D")]
        assert other_client.execute(SETTINGS_QUERY).fetchall() == settings
        assert other_client.execute("select count(*) from pg_prepared_statements").fetchall() == [(0,)]


def test_session_keeps_its_backend_when_it_restarts_its_transaction(pooled_dsn):
    """Otherwise the lock monitor could terminate a backend that has passed to another client."""
    database = Database.from_dsn_with_reuse(pooled_dsn)
    with database.open_session() as session:
        with database.open_session():
            pass  # Leaves an idle backend in the pool.
        backend_pid = session.backend_pid
        session.restart_transaction()
        assert session.query_rows("select pg_backend_pid()", "test") == [(backend_pid,)]


def test_lock_monitor_terminates_only_the_blocking_reader(database, pooled_dsn, monkeypatch):
    monkeypatch.setattr(lock_monitor, "POLL_INTERVAL_SECONDS", 0.1)
    with psycopg.connect(pooled_dsn) as other_client, Database.from_dsn(pooled_dsn).open_session() as session:
        other_client.execute("select from accounts")
        session.connection.execute("select from t")
        database.execute_sql("set lock_timeout = '30s'; alter table t add column later int")
        with pytest.raises(OfframpError, match="was blocking a migration"):
            session.query_rows("select 1", "t")
        assert session.connection.broken
        assert other_client.execute("select 1").fetchall() == [(1,)]
