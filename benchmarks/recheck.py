"""The database's cost of re-checking exported events, compared with a bare COPY of them."""

import shlex
import sys
from collections import defaultdict

from benchmarks.commands import build_events_export_command, build_psql_command
from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import Dataset, create_events_dataset
from benchmarks.measurement import Measurement, compute_median, measure_command, print_table
from benchmarks.peers import CSV_COPY, build_events_query

_SHAPES = {"1 app, a year": (1, 365), "50 apps, two years": (50, 729)}  # app count and day count
_NO_RECHECK = "A call without a re-check"
# The command line has no option for this.
_NO_RECHECK_SCRIPT = """
import runpy, sys
from offramp_cli.export import events
events.DEFAULT_RECHECK_EVENTS = 0
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_recheck_suite(config: BenchmarkConfig) -> None:
    for name, (app_count, day_count) in _SHAPES.items():
        dataset = create_events_dataset(
            config, f"recheck_{app_count}", config.scale_row_count(1_000_000), day_count=day_count, app_count=app_count
        )
        print(f"## Re-checking {dataset.count_exported_events():,} events of {name}")
        medians = _measure_rechecks(config, dataset)
        copy_seconds = medians[CSV_COPY].database_cpu_seconds
        baseline_seconds = medians[_NO_RECHECK].database_cpu_seconds
        print_table(
            ["", "wall s", "client CPU s", "database CPU s", "re-check over COPY", "peak MB"],
            (
                [
                    case,
                    f"{median.wall_seconds:.2f}",
                    f"{median.client_cpu_seconds:.2f}",
                    f"{median.database_cpu_seconds:.2f}",
                    f"{(median.database_cpu_seconds - baseline_seconds) / copy_seconds:.2f}"
                    if copy_seconds and case not in (CSV_COPY, _NO_RECHECK)
                    else "",
                    f"{median.peak_mb:.0f}",
                ]
                for case, median in medians.items()
            ),
        )


def _measure_rechecks(config: BenchmarkConfig, dataset: Dataset) -> dict[str, Measurement]:
    """Return the median of each case. A re-check is measured as a whole call of the command."""
    copy_command = build_psql_command(
        config, dataset.dsn, f"copy ({build_events_query(dataset)}) to stdout (format csv)"
    )
    export_command = build_events_export_command(dataset)
    recheck_command = f"{export_command} --recheck"
    commands = {
        CSV_COPY: copy_command,
        _NO_RECHECK: f"{shlex.join([sys.executable, '-c', _NO_RECHECK_SCRIPT])} {export_command}",
        "Nothing changed": recheck_command,
    }
    measure_command(config, recheck_command)
    measurements = defaultdict(list)
    for _ in range(config.round_count):
        for case, command in commands.items():
            measurements[case].append(measure_command(config, command, keep_previous_output=True))
    for _ in range(config.round_count):
        dataset.execute_sql(
            f"delete from events where id in (select distinct on (occurred_at::date) id from events "
            f"where {dataset.build_events_condition()})"
        )
        dataset.run_maintenance()
        measurement = measure_command(config, recheck_command, keep_previous_output=True)
        measurements["An event deleted from every day"].append(measurement)
    return {case: compute_median(samples) for case, samples in measurements.items()}
