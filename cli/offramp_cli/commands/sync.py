"""`offramp sync`: mirror the hosted copy of the warehouse export into a directory."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from offramp_cli.commands.exit_codes import INCONSISTENT_EXIT_CODE
from offramp_cli.commands.options import read_key


def run_sync_command(
    api_url: Annotated[str, typer.Option("--url", help="The URL of the vendor's export API.")],
    output_directory: Annotated[Path, typer.Option("--out", help="The directory to keep up to date.")],
    tables_only: Annotated[
        bool, typer.Option("--tables-only", help="Mirror only the tables, without events and erasure notices.")
    ] = False,
    concurrency: Annotated[
        int, typer.Option("--parallel", min=1, max=32, help="The number of files to download in parallel.")
    ] = 16,
    recheck: Annotated[
        bool, typer.Option("--recheck", help="Also hash the files that have not changed since the last sync.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Print the summary even if the output is not a terminal.")
    ] = False,
) -> None:
    """Mirror the warehouse export with the read key in OFFRAMP_KEY. Exits with 3 if runs expired unfetched."""
    from offramp_cli import client
    from offramp_cli.client.display import show_sync_progress

    key = read_key("read key")
    with show_sync_progress() as listener:
        result = client.sync(
            api_url,
            key,
            output_directory.expanduser(),
            tables_only=tables_only,
            parallel=concurrency,
            recheck=recheck,
            listener=listener,
        )
    # cron mails any output.
    if verbose or sys.stdout.isatty():
        typer.echo(f"Synced {output_directory}: {result.summary}.")
    for warning in result.warnings:
        typer.echo(warning, err=True)
    if not result.is_complete:
        raise typer.Exit(INCONSISTENT_EXIT_CODE)
