import re
import tomllib

import pytest

from offramp.errors import OfframpError
from offramp_cli.catalog_draft import write_draft
from offramp_cli.example import CATALOG

PROJECTS_SQL = """
create table projects (id bigint primary key, account_id bigint not null);
insert into projects values (10, 1), (20, 2);
"""
SHARED_PROJECTS_TOML = '[tables.projects]\nwhere = "account_id = :account"\nshared = true\ncolumns = ["id"]\n'


def get_scopes(catalog):
    return {name: table.get("where") or table["via"] for name, table in catalog["tables"].items()}


def test_foreign_keys_are_followed_regardless_of_name_and_column_count(catalog_project):
    catalog = catalog_project.draft_catalog("""
        alter table accounts add handle text unique;
        create table countries (id int primary key);
        create table "Order" (shop bigint references accounts, "No" int, primary key (shop, "No"));
        create schema sales;
        create table sales.lines (shop bigint not null, "order" int not null,
            country_id int not null references countries, foreign key (shop, "order") references "Order");
        create table pages ("user" bigint not null references accounts);
        create table mentions (handle text not null references accounts (handle));
        create table parts (account_id bigint not null) partition by list (account_id);
        create table parts_1 partition of parts for values in (1);
        create view totals as select 1 as account_id;
    """)
    assert get_scopes(catalog) == {
        "accounts": "id = :account",
        "Order": "shop = :account",
        "sales.lines": "shop, order -> Order",
        "pages": '"user" = :account',
        "mentions": "handle -> accounts(handle)",
        "parts": "account_id = :account",
    }
    assert list(catalog["review"]) == ["countries"]
    assert "# shop, order -> Order, by foreign key.\n# From there: accounts." in catalog_project.path.read_text()
    assert [error.split(":")[0] for error in catalog_project.check_catalog().errors] == ["review.countries"]


def test_foreign_keys_through_users_memberships_and_cycles_are_not_followed(catalog_project):
    catalog = catalog_project.draft_catalog("""
        create table logins (id int primary key, account_id bigint references accounts, email text, password_hash text);
        create table account_logins (id int primary key, login_id int references logins, account_id bigint);
        create table notes (login_id int not null references logins);
        create table badges (account_login_id int not null references account_logins);
        create table hens (id int primary key, egg_id int not null, old_account_id bigint);
        create table eggs (id int primary key, hen_id int not null);
    """)
    assert set(catalog["tables"]) == {"accounts", "account_logins"}
    assert "Holds people" in catalog["review"]["logins"]
    assert "only through login_id -> logins" in catalog["review"]["notes"]


def test_names_without_word_separators_are_matched(catalog_project):
    catalog = catalog_project.draft_catalog("""
        create table app_customuser (id int primary key, account_id bigint);
        create table app_teammembership (id int primary key, account_id bigint);
        create table app_grant (team_membership_id int not null);
        create table app_bookmark (custom_user_id int not null);
        create table app_dashboardtile (id int primary key, account_id bigint);
        create table app_tilenote (dashboard_tile_id int not null, name text, value text);
        create table app_personalapikey (account_id bigint, label text, mask text);
        create table app_accountinvite (id uuid primary key, account_id bigint);
    """)
    assert list(catalog["review"]) == ["app_bookmark", "app_grant"]
    assert {name: list(table["review"]) for name, table in catalog["tables"].items() if "review" in table} == {
        "app_accountinvite": ["id"],
        "app_personalapikey": ["mask"],
        "app_tilenote": ["value"],
    }


