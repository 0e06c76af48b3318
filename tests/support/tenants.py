"""An account with two days of example events, for tests of the warehouse export."""

from dataclasses import dataclass, field
from datetime import date

import pytest

from offramp_cli.example import add_events
from tests.support.service import Account, assert_success, get_noon_days_ago

_EVENT_COUNT = 40
_DAY_COUNT = 2


@dataclass(frozen=True)
class Tenant(Account):
    first_day: date = field(default_factory=lambda: get_noon_days_ago(_DAY_COUNT).date())

    @classmethod
    def create_with_events(cls, stack, database):
        """Create an account whose events span from `first_day` through yesterday."""
        tenant = cls.create_account(stack, database)
        add_events(database.dsn, _EVENT_COUNT, first_day=tenant.first_day, day_count=_DAY_COUNT, apps=[tenant.app_id])
        return tenant

    def call_api(self, method, path="", **options):
        """Send a management API request, assert that it succeeds, and return its JSON body."""
        return assert_success(self.send_request(method, path, **options))

    def configure_destination(self, destination=None, secret=None):
        """Configure the warehouse export from `first_day`. Without `destination`, its files are only hosted."""
        return self.configure_warehouse(self.first_day, destination=destination, secretAccessKey=secret)

    def run_export(self):
        """Request a warehouse run, wait for it and its follow-up runs, and return the last run."""
        return self.complete_runs()[-1]

    def query_event_ids(self):
        """Return the sorted ids of the exportable events in the database."""
        rows = self.database.query_rows(
            "select id::text from events where app_id = %s and type <> 'replay'", [self.app_id]
        )
        return sorted(event_id for (event_id,) in rows)


@pytest.fixture
def tenant(stack, stack_database):
    """A `Tenant` on the shared stack. It is deleted at teardown, so that another test's daily run excludes it."""
    tenant = Tenant.create_with_events(stack, stack_database)
    yield tenant
    tenant.call_api("DELETE")
