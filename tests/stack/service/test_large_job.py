"""Jobs with two parts, run by the deployed workflow."""

import hashlib
import json
import random
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from threading import Barrier

import httpx
import psutil
import pytest
import requests

from offramp.common.timers import run_periodically
from tests.support.exports import FullExport, read_direct_download
from tests.support.polling import wait_until
from tests.support.programs import extract_with_unzip, read_member_sizes_with_java, require_program
from tests.support.service import HOST_ACTOR, JOBS_PATH, Account, ExportKeyClient, assert_success, get_error_code
from tests.support.stack import list_worker_processes

INVOICES_TABLE = "billing.invoices"
TIMEOUT_SECONDS = 60


def count_product_rows(export):
    """Return the manifest's row count without the service tables."""
    return sum(table["rows"] for table in export.manifest["tables"] if not table["name"].startswith("export_"))


def fetch_direct_download(key):
    return read_direct_download(key.get_path("/v1/exports/full.zip", follow_redirects=True).raise_for_status().content)


def wait_for_invoice_copy(account):
    """Wait until a worker has started to COPY the invoices of `account`."""
    query = "select 1 from pg_stat_activity where query ilike %s and datname = current_database()"
    with account.database.open_connection(autocommit=True) as connection:
        wait_until(
            lambda: connection.execute(query, [f"copy%invoices%{account.id}%"]).fetchall(), poll_interval_seconds=0.005
        )


def kill_workers(stack, function_name):
    for process in list_worker_processes(stack, function_name):
        with suppress(psutil.NoSuchProcess):
            process.kill()


@dataclass
class LargeDataset:
    account: Account
    key: ExportKeyClient
    invoice_ids: range


@pytest.fixture(scope="module")
def dataset(stack, stack_database):
    """An account with 300,001 rows, one more than the direct download's limit."""
    account = Account.create_account(stack, stack_database)
    key = account.create_key()
    invoice_ids = account.add_invoices(300_001 - count_product_rows(fetch_direct_download(key)))
    return LargeDataset(account, key, invoice_ids)


@dataclass
class InterruptedJob:
    job: dict
    export: FullExport
    transfer_count: int
    workflow_history: str


@pytest.fixture(scope="module")
def interrupted(stack, dataset):
    """A finished job whose workers were killed once, while amounts were transferred between its first and last rows."""
    account, transfer_count = dataset.account, 0
    with account.database.open_connection(autocommit=True) as connection:

        def transfer_amount():
            nonlocal transfer_count
            source_id, target_id = random.choice(dataset.invoice_ids[:1000]), random.choice(dataset.invoice_ids[-1000:])
            connection.execute(
                f"update {INVOICES_TABLE} set total = total + case when id = %s then -1.25 else 1.25 end "
                "where id in (%s, %s)",
                [source_id, source_id, target_id],
            )
            transfer_count += 1

        with run_periodically(transfer_amount, 0.01):
            job_id = assert_success(dataset.key.start_job(), 202)["id"]
            wait_for_invoice_copy(account)
            kill_workers(stack, "full_part")
            progress_after_kill = account.get_job(job_id)["progress"]
            job = account.wait_for_job(job_id)
    assert progress_after_kill["partsDone"] < progress_after_kill["partsTotal"] == 2
    history = stack.client("stepfunctions").get_execution_history(executionArn=stack.get_execution_arn("full", job_id))
    return InterruptedJob(job, account.download_job(job_id), transfer_count, str(history))


@pytest.mark.long
def test_direct_download_is_limited_to_300_000_rows(dataset):
    response = dataset.key.get_path("/v1/exports/full.zip")
    assert get_error_code(response) == (409, "FULL_EXPORT_TOO_LARGE")
    assert f"POST {JOBS_PATH}" in response.json()["error"]["message"]

    database, account_id = dataset.account.database, dataset.account.id
    database.execute_sql("delete from apps where tenant_id = %s", [account_id])
    try:
        export = fetch_direct_download(dataset.key)
    finally:
        database.execute_sql(
            "insert into apps select id, tenant_id, id, 'web' from sites where tenant_id = %s", [account_id]
        )
    assert (count_product_rows(export), export.manifest["parts"], export.manifest["consistent"]) == (300_000, [], True)
    assert export.files[f"csv/{INVOICES_TABLE}.csv"].count(b"\n") == len(dataset.invoice_ids) + 1


@pytest.mark.long
def test_export_is_consistent_despite_concurrent_updates_and_a_killed_worker(dataset, interrupted):
    invoices = interrupted.export.read_json_rows(INVOICES_TABLE)
    assert (interrupted.job["status"], interrupted.job["consistent"]) == ("succeeded", True)
    assert interrupted.export.manifest["consistent"] is True
    assert interrupted.transfer_count > 20
    assert sum(row["total"] for row in invoices) == 100 * len(dataset.invoice_ids)
    assert count_product_rows(interrupted.export) == 300_001


def test_job_lists_the_parts_of_its_manifest(dataset, interrupted):
    job = assert_success(dataset.key.get_path(f"{JOBS_PATH}/{interrupted.job['id']}"))
    manifest = assert_success(dataset.key.get_path(f"{JOBS_PATH}/{job['id']}/manifest.json"))
    assert job["parts"] == [{key: part[key] for key in part if key != "files"} for part in manifest["parts"]]
    assert job["progress"]["rowsDone"] == job["progress"]["rowsTotal"] > 300_001


