"""Serves the host's routes. API Gateway forwards only requests that IAM authorizes."""

from typing import Any

from offramp_functions.api import account_routes, job_routes, key_management_routes, portal_routes, warehouse_routes
from offramp_functions.api.app import ApiApp
from offramp_functions.bootstrap import Event, wrap_http_handler

_app = ApiApp(
    account_routes.router,
    job_routes.router,
    key_management_routes.router,
    portal_routes.router,
    warehouse_routes.router,
)


@wrap_http_handler
def handler(event: Event, lambda_context: Any) -> dict[str, Any]:
    return _app.handle_request(event, lambda_context)
