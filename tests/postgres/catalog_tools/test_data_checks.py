"""What `catalog check` finds in the rows of all accounts."""

import json

import pytest

EVENTS_SQL = """
create table apps (id text primary key, account_id bigint, agency_id bigint);
insert into apps values ('web', 1), ('ios', 2);
create table events (app_id text, id int, ts timestamptz, received_at bigint, name text);
insert into events select app, id, '2025-01-01', 1735689600000, 'view' from unnest(array['web', 'ios']) app,
    generate_series(1, 3) id;
"""
EVENTS_TOML = """
[excluded]
"*" = "Internal."
[events]
table = "events"
apps = "select a.id from apps a where :account in (a.account_id, a.agency_id)"
"""
BLOBS_SQL = """
create table blobs (id int primary key); insert into blobs select generate_series(1, 4);
create table files (account_id bigint, blob_id int references blobs);
"""


def build_section(name, settings, columns):
    return f"[tables.{name}]\n{settings}\ncolumns = {json.dumps(columns.split())}\n"


def build_scoped_section(name, other_columns=""):
    return build_section(name, 'where = "account_id = :account"', f"account_id {other_columns}")


def test_only_pair_of_accounts_that_shares_a_row_is_reported(catalog_project):
    findings = catalog_project.check_catalog(
        """
        insert into accounts select generate_series(3, 30);
        create table orders as select id as account_id, case id when 16 then 15 else id end as no from accounts;
        create table notes as select distinct no as order_no from orders;
        """,
        build_scoped_section("orders", "no")
        + build_section(
            "notes", 'where = "order_no in (select o.no from orders o where o.account_id = :account)"', "order_no"
        )
        + '[assertions]\nunique = ["orders(no)"]',
    )
    assertion_error, row_error = sorted(findings.errors)
    assert assertion_error.startswith("assertions.unique: orders(no) is not unique: it has 1 value in more than one")
    assert row_error.startswith("tables.notes: accounts 15 and 16 would both get the same row.")
    assert "1 of 29 rows" in row_error
    assert (findings.table_count, findings.row_count, findings.account_count) == (3, 89, 30)

    catalog_project.path.write_text(catalog_project.path.read_text().partition("[assertions]")[0])
    violation, second_row_error = catalog_project.check_catalog().errors
    assert violation.startswith("tables.notes.where: ")
    assert second_row_error == row_error


def test_assertions_ignore_nulls_and_report_values_without_a_parent(catalog_project):
    findings = catalog_project.check_catalog(
        """
        create table orders (shop int, no int); insert into orders values (1, 1), (2, 1), (1, null), (1, null);
        create table lines (shop int, no int); insert into lines values (1, 1), (1, null), (2, 2), (2, 2);
        """,
        """
        [excluded]
        "*" = "Internal."
        [assertions]
        unique = ["orders(shop, no)"]
        foreign_keys = ["lines(shop, no) -> orders(shop, no)", "lines(shop) -> accounts(id)"]
        """,
    )
    [error] = findings.errors
    assert error.startswith("assertions.foreign_keys: lines(shop, no) has no match in orders(shop, no) in 2 rows.")


def test_rows_without_an_owner_are_an_error_unless_the_table_gives_a_reason(catalog_project):
    def build_sections(extra_setting=""):
        docs = build_section("docs", f'via = "meta_id -> metas"\n{extra_setting}', "meta_id")
        return docs + build_section("metas", 'via = "sender_id -> accounts"\nunowned = "No sender."', "id sender_id")

    findings = catalog_project.check_catalog(
        """
        create table metas (id int primary key, sender_id bigint); insert into metas values (1, null), (2, null);
        create table docs (meta_id int not null); insert into docs values (1), (1), (2);
        """,
        build_sections(),
    )
    [error] = findings.errors
    assert error.startswith("tables.docs: no account would get 3 of 3 rows.")
    assert any(warning.startswith("tables.metas: no account would get 2 of 2 rows.") for warning in findings.warnings)

    findings = catalog_project.check_catalog(
        "update metas set sender_id = 1 where id = 1", build_sections('unowned = "Drafts."')
    )
    assert findings.errors == []
    assert "tables.docs: no account would get 1 of 3 rows. Reason: Drafts." in findings.notes


