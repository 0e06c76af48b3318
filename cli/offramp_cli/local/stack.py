"""Deploys the synthesized stack on the emulator, and wraps it for the demo, the tests and the benchmarks."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
from botocore.credentials import Credentials
from psycopg.conninfo import conninfo_to_dict

from offramp.common.deployment import DEFAULT_CONNECTION_CAP, MANAGEMENT_PATH_PREFIX
from offramp.errors import Code, OfframpError
from offramp_cli.local import names
from offramp_cli.local.deploy import create_attachment_stores, deploy_stack, put_database_secret, upload_function_code
from offramp_cli.local.emulator import Emulator, run_emulator
from offramp_cli.local.template import load_template, patch_for_emulator
from offramp_cli.signing import sign_request


@dataclass(frozen=True)
class Actor:
    """The actor on whose behalf the host makes a management request."""

    id: str = "local-admin"
    kind: str = "user"
    role: str = "admin"
    permissions: tuple[str, ...] = ()

    @property
    def headers(self) -> dict[str, str]:
        values = {"Id": self.id, "Kind": self.kind, "Role": self.role, "Permissions": ",".join(self.permissions)}
        return {f"Offramp-Actor-{name}": value for name, value in values.items() if value}


ADMIN = Actor()


class LocalStack:
    def __init__(self, emulator: Emulator, outputs: Mapping[str, str], http: httpx.Client) -> None:
        self.emulator = emulator
        self.url = emulator.api_url
        self.http = http
        """Sends unsigned requests, with the API as its base URL. It does not follow redirects by default."""
        self.client = emulator.get_client
        configurations = {
            function["Handler"].split(".")[1]: function
            for page in self.client("lambda").get_paginator("list_functions").paginate()
            for function in page["Functions"]
        }
        self.functions: dict[str, str] = {name: function["FunctionName"] for name, function in configurations.items()}
        """Maps each handler module's name to the name of the deployed function."""
        self._log_groups = {name: function["LoggingConfig"]["LogGroup"] for name, function in configurations.items()}
        self.settings: dict[str, str] = configurations["reconciler"]["Environment"]["Variables"]
        """The functions' environment variables."""
        self.bucket = self.settings["OFFRAMP_BUCKET"]
        self.records_table = self.settings["OFFRAMP_RECORDS_TABLE"]
        self.transient_table = self.settings["OFFRAMP_TRANSIENT_TABLE"]
        self.workflows = {
            "full": self.settings["OFFRAMP_FULL_WORKFLOW"],
            "warehouse": self.settings["OFFRAMP_WAREHOUSE_WORKFLOW"],
            "daily": outputs["DailyWorkflow"],
        }
        self.daily_rule = outputs["DailyRule"]
        self.hourly_rule = outputs["HourlyRule"]

    def manage(
        self, method: str, account: object, path: str = "", *, actor: Actor | None = ADMIN, **options: Any
    ) -> httpx.Response:
        """Send a signed request to /v1/accounts/{account}{path}. `options` go to httpx: json, params, headers."""
        encoded_id = quote(str(account), safe="")
        headers = {"Offramp-Account": encoded_id, **(actor.headers if actor else {}), **options.pop("headers", {})}
        follow_redirects = options.pop("follow_redirects", False)
        url = f"{MANAGEMENT_PATH_PREFIX}/{encoded_id}{path}"
        request = self.http.build_request(method, url, headers=headers, **options)
        sign_request(request, Credentials(names.ACCESS_KEY, names.SECRET_KEY), names.REGION)
        return self.http.send(request, follow_redirects=follow_redirects)

    def fire_daily(self, scheduled_at: datetime | None = None) -> str:
        """Send the daily rule's target the event for `scheduled_at` (default: now). Return the execution's ARN."""
        return self._fire_rule(self.daily_rule, scheduled_at)

    def fire_hourly(self, scheduled_at: datetime | None = None) -> str:
        """Like `fire_daily`, for the hourly accounts whose slot contains the minute of `scheduled_at`."""
        return self._fire_rule(self.hourly_rule, scheduled_at)

    def _fire_rule(self, rule_name: str, scheduled_at: datetime | None) -> str:
        [target] = self.client("events").list_targets_by_rule(Rule=rule_name)["Targets"]
        event = {
            "id": str(uuid.uuid4()),
            "source": "aws.events",
            "detail-type": "Scheduled Event",
            "time": f"{(scheduled_at or datetime.now(UTC)).astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}",
            "detail": {},
        }
        response = self.client("stepfunctions").start_execution(stateMachineArn=target["Arn"], input=json.dumps(event))
        return str(response["executionArn"])

    def get_execution_arn(self, workflow: str, execution_id: str) -> str:
        """Return the Step Functions execution ARN of the job or run `execution_id`."""
        return f"{self.workflows[workflow].replace(':stateMachine:', ':execution:')}:{execution_id}"

    def wait_for(self, execution_arn: str, timeout_seconds: float = 300) -> str:
        """Wait until the execution has ended, and return its status."""
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline:
            status: str = self.client("stepfunctions").describe_execution(executionArn=execution_arn)["status"]
            if status != "RUNNING":
                return status
            time.sleep(0.1)
        raise OfframpError(
            Code.WORKFLOW_STOPPED, f"{execution_arn} was still running after timeout_seconds={timeout_seconds}."
        )

    def invoke_function(self, function: str, event: object = None) -> Any:
        response = self.client("lambda").invoke(FunctionName=self.functions[function], Payload=json.dumps(event or {}))
        payload = json.load(response["Payload"])
        if "FunctionError" in response:
            raise OfframpError(Code.INTERNAL, f"{function} failed: {payload}")
        return payload

    def list_sent_mail(self) -> list[dict[str, Any]]:
        """Return every message sent through SES, oldest first."""
        messages = self.http.get(f"{self.emulator.url}/_ministack/ses/messages").json()["messages"]
        return list(messages.get(names.AWS_ACCOUNT, []))

    def logs(self, function: str | None = None) -> list[str]:
        """Return the log lines of `function` (default: all functions), from completed invocations only."""
        pages = self.client("logs").get_paginator("filter_log_events")
        groups = [self._log_groups[function]] if function else self._log_groups.values()
        return [
            event["message"]
            for group in groups
            for page in pages.paginate(logGroupName=group)
            for event in page["events"]
        ]

    def objects(self, prefix: str = "") -> list[str]:
        pages = self.client("s3").get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def use_database(self, dsn: str) -> None:
        """Set the database secret to `dsn`, as a rotation does."""
        put_database_secret(self.emulator, dsn)

    def use_catalog(self, catalog: Path) -> None:
        """Update every function's code with `catalog`, as a deployment does. The next invocations are cold starts."""
        upload_function_code(self.emulator, catalog)
        create_attachment_stores(self.emulator, catalog)
        for function in self.functions.values():
            self.client("lambda").update_function_code(
                FunctionName=function, S3Bucket=names.CODE_BUCKET, S3Key=names.CODE_KEY
            )


