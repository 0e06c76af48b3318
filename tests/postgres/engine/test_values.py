"""Value encoding, checked by letting PostgreSQL parse the exported values."""

import base64
import json
import tracemalloc
from datetime import UTC, datetime

import duckdb
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.drivers import ACCOUNTS_SCHEMA, build_table_section, plan_full_export, run_full_export
from tests.support.exports import parse_strict_json, query_json_rows

SPECIAL_STRINGS = st.sampled_from(
    [
        *'";\n\r\t\\=+-@\x08\x0b\x0c\x1f\x01\ufeff\u2028 é😀',
        "\\.",
        "\\u0000",
        "\\N",
        "\\v",
        "\\n",
        "NA",
        "null",
        "NaN",
        '""',
    ]
)
TEXT = st.lists(SPECIAL_STRINGS | st.characters(codec="utf-8", exclude_characters="\0"), max_size=6).map("".join)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
EXTREME_TIMESTAMPS = st.sampled_from(["infinity", "-infinity", "0044-03-15 12:00:00.5 BC", "12345-01-01"])
STRATEGIES_BY_TYPE = {
    "text": TEXT,
    "bigint": st.integers(-(2**63), 2**63 - 1),
    "numeric": st.decimals(allow_nan=False).map(str) | st.just("NaN"),
    "float8": st.floats().map(repr),
    "float4": st.floats(width=32).map(repr),
    "boolean": st.booleans(),
    "timestamptz": st.datetimes(timezones=st.just(UTC)).map(datetime.isoformat) | EXTREME_TIMESTAMPS,
    "timestamp": st.datetimes().map(datetime.isoformat) | EXTREME_TIMESTAMPS,
    "date": st.dates().map(str) | EXTREME_TIMESTAMPS,
    "interval": st.tuples(st.integers(-99, 99), st.integers(-(10**12), 10**12)).map("{0[0]} mons {0[1]} us".format),
    "uuid": st.uuids().map(str),
    "inet": st.ip_addresses().map(str),
    "bytea": st.binary(max_size=200),
    "json": st.builds(json.dumps, JSON_VALUES, indent=st.sampled_from([None, 1, "\t"]), ensure_ascii=st.booleans()),
    "jsonb": JSON_VALUES.map(json.dumps),
    "text[]": st.lists(st.none() | TEXT, max_size=3),
}
COLUMN_NAMES = [f"c{index}" for index in range(len(STRATEGIES_BY_TYPE))]


def export_single_column(database, type_, *values, dsn=None):
    database.execute_sql(
        f"{ACCOUNTS_SCHEMA} create table t (n serial primary key, account_id int default 1, v {type_})"
    )
    for value in values:
        database.execute_sql(f"insert into t (v) values ({value})")
    database.execute_sql("grant select on accounts, t to public")
    export = run_full_export(dsn or database.dsn, build_table_section("t", "v"))
    return export.files["json/t.json"].decode(), export.files["csv/t.csv"].decode()


def parse_in_postgres(connection, type_, value):
    """Return the text of `value`, taken from the JSON export, after PostgreSQL has parsed it as `type_`."""
    if type_ == "bytea":
        value = base64.b64decode(value, validate=True)
    elif type_ != "text[]":
        value = str(value)
    return connection.execute(f"select (%s::{type_})::text", [value]).fetchone()[0]


