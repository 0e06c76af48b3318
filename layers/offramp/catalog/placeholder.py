"""The `:account` placeholder."""

from functools import lru_cache
from itertools import pairwise

from offramp.catalog.quoting import quote_literal


def bind_account(sql: str, account: str) -> str:
    """Replace each `:account` in `sql` with `account` as a literal. Strings and comments in `sql` are unchanged."""
    return bind_account_sql(sql, quote_literal(account))


def bind_account_sql(sql: str, account_sql: str) -> str:
    """Replace each `:account` in `sql` with the SQL expression `account_sql`."""
    return f" {account_sql} ".join(split_at_placeholders(sql))


@lru_cache(maxsize=4096)
def split_at_placeholders(sql: str) -> tuple[str, ...]:
    if ":" not in sql:
        return (sql,)
    # Imported late: the import takes 0.1 seconds, and the Lambda functions that build files never need it.
    from sqlglot import TokenType, tokenize

    fragments, start_offset = [], 0
    for token, next_token in pairwise(tokenize(sql, read="postgres")):
        if token.token_type is TokenType.COLON and sql[token.start : next_token.end + 1].lower() == ":account":
            fragments.append(sql[start_offset : token.start])
            start_offset = next_token.end + 1
    return (*fragments, sql[start_offset:])
