"""Ensures that a management request acts on the account that the host meant.

API Gateway decodes a path before it routes it, and truncates it at a decoded `?`. A request for the account
`a/warehouse` or `a/export-keys?` therefore arrives as one for the account `a`.
"""

import posixpath
import re
from collections.abc import Mapping
from urllib.parse import unquote

from offramp.common.deployment import MANAGEMENT_PATH_PREFIX
from offramp.errors import Code, OfframpError

ACCOUNT_HEADER = "Offramp-Account"
DELETE_ACCOUNT_HEADER = "Offramp-Delete-Account"


def parse_account_segment(encoded_account_id: str) -> str:
    account_id = unquote(encoded_account_id)
    if account_id != account_id.strip() or set(account_id) & set("/?#%"):
        raise OfframpError(
            Code.INVALID_REQUEST, "An account id must not contain / ? # or %, nor begin or end with whitespace."
        )
    return account_id


def validate_account_headers(headers: Mapping[str, str], account_id: str) -> bool:
    """Return whether a header confirms `account_id`, which is from the path. Raises if one names another account."""
    names = [name for name in (ACCOUNT_HEADER, DELETE_ACCOUNT_HEADER) if name in headers]
    for name in names:
        if unquote(headers[name]) != account_id:
            message = "Must equal the account id in the path. An id that contains / ? # or % is not supported."
            raise OfframpError(Code.INVALID_REQUEST, message, field=name)
    return bool(names)


def reject_ambiguous_path(method: str, encoded_path: str, account_id: str, other_account_ids: list[str]) -> None:
    """Raise if a request for one of `other_account_ids` can arrive with `method` and `encoded_path`."""
    path, account_path = unquote(encoded_path), f"{MANAGEMENT_PATH_PREFIX}/{account_id}"
    for other_id in other_account_ids:
        path_part, *truncated_parts = re.split("[?#]", other_id, maxsplit=1)
        # An HTTP client removes the dot segments of a path before it sends the request.
        other_path = posixpath.normpath(f"{MANAGEMENT_PATH_PREFIX}/{path_part}")
        # DELETE is the only route that appends nothing to the account's path.
        is_whole_path = other_path == path and (bool(truncated_parts) or method == "DELETE")
        has_dot_segment = not truncated_parts and not {".", ".."}.isdisjoint(path_part.split("/"))
        is_path_prefix = has_dot_segment and f"{other_path}/".startswith(f"{account_path}/")
        if is_whole_path or is_path_prefix:
            message = (
                "Required for this request: the database has another account whose id contains / ? or #, and whose "
                "requests arrive at the same path. Send the percent-encoded id of the account that you mean."
            )
            raise OfframpError(Code.INVALID_REQUEST, message, field=ACCOUNT_HEADER)