def test_sampled_rows_override_a_misleading_name(catalog_project):
    catalog = catalog_project.draft_catalog(f"""{PROJECTS_SQL}
        create table tickets (project_id bigint not null);
        insert into tickets values (10), (555), (556);
        create table reports (account_id bigint, project_id bigint);
        insert into reports values (1, 10), (null, 20);
        create table repos (account_id bigint not null, project_id bigint not null);
        insert into repos values (2, 10), (1, 20);
        create table boards (id bigint primary key, account_id bigint not null);
        insert into boards values (1, 1);
        create table pins (project_id bigint not null, board_id bigint);
        insert into pins values (10, 1), (20, 1);
        create table cards (project_id bigint not null, board_id bigint not null);
        insert into cards values (10, 1);
        create table mirrors (project_id text not null);
        create table remarks (account_id bigint, remark text, plain text);
        insert into remarks values (1, 'https://u:pw@db.example', 'see https://example.com/a-long-title-of-2024-words');
    """)
    review = catalog["review"]
    assert "most values of project_id are not in projects" in review["tickets"]
    assert "account_id can be null. Such rows follow project_id -> projects" in review["reports"]
    assert "different accounts in 2 of the rows" in review["repos"]
    assert "different accounts in 1 of the rows" in review["pins"]
    assert "several paths" in review["cards"]
    assert "the same account in 1 sampled row" in review["cards"]
    assert "project_id is text, but projects.id is bigint" in review["mirrors"]
    assert list(catalog["tables"]["remarks"]["review"]) == ["remark"]


def test_account_column_with_another_name_is_suggested_and_accepted(catalog_project):
    catalog_project.draft_catalog(
        ";".join(f"create table {name} (id int primary key, tenant_id bigint)" for name in "abc")
    )
    assert catalog_project.last_additions.likely_account_column == "tenant_id"
    catalog_project.path.unlink()
    assert get_scopes(catalog_project.draft_catalog(account_columns=["tenant_id"]))["b"] == "tenant_id = :account"


def test_uncommented_proposal_passes_the_check(catalog_project):
    catalog_project.draft_catalog("""
        create table users (id int primary key, email text);
        create table memberships (user_id int, account_id bigint);
        insert into users values (7, 'a@example.com'), (8, 'b@example.com');
        insert into memberships values (7, 1), (7, 2), (8, 2);
    """)
    active_text, proposal = catalog_project.path.read_text().split("# # Holds people")
    catalog_project.path.write_text(
        re.sub("(?m)^users = .*\n", "", active_text) + re.sub("(?m)^# ", "", "# # " + proposal)
    )
    findings = catalog_project.check_catalog(preview_account="1")
    assert findings.errors == []
    row_counts = {preview.name: preview.row_count for preview in findings.previews}
    assert row_counts == {"accounts": 1, "memberships": 1, "users": 1}


def test_events_are_mapped_and_columns_under_review_are_null(catalog_project):
    events = catalog_project.draft_catalog(f"""{PROJECTS_SQL}
        create table calendar_events (id int, project_id bigint, title text, created_at timestamptz);
        create table sites (id bigint primary key, project_id bigint not null);
        create table "PageView" (id uuid, "siteId" bigint not null, "createdAt" timestamp, "time" timestamptz,
            "anonymousId" text, referer text, props jsonb, value text);
    """)["events"]
    assert events["table"] == "PageView"
    assert events["apps"] == (
        "select t.id from sites t where t.project_id in (select t2.id from projects t2 where t2.account_id = :account)"
    )
    mapped_fields = {name: sql for name, sql in events["fields"].items() if sql != "null"}
    assert mapped_fields == {
        "app_id": "siteId", "ts": "time", "received_at": "createdAt", "visitor_id": "anonymousId", "referrer": "referer"
    }  # fmt: skip
    assert [error for error in catalog_project.check_catalog().errors if error.startswith("events")] == []


def test_events_without_received_at_are_only_proposed(catalog_project):
    assert "events" not in catalog_project.draft_catalog(
        "create table hits (id int, account_id bigint, ts timestamp, browser text)"
    )
    assert "# # Confirm that your server, not the device, sets ts." in catalog_project.path.read_text()


