"""A write-only client for a customer's bucket.

Requests are signed by botocore but not sent by an S3 client. That client follows redirects, adds checksum headers that
other stores reject, and reads credentials, endpoints and proxies from the environment.
"""

import base64
import hashlib
import io
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO
from urllib.parse import quote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from offramp.delivery import transport
from offramp.delivery.assume_role import assume_role
from offramp.delivery.aws_regions import build_s3_host
from offramp.delivery.destination import Destination, Store
from offramp.delivery.endpoint_validation import EndpointValidator, Resolver, resolve_host
from offramp.delivery.errors import GOOGLE_OVERWRITE_MESSAGE, is_overwrite_error, translate_error_response
from offramp.errors import Code, OfframpError
from offramp.formats.content_types import get_content_type

# Covers all files of a step, so that the step ends before its Lambda function times out. A retry sends only the rest.
DELIVERY_TIMEOUT_SECONDS = 240
# The connection test is a synchronous request, and the API gateway times out after 29 seconds.
CONNECTION_TEST_TIMEOUT_SECONDS = 10
_EXPECT_CONTINUE_THRESHOLD_BYTES = 65_536


@dataclass(frozen=True)
class ConnectionCheck:
    """The result of a successful connection test."""

    key: str
    deleted: bool
    message: str


@dataclass(frozen=True)
class CustomerBucket:
    """A client for `destination`. All timeouts are measured from `opened_at`."""

    destination: Destination
    credentials: Credentials = field(repr=False)
    endpoint_validator: EndpointValidator
    opened_at: float = field(default_factory=time.monotonic)

    def put_object(self, path: str, body: bytes | BinaryIO) -> None:
        """Upload `body` to `path` under the destination's prefix, without retries. A file is sent from offset 0."""
        self._upload_object(path, body, DELIVERY_TIMEOUT_SECONDS)

    def ensure_object(self, path: str, body: bytes) -> None:
        """Like `put_object`, but succeeds if `path` exists and the store forbids overwriting it."""
        try:
            self.put_object(path, body)
        except OfframpError as error:
            if not is_overwrite_error(error):
                raise

    def check_connection(self, product_name: str) -> ConnectionCheck:
        """Upload a test object and try to delete it. Raises only if the upload fails."""
        path = f"_{product_name}/connection-check.txt"
        key = self.destination.build_key(path)
        content = f"{product_name} can write to this folder. You may delete this file.\n".encode()
        self._upload_object(path, content, CONNECTION_TEST_TIMEOUT_SECONDS)
        with suppress(OfframpError):
            self._send_signed_request("DELETE", path, {}, None, CONNECTION_TEST_TIMEOUT_SECONDS)
            return ConnectionCheck(key, deleted=True, message=f"Wrote {key} and deleted it again.")
        advice = GOOGLE_OVERWRITE_MESSAGE if self.destination.store is Store.GCS else "Delivery does not need that."
        return ConnectionCheck(key, deleted=False, message=f"Wrote {key}, but could not delete it. {advice}")

    def _upload_object(self, path: str, body: bytes | BinaryIO, timeout_seconds: float) -> None:
        file = io.BytesIO(body) if isinstance(body, bytes) else body
        file.seek(0)
        # Every store accepts Content-MD5, and a bucket with Object Lock requires it.
        md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))  # type: ignore[call-overload]
        headers = {
            "Content-Length": str(file.seek(0, io.SEEK_END)),
            "Content-MD5": base64.b64encode(md5.digest()).decode(),
            "Content-Type": get_content_type(path),
        }
        file.seek(0)
        self._send_signed_request("PUT", path, headers, file, timeout_seconds)

    def _send_signed_request(
        self, method: str, path: str, headers: dict[str, str], body: BinaryIO | None, timeout_seconds: float
    ) -> None:
        url = f"{_build_bucket_url(self.destination)}/{quote(self.destination.build_key(path))}"
        request = AWSRequest(method, url, headers, body)
        S3SigV4Auth(self.credentials, "s3", self.destination.region).add_auth(request)
        signed_headers: dict[str, str | bytes] = dict(request.headers.items())
        if int(headers.get("Content-Length", 0)) > _EXPECT_CONTINUE_THRESHOLD_BYTES:
            signed_headers["Expect"] = b"100-continue"
        deadline = self.opened_at + timeout_seconds
        response = transport.send_request(self.endpoint_validator, method, url, signed_headers, body, deadline)
        # A store's console or a web server may return 200 and an ETag for any request, but it also returns a page.
        # The content type alone proves nothing: Google Cloud Storage labels its empty response text/html.
        is_web_page = "html" in response.headers.get("Content-Type", "") and response.body.strip()
        is_stored = "ETag" in response.headers and not is_web_page
        if not 200 <= response.status < 300 or (method == "PUT" and not is_stored):
            raise translate_error_response(response, self.destination)


def open_bucket(
    destination: Destination,
    *,
    secret: str | None,
    external_id: str | None,
    service_aws_account: str,
    allow_loopback: bool,
    resolver: Resolver = resolve_host,
) -> CustomerBucket:
    """Return a client for `destination` without sending a request to the store.

    A role is validated and assumed here, with `external_id`. Its credentials expire after one hour.
    """
    endpoint_validator = EndpointValidator(allow_loopback, resolver)
    endpoint_validator.validate_url(_build_bucket_url(destination))
    if destination.role_arn and external_id:
        credentials = assume_role(destination, external_id=external_id, service_aws_account=service_aws_account)
    elif destination.access_key_id and secret and secret.strip():
        credentials = Credentials(destination.access_key_id, secret.strip())
    elif destination.role_arn:
        raise OfframpError(Code.ROLE_REFUSED, "The role has no external ID. Save it again.", store_code="NoExternalId")
    else:
        raise OfframpError(Code.DELIVERY_REFUSED, "Enter the access key's secret.", store_code="NoSecret")
    return CustomerBucket(destination, credentials, endpoint_validator)


def _build_bucket_url(destination: Destination) -> str:
    if destination.endpoint:
        return f"{destination.endpoint}/{destination.bucket}"
    amazon_host = build_s3_host(destination.region)
    # Amazon's certificates cover the bucket name as a subdomain only if it is a single valid DNS label.
    if "." in destination.bucket or "_" in destination.bucket:
        return f"https://{amazon_host}/{destination.bucket}"
    return f"https://{destination.bucket}.{amazon_host}"
