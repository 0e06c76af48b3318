"""Copies the files of one part from their stores into a ZIP stream. It uses neither the database nor a disk."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial
from itertools import chain

from offramp.attachment_stores.reader import ObjectStart, StoreReader
from offramp.engine.full.attachments.batches import ListedFile, load_batch, open_readers
from offramp.engine.full.attachments.file_table import FileStatus
from offramp.engine.full.attachments.layout import load_sizes
from offramp.engine.full.attachments.paths import build_attachment_path, build_fallback_filename
from offramp.engine.full.attachments.plan import MAX_FILE_BYTES, TemporaryStorage
from offramp.engine.full.attachments.prefetching import prefetch_results, start_request_threads
from offramp.engine.full.manifest import AttachmentTotals
from offramp.engine.full.plan import FullPlan
from offramp.formats.zip_writer import ZipWriter

# A larger file is read in concurrent ranges of this size.
RANGE_BYTES = 4 * 2**20
_MIN_READ_BYTES = 2**16
# For the first ranges of the next files, and again for the next ranges of the current file.
_PREFETCH_BYTES = 4 * RANGE_BYTES
_COPY_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})


class FileCopier:
    """Copies the files of the part `part_index` of `plan`. Its attributes describe the files copied so far."""

    def __init__(self, plan: FullPlan, storage: TemporaryStorage, part_index: int) -> None:
        self._attachments = attachments = plan.require_attachments()
        part = attachments.parts[part_index - plan.table_part_count]
        index_slice = slice(part.start_index, part.start_index + part.size.row_count)
        self._files = load_batch(attachments, storage, part.batch_index, index_slice)
        self._planned_sizes = load_sizes(attachments, storage, part.batch_index)[index_slice]
        self._first_file_number = part.batch_index * attachments.part_limit.row_count + part.start_index + 1
        self._status_counts = dict.fromkeys(FileStatus, 0)
        self._byte_count = 0
        self.paths: list[str] = []
        self.file_table_rows: list[bytes] = []  # of `export_files`, in COPY's text format

    @property
    def totals(self) -> AttachmentTotals:
        return AttachmentTotals(
            included_count=self._status_counts[FileStatus.INCLUDED],
            byte_count=self._byte_count,
            missing_count=self._status_counts[FileStatus.MISSING],
            too_large_count=self._status_counts[FileStatus.TOO_LARGE],
        )

    def add_files(self, archive: ZipWriter) -> Iterator[bytes]:
        """Yield the files as members of `archive`.

        Raises the retryable ObjectChangedError if an object changes after a part of it was yielded.
        """
        with open_readers(self._attachments, self._files) as readers, start_request_threads() as executor:
            read_sizes = (min(max(size, _MIN_READ_BYTES), RANGE_BYTES) for size in self._planned_sizes)
            requests = (
                (partial(readers[file.source.store].read_start, file.key, read_size), read_size)
                for file, read_size in zip(self._files, read_sizes, strict=True)
            )
            starts = prefetch_results(executor, requests, _PREFETCH_BYTES)
            for number, (file, start) in enumerate(zip(self._files, starts, strict=True), self._first_file_number):
                if start is None:
                    self._record_file(file, FileStatus.MISSING)
                elif start.size > MAX_FILE_BYTES:
                    self._record_file(file, FileStatus.TOO_LARGE, size=start.size)
                else:
                    yield from self._add_file(archive, executor, readers[file.source.store], file, number, start)

    def _add_file(
        self,
        archive: ZipWriter,
        executor: Executor,
        reader: StoreReader,
        file: ListedFile,
        number: int,
        start: ObjectStart,
    ) -> Iterator[bytes]:
        path = build_attachment_path(file.source.table, number, file.filename or build_fallback_filename(file.key))
        digest = hashlib.sha256(start.content)

        def read_remaining_ranges() -> Iterator[bytes]:
            requests = (
                (
                    partial(reader.read_range, file.key, start, range(offset, min(offset + RANGE_BYTES, start.size))),
                    RANGE_BYTES,
                )
                for offset in range(len(start.content), start.size, RANGE_BYTES)
            )
            for content in prefetch_results(executor, requests, _PREFETCH_BYTES):
                digest.update(content)
                yield content

        if len(start.content) == start.size:
            yield from archive.add_stored(path, start.content)
        else:
            yield from archive.add_uncompressed(path, chain([start.content], read_remaining_ranges()), start.size)
        self.paths.append(path)
        self._byte_count += start.size
        self._record_file(file, FileStatus.INCLUDED, path, start.size, digest.hexdigest())

    def _record_file(
        self,
        file: ListedFile,
        status: FileStatus,
        path: str | None = None,
        size: int | None = None,
        sha256: str | None = None,
    ) -> None:
        self._status_counts[status] += 1
        row_key = file.row_key_json.decode() if file.row_key_json else None
        values = (file.source.table, file.source.name, row_key, path, size, sha256, status)
        line = "\t".join("\\N" if value is None else str(value).translate(_COPY_ESCAPES) for value in values)
        self.file_table_rows.append(f"{line}\n".encode())
