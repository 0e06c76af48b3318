"""`offramp verify`: check a downloaded export against its manifests."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from offramp.common.formatting import format_count
from offramp_cli.commands.exit_codes import exit_if_inconsistent
from offramp_cli.formatting import escape_unprintable

if TYPE_CHECKING:
    from offramp_cli.verification import VerificationReport


def run_verify_command(
    path: Annotated[Path, typer.Argument(help="A full export's directory or ZIP, or a warehouse export's directory.")],
) -> None:
    """Check an export against its manifests: every file's size, hash and row count. Exits with 3 if inconsistent."""
    from offramp_cli.verification import verify_exports

    reports = verify_exports(path.expanduser())
    for report in reports:
        print_report(report)
    if any(report.errors for report in reports):
        raise typer.Exit(1)
    exit_if_inconsistent(all(report.consistent for report in reports))


def print_report(report: "VerificationReport") -> None:
    for error in report.errors:
        typer.echo(f"fault: {error}")
    for note in report.notes:
        typer.echo(f"note: {note}")
    if report.errors:
        typer.echo(f"Not verified: {report.path} has {format_count(len(report.errors), 'fault')}.")
    else:
        suffix = "" if report.consistent else ", not consistent"
        typer.echo(escape_unprintable(f"Verified {report.path}: {report.summary}{suffix}."))
