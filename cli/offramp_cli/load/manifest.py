"""The manifest fields that a loader needs, in addition to those that are verified. Release 0.1.0 wrote only some."""

from typing import Annotated

from pydantic import BaseModel, Field

from offramp.errors import Code, OfframpError
from offramp_cli.formatting import escape_unprintable
from offramp_cli.verification.manifests import FullManifest, Table


class ManifestField(BaseModel):
    name: str
    type: str
    sql_type: str | None = Field(default=None, alias="sqlType")
    nullable: bool = True
    description: str | None = None
    references: str | None = None
    values: list[object] = []


class ManifestForeignKey(BaseModel):
    fields: list[str]
    table: str
    referenced_fields: list[str] = Field(alias="referencedFields")


class ManifestTable(Table):
    schema_name: str | None = Field(default=None, alias="schema")
    description: str | None = None
    primary_key: list[str] = Field(default=[], alias="primaryKey")
    foreign_keys: list[ManifestForeignKey] = Field(default=[], alias="foreignKeys")
    fields: Annotated[list[ManifestField], Field(min_length=1)]


class ManifestMember(BaseModel):
    name: str
    sql_type: str = Field(alias="sqlType")


class ManifestType(BaseModel):
    name: str
    kind: str
    values: list[str] = []
    base_type: str = Field(default="", alias="baseType")
    fields: list[ManifestMember] = []


class LoadManifest(FullManifest):
    timezone: str = "UTC"
    types: list[ManifestType] = []
    tables: list[ManifestTable]  # type: ignore[assignment]


def build_manifest_error(cause: str) -> OfframpError:
    return OfframpError(Code.INVALID_REQUEST, escape_unprintable(f"The export cannot be loaded: {cause}."))
