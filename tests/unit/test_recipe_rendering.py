"""A recipe matches the customer's store and settings."""

import subprocess

import pytest
import sqlglot
from sqlglot import exp

from offramp.delivery.destination_request import parse_destination
from offramp.warehouse_export.recipes import RecipeOptions, render_recipes
from tests.support.warehouses import BigQuery, DuckDB, Snowflake, connect_duckdb

R2_HOST = "0123456789abcdef0123456789abcdef.r2.cloudflarestorage.com"
FIELDS_BY_STORE = {
    "s3": {"region": "eu-west-1"},
    "gcs": {},
    "r2": {"endpoint": R2_HOST},
    "b2": {"endpoint": "s3.us-west-004.backblazeb2.com"},
    "minio": {"endpoint": "minio.example.com"},
}
METACHARACTER_PREFIX = 'it\'s "a" $(b) `c` $$; --'


def render_store_recipes(store, prefix="exports", **options):
    fields = {"store": store, "bucket": "data", "folder": prefix, "accessKeyId": "WRITERKEY", **FIELDS_BY_STORE[store]}
    return render_recipes(parse_destination(fields), "acme", RecipeOptions(**options))


@pytest.mark.parametrize("store", FIELDS_BY_STORE)
def test_recipe_has_all_steps_for_supported_store(store):
    for recipe in render_store_recipes(store, tables=["users"]):
        purposes = {step.purpose for step in recipe.steps}
        if recipe.warehouse == "BigQuery" and store not in ("s3", "gcs"):
            assert recipe.steps[0].purpose == "sync"
            assert "only from Google Cloud Storage and Amazon S3" in recipe.notes[0]
        else:
            assert "external" in purposes
        assert {"tables", "load", "erase", "view", "delta_tables", "cleanup"} <= purposes
        assert any("lifecycle rule" in note for note in recipe.notes)
        assert any("your own duty" in note for note in recipe.notes)
        assert "WRITERKEY" not in recipe.model_dump_json()


def test_recipes_without_destination_begin_with_sync():
    for recipe in render_recipes(None, "acme", RecipeOptions(tables=["users"], api_url="https://export.example")):
        assert "offramp sync --url https://export.example --out acme-warehouse" in recipe.steps[0].code
        assert "cleanup" not in {step.purpose for step in recipe.steps}


@pytest.mark.parametrize("tables", [[], ["users"]])
def test_recipes_of_a_product_without_events_do_not_mention_them(tables):
    recipes = render_recipes(None, "acme", RecipeOptions(has_events=False, tables=tables))
    recipes += render_store_recipes("s3", has_events=False, tables=tables)
    for recipe in recipes:
        assert bool(recipe.steps) == bool(tables)
        assert "event" not in recipe.model_dump_json().lower()


def test_hourly_recipes_schedule_every_hour(tmp_path):
    recipes = render_store_recipes("s3", is_hourly=True, tables=["users"])
    assert BigQuery(recipes, tmp_path).get_step_code("load").count("--schedule='every 1 hours'") == 2
    for purpose, task in (("schedule", "acme_export.daily_load"), ("delta_tables", "acme_tables.daily_refresh")):
        code = Snowflake(recipes, tmp_path).get_step_code(purpose)
        assert "CRON 15 * * * * UTC" in code
        assert f"DROP TASK IF EXISTS {task};" in code


@pytest.mark.parametrize("store", ["s3", "gcs"])
def test_bigquery_table_reads_its_delta_directory(store, tmp_path):
    warehouse = BigQuery(render_store_recipes(store, METACHARACTER_PREFIX, tables=["Line Items"]), tmp_path)
    tokens = sqlglot.tokenize(warehouse.get_step_code("delta_tables"), read="bigquery")
    expected_uri = f"{'gs' if store == 'gcs' else 's3'}://data/{METACHARACTER_PREFIX}/tables/Line~20Items"
    assert {"line_items", "DELTA_LAKE", expected_uri} <= {token.text for token in tokens}


