"""Reads one account's objects from a store.

Requests are signed by botocore and sent with http.client, because an SDK client needs several times the CPU for each
one, and an export can make millions.
"""

import random
import re
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from http.client import HTTPConnection, HTTPException, HTTPMessage, IncompleteRead
from typing import Self
from urllib.parse import quote, unquote_plus

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import BotoCoreError, ClientError

from offramp.attachment_stores.endpoint import Endpoint, resolve_endpoint
from offramp.catalog.diagnostics import format_key_path
from offramp.catalog.model import StoreSection
from offramp.catalog.object_keys import bind_prefix, build_object_key
from offramp.errors import Code, OfframpError

_MAX_ATTEMPTS = 6
_BASE_BACKOFF_SECONDS = 0.1
_ENDPOINT_TTL_SECONDS = 60  # so that a rotated secret takes effect
_MAX_DOCUMENT_BYTES = 8 * 2**20  # of a listing or an error
_ERROR_CODE = re.compile(rb"<Code>([\w.]{1,64})</Code>")
_LISTING_ENTRY = re.compile(r"<Key>([^<]*)</Key>.*?<Size>(\d+)</Size>", re.DOTALL)
# MinIO rejects a key that it could not have stored, such as one with "//".
_MISSING_CODES = ("NoSuchKey", "XMinioInvalidObjectName", "XMinioInvalidResourceName", "KeyTooLongError")
_CREDENTIALS_REMEDIATION = "Check the credentials."
_REMEDIATIONS = {
    "AccessDenied": "Allow s3:GetObject on the prefix and s3:ListBucket on the bucket; set kms_key_arn for SSE-KMS.",
    "NoSuchBucket": "Check bucket and endpoint.",
    "InvalidObjectState": "An object is archived. Restore it, or make its key NULL in the catalog's SQL.",
    "InvalidAccessKeyId": _CREDENTIALS_REMEDIATION,
    "SignatureDoesNotMatch": _CREDENTIALS_REMEDIATION,
    "ExpiredToken": _CREDENTIALS_REMEDIATION,
}


@dataclass(frozen=True)
class ObjectStart:
    """The first bytes of an object, and the size and ETag of the version that they belong to."""

    content: bytes
    size: int
    etag: str


@dataclass(frozen=True)
class _Response:
    status: int
    headers: HTTPMessage
    content: bytes

    @property
    def error_code(self) -> str:
        match = _ERROR_CODE.search(self.content) if self.status >= 300 else None
        return match[1].decode() if match else f"HTTP {self.status}"


class ObjectChangedError(OfframpError):
    """An object was replaced or deleted between two reads of it."""


