"""Verifies a warehouse export: every file that a manifest lists, and unlisted files that a loader would also read."""

from pathlib import Path

from isal import isal_zlib

from offramp.common.formatting import format_count
from offramp_cli.verification.files import (
    BLOCK_BYTES,
    check_in_parallel,
    count_parquet_rows,
    read_blocks,
    read_manifest,
    verify_size_and_hash,
)
from offramp_cli.verification.manifests import RunFile, RunManifest
from offramp_cli.verification.report import VerificationError, VerificationReport
from offramp_cli.verification.tables import verify_table_logs

_DATA_FILE_PATTERNS = {"events": "*.ndjson.gz", "events_parquet": "*.parquet", "erasures": "*.ndjson.gz"}
_SUBDIRECTORIES = ("runs", "tables", *_DATA_FILE_PATTERNS)
_GZIP_WBITS = 31
_TRAILING_DATA_MESSAGE = "has data after the end of its gzip member"


def has_warehouse_export(directory: Path) -> bool:
    return any((directory / name).is_dir() for name in _SUBDIRECTORIES)


def verify_warehouse_export(directory: Path) -> VerificationReport:
    report = VerificationReport(directory)
    manifests = _read_run_manifests(report)
    listed_files = [file for manifest in manifests for file in manifest.files]
    tables = verify_table_logs(report, manifests)
    current_files = [*listed_files, *(file for table in tables for file in table.files)]
    for file, error in check_in_parallel(lambda file: _verify_listed_file(directory, file), current_files):
        if isinstance(error, VerificationError):
            report.add_error(file.path, error)
    existing_paths = {
        path.relative_to(directory).as_posix()
        for name, pattern in _DATA_FILE_PATTERNS.items()
        for path in (directory / name).rglob(pattern)
    }
    unlisted_paths = sorted(existing_paths - {file.path for file in listed_files})
    for path, result in check_in_parallel(lambda path: _count_rows(directory / path), unlisted_paths):
        if isinstance(result, VerificationError):
            report.add_error(path, f"is in no manifest, and {result}")
        else:
            report.add_note(
                f"{path} is intact but in no manifest: its run failed or has not finished. It is safe to load."
            )
    report.row_count = sum(file.row_count for file in listed_files if not file.path.startswith("erasures/"))
    contents = []
    if listed_files or not tables:
        contents.append(f"{format_count(report.row_count, 'event')} in {format_count(len(listed_files), 'file')}")
    if tables:
        table_row_count = sum(table.row_count for table in tables)
        contents.append(f"{format_count(table_row_count, 'row')} in {format_count(len(tables), 'table')}")
    report.summary = f"warehouse export, {' and '.join(contents)} from {format_count(len(manifests), 'run')}"
    if manifests and manifests[-1].complete_through:
        report.summary += f", complete through {manifests[-1].complete_through}"
    return report


def _read_run_manifests(report: VerificationReport) -> list[RunManifest]:
    """Return the valid manifests under `report.path`, oldest first, and add an error for each invalid one."""
    paths = sorted(report.path.glob("runs/*.json"))
    if not paths:
        report.add_error("runs/", "contains no manifest, so no run has finished or the copy is incomplete")
    manifests = []
    for path, result in check_in_parallel(lambda path: read_manifest(RunManifest, path), paths):
        if isinstance(result, VerificationError):
            report.add_error(f"runs/{path.name}", result)
        else:
            manifests.append(result)
    return manifests


def _verify_listed_file(directory: Path, file: RunFile) -> None:
    verify_size_and_hash(directory / file.path, file)
    if (row_count := _count_rows(directory / file.path)) != file.row_count:
        raise VerificationError(f"has {format_count(row_count, 'row')}, but the manifest lists {file.row_count:,}")


def _count_rows(path: Path) -> int:
    return count_parquet_rows(path) if path.suffix == ".parquet" else _count_lines(path)


def _count_lines(path: Path) -> int:
    """Return the gzip file's line count. A second member is an error, because some loaders stop after the first."""
    decompressor, line_count = isal_zlib.decompressobj(_GZIP_WBITS), 0
    with path.open("rb") as file:
        try:
            for block in read_blocks(file):
                if decompressor.eof:
                    raise VerificationError(_TRAILING_DATA_MESSAGE)
                text = decompressor.decompress(block, BLOCK_BYTES)
                while text:
                    line_count += text.count(b"\n")
                    if decompressor.eof:
                        break
                    text = decompressor.decompress(decompressor.unconsumed_tail, BLOCK_BYTES)
        except isal_zlib.error:  # type: ignore[misc]  # the stub does not declare it as an exception
            raise VerificationError("is corrupt: it is not valid gzip") from None
    if not decompressor.eof:
        raise VerificationError("is truncated: its gzip member is incomplete")
    if decompressor.unused_data:
        raise VerificationError(_TRAILING_DATA_MESSAGE)
    return line_count
