"""Storage ids. Records, S3 prefixes, leases and ciphertexts are keyed by one, and belong to one customer.

The first customer of an account id has that id as its storage id. A later one has `id#suffix`, which is no account's
id, because the API rejects `#`.
"""

import secrets

_SEPARATOR = "#"


def generate_storage_id(account_id: str) -> str:
    return f"{account_id}{_SEPARATOR}{secrets.token_hex(6)}"


def parse_account_id(storage_id: str) -> str:
    """Return the account id in `storage_id`, as the vendor's database and the host know it."""
    return storage_id.partition(_SEPARATOR)[0]