def test_each_admin_receives_one_email_that_names_the_key(dataset, interrupted):
    account = dataset.account
    emails = [email for email in account.list_emails() if interrupted.job["id"] in email["BodyText"]]
    assert sorted(email["To"] for email in emails) == [[account.get_email_address(role)] for role in ("admin", "owner")]
    assert all('"Next provider"' in email["BodyText"] and "http" not in email["BodyText"] for email in emails)


def download_with_curl(url, headers):
    header = f"Authorization: {headers['Authorization']}"
    command = [require_program("curl"), "-fsSL", "--noproxy", "*", "-H", header, url]
    return subprocess.run(command, capture_output=True, check=True, timeout=TIMEOUT_SECONDS).stdout


def download_with_requests(url, headers):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(url, headers=headers, timeout=TIMEOUT_SECONDS).content


def download_with_httpx(url, headers):
    return httpx.get(url, headers=headers, follow_redirects=True, trust_env=False, timeout=TIMEOUT_SECONDS).content


def download_with_urllib(url, headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    link_request = urllib.request.Request(f"{url}?redirect=false", headers=headers)
    with opener.open(link_request, timeout=TIMEOUT_SECONDS) as response:
        link = json.load(response)
    with opener.open(link["url"], timeout=TIMEOUT_SECONDS) as response:
        return response.read()


@pytest.mark.parametrize(
    "download_url", [download_with_curl, download_with_requests, download_with_httpx, download_with_urllib]
)
def test_common_http_clients_download_a_part(stack, dataset, interrupted, download_url):
    content = download_url(f"{stack.url}{JOBS_PATH}/{interrupted.job['id']}/parts/2", dataset.key.headers)
    assert hashlib.sha256(content).hexdigest() == interrupted.job["parts"][1]["sha256"]


@pytest.fixture
def part_paths(stack, dataset, interrupted, tmp_path):
    for part in interrupted.job["parts"]:
        url = f"{stack.url}{JOBS_PATH}/{interrupted.job['id']}/parts/{part['number']}"
        (tmp_path / part["name"]).write_bytes(download_with_httpx(url, dataset.key.headers))
    return sorted(tmp_path.glob("*.zip"))


def test_unzip_reads_the_parts(interrupted, part_paths):
    assert extract_with_unzip(part_paths) == b"".join(interrupted.export.files.values())


def test_java_reads_the_parts_as_a_stream(interrupted, part_paths):
    expected_sizes = {name: len(content) for name, content in interrupted.export.files.items()}
    assert read_member_sizes_with_java(part_paths) == expected_sizes


def test_logs_and_workflow_history_contain_no_secret_link_or_row(stack, dataset, interrupted):
    assert_success(dataset.key.get_path(f"{JOBS_PATH}/{interrupted.job['id']}/parts/1?redirect=false"))
    logged_text = "\n".join([*stack.logs(), interrupted.workflow_history])
    assert interrupted.job["id"] in logged_text
    for sensitive_text in (dataset.key.secret, "X-Amz-Signature", dataset.account.get_email_address("admin")):
        assert sensitive_text not in logged_text


def test_job_starts_over_if_its_snapshot_holder_is_killed(stack, dataset):
    account = dataset.account
    job_id = account.start_job()
    wait_until(lambda: account.get_job(job_id)["status"] == "running", poll_interval_seconds=0)
    kill_workers(stack, "full_hold")
    job, export = account.wait_for_job(job_id), account.download_job(job_id)
    assert (job["status"], job["consistent"], export.manifest["consistent"]) == ("succeeded", True, True)
    assert sorted(row["id"] for row in export.read_json_rows(INVOICES_TABLE)) == list(dataset.invoice_ids)


def test_account_deletion_during_a_job_leaves_no_data(stack, dataset):
    account = dataset.account
    job_id = account.start_job()
    wait_for_invoice_copy(account)
    assert_success(account.send_request("DELETE", actor=HOST_ACTOR), 204)
    assert stack.wait_for(stack.get_execution_arn("full", job_id)) == "FAILED"
    wait_until(lambda: not account.list_object_keys())
    # Only PendingDeletion records (stored kind "leftover") remain. They make the reconciler delete the job's prefixes
    # again once no worker can still be running.
    assert all("leftover#" in record for record in account.list_records())
    assert get_error_code(dataset.key.get_path(f"{JOBS_PATH}/{job_id}")) == (401, "KEY_INVALID")


@pytest.mark.long
def test_twenty_concurrent_requests_start_one_job(stack_account):
    key, barrier = stack_account.create_key(), Barrier(20, timeout=TIMEOUT_SECONDS)

    def start_job_concurrently(_):
        barrier.wait()
        return key.start_job()

    def start_worker(_):
        barrier.wait()
        stack_account.stack.invoke_function("key_api", {"source": "aws.events"})

    with ThreadPoolExecutor(20) as pool, stack_account.database.open_connection() as connection:
        # Unlike in AWS, the workers share this machine's cores, so their imports alone can exceed a request's timeout.
        list(pool.map(start_worker, range(20)))
        connection.execute("lock table segments")  # Keeps the job active until the slowest request has returned.
        responses = list(pool.map(start_job_concurrently, range(20)))
    assert [response.text for response in responses if not response.is_success] == []
    assert sorted(response.status_code for response in responses) == [200] * 19 + [202]
    [job_id] = {response.json()["id"] for response in responses}
    assert stack_account.wait_for_job(job_id)["status"] == "succeeded"
