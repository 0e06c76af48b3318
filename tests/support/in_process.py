"""Runs the Lambda handlers in the test process, for tests that set the clock or invoke single workflow steps.

An `InProcessStack` has separate tables and a separate bucket on the emulator, and the interface of a `LocalStack`.
Its workflows advance only when a test drives them, so the reconciler treats them as aborted. Like a Lambda worker,
its API handles one request at a time.
"""

import base64
import importlib
import json
import secrets
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import httpx
import pytest
from psycopg.conninfo import conninfo_to_dict

from offramp.aws.clients import AwsClients
from offramp.aws.settings import Settings
from offramp.context import ServiceContext
from offramp_cli.local.stack import LocalStack
from offramp_functions import bootstrap
from tests.support.polling import wait_until

# Requests to this URL go to a mock transport and open no socket.
_API_URL = "http://localhost:1"
# The routers keep the current event in a class attribute. A browser's requests arrive in other threads.
_HANDLER_LOCK = threading.RLock()


class AdjustableClock:
    """The system clock plus an offset. It keeps running unless `freeze_time` was called."""

    def __init__(self):
        self._offset = timedelta()
        self._frozen_system_time = None

    def __call__(self):
        return (self._frozen_system_time or datetime.now(UTC)) + self._offset

    def set_time(self, timestamp):
        self._offset += timestamp - self()

    def advance_time(self, **duration):
        """Add `timedelta(**duration)`, which can be negative."""
        self._offset += timedelta(**duration)

    def freeze_time(self, timestamp):
        """Stop the clock at `timestamp`. Afterwards only `set_time` and `advance_time` change it."""
        self._frozen_system_time = datetime.now(UTC)
        self.set_time(timestamp)


