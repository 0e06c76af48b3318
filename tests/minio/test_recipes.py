"""The DuckDB recipe against MinIO."""

import pytest

from offramp.delivery.destination_request import parse_destination
from offramp.warehouse_export.recipes import RecipeOptions, render_recipes
from tests.support.warehouses import SPECIAL_PREFIX, DuckDB, FakeExport, build_event


def upload_directory(minio, bucket, directory):
    """Upload the files under `directory`, and return their keys."""
    paths_by_key = {str(path.relative_to(directory)): path for path in directory.rglob("*") if path.is_file()}
    for key, path in paths_by_key.items():
        minio.s3.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
    return set(paths_by_key)


def test_duckdb_loads_files_from_bucket(minio, tmp_path):
    customer = minio.create_customer("s3:GetObject", "s3:ListBucket")
    export = FakeExport(tmp_path / SPECIAL_PREFIX)
    export.write_run([build_event("1", app_id="a%2Fb"), build_event("2", user_id="u1")])
    export.write_run(erasures=[{"app_id": "web", "ids": ["u1"], "erased_at": 150}])
    upload_directory(minio, customer.bucket, tmp_path)

    recipes = render_recipes(parse_destination(customer.build_destination(folder=SPECIAL_PREFIX)), "acme")
    warehouse = DuckDB(recipes, (customer.access_key_id, customer.secret)).create_schema()
    warehouse.run_daily_load()
    warehouse.run_daily_load()
    warehouse.run_step("external")
    assert warehouse.query_rows("events_raw", "id") == [("1",)]
    assert warehouse.query_rows("events_external", "id, app") == [("1", "a/b"), ("2", "web")]


@pytest.mark.long
def test_duckdb_reads_tables_and_cleanup_deletes_exactly_the_superseded_files(minio, tmp_path):
    customer = minio.create_customer("s3:GetObject", "s3:ListBucket", "s3:DeleteObject")
    bucket_directory, types = tmp_path / "bucket", {"id": "long"}
    export = FakeExport(bucket_directory / SPECIAL_PREFIX)
    users = export.write_table("users", types, {"replaced": [(1,)], "kept": [(2,)]})
    export.write_run([build_event("1")], tables=[users, export.write_table("deselected", types, {"kept": [(1,)]})])
    export.write_run(tables=[export.write_table("users", types, {"emptied": [(3,)], "kept": [(2,)]})])
    export.write_run(tables=[export.write_table("users", types, {"kept": [(2,)], "new": [(4,)]})])
    # A run of a paused export, and then a run that has written a file but no manifest yet.
    export.write_run(erasures=[{"app_id": "web", "ids": ["u1"], "erased_at": 150}])
    (export.output_directory / "tables/users/part-unlisted.parquet").touch()
    keys = upload_directory(minio, customer.bucket, bucket_directory)

    destination = parse_destination(customer.build_destination(folder=SPECIAL_PREFIX))
    recipes = render_recipes(destination, "acme", RecipeOptions(tables=["users"]))
    warehouse = DuckDB(recipes, (customer.access_key_id, customer.secret))
    warehouse.run_step("delta_tables")
    superseded_keys = {f"{SPECIAL_PREFIX}/tables/users/part-{name}.parquet" for name in ("replaced", "emptied")}
    for _ in range(2):
        warehouse.run_cleanup(tmp_path)
        assert keys - minio.read_objects(customer.bucket).keys() == superseded_keys
        assert warehouse.query_rows("users", schema="acme_tables") == [(2,), (4,)]
