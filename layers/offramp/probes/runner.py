"""Runs probes concurrently under one deadline, and turns their errors into findings."""

import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from offramp.aws.errors import AwsError
from offramp.aws.telemetry import log_exception
from offramp.common.probe_models import Check, Finding
from offramp.common.timers import start_in_background
from offramp.errors import OfframpError

_CONNECTION_ERROR_CODES = {
    "ConnectTimeoutError",
    "ConnectionClosedError",
    "EndpointConnectionError",
    "ProxyConnectionError",
    "ReadTimeoutError",
    "SSLError",
}
_ACCESS_REMEDIATION = (
    "The stack grants this action. Look for a service control policy, a permissions boundary, a VPC endpoint policy "
    "or a resource policy that denies it, and for manual changes to the function's role."
)
_DEFAULT_REMEDIATION = "If a second check fails too, run CloudFormation's drift detection on the stack."


@dataclass(frozen=True)
class Probe:
    check: Check
    action: Callable[[], Iterable[Finding]]
    timeout_remediation: str
    """Also applies if no connection to an AWS service can be opened."""
    remediations: Mapping[str, str] = field(default_factory=dict)
    """Maps a substring of an AWS error's code or message to its remediation. The first match applies."""
    prerequisites: tuple[Check, ...] = ()


def describe_missing_route(service: str, endpoint_type: str = "an interface") -> str:
    return (
        f"Route the functions' subnets to a NAT gateway, or add {endpoint_type} endpoint for {service}. "
        "Their security group must allow outbound traffic on port 443."
    )


def run_probes(probes: Iterable[Probe], timeout_seconds: float) -> dict[Check, list[Finding]]:
    """Return the findings of `probes`, each of which must follow its prerequisites.

    A probe that exceeds `timeout_seconds` fails, and its thread is abandoned: socket timeouts apply to each address
    and each attempt, and none applies to a DNS lookup.
    """
    deadline = time.monotonic() + timeout_seconds
    started: dict[Check, tuple[Probe, Future[list[Finding]]]] = {}

    def wait_for_findings(check: Check) -> list[Finding]:
        probe, future = started[check]
        try:
            return wait_for_prerequisites(probe) or future.result(max(0, deadline - time.monotonic()))
        except TimeoutError:
            return [Finding.from_failure(f"No response within {timeout_seconds:.0f} s.", probe.timeout_remediation)]

    def wait_for_prerequisites(probe: Probe) -> list[Finding]:
        """Return a finding that skips `probe`, or none if all its prerequisites pass."""
        for check in probe.prerequisites:
            if not all(finding.is_successful for finding in wait_for_findings(check)):
                return [Finding.from_unmet_prerequisite(check)]
        return []

    def run_probe(probe: Probe) -> list[Finding]:
        return wait_for_prerequisites(probe) or _collect_findings(probe)

    for probe in probes:
        started[probe.check] = probe, start_in_background(partial(run_probe, probe))
    return {check: wait_for_findings(check) for check in started}


def _collect_findings(probe: Probe) -> list[Finding]:
    try:
        return list(probe.action())
    except AwsError as error:
        return [_describe_aws_error(error, probe)]
    except OfframpError as error:
        return [Finding.from_failure(error.message)]
    except Exception as error:
        log_exception(error)
        return [Finding.from_failure(f"The probe raised {type(error).__name__}.", "Read the function's log.")]


def _describe_aws_error(error: AwsError, probe: Probe) -> Finding:
    # botocore's message names the endpoint, or the role, the action and the type of policy that denied it.
    message = str(error.__cause__ or error)
    if error.code in _CONNECTION_ERROR_CODES:
        return Finding.from_failure(message, probe.timeout_remediation)
    remediations = [*probe.remediations.items(), ("AccessDenied", _ACCESS_REMEDIATION)]
    matches = (remediation for substring, remediation in remediations if substring in message)
    return Finding.from_failure(message, next(matches, _DEFAULT_REMEDIATION))
