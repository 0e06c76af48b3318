"""The output, the exit code, the script and the time budget of `offramp catalog check`."""

import subprocess

import pytest
from typer.testing import CliRunner

from offramp_cli.catalog_check import check_catalog
from offramp_cli.main import app

NOTES_TOML = '[tables.notes]\nwhere = "account_id = :account"\ncolumns = ["account_id"]\n'


def run_check(catalog_project, *options, dsn=None):
    arguments = ["--dsn", dsn or catalog_project.database.dsn, "--catalog", catalog_project.path, *options]
    return CliRunner().invoke(app, ["catalog", "check", *map(str, arguments)])


def run_script(database, path):
    psql = database.server.bin_directory / "psql"
    subprocess.run([psql, "-qX", "-v", "ON_ERROR_STOP=1", "-f", path, database.dsn], check=True, timeout=60)


@pytest.mark.parametrize("setup_sql", ["", "revoke usage on schema public from public"])
def test_script_grants_everything_that_the_catalog_reads_and_nothing_else(catalog_project, tmp_path, setup_sql):
    database, script_path = catalog_project.database, tmp_path / "grants.sql"
    role, dsn = database.create_role()
    names = [f"items_{number}" for number in range(12)]
    database.execute_sql(
        "".join(f"create table {name} (account_id bigint primary key);" for name in names)
        + f"""
        create schema "Billing"; create table "Billing"."In""voices" (account_id bigint primary key);
        create table users (id int primary key, password text); grant select (id) on users to {role};
        create table memberships (account_id bigint, user_id int, email text, primary key (account_id, user_id));
        create table raw_notes (account_id bigint primary key); create table secrets (id int);
        create view notes with (security_invoker) as select * from raw_notes;
        create table apps (id text primary key, account_id bigint unique);
        create table events (app_id text, id int, ts timestamptz unique, received_at timestamptz unique);
        create function double(bigint) returns bigint immutable language sql as 'select $1 * 2';
        revoke execute on function double from public; {setup_sql}
        """
    )
    catalog_project.write_catalog(
        "".join(NOTES_TOML.replace("notes", name) for name in ("notes", *names, """'Billing.In"voices'"""))
        + """
        fields.account_id.sql = "double(account_id)"
        [tables.users]
        where = "id in (select m.user_id from memberships m where m.account_id = :account)"
        shared = true
        columns = ["id"]
        dropped.password = "Secret."
        [excluded]
        "*" = "Internal."
        [events]
        table = "events"
        apps = "select a.id from apps a where a.account_id = :account"
        """
    )
    result = run_check(catalog_project, "--script", script_path, dsn=dsn)
    assert result.exit_code == 1
    assert "1 error, 0 warnings" in result.output
    assert script_path.read_text() in result.output

    run_script(database, script_path)
    assert "0 errors, 0 warnings" in run_check(catalog_project, "--script", script_path, dsn=dsn).output
    assert script_path.read_text() == ""
    assert database.query_rows(
        "select has_table_privilege(%s, 'secrets', 'select'), has_column_privilege(%s, 'users', 'password', 'select')",
        [role, role],
    ) == [(False, False)]


def test_script_builds_the_index_of_each_partition_concurrently_and_once(catalog_project, tmp_path):
    database, script_path = catalog_project.database, tmp_path / "indexes.sql"
    database.execute_sql("""
        create table notes (account_id bigint) partition by list (account_id);
        create table notes_1 partition of notes for values in (1); create index on notes_1 (account_id);
        create table notes_other partition of notes default partition by list (account_id);
        create table notes_2 partition of notes_other for values in (2);
    """)
    catalog_project.write_catalog(NOTES_TOML)
    assert run_check(catalog_project, "--script", script_path).exit_code == 0
    assert script_path.read_text().splitlines() == [
        'CREATE INDEX CONCURRENTLY ON "public"."notes_2" ("account_id");',
        'CREATE INDEX ON "public"."notes" ("account_id");',
    ]
    run_script(database, script_path)
    assert "0 warnings" in run_check(catalog_project).output
    assert database.query_value("select count(*) from pg_indexes where tablename like 'notes%'") == 4


@pytest.mark.long
def test_query_that_exceeds_the_time_budget_is_named_and_the_others_run(catalog_project):
    catalog_project.database.execute_sql("""
        create table raw_notes as select id as account_id from accounts;
        create view notes as select account_id from raw_notes where pg_sleep(600) is not null;
    """)
    catalog_project.write_catalog(NOTES_TOML + NOTES_TOML.replace("notes", "raw_notes"))
    result = run_check(catalog_project, "--time-budget", 8)
    assert result.exit_code == 3
    assert "not checked: tables.notes: rows with two owners or none: the query timed out" in result.output
    assert "Checked 4 rows in 2 tables for 2 accounts" in result.output
    assert "1 check not finished" in result.output


def test_no_query_starts_after_the_time_budget(catalog_project):
    findings = catalog_project.check_catalog("", "", time_budget_seconds=0)
    assert (findings.errors, findings.table_count) == ([], 0)
    assert findings.unchecked == [
        "tables.accounts: rows with two owners or none: the time budget was used up. Raise --time-budget."
    ]


@pytest.mark.long
def test_table_that_a_migration_locks_is_named_and_the_others_are_checked(catalog_project):
    catalog_project.database.execute_sql("create table notes (account_id bigint primary key)")
    catalog_project.write_catalog(NOTES_TOML)
    with catalog_project.database.open_connection() as migration:
        findings = check_catalog(
            catalog_project.database.dsn, catalog_project.path, on_progress=lambda *_: migration.execute("lock notes")
        )
    [message] = findings.unchecked
    assert message.startswith("tables.notes: rows with two owners or none: the table is locked")
    assert findings.table_count == 1


def test_accounts_option_is_accepted_and_ignored(catalog_project):
    catalog_project.write_catalog("")
    result = run_check(catalog_project, "--accounts", 100)
    assert result.exit_code == 0
    assert "all accounts are compared" in result.stderr


@pytest.mark.parametrize("command", [["catalog", "check"], ["export", "full", "--account", "1", "--out", "~/export"]])
def test_home_directory_is_expanded_in_the_catalog_path(catalog_project, monkeypatch, command):
    catalog_project.path.write_text("[product")
    monkeypatch.setenv("HOME", str(catalog_project.path.parent))
    result = CliRunner().invoke(app, [*command, "--dsn", catalog_project.database.dsn, "--catalog=~/catalog.toml"])
    assert f"{catalog_project.path}: " in result.output + str(result.exception)
    assert "is not valid TOML" in result.output + str(result.exception)
