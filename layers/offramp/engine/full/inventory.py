"""The tables of one account's export, validated against the database and measured."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from offramp.catalog.model import Catalog
from offramp.catalog.quoting import quote_identifier, quote_literal
from offramp.catalog.resolver import Exclusion
from offramp.catalog.schema import Relation
from offramp.common.sizing import ZERO_SIZE, DataSize
from offramp.engine.full.attachments.file_table import build_file_table_entry
from offramp.engine.full.attachments.plan import AttachmentPlan
from offramp.engine.full.attachments.sources import iter_attachment_sources
from offramp.engine.full.manifest import TableEntry, TypeEntry
from offramp.engine.full.service_tables import SERVICE_TABLES, ServiceRows
from offramp.engine.full.table_entries import build_table_entries, build_type_entries
from offramp.postgres.page_ranges import PageScan, plan_page_scan
from offramp.postgres.ranges import KeyRanges, SortKey, iter_sort_keys
from offramp.postgres.resolution import read_resolved_catalog
from offramp.postgres.selection import Selection, build_selection, build_table_selection
from offramp.postgres.session import Session
from offramp.postgres.size_estimation import SAMPLE_ROW_COUNT, estimate_row_size, measure_table_size


@dataclass(frozen=True)
class MeasuredTable:
    entry: TableEntry
    selection: Selection
    relation: Relation | None  # None for a service table
    size: DataSize
    row_size_sql: str
    page_scan: PageScan | None = None  # set if the table can be split by pages
    page_ranges: KeyRanges | None = None  # set if they were measured in place of a count

    def iterate_sort_keys(self) -> Iterator[SortKey]:
        """Return the keys by which the table can be split, the preferred one first."""
        return iter_sort_keys(self.relation, self.selection) if self.relation else iter([SortKey(["id"])])


@dataclass(frozen=True)
class Inventory:
    product: str
    tables: list[MeasuredTable]
    exclusions: list[Exclusion]
    types: list[TypeEntry]
    attachments: AttachmentPlan | None = None  # without its files

    @property
    def drift_count(self) -> int:
        """The number of tables and columns that are omitted because they are unclassified or under review."""
        return sum(exclusion.is_drift for exclusion in self.exclusions)


class SizeLimitError(Exception):
    """The account's rows in the product's tables exceed the `size_limit` of `build_inventory`."""


def build_inventory(
    session: Session,
    catalog: Catalog,
    account: str,
    service_rows: ServiceRows | None = None,
    size_limit: DataSize | None = None,
    *,
    allows_page_ranges: bool = False,
) -> Inventory:
    """Return the tables of `account` in export order, with the service tables if there are `service_rows`.

    Raises SizeLimitError, and stops counting, as soon as the product's tables exceed `size_limit`.
    `allows_page_ranges` is for an export that starts over if it loses its snapshot.
    """
    resolved = read_resolved_catalog(session, catalog).require_valid()
    # Validate each scope separately before any row is read. Nested in a via subquery, a column that the parent table
    # lacks would resolve to the child's row.
    selections = [
        build_table_selection(session, table, account, catalog.database.timezone) for table in resolved.tables
    ]
    tables, total_size = [], ZERO_SIZE
    entries = build_table_entries(session, resolved.tables, selections)
    for table, selection, entry in zip(resolved.tables, selections, entries, strict=True):
        row_limit = size_limit.row_count - total_size.row_count + 1 if size_limit else None
        tables.append(_measure_table(session, entry, selection, table.relation, row_limit, allows_page_ranges))
        total_size += tables[-1].size
        if size_limit and not total_size.fits_within(size_limit):
            raise SizeLimitError(f"The export exceeds size_limit={size_limit}.")
    product_table_names = {table.name for table in resolved.tables}
    if service_rows:
        for service_table in SERVICE_TABLES:
            entry = service_table.build_entry(product_table_names)
            selection = _build_service_selection(session, entry, service_rows[service_table.name])
            tables.append(_measure_table(session, entry, selection, None))
    sources = [
        source
        for table, selection in zip(resolved.tables, selections, strict=True)
        for source in iter_attachment_sources(session, table, selection, account)
    ]
    file_entry, attachments = build_file_table_entry(product_table_names), None
    if sources:
        tables.append(_measure_table(session, file_entry, _build_service_selection(session, file_entry, []), None))
    tables.sort(key=lambda table: resolved.get_sort_key(table.entry.name))
    if sources:
        table_index = [table.entry.name for table in tables].index(file_entry.name)
        attachments = AttachmentPlan(
            account=account, stores=catalog.used_stores, sources=sources, table_index=table_index
        )
    return Inventory(
        catalog.product.name, tables, resolved.exclusions, build_type_entries(session, selections), attachments
    )


def _measure_table(
    session: Session,
    entry: TableEntry,
    selection: Selection,
    relation: Relation | None,
    row_limit: int | None = None,
    allows_page_ranges: bool = False,
) -> MeasuredTable:
    estimate = estimate_row_size(session, selection, relation)
    is_large = estimate.sample_size.row_count == SAMPLE_ROW_COUNT
    scan = plan_page_scan(session, selection, relation) if relation and allows_page_ranges and is_large else None
    ranges = scan.split_into_ranges(session, estimate.row_size_sql) if scan and scan.is_sequential else None
    size = sum(ranges.sizes, ZERO_SIZE) if ranges else measure_table_size(session, selection, estimate, row_limit)
    return MeasuredTable(entry, selection, relation, size, estimate.row_size_sql, scan, ranges)


def _build_service_selection(session: Session, entry: TableEntry, rows: Sequence[Mapping[str, Any]]) -> Selection:
    """Return a selection that embeds `rows`, so that they pass through PostgreSQL and the same encoder as all rows."""
    columns = ", ".join(f"{quote_identifier(field.name)} {field.type}" for field in entry.fields)
    rows_json = _escape_unsupported_characters(to_json(rows).decode(), session.codec)
    source = f"json_to_recordset({quote_literal(rows_json)}) as own({columns})"
    expressions = {field.name: quote_identifier(field.name) for field in entry.fields}
    return build_selection(session, entry.name, source, "true", expressions, time_zone=None)


def _escape_unsupported_characters(json_text: str, codec: str) -> str:
    """Replace NUL, and each character that `codec` cannot encode, with literal text such as \\u6771 in `json_text`."""

    def escape_match(match: re.Match[str]) -> str:
        if match[0] == "\\\\":
            return match[0]
        return match[0].encode(codec, "backslashreplace").decode(codec).replace("\\", "\\\\")

    return re.sub(r"\\\\|\\u0000|[^\x00-\x7f]+", escape_match, json_text)
