"""The portal as a whole: escaping, the keyboard, and the fields of each store."""

import hashlib

import pytest
from playwright.sync_api import expect

from tests.support.browser import assert_accessible
from tests.support.stores import build_error_response, run_fake_store

MARKUP = """<img src=x onerror="alert(1)"><b>it's</b>"""
MAX_TAB_PRESSES = 60


def move_focus_with_tab_key(page, label):
    """Press Tab until the focused control's label or text begins with `label`."""
    get_label_script = "(element => (element.labels?.[0] ?? element).innerText.trim())(document.activeElement)"
    for _ in range(MAX_TAB_PRESSES):
        page.keyboard.press("Tab")
        if page.evaluate(get_label_script).startswith(label):
            return
    raise AssertionError(f"{label!r} did not get the focus after {MAX_TAB_PRESSES} presses of Tab")


def test_populated_page_escapes_markup_and_is_accessible(deployed_portal):
    page, tenant = deployed_portal.page, deployed_portal.tenant
    with run_fake_store() as store:
        tenant.configure_destination(store.build_destination(folder=MARKUP), "secret")
        succeeded_run = tenant.run_export()
        store.response = build_error_response(400, *["&lt;img src=y&gt;&lt;b&gt;no&lt;/b&gt;"] * 2)
        tenant.run_export()
    deployed_portal.open_link(headers={"Offramp-Actor-Name": "%3Cimg%20src=z%3E"})
    page.get_by_role("link", name=f"{succeeded_run['files']} files").click()
    page.get_by_role("button", name="Start full export").click()
    expect(page.locator("#jobs progress")).to_be_visible()
    page.get_by_label("Who is it for?").fill(MARKUP)
    page.get_by_role("button", name="Create key").click()
    expect(page.locator("#notice")).to_contain_text(MARKUP)

    # The job finishes while the new key is displayed and a field has unsaved input. The update preserves both.
    page.get_by_label("Who is it for?").fill("unsaved input")
    expect(page.locator("#jobs")).to_contain_text("Ready")
    expect(page.get_by_label("Who is it for?")).to_have_value("unsaved input")
    expect(page.get_by_role("group", name="The new key")).to_contain_text("xk_")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download acme-export").click()
    expect(page.locator("#jobs")).to_contain_text(hashlib.sha256(download.value.path().read_bytes()).hexdigest())

    page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
    expect(page.locator("#warehouse-state")).to_contain_text(MARKUP)
    expect(page.locator("#warehouse-state")).to_contain_text("<img src=y><b>no</b>")
    expect(page.get_by_label("Folder")).to_have_value(MARKUP)
    expect(page.locator("#keys li")).to_contain_text(MARKUP)
    expect(page.locator("#log")).to_contain_text("by <img src=z>")
    assert page.locator("img").count() == 0
    assert_accessible(page, ["dark"], [320])

    page.get_by_role("button", name="Delete the export").click()
    deployed_portal.click_dialog_button("Delete files")
    expect(page.locator("#jobs")).to_contain_text("No longer kept")


@pytest.mark.long
def test_page_is_operable_by_keyboard(portal):
    page, tenant = portal.page, portal.tenant
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    portal.open_link()
    move_focus_with_tab_key(page, "Only here")
    page.keyboard.press("ArrowRight")
    move_focus_with_tab_key(page, "Set up export")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Bucket", exact=True)).to_be_focused()
    expect(page.get_by_label("Bucket", exact=True)).to_have_accessible_description(
        "A bucket's name has at least 3 letters, digits, dots, hyphens or underscores."
    )
    assert_accessible(page, ["light"], [1200])

    move_focus_with_tab_key(page, "Also to my bucket")
    page.keyboard.press("ArrowLeft")
    move_focus_with_tab_key(page, "Set up export")
    page.keyboard.press("Enter")
    expect(page.get_by_text("The export has begun from the start day.")).to_be_focused()
    for name in ("Load into your warehouse", "DuckDB", "Copy"):
        move_focus_with_tab_key(page, name)
        page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Copied")).to_be_focused()
    recipe = tenant.call_api("GET", "/warehouse/recipes")["recipes"][-1]
    assert page.evaluate("navigator.clipboard.readText()") == recipe["steps"][0]["code"]


@pytest.mark.parametrize("has_javascript", [False])
def test_each_store_shows_only_its_fields(portal):
    page = portal.page
    portal.open_link()
    page.get_by_label("Also to my bucket").check()
    for store_label, expected_fields in {
        "Amazon S3": "region roleArn",
        "Cloudflare R2": "endpoint accessKeyId secretAccessKey",
        "Google Cloud Storage": "accessKeyId secretAccessKey",
        "Backblaze B2": "endpoint accessKeyId secretAccessKey",
        "MinIO": "endpoint region accessKeyId secretAccessKey",
    }.items():
        page.get_by_label(store_label).check()
        visible_fields = [
            field.get_attribute("name") for field in page.locator("#warehouse .field input:visible").all()
        ]
        assert visible_fields == ["startDay", "bucket", "folder", *expected_fields.split()]
