import io
import os
import pty
import signal
import subprocess
import tomllib

import pytest
from typer.testing import CliRunner

from offramp_cli.catalog_review import ReviewDialog
from offramp_cli.main import app
from tests.support.commands import OFFRAMP_EXECUTABLE

SETUP_SQL = """
create table users (id int primary key, password_hash text); insert into users values (1, 'hunter2'), (2, 'hunter3');
create table hooks (account_id bigint primary key, password_hash text, config jsonb, extra jsonb);
insert into hooks values (1, 'hunter4', '{"url": {"apiKey": "hunter5"}}', null);
create table memberships (account_id bigint, user_id int); insert into memberships values (1, 1), (2, 1), (2, 2);
create table flags (name text); create table jobs (name text);
"""
SECTIONS = """
[tables.hooks]  # mine
where = "account_id = :account"
columns = ["account_id"]
review.password_hash = "Named like a credential."
review.config = "Is jsonb."
review.extra = "Is jsonb."
[excluded]
memberships = "Internal."
[review]
flags = "No path."
jobs = "No path."
users = "Holds people."

# # Holds people.
# [tables.users]
# where = "id in (select m.user_id from memberships m where m.account_id = :account)"
# shared = true
# columns = ["id"]
# review.password_hash = "In a table of people."

# # No path.
# [tables.flags]
# where = "fill_this_in = :account"
# columns = ["name"]
"""


@pytest.fixture
def project(catalog_project):
    catalog_project.database.execute_sql(SETUP_SQL)
    catalog_project.write_catalog(SECTIONS)
    return catalog_project


@pytest.fixture
def run_review(catalog_project, monkeypatch, capsys):
    """Return a function that types `input_lines`, all of which must be asked for, and returns the output."""

    def run_review(*input_lines):
        monkeypatch.setattr("sys.stdin", stdin := io.StringIO("".join(f"{line}\n" for line in input_lines)))
        ReviewDialog(catalog_project.database.dsn, catalog_project.path).run_dialog()
        assert stdin.read() == ""
        return capsys.readouterr().out

    return run_review


def read_catalog(project):
    return tomllib.loads(project.path.read_text("utf-8-sig"))


def build_arguments(project):
    return ["catalog", "review", "--dsn", project.database.dsn, "--catalog", str(project.path)]


def test_decisions_produce_a_catalog_that_passes_the_check(project, run_review):
    project.path.write_bytes(project.path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    project.path.chmod(0o600)
    output = run_review("a", "x", "Ours.", "all", "d", "", "1", "e", "none", "", "drop", "Unused.")

    catalog = read_catalog(project)
    assert catalog["excluded"] == {"memberships": "Internal.", "flags": "Ours.", "jobs": "Ours."}
    assert catalog["tables"]["hooks"]["columns"] == ["account_id", "config"]
    assert list(catalog["tables"]["hooks"]["dropped"]) == ["password_hash", "extra"]
    assert catalog["tables"]["users"]["dropped"] == {"password_hash": "A credential or other security data."}
    assert project.check_catalog().errors == []

    for evidence in ("goes to at least one account (2 checked)", "Keys named like secrets: apiKey", "length 7"):
        assert evidence in output
    assert "hunter" not in output
    content = project.path.read_bytes()
    assert content.startswith(b"\xef\xbb\xbf")
    assert content.count(b"\n") == content.count(b"\r\n")
    assert b"[tables.hooks]  # mine" in content
    assert b"fill_this_in" not in content
    assert project.path.stat().st_mode & 0o777 == 0o600


def test_scope_that_the_user_writes_is_tested_before_it_is_accepted(project, run_review):
    output = run_review("w", "true", "w", "id = :account and id < 2", "s", "a", "g", "a", "q")
    assert "Error: tables.users.where: has no :account placeholder" in output
    assert "no account would get 1 of 2 rows" in output
    assert "Type the letter" in output  # an incomplete proposal cannot be accepted
    catalog = read_catalog(project)
    assert catalog["tables"]["flags"] == {"global": True, "columns": ["name"]}
    assert list(catalog["review"]) == ["jobs", "users"]


def test_values_are_shown_on_request_and_a_decision_can_be_undone(project, run_review):
    original_text = project.path.read_text()
    assert "hunter4" in run_review("s", "s", "s", "v", "e", "u", "q")
    assert project.path.read_text() == original_text


def test_proposal_for_a_table_that_the_user_has_added_cannot_be_accepted(project, run_review):
    project.write_catalog(f'[tables.users]\nglobal = true\ncolumns = ["id"]\n{SECTIONS}')
    assert "The proposal cannot be accepted" in run_review("a", "q")


def test_drafted_settings_and_event_fields_are_completed(catalog_project, run_review):
    database = catalog_project.database
    catalog_project.draft_catalog(f"""
        alter database {database.name} set timezone = 'Asia/Tokyo';
        create table events (id int primary key, account_id bigint, created_at timestamp, path text, props jsonb)
    """)
    output = run_review("e", "c", "Nowhere/Land", "c", "Europe/Berlin", "a")
    assert output.count("The query failed: database.timezone") == 1
    catalog = read_catalog(catalog_project)
    assert catalog["database"] == {"timezone": "Europe/Berlin"}
    assert catalog["events"]["fields"]["properties"] == "props"


def test_without_a_terminal_the_questions_are_listed_and_nothing_changes(project):
    original_text = project.path.read_text()
    result = CliRunner().invoke(app, build_arguments(project), input="a\n" * 10)
    assert result.exit_code == 1
    assert "hooks.config: Is jsonb.\n" in result.output
    assert "6 questions still open" in result.output
    assert project.path.read_text() == original_text

    project.write_catalog("")
    assert CliRunner().invoke(app, build_arguments(project)).exit_code == 0


@pytest.mark.long
def test_interrupt_keeps_the_earlier_decisions(project, request):
    # A shell's background job ignores SIGINT, and the command would inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    controller, terminal = pty.openpty()
    command = [OFFRAMP_EXECUTABLE, *build_arguments(project)]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        os.write(controller, b"a\n")
        next(line for line in process.stdout if b"flags (" in line)
        process.send_signal(signal.SIGINT)
        output = process.stdout.read().decode()
    os.close(controller)
    os.close(terminal)
    assert process.returncode == 130
    assert "Traceback" not in output
    assert "6 questions still open" in output
    assert "users" in read_catalog(project)["tables"]