@contextmanager
def local_stack(
    dsn: str,
    catalog: Path,
    *,
    connection_cap: int = DEFAULT_CONNECTION_CAP,
    data_region: str = "eu",
    port: int = 0,
    enforce_iam: bool = True,
    wait_scale: float = 1,
    environment: Mapping[str, str] | None = None,
) -> Iterator[LocalStack]:
    """Run the stack on the database at `dsn`.

    `wait_scale` multiplies the workflows' wait times. `environment` is added to every function's variables.
    """
    emulator_variables = {"SFN_WAIT_SCALE": str(wait_scale)}
    with ThreadPoolExecutor() as pool, httpx.Client(timeout=60, trust_env=False) as http:
        template_future = pool.submit(load_template, connection_cap)
        with run_emulator(api_port=port, enforce_iam=enforce_iam, environment=emulator_variables) as emulator:
            http.base_url = httpx.URL(emulator.api_url)
            function_variables = {
                "OFFRAMP_DATABASE_SSLMODE": str(conninfo_to_dict(dsn).get("sslmode", "prefer")),
                "OFFRAMP_DATA_REGION": data_region,
                "OFFRAMP_LOOPBACK_STORES": "true",
                "OFFRAMP_OUTBOUND_PROBE_URL": f"{emulator.url}/_ministack/health",
                "OFFRAMP_PUBLIC_URL": emulator.api_url,
                **(environment or {}),
            }
            outputs = deploy_stack(
                emulator, lambda: patch_for_emulator(template_future.result(), function_variables), dsn, catalog
            )
            yield LocalStack(emulator, outputs, http)
