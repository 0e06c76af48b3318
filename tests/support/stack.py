"""The synthesized stack on the emulator. Tests share the `stack` fixture, or call `start_stack` for a private one."""

from contextlib import contextmanager, suppress

import psutil
import pytest

from offramp_cli.local.stack import local_stack
from tests.support.postgres import Database, ExampleDatabase


@contextmanager
def start_stack(dsn, catalog, **options):
    """Run `local_stack` with `options`. Workflow waits are five times shorter, and the schedules are disabled."""
    with local_stack(dsn, catalog, **{"wait_scale": 0.2, **options}) as stack:
        for rule_name in (stack.daily_rule, stack.hourly_rule):
            stack.client("events").disable_rule(Name=rule_name)
        yield stack


def list_worker_processes(stack, function_name):
    """Return a `psutil.Process` for each busy or idle worker of `function_name`, oldest first."""
    processes = []
    for process in psutil.Process(stack.emulator.pid).children():
        with suppress(psutil.NoSuchProcess):
            if f"-{stack.functions[function_name]}-" in " ".join(process.cmdline()):
                processes.append(process)
    return sorted(processes, key=psutil.Process.create_time)


@pytest.fixture(scope="session")
def stack_database(postgres):
    """The example database that `stack` reads. A test adds new accounts to it, and must revert any schema change."""
    return ExampleDatabase.load_example(Database.create_database(postgres))


@pytest.fixture(scope="session")
def stack(stack_database):
    with start_stack(stack_database.reader_dsn, stack_database.catalog) as stack:
        yield stack
