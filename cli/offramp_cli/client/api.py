"""HTTP clients for the routes that take a key, with retries. The key is never sent to the file store."""

import ipaddress
import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from threading import Event
from typing import Annotated, ClassVar, Literal, TypeVar

import httpx
from pydantic import BaseModel, Field, ValidationError
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, stop_when_event_set

from offramp.errors import Code, OfframpError
from offramp_cli.formatting import escape_unprintable
from offramp_cli.verification.manifests import FullManifest

MAX_ATTEMPTS = 8
INITIAL_BACKOFF_SECONDS = 0.25
MAX_RETRY_AFTER_SECONDS = 300

_JOBS_PATH = "/v1/exports/full-jobs"
_TIMEOUT = httpx.Timeout(60, connect=10)
# The callers' threads bound the connections. By default, httpx closes each idle one while it has more than 20.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=None)
_MAX_ERROR_BYTES = 2**16
# Before the first response, these usually mean that the URL is wrong.
_CONNECT_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)

T = TypeVar("T")
ModelT = TypeVar("ModelT", bound=BaseModel)
JobId = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}$")]


class LinkRejectedError(OfframpError):
    """The file store answered a signed URL with a 4xx status, as it does when the URL has expired."""


class Failure(BaseModel):
    code: str
    message: str

    def to_error(self, message_prefix: str = "", retry_after: int | None = None) -> OfframpError:
        message = escape_unprintable(f"{message_prefix}{self.message[:1000]} ({self.code[:100]})")
        return OfframpError(Code.__members__.get(self.code, Code.INTERNAL), message, retry_after=retry_after)


class _ErrorResponse(BaseModel):
    error: Failure


class Progress(BaseModel):
    parts_done: int = Field(default=0, alias="partsDone")
    parts_total: int | None = Field(default=None, alias="partsTotal")


class Job(BaseModel):
    id: JobId
    status: Literal["queued", "running", "succeeded", "failed", "expired"]
    progress: Progress | None = None
    error: Failure | None = None


class ApiClient:
    KEY_NAME: ClassVar[str]
    KEY_PREFIX: ClassVar[str]

    def __init__(self, url: str, key: str, verify: ssl.SSLContext | bool = True) -> None:
        self.url = _parse_base_url(url)
        self._is_local = _is_loopback(httpx.URL(self.url))
        self._cancelled = Event()
        self._authorization = {"Authorization": f"Bearer {self._parse_key(key)}"}
        self._has_connected = False
        # With an explicit transport, httpx ignores the environment's proxy, which cannot reach a loopback address.
        transport = httpx.HTTPTransport(verify=verify, limits=_LIMITS) if self._is_local else None
        self._http = httpx.Client(timeout=_TIMEOUT, verify=verify, limits=_LIMITS, transport=transport)

    def close(self) -> None:
        self._http.close()

    def retry_on_transient_error(self, operation: Callable[[], T]) -> T:
        return Retrying(
            retry=retry_if_exception(_is_retryable),
            stop=stop_after_attempt(MAX_ATTEMPTS) | stop_when_event_set(self._cancelled),
            wait=_compute_backoff_seconds,
            sleep=self.sleep_unless_cancelled,
            reraise=True,
        )(operation)

    def cancel_requests(self) -> None:
        """Make `sleep_unless_cancelled` raise in every thread, and stop all retries."""
        self._cancelled.set()

    def resume_requests(self) -> None:
        self._cancelled.clear()

    def sleep_unless_cancelled(self, delay_seconds: float) -> None:
        if self._cancelled.wait(delay_seconds):
            raise OfframpError(Code.CANCELLED, "The download was cancelled.")

    @contextmanager
    def open_link(self, url: str | httpx.URL, offset: int) -> Iterator[httpx.Response]:
        """Stream the file at the signed `url` from `offset` (status 206) or from its start (200)."""
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
        with self._send_request("GET", self._validate_redirect_url(httpx.URL(url)), headers) as response:
            if not response.is_success:
                error = _build_unavailable_error(f"The file store returned status {response.status_code}")
                raise LinkRejectedError(error.code, error.message) if response.is_client_error else error
            yield response

    def _fetch_body(self, method: str, path: str, json: object = None) -> bytes:
        with self._open_response(method, path, json=json) as response:
            return read_body(response, FullManifest.MAX_BYTES + 1)

    def _fetch_model(
        self, model_type: type[ModelT], description: str, method: str, path: str, json: object = None
    ) -> ModelT:
        try:
            return model_type.model_validate_json(self._fetch_body(method, path, json))
        except ValidationError:
            message = f"{self.url} did not return {description}. Check the URL."
            raise OfframpError(Code.INVALID_REQUEST, message) from None

    @contextmanager
    def _open_response(self, method: str, path: str, offset: int = 0, json: object = None) -> Iterator[httpx.Response]:
        """Stream a successful response. A GET follows one redirect, with `open_link` at `offset`."""
        with self._send_request(method, self.url + path, self._authorization, json) as response:
            self._has_connected = True
            if response.is_success:
                yield response
                return
            if method != "GET" or response.next_request is None:
                raise self._parse_error_response(response)
        with self.open_link(response.next_request.url, offset) as store_response:
            yield store_response

    @contextmanager
    def _send_request(
        self, method: str, url: str | httpx.URL, headers: dict[str, str], json: object = None
    ) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, url, headers=headers, json=json) as response:
                yield response
        except httpx.RequestError as error:
            # httpx's messages contain no URL, so this does not leak a signed one.
            cause = escape_unprintable(str(error) or type(error).__name__)
            if self._has_connected or not isinstance(error, _CONNECT_ERRORS):
                raise _build_unavailable_error(f"The connection failed: {cause}") from None
            raise OfframpError(Code.INVALID_REQUEST, f"Cannot reach {self.url}: {cause}. Check the URL.") from None

    def _parse_key(self, raw_key: str) -> str:
        if match := re.fullmatch(rf"\s*(?:(?i:bearer)\s+)?({self.KEY_PREFIX}[!-~]+)\s*", raw_key):
            return match[1]
        raise OfframpError(
            Code.KEY_INVALID,
            f"The {self.KEY_NAME} is malformed: this command takes a key that begins with {self.KEY_PREFIX} "
            "and contains no spaces. Keys with xk_ are for offramp pull, and those with wk_ for offramp sync.",
        )

    def _validate_redirect_url(self, url: httpx.URL) -> httpx.URL:
        if url.scheme == "https" or (self._is_local and _is_loopback(url)):
            return url
        raise OfframpError(Code.ENDPOINT_REFUSED, "The service returned a link that is not HTTPS.")

    def _parse_error_response(self, response: httpx.Response) -> OfframpError:
        header = response.headers.get("Retry-After", "")
        retry_after = int(header) if re.fullmatch("[0-9]{1,9}", header) else None
        try:
            failure = _ErrorResponse.model_validate_json(read_body(response, _MAX_ERROR_BYTES)).error
        except ValidationError:
            status = response.status_code
            if response.is_server_error or status == httpx.codes.TOO_MANY_REQUESTS:
                return _build_unavailable_error(f"The service returned status {status}", retry_after)
            return OfframpError(Code.INVALID_REQUEST, f"{self.url} returned status {status}. Check the URL.")
        return failure.to_error(retry_after=retry_after)


