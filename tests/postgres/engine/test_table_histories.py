"""The production planner, builder and commit protocol for tables on PostgreSQL, driven through random histories.

delta-rs and DuckDB read a table whenever its directory has changed, also between two steps of a run and after a crash.
"""

import itertools
import random
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

import pytest

from offramp.common.sizing import DataSize
from offramp.engine.warehouse import commit, table_planner, table_rows
from offramp.engine.warehouse.table_ledger import TableLedger
from offramp.postgres.row_versions import RowVersionContext
from offramp.postgres.session import SnapshotLostError
from offramp_cli.export import tables
from offramp_cli.export.output_directory import OutputDirectory
from offramp_cli.verification import verify_exports
from tests.support.delta import connect_delta_duckdb, read_delta_table
from tests.support.drivers import ACCOUNTS_SCHEMA, build_table_section
from tests.support.table_driver import TableDriver, parse_table_catalog, run_tasks_in_process

FILE_LIMIT = DataSize(row_count=6, byte_count=2**20)
LONG_SEEDS = range(1, 7)
SCHEMA = f"""
drop schema public cascade; create schema public; {ACCOUNTS_SCHEMA}
create type state as enum ('open', 'closed');
create sequence numbers;
create table projects (id int primary key, account_id int, name text, state state, secret text);
create table tasks (id uuid primary key, project_id int, created_at timestamp, name text, labels state[]);
create table logs (account_id int, name text, logged_on date);
create table payments (id bigint, account_id int, name text, amount numeric(8, 2)) partition by list ((id % 2));
create table even_payments partition of payments for values in (0);
create table odd_payments partition of payments default;
create view project_view as select id, account_id, name, state from projects;
"""
RANDOM_NAME = r"(array['a', 'b', '', null, e'tab\t', e'line\n\\', 'é'])[1 + floor(random() * 7)]"
RANDOM_STATE = "(enum_range(null::state))[1 + floor(random() * 2)]"
RANDOM_ACCOUNT = "1 + (random() < 0.25)::int"
RANDOM_PROJECT = "(select p.id from projects p order by random() + 0 * n limit 1)"
INSERTED_VALUES = {
    "projects": f"nextval('numbers'), {RANDOM_ACCOUNT}, {RANDOM_NAME}, {RANDOM_STATE}",
    "tasks (id, project_id, created_at, name, labels)": f"md5(random()::text)::uuid, {RANDOM_PROJECT}, "
    f"case when random() < 0.9 then to_timestamp(nextval('numbers')) end, {RANDOM_NAME}, array[{RANDOM_STATE}]",
    "logs": f"{RANDOM_ACCOUNT}, {RANDOM_NAME}, date '2026-01-01' + floor(random() * 2)::int",
    "payments (id, account_id, name, amount)": f"nextval('numbers'), {RANDOM_ACCOUNT}, {RANDOM_NAME}, random() * 100",
}
STORED_TABLES = ["projects", "tasks", "logs", "payments"]
# {table} is one of STORED_TABLES, and {rows} a condition for some rows.
ROW_CHANGES = [
    f"update {{table}} set name = {RANDOM_NAME} where {{rows}}",
    "update {table} set name = name where {rows}",
    "delete from {table} where {rows}",
    "update projects set secret = random()::text where {rows}",
    "update projects set account_id = 3 - account_id where {rows}",
    "update payments set account_id = 3 - account_id where {rows}",
    "update projects set id = nextval('numbers') * sign(random() - 0.5) where {rows}",
    "update payments set id = nextval('numbers') where {rows}",
    "update tasks set created_at = to_timestamp(floor(random() * 300)) where {rows}",
    f"update tasks set project_id = {RANDOM_PROJECT.replace('* n', '* length(tasks.id::text)')} where {{rows}}",
]
SCHEMA_CHANGES = [
    "alter type state rename value 'open' to 'old'; alter type state rename value 'closed' to 'open';"
    "alter type state rename value 'old' to 'closed'",
    "alter table tasks drop name; alter table tasks add name text default 'default {number}'",
    "alter table payments drop name; alter table payments add name text default 'default {number}'",
    "alter table payments alter amount type numeric(12, {scale})",
    "alter table logs alter name type text using upper(name)",
    "alter table logs add column if not exists unclassified_{number} text default 'secret'",
    "truncate {table}",
    "truncate odd_payments",
    "vacuum full {table}",
    "vacuum freeze {table}",
    "cluster tasks using tasks_pkey",
]


