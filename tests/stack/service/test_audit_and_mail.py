"""The audit log, its EventBridge events, and email to the account's admins."""

import json
import secrets
from contextlib import contextmanager

import pytest

from offramp.accounts.audit import Action, AuditEntry
from offramp.common.sizing import DataSize
from offramp.errors import OfframpError
from offramp.full_export import direct_download
from offramp_cli.local.stack import Actor
from tests.support.in_process import start_in_process_stack
from tests.support.polling import wait_until
from tests.support.service import HOST_ACTOR, JOBS_PATH, Account, assert_success, get_error_code, get_noon_days_ago


@contextmanager
def subscribe_to_events(account):
    """Route the events of `account` to an SQS queue, as a host would. Yield a function that returns all so far."""
    eventbridge, sqs = account.stack.client("events"), account.stack.client("sqs")
    queue_url = sqs.create_queue(QueueName=account.id)["QueueUrl"]
    queue_arn = sqs.get_queue_attributes(QueueUrl=queue_url, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
    statement = {
        "Effect": "Allow",
        "Principal": {"Service": "events.amazonaws.com"},
        "Action": "sqs:SendMessage",
        "Resource": queue_arn,
    }
    policy = {"Version": "2012-10-17", "Statement": [statement]}
    sqs.set_queue_attributes(QueueUrl=queue_url, Attributes={"Policy": json.dumps(policy)})
    pattern = {"source": ["offramp"], "detail": {"account": [account.id]}}
    eventbridge.put_rule(Name=account.id, EventPattern=json.dumps(pattern))
    eventbridge.put_targets(Rule=account.id, Targets=[{"Id": "queue", "Arn": queue_arn}])
    events = []

    def receive_events():
        while messages := sqs.receive_message(QueueUrl=queue_url, MaxNumberOfMessages=10).get("Messages"):
            for message in messages:
                events.append(json.loads(message["Body"]))
                # Otherwise SQS delivers it again after the visibility timeout.
                sqs.delete_message(QueueUrl=queue_url, ReceiptHandle=message["ReceiptHandle"])
        return sorted(events, key=lambda event: event["detail"]["id"])

    yield receive_events
    eventbridge.disable_rule(Name=account.id)


def test_every_action_is_logged_and_published(account, simulate_outage, monkeypatch):
    reader = Actor(id="token-7", kind="api_token", role="", permissions=("data.export",))
    with subscribe_to_events(account) as receive_events:
        key = account.create_key()
        job = account.wait_for_job(assert_success(key.start_job())["id"])
        assert key.get_path(f"{JOBS_PATH}/{job['id']}/parts/1").status_code == 302
        assert_success(key.get_path(f"{JOBS_PATH}/{job['id']}/manifest.json"))
        assert_success(account.send_request("DELETE", f"/full-jobs/{job['id']}", actor=HOST_ACTOR))
        assert_success(account.send_request("DELETE", f"/full-jobs/{account.start_job()}"))
        assert account.send_request("GET", "/full.zip").status_code == 302
        with simulate_outage("s3", "PutObject"):
            assert get_error_code(account.send_request("GET", "/full.zip")) == (503, "SERVICE_UNAVAILABLE")
        monkeypatch.setattr(direct_download, "DIRECT_LIMIT", DataSize(row_count=1, byte_count=2**30))
        assert get_error_code(account.send_request("GET", "/full.zip")) == (409, "FULL_EXPORT_TOO_LARGE")
        assert_success(account.send_request("DELETE", f"/export-keys/{key.id}"))
        account.add_event(get_noon_days_ago(1))
        account.configure_warehouse(get_noon_days_ago(1))
        account.configure_warehouse(get_noon_days_ago(2))
        [run] = account.complete_runs()
        assert account.send_request("GET", f"/warehouse/runs/{run['id']}/files/1", actor=reader).status_code == 302
        assert_success(account.send_request("DELETE", f"/warehouse/read-keys/{account.create_read_key().id}"))
        assert_success(account.send_request("DELETE", "/warehouse"))
        assert_success(account.send_request("PUT", "/closure", actor=HOST_ACTOR))
        assert_success(account.send_request("DELETE", "/closure", actor=HOST_ACTOR))
        entries = account.get_audit_log()
        wait_until(lambda: len(receive_events()) == len(entries))

    key_name, admin_id = "Next provider", "local-admin"
    assert [(entry["action"], entry["actor"]["name"] or entry["actor"]["id"]) for entry in entries] == [
        ("Export key created", admin_id),
        ("Full export started", key_name),
        ("Full export retrieved", key_name),
        ("Full export retrieved", key_name),
        ("Full export withdrawn", "host"),
        ("Full export started", admin_id),
        ("Full export cancelled", admin_id),
        ("Full export started", admin_id),
        ("Full export retrieved", admin_id),
        ("Full export failed", admin_id),
        ("Full export refused", admin_id),
        ("Export key revoked", admin_id),
        ("Warehouse export set up", admin_id),
        ("Warehouse export changed", admin_id),
        ("Warehouse run requested", admin_id),
        ("Data exported", admin_id),
        ("Data exported", "token-7"),
        ("Read key created", admin_id),
        ("Read key revoked", admin_id),
        ("Warehouse export removed", admin_id),
        ("Account closed", "host"),
        ("Account reopened", "host"),
    ]
    assert {entry["action"] for entry in entries} == set(Action)
    assert entries[2]["details"] == {"job": job["id"], "file": job["parts"][0]["name"]}
    assert [entry["details"] for entry in entries[9:11]] == [
        {"direct": True, "error": code} for code in ("SERVICE_UNAVAILABLE", "FULL_EXPORT_TOO_LARGE")
    ]
    published_events = [(event["detail-type"], event["detail"]) for event in receive_events()]
    assert published_events == [(entry["action"], entry) for entry in entries]


def test_deployed_functions_have_permission_to_publish(stack_account):
    with subscribe_to_events(stack_account) as receive_events:
        stack_account.create_key()
        [event] = wait_until(receive_events)
    assert event["detail-type"] == "Export key created"


def test_reconciler_publishes_an_entry_once_after_an_eventbridge_outage(in_process, account, simulate_outage):
    with subscribe_to_events(account) as receive_events:
        with simulate_outage("events", "PutEvents"):
            account.create_key()
        assert receive_events() == []
        in_process.clock.advance_time(minutes=2)
        for _ in range(2):
            in_process.invoke_function("reconciler")
        assert [event["detail"] for event in wait_until(receive_events)] == account.get_audit_log()


def test_entry_for_a_missing_bus_is_logged_and_published_once_the_bus_exists(stack, stack_database, caplog):
    bus_name = f"bus-{secrets.token_hex(4)}"
    # By name, because the emulator's DescribeEventBus does not accept an ARN as AWS's does.
    with start_in_process_stack(
        stack, stack_database.reader_dsn, stack_database.catalog, event_bus=bus_name
    ) as service:
        account = Account.create_account(service, stack_database)
        account.create_key()
        [log_record] = [record for record in caplog.records if record.message == "Audit entry not published"]
        assert log_record.aws_code == "ResourceNotFoundException"

        service.clock.advance_time(minutes=2)
        with pytest.raises(OfframpError, match="1 of the reconciler's tasks failed"):
            service.invoke_function("reconciler")
        assert not next(service.context.records.query_records(AuditEntry, account.id)).published

        service.client("events").create_event_bus(Name=bus_name)
        service.invoke_function("reconciler")
        assert next(service.context.records.query_records(AuditEntry, account.id)).published


def test_download_fails_if_its_audit_entry_cannot_be_written(account, simulate_outage):
    key = account.create_key()
    job_id = account.wait_for_job(assert_success(key.start_job())["id"])["id"]
    with simulate_outage("dynamodb", "TransactWriteItems"):
        for file_path in ("parts/1", "manifest.json"):
            response = key.get_path(f"{JOBS_PATH}/{job_id}/{file_path}")
            assert get_error_code(response) == (503, "SERVICE_UNAVAILABLE")
            assert "Location" not in response.headers


def test_ses_outage_does_not_fail_a_job_and_the_email_is_sent_once_later(in_process, account, simulate_outage):
    with simulate_outage("ses", "SendEmail"):
        job = account.wait_for_job(assert_success(account.create_key().start_job())["id"])
    assert (job["status"], account.list_emails()) == ("succeeded", [])
    for _ in range(2):
        in_process.clock.advance_time(minutes=5)
        in_process.invoke_function("reconciler")
        in_process.invoke_step("full_finish", account.id, job["id"])
    recipients = sorted(email["To"] for email in account.list_emails())
    assert recipients == [[account.get_email_address("admin")], [account.get_email_address("owner")]]


def test_job_started_by_an_admin_sends_no_email(account):
    assert account.wait_for_job(account.start_job())["status"] == "succeeded"
    assert account.list_emails() == []


def test_failed_or_cancelled_run_is_logged_only_if_it_has_a_plan(in_process, account):
    account.configure_warehouse(get_noon_days_ago(1))
    in_process.invoke_step("work_failed", account.id, account.start_run())
    in_process.invoke_step("warehouse_plan", account.id, failed_run_id := account.start_run())
    in_process.invoke_step("work_failed", account.id, failed_run_id)
    in_process.invoke_step("warehouse_plan", account.id, cancelled_run_id := account.start_run())
    assert_success(account.send_request("DELETE", "/warehouse"))
    assert [entry["details"] for entry in account.get_audit_log() if entry["action"] == "Data exported"] == [
        {"run": failed_run_id, "status": "failed", "error": "WORKFLOW_STOPPED"},
        {"run": cancelled_run_id, "status": "failed", "error": "CANCELLED"},
    ]


def test_email_about_a_server_error_has_its_code_but_not_its_message(in_process, account):
    account.configure_warehouse(get_noon_days_ago(1))
    in_process.invoke_step("work_failed", account.id, run_id := account.start_run())
    body = account.list_emails()[0]["BodyText"]
    assert "WORKFLOW_STOPPED: The cause is on " in body
    assert account.get_run(run_id)["error"]["message"] not in body
