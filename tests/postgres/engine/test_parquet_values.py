"""Values in Parquet, read by delta-rs and DuckDB, and compared with the database and with the full export."""

import base64
import json
import secrets
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from offramp.catalog.quoting import quote_identifier
from offramp.engine.warehouse.plan import FileEntry, TableEntry, TableField
from offramp.formats.delta_log import build_log_objects
from offramp.formats.parquet_encoder import write_parquet
from offramp.formats.parquet_schema import build_parquet_columns
from offramp.postgres.copy import Spool
from offramp.postgres.database import Database
from offramp.postgres.selection import build_selection
from tests.postgres.engine.test_nested_values import LABEL_TYPE, VALUES_BY_TYPE
from tests.postgres.engine.test_values import STRATEGIES_BY_TYPE, VALUE_CASES
from tests.support.delta import connect_delta_duckdb, read_delta_table
from tests.support.drivers import ACCOUNTS_SCHEMA, build_table_section, run_full_export
from tests.support.exports import parse_strict_json

MIN_TIMESTAMP, MAX_TIMESTAMP = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)


def build_decimal_strategy(precision, scale):
    unscaled_values = st.integers(1 - 10**precision, 10**precision - 1)
    return unscaled_values.map(lambda unscaled: f"{unscaled}e{-scale}") | st.just("NaN")


PARQUET_STRATEGIES_BY_TYPE = STRATEGIES_BY_TYPE | {
    "smallint": st.integers(-(2**15), 2**15 - 1),
    "integer": st.integers(-(2**31), 2**31 - 1),
    "money": st.integers(-(10**18), 10**18).map(lambda cents: str(Decimal(cents).scaleb(-2))),
    "time": st.times().map(str),
    **{
        f"numeric({precision},{scale})": build_decimal_strategy(precision, scale)
        for precision, scale in [(1, 0), (9, 2), (18, 18), (19, 4), (38, 0), (38, 38), (39, 2), (3, -5), (2, 7)]
    },
}


@pytest.fixture(scope="module")
def duckdb_connection():
    with connect_delta_duckdb() as connection:
        yield connection


@pytest.fixture
def export_table(database, tmp_path, duckdb_connection):
    """A function that writes columns of the table t as a Delta table. It returns their types and the rows by `n`."""
    database.execute_sql(ACCOUNTS_SCHEMA)

    def export_columns(column_names, time_zone="UTC", sql_after_planning=None):
        directory = tmp_path / secrets.token_hex(4)
        (directory / "_delta_log").mkdir(parents=True)
        expressions = {name: quote_identifier(name) for name in ("n", *column_names)}
        with Database.from_dsn(database.dsn).open_session() as session, Spool() as spool:
            selection = build_selection(session, "t", "t", "true", expressions, time_zone)
            if sql_after_planning:
                database.execute_sql(sql_after_planning)
                session.restart_transaction()
            with (directory / "part.parquet").open("wb") as output_file:
                file = write_parquet(selection.fields, spool.copy_rows(session, selection, "true"), output_file)
        columns = build_parquet_columns(selection.fields)
        entry = TableEntry(
            name="t",
            version=0,
            row_count=file.row_count,
            is_changed=True,
            fields=[TableField(name=name, type=type_) for name, type_ in columns],
            files=[FileEntry(path="t/part.parquet", row_count=file.row_count, size=file.size, sha256=file.sha256)],
        )
        for log_object in build_log_objects("t/", entry, None, datetime.now(UTC)):
            (directory / log_object.path.removeprefix("t/")).write_bytes(log_object.content)
        return dict(columns), sorted(read_delta_table(directory, duckdb_connection), key=lambda row: row["n"])

    return export_columns


def create_single_row(database, value_sqls):
    """Create the table t with one row, and return the names of the columns for `value_sqls`."""
    names = [f"c{index}" for index in range(len(value_sqls))]
    select_list = ", ".join(f"{sql} as {name}" for sql, name in zip(value_sqls, names, strict=True))
    database.execute_sql(f"create table t as select 1 as account_id, 1 as n, {select_list}")
    return names


