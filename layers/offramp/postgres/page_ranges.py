"""Splitting a table's rows into ranges by their physical location.

Unlike key ranges, these need no sort, and reading all of them touches each page once. An update moves a row, so they
are valid only within one snapshot.
"""

import math
from dataclasses import dataclass
from typing import Any

from offramp.catalog.quoting import quote_literal
from offramp.catalog.schema import Relation
from offramp.common.sizing import ZERO_SIZE, DataSize
from offramp.postgres.ranges import KeyRanges, SortKey
from offramp.postgres.selection import Selection, identify_invalid_field
from offramp.postgres.session import Session
from offramp.postgres.size_estimation import build_total_size_sql

# A page of 8 kB holds at most 291 rows, so such a range has fewer than 10,000.
_MIN_PAGES_PER_RANGE = 32
_MAX_RANGE_COUNT = 50_000
# From this share of a table on, skipping the other rows costs less than using an index.
_SEQUENTIAL_SHARE = 0.15


@dataclass(frozen=True)
class PageScan:
    selection: Selection
    table_oid: int
    location_sql: str
    page_count: int
    is_sequential: bool  # `selection` is cheapest to read by scanning the whole table, and no other table
    has_join: bool  # the database evaluates the scope with a join or a subquery

    def split_into_ranges(self, session: Session, row_size_sql: str) -> KeyRanges:
        """Return ranges that cover the table, with their exact row counts, in one scan."""
        pages_per_range = max(_MIN_PAGES_PER_RANGE, math.ceil(self.page_count / _MAX_RANGE_COUNT))
        starts = [f"({page},0)" for page in range(0, self.page_count, pages_per_range)]
        size_sql = f"count(*), {build_total_size_sql(row_size_sql)}"
        if self.is_sequential:
            # A scan for each range costs a third of a GROUP BY, but would repeat any join or index scan.
            stops = [*starts[1:], f"({self.page_count},0)"]
            condition = f"{self.location_sql} >= offramp_start and {self.location_sql} < offramp_stop"
            query = (
                f"select offramp_number, size.* from unnest({_format_array(starts)}, {_format_array(stops)}) "
                "with ordinality offramp_range(offramp_start, offramp_stop, offramp_number), "
                f"lateral (select {size_sql} {self.selection.build_from_clause(condition)}) size"
            )
        else:
            number_sql = f"width_bucket({self.location_sql}, {_format_array(starts)})"
            query = f"select {number_sql}, {size_sql} {self.selection.build_from_clause()} group by 1"
        with identify_invalid_field(session, self.selection, "true"):
            rows = sorted(row for row in session.query_rows(query, self.selection.subject) if row[1])
        return KeyRanges(
            SortKey([self.location_sql]),
            bounds=[f"'{starts[number - 1]}'::tid" for number, *_ in rows[1:]],
            sizes=[DataSize(row_count, byte_count) for _, row_count, byte_count in rows] or [ZERO_SIZE],
        )


def plan_page_scan(session: Session, selection: Selection, relation: Relation) -> PageScan | None:
    """Return how to split `selection` by pages, or None if that is impossible or an index serves key ranges better."""
    if relation.kind not in ("table", "materialized") or relation.descendants or relation.query:
        return None
    # Reading ctid needs a grant on the table, not only on its columns.
    rows = session.query_metadata(
        "select c.oid, pg_relation_size(c.oid) / current_setting('block_size')::int, c.reltuples from pg_class c "
        f"join pg_am a on a.oid = c.relam where c.oid = {quote_literal(relation.sql_name)}::regclass "
        "and a.amname = 'heap' and has_table_privilege(c.oid, 'select')",
        selection.subject,
    )
    table_oid, page_count, table_row_count = rows[0] if rows else (0, 0, 0)
    if not page_count:
        return None
    location_sql = relation.qualify_column("ctid")
    query = f"explain (format json) select {location_sql} {selection.build_from_clause()}"
    [([explanation],)] = session.query_metadata(query, selection.subject)
    plan = explanation["Plan"]
    has_join = _has_join(plan)
    has_large_share = plan["Plan Rows"] >= _SEQUENTIAL_SHARE * table_row_count > 0
    is_sequential = not has_join and (plan["Node Type"] == "Seq Scan" or has_large_share)
    if not (is_sequential or has_join) and _has_index_for_key_ranges(relation):
        return None
    return PageScan(selection, table_oid, location_sql, page_count, is_sequential, has_join)


def _has_join(plan_node: dict[str, Any]) -> bool:
    """A subquery for a single value, such as the account's internal id, is not a join."""
    children = [child for child in plan_node.get("Plans", ()) if child["Parent Relationship"] != "InitPlan"]
    return any(child["Parent Relationship"] in ("Inner", "SubPlan") or _has_join(child) for child in children)


def _has_index_for_key_ranges(relation: Relation) -> bool:
    """Return whether an index has another column, which is usually the account, before a part of the primary key."""
    return any(index.columns[1] in relation.primary_key for index in relation.indexes if len(index.columns) > 1)


def _format_array(locations: list[str]) -> str:
    return "'{" + ",".join(f'"{location}"' for location in locations) + "}'::tid[]"
