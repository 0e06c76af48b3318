"""Use cases that list and download the files of a run from the service's bucket."""

import re
from collections.abc import Iterator
from datetime import date, datetime
from itertools import islice
from typing import NamedTuple

from pydantic import Field

from offramp.accounts.actors import Capability
from offramp.accounts.audit import Action
from offramp.accounts.callers import Caller
from offramp.accounts.status import raise_if_error
from offramp.aws.object_store import Link
from offramp.common.models import JsonModel
from offramp.context import ServiceContext
from offramp.engine.warehouse.paths import get_manifest_path
from offramp.engine.warehouse.plan import parse_partition
from offramp.errors import Code, OfframpError
from offramp.executions.models import Run
from offramp.warehouse_export.tables.hosted_copy import get_run_tables
from offramp.warehouse_export.withdrawal import is_file_withdrawn

# At 4 bytes for each character, the whole name stays within the 255 bytes that file systems allow.
_MAX_APP_ID_LENGTH_IN_NAME = 40


class FileView(JsonModel):
    number: int
    path: str
    row_count: int = Field(alias="rows")
    size: int
    sha256: str
    table_name: str | None = Field(default=None, alias="table", description="Null for events and erasures.")

    @property
    def app_id(self) -> str | None:
        return parse_partition(self.path, "app")

    @property
    def day(self) -> date | None:
        raw_day = parse_partition(self.path, "dt")
        return date.fromisoformat(raw_day) if raw_day else None


class StoredFile(NamedTuple):
    view: FileView
    key: str
    expires_at: datetime | None


def list_files(
    context: ServiceContext, caller: Caller, run_id: str, *, after: int = 0, limit: int | None = 1000
) -> list[FileView]:
    """Return up to `limit` files with a number above `after`, in order. Empty and withdrawn files are omitted.

    The files of the run's tables come last, and include those that earlier runs wrote.
    """
    run = get_downloadable_run(context, caller, run_id)
    return [file.view for file in islice(iter_files(context, caller, run, after), limit)]


def iter_files(context: ServiceContext, caller: Caller, run: Run, after: int) -> Iterator[StoredFile]:
    for file in context.executions.list_output_files(run, after=after):
        if file.row_count and not is_file_withdrawn(run, file.name):
            view = FileView(
                number=file.number, path=file.name, row_count=file.row_count, size=file.byte_count, sha256=file.sha256
            )
            yield StoredFile(view, file.key, run.expires_at)
    for number, (table, table_file) in get_run_tables(context, caller, run).files_by_number.items():
        if number > after:
            entry = table_file.entry
            view = FileView(
                number=number,
                path=entry.path,
                row_count=entry.row_count,
                size=entry.size,
                sha256=entry.sha256,
                table_name=table.entry.name,
            )
            yield StoredFile(view, table_file.key, table_file.expires_at)


def create_file_link(context: ServiceContext, caller: Caller, run_id: str, number: int) -> Link:
    """Return a signed link to file `number` of the run, and log the retrieval."""
    run = get_downloadable_run(context, caller, run_id)
    file = context.executions.find_output_file(run, number)
    if file is None and run.table_names:
        return _create_table_file_link(context, caller, run, number)
    if not (file and file.row_count):
        raise OfframpError(Code.NOT_FOUND, f"The run has no file number {number}. List its files to get their numbers.")
    if is_file_withdrawn(run, file.name):
        message = "This file was withdrawn, because it can hold erased events. Set up the export again for a new copy."
        raise OfframpError(Code.EXPIRED, message)
    context.audit_trail.log_action(caller, Action.DATA_EXPORTED, {"run": run.id, "file": file.name})
    return context.objects.create_link(
        file.key, context.clock(), run.expires_at, file_name=build_download_name(file.name)
    )


def _create_table_file_link(context: ServiceContext, caller: Caller, run: Run, number: int) -> Link:
    caller.require_capability(Capability.DOWNLOAD_TABLES)
    raise_if_error(caller.account_status.warehouse_access_error)
    files_by_number = get_run_tables(context, caller, run).files_by_number
    if number not in files_by_number:
        message = f"The run has no file number {number}, or its table was withdrawn. List the newest run's files."
        raise OfframpError(Code.NOT_FOUND, message)
    _, file = files_by_number[number]
    context.audit_trail.log_action(caller, Action.DATA_EXPORTED, {"run": run.id, "file": file.entry.path})
    file_name = file.entry.path.removeprefix("tables/").replace("/", "-")
    return context.objects.create_link(file.key, context.clock(), file.expires_at, file_name=file_name)


def build_download_name(path: str) -> str:
    """Return a file name for `path` that includes its app and day: events-web-2026-10-18-part-0-1.ndjson.gz."""
    dataset, *_, base_name = path.split("/")
    app_id = re.sub(r"[^\w.-]+", "_", parse_partition(path, "app") or "")[:_MAX_APP_ID_LENGTH_IN_NAME]
    segments = (
        dataset.removesuffix("_parquet"),
        app_id,
        parse_partition(path, "dt"),
        base_name.removeprefix(f"{dataset}-"),
    )
    return "-".join(filter(None, segments))


def get_manifest_key(context: ServiceContext, caller: Caller, run_id: str) -> str:
    """Return the object key of the run's manifest, and log the retrieval."""
    run = get_downloadable_run(context, caller, run_id)
    manifest_path = get_manifest_path(run.id)
    context.audit_trail.log_action(caller, Action.DATA_EXPORTED, {"run": run.id, "file": manifest_path})
    return run.build_prefix() + manifest_path


def get_downloadable_run(context: ServiceContext, caller: Caller, run_id: str) -> Run:
    caller.require_data_access(Capability.READ_WAREHOUSE)
    run = context.executions.get_execution(Run, caller.account, run_id)
    run.require_files(context.clock())
    return run
