"""Run the catalog checks in order. SQL that violates an isolation rule is never sent to the database."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from offramp.catalog.analysis.joins import KeyJoin
from offramp.catalog.diagnostics import CatalogError, Diagnostic, PrivilegeDiagnostic, format_key_path
from offramp.catalog.isolation_rules import find_isolation_violations
from offramp.catalog.loader import parse_catalog_structure, read_catalog_text
from offramp.catalog.model import Catalog, EventsSection
from offramp.catalog.placeholder import bind_account
from offramp.catalog.resolver import ExportedTable
from offramp.catalog.schema import Relation
from offramp.catalog.via import parse_via
from offramp.common.formatting import format_count
from offramp.postgres.accounts import build_account_key_sql, find_account_by_untrimmed_id, query_distinct_values
from offramp.postgres.database import Database
from offramp.postgres.events import EventSource, describe_events
from offramp.postgres.introspection import read_schema
from offramp.postgres.resolution import read_resolved_catalog, read_resolved_events
from offramp.postgres.selection import build_table_selection
from offramp.postgres.session import Session
from offramp.postgres.time_zone import validate_time_zone
from offramp_cli.catalog_check import account_ids, classification, event_data, indexes, warehouse
from offramp_cli.catalog_check.all_accounts import build_accounts_cte
from offramp_cli.catalog_check.assertions import build_assertion_checks
from offramp_cli.catalog_check.attachments import AttachmentCheckBuilder, find_undeclared_attachments
from offramp_cli.catalog_check.conflicting_owners import OwnerCheckBuilder
from offramp_cli.catalog_check.data_checks import DataCheck, ProgressCallback, run_data_checks
from offramp_cli.catalog_check.findings import Findings
from offramp_cli.catalog_check.global_tables import GlobalCheckBuilder
from offramp_cli.catalog_check.identity_check import check_identity
from offramp_cli.catalog_check.preview import build_table_preview, check_json_keys
from offramp_cli.catalog_check.privileges import PrivilegeChecker
from offramp_cli.catalog_check.row_ownership import build_ownership_check


def check_catalog(
    dsn: str,
    path: Path,
    *,
    preview_account: str | None = None,
    time_budget_seconds: float = math.inf,
    skip_stores: bool = False,
    on_progress: ProgressCallback = lambda *_: None,
) -> Findings:
    """Check the catalog at `path` against the schema, and for up to `time_budget_seconds` against all accounts' rows.

    With `preview_account`, the result includes a preview of that account's export. With `skip_stores`, no attachment
    is read.
    """
    try:
        catalog = parse_catalog_structure(read_catalog_text(path), str(path))
    except CatalogError as error:
        return Findings(errors=[str(diagnostic) for diagnostic in error.diagnostics])
    database, findings = Database.from_dsn(dsn), Findings()
    violations = find_isolation_violations(catalog)
    findings.add_errors(violations)
    data_checks = []
    with database.open_session() as session, findings.collect_errors():
        are_names_visible = _check_privileges(session, catalog, findings)
        # Resolving the catalog sends account.query to the database.
        if are_names_visible and not any(violation.key == "account.query" for violation in violations):
            checker = _CatalogChecker(session, catalog, violations, findings)
            data_checks = checker.run_checks(preview_account, skip_stores)
    run_data_checks(database, data_checks, findings, time_budget_seconds, on_progress)
    return findings


def _check_privileges(session: Session, catalog: Catalog, findings: Findings) -> bool:
    """Add the missing grants to `findings`, and return whether the role can resolve the catalog's table names."""
    checker = PrivilegeChecker(session, catalog, read_schema(session))
    findings.grants = checker.build_grants()
    if findings.grants:
        findings.add_error(
            "privileges",
            f"the role lacks {format_count(len(findings.grants), 'privilege')}, and what it cannot read was not "
            "checked. Run the GRANT statements as the owner of the tables, then check again.",
        )
    return not checker.has_hidden_relations


