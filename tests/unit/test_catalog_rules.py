"""Catalog validation that needs no database: the TOML structure and the isolation rules."""

import pytest

from offramp.catalog.diagnostics import CatalogError
from offramp.catalog.loader import load_catalog, parse_catalog
from tests.support.drivers import CATALOG_HEADER, build_events_section, build_table_section


def get_error_message(text):
    """Return the one-line message with which `parse_catalog` rejects `text`."""
    with pytest.raises(CatalogError) as error_info:
        parse_catalog(text, "my.toml")
    assert "\n" not in error_info.value.message
    return error_info.value.message


@pytest.mark.parametrize(
    "where",
    [
        "account_id = :account",
        ":account = account_id -- the owner",
        "account_id = :ACCOUNT::int and deleted_at is null;",
        "(buyer = :account or seller = :account) and (a or b)",
        ":account in (buyer, seller)",
        ":account = any(readers)",
        "readers @> array[:account::int]",
        "settings ->> 'account' = :account",
        "site_id in (select s.id from sites s where s.account_id = :account)",
        "site_id = any(select s.id from sites s join orgs o on o.id = s.org_id and o.account_id = :account)",
        "site_id = any(array(select s.id from sites s where s.account_id = :account))",
        "org_id = (select a.org_id from accounts a where a.id = :account)",
        "exists (select 1 from sites s where s.id = t.site_id and s.account_id = :account)",
        "(select s.account_id from sites s where s.id = t.site_id) = :account",
        "(kind, owner) in (select 'site', s.id from sites s where s.account_id = :account)",
        "id in (select a.x from a where a.account_id = :account union select b.x from b where b.account_id = :account)",
        "id in (select f.id from rows_of(:account) f)",
        "id in (with recursive tree as (select f.id from folders f where f.account_id = :account "
        "union all select c.id from folders c join tree on c.parent = tree.id) select tree.id from tree)",
        ":account in (select m.account_id from m where m.user_id = t.id)",
        "account_id = coalesce((select a.parent_id from accounts a where a.id = :account), :account)",
        "site_id in (select s.id from sites s, orgs o where o.id = s.org_id and o.account_id = :account)",
        "site_id in (select s.id from sites s join orgs o using (org_id) where o.account_id = :account)",
        "site_id in (select s.id from (sites s join orgs o on o.id = s.org_id) where o.account_id = :account)",
        "site_id in (select s.id from sites s left join o on o.id = s.o left join p on p.id = o.p where p.a ="
        " :account)",
        "site_id in (select s.id from o left join sites s on s.o = o.id where o.account_id = :account)",
        "site_id in (select s.id from sites s left join o on o.id = s.o and o.a = :account where o.id is not null)",
        "id in (select x.id from x left join a on a.id = x.a left join b on b.id = x.b where a.t = :account "
        "or b.t = :account)",
        "id in (select x.id from x join a on a.id = x.buyer or a.id = x.seller where a.t = :account)",
        "site_id in (with scoped as (select o.id from o where o.a = :account) select s.id from sites s join "
        "scoped on scoped.id = s.o)",
        "site_id in (with sites as (select * from sites s where s.a = :account) select sites.id from sites)",
        "site_id in (select x.id from (select s.id from sites s where s.a = :account) x)",
        "site_id in (select x.id from (select * from sites) x where x.a = :account)",
        "id in (select u.id from sites s cross join lateral unnest(s.ids) u(id) where s.a = :account)",
        "id in (select u.id from s, lateral (select p.id from p where p.s = s.id limit 5) u where s.a = :account)",
        "id in (select c.id from accounts c join accounts p on c.lft between p.lft and p.rgt where p.id = :account)",
        "id in (select c.id from accounts c join accounts p on c.path <@ p.path where p.id = :account)",
        "id in (select :account::int union select a.id from accounts a where a.parent_id = :account)",
        "id in ((select a.x from a where a.t = :account) except (select b.x from b))",
        "id in (with recursive sub(id) as (values (:account::int) union select a.id from accounts a, sub "
        "where a.parent = sub.id) select sub.id from sub)",
        "exists (select from s join o on o.id = s.o where s.id = t.s and o.a = :account)",
        "exists (select from s where s.id = t.s and exists (select from o where o.id = s.o and o.a = :account))",
        "exists (select from s where s.a = :account and (s.id = t.origin or s.id = t.target))",
        "exists (select from jsonb_array_elements(t.readers) r where r.value ->> 'id' = :account)",
        "exists (with recursive up as (select f.parent, f.a from f where f.id = t.f union all select "
        "p.parent, p.a from f p join up on p.id = up.parent) select from up where up.a = :account)",
        "can_read(id, :account)",
    ],
)
def test_account_scoped_condition_is_accepted(where):
    assert parse_catalog(CATALOG_HEADER + build_table_section("t", "id", where=where)).tables[
        "t"
    ].where == where.rstrip(";")


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("true", "has no :account placeholder"),
        ("account_id = ':account'", "has no :account placeholder"),
        ("account_id = 1 -- :account", "has no :account placeholder"),
        ("account_id = :acount", "placeholder other than :account"),
        ("account_id = $1", "placeholder other than :account"),
        ("account_id = :account or is_public", "every side of an OR"),
        ("account_id = :account and a or b", "every side of an OR"),
        ("account_id <> :account", "can match rows of any account"),
        ("account_id >= :account", "can match rows of any account"),
        ("not account_id = :account", "can match rows of any account"),
        (":account = :account", "can match rows of any account"),
        (":account is not null", "can match rows of any account"),
        ("account_id in (:account, 0)", "can match rows of any account"),
        ("coalesce(account_id, :account) = :account", "can match rows of any account"),
        ("site_id not in (select s.id from sites s where s.account_id = :account)", "can match rows of any account"),
        ("exists (select 1 from sites s where s.account_id = :account)", "can match rows of any account"),
        ("site_id in (select t.site_id from sites s where s.account_id = :account)", "can match rows of any account"),
        ("site_id in (select s.id from sites s left join o on o.account_id = :account)", "can match rows of any"),
        ("id in (select a.x from a where a.account_id = :account union select b.x from b)", "can match rows of any"),
        ("site_id in (select site_id from sites where account_id = :account)", "site_id in a subquery has no table"),
        ("account_id = :account) or (true", "is not valid SQL"),
        ("account_id = :account; select 1", "a single SQL expression or query"),
        ("account_id = :account and name = 'open", "a quote or comment is unterminated"),
        ("(" * 2000 + "account_id = :account" + ")" * 2000, "is not valid SQL"),
    ],
    ids=lambda value: value[:60],
)
def test_unsafe_or_malformed_condition_is_rejected(where, expected):
    message = get_error_message(CATALOG_HEADER + build_table_section("t", "id", where=where))
    assert message.startswith("my.toml: tables.t.where: ")
    assert expected in message


