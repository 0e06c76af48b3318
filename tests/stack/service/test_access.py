"""The HTTP status of every route for every kind of caller."""

import re
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from offramp_cli.local.stack import ADMIN, Actor
from offramp_functions.api.openapi import build_openapi_document
from tests.support.in_process import start_in_process_stack
from tests.support.service import (
    HOST_ACTOR,
    JOBS_PATH,
    Account,
    KeyClient,
    assert_success,
    get_error_code,
    get_noon_days_ago,
)
from tests.support.stores import run_fake_store

# Each column is a caller. In "free", "day29", "day31" and "us", a valid key or an admin calls an account on the free
# plan, closed 29 or 31 days ago, or in another region. "other" belongs to another account; "nobody" has no actor.
# "rejected" stands for each of REJECTED_KEYS: "kind" is a valid key of the other kind, and "deleted" is a key of an
# account that the host has deleted.
KEY_ROUTES = """
                                      rejected valid free day29 day31 us  other
POST /full-jobs                       401      202   202  202   403   403 202
GET  /full-jobs/{job}                 401      200   200  200   403   403 404
GET  /full-jobs/{job}/parts/{number}  401      302   302  302   403   403 404
GET  /full-jobs/{job}/manifest.json   401      200   200  200   403   403 404
GET  /full.zip                        401      302   302  302   403   403 302
"""
# In "deselected" the account no longer has the table, and in "removed" no export.
HOSTED_COPY_ROUTES = """
                                  rejected valid free day29 day31 us  other deselected removed
GET  /runs                        401      200   200  200   403   403 200   200        200
GET  /runs/{run}/manifest.json    401      200   200  200   403   403 404   200        200
GET  /runs/{run}/files            401      200   200  200   403   403 404   200        200
POST /links                       401      200   200  200   403   403 200   200        200
"""
# `*` is /{share}/schemas/{schema}/tables.
SHARING_ROUTES = """
                                  rejected valid free day29 day31 us  other deselected removed
GET                               401      200   200  200   403   403 200   200        200
GET  /{share}                     401      200   200  200   403   403 200   200        200
GET  /{share}/schemas             401      200   200  200   403   403 200   200        200
GET  /{share}/all-tables          401      200   403  403   403   403 200   200        200
GET  *                            401      200   403  403   403   403 200   200        200
HEAD */{table}                    401      200   403  403   403   403 404   404        404
GET  */{table}/version            401      200   403  403   403   403 404   404        404
GET  */{table}/metadata           401      200   403  403   403   403 404   404        404
POST */{table}/query              401      200   403  403   403   403 404   404        404
""".replace("*", "/{share}/schemas/{schema}/tables")
REJECTED_KEYS = ("none", "malformed", "unknown", "expired", "revoked", "signed", "kind", "deleted")
QUICK_CALLERS = ("valid", "revoked", "kind", "other", "deselected")
HOST_ROUTES = """
                                            unsigned nobody member reader manager token host admin day29 day31 us  other
GET    /full.zip                            403      400    403    403    403     403   403  302   302   403   403 302
POST   /full-jobs                           403      400    403    403    403     403   403  202   202   403   403 202
GET    /full-jobs                           403      400    403    403    403     403   200  200   200   200   200 200
GET    /full-jobs/{job}                     403      400    403    403    403     403   200  200   200   200   200 404
DELETE /full-jobs/{job}                     403      400    403    403    403     403   200  200   200   200   200 404
GET    /full-jobs/{job}/parts/{number}      403      400    403    403    403     403   403  302   302   403   403 404
GET    /full-jobs/{job}/manifest.json       403      400    403    403    403     403   403  200   200   403   403 404
POST   /export-keys                         403      400    403    403    403     403   403  201   201   403   403 201
GET    /export-keys                         403      400    403    403    403     403   200  200   200   200   200 200
DELETE /export-keys/{key}                   403      400    403    403    403     403   200  200   200   200   200 404
GET    /warehouse                           403      400    403    200    200     200   403  200   200   200   403 200
PUT    /warehouse                           403      400    403    403    200     403   403  200   200   200   403 200
DELETE /warehouse                           403      400    403    403    204     403   403  204   204   204   204 204
POST   /warehouse/connection-test           403      400    403    403    200     403   403  200   200   200   403 400
POST   /warehouse/read-keys                 403      400    403    403    201     403   403  201   201   403   403 201
GET    /warehouse/read-keys                 403      400    403    403    200     403   200  200   200   200   200 200
DELETE /warehouse/read-keys/{key}           403      400    403    403    200     403   200  200   200   200   200 404
GET    /warehouse/recipes                   403      400    403    200    200     200   403  200   200   200   200 404
POST   /warehouse/runs                      403      400    403    403    202     403   403  202   403   403   403 404
GET    /warehouse/runs                      403      400    403    200    200     200   403  200   200   200   200 200
GET    /warehouse/runs/{run}                403      400    403    200    200     200   403  200   200   200   200 404
GET    /warehouse/runs/{run}/files          403      400    403    200    200     200   403  200   200   403   403 404
GET    /warehouse/runs/{run}/files/{number} 403      400    403    302    302     302   403  302   302   403   403 404
GET    /warehouse/runs/{run}/manifest.json  403      400    403    200    200     200   403  200   200   403   403 404
POST   /erasures                            403      400    202    202    202     202   202  202   202   202   403 202
POST   /portal-links                        403      400    403    201    201     403   403  201   201   201   403 201
DELETE /portal-links                        403      400    403    403    403     403   204  204   204   204   204 204
GET    /audit-log                           403      400    403    403    403     403   200  200   200   200   200 200
PUT    /closure                             403      400    403    403    403     403   204  204   204   204   403 204
DELETE /closure                             403      400    403    403    403     403   204  204   204   204   204 204
DELETE                                      403      400    403    403    403     403   204  204   204   204   204 204
"""
ACTORS = {
    "nobody": None,
    "member": Actor(role="member"),
    "reader": Actor(role="member", permissions=("data.export",)),
    "manager": Actor(role="member", permissions=("warehouse.manage",)),
    "token": Actor(kind="api_token", role="owner", permissions=("warehouse.manage", "data.export")),
    "host": HOST_ACTOR,
}