class InProcessStack:
    """`context` is the handlers' `ServiceContext`. `clock` and `aws_clients` are the objects injected into it."""

    manage = LocalStack.manage
    list_sent_mail = LocalStack.list_sent_mail
    objects = LocalStack.objects

    def __init__(self, stack, dsn, config_directory, setting_overrides):
        self.emulator, self.client, self.url = stack.emulator, stack.client, _API_URL
        mounts = {_API_URL: httpx.MockTransport(handle_http_request)}
        self.http = httpx.Client(base_url=_API_URL, mounts=mounts, trust_env=False)
        self.clock = AdjustableClock()
        self.aws_clients = _get_aws_clients(stack)
        self.bucket = self._secret_name = f"in-process-{secrets.token_hex(4)}"
        self.records_table, self.transient_table = f"{self.bucket}-records", f"{self.bucket}-transient"
        self._create_resources(stack)
        self.use_database(dsn)
        self._state_machine_arn = _get_noop_state_machine_arn(stack)
        deployed_settings = {
            name.removeprefix("OFFRAMP_").lower(): value for name, value in stack.settings.items() if value
        }
        instance_settings = {
            "records_table": self.records_table,
            "transient_table": self.transient_table,
            "bucket": self.bucket,
            "database_secret": self._secret_name,
            "full_workflow": self._state_machine_arn,
            "warehouse_workflow": self._state_machine_arn,
            "public_url": _API_URL,
            "config_directory": config_directory,
        }
        self.context = ServiceContext(
            Settings.model_validate(deployed_settings | instance_settings | setting_overrides),
            self.clock,
            stop_process=lambda: None,
            clients=self.aws_clients,
        )

    def use_database(self, dsn):
        """Store the connection parameters of `dsn` in the database secret, as a rotation does."""
        parameters = conninfo_to_dict(dsn)
        secret = json.dumps({"username": parameters.pop("user"), **parameters})
        self.client("secretsmanager").put_secret_value(SecretId=self._secret_name, SecretString=secret)

    def use_catalog(self, catalog):
        """Replace the catalog with the file `catalog`, as a deployment does."""
        shutil.copy(catalog, self.context.settings.config_directory / "catalog.toml")
        vars(self.context).pop("catalog", None)

    def invoke_function(self, function_name, event=None):
        return _import_handler(function_name)(event or {}, None)

    def invoke_step(self, function_name, account_id, execution_id, *, task_index=None):
        """Invoke one workflow step once, and return its result."""
        return self.invoke_function(function_name, _build_step_input(account_id, execution_id, task_index))

    def get_execution_arn(self, workflow, execution_id):
        """Return the argument for `wait_for`. It includes `workflow`, because both workflows share a state machine."""
        return workflow, f"{self._state_machine_arn.replace(':stateMachine:', ':execution:')}:{execution_id}"

    def wait_for(self, execution):
        """Drive a started `execution` from its first step, and return its status. Completed steps are no-ops."""
        workflow, execution_arn = execution
        step_input = json.loads(self.client("stepfunctions").describe_execution(executionArn=execution_arn)["input"])
        drive_workflow = {"full": self.drive_job, "warehouse": self.drive_run}[workflow]
        return drive_workflow(step_input["account"], step_input["id"])

    def drive_job(self, account_id, job_id):
        result = {"jobAttempt": 1}
        while attempt_number := result.get("jobAttempt"):
            with self.hold_snapshot(account_id, job_id, attempt_number):
                step_input = _build_step_input(account_id, job_id) | {"jobAttempt": attempt_number}
                result = self._drive_workflow(step_input, "full_plan", "full_part", "full_finish")
        while "taskCount" in result:
            result = self._drive_tasks(result, "full_part", "full_finish")
        return _get_workflow_status(result)

    def drive_run(self, account_id, run_id):
        step_input = _build_step_input(account_id, run_id)
        return _get_workflow_status(
            self._drive_workflow(step_input, "warehouse_plan", "warehouse_chunk", "warehouse_finish")
        )

    def hold_snapshot(self, account_id, job_id, attempt_number=1):
        """Run `full_hold` in a thread. The job must have ended, or lost its snapshot, before the block exits."""
        return self._run_holder("full_hold", _build_step_input(account_id, job_id) | {"jobAttempt": attempt_number})

    def fire_daily(self, *, recheck=False):
        """Create the day's scheduled runs or re-checks without driving them. Map each account id to its run id."""
        return self._fire_schedule({}, recheck)

    def fire_hourly(self):
        """Like `fire_daily`, for the hourly accounts whose slot contains the clock's minute."""
        return self._fire_schedule({"hourly": True}, recheck=False)

    def _fire_schedule(self, options, recheck):
        event = {"time": f"{self.clock():%Y-%m-%dT%H:%M:%SZ}", **options}
        account_list = self.invoke_function("daily_list", event | {"recheck": recheck})
        run_ids = {}
        for item in (
            json.loads(self.context.objects.get_object(account_list["accounts"]))
            if account_list["accountCount"]
            else []
        ):
            result = self.invoke_function("daily_begin", event | (item if recheck else {"account": item}))
            if "id" in result:
                self._start_execution(result["account"], result["id"])
                run_ids[result["account"]] = result["id"]
        return run_ids

    def _drive_workflow(self, plan_input, plan_function, task_function, finalize_function):
        """Return the result of the last step."""
        result = self._drive_tasks(self._complete_step(plan_function, plan_input), task_function, finalize_function)
        if "next" in result and "tableAttempt" not in plan_input:
            self._start_execution(result["account"], result["next"])
        return result

    def _drive_tasks(self, result, task_function, finalize_function):
        """Run the tasks of a step's `result`, then `finalize_function`. Return the result of the last step."""
        account_id, execution_id = result["account"], result["id"]

        def complete_step(function_name, task_index=None):
            return self._complete_step(function_name, _build_step_input(account_id, execution_id, task_index))

        if "tableCount" in result:
            result = self._drive_tables(account_id, execution_id)
        if result["outcome"] == "done":
            task_indexes = range(result["taskCount"])
            all_tasks_done = all(complete_step(task_function, index)["outcome"] == "done" for index in task_indexes)
            result = complete_step(finalize_function) if all_tasks_done else {"outcome": "stop"}
        if result["outcome"] != "done":
            result = self.invoke_step("work_failed", account_id, execution_id) | {"outcome": "stop"}
        return result

    def _drive_tables(self, account_id, run_id):
        step_input = _build_step_input(account_id, run_id)
        result = self._complete_step("warehouse_tables", step_input)
        while attempt_number := result.get("tableAttempt"):
            attempt_input = step_input | {"tableAttempt": attempt_number}
            with self._run_holder("warehouse_hold", attempt_input):
                result = self._drive_workflow(attempt_input, *["warehouse_tables"] * 3)
        return result

    @contextmanager
    def _run_holder(self, function_name, step_input):
        with ThreadPoolExecutor() as pool:
            holder = pool.submit(self._complete_step, function_name, step_input)
            try:
                yield holder
            except BaseException:
                self.invoke_step("work_failed", step_input["account"], step_input["id"])
                raise
        holder.result()

    def _complete_step(self, function_name, payload):
        """Invoke the step until its outcome is not "wait", ignoring the delay that it requests. Return its result."""

        def has_step_ended():
            nonlocal payload
            payload = self.invoke_function(function_name, payload)
            return payload["outcome"] != "wait"

        wait_until(has_step_ended, poll_interval_seconds=0.01)
        return payload

    def _start_execution(self, account_id, run_id):
        self.client("stepfunctions").start_execution(
            stateMachineArn=self._state_machine_arn,
            name=run_id,
            input=json.dumps(_build_step_input(account_id, run_id)),
        )

    def _create_resources(self, stack):
        """Create the bucket, the secret, and tables with the same keys and indexes as those of `stack`."""
        dynamodb = self.client("dynamodb")
        for deployed_name, table_name in (
            (stack.records_table, self.records_table),
            (stack.transient_table, self.transient_table),
        ):
            deployed_table = dynamodb.describe_table(TableName=deployed_name)["Table"]
            indexes = [
                {key: index[key] for key in ("IndexName", "KeySchema", "Projection")}
                for index in deployed_table.get("GlobalSecondaryIndexes", ())
            ]
            dynamodb.create_table(
                TableName=table_name,
                KeySchema=deployed_table["KeySchema"],
                AttributeDefinitions=deployed_table["AttributeDefinitions"],
                BillingMode="PAY_PER_REQUEST",
                **({"GlobalSecondaryIndexes": indexes} if indexes else {}),
            )
        bucket_configuration = {"LocationConstraint": dynamodb.meta.region_name}
        self.client("s3").create_bucket(Bucket=self.bucket, CreateBucketConfiguration=bucket_configuration)
        self.client("secretsmanager").create_secret(Name=self._secret_name, SecretString="{}")


