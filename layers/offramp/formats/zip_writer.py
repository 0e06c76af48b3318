"""Writes a ZIP archive in one pass, in a form that streaming readers accept too.

Java's ZipInputStream sets the rules. It reads a stored member only if the checksum precedes the data, and it expects
64-bit sizes after a member only if the member exceeds 4 GiB. So ZIP64 is used only for the values that need it.

Neither library fits. In a stream, zipfile puts every checksum after the data, and gives 64-bit sizes to a member of
2 GiB. stream-zip gives them to each deflated member that begins after 4 GiB. Both compute checksums with zlib, which
takes five times as long as ISA-L.
"""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from isal.isal_zlib import crc32

Chunks = Iterable[bytes | memoryview]

_MAX_32, _MAX_16 = 2**32 - 1, 2**16 - 1
_STORED, _DEFLATED = 0, 8
_UTF8_FLAG, _DESCRIPTOR_FLAG = 0x800, 0x8
_VERSION, _ZIP64_VERSION, _MADE_ON_UNIX = 20, 45, 3 << 8
_REGULAR_FILE_MODE = 0o100644
_EMPTY_BLOCK, _FINAL_BLOCK = b"\0\0\0\xff\xff", b"\1\0\0\xff\xff"
# Uncompressed deflate blocks add less than this fraction, if the chunks have at least 128 KiB on average.
_MAX_BLOCK_OVERHEAD = 1 / 8192


class MemberSizeError(Exception):
    """A member of unknown size has exceeded 4 GiB."""


@dataclass
class Checksum:
    """Of a member's content before compression."""

    crc: int = 0
    size: int = 0

    def add_chunk(self, chunk: bytes | memoryview) -> bytes | memoryview:
        """Returns `chunk`."""
        self.crc, self.size = crc32(chunk, self.crc), self.size + len(chunk)
        return chunk


@dataclass
class _Member:
    name: bytes
    method: int
    offset: int
    crc: int = 0
    size: int = 0
    compressed_size: int = 0


