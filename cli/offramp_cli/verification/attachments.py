"""Verifies the attachments in one ZIP file against its rows of `export_files`."""

import hashlib
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

from pydantic import BaseModel, NonNegativeInt, ValidationError

from offramp.engine.full.attachments.paths import ATTACHMENT_DIRECTORY
from offramp_cli.verification.files import open_member, read_blocks
from offramp_cli.verification.report import VerificationError

_MAX_LINE_BYTES = 2**20
# No segment is empty or ends with a dot or a space, so none is "." or "..", on Windows too.
_SAFE_PATH = re.compile(r"files(/[^/\\:\x00-\x1f]*[^/\\:\x00-\x1f. ])+")


class _FileRow(BaseModel):
    path: str | None
    size: NonNegativeInt | None
    sha256: str | None
    status: str


def is_attachment(member_name: str) -> bool:
    return member_name.startswith(ATTACHMENT_DIRECTORY)


def verify_attachments(archive: zipfile.ZipFile, file_table_names: Iterable[str]) -> Counter[str]:
    """Return the number of files of each status, and their total "size", or raise VerificationError.

    `file_table_names` are the members of `archive` that hold `export_files` as JSON.
    """
    totals, unlisted_names = Counter[str](), set(filter(is_attachment, archive.namelist()))
    if len(unlisted_names) != sum(map(is_attachment, archive.namelist())):
        raise VerificationError("contains two attachments with one path")
    for row in (row for name in file_table_names for row in _read_rows(archive, name)):
        totals[row.status] += 1
        if row.status != "included":
            continue
        if row.path is None or row.path not in unlisted_names:
            raise VerificationError(f"lacks {row.path}, which export_files lists as included")
        if not _SAFE_PATH.fullmatch(row.path):
            raise VerificationError(f"contains {row.path}, which is not safe to extract")
        unlisted_names.remove(row.path)
        digest, byte_count = hashlib.sha256(), 0
        with open_member(archive, row.path) as member:
            for block in read_blocks(member):
                digest.update(block)
                byte_count += len(block)
        if (byte_count, digest.hexdigest()) != (row.size, row.sha256):
            raise VerificationError(f"contains {row.path}, whose size or SHA-256 does not match export_files")
        totals["size"] += byte_count
    if unlisted_names:
        raise VerificationError(f"contains {min(unlisted_names)}, which export_files does not list")
    return totals


def _read_rows(archive: zipfile.ZipFile, member_name: str) -> Iterator[_FileRow]:
    with archive.open(member_name) as member:
        for line in iter(partial(member.readline, _MAX_LINE_BYTES), b""):
            if line.startswith(b"{"):
                try:
                    yield _FileRow.model_validate_json(line.rstrip(b",\n"))
                except ValidationError:
                    raise VerificationError(f"has an invalid row in {member_name}") from None
