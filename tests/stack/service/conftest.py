from contextlib import contextmanager

import pytest
from botocore.exceptions import ClientError

from tests.support.service import Account
from tests.support.stores import run_fake_store


@pytest.fixture
def create_account(in_process, stack_database):
    """A factory for accounts on the in-process stack. It takes the options of `Account.create_account`."""
    return lambda **options: Account.create_account(in_process, stack_database, **options)


@pytest.fixture
def account(create_account):
    """A new account on the in-process stack."""
    return create_account()


@pytest.fixture
def store():
    """A fake customer bucket."""
    with run_fake_store() as store:
        yield store


@pytest.fixture
def run_before_upload(in_process, monkeypatch):
    """`run_before_upload(key_suffix, action)` calls `action` once, before the service uploads a matching key.

    The teardown fails if no upload matched.
    """
    object_store = in_process.context.objects
    original_put_object = object_store.put_object
    unmatched_suffixes = []

    def register_action(key_suffix, action):
        def intercept_upload(key, body):
            if key.endswith(key_suffix):
                monkeypatch.setattr(object_store, "put_object", original_put_object)
                unmatched_suffixes.remove(key_suffix)
                action()
            original_put_object(key, body)

        unmatched_suffixes.append(key_suffix)
        monkeypatch.setattr(object_store, "put_object", intercept_upload)

    yield register_action
    assert not unmatched_suffixes, f"no uploaded key ended with {unmatched_suffixes}"


@pytest.fixture
def simulate_outage(in_process):
    """Inside `with simulate_outage("ses", "SendEmail")`, each call of that operation by the service fails.

    On exit it asserts that the operation was called or, with `expect_call=False`, that it was not.
    """

    @contextmanager
    def fail_operation(client_name, operation, *, expect_call=True):
        call_count = 0

        def raise_error(**_):
            nonlocal call_count
            call_count += 1
            raise ClientError({"Error": {"Code": "ServiceUnavailable"}}, operation)

        event_emitter = getattr(in_process.aws_clients, client_name).meta.events
        event_emitter.register(f"before-call.*.{operation}", raise_error)
        try:
            yield
        finally:
            event_emitter.unregister(f"before-call.*.{operation}", raise_error)
        assert (call_count > 0) == expect_call, f"{operation} had call_count={call_count}, expect_call={expect_call}"

    return fail_operation
