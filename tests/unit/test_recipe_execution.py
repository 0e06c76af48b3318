"""Runs each recipe on a small export with known results."""

from datetime import date
from decimal import Decimal

import pytest

from offramp.delivery.destination import Destination
from offramp.formats.fields import Field, Kind
from offramp.warehouse_export.recipes import RecipeOptions, render_recipes
from tests.support.warehouses import (
    SPECIAL_PREFIX,
    SYNC_DIRECTORY,
    BigQuery,
    DuckDB,
    FakeExport,
    Snowflake,
    build_event,
)

ID_COLUMNS = ("visitor_id", "user_id")
SOURCE_FIELDS = [
    Field("order", Kind.JSON),
    Field("lcp", Kind.NUMBER),
    Field("retries", Kind.INTEGER, "integer"),
    Field("is_bot", Kind.BOOLEAN, "boolean"),
    Field("plan", Kind.TEXT),
]
BUCKET_TARGETS = ["BigQuery gcs", "BigQuery s3", "Snowflake s3"]
SYNC_TARGETS = ["DuckDB", "BigQuery", "Snowflake"]
ALL_TARGETS = [*SYNC_TARGETS, *BUCKET_TARGETS]


@pytest.fixture
def create_warehouse(tmp_path, monkeypatch):
    """Return a function that takes a warehouse's name and its store, and returns an export and that warehouse."""
    monkeypatch.chdir(tmp_path)

    def create_warehouse(target, **options):
        name, _, store = target.partition(" ")
        destination = (
            Destination(store=store, bucket="data", prefix=SPECIAL_PREFIX, region="eu-west-1") if store else None
        )
        recipe_options = RecipeOptions(
            custom_fields=[field.name for field in SOURCE_FIELDS], source_fields=SOURCE_FIELDS, **options
        )
        recipes = render_recipes(destination, "acme", recipe_options)
        export = FakeExport(
            tmp_path / (SPECIAL_PREFIX if store else SYNC_DIRECTORY), is_parquet=recipe_options.is_parquet
        )
        if name == "DuckDB":
            return export, DuckDB(recipes)
        return export, {"BigQuery": BigQuery, "Snowflake": Snowflake}[name](recipes, tmp_path)

    return create_warehouse


@pytest.fixture(
    params=[
        pytest.param(
            (target, event_format),
            id=f"{target} {event_format}",
            marks=[]
            if target == "DuckDB" or (target in BUCKET_TARGETS and event_format == "ndjson")
            else pytest.mark.long,
        )
        for target in ALL_TARGETS
        for event_format in ("ndjson", "parquet")
    ]
)
def export_and_warehouse(request, create_warehouse):
    target, event_format = request.param
    export, warehouse = create_warehouse(target, is_parquet=event_format == "parquet")
    return export, warehouse.create_schema()


def test_view_deduplicates_events_by_latest_received_at(export_and_warehouse):
    export, warehouse = export_and_warehouse
    export.write_run([build_event("1", name="old"), build_event("1", app_id="ios", name="other app")])
    warehouse.run_daily_load()
    export.write_run([build_event("1", 200, name="new"), build_event("2", name="late")])
    export.write_run([build_event("2", name="late")])
    warehouse.run_daily_load()
    warehouse.run_daily_load()

    assert warehouse.query_rows("events", "app_id, id, name") == [
        ("ios", "1", "other app"),
        ("web", "1", "new"),
        ("web", "2", "late"),
    ]
    assert warehouse.query_rows("events_parquet_raw" if export.is_parquet else "events_raw", "count(*)") == [(5,)]


def test_erasure_deletes_only_earlier_events_of_same_person_and_app(export_and_warehouse):
    export, warehouse = export_and_warehouse
    export.write_run(
        [
            build_event("by visitor id", visitor_id="v1"),
            build_event("by user id", 150, visitor_id="v9", user_id="u1"),
            build_event("after erasure", 151, user_id="u1"),
            build_event("other app", app_id="ios", visitor_id="v1"),
            build_event("other person", visitor_id="v2"),
            build_event("anonymous"),
        ]
    )
    warehouse.run_daily_load()
    export.write_run(erasures=[{"app_id": "web", "ids": ["v1", "u1"], "erased_at": 150}])
    expected_rows = [("after erasure",), ("anonymous",), ("other app",), ("other person",)]
    for _ in range(2):
        warehouse.run_daily_load()
        assert warehouse.query_rows("events", "id") == expected_rows
        assert warehouse.query_rows("erasures") == []


