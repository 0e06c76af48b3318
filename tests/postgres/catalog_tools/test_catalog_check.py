import re

import pytest
from typer.testing import CliRunner

from offramp_cli.catalog_check import check_catalog
from offramp_cli.main import app

NOTES_SQL = """
create table notes (id int primary key, account_id bigint, reader_id bigint, body json);
create index on notes (account_id);
insert into notes values (1, 1, 2, '{"a": {"apiKey": "\\u0000"}, "b": [{"c": "\\ud83d"}]}'), (2, 2, 2, '3');
"""
NOTES_COLUMNS_TOML = 'columns = ["id", "account_id", "reader_id", "body"]\n'


def get_key_paths(messages):
    return sorted(message.split(": ")[0] for message in messages)


def test_example_catalog_has_no_findings(example):
    findings = check_catalog(example.reader_dsn, example.catalog, preview_account=example.account)
    assert (findings.errors, findings.warnings, findings.account_count) == ([], [], 6)
    row_counts = {preview.name: preview.row_count for preview in findings.previews}
    assert row_counts["touchpoints"] == example.query_value(
        "select count(*) from touchpoints where tenant_id = 'bikeshop'"
    )


def test_all_findings_are_reported_together_and_rejected_sql_is_not_executed(catalog_project):
    findings = catalog_project.check_catalog(
        f"""{NOTES_SQL}
        alter table notes add totp_secret text, add extra jsonb;
        create table new_table (id int); create table plans (id int);
        create table leaky (id int primary key, account_id bigint); create table child (leaky_id int);
        create table typo (account_id bigint);
        create sequence runs;
        """,
        f"""
        [excluded]
        dropped_table = "Internal."
        [review]
        plans = "Unsure."
        [tables.notes]
        where = "account_id = :account"
        {NOTES_COLUMNS_TOML.replace("]", ', "title"]')}
        review.extra = "Is jsonb."
        [tables.leaky]
        where = "true); commit; select nextval('runs'); select (1"
        columns = ["id", "account_id"]
        [tables.child]
        via = "leaky_id -> leaky"
        columns = ["leaky_id"]
        [tables.typo]
        where = "acount_id = :account"
        columns = ["account_id"]
        [tables.gone]
        where = "account_id = :account"
        columns = ["id"]
        """,
    )
    assert get_key_paths(findings.errors) == [
        "new_table",
        "review.plans",
        "tables.gone",
        "tables.leaky.where",
        "tables.notes",
        "tables.notes.columns",
        "tables.notes.review.extra",
        "tables.typo",
    ]
    assert "tables.notes: not classified: totp_secret. Add each to columns or dropped." in findings.errors
    assert get_key_paths(findings.warnings) == ["excluded.dropped_table"]
    assert catalog_project.database.query_value("select is_called from runs") is False


def test_row_in_two_accounts_is_an_error_unless_the_table_is_shared(catalog_project):
    section = f'[tables.notes]\nwhere = "account_id = :account or reader_id = :account"\n{NOTES_COLUMNS_TOML}'
    [error] = catalog_project.check_catalog(NOTES_SQL, section).errors
    assert error.startswith("tables.notes: accounts 1 and 2 would both get the same row.")
    assert catalog_project.check_catalog("", section + "shared = true").errors == []


def test_shared_app_and_unmapped_event_fields_are_errors(catalog_project):
    findings = catalog_project.check_catalog(
        "create table apps as select 5 as id, id as account_id from accounts; create table hits (id int)",
        """
        [excluded]
        "*" = "Internal."
        [events]
        table = "hits"
        apps = "select id from apps where account_id = :account"
        """,
    )
    unmapped_fields_error, shared_app_error = findings.errors
    assert "accounts 1 and 2 both have the app 5" in shared_app_error
    assert "hits has no column app_id, ts" in unmapped_fields_error


def test_row_security_and_missing_privileges_are_errors_with_a_remediation(catalog_project):
    role, dsn = catalog_project.database.create_role()
    findings = catalog_project.check_catalog(
        f"""{NOTES_SQL}
        alter table notes enable row level security;
        create table locked (account_id bigint primary key, x int);
        grant select on accounts, notes to {role}; grant select (account_id) on locked to {role}
        """,
        f"""
        [tables.notes]
        where = "account_id = :account"
        {NOTES_COLUMNS_TOML}
        [tables.locked]
        where = "account_id = :account"
        columns = ["account_id", "x"]
        """,
        dsn=dsn,
    )
    privilege_error, row_security_error = findings.errors
    assert privilege_error.startswith("privileges: the role lacks 1 privilege")
    assert findings.grants == [f'GRANT SELECT ("x") ON "public"."locked" TO "{role}";']
    assert "BYPASSRLS" in row_security_error