def parse_rescued_data(row):
    return json.loads(row["_rescued_data"] or "{}")


def test_postgres_reads_back_every_value(database, export_table, max_examples=10):
    types_by_name = {f"c{index}": type_ for index, type_ in enumerate(PARQUET_STRATEGIES_BY_TYPE)}
    database.execute_sql(f"create table t (n int, {', '.join(map(' '.join, types_by_name.items()))})")
    casts = [f"%s::{type_}" for type_ in types_by_name.values()]
    text_list = ", ".join(f"{name}::text" for name in types_by_name)

    def convert_to_parameter(row, name):
        value, type_ = parse_rescued_data(row).get(name, row[name]), types_by_name[name]
        if value is None or type_ == "bytea":
            return value
        return json.loads(value) if type_ == "text[]" else str(value)

    def normalize_json(texts):
        """Line breaks between the tokens of a json value become spaces."""
        pairs = zip(texts, types_by_name.values(), strict=True)
        return [parse_strict_json(text) if text and type_ == "json" else text for text, type_ in pairs]

    row_strategy = st.tuples(*(st.none() | values for values in PARQUET_STRATEGIES_BY_TYPE.values()))

    @settings(
        max_examples=max_examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(row_strategy, min_size=1, max_size=8))
    def check_round_trip(rows):
        connection.execute("delete from t")
        for number, row in enumerate(rows):
            connection.execute(f"insert into t values (%s, {', '.join(casts)})", [number, *row])
        expected_rows = connection.execute(f"select {text_list} from t order by n").fetchall()
        for row, expected_texts in zip(export_table(types_by_name)[1], expected_rows, strict=True):
            parameters = [convert_to_parameter(row, name) for name in types_by_name]
            texts = connection.execute(f"select {'::text, '.join(casts)}::text", parameters).fetchone()
            assert normalize_json(texts) == normalize_json(expected_texts)
            for text in parse_rescued_data(row).values():
                assert text.endswith(("NaN", "infinity", " BC")) or text.startswith("12345-")

    with database.open_connection(autocommit=True) as connection:
        connection.execute("set timezone = 'UTC'")
        check_round_trip()


@pytest.mark.long
def test_postgres_reads_back_every_value_of_many_rows(database, export_table):
    test_postgres_reads_back_every_value(database, export_table, max_examples=150)


@pytest.mark.parametrize("time_zone", ["UTC", "Asia/Tokyo"])
def test_every_value_case_of_the_full_export_is_exact_or_rescued(database, export_table, time_zone):
    database.execute_sql(f"{LABEL_TYPE} create type mood as enum ('=sad')")
    scalar_sqls = [f"$${text}$$::{type_}" for type_, text in VALUES_BY_TYPE.items()]
    names = create_single_row(
        database,
        [
            *(f"({sql})::{type_}" for type_, sql, *_ in VALUE_CASES),
            *scalar_sqls,
            *(f"array[[{sql}, null]]" for sql in scalar_sqls),
            "'=sad'::mood",
        ],
    )
    section = build_table_section("t", *names) + f'[database]\ntimezone = "{time_zone}"'
    [json_row], (_, [row]) = run_full_export(database.dsn, section).read_json_rows("t"), export_table(names, time_zone)
    for name, json_value in json_row.items():
        match value := parse_rescued_data(row).get(name, row[name]):
            case str() if not isinstance(json_value, str) or value.startswith('"'):
                assert parse_strict_json(value) == json_value, name
            case bytes():
                assert value == base64.b64decode(json_value), name
            case date():
                assert value == type(value).fromisoformat(json_value), name
            case float():
                assert value == float(json_value), name
            case _:
                assert value == json_value, name