@dataclass(frozen=True)
class CatalogOptions:
    timezone: str = "UTC"
    project_filter: str = "true"
    project_columns: tuple[str, ...] = ("id", "name", "state")
    payment_name_sql: str | None = None
    omitted_table: str | None = None

    def build_sections(self):
        payment_fields = f'fields.name.sql = "{self.payment_name_sql}"' if self.payment_name_sql else ""
        sections = {
            "projects": build_table_section(
                "projects", *self.project_columns, where=f"account_id = :account and {self.project_filter}"
            ),
            "tasks": build_table_section(
                "tasks", "id", "created_at", "name", "labels", where=None, extra_toml='via = "project_id -> projects"'
            ),
            "logs": build_table_section("logs", "name", "logged_on"),
            "payments": build_table_section("payments", "id", "name", "amount", extra_toml=payment_fields),
            "project_view": build_table_section("project_view", "id", "name", "state"),
        }
        sections.pop(self.omitted_table, None)
        return f'[database]\ntimezone = "{self.timezone}"\n' + "".join(sections.values())

    def build_expected_queries(self):
        """Return a query for each table's rows, written without the engine."""
        projects = f"from projects where account_id = 1 and {self.project_filter}"
        queries = {
            "projects": f"select {', '.join(self.project_columns)} {projects}",
            "tasks": f"select id::text, created_at at time zone '{self.timezone}' as created_at, name, "
            f"to_json(labels)::text as labels from tasks where project_id in (select id {projects})",
            "logs": "select name, logged_on from logs where account_id = 1",
            "payments": f"select id, {self.payment_name_sql or 'name'} as name, amount from payments "
            "where account_id = 1",
            "project_view": "select id, name, state from projects where account_id = 1",
        }
        return {name: query for name, query in queries.items() if name != self.omitted_table}


CATALOG_VALUES = {
    "timezone": ["UTC", "Asia/Tokyo"],
    "project_filter": ["true", "id % 3 <> 0"],
    "project_columns": [("id", "name", "state"), ("id", "state"), ("name", "id", "state")],
    "payment_name_sql": [None, "upper(name)", "name || id"],
    "omitted_table": [None, "logs", "tasks"],
}
parse_cached_catalog = cache(parse_table_catalog)


class InjectedCrash(BaseException):
    pass


class BucketExporter:
    """The engine as the service drives it: a hosted copy, and a bucket that allows only PUT."""

    def __init__(self, dsn, directory, on_step, monkeypatch):
        self.driver = TableDriver(dsn, "", directory / "0", FILE_LIMIT)
        self.driver.on_step = self.on_step = on_step
        self.destination = self.driver.destination

    def execute_run(self, catalog, recheck):
        self.driver.catalog = catalog
        self.on_step("plan")
        with self.driver.plan_run(recheck=recheck) as plan:
            results = []
            for task_index in range(plan.task_count):
                self.on_step("task")
                results.append(self.driver.build_task(task_index))
        return self.driver.commit_run(results, recheck=recheck)

    def update_destination(self, destination):
        self.destination = self.driver.destination = destination
        self.driver.published, self.driver.manifest_entries = {}, {}

    def remove_export(self, rng):
        self.driver.ledger, self.driver.published, self.driver.hosted_files = TableLedger(), {}, {}
        if rng.random() < 0.5:  # as when the account's records are lost
            self.driver.reserved_versions = {}

    def delete_hosted_file(self, rng):
        if paths := [file.path for table in self.driver.ledger.tables.values() for file in table.files]:
            self.driver.hosted_files.pop(rng.choice(paths), None)

    def delete_superseded_files(self):
        """Delete what the load recipes do: files of an older manifest that the newest one does not list."""
        for name, entry in self.driver.manifest_entries.items():
            for path in self.driver.listed_paths - {file.path for file in entry.files}:
                if path.startswith(f"tables/{name}/"):
                    (self.destination / path).unlink(missing_ok=True)


class DirectoryExporter:
    """`offramp export tables`, with a step before each task and each file that it publishes."""

    def __init__(self, dsn, directory, on_step, monkeypatch):
        self.dsn, self.destination = dsn, directory / "0"
        run_tasks_in_process(monkeypatch)

        def add_step(name, function):
            return lambda *arguments, **options: (on_step(name), function(*arguments, **options))[1]

        def publish_files(output, staging_paths):
            for path, staging_path in staging_paths.items():
                on_step("publish")
                (output.root / path).parent.mkdir(parents=True, exist_ok=True)
                staging_path.replace(output.root / path)
            on_step("published")

        monkeypatch.setattr(tables, "plan_tables", add_step("plan", tables.plan_tables))
        monkeypatch.setattr(tables, "_build_staged_files", add_step("task", tables._build_staged_files))
        monkeypatch.setattr(tables, "get_restart_delay_seconds", lambda attempt_number: 0)
        monkeypatch.setattr(OutputDirectory, "publish_files", publish_files)

    def execute_run(self, catalog, recheck):
        result = tables.export_tables(self.dsn, catalog, "1", self.destination, recheck=recheck, limit=FILE_LIMIT)
        for entry in result.manifest.tables:
            paths = set(self.destination.glob(f"tables/{entry.name}/*.parquet"))
            assert paths == {self.destination / file.path for file in entry.files}, "a superseded file was kept"
        assert [report.errors for report in verify_exports(self.destination)] == [[]]
        return {entry.name: entry for entry in result.manifest.tables}

    def update_destination(self, destination):
        self.destination = destination

    def remove_export(self, rng):
        shutil.rmtree(self.destination / ".offramp", ignore_errors=True)

    def delete_hosted_file(self, rng):
        """Does nothing: a deleted file would break the current version before the next run."""

    def delete_superseded_files(self):
        """Does nothing: the command deletes them."""


