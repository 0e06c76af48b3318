"""The plan of a full export. It contains everything that building the parts and the manifest requires."""

from collections.abc import Sequence
from operator import not_
from typing import Literal

from pydantic import Field

from offramp.common.models import JsonModel
from offramp.common.sizing import DataSize
from offramp.engine.full.attachments.plan import AttachmentPlan
from offramp.engine.full.file_names import build_file_names
from offramp.engine.full.manifest import AttachmentSummary, AttachmentTotals, Manifest, PartEntry
from offramp.postgres.selection import Selection

# A part of this size is built in well under a minute, and stays far below ZIP's limit of 4 GiB.
PART_LIMIT = DataSize(row_count=250_000, byte_count=256 * 2**20)
# The largest export that a direct download builds as a single file.
DIRECT_LIMIT = DataSize(row_count=300_000, byte_count=2**30)


class PlannedTable(JsonModel):
    stem: str
    selection: Selection


class SliceLocations(JsonModel):
    table_oid: int
    keys: list[str]  # of the temporary objects with the locations of the rows in that table


class TableSlice(JsonModel):
    """The rows of one table that go into one part."""

    table_index: int = Field(alias="table")
    sequence: int = 1
    row_count: int = Field(alias="rows")
    condition: str = "true"
    locations: SliceLocations | None = Field(default=None, exclude_if=not_)  # they replace the table's scope
    order_by: str = ""


class BuiltPart(JsonModel):
    size: int
    sha256: str
    row_counts: list[int] = Field(alias="rows")  # one for each slice
    consistent: bool
    attachments: AttachmentTotals | None = None


class FullPlan(JsonModel):
    version: Literal[1] = 1
    snapshot: str | None
    draft_manifest: Manifest = Field(alias="outline")  # without parts, file names and row counts
    tables: list[PlannedTable]
    parts: list[list[TableSlice]]
    has_page_ranges: bool = Field(default=False, exclude_if=not_)  # then no part can be read in a newer snapshot
    attachments: AttachmentPlan | None = Field(default=None, exclude_if=not_)  # None if the catalog has none

    @property
    def table_part_count(self) -> int:
        """The number of parts that are read from the database. The parts of the attachments follow them."""
        return len(self.parts) - len(self.attachments.parts if self.attachments else ())

    @property
    def row_count(self) -> int:
        table_slices = (table_slice for part in self.parts[: self.table_part_count] for table_slice in part)
        file_count = self.attachments.file_count if self.attachments else 0
        return sum(table_slice.row_count for table_slice in table_slices) + file_count

    def require_attachments(self) -> AttachmentPlan:
        assert self.attachments is not None
        return self.attachments

    @property
    def base_name(self) -> str:
        return f"{self.draft_manifest.format}-{self.draft_manifest.created_at:%Y-%m-%d}"

    def get_part_name(self, part_index: int) -> str:
        return f"{self.base_name}-{part_index + 1:03}.zip"

    def get_file_names(self, table_slice: TableSlice) -> tuple[str, str]:
        """Return the JSON and CSV paths of `table_slice` inside its part."""
        return build_file_names(self.tables[table_slice.table_index].stem, table_slice.sequence)

    def build_manifest(self, built_parts: Sequence[BuiltPart]) -> Manifest:
        """Return the manifest, without the paths of attachments. `built_parts` has each planned part, in order."""
        part_entries = [
            PartEntry(
                number=part_index + 1,
                name=self.get_part_name(part_index),
                size=part.size,
                sha256=part.sha256,
                files=[name for table_slice in slices for name in self.get_file_names(table_slice)],
            )
            for part_index, (part, slices) in enumerate(zip(built_parts, self.parts, strict=True))
        ]
        manifest = self.build_manifest_without_parts(
            [part.row_counts for part in built_parts],
            all(part.consistent for part in built_parts),
            [part.attachments for part in built_parts if part.attachments],
        )
        return manifest.copy_with_changes(parts=part_entries)

    def build_manifest_without_parts(
        self,
        row_counts_by_part: Sequence[Sequence[int]],
        consistent: bool,
        attachment_totals: Sequence[AttachmentTotals] = (),
    ) -> Manifest:
        """Return the draft manifest with each table's row count and files, from the rows read for each slice."""
        table_row_counts = [0] * len(self.tables)
        table_files: list[list[str]] = [[] for _ in self.tables]
        for slices, row_counts in zip(self.parts, row_counts_by_part, strict=True):
            for table_slice, row_count in zip(slices, row_counts, strict=True):
                table_row_counts[table_slice.table_index] += row_count
                table_files[table_slice.table_index] += self.get_file_names(table_slice)
                # A snapshot returns the same rows each time, unless a scope is volatile, such as one that uses now().
                consistent &= row_count == table_slice.row_count
        draft = self.draft_manifest
        tables = [
            entry.copy_with_changes(row_count=row_count, files=files)
            for entry, row_count, files in zip(draft.tables, table_row_counts, table_files, strict=True)
        ]
        if self.attachments:
            summary = AttachmentSummary(table=tables[self.attachments.table_index].name)
            draft = draft.copy_with_changes(attachments=sum(attachment_totals, summary))
        return draft.copy_with_changes(tables=tables, consistent=consistent and draft.consistent)
