"""Read keys, and the routes with which they fetch the hosted copy."""

import hashlib
from dataclasses import replace

import pytest

from offramp.accounts import keys
from offramp.common.deployment import TABLE_STATE_DIRECTORY
from offramp.warehouse_export import bulk_links
from tests.support.service import assert_success, get_error_code, get_noon_days_ago, scan_items

KEYS_PATH = "/warehouse/read-keys"


@pytest.fixture
def exported_run(account):
    """A run of `account` with one event file for each of three days."""
    for day_count in (1, 2, 3):
        account.add_event(get_noon_days_ago(day_count))
    account.configure_warehouse(get_noon_days_ago(3))
    [run] = account.complete_runs()
    return run


def list_retrievals(account):
    return [entry for entry in account.get_audit_log() if entry["actor"]["kind"] == "read_key"]


def get_manifest(key, run):
    return assert_success(key.get_path(f"/v1/warehouse/runs/{run['id']}/manifest.json"))


def test_key_is_stored_listed_and_revoked_apart_from_export_keys(in_process, account):
    export_key, key = account.create_key(), account.create_read_key("Nightly load", validDays=7)
    [view] = assert_success(account.send_request("GET", KEYS_PATH))["keys"]
    assert key.secret.startswith("wk_") and key.secret not in str((view, scan_items(in_process)))
    assert key.profile == {
        "shareCredentialsVersion": 1,
        "endpoint": f"{in_process.url}/v1/delta-sharing",
        "bearerToken": key.secret,
        "expirationTime": f"{view['expiresAt'][:19]}Z",
    }
    assert [view["id"] for view in account.send_request("GET", "/export-keys").json()["keys"]] == [export_key.id]
    for path in (f"/export-keys/{key.id}", f"{KEYS_PATH}/{export_key.id}"):
        assert get_error_code(account.send_request("DELETE", path)) == (404, "NOT_FOUND")
    relabelled_key = replace(key, secret=key.secret.replace("wk_", "xk_"))
    assert get_error_code(relabelled_key.get_path("/v1/exports/full.zip")) == (401, "KEY_INVALID")

    assert key.describe_hosted_copy()["state"] == "not_set_up"
    assert_success(account.send_request("DELETE", f"{KEYS_PATH}/{key.id}"))
    assert get_error_code(key.get_path("/v1/warehouse/runs")) == (401, "KEY_REVOKED")
    entries = [(entry["action"], entry["details"]["keyName"]) for entry in account.get_audit_log()[1:]]
    assert entries == [("Read key created", "Nightly load"), ("Read key revoked", "Nightly load")]

    assert_success(account.send_request("DELETE"))
    assert account.list_records() == []


@pytest.mark.long
def test_full_export_lists_keys_of_both_kinds_without_their_secrets(account):
    export_key, read_key = account.create_key(), account.create_read_key()
    rows = account.download_job(account.wait_for_job(account.start_job())["id"]).read_json_rows("export_keys")
    assert {row["id"]: row["kind"] for row in rows} == {export_key.id: "export_key", read_key.id: "read_key"}
    assert not [name for name in rows[0] if "secret" in name] and read_key.secret not in str(rows)


def test_rate_limit_does_not_affect_export_keys(in_process, account, monkeypatch):
    for manager in (in_process.context.read_keys, in_process.context.export_keys):
        request_limit = replace(manager.kind.request_limit, max_count=1)
        monkeypatch.setattr(manager, "kind", replace(manager.kind, request_limit=request_limit))
    monkeypatch.setattr(keys, "MAX_ACTIVE_KEYS", 1)
    key, export_key = account.create_read_key(), account.create_key()
    assert get_error_code(account.send_request("POST", KEYS_PATH, json={"name": "Second"})) == (409, "CONFLICT")
    in_process.clock.freeze_time(in_process.clock().replace(second=15))
    key.describe_hosted_copy()
    response = key.get_path("/v1/delta-sharing/shares")
    assert (get_error_code(response), response.headers["Retry-After"]) == ((429, "RATE_LIMITED"), "45")
    assert export_key.get_path("/v1/exports/full-jobs/none").status_code == 404


@pytest.mark.parametrize("limit_by", ["count", "bytes"])
def test_each_page_of_links_makes_one_audit_entry(in_process, account, exported_run, monkeypatch, limit_by):
    key = account.create_read_key("Nightly load")
    paths = [file["path"] for file in get_manifest(key, exported_run)["files"]]
    if limit_by == "bytes":
        monkeypatch.setattr(bulk_links, "_MAX_PATH_BYTES_PER_ENTRY", len(paths[0] + paths[1]))
    files_path, parameters = f"/v1/warehouse/runs/{exported_run['id']}/files", {"count": {"limit": 2}, "bytes": {}}
    first_page = assert_success(key.get_path(files_path, params=parameters[limit_by]))
    last_page = assert_success(key.get_path(files_path, params={"after": first_page["next"]}))
    assert last_page["next"] is None
    for file in first_page["files"] + last_page["files"]:
        assert hashlib.sha256(in_process.http.get(file["url"]).content).hexdigest() == file["sha256"]
    _, *entries = list_retrievals(account)
    assert [entry["details"]["paths"] for entry in entries] == [paths[:2], paths[2:]]
    assert {(entry["action"], entry["actor"]["name"]) for entry in entries} == {("Data exported", "Nightly load")}


