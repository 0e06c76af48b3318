"""Detecting view columns whose values can differ between two scans of one snapshot."""

import re
from collections.abc import Iterator
from typing import Any

from offramp.catalog.quoting import quote_literal
from offramp.postgres.selection import Selection
from offramp.postgres.session import Session

# As EXPLAIN prints them. A window function can order equal rows differently in each scan.
_UNREPEATABLE_KEYWORD = re.compile(r"\b(OVER|CURRENT_DATE|CURRENT_TIME(STAMP)?|LOCALTIME(STAMP)?)\b")
_FUNCTION_NAME = re.compile(r'(\w+)\(|"([^"]+)"\(')


def is_repeatable(session: Session, selection: Selection, sql: str) -> bool:
    """Return whether `sql` has the same value for a row of `selection` in every transaction of one snapshot.

    It can wrongly return False. The query plan shows the expressions behind nested views, without most unused columns.
    """
    query = f"explain (verbose, costs off, format json) select {sql} from {selection.source}"
    [([explanation],)] = session.query_rows(query, selection.subject)
    outputs = " ".join(_iter_outputs(explanation["Plan"]))
    if _UNREPEATABLE_KEYWORD.search(outputs):
        return False
    names = ", ".join(quote_literal(name or quoted_name) for name, quoted_name in _FUNCTION_NAME.findall(outputs))
    return not names or not session.query_metadata(
        f"select 1 from pg_proc where proname in ({names}) and provolatile <> 'i'", selection.subject
    )


def select_repeatable_columns(session: Session, selection: Selection, columns_sql: list[str]) -> list[str]:
    """Return those of `columns_sql` that have the same values in every scan of `selection`."""
    if repeatable_sql := [sql for sql in columns_sql if is_repeatable(session, selection, sql)]:
        return repeatable_sql
    # A volatile column is in every query plan of its view, even if it is not selected. So compare two scans.
    checksums = ", ".join(f'sum(hashtextextended({sql}::text collate "C", 0))' for sql in columns_sql)
    query = f"select {checksums} {selection.build_from_clause()}"
    [first_row], [second_row] = (session.query_rows(query, selection.subject) for _ in range(2))
    return [sql for sql, first, second in zip(columns_sql, first_row, second_row, strict=True) if first == second]


def _iter_outputs(node: dict[str, Any]) -> Iterator[str]:
    yield from node.get("Output", ())
    for child in node.get("Plans", ()):
        yield from _iter_outputs(child)
