"""Registers the shared fixtures, and removes the developer's AWS, PostgreSQL and Offramp environment variables."""

import gc
import os
import signal
import time

import pytest

LONG_TEST_TIMEOUT_SECONDS = 3600
# No database test starts within this many seconds before 00:00 UTC. A margin must exceed the test's duration.
MIDNIGHT_MARGIN_SECONDS = 180
LONG_TEST_MIDNIGHT_MARGIN_SECONDS = 1200
SECONDS_PER_DAY = 86_400
DATABASE_FIXTURES = {"postgres", "fault_harness"}

# With the default threshold, the garbage collector takes a quarter of the collection time.
gc.set_threshold(100_000)
# A shell starts a background job with SIGINT ignored. The commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The plugin modules import each other, and pytest can rewrite a module's asserts only before its first import.
pytest.register_assert_rewrite("tests.fault_injection", "tests.support")

pytest_plugins = [
    "tests.fault_injection.harness",
    "tests.support.browser",
    "tests.support.catalog_project",
    "tests.support.delivery",
    "tests.support.firefox",
    "tests.support.in_process",
    "tests.support.minio",
    "tests.support.portal_browser",
    "tests.support.portal_states",
    "tests.support.postgres",
    "tests.support.service",
    "tests.support.stack",
    "tests.support.tenants",
]

for variable_name in [name for name in os.environ if name.startswith(("AWS_", "OFFRAMP_", "PG"))]:
    del os.environ[variable_name]
# Container images often set this, and then each `offramp` subprocess compiles the project's modules again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ |= {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "eu-central-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def select_worker_group(item):
    """Return the xdist group of `item`. Tests that share an expensive process run consecutively on one worker."""
    fixture_names = set(item.fixturenames)
    if "fault_harness" in fixture_names:
        return "fault_harness"
    if "production" in fixture_names:
        return "production"
    # Each deployed function has a cold start on each worker, and again after two idle minutes.
    if item.path.parent.name == "browser" or ("stack" in fixture_names and "in_process" not in fixture_names):
        return "deployed_functions"
    return item.module.__name__


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(select_worker_group(item)))
        if item.get_closest_marker("long") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(LONG_TEST_TIMEOUT_SECONDS))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Delay a database test until after 00:00 UTC if the date could otherwise change while it runs.

    PostgreSQL, the emulator and subprocesses read the system clock, so a test cannot inject their date.
    `tryfirst` puts this wrapper outside pytest-timeout's, so the delay does not count toward the test's timeout.
    """
    if DATABASE_FIXTURES.intersection(getattr(item, "fixturenames", ())):
        is_long = item.get_closest_marker("long") is not None
        margin_seconds = LONG_TEST_MIDNIGHT_MARGIN_SECONDS if is_long else MIDNIGHT_MARGIN_SECONDS
        seconds_until_midnight = SECONDS_PER_DAY - time.time() % SECONDS_PER_DAY
        if seconds_until_midnight < margin_seconds:
            time.sleep(seconds_until_midnight + 1)
    return (yield)
