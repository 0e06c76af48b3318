"""Deflate compression with ISA-L, which is several times as fast as zlib and produces files about 20% larger."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import partial
from typing import IO, TypeVar

from isal import isal_zlib

from offramp.errors import Code, OfframpError
from offramp.formats.zip_writer import Checksum, MemberSizeError, ZipWriter

Chunks = Iterable[bytes | memoryview]
ChunkT = TypeVar("ChunkT")

_COMPRESSION_LEVEL = 2
_GZIP_WBITS, _RAW_DEFLATE_WBITS = 31, -15
_MIN_CHUNK_BYTES = 2**20


class DeflatedFile:
    """Compresses a ZIP member into `file` while another member is still being written to the archive."""

    def __init__(self, file: IO[bytes]) -> None:
        self.checksum = Checksum()
        self._file = file
        self._compressor = isal_zlib.compressobj(_COMPRESSION_LEVEL, wbits=_RAW_DEFLATE_WBITS)

    def write_chunk(self, chunk: bytes | memoryview) -> None:
        self._file.write(self._compressor.compress(self.checksum.add_chunk(chunk)))

    def finish_stream(self) -> Iterator[bytes]:
        """Yield the whole deflate stream."""
        self._file.seek(0)
        yield from iter(partial(self._file.read, _MIN_CHUNK_BYTES), b"")
        yield self._compressor.flush()


Member = tuple[str, Chunks | DeflatedFile]  # the file name and the content


def compress_gzip(chunks: Chunks) -> Iterator[bytes]:
    """Yield `chunks` as a single gzip member, because some readers stop after the first member."""
    return _deflate_chunks(chunks, _GZIP_WBITS)


def compress_zip(members: Iterable[Member], modified_at: datetime) -> Iterator[bytes]:
    """Yield a ZIP archive of `members`."""
    archive = ZipWriter(modified_at)
    yield from add_compressed_members(archive, members)
    yield from archive.finish_archive()


def add_compressed_members(archive: ZipWriter, members: Iterable[Member]) -> Iterator[bytes]:
    try:
        for name, content in members:
            if isinstance(content, DeflatedFile):
                yield from archive.add_deflated(name, content.finish_stream(), content.checksum)
            else:
                checksum = Checksum()
                chunks = _deflate_chunks(map(checksum.add_chunk, content), _RAW_DEFLATE_WBITS)
                yield from archive.add_deflated(name, chunks, checksum)
    except MemberSizeError:
        raise OfframpError(
            Code.ROW_TOO_LARGE, "A part exceeds the ZIP size limit of 4 GiB. Drop or shorten the widest columns."
        ) from None


def join_small_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the bytes of `chunks` in chunks of at least `_MIN_CHUNK_BYTES`, except for the last."""
    pending_chunks, byte_count = [], 0
    for chunk in chunks:
        pending_chunks.append(chunk)
        byte_count += len(chunk)
        if byte_count >= _MIN_CHUNK_BYTES:
            yield b"".join(pending_chunks)
            pending_chunks, byte_count = [], 0
    yield b"".join(pending_chunks)


def prefetch_chunks(chunks: Iterable[ChunkT]) -> Generator[ChunkT]:
    """Yield `chunks`, producing the next one in a thread while the caller compresses the current one.

    Both pyarrow and ISA-L release the GIL, so the two run in parallel.
    """
    iterator = iter(chunks)

    def read_next_chunk() -> ChunkT | None:
        return next(iterator, None)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(read_next_chunk)
        while (chunk := future.result()) is not None:
            future = executor.submit(read_next_chunk)
            yield chunk


def _deflate_chunks(chunks: Chunks, wbits: int) -> Iterator[bytes]:
    compressor = isal_zlib.compressobj(_COMPRESSION_LEVEL, wbits=wbits)
    for chunk in chunks:
        yield compressor.compress(chunk)
    yield compressor.flush()
