"""What all handlers share: the process's service context and the entry decorators."""

from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar

from offramp.aws.settings import load_settings
from offramp.aws.telemetry import logger
from offramp.common.deployment import PROBE_REQUEST_KEY
from offramp.context import ServiceContext

ResultT = TypeVar("ResultT")
Event = dict[str, Any]
Handler = Callable[[Event, Any], ResultT]


@cache
def get_service_context() -> ServiceContext:
    """Return the context for the function's environment variables. It is created once for each process."""
    return ServiceContext(load_settings(config_directory=Path(__file__).parent.parent))


def wrap_handler(handler: Handler[ResultT]) -> Handler[ResultT | Event]:
    """Clear the logger's keys before each call of `handler`, and handle probe requests. Every handler has this."""

    @wraps(handler)
    def handle_event(event: Event, lambda_context: Any) -> ResultT | Event:
        # Lambda reuses a process, so an invocation would otherwise log the `account` of the previous one.
        logger.clear_state()
        # Only lambda:InvokeFunction can set a top-level key: API Gateway nests a request's content in its event.
        if PROBE_REQUEST_KEY in event:
            from offramp.probes.function import handle_probe_request  # imported late, to keep it out of cold starts

            remaining_seconds = lambda_context.get_remaining_time_in_millis() / 1000
            return handle_probe_request(get_service_context(), event[PROBE_REQUEST_KEY], remaining_seconds)
        return handler(event, lambda_context)

    return handle_event


def wrap_http_handler(handler: Handler[dict[str, Any]]) -> Handler[dict[str, Any]]:
    """Like `wrap_handler`, and log each request with its account, which API Gateway's access log lacks."""

    @wrap_handler
    @wraps(handler)
    def handle_event(event: Event, lambda_context: Any) -> dict[str, Any]:
        # A daily event stops Lambda from deactivating an idle function.
        if event.get("source") == "aws.events":
            return {}
        response = handler(event, lambda_context)
        # The emulator delays the response of an invocation that logs nothing by 50 ms.
        logger.info("Request ended", status=response["statusCode"], request=event["requestContext"].get("requestId"))
        return response

    return handle_event
