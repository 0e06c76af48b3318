"""Creating, changing and removing the warehouse export's configuration."""

from dataclasses import replace
from datetime import date, timedelta

import pytest

from offramp.aws.errors import AwsError
from offramp.warehouse_export import configuration
from tests.support.exports import read_file_rows
from tests.support.service import assert_success, get_error_code, get_noon_days_ago
from tests.support.stores import run_fake_store

CONNECTION_TEST_PATH = "/warehouse/connection-test"


def put_configuration(account, **fields):
    """Send PUT /warehouse and return the response. `startDay` defaults to yesterday."""
    return account.send_request("PUT", "/warehouse", json={"startDay": f"{get_noon_days_ago(1):%Y-%m-%d}", **fields})


def test_start_day_must_be_within_the_last_two_years(in_process, account):
    earliest_day = date.fromisoformat(account.get_warehouse()["earliestStartDay"])
    for invalid_day in (earliest_day - timedelta(days=1), get_noon_days_ago(-1).date()):
        assert get_error_code(put_configuration(account, startDay=str(invalid_day))) == (400, "INVALID_REQUEST")
    assert assert_success(put_configuration(account, startDay=f" {earliest_day} "))["startDay"] == str(earliest_day)
    in_process.clock.advance_time(days=40)
    assert_success(put_configuration(account, startDay=str(earliest_day)))


def test_revision_is_optional_and_conflicts_only_after_a_change_of_the_settings(account, store):
    unconfigured_revision = account.get_warehouse()["revision"]
    first_revision = assert_success(put_configuration(account, revision=unconfigured_revision))["revision"]
    assert get_error_code(put_configuration(account, revision=unconfigured_revision)) == (409, "CONFLICT")
    account.complete_runs()
    settings = {"destination": store.build_destination(), "secretAccessKey": "secret"}
    assert_success(put_configuration(account, revision=first_revision, **settings))
    assert get_error_code(put_configuration(account, revision=first_revision)) == (409, "CONFLICT")
    # PUT neither tests the connection nor starts a run.
    assert (store.requests, len(account.list_runs())) == ([], 1)
    assert assert_success(put_configuration(account))["destination"] is None


def test_earlier_start_day_restarts_the_export(account):
    older_event_id, newer_event_id = account.add_event(get_noon_days_ago(5)), account.add_event(get_noon_days_ago(1))
    account.configure_warehouse(get_noon_days_ago(2))
    assert account.download_event_ids(*account.complete_runs()) == [newer_event_id]
    superseded_run_id = account.start_run()
    account.configure_warehouse(get_noon_days_ago(5))
    assert account.wait_for_run(superseded_run_id)["error"]["code"] == "CANCELLED"
    assert account.download_event_ids(*account.complete_runs()) == sorted([older_event_id, newer_event_id])
    account.configure_warehouse(get_noon_days_ago(3))
    assert account.download_event_ids(*account.complete_runs()) == []


def test_change_of_format_cancels_the_run_and_delivers_all_events_again(in_process, account, store):
    yesterday = get_noon_days_ago(1)
    event_id, destination = account.add_event(yesterday), store.build_destination(folder="out")
    account.configure_warehouse(yesterday, destination=destination, secretAccessKey="secret")
    account.complete_runs()
    superseded_run_id = account.start_run()
    assert account.configure_warehouse(yesterday, destination=destination, eventFormat="parquet")["restartedAt"]
    assert account.wait_for_run(superseded_run_id)["error"]["code"] == "CANCELLED"

    [run] = account.complete_runs()
    [(path, [row])] = account.download_run_files(run).items()
    assert path.startswith(f"events_parquet/app={account.app_id}/dt={yesterday.date()}/part-0-")
    assert (row["id"], row["ts"]) == (event_id, yesterday)
    assert read_file_rows(path, store.objects[f"out/{path}"]) == [row]
    [upload] = [request for request in store.requests if request.path.endswith(".parquet")]
    link = assert_success(account.send_request("GET", f"/warehouse/runs/{run['id']}/files/1?redirect=false"))
    download = in_process.http.get(link["url"])
    assert upload.headers["Content-Type"] == download.headers["Content-Type"] == "application/vnd.apache.parquet"

    account.configure_warehouse(yesterday, destination=destination, eventFormat="parquet")
    assert account.download_event_ids(*account.complete_runs()) == []