def test_column_types_and_values_that_they_cannot_hold(database, export_table):
    database.execute_sql(
        "create domain price as numeric(7,2); create domain net_price as price; create domain due as date"
    )
    # The value's SQL, its column's type, the value in that column, and its rescued text.
    cases = [
        ("(-32768)::int2", "short", -32768, None),
        ("7", "integer", 7, None),
        ("9007199254740993", "long", 9007199254740993, None),
        ("0.5::float4", "float", 0.5, None),
        ("'-Infinity'::float8", "double", float("-inf"), None),
        ("false", "boolean", False, None),
        ("''::bytea", "binary", b"", None),
        ("'NaN'::numeric(5,2)", "decimal(5,2)", None, "NaN"),
        ("19.9::net_price", "decimal(7,2)", Decimal("19.90"), None),
        ("12345::numeric(3,-2)", "decimal(5,0)", Decimal(12300), None),
        ("0.00012::numeric(2,5)", "decimal(5,5)", Decimal("0.00012"), None),
        ("1::numeric(37,-2)", "string", "0", None),
        ("1::numeric(39,1)", "string", "1.0", None),
        ("1.10", "string", "1.10", None),
        ("(-1234.5)::money", "string", "-1234.50", None),
        ("array[1.5]::numeric(5,2)[]", "string", "[1.50]", None),
        ("'0001-01-01'::due", "date", date.min, None),
        ("date '0044-03-15 BC'", "date", date.min, "0044-03-15 BC"),
        ("date '10000-01-01'", "date", date.max, "10000-01-01"),
        ("timestamptz '9999-12-31 23:59:59.999999Z'", "timestamp", MAX_TIMESTAMP, None),
        ("timestamptz '-infinity'", "timestamp", MIN_TIMESTAMP, "-infinity"),
        ("timestamp 'infinity'", "timestamp", MAX_TIMESTAMP, "infinity"),
        ("timestamp '2026-01-01 09:00:00.5'", "timestamp", datetime(2026, 1, 1, 0, 0, 0, 500000, UTC), None),
        ("timestamptz '0001-01-01 00:00+01'", "timestamp", MIN_TIMESTAMP, "0001-12-31T23:00:00+00:00 BC"),
        (
            r"""'["\ud83d", "\ud83d\ude00"]'::json""",
            "string",
            '["\ufffd", "\\ud83d\\ude00"]',
            r'["\ud83d", "\ud83d\ude00"]',
        ),
        (r"""'"\\ud83d"'::json""", "string", r'"\\ud83d"', None),
    ]
    names = create_single_row(database, [sql for sql, *_ in cases])
    types, [row] = export_table(names, "Asia/Tokyo")
    rescued_texts = parse_rescued_data(row)
    for name, (sql, *expected) in zip(names, cases, strict=True):
        assert [types[name], row[name], rescued_texts.get(name)] == expected, sql


def test_values_of_a_column_that_was_widened_after_planning_are_rescued(database, export_table):
    database.execute_sql("create table t (n int, count int, price numeric(4,2)); insert into t values (1, -1, 0.5)")
    migration = """alter table t alter count type bigint, alter price type numeric;
        insert into t values (2, 2147483648, 100), (3, null, -0.125), (4, 2147483647, -99.9)"""
    _, rows = export_table(["count", "price"], sql_after_planning=migration)
    assert [(row["count"], row["price"], row["_rescued_data"]) for row in rows] == [
        (-1, Decimal("0.50"), None),
        (None, None, '{"count":"2147483648","price":"100"}'),
        (None, None, '{"price":"-0.125"}'),
        (2147483647, Decimal("-99.90"), None),
    ]


def test_unsafe_and_duplicate_names_are_readable(database, export_table):
    names = ["unit price", "Name", "name", "_rescued_data", 'a.b"(c)', "größe"]
    columns = ", ".join(f"{quote_identifier(name)} date default 'infinity'" for name in names)
    database.execute_sql(f"create table t (n int, {columns}); insert into t (n) values (1)")
    _, [row] = export_table(names)
    expected_names = ["unit_price", "Name", "name_2", "_rescued_data_2", "a_b__c_", "größe"]
    assert list(row) == ["n", *expected_names, "_rescued_data"]
    assert list(parse_rescued_data(row)) == expected_names
