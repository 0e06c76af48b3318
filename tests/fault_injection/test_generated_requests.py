"""Authenticated requests generated from docs/openapi.json, both valid and invalid. None may get a 5xx response."""

import json
import re
from collections import Counter
from pathlib import Path
from urllib.parse import quote

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from offramp_cli.local import names
from offramp_cli.local.stack import ADMIN
from tests.fault_injection.product import TABLE_NAMES
from tests.support.service import get_noon_days_ago

OPENAPI_PATH = Path(__file__).parents[2] / "docs" / "openapi.json"
# A destructive operation comes after the operations that need what it removes.
_FINAL_OPERATIONS = ("PUT /v1/accounts/{account}/closure", "DELETE /v1/accounts/{account}")
_OPERATION_ORDER = ("HEAD", "GET", "POST", "PUT", "DELETE", *_FINAL_OPERATIONS)
# Usually False, and always in each operation's first example.
_RARELY_TRUE = st.integers(0, 3).map(lambda number: number == 3)
_RUN_ID_PATTERN = re.compile(r"^\d{8}T\d{9}Z-[0-9a-f]{12}")


def list_documented_operations():
    """Return the label of each operation. It reads the file without schemathesis, which could skip one."""
    paths = json.loads(OPENAPI_PATH.read_text())["paths"]
    return [f"{method.upper()} {path}" for path, operations in paths.items() for method in operations]


def load_operations():
    def get_sort_key(operation):
        is_final = operation.label in _FINAL_OPERATIONS
        return _OPERATION_ORDER.index(operation.label if is_final else operation.method.upper())

    results = schemathesis.openapi.from_path(OPENAPI_PATH).get_all_operations()
    return sorted((result.ok() for result in results), key=get_sort_key)


def pin_destination(body, destination):
    """Return `body` with the test's endpoint and without a role, so that no generated value reaches another host."""
    if not isinstance(body, dict) or not isinstance(body.get("destination"), dict):
        return body
    fields = {name: value for name, value in body["destination"].items() if name not in ("roleArn", "role_arn")}
    return body | {"destination": fields | {"store": "minio", "endpoint": destination["endpoint"]}}


