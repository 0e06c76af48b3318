"""The portal when its session ends or is replaced, or its connection fails."""

import pytest
from playwright.sync_api import expect

from offramp_functions.portal.page import AUDIT_PAGE_SIZE
from tests.support.browser import assert_accessible
from tests.support.portal_browser import RETURN_URL, Portal, with_and_without_javascript
from tests.support.service import HOST_ACTOR
from tests.support.tenants import Tenant


def test_ended_session_is_reported_and_input_is_preserved(portal):
    page, alert = portal.page, portal.page.get_by_role("alert")
    portal.tenant.start_job()
    portal.open_link()
    portal.fill_fields({"Who is it for?": "Next provider"})
    portal.tenant.stack.clock.advance_time(minutes=61)
    expect(alert.get_by_text("Your session has ended.")).to_be_visible()
    expect(alert.get_by_role("link")).to_have_attribute("href", RETURN_URL)
    expect(page.locator("#jobs .badge")).to_have_text("Unknown")
    portal.click_button("Create key")
    expect(alert).to_be_focused()

    # The same user opens the portal again in another tab.
    Portal(page.context.new_page(), portal.tenant).open_link()
    portal.refresh_page()
    expect(page.locator("#jobs .badge")).to_have_text("Queued")
    portal.click_button("Create key")
    expect(portal.notice).to_contain_text("Key “Next provider” created.")


@pytest.mark.long
@with_and_without_javascript
def test_used_link_and_ended_session_lead_back_to_the_host(portal):
    page, return_link = portal.page, portal.page.get_by_role("link", name="Go back to Acme")
    link = portal.open_link()
    page.goto(link)
    page.get_by_role("link", name="Continue as local-admin").click()
    expect(portal.get_button("Create key")).to_be_visible()

    portal.tenant.call_api("DELETE", "/portal-links", actor=HOST_ACTOR)
    page.reload()
    expect(page.get_by_role("main")).to_contain_text("Your session has ended.")
    expect(return_link).to_have_attribute("href", RETURN_URL)

    page.context.clear_cookies()
    page.goto(link)
    expect(page.get_by_role("main").get_by_role("link")).to_have_count(1)
    expect(return_link).to_have_attribute("href", RETURN_URL)


@pytest.mark.long
def test_tab_does_not_show_or_change_the_account_of_a_newer_session(portal, stack_database):
    portal.open_link()
    portal.create_key("First")
    other_portal = Portal(portal.page.context.new_page(), Tenant.create_account(portal.tenant.stack, stack_database))
    other_portal.open_link()
    portal.click_button("Start full export")
    expect(portal.page.get_by_text("This browser has opened another account's page")).to_be_visible()
    assert other_portal.tenant.id not in portal.page.content()
    assert (portal.list_actions(), other_portal.list_actions()) == (["Export key created"], [])
    assert_accessible(portal.page)

    # A new session of the first account does not get the secret, and the tab keeps it.
    new_portal = Portal(other_portal.page, portal.tenant)
    new_portal.open_link()
    assert "xk_" not in new_portal.page.content()
    portal.refresh_page()
    expect(portal.page.get_by_text("This browser has opened another account's page")).to_be_hidden()
    expect(portal.page.get_by_role("group", name="The new key")).to_contain_text("xk_")


@pytest.mark.long
def test_lost_connection_is_reported_and_the_page_recovers(portal, proxy):
    alert = portal.page.get_by_role("alert")
    portal.open_link()
    portal.fill_fields({"Who is it for?": "Next provider"})
    proxy.is_offline = True
    portal.click_button("Create key")
    expect(alert).to_contain_text("That did not go through. Check your connection")
    assert_accessible(portal.page)
    proxy.is_offline = False
    expect(alert.get_by_text("This page cannot be updated")).to_be_hidden()
    portal.click_button("Create key")
    expect(portal.notice).to_contain_text("Key “Next provider” created.")
    expect(alert).not_to_contain_text("That did not go through.")


@pytest.mark.long
@with_and_without_javascript
def test_log_pages_in_both_directions(portal):
    entry_count = 2 * AUDIT_PAGE_SIZE + 1
    for number in range(entry_count):
        portal.tenant.stack.clock.advance_time(days=1)
        portal.tenant.create_key(f"key {number}.", validDays=1)
    portal.open_link()
    for link_name, newest_number in [("Older", 25), ("Older", 0), ("Newer", 25), ("Newer", 50)]:
        portal.page.get_by_role("link", name=f"{link_name} log entries").click()
        expect(portal.page.locator("#log li").first).to_contain_text(f"key {newest_number}.")
    expect(portal.page.get_by_role("link", name="Newer")).to_have_count(0)