@pytest.mark.parametrize(
    ("store", "expected_sql"),
    [
        ("s3", "URL = 's3://data/exports/'\n  STORAGE_INTEGRATION"),
        ("gcs", "URL = 'gcs://data/exports/'\n  STORAGE_INTEGRATION"),
        ("r2", f"URL = 's3compat://data/exports/'\n  ENDPOINT = '{R2_HOST}'"),
        ("b2", "URL = 's3compat://data/exports/'\n  ENDPOINT = 's3.us-west-004.backblazeb2.com'"),
        ("minio", "URL = 's3compat://data/exports/'\n  ENDPOINT = 'minio.example.com'"),
    ],
)
def test_snowflake_stage_matches_store(store, expected_sql, tmp_path):
    assert expected_sql in Snowflake(render_store_recipes(store), tmp_path).get_step_code("connect")


@pytest.mark.parametrize("store", FIELDS_BY_STORE)
def test_duckdb_secret_is_scoped_to_prefix(store):
    warehouse = DuckDB(render_store_recipes(store, METACHARACTER_PREFIX), ("key", "secret"))
    expected_scope = f"{'gs' if store == 'gcs' else 's3'}://data/{METACHARACTER_PREFIX}/"
    assert warehouse.database.sql("SELECT scope FROM duckdb_secrets()").fetchall() == [([expected_scope],)]


@pytest.mark.parametrize("prefix", ["", METACHARACTER_PREFIX])
def test_bigquery_prefix_is_quoted_in_the_shell(prefix, tmp_path):
    warehouse = BigQuery(render_store_recipes("s3", prefix), tmp_path)
    root_url = f"s3://data/{prefix}".rstrip("/")
    script = 'bq() { printf "%s\\0" "${@: -1}"; }\n' + warehouse.get_step_code("load")
    output = subprocess.run(["bash", "-euc", script], capture_output=True, text=True, check=True).stdout
    events_argument, erasures_argument, _ = output.replace('\\"', '"').split("\0")
    assert f'"{root_url}/events/*.ndjson.gz"' in events_argument
    assert f'"{root_url}/erasures/*.ndjson.gz"' in erasures_argument


@pytest.mark.parametrize("prefix", ["", METACHARACTER_PREFIX])
def test_bigquery_prefix_is_quoted_in_sql(prefix, tmp_path):
    warehouse = BigQuery(render_store_recipes("gcs", prefix), tmp_path)
    root_url = f"gs://data/{prefix}".rstrip("/")
    for purpose, path in (("tables", "runs/*.json"), ("load", ""), ("external", "events/*"), ("external", "events")):
        tokens = sqlglot.tokenize(warehouse.get_step_code(purpose), read="bigquery")
        assert f"{root_url}/{path}" in {token.text for token in tokens}


@pytest.mark.parametrize("store", ["s3", "gcs"])
def test_every_bigquery_dataset_has_a_location(store, tmp_path):
    code = "\n".join(step.code for step in BigQuery(render_store_recipes(store), tmp_path).recipe.steps)
    statements = [line for line in code.splitlines() if line.startswith("CREATE SCHEMA")]
    assert len(statements) == 2
    assert all("OPTIONS (location = " in statement for statement in statements)


def test_snowflake_external_table_extracts_app_and_day_from_path(tmp_path):
    table = Snowflake(render_store_recipes("s3"), tmp_path).parse_statements("external")[0]
    columns = {column.name: column for column in table.find_all(exp.ColumnDef)}
    assert "value" not in columns
    expressions = [columns[name].constraints[0].kind.this.sql("duckdb") for name in ("app", "dt")]
    path = "my app=1/events/app=web/dt=2026-03-08/part-0-1.ndjson.gz"
    query = f"SELECT {', '.join(expressions)} FROM (SELECT ? AS METADATA$FILENAME)"
    app_id, day = connect_duckdb().execute(query, [path]).fetchone()
    assert (app_id, str(day)) == ("web", "2026-03-08")


def test_snowflake_task_loads_then_erases(tmp_path):
    warehouse = Snowflake(render_store_recipes("r2"), tmp_path)
    expected_sql = f"BEGIN\n{warehouse.get_step_code('load')}\n{warehouse.get_step_code('erase')}\nEND;"
    assert expected_sql in warehouse.get_step_code("schedule")


def test_product_name_is_converted_to_valid_schema_name():
    warehouse = DuckDB(render_recipes(None, "3D-Shop.io")).create_schema()
    assert warehouse.database.sql("SELECT count(*) FROM _3d_shop_io_export.events").fetchall() == [(0,)]