class StoreReader:
    """A thread-safe reader of the objects under the prefix that `account` has in the store `name`.

    Each `key` is relative to that prefix. One that would leave the prefix is not requested, and counts as missing.
    Raises ATTACHMENTS_DENIED, or the retryable ATTACHMENTS_UNAVAILABLE. No message contains a key.
    """

    def __init__(self, name: str, store: StoreSection, account: str) -> None:
        self._subject = format_key_path("stores", name)
        if (prefix := bind_prefix(store.prefix, account)) is None:
            message = f"{self._subject}.prefix: the account's id has a slash or is a dot segment, so it has no prefix."
            raise OfframpError(Code.ATTACHMENTS_DENIED, message)
        self._prefix = prefix
        self._bucket = store.bucket
        self._endpoint = _resolve_cached_endpoint(self._subject, store, time.monotonic() // _ENDPOINT_TTL_SECONDS)
        self._bucket_path = self._endpoint.bucket_url.path.rstrip("/")
        self._idle_connections: list[HTTPConnection] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._idle_connections:
            self._idle_connections.pop().close()

    def get_object_key(self, key: str) -> str | None:
        """Return `key` with the prefix, or None if it would leave the prefix."""
        return build_object_key(self._prefix, key)

    def fetch_size(self, key: str) -> int | None:
        """Return the object's size in bytes, or None if it is missing."""
        if (path := self._build_path(key)) is None:
            return None
        response = self._send_request("HEAD", path)
        if response.status == 200:
            return self._parse_size(response)
        # The response to a HEAD has no error code, which alone tells a missing object from a missing bucket.
        start = self.read_start(key, 0)
        return start.size if start else None

    def read_start(self, key: str, max_byte_count: int) -> ObjectStart | None:
        """Return up to `max_byte_count` bytes from the start of the object, or None if it is missing."""
        if (path := self._build_path(key)) is None:
            return None
        response = self._send_request("GET", path, max_byte_count=max_byte_count)
        if response.status == 200:
            return ObjectStart(response.content, self._parse_size(response), response.headers.get("etag", ""))
        if response.error_code in _MISSING_CODES:
            return None
        raise self._build_response_error(response)

    def read_range(self, key: str, start: ObjectStart, byte_range: range) -> bytes:
        """Return `byte_range` of the version that `start` was read from. Raises ObjectChangedError if it is gone."""
        path, bounds = self._build_path(key), f"{byte_range.start}-{byte_range.stop - 1}"
        assert path is not None, "`start` was read from it"
        if not start.etag:
            raise self._build_error("a response has no ETag", "Check endpoint.")
        headers = {"range": f"bytes={bounds}", "if-match": start.etag}
        response = self._send_request("GET", path, headers=headers, max_byte_count=len(byte_range))
        if response.status == 206:
            # Compared here too, because a store can ignore If-Match.
            version = response.headers.get("etag"), response.headers.get("content-range"), len(response.content)
            if version == (start.etag, f"bytes {bounds}/{start.size}", len(byte_range)):
                return response.content
        elif response.status not in (404, 412, 416):
            raise self._build_response_error(response)
        message = f"{self._subject}: an object was replaced or deleted while it was read. Try again."
        raise ObjectChangedError(Code.ATTACHMENTS_UNAVAILABLE, message)

    def list_sizes(self, after_key: str) -> dict[str, int]:
        """Return the sizes, by key, of up to 1,000 objects that sort after `after_key`."""
        parameters = {"encoding-type": "url", "list-type": "2", "prefix": self._prefix}
        if after_key:
            parameters["start-after"] = self._prefix + after_key
        query = "&".join(f"{name}={quote(value, safe='')}" for name, value in parameters.items())
        response = self._send_request("GET", self._bucket_path or "/", query)
        if response.status != 200:
            raise self._build_response_error(response)
        entries = _LISTING_ENTRY.findall(response.content.decode(errors="replace"))
        return {unquote_plus(key).removeprefix(self._prefix): int(size) for key, size in entries}

    def _build_path(self, key: str) -> str | None:
        object_key = self.get_object_key(key)
        return object_key and f"{self._bucket_path}/{quote(object_key)}"

    def _send_request(
        self,
        method: str,
        path: str,
        query: str = "",
        *,
        headers: Mapping[str, str] | None = None,
        max_byte_count: int = _MAX_DOCUMENT_BYTES,
    ) -> _Response:
        """Return the response, with up to `max_byte_count` bytes of its body. Retries transient failures."""
        for attempt_index in range(_MAX_ATTEMPTS):
            if attempt_index:
                time.sleep(random.uniform(0, _BASE_BACKOFF_SECONDS * 2**attempt_index))
            try:
                response = self._send_attempt(method, path, query, headers or {}, max_byte_count)
            except ssl.SSLCertVerificationError as error:
                raise self._build_error(
                    f"the certificate is invalid ({error.verify_message})", "Check endpoint."
                ) from None
            except (OSError, HTTPException, BotoCoreError, ClientError) as error:
                cause = type(error).__name__
                continue
            if response.status < 500 and response.status not in (408, 429):
                return response
            cause = response.error_code
        raise OfframpError(
            Code.ATTACHMENTS_UNAVAILABLE,
            f"{self._subject}: {_MAX_ATTEMPTS} attempts to read from the bucket {self._bucket} failed, "
            f"the last with {cause}. Check the store and the network.",
        )

    def _send_attempt(
        self, method: str, path: str, query: str, headers: Mapping[str, str], max_byte_count: int
    ) -> _Response:
        endpoint = self._endpoint
        url, target = endpoint.bucket_url, f"{path}?{query}" if query else path
        request = AWSRequest(method, f"{url.scheme}://{url.netloc}{target}", {"host": url.netloc, **headers})
        S3SigV4Auth(endpoint.credentials.get_frozen_credentials(), "s3", endpoint.region).add_auth(request)
        try:
            connection = self._idle_connections.pop()
        except IndexError:
            connection = endpoint.create_connection()
        is_reusable = False
        try:
            connection.request(method, target, headers=dict(request.headers.items()))
            with connection.getresponse() as response:
                read_limit = max_byte_count if response.status < 300 else _MAX_DOCUMENT_BYTES
                expected_count = min(response.length or 0, read_limit)
                # http.client does not report a body that ends early if the read has a limit.
                if len(content := response.read(read_limit)) < expected_count:
                    raise IncompleteRead(b"")
                is_reusable = response.isclosed()
                return _Response(response.status, response.headers, content)
        finally:
            if not is_reusable:
                connection.close()
            self._idle_connections.append(connection)

    def _parse_size(self, response: _Response) -> int:
        # Without it, a body that was cut off could not be told from a complete one.
        length = response.headers.get("content-length", "")
        if not length.isdecimal() or "transfer-encoding" in response.headers:
            raise self._build_error("a response has no Content-Length", "The store must return objects unchanged.")
        return int(length)

    def _build_response_error(self, response: _Response) -> OfframpError:
        remediation = _REMEDIATIONS.get(response.error_code, "Check bucket, endpoint and region.")
        region = response.headers.get("x-amz-bucket-region", "")
        if re.fullmatch(r"[\w-]+", region) and region != self._endpoint.region:
            remediation = f'Set region = "{region}".'
        return self._build_error(f"the bucket {self._bucket} answered {response.error_code}", remediation)

    def _build_error(self, cause: str, remediation: str) -> OfframpError:
        return OfframpError(Code.ATTACHMENTS_DENIED, f"{self._subject}: {cause}. {remediation}")


@lru_cache(maxsize=32)
def _resolve_cached_endpoint(subject: str, store: StoreSection, _period: float) -> Endpoint:
    return resolve_endpoint(subject, store)
