"""Rewrite a query on one account into joins, so that PostgreSQL can evaluate it for all accounts in one pass.

With a column in place of `:account`, PostgreSQL executes a subquery that refers to it once for each pair of an account
and a row, and it cannot use a hash join for an OR. So each such subquery becomes a lateral join, which the planner
flattens, and each side of an OR or a UNION becomes a query of its own. Together the resulting queries return the same
set of rows as the original, possibly with duplicates. SQL of any other form is left unchanged.
"""

import math
from dataclasses import dataclass
from itertools import product

from offramp_cli.catalog_check.sql_tokens import Node, get_text, parse_nodes, split_nodes, strip_parentheses

ACCOUNT_ALIAS = '"offramp account"'

_MAX_ALTERNATIVES = 64
_QUERY_KEYWORDS = {"select", "with", "values", "table"}
# With these clauses, duplicate input rows can change the result.
_UNSUPPORTED_CLAUSES = {"with", "intersect", "except", "group by", "having", "window", "limit", "offset", "fetch"}
# The operators that bind no more tightly than IN.
_LOW_PRECEDENCE_OPERATORS = {"not", "is", "isnull", "notnull", "between", "in", "like", "ilike", "similar to"}
_LOW_PRECEDENCE_OPERATORS |= {"=", "<", ">", "<=", ">=", "<>", "!="}


@dataclass(frozen=True)
class _Alternative:
    lateral_joins: str = ""  # each begins with a comma
    condition: str = "true"


def rewrite_as_joins(query: str) -> list[str]:
    """Return queries whose union equals `query`, which refers to the account through `ACCOUNT_ALIAS`.

    Only the first has the column names of `query`.
    """
    return _expand_query(parse_nodes(query))


def _expand_query(nodes: list[Node], *, can_rename_columns: bool = True) -> list[str]:
    nodes = strip_parentheses(nodes)
    text, keywords = get_text(nodes), [node.keyword for node in nodes]
    if ACCOUNT_ALIAS not in text or not _UNSUPPORTED_CLAUSES.isdisjoint(keywords):
        return [text]
    if "order by" in keywords:
        nodes = nodes[: keywords.index("order by")]
    if "union" in keywords:
        branches = (branch[branch[0].keyword in ("all", "distinct") :] for branch in split_nodes(nodes, "union"))
        return [query for branch in branches for query in _expand_query(branch)] if can_rename_columns else [text]
    return _expand_select(nodes) or [text]


def _expand_select(nodes: list[Node]) -> list[str] | None:
    head, *where_clauses = split_nodes(nodes, "where")
    select_clause, *from_clauses = split_nodes(head, "from")
    if len(from_clauses) != 1 or select_clause[0].keyword != "select":
        return None
    select_list = select_clause[2:] if get_text(select_clause[1:2]).lower() == "distinct" else select_clause[1:]
    if any(node.children or node.keyword == "over" for node in select_list):
        return None  # it can have an aggregate or a window function, or DISTINCT ON
    sources = _expand_from_clause(from_clauses[0])
    alternatives = _expand_condition(where_clauses[0]) if where_clauses else [_Alternative()]
    return [
        f"select {get_text(select_list)} from {source}{alternative.lateral_joins} where {alternative.condition}"
        for source, alternative in product(sources, alternatives)
    ]


def _expand_from_clause(nodes: list[Node]) -> list[str]:
    """Expand the subquery if it is the only item of the FROM clause `nodes`."""
    first_node, *alias = nodes
    if not (_is_query(first_node) and len([node for node in alias if node.keyword != "as"]) == 1):
        return [get_text(nodes)]
    return [f"({query}) {get_text(alias)}" for query in _expand_query([first_node], can_rename_columns=False)]


def _expand_condition(nodes: list[Node]) -> list[_Alternative]:
    """Return the disjunctive normal form of the condition `nodes`, expanding only the parts that use the account."""
    unchanged = [_Alternative(condition=f"({get_text(nodes)})")]
    if ACCOUNT_ALIAS not in get_text(nodes) or (len(nodes) == 1 and _is_query(nodes[0])):
        return unchanged
    if len(nodes) == 1 and nodes[0].keyword == "(":
        return _expand_condition(nodes[0].children)
    if len(disjuncts := split_nodes(nodes, "or")) > 1:
        return [alternative for disjunct in disjuncts for alternative in _expand_condition(disjunct)]
    if len(conjuncts := split_nodes(nodes, "and")) == 1:
        return _expand_predicate(nodes) or unchanged
    factors = [_expand_condition(conjunct) for conjunct in conjuncts]
    if math.prod(map(len, factors)) > _MAX_ALTERNATIVES and sum(len(factor) > 1 for factor in factors) > 1:
        return unchanged
    return [
        _Alternative("".join(part.lateral_joins for part in parts), " and ".join(part.condition for part in parts))
        for parts in product(*factors)
    ]


def _expand_predicate(nodes: list[Node]) -> list[_Alternative] | None:
    """Expand EXISTS, IN and = ANY. Returns None for any other predicate."""
    *prefix, argument = nodes
    keywords = [node.keyword for node in prefix]
    if argument.keyword != "(":
        return None
    if keywords == ["exists"]:
        return _build_semi_joins(argument, _expand_query([argument]))
    is_any = keywords[-2:] == ["=", "any"]
    operand = prefix[: -2 if is_any else -1]
    if not (is_any or keywords[-1:] == ["in"]) or any(node.keyword in _LOW_PRECEDENCE_OPERATORS for node in operand):
        return None
    if is_any and [node.keyword for node in argument.children] == ["array", "("]:
        argument = argument.children[1]
    if _is_query(argument):
        return _build_semi_joins(argument, _expand_query([argument]), operand)
    if is_any:
        is_untyped_literal = get_text(argument.children).endswith("'")
        return (
            None
            if is_untyped_literal
            else _build_semi_joins(argument, [f"select unnest{get_text([argument])}"], operand)
        )
    elements = split_nodes(argument.children, ",")
    return [_Alternative(condition=f"{get_text(operand)} = ({get_text(element)})") for element in elements]


def _build_semi_joins(argument: Node, queries: list[str], operand: list[Node] | None = None) -> list[_Alternative]:
    """Return a join to each of `queries`, on the equality of its columns with `operand`. The joins add no column."""
    suffix = ""
    if operand:
        is_row = operand[-1].keyword == "(" and get_text(operand[:-1]).lower() in ("", "row")
        is_row &= not _is_query(operand[-1])
        column_count = len(split_nodes(strip_parentheses(operand[-1:]), ",")) if is_row else 1
        column_list = ", ".join(f'"offramp value {index}"' for index in range(column_count))
        suffix = f"({column_list}) where {get_text(operand)} = ({column_list})"
    alias = f'"offramp join {argument.start_index}"'
    return [
        _Alternative(f', lateral (select from ({query}) as "offramp subquery"{suffix}) as {alias}') for query in queries
    ]


def _is_query(node: Node) -> bool:
    keywords = [child.keyword for child in strip_parentheses([node])]
    is_set_operation = not {"union", "intersect", "except"}.isdisjoint(keywords)
    return node.keyword == "(" and (not _QUERY_KEYWORDS.isdisjoint(keywords[:1]) or is_set_operation)
