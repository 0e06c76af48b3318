"""A value inside an array, composite, domain or range is encoded like a column of its type."""

import subprocess

import pytest

from offramp_cli.local.postgres import Postgres, run_embedded_postgres
from tests.support.drivers import ACCOUNTS_SCHEMA, build_table_section, run_full_export
from tests.support.exports import parse_strict_json
from tests.support.postgres import Database
from tests.support.programs import require_program

VALUES_BY_TYPE = {
    "money": "-1234.5",
    "bytea": "\\x" + "00ff" * 60,
    "timestamp": "2026-07-01 09:15:00.120",
    "timestamp(0)": "0044-03-15 12:00 BC",
    "timestamptz": "2026-07-01 09:15+02",
    "numeric": "NaN",
    "float8": "1e300",
    "date": "-infinity",
    "interval": "1 day 90 minutes",
    "text": 'null {"%s"}\\\n',
    "json": '{"a":\n1.10}',
    "jsonb": '{"a": 1.10}',
    "tsrange": "[2026-01-01,infinity]",
    "tstzmultirange": "{[2026-01-01,2026-01-02)}",
    "label": "cast",
}
# Like hstore, `label` has a cast that to_json would use. The embedded server has no extensions.
LABEL_TYPE = """
create type label; create function label_in(cstring) returns label language internal immutable strict as 'textin';
create function label_out(label) returns cstring language internal immutable strict as 'textout';
create type label (input = label_in, output = label_out, like = text);
create function label_json(label) returns json return '{}'::json; create cast (label as json) with function label_json;
"""
YEN_LOCALE = """LC_MONETARY
int_curr_symbol "JPY "
currency_symbol "Y"
mon_decimal_point "."
int_frac_digits 0
frac_digits 0
END LC_MONETARY
"""


def export_row(dsn, column_names, time_zone="UTC"):
    """Return the only row of the table t."""
    export = run_full_export(dsn, build_table_section("t", *column_names) + f'[database]\ntimezone = "{time_zone}"')
    [json_row], [csv_row] = export.read_json_rows("t"), export.read_csv_rows("t")
    for value, csv_value in zip(json_row.values(), csv_row, strict=True):
        assert not isinstance(value, list | dict) or parse_strict_json(csv_value) == value
    return json_row


@pytest.mark.parametrize("time_zone", ["UTC", pytest.param("Asia/Tokyo", marks=pytest.mark.long)])
def test_nested_value_equals_the_column(database, time_zone):
    database.execute_sql(ACCOUNTS_SCHEMA + LABEL_TYPE)
    for type_name, text in VALUES_BY_TYPE.items():
        # The names include the aliases of the generated SQL, and the characters of its templates.
        database.execute_sql(
            f"""drop table if exists t; drop domain if exists wrapped cascade; drop type if exists pair cascade;
            create domain wrapped as {type_name}; create domain list as wrapped[];
            create type pair as (members {type_name}, gone int, "{{0}} ""%s" list);
            alter type pair drop attribute gone;
            create table t as select 1 as account_id, v as value, v::wrapped as domain, array[v, null] as item,
                array[[[v, null]], [[v, v]]] as cube, (array[v])[1:0] as empty, null::{type_name}[] as no_array,
                array[array[v::wrapped]::list, null::list] as lists, null::pair as no_pair,
                array[row(v, array[v])::pair, row(null, null)::pair, null] as members
            from (select $${text}$$::{type_name} as v) source"""
        )
        names = ["value", "domain", "item", "cube", "empty", "no_array", "lists", "no_pair", "members"]
        row = export_row(database.dsn, names, time_zone)
        value, odd_name = row["value"], '{0} "%s'
        assert value is not None
        assert row == {
            "value": value,
            "domain": value,
            "item": [value, None],
            "cube": [[[value, None]], [[value, value]]],
            "empty": [],
            "no_array": None,
            "lists": [[value], None],
            "no_pair": None,
            "members": [{"members": value, odd_name: [value]}, {"members": None, odd_name: None}, None],
        }, type_name


def test_range_keeps_its_notation_and_encodes_its_bounds(database):
    expected_by_sql = {
        "tsrange('2026-01-01 09:00', '2026-01-02')": '["2026-01-01T00:00:00+00:00","2026-01-01T15:00:00+00:00")',
        "tstzrange(null, '2026-01-01 00:00:00.5Z', '(]')": '(,"2026-01-01T00:00:00.5+00:00"]',
        "'empty'::tsrange": "empty",
        "null::tsrange": None,
        "'{(,2026-01-01 09:00), (2026-01-02 09:00,)}'::tsmultirange": (
            '{(,"2026-01-01T00:00:00+00:00"),("2026-01-02T00:00:00+00:00",)}'
        ),
        "'{}'::tsmultirange": "{}",
        "null::tsmultirange": None,
        "prices('1234.5', '2000')": "[1234.50,2000.00)",
        "daterange('2026-01-01', null)": "[2026-01-01,)",
    }
    expected_row = {f"c{index}": expected for index, expected in enumerate(expected_by_sql.values())}
    select_list = ", ".join(f"{sql} as {name}" for sql, name in zip(expected_by_sql, expected_row, strict=True))
    database.execute_sql(f"{ACCOUNTS_SCHEMA} create type prices as range (subtype = money)")
    database.execute_sql(f"create table t as select 1 as account_id, {select_list}")
    assert export_row(database.dsn, expected_row, "Asia/Tokyo") == expected_row
    assert database.query_value("select upper(%s::tstzrange) = '2026-01-01 15:00Z'", [expected_row["c0"]])


def test_money_has_the_decimals_of_the_databases_currency(monkeypatch):
    """The locale is compiled here and given to a separate server, because few systems have ja_JP installed."""
    localedef, build_process_options = require_program("localedef"), Postgres._build_process_options

    def add_yen_locale(server):
        options = build_process_options(server)
        # The exit code is 1, because the other categories are missing.
        subprocess.run([localedef, "--quiet", "-c", options["cwd"] / "yen"], input=YEN_LOCALE, text=True, check=False)
        return options | {"env": options["env"] | {"LOCPATH": str(options["cwd"])}}

    monkeypatch.setattr(Postgres, "_build_process_options", add_yen_locale)
    with run_embedded_postgres({"lc_monetary": "yen"}) as server:
        database = Database.create_database(server)
        role, role_dsn = database.create_role("superuser")
        database.execute_sql(
            f"{ACCOUNTS_SCHEMA} create table t as select 1 as account_id, v, array[v] as list "
            "from (select 1500::numeric::money as v) source"
        )
        assert str(export_row(database.dsn, ["v", "list"])) == "{'v': 1500, 'list': [1500]}"
        database.execute_sql(
            f"alter database {database.name} set lc_monetary = yen; alter role {role} set lc_monetary = 'C'"
        )
        assert str(export_row(role_dsn, ["v", "list"])) == "{'v': 1500, 'list': [1500]}"
