"""Sends one HTTP request to a validated IP address, with no proxy, no redirect and no second DNS lookup."""

import socket
import ssl
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from http.client import HTTPException
from threading import Timer
from typing import BinaryIO
from urllib.parse import SplitResult, urlsplit

# Unlike urllib3's connections, these wait for "100 Continue", so an error is received before a large body is sent.
from botocore.awsrequest import AWSHTTPConnection, AWSHTTPSConnection
from urllib3.connection import HTTPConnection
from urllib3.exceptions import ConnectTimeoutError, HTTPError, NewConnectionError, ReadTimeoutError

from offramp.delivery.endpoint_validation import EndpointValidator
from offramp.errors import Code, OfframpError

_CONNECT_TIMEOUT_SECONDS = 4
_IDLE_TIMEOUT_SECONDS = 60
_MAX_ADDRESS_COUNT = 2
_MAX_RESPONSE_BYTES = 16_384
_BLOCK_BYTES = 262_144


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    body: bytes


def send_request(
    validator: EndpointValidator,
    method: str,
    url: str,
    headers: Mapping[str, str | bytes],
    body: BinaryIO | None,
    deadline: float,
) -> Response:
    """Send the request and return the response, its body truncated. `deadline` is a `time.monotonic` value."""
    url_parts = urlsplit(url)
    addresses = validator.resolve_addresses(url)[:_MAX_ADDRESS_COUNT]
    try:
        with (
            closing(_connect_to_first_reachable(addresses, url_parts, deadline)) as connection,
            _enforce_deadline(deadline, connection.sock),
        ):
            connection.timeout = _IDLE_TIMEOUT_SECONDS
            all_headers = {**headers, "Host": url_parts.netloc}
            connection.request(method, url_parts.path, body, all_headers, preload_content=False, decode_content=False)  # type: ignore[arg-type]
            with connection.getresponse() as response:
                return Response(response.status, response.headers, response.read(_MAX_RESPONSE_BYTES))
    except (OSError, HTTPException, HTTPError) as error:
        raise _translate_connection_error(error, url_parts.netloc) from None


@contextmanager
def _enforce_deadline(deadline: float, sock: socket.socket) -> Iterator[None]:
    """Shut down `sock` at `deadline`. A socket timeout restarts with each byte, so it does not limit a slow store."""

    def shut_down_socket() -> None:
        # SSLSocket.shutdown would disable TLS while the other thread is still sending.
        with suppress(OSError):
            socket.socket.shutdown(sock, socket.SHUT_RDWR)

    timer = Timer(deadline - time.monotonic(), shut_down_socket)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _check_deadline(deadline)


def _check_deadline(deadline: float) -> None:
    if time.monotonic() >= deadline:
        raise TimeoutError


def _connect_to_first_reachable(addresses: Sequence[str], url_parts: SplitResult, deadline: float) -> HTTPConnection:
    for address in addresses:
        _check_deadline(deadline)
        with suppress(NewConnectionError, ConnectTimeoutError):
            connection = _create_connection(address, url_parts)
            connection._consume_headers = _skip_headers  # type: ignore[attr-defined]
            connection.connect()
            return connection
    raise ConnectionError


def _create_connection(address: str, url_parts: SplitResult) -> HTTPConnection:
    if url_parts.scheme == "http":
        port = url_parts.port or 80
        return AWSHTTPConnection(address, port, timeout=_CONNECT_TIMEOUT_SECONDS, blocksize=_BLOCK_BYTES)
    return AWSHTTPSConnection(
        address,
        url_parts.port or 443,
        timeout=_CONNECT_TIMEOUT_SECONDS,
        blocksize=_BLOCK_BYTES,
        ssl_context=_get_tls_context(),
        server_hostname=url_parts.hostname,
    )


def _skip_headers(response_stream: BinaryIO) -> None:
    """Skip the headers of a "100 Continue" response. botocore's version loops forever if the stream ends in them."""
    while response_stream.readline(_MAX_RESPONSE_BYTES).strip():
        pass


@cache
def _get_tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _translate_connection_error(error: Exception, host: str) -> OfframpError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return OfframpError(
            Code.ENDPOINT_REFUSED,
            f"The certificate of {host} is not trusted ({error.verify_message.rstrip('.')}). "
            "Install a valid certificate from a public certificate authority.",
            store_code="CertificateInvalid",
        )
    if isinstance(error, ssl.SSLError) and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return OfframpError(
            Code.ENDPOINT_REFUSED, f"{host} does not support HTTPS. Check the endpoint's port.", store_code="NotHttps"
        )
    if isinstance(error, TimeoutError | ReadTimeoutError):
        return OfframpError(
            Code.STORE_UNAVAILABLE,
            f"The request to {host} timed out. Check that the store is up.",
            store_code="Timeout",
        )
    return OfframpError(
        Code.STORE_UNAVAILABLE,
        f"The connection to {host} failed. Check that the store is up and can be reached from the internet.",
        store_code="ConnectionFailed",
    )
