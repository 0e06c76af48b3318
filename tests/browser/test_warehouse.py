"""The portal's warehouse export: its settings, runs and chart."""

import re

import pytest
from playwright.sync_api import expect

from offramp_functions.portal.filters import format_day
from offramp_functions.portal.page import RUN_PAGE_SIZE
from tests.support.portal_browser import with_and_without_javascript
from tests.support.service import get_noon_days_ago
from tests.support.stores import accept_upload, build_error_response, run_fake_store


@pytest.fixture
def store():
    with run_fake_store() as store:
        yield store


@pytest.fixture
def customer(minio, portal):
    """A MinIO user, whose bucket and secret are the saved settings of the portal's account."""
    customer = minio.create_customer("s3:PutObject")
    destination = {"store": "minio", "endpoint": customer.endpoint, "bucket": customer.bucket}
    portal.tenant.configure_destination(destination | {"accessKeyId": customer.access_key_id}, customer.secret)
    return customer


def complete_active_run(tenant):
    return tenant.complete_runs(tenant.get_warehouse()["running"])[-1]


def count_chart_rows(portal):
    label = portal.page.locator(".chart svg").get_attribute("aria-label")
    return sum(map(int, re.findall(r": (\d+)\.", label)))


@pytest.mark.long
@with_and_without_javascript
def test_wrong_secret_does_not_replace_a_working_one(portal, customer):
    portal.open_link()
    portal.open_settings()
    portal.fill_fields({"Secret": "a wrong secret"})
    portal.click_button("Save")
    expect(portal.notice).to_contain_text("Not saved. The secret does not match")
    assert portal.tenant.run_export()["status"] == "succeeded"


@pytest.mark.long
@with_and_without_javascript
def test_new_secret_is_saved_or_asked_for_again_after_a_test(portal, customer):
    tenant = portal.tenant
    tenant.configure_destination(tenant.get_warehouse()["destination"], "the old secret")
    portal.open_link()
    portal.open_settings()
    portal.fill_fields({"Secret": customer.secret})
    portal.click_button("Test connection")
    expect(portal.notice).to_contain_text("The connection works.")
    portal.click_button("Save")
    if not portal.has_javascript:
        expect(portal.page.get_by_label("Secret")).to_have_accessible_description("Enter the secret again.")
        portal.fill_fields({"Secret": customer.secret})
        portal.click_button("Save")
    expect(portal.notice).to_contain_text("Saved.")
    assert customer.secret not in str(tenant.list_records())
    assert tenant.run_export()["status"] == "succeeded"


def test_input_survives_a_run_and_navigation_within_the_page(portal, store):
    tenant, page = portal.tenant, portal.page
    tenant.configure_destination(store.build_destination(), "secret")
    portal.open_link()
    portal.open_settings()
    unsaved_input = {"Folder (optional)": "typed", "Secret": "typed secret", "Who is it for?": "typed name"}
    portal.fill_fields(unsaved_input)
    portal.click_button("Run now")
    expect(portal.notice).to_contain_text("Run started.")
    page.get_by_label("Who is it for?").focus()
    complete_active_run(tenant)
    expect(page.locator("#runs .badge")).to_have_text("Done")
    expect(portal.notice).to_have_count(0)
    expect(page.get_by_label("Who is it for?")).to_be_focused()
    page.get_by_role("link", name="2 files").click()
    expect(portal.get_button("Download events/")).to_have_count(2)
    page.go_back()
    expect(portal.get_button("Download events/")).to_have_count(0)
    for label, text in unsaved_input.items():
        expect(page.get_by_label(label, exact=True)).to_be_visible()
        expect(page.get_by_label(label, exact=True)).to_have_value(text)


@with_and_without_javascript
def test_stale_tab_gets_a_conflict(portal, store):
    tenant, new_start_day = portal.tenant, str(get_noon_days_ago(1).date())
    tenant.configure_destination(store.build_destination(folder="old"), "secret")
    portal.open_link()
    stale_tab = portal.open_tab()
    stale_tab.open_settings()
    stale_tab.fill_fields({"Start day": new_start_day})
    portal.open_settings()
    portal.fill_fields({"Folder (optional)": "new"})
    portal.click_button("Save")
    expect(portal.notice).to_contain_text("Saved.")

    stale_tab.click_button("Save")
    expect(stale_tab.notice).to_contain_text("Not saved. The settings were changed elsewhere")
    assert tenant.get_warehouse()["startDay"] == str(tenant.first_day)
    expect(stale_tab.page.get_by_label("Folder")).to_have_value("new")
    if not portal.has_javascript:
        stale_tab.fill_fields({"Start day": new_start_day})
    stale_tab.click_button("Save")
    expect(stale_tab.notice).to_contain_text("Saved.")
    settings = tenant.get_warehouse()
    assert (settings["startDay"], settings["destination"]["folder"]) == (new_start_day, "new")


