"""The fingerprints of delivered events, which tell an event that was added to a day from one that was deleted.

A fingerprint is the database's 64-bit hash of an event's id. Fingerprints are stored outside the ledger, in immutable
segments. The ledger lists the blocks of each app and day with their digests, so only a changed day needs a segment.
"""

import sys
from array import array
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, Protocol, TypeAlias

Fingerprints: TypeAlias = "array[int]"

CHECKSUM_MODULUS = 2**63
# 1 MiB, which holds the fingerprints of the largest file.
MAX_SEGMENT_FINGERPRINTS = 2**17
_FINGERPRINT_BYTES = 8
_CACHED_SEGMENT_COUNT = 64


class Digest(NamedTuple):
    """The number of a set's fingerprints, and their sum modulo CHECKSUM_MODULUS."""

    row_count: int = 0
    checksum: int = 0


class FingerprintBlock(NamedTuple):
    """Consecutive fingerprints of one app and day in a segment."""

    segment_name: str
    offset: int  # in fingerprints
    row_count: int
    checksum: int


class SegmentStore(Protocol):
    def generate_segment_name(self) -> str:
        """Return a name that no other attempt or run uses."""

    def write_segment(self, name: str, content: bytes) -> None: ...

    def read_segment(self, name: str) -> bytes | None:
        """Return None if the segment does not exist."""


def compute_digest(fingerprints: Fingerprints) -> Digest:
    return Digest(len(fingerprints), sum(fingerprints) % CHECKSUM_MODULUS)


def combine_digests(blocks: Iterable[FingerprintBlock]) -> Digest:
    row_count = checksum = 0
    for block in blocks:
        row_count, checksum = row_count + block.row_count, checksum + block.checksum
    return Digest(row_count, checksum % CHECKSUM_MODULUS)


def parse_fingerprints(content: bytes) -> Fingerprints:
    """Parse big-endian signed integers, the format of a segment and of PostgreSQL's int8send()."""
    fingerprints = array("q", content)
    if sys.byteorder == "little":
        fingerprints.byteswap()
    return fingerprints


class SegmentWriter:
    """Packs fingerprints into segments. The blocks that it returns are readable after `flush_segment`."""

    def __init__(self, store: SegmentStore) -> None:
        self._store = store
        self._name, self._buffer = store.generate_segment_name(), array("q")

    def write_block(self, fingerprints: Fingerprints) -> FingerprintBlock:
        if len(self._buffer) + len(fingerprints) > MAX_SEGMENT_FINGERPRINTS:
            self.flush_segment()
        block = FingerprintBlock(self._name, len(self._buffer), *compute_digest(fingerprints))
        self._buffer.extend(fingerprints)
        return block

    def flush_segment(self) -> None:
        if self._buffer:
            if sys.byteorder == "little":
                self._buffer.byteswap()
            self._store.write_segment(self._name, self._buffer.tobytes())
            self._name, self._buffer = self._store.generate_segment_name(), array("q")


class SegmentReader:
    """Reads blocks. It caches segments, because the blocks of consecutive days and apps often share one."""

    def __init__(self, store: SegmentStore) -> None:
        self._read_segment = lru_cache(_CACHED_SEGMENT_COUNT)(store.read_segment)

    def read_blocks(self, blocks: Iterable[FingerprintBlock]) -> Fingerprints:
        """Return the fingerprints of `blocks`. A missing or damaged block is omitted, so its events are repeated."""
        fingerprints = array("q")
        for block in blocks:
            start, byte_count = block.offset * _FINGERPRINT_BYTES, block.row_count * _FINGERPRINT_BYTES
            content = (self._read_segment(block.segment_name) or b"")[start : start + byte_count]
            if len(content) == byte_count:
                block_fingerprints = parse_fingerprints(content)
                if compute_digest(block_fingerprints).checksum == block.checksum:
                    fingerprints.extend(block_fingerprints)
        return fingerprints
