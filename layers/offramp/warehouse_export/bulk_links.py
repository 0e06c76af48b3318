"""Use cases that sign links to many hosted files at once, under one audit entry."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import accumulate, islice, takewhile
from typing import Annotated

from pydantic import ConfigDict, Field

from offramp.accounts.actors import Capability
from offramp.accounts.callers import Caller
from offramp.aws.object_store import Link
from offramp.common.ids import ID_PATTERN, build_id_prefix
from offramp.common.models import Failure, JsonModel, Timestamp
from offramp.context import ServiceContext
from offramp.engine.warehouse.paths import get_manifest_path
from offramp.errors import Code, OfframpError
from offramp.executions.models import Run
from offramp.warehouse_export.hosted_files import FileView, get_downloadable_run, iter_files
from offramp.warehouse_export.tables.hosted_copy import get_run_tables
from offramp.warehouse_export.withdrawal import MAX_HOSTED_RUN_AGE, is_file_withdrawn

MAX_LINKS_PER_REQUEST = 500
# The paths of one audit entry. With it, a page of 100 entries stays within the 6 MB of a Lambda response.
_MAX_PATH_BYTES_PER_ENTRY = 50_000
_OUTPUT_PATH_PATTERN = re.compile(r"(events(_parquet)?/app=[\w.~%-]*|erasures)/dt=[\d-]+/\w[\w.-]*", re.ASCII)


class LinkedFile(FileView):
    url: str
    expires_at: Timestamp


class LinkedFilePage(JsonModel):
    files: list[LinkedFile]
    next_cursor: int | None = Field(alias="next", description="The `after` of the next page.")


class FileAddress(JsonModel):
    model_config = ConfigDict(extra="forbid")

    run_id: Annotated[str, Field(alias="run", pattern=ID_PATTERN)]
    path: str = Field(max_length=1024, description="runs/{run}.json, or a path in that manifest.")


class FileLinkRequest(JsonModel):
    model_config = ConfigDict(extra="forbid")

    files: list[FileAddress] = Field(min_length=1, max_length=MAX_LINKS_PER_REQUEST)


class LinkResult(JsonModel):
    """It has either a link or an error."""

    run_id: str = Field(alias="run")
    path: str
    url: str | None = None
    expires_at: Timestamp | None = None
    error: Failure | None = None


class LinkResults(JsonModel):
    files: list[LinkResult] = Field(description="In the order of the request.")


def list_linked_files(
    context: ServiceContext, caller: Caller, run_id: str, *, after: int, limit: int
) -> LinkedFilePage:
    """Return up to `limit` of the run's files with a number above `after`, each with a link, and log the retrieval."""
    run = get_downloadable_run(context, caller, run_id)
    candidates = list(islice(iter_files(context, caller, run, after), limit + 1))
    paths = next(_split_for_audit([file.view.path for file in candidates[:limit]]), [])
    files = candidates[: len(paths)]
    if files:
        context.audit_trail.log_links(caller, paths, {"run": run.id})
    links = context.objects.create_links(((file.key, file.expires_at) for file in files), context.clock())
    return LinkedFilePage(
        files=[LinkedFile(**dict(file.view), **dict(link)) for file, link in zip(files, links, strict=True)],
        next_cursor=files[-1].view.number if len(candidates) > len(files) else None,
    )


def create_requested_links(context: ServiceContext, caller: Caller, request: FileLinkRequest) -> LinkResults:
    """Return a link or an error for each of `request.files`, and log the retrieval of those that get a link."""
    caller.require_data_access(Capability.READ_WAREHOUSE)
    resolver = _AddressResolver(context, caller, request.files)
    locations: dict[FileAddress, tuple[str, datetime | None]] = {}
    errors: dict[FileAddress, Failure] = {}
    for address in request.files:
        try:
            locations[address] = resolver.resolve_address(address)
        except OfframpError as error:
            errors[address] = Failure.from_error(error)
    for paths in _split_for_audit([address.path for address in locations]):
        context.audit_trail.log_links(caller, paths, {})
    links: dict[FileAddress, Link] = dict(
        zip(locations, context.objects.create_links(locations.values(), context.clock()), strict=True)
    )
    return LinkResults(
        files=[
            LinkResult(**dict(address), **dict(links.get(address, {})), error=errors.get(address))
            for address in request.files
        ]
    )


class _AddressResolver:
    """Resolves `addresses` with one query for all their runs, and without reading the record of each file."""

    def __init__(self, context: ServiceContext, caller: Caller, addresses: Sequence[FileAddress]) -> None:
        self._now = context.clock()
        self._oldest_hosted_id = build_id_prefix(self._now - MAX_HOSTED_RUN_AGE)
        run_ids = sorted({address.run_id for address in addresses})
        # An id without its last character sorts directly before it.
        start_id = max(run_ids[0][:-1], self._oldest_hosted_id)
        runs = context.records.query_records(Run, caller.account, after=start_id)
        self._runs = {run.id: run for run in takewhile(lambda run: run.id <= run_ids[-1], runs)}
        table_run_ids = {address.run_id for address in addresses if address.path.startswith("tables/")}
        if len(table_run_ids) > 1:
            message = f"The table files name {len(table_run_ids)} runs. Name one: that of the manifest that lists them."
            raise OfframpError(Code.INVALID_REQUEST, message, field="files")
        self._table_files = {
            file.entry.path: file
            for run_id in table_run_ids & self._runs.keys()
            for table in get_run_tables(context, caller, self._runs[run_id]).tables
            for file in table.files
        }

    def resolve_address(self, address: FileAddress) -> tuple[str, datetime | None]:
        """Return the object key at `address` and when it expires. The object of an unlisted path does not exist."""
        path = address.path
        if address.run_id < self._oldest_hosted_id:
            raise OfframpError(Code.EXPIRED, "This run's files have expired. List the runs again.")
        if (run := self._runs.get(address.run_id)) is None:
            raise OfframpError(Code.NOT_FOUND, "The account has no such run. Check the id.")
        run.require_files(self._now)
        if path.startswith("tables/"):
            if (file := self._table_files.get(path)) is None:
                message = "The run has no such table file, or its table is no longer served. List the runs again."
                raise OfframpError(Code.EXPIRED, message)
            return file.key, file.expires_at
        if path != get_manifest_path(run.id) and not _OUTPUT_PATH_PATTERN.fullmatch(path):
            raise OfframpError(Code.NOT_FOUND, "The run has no such file. Take the path from its manifest.")
        if is_file_withdrawn(run, path):
            raise OfframpError(Code.EXPIRED, "This file was withdrawn, because it can hold erased events.")
        return run.build_prefix() + path, run.expires_at


def _split_for_audit(paths: list[str]) -> Iterator[list[str]]:
    """Yield consecutive slices of `paths`, which are ASCII, that each fit an audit entry."""
    while paths:
        path_count = sum(size <= _MAX_PATH_BYTES_PER_ENTRY for size in accumulate(map(len, paths)))
        yield paths[:path_count]
        paths = paths[path_count:]
