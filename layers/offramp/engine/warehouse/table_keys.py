"""Chooses the column by which a table is split into ranges, and builds the SQL for those ranges.

The choice affects only how many files a change rewrites. The best key puts new rows into the last range.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from offramp.catalog.names import flatten_name
from offramp.catalog.quoting import quote_literal
from offramp.catalog.resolver import ExportedTable
from offramp.common.sizing import ZERO_SIZE
from offramp.engine.warehouse.table_ledger import RangeKey
from offramp.postgres.ranges import SORTABLE_TYPES, KeyRanges, SortKey, build_row_hash_sql, format_bound, iter_sort_keys
from offramp.postgres.repeatability import is_repeatable
from offramp.postgres.selection import Selection
from offramp.postgres.session import Session
from offramp.postgres.size_estimation import SAMPLE_ROW_COUNT

ROW_HASH_KEY = RangeKey(column_name=None, type="bigint")

_INTEGER_TYPES = ("smallint", "integer", "bigint")
_TIME_TYPES = ("timestamp", "date")
_TEXT_TYPES = ("text", "character varying")
_CREATION_TIME_NAME = re.compile(
    r"(date|time)?(created?|creation|inserted|joined)(at|on|time|date|timestamp|ts)?(utc)?"
)
_SUBQUERY = re.compile(r"\bselect\b", re.IGNORECASE)
# Rejecting a column for its duplicate values costs two scans.
_MAX_COLUMNS_TRIED = 5
_MIN_ORDERED_CORRELATION = 0.5


@dataclass(frozen=True)
class RangeSql:
    """The SQL for the ranges that `bounds` separate. `bounds` are values as text, and empty for a single range."""

    sort_key: SortKey
    type: str
    bounds: Sequence[str]

    def build_index_expression(self) -> str:
        """Return SQL for the index of a row's range."""
        if not self.bounds:
            return "0"
        bound_list = ", ".join(map(quote_literal, self.bounds))
        index_sql = f"width_bucket({self.sort_key.expressions[0]}, array[{bound_list}]::{self.type}[])"
        return f"coalesce({index_sql}, {len(self.bounds)})" if self.sort_key.nullable else index_sql

    def build_condition(self, range_indexes: Sequence[int]) -> str:
        """Return a condition for the ranges at `range_indexes`, which are in ascending order."""
        if len(range_indexes) > len(self.bounds):
            return "true"
        bounds = [format_bound([bound, self.type]) for bound in self.bounds]
        key_ranges = KeyRanges(self.sort_key, bounds, [ZERO_SIZE] * (len(bounds) + 1))
        spans = [list(span) for _, span in groupby(enumerate(range_indexes), lambda pair: pair[1] - pair[0])]
        return " or ".join(key_ranges.build_condition(range(span[0][1], span[-1][1] + 1)) for span in spans)


