"""`catalog check` reports a scope or join that passes the analysis, but selects another account's row."""

import pytest

from tests.postgres.catalog_tools.test_data_checks import build_scoped_section, build_section

# The ids are swapped: row 1 is account 2's.
SHOP_SQL = """
create table orders (id int primary key, account_id bigint); insert into orders values (1, 1), (2, 2);
create table notes (id int primary key, account_id bigint, user_id int); insert into notes values (1, 2, 1), (2, 1, 2);
create table lines (id int primary key, order_id int); insert into lines values (1, 2), (2, 1);
"""
EXCLUDED_TOML = '[excluded]\n"*" = "Internal."\n'
PROFILES_SQL = """
create table apps (id text primary key, account_id bigint); insert into apps values ('web', 1), ('ios', 2);
create table events (app_id text, id int, ts timestamptz, received_at timestamptz, user_id text);
insert into events values ('web', 1, '2025-01-01', '2025-01-01', 'u1');
create table profiles (app_id text, user_id text, email text); insert into profiles values ('ios', 'u1', 'a@b');
"""
PROFILES_TOML = """
[events]
query = "select e.*, p.email from events e left join profiles p on p.user_id = e.user_id"
apps = "select a.id from apps a where a.account_id = :account"
fields.email = "email"
[assertions]
unique = ["profiles(user_id)"]
"""


@pytest.mark.parametrize(
    ("name", "columns", "scope", "reference"),
    [
        ("notes", "id account_id user_id", 'where = "user_id = :account"', "account_id -> accounts"),
        ("lines", "id order_id", 'via = "id -> orders"', "order_id -> orders"),
    ],
)
def test_scope_on_the_wrong_column_is_an_error(catalog_project, name, columns, scope, reference):
    other_sections = build_scoped_section("orders", "id") + EXCLUDED_TOML
    [error] = catalog_project.check_catalog(SHOP_SQL, build_section(name, scope, columns) + other_sections).errors
    assert error.startswith(f"tables.{name}: account 1 would get a row that belongs to account 2")
    assert reference in error

    shared_section = build_section(name, f"{scope}\nshared = true", columns)
    assert catalog_project.check_catalog(sections=shared_section + other_sections).errors == []


def test_join_on_the_wrong_key_is_an_error_unless_a_foreign_key_declares_it(catalog_project):
    settings = (
        'where = "account_id = :account"\nfields.v.sql = "(select n.user_id from notes n where n.id = orders.id)"'
    )
    sections = build_section("orders", settings, "id account_id v") + EXCLUDED_TOML
    [error] = catalog_project.check_catalog(SHOP_SQL, sections).errors
    assert error.startswith("tables.orders.fields.v.sql: the join of orders(id) with notes(id) combines rows of two")

    assertion = error.split('"')[1]
    assert (
        catalog_project.check_catalog(sections=f'{sections}[assertions]\nforeign_keys = ["{assertion}"]').errors == []
    )


def test_join_of_events_on_a_column_that_is_unique_by_coincidence_is_an_error(catalog_project):
    [error] = catalog_project.check_catalog(PROFILES_SQL, EXCLUDED_TOML + PROFILES_TOML).errors
    assert error.startswith("events.query: the join of events(user_id) with profiles(user_id) combines rows of two")
    assert "also compare profiles(app_id)" in error

    corrected_toml = PROFILES_TOML.replace("on p.user_id", "on p.app_id = e.app_id and p.user_id")
    assert catalog_project.check_catalog(sections=EXCLUDED_TOML + corrected_toml).errors == []
    same_account_sql = "update apps set account_id = 1"
    assert catalog_project.check_catalog(same_account_sql, EXCLUDED_TOML + PROFILES_TOML).errors == []
