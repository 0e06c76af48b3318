"""`offramp catalog`: draft the catalog, review and check it, and publish it as a register."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from offramp.common.formatting import format_count
from offramp_cli.commands.options import (
    CatalogPathOption,
    DsnOption,
    OutputDirectoryOption,
)
from offramp_cli.formatting import escape_unprintable

if TYPE_CHECKING:
    from offramp_cli.catalog_check.findings import Findings, TablePreview
    from offramp_cli.catalog_review.questions import Question

DEFAULT_TIME_BUDGET_SECONDS = 600
MAX_PRINTED_JSON_KEYS = 40

app = typer.Typer(help="Draft, review, check and publish the catalog.", no_args_is_help=True)


@app.command("init")
def run_init_command(
    dsn: DsnOption,
    catalog_path: Annotated[
        Path, typer.Option("--out", help="The catalog file. If it exists, only new tables and columns are added.")
    ],
    account_tables: Annotated[
        list[str] | None,
        typer.Option(
            "--account-table",
            help="The table with one row for each customer. Repeat it for a second kind of customer.",
        ),
    ] = None,
    account_key: Annotated[
        str | None, typer.Option("--account-key", help="The account table's id column.", show_default="the primary key")
    ] = None,
    account_columns: Annotated[
        list[str] | None,
        typer.Option("--account-column", help="A column that holds the account's id under another name. Repeatable."),
    ] = None,
    product_name: Annotated[
        str | None,
        typer.Option("--product", help="The product's name in file names.", show_default="the database's name"),
    ] = None,
) -> None:
    """Draft a catalog from the database's schema, and mark ambiguous tables and columns for review."""
    from offramp_cli.catalog_draft import write_draft

    additions = write_draft(
        dsn,
        catalog_path.expanduser(),
        *(account_tables or ()),
        account_key=account_key,
        account_columns=account_columns or (),
        product_name=product_name,
    )
    if not additions:
        _print_line(
            f"{catalog_path} already names every table and column. `offramp catalog check` lists any under review."
        )
        return
    new_column_count = sum(len(columns.safe) for columns in additions.new_columns.values())
    _print_line(
        f"Wrote {catalog_path}: {format_count(len(additions.scoped_tables), 'table')} scoped, "
        f"{len(additions.excluded_tables)} excluded"
        + (f", {format_count(new_column_count, 'column')} added to existing tables." if new_column_count else ".")
    )
    if additions.tables_under_review or additions.review_column_count:
        _print_line(
            f"Not exported until you review them: {format_count(len(additions.tables_under_review), 'table')} and "
            f"{format_count(additions.review_column_count, 'column')}. Run `offramp catalog review`."
        )
    if additions.attachment_count:
        _print_line(
            f"Uploaded files are not exported until you confirm "
            f"{format_count(additions.attachment_count, 'proposed attachment')}."
        )
    if additions.proposed_settings:
        _print_line(f"Commented out until you confirm them: {', '.join(additions.proposed_settings)}.")
    if additions.events and additions.events.review_reason:
        _print_line("The warehouse export has no events until you confirm the commented-out [events] section.")
    if additions.warehouse_candidates:
        _print_line(
            f"Customers can have {format_count(len(additions.warehouse_candidates), 'drafted table')} in their "
            "warehouse once you list them under [warehouse]."
        )
    if additions.events and additions.events.withheld_fields:
        _print_line(
            "Null in events until you review their columns and add them under [events]: "
            f"{', '.join(additions.events.withheld_fields)}."
        )
    if user_table := additions.likely_second_account_table:
        _print_line(
            f"Some rows have a user but no account. If a user can be a customer alone, draft a new file with "
            f"--account-table {user_table} after your own."
        )
    if column := additions.likely_account_column:
        _print_line(f"If {column} holds the account's id, draft a new file with --account-column {column}.")
    _print_line("Read the scopes, then run `offramp catalog check`.")


