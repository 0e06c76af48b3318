"""Parsing SQL, and accessors for the parts of a syntax tree that sqlglot represents in several ways."""

from functools import lru_cache
from typing import Any, ClassVar

import sqlglot
from sqlglot import TokenType, exp
from sqlglot.dialects.postgres import Postgres
from sqlglot.errors import ParseError, TokenError

_AGGREGATES = frozenset(
    """any_value array_agg avg bit_and bit_or bit_xor bool_and bool_or corr count covar_pop covar_samp every
    json_object_agg jsonb_agg jsonb_object_agg max min range_agg range_intersect_agg stddev stddev_pop stddev_samp sum
    var_pop var_samp variance xmlagg""".split()  # noqa: SIM905
)


class UnsafeSqlError(Exception):
    """SQL that is malformed, unsafe or impossible to analyze. The message includes the remedy."""


class InvalidSqlError(UnsafeSqlError):
    """SQL that cannot be parsed."""


class _Dialect(Postgres):
    class Parser(Postgres.Parser):  # type: ignore[misc,valid-type]
        # sqlglot knows the functions of other databases, and would take a vendor's function for one of those.
        FUNCTIONS: ClassVar[dict[str, Any]] = {}
        # In an argument, -> is the JSON operator.
        LAMBDAS: ClassVar[dict[TokenType, Any]] = {TokenType.FARROW: Postgres.Parser.LAMBDAS[TokenType.FARROW]}


@lru_cache(maxsize=4096)
def parse_sql(sql: str) -> exp.Expr:
    """Return the syntax tree of `sql`, which must not be modified. Raises InvalidSqlError."""
    try:
        statements = sqlglot.parse(sql, read=_Dialect)
    except ParseError as error:
        token = error.errors[0].get("highlight") if error.errors else None
        raise InvalidSqlError(f'is not valid SQL near "{token}"' if token else "is not valid SQL") from None
    except TokenError:
        raise InvalidSqlError("is not valid SQL: a quote or comment is unterminated") from None
    except RecursionError:
        raise InvalidSqlError("is not valid SQL: it is nested too deeply") from None
    trees = [tree for tree in statements if tree and not isinstance(tree, exp.Semicolon)]
    if len(trees) != 1:
        raise InvalidSqlError("must be a single SQL expression or query, without semicolons")
    return trees[0]


def has_account_placeholder(node: exp.Expr) -> bool:
    return any(placeholder.name.lower() == "account" for placeholder in node.find_all(exp.Placeholder))


def is_query(node: exp.Expr | None) -> bool:
    return isinstance(node, exp.Select | exp.SetOperation)


def get_identifier(node: exp.Expr | str | None) -> str:
    """Return the name that PostgreSQL reads in `node`: folded to lower case unless it is quoted."""
    if isinstance(node, exp.TableAlias | exp.ColumnDef):
        return get_identifier(node.this)
    if isinstance(node, exp.Identifier) and node.quoted:
        return node.name
    return (node.name if isinstance(node, exp.Expr) else node or "").lower()


def get_function_name(node: exp.Expr) -> str | None:
    """Return the unqualified name of the function that `node` calls, or None if it is not a call."""
    if isinstance(node, exp.Dot):
        node = node.expression
    return get_identifier(node.this) if isinstance(node, exp.Anonymous) else None


def get_output_name(node: exp.Expr) -> str:
    """Return the column name that PostgreSQL gives the select-list item `node`."""
    if isinstance(node, exp.Alias):
        return get_identifier(node.args["alias"])
    if isinstance(node, exp.Paren | exp.Cast | exp.Window | exp.Filter | exp.Subquery):
        return get_output_name(node.this)
    if isinstance(node, exp.Select) and node.expressions:
        return get_output_name(node.expressions[0])
    return get_identifier(node.this) if isinstance(node, exp.Column) else get_function_name(node) or "?column?"


def is_aggregate(node: exp.Expr) -> bool:
    return isinstance(node, exp.AggFunc | exp.JSONArrayAgg | exp.WithinGroup) or get_function_name(node) in _AGGREGATES


def is_never_empty(select: exp.Select) -> bool:
    """Return whether `select` can return a row although its FROM and WHERE clauses match none."""
    if group := select.args.get("group"):
        return group.find(exp.Rollup, exp.Cube, exp.GroupingSets, exp.Tuple) is not None
    return bool(select.args.get("having")) or any(
        is_aggregate(node) and not isinstance(node.parent, exp.Window)
        for value in select.expressions
        for node in value.walk(prune=is_query)
    )


def strip_wrappers(node: exp.Expr) -> exp.Expr:
    """Return `node` without its alias, parentheses, and the casts that keep distinct values distinct."""
    while isinstance(node, exp.Alias | exp.Paren | exp.Where) or (
        isinstance(node, exp.Cast) and not _is_lossy_cast(node)
    ):
        node = node.this
    return node


def _is_lossy_cast(cast: exp.Cast) -> bool:
    if not isinstance(cast.to, exp.DataType):
        return False
    has_length = any(isinstance(parameter, exp.DataTypeParam) for parameter in cast.to.expressions)
    return has_length or cast.to.is_type("date", "time", "boolean", "char", "real") or "citext" in cast.to.sql().lower()
