"""Erasures that no notice reports, and buckets that were not the destination when a notice was written."""

import json
import threading

import pytest

from offramp.warehouse_export import withdrawal
from offramp.warehouse_export.steps import plan as plan_step
from tests.support.exports import read_ndjson_rows
from tests.support.service import HOST_ACTOR, assert_success, get_error_code, get_noon_days_ago


def configure_delivery(account, store, prefix="first"):
    destination = store.build_destination(folder=prefix)
    return account.configure_warehouse(get_noon_days_ago(1), destination=destination, secretAccessKey="secret")


def remove_export(account):
    assert_success(account.send_request("DELETE", "/warehouse"), 204)


def list_delivered_ids(store, prefix="first"):
    """Return the ids of the notices that the manifests under `prefix` list, as a recipe loads them."""
    manifests = [json.loads(content) for key, content in store.objects.items() if key.startswith(f"{prefix}/runs/")]
    paths = [
        file["path"] for manifest in manifests for file in manifest["files"] if file["path"].startswith("erasures/")
    ]
    notices = [notice for path in paths for notice in read_ndjson_rows(store.objects[f"{prefix}/{path}"])]
    return sorted(person_id for notice in notices for person_id in notice["ids"])


def list_hosted_paths(account, run):
    """Return the run's paths, after checking that the file list, the manifest and the service's bucket agree."""
    manifest = assert_success(account.send_request("GET", f"/warehouse/runs/{run['id']}/manifest.json"))
    rows_by_path = account.download_run_files(run)
    stored_paths = [key.split("/", 3)[3] for key in account.list_object_keys() if key.startswith("warehouse/")]
    assert sorted(stored_paths) == sorted([*rows_by_path, f"runs/{run['id']}.json"])
    assert [file["path"] for file in manifest["files"]] == list(rows_by_path)
    assert manifest["rows"] == sum(len(rows) for path, rows in rows_by_path.items() if path.startswith("events/"))
    return ["/".join(path.split("/")[:2]).partition("/dt=")[0] for path in rows_by_path]


@pytest.fixture
def hosted_run(account):
    """A run with an earlier notice, and one event of each of the apps `account.app_id` and `z/{account.id}`."""
    account.add_app(f"z/{account.id}")
    for app_id in (account.app_id, f"z/{account.id}"):
        account.add_event(get_noon_days_ago(1), app_id=app_id)
    account.configure_warehouse(get_noon_days_ago(1))
    account.report_erasure("earlier")
    [run] = account.complete_runs()
    return run


@pytest.mark.parametrize("is_reported_first", [True, pytest.param(False, marks=pytest.mark.long)])
def test_erasure_without_a_notice_withdraws_the_hosted_files_of_its_app(
    in_process, account, hosted_run, is_reported_first
):
    file_path = f"/warehouse/runs/{hosted_run['id']}/files/1"
    link = assert_success(account.send_request("GET", file_path, params={"redirect": "false"}))["url"]
    if is_reported_first:
        account.report_erasure("visitor")
        assert len(list_hosted_paths(account, hosted_run)) == 3, "a pending notice withdraws nothing"
    remove_export(account)
    if not is_reported_first:
        assert len(list_hosted_paths(account, hosted_run)) == 3, "a removal alone withdraws nothing"
        account.report_erasure("visitor")
    account.configure_warehouse(get_noon_days_ago(1))

    assert get_error_code(account.send_request("GET", file_path)) == (410, "EXPIRED")
    assert in_process.http.get(link).status_code == 404
    assert list_hosted_paths(account, hosted_run) == [f"events/app=z%2F{account.id}", "erasures"]
    assert account.get_run(hosted_run["id"])["withdrawnApps"] == [account.app_id]


@pytest.mark.long
def test_erasure_without_a_notice_withdraws_the_files_of_both_formats(account, hosted_run):
    account.configure_warehouse(get_noon_days_ago(1), eventFormat="parquet")
    [parquet_run] = account.complete_runs()
    remove_export(account)
    account.report_erasure("visitor")
    event_paths = [key.split("/", 3)[3] for key in account.list_object_keys() if "/app=" in key]
    assert sorted(path.partition("/dt=")[0] for path in event_paths) == [
        f"{directory}/app=z%2F{account.id}" for directory in ("events", "events_parquet")
    ]
    assert account.get_run(parquet_run["id"])["withdrawnApps"] == [account.app_id]
    assert len(account.download_event_ids(hosted_run, parquet_run)) == 2


@pytest.mark.long
def test_manual_steps_withdraw_an_app_that_has_left_the_scope(account, create_account, hosted_run):
    other_app_id = f"z/{account.id}"
    account.database.execute_sql("update apps set tenant_id = %s where id = %s", [create_account().id, other_app_id])
    remove_export(account)
    body = {"appId": other_app_id, "ids": ["none"]}
    assert not assert_success(account.send_request("POST", "/erasures", actor=HOST_ACTOR, json=body), 202)["queued"]
    assert account.get_run(hosted_run["id"])["withdrawnApps"] == [other_app_id]

    account.configure_warehouse(get_noon_days_ago(1))
    [run] = account.complete_runs()
    assert (run["rows"], run["erasures"]) == (1, 0)
    assert not [key for key in account.list_object_keys() if "/app=z" in key]


