"""The forms that each actor is offered and allowed to submit, without JavaScript."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import pytest

from offramp.common.clock import utc_now
from offramp_cli.local.stack import ADMIN, Actor
from tests.support.exports import read_direct_download, read_ndjson_rows
from tests.support.in_process import start_in_process_stack
from tests.support.portal_client import PortalClient, extract_text, find_form_actions
from tests.support.stores import run_fake_store
from tests.support.table_exports import CATALOG, SCHEMA, TableAccount

READER = Actor(id="reader", role="member", permissions=("data.export",))
MANAGER = Actor(id="manager", role="member", permissions=("warehouse.manage",))
SECRET = "the/bucket's+secret"


def fetch_download(response):
    """Follow the redirect in `response`, and return the content."""
    assert response.status_code == 303, extract_text(response.text)
    return httpx.get(response.headers["location"], trust_env=False).raise_for_status().content


def build_settings_form(tenant, store, **overrides):
    fields = {"startDay": str(tenant.first_day), "delivery": "bucket", "access": "role", "secretAccessKey": SECRET}
    return fields | store.build_destination(**overrides)


def test_member_with_data_export_can_view_and_download_but_not_modify(tenant, open_portal):
    tenant.configure_destination()
    run_id = tenant.run_export()["id"]
    key_id = tenant.call_api("POST", "/export-keys", json={"name": "Next provider"})["id"]
    state_before = tenant.get_warehouse(), tenant.call_api("GET", "/audit-log")
    reader = open_portal(tenant, READER)

    page = reader.get_page(run=run_id).text
    assert find_form_actions(page) == {f"/runs/{run_id}/{file}" for file in ("files/1", "files/2", "manifest.json")}
    assert "Load into your warehouse" in extract_text(page)
    assert not re.search("Take everything|Audit log|Next provider", extract_text(page))

    for path in (
        *("/warehouse", "/warehouse/connection-test", "/warehouse/remove", "/runs"),
        *("/jobs", f"/jobs/{run_id}/parts/1", f"/jobs/{run_id}/manifest.json", "/full.zip"),
        *(f"/jobs/{run_id}/cancel", f"/jobs/{run_id}/delete"),
        *("/keys", f"/keys/{key_id}/revoke", f"/keys/{key_id}/dismiss"),
        *("/read-keys", f"/read-keys/{key_id}/revoke", f"/read-keys/{key_id}/dismiss"),
    ):
        response = reader.post_form(path, startDay=str(tenant.first_day), delivery="hosted", name="Mine", validDays="7")
        assert (path, response.status_code) == (path, 403)
    assert (tenant.get_warehouse(), tenant.call_api("GET", "/audit-log")) == state_before

    rows = [
        row
        for number in (1, 2)
        for row in read_ndjson_rows(fetch_download(reader.post_form(f"/runs/{run_id}/files/{number}")))
    ]
    assert sorted(row["id"] for row in rows) == tenant.query_event_ids()
    assert run_id.encode() in fetch_download(reader.post_form(f"/runs/{run_id}/manifest.json"))
    entry = tenant.call_api("GET", "/audit-log")["entries"][0]
    assert (entry["action"], entry["actor"]["id"]) == ("Data exported", "reader")


def test_member_with_warehouse_manage_gets_only_the_warehouse_forms(tenant, open_portal):
    manager = open_portal(tenant, MANAGER)
    assert find_form_actions(manager.first_page) == {"/warehouse", "/warehouse/connection-test"}
    manager.post_form("/warehouse", startDay=str(tenant.first_day), delivery="hosted", store="s3", bucket="")
    tenant.wait_for_run(tenant.list_runs()[0]["id"])
    assert find_form_actions(manager.get_page().text) == {
        "/warehouse",
        "/warehouse/connection-test",
        "/warehouse/remove",
        "/runs",
        "/read-keys",
    }
    assert "Removed." in extract_text(manager.post_form("/warehouse/remove", confirmed="true").text)
    assert tenant.get_warehouse()["state"] == "not_set_up"


def test_key_of_another_account_is_not_found(stack, tenant, open_portal):
    other_key_id = stack.manage("POST", "bakery", "/export-keys", json={"name": "Theirs"}).json()["id"]
    assert open_portal(tenant).post_form(f"/keys/{other_key_id}/revoke").status_code == 404
    assert stack.manage("DELETE", "bakery", f"/export-keys/{other_key_id}").status_code == 200


def test_secret_is_never_returned_and_is_required_for_a_new_access_key(tenant, open_portal):
    client = open_portal(tenant)
    with run_fake_store() as store:
        responses = [
            client.post_form("/warehouse", **build_settings_form(tenant, store, bucket="no spaces")),
            client.post_form("/warehouse/connection-test", **build_settings_form(tenant, store)),
            client.post_form("/warehouse", **build_settings_form(tenant, store)),
            client.post_form("/warehouse/connection-test", **build_settings_form(tenant, store, secretAccessKey="")),
            client.post_form(
                "/warehouse", **build_settings_form(tenant, store, accessKeyId="other", secretAccessKey="")
            ),
            client.get_page(),
        ]
    assert [response.status_code for response in responses] == [400, 200, 200, 200, 400, 200]
    assert not any("+secret" in response.text for response in responses)
    assert re.search(r'name="bucket"[^>]*value="no spaces"[^>]*aria-invalid', responses[0].text)
    assert re.search(r'name="secretAccessKey"[^>]*aria-invalid', responses[4].text)


def test_invalid_input_returns_a_page_with_the_cause(tenant, open_portal):
    client = open_portal(tenant)
    for response, expected_status, expected_text in [
        (client.post_form("/warehouse", startDay="1999-01-01", delivery="hosted"), 400, "The start day must be from"),
        (client.post_form("/warehouse", startDay="soon", delivery="hosted"), 400, "Enter a date"),
        (client.post_form("/keys", name="  ", validDays="7"), 400, "Fill in this field."),
        (client.post_form("/keys", name="x", validDays="9999"), 400, "Choose at most 365."),
        (client.post_form("/keys", name="x" * 101, validDays="7"), 400, "Use at most 100 characters."),
        (client.post_form("/warehouse/connection-test", secretAccessKey="x" * 1025), 400, "at most 1,024 characters"),
        (client.post_form("/keys", name="x" * 100_000), 413, "far too long"),
        (client.post_form("/runs"), 404, "Set it up first"),
        (client.get_page(logAfter="x"), 404, "nothing with this id"),
        (client.http.get("/portal/keys"), 404, "no such page"),
    ]:
        assert expected_text in extract_text(response.text)
        assert response.status_code == expected_status, expected_text


def test_plan_without_the_warehouse_export_is_explained(tenant, open_portal):
    tenant.update_row(plan="free")
    client = open_portal(tenant)
    assert "The account's plan has no warehouse export. These have it: pro" in extract_text(client.first_page)
    assert find_form_actions(client.first_page) == {"/jobs", "/full.zip", "/keys"}
    assert client.post_form("/warehouse", startDay=str(tenant.first_day), delivery="hosted").status_code == 403


def test_downgraded_account_is_shown_as_paused(tenant, open_portal):
    tenant.configure_destination()
    tenant.update_row(plan="free")
    page = open_portal(tenant).first_page
    assert "Warehouse export Paused" in extract_text(page)
    assert "/runs" not in find_form_actions(page)


def test_closed_account_can_export_for_thirty_days_and_then_only_revoke_keys(tenant, open_portal):
    key_id = tenant.call_api("POST", "/export-keys", json={"name": "Next provider"})["id"]
    tenant.update_row(closed_at=utc_now() - timedelta(days=29))
    client = open_portal(tenant)
    assert "This account is closed. Its data can be taken out until" in extract_text(client.first_page)
    export = read_direct_download(fetch_download(client.post_form("/full.zip")))
    assert [row["id"] for row in export.read_json_rows("tenants")] == [tenant.id]

    tenant.update_row(closed_at=utc_now() - timedelta(days=31))
    page = client.get_page().text
    assert "access to its data ended on" in extract_text(page)
    assert find_form_actions(page) == {f"/keys/{key_id}/revoke"}
    statuses = [
        client.post_form(path, confirmed="true").status_code
        for path in ("/full.zip", "/jobs", f"/keys/{key_id}/revoke")
    ]
    assert statuses == [403, 403, 200]


def test_concurrent_repetitions_of_a_form_share_one_result(tenant, open_portal):
    client = open_portal(tenant)

    def create_key(idempotency_token):
        return client.post_form("/keys", name="Next provider", validDays="7", idempotencyToken=idempotency_token)

    with ThreadPoolExecutor() as pool:
        pages = [response.text for response in pool.map(create_key, ["first page"] * 3)]
    assert len({secret for page in pages for secret in re.findall(r"xk_\w+", page)}) == 1
    create_key("second page")
    assert len(tenant.call_api("GET", "/export-keys")["keys"]) == 2


@pytest.mark.long
def test_product_without_events_is_set_up_with_tables_alone(stack, database, tmp_path):
    database.execute_sql(SCHEMA)
    (tmp_path / "catalog.toml").write_text(CATALOG)
    with start_in_process_stack(stack, database.dsn, tmp_path / "catalog.toml") as in_process:
        account = TableAccount.create_with_rows(in_process, database)
        client = PortalClient(in_process.http, account, ADMIN)
        pages = [client.first_page]
        form = {"delivery": "hosted", "frequency": "daily", "hasTables": "true", "table:Order Notes": "on"}
        pages.append(client.post_form("/warehouse", **form).text)
        [run] = account.complete_runs(account.get_warehouse()["running"])
        pages += [client.get_page(run=run["id"]).text, client.post_form("/warehouse/remove").text]
        account.send_request("DELETE")
    assert "A run is exporting the tables." in pages[1]
    assert "Last change Order Notes 1 " in extract_text(pages[2])
    assert "tables/Order~20Notes/part-" in pages[2]
    assert re.findall(r"(?i)event|erasure|start day", " ".join(map(extract_text, pages))) == []
