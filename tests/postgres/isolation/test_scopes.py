"""Reversed and polymorphic scopes, accounts of two kinds, and ambiguous table names."""

import json
import subprocess
from datetime import UTC, datetime

import pytest

from offramp.errors import OfframpError
from tests.postgres.isolation.shop import (
    ORDERS_SECTION,
    OTHER_SECTIONS,
    USERS_SECTION,
    build_events_toml,
    read_table_rows,
)
from tests.support.commands import OFFRAMP_EXECUTABLE
from tests.support.drivers import ACCOUNTS_SCHEMA, CATALOG_HEADER, build_table_section, run_full_export


def build_via_section(name, via, *columns, extra_toml=""):
    return build_table_section(name, *columns, where=None, extra_toml=f"via = {json.dumps(via)}\n{extra_toml}")


def test_reversed_scope_is_the_union_of_the_referencing_tables(database):
    database.execute_sql(f"""{ACCOUNTS_SCHEMA}
        create table address (id int primary key); insert into address select generate_series(1, 7);
        create table customer (account_id int, address_id int references address);
        create table staff (account_id int, home int); create table store (account_id int, address_id int);
        insert into customer values (1, 1), (1, 1), (1, null), (2, 4); insert into staff values (1, 2), (2, 5);
        insert into store values (1, 3), (1, 1), (2, 6)""")
    sections = "".join(build_table_section(name, "account_id") for name in ("customer", "staff", "store"))
    via = ["id <- customer", "id <- staff(home)", "id <- store.address_id"]
    export = run_full_export(database.dsn, sections + build_via_section("address", via, "id"))
    assert sorted(row["id"] for row in export.read_json_rows("address")) == [1, 2, 3]
    assert "references" not in export.get_table_entry("address")["fields"][0]


def test_polymorphic_scopes_match_the_type_and_the_id(database):
    database.execute_sql(f"""{ACCOUNTS_SCHEMA}
        create table contacts (id int primary key, account_id int); insert into contacts values (1, 1), (2, 2);
        create table messages (id int primary key, account_id int); insert into messages values (1, 2), (2, 1);
        create table uploads (id int, record_type text, record_id int);
        insert into uploads values (1, 'Contact', 1), (2, 'Message', 1), (3, 'Contact', 2), (4, 'Message', 2);
        create table pages (id int primary key); insert into pages values (1), (2);
        create table pins (account_id int, "targetType" text, "targetId" int);
        insert into pins values (1, 'Page', 1), (1, 'Board', 2), (2, 'Page', 2)""")
    sections = "".join(build_table_section(name, "account_id") for name in ("contacts", "messages", "pins"))
    uploads_via = [f"record_id -> {name.lower()}s when record_type = '{name}'" for name in ("Contact", "Message")]
    pages_via = """id <- pins(targetId) when "targetType" in ('Page', 'Draft')"""
    export = run_full_export(
        database.dsn,
        sections + build_via_section("uploads", uploads_via, "id") + build_via_section("pages", pages_via, "id"),
    )
    assert export.read_json_rows("uploads") == [{"id": 1}, {"id": 4}]
    assert export.read_json_rows("pages") == [{"id": 1}]
    with pytest.raises(OfframpError, match=r"tables\.pages\.via: pins\.targetId is a polymorphic id"):
        run_full_export(database.dsn, sections + build_via_section("pages", "id <- pins(targetId)", "id"))


