"""Runs `offramp pull` and `offramp load` under faults, and checks what they leave."""

import shutil
import tempfile
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path

import psutil

from tests.fault_injection.faults import DUCKDB_LOAD_STEP, POSTGRES_LOAD_STEP
from tests.postgres.load.targets import DuckDbTarget, list_tables
from tests.support.exports import read_full_export
from tests.support.polling import wait_until

_COMPLETE_EXIT_CODES = (0, 3)
_MAX_COMMAND_RUNS = 15
_LOADER_SESSIONS_QUERY = "select backend_xid is not null from pg_stat_activity where application_name = 'offramp'"


class PostgresLoadTarget:
    step = POSTGRES_LOAD_STEP

    def __init__(self, database):
        self.database = database

    @contextmanager
    def monitor_load(self):
        """The block ends once the server has committed or rolled back the load."""
        with closing(self.database.open_connection(autocommit=True)) as self._connection:
            yield
        wait_until(lambda: not self.database.query_rows(_LOADER_SESSIONS_QUERY))

    def is_being_written(self, process):
        return (True,) in self._connection.execute(_LOADER_SESSIONS_QUERY).fetchall()

    def read_tables(self):
        return _read_tables(self.database)


class DuckDbLoadTarget:
    step = DUCKDB_LOAD_STEP
    monitor_load = nullcontext

    def __init__(self, path):
        self.database = DuckDbTarget(path)

    def is_being_written(self, process):
        with suppress(psutil.Error):
            return self.database.dsn in [file.path for file in psutil.Process(process.pid).open_files()]
        return False

    def read_tables(self):
        """Reads a copy, so that the next load finds the file and its write-ahead log as a killed one left them."""
        path = Path(self.database.dsn)
        with tempfile.TemporaryDirectory() as directory:
            for file_path in path.parent.glob(f"{path.name}*"):
                shutil.copy(file_path, directory)
            return _read_tables(DuckDbTarget(Path(directory, path.name)))


def pull_export(injector, key, directory):
    """Run `offramp pull` until it completes `directory`. An interrupted pull must leave no manifest without parts."""
    arguments = ["pull", "--url", injector.harness.proxy.url, "--out", directory]

    def try_pull():
        exit_code = injector.run_command("pull", arguments, key=key.secret)
        if exit_code in _COMPLETE_EXIT_CODES or (directory / "manifest.json").exists():
            export = read_full_export(directory)
            assert exit_code != (3 if export.manifest["consistent"] else 0)
        return exit_code in _COMPLETE_EXIT_CODES

    wait_until(try_pull, timeout_seconds=900, poll_interval_seconds=injector.severity / 4)


def check_pulled_export(account, directory):
    """Check that `directory` has exactly the parts of one of the account's jobs."""
    part_hashes = [part["sha256"] for part in read_full_export(directory).manifest["parts"]]
    assert part_hashes in [[part["sha256"] for part in job["parts"] or ()] for job in account.list_jobs()]


def load_export_with_faults(injector, directory, target):
    """Run `offramp load` until no fault is armed for `target`. Each load must replace all its tables or none."""
    export, attachments_directory = read_full_export(directory), directory.with_name(f"{directory.name} {target.step}")
    expected_files = {path: content for path, content in export.files.items() if path.startswith("files/")}
    expected_state = _read_exported_tables(export)
    arguments = ["load", directory, "--to", target.database.dsn, "--replace", "--attachments", attachments_directory]
    state = target.read_tables()
    for _ in range(_MAX_COMMAND_RUNS):
        previous_state, had_fault = state, injector.is_fault_armed([target.step])
        with target.monitor_load():
            exit_code = injector.run_command(target.step, arguments, target)
        state = target.read_tables()
        assert state in (previous_state, expected_state), f"{target.step} left a partial state"
        if files := _read_files(attachments_directory, "files/**/*"):
            assert (state, files) == (expected_state, expected_files)
        assert had_fault or exit_code in _COMPLETE_EXIT_CODES
        if exit_code in _COMPLETE_EXIT_CODES:
            assert state == expected_state
            assert _read_files(attachments_directory, "**/*").keys() == expected_files.keys()
            if not injector.is_fault_armed([target.step]):
                return
    raise AssertionError(f"A fault is still armed for {target.step} after {_MAX_COMMAND_RUNS} runs.")


def _read_tables(database):
    """Return each table's sorted rows, or the row count of a table that `_is_only_counted`."""
    return {
        name: database.query_rows(f"select count(*) from {name}")[0][0]
        if _is_only_counted(name)
        else sorted(database.query_rows(f"select * from {name}"))
        for name in list_tables(database)
    }


def _read_exported_tables(export):
    """Like `_read_tables`."""
    return {
        table["name"]: table["rows"]
        if _is_only_counted(table["name"])
        else sorted(tuple(row.values()) for row in export.read_json_rows(table["name"]))
        for table in export.manifest["tables"]
    }


def _is_only_counted(table_name):
    """The service's own tables have times and JSON, which each target returns differently."""
    return table_name.startswith("export_")


def _read_files(directory, pattern):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.glob(pattern) if path.is_file()}