class _CatalogChecker:
    def __init__(
        self, session: Session, catalog: Catalog, violations: Sequence[Diagnostic], findings: Findings
    ) -> None:
        self._session = session
        self._catalog = catalog
        self._violations = violations
        self._findings = findings
        self._joins: list[tuple[str, KeyJoin]] = []  # each with its catalog key
        self._resolved = read_resolved_catalog(session, catalog, self._add_join)
        self._schema = self._resolved.schema
        self._probe_account_ids = ["0"]
        self._preview_account_id: str | None = None
        self._accounts_cte: str | None = None  # None if the accounts cannot be read
        self._missing_indexes: list[indexes.MissingIndex] = []
        self._costs_by_check: dict[DataCheck, float] = {}

    def run_checks(self, preview_account: str | None, skip_stores: bool) -> list[DataCheck]:
        """Run the checks that need no full scan, and return the others, the cheapest first."""
        findings, resolved = self._findings, self._resolved
        findings.add_errors(
            error for error in resolved.errors if not (isinstance(error, PrivilegeDiagnostic) and findings.grants)
        )
        reported_keys = {violation.key for violation in self._violations}
        findings.add_errors(violation for violation in resolved.violations if violation.key not in reported_keys)
        findings.add_warnings(
            Diagnostic(entry.key, f"{entry.message}. Delete the entry.") for entry in resolved.stale_entries
        )
        if time_zone := self._catalog.database.timezone:
            with findings.collect_errors():
                validate_time_zone(self._session, time_zone)
        if account_relation := self._schema.find_relation(self._catalog.account.table):
            with findings.collect_errors():
                self._check_account_ids(account_relation)
            with findings.collect_errors():
                self._check_account_section(preview_account)
        warehouse.check_plans(self._catalog, findings)
        valid_tables = self._check_tables()
        if account_relation:
            self._add_global_checks(account_relation, valid_tables)
        self._check_attachments(valid_tables, skip_stores)
        self._add_data_checks(build_assertion_checks(resolved.assertions))
        if self._catalog.events and not self._has_violation("events"):
            with findings.collect_errors():
                self._check_events_section(self._catalog.events)
        if account_relation and self._accounts_cte:
            builder = OwnerCheckBuilder(
                self._session, self._catalog, self._schema, account_relation, self._accounts_cte, valid_tables
            )
            self._add_data_checks([*builder.build_scope_checks(), *builder.build_join_checks(self._joins)])
        findings.add_errors(classification.check_classification(self._catalog, resolved))
        findings.add_warnings(index.diagnostic for index in self._missing_indexes)
        findings.index_statements += indexes.build_index_statements(self._session, self._missing_indexes)
        return sorted(self._costs_by_check, key=self._costs_by_check.__getitem__)

    def _add_join(self, key: str, join: KeyJoin) -> None:
        self._joins.append((key, join))

    def _add_data_checks(self, checks: Iterable[DataCheck]) -> None:
        for check in checks:
            with self._findings.collect_errors():
                self._costs_by_check[check] = check.estimate_cost(self._session)

    def _check_account_ids(self, relation: Relation) -> None:
        session, section, findings = self._session, self._catalog.account, self._findings
        self._probe_account_ids = account_ids.choose_probe_account_ids(session, relation, section)
        self._accounts_cte = build_accounts_cte(relation, build_account_key_sql(relation, section))
        findings.add_errors(account_ids.check_account_id_characters(session, relation, section))
        findings.add_errors(account_ids.check_account_id_uniqueness(session, relation, section))
        findings.account_count = account_ids.count_accounts(session, relation, section)
        if findings.account_count < 2:
            message = "fewer than two accounts exist, so their isolation was not tested. Check against real data too."
            findings.add_warning("account.table", message)

    def _check_account_section(self, preview_account: str | None) -> None:
        """Execute the SQL of the [account] section, which raises if the database rejects it."""
        session, section = self._session, self._catalog.account
        if self._has_violation("account"):
            return
        find_account_by_untrimmed_id(session, self._catalog, self._probe_account_ids[0])
        check_identity(session, section, self._findings)
        if section.admins:
            query_distinct_values(session, section.admins, self._probe_account_ids[0], "account.admins")
        if preview_account:
            self._preview_account_id = (
                find_account_by_untrimmed_id(session, self._catalog, preview_account).require_exists().id
            )

    def _check_tables(self) -> list[ExportedTable]:
        """Check each table, and return those whose scope the database accepts."""
        valid_tables = []
        for table_key in self._catalog.tables:
            if (table := self._find_exported_table(table_key)) and self._is_safe_to_query(table_key):
                # One snapshot for the whole check would delay vacuum unnecessarily.
                self._session.restart_transaction()
                self._missing_indexes += indexes.find_table_indexes(table, self._schema)
                with self._findings.collect_errors():
                    self._check_scope(table)
                    valid_tables.append(table)
                    if table.fields:
                        self._check_fields(table)
        return valid_tables

    def _check_scope(self, table: ExportedTable) -> None:
        scope = bind_account(table.scope, self._probe_account_ids[0])
        self._session.query_result_types(f"select from {table.relation.sql_name} where {scope}", table.key)
        if self._accounts_cte:
            self._add_data_checks([build_ownership_check(self._session, self._accounts_cte, table)])

    def _check_fields(self, table: ExportedTable) -> None:
        account_id = self._preview_account_id or self._probe_account_ids[0]
        selection = build_table_selection(self._session, table, account_id, self._catalog.database.timezone)
        if warehouse.is_offered(self._catalog, table):
            warehouse.check_offered_table(self._session, table, selection, self._findings)
        if self._preview_account_id:
            preview = build_table_preview(self._session, table.name, selection)
            self._findings.previews.append(preview)
            self._findings.add_warnings(check_json_keys(table.key, preview))

    def _check_attachments(self, tables: Sequence[ExportedTable], skip_stores: bool) -> None:
        self._findings.notes += map(str, find_undeclared_attachments(tables))
        valid_tables = []
        for table in tables:
            with self._findings.collect_errors():
                for field in (field for entry in table.attachments for field in (entry.key, entry.filename)):
                    query = (
                        f"select {bind_account(field.sql, self._probe_account_ids[0])} from {table.relation.sql_name}"
                    )
                    self._session.query_result_types(query, field.sql_key or table.key)
                valid_tables.append(table)
        if self._accounts_cte:
            builder = AttachmentCheckBuilder(self._session, self._accounts_cte, self._catalog.stores, valid_tables)
            self._add_data_checks(
                [*builder.build_owner_checks(), *([] if skip_stores else builder.build_read_checks())]
            )

    def _add_global_checks(self, account_relation: Relation, tables: Sequence[ExportedTable]) -> None:
        global_tables = {table.name: table for table in self._resolved.tables if table.section.is_global}
        for input_name in self._catalog.assertions.reference_data:
            relation = self._schema.find_relation(input_name)
            if not (relation and global_tables.pop(relation.name, None)):
                message = f"{input_name} is not a table with global = true, or is listed twice. Delete the entry."
                self._findings.add_warning("assertions.reference_data", message)
        if self._accounts_cte:
            scoped_tables = [table for table in tables if not table.section.is_global]
            builder = GlobalCheckBuilder(
                self._session, self._catalog, self._resolved, account_relation, self._accounts_cte, scoped_tables
            )
            for table in tables:
                if table.name in global_tables:
                    self._add_data_checks(builder.build_checks(table, self._probe_account_ids))

    def _check_events_section(self, section: EventsSection) -> None:
        session, findings = self._session, self._findings
        self._missing_indexes += indexes.find_sql_indexes("events.apps", section.apps, self._schema)
        query_distinct_values(session, section.apps, self._probe_account_ids[0], "events.apps")
        source: EventSource | None = None
        with findings.collect_errors():
            source = describe_events(session, self._catalog, self._probe_account_ids[0])
            self._missing_indexes += indexes.find_event_indexes(source)
            for name, reason in read_resolved_events(session, self._catalog, self._add_join).withheld_reasons.items():
                findings.add_note(f"events.fields.{name}", f"is null, because {reason}. Map the field to export it.")
            if source.relation:
                findings.add_warnings(
                    classification.check_null_event_fields(section, self._resolved, source.relation.name)
                )
        if self._accounts_cte:
            apps_cte = event_data.build_apps_cte(session, self._accounts_cte, section, source)
            self._add_data_checks([event_data.build_apps_check(apps_cte)])
            if source:
                builder = event_data.EventCheckBuilder(
                    session, apps_cte, read_resolved_events(session, self._catalog), source
                )
                self._add_data_checks(builder.build_checks(section.unowned))

    def _find_exported_table(self, table_key: str) -> ExportedTable | None:
        key_path = format_key_path("tables", table_key)
        return next((table for table in self._resolved.tables if table.key == key_path), None)

    def _is_safe_to_query(self, table_key: str, descendant_keys: Sequence[str] = ()) -> bool:
        """Return whether the table and its `via` parents, whose SQL its scope includes, have no violation or cycle."""
        if table_key in descendant_keys or self._has_violation(format_key_path("tables", table_key)):
            return False
        tables = self._catalog.tables
        parent_keys = [parse_via(via_text, tables).parent for via_text in tables[table_key].via]
        # The scope omits an entry that does not match the schema, and its rows would be reported as unowned.
        if (table := self._find_exported_table(table_key)) is None or len(table.vias) < len(parent_keys):
            return False
        return all(self._is_safe_to_query(parent_key, [*descendant_keys, table_key]) for parent_key in parent_keys)

    def _has_violation(self, section_path: str) -> bool:
        return any(violation.key.startswith(f"{section_path}.") for violation in self._violations)
