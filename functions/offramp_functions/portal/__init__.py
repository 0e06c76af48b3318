"""Serves the customers' Data export page, which calls the same use cases as the management API."""

from typing import Any

from offramp_functions.bootstrap import Event, wrap_http_handler
from offramp_functions.portal import routes
from offramp_functions.portal.app import PortalApp

_app = PortalApp(routes.router)


@wrap_http_handler
def handler(event: Event, lambda_context: Any) -> dict[str, Any]:
    return _app.handle_request(event, lambda_context)
