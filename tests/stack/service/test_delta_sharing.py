"""The Delta Sharing protocol, with the requests that the Spark and Power BI connectors send."""

import json

import pytest

from offramp.warehouse_export.delta_sharing import query as sharing_query
from tests.support import in_process as in_process_module
from tests.support.hosted_tables import ROWS_PER_FILE, publish_tables
from tests.support.service import assert_success, get_noon_days_ago

CAPABILITIES = "delta-sharing-capabilities"
LAMBDA_RESPONSE_LIMIT_BYTES = 6 * 2**20
SPARK_HEADERS = {"Accept-Encoding": "gzip,deflate", CAPABILITIES: "responseformat=parquet"}
SPARK_QUERY = {"predicateHints": [], "includeRefreshToken": True}


class SharingClient:
    def __init__(self, account):
        self.account, self.key = account, account.create_read_key()
        self.share = account.stack.context.catalog.product.name
        self.tables_path = f"/shares/{self.share}/schemas/main/tables"
        account.configure_warehouse(get_noon_days_ago(1))

    def publish_tables(self, file_counts_by_table, **options):
        publish_tables(self.account, self.account.complete_runs()[-1]["id"], file_counts_by_table, **options)

    def send_request(self, method, path, headers=None, **options):
        headers = {"Accept-Encoding": "identity", **self.key.headers, **(headers or {})}
        return self.account.stack.http.request(method, self.key.profile["endpoint"] + path, headers=headers, **options)

    def list_items(self, path, **parameters):
        return assert_success(self.send_request("GET", path, params=parameters))

    def query_table(self, body, headers=None, table="users"):
        return self.send_request("POST", f"{self.tables_path}/{table}/query", headers, json=body)


@pytest.fixture
def client(account):
    return SharingClient(account)


def parse_actions(response):
    """Return the body of each line of `response`, by the name of its action."""
    assert response.status_code == 200, response.text
    assert response.headers["Content-Type"] == "application/x-ndjson; charset=utf-8"
    actions = [next(iter(json.loads(line).items())) for line in response.text.splitlines()]
    assert [name for name, _ in actions[:2]] == ["protocol", "metaData"]
    assert "endStreamAction" not in dict(actions[:-1])
    return dict(actions) | {"file": [body for name, body in actions if name == "file"]}


def get_protocol_error(response):
    return response.status_code, response.json()["errorCode"], response.json()["message"]


def query_pages(client, max_files, after_each_page=lambda: None):
    pages, body = [], SPARK_QUERY | {"maxFiles": max_files}
    while body:
        pages.append(parse_actions(client.query_table(body, SPARK_HEADERS)))
        page_token = pages[-1]["endStreamAction"].get("nextPageToken")
        body = page_token and {"predicateHints": [], "maxFiles": max_files, "pageToken": page_token}
        after_each_page()
    return pages


def test_power_bi_navigates_to_a_table_and_reads_it(client):
    client.publish_tables({"users": 3, "billing.invoices": 0}, version=7)
    assert client.list_items("/shares") == {"items": [{"name": client.share}]}
    assert client.list_items(f"/shares/{client.share}/schemas") == {"items": [{"name": "main", "share": client.share}]}
    assert client.list_items(client.tables_path) == {
        "items": [{"name": name, "schema": "main", "share": client.share} for name in ("billing_invoices", "users")]
    }
    headers = {CAPABILITIES: "responseformat=parquet,delta;readerfeatures=deletionvectors,columnmapping"}
    response = client.send_request("GET", f"{client.tables_path}/users/metadata", headers)
    assert (response.headers["Delta-Table-Version"], response.headers[CAPABILITIES]) == ("7", "responseformat=parquet")
    metadata = parse_actions(response)
    assert (metadata["protocol"], metadata["file"]) == ({"minReaderVersion": 1}, [])
    assert json.loads(metadata["metaData"]["schemaString"])["fields"][0]["nullable"] is True

    # The connector takes every line after the second for a file.
    actions = parse_actions(client.query_table({"limitHint": 1_000_000}))
    assert actions.keys() == {"protocol", "metaData", "file"} and actions["metaData"]["partitionColumns"] == []
    assert [file["partitionValues"] for file in actions["file"]] == [{}] * 3
    assert sum(file["size"] for file in actions["file"]) == metadata["metaData"]["size"]
    assert parse_actions(client.query_table({"limitHint": 1_000_000}, table="billing_invoices"))["file"] == []
    details = client.account.get_audit_log()[-2]["details"]
    assert (details["table"], details["version"], details["files"]) == ("users", 7, 3)


