"""`offramp serve`: run a local stack until it is interrupted."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from offramp.errors import Code, OfframpError
from offramp_cli.formatting import escape_unprintable
from offramp_cli.local.prerequisites import install_exit_signal_handlers, require_local_extra


def run_serve_command(
    dsn: Annotated[
        str | None,
        typer.Option(
            "--dsn",
            help="Your database, as postgresql://user@host/name; with --catalog, also from OFFRAMP_DSN.",
            show_default="the example product",
        ),
    ] = None,
    catalog_path: Annotated[Path | None, typer.Option("--catalog", help="The catalog file for --dsn.")] = None,
    account_id: Annotated[
        str | None,
        typer.Option(
            "--account", help="The account of the export key and portal link.", show_default="the first open account"
        ),
    ] = None,
    port: Annotated[
        int, typer.Option("--port", min=0, max=65535, help="The API's port.", show_default="a free port")
    ] = 0,
) -> None:
    """Run the whole stack on this machine until Ctrl-C. Prints its URL, an export key and a portal link."""
    require_local_extra()
    from offramp_cli.local import names
    from offramp_cli.local.server import serve_database, serve_example

    # Read OFFRAMP_DSN only with --catalog, so that the example product still starts in a shell that sets it.
    if catalog_path is not None and dsn is None:
        dsn = os.environ.get("OFFRAMP_DSN")
    if dsn is not None and catalog_path is not None:
        server = serve_database(dsn, catalog_path.expanduser(), account_id, port)
    elif dsn is None and catalog_path is None:
        server = serve_example(account_id, port)
    else:
        raise OfframpError(Code.INVALID_REQUEST, "Give both --dsn and --catalog, or neither for the example product.")

    install_exit_signal_handlers()
    with server as (host, notes):
        api_url, export_key = host.stack.url, host.create_export_key("offramp serve")
        typer.echo(
            f"\nURL      {api_url}\n"
            f"Account  {escape_unprintable(host.account)}\n"
            f"Key      {export_key}\n"
            f"AWS      {host.stack.emulator.url} (region {names.REGION}, access key and secret `{names.ACCESS_KEY}`)\n"
            f"Portal   {host.create_portal_link()}\n\n"
            f"Try: OFFRAMP_KEY={export_key} offramp pull --url {api_url} --out pulled"
        )
        for note in notes:
            typer.echo(note)
        typer.echo("A portal link works once: Enter makes another. Ctrl-C stops the stack and discards what it stored.")
        with suppress(KeyboardInterrupt):
            for _ in sys.stdin:
                typer.echo(f"Portal   {host.create_portal_link()}")
            while True:
                time.sleep(3600)
