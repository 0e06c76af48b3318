"""Invokes each function with a probe request."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from pydantic import ValidationError

from offramp.common.deployment import PROBE_REQUEST_KEY, FunctionPermission
from offramp.common.probe_models import Check, Finding, ProbeRequest, ProbeResponse
from offramp.common.timers import start_in_background
from offramp.errors import Code, OfframpError
from offramp_cli.deployment_check.report import Report
from offramp_cli.deployment_check.session import OperatorSession, translate_operator_errors
from offramp_cli.deployment_check.stack import DeployedFunction

# All functions use one database role and one catalog, so only this one checks them.
_CATALOG_FUNCTION = "full_plan"
# The last batch gets at least the timeout of its probes, plus time for a cold start.
_LAST_BATCH_RESERVE_FACTOR = 1.3


def check_functions(
    session: OperatorSession,
    functions: Sequence[DeployedFunction],
    request: ProbeRequest,
    report: Report,
    deadline: float,
) -> None:
    """Add the findings of `functions` to `report`, by the monotonic `deadline`.

    They run in two batches, because a new AWS account allows only 10 concurrent executions.
    """
    ordered_functions = sorted(functions, key=_is_prerequisite, reverse=True)
    batch_size = (len(functions) + 1) // 2
    for batch, batch_deadline in (
        (ordered_functions[:batch_size], deadline - request.timeout_seconds * _LAST_BATCH_RESERVE_FACTOR),
        (ordered_functions[batch_size:], deadline),
    ):
        futures = [start_in_background(partial(_invoke_function, session, function, request)) for function in batch]
        for function, future in zip(batch, futures, strict=True):
            response = _wait_for_response(future, batch_deadline)
            for check, findings in response.findings.items():
                report.add_findings(check, findings, function.name)
            request = request.copy_with_changes(ciphertext=request.ciphertext or response.ciphertext)


def _is_prerequisite(function: DeployedFunction) -> bool:
    """Return whether `function` creates a ciphertext for others to decrypt, or an object that it may not delete."""
    grants = function.grants
    return FunctionPermission.ENCRYPT in grants.permissions or not all(map(grants.is_deletable, grants.write_prefixes))


def _invoke_function(session: OperatorSession, function: DeployedFunction, request: ProbeRequest) -> ProbeResponse:
    if function.name != _CATALOG_FUNCTION:
        request = request.copy_with_changes(account=None, store_account=request.account)
    with translate_operator_errors():
        invocation = session.lambda_client.invoke(
            FunctionName=function.arn, Payload=json.dumps({PROBE_REQUEST_KEY: request.model_dump()})
        )
        payload = json.load(invocation["Payload"])
    if "FunctionError" in invocation:
        message = f"The function failed with {payload.get('errorType')}: {payload.get('errorMessage')}"
        return _build_response(Finding.from_failure(message, "Read its log. If it is a timeout, check the routes."))
    try:
        response = ProbeResponse.model_validate(payload)
    except ValidationError:
        return _build_response(Finding.from_failure("The response is invalid.", "Use the deployed version of Offramp."))
    findings = response.findings | {Check.FUNCTIONS: [Finding.from_success("Each function started and responded.")]}
    return response.copy_with_changes(findings=findings)


def _wait_for_response(future: Future[ProbeResponse], deadline: float) -> ProbeResponse:
    try:
        return future.result(max(0, deadline - time.monotonic()))
    except TimeoutError:
        return _build_response(Finding.from_failure("The invocation timed out.", "Read the log, or raise --timeout."))
    except OfframpError as error:
        if error.code is Code.FORBIDDEN:
            raise
        remediation = "If the function was inactive or throttled, run the check again in a few minutes."
        return _build_response(Finding.from_failure(error.message, remediation))


def _build_response(finding: Finding) -> ProbeResponse:
    return ProbeResponse(findings={Check.FUNCTIONS: [finding]})