class History:
    def __init__(self, connection, exporter_type, dsn, directory, monkeypatch, seed):
        self.connection, self.directory, self.rng = connection, directory, random.Random(seed)
        self.exporter = exporter_type(dsn, directory, self.run_step, monkeypatch)
        self.duckdb, self.options = get_duckdb(), CatalogOptions()
        self.expected_rows = {}  # by table name, in the snapshot of the latest plan
        self.last_reads = {}  # by table directory: its listing and its rows
        self.unchanged_baseline = {}  # by table name: the fields and rows that must not get a new version
        self.step_count, self.crash_step, self.has_concurrent_change = 0, None, False
        connection.execute(SCHEMA)
        connection.execute("select setseed(%s)", [self.rng.random()])
        for target in INSERTED_VALUES:
            self.insert_rows(target, 12)

    def insert_rows(self, target, row_count):
        self.connection.execute(
            f"insert into {target} select {INSERTED_VALUES[target]} from generate_series(1, {row_count}) n"
        )

    def update_rows(self):
        if self.rng.random() < 0.35:
            self.insert_rows(self.rng.choice(list(INSERTED_VALUES)), self.rng.choice([1, 3, 15]))
        else:
            self.execute_change(self.rng.choice(ROW_CHANGES))

    def update_schema(self):
        self.execute_change(self.rng.choice(SCHEMA_CHANGES))

    def execute_change(self, template):
        rows = f"random() < {self.rng.choice([0.1, 0.1, 0.3, 0.8])}"
        table, number, scale = self.rng.choice(STORED_TABLES), self.rng.randrange(100), self.rng.randrange(4)
        self.connection.execute(template.format(table=table, rows=rows, number=number, scale=scale))

    def update_catalog(self):
        name = self.rng.choice(list(CATALOG_VALUES))
        self.options = replace(self.options, **{name: self.rng.choice(CATALOG_VALUES[name])})

    def update_destination(self):
        self.exporter.update_destination(self.directory / self.rng.choice("012"))
        self.unchanged_baseline = {}

    def remove_export(self):
        self.exporter.remove_export(self.rng)
        self.unchanged_baseline = {}

    def delete_hosted_file(self):
        self.exporter.delete_hosted_file(self.rng)
        self.unchanged_baseline = {}

    def run_step(self, name):
        self.check_visible_versions()
        if name == "plan":
            self.expected_rows = {
                table_name: self.query_rows(query)
                for table_name, query in self.options.build_expected_queries().items()
            }
        if name == "task" and self.has_concurrent_change:
            self.has_concurrent_change = False
            self.rng.choice([self.update_rows, self.update_schema])()
        self.step_count += 1
        if self.step_count == self.crash_step:
            raise InjectedCrash

    def query_rows(self, query):
        cursor = self.connection.execute(query)
        names = [*(column.name for column in cursor.description), "_rescued_data"]
        return Counter(tuple(zip(names, (*row, None), strict=True)) for row in cursor)

    def check_visible_versions(self):
        """Assert that each table in the destination has the rows that it had before, or those of the latest plan."""
        for directory in self.exporter.destination.glob("tables/*"):
            log_listing = {(path.name, path.stat().st_mtime_ns) for path in directory.glob("_delta_log/*")}
            file_names = {path.name for path in directory.glob("*.parquet")}
            previous_log, previous_names, previous_rows = self.last_reads.get(directory, (set(), set(), None))
            rows = previous_rows
            if log_listing != previous_log or (log_listing and not previous_names <= file_names):
                rows = Counter(tuple(row.items()) for row in read_delta_table(directory, self.duckdb))
                assert rows in (previous_rows, self.expected_rows.get(directory.name)), f"{directory.name}: wrong rows"
            self.last_reads[directory] = log_listing, file_names, rows

    def execute_run(self, *, crash_step=None, has_concurrent_change=False, recheck=False):
        """Return whether the run succeeded."""
        self.step_count, self.crash_step, self.has_concurrent_change = 0, crash_step, has_concurrent_change
        baseline, self.unchanged_baseline = {} if recheck else self.unchanged_baseline, {}
        try:
            entries = self.exporter.execute_run(parse_cached_catalog(self.options.build_sections()), recheck)
        except (InjectedCrash, SnapshotLostError) as error:
            assert isinstance(error, InjectedCrash) or has_concurrent_change
            entries = None
        self.exporter.delete_superseded_files()
        self.check_visible_versions()
        if entries is None:
            return False
        assert entries.keys() == self.expected_rows.keys()
        for name, entry in entries.items():
            rows = self.last_reads[self.exporter.destination / "tables" / name][2]
            assert rows == self.expected_rows[name], f"{name}: wrong rows"
            assert entry.row_count == rows.total()
            self.unchanged_baseline[name] = entry.fields, rows
            assert not (entry.is_changed and baseline.get(name) == (entry.fields, rows)), f"{name}: needless version"
        return True

    def execute_random_run(self):
        self.execute_run(
            crash_step=self.rng.randint(2, self.rng.choice([8, 30])) if self.rng.random() < 0.3 else None,
            has_concurrent_change=self.rng.random() < 0.3,
            recheck=self.rng.random() < 0.05,
        )

    def simulate_actions(self, action_count):
        weights = {
            self.update_rows: 8,
            self.update_schema: 4,
            self.update_catalog: 2,
            self.execute_random_run: 8,
            self.update_destination: 0.5,
            self.remove_export: 0.5,
            self.delete_hosted_file: 0.5,
        }
        assert self.execute_run()
        for action in self.rng.choices(list(weights), list(weights.values()), k=action_count):
            action()
        assert self.execute_run()


