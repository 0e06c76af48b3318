"""The isolation analysis with a schema: each safe form is exported, and each unsafe one refused with its remedy."""

import json

import pytest

from offramp.errors import Code, OfframpError
from tests.postgres.isolation.shop import (
    ORDERS_SECTION,
    OTHER_SECTIONS,
    USERS_SECTION,
    create_view,
    read_table_rows,
)
from tests.support.drivers import build_table_section

NOT_UNIQUE = "no is not unique in orders"
SHARED = "for a row that is shared with other accounts"
POLYMORPHIC = "is a polymorphic id"
WHOLE_ROW = "is a whole-row reference"
UNREADABLE = "whose body cannot be analyzed"


def format_test_id(value):
    return str(value)[-70:]


def read_field(shop, sql, extra_toml=""):
    section = build_table_section("orders", "v", extra_toml=f"fields.v.sql = {json.dumps(sql)}")
    return read_table_rows(shop, section + USERS_SECTION + OTHER_SECTIONS + extra_toml, "orders")


def read_scoped(shop, table_name, where, extra_toml=""):
    section = build_table_section(table_name, "body", where=where, extra_toml=extra_toml)
    return read_table_rows(shop, ORDERS_SECTION + USERS_SECTION + OTHER_SECTIONS + section, table_name)


def read_view(shop, query, extra_toml="", kind="view"):
    name = create_view(shop, query, kind)
    section = build_table_section(name, "v") + extra_toml.replace("VIEW", name)
    return read_table_rows(shop, ORDERS_SECTION + USERS_SECTION + OTHER_SECTIONS + section, name)


