"""Probes of KMS, SES, EventBridge, Step Functions, STS and the route to customers' stores."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass

from offramp.aws.errors import AwsError, translate_aws_errors
from offramp.common.deployment import FunctionPermission
from offramp.common.probe_models import Check, Finding, ProbeRequest
from offramp.context import ServiceContext
from offramp.delivery.assume_role import check_sts_endpoint
from offramp.delivery.endpoint_validation import EndpointValidator
from offramp.delivery.transport import send_request
from offramp.errors import OfframpError
from offramp.executions.models import Job, Run
from offramp.probes.runner import Probe, describe_missing_route

# The API rejects an account id that contains "#", so no customer has this one.
_PROBE_ACCOUNT = "#deployment-check"
_EXECUTION_NAME = "deployment-check"
# A host's rules for the source `offramp` expect audit entries.
_EVENT_SOURCE = "offramp.deployment-check"
# SES accepts mail to its simulator also in the sandbox, and delivers it to nobody.
_SIMULATOR_ADDRESS = "success@simulator.amazonses.com"


@dataclass
class KeyProber:
    """Decrypts `ciphertext`. A function that may encrypt replaces it first."""

    context: ServiceContext
    permissions: FunctionPermission
    ciphertext: str | None

    def build_probe(self) -> Probe:
        remediations = {
            "DisabledException": "Enable the stack's KMS key.",
            "KMSInvalidStateException": "Cancel the deletion of the stack's KMS key, then enable it.",
        }
        return Probe(Check.KMS, self._check_key, describe_missing_route("KMS"), remediations)

    def _check_key(self) -> Iterator[Finding]:
        cipher = self.context.encryption
        if FunctionPermission.ENCRYPT in self.permissions:
            self.ciphertext = cipher.encrypt_secret("deployment check", _PROBE_ACCOUNT)
        if self.ciphertext is None:
            yield Finding.from_skip("No function could encrypt, so there is no ciphertext to decrypt.")
            return
        if FunctionPermission.DELIVER in self.permissions:
            cipher.decrypt_secret(self.ciphertext, _PROBE_ACCOUNT)
        yield Finding.from_success("Encrypted and decrypted a test value.")


def build_mail_probe(context: ServiceContext) -> Probe:
    sender = context.settings.sender

    def check_mail() -> Iterator[Finding]:
        try:
            context.mail_sender.send_email(_SIMULATOR_ADDRESS, "Deployment check", "Sent by offramp deployment check.")
        except AwsError as error:
            if error.code != "Throttling":
                raise
            # Several functions send at once, and the sandbox allows one message a second.
            yield Finding.from_warning(str(error.__cause__), "If SES is out of its sandbox, raise its sending quota.")
        else:
            yield Finding.from_success(f"Sent a message from {sender} to SES's mailbox simulator.")

    remediations = {
        "not verified": f"Verify the address or the domain of {sender} in SES, in the stack's region.",
        "SendingPaused": "Enable sending in SES. If AWS paused it, answer its support case.",
    }
    return Probe(Check.MAIL, check_mail, describe_missing_route("the SES API"), remediations)


def build_event_bus_probe(context: ServiceContext) -> Probe:
    event_bus = context.settings.event_bus

    def check_event_bus() -> Iterator[Finding]:
        publisher = context.event_publisher
        publisher.publish_event("Deployment check", "{}", context.clock(), source=_EVENT_SOURCE)
        if publisher.require_event_bus():
            yield Finding.from_success(f"{event_bus} exists, and accepted an event.")
        else:
            yield Finding.from_warning(
                f"PutEvents succeeded, but DescribeEventBus is denied, so {event_bus} may not exist.",
                "Allow events:DescribeEventBus in the bus's resource policy.",
            )

    remediations = {
        "ResourceNotFoundException": f"Create {event_bus}, or correct eventBusName and deploy.",
        "AccessDenied": (
            "If the bus is in another AWS account, allow events:PutEvents in its resource policy, also for the source "
            f"{_EVENT_SOURCE}. Otherwise look for a service control policy or a VPC endpoint policy that denies it."
        ),
    }
    return Probe(Check.EVENT_BUS, check_event_bus, describe_missing_route("EventBridge"), remediations)


def build_workflow_probe(context: ServiceContext, permissions: FunctionPermission) -> Probe:
    """The probe's execution names no job or run, so it fails at its first step.

    Its name is constant, so it starts once in 90 days. Step Functions authorizes a request before it rejects the name.
    """

    def check_workflows() -> Iterator[Finding]:
        input_json = json.dumps({"account": _PROBE_ACCOUNT, "id": _EXECUTION_NAME})
        for workflow, start_permission in (
            (Job.WORKFLOW, FunctionPermission.START_FULL_WORKFLOW),
            (Run.WORKFLOW, FunctionPermission.START_WAREHOUSE_WORKFLOW),
        ):
            if start_permission in permissions:
                context.state_machines.start_execution(workflow, _EXECUTION_NAME, input_json)
            if FunctionPermission.DESCRIBE_EXECUTIONS in permissions:
                context.state_machines.get_execution_status(workflow, _EXECUTION_NAME)
        yield Finding.from_success("Each role can start its workflows.")

    return Probe(Check.WORKFLOWS, check_workflows, describe_missing_route("Step Functions"))


def build_sts_probe() -> Probe:
    def check_sts() -> Iterator[Finding]:
        with translate_aws_errors("GetCallerIdentity"):
            endpoint_url = check_sts_endpoint()
        yield Finding.from_success(f"{endpoint_url} accepted the role's credentials.")

    remediations = {"RegionDisabledException": "Activate this region's STS endpoint in IAM's account settings."}
    return Probe(Check.STS, check_sts, describe_missing_route("STS"), remediations)


def build_outbound_probe(context: ServiceContext, request: ProbeRequest) -> Probe:
    url = request.outbound_url or context.settings.outbound_probe_url
    remediation = (
        f"Customers' stores are on the internet, like {url}. Use private subnets with a route to a NAT gateway, and "
        "allow outbound traffic on port 443. If a firewall allows only some hosts, pass one as --outbound-url."
    )

    def check_route() -> Iterator[Finding]:
        validator = EndpointValidator(context.settings.loopback_stores)
        try:
            send_request(validator, "GET", url, {}, None, deadline=time.monotonic() + request.timeout_seconds)
        except OfframpError as error:
            # The error's message advises a customer about its store.
            yield Finding.from_failure(f"GET {url} failed with {error.store_code}.", remediation)
        else:
            yield Finding.from_success(f"{url} responded.")

    return Probe(Check.OUTBOUND, check_route, remediation)
