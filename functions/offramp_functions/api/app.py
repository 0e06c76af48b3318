"""Validates an API Gateway event, dispatches it to a route and returns the response."""

import base64
import re
from typing import Any
from urllib.parse import quote, unquote

from aws_lambda_powertools.event_handler import APIGatewayHttpResolver, Response
from aws_lambda_powertools.event_handler.router import APIGatewayHttpRouter
from pydantic_core import from_json

from offramp.common.deployment import MANAGEMENT_PATH_PREFIX
from offramp.errors import Code, OfframpError
from offramp_functions.api.errors import build_error_response
from offramp_functions.bootstrap import Event

MAX_BODY_BYTES = 2**20


class ApiApp:
    def __init__(self, *routers: APIGatewayHttpRouter) -> None:
        self.resolver = APIGatewayHttpResolver(enable_validation=True)
        for router in routers:
            self.resolver.include_router(router)
        self._route_patterns = [
            (method, _compile_route_pattern(rule)) for router in routers for rule, (method, *_), *_ in router._routes
        ]
        self.resolver.exception_handler(Exception)(build_error_response)
        self.resolver.not_found(self._handle_unknown_route)

    def handle_request(self, event: Event, lambda_context: Any) -> dict[str, Any]:
        try:
            event = _normalize_event(event)
            _require_iam_signature(event)
            response = self.resolver.resolve(event, lambda_context)
        except OfframpError as error:
            error_response = build_error_response(error)
            response = {
                "statusCode": error_response.status_code,
                "headers": error_response.headers,
                "body": error_response.body,
            }
        headers = {**response["headers"], "Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
        return {**response, "headers": headers, "body": "" if response["statusCode"] == 204 else response["body"]}

    def _handle_unknown_route(self, _: Exception) -> Response[str]:
        path = self.resolver.current_event.path
        methods = ", ".join(sorted({method for method, pattern in self._route_patterns if pattern.fullmatch(path)}))
        if not methods:
            return build_error_response(OfframpError(Code.NOT_FOUND, "There is no such route. Check the path."))
        response = build_error_response(OfframpError(Code.METHOD_NOT_ALLOWED, f"This route accepts only {methods}."))
        response.headers["Allow"] = methods
        return response


def is_management_path(path: str) -> bool:
    return path.startswith(f"{MANAGEMENT_PATH_PREFIX}/")


def _compile_route_pattern(rule: str) -> re.Pattern[str]:
    return re.compile("[^/]+".join(map(re.escape, re.split(r"<\w+>", rule))))


def _require_iam_signature(event: Event) -> None:
    """Reject a request for a management route unless API Gateway has verified its signature.

    This is a second check: if a route ever lacks its authorizer, the actor headers alone must not grant access.
    """
    if is_management_path(event["rawPath"]) and not (event["requestContext"].get("authorizer") or {}).get("iam"):
        raise OfframpError(Code.FORBIDDEN, "Only the host may call this route. Sign the request with AWS IAM.")


def _normalize_event(event: Event) -> Event:
    """Return `event` with a percent-encoded path and a body that is valid JSON, or raise OfframpError."""
    # API Gateway decodes everything in a path except %25, and the resolver matches only URL-safe characters.
    # Empty segments are kept: otherwise /v1/accounts//warehouse would address the account "warehouse".
    segments = event["rawPath"].strip("/").split("/")
    path = "".join("/" + quote(unquote(segment), safe="", errors="replace") for segment in segments)
    raw_body = event.get("body") or ""
    body = base64.b64decode(raw_body) if event.get("isBase64Encoded") else raw_body.encode(errors="replace")
    if len(body) > MAX_BODY_BYTES:
        raise OfframpError(
            Code.REQUEST_TOO_LARGE,
            f"The request body has {len(body):,} bytes; the limit is {MAX_BODY_BYTES // 2**20} MiB.",
        )
    body = body.removeprefix(b"\xef\xbb\xbf").strip() or b"{}"
    try:
        from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise OfframpError(Code.INVALID_REQUEST, f"The body is not valid JSON: {error}.") from None
    # Every body is parsed as JSON, although `curl -d` sends a form's content type.
    headers = {**(event.get("headers") or {}), "content-type": "application/json"}
    return {**event, "rawPath": path, "headers": headers, "body": body.decode(), "isBase64Encoded": False}