@pytest.mark.parametrize("scope", ["account_id = :account", "data->>'account' = :account"])
def test_rows_of_an_excluded_partition_are_not_unowned(catalog_project, scope):
    findings = catalog_project.check_catalog(
        """
        create table logs (account_id bigint, data json) partition by list (account_id);
        create table logs_1 partition of logs for values in (1);
        create table logs_2 partition of logs for values in (2);
        create table logs_other partition of logs default;
        insert into logs select id, json_build_object('account', id) from generate_series(1, 9) id;
        """,
        build_section("logs", f'where = "{scope}"', "account_id data") + '[excluded]\nlogs_other = "Internal."',
    )
    assert (findings.errors, findings.row_count) == ([], 4)


def test_rows_are_compared_with_column_privileges_only(catalog_project):
    role, dsn = catalog_project.database.create_role()
    [error] = catalog_project.check_catalog(
        f"""
        create table notes (readers bigint[], password text); insert into notes values ('{{1,2}}'), ('{{1}}');
        grant select on accounts to {role}; grant select (readers) on notes to {role}
        """,
        build_section("notes", 'where = ":account = any(readers)"\ndropped.password = "Secret."', "readers"),
        dsn=dsn,
    ).errors
    assert "More than one account would get 1 of 2 rows" in error


def test_accounts_of_two_kinds_get_the_rows_that_teams_alone_do_not(catalog_project):
    catalog_project.database.execute_sql("""
        create table people (id bigint primary key); insert into people values (1);
        create table sites (id text primary key, team_id bigint, person_id bigint);
        insert into sites values ('a', 1, null), ('b', 2, null), ('c', null, 1);
        create table events as select id as app_id, 1 as id, now() as ts, now() as received_at from sites;
    """)
    events = EVENTS_TOML.replace("apps a where :account in (a.account_id, a.agency_id)", "{}")
    team_sections = build_section("sites", 'via = "team_id -> accounts"', "id team_id person_id")
    errors = catalog_project.check_catalog(
        "", team_sections + events.format("sites a where a.team_id = :account")
    ).errors
    assert sorted(error.split(" Widen")[0] for error in errors) == [
        "events: no account would get 1 of 3 events: events.apps returns 1 app for no account, like c.",
        "tables.sites: no account would get 1 of 3 rows.",
    ]

    catalog_project.path.write_text(
        """
        [product]
        name = "shop"
        [account]
        table = "owners"
        key = "id"
        identity = "id"
        query = '''select 'team-' || t.id as id, t.id as team_id, null as person_id from accounts t
                   union all select 'person-' || p.id, null, p.id from people p'''
        """
        + build_section("owners", 'where = "id = :account"', "id team_id person_id")
        + build_section(
            "sites", 'via = ["team_id -> owners(team_id)", "person_id -> owners(person_id)"]', "id team_id person_id"
        )
        + events.format("sites a where 'team-' || a.team_id = :account or 'person-' || a.person_id = :account")
    )
    findings = catalog_project.check_catalog()
    assert (findings.errors, findings.account_count, findings.row_count) == ([], 3, 6)


def test_account_id_in_two_rows_is_an_error(catalog_project):
    errors = catalog_project.check_catalog(
        "alter table accounts drop constraint accounts_pkey; insert into accounts values (3), (3)", ""
    ).errors
    assert errors == ["account.key: the id '3' is in several rows of accounts. Use a unique key."]


@pytest.mark.parametrize(
    ("setup_sql", "expected_severity"),
    [
        ("alter table files add unique (blob_id); insert into files values (2, 1)", "error"),
        ("insert into files values (1, 1), (1, 1), (2, 2)", "error"),
        ("alter table files drop constraint files_blob_id_fkey; insert into files values (1, 1), (2, 2)", "error"),
        ("insert into files values (2, 1), (2, 2)", "warning"),
        ("insert into files values (1, 1), (2, 1), (2, 2)", None),
    ],
)
def test_global_table_whose_rows_single_accounts_reference(catalog_project, setup_sql, expected_severity):
    sections = build_scoped_section("files", "blob_id") + build_section("blobs", "global = true", "id")
    findings = catalog_project.check_catalog(BLOBS_SQL + setup_sql, sections)
    severities = [
        severity
        for severity, messages in (("error", findings.errors), ("warning", findings.warnings))
        for message in messages
        if message.startswith("tables.blobs.global") and 'via = ["id <- files(blob_id)"]' in message
    ]
    assert severities == [expected_severity] * bool(expected_severity)


