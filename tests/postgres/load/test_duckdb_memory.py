"""DuckDB's memory limit: it does not grow with the rows, and it leaves room for what DuckDB cannot move to disk."""

import pytest

from offramp.errors import OfframpError
from offramp_cli.load import load_export
from offramp_cli.load.duckdb_memory import MemoryLimiter

pytestmark = pytest.mark.long

TEXT_KEYS_SQL = """
create table t as select repeat(md5(n::text), 10) id from generate_series(1, 300000) n;
alter table t add primary key (id)"""


def test_rows_do_not_stay_in_memory(export_schema, duckdb_target, monkeypatch):
    directory = export_schema("create table t as select n, repeat('x', 1000) v from generate_series(1, 300000) n")
    update_limit, usages = MemoryLimiter.update_limit, []

    def record_usage(limiter):
        usages.append(limiter._query_number("select sum(memory_usage_bytes) from duckdb_memory()"))
        update_limit(limiter)

    monkeypatch.setattr(MemoryLimiter, "update_limit", record_usage)
    load_export(directory, duckdb_target.dsn)
    assert duckdb_target.query_rows("select sum(length(v)) from t") == [(300 * 10**6,)]
    assert max(usages) < 120 * 10**6


@pytest.mark.parametrize(
    ("sql", "row_count"),
    [
        (TEXT_KEYS_SQL, 300_000),
        ("create table t as select repeat('x', 80000000) v union all select 'y'", 2),
        ("create table t as select n, repeat('x', 60000) v from generate_series(1, 3000) n", 3000),
        (
            f"create table t as select {', '.join(f'n::text c{index}' for index in range(1000))} "
            "from generate_series(1, 5000) n",
            5000,
        ),
        (
            "create table t (id uuid primary key); insert into t select md5(n::text)::uuid "
            "from generate_series(1, 500) n;"
            + "".join(
                f"create table t{index} (id uuid primary key references t); insert into t{index} table t;"
                for index in range(100)
            ),
            500,
        ),
    ],
    ids=["text keys", "large value", "wide rows", "many columns", "many indexes"],
)
def test_limit_leaves_room_for_indexes_and_vectors(export_schema, duckdb_target, sql, row_count):
    assert load_export(export_schema(sql), duckdb_target.dsn).notes == []
    assert duckdb_target.query_rows("select count(*) from t") == [(row_count,)]


def test_exceeded_limit_is_reported_with_its_remedy(export_schema, duckdb_target, tmp_path, monkeypatch):
    monkeypatch.setattr(MemoryLimiter, "reserve_for_keys", lambda *_: None)
    directory = export_schema(TEXT_KEYS_SQL)
    with pytest.raises(OfframpError, match="Raise --cache-mb"):
        load_export(directory, duckdb_target.dsn)
    assert [path.name for path in tmp_path.iterdir()] == ["export"]
    assert load_export(directory, duckdb_target.dsn, cache_mb=1000).row_count > 300_000
