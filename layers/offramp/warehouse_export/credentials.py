"""Credentials for a customer's bucket: a secret access key, or a role with its external ID."""

import secrets

from offramp.accounts.state import get_account_state
from offramp.aws.encryption import SecretCipher
from offramp.aws.record_store import RecordStore, retry_on_conflict
from offramp.context import ServiceContext
from offramp.delivery.bucket import CustomerBucket, open_bucket
from offramp.delivery.destination import Destination
from offramp.errors import Code, OfframpError
from offramp.warehouse_export.models import WarehouseConfig


def open_customer_bucket(
    context: ServiceContext,
    account: str,
    destination: Destination,
    saved_config: WarehouseConfig | None,
    input_secret: str | None = None,
) -> CustomerBucket:
    """Return a client for `destination` that uses its role, `input_secret`, or the secret in `saved_config`.

    Raises for an unsafe role or endpoint. Sends no request to the store.
    """
    secret = external_id = None
    if destination.role_arn:
        external_id = get_or_create_external_id(context.records, account)
    else:
        secret = input_secret or _decrypt_saved_secret(context.encryption, destination, saved_config)
    return open_bucket(
        destination,
        secret=secret,
        external_id=external_id,
        service_aws_account=context.settings.aws_account,
        allow_loopback=context.settings.loopback_stores,
    )


def prepare_stored_secret(
    context: ServiceContext,
    account: str,
    destination: Destination,
    saved_config: WarehouseConfig | None,
    input_secret: str | None,
) -> str | None:
    """Return the encrypted secret to store with `destination`, or None if it uses a role."""
    # Reject an unusable destination now instead of in its first run.
    open_customer_bucket(context, account, destination, saved_config, input_secret)
    if destination.role_arn:
        return None
    if input_secret:
        return context.encryption.encrypt_secret(input_secret, account)
    return saved_config.encrypted_secret if saved_config else None


@retry_on_conflict
def get_or_create_external_id(records: RecordStore, account: str) -> str:
    """Return the STS external ID of `account`. The service generates it, so no customer can use another's role."""
    state = get_account_state(records, account)
    if state.external_id is None:
        state = records.save_record(state.copy_with_changes(external_id=secrets.token_hex(16)))
    return str(state.external_id)


def _decrypt_saved_secret(cipher: SecretCipher, destination: Destination, config: WarehouseConfig | None) -> str:
    if not (config and config.encrypted_secret) or destination.requires_new_secret(config.destination):
        raise OfframpError(
            Code.INVALID_REQUEST,
            "Enter the secret. A saved secret is not reused for a different endpoint or access key ID.",
            field="secretAccessKey",
        )
    return cipher.decrypt_secret(config.encrypted_secret, config.account)