def test_global_error_names_the_union_of_reversed_scopes(catalog_project):
    names = ("customer", "staff", "store")
    setup_sql = "create table address (id int primary key); insert into address select generate_series(1, 6);"
    for index, name in enumerate(names):
        setup_sql += f"""
            create table {name} (account_id bigint, address_id int references address);
            insert into {name} select id, id + {2 * index} from accounts;"""
    sections = "".join(build_scoped_section(name, "address_id") for name in names)
    global_sections = sections + build_section("address", "global = true", "id")
    [error] = catalog_project.check_catalog(setup_sql, global_sections).errors
    suggested_scope = error.partition("Replace global with ")[2].partition(". If")[0]
    assert suggested_scope == f"via = {json.dumps([f'id <- {name}(address_id)' for name in names])}"
    assert catalog_project.check_catalog("", sections + build_section("address", suggested_scope, "id")).errors == []
    assert catalog_project.check_catalog("", global_sections + '[assertions]\nreference_data = "address"').errors == []


def test_global_rows_are_not_unowned_in_a_database_without_accounts(catalog_project):
    findings = catalog_project.check_catalog(
        "delete from accounts; create table plans as select 1 as id", build_section("plans", "global = true", "id")
    )
    assert findings.errors == []


def test_global_account_table_is_an_error(catalog_project):
    catalog_project.write_catalog("")
    catalog_project.path.write_text(
        catalog_project.path.read_text().replace('where = "id = :account"', "global = true")
    )
    [error] = catalog_project.check_catalog().errors
    assert error.startswith("tables.accounts.global: every account would get these rows")


def test_global_user_table_is_an_error_although_most_users_are_shared(catalog_project):
    [error] = catalog_project.check_catalog(
        """
        create table users (id int primary key); insert into users values (1), (2), (3);
        create table memberships as select a.id as account_id, u.id as user_id from accounts a, users u limit 5
        """,
        build_scoped_section("memberships", "user_id") + build_section("users", "global = true", "id"),
    ).errors
    assert error.startswith("tables.users.global: every account would get these rows, but 1 of the 3 rows")


def test_plans_with_one_account_each_can_be_global(catalog_project):
    findings = catalog_project.check_catalog(
        """
        create table plans (id int primary key); insert into plans values (1), (2);
        create table subscriptions as select id as account_id, id::int as plan_id from accounts;
        """,
        build_scoped_section("subscriptions", "plan_id") + build_section("plans", "global = true", "id"),
    )
    assert findings.errors == []


@pytest.mark.parametrize(
    ("columns_sql", "owned_values"),
    [
        ("a bigint references accounts, b int", "2, null"),
        ("account_id text, b int", "'2', null"),
        ("a int references tokens, b int", "1, null"),
        ("owner_id int, owner_type text", "2, 'Billing::Account'"),
    ],
)
def test_global_table_whose_rows_reference_an_account(catalog_project, columns_sql, owned_values):
    columns = " ".join(definition.split()[0] for definition in columns_sql.split(", "))
    findings = catalog_project.check_catalog(
        f"""
        create table tokens (id int primary key, holder bigint references accounts); insert into tokens values (1, 2);
        create table templates ({columns_sql}); insert into templates default values
        """,
        build_section("templates", "global = true", columns) + '[excluded]\ntokens = "Internal."',
    )
    assert findings.errors == []
    [error] = catalog_project.check_catalog(f"insert into templates values ({owned_values})").errors
    assert error.startswith("tables.templates.global: every account would get these rows")


def test_global_table_can_give_owned_rows_only_to_their_owner(catalog_project):
    findings = catalog_project.check_catalog(
        "create table templates (account_id bigint references accounts); insert into templates values (null), (1)",
        build_section(
            "templates", 'global = true\nwhere = "account_id is null or account_id = :account"', "account_id"
        ),
    )
    assert findings.errors == []


