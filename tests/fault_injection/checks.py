"""The invariants of an account's exports and of the service's bucket, which must hold after any faults."""

import hashlib
import json
from collections import Counter
from datetime import UTC, datetime, timedelta

from offramp.common.clock import to_epoch_ms
from offramp.engine.full.attempts import MAX_ATTEMPTS
from offramp.engine.warehouse.ledger import Ledger
from offramp.executions.models import Job
from tests.fault_injection.leak_checks import check_no_other_account
from tests.fault_injection.product import OPENING_BALANCE
from tests.fault_injection.traffic import LATE_COMMIT_PREFIX
from tests.support.attachments import read_attachments
from tests.support.exports import read_file_rows, read_ndjson_rows
from tests.support.service import assert_success


def request_job(account):
    """Request a full export, and check that the job is not older than an erasure that was reported before."""
    earlier_times = list(account.erasure_start_times)
    job = assert_success(account.send_request("POST", "/full-jobs"))
    assert all(started_at < datetime.fromisoformat(job["createdAt"]) for started_at in earlier_times), job


def get_attempt_number(account, job):
    return account.harness.records.get_record(Job, account.id, job["id"]).attempt_number


def check_full_export(account, job):
    """Check the export of `job`, and return it.

    A consistent export equals one past state exactly. Any other is from the job's last attempt, and contains each
    unchanged row once.
    """
    assert job["status"] == "succeeded", job
    export = account.download_job(job["id"])
    check_no_other_account(account, export.files)
    file_hashes = {
        document_id: None if content == "missing" else hashlib.sha256(content).hexdigest()
        for document_id, content in read_attachments(export).items()
    }
    assert file_hashes == account.document_hashes
    assert export.manifest["consistent"] is job["consistent"]
    assert job["consistent"] or get_attempt_number(account, job) == MAX_ATTEMPTS
    transfers = account.database.query_rows(
        "select version, source, target, amount from transfers where tenant_id = %s order by 1", [account.id]
    )
    [tenant] = export.read_json_rows("tenants")
    exported_transfers = sorted(tuple(row.values()) for row in export.read_json_rows("transfers"))
    wallets = sorted((row["id"], row["balance"]) for row in export.read_json_rows("wallets"))
    # Transfers only add rows and change balances, so no row may be missing or duplicated, even across snapshots.
    assert [wallet for wallet, _ in wallets] == list(range(1, account.wallet_count + 1))
    assert exported_transfers == transfers[: len(exported_transfers)]
    assert len(exported_transfers) >= tenant["version"]

    exported_deltas = {wallet: balance - OPENING_BALANCE for wallet, balance in wallets if balance != OPENING_BALANCE}
    deltas, historical_deltas = Counter(), set()
    for version, source, target, amount in transfers:
        if job["consistent"] and version > tenant["version"]:
            break
        deltas.update({source: -amount, target: amount})
        historical_deltas |= {(source, deltas[source]), (target, deltas[target])}
    if job["consistent"]:
        assert len(exported_transfers) == tenant["version"]
        assert exported_deltas == {wallet: delta for wallet, delta in deltas.items() if delta}
    assert exported_deltas.items() <= historical_deltas

    events, created_at = export.read_json_rows("events"), datetime.fromisoformat(job["createdAt"])
    assert {row["app_id"] for row in events} <= {account.id}
    assert len({row["id"] for row in events}) == len(events)
    erased_ids = {visitor_id for visitor_id, reported_at in account.erasure_times.items() if reported_at < created_at}
    assert not erased_ids & {row["visitor_id"] for row in events}
    return export


def check_warehouse(account):
    """Check that loading the customer's bucket, or the hosted files, yields the source's events.

    The source must not have changed during the last run.
    """
    runs = [run for run in account.list_runs() if run["status"] == "succeeded"]
    source_events, deliveries = query_exportable_events(account), account.list_deliveries()
    bucket_files, hosted_files = dict(deliveries), read_hosted_files(account)
    check_no_other_account(account, bucket_files)
    check_no_other_account(account, hosted_files)
    _check_delivery_order(deliveries)
    assert load_events(bucket_files) == source_events, "all files in the bucket"
    assert load_events(select_listed_files(bucket_files)) == source_events, "the files in the bucket's manifests"
    assert load_events(select_listed_files(hosted_files)) == source_events, "the hosted files"
    assert {f"runs/{run['id']}.json" for run in runs} <= bucket_files.keys()


def check_hourly_run(account):
    """Fire the hourly trigger, and check that the bucket then has every event that did not commit late."""
    now = datetime.now(UTC)
    account.database.add_event(account.id, f"current-{now:%H%M%S}", ts=now, received_at=now)
    account.stack.fire_hourly(account.generate_hourly_schedule_time())
    account.harness.wait_for_executions()
    missing_events = query_exportable_events(account) - load_events(
        select_listed_files(dict(account.list_deliveries()))
    )
    assert not [event for event in missing_events if not event[2].startswith(LATE_COMMIT_PREFIX)]


def query_exportable_events(account):
    """Return the source's events, as `load_events` does. Those of today count only for an hourly export."""
    is_hourly = account.get_warehouse()["frequency"] == "hourly"
    return set(
        account.database.query_rows(
            "select app_id, id::text, visitor_id, floor(extract(epoch from ts) * 1000)::bigint from events "
            "where app_id = %s and (%s or ts < current_date)",
            [account.id, is_hourly],
        )
    )


