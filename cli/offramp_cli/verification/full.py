"""Verifies a full export: each part's size and hash, the files inside it, the row counts and the attachments."""

import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from isal import isal_zlib

from offramp.common.formatting import format_count
from offramp.engine.full.file_names import MANIFEST_NAME
from offramp.errors import Code, OfframpError
from offramp_cli.formatting import describe_attachments, describe_omitted_attachments
from offramp_cli.verification.attachments import is_attachment, verify_attachments
from offramp_cli.verification.files import (
    check_in_parallel,
    open_member,
    read_archived_manifest,
    read_blocks,
    read_manifest,
    verify_size_and_hash,
)
from offramp_cli.verification.manifests import FullManifest, Part
from offramp_cli.verification.report import VerificationError, VerificationReport

_PART_GLOB = "*-export-????-??-??-*.zip"
_JSON_ROW_START = re.compile(rb"\n\{")  # faster than bytes.count
_NON_STRUCTURAL_CSV_BYTES = bytes(set(range(256)) - set(b'"\n'))


def has_full_export(directory: Path) -> bool:
    """Return whether `directory` contains a manifest or any part."""
    return (directory / MANIFEST_NAME).exists() or any(directory.glob(_PART_GLOB))


def verify_parts_directory(directory: Path) -> VerificationReport:
    """Verify the parts in `directory` against the manifest in the same directory."""
    report = VerificationReport(directory)
    try:
        return verify_parts(directory, read_manifest(FullManifest, directory / MANIFEST_NAME))
    except FileNotFoundError:
        report.add_error(MANIFEST_NAME, "is missing, so the export or its download did not finish")
    except VerificationError as error:
        report.add_error(MANIFEST_NAME, error)
    return report


def verify_parts(directory: Path, manifest: FullManifest) -> VerificationReport:
    report = VerificationReport(directory)
    row_counts: dict[str, int] = {}
    unreadable_files: set[str] = set()
    attachment_totals = Counter[str]()
    if not manifest.parts:
        report.add_error(MANIFEST_NAME, "lists no parts: it belongs to a direct download, so verify that ZIP file")
        return report
    for part, result in check_in_parallel(lambda part: _verify_part(directory, manifest, part), manifest.parts):
        if isinstance(result, VerificationError):
            report.add_error(part.name, result)
            unreadable_files.update(part.files)
            continue
        member_row_counts, part_totals = result
        for name in sorted(member_row_counts.keys() & row_counts.keys()):
            report.add_error(part.name, f"contains {name}, which is also in an earlier part")
        row_counts |= member_row_counts
        attachment_totals += part_totals
    for name in sorted({path.name for path in directory.glob(_PART_GLOB)} - {part.name for part in manifest.parts}):
        report.add_note(f"{name} is not in the manifest, so it belongs to another export.")
    _verify_tables(report, manifest, row_counts, unreadable_files)
    _verify_attachment_totals(report, manifest, attachment_totals)
    return report


def verify_direct_download(path: Path) -> VerificationReport:
    report = VerificationReport(path)
    try:
        with _open_archive(path) as archive:
            if MANIFEST_NAME not in archive.namelist():
                raise OfframpError(
                    Code.INVALID_REQUEST,
                    f"{path} contains no {MANIFEST_NAME}. If it is one part of an export, specify its directory.",
                )
            manifest = read_archived_manifest(FullManifest, archive)
            row_counts, attachment_totals = _verify_members(archive, manifest)
            del row_counts[MANIFEST_NAME]
    except VerificationError as error:
        report.add_error(path.name, error)
    else:
        _verify_tables(report, manifest, row_counts, unreadable_files=set())
        _verify_attachment_totals(report, manifest, attachment_totals)
    return report


def _verify_part(directory: Path, manifest: FullManifest, part: Part) -> tuple[dict[str, int], Counter[str]]:
    verify_size_and_hash(directory / part.name, part)
    with _open_archive(directory / part.name) as archive:
        if sorted(archive.namelist()) != sorted(part.files):
            raise VerificationError("contains different files than the manifest lists for it")
        return _verify_members(archive, manifest)


