"""One bad or huge row gives an error that names the table, the column and the remedy, and never exhausts memory."""

import json
import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from offramp.common.sizing import DataSize
from offramp.errors import Code, OfframpError
from offramp.formats import large_row
from offramp.postgres import row_size
from offramp_infra.function_specs import BUILDER_MEMORY_MB
from tests.support.commands import OFFRAMP_EXECUTABLE
from tests.support.drivers import (
    ACCOUNTS_SCHEMA,
    CATALOG_HEADER,
    EVENTS_SCHEMA,
    WarehouseDriver,
    build_events_section,
    build_table_section,
    run_full_export,
)
from tests.support.postgres import Database

SCHEMA = f"{ACCOUNTS_SCHEMA} create table t (account_id int default 1, n int, v text, w text);"
# Prints the peak memory of the largest of the command's processes, which Linux reports in KiB.
MEASURE_MEMORY_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)"
)


@pytest.fixture
def create_database(postgres, database):
    """A factory for one database with the given encoding."""
    encoded_database = Database(postgres, f"{database.name}_encoded")

    def create_encoded_database(encoding):
        database.execute_sql(f"create database {encoded_database.name} template template0 encoding '{encoding}'")
        return encoded_database

    yield create_encoded_database
    encoded_database.drop_database()


def capture_error(dsn, table_section, **options):
    with pytest.raises(OfframpError) as raised:
        run_full_export(dsn, table_section, **options)
    assert "private" not in raised.value.message
    return raised.value


def execute_as_utf8(database, sql):
    with database.open_connection(autocommit=True, client_encoding="UTF8") as connection:
        connection.execute(sql)


def test_latin1_byte_names_the_column_and_the_advice_works(create_database):
    database = create_database("SQL_ASCII")
    execute_as_utf8(database, rf"{SCHEMA} insert into t (v, w) values ('fine', E'private\\caf\xe9')")
    message = capture_error(database.dsn, build_table_section("t", "v", "w")).message
    assert message.startswith("tables.t: a row's w has bytes that cannot be converted to UTF-8. Correct the row.")
    field_toml = f"fields.w.sql = {json.dumps(message.partition('SQL to ')[2])}"
    export = run_full_export(database.dsn, build_table_section("t", "v", "w", extra_toml=field_toml))
    assert export.read_json_rows("t") == [{"v": "fine", "w": "private\\café"}]


@pytest.mark.parametrize(
    ("encoding", "sql", "expected"),
    [
        ("WIN1252", r"insert into t (w) values (E'private\x81')", "tables.t: a row's w has bytes"),
        (
            "SQL_ASCII",
            r"alter table t alter w type text[] using null; insert into t (w) values (array[E'\xe9'])",
            "w has bytes",
        ),
        (
            "SQL_ASCII",
            r"create index on t (w); insert into t (w) select n || E'\xe9' from generate_series(1, 30) n",
            "tables.t: a row's w has bytes",
        ),
        (
            "SQL_ASCII",
            r"do $$begin execute format('comment on table t is %L', E'caf\xe9'); end$$",
            "name or comment has bytes that cannot be converted to UTF-8",
        ),
    ],
    ids=["undefined character", "array", "sort key", "comment"],
)
def test_other_unconvertible_bytes_are_explained(create_database, encoding, sql, expected):
    database = create_database(encoding)
    execute_as_utf8(database, SCHEMA + sql)
    error = capture_error(database.dsn, build_table_section("t", "v", "w"), limit=DataSize(10, 2**20))
    assert expected in error.message


def test_event_with_a_latin1_byte_names_the_field(create_database):
    database = create_database("SQL_ASCII")
    execute_as_utf8(
        database, rf"{EVENTS_SCHEMA} insert into events values ('web', 1, '2026-01-02', '2026-01-02', E'\xe9')"
    )
    with pytest.raises(OfframpError, match="events: a row's visitor_id has bytes"):
        WarehouseDriver(database).execute_run(datetime(2026, 1, 5, tzinfo=UTC))


@pytest.mark.parametrize(
    ("field_sql", "code", "expected"),
    [
        ("10 / n", Code.QUERY_FAILED, r"a row's w cannot be read as integer \(SQLSTATE 22012\)"),
        ("(select unnest(string_to_array(t.v, ',')))", Code.QUERY_FAILED, r"a row's w .* \(SQLSTATE 21000\)"),
        ("repeat(v, 2000000000 - n)", Code.ROW_TOO_LARGE, "its largest value is in w"),
    ],
)
def test_field_sql_that_fails_on_one_row_is_named(database, field_sql, code, expected):
    database.execute_sql(f"{SCHEMA} insert into t (n, v) values (1, null), (0, 'private,private')")
    error = capture_error(database.dsn, build_table_section("t", "v", "w", extra_toml=f'fields.w.sql = "{field_sql}"'))
    assert re.search(expected, error.message)
    assert error.code is code