@pytest.mark.long
@with_and_without_javascript
def test_removing_the_bucket_asks_first_and_clears_its_error(portal, store):
    tenant, page = portal.tenant, portal.page
    store.response = build_error_response(403, "AccessDenied")
    tenant.configure_destination(store.build_destination(), "secret")
    tenant.run_export()
    portal.open_link()
    expect(page.locator("#warehouse-state")).to_contain_text("AccessDenied")
    portal.open_settings()
    page.get_by_label("Only here").check()
    portal.click_button("Save")
    portal.click_dialog_button("Back")
    assert tenant.get_warehouse()["destination"]["bucket"] == "data"

    portal.click_button("Save")
    portal.click_dialog_button("Stop delivering")
    expect(portal.notice).to_contain_text("Saved.")
    assert tenant.get_warehouse()["destination"] is None
    expect(page.locator("#warehouse-state .badge")).to_have_text("Active")
    expect(page.locator("#warehouse-state")).not_to_contain_text("AccessDenied")


@with_and_without_javascript
def test_setup_starts_a_run_and_a_new_bucket_does_not_double_the_chart(portal, store):
    tenant, page = portal.tenant, portal.page
    event_count = len(tenant.query_event_ids())
    portal.open_link()
    portal.fill_fields({"Start day": str(tenant.first_day)})
    portal.click_button("Set up export")
    expect(page.locator("#runs .badge")).to_have_text("Queued")
    complete_active_run(tenant)
    portal.refresh_page()
    assert count_chart_rows(portal) == event_count

    portal.open_settings()
    page.get_by_label("Also to my bucket").check()
    page.get_by_label("MinIO").check()
    endpoint = store.build_destination()["endpoint"]
    portal.fill_fields({"Bucket": "data", "Endpoint": endpoint, "Access key ID": "key", "Secret": "secret"})
    portal.click_button("Save")
    expect(portal.notice).to_contain_text("Saved.")
    assert complete_active_run(tenant)["rows"] == event_count
    portal.refresh_page()
    expect(page.locator("#runs .badge")).to_have_text(["Done", "Done"])
    assert count_chart_rows(portal) == event_count


@pytest.mark.long
@with_and_without_javascript
def test_retry_is_shown_until_the_store_recovers(portal, store):
    tenant, in_process, state = portal.tenant, portal.tenant.stack, portal.page.locator("#warehouse-state")
    store.response = build_error_response(503, "SlowDown")
    tenant.configure_destination(store.build_destination(), "secret")
    run_id = tenant.start_run()
    in_process.invoke_step("warehouse_plan", tenant.id, run_id)
    retry_input = in_process.invoke_step("warehouse_chunk", tenant.id, run_id, task_index=0)
    portal.open_link()
    expect(state.locator(".badge")).to_have_text("Retrying")
    expect(state).to_contain_text("SlowDown")

    store.response = accept_upload
    assert in_process.invoke_function("warehouse_chunk", retry_input)["outcome"] == "done"
    portal.refresh_page()
    expect(state.locator(".badge")).to_have_text("Running")
    expect(state).not_to_contain_text("SlowDown")


@pytest.mark.long
@with_and_without_javascript
def test_runs_show_late_days_a_recheck_and_a_cancellation(portal):
    tenant, runs = portal.tenant, portal.page.locator("#runs li")
    tenant.configure_warehouse(get_noon_days_ago(20))
    tenant.run_export()
    late_times = [get_noon_days_ago(18), get_noon_days_ago(2)]
    for occurred_at in late_times:
        tenant.add_event(occurred_at, received_at=tenant.stack.clock())
    tenant.run_export()
    portal.open_link()
    expect(runs.first).to_contain_text(" and ".join(map(format_day, late_times)))

    portal.click_button("Re-check now")
    expect(runs.first).to_contain_text(re.compile(r"Queued.*Re-check", re.DOTALL))
    portal.open_settings()
    portal.click_button("Remove export")
    portal.click_dialog_button("Keep it")
    portal.click_button("Remove export")
    portal.click_dialog_button("Remove it")
    expect(runs.first.locator(".badge")).to_have_text("Cancelled")
    expect(portal.get_button("Set up export")).to_be_visible()


