"""Runs the table engine's steps in this process, and delivers to a directory that stands for a bucket."""

import re
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from offramp.catalog.loader import parse_catalog
from offramp.common.ids import generate_id
from offramp.common.sizing import DataSize
from offramp.engine.warehouse import commit
from offramp.engine.warehouse.paths import get_table_directory
from offramp.engine.warehouse.table_builder import build_task
from offramp.engine.warehouse.table_ledger import TableLedger
from offramp.engine.warehouse.table_plan import TablePlan, TableTaskResult
from offramp.engine.warehouse.table_planner import plan_tables
from offramp.postgres.database import Database
from offramp_cli.export import tables
from tests.support.delta import read_with_delta_rs
from tests.support.drivers import CATALOG_HEADER

SMALL_FILE_LIMIT = DataSize(row_count=20, byte_count=2**20)


def parse_table_catalog(sections):
    """Return a catalog that offers every table of `sections`."""
    names = re.findall(r'^\[tables\.(".*")\]$', sections, re.MULTILINE)
    return parse_catalog(f"{CATALOG_HEADER}{sections}\n[warehouse]\ntables = [{', '.join(names)}]")


def run_tasks_in_process(monkeypatch):
    """Make `export_tables` run its tasks in this process, where patches apply and no process is forked."""
    pool = SimpleNamespace(run_tasks=lambda tasks: [task() for task in tasks])
    monkeypatch.setattr(tables, "start_worker_pool", lambda *_: nullcontext(pool))
    monkeypatch.setattr(tables, "get_worker_database", Database.from_dsn)


class TableDriver:
    """The tables of account 1. `on_step` is called before each step that stores something, and can raise."""

    def __init__(self, dsn, sections, destination, limit=SMALL_FILE_LIMIT):
        self.database, self.catalog = Database.from_dsn_with_reuse(dsn), parse_table_catalog(sections)
        self.destination, self.limit, self.now = destination, limit, datetime(2026, 3, 1, 4, tzinfo=UTC)
        self.ledger, self.published, self.reserved_versions = TableLedger(), {}, {}
        self.hosted_files, self.written_files = {}, []
        self.manifest_entries, self.listed_paths = {}, set()  # of the newest manifest, and of all manifests
        self.on_step = lambda name: None

    @contextmanager
    def plan_run(self, *, recheck=False):
        """Yield the plan while its snapshot is held."""
        self.now += timedelta(hours=1)
        self.written_files = []
        paths = {file.path for table in self.ledger.tables.values() for file in table.files}
        with self.database.open_snapshot_holder() as holder:
            with self.database.open_session(holder.snapshot, require_snapshot=True) as session:
                plan = plan_tables(
                    session,
                    self.catalog,
                    "1",
                    self.catalog.warehouse.tables,
                    self.ledger,
                    run_id=generate_id(self.now),
                    now=self.now,
                    worker_count=3,
                    missing_paths=paths - self.hosted_files.keys(),
                    recheck=recheck,
                    limit=self.limit,
                )
            self.plan = TablePlan.model_validate_json(plan.model_dump_json())
            yield self.plan

    def build_task(self, task_index):
        result = build_task(self.database, self.plan, task_index, self._store_hosted_file)
        return TableTaskResult.model_validate_json(result.model_dump_json())

    def commit_run(self, results, *, recheck=False):
        """Deliver and commit the results of all tasks. Returns the manifest's entries by name."""
        ledger = commit.finalize_tables(self.plan, results)
        self.on_step("reserve versions")
        updates, self.reserved_versions = commit.reserve_table_versions(
            ledger, {} if recheck else self.published, self.reserved_versions, self.now
        )
        for update in updates:
            for file in update.undelivered_files:
                self._put_object(file.path, self.hosted_files[file.path])
            for log_object in update.build_log_objects(self.now):
                self._put_object(log_object.path, log_object.content, can_overwrite=log_object.is_pointer)
        entries = {update.entry.name: update.entry for update in updates}
        self.on_step("manifest")
        self.manifest_entries = entries
        self.listed_paths |= {file.path for entry in entries.values() for file in entry.files}
        self.on_step("ledger")
        self.ledger, self.published = TableLedger.from_bytes(ledger.to_bytes()), entries
        return entries

    def execute_run(self, *, recheck=False):
        with self.plan_run(recheck=recheck) as plan:
            results = [self.build_task(task_index) for task_index in range(plan.task_count)]
        return self.commit_run(results, recheck=recheck)

    def read_rows(self, table_name):
        return read_with_delta_rs(self.destination / get_table_directory(table_name))

    def read_values(self, table_name, column_name):
        return sorted(row[column_name] for row in self.read_rows(table_name))

    def _store_hosted_file(self, entry, file):
        self.on_step("hosted file")
        content = file.read()
        assert self.hosted_files.setdefault(entry.path, content) == content, "a hosted file was overwritten"
        self.written_files.append(entry)

    def _put_object(self, path, content, *, can_overwrite=False):
        self.on_step("log object" if "/_delta_log/" in path else "data file")
        target_path = self.destination / path
        if target_path.exists() and not can_overwrite:
            assert target_path.read_bytes() == content, "a delivered object was overwritten"
        target_path.parent.mkdir(parents=True, exist_ok=True)
        target_path.write_bytes(content)
