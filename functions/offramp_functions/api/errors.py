"""Maps exceptions to error responses."""

from collections.abc import Iterable, Mapping
from typing import Any

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.openapi.exceptions import RequestValidationError
from pydantic import Field

from offramp.aws.errors import AwsError
from offramp.aws.telemetry import log_exception, logger
from offramp.common.models import Failure, JsonModel
from offramp.errors import Code, OfframpError

_MAX_REPORTED_VALIDATION_ERRORS = 5
_DEFAULT_RETRY_AFTER_SECONDS = 5


class ErrorResponse(JsonModel):
    error: Failure = Field(description="The message includes the remediation.")


def build_error_response(exception: Exception) -> Response[str]:
    """Log `exception` and return it as JSON. If the error has a `field`, the message begins with `field: `."""
    error = translate_exception(exception)
    log_failed_request(error)
    status = error.code.status
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if status in (429, 503):
        headers["Retry-After"] = str(error.retry_after or _DEFAULT_RETRY_AFTER_SECONDS)
    body = ErrorResponse(error=Failure.from_error(error)).model_dump_json(exclude_none=True)
    return Response(status, "application/json", body, headers)


def translate_exception(exception: Exception) -> OfframpError:
    """Return the error to report for `exception`. An unexpected exception is logged, and its message is withheld."""
    if isinstance(exception, OfframpError):
        return exception
    if isinstance(exception, RequestValidationError):
        return _translate_validation_errors(exception.errors())
    log_exception(exception)
    if isinstance(exception, AwsError):
        return OfframpError(Code.SERVICE_UNAVAILABLE, "The service is busy or failing. Try again shortly.")
    return OfframpError(Code.INTERNAL, "An internal error occurred. Try again; if it persists, contact support.")


def log_failed_request(error: OfframpError) -> None:
    logger.info("Refused", code=error.code, cause=error.message if error.code.status >= 500 else None)


def _translate_validation_errors(validation_errors: Iterable[Mapping[str, Any]]) -> OfframpError:
    """Return one error that names the invalid fields, but not their values, which may be secrets."""
    messages = []
    for validation_error in validation_errors:
        path = [str(segment)[:60] for segment in validation_error["loc"]]
        field = ".".join(path[1:] if path[0] in ("body", "query", "path") and path[1:] else path)
        messages.append(f"{field}: {validation_error['msg'].removeprefix('Value error, ').rstrip('.')}.")
    return OfframpError(Code.INVALID_REQUEST, " ".join(messages[:_MAX_REPORTED_VALIDATION_ERRORS]))
