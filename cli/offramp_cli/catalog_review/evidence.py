"""Describe a table or a column from the database, to help answer a question about it.

Each query has a session of its own, so that no transaction is open while the user decides.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from offramp.catalog.diagnostics import format_key_path
from offramp.catalog.isolation_rules import find_isolation_violations
from offramp.catalog.model import Catalog
from offramp.catalog.names import find_name
from offramp.catalog.quoting import quote_literal
from offramp.catalog.resolver import describe_missing_relation
from offramp.catalog.schema import Column, Relation
from offramp.catalog.via import resolve_column_names
from offramp.common.formatting import format_count
from offramp.errors import Code, OfframpError
from offramp.postgres.accounts import build_account_key_sql
from offramp.postgres.database import Database
from offramp.postgres.introspection import read_schema
from offramp.postgres.resolution import find_account_relation, read_resolved_catalog
from offramp.postgres.selection import build_selection
from offramp.postgres.session import Session
from offramp.postgres.time_zone import UTC_NAME, validate_time_zone
from offramp_cli.catalog_check.all_accounts import build_accounts_cte
from offramp_cli.catalog_check.findings import Findings
from offramp_cli.catalog_check.preview import query_json_keys
from offramp_cli.catalog_check.row_ownership import build_ownership_check
from offramp_cli.catalog_draft.attachments import AttachmentProposal, build_attachment_proposals
from offramp_cli.catalog_draft.secret_detection import detect_secret_name
from offramp_cli.catalog_review.questions import ColumnQuestion

_STATEMENT_TIMEOUT_SECONDS = 5
_SAMPLE_ROW_COUNT = 1_000
_MAX_LISTED_NAMES = 20
_SHOWN_VALUE_COUNT = 5
_SHOWN_VALUE_LENGTH = 100


class EvidenceReader:
    """Each `describe_*` method returns lines to print. If a query fails, the last line says why."""

    def __init__(self, dsn: str) -> None:
        database = Database.from_dsn(dsn)
        with database.open_session() as session:
            self._schema = read_schema(session)
        self._database = replace(database, statement_timeout_seconds=_STATEMENT_TIMEOUT_SECONDS)

    def describe_table(self, table_name: str) -> list[str]:
        def iter_lines(session: Session) -> Iterator[str]:
            relation = self._find_relation(table_name)
            yield f"Columns: {_format_names(list(relation.columns))}"
            if relation.comment:
                yield f"Comment: {relation.comment}"
            sample = f"select from {relation.sql_name} limit {_SAMPLE_ROW_COUNT + 1}"
            [(row_count,)] = session.query_rows(f"select count(*) from ({sample}) sample", relation.name)
            yield f"Rows: {f'more than {_SAMPLE_ROW_COUNT:,}' if row_count > _SAMPLE_ROW_COUNT else f'{row_count:,}'}"

        return self._collect_lines(iter_lines)

    def describe_scope(self, catalog: Catalog, table_name: str) -> list[str]:
        """Describe what `catalog check` would report for the scope of `table_name` in `catalog`."""
        key = format_key_path("tables", table_name)

        def iter_lines(session: Session) -> Iterator[str]:
            # The scope includes the SQL of its parents, and SQL with a violation must not reach the database.
            if violations := find_isolation_violations(catalog):
                yield from (f"Error: {violation}" for violation in violations)
                return
            resolved = read_resolved_catalog(session, catalog)
            errors = [error for error in resolved.errors if f"{error.key}.".startswith(f"{key}.")]
            errors += [violation for violation in resolved.violations if violation.key.startswith(f"{key}.")]
            yield from (f"Error: {error}" for error in errors)
            if is_global := catalog.tables[table_name].is_global:
                yield "Every account would get these rows, so they must not be any customer's."
            if errors or is_global:
                return
            account_relation = find_account_relation(session, catalog.account)
            accounts_cte = build_accounts_cte(
                account_relation, build_account_key_sql(account_relation, catalog.account)
            )
            [table] = [table for table in resolved.tables if table.key == key]
            check, findings = build_ownership_check(session, accounts_cte, table), Findings()
            check.report_result(findings, session.query_rows(check.query, key)[0])
            messages = [*(f"Error: {error}" for error in findings.errors), *findings.warnings, *findings.notes]
            owner_count = "at least one account" if table.section.shared else "exactly one account"
            yield from messages or [
                f"With this scope, every row goes to {owner_count} ({findings.row_count:,} checked)."
            ]

        return self._collect_lines(iter_lines)

    def describe_time_zone(self, time_zone: str) -> list[str]:
        def iter_lines(session: Session) -> Iterator[str]:
            validate_time_zone(session, time_zone)
            query = f"select to_char(now() at time zone {quote_literal(time_zone)}, 'YYYY-MM-DD HH24:MI')"
            yield f"In this zone, a row written now would have {session.query_metadata(query)[0][0]}."

        return self._collect_lines(iter_lines)

    def find_attachment_proposal(self, question: ColumnQuestion) -> AttachmentProposal | None:
        relation = self._schema.find_relation(question.table)
        proposals = build_attachment_proposals(relation) if relation else {}
        return proposals.get(find_name(question.column, proposals) or "")

    def describe_column(self, question: ColumnQuestion) -> list[str]:
        """Describe the column's type and the shape of its values, without showing one."""

        def iter_lines(session: Session) -> Iterator[str]:
            relation, column = self._find_column(question)
            sql = relation.qualify_column(column.name)
            [(row_count, value_count, distinct_count, min_length, max_length)] = session.query_rows(
                "select count(*), count(value), count(distinct value), min(length(value)), max(length(value)) "
                f"from (select {sql}::text as value from {relation.sql_name} limit {_SAMPLE_ROW_COUNT}) sample",
                question.subject,
            )
            lengths = f"{min_length:,} to {max_length:,}" if min_length != max_length else min_length
            shape = f" ({distinct_count:,} distinct, length {lengths})" if value_count else ""
            sample_size = format_count(row_count, "sampled row")
            yield f"{column.type}; {format_count(value_count, 'value')}{shape} in {sample_size}"
            if column.comment:
                yield f"Comment: {column.comment}"
            selection = build_selection(
                session, question.subject, relation.sql_name, "true", {column.name: sql}, UTC_NAME
            )
            [field] = selection.columns
            if field.type.is_nested and (keys := query_json_keys(session, selection, field)):
                yield f"Keys: {_format_names(keys)}"
                if secret_keys := list(filter(detect_secret_name, keys)):
                    yield f"Keys named like secrets: {_format_names(secret_keys)}"

        return self._collect_lines(iter_lines)

    def describe_values(self, question: ColumnQuestion) -> list[str]:
        def iter_lines(session: Session) -> Iterator[str]:
            relation, column = self._find_column(question)
            value_sql = f"left({relation.qualify_column(column.name)}::text, {_SHOWN_VALUE_LENGTH})"
            sample = f"select {value_sql} from {relation.sql_name} where {value_sql} <> '' limit {_SAMPLE_ROW_COUNT}"
            query = f"select distinct * from ({sample}) sample limit {_SHOWN_VALUE_COUNT}"
            yield from [value for (value,) in session.query_rows(query, question.subject)] or ["No row has a value."]

        return self._collect_lines(iter_lines)

    def _collect_lines(self, iter_lines: Callable[[Session], Iterator[str]]) -> list[str]:
        lines: list[str] = []
        try:
            with self._database.open_session() as session:
                lines.extend(iter_lines(session))
        except OfframpError as error:
            lines.append(f"The query failed: {error}")
        return lines

    def _find_relation(self, table_name: str) -> Relation:
        if relation := self._schema.find_relation(table_name):
            return relation
        raise OfframpError(Code.SCHEMA_MISMATCH, f"{describe_missing_relation(table_name, self._schema)}.")

    def _find_column(self, question: ColumnQuestion) -> tuple[Relation, Column]:
        relation = self._find_relation(question.table)
        try:
            [name] = resolve_column_names([question.column], relation)
        except ValueError as error:
            raise OfframpError(Code.SCHEMA_MISMATCH, f"{error}.") from None
        return relation, relation.columns[name]


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
