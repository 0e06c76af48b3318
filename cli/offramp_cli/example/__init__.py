"""Acme, a fictional web-analytics and attribution service: its schema, its catalog, and seeded data.

| Account  | Plan       | Region | Note                                           |
|----------|------------|--------|------------------------------------------------|
| bikeshop | agency     | eu     | the large one: three apps, two parts at `DEMO` |
| bakery   | pro        | eu     | shares a member with bikeshop                  |
| florist  | free       | eu     | has no warehouse export                        |
| airline  | enterprise | us     | belongs to another data region                 |
| bookshop | pro        | eu     | closed 10 days ago                             |
| kiosk    | pro        | eu     | closed 45 days ago                             |
"""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo

_PACKAGE_DIRECTORY = Path(__file__).parent
CATALOG = _PACKAGE_DIRECTORY / "catalog.toml"
ACCOUNT = "bikeshop"
APPS = ("bikeshop-web", "bikeshop-ios", "bikeshop-android")
OTHER_APPS = ("bakery-web", "florist-web", "airline-web", "airline-ios")
DATA_REGION = "eu"
# Text that occurs only in values that must never be exported: hashes, tokens, replays and IP addresses.
PRIVATE_MARKERS = ("SECRET-", "203.0.113.")
DAY_MS = 86_400_000


@dataclass(frozen=True)
class ExampleSize:
    """The size of the large account. `row_count` excludes the events, which span the `day_count` days before today."""

    row_count: int
    event_count: int
    day_count: int


DEMO = ExampleSize(row_count=230_000, event_count=40_000, day_count=7)
SMALL = ExampleSize(row_count=2_000, event_count=1_500, day_count=10)


@dataclass(frozen=True)
class Example:
    """A loaded example, and the read-only role that exports it."""

    dsn: str
    user: str
    password: str
    first_day: date
    owner_dsn: str


def create_example(dsn: str, size: ExampleSize = DEMO, *, seed: int = 1, today: date | None = None) -> Example:
    """Populate the empty database at `dsn`, as a superuser. The rows depend only on `size`, `seed` and `today`."""
    today = today or datetime.now(UTC).date()
    first_day = today - timedelta(days=size.day_count)
    with _open_seeded_connection(dsn, seed) as connection:
        connection.execute(
            "select set_config('example.rows', %s, false), set_config('example.today', %s, false)",
            [str(size.row_count), today.isoformat()],
        )
        connection.execute(_read_script("schema.sql"))
        # Checking foreign keys row by row would take longer than generating the rows.
        connection.execute("set session_replication_role = replica")
        connection.execute(_read_script("records.sql"))
        _insert_events(connection, size.event_count, APPS, first_day, size.day_count, seed)
        _insert_events(connection, size.event_count // 4, OTHER_APPS, first_day, size.day_count, seed)
        user, password = f"{connection.info.dbname}_reader", secrets.token_hex(12)
        _create_reader_role(connection, user, password)
        connection.execute("analyze")
    return Example(make_conninfo(dsn, user=user, password=password), user, password, first_day, dsn)


def add_events(
    dsn: str, event_count: int, *, first_day: date, day_count: int, apps: Sequence[str] = APPS, seed: int = 1
) -> None:
    """Add `event_count` events with new ids to a loaded example. About 2% are replays, which are not exported."""
    with _open_seeded_connection(dsn, seed) as connection:
        _insert_events(connection, event_count, apps, first_day, day_count, seed)
        connection.execute("analyze events")


def change_records(dsn: str) -> None:
    """Update some of ACCOUNT's identities, and delete some of its order lines."""
    with psycopg.connect(dsn) as connection:
        connection.execute(_read_script("changes.sql"))


@contextmanager
def _open_seeded_connection(dsn: str, seed: int) -> Iterator[psycopg.Connection[Any]]:
    with psycopg.connect(dsn, client_encoding="UTF8", options="-c timezone=UTC -c jit=off") as connection:
        connection.execute("select setseed(sin(%s))", [seed])
        connection.execute(_read_script("random.sql"))
        yield connection


def _insert_events(
    connection: psycopg.Connection[Any],
    event_count: int,
    apps: Sequence[str],
    first_day: date,
    day_count: int,
    seed: int,
) -> None:
    from_ms = (first_day - date(1970, 1, 1)).days * DAY_MS
    duration_ms = day_count * DAY_MS
    window = {"from_ms": from_ms, "until_ms": from_ms + duration_ms, "step_ms": duration_ms / max(event_count, 1)}
    connection.execute(_read_script("events.sql"), {"count": event_count, "apps": list(apps), "seed": seed, **window})


def _create_reader_role(connection: psycopg.Connection[Any], user: str, password: str) -> None:
    statements = sql.SQL(
        "create role {role} login password {password};"
        "alter role {role} set default_transaction_read_only = on;"
        "grant usage on schema billing to {role};"
        "grant select on all tables in schema public, billing to {role};"
        "revoke select on tenant_secrets, oauth_tokens, event_queue from {role}"
    )
    connection.execute(statements.format(role=sql.Identifier(user), password=password))


def _read_script(name: str) -> bytes:
    return (_PACKAGE_DIRECTORY / name).read_bytes()
