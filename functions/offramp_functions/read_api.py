"""Serves the read-key routes and Delta Sharing."""

from typing import Any

from offramp.common.deployment import DELTA_SHARING_PATH_PREFIX
from offramp_functions.api import hosted_copy_routes, sharing_routes
from offramp_functions.api.app import ApiApp
from offramp_functions.bootstrap import Event, wrap_http_handler

_app = ApiApp(hosted_copy_routes.router, sharing_routes.router)


@wrap_http_handler
def handler(event: Event, lambda_context: Any) -> dict[str, Any]:
    response = _app.handle_request(event, lambda_context)
    if response["statusCode"] >= 400 and event["rawPath"].startswith(DELTA_SHARING_PATH_PREFIX):
        return response | {"body": sharing_routes.add_protocol_error_fields(response["body"])}
    return response