@pytest.mark.long
def test_new_prefix_receives_all_events_even_if_a_run_starts_during_the_save(in_process, account, store, monkeypatch):
    yesterday = get_noon_days_ago(1)
    event_id = account.add_event(yesterday)
    account.configure_warehouse(yesterday, destination=store.build_destination(folder="old"), secretAccessKey="secret")
    account.complete_runs()
    audit_trail = in_process.context.audit_trail
    original_commit_action, scheduled_run_ids = audit_trail.commit_action, {}

    def start_run_then_commit(*arguments):
        monkeypatch.setattr(audit_trail, "commit_action", original_commit_action)
        scheduled_run_ids.update(in_process.fire_daily())
        in_process.invoke_step("warehouse_plan", account.id, scheduled_run_ids[account.id])
        original_commit_action(*arguments)

    monkeypatch.setattr(audit_trail, "commit_action", start_run_then_commit)
    account.configure_warehouse(yesterday, destination=store.build_destination(folder="new"))
    assert account.wait_for_run(scheduled_run_ids[account.id])["error"]["code"] == "CANCELLED"
    [run] = account.complete_runs()
    assert account.download_event_ids(run) == [event_id]
    assert {f"new/{path}" for path in account.download_run_files(run)} < store.objects.keys()


@pytest.mark.long
def test_recreated_export_reuses_no_file_number_even_if_the_clock_moved_back(in_process, account):
    event_id = account.add_event(get_noon_days_ago(1))
    account.configure_warehouse(get_noon_days_ago(1))
    initial_time = in_process.clock()
    in_process.clock.advance_time(seconds=30)
    [first_run] = account.complete_runs()
    assert_success(account.send_request("DELETE", "/warehouse"), 204)
    assert (account.get_warehouse()["state"], in_process.fire_daily()) == ("not_set_up", {})
    assert get_error_code(account.send_request("POST", "/warehouse/runs")) == (404, "WAREHOUSE_NOT_SET_UP")

    in_process.clock.set_time(initial_time)
    account.configure_warehouse(get_noon_days_ago(1))
    [second_run] = account.complete_runs()
    paths = account.download_run_files(first_run, second_run)
    file_numbers = [int(path.rpartition("-")[2].partition(".")[0]) for path in paths]
    assert file_numbers[0] < file_numbers[1]
    assert account.download_event_ids(first_run) == account.download_event_ids(second_run) == [event_id]


def test_removal_cancels_the_active_run_without_an_email(account, run_before_upload):
    account.add_event(get_noon_days_ago(1))
    account.configure_warehouse(get_noon_days_ago(1))
    run_before_upload(".ndjson.gz", lambda: assert_success(account.send_request("DELETE", "/warehouse")))
    [run] = account.complete_runs()
    assert (run["error"]["code"], account.list_object_keys(), account.list_emails()) == ("CANCELLED", [], [])


