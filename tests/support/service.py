"""API clients for an account of the example product. They accept a `LocalStack` or an `InProcessStack`."""

import hashlib
import json
import secrets
import uuid
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest

from offramp_cli.local.stack import Actor
from tests.support.exports import read_file_rows, read_parts

HOST_ACTOR = Actor(id="", kind="host", role="")
JOBS_PATH = "/v1/exports/full-jobs"
_ROLES = ("owner", "admin", "member")
# Two years of daily events take 105 runs.
_MAX_CONSECUTIVE_RUNS = 200


def assert_success(response, *expected_statuses):
    """Assert that `response` has one of `expected_statuses` (default: any 2xx). Return its JSON body, if any."""
    is_expected = response.status_code in expected_statuses if expected_statuses else response.is_success
    assert is_expected, f"expected status {expected_statuses or '2xx'}, got {response.status_code}: {response.text}"
    return response.json() if response.content else None


def get_error_code(response):
    """Assert that `response` is an error with a message. Return (HTTP status, error code)."""
    assert response.status_code >= 400, response.text
    error = response.json()["error"]
    assert error["message"]
    return response.status_code, error["code"]


def read_metrics(capsys):
    """Return the latest value of each metric that this process emitted since `capsys` was last read."""
    entries = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith('{"_aws"')]
    return {name: entry[name][0] for entry in entries for name in entry if name not in ("_aws", "service")}


def get_noon_days_ago(day_count):
    """Return 12:00 UTC of the day `day_count` days before today. Do not call it at import time: the date can change."""
    return datetime.now(UTC).replace(hour=12, minute=0, second=0, microsecond=0) - timedelta(days=day_count)


def scan_items(stack, *table_names):
    """Return each DynamoDB item of `table_names` (default: both tables of `stack`) as a string."""
    paginator = stack.client("dynamodb").get_paginator("scan")
    return [
        str(item)
        for table_name in table_names or (stack.records_table, stack.transient_table)
        for page in paginator.paginate(TableName=table_name)
        for item in page["Items"]
    ]


def _generate_row_id():
    return 10**12 + secrets.randbelow(10**15)


