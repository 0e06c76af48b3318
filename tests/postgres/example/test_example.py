from datetime import timedelta

import psycopg
import pytest

from offramp_cli.example import SMALL, add_events, create_example
from offramp_cli.example.uploads import add_uploads

TABLE_NAMES_QUERY = "select schemaname || '.' || tablename from pg_tables where schemaname in ('public', 'billing')"


def compute_table_checksums(database):
    queries = (
        f"select '{name}', md5(string_agg(t::text, '' order by t::text)) from {name} t"
        for (name,) in database.query_rows(TABLE_NAMES_QUERY)
    )
    return dict(database.query_rows(" union all ".join(queries)))


def test_the_seed_determines_every_row_and_added_events_are_new(example, database):
    create_example(database.dsn, SMALL, today=example.first_day + timedelta(days=SMALL.day_count))
    assert compute_table_checksums(database) == compute_table_checksums(example)
    add_uploads(database.dsn, lambda key, content: None)
    assert None not in compute_table_checksums(database).values()

    add_events(database.dsn, 100, first_day=example.first_day, day_count=2, apps=["added"])
    query = (
        "select count(distinct id), min(occurred_at)::date, max(received_at)::date from events where app_id = 'added'"
    )
    assert database.query_rows(query) == [(100, example.first_day, example.first_day + timedelta(days=1))]


def test_every_foreign_key_is_satisfied(example):
    foreign_keys = example.query_rows(
        "select conrelid::regclass, pg_get_constraintdef(oid) from pg_constraint where contype = 'f'"
    )
    assert len(foreign_keys) > 20
    with example.open_connection() as connection, connection.transaction(force_rollback=True):
        for table, definition in foreign_keys:
            connection.execute(f"alter table {table} add {definition}")


def test_the_export_role_can_neither_write_nor_read_secrets(example):
    with psycopg.connect(example.reader_dsn, autocommit=True) as connection:
        connection.execute("set default_transaction_read_only = off")
        assert connection.execute("select count(*) from tenants").fetchone() == (6,)
        for statement in ("delete from goals", "select * from oauth_tokens"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(statement)
