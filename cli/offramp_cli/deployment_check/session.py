"""The operator's AWS credentials and clients."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import boto3
import httpx
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from offramp.common.probe_models import Finding
from offramp.errors import Code, OfframpError
from offramp_cli.signing import sign_request

# The callers enforce deadlines. A shorter read timeout would make botocore invoke a slow function a second time.
_CONFIG = Config(connect_timeout=5, read_timeout=900, retries={"mode": "standard", "total_max_attempts": 5})


class OperatorSession:
    def __init__(self, profile: str | None, region: str | None) -> None:
        with translate_operator_errors():
            session = boto3.Session(profile_name=profile, region_name=region)
            if not session.region_name:
                raise OfframpError(Code.INVALID_REQUEST, "No AWS region is configured. Pass the stack's as --region.")
            if (credentials := session.get_credentials()) is None:
                raise OfframpError(Code.INVALID_REQUEST, "No AWS credentials were found. Sign in, or pass --profile.")
            self.region = session.region_name
            self._credentials = credentials
            self.cloudformation = session.client("cloudformation", config=_CONFIG)
            self.lambda_client = session.client("lambda", config=_CONFIG)
            self.ses = session.client("sesv2", config=_CONFIG)

    def sign_request(self, request: httpx.Request) -> None:
        with translate_operator_errors():
            sign_request(request, self._credentials.get_frozen_credentials(), self.region)


@contextmanager
def translate_operator_errors() -> Iterator[None]:
    """Convert botocore's errors in the block to OfframpError. A denial gets its remediation."""
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        message = f"{str(error).rstrip('.')}."
        if "AccessDenied" in message:
            remediation = "Attach the stack's DeploymentCheckPolicyArn to your role, or call grant_deployment_check."
            raise OfframpError(Code.FORBIDDEN, f"{message} {remediation}") from None
        raise OfframpError(Code.SERVICE_UNAVAILABLE, message) from None


def wait_for_findings(future: Future[list[Finding]], deadline: float) -> list[Finding]:
    """Return the result of `future`, or a finding for its error or for its timeout at the monotonic `deadline`."""
    try:
        return future.result(max(0, deadline - time.monotonic()))
    except TimeoutError:
        return [Finding.from_failure("The request timed out.", "Check this machine's network, or raise --timeout.")]
    except OfframpError as error:
        # A denial of the operator's request says nothing about the stack.
        return [(Finding.from_skip if error.code is Code.FORBIDDEN else Finding.from_failure)(error.message)]
