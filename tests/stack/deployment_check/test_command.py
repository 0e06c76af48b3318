"""`offramp deployment check` on a correct stack: what it proves, and what it must not change."""

import json
import signal
from contextlib import ExitStack, contextmanager

import pytest

from offramp.common.deployment import PROBE_REQUEST_KEY
from offramp.common.probe_models import Check
from offramp.context import ServiceContext
from offramp.probes.catalog import EXPORT_SIZE_LIMIT
from offramp_cli.local import names
from tests.support.deployment_check import run_check, start_check
from tests.support.network import open_silent_port
from tests.support.polling import wait_until
from tests.support.service import JOBS_PATH, assert_success, get_noon_days_ago, scan_items


def create_operator(stack, *policy_arns):
    """Return the environment variables of a new IAM user that has only `policy_arns`."""
    iam, user_name = stack.client("iam"), f"operator-{len(stack.client('iam').list_users()['Users'])}"
    iam.create_user(UserName=user_name)
    for policy_arn in policy_arns:
        iam.attach_user_policy(UserName=user_name, PolicyArn=policy_arn)
    key = iam.create_access_key(UserName=user_name)["AccessKey"]
    return {"AWS_ACCESS_KEY_ID": key["AccessKeyId"], "AWS_SECRET_ACCESS_KEY": key["SecretAccessKey"]}


def get_operator_policy_arn(stack):
    [description] = stack.client("cloudformation").describe_stacks(StackName=names.STACK)["Stacks"]
    return {output["OutputKey"]: output["OutputValue"] for output in description["Outputs"]}["DeploymentCheckPolicyArn"]


def list_jobs(account):
    return assert_success(account.send_request("GET", "/full-jobs"))["jobs"]


@pytest.mark.long
def test_a_correct_stack_passes_and_keeps_nothing(stack, stack_account):
    account = stack_account
    account.add_invoices(3)
    result = run_check(stack, account.id)

    assert result.exit_code == 0, result.output
    assert set(result.get_texts("ok")) | set(result.get_texts("warning")) == set(Check)
    assert set(result.get_texts("warning")) == {Check.ROLE}  # the example's role has no connection limit
    assert f"({len(stack.functions)} functions)" in result.get_texts("ok")[Check.FUNCTIONS]
    assert f"{stack.emulator.url}/" in result.get_texts("ok")[Check.OUTBOUND]

    [job] = list_jobs(account)
    assert (job["status"], job["startedBy"]["name"]) == ("expired", "Deployment check")
    assert f"{job['progress']['rowsTotal']} rows" in result.get_texts("ok")[Check.EXPORT]
    assert account.list_object_keys() == account.list_emails() == []
    assert {entry["action"].rpartition(" ")[0] for entry in account.get_audit_log()} == {"Full export"}
    assert [key for key in stack.objects() if key.endswith("deployment-check")] == []
    assert [item for item in scan_items(stack) if "deployment-check#" in item] == []


def test_a_request_to_the_api_cannot_run_the_probes(stack, stack_account):
    body = {PROBE_REQUEST_KEY: {"timeoutSeconds": 10, "account": stack_account.id}}
    options = {"json": body, "params": {PROBE_REQUEST_KEY: "1"}, "headers": {PROBE_REQUEST_KEY: json.dumps(body)}}

    assert stack.http.post(JOBS_PATH, **options).json()["error"]["code"] == "KEY_MISSING"
    assert stack_account.send_request("POST", "/export-keys", **options).json()["error"]["code"] == "INVALID_REQUEST"
    assert "findings" in stack.invoke_function("key_api", body)


@pytest.mark.long
def test_settings_keys_and_earlier_exports_are_unchanged(stack, tenant):
    tenant.configure_warehouse(get_noon_days_ago(1))
    tenant.complete_runs()
    tenant.create_key()
    earlier_job = tenant.wait_for_job(tenant.start_job())

    def read_state():
        return tenant.get_warehouse(), tenant.list_runs(), tenant.call_api("GET", "/export-keys")

    state = read_state()
    assert run_check(stack, tenant.id).exit_code == 0
    assert read_state() == state
    assert tenant.get_job(earlier_job["id"]) == earlier_job
    assert tenant.download_job(earlier_job["id"])