@pytest.mark.parametrize(
    ("table_name", "via", "expected"),
    [
        ("uploads", "record_id -> orders", "uploads.record_id is a polymorphic id"),
        ("uploads", "record_id -> orders when body <> ''", "uploads.record_id is a polymorphic id"),
        ("uploads", "record_id -> orders when record_type = ", "is not valid SQL"),
        ("uploads", "record_id -> orders when kind = 'Order'", 'column "kind" does not exist'),
        ("notes", "order_no -> orders(no)", "no is not unique in orders"),
        ("notes", "order_no <- orders(no)", "no is not unique in orders"),
        ("notes", "id <- orders", "specify the referencing columns of orders"),
        ("notes", "id <- orders(id) when body = 'ours'", "cannot resolve body"),
        ("notes", "id <- users(last_order_id)", "users is shared"),
    ],
)
def test_unsafe_or_malformed_via_is_rejected(shop, table_name, via, expected):
    sections = ORDERS_SECTION + USERS_SECTION + OTHER_SECTIONS + build_via_section(table_name, via, "body")
    with pytest.raises(OfframpError) as raised:
        read_table_rows(shop, sections, table_name)
    assert expected in raised.value.message


OWNERS_QUERY = """select 'team-' || t.id as id, t.id as team_id, null::int as user_id from teams t
    union all select 'user-' || u.id, null, u.id from users u"""


@pytest.mark.parametrize("is_view", [False, True])
def test_account_is_a_team_or_a_user(database, is_view):
    database.execute_sql(f"""
        create table teams (id int primary key); create table users (id int primary key);
        insert into teams values (1), (2); insert into users values (1), (2);
        create table sites (id int primary key, team_id int references teams, user_id int references users);
        insert into sites values (1, 1, null), (2, null, 1), (3, 2, null), (4, null, 2);
        create table goals (site_id int); insert into goals select id from sites;
        {f"create view owners as {OWNERS_QUERY}" if is_view else ""}""")
    query_line = "" if is_view else f"query = {json.dumps(OWNERS_QUERY)}"
    header = f'[product]\nname = "shop"\n[account]\ntable = "owners"\nkey = "id"\n{query_line}\n'
    sections = (
        build_table_section("owners", "id", where="id = :account")
        + build_via_section("sites", ["team_id -> owners(team_id)", "user_id -> owners(user_id)"], "id")
        + build_via_section("users", "id -> owners(user_id)", "id", extra_toml="shared = true")
        + build_via_section("goals", "site_id -> sites", "site_id")
    )
    for account, site_id in (("team-1", 1), ("user-1", 2)):
        assert read_table_rows(database, sections, "owners", account, header) == [(account,)]
        assert read_table_rows(database, sections, "goals", account, header) == [(site_id,)]


def test_table_with_a_dot_in_its_name_does_not_hide_a_table_of_another_schema(database):
    database.execute_sql(f"""{ACCOUNTS_SCHEMA} create schema a;
        create table a.b as select 1 as account_id, 'in a' as v;
        create table "a.b" as select 1 as account_id, 'dot' as v""")
    export = run_full_export(database.dsn, build_table_section("a.b", "v"))
    assert export.read_json_rows("a.b") == [{"v": "in a"}]
    assert [entry["table"] for entry in export.manifest["excluded"]] == ['public."a.b"']
    export = run_full_export(database.dsn, build_table_section("a.b", "v") + build_table_section('public."a.b"', "v"))
    assert export.read_json_rows('public."a.b"') == [{"v": "dot"}]


@pytest.mark.long
@pytest.mark.parametrize(
    "arguments", [["full"], ["events", "--from", f"{datetime.now(UTC):%F}"]], ids=["full", "events"]
)
def test_export_command_prints_the_remedy_and_writes_no_rows(shop, tmp_path, arguments):
    sql = "(select max(n.body) from notes n where n.order_no = orders.no)"
    (tmp_path / "catalog.toml").write_text(
        CATALOG_HEADER
        + build_table_section("orders", "v", extra_toml=f'fields.v.sql = "{sql}"')
        + build_events_toml(title="(select max(p.email) from profiles p where p.user_id = events.user_id)")
    )
    options = ["--dsn", shop.dsn, "--catalog", "catalog.toml", "--account", "1", "--out", "out"]
    command = [OFFRAMP_EXECUTABLE, "export", *arguments, *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "assertions.unique" in result.stderr
    assert [*tmp_path.rglob("*.zip"), *tmp_path.rglob("*.gz")] == []
