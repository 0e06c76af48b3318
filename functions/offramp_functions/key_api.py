"""Serves the export-key routes. API Gateway also sends unknown paths here, without authorization."""

from typing import Any

from offramp_functions.api import key_routes
from offramp_functions.api.app import ApiApp
from offramp_functions.bootstrap import Event, wrap_http_handler

_app = ApiApp(key_routes.router)


@wrap_http_handler
def handler(event: Event, lambda_context: Any) -> dict[str, Any]:
    return _app.handle_request(event, lambda_context)
