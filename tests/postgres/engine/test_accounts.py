"""Account lookup by id, and the catalog's queries that return ids."""

import pytest

from offramp.catalog.loader import parse_catalog
from offramp.errors import Code, OfframpError
from offramp.postgres.accounts import find_account, find_account_by_untrimmed_id, query_distinct_values
from offramp.postgres.database import Database
from tests.support.drivers import CATALOG_HEADER

CATALOG = parse_catalog(CATALOG_HEADER)


@pytest.fixture
def session(database):
    database.execute_sql(
        "create table accounts (id text primary key); insert into accounts values ('acme'), ('acme '), ('42')"
    )
    with Database.from_dsn(database.dsn).open_session() as session:
        yield session


@pytest.mark.parametrize("account_id", ["acme ", " acme", " 42 "])
def test_id_with_surrounding_white_space_is_rejected(session, account_id):
    with pytest.raises(OfframpError, match="no white space at either end") as raised:
        find_account(session, CATALOG, account_id)
    assert raised.value.code is Code.INVALID_REQUEST


@pytest.mark.parametrize(("untrimmed_id", "expected_id"), [("acme ", "acme "), ("acme", "acme"), (" 42 \n", "42")])
def test_untrimmed_id_is_trimmed_unless_it_matches_an_account(session, untrimmed_id, expected_id):
    assert find_account_by_untrimmed_id(session, CATALOG, untrimmed_id).require_exists().id == expected_id


def test_id_query_must_return_exactly_one_column(session):
    assert query_distinct_values(session, "select id from accounts where id = :account", "42", "events.apps") == ["42"]
    with pytest.raises(OfframpError, match=r"events\.apps: the query returns 2 columns\. Select exactly one"):
        query_distinct_values(session, "select 1, id from accounts where id = :account", "42", "events.apps")
