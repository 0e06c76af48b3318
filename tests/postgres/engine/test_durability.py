"""The order in which the command line syncs and renames files, which decides what survives a power failure."""

import json
import os
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path

import pytest

from offramp.catalog.loader import parse_catalog
from offramp.common.sizing import DataSize
from offramp_cli.export.events import export_events
from offramp_cli.export.full import export_full
from tests.support.drivers import CATALOG_HEADER, EVENTS_SCHEMA, build_events_section, build_table_section

NOW = datetime(2026, 3, 10, 4, tzinfo=UTC)
INSERT_EVENTS = """insert into events select 'web', n, at, at from generate_series(1, 3) n,
                   lateral (select '2026-03-10Z'::timestamptz - n * interval '20 hours') event(at)"""


@dataclass(frozen=True)
class Rename:
    path: str
    content: bytes
    is_content_synced: bool
    unsynced_inodes: set[int]  # of directories with an earlier entry that a power failure could still lose


@pytest.fixture
def renames(tmp_path, monkeypatch):
    """The renames into `tmp_path`, each with what had been synced before it."""
    recorded_renames, synced_inodes, unsynced_inodes = [], set(), set()
    real_fsync, real_replace = os.fsync, Path.replace

    def record_fsync(descriptor):
        real_fsync(descriptor)
        inode = os.fstat(descriptor).st_ino
        synced_inodes.add(inode)
        unsynced_inodes.discard(inode)

    def record_replace(source, target):
        path, inode = target.relative_to(tmp_path), source.stat().st_ino
        recorded_renames.append(Rename(str(path), source.read_bytes(), inode in synced_inodes, set(unsynced_inodes)))
        synced_inodes.discard(inode)  # a later file can reuse the inode
        unsynced_inodes.update((tmp_path / parent).stat().st_ino for parent in path.parents)
        return real_replace(source, target)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(Path, "replace", record_replace)
    return recorded_renames


def test_events_are_committed_in_order_counter_data_files_manifest_ledger(database, tmp_path, renames):
    database.execute_sql(EVENTS_SCHEMA + INSERT_EVENTS)
    catalog = parse_catalog(CATALOG_HEADER + build_events_section())
    [manifest] = export_events(database.dsn, catalog, "1", date(2026, 3, 7), tmp_path, clock=lambda: NOW)

    counter_rename, *data_renames, segment_rename, manifest_rename, ledger_rename = renames
    assert counter_rename.path == ledger_rename.path == ".offramp/state.json"
    assert [rename.path for rename in data_renames] == [file.path for file in manifest.files]
    assert segment_rename.path.startswith(".offramp/fingerprints/")
    assert manifest_rename.path == manifest.path
    counter_state, ledger_state = json.loads(counter_rename.content), json.loads(ledger_rename.content)
    assert counter_state["nextNumber"] == ledger_state["nextNumber"] == int(NOW.timestamp()) * 1000 + 3
    assert (list(counter_state["ledger"]["apps"]), list(ledger_state["ledger"]["apps"])) == ([], ["web"])
    assert all(rename.is_content_synced for rename in renames)
    assert not any(rename.unsynced_inodes for rename in (data_renames[0], manifest_rename, ledger_rename))


def test_parts_are_on_disk_before_manifest(database, tmp_path, renames):
    database.execute_sql(EVENTS_SCHEMA)
    catalog = parse_catalog(CATALOG_HEADER + build_table_section("apps", "id"))
    result = export_full(database.dsn, catalog, "1", tmp_path, limit=DataSize(1, 2**20))

    assert [rename.path for rename in renames] == [*(part.name for part in result.manifest.parts), "manifest.json"]
    assert len(result.manifest.parts) == 2
    assert all(rename.is_content_synced for rename in renames)
    assert not renames[-1].unsynced_inodes