def parse_status_table(table):
    """Return {caller: {route: expected status}}."""
    callers, *rows = (line.split() for line in table.strip().splitlines())
    statuses_by_route = {" ".join(row[: -len(callers)]): row[-len(callers) :] for row in rows}
    return {
        caller: {route: int(statuses[index]) for route, statuses in statuses_by_route.items()}
        for index, caller in enumerate(callers)
    }


# For each path prefix, the kind of key that it accepts and the expected statuses.
KEY_ROUTES_BY_PREFIX = {
    "/v1/exports": ("export", parse_status_table(KEY_ROUTES)),
    "/v1/warehouse": ("read", parse_status_table(HOSTED_COPY_ROUTES)),
    "/v1/delta-sharing/shares": ("read", parse_status_table(SHARING_ROUTES)),
}
EXPECTED_HOST_STATUSES = parse_status_table(HOST_ROUTES)


def build_account_columns(caller):
    """Return the column values that the account's row has in the scenario `caller`."""
    now = datetime.now(UTC)
    overrides_by_caller = {
        "free": {"plan": "free"},
        "us": {"data_region": "us"},
        "day29": {"closed_at": now - timedelta(days=29)},
        "day31": {"closed_at": now - timedelta(days=31)},
    }
    return {"plan": "pro", "data_region": "eu", "closed_at": None} | overrides_by_caller.get(caller, {})


@dataclass
class AccessFixture:
    """An account with keys, a finished job and a finished run. Its state is restored after each write request."""

    account: Account
    other_account: Account
    keys: dict  # by kind, then by caller
    path_parameters: dict
    bodies_by_route: dict

    def __post_init__(self):
        self.stack = self.account.stack
        self._initial_items = self._scan_tables()
        self._initial_objects = {key: self.stack.context.objects.get_object(key) for key in self.stack.objects()}

    def collect_statuses(self, caller, routes, send_request, *, restore=True):
        """Call `send_request(method, path, body)` for each of `routes`, and return {route: status}."""
        self.account.update_row(**build_account_columns(caller))
        statuses = {}
        for route in routes:
            method, _, path = route.partition(" ")
            key_id = self.keys["read" if "read-keys" in path else "export"]["valid"].id
            path = path.format(key=key_id, **self.path_parameters)
            response = send_request(method, path, self.bodies_by_route.get(route))
            statuses[route] = response.status_code
            if response.is_error:
                get_error_code(response)  # Asserts the format of the body.
            elif restore and method != "GET":
                self._restore_state()
        return statuses

    @contextmanager
    def change_export(self, caller):
        """Change the warehouse export as the scenario `caller` requires, until the block exits."""
        self.account.update_row(**build_account_columns("valid"))
        if caller == "deselected":
            settings = {"startDay": self.account.get_warehouse()["startDay"], "tables": []}
            assert_success(self.account.send_request("PUT", "/warehouse", json=settings))
        elif caller == "removed":
            assert_success(self.account.send_request("DELETE", "/warehouse"))
        try:
            yield
        finally:
            if caller in ("deselected", "removed"):
                self._restore_state()

    def _scan_tables(self):
        dynamodb = self.stack.client("dynamodb")
        table_names = (self.stack.records_table, self.stack.transient_table)
        return [(name, item) for name in table_names for item in dynamodb.scan(TableName=name)["Items"]]

    def _restore_state(self):
        dynamodb, current_items = self.stack.client("dynamodb"), self._scan_tables()
        for table_name, item in current_items:
            if (table_name, item) not in self._initial_items:
                dynamodb.delete_item(TableName=table_name, Key={"pk": item["pk"], "sk": item["sk"]})
        for table_name, item in self._initial_items:
            if (table_name, item) not in current_items:
                dynamodb.put_item(TableName=table_name, Item=item)
        for key in self._initial_objects.keys() - set(self.stack.objects()):
            self.stack.context.objects.put_object(key, self._initial_objects[key])


