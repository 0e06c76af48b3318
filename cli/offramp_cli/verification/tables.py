"""Verifies that each table's Delta log names the files and columns of the newest manifest that has tables."""

from collections.abc import Sequence
from pathlib import Path

from offramp.common.formatting import format_count
from offramp.engine.warehouse.paths import get_table_directory
from offramp.formats.delta_log import LOG_DIRECTORY
from offramp.formats.delta_log_reader import (
    InvalidLogError,
    LoggedTable,
    find_latest_version,
    read_version,
    validate_pointer,
)
from offramp_cli.export.output_directory import SYNC_STATE_DIRECTORY
from offramp_cli.verification.manifests import RunManifest, RunTable
from offramp_cli.verification.report import VerificationReport


def verify_table_logs(report: VerificationReport, manifests: Sequence[RunManifest]) -> list[RunTable]:
    """Add the logs' errors to `report`, and return the current tables, whose data files the caller verifies."""
    tables = next((manifest.tables for manifest in reversed(manifests) if manifest.tables), [])
    existing_directories = {f"tables/{path.name}/" for path in report.path.glob("tables/*") if path.is_dir()}
    for directory in sorted(existing_directories - {get_table_directory(table.name) for table in tables}):
        report.add_note(f"{directory} is not in the newest manifest, so it is out of date and was not verified.")
    current_tables = []
    is_synced = (report.path / SYNC_STATE_DIRECTORY).is_dir()
    for table in tables:
        directory = get_table_directory(table.name)
        latest_version = find_latest_version(report.path / directory / LOG_DIRECTORY)
        if is_synced and latest_version is not None and latest_version < table.version:
            report.add_note(f"{directory} is out of date and was not verified: version {table.version} is not served.")
        elif directory in existing_directories:
            current_tables.append(table)
            _verify_table(report, table, directory)
        elif is_synced:
            report.add_note(f"{directory} is absent: `offramp sync` removes a table that is no longer served.")
        else:
            report.add_error(directory, "is missing")
    return current_tables


def _verify_table(report: VerificationReport, table: RunTable, directory: str) -> None:
    if (row_count := sum(file.row_count for file in table.files)) != table.row_count:
        cause = f"has files with {format_count(row_count, 'row')}, but the manifest lists {table.row_count:,}"
        report.add_error(directory, cause)
    log_directory = report.path / directory / LOG_DIRECTORY
    try:
        _verify_log(log_directory, table, directory)
    except InvalidLogError as error:
        report.add_error(directory + LOG_DIRECTORY, error)
    if (latest_version := find_latest_version(log_directory) or 0) > table.version:
        report.add_note(
            f"{directory} has version {latest_version}, which is in no manifest: its run failed or has not finished. "
            f"Version {table.version} was verified."
        )
    file_paths = {directory + path.name for path in (report.path / directory).glob("*.parquet")}
    if other_paths := file_paths - {file.path for file in table.files}:
        report.add_note(
            f"{directory} has {format_count(len(other_paths), 'file')} outside version {table.version}, "
            "possibly with deleted rows. Read the table through its Delta log or the manifest."
        )


def _verify_log(log_directory: Path, table: RunTable, directory: str) -> None:
    expected = LoggedTable(
        fields=[(field.name, field.type) for field in table.fields],
        sizes_by_path={file.path.removeprefix(directory): file.size for file in table.files},
    )
    if read_version(log_directory, table.version) != expected:
        raise InvalidLogError(f"lists other files or columns for version {table.version} than the manifest")
    validate_pointer(log_directory)
