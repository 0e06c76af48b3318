"""`offramp deployment check` names each fault that is injected into a stack. Each test reverts its fault."""

import json
from contextlib import ExitStack

import pytest

from offramp.common.deployment import FULL_PREFIX, GRANTS_VARIABLE, FunctionGrants, FunctionPermission
from offramp.common.probe_models import Check
from offramp_cli.local import names
from tests.support.deployment_check import run_check
from tests.support.network import open_silent_port
from tests.support.postgres import Database, ExampleDatabase
from tests.support.stack import start_stack

pytestmark = pytest.mark.long

ACCOUNT = "florist"


@pytest.fixture(scope="module")
def example_database(postgres):
    return ExampleDatabase.load_example(Database.create_database(postgres))


@pytest.fixture(scope="module")
def private_stack(example_database):
    with start_stack(example_database.reader_dsn, example_database.catalog) as stack:
        yield stack


@pytest.fixture
def cleanup():
    with ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def set_variables(private_stack, cleanup):
    """`set_variables(function_name, NAME=value)` changes a function's environment. None removes a variable."""
    client = private_stack.client("lambda")

    def update_variables(function_name, **changes):
        target = {"FunctionName": private_stack.functions[function_name]}
        variables = client.get_function_configuration(**target)["Environment"]["Variables"]
        cleanup.callback(client.update_function_configuration, **target, Environment={"Variables": variables})
        new_variables = {name: value for name, value in (variables | changes).items() if value is not None}
        client.update_function_configuration(**target, Environment={"Variables": new_variables})

    return update_variables


@pytest.fixture
def put_statement(private_stack, cleanup):
    """`put_statement(function_name, effect, action)` adds a statement for all resources to the function's role."""
    iam = private_stack.client("iam")

    def put_role_policy(function_name, effect, action):
        function = private_stack.client("lambda").get_function(FunctionName=private_stack.functions[function_name])
        target = {"RoleName": function["Configuration"]["Role"].rpartition("/")[2], "PolicyName": "fault"}
        policy = {"Version": "2012-10-17", "Statement": [{"Effect": effect, "Action": action, "Resource": "*"}]}
        iam.put_role_policy(**target, PolicyDocument=json.dumps(policy))
        cleanup.callback(iam.delete_role_policy, **target)

    return put_role_policy


def test_faults_of_independent_services_are_all_named_and_the_export_still_runs(private_stack, cleanup):
    ses, ses_v2, kms = map(private_stack.client, ("ses", "sesv2", "kms"))
    ses.delete_identity(Identity=names.SENDER)
    cleanup.callback(ses.verify_email_identity, EmailAddress=names.SENDER)
    account_details = {"MailType": "TRANSACTIONAL", "WebsiteURL": "https://example.com"}
    ses_v2.put_account_details(**account_details, ProductionAccessEnabled=False)
    cleanup.callback(ses_v2.put_account_details, **account_details, ProductionAccessEnabled=True)
    key = {"KeyId": private_stack.settings["OFFRAMP_SECRETS_KEY"]}
    kms.disable_key(**key)
    cleanup.callback(kms.enable_key, **key)

    result = run_check(private_stack, ACCOUNT)

    result.assert_failures(
        {
            Check.KMS: ["Enable the stack's KMS key"],
            Check.MAIL: ["not verified", f"Verify the address or the domain of {names.SENDER}"],
            Check.MAIL_SANDBOX: ["Request production access"],
        }
    )
    assert {Check.EXPORT, Check.WITHDRAWAL} <= set(result.get_texts("ok"))


def test_a_missing_event_bus_is_named(private_stack, set_variables, put_statement):
    # By name, because the emulator's DescribeEventBus does not accept an ARN.
    private_stack.client("events").create_event_bus(Name="existing")
    for function_name, bus_name in (("portal", "existing"), ("warehouse_finish", "absent")):
        set_variables(function_name, OFFRAMP_EVENT_BUS=bus_name)
        put_statement(function_name, "Allow", "events:*")

    result = run_check(private_stack, ACCOUNT)

    result.assert_failures({Check.EVENT_BUS: ["Create absent", "functions: warehouse_finish."]})


