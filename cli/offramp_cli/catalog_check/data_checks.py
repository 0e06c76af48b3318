"""Run the queries that read all accounts' rows, within a time budget."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from offramp.catalog.diagnostics import Diagnostic
from offramp.errors import OfframpError
from offramp.postgres.database import Database
from offramp.postgres.session import MAX_STATEMENT_SECONDS, Row, Session
from offramp_cli.catalog_check.findings import Findings

# Takes the check that starts, its one-based number and the number of checks.
ProgressCallback = Callable[["DataCheck", int, int], None]


@dataclass(frozen=True)
class DataCheck:
    key: str  # the catalog key that the findings refer to
    description: str  # what `query` looks for
    query: str  # returns one row
    report_result: Callable[[Findings, Row], None]

    def estimate_cost(self, session: Session) -> float:
        [([explanation],)] = session.query_rows(f"explain (format json) {self.query}", self.key)
        return float(explanation["Plan"]["Total Cost"])


def run_data_checks(
    database: Database,
    checks: Sequence[DataCheck],
    findings: Findings,
    time_budget_seconds: float,
    on_progress: ProgressCallback,
) -> None:
    """Run `checks` in order, and add those that do not finish to `findings.unchecked`.

    Each but the last may use half of the remaining time, so that one slow query cannot displace all others.
    """
    deadline = time.monotonic() + time_budget_seconds
    for number, check in enumerate(checks, 1):
        on_progress(check, number, len(checks))
        remaining_seconds = deadline - time.monotonic()
        timeout_seconds = min(remaining_seconds / (1 if number == len(checks) else 2), MAX_STATEMENT_SECONDS)
        with findings.collect_errors():
            if reason := _run_check(database, check, findings, round(timeout_seconds, 3)):
                findings.unchecked.append(str(Diagnostic(check.key, f"{check.description}: {reason}")))


def _run_check(database: Database, check: DataCheck, findings: Findings, timeout_seconds: float) -> str | None:
    """Run `check`, and return the reason if it did not finish."""
    if timeout_seconds <= 0:
        return "the time budget was used up. Raise --time-budget."
    start_time = time.monotonic()
    try:
        # One snapshot for all checks would delay vacuum, and the lock monitor can terminate a session.
        with replace(database, statement_timeout_seconds=timeout_seconds).open_session() as session:
            [row] = session.query_rows(check.query, check.key)
    except OfframpError as error:
        if time.monotonic() - start_time >= timeout_seconds:
            remediation = "check a smaller copy" if timeout_seconds == MAX_STATEMENT_SECONDS else "raise --time-budget"
            return f"the query timed out after {timeout_seconds:.1f} s. Create any missing index, or {remediation}."
        if error.is_retryable:
            return error.message.removeprefix(f"{check.key}: ")
        raise
    check.report_result(findings, row)
    return None
