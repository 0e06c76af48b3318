"""Check the ids in the account table."""

from collections.abc import Iterator

from offramp.catalog.diagnostics import Diagnostic
from offramp.catalog.model import AccountSection
from offramp.catalog.names import find_name
from offramp.catalog.quoting import quote_literal
from offramp.catalog.schema import Relation
from offramp.postgres.accounts import build_account_key_sql
from offramp.postgres.session import Session


def count_accounts(session: Session, relation: Relation, section: AccountSection) -> int:
    query = f"select count({build_account_key_sql(relation, section)}) from {relation.sql_name}"
    return int(session.query_rows(query, "account.key")[0][0])


def choose_probe_account_ids(session: Session, relation: Relation, section: AccountSection) -> list[str]:
    """Return up to two ids to execute the catalog's SQL with: existing ones, or a dummy value of the key's type."""
    key_sql = build_account_key_sql(relation, section)
    query = f"select {key_sql}::text from {relation.sql_name} where {key_sql} is not null order by {key_sql} limit 2"
    key_column = relation.columns.get(find_name(section.key, relation.columns) or "")
    dummy_id = "0" * 32 if key_column and key_column.type == "uuid" else "0"
    return [account_id for (account_id,) in session.query_rows(query, "account.key")] or [dummy_id]


def check_account_id_uniqueness(session: Session, relation: Relation, section: AccountSection) -> Iterator[Diagnostic]:
    """Yield an error for the first account id that is in several rows."""
    key_sql = build_account_key_sql(relation, section)
    query = f"select {key_sql}::text from {relation.sql_name} group by {key_sql} having count({key_sql}) > 1 limit 1"
    for (account_id,) in session.query_rows(query, "account.key"):
        yield Diagnostic(
            "account.key", f"the id {account_id!r} is in several rows of {relation.name}. Use a unique key."
        )


def check_account_id_characters(session: Session, relation: Relation, section: AccountSection) -> Iterator[Diagnostic]:
    """Yield an error for the first account id that cannot be a segment of a URL path.

    API Gateway decodes a path before routing it, so a request for the account `a/b` or `a?b` would act on account `a`.
    """
    key_sql = build_account_key_sql(relation, section)
    pattern = quote_literal(r"[/?#%]|^\s|\s$")
    query = f'select {key_sql}::text from {relation.sql_name} where {key_sql}::text collate "C" ~ {pattern} limit 1'
    for (account_id,) in session.query_rows(query, "account.key"):
        yield Diagnostic(
            "account.key",
            f"the id {account_id!r} contains one of / ? # %, or leading or trailing whitespace, "
            "so the API cannot address it. Use a key without these characters, through a view if necessary.",
        )
