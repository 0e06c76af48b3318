"""Unpacks an export's attachments. They appear in the output directory only after the tables were committed."""

import os
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from offramp.engine.full.attachments.paths import ATTACHMENT_DIRECTORY
from offramp.errors import Code, OfframpError
from offramp_cli.export.output_directory import open_output_directory
from offramp_cli.formatting import escape_unprintable
from offramp_cli.load.manifest import build_manifest_error
from offramp_cli.verification.attachments import is_attachment
from offramp_cli.verification.files import BLOCK_BYTES


@contextmanager
def unpack_attachments(archive_paths: Sequence[Path], output_directory: Path, *, replace: bool) -> Iterator[None]:
    """Unpack to a staging directory, and move the files to `output_directory`/files unless the block raises."""
    destination = (output_directory / ATTACHMENT_DIRECTORY).resolve()
    if destination.exists() and not replace:
        raise OfframpError(Code.CONFLICT, f"{destination} already exists. Use --replace to overwrite files in it.")
    if output_directory.is_file():
        raise OfframpError(Code.INVALID_REQUEST, f"{output_directory} is a file. Pass a directory to --attachments.")
    with open_output_directory(destination.parent) as output:
        for archive_path in archive_paths:
            _unpack_archive(archive_path, output.staging_directory)
        source = output.staging_directory / ATTACHMENT_DIRECTORY
        renames = list(_plan_renames(source, destination)) if source.exists() else []
        yield
        for old_path, new_path in renames:
            old_path.replace(new_path)


def _unpack_archive(archive_path: Path, directory: Path) -> None:
    """Every member becomes a regular file, whatever its mode in the archive."""
    with zipfile.ZipFile(archive_path) as archive:
        for name in archive.namelist():
            if not is_attachment(name):
                continue
            # Verification rejects such a path, but the archive has been opened again since then.
            if ".." in PureWindowsPath(name).parts:
                raise build_manifest_error(f"{name} is not safe to extract")
            path = directory / name
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(name) as member, path.open("xb") as file:
                    shutil.copyfileobj(member, file, BLOCK_BYTES)
            except (FileExistsError, NotADirectoryError):
                raise build_manifest_error(f"on this file system, {name} would overwrite another attachment") from None


def _plan_renames(source: Path, destination: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the renames that merge `source` into `destination`. No link is followed, and no directory is replaced."""
    is_directory = destination.is_dir() and not destination.is_symlink()
    if is_directory and source.is_dir():
        for child in source.iterdir():
            yield from _plan_renames(child, destination / child.name)
    elif is_directory or (source.is_dir() and os.path.lexists(destination)):
        raise OfframpError(Code.CONFLICT, escape_unprintable(f"{destination} is in the way of an attachment. Move it."))
    else:
        yield source, destination
