"""Assigns the rows of a COPY to their ranges, and computes each range's checksums."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from io import BytesIO

from xxhash import xxh3_64_intdigest

from offramp.engine.warehouse.table_ledger import CHECKSUM_MODULUS
from offramp.postgres.copy import Block, Spool, stream_rows
from offramp.postgres.selection import Selection
from offramp.postgres.session import Session

# Two bigints, each followed by a tab.
_MAX_TAG_BYTES = 42


@dataclass
class RangeContent:
    row_count: int = 0
    byte_count: int = 0
    content_checksum: int = 0
    version_checksum: int = 0
    extents: list[tuple[int, int]] = field(default_factory=list)  # in the spool


def read_range_contents(
    session: Session,
    selection: Selection,
    condition: str,
    range_index_sql: str,
    version_hash_sql: str | None = None,
    spool: Spool | None = None,
) -> defaultdict[int, RangeContent]:
    """Read the rows that match `condition` with one COPY, and describe them by range index. Appends them to `spool`.

    The row versions come from the same COPY, because a second query would evaluate the scope again.
    """

    def consume_blocks(blocks: Iterator[Block]) -> defaultdict[int, RangeContent]:
        contents = defaultdict[int, RangeContent](RangeContent)
        for block in blocks:
            for range_index, items in _split_lines(block).items():
                content, version_hashes, rows = contents[int(range_index)], items[1::3], items[2::3]
                text = b"".join(rows) if len(rows) > 1 else rows[0]
                content.row_count += len(rows)
                content.byte_count += len(text)
                content.content_checksum = _add_hashes(content.content_checksum, map(xxh3_64_intdigest, rows))
                content.version_checksum = _add_hashes(content.version_checksum, map(int, version_hashes))
                if spool:
                    content.extents.append(spool.append_block(text))
        return contents

    tags = [range_index_sql, version_hash_sql or "0"]
    return stream_rows(session, selection, condition, consume_blocks, tags=tags)[0]


def _add_hashes(checksum: int, hashes: Iterable[int]) -> int:
    return sum(hashes, checksum) % CHECKSUM_MODULUS


def _split_lines(block: Block) -> Mapping[bytes, Sequence[bytes | memoryview]]:
    """Return three items for each line of `block`, by range index: that index, the version hash, and the row."""
    if isinstance(block, memoryview):  # one large row, which is not copied
        range_index, version_hash, _ = bytes(block[:_MAX_TAG_BYTES]).split(b"\t", 2)
        return {range_index: [range_index, version_hash, block[len(range_index) + len(version_hash) + 2 :]]}
    items_by_range = defaultdict[bytes, list[bytes]](list)
    # BytesIO finds line feeds with memchr, several times as fast as bytes.split.
    for line in BytesIO(block):
        items = line.split(b"\t", 2)
        items_by_range[items[0]] += items
    return items_by_range
