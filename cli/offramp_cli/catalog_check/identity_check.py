"""Check that `account.identity` can tell every account from the next customer with the same id."""

from offramp.catalog.diagnostics import Diagnostic
from offramp.catalog.model import AccountSection
from offramp.catalog.placeholder import bind_account_sql
from offramp.catalog.quoting import parenthesize_sql
from offramp.postgres.accounts import build_account_key_sql
from offramp.postgres.identity import find_identity_errors
from offramp.postgres.resolution import find_account_relation
from offramp.postgres.session import Session
from offramp_cli.catalog_check.findings import Findings

_KEY = "account.identity"


def check_identity(session: Session, section: AccountSection, findings: Findings) -> None:
    """Add an error if the identity is missing or NULL, and a warning if two accounts have the same value."""
    relation = find_account_relation(session, section)
    findings.add_errors(find_identity_errors(relation, section))
    if section.identity is None:
        return
    key_sql = build_account_key_sql(relation, section)
    identity_sql = parenthesize_sql(bind_account_sql(section.identity, key_sql))
    [(null_count, null_account_id, duplicate_count)] = session.query_rows(
        "select count(*) - count(value), min(id) filter (where value is null), count(value) - count(distinct value) "
        f"from (select {key_sql}::text as id, {identity_sql}::text as value from {relation.sql_name} "
        f"where {key_sql} is not null) identities",
        _KEY,
    )
    if null_count:
        message = (
            f"is NULL for {null_count:,} of the accounts, such as {null_account_id!r}, and the service refuses these. "
            "Fill in the column, or use an expression that has a value on every row."
        )
        findings.add_errors([Diagnostic(_KEY, message)])
    if duplicate_count:
        message = (
            f"repeats another account's value for {duplicate_count:,} of the accounts. If one takes over the other's "
            "id, the service takes them for the same customer. Prefer a unique column, such as a serial number."
        )
        findings.add_warnings([Diagnostic(_KEY, message)])
