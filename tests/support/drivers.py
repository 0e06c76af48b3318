"""Runs the engine's steps one at a time in this process, so that a test can change the database between them."""

import io
import json
import secrets
from contextlib import contextmanager
from datetime import UTC, date, datetime
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from offramp.catalog.event_fields import EVENT_FIELDS, REQUIRED_FIELDS
from offramp.catalog.loader import parse_catalog
from offramp.common.ids import generate_id
from offramp.engine.full.builder import build_part
from offramp.engine.full.inventory import build_inventory
from offramp.engine.full.plan import PART_LIMIT
from offramp.engine.full.planner import plan_parts
from offramp.engine.warehouse.builder import build_files
from offramp.engine.warehouse.commit import finalize_run, reserve_file_numbers, store_fingerprints
from offramp.engine.warehouse.coverage import Coverage
from offramp.engine.warehouse.event_planner import plan_run
from offramp.engine.warehouse.ledger import Ledger
from offramp.engine.warehouse.legacy_history import PastRun
from offramp.engine.warehouse.plan import FILE_LIMIT
from offramp.engine.warehouse.recheck import RecheckOptions
from offramp.postgres.database import Database
from offramp_cli.export.attachments import StagingStorage
from tests.support.exports import read_file_rows, read_parts

ACCOUNTS_SCHEMA = "create table accounts (id int primary key); insert into accounts values (1), (2);"
EVENTS_SCHEMA = f"""
{ACCOUNTS_SCHEMA}
create table apps (id text primary key, account_id int);
insert into apps values ('web', 1), ('theirs', 2);
create table events (app_id text, id text, ts timestamptz, received_at timestamptz, visitor_id text, properties json);
create index on events (app_id, ts);
create index on events (app_id, received_at);
"""
CATALOG_HEADER = """
[product]
name = "shop"
[account]
table = "accounts"
key = "id"
[tables.accounts]
where = "id = :account"
columns = ["id"]
"""
# Two years of history take 105 runs of a week each.
MAX_CATCH_UP_RUNS = 200

_get_database = lru_cache(maxsize=1)(Database.from_dsn_with_reuse)


def build_table_section(name, *columns, where="account_id = :account", extra_toml=""):
    """Return the catalog section [tables.`name`]."""
    scope = f"where = {json.dumps(where)}" if where else ""
    return f"[tables.{json.dumps(name)}]\n{scope}\ncolumns = {json.dumps(columns, ensure_ascii=False)}\n{extra_toml}\n"


def build_events_section(source='table = "events"', **field_sql):
    """Return the catalog section [events] for EVENTS_SCHEMA. A field without a column or `field_sql` is null."""
    columns = (*REQUIRED_FIELDS, "visitor_id", "properties")
    fields = {name: "null" for name in EVENT_FIELDS if name not in columns} | field_sql
    return f'[events]\n{source}\napps = "select id from apps where account_id = :account"\n[events.fields]\n' + "".join(
        f"{name} = {json.dumps(sql)}\n" for name, sql in fields.items()
    )


class FullExportDriver:
    """A planned full export, whose parts are built in memory."""

    def __init__(self, database, holder, inventory, plan, storage):
        self.database, self.holder, self.inventory, self.plan = database, holder, inventory, plan
        self.storage, self.built_parts, self.part_contents = storage, [], []

    def build_parts(self, part_count=None):
        """Build the next `part_count` parts, or all that remain."""
        for part_index in range(len(self.built_parts), len(self.plan.parts))[:part_count]:
            output_file = io.BytesIO()
            self.built_parts.append(build_part(self.database, self.plan, part_index, self.storage, output_file))
            self.part_contents.append(output_file.getvalue())

    def finish_export(self):
        """Build the remaining parts and the manifest, and return the FullExport."""
        self.build_parts()
        manifest = json.loads(self.plan.build_manifest(self.built_parts).to_json_bytes(exclude_none=True))
        return read_parts(manifest, lambda part: self.part_contents[part["number"] - 1])


@contextmanager
def plan_full_export(
    dsn, table_sections, *, account="1", limit=PART_LIMIT, service_rows=None, allows_page_ranges=False
):
    """Yield a FullExportDriver for CATALOG_HEADER plus `table_sections`, and hold its snapshot until exit."""
    database, catalog = Database.from_dsn(dsn), parse_catalog(CATALOG_HEADER + table_sections)
    with database.open_snapshot_holder() as holder, TemporaryDirectory() as directory:
        storage = StagingStorage(Path(directory))
        with database.open_session(holder.snapshot) as session:
            inventory = build_inventory(session, catalog, account, service_rows, allows_page_ranges=allows_page_ranges)
            plan = plan_parts(session, inventory, datetime.now(UTC), storage, limit=limit)
        yield FullExportDriver(database, holder, inventory, plan, storage)


