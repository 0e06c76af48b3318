"""`offramp export full` starts over when it loses its snapshot, and exits with 3 only after the third attempt."""

import multiprocessing
from functools import partial

import pytest
from typer.testing import CliRunner

from offramp.common.sizing import DataSize
from offramp.engine.full import attempts
from offramp_cli.export import full
from offramp_cli.export.workers import WorkerPool
from offramp_cli.main import app
from tests.support.drivers import ACCOUNTS_SCHEMA, CATALOG_HEADER, build_table_section
from tests.support.exports import read_full_export

# The index build waits for the export's snapshot, so its holder gives way.
INDEX_BUILD = "create index concurrently on accounts (id)"
UPDATE = "update t set amount = amount + 1 where n % 100 = 0"


@pytest.fixture
def run_export(database, tmp_path, monkeypatch):
    """Exports a table without a key. `changes` has the statements to execute after the first part of each attempt."""
    run_tasks = WorkerPool.run_tasks
    monkeypatch.setattr(attempts, "_RESTART_DELAYS_SECONDS", (0, 0))

    def run_command(row_count, changes):
        def run_tasks_around_change(pool, tasks):
            first_results = run_tasks(pool, tasks[:1])
            for statement in changes.pop(0) if changes else ():
                database.execute_sql(statement)
            return first_results + run_tasks(pool, tasks[1:])

        monkeypatch.setattr(WorkerPool, "run_tasks", run_tasks_around_change)
        monkeypatch.setattr(full, "export_full", partial(full.export_full, limit=DataSize(row_count // 3, 2**30)))
        database.execute_sql(
            f"{ACCOUNTS_SCHEMA} create table t as select 1 as account_id, n, 0 as amount "
            f"from generate_series(1, {row_count}) n"
        )
        (tmp_path / "catalog.toml").write_text(CATALOG_HEADER + build_table_section("t", "n", "amount"))
        options = [f"--dsn={database.dsn}", f"--catalog={tmp_path}/catalog.toml", f"--out={tmp_path}/out"]
        result = CliRunner().invoke(app, ["export", "full", "--account=1", *options], catch_exceptions=False)
        export = read_full_export(tmp_path / "out")
        assert len(list((tmp_path / "out").iterdir())) == len(export.manifest["parts"]) + 1
        return result, export.manifest["consistent"], sorted(row["n"] for row in export.read_json_rows("t"))

    return run_command


@pytest.mark.parametrize("row_count", [3_000, pytest.param(521_000, marks=pytest.mark.long)])
def test_unrelated_index_build_loses_no_row(run_export, row_count):
    result, consistent, numbers = run_export(row_count, [[INDEX_BUILD, UPDATE]])
    assert (result.exit_code, consistent) == (0, True)
    assert "Starting attempt 2 of 3" in result.output
    assert numbers == list(range(1, row_count + 1))


def test_export_by_pages_starts_over_when_it_outlasts_its_snapshot(run_export, monkeypatch):
    def expire_after_planning(*arguments, **options):
        plan = plan_parts(*arguments, **options)
        is_expired.set()
        return plan

    # The workers are forked before the plan exists, so the flag must be shared with them.
    is_expired, plan_parts = multiprocessing.Event(), full.plan_parts
    monkeypatch.setattr(full, "plan_parts", expire_after_planning)
    monkeypatch.setattr(full, "is_restart_allowed", lambda number, age: not is_expired.is_set())
    result, consistent, numbers = run_export(24_000, [[INDEX_BUILD, UPDATE]])
    assert "Starting attempt 2 of 3" in result.output
    assert (consistent, numbers) == (True, list(range(1, 24_001)))


@pytest.mark.long
def test_changed_column_type_starts_a_new_attempt(run_export):
    result, consistent, numbers = run_export(300, [["alter table t alter amount type text"]])
    assert (result.exit_code, consistent, numbers) == (0, True, list(range(1, 301)))


def test_third_lost_snapshot_keeps_the_files_and_exits_with_3(run_export):
    result, consistent, numbers = run_export(3_000, [[UPDATE, "vacuum full t"] for _ in range(3)])
    assert (result.exit_code, consistent) == (3, False)
    assert "Starting attempt 3 of 3" in result.output
    assert "Export again" in result.output
    assert [n for n in numbers if n % 100] == [n for n in range(1, 3_001) if n % 100]
