"""Parsing, validation and routing of API requests."""

import pytest

from offramp.executions.step_runner import StepCrashed
from offramp_cli.local.stack import Actor
from tests.support.service import HOST_ACTOR, JOBS_PATH, Account, assert_success, get_error_code, get_noon_days_ago

# (route, request options, expected fragment of the error message)
INVALID_REQUESTS = [
    ("POST /export-keys", {"json": {}}, "name: "),
    ("POST /export-keys", {"json": {"name": " \0 "}}, "name: "),
    ("POST /export-keys", {"json": {"name": "x" * 101}}, "name: "),
    ("POST /export-keys", {"json": {"name": "x", "validDays": 366}}, "validDays: "),
    ("POST /export-keys", {"json": {"name": "x", "valid": 3}}, "valid: "),
    ("POST /export-keys", {"content": b'{"name": '}, "not valid JSON"),
    ("POST /export-keys", {"content": b'{"name": "\xff"}'}, "not valid JSON"),
    ("POST /export-keys", {"content": b"[" * 100_000}, "not valid JSON"),
    ("PUT /warehouse", {"json": {"startDay": "18.10.2026"}}, "startDay: "),
    ("PUT /closure", {"json": {"closedAt": "2026-10-18T09:15:00"}}, "closedAt: "),
    ("POST /erasures", {"json": {"appId": "web", "ids": []}}, "ids: "),
    ("POST /erasures", {"json": {"appId": "web", "userIds": []}}, "visitorIds, userIds, ids: "),
    ("POST /erasures", {"json": {"appId": "web", "visitorIds": ["private"] * 1001}}, "visitorIds: "),
    ("POST /erasures", {"json": {"appId": "web", "ids": ["private"] * 1001}}, "ids: "),
    ("POST /erasures", {"json": {"appId": "web", "ids": [{"private": 1}]}}, "ids.0: "),
    ("GET /audit-log", {"params": {"limit": 0}}, "limit: "),
    ("GET /audit-log", {"params": {"after": "yesterday"}}, "after: "),
    ("GET /audit-log", {"actor": Actor(kind="export_key")}, "Offramp-Actor-Kind: "),
    ("GET /audit-log", {"actor": Actor(id="")}, "Offramp-Actor-Id: "),
]


def list_keys(account):
    return assert_success(account.send_request("GET", "/export-keys"))["keys"]


def test_validation_error_names_the_field_but_not_its_value(account):
    for route, options, expected_fragment in INVALID_REQUESTS:
        response = account.send_request(*route.split(), **options)
        assert get_error_code(response) == (400, "INVALID_REQUEST"), options
        assert expected_fragment in response.json()["error"]["message"]
        assert "private" not in response.text
    assert account.list_records() == []


def test_oversized_request_is_rejected(account):
    account.configure_warehouse(get_noon_days_ago(1))
    for erased_ids in ([f"{number:0500}" for number in range(1000)], ["x" * 2**20]):
        response = account.send_request("POST", "/erasures", json={"appId": account.app_id, "ids": erased_ids})
        assert get_error_code(response) == (413, "REQUEST_TOO_LARGE")


def test_mixed_case_byte_order_mark_and_trailing_slash_are_accepted(account):
    actor = Actor(kind="User", role="OWNER")
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    body = '\ufeff{"name": "می\u200cروم"}\r\n'.encode()
    response = account.send_request("POST", "/export-keys/", actor=actor, content=body, headers=headers)
    assert assert_success(response, 201)["name"] == list_keys(account)[0]["name"] == "می\u200cروم"
    token_actor = Actor(kind="API-Token", permissions=("other", " Data.Export"))
    assert_success(account.send_request("GET", "/warehouse", actor=token_actor))


def test_unknown_route_method_and_account_are_rejected(in_process):
    assert get_error_code(in_process.http.get("/v2")) == (404, "NOT_FOUND")
    response = in_process.http.get(JOBS_PATH)
    assert (get_error_code(response), response.headers["Allow"]) == ((405, "METHOD_NOT_ALLOWED"), "POST")
    assert get_error_code(in_process.manage("POST", "nobody", "/full-jobs")) == (404, "ACCOUNT_NOT_FOUND")


def test_empty_account_id_does_not_delete_another_account(in_process, create_account):
    account = create_account(account_id="warehouse")
    account.create_key()
    assert get_error_code(in_process.manage("DELETE", "", "/warehouse", actor=HOST_ACTOR)) == (404, "NOT_FOUND")
    assert list_keys(account)


def test_account_deletion_requires_a_matching_confirmation_header(in_process, account):
    account.create_key()
    for path, headers in (("/", {}), ("", {"Offramp-Delete-Account": f"{account.id}%3Fx"})):
        response = in_process.manage("DELETE", account.id, path, actor=HOST_ACTOR, headers=headers)
        assert get_error_code(response) == (400, "INVALID_REQUEST")
        assert "offramp-delete-account: " in response.text.lower()
    assert list_keys(account)


def test_ambiguous_account_id_is_rejected(in_process, account):
    for raw_id in (f" {account.id}", f"{account.id}\t", f"%73{account.id[1:]}", "100%"):
        assert get_error_code(in_process.manage("GET", raw_id, "/export-keys")) == (400, "INVALID_REQUEST"), raw_id


@pytest.mark.parametrize("function_name", ["key_api", "read_api", "direct_download", "portal", "management_api"])
def test_keep_alive_event_returns_an_empty_response(in_process, function_name):
    assert in_process.invoke_function(function_name, {"source": "aws.events", "detail-type": "Scheduled Event"}) == {}


def test_gateway_preserves_special_characters_in_an_account_id(stack, stack_database):
    account = Account.create_account(stack, stack_database, account_id="Zoë's shop: a+b@c|d")
    key = account.create_key()
    assert assert_success(key.get_path("/v1/exports/full.zip?redirect=false"))["url"]
    assert [entry["account"] for entry in account.get_audit_log()] == [account.id] * 3
    assert_success(account.send_request("DELETE"), 204)


def test_message_of_an_unexpected_exception_is_neither_returned_nor_logged(in_process, account, monkeypatch, caplog):
    job_id = account.start_job()

    def raise_error(*_, **__):
        # Concatenated, because a logged traceback includes this source line.
        raise ValueError("a row's " + "value")

    monkeypatch.setattr(in_process.context.records, "get_record", raise_error)
    response = account.send_request("GET", "/export-keys")
    with pytest.raises(StepCrashed, match=r"^ValueError$"):
        in_process.invoke_step("full_plan", account.id, job_id)
    assert get_error_code(response) == (500, "INTERNAL")
    logged_text = str([vars(record) for record in caplog.records])
    assert logged_text.count("Unexpected fault") >= 2
    assert "a row's value" not in response.text + logged_text
