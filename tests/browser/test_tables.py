"""Picking tables in the portal, and their rows and files."""

from urllib.parse import parse_qsl

import pytest
from playwright.sync_api import expect

from offramp_functions.portal.forms import parse_setup_request
from offramp_functions.portal.requests import MAX_FORM_BYTES
from tests.support.portal_browser import with_and_without_javascript
from tests.support.portal_states import PageState, build_table_warehouse


@pytest.mark.long
def test_filter_selects_among_500_tables_and_survives_an_update(page, render_portal_state):
    response = render_portal_state(PageState("", warehouse=build_table_warehouse(500)))
    page.route("**/*", lambda route: route.fulfill(body=response.body, headers=response.headers))
    page.goto("http://localhost/portal")
    page.click("#settings summary")
    count = page.locator("#table-count")
    expect(count).to_have_text("499 of 500 selected")
    assert page.locator("#table-picker").bounding_box()["height"] < page.viewport_size["height"]

    page.get_by_label("Filter tables").fill(" TABLE_12 ")
    page.evaluate("refreshPage()")
    expect(page.locator("#table-choices label:visible")).to_have_count(10)
    expect(page.get_by_label("Filter tables")).to_be_focused()
    page.get_by_role("button", name="Deselect shown").click()
    page.evaluate("refreshPage()")
    expect(count).to_have_text("489 of 500 selected, 10 shown")

    with page.expect_request(lambda request: request.method == "POST") as submission:
        page.get_by_role("button", name="Save").click()
    body = submission.value.post_data
    assert len(body) < MAX_FORM_BYTES / 4
    names = parse_setup_request(dict(parse_qsl(body))).table_names
    assert len(names) == 489
    assert "<i>unexported</i>" in names
    assert not any(name.startswith("table_12") for name in names)


@pytest.mark.long
@with_and_without_javascript
def test_picked_table_is_exported_listed_downloaded_and_deselected(portal):
    tenant, page = portal.tenant, portal.page
    checkbox, row = page.locator("[name='table:apps']"), page.locator("#tables tbody tr")
    tenant.configure_destination()
    portal.open_link()
    portal.open_settings()
    expect(page.get_by_text("Check the bucket's lifecycle rules.")).to_be_hidden()
    checkbox.check()
    portal.click_button("Save")
    expect(portal.notice).to_contain_text("A run is exporting the tables.")
    expect(row).to_contain_text("Not exported yet")
    tenant.complete_runs(tenant.get_warehouse()["running"])
    portal.refresh_page()
    expect(row.locator("td").first).to_have_text("1")
    expect(row.locator("time")).to_be_visible()
    expect(page.locator("#runs li")).to_contain_text("1 of 1 table changed")

    page.get_by_role("link", name="Files of the run").click()
    portal.click_button("Download tables/apps/")
    [download] = portal.wait_for_downloads(1)
    assert download.path().read_bytes().startswith(b"PAR1")

    if not checkbox.is_visible():
        portal.open_settings()
    checkbox.uncheck()
    portal.click_button("Save")
    expect(page.locator("#tables")).to_contain_text("Pick tables under Settings")
    expect(portal.get_button("Download tables/apps/")).to_have_count(0)
