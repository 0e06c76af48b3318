"""Account lookups in the vendor's database."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

from offramp.catalog.model import AccountSection, Catalog
from offramp.catalog.names import find_name
from offramp.catalog.placeholder import bind_account
from offramp.catalog.quoting import parenthesize_sql, quote_literal
from offramp.catalog.schema import Relation
from offramp.errors import Code, OfframpError
from offramp.postgres.errors import InvalidValueError
from offramp.postgres.resolution import find_account_relation
from offramp.postgres.session import Session
from offramp.postgres.types import query_value_types

MAX_ACCOUNT_ID_BYTES = 200
_GENERATED_KEY_TYPES = ("smallint", "integer", "bigint", "uuid")


@dataclass(frozen=True)
class Account:
    id: str  # in the database's canonical text form, so that 05 and 5 are the same account
    exists: bool = True
    plan: str | None = None
    region: str | None = None
    closed_at: datetime | None = None
    has_reusable_id: bool = False
    identity_query: str | None = None  # selects `account.identity` as text, if the catalog has it
    is_reassigned: bool = False  # `exists` is False because the id has passed to another customer

    @property
    def not_found_error(self) -> OfframpError:
        if self.is_reassigned:
            message = f"The account that had the id {self.id!r} was renamed or deleted. Ask its admin for new access."
            return OfframpError(Code.ACCOUNT_NOT_FOUND, message)
        return OfframpError(Code.ACCOUNT_NOT_FOUND, f"The database has no account {self.id!r}. Check the id.")

    def require_exists(self) -> Self:
        """Return self, or raise ACCOUNT_NOT_FOUND."""
        if not self.exists:
            raise self.not_found_error
        return self


def find_account(session: Session, catalog: Catalog, account_id: str, relation: Relation | None = None) -> Account:
    """Look up `account_id`. Without a row, the result still has an id, so that the account's records can be deleted.

    `relation` is the account table, if the caller has already read its definition.
    """
    _validate_account_id(account_id)
    return _query_account(session, catalog, account_id, relation)


def find_account_by_untrimmed_id(session: Session, catalog: Catalog, untrimmed_id: str) -> Account:
    """Look up a command-line id. Surrounding whitespace is ignored, unless an account has exactly `untrimmed_id`."""
    trimmed_id = untrimmed_id.strip()
    _validate_account_id(trimmed_id)
    account = _query_account(session, catalog, untrimmed_id)
    return account if account.exists or trimmed_id == untrimmed_id else _query_account(session, catalog, trimmed_id)


def build_account_key_sql(relation: Relation, section: AccountSection) -> str:
    """Return the qualified id column of the account table. If it does not exist, the query that uses it fails."""
    return relation.qualify_column(find_name(section.key, relation.columns) or section.key)


def is_identity_required(key_type: str) -> bool:
    """Return whether an id of the SQL type `key_type` can be chosen, and so can pass to another customer."""
    return key_type not in _GENERATED_KEY_TYPES


def has_reusable_ids(relation: Relation, section: AccountSection) -> bool:
    """Return whether the key of the account table `relation` requires `account.identity`."""
    key_column = relation.columns.get(find_name(section.key, relation.columns) or "")
    return key_column is not None and is_identity_required(key_column.type)


def list_unaddressable_ids(session: Session, section: AccountSection, substring: str) -> list[str]:
    """Return the account ids that contain `substring` and one of / ? #. No index serves this query."""
    relation = find_account_relation(session, section)
    id_sql = f'{build_account_key_sql(relation, section)}::text collate "C"'
    condition = f"strpos({id_sql}, {quote_literal(substring)}) > 0 and {id_sql} ~ '[/?#]'"
    rows = session.query_rows(f"select {id_sql} from {relation.sql_name} where {condition}", "account.key")
    return [account_id for (account_id,) in rows]


def _validate_account_id(account_id: str) -> None:
    is_printable = account_id == account_id.strip() and account_id.isprintable()
    if not (is_printable and 0 < len(account_id.encode()) <= MAX_ACCOUNT_ID_BYTES):
        raise OfframpError(
            Code.INVALID_REQUEST,
            f"An account id is 1 to {MAX_ACCOUNT_ID_BYTES} bytes of printable text, with no white space at either end.",
        )


def _query_account(session: Session, catalog: Catalog, account_id: str, relation: Relation | None = None) -> Account:
    section = catalog.account
    relation = relation or find_account_relation(session, section)
    key_sql = build_account_key_sql(relation, section)
    from_clause = f"from {relation.sql_name} where {key_sql} = {quote_literal(account_id)}"
    try:
        session.query_result_types(f"select {from_clause}", "account.key")
    except InvalidValueError:
        return Account(account_id, exists=False)
    plan_sql, region_sql, closed_at_sql = (
        parenthesize_sql(bind_account(sql or "null", account_id))
        for sql in (section.plan, section.region, section.closed_at)
    )
    if section.closed_at:
        [closed_at_type], _ = query_value_types(
            session, {"closed_at": closed_at_sql}, relation.sql_name, "account", catalog.database.timezone
        )
        closed_at_sql = closed_at_type.build_select_expression(closed_at_sql)
    rows = session.query_rows(
        f"select coalesce(matched.key, {quote_literal(account_id)})::text, matched.key is not null, plan, region, "
        "case when closed_at < 'infinity' then greatest(closed_at, '1970-01-01') end from (select) single_row "
        f"left join (select {key_sql} as key, {plan_sql}::text as plan, {region_sql}::text as region, "
        f"{closed_at_sql}::timestamptz as closed_at {from_clause} limit 2) matched on true",
        "account",
    )
    if len(rows) > 1:
        raise OfframpError(Code.CATALOG_INVALID, f"account.key: {section.key} is not unique in {relation.name}.")
    account = replace(Account(*rows[0]), has_reusable_id=has_reusable_ids(relation, section))
    if section.identity is None:
        return account
    identity_sql = parenthesize_sql(bind_account(section.identity, account.id))
    query = f"select {identity_sql}::text from {relation.sql_name} where {key_sql} = {quote_literal(account.id)}"
    return replace(account, identity_query=query)


def query_distinct_values(session: Session, query: str, account: str, subject: str) -> list[str]:
    """Return the sorted distinct non-null values of the catalog's single-column `query`, bound to `account`."""
    source = f"{parenthesize_sql(bind_account(query, account))} as result"
    if (column_count := len(session.query_result_types(f"select * from {source}", subject))) != 1:
        raise OfframpError(
            Code.CATALOG_INVALID, f"{subject}: the query returns {column_count} columns. Select exactly one."
        )
    rows = session.query_rows(
        f"select distinct value::text from {source}(value) where value is not null order by 1", subject
    )
    return [value for (value,) in rows]
