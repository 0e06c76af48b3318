"""`offramp export`: write a full or warehouse export directly from the database to a directory."""

from datetime import date
from typing import Annotated, Literal

import typer

from offramp.common.formatting import format_count
from offramp.errors import Code, OfframpError
from offramp_cli.commands.exit_codes import exit_if_inconsistent
from offramp_cli.commands.options import (
    AccountOption,
    CatalogPathOption,
    DsnOption,
    OutputDirectoryOption,
    WorkerCountOption,
)
from offramp_cli.formatting import describe_attachments, describe_omitted_attachments

app = typer.Typer(help="Export one account into a directory, without AWS.", no_args_is_help=True)


@app.command("full")
def run_full_command(
    dsn: DsnOption,
    catalog_path: CatalogPathOption,
    account_id: AccountOption,
    output_directory: OutputDirectoryOption,
    worker_count: WorkerCountOption = None,
) -> None:
    """Write all of the account's data, as ZIP parts and manifest.json. Exits with 3 if they are not consistent."""
    from offramp.catalog.loader import load_catalog
    from offramp_cli.export.full import export_full

    result = export_full(
        dsn,
        load_catalog(catalog_path),
        account_id,
        output_directory,
        worker_count=worker_count,
        on_restart=_print_restart,
    )
    manifest = result.manifest
    row_count = sum(table.row_count for table in manifest.tables)
    typer.echo(
        f"Exported {format_count(row_count, 'row')} of {format_count(len(manifest.tables), 'table')} "
        f"in {format_count(len(manifest.parts), 'part')} to {output_directory}"
    )
    if summary := manifest.attachments:
        typer.echo(f"Included {describe_attachments(summary.included_count, summary.byte_count)}.")
        if omissions := describe_omitted_attachments(summary.missing_count, summary.too_large_count):
            typer.echo(omissions, err=True)
    _print_drift(result.drift_count)
    exit_if_inconsistent(manifest.consistent)


@app.command("events")
def run_events_command(
    dsn: DsnOption,
    catalog_path: CatalogPathOption,
    account_id: AccountOption,
    raw_start_day: Annotated[str, typer.Option("--from", metavar="DAY", help="The first UTC day, as YYYY-MM-DD.")],
    output_directory: OutputDirectoryOption,
    worker_count: WorkerCountOption = None,
    event_format: Annotated[
        Literal["ndjson", "parquet"] | None,
        typer.Option(
            "--format",
            case_sensitive=False,
            help="By default the directory's format, or ndjson in a new one. A change exports again from --from.",
        ),
    ] = None,
    recheck: Annotated[
        bool,
        typer.Option(
            "--recheck",
            help="Re-check every exported day for events that were not delivered. "
            "Without it, each call re-checks the next 2 million events.",
        ),
    ] = False,
    hourly: Annotated[
        bool,
        typer.Option(
            "--hourly",
            help="Also write today's events so far. Only the day's first call after 04:00 UTC looks for late commits "
            "and re-checks.",
        ),
    ] = False,
) -> None:
    """Write the account's events up to yesterday. A repeated run into the same directory adds only new events."""
    from offramp.catalog.loader import load_catalog
    from offramp_cli.export.events import export_events

    try:
        start_day = date.fromisoformat(raw_start_day.strip())
    except ValueError:
        raise OfframpError(Code.INVALID_REQUEST, f"--from takes a day as YYYY-MM-DD, not {raw_start_day!r}.") from None

    def print_format_change(previous_format: str) -> None:
        typer.echo(
            f"The format changes from {previous_format} to {event_format}, so the events are exported again from "
            f"{start_day}. The {previous_format} files stay, and get no more events.",
            err=True,
        )

    manifests = export_events(
        dsn,
        load_catalog(catalog_path),
        account_id,
        start_day,
        output_directory,
        recheck=recheck,
        hourly=hourly,
        worker_count=worker_count,
        event_format=event_format,
        on_format_change=print_format_change,
    )
    event_count = sum(manifest.row_count for manifest in manifests)
    file_count = sum(len(manifest.files) for manifest in manifests)
    complete_through = manifests[-1].complete_through
    progress = f"complete through {complete_through}" if complete_through else "no day is complete yet"
    typer.echo(
        f"Exported {format_count(event_count, 'event')} in {format_count(file_count, 'file')} "
        f"to {output_directory}; {progress}"
    )
    if unexportable_count := manifests[-1].unexportable_count:
        typer.echo(
            f"{format_count(unexportable_count, 'event')} cannot be exported: ts or received_at is infinite, or is "
            "not in epoch milliseconds. Correct the rows, or skip them with events.where.",
            err=True,
        )


@app.command("tables")
def run_tables_command(
    dsn: DsnOption,
    catalog_path: CatalogPathOption,
    account_id: AccountOption,
    output_directory: OutputDirectoryOption,
    worker_count: WorkerCountOption = None,
    recheck: Annotated[
        bool,
        typer.Option("--recheck", help="Read every row and hash every file, and rewrite the files that differ."),
    ] = False,
) -> None:
    """Write the account's warehouse.tables as Delta Lake tables. A repeated run writes only what has changed."""
    from offramp.catalog.loader import load_catalog
    from offramp_cli.export.tables import export_tables

    result = export_tables(
        dsn,
        load_catalog(catalog_path),
        account_id,
        output_directory,
        recheck=recheck,
        worker_count=worker_count,
        on_restart=_print_restart,
    )
    tables = result.manifest.tables
    typer.echo(
        f"Exported {format_count(len(tables), 'table')} with "
        f"{format_count(sum(table.row_count for table in tables), 'row')} to {output_directory}; "
        f"{sum(table.is_changed for table in tables)} changed, "
        f"{format_count(len(result.written_files), 'file')} written"
    )
    for directory in result.unlisted_directories:
        typer.echo(f"{directory} is not in warehouse.tables, so it was not updated.", err=True)
    _print_drift(result.drift_count)


def _print_restart(attempt_number: int) -> None:
    from offramp.engine.full.attempts import MAX_ATTEMPTS

    typer.echo(f"The database snapshot was lost. Starting attempt {attempt_number} of {MAX_ATTEMPTS}.", err=True)


def _print_drift(drift_count: int) -> None:
    if drift_count:
        typer.echo(
            f"{drift_count} unclassified tables or columns were left out; `offramp catalog check` names them.", err=True
        )