def run_full_export(dsn, table_sections, **options):
    with plan_full_export(dsn, table_sections, **options) as driver:
        return driver.finish_export()


class MemorySegmentStore:
    def __init__(self):
        self.segments = {}

    def generate_segment_name(self):
        return secrets.token_hex(8)

    def write_segment(self, name, content):
        self.segments[name] = content

    def read_segment(self, name):
        return self.segments.get(name)


class WarehouseDriver:
    """The warehouse export of account 1. It keeps the ledger, the file counter and the written files in memory."""

    def __init__(self, database, start_day=date(2026, 1, 1), section=None, limit=FILE_LIMIT, event_format="ndjson"):
        self.database = _get_database(database.dsn)
        self.catalog = parse_catalog(CATALOG_HEADER + (section or build_events_section()))
        self.start_day, self.limit, self.event_format = start_day, limit, event_format
        self.ledger, self.next_file_number, self.files = Ledger(), 0, {}
        self.segment_store, self.past_runs = MemorySegmentStore(), []
        self.recheck_budget = None  # of the next run; as in the service, a run passes on what remains of its own
        self.coverage, self.caught_up = Coverage.COMPLETE_DAYS, False

    def switch_format(self, event_format):
        """Start again from the start day in `event_format`, as the service does. Written files stay in `files`."""
        if event_format != self.event_format:
            self.event_format, self.ledger, self.recheck_budget, self.caught_up = event_format, Ledger(), None, False

    def plan_run(self, now):
        """Advance the counter, and return the numbered plan and the planned ledger."""
        with self.database.open_session() as session:
            plan, planned_ledger = plan_run(
                session,
                self.catalog,
                "1",
                self.ledger,
                run_id=generate_id(now),
                start_day=self.start_day,
                now=now,
                recheck=RecheckOptions(self.segment_store, self.recheck_budget, lambda: self.past_runs),
                coverage=self.coverage,
                limit=self.limit,
                event_format=self.event_format,
            )
        plan, self.next_file_number = reserve_file_numbers(plan, self.next_file_number)
        return plan, planned_ledger

    def write_files(self, plan, file_indexes):
        """Build the files of `plan` at `file_indexes`, store those with rows, and return a WrittenFile for each."""
        output_files = [io.BytesIO() for _ in file_indexes]
        built_files = build_files(self.database, plan.select_files(file_indexes), output_files)
        for file, output_file in zip(built_files, output_files, strict=True):
            if file.entry.row_count:
                self.files[file.entry.path] = output_file.getvalue()
        return store_fingerprints(self.segment_store, built_files)

    def commit_run(self, plan, planned_ledger, written_files):
        """Store the final ledger, and return the manifest."""
        finalized = finalize_run(plan, written_files, lambda: planned_ledger, self.segment_store)
        self.ledger = Ledger.from_bytes((finalized.final_ledger or planned_ledger).to_bytes())
        used_names = self.ledger.segment_names.values()
        self.segment_store.segments = {
            name: self.segment_store.segments[name] for name in used_names if name in self.segment_store.segments
        }
        self.past_runs.append(PastRun(plan.days, plan.complete_through, finalized.rows_by_day))
        self.recheck_budget = plan.remaining_recheck_budget
        self.caught_up = plan.caught_up and self.recheck_budget is None
        return finalized.manifest

    def execute_plan(self, plan, planned_ledger):
        written_files = [file for file_indexes in plan.task_ranges for file in self.write_files(plan, file_indexes)]
        return self.commit_run(plan, planned_ledger, written_files)

    def execute_run(self, now):
        return self.execute_plan(*self.plan_run(now))

    def run_until_caught_up(self, now):
        """Return the manifest of each run."""
        manifests = []
        for _ in range(MAX_CATCH_UP_RUNS):
            manifests.append(self.execute_run(now))
            if self.caught_up:
                return manifests
        raise AssertionError(f"the export has not caught up after MAX_CATCH_UP_RUNS={MAX_CATCH_UP_RUNS} runs")

    def read_rows(self, manifest=None):
        """Return the rows of the files in `manifest`, or of all written files of the current format."""
        current_paths = [path for path in self.files if path.endswith(".parquet") == (self.event_format == "parquet")]
        paths = [file.path for file in manifest.files] if manifest else current_paths
        return [row for path in paths for row in read_file_rows(path, self.files[path])]

    def read_ids(self, manifest=None):
        return sorted(row["id"] for row in self.read_rows(manifest))
