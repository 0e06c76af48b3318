"""Reads the rows of a full export.

The rows come from the CSV files, which parse several times as fast, and which tell SQL NULL from JSON null. The JSON
files are consulted for the one thing that CSV loses: whether a leading apostrophe belongs to the value.
"""

import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from offramp.common.timers import start_in_background
from offramp.engine.full.file_names import MANIFEST_NAME
from offramp.errors import Code, OfframpError
from offramp.formats.csv_decoder import RowBatch, split_at_row_ends
from offramp_cli.load.json_text import split_object_values
from offramp_cli.load.manifest import LoadManifest, build_manifest_error
from offramp_cli.load.tables import Table
from offramp_cli.verification.files import BLOCK_BYTES, open_member, read_archived_manifest, read_manifest
from offramp_cli.verification.full import has_full_export, verify_direct_download, verify_parts_directory
from offramp_cli.verification.report import VerificationError

BATCH_BYTES = 4 * 2**20
# Tab and carriage return begin with a backslash in JSON.
_POSSIBLE_GUARD = re.compile(rb"""":"'[=+\-@\\]""")


@contextmanager
def open_export(path: Path) -> Iterator["ExportReader"]:
    """Yield a reader of `path`: a direct download, a directory of parts, or that directory's manifest.

    The export is verified meanwhile. If it is invalid, that error replaces any other, which it may have caused.
    """
    export_path = path.parent if path.name == MANIFEST_NAME and path.is_file() else path
    if not (export_path.is_file() or has_full_export(export_path)):
        raise OfframpError(
            Code.INVALID_REQUEST,
            f"{path} is not a full export. Specify a ZIP file, or a directory with {MANIFEST_NAME} and the parts.",
        )
    verify = verify_direct_download if export_path.is_file() else verify_parts_directory
    verification = start_in_background(lambda: verify(export_path).raise_if_invalid())
    try:
        yield ExportReader(export_path, verification)
    except Exception:
        verification.result()
        raise


class ExportReader:
    def __init__(self, path: Path, verification: Future[None]) -> None:
        self._path = path
        self._is_direct_download = path.is_file()
        self._verification = verification
        self.manifest = self._read_manifest()
        self._part_paths = {name: self._path / part.name for part in self.manifest.parts for name in part.files}

    def wait_for_verification(self) -> None:
        """Raise unless the export is valid. Until this returns, nothing that was read may be committed."""
        self._verification.result()

    def list_archive_paths(self) -> list[Path]:
        return [self._path] if self._is_direct_download else [self._path / part.name for part in self.manifest.parts]

    def read_batches(self, table: Table) -> Generator[RowBatch]:
        """Yield the rows of `table`, each value as the text that the export encodes. No batch is empty."""
        if self._verification.done():
            self.wait_for_verification()
        row_count = 0
        for name in table.entry.files:
            if name.endswith(".csv"):
                try:
                    for batch in self._read_file(table, name):
                        row_count += batch.row_count
                        yield batch
                except ValueError as error:
                    raise build_manifest_error(f"in {name}, {error}") from None
        if row_count != table.entry.row_count:
            raise build_manifest_error(f"{table.name} has {row_count:,} rows, not {table.entry.row_count:,}")

    def _read_file(self, table: Table, csv_name: str) -> Iterator[RowBatch]:
        json_name = f"json/{csv_name.removeprefix('csv/').removesuffix('.csv')}.json"
        with ExitStack() as stack:
            archive_path = self._path if self._is_direct_download else self._part_paths[csv_name]
            archive = stack.enter_context(zipfile.ZipFile(archive_path))
            if json_name not in archive.namelist():
                raise ValueError(f"the rows cannot be restored without {json_name} in the same ZIP file")
            csv_file, json_file = (stack.enter_context(open_member(archive, name)) for name in (csv_name, json_name))
            apostrophes, start = _ApostropheIndex(json_file), 0
            for block_index, block in enumerate(split_at_row_ends(iter(partial(csv_file.read, BATCH_BYTES), b""))):
                batch = RowBatch.parse_block(block, len(table.columns))
                if block_index == 0:
                    header, batch = batch.split_header()
                    if header != table.column_names:
                        raise ValueError("the header differs from the manifest's fields")
                if batch.row_count:
                    rows = range(start, start := start + batch.row_count)
                    yield batch.remove_formula_guards(partial(apostrophes.find_rows, rows))

    def _read_manifest(self) -> LoadManifest:
        try:
            if not self._is_direct_download:
                return read_manifest(LoadManifest, self._path / MANIFEST_NAME)
            with zipfile.ZipFile(self._path) as archive:
                return read_archived_manifest(LoadManifest, archive)
        except VerificationError as error:
            raise build_manifest_error(f"{MANIFEST_NAME} {error}") from None


class _ApostropheIndex:
    """Finds the strings that begin with an apostrophe in a table's JSON file, which is read on demand and only once."""

    def __init__(self, json_file: IO[bytes]) -> None:
        # The first line has only the list's opening bracket.
        self._lines = enumerate(io.BufferedReader(json_file, BLOCK_BYTES), start=-1)  # type: ignore[type-var]
        self._rows = range(0)
        self._indexes_by_column: dict[int, set[int]] = {}

    def find_rows(self, rows: range, column_index: int) -> set[int]:
        """Return the indexes within `rows` of the strings in column `column_index`. `rows` must not move backward."""
        if rows != self._rows:
            self._rows, self._indexes_by_column = rows, self._read_rows(rows)
        return self._indexes_by_column[column_index]

    def _read_rows(self, rows: range) -> dict[int, set[int]]:
        indexes_by_column = defaultdict(set)
        for row_index, line in self._lines:
            if row_index in rows and _POSSIBLE_GUARD.search(line):
                for column_index, value in enumerate(split_object_values(line.decode().rstrip(",\n"))):
                    if value.startswith("\"'"):
                        indexes_by_column[column_index].add(row_index - rows.start)
            if row_index == rows[-1]:
                break
        return indexes_by_column
