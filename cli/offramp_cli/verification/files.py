"""Checks of single files, shared by both exports."""

import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import IO, TypeVar

from isal import isal_zlib

from offramp.engine.full.file_names import MANIFEST_NAME
from offramp.formats.hashing import hash_file
from offramp_cli.verification.manifests import FileEntry, ManifestT, parse_manifest
from offramp_cli.verification.report import VerificationError

BLOCK_BYTES = 2**20

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


def read_blocks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, BLOCK_BYTES), b"")


def open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Open a member of `archive` with ISA-L, which inflates three times as fast as zlib. zipfile checks the CRC."""
    member = archive.open(name)
    if archive.getinfo(name).compress_type == zipfile.ZIP_DEFLATED:
        # zipfile has no parameter for it.
        member._decompressor = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS)  # type: ignore[attr-defined]
    return member


def read_manifest(manifest_type: type[ManifestT], path: Path) -> ManifestT:
    with path.open("rb") as file:
        return parse_manifest(manifest_type, file.read(manifest_type.MAX_BYTES + 1))


def read_archived_manifest(manifest_type: type[ManifestT], archive: zipfile.ZipFile) -> ManifestT:
    with archive.open(MANIFEST_NAME) as file:
        return parse_manifest(manifest_type, file.read(manifest_type.MAX_BYTES + 1))


def verify_size_and_hash(path: Path, expected: FileEntry) -> None:
    """Raise VerificationError unless the file at `path` has the size and SHA-256 of `expected`."""
    if not path.is_file():
        raise VerificationError("is missing")
    verify_size(path.stat().st_size, expected)
    verify_hash(hash_file(path), expected)


def verify_size(byte_count: int, expected: FileEntry) -> None:
    if byte_count != expected.size:
        state = "truncated" if byte_count < expected.size else "too long"
        raise VerificationError(f"is {state}: it has {byte_count:,} bytes, but the manifest lists {expected.size:,}")


def verify_hash(sha256: str, expected: FileEntry) -> None:
    if sha256 != expected.sha256:
        raise VerificationError("is corrupt: its SHA-256 does not match the manifest")


def count_parquet_rows(path: Path) -> int:
    """Return the row count of the Parquet file at `path`, or raise VerificationError if it is not intact."""
    from offramp.formats.parquet_reader import count_valid_rows  # only Parquet files need pyarrow's slow import

    with path.open("rb") as file:
        if (row_count := count_valid_rows(file)) is None:
            raise VerificationError("is corrupt or truncated: it is not valid Parquet")
    return row_count


def check_in_parallel(
    check: Callable[[ItemT], ResultT], items: Sequence[ItemT]
) -> list[tuple[ItemT, ResultT | VerificationError]]:
    """Return each of `items` with the result of `check`, or with its error.

    Hashing and decompression release the GIL, so threads use every core.
    """

    def check_item(item: ItemT) -> ResultT | VerificationError:
        try:
            return check(item)
        except VerificationError as error:
            return error
        except OSError as error:
            return VerificationError(f"cannot be read: {error.strerror or error}")

    # Unlike an executor's, its threads do not delay the exit after Ctrl-C if this runs in the background.
    with ThreadPool(min(os.cpu_count() or 1, 8)) as pool:
        return list(zip(items, pool.imap(check_item, items), strict=True))