class ZipWriter:
    """Each method yields the next bytes of the archive. Consume them before the next call."""

    def __init__(self, modified_at: datetime) -> None:
        dos_time = modified_at.hour << 11 | modified_at.minute << 5 | modified_at.second // 2
        dos_date = (modified_at.year - 1980) << 9 | modified_at.month << 5 | modified_at.day
        self._dos_timestamp = dos_date << 16 | dos_time
        self._timestamp_extra = struct.pack("<2sHBL", b"UT", 5, 1, int(modified_at.timestamp()))
        self._directory = bytearray()
        self._member_count = 0
        self.byte_count = 0

    def add_stored(self, name: str, content: bytes) -> Iterator[bytes]:
        member = _Member(name.encode(), _STORED, self.byte_count, crc32(content), len(content), len(content))
        chunk = self._encode_local_header(member, is_zip64=False) + content
        self._record_member(member, len(chunk))
        yield chunk

    def add_deflated(self, name: str, deflated_chunks: Iterable[bytes], checksum: Checksum) -> Iterator[bytes]:
        """Add a raw deflate stream, whose `checksum` is read only after the stream. Raises MemberSizeError."""
        return self._add_streamed(name, deflated_chunks, checksum, is_zip64=False)

    def add_uncompressed(self, name: str, chunks: Chunks, size: int) -> Iterator[bytes]:
        """Add `chunks`, which total `size` bytes, as uncompressed deflate blocks: their checksum is not yet known."""
        is_zip64 = size * (1 + _MAX_BLOCK_OVERHEAD) >= _MAX_32
        # Padded, so that a member whose sizes have 64 bits does exceed 4 GiB.
        min_size = _MAX_32 + 1 if is_zip64 else 0
        checksum = Checksum()
        blocks = _encode_blocks(map(checksum.add_chunk, chunks), min_size)
        return self._add_streamed(name, blocks, checksum, is_zip64=is_zip64)

    def finish_archive(self) -> Iterator[bytes]:
        count, size, offset = self._member_count, len(self._directory), self.byte_count
        trailer = self._directory
        if count >= _MAX_16 or offset >= _MAX_32:
            versions = _MADE_ON_UNIX | _ZIP64_VERSION, _ZIP64_VERSION
            trailer += struct.pack("<4sQ2H2L4Q", b"PK\6\6", 44, *versions, 0, 0, count, count, size, offset)
            trailer += struct.pack("<4sLQL", b"PK\6\7", 0, offset + size, 1)
        count = min(count, _MAX_16)
        trailer += struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, count, count, size, min(offset, _MAX_32), 0)
        self.byte_count += len(trailer)
        yield bytes(trailer)

    def _add_streamed(
        self, name: str, deflated_chunks: Iterable[bytes], checksum: Checksum, *, is_zip64: bool
    ) -> Iterator[bytes]:
        member = _Member(name.encode(), _DEFLATED, self.byte_count)
        header = self._encode_local_header(member, is_zip64=is_zip64)
        yield header
        for chunk in deflated_chunks:
            member.compressed_size += len(chunk)
            yield chunk
        member.crc, member.size = checksum.crc, checksum.size
        if not is_zip64 and max(member.size, member.compressed_size) >= _MAX_32:
            raise MemberSizeError
        layout = "<4sL2Q" if is_zip64 else "<4s3L"
        descriptor = struct.pack(layout, b"PK\7\10", member.crc, member.compressed_size, member.size)
        self._record_member(member, len(header) + member.compressed_size + len(descriptor))
        yield descriptor

    def _encode_local_header(self, member: _Member, *, is_zip64: bool) -> bytes:
        zip64_values = [0, 0] if is_zip64 else []
        size = _MAX_32 if is_zip64 else member.size
        fields, extra = self._encode_shared_fields(member, size, size, zip64_values)
        return b"PK\3\4" + fields + member.name + extra

    def _record_member(self, member: _Member, byte_count: int) -> None:
        values = [member.size, member.compressed_size, member.offset]
        is_zip64 = max(values) >= _MAX_32
        size, compressed_size, offset = [_MAX_32] * 3 if is_zip64 else values
        fields, extra = self._encode_shared_fields(member, size, compressed_size, values if is_zip64 else [])
        self._directory += struct.pack("<4sH", b"PK\1\2", _MADE_ON_UNIX | _ZIP64_VERSION) + fields
        self._directory += struct.pack("<3H2L", 0, 0, 0, _REGULAR_FILE_MODE << 16, offset) + member.name + extra
        self._member_count += 1
        self.byte_count += byte_count

    def _encode_shared_fields(
        self, member: _Member, size: int, compressed_size: int, zip64_values: list[int]
    ) -> tuple[bytes, bytes]:
        """Return the fixed fields that a local header and a directory entry have in common, and the extra field."""
        extra, version = self._timestamp_extra, _VERSION
        if value_count := len(zip64_values):
            extra, version = (
                struct.pack(f"<2H{value_count}Q", 1, 8 * value_count, *zip64_values) + extra,
                _ZIP64_VERSION,
            )
        flags = _UTF8_FLAG if member.method == _STORED else _UTF8_FLAG | _DESCRIPTOR_FLAG
        sizes = compressed_size, size, len(member.name), len(extra)
        return struct.pack("<3H4L2H", version, flags, member.method, self._dos_timestamp, member.crc, *sizes), extra


def _encode_blocks(chunks: Chunks, min_size: int) -> Iterator[bytes]:
    """Yield `chunks` as a deflate stream of uncompressed blocks that has at least `min_size` bytes."""
    for chunk in chunks:
        segments: list[bytes | memoryview] = []
        for offset in range(0, len(chunk), _MAX_16):
            block = memoryview(chunk)[offset : offset + _MAX_16]
            segments += struct.pack("<B2H", 0, len(block), len(block) ^ _MAX_16), block
        framed_chunk = b"".join(segments)
        min_size -= len(framed_chunk)
        yield framed_chunk
    yield _EMPTY_BLOCK * max(0, min_size // len(_EMPTY_BLOCK)) + _FINAL_BLOCK