def test_visitor_and_user_ids_match_only_the_corresponding_column(export_and_warehouse):
    export, warehouse = export_and_warehouse
    export.write_run([build_event(f"{column} {value}", **{column: value}) for column in ID_COLUMNS for value in "6789"])
    export.write_run(
        erasures=[
            {"app_id": "web", "ids": ["7"], "visitor_ids": [], "user_ids": ["7"], "erased_at": 150},
            {"app_id": "web", "ids": ["8"], "visitor_ids": ["8"], "user_ids": [], "erased_at": 150},
            {"app_id": "web", "ids": ["9"], "erased_at": 150},
        ]
    )
    warehouse.run_daily_load()
    assert warehouse.query_rows("events", "id") == [
        ("user_id 6",),
        ("user_id 8",),
        ("visitor_id 6",),
        ("visitor_id 7",),
    ]


def test_tables_step_upgrades_an_erasures_table_and_keeps_its_notices(export_and_warehouse):
    export, warehouse = export_and_warehouse
    for column in ID_COLUMNS:
        warehouse.database.execute(f"ALTER TABLE acme_export.erasures DROP COLUMN {column}s")
    export.write_run([build_event("erased", user_id="7"), build_event("kept", user_id="8")])
    warehouse.database.execute("INSERT INTO acme_export.erasures VALUES ('web', ['7'], 150)")
    warehouse.run_step("tables")
    warehouse.run_step("tables")
    assert warehouse.query_rows("erasures") == [("web", ["7"], 150, None, None)]
    export.write_run(erasures=[{"app_id": "web", "ids": ["7"], "visitor_ids": [], "user_ids": ["7"], "erased_at": 150}])
    warehouse.run_daily_load()
    assert warehouse.query_rows("events", "id") == [("kept",)]


def test_load_tolerates_empty_and_failed_runs(export_and_warehouse):
    export, warehouse = export_and_warehouse
    export.write_run()
    warehouse.run_daily_load()
    assert warehouse.query_rows("events") == []
    export.write_run([build_event("1")], has_manifest=False)
    warehouse.run_daily_load()
    export.write_run([build_event("1"), build_event("2")])
    warehouse.run_daily_load()
    assert warehouse.query_rows("events", "id") == [("1",), ("2",)]


@pytest.mark.parametrize("target", ["DuckDB", *BUCKET_TARGETS])
def test_ndjson_load_preserves_value_types(create_warehouse, target):
    export, warehouse = create_warehouse(target)
    fields = {"screen_w": 390, "value": 19.9, "properties": {"a": [1, "😀"]}, "order": "A-1", "added_later": 1}
    export.write_run([build_event("1", **fields), build_event("2", value="Infinity", order=7)])
    warehouse.create_schema().run_daily_load()
    assert warehouse.query_rows("events", 'id, ts, screen_w, value::FLOAT8, properties, "order"') == [
        ("1", 1772928000000, 390, pytest.approx(19.9), '{"a":[1,"😀"]}', '"A-1"'),
        ("2", 1772928000000, None, float("inf"), None, "7"),
    ]


def test_view_has_custom_fields_with_their_source_types(export_and_warehouse):
    export, warehouse = export_and_warehouse
    convert_number = str if export.is_parquet else float
    export.write_run(
        [
            build_event("1", lcp=convert_number(1.5), retries=2, is_bot=True, plan="pro", properties={"a": 1}),
            build_event("2", lcp=convert_number(2.5), retries=3, is_bot=False, plan="free", added_later=1),
            build_event("3"),
        ]
    )
    warehouse.run_daily_load()
    aggregates = "avg(lcp), sum(retries), bool_or(is_bot), max(plan), max(properties ->> 'a')"
    assert warehouse.query_rows("events", aggregates) == [(2.0, 5, True, "pro", "1")]


