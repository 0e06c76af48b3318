"""Mirrors the hosted copy of the warehouse export into a directory.

Everything is downloaded before anything is published. Then come the data files, the Delta logs and the manifests, in
that order, and superseded files are deleted last. So a reader never finds a reference to a file that is not there.
"""

import json
import ssl
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich.filesize import decimal

from offramp.common.formatting import format_count
from offramp.engine.warehouse.paths import get_manifest_path
from offramp.errors import Code, OfframpError
from offramp_cli.client.api import read_body
from offramp_cli.client.download import FileDownloader, open_thread_pool
from offramp_cli.client.sync_directory import SyncDirectory, SyncedRun, SyncState, compute_digest, lock_sync_directory
from offramp_cli.client.sync_gaps import describe_gap, record_gap
from offramp_cli.client.sync_tables import TableUpdate, list_table_paths, plan_table_update, sort_for_deletion
from offramp_cli.client.warehouse_api import (
    FileReference,
    HostedCopy,
    HostedRun,
    LinkBatch,
    WarehouseApiClient,
    assign_link_batches,
)
from offramp_cli.formatting import escape_unprintable
from offramp_cli.verification.files import check_in_parallel, read_manifest
from offramp_cli.verification.manifests import MAX_MANIFEST_BYTES, RunFile, RunManifest
from offramp_cli.verification.report import VerificationError

# A file can expire or be withdrawn between listing and downloading. Each attempt keeps what the last one fetched.
MAX_SYNC_ATTEMPTS = 3


class SyncListener:
    """Receives a sync's progress events. `on_download_progress` is called from several threads."""

    def on_step_start(self, description: str, total_bytes: int | None = None) -> None: ...

    def on_download_progress(self, path: str, byte_count: int) -> None: ...


@dataclass(frozen=True)
class SyncResult:
    run_count: int  # of new runs
    file_count: int  # of fetched data files
    byte_count: int
    table_count: int  # in the directory
    is_complete: bool  # false if events or erasure notices were missed for good
    warnings: list[str]

    @property
    def summary(self) -> str:
        return (
            f"{format_count(self.run_count, 'new run')}, {format_count(self.file_count, 'file')} fetched "
            f"({decimal(self.byte_count)}), {format_count(self.table_count, 'table')}"
        )


def sync(
    url: str,
    key: str,
    out: Path,
    *,
    tables_only: bool = False,
    parallel: int = 16,
    recheck: bool = False,
    listener: SyncListener | None = None,
    verify: ssl.SSLContext | bool = True,
) -> SyncResult:
    """Bring the directory `out` up to date with the hosted copy that the read `key` opens, or raise OfframpError.

    `tables_only` omits the events and erasure notices, `parallel` is the number of concurrent downloads, `recheck` also
    hashes the files that have not changed since the last sync, and `verify` is httpx's option for TLS certificates.
    """
    listener = listener or SyncListener()
    on_wait = partial(listener.on_step_start, "Waiting for another sync of this directory")
    with closing(WarehouseApiClient(url, key, verify)) as client, lock_sync_directory(out, on_wait) as directory:
        mirror = _Mirror(client, directory, listener, parallel, recheck, tables_only)
        for _ in range(MAX_SYNC_ATTEMPTS - 1):
            try:
                return mirror.update_directory()
            except OfframpError as error:
                if error.code is not Code.EXPIRED:
                    raise
                client.resume_requests()
        return mirror.update_directory()