def test_a_denied_action_is_attributed_to_its_function(private_stack, put_statement):
    denials = {
        Check.TABLES: ("daily_begin", "dynamodb:DeleteItem"),
        Check.BUCKET: ("full_part", "s3:PutObject"),
        Check.SECRET: ("full_hold", "secretsmanager:GetSecretValue"),
        Check.KMS: ("warehouse_chunk", "kms:Decrypt"),
        Check.MAIL: ("work_failed", "ses:SendEmail"),
        Check.EVENT_BUS: ("direct_download", "events:PutEvents"),
        Check.WORKFLOWS: ("key_api", "states:StartExecution"),
    }
    for function_name, action in denials.values():
        put_statement(function_name, "Deny", action)

    result = run_check(private_stack, ACCOUNT)

    result.assert_failures(
        {check: [name, action.partition(":")[2], "service control policy"] for check, (name, action) in denials.items()}
    )
    assert Check.EXPORT in result.get_texts("skipped")


def test_the_read_key_role_is_denied_full_exports(private_stack, set_variables):
    """The function is told to probe a prefix that its role does not have, and IAM on the emulator must deny it."""
    grants = FunctionGrants(FunctionPermission.NONE, (FULL_PREFIX,), write_prefixes=(), delete_prefixes=())
    set_variables("read_api", **{GRANTS_VARIABLE: grants.to_json()})

    result = run_check(private_stack, ACCOUNT)

    result.assert_failures({Check.BUCKET: ["GetObject", "functions: read_api."]})


def test_services_that_never_respond_do_not_hang_the_check(private_stack, cleanup, set_variables):
    silent_url = f"http://127.0.0.1:{cleanup.enter_context(open_silent_port())}/"
    services = ("KMS", "STS", "SECRETS_MANAGER", "S3")
    set_variables("warehouse_chunk", **{f"AWS_ENDPOINT_URL_{service}": silent_url for service in services})

    result = run_check(private_stack, ACCOUNT, "--outbound-url", silent_url, "--timeout", 100)

    result.assert_failures(
        {
            Check.BUCKET: ["warehouse_chunk", "gateway endpoint for S3"],
            Check.SECRET: ["warehouse_chunk", "interface endpoint for Secrets Manager"],
            Check.KMS: ["warehouse_chunk", "interface endpoint for KMS"],
            Check.STS: ["warehouse_chunk", "interface endpoint for STS"],
            Check.OUTBOUND: ["5 of 5 functions", "NAT gateway"],
        }
    )


def test_row_level_security_is_named_and_no_job_starts(private_stack, example_database, cleanup):
    example_database.execute_sql("alter table billing.invoices enable row level security")
    cleanup.callback(example_database.execute_sql, "alter table billing.invoices disable row level security")
    jobs = private_stack.manage("GET", ACCOUNT, "/full-jobs").json()

    run_check(private_stack, ACCOUNT).assert_failures({Check.CATALOG: ["invoices", "BYPASSRLS"]})

    assert private_stack.manage("GET", ACCOUNT, "/full-jobs").json() == jobs


def test_a_wrong_password_is_reported_once_for_all_functions(private_stack, example_database, cleanup):
    private_stack.use_database(f"{example_database.reader_dsn} password=SECRET-wrong")
    cleanup.callback(private_stack.use_database, example_database.reader_dsn)

    result = run_check(private_stack, ACCOUNT)

    result.assert_failures({Check.CONNECTION: ["Correct the secret's username and password"]})
    assert result.output.count("password authentication failed") == 1
    assert "SECRET-" not in result.output


def test_an_account_of_another_data_region_is_named(private_stack):
    run_check(private_stack, "airline").assert_failures({Check.ACCOUNT: ["data region eu"]})


def test_a_function_that_cannot_start_is_named(private_stack, set_variables):
    set_variables("daily_begin", OFFRAMP_BUCKET=None)
    run_check(private_stack, ACCOUNT).assert_failures({Check.FUNCTIONS: ["daily_begin", "bucket"]})


def test_a_public_url_that_leads_elsewhere_is_named(private_stack, set_variables):
    set_variables(min(private_stack.functions), OFFRAMP_PUBLIC_URL=f"{private_stack.url}/exports")
    run_check(private_stack, ACCOUNT).assert_failures({Check.API: ["returned 404", "publicUrl"]})


def test_a_stack_of_an_earlier_release_is_not_invoked(private_stack, set_variables):
    set_variables("reconciler", OFFRAMP_GRANTS=None)
    result = run_check(private_stack, ACCOUNT)
    assert (result.exit_code, result.get_texts("ok")) == (1, {})
    assert "Deploy this version of Offramp first" in result.output