class RequestSender:
    """Replaces most generated ids and credentials with existing ones, because a generated id only reaches a 404."""

    def __init__(self, harness):
        self.account = account = harness.create_account(day_count=1).configure_delivery(table_names=["tenants"])
        account.add_documents([100, None])
        self.key, self.read_key = account.create_key(), account.create_read_key()
        self.revocable_key = account.create_read_key()
        job_id, run_id = account.start_job(), account.start_run()
        assert account.wait_for_job(job_id)["status"] == account.wait_for_run(run_id)["status"] == "succeeded"
        self.existing_ids = {"account": account.id, "job": job_id, "run": run_id, "key": self.key.id, "number": "1"}
        self.existing_ids |= {"share": self.read_key.get_path("/v1/delta-sharing/shares").json()["items"][0]["name"]}
        self.existing_ids |= {"schema": "main", "table": "tenants"}
        [manifest] = account.list_delivered_manifests()
        self.file_paths = [file["path"] for entry in (manifest, *manifest["tables"]) for file in entry["files"]]

    def send_request(self, case, use_generated):
        """Send `case`. Each call of `use_generated()` decides whether one generated value is kept."""
        existing_ids = self.existing_ids | ({"key": self.revocable_key.id} if "read-keys" in case.path else {})
        path_values = {
            name: value if use_generated() else existing_ids[name]
            for name, value in (case.path_parameters or {}).items()
        }
        path = case.operation.path.format(
            **{name: quote(str(path_values.get(name, "")), safe="%", errors="replace") for name in self.existing_ids}
        )
        query = {name: str(value).encode(errors="replace").decode() for name, value in (case.query or {}).items()}
        if not use_generated():
            query = self._replace_run_ids(query)
        options = {"params": query, "content": self._build_body(case, use_generated)}
        method, stack = case.operation.method.upper(), self.account.stack
        if not path.startswith("/v1/accounts/"):
            key = self.key if path.startswith("/v1/exports/") else self.read_key
            # The protocol's header, which docs/openapi.json does not describe.
            headers = {"delta-sharing-capabilities": "responseformat=delta"} if use_generated() else {}
            return stack.http.request(method, path, headers=key.headers | headers, **options)
        account_id, slash, subpath = path.removeprefix("/v1/accounts/").partition("/")
        if use_generated():
            headers = {name: str(value).strip() for name, value in (case.headers or {}).items() if "Offramp" in name}
            headers = {name: value for name, value in headers.items() if value.isascii() and value.isprintable()}
        else:
            headers = ADMIN.headers | {"Offramp-Delete-Account": account_id}
        return stack.manage(method, account_id, slash + subpath, actor=None, headers=headers, **options)

    def _replace_run_ids(self, values):
        """Return the dict `values` with the existing run's id in each cursor and token that begins with an id."""
        return {
            name: _RUN_ID_PATTERN.sub(self.existing_ids["run"], value) if isinstance(value, str) else value
            for name, value in values.items()
        }

    def _build_body(self, case, use_generated):
        if not case.operation.body:
            return None
        body, destination = case.body, self.account.build_destination()
        if case.operation.label.endswith("/warehouse") and not use_generated():
            # Every field is optional, so the simplest generated body is none at all.
            body = (body if isinstance(body, dict) else {}) | {"startDay": f"{get_noon_days_ago(2):%Y-%m-%d}"}
            body |= {"tables": TABLE_NAMES, "revision": None}
        if not isinstance(body, dict | list | str | int | float | None):
            return b"{not JSON"
        if isinstance(body, dict) and not use_generated():
            body = self._replace_run_ids(body)
        if isinstance(body, dict) and isinstance(body.get("files"), list) and not use_generated():
            addresses = [{"run": self.existing_ids["run"], "path": path} for path in self.file_paths]
            body = body | {"files": addresses + body["files"]}
        if isinstance(body, dict) and "appId" in body and not use_generated():
            body = body | {"userIds": ["7"]}
        if isinstance(body, dict) and isinstance(body.get("destination"), dict) and not use_generated():
            valid_fields = {name: value for name, value in destination.items() if name != "folder"}
            body = body | {"destination": body["destination"] | valid_fields, "secretAccessKey": names.SECRET_KEY}
        return json.dumps(pin_destination(body, destination), default=str).encode()


def check_operation(sender, operation, example_count):
    """Send up to `example_count` generated requests, and return the count of each response status."""
    status_counts = Counter()

    @settings(
        max_examples=example_count,
        deadline=None,
        database=None,
        derandomize=True,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy() | operation.as_strategy(GenerationMode.NEGATIVE), st.data())
    def assert_no_server_error(case, data):
        response = sender.send_request(case, lambda: data.draw(_RARELY_TRUE))
        status_counts[response.status_code] += 1
        assert response.status_code < 500, (response.request.url, response.request.content[:500], response.text)

    assert_no_server_error()
    return status_counts


@pytest.mark.parametrize("example_count", [1, pytest.param(50, marks=pytest.mark.long)])
def test_no_request_gets_a_server_error(fault_harness, example_count):
    sender = RequestSender(fault_harness)
    statuses_by_operation = {
        operation.label: check_operation(sender, operation, example_count) for operation in load_operations()
    }
    total_counts = sum(statuses_by_operation.values(), Counter())
    print(f"{len(statuses_by_operation)} operations:", dict(sorted(total_counts.items())))
    for label, statuses in statuses_by_operation.items():
        print(label, dict(sorted(statuses.items())))
    # Each operation's handler has been reached, and has accepted a request.
    accepted_labels = [label for label, statuses in statuses_by_operation.items() if min(statuses) < 400]
    assert sorted(accepted_labels) == sorted(list_documented_operations())
    fault_harness.wait_until_idle()
