"""Resolving a catalog against the live schema, and running the isolation analysis on the part that is about to be used.

The analysis is imported late: importing sqlglot takes 0.1 seconds, and the functions that build files never need it.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from offramp.catalog.diagnostics import CatalogError, Diagnostic, format_key_path
from offramp.catalog.events import ResolvedEvents, resolve_events
from offramp.catalog.model import AccountSection, Catalog
from offramp.catalog.policy import Policy
from offramp.catalog.resolver import UNSAFE_CATALOG, ExportedTable, ResolvedCatalog, resolve_catalog
from offramp.catalog.schema import Relation, Schema
from offramp.catalog.via import parse_via
from offramp.postgres.introspection import describe_query, find_relation, read_schema
from offramp.postgres.schema_reader import DatabaseSchemaReader
from offramp.postgres.session import Session

if TYPE_CHECKING:
    from offramp.catalog.analysis.entries import JoinCallback


def read_resolved_catalog(session: Session, catalog: Catalog, on_join: "JoinCallback | None" = None) -> ResolvedCatalog:
    """Resolve `catalog` for the full export. Mismatches and violations are collected in the result, not raised."""
    from offramp.catalog.analysis import violations

    schema = read_schema(session)
    if catalog.account.query:
        query_relation = find_account_relation(session, catalog.account)
        schema = Schema({query_relation.name: query_relation} | schema.relations)
    resolved = resolve_catalog(catalog, schema)
    policy, reader = Policy(catalog, schema.find_relation), DatabaseSchemaReader(session, schema)
    if account_relation := schema.find_relation(catalog.account.table):
        resolved.violations += violations.iter_account_violations(policy, reader, account_relation)
    if catalog.account.admins:
        resolved.violations += violations.iter_query_violations(
            policy, reader, "account.admins", catalog.account.admins
        )
    resolved.violations += violations.iter_table_violations(policy, reader, resolved.tables, on_join)
    return resolved


def read_resolved_tables(
    session: Session, catalog: Catalog, names: Sequence[str]
) -> tuple[dict[str, ExportedTable], int]:
    """Return the tables `names` and their `via` parents by their keys under [tables], and the catalog's drift count.

    Raises OfframpError for a mismatch or a violation, unless it concerns only another table.
    """
    required_names = list(names)
    for name in required_names:
        for via_text in catalog.tables[name].via:
            if (parent_name := parse_via(via_text, catalog.tables).parent) not in required_names:
                required_names.append(parent_name)
    other_prefixes = tuple(f"{format_key_path('tables', name)}." for name in catalog.tables.keys() - required_names)
    resolved = read_resolved_catalog(session, catalog)
    for diagnostics in (resolved.errors, resolved.violations):
        diagnostics[:] = [entry for entry in diagnostics if not f"{entry.key}.".startswith(other_prefixes)]
    tables_by_key = {table.key: table for table in resolved.require_valid().tables}
    return {name: tables_by_key[format_key_path("tables", name)] for name in required_names}, len(resolved.drift)


def read_resolved_events(session: Session, catalog: Catalog, on_join: "JoinCallback | None" = None) -> ResolvedEvents:
    """Resolve the [events] section of `catalog`. Raises OfframpError for a mismatch or a violation."""
    from offramp.catalog.analysis import violations

    section, reader = catalog.events, DatabaseSchemaReader(session)
    assert section is not None, "the callers require an events section"
    if section.query:
        relation = describe_query(session, "events", section.query, "events")
    else:
        relation = reader.find_relation(section.table or "") or find_relation(
            session, section.table or "", "events.table"
        )
    policy = Policy(catalog, reader.find_relation)
    events = resolve_events(
        section, relation, policy, partial(violations.list_column_lineage, policy, reader, relation)
    )
    _raise_if_unsafe(violations.iter_event_violations(policy, reader, section, relation, events, on_join))
    return events


def require_safe_query(session: Session, catalog: Catalog, key: str, query: str) -> None:
    """Raise CATALOG_INVALID if `query`, the catalog's `key`, could select another account's values."""
    from offramp.catalog.analysis import violations

    reader = DatabaseSchemaReader(session)
    _raise_if_unsafe(violations.iter_query_violations(Policy(catalog, reader.find_relation), reader, key, query))


def find_account_relation(session: Session, section: AccountSection) -> Relation:
    """Return the table, view or query that has one row for each account."""
    if section.query:
        return describe_query(session, section.table, section.query, "account.query")
    return find_relation(session, section.table, "account.table")


def _raise_if_unsafe(violations: Iterable[Diagnostic]) -> None:
    if diagnostics := list(violations):
        raise CatalogError(UNSAFE_CATALOG, diagnostics)
