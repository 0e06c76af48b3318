"""`offramp export` on the example product, run as a subprocess."""

import base64
import subprocess
import sys
import tomllib
from datetime import UTC, datetime
from pathlib import Path

import pytest

from offramp.catalog.event_fields import EVENT_FIELDS
from offramp_cli.example import PRIVATE_MARKERS
from tests.support.exports import count_rows, query_json_rows, read_events, read_full_export

OFFRAMP_EXECUTABLE = Path(sys.executable).with_name("offramp")


def run_export_command(kind, example, output_directory, **overrides):
    options = {
        "dsn": example.reader_dsn,
        "catalog": example.catalog,
        "account": example.account,
        "out": output_directory,
    }
    options |= {"from": example.first_day} if kind == "events" else {}
    arguments = [f"--{name}={value}" for name, value in (options | overrides).items()]
    return subprocess.run([OFFRAMP_EXECUTABLE, "export", kind, *arguments], capture_output=True, text=True, check=False)


def query_expected_rows(example):
    """Yield the name and rows of each table, using queries that share no code with the engine."""
    tables = tomllib.loads(example.catalog.read_text())["tables"]

    def build_scope(name):
        if via := tables[name].get("via"):
            column, parent = via.split(" -> ")
            return f"{column} in (select id from {parent} where {build_scope(parent)})"
        return tables[name].get("where", "true").replace(":account", f"'{example.account}'")

    for name, table in tables.items():
        values = (f"{table.get('fields', {}).get(c, {}).get('sql', c)} as {c}" for c in table["columns"])
        rows = query_json_rows(example, f"select {', '.join(values)} from {name} where {build_scope(name)}")
        for row in rows if "image" in table["columns"] else ():
            row["image"] = base64.b64encode(bytes.fromhex(row["image"][2:])).decode()
        yield name, rows


def test_full_export_equals_database(example, tmp_path):
    assert run_export_command("full", example, tmp_path / "out").returncode == 0
    export, expected = read_full_export(tmp_path / "out"), dict(query_expected_rows(example))
    expected["export_files"] = []  # only `add_uploads` gives the example files
    assert [entry["name"] for entry in export.manifest["tables"]] == [
        *("tenants", "users"),
        *sorted(expected.keys() - {"tenants", "users"}),
    ]
    for name, rows in expected.items():
        assert rows or name in ("ad_creatives", "export_files"), f"the example has no rows in {name}"
        assert count_rows(export.read_json_rows(name)) == count_rows(rows), name
        assert len(export.read_csv_rows(name)) == len(rows)
    assert export.manifest["consistent"]
    assert not any(map(export.contains_text, PRIVATE_MARKERS))
    assert "already holds an export" in run_export_command("full", example, tmp_path / "out").stderr


def test_events_equal_database_and_are_exported_once(example, tmp_path):
    format_epoch_ms = "floor(extract(epoch from {}) * 1000)::bigint as {}".format
    field_sql = {
        "ts": format_epoch_ms("occurred_at", "ts"),
        "received_at": format_epoch_ms("received_at", "received_at"),
    }
    expected = query_json_rows(
        example,
        f"select {', '.join(field_sql.get(name, name) for name in EVENT_FIELDS)} from events "
        f"where app_id like 'bikeshop%' and type <> 'replay' "
        f"and occurred_at >= '{example.first_day}' and occurred_at < '{datetime.now(UTC).date()}'",
    )
    assert expected
    for _ in range(2):
        assert run_export_command("events", example, tmp_path).returncode == 0
        assert count_rows(read_events(tmp_path)) == count_rows(expected)
    result = run_export_command("events", example, tmp_path, account="bakery")
    assert "holds the events of account bikeshop" in result.stderr


@pytest.mark.parametrize(
    ("kind", "overrides", "expected"),
    [
        ("full", {"dsn": "postgresql://u:hunter2@127.0.0.1:1/db"}, "Cannot connect to the database"),
        ("events", {"dsn": "mysql://u:hunter2@127.0.0.1/db"}, "The DSN is malformed"),
        ("full", {"account": "nobody"}, "no account 'nobody'"),
        ("events", {"account": "nobody"}, "no account 'nobody'"),
        ("full", {"catalog": ("where =", "wher =")}, "events.wher: unknown key (did you mean where?)"),
        (
            "full",
            {"catalog": ('"data_region", ', '"data_regio", ')},
            "no column data_regio (did you mean data_region?)",
        ),
        ("events", {"catalog": "nowhere.toml"}, "nowhere.toml: cannot be read"),
        ("events", {"from": "01/02/2026"}, "YYYY-MM-DD"),
        ("events", {"from": "2020-01-01"}, "The start day must be from"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_no_export(example, tmp_path, kind, overrides, expected):
    if isinstance(overrides.get("catalog"), tuple):
        (tmp_path / "c.toml").write_text(example.catalog.read_text().replace(*overrides["catalog"], 1))
        overrides = {"catalog": tmp_path / "c.toml"}
    result = run_export_command(kind, example, tmp_path / "out", **overrides)
    assert result.returncode == 1
    [line] = (result.stdout + result.stderr).splitlines()
    assert expected in line
    assert "hunter2" not in line
    assert not [path for path in (tmp_path / "out").rglob("*") if path.suffix in (".json", ".zip", ".gz")]