@contextmanager
def start_in_process_stack(stack, dsn, catalog, **setting_overrides):
    """Yield an `InProcessStack` on the emulator of `stack`. `setting_overrides` are fields of `Settings`.

    The handlers share one process-wide context, so only one such stack can be in use at a time.
    """
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as config_directory:
        powertools_variables = {name: value for name, value in stack.settings.items() if name.startswith("POWERTOOLS_")}
        for name, value in (stack.emulator.environment | powertools_variables).items():
            patch.setenv(name, value)
        shutil.copy(catalog, Path(config_directory, "catalog.toml"))
        in_process = InProcessStack(stack, dsn, config_directory, setting_overrides)
        patch.setattr(bootstrap, "load_settings", lambda config_directory: in_process.context.settings)
        patch.setattr(bootstrap, "ServiceContext", lambda settings: in_process.context)
        bootstrap.get_service_context.cache_clear()
        try:
            with in_process.http:
                yield in_process
        finally:
            bootstrap.get_service_context.cache_clear()


@pytest.fixture
def in_process(stack, stack_database):
    with start_in_process_stack(stack, stack_database.reader_dsn, stack_database.catalog) as in_process:
        yield in_process


def _build_step_input(account_id, execution_id, task_index=None):
    return {"account": account_id, "id": execution_id} | ({} if task_index is None else {"piece": task_index})


def _get_workflow_status(last_step_result):
    return "SUCCEEDED" if last_step_result["outcome"] == "done" else "FAILED"


def _import_handler(function_name):
    return importlib.import_module(f"offramp_functions.{function_name}").handler


def handle_http_request(request):
    """Emulate API Gateway: convert `request` to a Lambda event, and invoke the handler of its route."""
    path = unquote(request.url.raw_path.decode().partition("?")[0].replace("%25", "%2525"))
    # An HTTP API truncates the path at a decoded question mark.
    path = path.partition("?")[0]
    is_signed = request.headers.get("authorization", "").startswith("AWS4-HMAC-SHA256")
    event = {
        "version": "2.0",
        "rawPath": path,
        "rawQueryString": request.url.query.decode(),
        "queryStringParameters": dict(request.url.params),
        "headers": dict(request.headers),
        "body": base64.b64encode(request.read()).decode(),
        "isBase64Encoded": True,
        "requestContext": {
            "stage": "$default",
            "http": {"method": request.method, "path": path},
            "timeEpoch": int(time.time() * 1000),
            **({"authorizer": {"iam": {"userArn": "arn:aws:iam::000000000000:root"}}} if is_signed else {}),
        },
    }
    if path.endswith("/full.zip"):
        with _HANDLER_LOCK, _restore_test_timeout():
            response = _import_handler("direct_download")(event, None)
    else:
        functions_by_prefix = {
            "/v1/accounts/": "management_api",
            "/v1/warehouse/": "read_api",
            "/v1/delta-sharing/": "read_api",
            "/portal": "portal",
            "": "key_api",
        }
        function_name = next(name for prefix, name in functions_by_prefix.items() if path.startswith(prefix))
        with _HANDLER_LOCK:
            response = _import_handler(function_name)(event, None)
    headers = [*response["headers"].items(), *(("Set-Cookie", cookie) for cookie in response.get("cookies", ()))]
    content = base64.b64decode(response["body"]) if response.get("isBase64Encoded") else response["body"]
    return httpx.Response(response["statusCode"], headers=headers, content=content)


@contextmanager
def _restore_test_timeout():
    """Restart pytest-timeout's timer on exit. The direct download uses the same timer, and cancels it."""
    remaining_seconds, _ = signal.getitimer(signal.ITIMER_REAL)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, remaining_seconds)


@cache
def _get_aws_clients(_stack):
    """Cached for each emulator, because creating the boto3 clients takes longer than most tests."""
    return AwsClients()


@cache
def _get_noop_state_machine_arn(stack):
    stepfunctions = stack.client("stepfunctions")
    return stepfunctions.create_state_machine(
        name="noop",
        definition=json.dumps({"StartAt": "Succeed", "States": {"Succeed": {"Type": "Succeed"}}}),
        roleArn=stepfunctions.describe_state_machine(stateMachineArn=stack.workflows["full"])["roleArn"],
    )["stateMachineArn"]