class ExportApiClient(ApiClient):
    KEY_NAME = "export key"
    KEY_PREFIX = "xk_"

    def start_job(self) -> Job:
        """Return a new job, or the account's active one."""
        return self._request_job("POST", _JOBS_PATH)

    def get_job(self, job_id: str) -> Job:
        return self._request_job("GET", f"{_JOBS_PATH}/{job_id}")

    def get_manifest(self, job_id: str) -> bytes:
        return self.retry_on_transient_error(lambda: self._fetch_body("GET", f"{_JOBS_PATH}/{job_id}/manifest.json"))

    def open_part(self, job_id: str, part_number: int, offset: int) -> AbstractContextManager[httpx.Response]:
        """Stream the part as `open_link` does. Each call gets a new signed URL."""
        return self._open_response("GET", f"{_JOBS_PATH}/{job_id}/parts/{part_number}", offset)

    def _request_job(self, method: str, path: str) -> Job:
        return self.retry_on_transient_error(lambda: self._fetch_model(Job, "a job", method, path))


def _build_unavailable_error(cause: str, retry_after: int | None = None) -> OfframpError:
    message = f"{cause.removesuffix('.')}. Run the same command again to resume."
    return OfframpError(Code.SERVICE_UNAVAILABLE, message, retry_after=retry_after)


def _is_retryable(error: BaseException) -> bool:
    return (
        isinstance(error, OfframpError)
        and (error.is_retryable or error.code in (Code.RATE_LIMITED, Code.INTERNAL))
        and (error.retry_after or 0) <= MAX_RETRY_AFTER_SECONDS
    )


def _compute_backoff_seconds(state: RetryCallState) -> float:
    retry_after = getattr(state.outcome and state.outcome.exception(), "retry_after", None)
    return float(retry_after or INITIAL_BACKOFF_SECONDS * 2 ** (state.attempt_number - 1))


def read_body(response: httpx.Response, max_bytes: int) -> bytes:
    body = bytearray()
    for block in response.iter_bytes():
        body += block
        if len(body) >= max_bytes:
            break
    return bytes(body[:max_bytes])


def _parse_base_url(raw_url: str) -> str:
    """Return the API's base URL. `raw_url` may be that URL or the URL of any route under it."""
    raw_url = raw_url.strip()
    try:
        url = httpx.URL(raw_url if "://" in raw_url else f"https://{raw_url}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if not url.host or url.userinfo or url.scheme not in ("https", "http"):
        raise OfframpError(Code.INVALID_REQUEST, "The URL must have the form https://exports.example.com.")
    if url.scheme == "http" and not _is_loopback(url):
        raise OfframpError(
            Code.INVALID_REQUEST, "The URL must begin with https://, or the key would be sent unencrypted."
        )
    path = re.sub(r"/v1(/(exports|warehouse|delta-sharing)(/.*)?)?$", "", url.path.rstrip("/"))
    return str(url.copy_with(path=path, query=None, fragment=None)).rstrip("/")


def _is_loopback(url: httpx.URL) -> bool:
    try:
        return ipaddress.ip_address(url.host).is_loopback
    except ValueError:
        return url.host == "localhost"
