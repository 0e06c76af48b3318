"""Confines the object keys of attachments to a store's prefix."""

import re

ACCOUNT_PLACEHOLDER = "{account}"

_MAX_KEY_BYTES = 1024
# S3 takes these literally, but a proxy or a store that maps keys to files can resolve them, also with backslashes.
_DOT_SEGMENT = re.compile(r"(?:^|[/\\])\s*\.\.?\s*(?:[/\\]|$)")
# A request for such a key could be routed to the bucket itself, and return its listing.
_ONLY_SEPARATORS = re.compile(r"[/\\\s]*")


def validate_prefix(prefix: str) -> str:
    """Return `prefix`, or raise ValueError if it is not a valid value of stores.NAME.prefix."""
    if prefix.startswith("/") or _DOT_SEGMENT.search(prefix):
        raise ValueError('must not begin with "/" or contain a segment "." or ".."')
    if re.search(r"[{}*?$]", prefix.replace(ACCOUNT_PLACEHOLDER, "")):
        raise ValueError(f"must not contain *, ? or $, and its only placeholder is {ACCOUNT_PLACEHOLDER}")
    if ACCOUNT_PLACEHOLDER in prefix and "/" not in prefix.rpartition(ACCOUNT_PLACEHOLDER)[2]:
        raise ValueError(
            f'needs a "/" after {ACCOUNT_PLACEHOLDER}, or the prefix of account 4 would include that of 42'
        )
    return prefix


def bind_prefix(prefix: str, account: str) -> str | None:
    """Return `prefix` for `account`, or None if that id would leave it or reach into another account's."""
    if ACCOUNT_PLACEHOLDER not in prefix:
        return prefix
    bound_prefix = prefix.replace(ACCOUNT_PLACEHOLDER, account)
    return None if not account or re.search(r"[/\\]", account) or _DOT_SEGMENT.search(bound_prefix) else bound_prefix


def build_object_key(bound_prefix: str, key: str) -> str | None:
    """Return a row's `key` with `bound_prefix`, or None if the result cannot name an object under that prefix."""
    object_key = bound_prefix + key
    if _ONLY_SEPARATORS.fullmatch(key) or _DOT_SEGMENT.search(object_key) or len(object_key.encode()) > _MAX_KEY_BYTES:
        return None
    return object_key
