import json
import os
import re
import signal
from datetime import date, timedelta

import pytest

from offramp_cli.example import ACCOUNT, DEMO, PRIVATE_MARKERS, change_records, create_example
from offramp_cli.example.uploads import add_uploads
from tests.support.attachments import read_attachments
from tests.support.commands import start_command
from tests.support.delta import read_with_delta_rs
from tests.support.exports import count_rows, query_json_rows, read_events, read_full_export


def test_both_demo_exports_match_the_database_and_no_process_survives(tmp_path, database):
    (tmp_path / ".offramp-demo").touch()
    (tmp_path / "full").mkdir()
    (tmp_path / "full/of-an-earlier-demo.zip").touch()
    with start_command("demo", "--out", tmp_path) as demo:
        assert demo.wait_for_exit() == 0, demo.output
        assert demo.find_surviving_processes() == []
    assert {path.name for path in tmp_path.iterdir()} == {".offramp-demo", "full", "warehouse"}
    assert [path.name[-8:] for path in sorted((tmp_path / "full").glob("*.zip"))] == [
        "-001.zip",
        "-002.zip",
        "-003.zip",
    ]

    # The same seed and day reproduce the rows of the demo's database.
    first_run = json.loads(min(tmp_path.glob("warehouse/runs/*")).read_text())
    create_example(database.dsn, today=date.fromisoformat(first_run["days"][0]) + timedelta(days=DEMO.day_count))
    full_export = read_full_export(tmp_path / "full")
    for table in ("conversions", "raw_events"):
        columns = ", ".join(field["name"] for field in full_export.get_table_entry(table)["fields"])
        expected = query_json_rows(database, f"select {columns} from {table} where tenant_id = '{ACCOUNT}'")
        assert expected
        assert count_rows(full_export.read_json_rows(table)) == count_rows(expected)
    objects = {}
    add_uploads(database.dsn, objects.__setitem__)
    expected_files = [content for key, content in objects.items() if f"/{ACCOUNT}/" in key]
    assert expected_files
    assert sorted(read_attachments(full_export).values()) == sorted(expected_files)
    assert not any(full_export.contains_text(marker) for marker in PRIVATE_MARKERS)

    expected = database.query_rows(
        "select app_id, id::text, visitor_id, url from events "
        "where type <> 'replay' and app_id in (select id from apps where tenant_id = %s)",
        [ACCOUNT],
    )
    events = read_events(tmp_path / "warehouse")
    actual = [(event["app_id"], event["id"], event["visitor_id"], event["url"]) for event in events]
    assert sorted(actual) == sorted(expected)

    change_records(database.dsn)
    assert "2 of 3 tables changed" in demo.output
    expected = database.query_rows(
        "select i.id from conversion_items i join conversions c on c.id = i.conversion_id where c.tenant_id = %s",
        [ACCOUNT],
    )
    rows = read_with_delta_rs(tmp_path / "warehouse/tables/conversion_items")
    assert sorted((row["id"],) for row in rows) == sorted(expected)
    expected = database.query_rows(
        "select traits ->> 'country', count(*), sum(value) from events e join identities i on external_id = user_id "
        "where type = 'purchase' and tenant_id = %s and app_id like tenant_id || '-%%' group by 1 order by 3 desc",
        [ACCOUNT],
    )
    assert re.findall(r"│ (\w\w) +│ +(\d+) │ +([\d.]+) │", demo.output) == [tuple(map(str, row)) for row in expected]


@pytest.mark.long
def test_ctrl_c_leaves_no_file_or_process(tmp_path):
    with start_command("demo", "--out", tmp_path) as demo:
        demo.read_until_text("Create an export key")
        os.killpg(demo.process.pid, signal.SIGINT)
        assert demo.wait_for_exit() == 130
        assert "Traceback" not in demo.output
        assert demo.find_surviving_processes() == []
        assert list(demo.temporary_directory.iterdir()) == []
    assert list(tmp_path.iterdir()) == []


def test_a_directory_that_the_demo_did_not_create_is_not_replaced(tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/existing.zip").write_text("existing")
    with start_command("demo", "--out", tmp_path) as demo:
        assert demo.wait_for_exit() == 1
    assert (
        demo.output == f"offramp: {tmp_path / 'full'} exists and was not created by the demo. Choose another --out.\n"
    )
    assert (tmp_path / "full/existing.zip").read_text() == "existing"
