"""`offramp load`: load a full export into PostgreSQL or DuckDB."""

from pathlib import Path
from typing import Annotated

import typer

from offramp.common.formatting import format_count
from offramp_cli.commands.exit_codes import exit_if_inconsistent
from offramp_cli.formatting import escape_unprintable


def run_load_command(
    path: Annotated[Path, typer.Argument(help="A full export's directory or ZIP.")],
    target: Annotated[
        str, typer.Option("--to", help="A PostgreSQL database, as postgresql://user@host/name, or a DuckDB file.")
    ],
    schema: Annotated[str | None, typer.Option("--schema", help="Create every table in this schema.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Overwrite the tables, types and files that have the export's names.")
    ] = False,
    attachments_directory: Annotated[
        Path | None, typer.Option("--attachments", help="Unpack the uploaded files into files/ in this directory.")
    ] = None,
    cache_mb: Annotated[
        int, typer.Option("--cache-mb", min=64, help="For DuckDB: the memory for rows, besides that for the keys.")
    ] = 64,
) -> None:
    """Verify a full export and load it in one transaction, with its types and keys. Exits with 3 if inconsistent."""
    from rich.console import Console
    from rich.text import Text

    from offramp_cli.load import load_export

    with Console(stderr=True).status("") as status:
        report = load_export(
            path.expanduser(),
            target,
            schema=schema,
            replace=replace,
            attachments_directory=attachments_directory and attachments_directory.expanduser(),
            cache_mb=cache_mb,
            show_progress=lambda text: status.update(Text(escape_unprintable(text))),
        )
    for note in report.notes:
        typer.echo(f"note: {note}")
    typer.echo(f"Loaded {format_count(report.row_count, 'row')} into {format_count(report.table_count, 'table')}.")
    if report.attachment_count:
        attachments = format_count(report.attachment_count, "attachment")
        if attachments_directory:
            typer.echo(f"Unpacked {attachments} into {attachments_directory / 'files'}.")
        else:
            typer.echo(f"The export also has {attachments}; --attachments DIRECTORY unpacks them.")
    exit_if_inconsistent(report.consistent)
