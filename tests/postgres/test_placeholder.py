"""Binding of the `:account` placeholder, checked against PostgreSQL's parser."""

import pytest

from offramp.catalog.placeholder import bind_account


@pytest.mark.parametrize("account", ["o'brien", "a\\", "'; drop table t; --", "%s {0} :account", "$$"])
def test_account_id_is_bound_as_a_literal_outside_quotes_and_comments(database, account):
    sql = "select :account::text, ':account', $q$:account$q$, E'\\':account', 1 as \":account\" /* :account */"
    rows = database.query_rows(bind_account(sql, account).encode())
    assert rows == [(account, ":account", ":account", "':account", 1)]
