"""Measuring a command's wall time, and its CPU time and memory in the client and the database."""

import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import psutil
import psycopg

from benchmarks.config import BenchmarkConfig
from offramp_cli.local.postgres import Postgres

# A child process inherits its parent's peak memory until it exceeds it, so a small process starts the command.
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(["bash", "-e", "-o", "pipefail", "-c", sys.argv[1]], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
_BACKEND_EXIT_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Measurement:
    wall_seconds: float
    client_cpu_seconds: float
    database_cpu_seconds: float
    peak_mb: float  # of the largest process
    output_mb: float


@dataclass(frozen=True)
class Candidate:
    name: str
    command: str  # run by bash, in an empty directory
    is_output_exact: Callable[[Path], bool] | None = None
    required_programs: Sequence[str] = ()


def measure_command(config: BenchmarkConfig, command: str, *, keep_previous_output: bool = False) -> Measurement:
    """Run `command` once in `config.output_directory`, which is emptied first unless `keep_previous_output`."""
    output_directory = config.output_directory
    if not keep_previous_output:
        shutil.rmtree(output_directory, ignore_errors=True)
        output_directory.mkdir(parents=True)
    initial_database_cpu_seconds = measure_database_cpu(config.server)
    launcher_output = subprocess.check_output(
        [sys.executable, "-S", "-c", _LAUNCHER_SCRIPT, command], cwd=output_directory
    )
    wall_seconds, client_cpu_seconds, max_rss = map(float, launcher_output.split())
    output_bytes = sum(
        path.stat().st_size for path in output_directory.rglob("*") if path.suffix in (".gz", ".parquet", ".zip")
    )
    return Measurement(
        wall_seconds=wall_seconds,
        client_cpu_seconds=client_cpu_seconds,
        database_cpu_seconds=measure_database_cpu(config.server) - initial_database_cpu_seconds,
        peak_mb=max_rss * _MAXRSS_UNIT_BYTES / 1e6,
        output_mb=output_bytes / 1e6,
    )


def compare_commands(config: BenchmarkConfig, candidates: Sequence[Candidate]) -> dict[str, Measurement]:
    """Print and return the median measurement of each of `candidates`, by name.

    The runs are interleaved, so that a change in machine load affects all candidates equally.
    """
    available_candidates = []
    for candidate in candidates:
        if all(map(shutil.which, candidate.required_programs)):
            available_candidates.append(candidate)
        else:
            print(f"Skipped: {candidate.name} requires {', '.join(candidate.required_programs)}.")
    measurements: dict[str, list[Measurement]] = {candidate.name: [] for candidate in available_candidates}
    exactness: dict[str, str] = {}
    for round_index in range(config.round_count):
        for candidate in available_candidates:
            measurements[candidate.name].append(measure_command(config, candidate.command))
            if round_index == 0 and candidate.is_output_exact:
                exactness[candidate.name] = "exact" if candidate.is_output_exact(config.output_directory) else "differ"
    medians = {name: compute_median(samples) for name, samples in measurements.items()}
    print_measurements(medians, exactness)
    return medians


def print_measurements(medians: Mapping[str, Measurement], exactness: Mapping[str, str] | None = None) -> None:
    print_table(
        ["", "wall s", "client CPU s", "database CPU s", "peak MB", "output MB", "values"],
        (
            [
                name,
                f"{median.wall_seconds:.2f}",
                f"{median.client_cpu_seconds:.2f}",
                f"{median.database_cpu_seconds:.2f}",
                f"{median.peak_mb:.0f}",
                f"{median.output_mb:.1f}",
                (exactness or {}).get(name, ""),
            ]
            for name, median in medians.items()
        ),
    )


def print_ratios(ratios: Mapping[str, tuple[float, float]]) -> None:
    """Print each numerator over its denominator, or nothing if that is 0, as a CPU time can be at a small `--scale`."""
    rows = ([name, f"{dividend / divisor:.2f}" if divisor else ""] for name, (dividend, divisor) in ratios.items())
    print_table(["Ratio", ""], rows)


def compute_median(measurements: Sequence[Measurement]) -> Measurement:
    """Return the median of each field of `measurements`."""
    return Measurement(*map(statistics.median, zip(*map(astuple, measurements), strict=True)))


def measure_database_cpu(server: Postgres) -> float:
    """Wait for the client backends of `server` to exit, and return the CPU seconds of all its exited backends.

    The postmaster accumulates the CPU time of its exited children.
    """
    with psycopg.connect(server.dsn) as connection:
        postmaster = psutil.Process(psutil.Process(connection.info.backend_pid).ppid())
        background_pids = {pid for (pid,) in connection.execute("select pid from pg_stat_activity where datid is null")}
    backends = [child for child in postmaster.children() if child.pid not in background_pids and _is_postgres(child)]
    # A backend that has accessed gigabytes of shared memory is slow to exit.
    _, running_backends = psutil.wait_procs(backends, timeout=_BACKEND_EXIT_TIMEOUT_SECONDS)
    if running_backends:
        pids = [backend.pid for backend in running_backends]
        raise TimeoutError(f"The backends {pids} did not exit within {_BACKEND_EXIT_TIMEOUT_SECONDS} seconds.")
    cpu_times = postmaster.cpu_times()
    return cpu_times.children_user + cpu_times.children_system


def _is_postgres(process: psutil.Process) -> bool:
    """Return whether `process` is a PostgreSQL process. False if it has exited since it was listed."""
    try:
        return bool(process.name() == "postgres")
    except psutil.NoSuchProcess:
        return False


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print(flush=True)
