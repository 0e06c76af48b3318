"""The database's cost of one day of hourly runs, compared with one daily run for the same events."""

import shlex
import sys
from datetime import UTC, datetime, time, timedelta
from functools import partial
from shutil import copytree

from benchmarks.commands import build_events_export_command
from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import Dataset, create_events_dataset
from benchmarks.measurement import Measurement, measure_command, print_table
from offramp.common.deployment import DAILY_RUN_HOUR_UTC

# A daily run compares the windows of the last four days, so a shorter history would flatter it.
_DAY_COUNT = 6
# The command line has no option for its clock, or for omitting the re-check, which both frequencies share.
_CLOCK_SCRIPT = """
import datetime, runpy, sys
from offramp_cli.export import events
events.DEFAULT_RECHECK_EVENTS = 0
now = datetime.datetime.fromisoformat(sys.argv[1])
events.export_events.__kwdefaults__["clock"] = lambda: now
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_hourly_suite(config: BenchmarkConfig) -> None:
    events_per_day = config.scale_row_count(1_000_000)
    dataset = create_events_dataset(config, "hourly", events_per_day * _DAY_COUNT, day_count=_DAY_COUNT)
    start = datetime.combine(dataset.first_day + timedelta(_DAY_COUNT - 2), time(DAILY_RUN_HOUR_UTC, 2), UTC)
    dataset.execute_sql(
        f"create table pending as select * from events where received_at >= '{start}'",
        f"delete from events where received_at >= '{start}'",
    )
    dataset.run_maintenance()
    export_at = partial(_export_events, config, dataset)
    export_at(start, "daily")
    copytree(config.temporary_directory / "daily", config.temporary_directory / "hourly")
    export_at(start, "hourly")

    hourly_runs = []
    for hour in range(1, 25):
        now = start + timedelta(hours=hour)
        dataset.execute_sql(
            "insert into events select * from pending "
            f"where received_at >= '{now - timedelta(hours=1)}' and received_at < '{now}'"
        )
        if hour == 24:
            dataset.run_maintenance()
        hourly_runs.append(export_at(now, "hourly"))
    daily_seconds = export_at(now, "daily").database_cpu_seconds

    print(f"## One day of {events_per_day:,} events")
    cases = {
        "1 daily run": daily_seconds,
        "24 hourly runs": sum(run.database_cpu_seconds for run in hourly_runs),
        "Of these, the one that looks for late commits": hourly_runs[-1].database_cpu_seconds,
    }
    print_table(
        ["", "database CPU s", "over the daily run"],
        ([case, f"{seconds:.2f}", f"{seconds / daily_seconds:.2f}"] for case, seconds in cases.items()),
    )


def _export_events(config: BenchmarkConfig, dataset: Dataset, now: datetime, frequency: str) -> Measurement:
    """Run the command at the time `now`, into a directory that is named after `frequency`."""
    command = f"{build_events_export_command(dataset)} --out {config.temporary_directory / frequency}"
    options = " --hourly" if frequency == "hourly" else ""
    launcher = shlex.join([sys.executable, "-c", _CLOCK_SCRIPT, now.isoformat()])
    return measure_command(config, f"{launcher} {command}{options}")
