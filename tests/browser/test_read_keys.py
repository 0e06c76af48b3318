"""The portal's read keys."""

import json

import pytest
from playwright.sync_api import expect

from offramp_cli.local.stack import Actor
from tests.support.service import ReadKeyClient, get_error_code

pytestmark = pytest.mark.long


@pytest.mark.parametrize("has_javascript", [True, False])
def test_manager_creates_a_key_downloads_its_profile_and_revokes_it(portal):
    page, tenant = portal.page, portal.tenant
    tenant.configure_warehouse(tenant.first_day, tables=["users"])
    portal.open_link(actor=Actor(role="member", permissions=("warehouse.manage",)))
    portal.fill_fields({"What is it for?": " "})
    portal.click_button("Create read key")
    expect(page.locator("#read-key-name-hint")).to_have_text("Fill in this field.")
    portal.fill_fields({"What is it for?": "Dashboards"})
    portal.click_button("Create read key")
    secret = page.get_by_role("group", name="The new read key").locator("pre").inner_text()
    expect(page.get_by_role("group", name="Command that syncs")).to_contain_text(secret)
    expect(page.get_by_role("group", name="Code for pandas").locator("pre")).to_be_visible()

    page.get_by_role("link", name=".share").click()
    [download] = portal.wait_for_downloads(1)
    profile = json.loads(download.path().read_bytes())
    assert profile["bearerToken"] == secret
    expect(page.get_by_role("group", name="Code for Spark")).to_contain_text(f'"{download.suggested_filename}#')
    expect(page.get_by_role("group", name="Query for Power BI")).to_contain_text(profile["endpoint"])
    key = ReadKeyClient(tenant.stack, "", secret, profile)
    assert key.describe_hosted_copy()["state"] == "active"

    portal.click_button("Hide this key")
    expect(portal.notice).to_contain_text("The key is hidden.")
    assert secret not in page.content() and "data:application" not in page.content()
    portal.click_button("Revoke Dashboards")
    portal.click_dialog_button("Revoke key")
    expect(page.locator("#read-keys li .badge")).to_have_text("Revoked")
    assert get_error_code(key.get_path("/v1/warehouse/runs")) == (401, "KEY_REVOKED")
