"""The second step of a warehouse run: builds the files of one task."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from itertools import chain
from typing import IO

from offramp.catalog.quoting import quote_literal
from offramp.engine.warehouse.commit import BuiltFile
from offramp.engine.warehouse.fingerprints import Fingerprints
from offramp.engine.warehouse.plan import FileEntry, RunPlan
from offramp.engine.warehouse.written_windows import pack_windows
from offramp.formats.column_encoder import parse_integers
from offramp.formats.compression import Chunks, compress_gzip, prefetch_chunks
from offramp.formats.fields import Field, Kind, split_row
from offramp.formats.hashing import write_hashed
from offramp.formats.large_row import LargeRow, is_large_row
from offramp.formats.row_encoder import RowEncoder
from offramp.postgres.copy import Spool, SpooledRows
from offramp.postgres.database import Database

# The lowest limit for one value among the warehouses that have a recipe.
_LARGE_LINE_BYTES = 16_000_000


def build_files(database: Database, plan: RunPlan, output_files: Iterable[IO[bytes]]) -> list[BuiltFile]:
    """Write each file of `plan` to the next element of `output_files`, and describe them.

    The caller must not deliver a file without rows. Every attempt reads in a new snapshot, so that a retry does not
    export events that have since been erased.
    """
    assert plan.selection is not None
    conditions = [file.condition for file in plan.files]
    # One query reads all files, and tags each row with its file's index, if there are several, and its fingerprint.
    tags = [plan.fingerprint_sql or "0"]
    if len(conditions) > 1:
        tags.insert(0, _build_file_index_sql(plan))
    if plan.received_at_sql:
        tags.append(plan.received_at_sql)
    with Spool() as spool:
        with database.open_session() as session:
            rows = spool.copy_rows(session, plan.selection, " or ".join(conditions), tags=tags)
        if plan.format == "parquet":
            rows_by_file = spool.split_rows(rows, len(conditions)) if len(conditions) > 1 else [rows]
            files = _write_parquet_files(plan, rows_by_file, len(tags), output_files)
        else:
            encoder = _TaggedRowEncoder(plan.selection.fields, len(tags))
            files = _write_ndjson_files(plan, encoder, spool, rows, output_files)
        return [
            BuiltFile(
                entry,
                keys.fingerprints if plan.fingerprint_sql else array("q"),
                pack_windows(keys.fingerprints, keys.received_at_ms, planned_file.windows_from_ms),
            )
            for planned_file, (entry, keys) in zip(plan.files, files, strict=True)
        ]


def _build_file_index_sql(plan: RunPlan) -> str:
    """Return an expression for the index of a row's file. It tests the app first, to skip other apps' conditions."""
    branches_by_app = defaultdict(list)
    for file_index, file in enumerate(plan.files):
        app_condition = f"{plan.app_id_sql} = {quote_literal(file.app_id)}" if plan.app_id_sql else "true"
        branches_by_app[app_condition].append(f"when {file.condition} then {file_index}")
    cases = (f"case when {app} then case {' '.join(branches)} end end" for app, branches in branches_by_app.items())
    return f"coalesce({', '.join(cases)})"


@dataclass(frozen=True)
class _EventKeys:
    """What the ledger needs to know of each row of a file."""

    fingerprints: Fingerprints = field(default_factory=partial(array, "q"))
    received_at_ms: "array[int]" = field(default_factory=partial(array, "q"))


def _write_parquet_files(
    plan: RunPlan, rows_by_file: Sequence[SpooledRows], tag_count: int, output_files: Iterable[IO[bytes]]
) -> Iterator[tuple[FileEntry, _EventKeys]]:
    from offramp.formats.parquet_encoder import write_parquet  # an NDJSON export does not pay for this import

    fields = plan.parquet_fields
    for file_index, (rows, output_file) in enumerate(zip(rows_by_file, output_files, strict=True)):
        file = write_parquet(fields, rows, output_file, tag_count=tag_count)
        path = plan.get_file_path(file_index)
        entry = FileEntry(path=path, row_count=file.row_count, size=file.size, sha256=file.sha256)
        yield entry, _EventKeys(*file.tags[-2:])


def _write_ndjson_files(
    plan: RunPlan, encoder: "_TaggedRowEncoder", spool: Spool, rows: SpooledRows, output_files: Iterable[IO[bytes]]
) -> Iterator[tuple[FileEntry, _EventKeys]]:
    """Unlike Parquet, lines can be grouped by file after encoding, which is faster for many small files."""
    keys_by_file = [_EventKeys() for _ in plan.files]
    contents: Sequence[Chunks]
    if len(plan.files) == 1:
        contents, row_counts = [prefetch_chunks(_encode_single_file(encoder, rows, keys_by_file[0]))], [rows.row_count]
    else:
        contents = _group_lines_by_file(encoder, spool, rows, keys_by_file)
        row_counts = [len(keys.fingerprints) for keys in keys_by_file]
    for index, (keys, output_file) in enumerate(zip(keys_by_file, output_files, strict=True)):
        yield _write_gzip_file(plan.get_file_path(index), row_counts[index], contents[index], output_file), keys


def _write_gzip_file(path: str, row_count: int, chunks: Chunks, output_file: IO[bytes]) -> FileEntry:
    max_line_bytes = 0

    def measure_lines() -> Chunks:
        """Yield `chunks`. The distance between two chunk ends that are line ends bounds the lines between them."""
        nonlocal max_line_bytes
        byte_count = 0
        for chunk in chunks:
            byte_count += len(chunk)
            if chunk[-1:] == b"\n":
                max_line_bytes, byte_count = max(max_line_bytes, byte_count), 0
            yield chunk

    digest = write_hashed(compress_gzip(measure_lines()), output_file)
    return FileEntry(
        path=path,
        row_count=row_count,
        size=digest.size,
        sha256=digest.sha256,
        max_line_bytes=max_line_bytes if max_line_bytes > _LARGE_LINE_BYTES else None,
    )


class _TaggedRowEncoder:
    """Encodes rows whose `fields` follow `tag_count` integer columns."""

    def __init__(self, fields: Sequence[Field], tag_count: int) -> None:
        self._fields = fields
        self._tag_count = tag_count
        self._parser = RowEncoder([*[Field("tag", Kind.INTEGER)] * tag_count, *fields])
        self._encoder = RowEncoder(fields)
        self._integer_indexes = [*range(tag_count), tag_count + [field.name for field in fields].index("received_at")]

    def encode_block(self, block: bytes) -> tuple[Chunks, list["array[int]"]]:
        """Return the rows of `block` as NDJSON, and the values of each tag and of `received_at`.

        Only a large row has several chunks.
        """
        if is_large_row(block):
            chunks = chain(LargeRow(block, self._fields).encode_json(replace_surrogates=True), [b"\n"])
            values = split_row(memoryview(block))
            return chunks, [array("q", [int(values[index])]) for index in self._integer_indexes]
        columns = self._parser.parse_block(block)
        integers = [parse_integers(columns[index].values) for index in self._integer_indexes]
        return [self._encoder.encode_ndjson(columns[self._tag_count :])], integers


def _encode_single_file(encoder: _TaggedRowEncoder, rows: SpooledRows, keys: _EventKeys) -> Chunks:
    """Yield `rows` as NDJSON, and append to `keys`."""
    for block in rows:
        chunks, [fingerprints, received_at_ms] = encoder.encode_block(block)
        keys.fingerprints.extend(fingerprints)
        keys.received_at_ms.extend(received_at_ms)
        yield from chunks


def _group_lines_by_file(
    encoder: _TaggedRowEncoder, spool: Spool, rows: SpooledRows, keys_by_file: Sequence[_EventKeys]
) -> list[SpooledRows]:
    """Return each file's NDJSON, and append to its keys. It goes to `spool`: a file planned as small can be huge."""
    extents_by_file: list[list[tuple[int, int]]] = [[] for _ in keys_by_file]
    for block in rows:
        chunks, [file_indexes, fingerprints, received_at_ms] = encoder.encode_block(block)
        lines = BytesIO(b"".join(chunks)).readlines()
        row_indexes_by_file = defaultdict(list)
        for row_index, file_index in enumerate(file_indexes):
            row_indexes_by_file[file_index].append(row_index)
        for file_index, row_indexes in row_indexes_by_file.items():
            extents_by_file[file_index].append(spool.append_block(b"".join([lines[index] for index in row_indexes])))
            keys_by_file[file_index].fingerprints.extend([fingerprints[index] for index in row_indexes])
            keys_by_file[file_index].received_at_ms.extend([received_at_ms[index] for index in row_indexes])
    return [
        spool.get_rows(extents, len(keys.fingerprints))
        for extents, keys in zip(extents_by_file, keys_by_file, strict=True)
    ]
