"""An error about a DSN names its cause, and contains no part of the password."""

import pytest

from offramp.errors import Code, OfframpError
from offramp.postgres.dsn import parse_dsn


@pytest.mark.parametrize(
    ("dsn", "expected"),
    [
        ("postgresql://user:hunter@secret@127.0.0.1/db", "@ as %40"),
        ("postgresql://user:hunter/secret@127.0.0.1/db", "/ as %2F"),
        ("postgresql://user:hunter@x/secret@127.0.0.1/db", "@ as %40"),
        ("postgresql://user:hunter@x?secret=1@127.0.0.1/db", "@ as %40"),
        ("postgresql://user:hunter?a=b@secret@127.0.0.1/db", "@ as %40"),
        ("postgresql://me@server:hunter@127.0.0.1/db", "@ as %40"),
        ("postgresql://user:hunter%secret@127.0.0.1/db", "% as %25"),
        ("postgresql://user:hunter%ff@127.0.0.1/db", "% as %25"),
        ("postgresql+psycopg://user:hunter@127.0.0.1/db?sslmode=require", "write it as postgresql://"),
        ("postgresql://user:hunter@127.0.0.1/db?sslmode=require&schema=public", "the parameter schema,"),
        ("host=127.0.0.1 password='hunter' pgbouncer=true", "the parameter pgbouncer,"),
        ("host=127.0.0.1 password=hunter secret=1", "directly after the password"),
        ("postgresql://127.0.0.1/db?password=hunter&secret=1", "directly after the password"),
        ("host=127.0.0.1 password=hunter secret", "malformed"),
    ],
)
def test_error_names_the_cause_without_the_password(dsn, expected):
    with pytest.raises(OfframpError, match=expected) as raised:
        parse_dsn(dsn)
    assert raised.value.code is Code.INVALID_REQUEST
    assert "hunter" not in raised.value.message
    assert "secret" not in raised.value.message


@pytest.mark.parametrize(
    "dsn",
    [
        " postgresql://me%40server:a%40b@127.0.0.1/d%40b\n",
        "postgresql://127.0.0.1/d%40b?user=me@server&password=a@b",
        "host=127.0.0.1 dbname=d@b user=me@server password=a@b",
    ],
)
def test_unambiguous_at_sign_is_accepted(dsn):
    assert parse_dsn(dsn) == {"host": "127.0.0.1", "dbname": "d@b", "user": "me@server", "password": "a@b"}
