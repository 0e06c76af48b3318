"""`offramp pull`: download a full export from the export API."""

from pathlib import Path
from typing import Annotated

import typer

from offramp_cli.commands.exit_codes import exit_if_inconsistent
from offramp_cli.commands.options import read_key
from offramp_cli.commands.verify import print_report


def run_pull_command(
    api_url: Annotated[str, typer.Option("--url", help="The URL of the vendor's export API.")],
    output_directory: Annotated[
        Path, typer.Option("--out", help="The output directory for the parts and manifest.json.")
    ],
    concurrency: Annotated[
        int, typer.Option("--parallel", min=1, max=16, help="The number of parts to download in parallel.")
    ] = 4,
) -> None:
    """Download and verify a full export with the key in OFFRAMP_KEY. A repeated run downloads only missing parts."""
    from offramp_cli import client
    from offramp_cli.client.display import show_pull_progress

    export_key = read_key("export key")
    with show_pull_progress() as listener:
        report = client.pull(
            api_url, export_key, output_directory.expanduser(), parallel=concurrency, listener=listener
        )
    print_report(report)
    exit_if_inconsistent(report.consistent)
