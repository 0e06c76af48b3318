"""Decodes a stored batch into the files that it lists, and opens their stores."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import NamedTuple

from offramp.attachment_stores.reader import StoreReader
from offramp.engine.full.attachments.plan import AttachmentPlan, AttachmentSource, TemporaryStorage
from offramp.formats.row_encoder import RowEncoder


class ListedFile(NamedTuple):
    source: AttachmentSource
    key: str
    filename: str | None
    row_key_json: bytes | None


def load_batch(
    attachments: AttachmentPlan, storage: TemporaryStorage, batch_index: int, index_slice: slice = slice(None)
) -> list[ListedFile]:
    """Return the files of batch `batch_index`, or `index_slice` of them."""
    content = storage.get_object(attachments.build_storage_key("rows", batch_index))
    tagged_lines = (line.split(b"\t", 1) for line in content.splitlines(keepends=True)[index_slice])
    files: list[ListedFile] = []
    for tag, source_lines in groupby(tagged_lines, key=lambda tagged_line: tagged_line[0]):
        files += _decode_rows(attachments.sources[int(tag)], b"".join(line for _, line in source_lines))
    return files


@contextmanager
def open_readers(attachments: AttachmentPlan, files: Iterable[ListedFile]) -> Iterator[dict[str, StoreReader]]:
    """Yield a reader for each store of `files`, by its name."""
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(StoreReader(name, attachments.stores[name], attachments.account))
            for name in {file.source.store for file in files}
        }


def _decode_rows(source: AttachmentSource, block: bytes) -> Iterator[ListedFile]:
    """The row's key passes through the same encoder as the table, so that the two can be joined."""
    fields = source.selection.fields
    columns = RowEncoder(fields).parse_block(block)

    def encode_lines(field_slice: slice) -> list[bytes]:
        return bytes(RowEncoder(fields[field_slice]).encode_ndjson(columns[field_slice])).splitlines()

    rows = json.loads(b"[" + b",".join(encode_lines(slice(2))) + b"]")
    row_keys = encode_lines(slice(2, None)) if fields[2:] else [None] * len(rows)
    return (
        ListedFile(source, row["key"], row["filename"], row_key) for row, row_key in zip(rows, row_keys, strict=True)
    )
