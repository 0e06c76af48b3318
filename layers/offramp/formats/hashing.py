"""SHA-256 digests of text, and of files as they are written."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO


@dataclass(frozen=True)
class FileDigest:
    size: int  # in bytes
    sha256: str


def hash_text(text: str) -> str:
    """Return the hexadecimal SHA-256 of `text` in UTF-8. Unsalted and fast: fit for random tokens, not passwords."""
    return hashlib.sha256(text.encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class HashingWriter:
    """Passes bytes to `output_file`, and computes their size and SHA-256."""

    closed = False  # pyarrow requires this attribute of a file object

    def __init__(self, output_file: IO[bytes]) -> None:
        self._output_file = output_file
        self._hash = hashlib.sha256()
        self._size = 0

    def write(self, chunk: bytes) -> None:
        self._hash.update(chunk)
        self._size += self._output_file.write(chunk)

    def finish_file(self) -> FileDigest:
        """Flush `output_file`, and return the digest of what was written."""
        self._output_file.flush()
        return FileDigest(self._size, self._hash.hexdigest())


def write_hashed(chunks: Iterable[bytes], output_file: IO[bytes]) -> FileDigest:
    """Write `chunks` to `output_file`, flush it, and return the size and SHA-256 of what was written."""
    writer = HashingWriter(output_file)
    for chunk in chunks:
        writer.write(chunk)
    return writer.finish_file()
