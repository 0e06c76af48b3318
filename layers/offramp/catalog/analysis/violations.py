"""The analysis of a catalog against the live schema, for each use of the catalog."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from offramp.catalog.analysis.entries import Analysis, EventsEntry, JoinCallback, TableEntry
from offramp.catalog.analysis.environment import SchemaReader
from offramp.catalog.analysis.parsing import UnsafeSqlError
from offramp.catalog.diagnostics import Diagnostic, format_key_path
from offramp.catalog.events import ResolvedEvents
from offramp.catalog.model import EventsSection
from offramp.catalog.policy import Policy
from offramp.catalog.quoting import parenthesize_sql
from offramp.catalog.resolver import ExportedTable
from offramp.catalog.schema import Relation


def iter_table_violations(
    policy: Policy, reader: SchemaReader, tables: list[ExportedTable], on_join: JoinCallback | None = None
) -> Iterator[Diagnostic]:
    entries = [
        TableEntry(
            table.name,
            table.section,
            table.relation,
            table.vias,
            tuple(field.name for field in table.fields if not field.sql_key),
        )
        for table in tables
    ]
    analysis = Analysis(policy, reader, entries, on_join)
    for table, entry in zip(tables, entries, strict=True):
        if len(table.vias) < len(table.section.via):
            continue  # an invalid via is reported already
        scope_key = "where" if table.section.where else "via" if table.vias else "global"
        from_clause = f"from {table.relation.sql_name} where {table.scope}"
        validate_scope = partial(analysis.validate_scope, entry)
        if violations := list(
            analysis.iter_violations(f"{table.key}.{scope_key}", validate_scope, f"select {from_clause}")
        ):
            yield from violations
            continue
        if not table.relation.stores_rows:
            yield from analysis.iter_violations(f"{table.key}.columns", partial(analysis.validate_view_columns, entry))
        for field in table.computed_fields:
            validate_field = partial(analysis.validate_table_field, entry, field.sql)
            yield from analysis.iter_violations(
                field.sql_key or "", validate_field, f"select {field.sql} {from_clause}"
            )


def iter_account_violations(policy: Policy, reader: SchemaReader, relation: Relation) -> Iterator[Diagnostic]:
    analysis = Analysis(policy, reader)
    for key, sql in policy.catalog.account.expressions.items():
        probe_sql = f"select {parenthesize_sql(sql)} from {relation.sql_name}"
        yield from analysis.iter_violations(
            f"account.{key}", partial(analysis.validate_account_field, relation, sql), probe_sql
        )


def iter_query_violations(policy: Policy, reader: SchemaReader, key: str, query: str) -> Iterator[Diagnostic]:
    """Yield the violation of `account.admins` or `events.apps`."""
    analysis, probe_sql = Analysis(policy, reader), f"select from {parenthesize_sql(query)} as result"
    return analysis.iter_violations(key, partial(analysis.validate_account_query, query), probe_sql)


def iter_event_violations(
    policy: Policy,
    reader: SchemaReader,
    section: EventsSection,
    relation: Relation,
    events: ResolvedEvents,
    on_join: JoinCallback | None = None,
) -> Iterator[Diagnostic]:
    """Yield the violations of `section`, whose table or query is `relation`."""
    analysis, entry = Analysis(policy, reader, on_join=on_join), EventsEntry(section, relation, events.expressions)
    columns_by_sql = {relation.qualify_column(name): name for name in relation.columns}
    column_names = [columns_by_sql[sql] for sql in events.expressions.values() if sql in columns_by_sql]
    probe_sql = f"select {', '.join(events.expressions.values())} from {events.source} where {events.scope}"
    source_key = "events.query" if section.query else "events.table"
    violations = [
        *iter_query_violations(policy, reader, "events.apps", section.apps),
        *analysis.iter_violations(source_key, partial(analysis.validate_event_source, entry, column_names), probe_sql),
    ]
    if violations:
        yield from violations
        return
    apps_probe_sql = f"{probe_sql} and exists {parenthesize_sql(section.apps)}"
    yield from analysis.iter_violations(
        "events.apps", partial(analysis.validate_apps_identify_events, entry), apps_probe_sql
    )
    for name, sql in events.expressions.items():
        if sql not in columns_by_sql and name not in events.null_fields:
            validate_field = partial(analysis.validate_event_field, entry, sql)
            yield from analysis.iter_violations(format_key_path("events", "fields", name), validate_field, probe_sql)


def list_column_lineage(
    policy: Policy, reader: SchemaReader, relation: Relation, column_name: str
) -> list[tuple[Relation, str]]:
    """Return the columns that `column_name` of `relation` is computed from, including itself."""
    with suppress(UnsafeSqlError, RecursionError):  # iter_event_violations reports it
        return Analysis(policy, reader).list_column_lineage(relation, column_name)
    return [(relation, column_name)]
