"""Serves the direct download. It is a separate function, so that the other routes start without pyarrow."""

from typing import Any

from offramp_functions.api import direct_routes
from offramp_functions.api.app import ApiApp
from offramp_functions.bootstrap import Event, wrap_http_handler
from offramp_functions.portal import direct_download as portal_routes
from offramp_functions.portal.app import PortalApp

_api_app = ApiApp(direct_routes.router)
_portal_app = PortalApp(portal_routes.router)


@wrap_http_handler
def handler(event: Event, lambda_context: Any) -> dict[str, Any]:
    app = _portal_app if event["rawPath"].startswith("/portal/") else _api_app
    return app.handle_request(event, lambda_context)
