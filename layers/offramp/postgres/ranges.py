"""Splitting rows into ranges by the values of a sort key.

Regardless of later changes to the table, an unchanged row is in exactly one range. OFFSET and physical position cannot
guarantee that after a snapshot is lost.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from offramp.catalog.quoting import quote_literal
from offramp.catalog.schema import Relation
from offramp.common.sizing import ZERO_SIZE, DataSize
from offramp.postgres.selection import Selection
from offramp.postgres.session import Session

SORTABLE_TYPES = {"smallint", "integer", "bigint", "uuid", "date", "text", "character varying"}
SORTABLE_TYPES |= {"timestamp with time zone", "timestamp without time zone"}


@dataclass(frozen=True)
class SortKey:
    expressions: Sequence[str]
    nullable: bool = False  # supported only for a single expression
    # Set if `expressions` has a window function, which WHERE does not allow: the SQL of the row's location, and the
    # FROM and WHERE clauses over which the window is computed.
    window_source: tuple[str, str] | None = None


@dataclass(frozen=True)
class KeyRanges:
    sort_key: SortKey
    bounds: list[str]  # SQL values between adjacent ranges; the first and the last range are unbounded at one end
    sizes: list[DataSize]

    def build_condition(self, span: range) -> str:
        """Return a condition for the ranges whose indexes are in `span`. NULL keys belong to the last range."""
        key_list = ", ".join(self.sort_key.expressions)
        if self.sort_key.window_source is None:
            return self._build_comparisons(f"({key_list})", span)
        location_sql, from_clause = self.sort_key.window_source
        keyed_rows = f"(select {location_sql}, {key_list} {from_clause}) keyed(table_oid, tuple_id, k0, k1)"
        comparisons = self._build_comparisons("(k0, k1)", span)
        return f"({location_sql}) in (select table_oid, tuple_id from {keyed_rows} where {comparisons})"

    def _build_comparisons(self, key_sql: str, span: range) -> str:
        lower_condition = f"{key_sql} >= {self.bounds[span.start - 1]}" if span.start else "true"
        if span.stop < len(self.sizes):
            return f"{lower_condition} and {key_sql} < {self.bounds[span.stop - 1]}"
        return f"({lower_condition} or {key_sql} is null)" if self.sort_key.nullable else lower_condition


def split_into_ranges(
    session: Session,
    selection: Selection,
    sort_key: SortKey,
    row_size_sql: str,
    total_size: DataSize,
    range_size: DataSize,
    condition: str = "true",
) -> KeyRanges:
    """Split the rows of `selection` that match `condition` into ranges of about `range_size`, in one scan.

    `total_size` is the size of all those rows. Rows with an equal `sort_key` are always in the same range.
    """
    aliases = [f"k{index}" for index in range(len(sort_key.expressions))]
    alias_list = ", ".join(aliases)
    select_list = ", ".join(f"{sql} as {alias}" for sql, alias in zip(sort_key.expressions, aliases, strict=True))
    if row_size_sql.isdigit():
        preceding_bytes_sql = f"preceding_rows * {row_size_sql}"
        boundary_condition = f"row_index % {_compute_rows_per_range(range_size, int(row_size_sql))} = 0"
        size_columns = ""
    else:
        preceding_bytes_sql = "(running_size - size)::bigint"
        boundary_condition = (
            f"row_index % {range_size.row_count} = 0"
            f" or div(running_size, {range_size.byte_count}) <> div(running_size - size, {range_size.byte_count})"
        )
        select_list += f", {row_size_sql} as size"
        size_columns = ", size, sum(size) over ordered as running_size"
    key_columns = ", ".join(f"{alias}::text, pg_typeof({alias})::text" for alias in aliases)
    boundary_rows = session.query_rows(
        f"select preceding_rows, {preceding_bytes_sql}, {key_columns} from ("
        f" select {alias_list}, row_number() over ordered - 1 as row_index,"
        f" rank() over ordered - 1 as preceding_rows{size_columns}"
        f" from (select {select_list} {selection.build_from_clause(condition)} offset 0) keyed"
        f" window ordered as (order by {alias_list} rows unbounded preceding)"
        f") numbered where preceding_rows > 0 and k0 is not null and ({boundary_condition}) order by row_index",
        selection.subject,
    )
    # Rows with an equal key have the same `preceding_rows`. The reversed order retains the first of them.
    boundaries_by_row_count = {
        row_count: (DataSize(row_count, byte_count), values_and_types)
        for row_count, byte_count, *values_and_types in reversed(boundary_rows)
    }
    boundaries = [boundaries_by_row_count[row_count] for row_count in sorted(boundaries_by_row_count)]
    offsets = [ZERO_SIZE, *(offset for offset, _ in boundaries), total_size]
    return KeyRanges(
        sort_key,
        bounds=[format_bound(values_and_types) for _, values_and_types in boundaries],
        sizes=[end - start for start, end in pairwise(offsets)],
    )


def iter_sort_keys(relation: Relation, selection: Selection) -> Iterator[SortKey]:
    """Yield sort keys for `relation`, the cheapest first. Later ones are fallbacks for too many equal key values."""
    readable_columns = {name: column for name, column in relation.columns.items() if column.readable}
    for index in relation.indexes:
        if index.unique and all(name in readable_columns and readable_columns[name].not_null for name in index.columns):
            yield SortKey([relation.qualify_column(name) for name in index.columns])
    # With an index, a part need not scan the whole table. Second index columns are preferred, because the first is
    # often the account id, which is equal in all rows.
    indexed_names = [
        name for position in (1, 0) for index in relation.indexes for name in index.columns[position : position + 1]
    ]
    timestamp_names = [name for name, column in readable_columns.items() if column.type.startswith("timestamp")]
    for name in dict.fromkeys([*sorted(indexed_names, key=lambda name: name != "id"), "id", *timestamp_names[:1]]):
        if name in readable_columns and readable_columns[name].type in SORTABLE_TYPES:
            yield SortKey([relation.qualify_column(name)], nullable=not readable_columns[name].not_null)
    row_hash_sql = build_row_hash_sql(relation, selection)
    yield SortKey([row_hash_sql])
    if relation.kind in ("table", "partitioned", "materialized"):
        # Identical rows differ only in their physical location, which VACUUM FULL changes. Numbering them by it keeps
        # the count in each range constant.
        location_sql = f"{relation.qualify_column('tableoid')}, {relation.qualify_column('ctid')}"
        number_sql = f"row_number() over (partition by {row_hash_sql} order by {location_sql})"
        yield SortKey([row_hash_sql, number_sql], window_source=(location_sql, selection.build_from_clause()))


def build_row_hash_sql(relation: Relation, selection: Selection) -> str:
    """Return SQL for a bigint hash of the stored columns that `selection` exports, or else of all readable ones."""
    stored_columns = [relation.qualify_column(name) for name, column in relation.columns.items() if column.readable]
    hashed_columns = [column.sql for column in selection.columns if column.sql in stored_columns] or stored_columns
    return f'hashtextextended(row({", ".join(hashed_columns)})::text collate "C", 0)'


def _compute_rows_per_range(range_size: DataSize, bytes_per_row: int) -> int:
    return max(1, min(range_size.row_count, range_size.byte_count // bytes_per_row))


def format_bound(values_and_types: Sequence[str]) -> str:
    """Return a SQL row value. `values_and_types` alternates between a value's text and its type name."""
    # A cast to character or bit without a length would truncate the value to length 1.
    literals = (
        quote_literal(text) if type_name.startswith(("character", "bit")) else f"{quote_literal(text)}::{type_name}"
        for text, type_name in zip(values_and_types[::2], values_and_types[1::2], strict=True)
    )
    return f"({', '.join(literals)})"
