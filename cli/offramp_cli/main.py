"""The entry point of the offramp command. It registers the subcommands, and turns an error into an exit code."""

import gc
import sys

import typer

from offramp.errors import OfframpError
from offramp_cli.commands import catalog, demo, deployment, export, load, pull, serve, sync, verify

app = typer.Typer(
    help="Lets the customers of a SaaS product take their data out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("demo")(demo.run_demo_command)
app.command("serve")(serve.run_serve_command)
app.add_typer(export.app, name="export")
app.add_typer(catalog.app, name="catalog")
app.add_typer(deployment.app, name="deployment")
app.command("pull")(pull.run_pull_command)
app.command("sync")(sync.run_sync_command)
app.command("verify")(verify.run_verify_command)
app.command("load")(load.run_load_command)


def main() -> None:
    # By default, the garbage collector scans the imported modules repeatedly, and once more on exit.
    gc.set_threshold(100_000)
    try:
        app()
    except (OfframpError, OSError) as error:
        sys.exit(f"offramp: {error}")
    finally:
        gc.freeze()
