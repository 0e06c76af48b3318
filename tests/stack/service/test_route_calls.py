"""The DynamoDB calls of the routes that list, and the records that a request reads ahead."""

from contextlib import contextmanager

import pytest

from offramp.accounts.state import AccountState, get_account_state
from offramp.aws.record_store import RecordAddress, WriteConflictError
from tests.support.service import assert_success, get_error_code, get_noon_days_ago


@contextmanager
def handle_dynamodb_event(in_process, event_name, handler):
    event_emitter = in_process.aws_clients.dynamodb.meta.events
    event_emitter.register(event_name, handler)
    try:
        yield
    finally:
        event_emitter.unregister(event_name, handler)


def count_calls(in_process, send_request):
    operations = []
    with handle_dynamodb_event(in_process, "before-call", lambda model, **_: operations.append(model.name)):
        assert send_request().status_code == 200
    return len(operations)


def test_a_longer_list_makes_no_more_calls(in_process, account):
    account.configure_warehouse(get_noon_days_ago(1))
    in_process.http.get(assert_success(account.send_request("POST", "/portal-links", json={}))["url"])
    host_paths = ("/full-jobs", "/warehouse/runs", "/export-keys", "/warehouse/read-keys", "/audit-log", "/warehouse")
    for item_count in (1, 2):
        job = account.wait_for_job(account.start_job())
        account.complete_runs()
        account.create_key()
        read_key = account.create_read_key()
        listed_jobs = assert_success(account.send_request("GET", "/full-jobs"))["jobs"]
        assert (len(listed_jobs), listed_jobs[0], len(account.list_runs())) == (item_count, job, item_count)

        # Each acquires and releases a lease, and reads the account's binding and state with one call.
        for path in host_paths:
            assert count_calls(in_process, lambda path=path: account.send_request("GET", path)) == 4, path
        assert count_calls(in_process, lambda: in_process.http.get("/portal")) == 11
        headers = {"Authorization": f"Bearer {read_key.secret}"}
        assert count_calls(in_process, lambda h=headers: in_process.http.get("/v1/warehouse/runs", headers=h)) == 7


def test_keys_that_dynamodb_leaves_unprocessed_are_not_taken_for_missing(in_process, account):
    key = account.create_key()
    assert_success(account.send_request("DELETE", f"/export-keys/{key.id}"))

    def mark_keys_unprocessed(parsed, **_):
        for table, items in parsed["Responses"].items():
            parsed["UnprocessedKeys"][table] = {"Keys": [{"pk": item["pk"], "sk": item["sk"]} for item in items]}
        parsed["Responses"] = {}

    with handle_dynamodb_event(in_process, "after-call.*.BatchGetItem", mark_keys_unprocessed):
        assert get_error_code(key.get_path("/v1/exports/full.zip"))[1] == "KEY_REVOKED"


def test_a_prefetched_record_is_read_again_after_a_conflict_and_after_the_block(in_process):
    records = in_process.context.records
    address = RecordAddress(AccountState, "shop")

    def set_file_number_unnoticed(number):
        item = {"pk": {"S": "account#shop"}, "sk": {"S": "state#"}, "revision": {"S": str(number)}}
        body = AccountState(account="shop", next_file_number=number).model_dump_json()
        in_process.client("dynamodb").put_item(TableName=in_process.records_table, Item=item | {"body": {"S": body}})

    with records.prefetch_records(address):
        stale_state = get_account_state(records, "shop")
        set_file_number_unnoticed(1)
        assert get_account_state(records, "shop") == stale_state
        with pytest.raises(WriteConflictError):
            records.commit(stale_state)
        assert get_account_state(records, "shop").next_file_number == 1
    with records.prefetch_records(address):
        assert get_account_state(records, "shop").next_file_number == 1
    set_file_number_unnoticed(2)
    assert get_account_state(records, "shop").next_file_number == 2