def test_downloads_with_a_read_key_are_routine_and_those_of_a_user_are_not(account, exported_run):
    key = account.create_read_key()
    get_manifest(key, exported_run)
    assert_success(key.get_path(f"/v1/warehouse/runs/{exported_run['id']}/files"))
    assert_success(account.send_request("GET", f"/warehouse/runs/{exported_run['id']}/manifest.json"))
    entries = assert_success(account.send_request("GET", "/audit-log", params={"routine": "false"}))["entries"]
    actions = [(entry["action"], entry["actor"]["kind"]) for entry in entries[:2]]
    assert actions == [("Data exported", "user"), ("Read key created", "user")]
    assert len(list_retrievals(account)) == 2


def test_links_span_runs_and_report_each_error(in_process, account, exported_run):
    key = account.create_read_key()
    account.report_erasure("visitor")
    [second_run] = account.complete_runs()
    [event_file, *_], [erasures_file] = (get_manifest(key, run)["files"] for run in (exported_run, second_run))
    run_id, active_run_id = exported_run["id"], account.start_run()
    valid_addresses = [
        (second_run["id"], erasures_file["path"]),
        (run_id, event_file["path"]),
        (run_id, f"runs/{run_id}.json"),
    ]
    codes_by_address = {
        (run_id, f"{TABLE_STATE_DIRECTORY}index.json"): "NOT_FOUND",
        (run_id, "events/app=a/dt=2026-10-18/../../../../x"): "NOT_FOUND",
        (run_id, "tables/users/part-0.parquet"): "EXPIRED",
        (run_id[:-12] + "0" * 12, event_file["path"]): "NOT_FOUND",
        (active_run_id, f"runs/{active_run_id}.json"): "NOT_READY",
        ("2000" + run_id[4:], event_file["path"]): "EXPIRED",
    }
    results = assert_success(key.request_links(*valid_addresses, *codes_by_address))["files"]
    contents = [in_process.http.get(result["url"]).raise_for_status().content for result in results[:3]]
    assert [len(content) for content in contents[:2]] == [erasures_file["size"], event_file["size"]]
    assert [(result["url"], result["error"]["code"]) for result in results[3:]] == [
        (None, code) for code in codes_by_address.values()
    ]
    assert list_retrievals(account)[-1]["details"] == {"files": 3, "paths": [path for _, path in valid_addresses]}


def test_no_link_is_returned_without_its_audit_entry(account, exported_run, simulate_outage):
    key, run_id = account.create_read_key(), exported_run["id"]
    with simulate_outage("dynamodb", "TransactWriteItems"):
        assert key.get_path(f"/v1/warehouse/runs/{run_id}/files").status_code == 503
        assert key.request_links((run_id, f"runs/{run_id}.json")).status_code == 503


def test_client_learns_of_a_pause_a_removal_and_a_withdrawal(account, exported_run):
    key = account.create_read_key()
    address = (exported_run["id"], get_manifest(key, exported_run)["files"][0]["path"])
    before = key.describe_hosted_copy()
    assert (before["state"], before["restartedAt"]) == ("active", account.get_warehouse()["restartedAt"])
    account.update_row(plan="free")
    assert key.describe_hosted_copy()["paused"]["code"] == "PLAN_EXCLUDED"
    assert_success(account.send_request("DELETE", "/warehouse"))
    account.report_erasure("visitor")
    after = key.describe_hosted_copy()
    assert (after["state"], after["account"], after["droppedErasures"]) == ("not_set_up", before["account"], 1)
    assert [run["withdrawnApps"] for run in after["runs"]] == [[account.app_id]]
    assert key.request_links(address).json()["files"][0]["error"]["code"] == "EXPIRED"


def test_client_learns_which_runs_expired(in_process, account):
    in_process.clock.advance_time(days=-40)
    account.add_event(get_noon_days_ago(41))
    account.configure_warehouse(get_noon_days_ago(41))
    [fetched_run] = account.complete_runs()
    in_process.clock.advance_time(days=1)
    account.add_event(get_noon_days_ago(40))
    account.report_erasure("someone")
    [missed_run] = account.complete_runs()
    in_process.clock.advance_time(days=1)
    account.complete_runs()  # It has no files.
    in_process.clock.advance_time(days=10)
    hosted_run_ids = [run["id"] for _ in range(2) for run in account.complete_runs()]
    in_process.clock.advance_time(days=28)
    key = account.create_read_key()

    expected = {"runs": 1, "days": [f"{get_noon_days_ago(40):%Y-%m-%d}"], "files": 2, "erasures": 1, "exact": True}
    assert key.describe_hosted_copy(since=fetched_run["id"])["expired"] == expected
    assert key.describe_hosted_copy(since=missed_run["id"])["expired"] is None
    assert key.describe_hosted_copy(since="2000" + missed_run["id"][4:])["expired"]["exact"] is False
    first_page = key.describe_hosted_copy(limit=1)
    last_page = key.describe_hosted_copy(after=first_page["next"])
    assert (first_page["expired"]["runs"], last_page["expired"], last_page["next"]) == (2, None, None)
    assert [run["id"] for run in first_page["runs"] + last_page["runs"]] == hosted_run_ids
    assert get_error_code(key.get_path(f"/v1/warehouse/runs/{missed_run['id']}/files")) == (410, "EXPIRED")
