"""Dispatches an API Gateway event to a portal route. Every exception is rendered as an error page."""

from contextlib import suppress
from typing import Any

from aws_lambda_powertools.event_handler import APIGatewayHttpResolver, Response
from aws_lambda_powertools.event_handler.router import APIGatewayHttpRouter
from aws_lambda_powertools.utilities.data_classes.common import BaseProxyEvent

from offramp.aws.errors import AwsError
from offramp.errors import Code, OfframpError
from offramp_functions.api.errors import log_failed_request, translate_exception
from offramp_functions.bootstrap import Event, get_service_context
from offramp_functions.portal.cookies import CookieName, read_cookie
from offramp_functions.portal.responses import render_template


class PortalApp:
    def __init__(self, router: APIGatewayHttpRouter) -> None:
        self._resolver = APIGatewayHttpResolver()
        self._resolver.include_router(router)
        self._resolver.exception_handler(Exception)(self._handle_exception)
        self._resolver.not_found(
            lambda _: self._handle_exception(OfframpError(Code.NOT_FOUND, "There is no such page."))
        )

    def handle_request(self, event: Event, lambda_context: Any) -> dict[str, Any]:
        return self._resolver.resolve(event, lambda_context)

    def _handle_exception(self, exception: Exception) -> Response[str]:
        return render_error_page(self._resolver.current_event, exception)


def render_error_page(event: BaseProxyEvent, exception: Exception) -> Response[str]:
    error = translate_exception(exception)
    log_failed_request(error)
    status, return_url = error.code.status, read_cookie(event, CookieName.RETURN_URL)
    # A server error's message is for operators, and can name the vendor's tables and hosts.
    reason = "The data export is not available just now. Try again in a minute." if status >= 500 else error.message
    is_expired, session = error.code is Code.LINK_EXPIRED, None
    if is_expired:
        sessions = get_service_context().portal_sessions
        with suppress(OfframpError, AwsError):
            return_url = sessions.find_return_url(event.query_string_parameters.get("link", "")) or return_url
            session = sessions.get_session(read_cookie(event, CookieName.SESSION))
    safe_return_url = return_url if return_url.startswith(("https://", "http://")) else None
    return render_template(
        "error.html", status, safe_return_url, reason=reason, is_expired=is_expired, actor=session and session.actor
    )
