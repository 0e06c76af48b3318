"""An event that is far larger than a loader's default buffer."""

import pytest

from offramp.warehouse_export.recipes import render_recipes
from tests.support.service import get_noon_days_ago
from tests.support.warehouses import SYNC_DIRECTORY, DuckDB


@pytest.mark.parametrize("byte_count", [17_000_000, pytest.param(150_000_000, marks=pytest.mark.long)])
def test_duckdb_recipe_loads_a_large_event_and_later_runs(in_process, account, tmp_path, monkeypatch, byte_count):
    monkeypatch.chdir(tmp_path)
    warehouse = DuckDB(render_recipes(None, "acme")).create_schema()
    account.configure_warehouse(get_noon_days_ago(2))

    def export_and_load():
        [run] = account.complete_runs()
        run_prefix = f"warehouse/account={account.id}/{run['id']}/"
        for key in in_process.objects(run_prefix):
            path = tmp_path / SYNC_DIRECTORY / key.removeprefix(run_prefix)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(in_process.context.objects.get_object(key))
        warehouse.run_daily_load()
        return account.send_request("GET", f"/warehouse/runs/{run['id']}/manifest.json").json()["files"]

    event_id = account.add_event(get_noon_days_ago(2))
    account.database.execute_sql("update events set title = repeat('x', %s) where id = %s", [byte_count, event_id])
    [large_file] = export_and_load()
    account.add_event(get_noon_days_ago(1))
    [small_file] = export_and_load()

    assert large_file["maxLineBytes"] > byte_count
    assert "maxLineBytes" not in small_file
    warehouse.run_step("external")
    for table in ("events", "events_external"):
        assert warehouse.query_rows(table, "length(title)") == [(byte_count,), (None,)]
