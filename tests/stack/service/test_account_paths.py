"""Account ids whose requests API Gateway delivers at another account's path."""

from urllib.parse import quote

import pytest

from offramp_cli.local.stack import ADMIN
from tests.support.service import Account, assert_success, get_error_code, get_noon_days_ago

REJECTED = (400, "INVALID_REQUEST")
# (the other account's id, in which {} is the first one's; method; route)
COLLISIONS = [
    ("{}/warehouse", "DELETE", ""),
    ("{}/warehouse/", "DELETE", ""),
    ("{}/closure", "DELETE", ""),
    ("{}/portal-links", "DELETE", ""),
    ("{}/export-keys?", "POST", "/export-keys"),
    ("{}/audit-log?x=", "GET", "/warehouse"),
    ("{}/full.zip?", "GET", "/full.zip"),
    ("other/../{}", "POST", "/export-keys"),
]


def send_without_account_header(stack, method, encoded_id, route, **headers):
    """Send a request as a host does that was written before the header Offramp-Account existed."""
    headers |= ADMIN.headers | {"Authorization": "AWS4-HMAC-SHA256 Credential=host"}
    return stack.http.request(method, f"/v1/accounts/{encoded_id}{route}", headers=headers, json={"name": "Key"})


@pytest.fixture
def insert_account_row(stack_database):
    """Inserts account rows, and deletes them at teardown: `catalog check` rejects their ids."""
    account_ids = []

    def insert_row(account_id):
        account_ids.append(account_id)
        stack_database.execute_sql(
            "insert into tenants (id, name, plan, data_region, created_at) values (%s, 'Shop', 'pro', 'eu', now())",
            [account_id],
        )

    yield insert_row
    stack_database.execute_sql("delete from tenants where id = any(%s)", [account_ids])


@pytest.mark.long
def test_request_for_a_colliding_id_never_acts_on_the_other_account(in_process, create_account, insert_account_row):
    for id_template, method, route in COLLISIONS:
        account = create_account()
        account.configure_warehouse(get_noon_days_ago(1))
        expected_records = account.list_records()
        other_id = id_template.format(account.id)
        insert_account_row(other_id)
        # `quote` leaves slashes by default, and the HTTP client then removes dot segments.
        response = send_without_account_header(in_process, method, quote(other_id), route)
        assert get_error_code(response) == REJECTED, other_id
        assert "Offramp-Account: Required" in response.text
        assert in_process.manage(method, other_id, route, json={"name": "Key"}).status_code in (400, 404), other_id
        assert account.list_records() == expected_records


def test_deletion_of_a_colliding_id_without_a_row_is_rejected(in_process, account):
    account.configure_warehouse(get_noon_days_ago(1))
    encoded_id = quote(f"{account.id}/warehouse", safe="")
    response = send_without_account_header(
        in_process, "DELETE", encoded_id, "", **{"Offramp-Delete-Account": encoded_id}
    )
    assert get_error_code(response) == REJECTED
    assert account.get_warehouse()["state"] == "active"


def test_only_an_ambiguous_request_needs_the_account_header(in_process, account, insert_account_row):
    account.configure_warehouse(get_noon_days_ago(1))
    for suffix in ("/warehouse", "/", "/..", "?", "2/closure"):
        insert_account_row(account.id + suffix)
    for method, route in (("GET", "/warehouse"), ("POST", "/export-keys"), ("DELETE", "/closure")):
        assert_success(send_without_account_header(in_process, method, account.id, route))
    assert_success(account.send_request("DELETE", "/warehouse"), 204)


@pytest.mark.long
def test_gateway_does_not_remove_the_export_of_the_other_account(stack, stack_database, insert_account_row):
    account = Account.create_account(stack, stack_database)
    account.configure_warehouse(get_noon_days_ago(1))
    insert_account_row(f"{account.id}/warehouse")
    assert get_error_code(Account(stack, stack_database, f"{account.id}/warehouse").send_request("DELETE")) == REJECTED
    assert account.get_warehouse()["state"] == "active"
    assert_success(account.send_request("DELETE"), 204)