@pytest.fixture(scope="module")
def access(stack, stack_database):
    with (
        start_in_process_stack(stack, stack_database.reader_dsn, stack_database.catalog) as in_process,
        run_fake_store() as store,
    ):
        account, other_account, deleted_account = (Account.create_account(in_process, stack_database) for _ in range(3))
        keys = {}
        for kind, create_key, path in (
            ("export", Account.create_key, "/export-keys"),
            ("read", Account.create_read_key, "/warehouse/read-keys"),
        ):
            in_process.clock.advance_time(days=-2)
            keys[kind] = {"expired": create_key(account, validDays=1)}
            in_process.clock.advance_time(days=2)
            owners = {"valid": account, "revoked": account, "other": other_account, "deleted": deleted_account}
            keys[kind] |= {caller: create_key(owner) for caller, owner in owners.items()}
            assert_success(account.send_request("DELETE", f"{path}/{keys[kind]['revoked'].id}"))
        keys["export"]["kind"], keys["read"]["kind"] = keys["read"]["valid"], keys["export"]["valid"]
        assert_success(deleted_account.send_request("DELETE"))
        yesterday = get_noon_days_ago(1)
        account.add_event(yesterday)
        account.configure_warehouse(
            yesterday, destination=store.build_destination(), secretAccessKey="secret", tables=["users"]
        )
        job = account.wait_for_job(account.start_job())
        [run] = account.complete_runs()
        yield AccessFixture(
            account,
            other_account,
            keys,
            path_parameters={
                "job": job["id"],
                "run": run["id"],
                "number": 1,
                "share": in_process.context.catalog.product.name,
                "schema": "main",
                "table": "users",
            },
            bodies_by_route={
                "POST /export-keys": {"name": "Another"},
                "POST /warehouse/read-keys": {"name": "Another"},
                "POST /links": {"files": [{"run": run["id"], "path": f"runs/{run['id']}.json"}]},
                "PUT /warehouse": {"startDay": f"{yesterday:%Y-%m-%d}"},
                "POST /erasures": {"appId": "web", "ids": ["someone"]},
            },
        )


def test_status_tables_cover_every_route():
    paths = build_openapi_document()["paths"]
    api_routes = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    routes_by_prefix = {prefix: statuses["valid"] for prefix, (_, statuses) in KEY_ROUTES_BY_PREFIX.items()}
    routes_by_prefix["/v1/accounts/{account}"] = EXPECTED_HOST_STATUSES["admin"]
    tested_routes = {
        f"{method} {prefix}{path}"
        for prefix, routes in routes_by_prefix.items()
        for method, _, path in (route.partition(" ") for route in routes)
    }
    assert tested_routes == api_routes


