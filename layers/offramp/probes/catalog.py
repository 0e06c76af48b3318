"""Probes of the deployed catalog against the database, for the account that the check exports."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import ceil

from offramp.accounts.actors import Actor, ActorKind
from offramp.catalog.diagnostics import PrivilegeDiagnostic
from offramp.catalog.quoting import quote_identifier
from offramp.catalog.resolver import ResolvedCatalog
from offramp.common.formatting import format_count
from offramp.common.probe_models import Check, Finding
from offramp.common.sizing import DataSize
from offramp.context import ServiceContext
from offramp.engine.full.inventory import SizeLimitError, build_inventory
from offramp.errors import OfframpError
from offramp.postgres.accounts import query_distinct_values
from offramp.postgres.events import describe_events
from offramp.postgres.resolution import read_resolved_catalog
from offramp.postgres.roles import CLONE_SUFFIX
from offramp.postgres.selection import build_table_selection
from offramp.postgres.session import Session
from offramp.probes.database import get_probe_database
from offramp.probes.runner import Probe

# A larger export would load the database, and would not be built and downloaded within the check's timeout.
EXPORT_SIZE_LIMIT = DataSize(row_count=500_000, byte_count=512 * 2**20)
_MAX_DRIFT_NAMES = 5
_ACTOR = Actor(kind=ActorKind.HOST, id="deployment-check")


class CatalogProber:
    def __init__(self, context: ServiceContext, account: str, timeout_seconds: float) -> None:
        self._context = context
        self._account = account
        # The statement timeout ends the query of a probe that was abandoned.
        self._database = replace(get_probe_database(context), statement_timeout_seconds=ceil(timeout_seconds))

    def build_probes(self) -> list[Probe]:
        size_remediation = "Pass a smaller account. `offramp catalog check` lists missing indexes."
        return [
            Probe(Check.ACCOUNT, self._check_account, "Raise --timeout.", prerequisites=(Check.CONNECTION,)),
            Probe(Check.CATALOG, self._check_catalog, "Raise --timeout.", prerequisites=(Check.ACCOUNT,)),
            Probe(Check.EXPORT_SIZE, self._check_export_size, size_remediation, prerequisites=(Check.CATALOG,)),
        ]

    def _check_account(self) -> Iterator[Finding]:
        status = self._context.accounts.create_host_caller(self._account, _ACTOR).account_status
        self._account = status.account.id
        if error := status.data_access_error:
            yield Finding.from_failure(error.message, "Pass an open account of the stack's database and dataRegion.")
        else:
            yield Finding.from_success(f"This stack serves {self._account}.")

    def _check_catalog(self) -> Iterator[Finding]:
        with self._database.open_session() as session:
            resolved = read_resolved_catalog(session, self._context.catalog)
            role_name = session.connection.info.user
            failures = list(_describe_mismatches(resolved, role_name)) or list(
                self._validate_queries(session, resolved)
            )
        yield from failures
        if not failures:
            yield Finding.from_success(f"The role can read all rows of {format_count(len(resolved.tables), 'table')}.")
        if names := [".".join(filter(None, (exclusion.table, exclusion.column))) for exclusion in resolved.drift]:
            yield Finding.from_warning(
                f"Not classified, and so not exported ({len(names)}): {', '.join(names[:_MAX_DRIFT_NAMES])}.",
                "Run `offramp catalog check`, complete the catalog and deploy.",
            )

    def _validate_queries(self, session: Session, resolved: ResolvedCatalog) -> Iterator[Finding]:
        """Yield a failure for each query that the database rejects, as for a missing grant or row-level security."""
        catalog, account = self._context.catalog, self._account
        validators: list[Callable[[], object]] = [
            partial(build_table_selection, session, table, account, catalog.database.timezone)
            for table in resolved.tables
        ]
        if admins_query := catalog.account.admins:
            validators.append(partial(query_distinct_values, session, admins_query, account, "account.admins"))
        if catalog.events:
            validators.append(partial(query_distinct_values, session, catalog.events.apps, account, "events.apps"))
            validators.append(partial(describe_events, session, catalog, account))
        for validate_query in validators:
            try:
                validate_query()
            except OfframpError as error:
                if error.is_retryable:
                    raise
                yield Finding.from_failure(error.message)

    def _check_export_size(self) -> Iterator[Finding]:
        limit = EXPORT_SIZE_LIMIT
        try:
            with self._database.open_session() as session:
                inventory = build_inventory(session, self._context.catalog, self._account, size_limit=limit)
        except SizeLimitError:
            yield Finding.from_skip(
                f"{self._account} exceeds a test export's limit of {limit.row_count:,} rows "
                f"and {limit.byte_count // 2**20} MiB.",
                "Pass a smaller account.",
            )
        else:
            row_count = sum(table.size.row_count for table in inventory.tables)
            yield Finding.from_success(f"{self._account} has {format_count(row_count, 'row')}.")


def _describe_mismatches(resolved: ResolvedCatalog, role_name: str) -> Iterator[Finding]:
    """Yield one failure for all unreadable tables, and one for each other diagnostic of `resolved`."""
    unreadable_keys = {error.key for error in resolved.errors if isinstance(error, PrivilegeDiagnostic)}
    tables = [table for table in resolved.tables if f"{table.key}.columns" in unreadable_keys]
    if tables:
        # A clone inherits the grants of its original.
        grantee = quote_identifier(role_name.removesuffix(CLONE_SUFFIX))
        yield Finding.from_failure(
            f"{role_name} may not read exported columns of {format_count(len(tables), 'table')}.",
            f"Run GRANT SELECT ON {', '.join(table.relation.sql_name for table in tables)} TO {grantee}.",
        )
    covered_keys = {f"{table.key}.columns" for table in tables}
    for diagnostic in (*resolved.errors, *resolved.violations):
        if not (isinstance(diagnostic, PrivilegeDiagnostic) and diagnostic.key in covered_keys):
            remediation = "`offramp catalog check`, run as this role, lists every mismatch. Deploy a changed catalog."
            yield Finding.from_failure(str(diagnostic), remediation)
