"""Fetches the sizes of a batch's files.

Sizes only divide the files into parts and bound the memory. What an export says about a file is what the copy found.
"""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress

from pydantic_core import to_json

from offramp.attachment_stores.reader import StoreReader
from offramp.engine.full.attachments.batches import load_batch, open_readers
from offramp.engine.full.attachments.plan import MAX_FILE_BYTES, AttachmentPlan, TemporaryStorage
from offramp.engine.full.attachments.prefetching import start_request_threads
from offramp.errors import OfframpError

# A page of a listing takes about as long as this many concurrent HEAD requests.
_MIN_KEYS_PER_PAGE = 100


def measure_batch(attachments: AttachmentPlan, storage: TemporaryStorage, batch_index: int) -> None:
    """Store the size of each file of batch `batch_index`. It is 0 for a file that is missing or too large."""
    files = load_batch(attachments, storage, batch_index)
    with open_readers(attachments, files) as readers:
        sizes_by_store = {
            name: _fetch_sizes(reader, sorted({file.key for file in files if file.source.store == name}))
            for name, reader in readers.items()
        }
    sizes = [sizes_by_store[file.source.store].get(file.key, 0) for file in files]
    content = to_json([size if size <= MAX_FILE_BYTES else 0 for size in sizes])
    storage.put_object(attachments.build_storage_key("sizes", batch_index), content)


def _fetch_sizes(reader: StoreReader, sorted_keys: Sequence[str]) -> dict[str, int]:
    keys = [key for key in sorted_keys if reader.get_object_key(key)]
    sizes = _list_sizes(reader, keys)
    unlisted_keys = [key for key in keys if key not in sizes]
    with start_request_threads() as executor:
        for key, size in zip(unlisted_keys, executor.map(reader.fetch_size, unlisted_keys), strict=True):
            sizes[key] = size or 0
    return sizes


def _list_sizes(reader: StoreReader, sorted_keys: Sequence[str]) -> dict[str, int]:
    """Return the sizes that a listing has for `sorted_keys`, for as long as each page has enough of them."""
    sizes: dict[str, int] = {}
    index = 0
    # The requests for single objects report a store that fails, and they work without s3:ListBucket.
    with suppress(OfframpError):
        while len(sorted_keys) - index > _MIN_KEYS_PER_PAGE:
            page = reader.list_sizes(after_key=sorted_keys[index])
            page_keys = sorted_keys[index : bisect_right(sorted_keys, max(page, default=""))]
            sizes |= {key: page[key] for key in page_keys if key in page}
            if len(page_keys) < _MIN_KEYS_PER_PAGE:
                break
            index += len(page_keys) - 1
    return sizes
