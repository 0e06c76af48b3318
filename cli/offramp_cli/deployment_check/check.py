"""Runs the checks in order, and divides the timeout among them."""

import time
from contextlib import closing
from functools import partial

import httpx

from offramp.common.probe_models import Check, Finding, ProbeRequest
from offramp.common.timers import start_in_background
from offramp.errors import Code, OfframpError
from offramp_cli.deployment_check import aws_account
from offramp_cli.deployment_check.api import ManagementApiClient, check_routes
from offramp_cli.deployment_check.export import ExportCheck
from offramp_cli.deployment_check.functions import check_functions
from offramp_cli.deployment_check.report import Report
from offramp_cli.deployment_check.session import OperatorSession, wait_for_findings
from offramp_cli.deployment_check.stack import find_stack

_API_RESERVE_SECONDS = 3
# Without these, the export would hang or fail, and raise alarms.
_EXPORT_PREREQUISITES = (
    Check.FUNCTIONS,
    Check.TABLES,
    Check.BUCKET,
    Check.SECRET,
    Check.CONNECTION,
    Check.ACCOUNT,
    Check.CATALOG,
    Check.EXPORT_SIZE,
    Check.EVENT_BUS,
    Check.WORKFLOWS,
    Check.API,
)


def check_deployment(
    stack_name: str,
    account: str,
    *,
    region: str | None,
    profile: str | None,
    outbound_url: str | None,
    timeout_seconds: float,
) -> Report:
    """Check the stack `stack_name` with `account`, printing the findings. Raises if the stack cannot be read."""
    deadline = time.monotonic() + timeout_seconds
    # The timeout of each step that can hang. The steps normally take seconds, and the export gets the rest.
    step_seconds = timeout_seconds / 4
    request = ProbeRequest(
        timeout_seconds=step_seconds, account=account, outbound_url=outbound_url and _parse_url(outbound_url)
    )
    session = OperatorSession(profile, region)
    stack = find_stack(session, stack_name, step_seconds)
    report = Report()
    report.add_findings(Check.STACK, [stack.check_status()])
    report.print_findings()

    with closing(ManagementApiClient(session, stack.url, account)) as api:
        futures = {
            Check.CONCURRENCY: start_in_background(partial(aws_account.check_concurrency, session)),
            Check.MAIL_SANDBOX: start_in_background(partial(aws_account.check_mail_sandbox, session)),
        }
        check_functions(session, stack.functions, request, report, deadline - _API_RESERVE_SECONDS)
        # It starts after the probes, so that it causes no further cold starts.
        futures[Check.API] = start_in_background(partial(check_routes, api))
        step_deadline = min(deadline, time.monotonic() + step_seconds)
        for check, future in futures.items():
            report.add_findings(check, wait_for_findings(future, step_deadline))
        report.print_findings()

        if unmet_check := next((check for check in _EXPORT_PREREQUISITES if not report.has_passed(check)), None):
            report.add_findings(Check.EXPORT, [Finding.from_unmet_prerequisite(unmet_check)])
            report.print_findings()
        else:
            ExportCheck(api, report, deadline).run_check()
    return report


def _parse_url(raw_url: str) -> str:
    """Return `raw_url` with a path. The function decides whether it may connect to it."""
    try:
        url = httpx.URL(raw_url.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo:
        raise OfframpError(Code.INVALID_REQUEST, "--outbound-url must be a URL like https://storage.example.com/.")
    return str(url.copy_with(path=url.path))
