"""The manifest fields that a reader needs.

A manifest is untrusted input, so these models are separate from the engine's and validate every name that becomes
a path.
"""

import re
from typing import Annotated, ClassVar, Self, TypeVar

from pydantic import AwareDatetime, BaseModel, Field, NonNegativeInt, ValidationError, field_validator, model_validator

from offramp.engine.warehouse.paths import get_table_directory
from offramp_cli.verification.report import VerificationError

SUPPORTED_VERSION = 1
MAX_MANIFEST_BYTES = 64 * 2**20

_PART_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}-export-[0-9]{4}-[0-9]{2}-[0-9]{2}-([0-9]{3,9})\.zip")
_NAME = r"[^/\\\0]"
_RUN_FILE_PATH = re.compile(
    rf"(events/app={_NAME}*|erasures)/dt=[0-9-]+/{_NAME}+\.ndjson\.gz"
    rf"|events_parquet/app={_NAME}*/dt=[0-9-]+/{_NAME}+\.parquet"
)
_TABLE_FILE_NAME = re.compile(rf"{_NAME}+\.parquet")


class FileEntry(BaseModel):
    size: NonNegativeInt
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Part(FileEntry):
    number: int
    name: str
    files: list[str]

    @model_validator(mode="after")
    def _validate_name(self) -> Self:
        match = _PART_NAME.fullmatch(self.name)
        if not match or int(match[1]) != self.number:
            raise ValueError(f"{self.name[:200]!r} is not a valid name for part {self.number}")
        return self


class Table(BaseModel):
    name: str
    row_count: NonNegativeInt = Field(alias="rows")
    files: list[str]


class Attachments(BaseModel):
    table: str
    included_count: NonNegativeInt = Field(alias="count")
    byte_count: NonNegativeInt = Field(alias="size")
    missing_count: NonNegativeInt = Field(alias="missing")
    too_large_count: NonNegativeInt = Field(alias="tooLarge")


class Manifest(BaseModel):
    MAX_BYTES: ClassVar[int] = MAX_MANIFEST_BYTES

    version: int

    @field_validator("version")
    @classmethod
    def _validate_version(cls, version: int) -> int:
        if version != SUPPORTED_VERSION:
            raise ValueError(f"this release supports version {SUPPORTED_VERSION}, not {version}; upgrade offramp")
        return version


class FullManifest(Manifest):
    MAX_BYTES = 640 * 2**20  # it can list 2 million attachments

    created_at: str = Field(alias="createdAt")
    consistent: bool
    parts: list[Part]
    tables: list[Table]
    attachments: Attachments | None = None

    @field_validator("parts")
    @classmethod
    def _validate_part_numbers(cls, parts: list[Part]) -> list[Part]:
        if [part.number for part in parts] != list(range(1, len(parts) + 1)):
            raise ValueError("the part numbers are not consecutive from 1")
        return parts


class RunFile(FileEntry):
    path: str
    row_count: NonNegativeInt = Field(alias="rows")


class RunTableField(BaseModel):
    name: str
    type: str


class RunTable(BaseModel):
    name: Annotated[str, Field(min_length=1)]
    version: Annotated[int, Field(ge=0, lt=2**63)]
    row_count: NonNegativeInt = Field(alias="rows")
    fields: list[RunTableField]
    files: list[RunFile]

    @model_validator(mode="after")
    def _validate_paths(self) -> Self:
        directory = get_table_directory(self.name)
        for file in self.files:
            if not (file.path.startswith(directory) and _TABLE_FILE_NAME.fullmatch(file.path, len(directory))):
                raise _build_path_error(file.path)
        return self


class RunManifest(Manifest):
    run: str
    created_at: AwareDatetime = Field(alias="createdAt")
    complete_through: str | None = Field(alias="completeThrough")
    files: list[RunFile]
    tables: list[RunTable] = []

    @field_validator("files")
    @classmethod
    def _validate_paths(cls, files: list[RunFile]) -> list[RunFile]:
        for file in files:
            if not _RUN_FILE_PATH.fullmatch(file.path):
                raise _build_path_error(file.path)
        return files


def _build_path_error(path: str) -> ValueError:
    return ValueError(f"{path[:200]!r} is not a valid path inside the export")


ManifestT = TypeVar("ManifestT", bound=Manifest)


def parse_manifest(manifest_type: type[ManifestT], content: bytes) -> ManifestT:
    """Parse `content`, or raise VerificationError. The caller need not read more than MAX_BYTES + 1 bytes."""
    if len(content) > manifest_type.MAX_BYTES:
        raise VerificationError(f"is larger than {manifest_type.MAX_BYTES // 2**20} MiB")
    try:
        return manifest_type.model_validate_json(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise VerificationError("is not UTF-8") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        prefix = f"{field_path}: " if field_path else ""
        cause = first_error["msg"].removeprefix("Value error, ")
        raise VerificationError(f"is not a valid manifest: {prefix}{cause}") from None