def check_mail(account):
    """Check that the admins were notified of each successful job that an export key started.

    A mail can arrive twice if its sender was interrupted.
    """
    account.harness.run_reconciler(clock_offset=timedelta(minutes=10))
    mail_text = str(account.list_emails())
    for job in account.list_jobs():
        if job["startedBy"]["kind"] == "export_key":
            assert (job["id"] in mail_text) == (job["status"] == "succeeded"), job


def check_retention(harness, accounts):
    """Run the reconciler past each retention period in turn, and check what remains. This deletes the exports."""
    account_prefixes = tuple(f"account={account.id}/" for account in accounts)

    def list_remaining_keys(retention_class):
        prefix = f"{retention_class}/"
        return [key for key in harness.stack.objects(prefix) if key.removeprefix(prefix).startswith(account_prefixes)]

    failed_ids = [
        execution["id"]
        for account in accounts
        for execution in (*account.list_jobs(), *account.list_runs())
        if execution["status"] == "failed"
    ]
    harness.run_reconciler(clock_offset=timedelta(minutes=30))
    assert not [key for key in harness.stack.objects() if any(failed_id in key for failed_id in failed_ids)]
    harness.run_reconciler(clock_offset=timedelta(days=7))
    assert not list_remaining_keys("full")
    assert not harness.stack.objects("work/daily/")
    harness.run_reconciler(clock_offset=timedelta(days=30))
    assert not list_remaining_keys("warehouse") + list_remaining_keys("work")
    configured_ids = [account.id for account in accounts if account.get_warehouse()["state"] != "not_set_up"]
    ledger_keys = [key for key in list_remaining_keys("ledgers") if not key.endswith(".fingerprints")]
    assert [key.split("/")[1].removeprefix("account=") for key in ledger_keys] == sorted(configured_ids)
    segment_keys = [segment_key for key in ledger_keys for segment_key in _list_segment_keys(harness.stack, key)]
    assert list_remaining_keys("ledgers") == sorted(ledger_keys + segment_keys)


def _list_segment_keys(stack, ledger_key):
    """Return the key of each fingerprint segment that the ledger at `ledger_key` refers to."""
    ledger = Ledger.from_bytes(stack.client("s3").get_object(Bucket=stack.bucket, Key=ledger_key)["Body"].read())
    account_prefix = "/".join(ledger_key.split("/")[:2])
    return {f"{account_prefix}/{name}" for name in ledger.segment_names.values()}


def _check_delivery_order(deliveries):
    """Check that a manifest follows its files, that those never change again, and that no erased event follows its
    erasure notice.
    """
    latest_hashes, listed_hashes, erased_ids = {}, {}, set()
    for path, content in deliveries:
        latest_hashes[path] = content_hash = hashlib.sha256(content).hexdigest()
        assert listed_hashes.get(path, content_hash) == content_hash, f"{path} changed after a manifest listed it"
        if path.startswith("runs/"):
            for file in json.loads(content)["files"]:
                assert latest_hashes.get(file["path"]) == file["sha256"], f"{path} has a wrong hash for {file['path']}"
                listed_hashes[file["path"]] = file["sha256"]
        elif path.startswith("erasures/"):
            erased_ids |= {visitor_id for notice in read_ndjson_rows(content) for visitor_id in notice["ids"]}
        elif erased_ids and path.startswith("events"):
            visitor_ids = {row["visitor_id"] for row in read_file_rows(path, content)}
            assert not erased_ids & visitor_ids, f"{path} contains erased events"


def read_hosted_files(account):
    """Return the content of the successful runs' files in the service's bucket, by path."""
    stack = account.stack
    run_ids = {run["id"] for run in account.list_runs() if run["status"] == "succeeded"}
    keys = [key for key in stack.objects(f"warehouse/account={account.id}/") if key.split("/")[2] in run_ids]
    s3 = stack.client("s3")
    return {key.split("/", 3)[3]: s3.get_object(Bucket=stack.bucket, Key=key)["Body"].read() for key in keys}


def select_listed_files(files):
    """Return those of `files` that a manifest among them lists, after checking their hashes."""
    entries = [entry for path in files if path.startswith("runs/") for entry in json.loads(files[path])["files"]]
    assert len({entry["path"] for entry in entries}) == len(entries), "two runs list the same path"
    for entry in entries:
        assert hashlib.sha256(files[entry["path"]]).hexdigest() == entry["sha256"]
    return {entry["path"]: files[entry["path"]] for entry in entries}


def load_events(files):
    """Load `files` as the recipes do: one row for each event, except those that an erasure notice covers."""

    def read_rows(prefix):
        return [
            row for path, content in files.items() if path.startswith(prefix) for row in read_file_rows(path, content)
        ]

    def get_epoch_ms(value):
        return to_epoch_ms(value) if isinstance(value, datetime) else value

    erasure_times = {
        visitor_id: notice["erased_at"] for notice in read_rows("erasures/") for visitor_id in notice["ids"]
    }
    return {
        (row["app_id"], row["id"], row["visitor_id"], get_epoch_ms(row["ts"]))
        for row in read_rows("events")
        if get_epoch_ms(row["received_at"]) > erasure_times.get(row["visitor_id"], 0)
    }
