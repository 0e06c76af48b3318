"""How the record store and the leases handle transient DynamoDB errors and contention."""

import pytest
from botocore.exceptions import ClientError

from offramp.accounts.state import AccountState
from offramp.aws.record_store import WriteConflictError
from offramp.catalog import loader


@pytest.fixture
def commit_with_cancellation(in_process, monkeypatch):
    """A function that commits two records in a transaction that DynamoDB cancels once, with the reason codes passed."""

    def commit_records(*reason_codes):
        cancellation_count = 0

        def cancel_transaction(**_):
            nonlocal cancellation_count
            cancellation_count += 1
            patch.undo()
            response = {
                "Error": {"Code": "TransactionCanceledException"},
                "CancellationReasons": [{"Code": code} for code in reason_codes],
            }
            raise ClientError(response, "TransactWriteItems")

        with monkeypatch.context() as patch:
            patch.setattr(in_process.aws_clients.dynamodb, "transact_write_items", cancel_transaction)
            in_process.context.records.commit(AccountState(account="one"), AccountState(account="two"))
        assert cancellation_count == 1

    return commit_records


@pytest.mark.parametrize("reason_code", ["ThrottlingError", "ProvisionedThroughputExceeded", "TransactionConflict"])
def test_cancelled_transaction_is_retried_unless_a_condition_failed(in_process, commit_with_cancellation, reason_code):
    with pytest.raises(WriteConflictError):
        commit_with_cancellation(reason_code, "ConditionalCheckFailed")
    commit_with_cancellation(reason_code, "None")
    assert in_process.context.records.get_record(AccountState, "two")


def test_new_process_loads_the_catalog_and_the_secret_before_it_leases_a_slot(account, monkeypatch):
    context, calls = account.stack.context.create_unfenced_copy(), []

    def record_calls(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or function(*args, **kwargs))

    record_calls(loader, "load_catalog")
    record_calls(account.stack.aws_clients.secretsmanager, "get_secret_value")
    record_calls(context.leases, "acquire_lease")
    assert context.accounts.get_account_status(account.id).account.exists
    assert calls == ["load_catalog", "get_secret_value", "acquire_lease"]


def test_lease_is_released_without_a_transaction(in_process, simulate_outage):
    leases = in_process.context.leases
    with simulate_outage("dynamodb", "TransactWriteItems", expect_call=False), leases.acquire_lease("group", [0]):
        assert leases.has_active_lease("group")
    assert not leases.has_active_lease("group")
