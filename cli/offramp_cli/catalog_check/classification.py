"""Report the tables and columns that are unclassified or under review."""

from collections import defaultdict
from collections.abc import Iterator

from offramp.catalog.diagnostics import Diagnostic, format_key_path
from offramp.catalog.model import Catalog, EventsSection
from offramp.catalog.names import find_name
from offramp.catalog.resolver import ExclusionKind, ResolvedCatalog


def check_classification(catalog: Catalog, resolved: ResolvedCatalog) -> Iterator[Diagnostic]:
    """Yield an error for each unclassified table, each table with unclassified columns, and each `review` entry."""
    key_paths_by_table = {table.name: table.key for table in resolved.tables}
    unclassified_columns = defaultdict(list)
    for exclusion in resolved.exclusions:
        if exclusion.kind is not ExclusionKind.UNCLASSIFIED:
            continue
        if exclusion.column:
            unclassified_columns[exclusion.table].append(exclusion.column)
        else:
            remediation = "Add it to [tables] or [excluded]; `offramp catalog init` drafts it."
            yield Diagnostic(format_key_path(exclusion.table), f"the table is not classified. {remediation}")
    for table_name, column_names in unclassified_columns.items():
        message = f"not classified: {', '.join(column_names)}. Add each to columns or dropped."
        yield Diagnostic(key_paths_by_table[table_name], message)
    for table_key, reason in catalog.review.items():
        yield Diagnostic(format_key_path("review", table_key), f"{reason} Move it to [tables] or [excluded].")
    for table_key, section in catalog.tables.items():
        for column, reason in section.review.items():
            key_path = format_key_path("tables", table_key, "review", column)
            yield Diagnostic(key_path, f"{reason} Move it to columns or dropped.")


def check_null_event_fields(
    section: EventsSection, resolved: ResolvedCatalog, events_table_name: str
) -> Iterator[Diagnostic]:
    """Yield a warning for each event field that is mapped to null although the full export includes its column.

    A draft maps a column under review to null, and that mapping is easily overlooked after the review.
    """
    exported_columns = [
        field.name for table in resolved.tables if table.name == events_table_name for field in table.fields
    ]
    for field_name, sql in section.fields.items():
        if sql.lower() == "null" and (column := find_name(field_name, exported_columns)):
            yield Diagnostic(
                format_key_path("events", "fields", field_name),
                f"is null, although the full export has {events_table_name}.{column}. Delete the line to export it.",
            )
