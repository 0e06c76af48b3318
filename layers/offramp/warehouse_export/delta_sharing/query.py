"""The use case that returns a table's files with links, within the size of a Lambda response."""

import gzip
from collections.abc import Iterator
from datetime import timedelta
from itertools import accumulate
from typing import Annotated, NamedTuple

from pydantic import Field

from offramp.accounts.audit import Action, AuditDetails
from offramp.accounts.callers import Caller
from offramp.common.ids import ID_PATTERN
from offramp.common.models import JsonModel
from offramp.context import ServiceContext
from offramp.engine.warehouse.plan import TableEntry
from offramp.errors import Code, OfframpError
from offramp.warehouse_export.delta_sharing.actions import ResponseFormat, encode_end_action
from offramp.warehouse_export.delta_sharing.share import get_shared_table
from offramp.warehouse_export.tables.models import HostedFile

# Older Spark connectors assume this validity, and Power BI and pandas cannot renew a link.
SHARED_LINK_TTL = timedelta(hours=1)
# A Lambda response is limited to 6 MiB, including the escapes of a text body or the base64 of a binary one.
MAX_TEXT_BYTES = 5_000_000
MAX_GZIP_BYTES = 4_500_000
# More files than this exceed MAX_GZIP_BYTES anyway, and their uncompressed lines could exhaust the memory.
MAX_UNPAGED_FILES = 50_000

# The run that has the version being read, and the index of the next file. It needs no signature, because it is
# resolved within the caller's account.
_Token = Annotated[str, Field(pattern=rf"^({ID_PATTERN.strip('^$')}\.[0-9]{{1,9}})?$")]


class TableQuery(JsonModel):
    """Unknown keys are ignored, as the protocol requires."""

    predicate_hints: list[str] | str | None = Field(default=None, description="Ignored: tables have no partitions.")
    json_predicate_hints: str | None = Field(default=None, description="Ignored.")
    limit_hint: int | None = Field(default=None, ge=0)
    version: int | None = Field(default=None, description="Must be the current version.")
    timestamp: str | None = Field(default=None, description="Not supported.")
    starting_version: int | None = Field(default=None, description="Not supported.")
    max_files: int | None = Field(default=None, ge=1)
    page_token: _Token | None = None
    include_refresh_token: bool | None = None
    refresh_token: _Token | None = None


class QueryResult(NamedTuple):
    version: int
    body: bytes  # compressed if the client accepts gzip


def build_history_error(field: str) -> OfframpError:
    message = "Only a table's current version is shared, without time travel, change feed or streaming. Read it whole."
    return OfframpError(Code.INVALID_REQUEST, message, field=field)


def require_current_version(table: TableEntry, version: int | None, timestamp: str | None) -> None:
    if timestamp is not None:
        raise build_history_error("timestamp")
    if version not in (None, table.version):
        raise build_history_error("version")


def query_table(
    context: ServiceContext,
    caller: Caller,
    table_name: str,
    query: TableQuery,
    response_format: ResponseFormat,
    *,
    accepts_gzip: bool,
) -> QueryResult:
    """Return the table's files that `query` selects, and log the retrieval.

    A response is paged only if `query` asks for it: other clients ignore the page token, and would lose rows.
    """
    if query.starting_version is not None:
        raise build_history_error("startingVersion")
    pinned_run_id, _, raw_offset = (query.page_token or query.refresh_token or "").partition(".")
    run_id, table = get_shared_table(context, caller, table_name, pinned_run_id or None)
    require_current_version(table.entry, query.version, query.timestamp)
    offset = int(raw_offset or 0)
    remaining_files = _apply_limit_hint(table.files, query)[offset:]
    is_paged = bool(query.max_files or query.page_token)
    if not is_paged and len(remaining_files) > MAX_UNPAGED_FILES:
        raise _build_size_error(len(remaining_files), accepts_gzip=True)

    files, now = remaining_files[: query.max_files], context.clock()
    links = context.objects.create_links(((file.key, file.expires_at) for file in files), now, SHARED_LINK_TTL)
    header = response_format.encode_header(table.entry)
    line_stream = (response_format.encode_file(file.entry, link) for file, link in zip(files, links, strict=True))
    lines = list(_limit_page_size(line_stream, MAX_TEXT_BYTES - len(header) - 1000) if is_paged else line_stream)
    file_count = len(lines)
    if is_paged or query.include_refresh_token or response_format.has_end_action:
        end_action = encode_end_action(
            refresh_token=f"{run_id}.0" if query.include_refresh_token else None,
            next_page_token=f"{run_id}.{offset + file_count}" if file_count < len(remaining_files) else None,
            links_expire_at=min([now + SHARED_LINK_TTL, *(file.expires_at for file in files[:file_count])]),
        )
        lines.append(end_action)
    body = b"".join([header, *lines])
    if accepts_gzip:
        # The links of a response share their credentials, so even the fastest level saves over 90 %.
        body = gzip.compress(body, compresslevel=1)
    if len(body) > (MAX_GZIP_BYTES if accepts_gzip else MAX_TEXT_BYTES):
        raise _build_size_error(file_count, accepts_gzip=accepts_gzip)
    details: AuditDetails = {
        "run": run_id,
        "table": table.entry.name,
        "version": table.entry.version,
        "files": file_count,
    }
    context.audit_trail.log_action(caller, Action.DATA_EXPORTED, details)
    return QueryResult(table.entry.version, body)


def _apply_limit_hint(files: list[HostedFile], query: TableQuery) -> list[HostedFile]:
    """Return the first `files` that hold `limit_hint` rows. With a predicate, any file can hold the matching ones."""
    if query.limit_hint is None or query.predicate_hints or query.json_predicate_hints:
        return files
    preceding_row_counts = accumulate((file.entry.row_count for file in files), initial=0)
    return [file for file, row_count in zip(files, preceding_row_counts, strict=False) if row_count < query.limit_hint]


def _limit_page_size(lines: Iterator[bytes], max_bytes: int) -> Iterator[bytes]:
    byte_count = 0
    for line in lines:
        byte_count += len(line)
        if byte_count > max_bytes:
            return
        yield line


def _build_size_error(file_count: int, *, accepts_gzip: bool) -> OfframpError:
    gzip_remediation = "" if accepts_gzip else "Send the header Accept-Encoding: gzip. "
    return OfframpError(
        Code.INVALID_REQUEST,
        f"The links to the table's {file_count:,} files exceed the size of one response. {gzip_remediation}"
        "To get them in pages, send maxFiles; in Spark, set spark.delta.sharing.queryPagination.enabled to "
        "true. `offramp sync` fetches a table of any size.",
    )