@pytest.mark.parametrize(
    ("prefix", "caller"),
    [
        pytest.param(prefix, caller, marks=[pytest.mark.long] if kind == "read" and caller not in QUICK_CALLERS else [])
        for prefix, (kind, statuses) in KEY_ROUTES_BY_PREFIX.items()
        for column in statuses
        for caller in (REJECTED_KEYS if column == "rejected" else [column])
    ],
)
def test_key_route_statuses(access, prefix, caller):
    kind, statuses_by_caller = KEY_ROUTES_BY_PREFIX[prefix]
    keys = access.keys[kind]
    headers = {
        "none": {},
        "malformed": {"Authorization": keys["valid"].secret[:-1]},
        "unknown": {"Authorization": f"Bearer {keys['valid'].secret[:3]}{'0' * 64}"},
        "signed": {"Authorization": "AWS4-HMAC-SHA256 Credential=host", **ADMIN.headers},
    }.get(caller, keys.get(caller, keys["valid"]).headers)

    def send_request(method, path, body):
        return access.stack.http.request(method, prefix + path, headers=headers, json=body)

    expected_statuses = statuses_by_caller["rejected" if caller in REJECTED_KEYS else caller]
    with access.change_export(caller):
        assert (
            access.collect_statuses(caller, expected_statuses, send_request, restore=kind == "export")
            == expected_statuses
        )


@pytest.mark.parametrize(
    ("caller", "expected_datasets"),
    [
        ("valid", {"events", "tables"}),
        *((caller, {"events"}) for caller in ("free", "day29", "deselected", "removed")),
        ("other", set()),
    ],
)
def test_files_that_a_read_key_gets_links_to(access, caller, expected_datasets):
    """These routes answer 200 in each of these scenarios, so the status does not show what they withhold."""
    keys, run_id = access.keys["read"], access.path_parameters["run"]
    files_path = f"/v1/warehouse/runs/{run_id}/files"
    access.account.update_row(**build_account_columns("valid"))
    paths = [file["path"] for file in assert_success(keys["valid"].get_path(files_path))["files"]]
    key = keys.get(caller, keys["valid"])
    with access.change_export(caller):
        access.account.update_row(**build_account_columns(caller))
        results = assert_success(key.request_links(*((run_id, path) for path in paths)))["files"]
        listed_files = key.get_path(files_path).json().get("files", [])
        table_names = [table["name"] for table in key.describe_hosted_copy()["tables"]]
    for files in (results, listed_files):
        assert {file["path"].partition("/")[0] for file in files if file["url"]} == expected_datasets
    assert table_names == (["users"] if "tables" in expected_datasets else [])


@pytest.mark.parametrize(
    ("caller", "key_kind"), [("unsigned", "read"), *((caller, "export") for caller in EXPECTED_HOST_STATUSES)]
)
def test_host_route_statuses(access, caller, key_kind):
    account = access.other_account if caller == "other" else access.account

    def send_request(method, path, body):
        if caller == "unsigned":
            headers = ADMIN.headers | access.keys[key_kind]["valid"].headers
            return access.stack.http.request(method, f"/v1/accounts/{account.id}{path}", headers=headers, json=body)
        return account.send_request(method, path, actor=ACTORS.get(caller, ADMIN), json=body)

    expected_statuses = EXPECTED_HOST_STATUSES[caller]
    assert access.collect_statuses(caller, expected_statuses, send_request) == expected_statuses


@pytest.mark.parametrize(("kind", "path"), [("export", f"{JOBS_PATH}/none"), ("read", "/v1/warehouse/runs")])
def test_each_key_rejection_has_a_distinct_error_code(access, kind, path):
    keys = {**access.keys[kind], "unknown": KeyClient(access.stack, "", "xk_short")}
    codes = {name: get_error_code(keys[name].get_path(path))[1] for name in ("expired", "revoked", "unknown")}
    assert codes == {"expired": "KEY_EXPIRED", "revoked": "KEY_REVOKED", "unknown": "KEY_INVALID"}
    assert f"accepts {kind} keys" in keys["kind"].get_path(path).json()["error"]["message"]
    response = access.stack.http.get(path)
    assert (get_error_code(response), response.headers["WWW-Authenticate"]) == ((401, "KEY_MISSING"), "Bearer")


def test_gateway_rejects_unsigned_requests_to_host_routes(stack, stack_account):
    key = stack_account.create_key()
    for route in EXPECTED_HOST_STATUSES["admin"]:
        method, _, path = route.partition(" ")
        url = f"/v1/accounts/{stack_account.id}{re.sub('{.*?}', '1', path)}"
        for headers in (ADMIN.headers, ADMIN.headers | key.headers):
            assert stack.http.request(method, url, headers=headers).status_code == 403, route


def test_revocation_applies_to_the_next_request(stack_account):
    key = stack_account.create_key()
    assert get_error_code(key.get_path(f"{JOBS_PATH}/none")) == (404, "NOT_FOUND")
    assert_success(stack_account.send_request("DELETE", f"/export-keys/{key.id}"))
    assert get_error_code(key.get_path(f"{JOBS_PATH}/none")) == (401, "KEY_REVOKED")