get_duckdb = cache(connect_delta_duckdb)


@pytest.fixture
def create_history(database, tmp_path):
    """Return a function that ends the previous history, and begins one with an empty schema and destination."""
    with database.open_connection(autocommit=True) as connection, pytest.MonkeyPatch.context() as monkeypatch:

        def create_history(exporter_type, seed):
            monkeypatch.undo()
            print(f"seed={seed}")
            return History(connection, exporter_type, database.dsn, tmp_path / str(seed), monkeypatch, seed)

        yield create_history


EXPORTER_TYPES = pytest.mark.parametrize("exporter_type", [BucketExporter, DirectoryExporter])


def test_short_history(create_history):
    create_history(BucketExporter, seed=0).simulate_actions(20)


@pytest.mark.long
@EXPORTER_TYPES
@pytest.mark.parametrize("seed", LONG_SEEDS)
def test_long_history(create_history, exporter_type, seed):
    create_history(exporter_type, seed).simulate_actions(80)


@pytest.mark.long
@EXPORTER_TYPES
def test_crash_at_every_step_followed_by_undoing_the_change(create_history, exporter_type):
    """The next run finds the committed rows again, while the destination may show the failed run's version."""
    history = create_history(exporter_type, seed=0)
    negate_amounts = "update payments set amount = -amount"
    assert history.execute_run()
    for crash_step in itertools.count(1):
        history.connection.execute(negate_amounts)
        if history.execute_run(crash_step=crash_step):
            break
        history.connection.execute(negate_amounts)
        assert history.execute_run()
    assert crash_step > 8


def count_rows_only(monkeypatch):
    monkeypatch.setattr(table_planner, "build_version_hash_sql", lambda relation: "0::bigint")


def ignore_version_context(monkeypatch):
    monkeypatch.setattr(RowVersionContext, "is_compatible_with", lambda self, other: True)


def hash_row_lengths(monkeypatch):
    monkeypatch.setattr(table_rows, "xxh3_64_intdigest", len)


def ignore_failed_runs(monkeypatch):
    reserve_table_versions = commit.reserve_table_versions

    def reserve_after_published(ledger, published, reserved_versions, now):
        return reserve_table_versions(
            ledger, published, {name: entry.version for name, entry in published.items()}, now
        )

    monkeypatch.setattr(commit, "reserve_table_versions", reserve_after_published)


def test_history_detects_broken_change_detection(create_history, monkeypatch):
    count_rows_only(monkeypatch)
    history = create_history(BucketExporter, seed=0)
    history.execute_run()
    history.connection.execute("update projects set name = 'changed'")
    with pytest.raises(AssertionError, match="projects: wrong rows"):
        history.execute_run()


@pytest.mark.long
@pytest.mark.parametrize(
    "apply_mutation", [count_rows_only, ignore_version_context, hash_row_lengths, ignore_failed_runs]
)
def test_random_histories_detect_mutation(create_history, monkeypatch, apply_mutation):
    apply_mutation(monkeypatch)
    with pytest.raises(AssertionError, match=r"wrong rows|was overwritten"):
        for seed in LONG_SEEDS:
            create_history(BucketExporter, seed).simulate_actions(80)
