"""The attachments of a plan, and the temporary objects through which their steps communicate.

The files are listed in batches. A task measures one batch and cuts it into parts, and a task builds one part, so no
step has all files in memory.
"""

from typing import Literal, Protocol

from pydantic import Field

from offramp.catalog.model import StoreSection
from offramp.common.models import JsonModel
from offramp.common.sizing import DataSize
from offramp.postgres.selection import Selection

MAX_FILE_COUNT = 2_000_000
# One invocation copies it within Lambda's 15 minutes at 20 MB/s.
MAX_FILE_BYTES = 16 * 2**30
# The rows are files. A larger file is alone in its part.
ATTACHMENT_PART_LIMIT = DataSize(row_count=10_000, byte_count=2**30)


class TemporaryStorage(Protocol):
    def put_object(self, key: str, body: bytes) -> None: ...

    def get_object(self, key: str) -> bytes: ...


class AttachmentSource(JsonModel):
    """One attachment of one table. The columns of `selection` are the key, the file name, and the row's key."""

    table: str
    name: str
    store: str
    selection: Selection


class AttachmentPart(JsonModel):
    """The files from `start_index` of a batch that go into one part."""

    batch_index: int = Field(alias="batch")
    start_index: int = Field(alias="start")
    size: DataSize


class AttachmentPlan(JsonModel):
    account: str
    stores: dict[str, StoreSection]
    sources: list[AttachmentSource]
    table_index: int = Field(alias="table")  # of `export_files`
    part_limit: DataSize = ATTACHMENT_PART_LIMIT  # its row count is also that of a batch
    storage_prefix: str = ""
    file_count: int = Field(default=0, alias="files")
    parts: list[AttachmentPart] = []  # empty until every batch is measured

    @property
    def batch_count(self) -> int:
        return -(-self.file_count // self.part_limit.row_count)

    @property
    def byte_count(self) -> int:
        return sum(part.size.byte_count for part in self.parts)

    def build_storage_key(self, content: Literal["rows", "sizes", "paths"], name: int | str) -> str:
        """Return the key of a batch's COPY rows or sizes, by its index, or of a part's paths, by its SHA-256."""
        return f"{self.storage_prefix}attachments-{content}-{name}"