@dataclass(frozen=True)
class TableKeys:
    """The keys of one table. Only exported columns qualify, because the ledger stores their values."""

    table: ExportedTable
    selection: Selection

    def is_valid(self, key: RangeKey | None) -> bool:
        return key == ROW_HASH_KEY or key in self._list_column_keys().values()

    def has_ascending_bounds(self, session: Session, key: RangeKey, bounds: Sequence[str]) -> bool:
        """Return whether the stored `bounds` are still in strictly ascending order. Otherwise their ranges overlap.

        Text is reordered by another collation, by an upgrade of its library, or by a move to another database.
        """
        if key.column_name is None or key.type not in _TEXT_TYPES:
            return True
        column_sql = self.table.relation.qualify_column(key.column_name)
        # This NULL gives the comparison the column's collation.
        null_sql = f"(select {column_sql} from {self.selection.source} limit 0)"
        return not session.query_rows(
            f"select 1 from (select array[{', '.join(map(quote_literal, bounds))}]) stored(bounds), "
            f"generate_subscripts(bounds, 1) n where coalesce({null_sql}, bounds[n]) >= bounds[n + 1]",
            self.selection.subject,
        )

    def is_repeatable(self, session: Session, key: RangeKey | None) -> bool:
        """Return whether each scan puts a row into the same range. A view can compute `key` with row_number()."""
        key_sql = self.build_range_sql(key, []).sort_key.expressions[0]
        return self.table.relation.kind != "view" or is_repeatable(session, self.selection, key_sql)

    def is_indexed(self, key: RangeKey | None) -> bool:
        """Return whether a range of `key` can be read at a cost that does not depend on the other ranges.

        A subquery in the scope is usually evaluated whole for each range, whatever indexes there are.
        """
        relation = self.table.relation
        if key is None or key.column_name is None or not relation.columns[key.column_name].not_null:
            return False
        return not _SUBQUERY.search(self.table.scope) and any(
            not index.partial and self._remove_account_columns(index.columns)[:1] == [key.column_name]
            for index in relation.indexes
        )

    def build_range_sql(self, key: RangeKey | None, bounds: Sequence[str]) -> RangeSql:
        relation = self.table.relation
        if key is None or key.column_name is None:
            return RangeSql(SortKey([build_row_hash_sql(relation, self.selection)]), ROW_HASH_KEY.type, bounds)
        nullable = not relation.columns[key.column_name].not_null or relation.kind == "foreign"
        return RangeSql(SortKey([relation.qualify_column(key.column_name)], nullable), key.type, bounds)

    def iter_keys(self, session: Session) -> Iterator[RangeKey]:
        """Yield the keys to try, the best first. The last one is ROW_HASH_KEY."""
        relation, keys = self.table.relation, self._list_column_keys()
        names = self._remove_account_columns(keys)
        unique_columns = [self._remove_account_columns(index.columns) for index in relation.indexes if index.unique]
        id_names = [*(columns[0] for columns in unique_columns if len(columns) == 1), "id"]
        serial_names = [name for name in id_names if name in names and keys[name].type in _INTEGER_TYPES]
        time_names = [
            name
            for name in names
            if keys[name].type.startswith("timestamp") and _CREATION_TIME_NAME.fullmatch(flatten_name(name))
        ]
        if serial_names and time_names and self._is_random(session, serial_names[0], time_names[0]):
            serial_names = []
        # A time that every row has, such as sent_at or day, usually increases too. Other keys usually do not.
        time_names += [
            name for name in names if keys[name].type.startswith(_TIME_TYPES) and relation.columns[name].not_null
        ][:1]
        sort_expressions = [sql for key in iter_sort_keys(relation, self.selection) for sql in key.expressions]
        names_by_sql = {relation.qualify_column(name): name for name in names}
        sort_names = [names_by_sql[sql] for sql in sort_expressions if sql in names_by_sql]
        # Comparing text is slow, and few text columns are in any order.
        other_names = sorted(names, key=lambda name: keys[name].type in _TEXT_TYPES)
        for name in [*dict.fromkeys([*serial_names[:1], *time_names, *sort_names, *other_names])][:_MAX_COLUMNS_TRIED]:
            yield keys[name]
        yield ROW_HASH_KEY

    def _remove_account_columns(self, names: Iterable[str]) -> list[str]:
        """Return `names` without the columns that appear to be equal in all of the account's rows."""
        return [name for name in names if not re.search(rf'\b{re.escape(name)}"?\s*=\s*:account', self.table.scope)]

    def _list_column_keys(self) -> dict[str, RangeKey]:
        columns = [self.table.relation.columns[field.name] for field in self.table.fields if not field.sql_key]
        return {
            column.name: RangeKey(column_name=column.name, type=column.type)
            for column in columns
            if column.type in SORTABLE_TYPES
        }

    def _is_random(self, session: Session, integer_name: str, time_name: str) -> bool:
        """Return whether the column `integer_name` does not increase with `time_name` in a sample."""
        integer_sql, time_sql = map(self.table.relation.qualify_column, (integer_name, time_name))
        from_clause = self.selection.build_from_clause(f"isfinite({time_sql})")
        [(correlation,)] = session.query_rows(
            f"select corr(id, seconds) from (select {integer_sql}::float8, date_part('epoch', {time_sql}) "
            f"{from_clause} limit {SAMPLE_ROW_COUNT}) sample(id, seconds)",
            self.selection.subject,
        )
        return correlation is not None and correlation < _MIN_ORDERED_CORRELATION
