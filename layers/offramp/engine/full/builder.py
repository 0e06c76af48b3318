"""The second step of a full export: builds the ZIP file of one part."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import IO

from offramp.engine.full.attachments.plan import TemporaryStorage
from offramp.engine.full.file_names import MANIFEST_NAME
from offramp.engine.full.plan import BuiltPart, FullPlan
from offramp.formats.compression import Chunks, DeflatedFile, Member, compress_zip, prefetch_chunks
from offramp.formats.fields import Field
from offramp.formats.hashing import write_hashed
from offramp.formats.large_row import LargeRow, is_large_row
from offramp.formats.row_encoder import RowEncoder
from offramp.postgres.copy import BLOCK_BYTES, Spool, SpooledRows
from offramp.postgres.database import Database
from offramp.postgres.row_locations import select_listed_rows
from offramp.postgres.session import Session, SnapshotLostError

RowBlocks = SpooledRows | Sequence[bytes]  # blocks of complete rows in COPY's text format
_ChunkPair = tuple[bytes | memoryview, bytes | memoryview]  # the next chunk of the JSON file, and of the CSV file


def build_part(
    database: Database,
    plan: FullPlan,
    part_index: int,
    storage: TemporaryStorage,
    output_file: IO[bytes],
    *,
    require_snapshot: bool = False,
) -> BuiltPart:
    """Read part `part_index` in the plan's snapshot, and write it to `output_file` as a ZIP.

    If the snapshot is lost, raises SnapshotLostError with `require_snapshot` or for a plan with page ranges, and
    otherwise reads in a newer one.
    """
    require_snapshot |= plan.has_page_ranges
    with Spool() as spool:
        with database.open_session(plan.snapshot, require_snapshot=require_snapshot) as session:
            slice_rows = read_part(session, spool, plan, part_index, storage)
        members = generate_members(plan, part_index, slice_rows)
        digest = write_hashed(compress_zip(members, plan.draft_manifest.created_at), output_file)
    row_counts = [rows.row_count for rows in slice_rows]
    return BuiltPart(size=digest.size, sha256=digest.sha256, row_counts=row_counts, consistent=session.consistent)


def read_part(
    session: Session, spool: Spool, plan: FullPlan, part_index: int, storage: TemporaryStorage
) -> list[SpooledRows]:
    """Copy the rows of part `part_index` into `spool`, and return those of each slice."""
    slice_rows = []
    for table_slice in plan.parts[part_index]:
        selection = plan.tables[table_slice.table_index].selection
        if locations := table_slice.locations:
            assert session.require_snapshot, "in another snapshot, the locations can hold another account's rows"
            selection = select_listed_rows(selection, locations.table_oid, map(storage.get_object, locations.keys))
        rows = spool.copy_rows(session, selection, table_slice.condition, order_by=table_slice.order_by)
        if locations and rows.row_count < table_slice.row_count:
            raise SnapshotLostError  # the table's name referred to another table during the read
        slice_rows.append(rows)
    return slice_rows


def write_single_file(
    plan: FullPlan, slice_rows: Sequence[SpooledRows], consistent: bool, output_file: IO[bytes]
) -> None:
    """Write the only part of `plan` to `output_file`, as a ZIP that also contains the manifest."""

    def generate_all_members() -> Iterator[Member]:
        manifest = plan.build_manifest_without_parts([[rows.row_count for rows in slice_rows]], consistent)
        yield MANIFEST_NAME, [manifest.to_json_bytes(exclude_none=True)]
        yield from generate_members(plan, 0, slice_rows)

    output_file.writelines(compress_zip(generate_all_members(), plan.draft_manifest.created_at))


def generate_members(plan: FullPlan, part_index: int, slice_rows: Sequence[RowBlocks]) -> Iterator[Member]:
    """Yield the name and content of each slice's JSON and CSV file. Consume each content before the next member."""
    for table_slice, rows in zip(plan.parts[part_index], slice_rows, strict=True):
        json_name, csv_name = plan.get_file_names(table_slice)
        fields = plan.tables[table_slice.table_index].selection.fields
        chunk_pairs = _encode_json_and_csv(fields, rows)
        # A ZIP is written one member at a time, so the CSV waits in a file.
        with tempfile.SpooledTemporaryFile(max_size=BLOCK_BYTES) as file:
            csv_file = DeflatedFile(file)
            yield (
                json_name,
                _extract_json_chunks(prefetch_chunks(chunk_pairs) if len(rows) > 1 else chunk_pairs, csv_file),
            )
            yield csv_name, csv_file


def _extract_json_chunks(chunk_pairs: Iterable[_ChunkPair], csv_file: DeflatedFile) -> Chunks:
    """Yield the JSON of `chunk_pairs`, and write their CSV to `csv_file`."""
    for json_chunk, csv_chunk in chunk_pairs:
        csv_file.write_chunk(csv_chunk)
        yield json_chunk


def _encode_json_and_csv(fields: Sequence[Field], rows: RowBlocks) -> Iterator[_ChunkPair]:
    encoder = RowEncoder(fields)
    yield b"[", encoder.encode_csv_header()
    for block_index, block in enumerate(rows):
        if is_large_row(block):
            row = LargeRow(block, fields)
            yield b",\n" if block_index else b"\n", b""
            yield from zip_longest(row.encode_json(), row.encode_csv(), fillvalue=b"")
        else:
            columns = encoder.parse_block(block)
            json_items = encoder.encode_json_items(columns)
            yield json_items[0 if block_index else len(b",") :], encoder.encode_csv_lines(columns)
    yield b"\n]\n" if len(rows) else b"]\n", b""
