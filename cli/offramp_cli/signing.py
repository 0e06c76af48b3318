"""IAM signatures for requests to the management API."""

import httpx
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials, ReadOnlyCredentials


def sign_request(request: httpx.Request, credentials: Credentials | ReadOnlyCredentials, region: str) -> None:
    """Add the headers of Signature Version 4 to `request`."""
    signed_request = AWSRequest(request.method, str(request.url), data=request.read())
    SigV4Auth(credentials, "execute-api", region).add_auth(signed_request)
    request.headers.update(dict(signed_request.headers.items()))
