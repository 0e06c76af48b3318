"""python -m benchmarks [SUITE ...]: runs the suites and prints the results as Markdown tables."""

import argparse
import os
import platform
import tempfile
from pathlib import Path

from benchmarks import (
    attachments,
    catalog_check,
    event_formats,
    features,
    hourly,
    loading,
    peers,
    reading,
    recheck,
    routes,
    run_cost,
    service,
    shapes,
    sync,
    tables,
)
from benchmarks.config import BenchmarkConfig
from offramp_cli.local.postgres import run_embedded_postgres

SUITES = {
    "events": peers.run_events_suite,
    "formats": event_formats.run_formats_suite,
    "recheck": recheck.run_recheck_suite,
    "hourly": hourly.run_hourly_suite,
    "tables": tables.run_tables_suite,
    "large-tables": tables.run_large_tables_suite,
    "full": peers.run_full_suite,
    "wide": peers.run_wide_suite,
    "narrow": shapes.run_narrow_suite,
    "apps": shapes.run_apps_suite,
    "attachments": attachments.run_attachments_suite,
    "attachments-workflow": attachments.run_attachments_workflow_suite,
    "load": loading.run_load_suite,
    "shapes": shapes.run_shapes_suite,
    "check": catalog_check.run_check_suite,
    "imports": service.run_imports_suite,
    "features": features.run_features_suite,
    "routes": routes.run_routes_suite,
    "run-cost": run_cost.run_cost_suite,
    "reading": reading.run_reading_suite,
    "sync": sync.run_sync_suite,
}
DEFAULT_SUITES = ["events", "wide", "narrow", "apps", "routes", "tables", "features"]
# The data fits in memory and no background process runs, so that measurements differ only in the exporter.
POSTGRES_SETTINGS = {
    "shared_buffers": "6GB",
    "autovacuum": "off",
    "max_wal_size": "16GB",
    "maintenance_work_mem": "512MB",
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
parser.add_argument("--all", action="store_true", help=f"run every suite; the default is {', '.join(DEFAULT_SUITES)}")
parser.add_argument("--rounds", type=int, default=3, help="runs of each command; the median is reported")
parser.add_argument("--scale", type=float, default=1, help="multiplier for the row counts")
options = parser.parse_args()
if unknown_suites := set(options.suites) - SUITES.keys():
    parser.error(f"unknown suite {', '.join(unknown_suites)}; expected any of {', '.join(SUITES)}")

print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, median of {options.rounds}\n")
for suite_name in options.suites or (SUITES if options.all else DEFAULT_SUITES):
    with run_embedded_postgres(POSTGRES_SETTINGS) as server, tempfile.TemporaryDirectory() as temporary_directory:
        SUITES[suite_name](BenchmarkConfig(server, Path(temporary_directory), options.rounds, options.scale))