@dataclass(frozen=True)
class Account:
    """An account's rows in `database`, and a management API client for it on `stack`."""

    stack: object
    database: object
    id: str

    @classmethod
    def create_account(cls, stack, database, *, account_id=None, plan="pro", region="eu"):
        """Insert an account with an owner, an admin, a member and one app."""
        account = cls(stack, database, account_id or f"shop-{secrets.token_hex(4)}")
        with database.open_connection() as connection:
            connection.execute(
                "insert into tenants (id, name, plan, data_region, created_at) values (%s, 'Shop', %s, %s, now())",
                [account.id, plan, region],
            )
            for role in _ROLES:
                user_id = _generate_row_id()
                connection.execute(
                    "insert into users values (%s, %s, %s, 'en', 'SECRET-', now())",
                    [user_id, account.get_email_address(role), role],
                )
                connection.execute("insert into memberships values (%s, %s, %s, now())", [account.id, user_id, role])
        account.add_app(account.app_id)
        return account

    def bind_stack(self, stack):
        """Return a copy that sends its requests to `stack`."""
        return replace(self, stack=stack)

    @property
    def app_id(self):
        return f"{self.id}-web"

    def get_email_address(self, role):
        return f"{role}@{hashlib.sha256(self.id.encode()).hexdigest()[:12]}.example"

    def add_app(self, app_id):
        self.database.execute_sql(
            "with site as (insert into sites values (%s, %s, 'shop.example', 'UTC', '30 min') returning id, tenant_id) "
            "insert into apps select %s, tenant_id, id, 'web' from site",
            [_generate_row_id(), self.id, app_id],
        )

    def add_event(self, occurred_at, *, received_at=None, visitor_id="visitor", app_id=None):
        """Insert an event and return its id. `received_at` defaults to `occurred_at`."""
        event_id = uuid.uuid4()
        self.database.execute_sql(
            "insert into events (app_id, id, occurred_at, type, visitor_id, received_at) "
            "values (%s, %s, %s, 'pageview', %s, %s)",
            [app_id or self.app_id, event_id, occurred_at, visitor_id, received_at or occurred_at],
        )
        return str(event_id)

    def add_invoices(self, row_count):
        """Insert `row_count` narrow rows into `billing.invoices`, each with a total of 100. Return their ids."""
        first_id = _generate_row_id()
        last_id = first_id + row_count - 1
        self.database.execute_sql(
            "set session_replication_role = replica; insert into billing.invoices "
            f"select id, '{self.id}', 100, 'EUR', current_date from generate_series({first_id}, {last_id}) id; "
            "analyze billing.invoices"
        )
        return range(first_id, last_id + 1)

    def update_row(self, **columns):
        """Set `columns` of the account's row in `tenants`, such as plan, data_region or closed_at."""
        assignments = ", ".join(f"{name} = %s" for name in columns)
        self.database.execute_sql(f"update tenants set {assignments} where id = %s", [*columns.values(), self.id])

    def send_request(self, method, path="", **options):
        """Send a signed request to /v1/accounts/{id}`path`. The actor is an admin unless `options` has `actor`."""
        if (method, path) == ("DELETE", ""):
            options.setdefault("headers", {"Offramp-Delete-Account": quote(self.id)})
        return self.stack.manage(method, self.id, path, **options)

    def create_key(self, name="Next provider", **fields):
        key = assert_success(self.send_request("POST", "/export-keys", json={"name": name, **fields}), 201)
        return ExportKeyClient(self.stack, key["id"], key["secret"])

    def create_read_key(self, name="Analytics", **fields):
        key = assert_success(self.send_request("POST", "/warehouse/read-keys", json={"name": name, **fields}), 201)
        return ReadKeyClient(self.stack, key["id"], key["secret"], key["profile"])

    def start_job(self):
        """Start a full export job and return its id."""
        return assert_success(self.send_request("POST", "/full-jobs"), 202)["id"]

    def get_job(self, job_id):
        return assert_success(self.send_request("GET", f"/full-jobs/{job_id}"))

    def wait_for_job(self, job_id):
        """Wait until the workflow of `job_id` has ended, and return the job."""
        self.stack.wait_for(self.stack.get_execution_arn("full", job_id))
        return self.get_job(job_id)

    def download_job(self, job_id):
        """Return the parts of `job_id` as a `FullExport`, verified against the manifest."""
        job_path = f"/full-jobs/{job_id}"
        manifest = assert_success(self.send_request("GET", f"{job_path}/manifest.json"))
        return read_parts(manifest, lambda part: self._download_file(f"{job_path}/parts/{part['number']}"))

    def configure_warehouse(self, start_day, **fields):
        """Save the warehouse export's configuration. `start_day` is a date or a datetime."""
        body = {"startDay": f"{start_day:%Y-%m-%d}", **fields}
        return assert_success(self.send_request("PUT", "/warehouse", json=body))

    def get_warehouse(self):
        return assert_success(self.send_request("GET", "/warehouse"))

    def start_run(self):
        """Request a warehouse run and return its id."""
        return assert_success(self.send_request("POST", "/warehouse/runs"), 202)["id"]

    def get_run(self, run_id):
        return assert_success(self.send_request("GET", f"/warehouse/runs/{run_id}"))

    def list_runs(self):
        """Return the latest 100 runs, newest first."""
        return assert_success(self.send_request("GET", "/warehouse/runs", params={"limit": 100}))["runs"]

    def wait_for_run(self, run_id):
        """Wait until the workflow of `run_id` has ended, and return the run."""
        self.stack.wait_for(self.stack.get_execution_arn("warehouse", run_id))
        return self.get_run(run_id)

    def complete_runs(self, first_run_id=None):
        """Wait for `first_run_id` (default: a new run) and all its follow-up runs. Return them in order."""
        runs = [self.wait_for_run(first_run_id or self.start_run())]
        while next_run_id := runs[-1]["next"]:
            assert len(runs) < _MAX_CONSECUTIVE_RUNS, f"the export has not caught up after {len(runs)} runs"
            runs.append(self.wait_for_run(next_run_id))
        return runs

    def download_run_files(self, *runs):
        """Map the path of each hosted file of `runs` to its rows. Verify each file's size and hash."""
        rows_by_path = {}
        for run in runs:
            files_path = f"/warehouse/runs/{run['id']}/files"
            for file in assert_success(self.send_request("GET", files_path))["files"]:
                content = self._download_file(f"{files_path}/{file['number']}")
                assert (len(content), hashlib.sha256(content).hexdigest()) == (file["size"], file["sha256"])
                assert file["path"] not in rows_by_path
                rows_by_path[file["path"]] = read_file_rows(file["path"], content)
        return rows_by_path

    def download_event_ids(self, *runs):
        """Return the sorted ids of the events in the hosted files of `runs`, including duplicates."""
        rows_by_path = self.download_run_files(*runs)
        return sorted(row["id"] for path, rows in rows_by_path.items() if path.startswith("events") for row in rows)

    def report_erasure(self, *erased_ids):
        body = {"appId": self.app_id, "ids": erased_ids}
        return assert_success(self.send_request("POST", "/erasures", actor=HOST_ACTOR, json=body), 202)

    def get_audit_log(self):
        """Return the latest 100 entries, oldest first."""
        return assert_success(self.send_request("GET", "/audit-log", params={"limit": 100}))["entries"][::-1]

    def list_emails(self):
        """Return the messages sent to any of the account's users."""
        addresses = {self.get_email_address(role) for role in _ROLES}
        return [message for message in self.stack.list_sent_mail() if addresses & set(message["To"])]

    def list_object_keys(self):
        return [key for key in self.stack.objects() if f"/account={self.id}/" in key]

    def list_records(self):
        """Return each item of both DynamoDB tables that contains the account's id, as a string."""
        return [item for item in scan_items(self.stack) if self.id in item]

    def _download_file(self, path):
        link = assert_success(self.send_request("GET", path, params={"redirect": "false"}))
        return self.stack.http.get(link["url"]).raise_for_status().content


@dataclass(frozen=True)
class KeyClient:
    """Sends requests that are authenticated with a key."""

    stack: object
    id: str
    secret: str

    @property
    def headers(self):
        return {"Authorization": f"Bearer {self.secret}"}

    def get_path(self, path, **options):
        return self.stack.http.get(path, headers=self.headers, **options)


class ExportKeyClient(KeyClient):
    def start_job(self):
        """Request a full export job and return the HTTP response."""
        return self.stack.http.post(JOBS_PATH, headers=self.headers)


@dataclass(frozen=True)
class ReadKeyClient(KeyClient):
    profile: dict

    def describe_hosted_copy(self, **parameters):
        return assert_success(self.get_path("/v1/warehouse/runs", params=parameters))

    def request_links(self, *addresses):
        """Request links to `addresses`, each a (run id, path), and return the HTTP response."""
        body = {"files": [{"run": run_id, "path": path} for run_id, path in addresses]}
        return self.stack.http.post("/v1/warehouse/links", headers=self.headers, json=body)


@pytest.fixture
def stack_account(stack, stack_database):
    """A new account on the shared stack."""
    return Account.create_account(stack, stack_database)
