"""Responses that several routes share, and their OpenAPI descriptions."""

from typing import Any, TypeVar

from aws_lambda_powertools.event_handler import Response

from offramp.aws.object_store import Link
from offramp_functions.bootstrap import get_service_context

BodyT = TypeVar("BodyT")

# A Lambda response is limited to 6 MB, and the body grows when it is escaped as a JSON string.
_MAX_INLINE_BYTES = 4 * 2**20

LINK_RESPONSES: Any = {
    200: {"description": "The link, with redirect=false.", "content": {"application/json": {"model": Link}}},
    302: {"description": "A redirect to a signed link that is valid for five minutes."},
}
MANIFEST_RESPONSES: Any = {
    200: {
        "description": "The manifest. With redirect=false, the link to a manifest over 4 MiB.",
        "content": {"application/json": {"schema": {"type": "object"}}},
    },
    302: {"description": "A redirect to a signed link, for a manifest over 4 MiB."},
}
EMPTY_RESPONSES: Any = {204: {"description": "Succeeded."}}


def describe_start_responses(model: type) -> Any:
    """Return the OpenAPI responses of a route that starts a job or run and returns it as `model`."""
    content = {"application/json": {"model": model}}
    return {
        200: {"description": "One is already active, and is returned.", "content": content},
        202: {"description": "Started.", "content": content},
    }


def build_json_response(status: int, body: BodyT) -> Response[BodyT]:
    return Response(status, "application/json", body)


def build_link_response(link: Link, redirect: bool) -> Response[Link]:
    return Response(302 if redirect else 200, "application/json", link, {"Location": link.url} if redirect else {})


def build_manifest_response(object_key: str, redirect: bool) -> Response[Any]:
    """Return the manifest at `object_key`, or a link to it if it is too large for a response body."""
    context = get_service_context()
    content = context.objects.get_object(object_key, max_byte_count=_MAX_INLINE_BYTES + 1)
    if len(content) > _MAX_INLINE_BYTES:
        return build_link_response(context.objects.create_link(object_key, context.clock()), redirect)
    return Response(200, "application/json; charset=utf-8", content.decode())


def build_empty_response() -> Response[Any]:
    return Response(204)