def _verify_members(archive: zipfile.ZipFile, manifest: FullManifest) -> tuple[dict[str, int], Counter[str]]:
    """Return the row count of each member, 0 for an attachment, and the totals of `verify_attachments`."""
    row_counts = {name: 0 if is_attachment(name) else _count_rows(archive, name) for name in archive.namelist()}
    file_table = manifest.attachments.table if manifest.attachments else None
    names = (name for table in manifest.tables if table.name == file_table for name in table.files)
    return row_counts, verify_attachments(
        archive, [name for name in names if name in row_counts and name.endswith(".json")]
    )


def _verify_attachment_totals(report: VerificationReport, manifest: FullManifest, totals: Counter[str]) -> None:
    if (summary := manifest.attachments) is None:
        return
    expected_totals = Counter(
        included=summary.included_count,
        size=summary.byte_count,
        missing=summary.missing_count,
        too_large=summary.too_large_count,
    )
    if totals != expected_totals and not report.errors:
        report.add_error(MANIFEST_NAME, f"has totals of attachments that do not match {summary.table}")
    report.summary += f", with {describe_attachments(summary.included_count, summary.byte_count)}"
    if omissions := describe_omitted_attachments(summary.missing_count, summary.too_large_count):
        report.add_note(omissions)


def _verify_tables(
    report: VerificationReport, manifest: FullManifest, row_counts: dict[str, int], unreadable_files: set[str]
) -> None:
    """Compare `row_counts`, by file name, with the manifest's tables, and complete `report`.

    `unreadable_files` are in parts that were already reported as invalid.
    """
    for table in manifest.tables:
        missing_files = [name for name in table.files if name not in row_counts]
        for name in missing_files:
            if name not in unreadable_files:
                report.add_error(name, "is missing")
        for suffix in () if missing_files else (".json", ".csv"):
            row_count = sum(row_counts[name] for name in table.files if name.endswith(suffix))
            if row_count != table.row_count:
                report.add_error(
                    table.name,
                    f"has {format_count(row_count, 'row')} in its {suffix} files, "
                    f"but the manifest lists {table.row_count:,}",
                )
    table_files = {name for table in manifest.tables for name in table.files}
    for name in sorted(name for name in row_counts if name not in table_files and not is_attachment(name)):
        report.add_error(name, "belongs to no table of the manifest")
    report.consistent = manifest.consistent
    report.row_count = sum(table.row_count for table in manifest.tables)
    report.summary = (
        f"full export of {manifest.created_at}, {format_count(report.row_count, 'row')} "
        f"in {format_count(len(manifest.tables), 'table')} and {format_count(len(manifest.parts) or 1, 'ZIP file')}"
    )


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    # Which exception zipfile raises depends on the header that contains the corrupt byte.
    except (zipfile.BadZipFile, zlib.error, isal_zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:  # type: ignore[misc]
        raise VerificationError(f"is corrupt, truncated or not a ZIP file: {error}") from None


def _count_rows(archive: zipfile.ZipFile, member_name: str) -> int:
    """Return the member's row count. Reading a member to its end also verifies its CRC."""
    with open_member(archive, member_name) as member:
        blocks = read_blocks(member)
        return _count_csv_rows(blocks) if member_name.endswith(".csv") else _count_json_rows(blocks)


def _count_json_rows(blocks: Iterable[bytes]) -> int:
    """Count the lines that begin with "{": each row begins a line, and no value contains a line break."""
    row_count, previous_byte = 0, b""
    for block in blocks:
        row_count += len(_JSON_ROW_START.findall(block)) + (previous_byte + block[:1] == b"\n{")
        previous_byte = block[-1:]
    return row_count


def _count_csv_rows(blocks: Iterable[bytes]) -> int:
    """Count the line breaks outside quotes, excluding the header's."""
    line_count = quote_parity = 0
    for block in blocks:
        # Adjacent quotes enclose no line break. Removing them avoids a segment for each quote of a JSON value.
        segments = block.translate(None, _NON_STRUCTURAL_CSV_BYTES).replace(b'""', b"").split(b'"')
        line_count += b"".join(segments[quote_parity::2]).count(b"\n")
        quote_parity = (quote_parity + len(segments) - 1) % 2
    return line_count - 1