@app.command("check")
def run_check_command(
    dsn: DsnOption,
    catalog_path: CatalogPathOption,
    preview_account: Annotated[
        str | None, typer.Option("--account", help="Also print a preview of this account's export.")
    ] = None,
    time_budget_seconds: Annotated[
        int,
        typer.Option("--time-budget", metavar="SECONDS", min=1, help="The time limit for reading all accounts' rows."),
    ] = DEFAULT_TIME_BUDGET_SECONDS,
    script_path: Annotated[
        Path | None, typer.Option("--script", help="Also write the missing grants and indexes to this SQL file.")
    ] = None,
    skip_stores: Annotated[
        bool, typer.Option("--skip-stores", help="Read no attachment, for a machine without access to the stores.")
    ] = False,
    account_count: Annotated[int | None, typer.Option("--accounts", hidden=True)] = None,
) -> None:
    """Check the catalog against the schema and against the rows of all accounts.

    Exits with 1 if there is an error, and otherwise with 3 if a query did not finish.
    """
    from rich.console import Console
    from rich.text import Text

    from offramp_cli.catalog_check import check_catalog

    if account_count:
        typer.echo("--accounts has no effect: all accounts are compared.", err=True)
    start_time = time.monotonic()
    with Console(stderr=True).status("Checking the schema") as status:
        findings = check_catalog(
            dsn,
            catalog_path,
            preview_account=preview_account,
            time_budget_seconds=time_budget_seconds,
            skip_stores=skip_stores,
            on_progress=lambda check, number, count: status.update(
                Text(escape_unprintable(f"Query {number} of {count}: {check.key}: {check.description}"))
            ),
        )
    _print_findings(catalog_path, findings)
    if findings.table_count:
        _print_line(
            f"Checked {format_count(findings.row_count, 'row')} in {format_count(findings.table_count, 'table')} for "
            f"{format_count(findings.account_count, 'account')} in {time.monotonic() - start_time:.1f} s "
            f"(time budget: {time_budget_seconds} s)."
        )
    counts = [format_count(len(findings.errors), "error"), format_count(len(findings.warnings), "warning")]
    if findings.unchecked:
        counts.append(f"{format_count(len(findings.unchecked), 'check')} not finished")
    _print_line(f"{', '.join(counts)}.")
    if script_path:
        script_path.expanduser().write_text("".join(f"{statement}\n" for statement in findings.script), "utf-8")
    if findings.errors or findings.unchecked:
        raise typer.Exit(1 if findings.errors else 3)


@app.command("review")
def run_review_command(dsn: DsnOption, catalog_path: CatalogPathOption) -> None:
    """Ask about each table and column under review, with its evidence, and save each answer to the catalog."""
    from offramp.catalog.loader import read_catalog_text
    from offramp_cli.catalog_review import ReviewDialog, list_questions

    def read_questions() -> list["Question"]:
        return list_questions(read_catalog_text(catalog_path), str(catalog_path))

    exit_code = 0
    if (questions := read_questions()) and sys.stdin.isatty():
        try:
            ReviewDialog(dsn, catalog_path).run_dialog()
        except (KeyboardInterrupt, EOFError):
            _print_line("")
            exit_code = 130
        _print_line(f"Your answers are saved in {catalog_path}.")
    elif questions:
        for question in questions:
            _print_line(f"{question.subject}: {question.text}")
        typer.echo("Standard input is not a terminal. To answer, run this command in one, or edit the file.", err=True)
        exit_code = 1
    if open_count := len(read_questions()):
        _print_line(f"{format_count(open_count, 'question')} still open.")
    else:
        _print_line("No question is open. Run `offramp catalog check`.")
    raise typer.Exit(exit_code)


@app.command("docs")
def run_docs_command(
    dsn: DsnOption,
    catalog_path: CatalogPathOption,
    output_directory: OutputDirectoryOption,
    api_url: Annotated[str | None, typer.Option("--url", help="The export API's URL, for the page's examples.")] = None,
) -> None:
    """Write the public register of the export, as one HTML page."""
    from offramp.catalog.loader import load_catalog
    from offramp_cli.catalog_docs import write_register

    page_path = write_register(dsn, load_catalog(catalog_path), output_directory, api_url)
    _print_line(f"Wrote {page_path}")


def _print_findings(catalog_path: Path, findings: "Findings") -> None:
    if findings.previews:
        _print_previews(findings.previews)
    for severity, messages in (
        ("note", sorted(findings.notes)),
        ("warning", findings.warnings),
        ("not checked", findings.unchecked),
        ("error", findings.errors),
    ):
        for message in messages:
            _print_line(f"{catalog_path}: {severity}: {message}")
    if findings.script:
        for line in ("", "-- Run as the owner of the tables, outside a transaction.", *findings.script, ""):
            _print_line(line)


def _print_previews(previews: list["TablePreview"]) -> None:
    formatted_total = f"{sum(preview.row_count for preview in previews):,}"
    width = len(formatted_total)
    for preview in previews:
        _print_line(f"{preview.row_count:>{width},}  {preview.name}")
        for column, keys in preview.json_keys.items():
            omitted_count = len(keys) - MAX_PRINTED_JSON_KEYS
            suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
            _print_line(f"{'':{width}}    keys in {column}: {', '.join(keys[:MAX_PRINTED_JSON_KEYS])}{suffix}")
    _print_line(f"{formatted_total}  rows in total")


def _print_line(line: str) -> None:
    typer.echo(escape_unprintable(line))