@pytest.mark.parametrize(
    "where",
    [
        ":account in (select s.account_id from sites s)",
        "(select s.account_id from sites s limit 1) = :account",
        "site_id in (select s.id from sites s, accounts a where a.id = :account)",
        "site_id in (select s.id from sites s join accounts a on a.id = :account)",
        "site_id in (with scoped as (select a.id from a where a.id = :account) select s.id from sites s)",
        "site_id in (with m as (select a.id from a where a.id = :account) select s.id from sites s left join "
        "m on m.id = s.a)",
        "site_id in (select s.id from sites s left join o on o.id = s.o and o.a = :account where o.id is null)",
        "site_id in (select s.id from o right join sites s on s.o = o.id and o.a = :account)",
        "exists (select count(*) from sites s where s.id = t.site_id and s.account_id = :account)",
        "exists (select from sites s where s.account_id = :account and t.site_id is not null)",
        "exists (select from sites s, accounts a where s.id = t.site_id and a.id = :account)",
        "account_id = coalesce((select a.parent_id from accounts a where a.id = :account), account_id)",
        "id in (select s.id from s where s.a = :account union select t.id from a where a.id = :account)",
        "id in (with recursive r as (select f.id from f where f.a = :account union select c.id from f c, r) "
        "select r.id from r)",
    ],
)
def test_condition_with_a_placeholder_that_does_not_constrain_the_row_is_rejected(where):
    assert "tables.t.where: can match rows of any account" in get_error_message(
        CATALOG_HEADER + build_table_section("t", "id", where=where)
    )


def test_analysis_of_deeply_nested_subqueries_terminates():
    where = "t40.a = :account"
    for depth in range(40, 25, -1):
        where = f"t{depth - 1}.p in (select t{depth}.id from x t{depth} where {where})"
    assert parse_catalog(CATALOG_HEADER + build_table_section("t25", "id", where=where))


