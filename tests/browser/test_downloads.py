"""Downloads from the portal, over a connection with 400 ms of latency."""

import hashlib
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from tests.support.exports import read_direct_download
from tests.support.portal_browser import with_and_without_javascript
from tests.support.service import get_noon_days_ago

LATENCY_SECONDS = 0.4


@pytest.fixture(autouse=True)
def add_latency(proxy):
    proxy.latency_seconds = LATENCY_SECONDS


def get_center(locator):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@pytest.mark.long
@with_and_without_javascript
def test_double_click_on_the_direct_download_yields_one_file(deployed_portal):
    portal, page = deployed_portal, deployed_portal.page
    portal.open_link()
    page.mouse.move(*get_center(portal.get_button("Download as one ZIP")))
    # The lock keeps the build from finishing before the second click.
    with portal.tenant.database.open_connection() as migration:
        migration.execute("lock table webhooks")
        for _ in range(2):
            page.mouse.down()
            page.mouse.up()
            page.wait_for_timeout(150)
        if portal.has_javascript:
            expect(portal.get_button("Building the ZIP…")).to_be_visible()

    [download] = portal.wait_for_downloads(1)
    assert read_direct_download(download.path().read_bytes()).read_json_rows("tenants")[0]["id"] == portal.tenant.id
    expect(portal.get_button("Download as one ZIP")).to_be_visible()
    assert portal.list_actions() == ["Full export started", "Full export retrieved"]
    assert len(portal.downloads) == 1


@with_and_without_javascript
@pytest.mark.long
def test_three_clicks_in_quick_succession_yield_three_files(portal):
    tenant, page = portal.tenant, portal.page
    tenant.add_event(get_noon_days_ago(3))
    tenant.configure_warehouse(get_noon_days_ago(3))
    run_id = tenant.run_export()["id"]
    portal.open_link()
    page.get_by_role("link", name="3 files").click()
    buttons = portal.get_button("Download events/")
    expect(buttons).to_have_count(3)
    for button in buttons.all():
        page.mouse.click(*get_center(button))
        page.wait_for_timeout(600)

    hashes_by_name = {
        download.suggested_filename: hashlib.sha256(download.path().read_bytes()).hexdigest()
        for download in portal.wait_for_downloads(3)
    }
    files = tenant.call_api("GET", f"/warehouse/runs/{run_id}/files")["files"]
    days = [get_noon_days_ago(3).date() + timedelta(days=offset) for offset in range(3)]
    assert hashes_by_name == {
        f"events-{tenant.app_id}-{day}-{file['path'].rpartition('/')[2]}": file["sha256"]
        for day, file in zip(days, files, strict=True)
    }
    assert page.locator(".files code").all_text_contents()[:3] == [file["path"] for file in reversed(files)]
    if not portal.has_javascript:
        page.reload()
    expect(page.locator("#log li", has_text=".ndjson.gz")).to_have_count(3)


@pytest.mark.long
@with_and_without_javascript
def test_oversized_direct_download_is_logged_as_an_error_and_not_repeated_by_a_reload(deployed_portal):
    portal = deployed_portal
    invoice_ids = portal.tenant.add_invoices(300_001)
    try:
        portal.open_link()
        portal.click_button("Download as one ZIP")
        expect(portal.notice).to_contain_text("No download. There is too much data for one ZIP.")
    finally:
        portal.tenant.database.execute_sql(
            "set session_replication_role = replica; "
            f"delete from billing.invoices where id between {invoice_ids[0]} and {invoice_ids[-1]}"
        )
    expect(portal.page.locator("#log li")).to_contain_text("Full export refused by local-admin · too much data")
    portal.page.reload()
    expect(portal.notice).to_have_count(0)
    assert (portal.list_actions(), portal.downloads) == (["Full export refused"], [])


@pytest.mark.long
@with_and_without_javascript
def test_failed_direct_download_is_logged_as_such(deployed_portal):
    portal, database = deployed_portal, deployed_portal.tenant.database
    portal.open_link()
    database.execute_sql("alter table webhooks rename to renamed_webhooks")
    try:
        portal.click_button("Download as one ZIP")
        expect(portal.notice).to_contain_text("No download. The cause is on Acme's side.")
    finally:
        database.execute_sql("alter table renamed_webhooks rename to webhooks")
    assert "webhooks" not in portal.page.content()
    assert portal.list_actions() == ["Full export failed"]


@pytest.mark.long
def test_download_of_a_withdrawn_export_shows_an_error_on_the_page(portal):
    job_id = portal.tenant.wait_for_job(portal.tenant.start_job())["id"]
    portal.open_link()
    portal.tenant.call_api("DELETE", f"/full-jobs/{job_id}")
    portal.click_button("Download acme-export")
    expect(portal.notice).to_contain_text("have expired or were withdrawn")
    expect(portal.page.locator("#jobs")).to_contain_text("No longer kept")
    portal.page.reload()
    expect(portal.notice).to_have_count(0)
    assert "Full export retrieved" not in portal.list_actions()
