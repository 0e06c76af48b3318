"""The exit code of a command whose files are intact, but must not be taken for a complete copy."""

import typer

INCONSISTENT_EXIT_CODE = 3


def exit_if_inconsistent(consistent: bool) -> None:
    """Explain a manifest with `consistent: false`, and exit with INCONSISTENT_EXIT_CODE."""
    if not consistent:
        typer.echo(
            "Not consistent: the manifest has consistent: false. The files are intact and were kept, but they show "
            "more than one state of the database. A row that changed during the export may be repeated or missing; "
            "every other row appears exactly once. Export again, into a new directory.",
            err=True,
        )
        raise typer.Exit(INCONSISTENT_EXIT_CODE)