def test_special_characters_in_names_are_escaped(catalog_project):
    name = 'x]\n[tables.y] "é" \\ 😀'
    quoted_name = '"' + name.replace('"', '""') + '"'
    catalog = catalog_project.draft_catalog(f"""
        create table {quoted_name} (account_id bigint, {quoted_name} text, "tök'en secret" text);
        create schema s; create table s.{quoted_name} (id int);
    """)
    assert catalog["tables"][name]["columns"] == ["account_id", name]
    assert list(catalog["review"]) == [f"s.{name}"]
    assert len(catalog_project.check_catalog().errors) == 2


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_second_run_adds_only_new_tables_and_columns(catalog_project, newline):
    catalog_project.draft_catalog(
        f"{PROJECTS_SQL} create table zones (account_id bigint, token text); create table plans (id int)"
    )
    edited_text = catalog_project.path.read_text().replace(
        "[tables.projects]", "[tables.Projects]  # mine\ndescription = 'Mine.'"
    )
    catalog_project.path.write_text(edited_text, newline=newline)
    bytes_before = catalog_project.path.read_bytes()
    catalog_project.draft_catalog()
    assert not catalog_project.last_additions
    assert catalog_project.path.read_bytes() == bytes_before

    catalog = catalog_project.draft_catalog(
        """
        alter table projects add name text, add totp_secret text, add config jsonb;
        alter table zones add pin int;
        create table tasks (project_id bigint not null);
        create table countries (id int);
        create table schema_migrations (version text);
        """,
        account_table=None,
    )
    bytes_after = catalog_project.path.read_bytes()
    assert bytes_after.count(newline.encode()) == bytes_after.count(b"\n")
    assert set(bytes_before.splitlines()) - set(bytes_after.splitlines()) == {b'columns = ["id", "account_id"]'}
    assert catalog["tables"]["Projects"]["columns"] == ["id", "account_id", "name"]
    assert list(catalog["tables"]["Projects"]["review"]) == ["totp_secret", "config"]
    assert list(catalog["tables"]["zones"]["review"]) == ["token", "pin"]
    assert bytes_after.index(b"review.pin") < bytes_after.index(b"# [tables.plans]")
    assert catalog["tables"]["tasks"]["via"] == "project_id -> projects"
    assert (list(catalog["review"]), list(catalog["excluded"])) == (["plans", "countries"], ["schema_migrations"])


@pytest.mark.parametrize(
    "projects_toml",
    [
        SHARED_PROJECTS_TOML + 'review = { x = "?" }',
        SHARED_PROJECTS_TOML + "[tables.projects.fields.id]",
        '[excluded]\n"proj*" = "Internal."',
    ],
)
def test_new_table_is_not_scoped_through_a_shared_or_excluded_table(catalog_project, projects_toml):
    catalog_project.write_catalog(projects_toml)
    catalog = catalog_project.draft_catalog(
        f"{PROJECTS_SQL} alter table projects add secret text; create table tasks (project_id bigint)"
    )
    assert list(catalog["review"]) == ["tasks"]
    assert not [error for error in catalog_project.check_catalog().errors if "not classified" in error]


def test_example_catalog_gets_no_additions(example, tmp_path):
    path = tmp_path / "catalog.toml"
    path.write_bytes(CATALOG.read_bytes())
    assert not write_draft(example.reader_dsn, path, "tenants")
    assert tomllib.loads(path.read_text()) == tomllib.loads(CATALOG.read_text())


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"account_table": "acounts"}, "did you mean accounts"),
        ({"account_table": None}, "--account-table"),
        ({"account_table": "pairs"}, "--account-key"),
        ({"account_columns": ["tenant_id"]}, "no table has a column tenant_id"),
        ({"product_name": "a/b"}, "product.name"),
    ],
)
def test_invalid_option_is_reported_and_no_file_is_written(catalog_project, options, expected_message):
    with pytest.raises(OfframpError, match=expected_message):
        catalog_project.draft_catalog("create table pairs (a int, b int, primary key (a, b))", **options)
    assert not catalog_project.path.exists()


def test_invalid_catalog_is_not_modified(catalog_project):
    catalog_project.path.write_text("[product\n")
    with pytest.raises(OfframpError, match="not valid TOML"):
        catalog_project.draft_catalog()
    assert catalog_project.path.read_text() == "[product\n"
