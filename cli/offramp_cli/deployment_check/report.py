"""Collects and prints the findings. One cause that many functions report is printed once."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import typer

from offramp.common.formatting import format_count
from offramp.common.probe_models import Check, Finding, Outcome
from offramp_cli.formatting import escape_unprintable

_INCOMPLETE_EXIT_CODE = 3
_MAX_MESSAGES_PER_REMEDIATION = 5
_OUTCOME_WIDTH = max(map(len, Outcome)) + 2
_CHECK_WIDTH = max(map(len, Check)) + 2
_COLORS = {Outcome.PASSED: "green", Outcome.WARNING: "yellow", Outcome.SKIPPED: "yellow", Outcome.FAILED: "red"}


class _Entry(NamedTuple):
    finding: Finding
    function_name: str | None


class Report:
    def __init__(self) -> None:
        self._entries: dict[Check, list[_Entry]] = defaultdict(list)
        self._printed_checks: set[Check] = set()

    def add_findings(self, check: Check, findings: Iterable[Finding], function_name: str | None = None) -> None:
        self._entries[check] += (_Entry(finding, function_name) for finding in findings)

    def has_passed(self, check: Check) -> bool:
        return check in self._entries and all(entry.finding.is_successful for entry in self._entries[check])

    @property
    def exit_code(self) -> int:
        if self._list_checks(Outcome.FAILED):
            return 1
        return _INCOMPLETE_EXIT_CODE if self._list_checks(Outcome.SKIPPED) else 0

    def print_findings(self) -> None:
        """Print the checks that were added since the last call."""
        for check in Check:
            if check in self._entries and check not in self._printed_checks:
                self._printed_checks.add(check)
                _print_check(check, self._entries[check])

    def print_summary(self) -> None:
        if failed_checks := self._list_checks(Outcome.FAILED):
            typer.echo(f"\nFailed: {', '.join(failed_checks)}.")
        elif skipped_checks := self._list_checks(Outcome.SKIPPED):
            typer.echo(f"\nIncomplete. No check failed, but these were skipped: {', '.join(skipped_checks)}.")
        elif warning_checks := self._list_checks(Outcome.WARNING):
            typer.echo(f"\nPassed, with {format_count(len(warning_checks), 'warning')}.")
        else:
            typer.echo("\nPassed.")

    def _list_checks(self, outcome: Outcome) -> list[Check]:
        return [
            check for check in Check if any(entry.finding.outcome is outcome for entry in self._entries.get(check, ()))
        ]


def _print_check(check: Check, entries: list[_Entry]) -> None:
    """Print one group of lines for each outcome and remediation. A success is printed only if all entries are one."""
    function_count = len({entry.function_name for entry in entries})
    groups: dict[tuple[Outcome, str], list[_Entry]] = defaultdict(list)
    for entry in [entry for entry in entries if entry.finding.outcome is not Outcome.PASSED] or entries:
        groups[entry.finding.outcome, entry.finding.remediation].append(entry)
    for (outcome, remediation), group in groups.items():
        # The messages of different functions differ only in details, such as the role's ARN.
        lines = [entry.finding.message for entry in group if entry.function_name == group[0].function_name]
        if (omitted_count := len(lines) - _MAX_MESSAGES_PER_REMEDIATION) > 0:
            lines[-omitted_count:] = [f"… and {omitted_count} more."]
        names = sorted({entry.function_name for entry in group if entry.function_name})
        if function_count > 1 and outcome is Outcome.PASSED:
            lines[0] += f" ({function_count} functions)"
        elif function_count > 1 and outcome is not Outcome.SKIPPED:
            lines.append(f"In {len(names)} of {function_count} functions: {', '.join(names)}.")
        if remediation:
            lines.append(f"Fix: {remediation}")
        label = typer.style(outcome.ljust(_OUTCOME_WIDTH), fg=_COLORS[outcome]) + check.ljust(_CHECK_WIDTH)
        typer.echo(label + ("\n" + " " * (_OUTCOME_WIDTH + _CHECK_WIDTH)).join(map(escape_unprintable, lines)))
