"""`offramp demo`: run both exports of the example product on a local stack."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from offramp_cli.commands.verify import print_report
from offramp_cli.local.prerequisites import install_exit_signal_handlers, require_local_extra


def run_demo_command(
    output_directory: Annotated[
        Path, typer.Option("--out", help="The output directory for full/ and warehouse/.")
    ] = Path("offramp-demo"),
) -> None:
    """Run the whole stack on this machine, and fetch both exports of an example product from it."""
    require_local_extra()
    from offramp_cli.local.demo import run_demo
    from offramp_cli.local.demo_query import run_demo_query

    install_exit_signal_handlers()
    output_directory = output_directory.expanduser()
    reports = run_demo(output_directory)
    typer.echo()
    for report in reports:
        print_report(report)

    typer.echo(f"\nEvents joined to a table, in DuckDB:\n\n{run_demo_query(output_directory / 'warehouse')}", nl=False)

    executable = "offramp" if shutil.which("offramp") else shlex.quote(sys.argv[0])
    part_path = min(output_directory.glob("full/*.zip"))
    events_path = min(output_directory.glob("warehouse/events/*/*/*.gz"))
    typer.echo(
        "\nTry next:\n"
        f"  unzip -l {shlex.quote(str(part_path))}\n"
        f"  gzip -dc {shlex.quote(str(events_path))} | head -1\n"
        f"  {executable} serve                # the same stack left running, with the customers' portal\n"
        f"  {executable} catalog init --help  # draft a catalog for your own database"
    )
