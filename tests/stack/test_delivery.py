"""Warehouse runs that deliver to MinIO, as a user who is allowed only s3:PutObject."""

import json
import secrets
import socket

import pytest

from offramp.delivery.destination import Destination
from offramp.warehouse_export.recipes import Recipe, render_recipes
from tests.support.exports import read_events, read_ndjson_rows
from tests.support.leak_scan import decompress_if_gzip, find_text_locations
from tests.support.minio import ROOT_PASSWORD, ROOT_USER
from tests.support.stores import accept_only_plain_uploads, run_fake_store
from tests.support.tenants import Tenant
from tests.support.warehouses import BigQuery, DuckDB, Snowflake

COMPARED_COLUMNS = "app_id, id, ts, type, visitor_id, user_id, url, screen_w, received_at"


def write_objects(directory, objects):
    for key, content in objects.items():
        (directory / key).parent.mkdir(parents=True, exist_ok=True)
        (directory / key).write_bytes(content)


def read_delivered_event_ids(objects, directory):
    """Return the sorted event ids of the files that the manifests in `objects` list. Verify each file's hash."""
    write_objects(directory, objects)
    return sorted(event["id"] for event in read_events(directory))


def assert_one_email_per_admin(tenant, store_code):
    emails = tenant.list_emails()
    assert sorted(email["To"] for email in emails) == [[tenant.get_email_address(role)] for role in ("admin", "owner")]
    assert all(store_code in json.dumps(email) for email in emails)


def assert_run_fails_without_progress(tenant, store_code, remediation):
    assert tenant.run_export()["status"] == "failed"
    warehouse = tenant.get_warehouse()
    assert (warehouse["state"], warehouse["completeThrough"]) == ("failing", None)
    assert warehouse["lastError"]["storeCode"] == store_code
    assert remediation in warehouse["lastError"]["message"]


def assert_run_delivers_all_events(tenant, read_objects, directory):
    assert tenant.run_export()["status"] == "succeeded"
    warehouse = tenant.get_warehouse()
    assert (warehouse["state"], warehouse["lastError"]) == ("active", None)
    assert read_delivered_event_ids(read_objects(), directory) == tenant.query_event_ids()


@pytest.mark.long
def test_export_recovers_from_wrong_secret_and_missing_bucket_with_one_email(tenant, minio, tmp_path):
    customer = minio.create_customer(bucket_exists=False)
    tenant.configure_destination(customer.build_destination(), "a wrong secret")
    assert_run_fails_without_progress(tenant, "SignatureDoesNotMatch", "Enter the secret again")
    tenant.configure_destination(customer.build_destination(), customer.secret)
    assert_run_fails_without_progress(tenant, "NoSuchBucket", "Create it")
    minio.s3.create_bucket(Bucket=customer.bucket)
    assert_run_delivers_all_events(tenant, lambda: minio.read_objects(customer.bucket), tmp_path)
    assert_one_email_per_admin(tenant, "SignatureDoesNotMatch")


@pytest.mark.long
def test_export_recovers_from_store_outage_during_a_run(in_process, stack_database, minio, tmp_path):
    """Uses the in-process stack, which skips the backoff between retries."""
    tenant, customer = Tenant.create_with_events(in_process, stack_database), minio.create_customer()
    with minio.kill_after_uploads(upload_count=1) as endpoint:
        tenant.configure_destination(customer.build_destination(endpoint=endpoint), customer.secret)
        assert_run_fails_without_progress(tenant, "ConnectionFailed", "Check that the store is up")
        minio.start_server()
        orphaned_objects = minio.read_objects(customer.bucket)
        assert [key.split("/")[0] for key in orphaned_objects] == ["events"]
        assert_run_delivers_all_events(tenant, lambda: minio.read_objects(customer.bucket), tmp_path)
    assert orphaned_objects.items() <= minio.read_objects(customer.bucket).items()
    assert_one_email_per_admin(tenant, "ConnectionFailed")


def test_delivery_to_a_store_that_rejects_checksum_headers(tenant, tmp_path):
    with run_fake_store(accept_only_plain_uploads) as store:
        tenant.configure_destination(store.build_destination(), "secret")
        assert_run_delivers_all_events(tenant, lambda: store.objects, tmp_path)


