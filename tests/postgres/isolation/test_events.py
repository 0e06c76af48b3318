"""Isolation of the warehouse export, and that it withholds what the full export withholds."""

import pytest

from offramp.errors import OfframpError
from offramp_cli.catalog_check import check_catalog
from tests.postgres.isolation.shop import ORDERS_SECTION, build_events_toml, create_view, export_events, read_table_rows
from tests.support.drivers import ACCOUNTS_SCHEMA, CATALOG_HEADER, build_table_section

PROFILES_QUERY = "select e.*, p.email as title from events e left join profiles p on p.user_id = e.user_id"
EVENT_COLUMNS = ("app_id", "id", "ts", "received_at", "user_id")
EVENTS_SCOPE = "app_id in (select a.id from apps a where a.account_id = :account)"


def build_query_toml(query, **fields):
    return build_events_toml(f'query = "{query}"', **fields)


def build_events_table_section(extra_toml, *columns):
    return build_table_section("events", *EVENT_COLUMNS, *columns, where=EVENTS_SCOPE, extra_toml=extra_toml)


def get_error_message(database, sections):
    with pytest.raises(OfframpError) as raised:
        export_events(database, sections)
    return raised.value.message


@pytest.mark.parametrize(
    ("sections", "expected_title"),
    [
        (build_events_toml(), None),
        (build_query_toml("select 1 as n, 2 as n, e.* from events e join unnest(array[url]) u on true"), None),
        (build_query_toml(f"{PROFILES_QUERY} and p.app_id = e.app_id"), None),
        (build_query_toml("select e.*, o.title from events e join orders o on o.id = e.order_id"), "ours"),
        (build_events_toml(title="(select o.title from orders o where o.id = events.order_id)"), "ours"),
        (build_events_toml(title="(select max(n.body) from notes n where n.account_id = :account)"), "ours"),
        (
            build_events_toml(
                'table = "events"\nwhere = "order_id in (select o.id from orders o where o.account_id = :account)"',
                apps="select a.name from apps a where a.account_id = :account",
                app_id="'shop'::text",
            ),
            None,
        ),
    ],
    ids=range(7),
)
def test_safe_events_are_exported(shop, sections, expected_title):
    assert [(event["id"], event["title"]) for event in export_events(shop, sections)] == [("e1", expected_title)]


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        (build_query_toml(PROFILES_QUERY), "events.query: the join profiles.user_id = events.user_id in the query"),
        (build_query_toml(f"{PROFILES_QUERY} and p.app_id = 'theirs'"), "user_id is not unique"),
        (
            build_events_toml(title="(select max(p.email) from profiles p where p.user_id = events.user_id)"),
            "events.fields.title: the join profiles.user_id = events.user_id",
        ),
        (build_events_toml(raw="events"), "events.fields.raw: events is a whole-row reference"),
        (build_query_toml("select e.*, to_jsonb(e) as properties from events e"), "e is a whole-row reference"),
        (build_query_toml("select e.*, to_jsonb(e) as x from events e", raw="x"), "e is a whole-row reference"),
        (build_query_toml("select * from events", raw="to_json(events)"), "events is a whole-row reference"),
        (
            build_events_toml(apps="select a.name from apps a where a.account_id = :account"),
            "events.apps: the join events.app_id = apps.name could match other accounts' rows",
        ),
        (
            build_events_toml(apps="select a.id from apps a join apps b using (name) where b.account_id = :account"),
            "events.apps: the join apps.name = apps.name",
        ),
        (build_events_toml(utm_sorce="url"), "events.fields.utm_source: has no column and would be null"),
        (build_query_toml("select e.*, e.url as referer from events e"), "but the catalog has referer"),
        (build_events_toml(title="titel"), 'column "titel" does not exist'),
    ],
    ids=lambda value: value[-40:],
)
def test_unsafe_or_misspelled_events_are_rejected(shop, sections, expected):
    assert expected in get_error_message(shop, sections)


def test_view_of_events_is_analyzed(shop):
    name = create_view(shop, PROFILES_QUERY)
    assert f"in the view {name}" in get_error_message(shop, build_events_toml(f'table = "{name}"'))


