"""The production planner, builder and commit protocol on PostgreSQL, driven through random histories."""

import itertools
import random
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from functools import cache

import pytest

from offramp.catalog.loader import parse_catalog
from offramp.common.sizing import DataSize
from offramp.engine.warehouse import commit, event_planner, event_queries, recheck, written_windows
from offramp.engine.warehouse.coverage import Coverage
from offramp.engine.warehouse.fingerprints import combine_digests
from offramp.engine.warehouse.ledger import DAY_MS, AppLedger, ChecksumWindow, Ledger, from_day_number
from offramp.engine.warehouse.plan import RecheckBudget, RunPlan
from tests.support.drivers import (
    CATALOG_HEADER,
    EVENTS_SCHEMA,
    MAX_CATCH_UP_RUNS,
    WarehouseDriver,
    build_events_section,
)
from tests.support.exports import read_file_rows

DAY = timedelta(days=1)
START_TIME = datetime(2026, 3, 1, 4, tzinfo=UTC)
EVENT_AGES = [timedelta(0), timedelta(hours=5), DAY, 2 * DAY, 9 * DAY, 40 * DAY, -2 * DAY, -9 * DAY]
CLOCK_INCREMENTS = [timedelta(seconds=1), timedelta(hours=1), timedelta(hours=19), DAY, 3 * DAY, 12 * DAY]
VISITOR_IDS = "abcdef"
COMMIT_DELAYS = [timedelta(0), timedelta(0), timedelta(seconds=2), timedelta(hours=2), DAY, 3 * DAY]
BACKFILL_AGES = [DAY, 4 * DAY, 9 * DAY, 9 * DAY, 40 * DAY]
FILTERS = ["properties is null", "true", "visitor_id is distinct from 'a'"]


@cache
def parse_filtered_catalog(condition):
    return parse_catalog(CATALOG_HEADER + build_events_section(f'table = "events"\nwhere = "{condition}"'))