def test_spark_keeps_its_version_across_pages_and_when_it_renews_links(client):
    client.publish_tables({"users": 3})
    first_page = client.list_items(f"/shares/{client.share.upper()}/all-tables", maxResults=0)
    assert first_page["items"] == []
    assert len(client.list_items(client.tables_path, pageToken=first_page["nextPageToken"])["items"]) == 1
    for method, suffix in (("GET", "/version"), ("HEAD", "")):
        response = client.send_request(method, f"{client.tables_path}/USERS{suffix}")
        assert (response.status_code, response.headers["Delta-Table-Version"], response.text) == (200, "1", "")
    actions = parse_actions(client.query_table(SPARK_QUERY, SPARK_HEADERS))
    file_ids, end_action = [file["id"] for file in actions["file"]], actions["endStreamAction"]
    remaining_seconds = end_action["minUrlExpirationTimestamp"] / 1000 - client.account.stack.clock().timestamp()
    assert 1800 < remaining_seconds <= 3600 and "X-Amz-Expires=3600&" in actions["file"][0]["url"]
    assert {file["expirationTimestamp"] for file in actions["file"]} == {end_action["minUrlExpirationTimestamp"]}

    pages = query_pages(client, 2, lambda: client.publish_tables({"users": 1}, version=2))
    assert [[file["id"] for file in page["file"]] for page in pages] == [file_ids[:2], file_ids[2:]]
    assert pages[0]["metaData"] == pages[1]["metaData"]
    refresh_query = SPARK_QUERY | {"refreshToken": end_action["refreshToken"]}
    assert [file["id"] for file in parse_actions(client.query_table(refresh_query))["file"]] == file_ids
    assert client.query_table(SPARK_QUERY).headers["Delta-Table-Version"] == "2"

    client.account.update_row(plan="free")
    assert get_protocol_error(client.query_table(refresh_query))[:2] == (403, "PLAN_EXCLUDED")


def test_token_of_another_account_opens_nothing(client, create_account):
    client.publish_tables({"users": 1})
    token = parse_actions(client.query_table(SPARK_QUERY))["endStreamAction"]["refreshToken"]
    other_client = SharingClient(create_account())
    for name in ("refreshToken", "pageToken"):
        assert get_protocol_error(other_client.query_table({name: token}))[:2] == (404, "NOT_FOUND")


def test_hints_capabilities_and_errors(client):
    client.publish_tables({"users": 3}, version=7)
    for body, expected_file_count in (
        ({"limitHint": 0}, 0),
        ({"limitHint": ROWS_PER_FILE, "predicateHints": []}, 1),
        ({"limitHint": ROWS_PER_FILE + 1}, 2),
        ({"limitHint": 1, "predicateHints": ["id > 25"]}, 3),
        ({"limitHint": 1, "jsonPredicateHints": '{"op":"isNull"}'}, 3),
        ({"version": 7, "timestamp": None, "pageToken": "", "unknownKey": 1}, 3),
    ):
        assert len(parse_actions(client.query_table(body))["file"]) == expected_file_count, body

    response = client.query_table({}, {CAPABILITIES: "responseFormat=delta; includeEndStreamAction=true"})
    assert response.headers[CAPABILITIES] == "responseformat=delta;includeendstreamaction=true"
    actions = parse_actions(response)
    assert "deltaProtocol" in actions["protocol"] and "endStreamAction" in actions
    assert actions["file"][0]["deltaSingleAction"]["add"]["path"].startswith("http")
    assert "Content-Encoding" not in client.query_table({}, {"Accept-Encoding": "br, gzip;q=0"}).headers

    history_responses = [
        *map(client.query_table, ({"version": 6}, {"timestamp": "2026-10-18T00:00:00Z"}, {"startingVersion": 7})),
        *(
            client.send_request("GET", f"{client.tables_path}/users/{suffix}")
            for suffix in ("metadata?version=6", "version?startingTimestamp=2026-10-18", "changes?startingVersion=0")
        ),
    ]
    for status, _, message in map(get_protocol_error, history_responses):
        assert status == 400 and "current version" in message
    assert "The shared tables are: users." in get_protocol_error(client.query_table({}, table="apps"))[2]
    assert get_protocol_error(client.send_request("GET", "/shares/other/schemas"))[:2] == (404, "NOT_FOUND")
    assert get_protocol_error(client.query_table({"pageToken": "x"}))[:2] == (400, "INVALID_REQUEST")
    assert get_protocol_error(client.query_table({}, {"Authorization": "Bearer x"}))[:2] == (401, "KEY_INVALID")


@pytest.mark.long
def test_table_of_5000_files_fits_a_lambda_response(in_process, client, monkeypatch):
    client.publish_tables({"users": 5000})
    # A Lambda role's session token is part of every link.
    session_token = "".join(f"{index:x}+Token" for index in range(140))
    credentials = in_process.aws_clients.get_credentials()._replace(token=session_token)
    monkeypatch.setattr(in_process.aws_clients, "get_credentials", lambda: credentials)
    response_sizes, handler = [], in_process_module._import_handler("read_api")

    def measure_response(*arguments):
        response = handler(*arguments)
        response_sizes.append(len(json.dumps(response)))
        return response

    monkeypatch.setattr("offramp_functions.read_api.handler", measure_response)

    files = parse_actions(client.query_table({}, {"Accept-Encoding": "gzip, deflate"}))["file"]
    assert len({file["id"] for file in files}) == 5000 and len(files[0]["url"]) > 1600
    pages = query_pages(client, 100_000)
    assert len(pages) > 1 and [file["id"] for page in pages for file in page["file"]] == [file["id"] for file in files]
    assert parse_actions(client.query_table({"maxFiles": 100_000}))["endStreamAction"]["nextPageToken"]
    print(f"link length {len(files[0]['url'])}, response sizes {response_sizes}")
    assert max(response_sizes) < LAMBDA_RESPONSE_LIMIT_BYTES

    entry_count = len(client.account.get_audit_log())
    status, _, message = get_protocol_error(client.query_table(SPARK_QUERY))
    assert status == 400 and "5,000 files" in message and "Accept-Encoding: gzip" in message
    monkeypatch.setattr(sharing_query, "MAX_GZIP_BYTES", 100_000)
    assert "send maxFiles" in get_protocol_error(client.query_table(SPARK_QUERY, SPARK_HEADERS))[2]
    assert len(client.account.get_audit_log()) == entry_count