@pytest.mark.parametrize(
    "apps",
    [
        "select a.id from apps a, accounts t where t.id = :account",
        "select app_id from apps join accounts t on t.id = :account",
        "with m as (select t.id from accounts t where t.id = :account) select a.id from apps a",
    ],
)
def test_apps_query_that_is_not_account_scoped_is_rejected(apps):
    assert "events.apps: must select only rows constrained" in get_error_message(
        f'{CATALOG_HEADER}[events]\ntable = "e"\napps = "{apps}"'
    )


def build_computed_field_catalog(sql, scope='where = "a = :account"'):
    """Return a catalog in which the field users.v is computed by `sql`, and users has the TOML keys `scope`."""
    return (
        CATALOG_HEADER
        + build_table_section("users", "id", "v", where=None, extra_toml=f'{scope}\nfields.v.sql = "{sql}"')
        + build_table_section("plans", "id", where=None, extra_toml="global = true")
    )


SHARED_SCOPE = 'where = "a = :account"\nshared = true'


@pytest.mark.parametrize("scope", [SHARED_SCOPE, "global = true"])
@pytest.mark.parametrize(
    "sql",
    [
        "(select array_agg(m.note) from m where m.user_id = users.id)",
        "(select max(m.note) from m, accounts a where m.user_id = users.id and a.id = :account)",
    ],
)
def test_field_of_a_shared_or_global_row_must_not_read_other_accounts(sql, scope):
    assert parse_catalog(build_computed_field_catalog(sql))
    assert "tables.users.fields.v.sql: reads m for a row that is shared with other accounts" in get_error_message(
        build_computed_field_catalog(sql, scope)
    )


@pytest.mark.parametrize(
    "sql",
    [
        "(select m.note from m where m.user_id = users.id and m.a = :account)",
        "(select r.name from m left join roles r on r.id = m.role where m.user_id = users.id and m.a = :account)",
        "(select (select r.name from roles r where r.id = m.role) from m where m.u = users.id and m.a = :account)",
        "(select p.name from plans p where p.id = users.plan_id)",
        "(select array_agg(e.id) from emails e where e.user_id = users.id)",
        "(select count(*) from jsonb_array_elements(users.tags) e)",
        "(select jsonb_agg(x.*) from (select m.a, rank() over () from m where m.u = users.id and m.a = :account) x)",
        "exists (select * from m where m.user_id = users.id and m.a = :account)",
    ],
)
def test_account_scoped_field_of_a_shared_row_is_accepted(sql):
    emails = build_table_section("emails", "id", where=None, extra_toml='via = "user_id -> users"\nshared = true')
    assert parse_catalog(build_computed_field_catalog(sql, SHARED_SCOPE) + emails)


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("to_jsonb(users) - 'pw'", "users is a whole-row reference"),
        ("to_jsonb(users.*)", "users.* is a whole-row reference"),
        ("(select to_jsonb(o) from orgs o where o.id = users.o)", "o is a whole-row reference"),
        ("(select jsonb_agg(x.*) from (select * from o where o.u = users.id) x)", "x.* is a whole-row reference"),
        ("1 + sum(n) over (order by id)", "has a window function, which would restart in each file; compute it"),
        ("(select o.n from o where o.u = users.id union select p.n from p)", "has a subquery on p"),
    ],
)
def test_unsafe_computed_field_is_rejected(sql, expected):
    assert f"tables.users.fields.v.sql: {expected}" in get_error_message(build_computed_field_catalog(sql))


def test_column_with_the_name_of_its_table_is_accepted():
    assert parse_catalog(
        CATALOG_HEADER
        + build_table_section("settings", "settings", extra_toml="fields.settings.sql = \"settings - 'key'\"")
    )
    assert parse_catalog(CATALOG_HEADER + build_events_section('table = "event"', name="event"))


def test_subquery_in_the_events_query_must_be_correlated():
    query = 'query = "select e.*, (select max(u.email) from users u{}) as title from events e"'
    assert parse_catalog(CATALOG_HEADER + build_events_section(query.format(" where u.id = e.user_id")))
    assert "events.query: has a subquery on users" in get_error_message(
        CATALOG_HEADER + build_events_section(query.format(""))
    )