@dataclass(frozen=True)
class _Mirror:
    client: WarehouseApiClient
    directory: SyncDirectory
    listener: SyncListener
    thread_count: int
    is_recheck: bool
    is_tables_only: bool

    def update_directory(self) -> SyncResult:
        started_at_ns = self.directory.read_clock_ns()
        self.listener.on_step_start("Listing the runs")
        state, hosted = self._list_runs()
        self.directory.reject_symbolic_links([get_manifest_path(""), *state.table_paths])
        new_runs = [run for run in hosted.runs if not self._has_manifest(state, run)]
        runs = state.runs | self._download_manifests(new_runs)
        files, updates = self._read_manifests(state, hosted, {run.id for run in new_runs})
        log_objects = [log_object for update in updates.values() for log_object in update.log_objects]
        self.directory.reject_symbolic_links([*(file.path for file in files), *(item.path for item in log_objects)])
        missing_files = self._find_missing_files(files, 0 if self.is_recheck else state.verified_at_ns)
        self._download_files(missing_files)

        self.listener.on_step_start("Saving")
        # A table that is not served at present keeps its last state, unless it was deselected or is no longer offered.
        tables = {
            name: table
            for name, table in state.tables.items()
            if hosted.state != "active" or name in hosted.selected_tables
        } | {name: update.table for name, update in updates.items()}
        state = state.copy_with_changes(table_paths=sorted(list_table_paths(tables).union(state.table_paths)))
        self.directory.save_state(state)
        self.directory.publish_files(file.path for file in missing_files)
        for log_object in log_objects:
            self.directory.write_file(log_object.path, log_object.content)
        self.directory.publish_files(get_manifest_path(run.id) for run in new_runs)
        next_state = state.copy_with_changes(
            last_run_id=hosted.runs[-1].id if hosted.runs else state.last_run_id,
            runs={run.id: runs[run.id] for run in hosted.runs},
            tables=tables,
            # The files of a table that is not served have not been checked.
            verified_at_ns=started_at_ns if tables.keys() == updates.keys() else state.verified_at_ns,
        )
        self.directory.save_state(next_state)
        self._delete_superseded_files(next_state)
        self.directory.clear_staging_directory()
        return SyncResult(
            run_count=len(runs) - len(state.runs),
            file_count=len(missing_files),
            byte_count=sum(file.size for file in missing_files.values()),
            table_count=len(tables),
            is_complete=not state.has_gap,
            warnings=[warning for warning in (_describe_inactivity(hosted), describe_gap(state)) if warning],
        )

    def _delete_superseded_files(self, state: SyncState) -> None:
        current_paths = list_table_paths(state.tables)
        if superseded_paths := set(state.table_paths) - current_paths:
            self.directory.delete_files(sort_for_deletion(superseded_paths))
            self.directory.save_state(state.copy_with_changes(table_paths=sorted(current_paths)))

    def _list_runs(self) -> tuple[SyncState, HostedCopy]:
        """Return the hosted copy, and the directory's state with any gap that the hosted copy reports."""
        saved_state = self.directory.load_state()
        hosted = self.client.get_hosted_copy(saved_state.last_run_id if saved_state else None)
        state = saved_state or SyncState(
            account=hosted.account,
            is_tables_only=self.is_tables_only,
            dropped_erasure_count=hosted.dropped_erasure_count,
        )
        if state.account != hosted.account:
            message = f"{self.directory.root} holds the data of another account or service. Sync into a new directory."
            raise OfframpError(Code.CONFLICT, message)
        if state.is_tables_only != self.is_tables_only:
            preposition = "with" if state.is_tables_only else "without"
            message = (
                f"{self.directory.root} was synced {preposition} --tables-only. Keep that, or use a new directory."
            )
            raise OfframpError(Code.CONFLICT, message)
        if self.is_tables_only:
            return state, hosted.copy_with_changes(runs=[run for run in hosted.runs if run.id == hosted.tables_run])
        return record_gap(state, hosted), hosted

    def _has_manifest(self, state: SyncState, run: HostedRun) -> bool:
        synced_run = state.runs.get(run.id)
        return (
            synced_run is not None
            and synced_run.withdrawn_apps == run.withdrawn_apps
            and self.directory.has_contents({get_manifest_path(run.id): synced_run.manifest_digest})
        )

    def _download_manifests(self, runs: Sequence[HostedRun]) -> dict[str, SyncedRun]:
        """Store the manifest of each of `runs` at its staging path."""
        digests = {}

        def download_manifest(reference: FileReference, batch: LinkBatch) -> None:
            with batch.open_file(reference) as response:
                content = read_body(response, MAX_MANIFEST_BYTES + 1)
            if self.is_tables_only:
                content = _remove_event_files(content)
            self.directory.get_staging_path(reference.path).write_bytes(content)
            digests[reference.run] = compute_digest(content)

        self._run_downloads(
            [FileReference(run.id, get_manifest_path(run.id)) for run in runs],
            lambda *arguments: self.client.retry_on_transient_error(partial(download_manifest, *arguments)),
        )
        return {run.id: SyncedRun(manifest_digest=digests[run.id], withdrawn_apps=run.withdrawn_apps) for run in runs}

    def _read_manifests(
        self, state: SyncState, hosted: HostedCopy, staged_run_ids: set[str]
    ) -> tuple[dict[FileReference, RunFile], dict[str, TableUpdate]]:
        """Return the hosted data files, and the update of each hosted table by name."""
        files: dict[FileReference, RunFile] = {}
        updates = {}
        table_names = {table.name for table in hosted.tables}
        for run in hosted.runs:
            path = get_manifest_path(run.id)
            local_path = (
                self.directory.get_staging_path(path) if run.id in staged_run_ids else self.directory.root / path
            )
            try:
                manifest = read_manifest(RunManifest, local_path)
            except VerificationError as error:
                raise OfframpError(
                    Code.VERIFICATION_FAILED, escape_unprintable(f"The service's {path} {error}.")
                ) from None
            tables = [table for table in manifest.tables if run.id == hosted.tables_run and table.name in table_names]
            for table in tables:
                updates[table.name] = plan_table_update(
                    self.directory, table, state.tables.get(table.name), manifest.created_at
                )
            for file in (*manifest.files, *(file for table in tables for file in table.files)):
                files[FileReference(run.id, file.path)] = file
        return files, updates

    def _find_missing_files(
        self, files: dict[FileReference, RunFile], verified_at_ns: int
    ) -> dict[FileReference, RunFile]:
        self.listener.on_step_start("Checking the directory")
        results = check_in_parallel(
            lambda reference: self.directory.has_file(files[reference], verified_at_ns), list(files)
        )
        return {reference: files[reference] for reference, is_intact in results if is_intact is not True}

    def _download_files(self, files: dict[FileReference, RunFile]) -> None:
        """Store each of `files` at its staging path."""

        def download_file(reference: FileReference, batch: LinkBatch) -> None:
            path = reference.path
            FileDownloader(
                self.client,
                name=path,
                expected=files[reference],
                partial_path=self.directory.get_staging_path(path),
                open_response=partial(batch.open_file, reference),
                on_progress=partial(self.listener.on_download_progress, path),
            ).download_file()

        total_bytes = sum(file.size for file in files.values())
        self.listener.on_step_start(f"Fetching {format_count(len(files), 'file')}, {decimal(total_bytes)}", total_bytes)
        self._run_downloads(list(files), download_file)

    def _run_downloads(
        self, references: list[FileReference], download: Callable[[FileReference, LinkBatch], None]
    ) -> None:
        def run_download(reference: FileReference, batch: LinkBatch) -> None:
            download(reference, batch)
            batch.mark_done(reference)

        batches = assign_link_batches(self.client, references)
        with open_thread_pool(self.client, self.thread_count) as pool:
            futures = [pool.submit(run_download, *pair) for pair in zip(references, batches, strict=True)]
            for future in as_completed(futures):
                future.result()


def _remove_event_files(manifest_json: bytes) -> bytes:
    """Return the manifest as that of a run without events, so that it lists only files that the directory has."""
    with suppress(ValueError, TypeError):  # `_read_manifests` reports an invalid manifest
        empty_values: dict[str, object] = {"days": [], "completeThrough": None, "rows": 0, "files": []}
        return json.dumps(json.loads(manifest_json) | empty_values, indent=2).encode()
    return manifest_json


def _describe_inactivity(hosted: HostedCopy) -> str | None:
    if hosted.paused:
        return str(hosted.paused.to_error(message_prefix="The export is paused, so no new data arrives: "))
    return None if hosted.state == "active" else "The warehouse export is not set up, so no new data arrives."
