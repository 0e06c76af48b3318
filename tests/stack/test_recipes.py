"""The DuckDB recipe that the API returns, run on what the service delivers or hosts."""

import subprocess
from pathlib import Path

import pytest

from offramp.warehouse_export.recipes import Recipe
from tests.support.commands import OFFRAMP_EXECUTABLE
from tests.support.in_process import start_in_process_stack
from tests.support.service import get_noon_days_ago
from tests.support.tenants import Tenant
from tests.support.warehouses import DuckDB

pytestmark = pytest.mark.long

TABLE_NAMES = ["billing.invoices", "users"]
CUSTOM_FIELDS = """[events.fields]
lcp = "(properties ->> 'loadMs')::numeric"
"Is Wide" = "screen_w > 1000"
"""


@pytest.fixture
def tenant_with_custom_fields(stack, stack_database, tmp_path):
    catalog_path = tmp_path / "catalog.toml"
    catalog_path.write_text(stack_database.catalog.read_text().replace("[events.fields]\n", CUSTOM_FIELDS))
    with start_in_process_stack(stack, stack_database.reader_dsn, catalog_path) as in_process:
        yield Tenant.create_with_events(in_process, stack_database)


def get_recipes(tenant):
    return [Recipe.model_validate(recipe) for recipe in tenant.call_api("GET", "/warehouse/recipes")["recipes"]]


def query_source_events(tenant, columns):
    sql = f"select {columns} from events where app_id = %s and type <> 'replay' order by id::text collate \"C\""
    return tenant.database.query_rows(sql, [tenant.app_id])


def erase_a_visitor(tenant):
    visitor_id = min(visitor_id for (visitor_id,) in query_source_events(tenant, "visitor_id"))
    tenant.database.execute_sql("delete from events where app_id = %s and visitor_id = %s", [tenant.app_id, visitor_id])
    tenant.report_erasure(visitor_id)


def update_invoices(tenant, invoice_ids):
    tenant.database.execute_sql("update billing.invoices set total = total + 0.01 where id = %s", [invoice_ids[0]])
    tenant.database.execute_sql("delete from billing.invoices where id = %s", [invoice_ids[1]])


def assert_invoices_equal_source(tenant, warehouse):
    columns = "id, tenant_id, total, currency, issued_on"
    sql = f"select {columns} from billing.invoices where tenant_id = %s order by id"
    assert warehouse.query_rows("billing_invoices", columns, "acme_tables") == tenant.database.query_rows(
        sql, [tenant.id]
    )


@pytest.mark.parametrize("event_format", ["parquet", "ndjson"])
def test_view_equals_the_source_after_loading_twice_and_erasing(tenant_with_custom_fields, minio, event_format):
    tenant, customer = tenant_with_custom_fields, minio.create_customer("s3:PutObject", "s3:GetObject", "s3:ListBucket")
    destination = customer.build_destination(folder="exports")
    tenant.configure_warehouse(
        tenant.first_day, destination=destination, secretAccessKey=customer.secret, eventFormat=event_format
    )
    tenant.run_export()
    warehouse = DuckDB(get_recipes(tenant), (customer.access_key_id, customer.secret)).create_schema()
    ts_sql, is_wide_sql = ("epoch_ms(ts)", "is_wide") if event_format == "parquet" else ("ts", '"Is Wide"')

    def load_twice_and_compare():
        warehouse.run_daily_load()
        warehouse.run_daily_load()
        expected_rows = query_source_events(
            tenant,
            "id::text, floor(extract(epoch from occurred_at) * 1000)::bigint, visitor_id, title, screen_w, "
            "value::float8, properties ->> 'sku', (properties ->> 'loadMs')::float8, screen_w > 1000",
        )
        columns = f"id, {ts_sql}, visitor_id, title, screen_w, value::DOUBLE, properties ->> 'sku', lcp, {is_wide_sql}"
        assert warehouse.query_rows("events", columns) == expected_rows
        load_times = [row[7] for row in expected_rows if row[7] is not None]
        assert warehouse.query_rows("events", "avg(lcp)") == [(pytest.approx(sum(load_times) / len(load_times)),)]
        return len(expected_rows)

    # The example's events are random, and may have no load time.
    tenant.database.execute_sql(
        "update events set properties = '{\"loadMs\": 12.5}' where id = %s", [tenant.add_event(get_noon_days_ago(1))]
    )
    tenant.run_export()
    event_count = load_twice_and_compare()
    erase_a_visitor(tenant)
    tenant.run_export()
    assert load_twice_and_compare() < event_count
    warehouse.run_step("external")
    assert warehouse.query_rows("events_external", "count(DISTINCT id)") == [(event_count,)]


def test_tables_equal_the_source_and_cleanup_deletes_the_superseded_files(tenant, minio, tmp_path):
    customer = minio.create_customer("s3:PutObject", "s3:GetObject", "s3:ListBucket", "s3:DeleteObject")
    invoice_ids = tenant.add_invoices(5)
    tenant.configure_warehouse(
        tenant.first_day, destination=customer.build_destination(), secretAccessKey=customer.secret, tables=TABLE_NAMES
    )
    tenant.run_export()
    warehouse = DuckDB(get_recipes(tenant), (customer.access_key_id, customer.secret))
    warehouse.run_step("delta_tables")
    assert_invoices_equal_source(tenant, warehouse)
    superseded_keys = {key for key in minio.read_objects(customer.bucket) if "billing.invoices/part-" in key}

    update_invoices(tenant, invoice_ids)
    tenant.run_export()
    keys = minio.read_objects(customer.bucket).keys()
    warehouse.run_cleanup(tmp_path)
    assert keys - minio.read_objects(customer.bucket).keys() == superseded_keys != set()
    assert_invoices_equal_source(tenant, warehouse)
    assert warehouse.query_rows("users", "count(*)", "acme_tables") == [(3,)]


@pytest.mark.parametrize("event_format", ["parquet", "ndjson"])
def test_hosted_only_recipe_works_on_the_directory_of_sync(tenant, tmp_path, monkeypatch, event_format):
    monkeypatch.chdir(tmp_path)
    invoice_ids = tenant.add_invoices(5)
    tenant.configure_warehouse(tenant.first_day, eventFormat=event_format, tables=TABLE_NAMES)
    tenant.run_export()
    read_key = tenant.call_api("POST", "/warehouse/read-keys", json={"name": "Analyst"})["secret"]
    warehouse = DuckDB(get_recipes(tenant)).create_schema()

    def sync_and_compare():
        script = warehouse.get_step_code("sync").replace("<read key>", read_key)
        subprocess.run(["bash", "-c", f'PATH="$0:$PATH"; {script}', Path(OFFRAMP_EXECUTABLE).parent], check=True)
        warehouse.run_daily_load()
        warehouse.run_step("delta_tables")
        assert warehouse.query_rows("events", "id, visitor_id") == query_source_events(tenant, "id::text, visitor_id")
        assert_invoices_equal_source(tenant, warehouse)

    sync_and_compare()
    update_invoices(tenant, invoice_ids)
    erase_a_visitor(tenant)
    tenant.run_export()
    sync_and_compare()
