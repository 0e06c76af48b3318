"""Verifies an export on disk against its manifests, in bounded memory and without a database or network."""

from pathlib import Path

from offramp.engine.full.file_names import MANIFEST_NAME
from offramp.errors import Code, OfframpError
from offramp_cli.verification.full import has_full_export, verify_direct_download, verify_parts_directory
from offramp_cli.verification.report import VerificationReport
from offramp_cli.verification.warehouse import has_warehouse_export, verify_warehouse_export

__all__ = ["VerificationReport", "verify_exports"]


def verify_exports(path: Path) -> list[VerificationReport]:
    """Return one report for each export at `path`: a ZIP file, a directory, or a directory's immediate children."""
    if not path.exists():
        raise OfframpError(Code.INVALID_REQUEST, f"{path} does not exist.")
    if path.is_file() and path.name != MANIFEST_NAME:
        return [verify_direct_download(path)]
    directory = path if path.is_dir() else path.parent
    reports = _verify_directory(directory) or [
        report for child in sorted(directory.iterdir()) if child.is_dir() for report in _verify_directory(child)
    ]
    if not reports:
        raise OfframpError(
            Code.INVALID_REQUEST,
            f"{path} contains no export. Specify a ZIP file, or a directory with {MANIFEST_NAME} or runs/.",
        )
    return reports


def _verify_directory(directory: Path) -> list[VerificationReport]:
    reports = []
    if has_full_export(directory):
        reports.append(verify_parts_directory(directory))
    if has_warehouse_export(directory):
        reports.append(verify_warehouse_export(directory))
    return reports
