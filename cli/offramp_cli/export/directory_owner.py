"""Binds an output directory to the customer whose data it holds, by the catalog's `account.identity`."""

import hashlib
from pathlib import Path

from offramp.catalog.model import Catalog
from offramp.common.models import JsonModel
from offramp.errors import Code, OfframpError
from offramp.postgres.accounts import find_account_by_untrimmed_id
from offramp.postgres.database import Database
from offramp.postgres.identity import query_identity_digest
from offramp_cli.export.workers import retry_on_transient_error


class DirectoryOwner(JsonModel):
    """Only hashes: the customer may read and write the directory, so it holds no SQL to show or to execute."""

    expression_digest: str
    identity_digest: str | None


@retry_on_transient_error
def verify_directory_owner(
    database: Database, catalog: Catalog, account_id: str, stored_owner: DirectoryOwner | None, directory: Path
) -> DirectoryOwner | None:
    """Return the owner to store for `directory`. Raises CONFLICT if `account_id` has passed to another customer.

    Without `stored_owner`, or after the expression was edited, the directory is bound to the account's present row.
    """
    if catalog.account.identity is None:
        return stored_owner
    with database.open_session() as session:
        account = find_account_by_untrimmed_id(session, catalog, account_id).require_exists()
        owner = DirectoryOwner(
            expression_digest=hashlib.sha256(catalog.account.identity.encode()).hexdigest(),
            identity_digest=query_identity_digest(session, str(account.identity_query)),
        )
    if stored_owner and stored_owner.expression_digest == owner.expression_digest and stored_owner != owner:
        raise OfframpError(
            Code.CONFLICT,
            f"{directory} holds the data of an earlier customer with the id {account_id!r}: "
            "account.identity has another value now. Choose another --out.",
        )
    return owner