def test_creating_the_suggested_indexes_resolves_the_warnings(catalog_project):
    catalog_project.draft_catalog("""
        create table "Sites" (id int primary key, account_id bigint not null);
        create index on "Sites" (account_id) where id > 0;
        create table goals (site_id int not null) partition by hash (site_id);
        create table events (id int, site_id int not null, ts timestamptz, received_at timestamptz, browser text);
        create table tags (id int, name text); create table taggings (tag_id int, account_id bigint);
    """)
    text = re.sub("(?m)^tags = .*\n", "", catalog_project.path.read_text())
    catalog_project.path.write_text(f"""{text}
        [tables.tags]
        where = "exists (select from taggings t where t.tag_id = tags.id and t.account_id = :account)"
        columns = ["id", "name"]
        [assertions]
        unique = ["tags(id)"]
    """)
    findings = catalog_project.check_catalog()
    assert findings.errors == []
    assert set(findings.script) == {
        'CREATE INDEX CONCURRENTLY ON "public"."Sites" ("account_id");',
        'CREATE INDEX ON "public"."goals" ("site_id");',
        'CREATE INDEX CONCURRENTLY ON "public"."events" ("site_id", "ts");',
        'CREATE INDEX CONCURRENTLY ON "public"."events" ("site_id", "received_at");',
        'CREATE INDEX CONCURRENTLY ON "public"."tags" ("id");',
        'CREATE INDEX CONCURRENTLY ON "public"."taggings" ("account_id");',
    }
    for statement in findings.script:
        catalog_project.database.execute_sql(statement)
    assert catalog_project.check_catalog().warnings == []


def test_null_event_field_with_an_exported_column_is_a_warning(catalog_project):
    catalog_project.draft_catalog("""
        create table events (id int, account_id bigint, created_at timestamptz, properties jsonb);
        create index on events (account_id, created_at)
    """)
    reviewed_text = re.sub(r'"\]\nreview\.properties.*', '", "properties"]', catalog_project.path.read_text())
    catalog_project.path.write_text(reviewed_text.replace("[events.fields]", '[events.fields]\nproperties = "null"'))
    findings = catalog_project.check_catalog()
    assert (findings.errors, get_key_paths(findings.warnings)) == ([], ["events.fields.properties"])


def test_preview_counts_rows_and_finds_json_keys_at_any_depth(catalog_project):
    findings = catalog_project.check_catalog(
        NOTES_SQL, f'[tables.notes]\nwhere = "account_id = :account"\n{NOTES_COLUMNS_TOML}', preview_account=" 01"
    )
    assert [(preview.name, preview.row_count, preview.json_keys) for preview in findings.previews] == [
        ("accounts", 1, {}),
        ("notes", 1, {"body": ["a", "apiKey", "b", "c"]}),
    ]
    assert "body has keys named like secrets: apiKey" in findings.warnings[0]
    assert "no account '9'" in catalog_project.check_catalog(preview_account="9").errors[0]


def test_database_without_accounts_is_a_warning(catalog_project):
    findings = catalog_project.check_catalog("drop table accounts; create table accounts (id uuid primary key)", "")
    assert (findings.errors, get_key_paths(findings.warnings)) == ([], ["account.table"])


@pytest.mark.parametrize(
    ("encode_catalog", "expected_output"),
    [
        (lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), "0 errors"),
        (lambda text: text.replace("\n", " \t\n").replace('"accounts"', '" Accounts "').rstrip().encode(), "0 errors"),
        (lambda text: text.encode("utf-16"), "is not UTF-8"),
        (lambda text: text.replace('"shop"', "“shop”").encode(), "line 3"),
        (lambda text: text.replace("columns", "colums").encode(), "did you mean columns"),
    ],
)
def test_check_command_handles_encodings_whitespace_and_typos(catalog_project, encode_catalog, expected_output):
    catalog_project.write_catalog("")
    catalog_project.path.write_bytes(encode_catalog(catalog_project.path.read_text()))
    result = CliRunner().invoke(
        app, ["catalog", "check", "--dsn", catalog_project.database.dsn, "--catalog", str(catalog_project.path)]
    )
    assert expected_output in result.output
    assert result.exit_code == (expected_output != "0 errors")


def test_account_id_with_a_url_delimiter_is_an_error(catalog_project):
    findings = catalog_project.check_catalog(
        "alter table accounts alter id type text; insert into accounts values ('1/2')", ""
    )
    assert findings.errors[0].startswith("account.key: the id '1/2' contains one of / ? # %")


def test_account_id_with_trailing_whitespace_is_an_error(catalog_project):
    findings = catalog_project.check_catalog(
        "alter table accounts alter id type text; insert into accounts values ('1 ')", ""
    )
    assert findings.errors[0].startswith("account.key: the id '1 ' contains one of")
