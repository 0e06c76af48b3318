"""Runs the commands and applies the edits in docs/getting-started.md."""

import json

from tests.support.manual import read_code_blocks, run_shell

GUIDE_DATABASE_SQL = """
create table accounts (id bigint primary key, name text);
create table users (id bigint primary key, email text, password_digest text);
create table memberships (account_id bigint, user_id bigint);
create table projects (id bigint primary key, account_id bigint, name text, settings jsonb, share_slug text);
create table events (id bigint primary key, project_id bigint, name text, path text, created_at timestamptz);
create table feature_flags (name text);
insert into accounts values (41, 'Other'), (42, 'Ours');
insert into users values (1, 'a@example.com', 'x'), (2, 'b@example.com', 'y');
insert into memberships values (41, 1), (41, 2), (42, 2);
insert into projects values (1, 41, 'Other', '{}', 'x'), (2, 42, 'Ours', '{"theme": "dark"}', 'y');
insert into events values (1, 1, 'view', '/', now() - interval '1 day'), (2, 2, 'view', '/', now() - interval '1 day');
"""


def extract_diff_side(diff, sign):
    """Return the old text of `diff` if `sign` is "-", and the new text if it is "+"."""
    return "".join(line[1:] + "\n" for line in diff.splitlines() if line[:1] in (sign, " ", ""))


def test_getting_started_guide_produces_a_verified_export(database, tmp_path):
    database.execute_sql(GUIDE_DATABASE_SQL)
    role, catalog_path = f"{database.name}_offramp", tmp_path / "catalog.toml"
    environment_script = output = ""
    for language, text in read_code_blocks("getting-started.md"):
        if language == "sql":
            database.execute_sql(text.replace("offramp", role))
        elif language == "diff":
            draft = catalog_path.read_text("utf-8")
            old_text, new_text = extract_diff_side(text, "-"), extract_diff_side(text, "+")
            assert old_text in draft
            catalog_path.write_text(draft.replace(old_text, new_text), "utf-8")
        elif language == "toml":
            catalog_path.write_text(f"{catalog_path.read_text('utf-8')}\n{text}", "utf-8")
        elif text.startswith("export"):
            address = f"{database.server.host}:{database.server.port}/{database.name}"
            environment_script = text.replace("localhost:5432/app", address).replace("//offramp", f"//{role}")
        elif language == "sh":
            output += run_shell(environment_script + text, tmp_path)

    tables = json.loads((tmp_path / "export" / "manifest.json").read_text())["tables"]
    assert {table["name"]: table["rows"] for table in tables} == dict.fromkeys(
        ["accounts", "events", "memberships", "projects", "users"], 1
    )
    for expected_text in ("keys in settings: theme", "0 errors", "Verified export", "Verified events", "already names"):
        assert expected_text in output
    assert "Verified warehouse: warehouse export, 2 rows in 2 tables" in output
    assert "Switches for our own rollouts." in (tmp_path / "register" / "index.html").read_text("utf-8")
