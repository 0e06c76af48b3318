"""Export keys and the direct download."""

import hashlib
from dataclasses import replace

import pytest

from offramp.accounts import keys
from offramp.full_export import direct_download, service_rows
from offramp.postgres import session
from offramp_functions.api import direct_routes
from tests.support.exports import read_direct_download
from tests.support.polling import wait_until
from tests.support.service import HOST_ACTOR, JOBS_PATH, ExportKeyClient, assert_success, get_error_code, scan_items

DIRECT_DOWNLOAD_PATH = "/v1/exports/full.zip"


def test_secret_is_returned_once_and_stored_as_a_hash(in_process, account):
    key = account.create_key("  Next \n provider ", validDays=7)
    [view] = assert_success(account.send_request("GET", "/export-keys"))["keys"]
    assert (view["name"], view["status"], view["createdBy"]["id"]) == ("Next provider", "active", "local-admin")
    digest, stored_items = hashlib.sha256(key.secret.encode()).hexdigest(), str(scan_items(in_process))
    assert digest in stored_items
    assert key.secret not in stored_items
    assert key.secret not in str(view) and digest not in str(view)

    in_process.clock.advance_time(days=7)
    assert assert_success(account.send_request("GET", "/export-keys"))["keys"][0]["status"] == "expired"


def test_authorization_header_ignores_case_and_extra_whitespace(in_process, account):
    secret = account.create_key().secret
    for authorization in (f"bearer {secret}", f"BEARER   {secret.upper()} "):
        response = in_process.http.get(f"{JOBS_PATH}/none/", headers={"Authorization": authorization})
        assert get_error_code(response) == (404, "NOT_FOUND")
    assert get_error_code(ExportKeyClient(in_process, "", secret + "0").start_job()) == (401, "KEY_INVALID")


def test_active_key_count_is_limited(account, monkeypatch):
    monkeypatch.setattr(keys, "MAX_ACTIVE_KEYS", 1)
    first_key = account.create_key()
    assert get_error_code(account.send_request("POST", "/export-keys", json={"name": "Second"})) == (409, "CONFLICT")
    assert_success(account.send_request("DELETE", f"/export-keys/{first_key.id}"))
    account.create_key()


def test_all_keys_of_an_account_share_one_rate_limit(in_process, create_account, monkeypatch):
    request_limit = replace(keys.EXPORT_KEYS.request_limit, max_count=2)
    monkeypatch.setattr(in_process.context.export_keys, "kind", replace(keys.EXPORT_KEYS, request_limit=request_limit))
    account, other_account_key = create_account(), create_account().create_key()
    first_key, second_key = account.create_key(), account.create_key()
    in_process.clock.freeze_time(in_process.clock().replace(second=15))
    for key in (first_key, second_key, other_account_key):
        assert key.get_path(f"{JOBS_PATH}/none").status_code == 404
    response = first_key.get_path(f"{JOBS_PATH}/none")
    assert (get_error_code(response), response.headers["Retry-After"]) == ((429, "RATE_LIMITED"), "45")


def test_direct_download_rate_limit_applies_only_to_keys(account, monkeypatch):
    rate_limit = replace(direct_download.DIRECT_DOWNLOAD_RATE_LIMIT, max_count=0)
    monkeypatch.setattr(direct_download, "DIRECT_DOWNLOAD_RATE_LIMIT", rate_limit)
    response = account.create_key().get_path(DIRECT_DOWNLOAD_PATH)
    assert get_error_code(response) == (429, "RATE_LIMITED")
    assert 0 < int(response.headers["Retry-After"]) <= 3600
    assert account.send_request("GET", "/full.zip").status_code == 302


def test_direct_downloads_are_mutually_exclusive_and_deleted_later(in_process, account, run_before_upload):
    key, concurrent_responses = account.create_key(), []

    def send_concurrent_requests():
        concurrent_responses.extend([key.get_path(DIRECT_DOWNLOAD_PATH), account.send_request("GET", "/full.zip")])

    run_before_upload(".zip", send_concurrent_requests)
    export = read_direct_download(key.get_path(DIRECT_DOWNLOAD_PATH, follow_redirects=True).content)
    errors = [(get_error_code(response), response.headers["Retry-After"]) for response in concurrent_responses]
    assert errors == [((429, "RATE_LIMITED"), "10")] * 2
    assert [(row["kind"], row["started_by_id"]) for row in export.read_json_rows("export_jobs")] == [("direct", key.id)]
    assert key.get_path(DIRECT_DOWNLOAD_PATH).status_code == 302

    in_process.clock.advance_time(hours=1)
    in_process.invoke_function("reconciler")
    assert account.list_object_keys() == []


def test_exported_audit_log_is_truncated_to_its_newest_entries(account, monkeypatch):
    monkeypatch.setattr(service_rows, "MAX_SERVICE_ROWS", 2)
    *_, key = (account.create_key(name) for name in "abc")
    export = read_direct_download(key.get_path(DIRECT_DOWNLOAD_PATH, follow_redirects=True).content)
    assert [row["details"].get("keyName") for row in export.read_json_rows("export_audit_log")] == ["c", None]


def test_direct_download_timeout_ends_its_query(account, monkeypatch):
    key = account.create_key()
    with account.database.open_connection() as migration, monkeypatch.context() as patch:
        migration.execute("lock table webhooks")
        patch.setattr(direct_routes, "RESPONSE_TIMEOUT_SECONDS", 1)
        # Longer than the wait below, so that PostgreSQL's lock timeout cannot be what ends the query.
        patch.setattr(session, "_SETTINGS_SQL", f"{session._SETTINGS_SQL}; set local lock_timeout = '120s'")
        assert get_error_code(key.get_path(DIRECT_DOWNLOAD_PATH)) == (409, "FULL_EXPORT_TOO_LARGE")
        wait_until(
            lambda: not account.database.query_rows("select 1 from pg_locks where not granted"), timeout_seconds=30
        )
    assert key.get_path(DIRECT_DOWNLOAD_PATH).status_code == 302


@pytest.mark.parametrize(
    ("delete_path", "expected_code"),
    [("/export-keys/{key_id}", "KEY_REVOKED"), ("", "CANCELLED")],
    ids=["key_revoked", "account_deleted"],
)
def test_direct_download_is_discarded_if_access_ends_during_it(account, run_before_upload, delete_path, expected_code):
    key = account.create_key()
    path = delete_path.format(key_id=key.id)
    run_before_upload(".zip", lambda: assert_success(account.send_request("DELETE", path, actor=HOST_ACTOR)))
    assert get_error_code(key.get_path(DIRECT_DOWNLOAD_PATH))[1] == expected_code
    assert account.list_object_keys() == []