def assert_rejected(read, *arguments, expected):
    with pytest.raises(OfframpError) as raised:
        read(*arguments)
    assert expected in raised.value.message
    assert raised.value.code is Code.CATALOG_INVALID


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("(select string_agg(n.body, ',') from notes n where n.order_id = orders.id)", "ours"),
        ("(select max(n.body) from notes n where n.order_code = orders.code)", "ours"),
        ("(select max(n.body) from notes n where n.order_no = orders.no and n.account_id = :account)", "ours"),
        ("(select max(n.body) from notes n where (n.account_id, n.order_no) = (orders.account_id, orders.no))", "ours"),
        ("(select max(n.body) from notes n where n.account_id = orders.account_id)", "ours"),
        ("(select max(n.body) from lines l join notes n using (order_id) where l.order_id = orders.id)", "ours"),
        ("(select max(n.body) from notes n where 'order:' || n.order_id = 'order:' || orders.id)", "ours"),
        ("(select u.email from users u where u.id = orders.user_id)", "both@example.com"),
        ("(select c.name from currencies c where c.code = orders.currency)", "Euro"),
        ("(select max(s.symbol) from currencies c join symbols s on s.id = c.symbol_id)", "€"),
        ("(select u.body from uploads u where u.record_id = orders.id and u.record_type = 'Order')", "ours"),
        ("(select jsonb_agg(x) from (select l.body from lines l where l.order_id = orders.id) x)", [{"body": "ours"}]),
        ("(select count(n.*) from notes n where n.order_id = orders.id)", 1),
        ("(select max(e.key) from jsonb_each(orders.data) e)", "a"),
        ("to_jsonb(data -> 'a')", 1),
        ("get_notes_by_id(id)", "ours"),
        ("public.get_title(orders)", "OURS"),
        ("format_title(title)", "Ours"),
        ("(get_order(id)).title", "ours"),
    ],
    ids=format_test_id,
)
def test_safe_field_is_exported(shop, sql, expected):
    assert read_field(shop, sql) == [(expected,)]


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("(select string_agg(n.body, ',') from notes n where n.order_no = orders.no)", NOT_UNIQUE),
        ("exists (select from notes n where n.order_no = orders.no)", NOT_UNIQUE),
        ("case when exists (select from notes n where n.order_no = orders.no) then 1 end", NOT_UNIQUE),
        ("array(select n.body from notes n where n.order_id = orders.id or n.order_no = orders.no)", NOT_UNIQUE),
        ("(select max(n.body) from notes n where n.order_id <> orders.id)", "has a subquery on notes"),
        ("(select max(n.body) from notes n where n.order_id >= orders.id)", "has a subquery on notes"),
        ("(select max(n.body) from notes n where n.order_code is not distinct from orders.code)", "notes"),
        ("(select max(n.body) from lines l, notes n where l.order_id = orders.id)", "has a subquery on notes"),
        ("(select max(n.body) from notes n left join lines l on l.order_id = orders.id and l.id = n.id)", "notes"),
        ("(select max(n.body) from notes n where n.user_id = orders.user_id)", "other accounts can reference too"),
        ("(select max(o.title) from orders o where o.currency = orders.currency)", "other accounts can reference too"),
        ("(select o.title from users u join orders o on o.id = u.last_order_id where u.id = orders.user_id)", SHARED),
        ("(select max(u.body) from uploads u where u.record_id = orders.id)", POLYMORPHIC),
        ("(select max(u.body) from uploads u where u.record_id = orders.id and u.record_type <> 'a')", POLYMORPHIC),
        ("(select l.body from labels l where l.order_no = orders.no)", NOT_UNIQUE),
        ("(select l.body from labels l where l.user_id = orders.user_id)", "other accounts can reference too"),
        ("(select max(n.body) from notes n where n.order_code = orders.code::char(1))", "order_code"),
        ("to_jsonb(orders)", WHOLE_ROW),
        ("orders::text", WHOLE_ROW),
        ("orders.to_json", "cannot resolve orders.to_json"),
        ("(select jsonb_agg(x) from (select * from notes n where n.order_id = orders.id) x)", WHOLE_ROW),
        ("get_order(id)", WHOLE_ROW),
        ("get_notes_by_no(no)", "notes.order_no = orders.no in the function get_notes_by_no"),
        ("get_notes_by_no(order_number => no)", NOT_UNIQUE),
        ("get_notes_indirectly(orders)", NOT_UNIQUE),
        ("get_path(id)", 'add functions.get_path = "the reason" to [assertions]'),
        ("format_indirectly(id)", UNREADABLE),
        ("query_to_xml('select * from notes', true, true, '')", UNREADABLE),
    ],
    ids=format_test_id,
)
def test_unsafe_field_is_rejected(shop, sql, expected):
    assert_rejected(read_field, shop, sql, expected=expected)


@pytest.mark.parametrize(
    ("table_name", "where"),
    [
        ("notes", "order_id in (select o.id from orders o where o.account_id = :account)"),
        ("notes", "order_code = any(array(select o.code from orders o where o.account_id = :account))"),
        ("notes", "order_id = any((select array_agg(o.id) from orders o where o.account_id = :account)::int[])"),
        ("notes", "(account_id, order_no) in (select o.account_id, o.no from orders o where o.account_id = :account)"),
        ("notes", "(select o.account_id from orders o where o.id = notes.order_id) = :account"),
        ("notes", "account_id = (select a.id from accounts a where a.id = :account)"),
        ("notes", "id in (select max(n.id) from notes n where n.account_id = :account group by n.order_no)"),
        ("notes", "array[account_id] @> array[:account::int]"),
        ("notes", "can_read(order_id, :account)"),
        ("notes", "account_id = :account and can_read_procedurally(order_id, :account)"),
        ("notes", "order_id in (select o.id from list_orders(:account) o)"),
        (
            "notes",
            "account_id in (select c.id from accounts c, accounts p where c.slug like p.slug and p.id = :account)",
        ),
        (
            "lines",
            "order_id in (select l.order_id from lines l join orders o on o.id = l.order_id and "
            "o.account_id = :account)",
        ),
        ("uploads", "record_type = 'Order' and record_id in (select o.id from orders o where o.account_id = :account)"),
        ("uploads", "(record_type, record_id) in (select 'Order', o.id from orders o where o.account_id = :account)"),
        ("uploads", "record_type in ('Order', 'Refund') and record_id = :account"),
    ],
    ids=format_test_id,
)
def test_safe_scope_is_exported(shop, table_name, where):
    assert read_scoped(shop, table_name, where) == [("ours",)]


