"""Finds the ranges of one table that may have changed, and splits or merges them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from offramp.common.sizing import DataSize
from offramp.engine.warehouse.table_keys import ROW_HASH_KEY, RangeSql, TableKeys
from offramp.engine.warehouse.table_ledger import CHECKSUM_MODULUS, RangeKey, RowRange, list_bounds
from offramp.engine.warehouse.table_rows import read_range_contents
from offramp.postgres.selection import identify_invalid_field
from offramp.postgres.session import Session
from offramp.postgres.size_estimation import RowSizeEstimate, estimate_row_size, measure_table_size

# Bounds are taken from a random sample, so that the database need not sort every row. Sizes then vary by about 3%.
_SAMPLE_ROWS_PER_RANGE = 1000


@dataclass(frozen=True)
class DraftRange:
    stored: RowRange  # its file can be reused only while the bounds stay the same
    size: DataSize  # of the current rows; the byte count is set only if `is_stale`
    is_stale: bool = True  # a task must read it

    @classmethod
    def from_comparison(cls, stored: RowRange, size: DataSize, *, has_same_checksum: bool) -> "DraftRange":
        draft = cls(stored, size)
        return replace(draft, is_stale=draft.is_changed or not has_same_checksum)

    @property
    def is_changed(self) -> bool:
        """Whether it certainly needs a new file. A stale range can still have the same content."""
        return self.stored.file is None or self.stored.file.row_count != self.size.row_count

    def to_row_range(self) -> RowRange:
        return self.stored.copy_with_changes(row_count=self.size.row_count)


@dataclass(frozen=True)
class RangePlanner:
    session: Session
    keys: TableKeys
    version_hash_sql: str | None  # None if changes are detected by content alone
    limit: DataSize  # of one file

    def plan_ranges(self, key: RangeKey | None, stored: Sequence[RowRange]) -> tuple[RangeKey | None, list[DraftRange]]:
        """Return the key and the ranges that follow from the `stored` ones. None of the ranges is empty."""
        if not any(row_range.file for row_range in stored):
            ranges = [self._estimate_whole_table()]
        elif self.version_hash_sql:
            ranges = self._compare_versions(key, stored, self.version_hash_sql)
        else:
            ranges = self._compare_contents(key, stored)
        if any(map(self._is_oversized, ranges)):
            key, ranges = self._split_with_best_key(key, ranges)
        return key, self._merge_ranges([draft for draft in ranges if draft.size.row_count])

    @cached_property
    def _estimate(self) -> RowSizeEstimate:
        return estimate_row_size(self.session, self.keys.selection, self.keys.table.relation)

    @property
    def _target_size(self) -> DataSize:
        return DataSize(max(1, self.limit.row_count // 2), max(1, self.limit.byte_count // 2))

    def _build_sql(self, key: RangeKey | None, ranges: Iterable[RowRange]) -> RangeSql:
        return self.keys.build_range_sql(key, list_bounds(ranges))

    def _estimate_whole_table(self) -> DraftRange:
        """Return one range for all rows. Counting stops once they exceed the limit."""
        size = measure_table_size(self.session, self.keys.selection, self._estimate, self.limit.row_count + 1)
        return DraftRange(RowRange(), size)

    def _compare_contents(self, key: RangeKey | None, stored: Sequence[RowRange]) -> list[DraftRange]:
        index_sql = self._build_sql(key, stored).build_index_expression()
        contents = read_range_contents(self.session, self.keys.selection, "true", index_sql)
        return [
            DraftRange.from_comparison(
                row_range,
                DataSize(contents[index].row_count, contents[index].byte_count),
                has_same_checksum=contents[index].content_checksum == row_range.content_checksum,
            )
            for index, row_range in enumerate(stored)
        ]

    def _compare_versions(self, key: RangeKey | None, stored: Sequence[RowRange], hash_sql: str) -> list[DraftRange]:
        sums = self._query_range_sums(self._build_sql(key, stored), range(len(stored)), hash_sql)
        ranges = [
            DraftRange.from_comparison(
                row_range, DataSize(row_count), has_same_checksum=total % CHECKSUM_MODULUS == row_range.version_checksum
            )
            for row_range, (row_count, total) in zip(stored, sums, strict=True)
        ]
        # Measuring wide rows costs more than the checksum, so only the stale ranges are measured.
        stale_indexes = [index for index, draft in enumerate(ranges) if draft.is_stale and draft.size.row_count]
        if stale_indexes and not self._estimate.row_size_sql.isdigit():
            return self._measure_ranges(key, ranges, stale_indexes)
        for index in stale_indexes:
            row_count = ranges[index].size.row_count
            ranges[index] = replace(
                ranges[index], size=DataSize(row_count, row_count * int(self._estimate.row_size_sql))
            )
        return ranges

    def _measure_ranges(
        self, key: RangeKey | None, ranges: Sequence[DraftRange], indexes: Sequence[int]
    ) -> list[DraftRange]:
        """Return `ranges` with the current size of those at `indexes`."""
        range_sql, measured = self._build_sql(key, (draft.stored for draft in ranges)), list(ranges)
        sums = self._query_range_sums(range_sql, indexes, self._estimate.row_size_sql)
        for index, (row_count, byte_count) in zip(indexes, sums, strict=True):
            measured[index] = replace(ranges[index], size=DataSize(row_count, byte_count))
        return measured

    def _query_range_sums(self, range_sql: RangeSql, indexes: Sequence[int], value_sql: str) -> list[tuple[int, int]]:
        """Return the row count and the sum of `value_sql` for each of the ranges at `indexes`, from one scan."""
        selection, condition = self.keys.selection, range_sql.build_condition(indexes)
        # OFFSET 0 hides the key's statistics. With them, PostgreSQL expects a group for each row, and sorts.
        query = (
            f"select range_index, count(*), sum(value) from (select {range_sql.build_index_expression()}, {value_sql} "
            f"{selection.build_from_clause(condition)} offset 0) keyed(range_index, value) group by range_index"
        )
        with identify_invalid_field(self.session, selection, condition):
            rows = self.session.query_rows(query, selection.subject)
        sums = {index: (row_count, int(total)) for index, row_count, total in rows}
        return [sums.get(index, (0, 0)) for index in indexes]

    def _is_oversized(self, draft: DraftRange) -> bool:
        # Splitting always writes files, so a range whose content may be unchanged gets a higher limit.
        return draft.is_stale and not draft.size.fits_within(
            self.limit if draft.is_changed else self.limit + self.limit
        )

    def _split_with_best_key(self, key: RangeKey | None, ranges: list[DraftRange]) -> tuple[RangeKey, list[DraftRange]]:
        """Split the oversized `ranges`. If `key` has too many equal values, splits the whole table by another key."""
        whole_table = ranges
        if key and len(ranges) > 1:
            split_ranges = self._split_ranges(key, ranges)
            if key == ROW_HASH_KEY or self._is_split_finely(split_ranges):
                return key, split_ranges
            whole_table = [self._estimate_whole_table()]
        for other_key in self.keys.iter_keys(self.session):
            split_ranges = self._split_ranges(other_key, whole_table)
            if self._is_split_finely(split_ranges):
                break
        return other_key, split_ranges

    def _is_split_finely(self, ranges: Collection[DraftRange]) -> bool:
        hard_limit = self.limit + self.limit
        return all(draft.size.row_count < 2 or draft.size.fits_within(hard_limit) for draft in ranges if draft.is_stale)

    def _split_ranges(self, key: RangeKey, ranges: Sequence[DraftRange]) -> list[DraftRange]:
        range_sql = self._build_sql(key, (draft.stored for draft in ranges))
        split_ranges: list[DraftRange] = []
        measured_indexes: list[int] = []
        for index, draft in enumerate(ranges):
            if len(ranges) > 1 and not self._is_oversized(draft):
                split_ranges.append(draft)
                continue
            new_ranges = self._sample_ranges(range_sql, index, draft)
            # A sample can miss a few very large rows.
            if len(new_ranges) == 1 or not self._estimate.row_size_sql.isdigit():
                measured_indexes += range(len(split_ranges), len(split_ranges) + len(new_ranges))
            split_ranges += new_ranges
        return self._measure_ranges(key, split_ranges, measured_indexes) if measured_indexes else split_ranges

    def _sample_ranges(self, range_sql: RangeSql, index: int, draft: DraftRange) -> list[DraftRange]:
        """Split `draft`, the range at `index`, into ranges of the target size, with sizes estimated from a sample.

        Rows with an equal key stay together, so a range can be larger. Returns `[draft]` if it cannot be split.
        """
        target, selection, condition = self._target_size, self.keys.selection, range_sql.build_condition([index])
        # Each row counts as at least this size, so that the limit on bytes also enforces the limit on rows.
        min_row_bytes = max(1, target.byte_count // target.row_count)
        rows_per_range = target.byte_count // max(min_row_bytes, draft.size.byte_count // draft.size.row_count)
        step = max(1, rows_per_range // _SAMPLE_ROWS_PER_RANGE)
        sample_bytes_per_range = min(target.byte_count, min_row_bytes * target.row_count) // step
        from_clause = selection.build_from_clause(f"({condition}) and random() < {1 / step}::float8")
        query = (
            "select (array_agg(key::text order by key))[1], count(*), sum(size)::bigint from ("
            f" select key, size, sum(greatest(size, {min_row_bytes})) over (order by key) as running_size from ("
            f"  select {range_sql.sort_key.expressions[0]}, {self._estimate.row_size_sql} {from_clause} offset 0"
            " ) sample(key, size)"
            f") numbered group by div(running_size - 1, {sample_bytes_per_range}) order by min(running_size)"
        )
        with identify_invalid_field(self.session, selection, condition):
            rows = self.session.query_rows(query, selection.subject)
        ranges: list[DraftRange] = []
        for first_key, row_count, byte_count in rows:
            size = DataSize(row_count * step, byte_count * step)
            if not ranges:
                ranges.append(DraftRange(RowRange(lower_bound=draft.stored.lower_bound), size))
            elif first_key is None:  # NULL keys sort last, and belong to the last range
                ranges[-1] = replace(ranges[-1], size=ranges[-1].size + size)
            else:
                ranges.append(DraftRange(RowRange(lower_bound=first_key), size))
        return ranges if len(ranges) > 1 else [draft]

    def _merge_ranges(self, ranges: Sequence[DraftRange]) -> list[DraftRange]:
        """Merge neighbors that both need a new file and are small together."""
        merged: list[DraftRange] = []
        for draft in ranges:
            previous = merged[-1] if merged else None
            if (
                previous
                and previous.is_changed
                and draft.is_changed
                and (previous.size + draft.size).fits_within(self._target_size)
            ):
                merged[-1] = DraftRange(RowRange(lower_bound=previous.stored.lower_bound), previous.size + draft.size)
            else:
                merged.append(draft)
        return merged