@pytest.mark.long
def test_chart_counts_a_repeated_event_once(portal):
    tenant, now = portal.tenant, portal.tenant.stack.clock()
    tenant.configure_destination()
    tenant.add_event(get_noon_days_ago(1), received_at=now)
    tenant.run_export()
    # It joins the checksum window of the previous event, which is therefore exported again.
    tenant.add_event(get_noon_days_ago(1), received_at=now)
    assert tenant.run_export()["rows"] == 2
    portal.open_link()
    assert count_chart_rows(portal) == len(tenant.query_event_ids())


@pytest.mark.long
@with_and_without_javascript
def test_switch_of_format_asks_first_keeps_a_new_secret_and_shows_the_new_recipe(portal, customer):
    tenant, page = portal.tenant, portal.page
    tenant.configure_destination(tenant.get_warehouse()["destination"], "the old secret")
    portal.open_link()
    portal.open_settings()
    page.get_by_label("Parquet").check()
    portal.fill_fields({"Secret": customer.secret})
    portal.click_button("Save")
    expect(page.get_by_role("dialog")).to_contain_text("Switch events to Parquet?")
    assert tenant.get_warehouse()["eventFormat"] == "ndjson"
    portal.click_dialog_button("Switch to Parquet")
    if not portal.has_javascript:
        expect(page.get_by_label("Secret")).to_have_accessible_description("Enter the secret again.")
        portal.fill_fields({"Secret": customer.secret})
        portal.click_button("Save")
    expect(page.locator("#recipes #notice")).to_contain_text("install the recipe below")
    expect(portal.notice).to_be_in_viewport()
    expect(page.locator("#recipe-DuckDB")).to_contain_text("events_parquet_raw")
    assert complete_active_run(tenant)["status"] == "succeeded"


@pytest.mark.long
@with_and_without_javascript
def test_run_now_keeps_unsaved_settings_and_enter_still_saves_them(portal):
    tenant, page = portal.tenant, portal.page
    new_start_day = str(get_noon_days_ago(1).date())
    tenant.configure_destination()
    portal.open_link()
    portal.click_button("Run now")
    expect(portal.notice).to_contain_text("Run started.")
    expect(page.get_by_label("Start day")).to_be_hidden()
    complete_active_run(tenant)
    portal.refresh_page()

    portal.open_settings()
    portal.fill_fields({"Start day": new_start_day})
    portal.click_button("Run now")
    expect(portal.notice).to_contain_text("Run started.")
    expect(page.get_by_label("Start day")).to_have_value(new_start_day)
    complete_active_run(tenant)
    page.get_by_label("Only here").press("Enter")
    expect(portal.notice).to_contain_text("Saved.")
    assert tenant.get_warehouse()["startDay"] == new_start_day


@pytest.mark.long
def test_hourly_runs_can_be_chosen_and_paged_by_day(portal):
    tenant, page = portal.tenant, portal.page
    tenant.database.execute_sql("update tenants set plan = 'agency' where id = %s", [tenant.id])
    tenant.configure_destination()
    for _ in range(RUN_PAGE_SIZE + 1):
        tenant.run_export()
    portal.open_link()
    portal.open_settings()
    page.get_by_label("Hourly").check()
    portal.click_button("Save")
    expect(page.locator("#warehouse-state")).to_contain_text("Runs hourly")
    assert tenant.get_warehouse()["frequency"] == "hourly"
    expect(page.locator("#run-summary")).to_contain_text(f"{RUN_PAGE_SIZE + 1} runs succeeded and none failed")
    page.get_by_role("link", name="A day earlier").click()
    expect(page.locator("#run-list")).to_contain_text("There is no earlier run.")
    page.get_by_role("link", name="Newer runs").click()
    expect(page.locator("#runs li").first).to_be_visible()