@pytest.mark.parametrize(
    ("table_name", "where", "expected"),
    [
        ("notes", "order_no in (select o.no from orders o where o.account_id = :account)", NOT_UNIQUE),
        ("notes", "exists (select from orders o where o.no = notes.order_no and o.account_id = :account)", NOT_UNIQUE),
        ("notes", "account_id = :account or can_read_no(order_no, :account)", NOT_UNIQUE),
        ("notes", "can_read_procedurally(order_id, :account)", UNREADABLE),
        ("notes", "user_id in (select m.user_id from memberships m where m.account_id = :account)", "reference too"),
        ("notes", "body = (select a.region from accounts a where a.id = :account)", "region is not unique in accounts"),
        ("notes", "account_id in (select t.receiver from transfers t where t.sender = :account)", "reference too"),
        (
            "lines",
            "order_id in (select n.order_id from notes n join orders o on o.no = n.order_no "
            "where o.account_id = :account)",
            NOT_UNIQUE,
        ),
        ("uploads", "record_id in (select o.id from orders o where o.account_id = :account)", POLYMORPHIC),
        ("uploads", "record_id = :account", POLYMORPHIC),
    ],
    ids=format_test_id,
)
def test_unsafe_scope_is_rejected(shop, table_name, where, expected):
    assert_rejected(read_scoped, shop, table_name, where, expected=expected)


def test_shared_table_can_follow_a_shared_row_but_not_a_column_that_is_not_unique(shop):
    where = "user_id in (select m.user_id from memberships m where m.account_id = :account) or body = 'public'"
    assert len(read_scoped(shop, "notes", where, "shared = true")) == 2
    where = "account_id = :account or order_no in (select o.no from orders o where o.account_id = :account)"
    assert_rejected(read_scoped, shop, "notes", where, "shared = true", expected=NOT_UNIQUE)


@pytest.mark.parametrize(
    ("name", "sql", "expected"),
    [
        ("users", "to_jsonb(users)", WHOLE_ROW),
        (
            "v",
            "(select (select max(n.body) from notes n where n.user_id = users.id) from memberships m "
            "where m.user_id = users.id and m.account_id = :account)",
            "notes",
        ),
    ],
)
def test_field_of_a_shared_row_is_rejected(shop, name, sql, expected):
    section = USERS_SECTION.replace('"email"]', f'"{name}"]\nfields.{name}.sql = "{sql}"')
    assert_rejected(read_table_rows, shop, section + OTHER_SECTIONS, "users", expected=expected)