def test_row_limit_counts_the_escapes_of_json(database, monkeypatch):
    monkeypatch.setattr(row_size, "MAX_ROW_BYTES", 8_000_000)
    database.execute_sql(f"{SCHEMA} insert into t (v, w) values (repeat('a', 2000000), repeat(chr(1), 1000000))")
    section = build_table_section("t", "v", "w")
    assert run_full_export(database.dsn, section).read_json_rows("t") == [{"v": "aa" * 10**6, "w": "\x01" * 10**6}]
    database.execute_sql("update t set w = w || 'a'")
    error = capture_error(database.dsn, section)
    assert re.match("tables.t: a row is larger .* its largest value is in w. Shorten", error.message)
    assert error.code is Code.ROW_TOO_LARGE


@pytest.mark.parametrize("other_day", ["2026-01-02", "2026-01-03"], ids=["one file", "two files"])
def test_event_that_is_encoded_in_slices_is_exported(database, monkeypatch, other_day):
    monkeypatch.setattr(large_row, "LARGE_ROW_BYTES", 2**20)
    database.execute_sql(
        rf"""{EVENTS_SCHEMA} insert into events values ('web', 'a', '{other_day}', '{other_day}', null, null),
        ('web', 'b', '2026-01-02', '2026-01-02', repeat('é"', 500000), '["\ud83d"]')"""
    )
    driver = WarehouseDriver(database)
    driver.execute_run(datetime(2026, 1, 5, tzinfo=UTC))
    values_by_id = {row["id"]: (row["visitor_id"], row["properties"]) for row in driver.read_rows()}
    assert values_by_id == {"a": (None, None), "b": ('é"' * 500_000, ["\ufffd"])}
    assert driver.execute_run(datetime(2026, 1, 6, tzinfo=UTC)).files == []


@pytest.mark.long
@pytest.mark.parametrize(
    ("column", "value_sql", "expected"),
    [
        ("visitor_id", "repeat(repeat(chr(1), 1000), 200000)", "its largest value is in visitor_id"),
        ("visitor_id", "repeat(repeat(chr(1), 1000), 44000)", "Exported"),
        ("visitor_id", r"""'=' || repeat(repeat('a', 1000), 268000) || E'"\\\n\x0b\x01'""", "Exported"),
        ("properties", r"""('[' || repeat(repeat('"",', 1000), 89000) || '"\ud83d"]')::json""", "Exported"),
    ],
    ids=["200 MB of control characters", "control characters at the limit", "text at the limit", "JSON at the limit"],
)
def test_huge_rows_fit_into_a_functions_memory(database, tmp_path, column, value_sql, expected):
    first_day = datetime.now(UTC).date() - timedelta(days=3)
    # So many small events make the planner take all for small, and build both days in one task.
    database.execute_sql(
        f"""{EVENTS_SCHEMA} insert into events select 'web', n, day, day
            from generate_series(1, 2500) n, lateral (select date '{first_day}' + n % 2 as day) days;
        insert into events (app_id, id, ts, received_at, {column})
            select 'web', -n, day, day, {value_sql}
            from generate_series(1, 2) n, lateral (select date '{first_day}' + 1 + time '12:00' as day) days"""
    )
    scope = "app_id in (select a.id from apps a where a.account_id = :account)"
    sections = build_table_section("events", "visitor_id", "properties", where=scope) + build_events_section()
    (tmp_path / "catalog.toml").write_text(CATALOG_HEADER + sections)
    for arguments in (
        ["full"],
        ["events", f"--from={first_day}"],
        ["events", f"--from={first_day}", "--format=parquet"],
    ):
        options = [f"--dsn={database.dsn}", f"--catalog={tmp_path}/catalog.toml", "--account=1", f"--out={tmp_path}"]
        command = [sys.executable, "-c", MEASURE_MEMORY_SCRIPT, OFFRAMP_EXECUTABLE, "export", *arguments, *options]
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        peak_memory_mb = int(output.split()[-1])
        print(f"export {arguments}: {peak_memory_mb} MiB")
        assert expected in output
        # A Parquet page holds whole values, so a huge one cannot be written in slices.
        assert peak_memory_mb < BUILDER_MEMORY_MB * (2 / 3 if "--format=parquet" in arguments else 1 / 2)