@pytest.mark.long
def test_runs_are_withdrawn_concurrently(in_process, account, hosted_run, monkeypatch):
    account.add_event(get_noon_days_ago(1))
    [second_run] = account.complete_runs()
    remove_export(account)
    barrier, put_object = threading.Barrier(2, timeout=10), in_process.context.objects.put_object

    def put_object_after_barrier(key, body):
        barrier.wait()
        put_object(key, body)

    monkeypatch.setattr(in_process.context.objects, "put_object", put_object_after_barrier)
    account.report_erasure("visitor")
    assert [account.get_run(run["id"])["withdrawnApps"] for run in (hosted_run, second_run)] == [[account.app_id]] * 2
    assert not [key for key in account.list_object_keys() if f"/app={account.app_id}/" in key]


@pytest.mark.long
def test_reconciler_completes_an_interrupted_withdrawal(in_process, account, hosted_run, simulate_outage):
    account.report_erasure("visitor")
    with simulate_outage("s3", "DeleteObjects"):
        assert get_error_code(account.send_request("DELETE", "/warehouse")) == (503, "SERVICE_UNAVAILABLE")
    in_process.clock.advance_time(minutes=2)
    in_process.invoke_function("reconciler")
    assert list_hosted_paths(account, hosted_run) == [f"events/app=z%2F{account.id}", "erasures"]


@pytest.mark.long
def test_concurrent_withdrawals_leave_a_manifest_without_either_app(in_process, account, hosted_run, run_before_upload):
    remove_export(account)
    other_erasure = {f"Z/{account.id}": in_process.clock()}
    run_before_upload(".json", lambda: withdrawal.withdraw_event_files(in_process.context, account.id, other_erasure))
    account.report_erasure("visitor")
    assert list_hosted_paths(account, hosted_run) == ["erasures"]


@pytest.mark.parametrize(
    "interruption",
    ["hosted only", *(pytest.param(name, marks=pytest.mark.long) for name in ("other bucket", "removed", "paused"))],
)
def test_bucket_gets_each_hosted_notice_that_it_missed_once(account, store, interruption):
    configure_delivery(account, store)
    account.report_erasure("before")
    account.complete_runs()
    if interruption == "other bucket":
        configure_delivery(account, store, "second")
    else:
        account.configure_warehouse(get_noon_days_ago(1))
    account.report_erasure("missed")
    account.complete_runs()
    if interruption == "removed":
        remove_export(account)

    assert configure_delivery(account, store)["missedErasures"] is None
    if interruption == "paused":
        account.update_row(plan="free")
        account.complete_runs(account.stack.fire_daily()[account.id])
        assert list_delivered_ids(store) == ["before", "missed"]
    account.report_erasure("after")
    account.complete_runs()
    assert list_delivered_ids(store) == ["after", "before", "missed"]
    assert account.get_warehouse()["missedErasures"] is None


@pytest.mark.long
@pytest.mark.parametrize("cause", ["expired", "records expired", "dropped", "not stored"])
def test_admins_are_told_of_notices_that_the_bucket_missed_for_good(in_process, account, store, cause):
    configure_delivery(account, store)
    account.complete_runs()
    if cause == "not stored":
        remove_export(account)
    else:
        account.configure_warehouse(get_noon_days_ago(1))
    account.report_erasure("missed")
    if cause == "dropped":
        remove_export(account)
    elif cause.endswith("expired"):
        account.complete_runs()
        in_process.clock.advance_time(days=31 if cause == "expired" else 401)
        in_process.invoke_function("reconciler")

    assert configure_delivery(account, store, "second")["missedErasures"] is None
    warning = configure_delivery(account, store)["missedErasures"]
    assert "Delete those files" in warning["message"]
    for _ in range(2):
        account.complete_runs()
    assert account.get_warehouse()["missedErasures"] == warning
    link = assert_success(account.send_request("POST", "/portal-links"))["url"]
    cookie = f"offramp={in_process.context.portal_sessions.open_session(link.partition('link=')[2])}"
    assert warning["message"] in in_process.http.get("/portal", headers={"Cookie": cookie}).text
    in_process.invoke_function("reconciler")
    assert ["missed erasure notices" in mail["Subject"] for mail in account.list_emails()] == [True, True]

    in_process.clock.advance_time(days=31)
    assert account.get_warehouse()["missedErasures"] is None


@pytest.mark.long
def test_notices_that_the_bucket_received_cause_no_warning_when_they_expire(in_process, account, store):
    configure_delivery(account, store)
    account.report_erasure("a")
    account.complete_runs()
    configure_delivery(account, store, "second")
    account.complete_runs()
    in_process.clock.advance_time(days=31)
    assert configure_delivery(account, store)["missedErasures"] is None
    account.complete_runs()
    assert (account.get_warehouse()["missedErasures"], list_delivered_ids(store)) == (None, ["a"])


def test_deletion_during_the_first_plan_for_a_bucket_leaves_no_record(in_process, account, store, monkeypatch):
    configure_delivery(account, store)
    run_id, get_run_config = account.start_run(), plan_step.get_run_config

    def get_config_and_delete_account(records, run):
        config = get_run_config(records, run)
        assert_success(account.send_request("DELETE", actor=HOST_ACTOR))
        return config

    monkeypatch.setattr(plan_step, "get_run_config", get_config_and_delete_account)
    assert in_process.drive_run(account.id, run_id) == "FAILED"
    # Only PendingDeletion records remain. Their stored kind is "leftover".
    assert [record for record in account.list_records() if "leftover#" not in record] == []