@pytest.mark.parametrize(
    "query",
    [
        "select o.account_id, n.body as v from orders o join notes n on n.order_id = o.id",
        "select o.account_id, n.body as v from notes n right join orders o on n.order_code = o.code",
        "select n.account_id, o.title as v from notes n left join orders o on o.id = n.order_id",
        "select account_id, body as v from orders o join notes n using (account_id) where n.order_no = o.no",
        "select account_id, body as v from orders o full join notes n using (account_id)",
        "select o.account_id, l.body as v from lines l left join orders o on o.id = l.order_id",
        "select o.account_id, o.title as v from orders o join users u on u.id = o.user_id, currencies c",
        "select o.account_id, x.v from orders o, (select order_id, max(body) v from lines group by 1) x "
        "where x.order_id = o.id",
        "select o.account_id, x.v from orders o "
        "left join lateral (select body v from lines where order_id = o.id order by id limit 1) x on true",
        "select account_id, title as v from orders union select account_id, body from notes",
        "with x as (select * from orders) select account_id, max(title) as v from x group by account_id",
        "select account_id, max(title) over w as v from orders window w as (partition by account_id order by id)",
        "select o.account_id, max(l.body) over (partition by o.id) v from orders o join lines l on l.order_id = o.id",
        "select account_id, title as v, row_number() over () as n, get_notes_by_no(no) as unlisted from orders",
        "select coalesce(o.account_id, n.account_id) as account_id, u.body as v from uploads u "
        "left join orders o on o.id = u.record_id and u.record_type = 'Order' "
        "left join notes n on n.id = u.record_id and u.record_type = 'Note'",
        "select case u.record_type when 'Order' then (select o.account_id from orders o where o.id = u.record_id) end "
        "as account_id, u.body as v from uploads u",
        "with recursive tree as (select id, id as root from accounts union "
        "select a.id, tree.root from accounts a join tree on a.parent_id = tree.id) "
        "select tree.root as account_id, o.title as v from tree join orders o on o.account_id = tree.id",
    ],
    ids=format_test_id,
)
def test_safe_view_is_exported(shop, query):
    assert read_view(shop, query) == [("ours",)]


UNSAFE_VIEW = "select o.account_id, n.body as v from orders o left join notes n on n.order_no = o.no"


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (UNSAFE_VIEW, "the join notes.order_no = orders.no in the view v"),
        (f"select account_id, title as v from orders union all {UNSAFE_VIEW}", NOT_UNIQUE),
        ("select o.account_id, (select max(body) from notes where order_no = o.no) as v from orders o", NOT_UNIQUE),
        ("select o.account_id, n.body as v from orders o cross join notes n", "reads notes in the view"),
        ("select o.account_id, n.body as v from notes n left join orders o on o.id = n.id or true", "reads notes"),
        ("select min(account_id) as account_id, max(title) as v from orders group by no", "of any account"),
        ("select account_id, lead(title) over (order by id) as v from orders", "in a window function, partition"),
        ("select account_id, max(title) over (partition by code) as v from orders", "in a window function"),
        ("select account_id, max(title) over (partition by no) as v from orders", NOT_UNIQUE),
        (
            "select o.account_id, n.body v from orders o join users u on u.id = o.user_id join notes n using (user_id)",
            "notes",
        ),
        ("select o.account_id, u.body as v from orders o join uploads u on u.record_id = o.id", POLYMORPHIC),
        ("select m.account_id, to_jsonb(u) as v from memberships m join users u on u.id = m.user_id", WHOLE_ROW),
        ("select account_id, get_notes_by_no(no) as v from orders", NOT_UNIQUE),
        ("select account_id, get_path(id) as v from orders", UNREADABLE),
    ],
    ids=format_test_id,
)
def test_unsafe_view_is_rejected(shop, query, expected):
    assert_rejected(read_view, shop, query, expected=expected)


def test_nested_and_materialized_views_are_analyzed(shop):
    inner_name = create_view(shop, UNSAFE_VIEW, "materialized view")
    assert_rejected(read_view, shop, f"select * from {inner_name}", expected=f"in the view {inner_name}")
    sql = f"(select max(x.v) from {inner_name} x where x.account_id = :account)"
    assert_rejected(read_field, shop, sql, expected=f"in the view {inner_name}")


@pytest.mark.parametrize(
    ("entry", "state"),
    [
        ('dropped.body = "Internal."', "dropped"),
        ('review.body = "Is it public?"', "under review"),
        ('fields.body.sql = "left(body, 1)"', "replaced by an expression"),
    ],
)
def test_view_must_not_export_a_column_that_its_table_withholds(shop, entry, state):
    column_names = ["id", "body"] if entry.startswith("fields") else ["id"]
    notes_section = build_table_section("notes", *column_names, extra_toml=entry)
    inner_name = create_view(shop, "select account_id, upper(body) as text from notes", "materialized view")
    query = f"select account_id, title as v from orders union select account_id, text from {inner_name}"
    expected = f"columns: v comes from notes.body, which is {state}; move v to dropped"
    assert_rejected(read_view, shop, query, notes_section, expected=expected)
    assert read_view(shop, query, f'fields.v.sql = "\\"v\\""\n{notes_section}') == [("OURS",), ("ours",)]
    query = "select account_id, id as v, body as unlisted from notes where body <> ''"
    assert read_view(shop, query, notes_section) == [(1,)]


