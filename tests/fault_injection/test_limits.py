"""Each documented request limit: a request at the limit is accepted, and one above it is rejected with the cause."""

import json
from datetime import UTC, datetime, timedelta

from offramp.engine.warehouse.event_planner import get_earliest_start_day
from offramp_cli.local import names
from offramp_cli.local.stack import Actor
from tests.support.service import get_noon_days_ago


def build_limit_cases(account):
    """Return each limit and a function that sends a request of a given size, by the text that the error must have."""

    def create_key(**fields):
        return account.send_request("POST", "/export-keys", json={"name": "Next", **fields})

    def send_padded_body(byte_count):
        return account.send_request("POST", "/export-keys", content=json.dumps({"name": "a"}).ljust(byte_count))

    def report_erasure(**fields):
        return account.send_request("POST", "/erasures", json={"appId": account.app_id, "ids": ["a"], **fields})

    def save_warehouse(start_day=None, secret=names.SECRET_KEY, **destination_fields):
        body = {
            "startDay": f"{start_day or get_noon_days_ago(1):%Y-%m-%d}",
            "secretAccessKey": secret,
            "destination": account.build_destination() | destination_fields,
        }
        return account.send_request("PUT", "/warehouse", json=body)

    def get_audit_log(**options):
        return account.send_request("GET", "/audit-log", **options)

    today = datetime.now(UTC).date()
    max_history_days = (today - get_earliest_start_day(today)).days
    return {
        "body": (2**20, send_padded_body),
        "name": (100, lambda size: create_key(name="k" * size)),
        "validDays": (365, lambda size: create_key(validDays=size)),
        "appId": (512, lambda size: report_erasure(appId="a" * size)),
        "ids:": (1_000, lambda size: report_erasure(ids=[str(index) for index in range(size)])),
        "ids.0": (512, lambda size: report_erasure(ids=["v" * size])),
        "start day": (max_history_days, lambda size: save_warehouse(start_day=today - timedelta(days=size))),
        "folder": (256, lambda size: save_warehouse(folder="f" * size)),
        "secretAccessKey": (1_024, lambda size: save_warehouse(secret="s" * size)),
        "limit": (100, lambda size: get_audit_log(params={"limit": size})),
        "Offramp-Actor-Id": (1_000, lambda size: get_audit_log(actor=Actor(id="u" * size))),
        "Offramp-Actor-Permissions": (8_000, lambda size: get_audit_log(actor=Actor(permissions=("p" * size,)))),
        "account id": (200, lambda size: account.stack.manage("GET", "a" * size, "/audit-log")),
    }


def test_request_is_accepted_at_every_limit_and_rejected_above_it(fault_harness):
    for expected_text, (limit, send_request) in build_limit_cases(fault_harness.create_account()).items():
        assert send_request(limit).is_success, expected_text
        response = send_request(limit + 1)
        assert response.status_code in (400, 413), expected_text
        assert expected_text in response.json()["error"]["message"]


def test_body_with_excessive_nesting_or_total_size_is_rejected(fault_harness):
    account = fault_harness.create_account()
    nested_body = '{"name": ' + "[" * 100_000 + "]" * 100_000 + "}"
    assert account.send_request("POST", "/export-keys", content=nested_body).status_code == 400
    oversized_body = {"appId": account.app_id, "ids": [f"{index:0500}" for index in range(1_000)]}
    assert account.send_request("POST", "/erasures", json=oversized_body).status_code == 413