@pytest.mark.parametrize("changed_field", ["accessKeyId", "endpoint"])
def test_saved_secret_is_not_used_with_another_endpoint_or_access_key(account, store, changed_field):
    destination = store.build_destination()
    assert get_error_code(put_configuration(account, destination=destination)) == (400, "INVALID_REQUEST")
    warehouse = assert_success(put_configuration(account, destination=destination, secretAccessKey=" very-secret "))
    assert "very-secret" not in str([warehouse, account.get_audit_log(), account.list_records()])
    assert assert_success(account.send_request("POST", CONNECTION_TEST_PATH))["key"] == "_acme/connection-check.txt"
    assert_success(put_configuration(account, destination=store.build_destination(folder="/elsewhere/")))

    with run_fake_store() as other_store:
        new_value = other_store.build_destination(accessKeyId="another")[changed_field]
        body = {"destination": destination | {changed_field: new_value}}
        responses = [put_configuration(account, **body), account.send_request("POST", CONNECTION_TEST_PATH, json=body)]
    for response in responses:
        assert get_error_code(response) == (400, "INVALID_REQUEST")
        assert response.json()["error"]["message"].startswith("secretAccessKey: ")
    assert other_store.requests == []


def test_encrypted_secret_decrypts_only_for_its_account(in_process):
    cipher = in_process.context.encryption
    encrypted_secret = cipher.encrypt_secret("very-secret", "one")
    assert cipher.decrypt_secret(encrypted_secret, "one") == "very-secret"
    with pytest.raises(AwsError) as error_info:
        cipher.decrypt_secret(encrypted_secret, "another")
    assert error_info.value.code == "InvalidCiphertextException"


def test_external_id_is_stable_and_unique_per_account(create_account):
    account, other_account = create_account(), create_account()
    initial_trust = account.get_warehouse()["roleTrust"]
    account.configure_warehouse(get_noon_days_ago(1))
    assert_success(account.send_request("DELETE", "/warehouse"))
    assert account.get_warehouse()["roleTrust"] == initial_trust != other_account.get_warehouse()["roleTrust"]


def test_connection_tests_are_rate_limited(account, store, monkeypatch):
    # The long window keeps the counter from resetting between the two requests.
    rate_limit = replace(configuration.CONNECTION_TEST_RATE_LIMIT, max_count=1, window_seconds=10**9)
    monkeypatch.setattr(configuration, "CONNECTION_TEST_RATE_LIMIT", rate_limit)
    body = {"destination": store.build_destination(), "secretAccessKey": "secret"}
    assert_success(account.send_request("POST", CONNECTION_TEST_PATH, json=body))
    assert get_error_code(account.send_request("POST", CONNECTION_TEST_PATH, json=body)) == (429, "RATE_LIMITED")


def test_omitted_tables_format_and_frequency_keep_their_values(create_account):
    account = create_account(plan="agency")
    names = ("tables", "eventFormat", "frequency")
    initial_view = assert_success(put_configuration(account))
    assert [initial_view[name] for name in names] == [[], "ndjson", "daily"]
    assert {"name": "users", "rows": None, "changedAt": None}.items() <= initial_view["offeredTables"][-1].items()
    assert_success(
        put_configuration(account, tables=[" Users", "apps", "users"], eventFormat="parquet", frequency="hourly")
    )
    view = assert_success(put_configuration(account))
    assert [view[name] for name in names] == [["apps", "users"], "parquet", "hourly"]
    assert view["revision"] != initial_view["revision"]
    details = assert_success(account.send_request("GET", "/audit-log"))["entries"][0]["details"]
    assert [details[name] for name in names] == ["apps, users", "parquet", "hourly"]
    assert assert_success(put_configuration(account, tables=[]))["tables"] == []


def test_settings_that_the_product_or_the_plan_does_not_offer_are_rejected(create_account):
    account = create_account(plan="agency")
    assert get_error_code(put_configuration(account, tables=["tenants"])) == (400, "INVALID_REQUEST")
    assert get_error_code(put_configuration(account, startDay=None)) == (400, "INVALID_REQUEST")
    assert assert_success(put_configuration(account, frequency="hourly"))["hourlyAllowed"]
    account.update_row(plan="pro")
    assert not assert_success(put_configuration(account, frequency="hourly"))["hourlyAllowed"]
    assert_success(put_configuration(account, frequency="daily"))
    assert get_error_code(put_configuration(account, frequency="hourly"))[1] == "PLAN_EXCLUDED"