def test_endpoint_in_a_private_network_is_not_saved(in_process, stack_database, monkeypatch):
    """Uses the in-process stack, so that no connection can leave loopback even if the validation is broken."""
    original_connect = socket.socket.connect

    def connect_to_loopback_only(client_socket, address):
        if address[0] not in ("127.0.0.1", "::1"):
            pytest.fail(f"unexpected connection to address={address}")
        return original_connect(client_socket, address)

    monkeypatch.setattr(socket.socket, "connect", connect_to_loopback_only)
    tenant = Tenant.create_account(in_process, stack_database)
    destination = {"store": "minio", "endpoint": "https://10.0.0.5", "bucket": "data", "accessKeyId": "key"}
    body = {"startDay": str(tenant.first_day), "destination": destination, "secretAccessKey": "secret"}
    assert tenant.send_request("PUT", "/warehouse", json=body).json()["error"]["code"] == "ENDPOINT_REFUSED"
    assert tenant.get_warehouse()["state"] == "not_set_up"


def test_erasure_reaches_every_warehouse_and_its_ids_remain_only_in_exported_files(tenant, minio, tmp_path):
    customer, database, stack = minio.create_customer(), tenant.database, tenant.stack
    visitor_id, user_id = f"visitor-{secrets.token_hex(8)}", f"user-{secrets.token_hex(8)}"
    for column, value, id_pattern in (("visitor_id", visitor_id, "[0-3]$"), ("user_id", user_id, "[2-7]$")):
        database.execute_sql(
            f"update events set {column} = %s where app_id = %s and id::text ~ %s", [value, tenant.app_id, id_pattern]
        )
    untrimmed_destination = customer.build_destination(
        folder="/exports/", endpoint=f"{customer.endpoint}/", accessKeyId=f" {customer.access_key_id} "
    )
    tenant.configure_destination(untrimmed_destination, f" {customer.secret}\n")
    assert not tenant.call_api("POST", "/warehouse/connection-test")["deleted"]

    recipes = [Recipe.model_validate(recipe) for recipe in tenant.call_api("GET", "/warehouse/recipes")["recipes"]]
    s3_recipes = render_recipes(
        Destination(store="s3", bucket="data", prefix="exports", region="eu-west-1", access_key_id="key"), "acme"
    )
    warehouses = [
        DuckDB(recipes, (ROOT_USER, ROOT_PASSWORD)),
        Snowflake(recipes, tmp_path),
        BigQuery(s3_recipes, tmp_path),
    ]

    def export_and_load_twice():
        assert tenant.run_export()["status"] == "succeeded"
        objects = minio.read_objects(customer.bucket)
        write_objects(tmp_path, objects)
        expected_rows = database.query_rows(
            "select app_id, id::text, floor(extract(epoch from occurred_at) * 1000)::bigint, type, visitor_id, user_id,"
            " url, screen_w, floor(extract(epoch from received_at) * 1000)::bigint"
            " from events where app_id = %s and type <> 'replay' order by id",
            [tenant.app_id],
        )
        for warehouse in warehouses:
            warehouse.create_schema()
            warehouse.run_daily_load()
            warehouse.run_daily_load()
            assert warehouse.query_rows("events", COMPARED_COLUMNS) == expected_rows
        return objects

    objects_before, event_ids_before = export_and_load_twice(), tenant.query_event_ids()
    database.execute_sql("delete from events where visitor_id = %s or user_id = %s", [visitor_id, user_id])
    assert 0 < len(tenant.query_event_ids()) < len(event_ids_before)
    tenant.call_api("POST", "/erasures", json={"appId": tenant.app_id, "ids": [visitor_id, user_id]})
    table_locations = find_text_locations(stack, [visitor_id], kinds=("table",))
    assert table_locations == {visitor_id: {f"table {stack.transient_table}"}}
    earlier_event_files = {f"object {key}" for key in stack.objects("warehouse/") if "/events/" in key}
    objects_after = export_and_load_twice()

    assert objects_before.items() <= objects_after.items()
    new_keys = objects_after.keys() - objects_before.keys()
    [notice_key] = [key for key in new_keys if visitor_id.encode() in decompress_if_gzip(objects_after[key])]
    assert notice_key.startswith("exports/erasures/dt=")
    assert [row["ids"] for row in read_ndjson_rows(objects_after[notice_key])] == [[visitor_id, user_id]]

    [hosted_notice_key] = [
        key for key in stack.objects("warehouse/") if key.endswith(notice_key.removeprefix("exports"))
    ]
    locations = find_text_locations(stack, [visitor_id, user_id, customer.secret, tenant.id])
    for erased_id in (visitor_id, user_id):
        assert locations[erased_id] - earlier_event_files == {f"object {hosted_notice_key}"}
    assert locations[customer.secret] == set()
    # Positive control: the scan finds the account id in every kind of location.
    assert {location.split()[0] for location in locations[tenant.id]} == {"table", "object", "log", "history"}