SHARED_USERS_SECTION = build_table_section(
    "users", "id", where="id in (select m.user_id from m where m.account_id = :account)", extra_toml="shared = true"
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            SHARED_USERS_SECTION + build_table_section("t", "id", where=None, extra_toml='via = "user_id -> users"'),
            "tables.t.via: users is shared",
        ),
        (
            build_table_section("plans", "id", where=None, extra_toml="global = true")
            + build_table_section("t", "id", where=None, extra_toml='via = "plan_id -> plans"\nshared = true'),
            "tables.t.via: plans is global",
        ),
        (build_table_section("t", "id", where=None, extra_toml='via = "t_id -> t"'), "forms a cycle"),
        (build_table_section("t", "id", where=None, extra_toml='via = "a_id -> acounts"'), "(did you mean accounts?)"),
        (build_table_section("t", "id", where=None, extra_toml='via = "a_id"'), "must have the form"),
        (build_table_section("t", "id", where=None), "tables.t: needs where or via"),
        (build_table_section("t", "id", extra_toml='via = "a -> accounts"'), "has both where and via"),
        (
            build_table_section("t", "id", extra_toml='fields.id.sql = "(select max(o.id) from o)"'),
            "tables.t.fields.id.sql: has a subquery",
        ),
        (
            build_table_section("t", "id", extra_toml='fields.id.sql = "(select name from o where o.id = t.o_id)"'),
            "has no table",
        ),
        (
            build_table_section("a.b", "id", extra_toml="colums = []"),
            'tables."a.b".colums: unknown key (did you mean columns?)',
        ),
        (build_table_section("t"), "tables.t.columns: must not be empty"),
        ('[tables.t]\nwhere = "a = :account"\ncolumns = "id"', "tables.t.columns: must be a list"),
        ("[tables.t\n", "is not valid TOML"),
        ('[tables.t]\r\nwhere\u00a0= "a"\r\n', "the character there is U+00A0 (NO-BREAK SPACE)"),
        ("[tables.t]\nwhere = \u201ca\u201d", "U+201C (LEFT DOUBLE QUOTATION MARK)"),
        (
            build_events_section().replace(" where account_id = :account", ""),
            "events.apps: must select only rows constrained",
        ),
        (build_events_section('table = "e"\nquery = "select 1"'), "events: needs either table or query"),
        (
            build_events_section('table = "e"\nwhere = "a in (select a from b)"'),
            "events.where: the column a in a subquery",
        ),
        (
            build_events_section(city="(select name from cities c where c.id = city_id)"),
            "events.fields.city: the column",
        ),
    ],
    ids=lambda value: value[-50:],
)
def test_error_message_names_the_key_and_the_cause(text, expected):
    assert expected in get_error_message(CATALOG_HEADER + text)


def test_account_and_product_sections_are_validated():
    catalog_text = CATALOG_HEADER.replace('key = "id"', 'key = "id"\nadmins = "select email from users"')
    assert "account.admins: must select only rows constrained" in get_error_message(catalog_text)
    assert "product.name: is used in file names" in get_error_message(CATALOG_HEADER.replace("shop", "../shop"))


def test_shared_and_global_tables_accept_rows_of_several_accounts():
    shared_table = build_table_section(
        "t", "id", where="account_id = :account or is_public", extra_toml="shared = true"
    )
    global_table = build_table_section("plans", "id", where="is_listed", extra_toml="global = true")
    assert set(parse_catalog(CATALOG_HEADER + shared_table + global_table).tables) == {"accounts", "t", "plans"}


def test_bom_and_crlf_are_accepted_and_utf16_is_rejected(tmp_path):
    (tmp_path / "c.toml").write_bytes(b"\xef\xbb\xbf" + CATALOG_HEADER.replace("\n", "\r\n").encode())
    assert load_catalog(tmp_path / "c.toml") == parse_catalog(CATALOG_HEADER)
    (tmp_path / "c.toml").write_text(CATALOG_HEADER, "utf-16")
    with pytest.raises(CatalogError, match="is not UTF-8"):
        load_catalog(tmp_path / "c.toml")


def test_warehouse_tables_resolve_to_their_entries():
    tables = build_table_section("notes", "id")
    catalog = parse_catalog(f'{CATALOG_HEADER}{tables}\n[warehouse]\ntables = ["Notes ", "notes"]')
    assert catalog.warehouse.tables == ("notes",)
    message = get_error_message(f'{CATALOG_HEADER}{tables}\n[warehouse]\ntables = "note"')
    assert "warehouse: tables lists note, which has no entry under [tables]" in message
