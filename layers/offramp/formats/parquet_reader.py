"""Checks that a Parquet file is intact."""

from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

_BUFFER_BYTES = 2**20


def count_valid_rows(file: IO[bytes]) -> int | None:
    """Return the row count of `file` after decoding every page and checking its checksum, or None if that fails."""
    try:
        reader = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
        return sum(batch.num_rows for batch in reader.iter_batches(use_threads=False))
    except (pa.ArrowException, OSError, UnicodeDecodeError):
        return None