@pytest.mark.parametrize("entry", ['dropped.url = "Has tokens."', 'review.url = "Tokens?"', ""])
@pytest.mark.parametrize(
    "source",
    [
        'table = "events"',
        'query = "select * from events"',
        'query = "select app_id, id, ts, received_at, user_id, lower(url) as path from events"',
        'table = "VIEW"',
    ],
)
def test_withheld_column_is_null_in_events(shop, entry, source):
    if "VIEW" in source:
        source = source.replace("VIEW", create_view(shop, "select * from events"))
    [event] = export_events(shop, build_events_table_section(entry) + build_events_toml(source))
    assert (event["user_id"], event["url"], event["path"]) == ("u1", None, None)


def test_withheld_column_is_exported_if_a_field_names_it(shop):
    [event] = export_events(shop, build_events_table_section('dropped.url = "No."') + build_events_toml(url="url"))
    assert event["url"] == "/a?token=1"


def test_check_names_the_withheld_fields(shop, tmp_path):
    path = tmp_path / "catalog.toml"
    path.write_text(CATALOG_HEADER + build_events_table_section('dropped.url = "No."') + build_events_toml())
    assert any("url: is null, because events.url is dropped" in note for note in check_catalog(shop.dsn, path).notes)


def test_redacted_column_is_redacted_in_events(shop):
    section = build_events_table_section("fields.url.sql = \"split_part(url, '?', 1)\"", "url")
    assert export_events(shop, section + build_events_toml())[0]["url"] == "/a"
    assert export_events(shop, section + build_query_toml("select * from events"))[0]["url"] is None


def test_dropped_required_field_must_be_named(shop):
    section = build_table_section("events", "id", where=EVENTS_SCOPE, extra_toml='dropped.ts = "No."')
    assert 'add ts = "ts" to [events.fields]' in get_error_message(shop, section + build_events_toml())
    assert len(export_events(shop, section + build_events_toml(ts="ts"))) == 1


EVENTS_TABLE = "create table events (app_id text, id text, ts timestamptz, received_at timestamptz)"
INSERT_EVENT = "insert into {} values ('web', '{}', '2026-01-02', '2026-01-02');"


@pytest.mark.parametrize(
    "schema",
    [
        f"{EVENTS_TABLE}; create table internal () inherits (events);",
        f"{EVENTS_TABLE}; create table internal (note text) inherits (events);",
        f"""{EVENTS_TABLE} partition by list (id); create table other partition of events default;
            create table internal partition of events for values in ('withheld');""",
    ],
    ids=["child", "child with columns", "partition"],
)
def test_excluded_descendant_leaves_through_no_export(database, schema):
    database.execute_sql(f"""{ACCOUNTS_SCHEMA} {schema}
        create table apps (id text primary key, account_id int); insert into apps values ('web', 1);
        {INSERT_EVENT.format("events", "exported")} {INSERT_EVENT.format("internal", "withheld")}
        create view unfiltered as select * from events;
        create view filtered as select * from events where tableoid <> '"public"."internal"'::regclass;
        create view shallow as select * from only events""")
    excluded = '[excluded]\ninternal = "Ours."\n'
    for table_name in ("events", "filtered"):
        events = export_events(database, excluded + build_events_toml(f'table = "{table_name}"'))
        assert [event["id"] for event in events] == ["exported"]
    assert len(export_events(database, excluded + build_events_toml('table = "shallow"'))) <= 1
    remedy = """tableoid <> '"public"."internal"'::regclass"""
    for source in ('table = "unfiltered"', 'query = "select * from events"'):
        assert remedy in get_error_message(database, excluded + build_events_toml(source))
    with pytest.raises(OfframpError, match="includes the rows of internal"):
        read_table_rows(database, excluded + build_table_section("unfiltered", "id", where=EVENTS_SCOPE), "unfiltered")
    if "note" not in schema:
        message = get_error_message(database, excluded + build_query_toml("select * from internal"))
        assert "reads internal in the query, whose rows the catalog withholds" in message


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (
            'admins = "select n.body from notes n join orders o on o.no = n.order_no where o.account_id = :account"',
            "account.admins: the join notes.order_no = orders.no",
        ),
        ('plan = "(select max(a.slug) from accounts a where a.region = accounts.region)"', "account.plan: the join"),
    ],
)
def test_account_section_is_analyzed(shop, entry, expected):
    header = CATALOG_HEADER.replace('key = "id"', f'key = "id"\n{entry}')
    with pytest.raises(OfframpError, match=expected):
        read_table_rows(shop, ORDERS_SECTION, "orders", header=header)
