"""Quoting of identifiers, values and fragments for generated SQL."""

from functools import lru_cache

from psycopg import sql


def quote_identifier(*parts: str) -> str:
    return sql.Identifier(*parts).as_string()


@lru_cache(maxsize=1024)  # the planner quotes the same apps and days for thousands of files
def quote_literal(value: str) -> str:
    """Return `value` as an untyped literal, which PostgreSQL coerces to the type that it is compared with."""
    return sql.Literal(value).as_string()


def parenthesize_sql(fragment: str) -> str:
    """Wrap `fragment` in parentheses. The newline ends a trailing `--` comment, which would hide the SQL after it."""
    return f"({fragment}\n)"