def get_event_day(row):
    """`ts` is epoch milliseconds in NDJSON, and a timestamp in Parquet."""
    return from_day_number(row["ts"] // DAY_MS) if isinstance(row["ts"], int) else row["ts"].astimezone(UTC).date()


@dataclass
class ActiveRun:
    plan: RunPlan
    planned_ledger: Ledger
    written_files: list = field(default_factory=list)


class History:
    """A random sequence of events, runs and failures.

    A late commit is simulated by an insert that is executed later, with the earlier `received_at`.

    Unless `is_history_mutable`, no run re-checks, so that the re-check cannot hide a defect of the checksum windows.
    """

    def __init__(self, database, connection, seed, is_history_mutable):
        self.is_history_mutable = is_history_mutable
        self.rng = random.Random(seed)
        self.connection = connection
        connection.execute("delete from events; delete from apps where id like 'app%'")
        self.now, self.app_ids, self.event_ids = START_TIME, ["web"], itertools.count()
        self.warehouse = WarehouseDriver(database, (START_TIME - 10 * DAY).date(), limit=DataSize(2, 2**30))
        self.pending_inserts = []  # commit time and row
        self.active_run, self.abandoned_plans = None, []
        self.run_ids_by_path = {}
        self.delivered_events = set()  # the app, day and id of each row in a file that a manifest lists
        self.erased_ids = set()
        self.changed_ids = set()  # were moved, hidden or purged at some time, so a retry can omit them
        self.purged_rows = []
        self.set_filter(FILTERS[0])
        self.change_coverage()
        self.warehouse.switch_format(self.rng.choice(["ndjson", "parquet"]))

    def simulate_steps(self, step_count):
        weights = {
            self.receive_events: 8,
            self.advance_clock_randomly: 6,
            self.execute_run_step: 5,
            self.complete_run: 5,
            self.erase_events: 1,
            self.retry_written_files: 1,
            self.abort_run: 1,
            self.write_from_stale_worker: 1,
            self.add_app_with_history: 0.4,
            self.move_start_day: 0.4,
            self.reset_export: 0.2,
            self.change_coverage: 1.5,
            self.simulate_hours: 1,
            self.switch_format: 0.3,
        }
        if self.is_history_mutable:
            weights |= {
                self.backfill_events: 1.5,
                self.replace_event: 0.7,
                self.move_events: 1,
                self.toggle_events: 1,
                self.change_filter: 0.5,
                self.purge_old_events: 0.7,
                self.restore_purged_events: 0.5,
                self.set_recheck_budget: 2,
            }
        for step in self.rng.choices(list(weights), list(weights.values()), k=step_count):
            step()
        self.assert_all_events_delivered()

    def receive_events(self):
        choice = self.rng.choice
        app_id, ts = choice(self.app_ids), self.now - choice(EVENT_AGES)
        for _ in range(choice([1, 2, 4])):
            row = [app_id, str(next(self.event_ids)), ts, self.now, choice(VISITOR_IDS)]
            self.pending_inserts.append((self.now + choice(COMMIT_DELAYS), row))
        self.advance_clock(timedelta(0))

    def advance_clock_randomly(self):
        self.advance_clock(self.rng.choice(CLOCK_INCREMENTS))

    def advance_clock(self, increment):
        """Add `increment` to the clock, and commit the inserts that are then due."""
        self.now += increment
        for commit_time, row in self.pending_inserts:
            if commit_time <= self.now:
                self.connection.execute("insert into events values (%s, %s, %s, %s, %s)", row)
        self.pending_inserts = [(time, row) for time, row in self.pending_inserts if time > self.now]

    def erase_events(self):
        deleted_rows = self.connection.execute(
            "delete from events where visitor_id = %s returning id", [self.rng.choice(VISITOR_IDS)]
        )
        self.erased_ids |= {event_id for (event_id,) in deleted_rows}

    def backfill_events(self):
        for _ in range(self.rng.choice([1, 3])):
            ts = self.now - self.rng.choice(BACKFILL_AGES)
            row = [self.rng.choice(self.app_ids), next(self.event_ids), ts, ts, self.rng.choice(VISITOR_IDS)]
            self.connection.execute("insert into events values (%s, %s, %s, %s, %s)", row)

    def replace_event(self):
        """Delete the oldest event and insert another with the same times, so that no count changes."""
        oldest_query = "select id from events order by received_at, id limit 1"
        for (event_id,) in self.connection.execute(oldest_query).fetchall():
            self.connection.execute("update events set id = %s where id = %s", [next(self.event_ids), event_id])
            self.erased_ids.add(event_id)

    def move_events(self):
        """Move one visitor's events to another app, which can be another account's, or to another day."""
        app_id = self.rng.choice([*self.app_ids, "theirs"])
        self.update_visitor_events(self.rng.choice([f"app_id = '{app_id}'", "ts = ts - interval '1 day'"]))

    def toggle_events(self):
        """Make one visitor's events fail the filter, or pass it again."""
        self.update_visitor_events("properties = case when properties is null then '{}'::json end")

    def update_visitor_events(self, assignment_sql):
        statement = f"update events set {assignment_sql} where visitor_id = %s returning id"
        changed_rows = self.connection.execute(statement, [self.rng.choice(VISITOR_IDS)])
        self.changed_ids |= {event_id for (event_id,) in changed_rows}

    def change_filter(self):
        self.set_filter(self.rng.choice(FILTERS))

    def set_filter(self, condition):
        self.filter_condition, self.warehouse.catalog = condition, parse_filtered_catalog(condition)

    def purge_old_events(self):
        column, max_age = self.rng.choice(["ts", "received_at"]), self.rng.choice([2 * DAY, 9 * DAY])
        statement = f"delete from events where {column} < %s returning app_id, id, ts, received_at, visitor_id"
        rows = self.connection.execute(statement, [self.now - max_age]).fetchall()
        self.purged_rows += rows
        self.changed_ids |= {row[1] for row in rows}

    def restore_purged_events(self):
        while self.purged_rows:
            self.connection.execute("insert into events values (%s, %s, %s, %s, %s)", self.purged_rows.pop())

    def set_recheck_budget(self):
        """Let the next run re-check nothing, a part of the history, or all of it."""
        self.warehouse.recheck_budget = RecheckBudget(event_count=self.rng.choice([0, 1, 4, None]))

    def add_app_with_history(self):
        app_id, timestamp = f"app{len(self.app_ids)}", self.now - 8 * DAY
        self.app_ids.append(app_id)
        self.connection.execute("insert into apps values (%s, 1)", [app_id])
        self.connection.execute(
            "insert into events values (%s, %s, %s, %s)", [app_id, next(self.event_ids), timestamp, timestamp]
        )

    def move_start_day(self):
        day_count = self.rng.choice([-45, -3, 2])
        self.warehouse.start_day = min(self.warehouse.start_day + day_count * DAY, self.now.date())

    def change_coverage(self):
        """Switch between daily and hourly runs, as a change of the setting or of the plan does, or request a run."""
        self.warehouse.coverage = self.rng.choice([*Coverage, Coverage.INCREMENTAL])

    def switch_format(self):
        """A loader reads one format, so the events that were delivered in the other no longer count."""
        self.abort_run()
        self.warehouse.switch_format("parquet" if self.warehouse.event_format == "ndjson" else "ndjson")
        self.delivered_events = set()

    def simulate_hours(self):
        """Run hourly for a while, from the late evening or from shortly before the daily start."""
        start_hour = self.rng.choice([22, 2])
        self.advance_clock(timedelta(hours=(start_hour - self.now.hour) % 24))
        self.warehouse.coverage = Coverage.INCREMENTAL
        for _ in range(3):
            self.receive_events()
            self.complete_run()
            self.advance_clock(timedelta(hours=1))

    def reset_export(self):
        """Remove the export and configure it again."""
        self.abort_run()
        self.warehouse.ledger, self.delivered_events = Ledger(), set()
        if self.rng.random() < 0.5:  # the account was deleted, and its counter with it
            self.warehouse.next_file_number = 0
            self.advance_clock(timedelta(seconds=1))

    def execute_run_step(self):
        """Plan a run, or write some of its files, or commit it."""
        if (run := self.active_run) is None:
            if not self.is_history_mutable:
                self.warehouse.recheck_budget = RecheckBudget(event_count=0)
            self.active_run = ActiveRun(*self.warehouse.plan_run(self.now))
        elif remaining_indexes := range(len(run.written_files), len(run.plan.files)):
            run.written_files += self.write_files(run.plan, remaining_indexes[: self.rng.choice([1, 3, 50])])
        else:
            manifest = self.warehouse.commit_run(run.plan, run.planned_ledger, run.written_files)
            assert (manifest.complete_through or date.min) < run.plan.created_at.date()
            rows = self.warehouse.read_rows(manifest)
            self.delivered_events |= {(row["app_id"], get_event_day(row), row["id"]) for row in rows}
            self.active_run = None

    def complete_run(self):
        self.execute_run_step()
        while self.active_run:  # each step writes at least one of the plan's files, or commits
            self.execute_run_step()

    def retry_written_files(self):
        if (run := self.active_run) and run.written_files:
            run.written_files = self.write_files(run.plan, range(len(run.written_files)))

    def abort_run(self):
        if self.active_run and self.active_run.plan.files:
            self.abandoned_plans.append(self.active_run.plan)
        self.active_run = None

    def write_from_stale_worker(self):
        if self.abandoned_plans:
            self.write_files(self.abandoned_plans.pop(), range(1))

    def write_files(self, plan, file_indexes):
        files, paths = self.warehouse.files, [plan.get_file_path(file_index) for file_index in file_indexes]
        for path in paths:
            assert self.run_ids_by_path.setdefault(path, plan.run_id) == plan.run_id, "a path was reused"
        previous_ids = {row["id"] for path in paths if path in files for row in read_file_rows(path, files[path])}
        written_files = self.warehouse.write_files(plan, file_indexes)
        entries = [file.entry for file in written_files]
        written_ids = {
            row["id"] for entry in entries if entry.row_count for row in read_file_rows(entry.path, files[entry.path])
        }
        assert previous_ids - written_ids <= self.erased_ids | self.changed_ids, "a delivered row was overwritten"
        assert not written_ids & self.erased_ids, "an erased row was exported"
        return written_files

    def assert_all_events_delivered(self):
        self.abort_run()
        self.advance_clock(max(COMMIT_DELAYS))
        self.warehouse.recheck_budget = None
        for _ in range(MAX_CATCH_UP_RUNS):
            self.complete_run()
            if self.warehouse.caught_up:
                break
        assert self.warehouse.caught_up
        stop_day = self.now.date() if self.warehouse.coverage is Coverage.COMPLETE_DAYS else self.now.date() + DAY
        expected_rows = self.connection.execute(
            "select app_id, ts::date, id from events "
            f"where ts >= %s and ts < %s and app_id <> 'theirs' and {self.filter_condition}",
            [self.warehouse.start_day, stop_day],
        )
        assert set(expected_rows) <= self.delivered_events, "an event was lost"
        assert not self.warehouse.execute_run(self.now).files, "an unchanged source produced a file"


def simulate_histories(database, seeds, is_history_mutable):
    database.execute_sql(f"{EVENTS_SCHEMA} alter database {database.name} set timezone = 'UTC'")
    with database.open_connection(autocommit=True, prepare_threshold=None) as connection:
        for seed in seeds:
            print(f"seed {seed}")
            History(database, connection, seed, is_history_mutable).simulate_steps(step_count=50)


@pytest.mark.parametrize("is_history_mutable", [False, True])
@pytest.mark.parametrize("history_count", [4, pytest.param(500, marks=pytest.mark.long)])
def test_no_event_is_lost_and_no_row_is_overwritten(database, history_count, is_history_mutable):
    simulate_histories(database, range(history_count), is_history_mutable)


def ignore_late_commits(monkeypatch):
    monkeypatch.setattr(event_planner, "compute_late_commit_cutoff_ms", lambda now: int(now.timestamp()) // 10 * 10_000)


def ignore_checksums(monkeypatch):
    monkeypatch.setattr(event_queries, "ChecksumWindow", lambda *fields: ChecksumWindow(*fields[:-1], checksum=0))
    monkeypatch.setattr(written_windows, "CHECKSUM_MODULUS", 1)


def advance_cutoff_in_incremental_runs(monkeypatch):
    advance_progress = AppLedger.advance_progress

    def advance_to_compared_windows(self, last_day_number, cutoff_ms, windows, compared_from_ms):
        return advance_progress(self, last_day_number, max(cutoff_ms, compared_from_ms), windows, compared_from_ms)

    monkeypatch.setattr(AppLedger, "advance_progress", advance_to_compared_windows)


def ignore_file_counter(monkeypatch):
    monkeypatch.setattr(commit, "_compute_first_file_number", lambda next_file_number, now: 1)


def recheck_only_days_that_grew(monkeypatch):
    compare_fingerprints = recheck._Rechecker._compare_fingerprints

    def compare_if_larger(self, app_id, day, digest, blocks, **options):
        if digest.row_count > combine_digests(blocks).row_count:
            compare_fingerprints(self, app_id, day, digest, blocks, **options)

    monkeypatch.setattr(recheck._Rechecker, "_compare_fingerprints", compare_if_larger)


def treat_all_days_as_legacy(monkeypatch):
    monkeypatch.setattr(AppLedger, "legacy_days", AppLedger.exported_days)


@pytest.mark.parametrize(
    ("apply_mutation", "is_history_mutable", "expected_message", "first_seed"),
    [
        (ignore_late_commits, False, "an event was lost", 0),
        (ignore_checksums, False, "an event was lost", 0),
        (advance_cutoff_in_incremental_runs, False, "an event was lost", 0),
        (ignore_file_counter, False, "a path was reused", 0),
        (recheck_only_days_that_grew, True, "an event was lost", 17),
        (treat_all_days_as_legacy, True, "an event was lost", 6),
    ],
)
@pytest.mark.long
def test_histories_detect_mutation(
    database, monkeypatch, apply_mutation, is_history_mutable, expected_message, first_seed
):
    """To save time, the search begins at the first seed that detected the mutation."""
    apply_mutation(monkeypatch)
    with pytest.raises(AssertionError, match=expected_message):
        simulate_histories(database, range(first_seed, 100), is_history_mutable)


def test_hourly_export_rechecks_after_catching_up(database):
    simulate_histories(database, [38], is_history_mutable=True)