def test_postgres_reads_back_every_value(database):
    columns = ", ".join(f"{name} {type_}" for name, type_ in zip(COLUMN_NAMES, STRATEGIES_BY_TYPE, strict=True))
    database.execute_sql(f"{ACCOUNTS_SCHEMA} create table t (n int primary key, account_id int default 1, {columns})")
    insert = f"insert into t values (%s, 1, {', '.join(f'%s::{type_}' for type_ in STRATEGIES_BY_TYPE)})"

    @settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.tuples(*(st.none() | values for values in STRATEGIES_BY_TYPE.values())), min_size=1, max_size=6))
    def check_round_trip(rows):
        connection.execute("truncate t")
        for number, row in enumerate(rows):
            connection.execute(insert, [number, *row])
        export = run_full_export(database.dsn, build_table_section("t", "n", *COLUMN_NAMES))
        text_rows = connection.execute(
            f"select {', '.join(f'{name}::text' for name in COLUMN_NAMES)} from t order by n"
        ).fetchall()
        for text_row, json_row, (_, *csv_values) in zip(
            text_rows, export.read_json_rows("t"), export.read_csv_rows("t"), strict=True
        ):
            for name, type_, text, csv_value in zip(
                COLUMN_NAMES, STRATEGIES_BY_TYPE, text_row, csv_values, strict=True
            ):
                value = json_row[name]
                if text is None:
                    assert (value, csv_value) == (None, "")
                elif type_ in ("json", "jsonb"):
                    assert value == parse_strict_json(text) == parse_strict_json(csv_value)
                else:
                    # JSON parsers read -0 as 0.
                    assert parse_in_postgres(connection, type_, value) == text or (value, text) == (0, "-0")
                    if isinstance(value, str):
                        assert csv_value == ("'" + value if value.startswith(tuple("=+-@\t\r")) else value)
                    else:
                        assert parse_strict_json(csv_value) == value

    with database.open_connection(autocommit=True) as connection:
        connection.execute("set timezone = 'UTC'")
        check_round_trip()


VALUE_CASES = [
    ("text", "null", "null", ""),
    ("text", "''", '""', '""'),
    ("text", "'NA'", '"NA"', "NA"),
    ("text", r"'\.'", r'"\\."', r"\."),
    ("text", r"'\u0000'", r'"\\u0000"', r"\u0000"),
    ("text", "'\ufeffa'", '"\ufeffa"', "\ufeffa"),
    ("text", "'=1+1'", '"=1+1"', "'=1+1"),
    ("text", "'-a;\"b\"'", r'"-a;\"b\""', '"\'-a;""b"""'),
    ("char(3)", "'a'", '"a  "', "a  "),
    ("int", "-42", "-42", "-42"),
    ("bigint", "9007199254740993", "9007199254740993", "9007199254740993"),
    ("numeric(5,2)", "19.9", "19.90", "19.90"),
    ("money", "-1234.5", "-1234.50", "-1234.50"),
    ("numeric", "'NaN'", '"NaN"', "NaN"),
    ("numeric", "'Infinity'", '"Infinity"', "Infinity"),
    ("float8", "'-Infinity'", '"-Infinity"', "'-Infinity"),
    ("date", "'-infinity'", '"-infinity"', "'-infinity"),
    ("timestamp", "'2026-10-18 09:15:00.120'", '"2026-10-18T09:15:00.12+00:00"', "2026-10-18T09:15:00.12+00:00"),
    ("timestamptz", "'2026-10-18 11:15+02'", '"2026-10-18T09:15:00+00:00"', "2026-10-18T09:15:00+00:00"),
    ("interval", "'1 day 90 minutes'", '"P1DT1H30M"', "P1DT1H30M"),
    (
        "jsonb",
        "'12345678901234567890.123456789'",
        "12345678901234567890.123456789",
        "12345678901234567890.123456789",
    ),
    ("json", r"""E'{"a":\r\n"\\u0000"}'""", r'{"a":  "\u0000"}', r'"{""a"":  ""\u0000""}"'),
    ("int[]", "'{{1,-2},{3,null}}'", "[[1,-2],[3,null]]", "[[1,-2],[3,null]]"),
    ("accounts", "row(7)", '{"id":7}', '"{""id"":7}"'),
    ("bytea", "decode(repeat('ff', 60), 'hex')", f'"{"/" * 80}"', "/" * 80),
]


@pytest.mark.parametrize(("type_", "value_sql", "expected_json", "expected_csv"), VALUE_CASES)
def test_value_encoding(database, type_, value_sql, expected_json, expected_csv):
    assert export_single_column(database, type_, value_sql) == (
        f'[\n{{"v":{expected_json}}}\n]\n',
        f"v\n{expected_csv}\n",
    )