def test_duckdb_loads_each_format_whole_if_both_recipes_run_during_a_switch(create_warehouse):
    export, ndjson_warehouse = create_warehouse("DuckDB")
    _, parquet_warehouse = create_warehouse("DuckDB", is_parquet=True)
    parquet_warehouse.database = ndjson_warehouse.database
    export.write_run([build_event("1")])
    export.is_parquet = True
    export.write_run([build_event("1"), build_event("2")])
    for warehouse, expected_rows in ((ndjson_warehouse, [("1",)]), (parquet_warehouse, [("1",), ("2",)])):
        warehouse.create_schema().run_daily_load()
        assert warehouse.query_rows("events", "id") == expected_rows


@pytest.mark.parametrize("is_parquet", [False, True])
def test_duckdb_external_view_is_partitioned_by_app_and_day(create_warehouse, is_parquet):
    export, warehouse = create_warehouse("DuckDB", is_parquet=is_parquet)
    fields = {"lcp": "1.5", **dict.fromkeys(("value", "a11y", "properties", "order", "_rescued_data"), "1")}
    export.write_run([build_event("1", app_id="007", **fields), build_event("2")])
    warehouse.run_step("external")
    day = date(2026, 3, 8)
    assert warehouse.query_rows("events_external", "id, app, dt, lcp") == [
        ("1", "007", day, 1.5),
        ("2", "web", day, None),
    ]


@pytest.mark.long
@pytest.mark.parametrize("target", ["BigQuery", "Snowflake"])
def test_script_that_fails_to_load_events_keeps_their_erasure_notice(create_warehouse, target):
    export, warehouse = create_warehouse(target)
    export.write_run([build_event("erased", user_id="7"), build_event("kept", user_id="8")])
    export.write_run(erasures=[{"app_id": "web", "ids": ["7"], "erased_at": 150}])
    assert warehouse.create_schema().run_script("load", "erase", failing_call=1) == 1
    assert warehouse.calls == []
    warehouse.run_daily_load()
    assert warehouse.query_rows("events", "id") == [("kept",)]


@pytest.mark.parametrize(
    "target", ["DuckDB", *(pytest.param(name, marks=pytest.mark.long) for name in SYNC_TARGETS[1:])]
)
def test_synced_tables_follow_changes_of_rows_and_columns(create_warehouse, target):
    table_names = ["Order Items", "order_items", "order"]
    export, warehouse = create_warehouse(target, has_events=False, tables=table_names)
    types = {"id": "long", "price": "decimal(12,2)"}
    entries = [
        export.write_table("Order Items", types, {"a": [(1, Decimal("19.90"))], "b": [(2, None)]}),
        export.write_table("order_items", types, {"c": [(3, None)]}),
        export.write_table("order", types, {}),
    ]

    def load_tables():
        export.write_run(tables=entries)
        export.write_run()  # a run that only catches up lists no table
        # DuckDB's views are created once.
        if target != "DuckDB" or export.run_count == 2:
            warehouse.run_step("delta_tables")
        return [warehouse.query_rows(name, schema="acme_tables") for name in ("order_items_", "order_items", '"order"')]

    assert load_tables() == [[(1, Decimal("19.90")), (2, None)], [(3, None)], []]
    entries[:2] = [
        export.write_table("Order Items", {"id": "string", "select": "long", "note": "string"}, {"d": [("1", 5, "")]}),
        export.write_table("order_items", types, {}),
    ]
    assert load_tables() == [[("1", 5, "")], [], []]
    if target != "DuckDB":
        load_tables()
        assert not any("_staging" in argument for call in warehouse.calls for argument in call)


@pytest.mark.long
def test_bigquery_loads_a_long_history_from_cloud_storage_in_batches(tmp_path):
    warehouse = BigQuery(render_recipes(Destination(store="gcs", bucket="data"), "acme"), tmp_path).create_schema()
    FakeExport(tmp_path).write_run([build_event("1", app_id=f"app-{number}") for number in range(1001)])
    for _ in range(2):
        warehouse.run_daily_load()
        assert warehouse.query_rows("events_raw", "count(*)") == [(1001,)]
