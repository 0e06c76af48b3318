"""Runs both exports of the example product, and downloads them through the API as a customer does."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console

from offramp.errors import Code, OfframpError
from offramp_cli import client, example, verification
from offramp_cli.client.display import show_pull_progress
from offramp_cli.export.output_directory import open_output_directory
from offramp_cli.local.example_stack import run_example_stack
from offramp_cli.local.host import Host
from offramp_cli.local.progress import create_progress_console, report_step

EXPORT_DIRECTORY_NAMES = ("full", "warehouse")
# This file marks the two export directories beside it as created by the demo, and so as safe to replace.
MARKER_FILE_NAME = ".offramp-demo"
BACKFILL_TIMEOUT_SECONDS = 300
TABLE_NAMES = ["campaigns", "conversion_items", "identities"]


def run_demo(output_directory: Path) -> list[verification.VerificationReport]:
    """Write both exports under `output_directory`, and return their verification reports."""
    console = create_progress_console()
    with _replace_exports(output_directory) as staging_directory, run_example_stack(console) as (stack, product):
        host = Host(stack, example.ACCOUNT)
        with report_step(console, f"Create an export key for the account {host.account}"):
            export_key = host.create_export_key("Our next provider")
        with (
            report_step(console, "Fetch the full export with that key", show_spinner=False),
            show_pull_progress(console) as listener,
        ):
            full_report = client.pull(stack.url, export_key, staging_directory / "full", listener=listener)
        _export_warehouse(console, host, product, staging_directory / "warehouse")
        [warehouse_report] = verification.verify_exports(staging_directory / "warehouse")
        warehouse_report.raise_if_invalid()
    full_report.path, warehouse_report.path = output_directory / "full", output_directory / "warehouse"
    return [full_report, warehouse_report]


@contextmanager
def _replace_exports(output_directory: Path) -> Iterator[Path]:
    """Yield a staging directory. On success, its two exports replace those in `output_directory`."""
    existing_paths = [path for name in EXPORT_DIRECTORY_NAMES if (path := output_directory / name).exists()]
    if existing_paths and not (output_directory / MARKER_FILE_NAME).exists():
        raise OfframpError(
            Code.CONFLICT, f"{existing_paths[0]} exists and was not created by the demo. Choose another --out."
        )
    with open_output_directory(output_directory) as output:
        yield output.staging_directory
        (output_directory / MARKER_FILE_NAME).touch()
        for name in EXPORT_DIRECTORY_NAMES:
            shutil.rmtree(output_directory / name, ignore_errors=True)
            output.get_staging_path(name).replace(output_directory / name)


def _export_warehouse(console: Console, host: Host, product: example.Example, directory: Path) -> None:
    """Run the warehouse export before and after a change of rows, and sync `directory` after each run."""
    with report_step(console, f"Export the events and {len(TABLE_NAMES)} tables with the daily trigger"):
        host.call_api("PUT", "/warehouse", json={"startDay": product.first_day.isoformat(), "tables": TABLE_NAMES})
        host.stack.wait_for(host.stack.fire_daily())
        _wait_for_runs(host)
    with report_step(console, "Create a read key, and sync the files with it"):
        read_key = host.create_read_key("Our analyst")
        result = client.sync(host.stack.url, read_key, directory)
    console.print(f"         {result.summary}")
    with report_step(console, "Update and delete some rows, run again, and sync again"):
        example.change_records(product.owner_dsn)
        host.call_api("POST", "/warehouse/runs")
        run = _wait_for_runs(host)
        result = client.sync(host.stack.url, read_key, directory)
    console.print(f"         {run['changedTables']} of {run['tables']} tables changed; {result.summary}")


def _wait_for_runs(host: Host) -> dict[str, Any]:
    """Wait until no run is active, and return the newest. Each run of a backfill starts the next one."""
    deadline = time.monotonic() + BACKFILL_TIMEOUT_SECONDS
    while host.call_api("GET", "/warehouse").json()["running"]:
        if time.monotonic() > deadline:
            raise OfframpError(
                Code.WORKFLOW_STOPPED,
                f"The warehouse export was still running after {BACKFILL_TIMEOUT_SECONDS} seconds.",
            )
        time.sleep(0.2)
    runs: list[dict[str, Any]] = host.call_api("GET", "/warehouse/runs").json()["runs"]
    for run in runs:
        if error := run["error"]:
            raise OfframpError(Code(error["code"]), error["message"])
    return runs[0]
