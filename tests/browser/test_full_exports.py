"""The portal's full exports and export keys."""

from datetime import timedelta

import pytest
from playwright.sync_api import expect

from offramp_functions.portal.filters import format_time
from tests.support.portal_browser import with_and_without_javascript
from tests.support.service import JOBS_PATH, get_error_code, scan_items


def list_job_ids(tenant):
    return [job["id"] for job in tenant.call_api("GET", "/full-jobs")["jobs"]]


@pytest.mark.long
@with_and_without_javascript
def test_every_export_that_can_be_fetched_is_shown(portal):
    tenant, key = portal.tenant, portal.tenant.create_key()
    job_ids = [tenant.wait_for_job(tenant.start_job())["id"] for _ in range(4)]
    portal.open_link()
    for remaining_count in range(4, 0, -1):
        expect(portal.get_button("Download acme-export")).to_have_count(remaining_count)
        portal.click_button("Delete the export")
        portal.click_dialog_button("Delete files")
    expect(portal.get_button("Download acme-export")).to_have_count(0)
    assert {get_error_code(key.get_path(f"{JOBS_PATH}/{job_id}/parts/1")) for job_id in job_ids} == {(410, "EXPIRED")}


@with_and_without_javascript
@pytest.mark.long
def test_cancelling_a_job_that_has_just_finished_keeps_its_files(portal):
    portal.open_link()
    portal.click_button("Start full export")
    portal.click_button("Cancel the export")
    expect(portal.page.get_by_role("dialog")).to_contain_text("Cancel this export?")
    [job_id] = list_job_ids(portal.tenant)
    portal.tenant.wait_for_job(job_id)
    portal.click_dialog_button("Cancel export")
    expect(portal.notice).to_contain_text("That export is ready.")
    assert portal.tenant.download_job(job_id).read_json_rows("tenants")


@pytest.mark.long
@with_and_without_javascript
def test_job_is_cancelled_only_after_the_confirmation(portal):
    job_id = portal.tenant.start_job()
    portal.open_link()
    portal.click_button("Cancel the export")
    portal.click_dialog_button("Let it finish")
    expect(portal.page.get_by_role("dialog")).to_have_count(0)
    assert portal.tenant.get_job(job_id)["status"] == "queued"
    portal.click_button("Cancel the export")
    portal.click_dialog_button("Cancel export")
    expect(portal.page.locator("#jobs .badge")).to_have_text("Cancelled")


@pytest.mark.parametrize("has_javascript", [False, True])
@pytest.mark.long
def test_reload_repeats_nothing(portal):
    portal.open_link()
    portal.create_key("Next provider")
    portal.page.reload()
    portal.click_button("Start full export")
    expect(portal.notice).to_contain_text("Export started.")
    portal.tenant.call_api("DELETE", f"/full-jobs/{list_job_ids(portal.tenant)[0]}")
    portal.page.reload()
    expect(portal.notice).to_have_count(0)
    assert portal.list_actions() == ["Export key created", "Full export started", "Full export cancelled"]


@pytest.mark.long
@with_and_without_javascript
def test_double_click_creates_one_key(portal, proxy):
    portal.open_link()
    portal.fill_fields({"Who is it for?": "Next provider"})
    proxy.latency_seconds = 0.4
    portal.get_button("Create key").dblclick(delay=80)
    expect(portal.page.get_by_role("group", name="The new key")).to_contain_text("xk_")
    assert portal.list_actions() == ["Export key created"]


@with_and_without_javascript
def test_secret_stays_until_it_is_hidden_and_is_stored_encrypted(portal):
    portal.tenant.create_key("Old provider")
    portal.open_link()
    portal.create_key("New provider")
    secret_element = portal.page.get_by_role("group", name="The new key").locator("pre")
    secret = secret_element.inner_text()
    portal.click_button("Revoke Old provider")
    portal.click_dialog_button("Revoke key")
    expect(portal.notice).to_contain_text("Key “Old provider” revoked.")
    expect(secret_element).to_have_text(secret)
    portal.page.reload()
    expect(secret_element).to_have_text(secret)
    assert secret.removeprefix("xk_") not in str(scan_items(portal.tenant.stack))

    portal.click_button("Hide this key")
    expect(secret_element).to_have_count(0)
    assert "portal-secret" not in str(scan_items(portal.tenant.stack))


@pytest.mark.long
@with_and_without_javascript
def test_closed_account_sees_the_real_deadline_of_keys_and_files(portal):
    tenant, page, clock = portal.tenant, portal.page, portal.tenant.stack.clock
    tenant.configure_destination()
    tenant.run_export()
    tenant.wait_for_job(tenant.start_job())
    closed_at = clock() - timedelta(days=29)
    deadline_text = format_time(closed_at + timedelta(days=30))
    tenant.update_row(closed_at=closed_at)
    portal.open_link()
    portal.create_key("Next provider")
    page.get_by_role("link", name="2 files").click()
    expect(page.locator("#runs")).to_contain_text(f"Available here until {deadline_text}")
    expect(page.locator("#jobs")).to_contain_text(f"available until {deadline_text}")
    expect(page.locator("#keys li")).to_contain_text(f"valid until {deadline_text}")

    clock.advance_time(days=2)
    portal.open_link()
    expect(page.locator("#keys li .badge")).to_have_text("Expired")
    expect(page.locator("#jobs .badge")).to_have_text("No longer available")


@pytest.mark.long
@with_and_without_javascript
def test_start_notice_disappears_when_the_job_ends(portal):
    portal.open_link()
    portal.click_button("Start full export")
    expect(portal.notice).to_contain_text("Export started.")
    portal.tenant.wait_for_job(list_job_ids(portal.tenant)[0])
    if not portal.has_javascript:
        portal.page.reload()
    expect(portal.page.locator("#jobs .badge")).to_have_text("Ready")
    expect(portal.notice).to_have_count(0)
