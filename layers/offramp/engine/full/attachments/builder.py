"""Builds the ZIP file of a part of attachments, and the direct download of an account that has attachments."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO

from pydantic_core import to_json

from offramp.common.sizing import DataSize
from offramp.engine.full.attachments.copying import FileCopier
from offramp.engine.full.attachments.layout import add_attachment_parts
from offramp.engine.full.attachments.listing import store_batches
from offramp.engine.full.attachments.measuring import measure_batch
from offramp.engine.full.attachments.plan import TemporaryStorage
from offramp.engine.full.builder import generate_members
from offramp.engine.full.file_names import MANIFEST_NAME
from offramp.engine.full.inventory import SizeLimitError
from offramp.engine.full.plan import BuiltPart, FullPlan
from offramp.formats.compression import add_compressed_members, join_small_chunks, prefetch_chunks
from offramp.formats.zip_writer import ZipWriter
from offramp.postgres.copy import SpooledRows

_ROWS_PER_BLOCK = 1000


def build_attachment_part(
    plan: FullPlan, storage: TemporaryStorage, part_index: int, write_chunks: Callable[[Iterable[bytes]], object]
) -> BuiltPart:
    """Pass the ZIP file of part `part_index` to `write_chunks`, which must consume it, and store its paths."""
    copier, archive = FileCopier(plan, storage, part_index), ZipWriter(plan.draft_manifest.created_at)
    digest = hashlib.sha256()

    def generate_archive() -> Iterator[bytes]:
        yield from _add_part(archive, plan, part_index, copier)
        yield from archive.finish_archive()

    def hash_archive() -> Iterator[bytes]:
        # The prefetching thread hashes each file meanwhile.
        for chunk in prefetch_chunks(join_small_chunks(generate_archive())):
            digest.update(chunk)
            yield chunk

    write_chunks(hash_archive())
    sha256 = digest.hexdigest()
    storage.put_object(plan.require_attachments().build_storage_key("paths", sha256), to_json(copier.paths))
    row_counts = [len(copier.file_table_rows)]
    return BuiltPart(
        size=archive.byte_count, sha256=sha256, row_counts=row_counts, consistent=True, attachments=copier.totals
    )


def write_single_file_with_attachments(
    plan: FullPlan,
    slice_rows: Sequence[SpooledRows],
    source_rows: Sequence[SpooledRows],
    consistent: bool,
    remaining_size: DataSize,
    output_file: IO[bytes],
) -> None:
    """Like `write_single_file`, and with the files of `source_rows`, which must fit one batch.

    Raises SizeLimitError if they exceed `remaining_size`.
    """
    storage = _MemoryStorage()
    rows_by_table = {table_slice.table_index: rows for table_slice, rows in zip(plan.parts[0], slice_rows, strict=True)}
    plan = store_batches(plan, source_rows, storage)
    measure_batch(plan.require_attachments(), storage, 0)
    plan = add_attachment_parts(plan, storage)
    first_part, *other_parts = plan.require_attachments().parts
    if other_parts or not first_part.size.fits_within(remaining_size):
        raise SizeLimitError(f"The attachments exceed remaining_size={remaining_size}.")
    table_rows = [rows_by_table[table_slice.table_index] for table_slice in plan.parts[0]]
    copier, archive = FileCopier(plan, storage, 1), ZipWriter(plan.draft_manifest.created_at)
    output_file.writelines(add_compressed_members(archive, generate_members(plan, 0, table_rows)))
    output_file.writelines(_add_part(archive, plan, 1, copier))
    row_counts = [[rows.row_count for rows in table_rows], [len(copier.file_table_rows)]]
    manifest = plan.build_manifest_without_parts(row_counts, consistent, [copier.totals])
    output_file.writelines(
        add_compressed_members(archive, [(MANIFEST_NAME, [manifest.to_json_bytes(exclude_none=True)])])
    )
    output_file.writelines(archive.finish_archive())


def _add_part(archive: ZipWriter, plan: FullPlan, part_index: int, copier: FileCopier) -> Iterator[bytes]:
    """Yield the files of `copier`, and then their rows of `export_files`."""
    yield from copier.add_files(archive)
    rows = copier.file_table_rows
    blocks = [b"".join(rows[index : index + _ROWS_PER_BLOCK]) for index in range(0, len(rows), _ROWS_PER_BLOCK)]
    yield from add_compressed_members(archive, generate_members(plan, part_index, [blocks]))


class _MemoryStorage(dict[str, bytes]):
    def put_object(self, key: str, body: bytes) -> None:
        self[key] = body

    def get_object(self, key: str) -> bytes:
        return self[key]