@pytest.mark.long
def test_a_large_account_is_not_exported(stack, stack_account):
    invoice_ids = stack_account.add_invoices(EXPORT_SIZE_LIMIT.row_count + 1)
    try:
        result = run_check(stack, stack_account.id)
    finally:
        stack_account.database.execute_sql(
            "set session_replication_role = replica; "
            f"delete from billing.invoices where id between {invoice_ids[0]} and {invoice_ids[-1]}"
        )

    assert (result.exit_code, set(result.get_texts("skipped"))) == (3, {Check.EXPORT_SIZE, Check.EXPORT}), result.output
    assert list_jobs(stack_account) == []


@pytest.mark.long
def test_an_operator_is_told_to_attach_the_policy_which_allows_the_probes(stack):
    result = run_check(stack, "florist", environment=create_operator(stack))
    assert result.exit_code == 1
    assert "DeploymentCheckPolicyArn" in result.output

    result = run_check(stack, "florist", environment=create_operator(stack, get_operator_policy_arn(stack)))
    # The local gateway rewrites the Host header, which invalidates an IAM user's signature.
    assert {*result.get_texts("ok"), *result.get_texts("warning")} >= set(Check) - {Check.EXPORT, Check.WITHDRAWAL}


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (["--stack", "Absent"], f"The stack Absent does not exist in {names.REGION}"),
        (["--profile", "absent"], "profile (absent) could not be found"),
        (["--outbound-url", "storage"], "--outbound-url must be a URL"),
    ],
)
def test_a_wrong_option_is_named(stack, options, expected_text):
    result = run_check(stack, "bikeshop", *options)
    assert result.exit_code == 1
    assert expected_text in result.output
    assert "Traceback" not in result.output


@pytest.mark.long
def test_an_aws_endpoint_that_never_responds_does_not_hang_the_command(stack):
    with open_silent_port() as port:
        environment = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        result = run_check(stack, "bikeshop", "--timeout", 12, environment=environment)
    assert result.exit_code == 1
    assert "did not describe the stack within 3 s" in result.output


@pytest.fixture
def acquire_snapshot_slots(in_process, stack):
    """`with acquire_snapshot_slots():` leases every snapshot slot of the shared stack, so that jobs stay queued."""

    @contextmanager
    def acquire_slots():
        settings = in_process.context.settings.model_copy(update={"transient_table": stack.transient_table})
        context = ServiceContext(settings, stop_process=lambda: None, clients=in_process.aws_clients)
        with ExitStack() as exit_stack:
            for slot in context.connection_pools.snapshot_holders:
                exit_stack.enter_context(context.leases.acquire_lease("connections", [slot], timeout_seconds=60))
            yield

    return acquire_slots


@pytest.mark.long
def test_a_customers_running_job_is_neither_read_nor_withdrawn(stack, stack_account, acquire_snapshot_slots):
    with acquire_snapshot_slots():
        job_id = stack_account.start_job()
        result = run_check(stack, stack_account.id)

    assert result.exit_code == 3, result.output
    assert job_id in result.get_texts("skipped")[Check.EXPORT]
    assert stack_account.wait_for_job(job_id)["status"] == "succeeded"
    assert [entry["action"] for entry in stack_account.get_audit_log()] == ["Full export started"]


@pytest.mark.long
@pytest.mark.parametrize("exit_signal", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_the_export(stack, stack_account, acquire_snapshot_slots, exit_signal):
    with acquire_snapshot_slots(), start_check(stack, stack_account.id) as command:
        wait_until(lambda: list_jobs(stack_account), poll_interval_seconds=0.5)
        command.process.send_signal(exit_signal)
        command.process.send_signal(exit_signal)
        exit_code = command.wait_for_exit()

    assert exit_code == 128 + exit_signal, command.output
    [job] = list_jobs(stack_account)
    assert stack_account.wait_for_job(job["id"])["error"]["code"] == "CANCELLED"
    assert stack_account.list_object_keys() == []


@pytest.mark.long
def test_a_job_that_exceeds_the_timeout_fails_the_check_and_is_cancelled(stack, stack_account, acquire_snapshot_slots):
    assert run_check(stack, "florist").exit_code == 0  # so that no cold start counts against the timeout below
    with acquire_snapshot_slots():
        result = run_check(stack, stack_account.id, "--timeout", 40)

    result.assert_failures({Check.EXPORT: ["still queued", "snapshot slots"]})
    [job] = list_jobs(stack_account)
    assert job["error"]["code"] == "CANCELLED"