def test_role_settings_do_not_affect_encoding(database):
    role, dsn = database.create_role()
    for setting in (
        "timezone = 'America/New_York'",
        "datestyle = 'German'",
        "intervalstyle = 'sql_standard'",
        "client_encoding = 'LATIN1'",
        "extra_float_digits = -5",
        "bytea_output = 'escape'",
    ):
        database.execute_sql(f"alter role {role} set {setting}")
    database.execute_sql("create type mixed as (t timestamptz, d date, i interval, s text, f float8, b bytea)")
    json_text, _ = export_single_column(
        database, "mixed", "row('2026-03-08 07:00Z', '2026-03-08', '1 day', 'é😀', pi(), 'a')", dsn=dsn
    )
    assert json.loads(json_text)[0]["v"] == {
        "t": "2026-03-08T07:00:00+00:00",
        "d": "2026-03-08",
        "i": "P1D",
        "s": "é😀",
        "f": 3.141592653589793,
        "b": "YQ==",
    }


def test_latin1_database_is_exported_as_utf8(postgres, database):
    database.execute_sql(f"create database {database.name}_latin template template0 encoding 'LATIN1' locale 'C'")
    latin = type(database)(postgres, f"{database.name}_latin")
    assert export_single_column(latin, "text", "'é'")[1] == "v\né\n"
    latin.drop_database()


def test_domains_and_enums_use_their_base_types(database):
    database.execute_sql(
        "create type mood as enum ('=sad', 'ok'); create domain cents as bigint; create domain tags as text[]"
    )
    database.execute_sql(f"{ACCOUNTS_SCHEMA} create table t (account_id int, m mood, c cents, g tags)")
    database.execute_sql("insert into t values (1, '=sad', -5, '{a}')")
    export = run_full_export(database.dsn, build_table_section("t", "m", "c", "g"))
    assert export.read_json_rows("t") == [{"m": "=sad", "c": -5, "g": ["a"]}]
    assert export.read_csv_rows("t") == [["'=sad", "-5", '["a"]']]
    assert export.get_table_entry("t")["fields"] == [
        {"name": "m", "type": "mood", "sqlType": "mood", "nullable": True, "values": ["=sad", "ok"]},
        {"name": "c", "type": "bigint", "sqlType": "bigint", "nullable": True},
        {"name": "g", "type": "json", "sqlType": "text[]", "nullable": True},
    ]


def test_row_of_17_mb_is_exported_with_bounded_memory(database):
    database.execute_sql(f"{ACCOUNTS_SCHEMA} create table t (account_id int, n int primary key, v text)")
    database.execute_sql(
        "insert into t select 1, n, repeat('a\"', case n when 5 then 8500000 else 2 end) from generate_series(1, 10) n"
    )
    with plan_full_export(database.dsn, build_table_section("t", "n", "v")) as driver:
        tracemalloc.start()
        driver.build_parts()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        export = driver.finish_export()
    assert export.read_json_rows("t") == query_json_rows(database, "select n, v from t order by n")
    assert [len(v) for _, v in export.read_csv_rows("t")] == [4] * 4 + [17_000_000] + [4] * 5
    assert peak_bytes < 2 * 17_000_000


def test_duckdb_reads_same_values_from_json_and_csv(database, tmp_path):
    texts = ["'a;b'", "E'line\\nbreak'", "'say \"hi\"'", "''", "null", "'😀'"]
    for name, content in zip(("t.json", "t.csv"), export_single_column(database, "text", *texts), strict=True):
        (tmp_path / name).write_text(content)
    expected = [("a;b",), ("line\nbreak",), ('say "hi"',), ("",), (None,), ("😀",)]
    reader = duckdb.connect(config={"autoinstall_known_extensions": False})
    assert reader.execute("select v from read_json(?)", [str(tmp_path / "t.json")]).fetchall() == expected
    query = "select v from read_csv(?, delim = ';', header = true, allow_quoted_nulls = false)"
    assert reader.execute(query, [str(tmp_path / "t.csv")]).fetchall() == expected
