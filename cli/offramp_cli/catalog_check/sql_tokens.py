"""SQL as a tree of tokens. Unlike a syntax tree, it reproduces each fragment's source text exactly."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sqlglot import TokenType, tokenize

_CLOSING_KEYWORDS = {"(": ")", "[": "]", "case": "end"}


@dataclass
class Node:
    """A token, or a group: the tokens in parentheses, in brackets or in a CASE expression."""

    source: str = field(repr=False)
    start_index: int
    end_index: int
    keyword: str  # the lower-case source text, or "" after a dot; for a group, that of its first token
    name: str  # the identifier that the token denotes, if it is one
    children: list["Node"] = field(default_factory=list)


def parse_nodes(sql: str) -> list[Node]:
    """Return the top-level nodes of `sql`."""
    open_groups = [Node(sql, 0, len(sql), "", "")]
    is_after_dot = False
    for token in tokenize(sql, read="postgres"):
        text = " ".join(sql[token.start : token.end + 1].lower().split())
        name = token.text if token.token_type is TokenType.IDENTIFIER else text
        node = Node(sql, token.start, token.end + 1, "" if is_after_dot else text, name)
        is_after_dot = token.token_type is TokenType.DOT
        if node.keyword == _CLOSING_KEYWORDS.get(open_groups[-1].keyword):
            open_groups.pop().end_index = node.end_index
        else:
            open_groups[-1].children.append(node)
            if node.keyword in _CLOSING_KEYWORDS:
                open_groups.append(node)
    return open_groups[0].children


def get_text(nodes: Sequence[Node]) -> str:
    return nodes[0].source[nodes[0].start_index : nodes[-1].end_index] if nodes else ""


def strip_parentheses(nodes: list[Node]) -> list[Node]:
    while len(nodes) == 1 and nodes[0].keyword == "(":
        nodes = nodes[0].children
    return nodes


def split_nodes(nodes: list[Node], separator: str) -> list[list[Node]]:
    """Split `nodes` at each `separator` keyword. The AND of a BETWEEN does not separate."""
    parts: list[list[Node]] = [[]]
    is_in_between = False
    for node in nodes:
        if node.keyword == separator and not is_in_between:
            parts.append([])
        else:
            parts[-1].append(node)
            is_in_between = node.keyword == "between" or (is_in_between and node.keyword != "and")
    return parts


def iter_dotted_names(nodes: list[Node]) -> Iterator[tuple[str, ...]]:
    """Yield each name in `nodes` at any depth, with its qualifiers: `("t", "id")` for `t.id`."""
    names: list[list[str]] = []
    for node in nodes:
        if not node.keyword:
            names[-1].append(node.name)
        elif node.keyword != ".":
            names.append([node.name])
        yield from iter_dotted_names(node.children)
    yield from map(tuple, names)
