"""An export error names the catalog key, the cause and the remediation, and never a row's value."""

import pytest

from offramp.errors import Code, OfframpError
from tests.support.drivers import ACCOUNTS_SCHEMA, build_table_section, run_full_export

SCHEMA = f"""{ACCOUNTS_SCHEMA} create type state as enum ('open', 'deleted');
    create table t (account_id int, s state, v text); insert into t values (1, 'open', 'private');
    create materialized view unfilled as select * from t with no data;
    create function fail(state text) returns int language plpgsql stable as
        $$begin raise exception '%', (select v from t) using errcode = state; end$$;"""


def capture_export_error(dsn, table_sections):
    with pytest.raises(OfframpError) as raised:
        run_full_export(dsn, table_sections)
    assert "private" not in raised.value.message
    return raised.value


def build_failing_section(sqlstate):
    return build_table_section("t", "v", where=f"account_id = :account and account_id = fail('{sqlstate}')")


@pytest.mark.parametrize(
    ("table_sections", "code", "expected"),
    [
        (
            build_table_section("t", "v", where="account_id = :account and s <> 'deletd'"),
            Code.CATALOG_INVALID,
            'tables.t: invalid input value for enum state: "deletd"',
        ),
        (
            build_table_section("t", "v", extra_toml='fields.v.sql = "round(v)"'),
            Code.CATALOG_INVALID,
            "tables.t.fields.v.sql: function round(text) does not exist",
        ),
        (
            build_table_section("unfilled", "v"),
            Code.QUERY_FAILED,
            "has not been populated. Use the REFRESH MATERIALIZED VIEW",
        ),
        (build_failing_section("22P02"), Code.QUERY_FAILED, "SQLSTATE 22P02"),
        (build_failing_section("53400"), Code.QUERY_FAILED, "temp_file_limit"),
        (build_failing_section("53100"), Code.DATABASE_UNAVAILABLE, "ran out of disk space"),
    ],
    ids=["enum", "field", "unpopulated", "function", "temp_file_limit", "disk"],
)
def test_error_names_its_cause(database, table_sections, code, expected):
    database.execute_sql(SCHEMA)
    error = capture_export_error(database.dsn, table_sections)
    assert expected in error.message
    assert error.code is code


def test_unlogged_table_on_replica_is_reported(postgres, database):
    database.execute_sql(f"{ACCOUNTS_SCHEMA} create unlogged table t (account_id int)")
    with postgres.run_standby() as standby:
        error = capture_export_error(standby.build_dsn(database.name), build_table_section("t", "account_id"))
    assert "make it logged" in error.message


def test_row_security_on_view_owner_is_reported(database):
    (owner, _), (_, dsn) = database.create_role(), database.create_role("bypassrls")
    database.execute_sql(f"{SCHEMA} alter table t enable row level security; create view w as select * from t")
    database.execute_sql(f"alter view w owner to {owner}; grant select on t, w, accounts to public")
    assert "to the view's owner" in capture_export_error(dsn, build_table_section("w", "v")).message
    database.execute_sql(f"alter role {owner} bypassrls")
    assert run_full_export(dsn, build_table_section("w", "v")).read_json_rows("w") == [{"v": "private"}]
