"""A recipe that a customer installed from the release applies today's erasure notices."""

import json
from datetime import UTC, datetime

from offramp.warehouse_export.erasures import encode_notice
from offramp.warehouse_export.models import ErasureNotice
from offramp.warehouse_export.recipes import Recipe
from tests.compatibility.released_state import read_json
from tests.support.warehouses import DuckDB, FakeExport, build_event


def test_the_released_recipe_erases_the_person_of_a_notice_with_visitor_and_user_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warehouse = DuckDB([Recipe.model_validate(read_json("duckdb_recipe.json"))]).create_schema()
    notice = ErasureNotice(
        account="1", app_id="web", ids=["v", "u"], visitor_ids=["v"], user_ids=["u"], erased_at=datetime.now(UTC)
    )
    events = [build_event("1", visitor_id="v"), build_event("2", user_id="u"), build_event("3", user_id="other")]
    FakeExport(tmp_path / "acme-events").write_run(events, [json.loads(encode_notice(notice))])
    warehouse.run_daily_load()
    assert warehouse.query_rows("events", "id") == [("3",)]
