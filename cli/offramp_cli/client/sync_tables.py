"""Decides what a sync writes to a table's Delta log, and which of the table's files it then keeps."""

from datetime import datetime
from typing import NamedTuple

from offramp.engine.warehouse.paths import get_table_directory
from offramp.formats.delta_log import LOG_DIRECTORY, POINTER_NAME, LogObject, build_log_objects
from offramp_cli.client.sync_directory import SyncDirectory, SyncedTable, compute_digest
from offramp_cli.verification.manifests import RunTable


class TableUpdate(NamedTuple):
    table: SyncedTable
    log_objects: list[LogObject]


def plan_table_update(
    directory: SyncDirectory, entry: RunTable, synced_table: SyncedTable | None, created_at: datetime
) -> TableUpdate:
    """Return the log objects that take the directory from `synced_table` to `entry`. A damaged log starts anew."""
    previous, log_digests = None, {}
    if synced_table and _is_log_continuable(directory, synced_table, entry):
        previous, log_digests = synced_table.entry, synced_table.log_digests
    log_objects = build_log_objects(get_table_directory(entry.name), entry, previous, created_at)
    if any(log_object.is_pointer for log_object in log_objects):
        # No reader needs the entries before a checkpoint, and their data files are deleted.
        log_digests = {}
    log_digests = log_digests | {log_object.path: compute_digest(log_object.content) for log_object in log_objects}
    return TableUpdate(SyncedTable(entry=entry, log_digests=log_digests), log_objects)


def list_table_paths(tables: dict[str, SyncedTable]) -> set[str]:
    return {
        path for table in tables.values() for path in (*table.log_digests, *(file.path for file in table.entry.files))
    }


def sort_for_deletion(paths: set[str]) -> list[str]:
    """Return log objects before data files and oldest first, so that no version is readable without its files."""
    return sorted(paths, key=lambda path: (f"/{LOG_DIRECTORY}" not in path, path))


def _is_log_continuable(directory: SyncDirectory, synced_table: SyncedTable, entry: RunTable) -> bool:
    if synced_table.entry == entry:
        return directory.has_contents(synced_table.log_digests)
    # An interrupted sync may already have replaced the pointer.
    digests = {path: digest for path, digest in synced_table.log_digests.items() if not path.endswith(POINTER_NAME)}
    return synced_table.entry.version < entry.version and directory.has_contents(digests)
