"""The deployed API, called as the host calls it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

import httpx

from offramp.common.deployment import (
    CHECK_ACTOR_ID_PREFIX,
    DELTA_SHARING_PATH_PREFIX,
    HOSTED_COPY_PATH_PREFIX,
    MANAGEMENT_PATH_PREFIX,
)
from offramp.common.probe_models import Finding
from offramp.errors import Code, OfframpError
from offramp_cli.client.api import Failure
from offramp_cli.deployment_check.session import OperatorSession

# API Gateway times out after 30 seconds, so a request that exceeds this timeout has no effect afterwards.
_TIMEOUT = httpx.Timeout(31, connect=5)


class ManagementApiClient:
    """Acts for one account, as an admin with a unique `actor_id`. A job's `startedBy` then shows who started it."""

    def __init__(self, session: OperatorSession, url: str, account: str) -> None:
        self.url = url
        self._encoded_account = quote(account, safe="")
        self.account_path = f"{MANAGEMENT_PATH_PREFIX}/{self._encoded_account}"
        self.actor_id = CHECK_ACTOR_ID_PREFIX + secrets.token_hex(4)
        self.http = httpx.Client(base_url=url, timeout=_TIMEOUT)
        self._session = session

    def close(self) -> None:
        self.http.close()

    def call_management_api(self, method: str, path: str) -> httpx.Response:
        """Send a signed request for `path` under the account. Raises OfframpError for an error status."""
        headers = {
            "Offramp-Account": self._encoded_account,
            "Offramp-Actor-Kind": "user",
            "Offramp-Actor-Id": self.actor_id,
            "Offramp-Actor-Role": "admin",
            "Offramp-Actor-Name": quote("Deployment check"),
        }
        request = self.http.build_request(method, self.account_path + path, headers=headers)
        self._session.sign_request(request)
        with translate_connection_errors():
            response = self.http.send(request)
        if response.is_error:
            raise _parse_error_response(response)
        return response


@contextmanager
def translate_connection_errors() -> Iterator[None]:
    try:
        yield
    except httpx.RequestError as error:
        # The rest of the URL can be a signed link.
        message = (
            f"The request to {error.request.url.host} failed: {str(error) or type(error).__name__}. "
            "If that is your publicUrl, check its DNS record, its certificate and its API mapping."
        )
        raise OfframpError(Code.SERVICE_UNAVAILABLE, message) from None


def check_routes(api: ManagementApiClient) -> list[Finding]:
    """Check that the public URL leads to the functions, and that they reject a request without credentials."""
    for path, expected_status in (
        ("/v1/exports/full-jobs/none", httpx.codes.UNAUTHORIZED),
        (f"{HOSTED_COPY_PATH_PREFIX}/runs", httpx.codes.UNAUTHORIZED),
        (f"{DELTA_SHARING_PATH_PREFIX}/shares", httpx.codes.UNAUTHORIZED),
        ("/portal", httpx.codes.UNAUTHORIZED),
        (f"{api.account_path}/full-jobs", httpx.codes.FORBIDDEN),
    ):
        with translate_connection_errors():
            status = api.http.get(path).status_code
        if status != expected_status:
            message = f"GET {api.url}{path} without credentials returned {status} instead of {expected_status}."
            remediation = "Map publicUrl to the API's $default stage, with no path. For a 5xx, read the access log."
            return [Finding.from_failure(message, remediation)]
    return [Finding.from_success(f"{api.url} responds, and rejects requests without credentials.")]


def _parse_error_response(response: httpx.Response) -> OfframpError:
    prefix = f"{response.request.method} {response.request.url.path} returned {response.status_code}"
    try:
        return Failure.model_validate(response.json()["error"]).to_error(f"{prefix}: ")
    except (ValueError, KeyError, TypeError):
        if response.status_code == httpx.codes.FORBIDDEN:
            remediation = "Your role needs execute-api:Invoke, and a proxy at publicUrl must not change the request."
            return OfframpError(Code.FORBIDDEN, f"{prefix}. {remediation}")
        return OfframpError(Code.SERVICE_UNAVAILABLE, f"{prefix}. Read the API's access log.")