def test_global_view_must_not_read_a_scoped_table(shop):
    def read_global_view(query):
        name = create_view(shop, query)
        section = build_table_section(name, "v", where=None, extra_toml="global = true")
        return read_table_rows(shop, ORDERS_SECTION + section, name)

    assert read_global_view("select name as v from currencies") == [("Euro",)]
    assert_rejected(read_global_view, "select title as v from orders", expected="reads orders in the view")


def test_assertions_replace_what_the_schema_does_not_show(shop):
    sql = "(select count(*) from notes n where n.order_no = orders.no)"
    assert read_field(shop, sql, '[assertions]\nunique = ["orders(no)"]') == [(2,)]
    assert read_field(shop, "get_path(id)", '[assertions]\nfunctions.get_path = "By id."') == [("ours",)]
    where = "can_read_procedurally(order_id, :account)"
    assert read_scoped(shop, "notes", where, '[assertions]\nfunctions.can_read_procedurally = "By id."') == [("ours",)]
    foreign_key = '[assertions]\nforeign_keys = ["uploads(record_id) -> accounts(id)"]'
    assert len(read_scoped(shop, "uploads", "record_id = :account", foreign_key)) == 2
    assert len(read_view(shop, UNSAFE_VIEW, '[assertions]\nviews.VIEW = "Reviewed."')) == 2


def test_case_insensitive_join_requires_a_case_insensitive_assertion(shop):
    sql = "(select a.slug from accounts a where lower(a.slug) = lower(orders.title))"
    assert_rejected(read_field, shop, sql, expected='add "table(lower(column))" to assertions.unique')
    assert_rejected(read_field, shop, sql, '[assertions]\nunique = ["accounts(slug)"]', expected="computed values")
    assert read_field(shop, sql, '[assertions]\nunique = ["accounts(lower(slug))"]') == [(None,)]

    where = "lower(order_code) = (select lower(o.code) from orders o where o.account_id = :account)"
    assert_rejected(read_scoped, shop, "notes", where, expected="computed values")
    assert read_scoped(shop, "notes", where, '[assertions]\nunique = ["orders(lower(code))"]') == [("ours",)]


def test_error_proposes_only_an_assertion_that_makes_the_join_safe(shop):
    sql = "(select count(*) from notes n where n.order_no = orders.no)"
    expected = 'on the account\'s column too; or if no two rows can share a value, add "orders(no)" to assertions'
    assert_rejected(read_field, shop, sql, expected=expected)


def test_view_of_a_system_table_can_be_asserted(shop):
    query = "select o.account_id, l.lanname::text as v from orders o join pg_language l on l.lanname = 'sql'"
    assert_rejected(read_view, shop, query, expected="assertions.views")
    assert read_view(shop, query, '[assertions]\nviews.VIEW = "Reviewed."') == [("sql",)]


@pytest.mark.parametrize(
    ("assertion", "expected"),
    [
        ('unique = ["order(no)"]', "assertions.unique: the database has no table or view order (did you mean orders?)"),
        ('unique = ["orders(number)"]', "orders has no column number"),
        ('unique = ["orders"]', "must have the form"),
        ('foreign_keys = ["notes(order_no)"]', "must have the form"),
    ],
)
def test_invalid_assertion_is_reported(shop, assertion, expected):
    with pytest.raises(OfframpError) as raised:
        read_field(shop, "1", f"[assertions]\n{assertion}")
    assert expected in raised.value.message
