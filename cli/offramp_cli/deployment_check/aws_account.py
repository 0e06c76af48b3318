"""Checks of the AWS account's quotas. They use the operator's credentials, because no function may read them."""

from offramp.common.probe_models import Finding
from offramp_cli.deployment_check.session import OperatorSession, translate_operator_errors

_MIN_CONCURRENCY = 100


def check_concurrency(session: OperatorSession) -> list[Finding]:
    with translate_operator_errors():
        limit = session.lambda_client.get_account_settings()["AccountLimit"]["UnreservedConcurrentExecutions"]
    message = f"The AWS account allows {limit:,} unreserved concurrent executions."
    if limit < _MIN_CONCURRENCY:
        return [Finding.from_warning(message, "Request 1,000 in Service Quotas, or exports will throttle the API.")]
    return [Finding.from_success(message)]


def check_mail_sandbox(session: OperatorSession) -> list[Finding]:
    with translate_operator_errors():
        has_production_access = session.ses.get_account()["ProductionAccessEnabled"]
    if has_production_access:
        return [Finding.from_success(f"SES has production access in {session.region}.")]
    message = f"SES is in its sandbox in {session.region}, so it rejects mail to customers' admins."
    return [Finding.from_failure(message, "Request production access in the SES console.")]
