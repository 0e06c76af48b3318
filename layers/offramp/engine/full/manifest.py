"""The full export's manifest. Its JSON keys are public."""

from operator import not_
from typing import Literal

from pydantic import Field

from offramp.common.models import JsonModel, Timestamp


class FieldEntry(JsonModel):
    name: str
    type: str
    # Both are None in a plan of release 0.1.0.
    sql_type: str | None = None
    nullable: bool | None = None
    description: str | None = None
    references: str | None = None
    values: tuple[str | int | bool, ...] | None = None


class ForeignKeyEntry(JsonModel):
    fields: tuple[str, ...]
    table: str
    referenced_fields: tuple[str, ...]


class TableEntry(JsonModel):
    name: str
    schema_name: str | None = Field(default=None, alias="schema", exclude_if=not_)  # set if `name` begins with it
    description: str | None = None
    row_count: int = Field(default=0, alias="rows")
    files: list[str] = []
    primary_key: tuple[str, ...] | None = None
    foreign_keys: list[ForeignKeyEntry] = Field(default=[], exclude_if=not_)
    fields: list[FieldEntry]


class MemberEntry(JsonModel):
    name: str
    sql_type: str


class TypeEntry(JsonModel):
    name: str  # as in `FieldEntry.sql_type`
    kind: str
    values: list[str] | None = None  # of an enum
    base_type: str | None = None  # of a domain
    fields: list[MemberEntry] | None = None  # of a composite


class PartEntry(JsonModel):
    number: int
    name: str
    size: int
    sha256: str
    files: list[str]


class ExcludedTable(JsonModel):
    table: str
    reason: str


class DroppedColumn(JsonModel):
    table: str
    column: str
    reason: str


class AttachmentTotals(JsonModel):
    included_count: int = Field(default=0, alias="count")
    byte_count: int = Field(default=0, alias="size")  # of the included files
    missing_count: int = Field(default=0, alias="missing")
    too_large_count: int = Field(default=0, alias="tooLarge")

    def __add__(self, other: "AttachmentTotals") -> "AttachmentTotals":
        return self.copy_with_changes(
            **{name: getattr(self, name) + getattr(other, name) for name in AttachmentTotals.model_fields}
        )


class AttachmentSummary(AttachmentTotals):
    table: str  # the name of `export_files` in this export


class Manifest(JsonModel):
    format: str
    version: Literal[1] = 1
    created_at: Timestamp
    consistent: bool
    # The zone from which timestamps that are stored without one were converted. Absent if there are none.
    timezone: str | None = Field(default=None, exclude_if=lambda name: name is None)
    parts: list[PartEntry] = []
    tables: list[TableEntry]
    types: list[TypeEntry] = Field(default=[], exclude_if=not_)
    # Absent if the catalog has no attachments.
    attachments: AttachmentSummary | None = Field(default=None, exclude_if=lambda summary: summary is None)
    excluded: list[ExcludedTable]
    dropped_columns: list[DroppedColumn]
