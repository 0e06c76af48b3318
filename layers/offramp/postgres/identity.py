"""The catalog's `account.identity`, which tells a customer from the next one with the same account id."""

import hashlib

from offramp.catalog.diagnostics import Diagnostic
from offramp.catalog.model import AccountSection
from offramp.catalog.schema import Relation
from offramp.errors import Code, OfframpError
from offramp.postgres.accounts import has_reusable_ids
from offramp.postgres.session import Session

MISSING_IDENTITY = Diagnostic(
    "account.identity",
    "is required, because account.key is neither an integer nor a UUID, so an id can pass to another customer. "
    'Set it to SQL that never changes on an account\'s row and differs on the next one, like identity = "created_at".',
)


def find_identity_errors(account_relation: Relation, section: AccountSection) -> list[Diagnostic]:
    return [MISSING_IDENTITY] if section.identity is None and has_reusable_ids(account_relation, section) else []


def query_identity_digest(session: Session, identity_query: str) -> str | None:
    """Return a hash of the value of `identity_query`, or None if it has no row. Raises if the value is NULL."""
    rows = session.query_rows(identity_query, "account.identity")
    if not rows:
        return None
    if (value := rows[0][0]) is None:
        raise OfframpError(
            Code.CATALOG_INVALID,
            "account.identity: is NULL on this account's row. Fill in the column, or use an expression that has a "
            "value on every row.",
        )
    # Sessions are in UTC, so this keeps the hash when a column is converted from timestamp to timestamptz.
    return hashlib.sha256(value.removesuffix("+00").encode()).hexdigest()
