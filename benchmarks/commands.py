"""Shell command lines for Offramp, psql and DuckDB."""

import secrets
import shlex
import sys
from pathlib import Path

from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import Dataset


def build_psql_command(config: BenchmarkConfig, dsn: str, sql: str) -> str:
    script_path = _write_script(config, f"set timezone = 'UTC'; set jit = off;\n{sql}")
    return _join_arguments(config.server.bin_directory / "psql", "-qX", "-v", "ON_ERROR_STOP=1", "-f", script_path, dsn)


def build_duckdb_command(config: BenchmarkConfig, dsn: str, sql: str) -> str:
    return _join_arguments(sys.executable, Path(__file__).with_name("duckdb_peer.py"), dsn, _write_script(config, sql))


def build_full_export_command(dataset: Dataset) -> str:
    return _build_export_command("full", dataset)


def build_events_export_command(dataset: Dataset) -> str:
    return f"{_build_export_command('events', dataset)} --from {dataset.first_day}"


def build_tables_export_command(dataset: Dataset) -> str:
    return _build_export_command("tables", dataset)


def build_check_command(dsn: str, catalog_path: Path) -> str:
    options = ("--dsn", dsn, "--catalog", catalog_path)
    return _join_arguments(Path(sys.executable).with_name("offramp"), "catalog", "check", *options)


def build_load_command(export_directory: Path, target: str) -> str:
    return _join_arguments(Path(sys.executable).with_name("offramp"), "load", export_directory, "--to", target)


def _build_export_command(subcommand: str, dataset: Dataset) -> str:
    options = ("--dsn", dataset.dsn, "--catalog", dataset.catalog_path, "--account", dataset.account, "--out", ".")
    return _join_arguments(Path(sys.executable).with_name("offramp"), "export", subcommand, *options)


def _write_script(config: BenchmarkConfig, sql: str) -> Path:
    path = config.temporary_directory / secrets.token_hex(4)
    path.write_text(sql)
    return path


def _join_arguments(*arguments: object) -> str:
    return shlex.join(map(str, arguments))