@pytest.mark.parametrize(
    ("change_sql", "expected_error"),
    [
        ("update apps set agency_id = account_id", None),
        ("update apps set agency_id = 2", "events.apps: accounts 1 and 2 both have the app web"),
        ("insert into apps select n, 2 from generate_series(1, 5000) n", "events.apps: account 2 has 5,001 apps"),
        ("update apps set account_id = null where id = 'ios'", "events: no account would get 3 of 6 events"),
        ("update events set app_id = null where id = 1", "events: no account would get 2 of 6 events: their app_id"),
        ("update events set id = null where id = 1", "events.fields.id: is null in 2 of 6 events"),
        ("update events set id = 2, name = 'click' where id = 1", "events.fields.id: different events of one app"),
        ("update events set ts = null where id = 1", "events.fields.ts: is null, infinite"),
        ("update events set ts = 'infinity' where id = 1", "events.fields.ts: is null, infinite"),
        ("update events set ts = '-infinity' where id = 1", "events.fields.ts: is null, infinite"),
        ("update events set received_at = null where id = 1", "events.fields.received_at: is null, infinite"),
        ("update events set received_at = 1735689600 where id = 1", "events.fields.received_at: is null, infinite"),
    ],
)
def test_events_that_would_be_lost_or_leaked_are_errors(catalog_project, change_sql, expected_error):
    errors = catalog_project.check_catalog(EVENTS_SQL + change_sql, EVENTS_TOML).errors
    assert [error[: len(expected_error or "")] for error in errors] == [expected_error] * bool(expected_error)


def test_event_that_was_received_twice_is_a_warning(catalog_project):
    findings = catalog_project.check_catalog(
        f"{EVENTS_SQL} update events set id = 2, received_at = received_at + 1 where id = 1", EVENTS_TOML
    )
    assert findings.errors == []
    assert any("identical copies of 2 events" in warning for warning in findings.warnings)


def test_events_that_are_omitted_on_purpose_are_not_errors(catalog_project):
    findings = catalog_project.check_catalog(
        f"{EVENTS_SQL} insert into events (app_id, name) values ('demo', 'view'), ('web', 'replay')",
        f"""{EVENTS_TOML}where = "name <> 'replay'"\nunowned = "The demo app." """,
    )
    assert findings.errors == []
    [note] = findings.notes
    assert note.startswith("events: no account would get 1 of 7 events")


def test_events_whose_sql_uses_the_account_are_checked(catalog_project):
    findings = catalog_project.check_catalog(
        f"""{EVENTS_SQL} alter table events add account_id bigint default 2;
        update events set id = 2, ts = null where id = 1""",
        f'{EVENTS_TOML}where = "account_id = :account"',
    )
    id_error, time_error = sorted(findings.errors)
    assert "the same id, for 1 id" in id_error
    assert "in 1 of 3 events" in time_error
    assert "cannot be counted" in findings.notes[0]


def test_global_view_that_omits_the_owner_of_its_rows_is_an_error(catalog_project):
    sections = build_section("titles", "global = true", "title") + '[excluded]\ndrafts = "Internal."'
    [error] = catalog_project.check_catalog(
        """
        create table drafts (account_id bigint, title text); insert into drafts values (2, 'a'), (null, 'b');
        create view titles as select title from drafts;
        """,
        sections,
    ).errors
    assert error.startswith("tables.titles.global: every account would get these rows, but in 1 row of drafts, ")
    assert catalog_project.check_catalog("delete from drafts where account_id = 2").errors == []


def test_case_insensitive_unique_assertion_is_tested(catalog_project):
    [error] = catalog_project.check_catalog(
        "create table users (email text unique); insert into users values ('a'), ('A'), ('b')",
        '[excluded]\nusers = "Internal."\n[assertions]\nunique = ["users(lower(email))"]',
    ).errors
    assert error.startswith("assertions.unique: users(lower(email)) is not unique: it has 1 value in more than one")


def test_excluded_child_of_an_excluded_events_table_is_not_a_stale_entry(catalog_project):
    findings = catalog_project.check_catalog(
        f"{EVENTS_SQL} create table internal_events () inherits (events)",
        EVENTS_TOML.replace("[events]", 'internal_events = "Our own tests."\n[events]'),
    )
    assert findings.errors == []
    assert [warning for warning in findings.warnings if warning.startswith("excluded.")] == []
