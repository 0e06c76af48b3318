"""SQL that evaluates the catalog's queries for all accounts at once."""

import psycopg

from offramp.catalog.placeholder import split_at_placeholders
from offramp.catalog.schema import Relation
from offramp.errors import OfframpError
from offramp.postgres.session import Session
from offramp_cli.catalog_check.decorrelation import ACCOUNT_ALIAS, rewrite_as_joins

ACCOUNTS_CTE_NAME = '"offramp accounts"'
ACCOUNT_ID_COLUMN = '"offramp id"'


def build_accounts_cte(relation: Relation, key_sql: str) -> str:
    """Return the definition of `ACCOUNTS_CTE_NAME`. Like a literal, its id has the default collation."""
    return (
        f'{ACCOUNTS_CTE_NAME} as materialized (select {key_sql}::text collate "default" as {ACCOUNT_ID_COLUMN} '
        f"from {relation.sql_name} where {key_sql} is not null)"
    )


def bind_account_column(session: Session, sql: str, query_prefix: str = "") -> str:
    """Replace each `:account` in `sql` with the id column of `ACCOUNT_ALIAS`. `query_prefix + sql` is a valid query.

    An export binds an untyped literal, so the column is cast to the type that PostgreSQL infers at each position.
    """
    fragments = split_at_placeholders(sql)
    bound_sql = fragments[0]
    for index in range(1, len(fragments)):
        parameterized_sql = f"{' null '.join(fragments[:index])} $1 {' null '.join(fragments[index:])}"
        type_name = _infer_parameter_type(session, query_prefix + parameterized_sql)
        bound_sql += f" ({ACCOUNT_ALIAS}.{ACCOUNT_ID_COLUMN}::{type_name}) {fragments[index]}"
    return bound_sql


def build_owners_query(bound_query: str, column_list: str) -> str:
    """Return a query of `account` and `column_list`: the rows of `bound_query` for each account, with duplicates.

    Rows that every account gets are returned for only two of them.
    """
    return " union all ".join(
        f'select {ACCOUNT_ALIAS}.{ACCOUNT_ID_COLUMN} collate "C" as account, result.* '
        f"from (table {ACCOUNTS_CTE_NAME}{'' if ACCOUNT_ALIAS in query else ' limit 2'}) as {ACCOUNT_ALIAS}, "
        f"lateral ({query}) as result({column_list})"
        for query in rewrite_as_joins(bound_query)
    )


def _infer_parameter_type(session: Session, query: str) -> str:
    """Return the type of `$1` in `query`, or text where any type is valid, as in `concat($1)`."""
    type_query = f"select format_type(pg_typeof($1), -1) from (select) single_row left join ({query}\n) result on false"
    cursor = psycopg.RawCursor(session.connection)
    try:
        [(type_name,)] = session.run_read(lambda: cursor.execute(type_query.encode(), [None]).fetchall(), ":account")
    except OfframpError as error:
        if error.is_retryable:
            raise
        return "text"
    return str(type_name)
