"""The NDJSON lines of a Delta Sharing response, in the format that the client accepts."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from offramp.aws.object_store import Link
from offramp.common.clock import to_epoch_ms
from offramp.engine.warehouse.plan import FileEntry, TableEntry
from offramp.formats.delta_log import PROTOCOL, build_file_stats, build_metadata
from offramp.formats.hashing import hash_text

CAPABILITIES_HEADER = "delta-sharing-capabilities"

_ENCODER = json.JSONEncoder(separators=(",", ":"))


@dataclass(frozen=True)
class ResponseFormat:
    is_delta: bool
    has_end_action: bool

    @classmethod
    def from_capabilities(cls, header: str) -> Self:
        """Parse a request's capabilities `header`. Parquet is preferred: every client reads it, and faster."""
        entries = (entry.partition("=") for entry in header.lower().replace(" ", "").split(";"))
        capabilities = {name: set(values.split(",")) for name, _, values in entries}
        formats = capabilities.get("responseformat", set())
        return cls(
            is_delta="delta" in formats and "parquet" not in formats,
            has_end_action="true" in capabilities.get("includeendstreamaction", ()),
        )

    @property
    def capabilities(self) -> str:
        """The value of the response's capabilities header."""
        format_name = "delta" if self.is_delta else "parquet"
        return f"responseformat={format_name}" + (";includeendstreamaction=true" if self.has_end_action else "")

    def encode_header(self, table: TableEntry) -> bytes:
        """Return the two lines that begin each response about `table`."""
        totals = {
            "version": table.version,
            "size": sum(file.size for file in table.files),
            "numFiles": len(table.files),
        }
        protocol: dict[str, Any] = {"minReaderVersion": PROTOCOL["minReaderVersion"]}
        metadata = build_metadata(table)
        if self.is_delta:
            protocol, metadata = {"deltaProtocol": PROTOCOL}, {"deltaMetadata": metadata}
        return _encode_action("protocol", protocol) + _encode_action("metaData", metadata | totals)

    def encode_file(self, file: FileEntry, link: Link) -> bytes:
        # Clients cache content by id, and the path distinguishes two files of a table that have the same content.
        action = {"id": hash_text(file.path + file.sha256)[:32], "expirationTimestamp": to_epoch_ms(link.expires_at)}
        details = {"partitionValues": {}, "size": file.size, "stats": build_file_stats(file)}
        if not self.is_delta:
            return _encode_action("file", {"url": link.url, **action, **details})
        add_action = {"path": link.url, **details, "modificationTime": 0, "dataChange": True}
        return _encode_action("file", {**action, "deltaSingleAction": {"add": add_action}})


def encode_end_action(
    *, refresh_token: str | None = None, next_page_token: str | None = None, links_expire_at: datetime | None = None
) -> bytes:
    fields = {
        "refreshToken": refresh_token,
        "nextPageToken": next_page_token,
        "minUrlExpirationTimestamp": links_expire_at and to_epoch_ms(links_expire_at),
    }
    return _encode_action("endStreamAction", {name: value for name, value in fields.items() if value})


def _encode_action(name: str, body: dict[str, Any]) -> bytes:
    return _ENCODER.encode({name: body}).encode() + b"\n"
